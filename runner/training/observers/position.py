"""Leaving word of where a run is, for the command `status`."""

import socket
import time
from bisect import bisect_right
from contextlib import suppress
from functools import partial
from typing import Any

from ....models.core.phase import Phase
from ....utils.errors import FladError
from ...store.folder import Position, RunFolder
from ..plan import PlannedPhase
from . import Observer, View
from .pace import Pace

_SECONDS_BETWEEN_WRITES = 10


class PositionWriter(Observer):
    def __init__(self, folder: RunFolder, pace: Pace) -> None:
        self._folder, self._pace, self._due = folder, pace, 0.0

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        self._plan = plan

    def wants_step(self, view: View) -> bool:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES
            with suppress(FladError):  # Training does not depend on it.
                self._folder.save_position(self._position(view))
        return False

    def results(self, view: View) -> dict[str, Any]:
        self._folder.save_position(None)
        return {}

    def _position(self, view: View) -> Position:
        plan, epochs = self._plan, self._plan.schedule.epochs
        first_step = partial(plan.schedule.first_step, images=plan.images)
        epoch = bisect_right(range(epochs), view.progress.current.step, key=first_step)
        done, left = self._pace.share_done(view), self._pace.seconds_left(view)
        return Position(plan.task, epoch, epochs, socket.gethostname(), done, left)
