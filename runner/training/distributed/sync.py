"""Keeping the processes of a run alike, so that each is a copy of the first."""

import io
from typing import Any

import torch

from ....models.core.base import Learner
from ....models.core.state import learner_state, place_attributes
from ....utils.distributed import process_group
from ....utils.errors import InputError
from ....utils.hashing import checksum


def require_same_on_all_ranks(facts: dict[str, Any]) -> None:
    """Refuse processes that would compute different things from the same gradient."""
    first, *others = process_group().all_gather(facts)
    for rank, other in enumerate(others, 1):
        for name in (name for name in first | other if first.get(name) != other.get(name)):
            raise InputError(
                f"All processes of a run must be alike, but {name} is {first.get(name)} in "
                f"process 0 and {other.get(name)} in process {rank}."
            )


def sync_learner(learner: Learner) -> None:
    """Give all processes the first one's learner, if a GPU's rounding or chance has parted them."""
    if (
        process_group().world_size > 1
        and len(set(process_group().all_gather(checksum([learner_state(learner)])))) > 1
    ):
        state = broadcast_tensors(learner_state(learner))
        if not process_group().is_main:
            load_learner_state(learner, state)


def broadcast_tensors(value: Any = None) -> Any:
    """Return the first process's tensors and plain data. The others get them on the CPU."""
    if process_group().world_size == 1:
        return value
    buffer = io.BytesIO()
    torch.save(value if process_group().is_main else None, buffer)
    sent = process_group().broadcast(buffer.getvalue())
    return (
        value if process_group().is_main else torch.load(io.BytesIO(sent), "cpu", weights_only=True)
    )


def load_learner_state(learner: Learner, state: dict[str, Any]) -> None:
    learner.load_state_dict(state["modules"])
    vars(learner).update(state["attributes"])
    place_attributes(learner, learner.device)
