"""Writing a trained model as a file that needs nothing from this project."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from ..utils.files import user_path, write_atomically
from .config import without
from .predict import Classifier
from .trained import open_run


def export(
    run: str | Path,
    output: str | Path | None = None,
    *,
    task: int | None = None,
    plugins: Sequence[str] = (),
    trust_plugins: bool = False,
) -> Path:
    """Write a torch.export program, by default into the run's folder, and return its path."""
    trained = open_run(run, plugins, trust_plugins)
    learner, framing = trained.learner(task), trained.layout.framing
    # The exporter does not expect channels-last weights.
    classifier = Classifier(trained, learner).eval().to(memory_format=torch.contiguous_format)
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
    buffer, suffix = io.BytesIO(), "" if task is None else f"-task-{task}"
    torch.export.save(program, buffer, extra_files={"metadata.json": json.dumps(metadata)})
    path = user_path(output) if output else trained.folder.path / f"model{suffix}.pt2"
    write_atomically(path, buffer.getbuffer())
    return path
