"""When a timed save is due."""

import math

SHORTEST_S = 30
LONGEST_S = 1800


def interval_s(
    every_steps: int | None, every_s: float | None, stall_s: float = 0, total_s: float = 0
) -> float:
    """The time to the next timed save, given what the last save cost training and how long it took in all.

    Left to us, saving stalls training for about 1% of the time and keeps the disk busy for 10%. Past half
    an hour, the work at risk matters more than that.
    """
    if every_s is not None:
        return every_s
    if every_steps is not None:
        return math.inf
    return max(SHORTEST_S, min(LONGEST_S, max(100 * stall_s, 10 * total_s)), 2 * total_s)
