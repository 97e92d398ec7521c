"""`predict`, `evaluate` and `export`."""

import json
import textwrap
from collections.abc import Iterable
from typing import Any

import flad

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments, print_table

_WORST_SHOWN = 5


def add_commands(commands: Any) -> None:
    parsers = [shared.add_command(commands, c.__name__, c) for c in (predict, evaluate, export)]
    for parser in parsers:
        shared.add_stored_run(parser)
        shared.add_plugin(parser)
        parser.add_argument(
            "--task", type=int, metavar="N", help="use the model after task N, from 0"
        )
        parser.add_argument(
            "--classifier",
            choices=("head", "nearest-mean"),
            default="head",
            help="the network's last layer (default), or the nearest mean of the exemplars",
        )
    for_predict, for_evaluate, for_export = parsers
    for_predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    for_predict.add_argument(
        "--top", type=int, default=3, metavar="K", help="classes shown (default: 3)"
    )
    for_predict.add_argument("--json", action="store_true", help="print every probability as JSON")
    for_evaluate.add_argument(
        "--on", metavar="FOLDER", help="score these images, in one folder per class, instead"
    )
    shared.add_stored_data(for_evaluate)
    for parser in (for_predict, for_evaluate):
        shared.add_device(parser)
    shared.add_overwrite(for_export)
    for_export.add_argument(
        "--output",
        type=user_path,
        metavar="FILE",
        help="NAME.onnx or NAME.pt2 (default: RUN/model.pt2)",
    )


def predict(arguments: Arguments) -> None:
    """Name the classes of images."""
    from ..predict import answers

    run = flad.load(**shared.keywords(arguments, "images", "top", "json", "classifier"))
    top = None if arguments.json else max(1, arguments.top)
    found = answers(run, arguments.images, arguments.classifier, top)
    if arguments.json:
        _print_json_list(found)
        return
    print_table(
        [
            [answer["image"], *(f"{name} {p:.3f}" for name, p in answer["probabilities"].items())]
            for answer in found
        ]
    )


def _print_json_list(entries: Iterable[Any]) -> None:
    """Print at least one entry as a JSON list, without holding them all."""
    for number, entry in enumerate(entries):
        print("," if number else "[")
        print(textwrap.indent(json.dumps(entry, indent=2), "  "), end="")
    print("\n]")


def evaluate(arguments: Arguments) -> int:
    """Test a run again or on other images, and name its worst classes."""
    found = flad.evaluate(**shared.keywords(arguments))
    columns = {title: found[title] for title in ("now", "stored") if found[title]}
    keys = [key for key, value in found["now"].items() if isinstance(value, float)]
    rows = [[key, *(figures.get(key) for figures in columns.values())] for key in keys]
    print_table([[f"task {found['task']}", *columns], *rows])
    classes = found["classes"]
    images = sum(entry["images"] for entry in classes)
    print(f"\nWorst of {len(classes)} class(es), by {arguments.classifier}, on {images} image(s):")
    worst = [list(entry.values()) for entry in classes[:_WORST_SHOWN]]
    print_table([["class", "accuracy", "images", "most often taken for"], *worst])
    print(f"\nConfusion matrix: {found['confusion']}")
    return 1 if found["reproduced"] is False else 0


def export(arguments: Arguments) -> None:
    """Write the model as ONNX or a torch.export program, which load without this project."""
    print(f"Wrote {flad.export(**shared.keywords(arguments))}")
