"""Tasks and timers, which every part of the scheduler uses.

The scheduler's core does no I/O and never sleeps. It returns its API writes as a `Task`, which `component.py`
sends, and registers whatever must happen later with `Timers`.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from everynode.model.times import Instant
from everynode.reconcile.actions import Outcome, Plan


class Task(NamedTuple):
    """Writes to send, and the callback that takes their outcomes."""

    plan: Plan
    record_outcomes: Callable[[Sequence[Outcome], Instant], None]


class Timers:
    """Callbacks that are due at given times. It has no clock: the caller passes the time to `run_due`."""

    def __init__(self) -> None:
        self._heap: list[tuple[Instant, int, Callable[[], object]]] = []
        self._serial = itertools.count()

    @property
    def next(self) -> Instant | None:
        """The time of the earliest callback, or None if there is none."""
        return self._heap[0][0] if self._heap else None

    def at(self, when: Instant, call: Callable[[], object]) -> None:
        heapq.heappush(self._heap, (when, next(self._serial), call))

    def run_due(self, now: Instant) -> None:
        while self._heap and self._heap[0][0] <= now:
            heapq.heappop(self._heap)[2]()
