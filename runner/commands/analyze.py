"""`analyze`."""

from typing import Any

import flad

from ...utils.config_files import find_config, merge, parse_assignments, parse_value, read_config
from ...utils.files import user_path
from . import arguments as shared
from .arguments import Arguments, print_table

#: The analysis keys that have a flag: their values, with the default first, and their meaning.
_FLAGS = {
    "task": ("last|all|N", "whose checkpoint, from 0"),
    "measures": ("A,B", "any of eigenvalues, trace, density (the default), sharpness and noise"),
    "landscape": ("2d|1d|path|none", "a plane, a line, or the training path"),
    "directions": ("random|eigenvectors", "the landscape's axes"),
    "data": ("seen|old|new|exemplars", "the images that the loss is taken over"),
    "split": ("train|test", "their split"),
    "samples": ("N", "at most this many of them"),
    "loss": ("cross_entropy|learner", "plain cross-entropy, or the learner's own loss"),
    "parameters": ("A,B", "patterns of parameter names, such as head.*"),
    "batchnorm": ("eval|train", "use running statistics, or those of each batch"),
    "top_k": ("K", "how many eigenvalues"),
}
_LISTS = ("measures", "parameters")


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "analyze", analyze)
    shared.add_stored_run(parser, several=True)
    parser.add_argument("--config", metavar="FILE", help="a file of analysis keys")
    for key, (values, meaning) in _FLAGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", metavar=values, help=meaning)
    shared.add_set(parser)
    parser.add_argument(
        "--output", type=user_path, metavar="DIR", help="for shared plots (default: the first RUN)"
    )
    shared.add_stored_data(parser)
    shared.add_device(parser)
    shared.add_overwrite(parser)
    shared.add_plugin(parser)


def _options(arguments: Arguments) -> dict[str, Any]:
    values = read_config(find_config(arguments.config)) if arguments.config else {}
    for key in _FLAGS:
        if (text := vars(arguments)[key]) is not None:
            plain = text if key == "landscape" else parse_value(text)
            values[key] = [part for part in text.split(",") if part] if key in _LISTS else plain
    return merge(values, dict(parse_assignments(arguments.set)))


def analyze(arguments: Arguments) -> None:
    """Measure the flatness of trained runs."""
    from ...analysis.options import AnalysisOptions
    from ...utils.options import default_values

    options = _options(arguments)
    keys = shared.keywords(arguments, "run", "config", "set", *_FLAGS)
    measured = flad.analyze(arguments.run, options, **keys)
    used = default_values(AnalysisOptions) | options
    print(
        f"{used['loss']} loss on {used['data']} {used['split']} images, "
        f"BatchNorm in {used['batchnorm']} mode, "
        f"parameters: {', '.join(used['parameters']) or 'all'}"
    )
    _print_measures(measured)


def _print_measures(measured: list[dict[str, Any]]) -> None:
    def figures(found: dict[str, Any]) -> dict[str, str]:
        row = {"images": str(found["images"]), "loss": f"{found['loss']:.4g}"}
        if "eigenvalues" in found:
            row["eigenvalues"] = " ".join(f"{value:.4g}" for value in found["eigenvalues"][:5])
        for key, title in (("trace", "trace"), ("noise", "Tr(HΣ)")):
            if key in found:
                row[title] = f"{found[key]['value']:.4g} ± {found[key]['standard_error']:.2g}"
        return row | {
            f"sharpness, {k.replace('_', ' ')}": f"{v:.4g}"
            for k, v in found.get("sharpness", {}).items()
        }

    print_table(
        [
            ["run", *figures(measured[0])],
            *([found["label"], *figures(found).values()] for found in measured),
        ]
    )
