"""Writing a trained model as a file that needs nothing from this project."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..convs import FrozenBackbone
from ..convs.shared import SharedBackbone
from ..utils.errors import FladError, InputError
from ..utils.extras import import_extra
from ..utils.files import Paths, user_path, write_atomically
from ..utils.logs import log
from ..utils.own_files import not_ours
from ..utils.seeding import generator
from .config import without
from .load import load
from .predict import Classifier

#: Suffixes that promise a format which this module does not write.
_OTHER_FORMATS = """.bin .ckpt .engine .gguf .gz .h5 .hdf5 .jit .joblib .json .keras .mlmodel
    .mlpackage .mnn .ncnn .npy .npz .ort .pb .pbtxt .pickle .pkl .plan .pte .ptl .safetensors .tar
    .tf .tflite .torchscript .trt .ts .xml"""
#: The most that a probability may differ between ONNX Runtime and torch.
_TOLERANCE = 1e-3
_INPUT = "uint8 pixels of shape (n, height, width, channels)"


def export(
    run: str | Path,
    output: str | Path | None = None,
    *,
    classifier: str = "head",
    task: int | None = None,
    plugin: Paths = (),
    trust_plugins: bool = False,
    allow_stale: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write ONNX if `output` ends in .onnx, or else a torch.export program, and return its path.

    By default the file is model.pt2 in the run's folder.
    """
    trained = load(run, task, plugin=plugin, trust_plugins=trust_plugins, allow_stale=allow_stale)
    name = "model" + ("" if task is None else f"-task-{task}")
    name += "" if classifier == "head" else f"-{classifier}"
    path = user_path(output) if output else trained.folder.path / f"{name}.pt2"
    _check_output(path)
    if path.exists() and not (overwrite or _is_an_export(path)):
        raise not_ours([path])
    input_format = trained.input_format
    # The exporter does not expect channels-last weights.
    model = Classifier(trained, classifier).eval()
    model.to(memory_format=torch.contiguous_format)
    for module in [module for module in model.modules() if isinstance(module, FrozenBackbone)]:
        module.bf16 = False  # Not every runtime has it.
        if isinstance(module, SharedBackbone):
            module.include_weights()
    shape = (3, input_format.height, input_format.width, input_format.channels)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator("export"))
    with torch.no_grad():
        any_count = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(model, (pixels[:2],), dynamic_shapes=any_count)
    metadata = {
        "class_names": trained.class_names,
        "classifier": classifier,
        "input": _INPUT,
        "output": "probabilities of shape (n, classes)",
        "framing": without(asdict(input_format), "resized_crop", "least_area"),
        "task": trained.task,
    }
    if path.suffix.lower() == ".onnx":
        content = _as_onnx(program, metadata)
        _check_onnx(content, model, pixels)
    else:
        content = _as_archive(program, metadata)
    write_atomically(path, content)
    return path


def _check_output(path: Path) -> None:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file that ends in .pt2 or .onnx.")
    if suffix in _OTHER_FORMATS.split():
        raise InputError(
            f"export cannot write {suffix} files. End the name in .onnx for ONNX, or in .pt2 for "
            "a torch.export program."
        )
    if suffix == ".onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx")
    elif suffix != ".pt2":
        log.warning("%s will be a torch.export program. Open it with torch.export.load.", path)


def _is_an_export(path: Path) -> bool:
    """Both formats hold the metadata as it is, near the end of the file."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - (16 << 20)))
        return f'"input": "{_INPUT}"'.encode() in file.read()


def _as_archive(program: ExportedProgram, metadata: dict[str, Any]) -> bytes:
    for module in program.graph_module.modules():
        for node in getattr(module, "graph", torch.fx.Graph()).nodes:
            node.meta.pop("stack_trace", None)  # It has the paths of this machine.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"metadata.json": json.dumps(metadata)})
    return buffer.getvalue()


def _as_onnx(program: ExportedProgram, metadata: dict[str, Any]) -> bytes:
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in program.state_dict.values()}
    if sum(sizes.values()) >= 2**31:
        raise InputError("An ONNX file holds less than 2 GB, and this model is larger. Use .pt2.")
    try:
        with _without_library_notices():
            names: Any = {"input_names": ["pixels"], "output_names": ["probabilities"]}
            converted = torch.onnx.export(
                program, **names, dynamic_shapes=({0: "n"},), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise FladError(f"This model has no ONNX form ({cause}). Use .pt2.") from error
    assert converted is not None
    converted.model.metadata_props["metadata.json"] = json.dumps(metadata)
    for node in converted.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    return converted.model_proto.SerializeToString()


def _check_onnx(content: bytes, model: Classifier, pixels: torch.Tensor) -> None:
    """Compare ONNX Runtime with the model, at batch sizes other than the one it was traced at."""
    runtime = import_extra("onnxruntime", "onnx")
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (pixels[:1], pixels):
        (found,) = session.run(None, {"pixels": batch.numpy()})
        gap = float((torch.from_numpy(found) - model(batch)).abs().max())
        if not gap <= _TOLERANCE:
            raise FladError(
                f"As ONNX, this model's probabilities are off by {gap:.2g}, so nothing was "
                "written. Use .pt2."
            )


@contextmanager
def _without_library_notices() -> Iterator[None]:
    """Hide what the exporter says of its own insides. Its result is checked instead."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
