"""Weights that the key `pretrained` names: a file, a folder, or a repository on the hub.

Only tensors and JSON are read from any of them, so none can run code.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from torch import nn

from ..utils.errors import InputError
from ..utils.files import user_path
from .weight_files import backbone_tensors

#: What timm and the transformers library save. The second name of the tensors is its older one.
SETTINGS_FILES = ("config.json", "preprocessor_config.json")
TENSOR_FILES = ("model.safetensors", "pytorch_model.bin")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".bin", ".ckpt", ".npz", ".pt", ".pth", ".safetensors", ".tar")


@dataclass(frozen=True)
class Weights:
    """An absolute path with the hash of its content, or else the name of a repository."""

    source: str
    hash: str | None = None
    #: The part of the file to load. None finds it.
    entry: str | None = None

    @classmethod
    def named(cls, text: str, known_hash: str | None = None) -> "Weights":
        """Read the key. With its hash known, a path need not exist until it is loaded."""
        path = user_path(text)
        if known_hash or path.exists():
            return cls(str(path.absolute()), known_hash or content_hash(path))
        if _REPOSITORY.fullmatch(text) and path.suffix.lower() not in _FILE_SUFFIXES:
            return cls(text)
        raise InputError(
            f"pretrained: {path} does not exist. Give true, false, a file, a folder, or OWNER/NAME "
            "of a ViT on the Hugging Face hub."
        )

    @property
    def in_hub_format(self) -> bool:
        """Whether it is a repository or a folder. A path that has gone is judged by its name."""
        path = Path(self.source)
        is_file = path.is_file() if path.exists() else path.suffix.lower() in _FILE_SUFFIXES
        return not (self.hash and is_file)

    def verified_path(self) -> Path:
        path = Path(self.source)
        if not path.exists():
            raise InputError(
                f"pretrained: {path} does not exist. If a run's weights have moved, put them into "
                "its folder under the same name, or correct the path in its config.json."
            )
        if (found := content_hash(path)) != self.hash:
            raise InputError(
                f"pretrained: {path} has the hash {found}, but pretrained_hash is {self.hash}. "
                "These are other weights."
            )
        return path


def content_hash(path: Path) -> str:
    """Return the start of a file's SHA-256, or of that of a model folder's files, joined."""
    files = [path]
    if path.is_dir():
        files = [path / name for name in (*SETTINGS_FILES, *TENSOR_FILES)]
    if not (files := [file for file in files if file.is_file()]):
        raise InputError(f"pretrained: {path} is neither a file nor the folder of a saved model.")
    try:
        return _hash_of(*((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files))
    except OSError as error:
        raise InputError(f"pretrained: cannot read {path}: {error.strerror}.") from None


@cache
def _hash_of(*versions: tuple[Path, int, int]) -> str:
    total = hashlib.sha256()
    for path, *_ in versions:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: total)
    return total.hexdigest()[:16]


def tensor_hash(model: nn.Module) -> bytes:
    """Return 8 bytes that name a model's weights, whatever file they came from."""
    total = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        total.update(tensor.float().contiguous().numpy().data)
    return total.digest()[:8]


def load_file_into(model: nn.Module, name: str, weights: Weights) -> None:
    if weights.in_hub_format:
        raise InputError(
            f"pretrained: {weights.source} is no file, and {name} takes only that. For a ViT of "
            "the transformers library, set convnet_type to timm's model of its shape, such as "
            "timm:vit_base_patch16_224."
        )
    try:
        path = weights.verified_path()
        model.load_state_dict(backbone_tensors(path, model.state_dict(), weights.entry))
    except RuntimeError as error:
        raise misfit(weights, name, error) from None


def misfit(weights: Weights, name: str, error: Exception) -> InputError:
    """Shorten torch's list of the tensors that do not fit."""
    lines = [line.strip() for line in str(error).splitlines()]
    faults = " ".join(line[:160] + ("…" if len(line) > 160 else "") for line in lines[1:3] or lines)
    return InputError(
        f"pretrained: {weights.source} does not fit {name}, so set convnet_type to the model that "
        f"it was saved from. {faults}"
    )
