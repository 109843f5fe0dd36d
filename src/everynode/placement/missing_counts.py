"""Counts the nodes that lack each daemon, by cause, and adds up the time for which they have lacked it.

A daemon is a DaemonSet's pod, and a cause is everynode's fixed name for why a node has no working one, such
as `room-taken`. `MissingDaemonTracker` classifies the nodes, and `runtime/missing_metrics.py` exports these
totals.
"""

from collections import Counter

from everynode.model.causes import Cause
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.placement.missing_tracker import MissingDaemonTracker
from everynode.placement.reservation_cache import ReservationCache


class MissingDaemonCounts:
    """The values of the missing-daemon metrics.

    Virtual nodes are left out, because they can never run a daemon and so would count for ever.
    """

    def __init__(self, reservations: ReservationCache) -> None:
        self.nodes: dict[Key, Counter[Cause]] = {}
        """For each DaemonSet, its missing nodes by cause, less those whose pod is still allowed to start."""
        self.node_seconds: dict[Key, float] = {}
        """For each DaemonSet, the time that nodes have spent without it, summed."""
        self._cluster = reservations.cluster
        self._tracker = MissingDaemonTracker(reservations)
        self._all_missing: dict[Key, int] = {}
        self._outdated: set[Key] = set()
        """The DaemonSets whose nodes have changed since they were last summed."""
        self._accrued_at: Instant | None = None
        self._cluster.subscribe(DAEMONSET, self._on_daemonset)

    def recount(self, key: Key, now: Instant, limit: int | None = None) -> bool:
        """Classify up to `limit` changed nodes of a DaemonSet, and return whether there are more to do."""
        daemonset = self._cluster.daemonsets.get(key)
        if daemonset is None:
            return False
        if self._tracker.refresh(daemonset, now, limit) or key not in self.nodes:
            self._outdated.add(key)
        if self._tracker.has_changes(key):
            return True
        if key in self._outdated:
            self._outdated.remove(key)
            nodes = self._cluster.nodes
            entries = [
                entry
                for name, entry in self._tracker.missing(key).items()
                if name in nodes and not (entry.cause is Cause.NODE_UNUSABLE and nodes[name].virtual)
            ]
            self.nodes[key] = Counter(entry.cause for entry in entries if not entry.starting)
            self._all_missing[key] = len(entries)
        return False

    def accrue(self, now: Instant) -> None:
        """Add the time since the last call to `node_seconds`, once for each missing node."""
        passed = 0.0 if self._accrued_at is None else max(0.0, now - self._accrued_at)
        self._accrued_at = now
        for key, missing in self._all_missing.items():
            self.node_seconds[key] = self.node_seconds.get(key, 0.0) + missing * passed

    def suspend(self) -> None:
        """Add no time until after the next `accrue`, because this replica does not know what is missing."""
        self._accrued_at = None

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new is None and old is not None:
            self._outdated.discard(old.key)
            for table in (self.nodes, self.node_seconds, self._all_missing):
                table.pop(old.key, None)
