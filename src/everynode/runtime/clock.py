"""The clock that planners are given.

A planner is the part of a controller that decides what to write. It is passed the time and never reads a
clock itself.
"""

import time
from collections.abc import Callable

from everynode.kube.lease import elapsed
from everynode.model.times import Instant

_SLEW = 0.1
"""The most that the clock may run fast or slow, as a share of the time that passes."""


class SteadyClock:
    """A clock that follows the wall clock, but catches up with a jump gradually and never runs backwards.

    Assumed pods, expectations and holds (room that is kept free on a node for a DaemonSet's pod) each expire
    at a set time. A jump forward would expire them all at once, before the watch had shown the writes that
    they wait for. `steady` is the monotonic clock that measures how much time has really passed.
    """

    def __init__(self, steady: Callable[[], float] = elapsed) -> None:
        self._steady = steady
        self._now, self._read_at = time.time(), steady()

    def now(self) -> Instant:
        read_at = self._steady()
        passed, self._read_at = read_at - self._read_at, read_at
        self._now = min(max(time.time(), self._now + passed * (1 - _SLEW)), self._now + passed * (1 + _SLEW))
        return self._now
