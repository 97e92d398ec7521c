"""Stopping at a safe point when asked to."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...utils.distributed import process_group
from ...utils.errors import FladError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(FladError):
    """A signal stopped the run, and its state is saved."""

    def __init__(self, number: int) -> None:
        self.number, self.exit_code = number, 128 + number
        super().__init__(
            f"Stopped by {signal.Signals(number).name}, and saved. "
            "Run the same command again (without --fresh) to resume."
        )


class StopRequest:
    number: int | None = None

    def agreed(self) -> int:
        """Return the signal that any process of the run has received, or 0. All must ask."""
        return process_group().all_reduce_max(self.number or 0)

    def check(self) -> None:
        if number := self.agreed():
            raise Interrupted(number)


@contextmanager
def deferred(numbers: Sequence[int] = STOP_SIGNALS) -> Iterator[StopRequest]:
    """Note these signals for the loop to act on. A second Ctrl-C stops at once.

    A closed terminal counts as SIGTERM does, except under nohup. Check the request once more
    after the block, or a signal in its last moments is lost.
    """
    request, hang_up = StopRequest(), getattr(signal, "SIGHUP", None)
    if hang_up and signal.SIGTERM in numbers and signal.getsignal(hang_up) == signal.SIG_DFL:
        numbers = (*numbers, hang_up)

    def note(number: int, frame: object) -> None:
        if number == request.number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = request.number or number

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
