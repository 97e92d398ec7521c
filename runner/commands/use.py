"""`predict`, `evaluate` and `export`."""

import json
from typing import Any

import flad

from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments, print_table


def add_commands(commands: Any) -> None:
    parsers = [shared.add_command(commands, c.__name__, c) for c in (predict, evaluate, export)]
    for parser in parsers:
        shared.add_stored_run(parser)
        shared.add_plugin(parser)
        parser.add_argument(
            "--task", type=int, metavar="N", help="use the model after task N, from 0"
        )
    for_predict, for_evaluate, for_export = parsers
    for_predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    for_predict.add_argument(
        "--top", type=int, default=3, metavar="K", help="classes shown (default: 3)"
    )
    for_predict.add_argument("--json", action="store_true", help="print every probability as JSON")
    shared.add_stored_data(for_evaluate)
    for parser in (for_predict, for_evaluate):
        shared.add_device(parser)
    for_export.add_argument(
        "--output", type=user_path, metavar="FILE", help="default: RUN/model.pt2"
    )


def _model(arguments: Arguments) -> dict[str, Any]:
    return {"task": arguments.task, **shared.code(arguments)}


def predict(arguments: Arguments) -> None:
    """Name the classes of images."""
    answers = flad.predict(
        arguments.run, arguments.images, device=arguments.device, **_model(arguments)
    )
    if arguments.json:
        print(json.dumps(answers, indent=2))
        return
    rows = []
    for answer in answers:
        best = list(answer["probabilities"].items())[: max(1, arguments.top)]
        rows.append([answer["image"], *(f"{name} {p:.3f}" for name, p in best)])
    print_table(rows)


def evaluate(arguments: Arguments) -> int:
    """Test a run again, and draw its confusion matrix."""
    found = flad.evaluate(
        arguments.run,
        device=arguments.device,
        data_dir=arguments.data_dir,
        data_path=arguments.data_path,
        **_model(arguments),
    )
    rows = [
        [key, value, found["stored"].get(key)]
        for key, value in found["now"].items()
        if isinstance(value, float)
    ]
    print_table([[f"task {found['task']}", "now", "stored"], *rows])
    print(f"Confusion matrix: {found['confusion']}")
    return 0 if found["reproduced"] else 1


def export(arguments: Arguments) -> None:
    """Write a torch.export program that loads without this project."""
    print(f"Wrote {flad.export(arguments.run, arguments.output, **_model(arguments))}")
