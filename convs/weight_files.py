"""Finding a backbone's tensors in a file as trainers save it. Reading runs no code."""

import argparse
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import InputError
from ..utils.extras import import_extra
from ..utils.logs import tell_of_input

#: Plain data that trainers keep beside the weights.
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, np.ndarray, *vars(np.dtypes).values()]
_NUMPY_BUILDERS = {
    "scalar": np.float64().__reduce__()[0],
    "_reconstruct": np.empty(0).__reduce__()[0],
}
#: Of several copies of a backbone, the first of these is taken. Averaged weights are the better.
_PREFERRED = (
    *("state_dict_ema", "model_ema", "average", "state_dict", "model"),
    *("network", "teacher", "base_encoder", "encoder_q"),
)
#: Parts that serve a classifier or a pretraining task. A run's `scale` and `shift` are no weights.
_BEYOND_THE_BACKBONE = re.compile(r"(head|fc|classifier)\.|decoder|(mask_token|scale|shift)$")


def read_file(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"pretrained: {path} is only a Git LFS pointer. Run `git lfs pull`.")
    builders: list[Any] = [
        (builder, f"numpy.{core}.multiarray.{name}")
        for name, builder in _NUMPY_BUILDERS.items()
        for core in ("core", "_core")
    ]
    try:
        if start[8:9] == b"{":  # Safetensors begin with the length of their JSON header.
            return import_extra("safetensors.torch", "timm").load_file(path)
        with torch.serialization.safe_globals([*filter(callable, _HARMLESS), *builders]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        found = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"it holds a {found[1]}" if found else str(error).partition("\n")[0][:200]
        raise InputError(
            f"pretrained: {path} is damaged, or holds more than tensors ({reason}). "
            "Save a model with torch.save(model.state_dict(), FILE)."
        ) from None


def backbone_tensors(
    path: Path, expected: Collection[str], entry: str | None = None
) -> dict[str, Tensor]:
    """Return the tensors of the file's `entry`, or else of the one with the `expected` names."""
    tensors = dict(_flattened(read_file(path)))
    starts = _starts(tensors, expected)
    if entry is not None:
        starts = [start for start in starts if start.startswith(f"{entry}.")]
        if not starts:
            known = ", ".join(start[:-1] for start in _starts(tensors, expected) if start)
            raise InputError(
                f"pretrained_entry: {path} has no backbone under {entry!r}. "
                + (f"Choose from: {known}." if known else "Leave the key out.")
            )
    start = _preferred(path, starts)
    others = ", ".join(other[:-1] for other in starts if other != start)
    if start:
        choice = f" pretrained_entry can choose {others}." if others else ""
        tell_of_input(f"Taking the weights under {start[:-1]} in {path.name}.{choice}")
    inside = {n.removeprefix(start): t for n, t in tensors.items() if n.startswith(start)}
    unused = [n for n in inside if n not in expected and _BEYOND_THE_BACKBONE.match(n)]
    if unused:
        parts = dict.fromkeys(name.partition(".")[0] for name in unused)
        tell_of_input(f"Leaving out these parts of {path.name}: {', '.join(parts)}.")
    return {name: tensor for name, tensor in inside.items() if name not in unused}


def _flattened(content: Any, start: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{start}{name}", value
        yield from _flattened(value, f"{start}{name}.")


def _starts(names: Collection[str], expected: Collection[str]) -> list[str]:
    """Return the beginnings of names under which the file has a whole backbone."""
    counts = Counter(
        name[:place]
        for name in names
        for place in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[place:] in expected
    )
    most = max(counts.values(), default=0)
    if 2 * most >= len(expected):
        return [start for start, count in counts.items() if count == most]
    # The names are another library's, which timm may know how to translate.
    wrapper = re.compile(r"((state_dict|model)(_ema)?\.)?(module\.|_orig_mod\.)*")
    found = {match[0] for name in names if (match := wrapper.match(name))}
    return sorted(found - {""}) or [""]


def _preferred(path: Path, starts: list[str]) -> str:
    for word in _PREFERRED:
        starts = [start for start in starts if word in start.split(".")] or starts
    if len(starts) > 1:
        raise InputError(
            f"pretrained: {path} holds several backbones. Set pretrained_entry to one of: "
            f"{', '.join(start[:-1] for start in starts)}."
        )
    return starts[0]
