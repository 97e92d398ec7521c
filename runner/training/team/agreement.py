"""Keeping the processes of a run alike, so that each is a copy of the first."""

import io
from typing import Any

import torch

from ....models.core.base import Learner
from ....models.core.state import learner_state, place_attributes
from ....utils.errors import InputError
from ....utils.hashing import checksum
from ....utils.team import team


def require_alike(facts: dict[str, Any]) -> None:
    """Refuse processes that would compute different things from the same gradient."""
    first, *others = team().gather(facts)
    for rank, other in enumerate(others, 1):
        for name in (name for name in first | other if first.get(name) != other.get(name)):
            raise InputError(
                f"All processes of a run must be alike, but {name} is {first.get(name)} in "
                f"process 0 and {other.get(name)} in process {rank}."
            )


def keep_alike(learner: Learner) -> None:
    """Give all processes the first one's learner, if a GPU's rounding or chance has parted them."""
    if team().size > 1 and len(set(team().gather(checksum([learner_state(learner)])))) > 1:
        state = copied_from_first(learner_state(learner))
        if not team().first:
            take_state(learner, state)


def copied_from_first(value: Any = None) -> Any:
    """Return the first process's tensors and plain data. The others get them on the CPU."""
    if team().size == 1:
        return value
    buffer = io.BytesIO()
    torch.save(value if team().first else None, buffer)
    sent = team().from_first(buffer.getvalue())
    return value if team().first else torch.load(io.BytesIO(sent), "cpu", weights_only=True)


def take_state(learner: Learner, state: dict[str, Any]) -> None:
    learner.load_state_dict(state["modules"])
    vars(learner).update(state["attributes"])
    place_attributes(learner, learner.device)
