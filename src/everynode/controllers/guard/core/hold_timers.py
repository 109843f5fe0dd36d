"""Measures for how long the guard has kept workloads out of each daemon's room on each node.

Room that the guard keeps free for one daemon on one node, by refusing other pods' bindings, is a hold. It
expires once its timer has counted `max_hold` seconds. This module only stores the timers, and
`hold_expiry.py` decides when they pause and end.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from everynode.model.times import Instant


class HoldId(NamedTuple):
    """Names a hold on one node. It leaves out the revision, so that editing a DaemonSet restarts no timer."""

    daemonset_uid: str
    missing: bool
    """False if the hold is for the next revision of a running daemon.

    Such a hold has its own timer, so that a full `max_hold` is left once the old pod is deleted.
    """


@dataclass(slots=True)
class HoldTimer:
    """Counts the seconds since a hold's first refusal, less those for which it was paused."""

    started: Instant
    counted_at: Instant
    paused_until: Instant
    spent: float = 0.0
    """The seconds that had been counted by `counted_at`."""
    reported: bool = False
    """True once the expiry has been reported."""

    def elapsed(self, now: Instant) -> float:
        """Return the seconds that have been counted by `now`."""
        return self.spent + max(0.0, now - max(self.counted_at, self.paused_until))

    def pause_until(self, when: Instant, now: Instant) -> None:
        """Count nothing from now until `when`. A time in the past lets the timer run."""
        self.spent, self.counted_at, self.paused_until = self.elapsed(now), now, when

    def expires_at(self, max_hold: float) -> Instant:
        return max(self.counted_at, self.paused_until) + max_hold - self.spent


class HoldTimers:
    """The timers of all the holds for which a workload has been refused, by node."""

    def __init__(self, max_hold: float) -> None:
        self.max_hold = max_hold
        self._timers: dict[str, dict[HoldId, HoldTimer]] = {}
        self.defended: dict[str, set[str]] = {}
        """For each node, the UIDs of the DaemonSets whose room a refused pod would certainly have taken."""

    def nodes(self) -> Collection[str]:
        return self._timers.keys()

    def on(self, node: str) -> Mapping[HoldId, HoldTimer]:
        """Return the timers of one node's holds."""
        return self._timers.get(node, {})

    def has_expired(self, node: str, hold: HoldId, now: Instant) -> bool:
        timer = self.on(node).get(hold)
        return (timer.elapsed(now) if timer else 0.0) >= self.max_hold

    def still_running(self, node: str, since: Instant, now: Instant) -> bool:
        """Return True if a hold that had started on the node by `since` has not expired."""
        timers = self.on(node).values()
        return any(timer.started <= since and timer.elapsed(now) < self.max_hold for timer in timers)

    def start(self, node: str, hold: HoldId, paused_until: Instant, now: Instant) -> bool:
        """Start the hold's timer. Return False if it had been started already."""
        timers = self._timers.setdefault(node, {})
        if hold in timers:
            return False
        timers[hold] = HoldTimer(now, now, paused_until)
        return True

    def forget(self, node: str) -> None:
        """Remove all of a node's timers."""
        self._timers.pop(node, None)
        self.defended.pop(node, None)

    def drop(self, node: str, hold: HoldId) -> None:
        """Remove the timer of one hold."""
        del self._timers[node][hold]
        if not self._timers[node]:
            del self._timers[node]
