"""Decides when to run the next provisioning pass, so that pods that arrive together are packed together.

A pass is one run of the solver, which chooses the nodes to launch for all pending pods. A trigger is any
change that could alter that choice, such as a new unschedulable pod. The two durations are `--batch-idle` and
`--batch-max`.
"""

from everynode.model.times import Instant
from everynode.reconcile.actions import earliest


class Batcher:
    """A batch closes `idle` seconds after its last trigger, or `longest` seconds after its first."""

    def __init__(self, idle: float, longest: float) -> None:
        self._idle, self._longest = idle, longest
        self._opened: Instant | None = None
        self._last_trigger = 0.0
        self._recheck_at: Instant | None = None

    def trigger(self, now: Instant) -> None:
        """Open a batch or extend the open one, because something that affects launches has changed."""
        self._last_trigger = now
        if self._opened is None:
            self._opened = now

    def recheck_at(self, when: Instant) -> None:
        """Ask for a pass at this time even if nothing triggers one."""
        self._recheck_at = earliest(self._recheck_at, when)

    def close(self) -> None:
        self._opened = self._recheck_at = None

    @property
    def due(self) -> Instant | None:
        """When the next pass should run, or None if none is needed."""
        if self._opened is None:
            return self._recheck_at
        return min(self._last_trigger + self._idle, self._opened + self._longest)
