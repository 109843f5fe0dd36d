"""Computes the conditions that say what is wrong with a DaemonSet, whichever controller runs it.

Kubernetes sets none, so everynode adds its own. `ReplicaFailure` says that the API server refuses the pods,
and `DaemonsMissing` that some nodes have had no working pod for `--missing-after`. `Stalled` repeats either
for tools such as Flux, with `--set-stalled`. A cause is everynode's fixed name for why a node lacks its pod,
such as `room-taken`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import takewhile

from everynode.model.causes import Cause
from everynode.model.daemonsets import DAEMONS_MISSING, DAEMONSET, DaemonSet
from everynode.model.records import Condition, Key
from everynode.model.times import Instant, format_duration
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.missing_tracker import MissingDaemonTracker
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.actions import earliest
from everynode.reconcile.conditions import Wanted, raised
from everynode.reconcile.pod_control import FAILED_CREATE

STALLED = "Stalled"
OUR_CONDITIONS = (REPLICA_FAILURE, DAEMONS_MISSING, STALLED)

_NODES_NAMED = 3


@dataclass(slots=True)
class _MissingTimes:
    """For one generation of a DaemonSet, how long each node has lacked its pod."""

    generation: int
    recent: dict[str, Instant] = field(default_factory=dict)
    """The nodes that have lacked the pod for less than `--missing-after`, and since when, oldest first."""
    overdue: dict[Cause, set[str]] = field(default_factory=dict)
    """The nodes that have lacked the pod for longer, by cause."""

    def remove_overdue(self, node: str) -> bool:
        """Remove the node from `overdue`, and return whether it was there."""
        for nodes in self.overdue.values():
            if node in nodes:
                nodes.remove(node)
                return True
        return False


class DaemonHealth:
    """Computes ReplicaFailure, DaemonsMissing and Stalled. It calls `wake(key)` when they may change."""

    def __init__(
        self,
        reservations: ReservationCache,
        missing_after: float,
        set_stalled: bool,
        wake: Callable[[Key], None],
    ) -> None:
        self._cluster, self._wake = reservations.cluster, wake
        self._missing_after = missing_after
        self._set_stalled = set_stalled
        self._tracker = MissingDaemonTracker(reservations, wake)
        self._times: dict[Key, _MissingTimes] = {}
        self._cluster.subscribe(DAEMONSET, self._on_daemonset)

    def start_over(self) -> None:
        """Drop the timers on becoming the leader. They are rebuilt from the DaemonSets' conditions."""
        self._times.clear()
        for key in self._cluster.daemonsets:
            self._wake(key)

    def conditions(
        self, daemonset: DaemonSet, refusal: str | None, now: Instant
    ) -> tuple[Wanted, Instant | None]:
        """Return the conditions that the DaemonSet should have, and when to ask again.

        `refusal` is the API server's message, for as long as it refuses to create the DaemonSet's pods.
        """
        times = self._refresh(daemonset, now)
        failure = None if refusal is None else raised(daemonset, REPLICA_FAILURE, FAILED_CREATE, refusal, now)
        missing = self._missing_condition(daemonset, times, now)
        wanted = {REPLICA_FAILURE: failure, DAEMONS_MISSING: missing}
        if self._set_stalled:
            # A taint that bars some nodes does not keep the rollout from finishing on the others.
            blocked = any(nodes and why is not Cause.BARRED_BY_TAINT for why, nodes in times.overdue.items())
            cause = failure or (missing if blocked else None)
            wanted[STALLED] = cause and raised(daemonset, STALLED, cause.reason, cause.message, now)
        elif (stalled := daemonset.condition(STALLED)) and stalled.reason in OUR_REASONS:
            wanted[STALLED] = None
        oldest = next(iter(times.recent.values()), None)
        next_overdue = None if oldest is None else oldest + self._missing_after
        return wanted, earliest(next_overdue, self._tracker.next_refresh(daemonset.key))

    def _missing_condition(
        self, daemonset: DaemonSet, times: _MissingTimes, now: Instant
    ) -> Condition | None:
        """Return DaemonsMissing, with the most common cause as its reason, or None if no node is overdue."""
        groups = [(cause, nodes) for cause, nodes in times.overdue.items() if nodes]
        if not groups:
            return None
        groups.sort(key=lambda group: (-len(group[1]), group[0]))
        parts = [
            f"{cause} on {', '.join(nsmallest(_NODES_NAMED, nodes))}"
            + (f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else "")
            for cause, nodes in groups
        ]
        message = (
            f"{sum(len(nodes) for _, nodes in groups)} node(s) have had no working pod for over "
            f"{format_duration(self._missing_after)}: {'; '.join(parts)}. "
            f"See: everynode explain ds/{daemonset.name} -n {daemonset.namespace}"
        )
        return raised(daemonset, DAEMONS_MISSING, _reason(groups[0][0]), message, now)

    def _refresh(self, daemonset: DaemonSet, now: Instant) -> _MissingTimes:
        """Start and stop the timers of the nodes that changed, and move the expired ones to `overdue`."""
        changed: Iterable[str] = self._tracker.refresh(daemonset, now)
        missing = self._tracker.missing(daemonset.key)
        times = self._times.get(daemonset.key)
        if times is None or times.generation != daemonset.generation:
            inherited = self._times_after_restart(daemonset, missing, now) if times is None else {}
            times = self._times[daemonset.key] = _MissingTimes(daemonset.generation, inherited)
            changed = sorted(missing)
        for name in changed:
            was_overdue, entry = times.remove_overdue(name), missing.get(name)
            if entry is None or entry.starting:
                times.recent.pop(name, None)
            elif was_overdue:
                times.overdue.setdefault(entry.cause, set()).add(name)
            else:
                times.recent.setdefault(name, now)
        expired = list(takewhile(lambda name: now >= times.recent[name] + self._missing_after, times.recent))
        for name in expired:
            del times.recent[name]
            times.overdue.setdefault(missing[name].cause, set()).add(name)
        return times

    def _times_after_restart(
        self, daemonset: DaemonSet, missing: Iterable[str], now: Instant
    ) -> dict[str, Instant]:
        """Backdate the timers if DaemonsMissing is already set, so that a restart does not clear it."""
        condition = daemonset.condition(DAEMONS_MISSING)
        if condition is None or not condition.holds or daemonset.observed_generation != daemonset.generation:
            return {}
        nodes = sorted((self._cluster.nodes[name] for name in missing), key=lambda n: (n.created, n.name))
        return {node.name: min(now, max(node.created, now - self._missing_after)) for node in nodes}

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new is None and old is not None:
            self._times.pop(old.key, None)


def _reason(cause: Cause) -> str:
    """Return a cause as conditions spell their reasons: `room-taken` becomes `RoomTaken`."""
    return cause.title().replace("-", "")


OUR_REASONS = {FAILED_CREATE, *map(_reason, Cause)}
