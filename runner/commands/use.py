"""`predict`, `evaluate` and `export`."""

import json
import textwrap
from collections.abc import Iterable
from typing import Any

import flad

from .flags import STORED, command
from .printing import print_table

_WORST_SHOWN = 5


@command(f"run images --task --classifier --top --json --device {STORED}")
def predict(
    images: list[str], classifier: str = "head", top: int = 3, json: bool = False, **keys: Any
) -> None:
    """Name the classes of images."""
    from ..predict import answers

    run = flad.load(device=keys.pop("device", "auto"), **keys)
    found = answers(run, images, classifier, None if json else max(1, top))
    if json:
        return _print_json_list(found)
    pairs = ((answer["image"], answer["probabilities"].items()) for answer in found)
    print_table([[image, *(f"{name} {p:.3f}" for name, p in best)] for image, best in pairs])


def _print_json_list(entries: Iterable[Any]) -> None:
    """Print at least one entry as a JSON list, without holding them all."""
    for number, entry in enumerate(entries):
        print("," if number else "[")
        print(textwrap.indent(json.dumps(entry, indent=2), "  "), end="")
    print("\n]")


@command(f"run --task --classifier --on --data-dir --data-path --device {STORED}")
def evaluate(classifier: str = "head", **keys: Any) -> int:
    """Test a run again or on other images, and name its worst classes."""
    found = flad.evaluate(classifier=classifier, **keys)
    columns = {title: found[title] for title in ("now", "stored") if found[title]}
    shown = [key for key, value in found["now"].items() if isinstance(value, float)]
    rows = [[key, *(figures.get(key) for figures in columns.values())] for key in shown]
    print_table([[f"task {found['task']}", *columns], *rows])
    classes = found["classes"]
    images = sum(entry["images"] for entry in classes)
    print(f"\nWorst of {len(classes)} class(es), by {classifier}, on {images} image(s):")
    worst = [list(entry.values()) for entry in classes[:_WORST_SHOWN]]
    print_table([["class", "accuracy", "images", "most often taken for"], *worst])
    if found["confusion"]:
        print(f"\nConfusion matrix: {found['confusion']}")
    return 1 if found["reproduced"] is False else 0


@command(
    f"run --task --classifier --output --overwrite {STORED}",
    output={"metavar": "FILE", "help": "NAME.onnx or NAME.pt2 (default: RUN/model.pt2)"},
)
def export(**keys: Any) -> None:
    """Write the model as ONNX or a torch.export program, which load without this project."""
    print(f"Wrote {flad.export(**keys)}")
