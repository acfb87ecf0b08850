"""Polling that is quick at first, and slows down as the wait grows."""

import time
from collections.abc import Iterator


def pause_s(waited_s: float) -> float:
    """How long to sleep before the next try. It adds at most 5% to the wait."""
    return min(1, 0.005 + waited_s / 20)


def tries(timeout_s: float) -> Iterator[None]:
    """Yields once for each try, and sleeps in between. It ends when the time is up."""
    started = time.monotonic()
    yield
    while (waited_s := time.monotonic() - started) < timeout_s:
        time.sleep(pause_s(waited_s))
        yield
