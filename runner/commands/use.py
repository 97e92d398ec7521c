"""`predict`, `evaluate` and `export`."""

import io
import json
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models import Learner, infer
from ...utils.data.image_files import ImageFiles, find_images
from ...utils.data.scenario import union
from ...utils.data.transform import Transform
from ...utils.errors import InputError
from ...utils.files import user_path, write_atomically, write_json
from ...utils.plotting import literal, new_figure, save_figure
from ..config import without
from ..devices import configured
from ..evaluation import evaluate as evaluate_learner
from ..logs import log
from ..trained import TrainedRun
from . import arguments as shared
from .arguments import Arguments, print_table

_BATCH = 64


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


class Classifier(nn.Module):
    """From uint8 pixels (n, height, width, channels) to class probabilities."""

    def __init__(self, run: TrainedRun, learner: Learner) -> None:
        super().__init__()
        self.transform = Transform(run.layout.mean, run.layout.std).to(learner.device)
        self.network, self.names = learner.network, run.layout.class_names[: learner.task.total]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(self.transform(pixels)).logits.softmax(1)


def predict(arguments: Arguments) -> None:
    """Name the classes of images."""
    run, files = shared.open_run(arguments, arguments.run), []
    for path in map(user_path, arguments.images):
        found = find_images(path) if path.is_dir() else [str(path)]
        if not found or not path.exists():
            raise InputError(f"{path} {'holds no images' if path.exists() else 'does not exist'}.")
        files += found
    learner = run.learner(arguments.task, shared.device(arguments))
    classifier, images, answers = (
        Classifier(run, learner),
        ImageFiles(files, run.layout.framing),
        [],
    )
    for start in range(0, len(files), _BATCH):
        rows = range(start, min(start + _BATCH, len(files)))
        with torch.no_grad():
            batch = classifier(torch.from_numpy(images.decode(rows)).to(learner.device))
        for row, probabilities in zip(rows, batch.tolist(), strict=True):
            ranked = sorted(zip(classifier.names, probabilities, strict=True), key=lambda p: -p[1])
            answers.append((files[row], ranked))
    if arguments.json:
        entries = [
            {
                "image": file,
                "class": ranked[0][0],
                "probability": ranked[0][1],
                "probabilities": dict(ranked),
            }
            for file, ranked in answers
        ]
        print(json.dumps(entries, indent=2))
    else:
        top = max(1, arguments.top)
        print_table(
            [[file, *(f"{name} {p:.3f}" for name, p in ranked[:top])] for file, ranked in answers]
        )


def evaluate(arguments: Arguments) -> int:
    """Test a run again, and draw its confusion matrix."""
    run, device = shared.open_run(arguments, arguments.run, moved=True), shared.device(arguments)
    learner, checkpoints = run.learner(arguments.task, device), run.folder.checkpoints()
    task, trained_on = (
        learner.task.index,
        run.folder.read("run.json")["environments"][-1]["hardware"],
    )
    stored = checkpoints.load(checkpoints.task_path(task))[1].tasks[task]
    with configured(device, run.config.settings.precision, trained_on["threads"]):
        tests = run.scenario(arguments.data_dir, device).test[: task + 1]
        found = evaluate_learner(learner, tests)
        predicted = infer(learner.network, union(tests))[0].argmax(1).cpu()
    keys = [key for key, value in found.items() if isinstance(value, float)]
    print_table(
        [[f"task {task}", "now", "stored"], *([key, found[key], stored.get(key)] for key in keys)]
    )
    names = run.layout.class_names[: learner.task.total]
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (union(tests).labels.numpy(), predicted.numpy()), 1)
    path = run.folder.path / f"confusion-task-{task}.png"
    save_figure(_confusion_figure(counts, names, [t.total for t in run.layout.tasks[:task]]), path)
    write_json(path.with_suffix(".json"), {"class_names": names, "counts": counts.tolist()})
    print(f"Confusion matrix: {path}")
    if any(found[key] != stored.get(key, found[key]) for key in keys):
        log.warning("These differ from the stored figures, which came from %s.", trained_on["name"])
        return 1
    return 0


def _confusion_figure(counts: np.ndarray, names: list[str], boundaries: list[int]) -> Any:
    figure, (panel,) = new_figure()
    figure.set_size_inches(7.5, 6.5)
    image = panel.imshow(
        100 * counts / counts.sum(1, keepdims=True), cmap="Blues", vmin=0, vmax=100
    )
    panel.grid(False)
    for boundary in boundaries:
        for line in (panel.axhline, panel.axvline):
            line(boundary - 0.5, color="grey", lw=0.6)
    if len(names) <= 40:
        labels = [literal(name[:24]) for name in names]
        panel.set_xticks(range(len(names)), labels, rotation=90)
        panel.set_yticks(range(len(names)), labels)
    panel.set(xlabel="Predicted class", ylabel="True class", title="Confusion, in order of arrival")
    figure.colorbar(image, label="% of the true class")
    return figure


def export(arguments: Arguments) -> None:
    """Write a torch.export program that loads without this project."""
    run = shared.open_run(arguments, arguments.run)
    learner, framing = run.learner(arguments.task), run.layout.framing
    # The exporter does not expect channels-last weights.
    classifier = Classifier(run, learner).eval().to(memory_format=torch.contiguous_format)
    example = torch.zeros(2, framing.height, framing.width, framing.channels, dtype=torch.uint8)
    with torch.no_grad():
        program = torch.export.export(
            classifier, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
    metadata = {
        "class_names": classifier.names,
        "input": "uint8 pixels of shape (n, height, width, channels)",
        "output": "probabilities of shape (n, classes)",
        "framing": without(asdict(framing), "resized_crop"),
        "task": learner.task.index,
    }
    buffer, suffix = io.BytesIO(), "" if arguments.task is None else f"-task-{arguments.task}"
    torch.export.save(program, buffer, extra_files={"metadata.json": json.dumps(metadata)})
    path = arguments.output or run.folder.path / f"model{suffix}.pt2"
    write_atomically(path, buffer.getbuffer())
    print(f"Wrote {path}")
