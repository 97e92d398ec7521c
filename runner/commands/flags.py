"""The commands' arguments. Each is a keyword of the function that the command calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

Command = Callable[..., int | None]


def _value(metavar: str, meaning: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": meaning} | more


def _repeated(metavar: str, meaning: str) -> dict[str, Any]:
    return _value(metavar, meaning, action="append")


def switch(meaning: str) -> dict[str, Any]:
    return {"action": "store_true", "default": None, "help": meaning}


FLAGS = {
    "run": _value("RUN", "one seed's folder"),
    "runs": _value("RUN", "one seed's folder", nargs="+"),
    "sources": _value("PATH", "run folders, files of records and sweep files", nargs="*"),
    "images": _value("IMAGE_OR_FOLDER", "the images to classify", nargs="+"),
    "folder": _value("PATH", "a folder of runs, or a sweep's file (default: runs)", nargs="?"),
    "kind": {"choices": ["learner", "optimizer"]},
    "name": _value("NAME", "the name of a learner or an optimizer"),
    "--config": _value("FILE", "a JSON or YAML file", required=True),
    "--set": _repeated("KEY=VALUE", "override a key; dots reach inside objects"),
    "--output": _value("DIR", "where run folders go (default: runs)"),
    "--data-dir": _value("DIR", "where data sets are kept (default: data)"),
    "--data-path": _value("PATH", "where your own images are now, if moved"),
    "--device": _value("DEVICE", "auto (default), cpu or cuda:N"),
    "--plugin": _repeated("FILE", "load a Python file of your own"),
    "--trust-plugins": switch("run the plugins that a run folder holds"),
    "--like": {"choices": ["exemplars", "pretrained"], "help": "the kind of learner to start from"},
    "--overwrite": switch(
        "replace files that this command did not write, and records that disagree"
    ),
    "--fresh": switch("start over, keeping the old folder"),
    "--allow-stale": switch("accept a run made by other code, marked as stale"),
    "--redo-stale": switch("repeat the stale runs, keeping their old folders"),
    "--dry-run": switch("print the config and its phases"),
    "--cflat": switch("short for --set optimizer=cflat"),
    "--rho": _value("RHO", "short for --set optimizer.rho=RHO", type=float),
    "--lamb": _value("LAMB", "short for --set optimizer.lamb=LAMB", type=float),
    "--task": _value("N", "use the model after task N, from 0", type=int),
    "--classifier": {"choices": ["head", "nearest-mean"], "help": "what answers (default: head)"},
    "--top": _value("K", "classes shown (default: 3)", type=int),
    "--json": switch("print every probability as JSON"),
    "--on": _value("FOLDER", "score these images, in one folder per class, instead"),
    "--only": _repeated("KEY=VALUE", "keep a slice; commas give several values"),
    "--done": _repeated("FILE", "skip the runs in a file or folder of records"),
    "--jobs": _value("N", "runs at a time on this machine", type=int),
    "--executor": {"choices": ["local", "slurm", "submitit-local"]},
    "--no-share": switch("train every phase in every run"),
    "--estimate": switch("time a few steps, and give hours"),
    "--write-configs": _value("DIR", "write each run as a plain config"),
    "--seeds": _value("N", "default: the next ones", type=int, nargs="+"),
    "--rows": _value("AXIS", "what to compare: learner, optimizer, backbone, an axis or a key"),
    "--baseline": _value("ROW", "the row that the others are compared with"),
    "--columns": _value("A,B", "the main table's figures (default: aaa,acc)"),
    "--quote": _repeated("FILE", "a CSV file of other papers' figures, as rows of that table"),
    "--spread": {"choices": ["deviation", "error", "interval"], "help": "what ± and bands show"},
    "--name": _repeated("OLD=NEW", "rename a row or a benchmark"),
    "--order": _repeated("A,B", "the rows that come first"),
    "--stress": _repeated("ROW", "set a row's name in bold, and draw it thicker"),
    "--style": _value("FILE", "a Matplotlib style, for the figures"),
    "--formats": _value("LIST", "of the figures (default: png,pdf,svg), or none"),
    "--save": _value("FILE", "add the runs to a file of records"),
    "--published": _repeated("FILE", "a CSV file of more published figures"),
    "--confusion": switch("also draw confusion matrices, from the checkpoints"),
    "--tsne": switch("also draw a t-SNE of the features, from the checkpoints"),
    "--markdown": switch("print the reference page instead"),
    "--measures": _value("A,B", "any of eigenvalues, trace, density (default), sharpness, noise"),
    "--landscape": _value("2d|1d|path|none", "a plane, a line, or the training path"),
    "--directions": _value("random|eigenvectors", "the landscape's axes"),
    "--data": _value("seen|old|new|exemplars", "the images that the loss is taken over"),
    "--split": _value("train|test", "their split"),
    "--samples": _value("N", "at most this many of them", type=int),
    "--loss": _value("cross_entropy|learner", "plain cross-entropy, or the learner's own loss"),
    "--parameters": _value("A,B", "patterns of parameter names, such as head.*"),
    "--batchnorm": _value("eval|train", "use running statistics, or those of each batch"),
    "--top-k": _value("K", "how many eigenvalues", type=int),
}
LAUNCH = "--set --output --data-dir --plugin --fresh --allow-stale"
STORED = "--trust-plugins --plugin --allow-stale"


class Declared(NamedTuple):
    function: Command
    flags: dict[str, dict[str, Any]]


COMMANDS: dict[str, Declared] = {}


def command(flags: str, **changes: dict[str, Any]) -> Callable[[Command], Command]:
    """Declare a command with these flags. `changes` says where it uses one in its own way."""

    def declare(function: Command) -> Command:
        own = {}
        for flag in flags.split():
            change = changes.get(flag.strip("-").replace("-", "_"), {})
            own[flag] = change if "action" in change else FLAGS[flag] | change
        COMMANDS[function.__name__.strip("_")] = Declared(function, own)
        return function

    return declare
