"""Keeps the classification of every node and DaemonSet up to date, at a cost proportional to the changes.

To classify is to decide whether a node lacks a working pod of a DaemonSet, and for which cause, as
`missing_daemons.py` does. The DaemonSet conditions and the metrics read the results. `nowhere` is set for a
DaemonSet whose template admits no node although it evidently should.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from everynode.model.causes import Cause
from everynode.model.daemonsets import (
    CONTROLLER_REVISION,
    DAEMONSET,
    EXPECT_NODES,
    ControllerRevision,
    DaemonSet,
)
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL, NodeClaim, NodePool
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.placement.arrival_order import pod_came_late
from everynode.placement.daemon_coverage import RunsNowhere, runs_nowhere
from everynode.placement.eligibility import initialize_alike
from everynode.placement.missing_daemons import DaemonClassifier, MissingDaemon, Obstacle
from everynode.placement.node_health import is_unready
from everynode.placement.pod_health import pod_health
from everynode.placement.reservation_cache import ReservationCache

_RECHECK_INFERRED = 60.0
"""Seconds after which a cause is worked out again, if it was inferred from the daemon pods of other nodes."""


class MissingNode(NamedTuple):
    """A node that lacks a daemon."""

    cause: Cause
    starting: bool
    """True while the pod is within the time that its probes or init containers allow it."""


@dataclass(slots=True)
class _Tracked:
    """What is known about one DaemonSet."""

    changed: set[str]
    """The nodes to classify again."""
    missing: dict[str, MissingNode] = field(default_factory=dict)
    timers: list[tuple[Instant, str]] = field(default_factory=list)
    """A heap of the times at which a node must be classified again."""
    timer_of: dict[str, Instant] = field(default_factory=dict)
    nowhere: RunsNowhere | None = None
    nowhere_is_stale: bool = True


class MissingDaemonTracker:
    """Tracks the DaemonSets that `refresh` has been called for. It calls `wake(key)` when one has changes.

    A node that is down or starting is left out unless the DaemonSet controller counts it. That is a fault
    of the node, which Kubernetes already reports, and it would otherwise mark every DaemonSet as faulty.
    """

    def __init__(
        self, reservations: ReservationCache, wake: Callable[[Key], None] = lambda key: None
    ) -> None:
        self._reservations, self._cluster = reservations, reservations.cluster
        self._wake = wake
        self._tracked: dict[Key, _Tracked] = {}
        reservations.subscribe(self._on_room)
        self._cluster.subscribe(NODE, self._on_node)
        self._cluster.subscribe(POD, self._on_pod)
        self._cluster.subscribe(DAEMONSET, self._on_daemonset)
        self._cluster.subscribe(CONTROLLER_REVISION, self._on_revision)
        self._cluster.subscribe(NODE_POOL, self._on_pool)
        self._cluster.subscribe(NODE_CLAIM, self._on_claim)

    def missing(self, key: Key) -> Mapping[str, MissingNode]:
        """Return the nodes that lacked the DaemonSet at its last refresh, by name."""
        tracked = self._tracked.get(key)
        return tracked.missing if tracked else {}

    def has_changes(self, key: Key) -> bool:
        """Return whether a refresh with a limit has left nodes to classify."""
        return key in self._tracked and bool(self._tracked[key].changed)

    def next_refresh(self, key: Key) -> Instant | None:
        """Return when the DaemonSet must be refreshed even if no object changes."""
        tracked = self._tracked[key]
        while tracked.timers and tracked.timer_of.get(tracked.timers[0][1]) != tracked.timers[0][0]:
            heapq.heappop(tracked.timers)
        times = (tracked.timers[0][0] if tracked.timers else None, tracked.nowhere and tracked.nowhere.until)
        return min(filter(None, times), default=None)

    def refresh(self, daemonset: DaemonSet, now: Instant, limit: int | None = None) -> list[str]:
        """Classify up to `limit` changed nodes, and return those whose entry in `missing` has changed."""
        tracked = self._tracked.get(daemonset.key)
        if tracked is None:
            tracked = self._tracked[daemonset.key] = _Tracked(set(self._cluster.nodes))
        self._refresh_nowhere(tracked, daemonset, now)
        while tracked.timers and tracked.timers[0][0] <= now:
            when, name = heapq.heappop(tracked.timers)
            if tracked.timer_of.get(name) == when:
                del tracked.timer_of[name]
                tracked.changed.add(name)
        refused = self._reservations.daemon(daemonset).refused
        classifier = DaemonClassifier(self._reservations, daemonset, now, tracked.nowhere, refused)
        names = sorted(islice(tracked.changed, limit))
        tracked.changed.difference_update(names)
        return [name for name in names if self._reclassify(tracked, classifier, name, now)]

    def _refresh_nowhere(self, tracked: _Tracked, daemonset: DaemonSet, now: Instant) -> None:
        old = tracked.nowhere
        if tracked.nowhere_is_stale or (old and old.until is not None and now >= old.until):
            new = tracked.nowhere = runs_nowhere(self._reservations, daemonset, now)
            tracked.nowhere_is_stale = False
            if old and new and old.cause is new.cause:
                tracked.changed |= old.nodes ^ new.nodes
            else:
                tracked.changed.update(*(each.nodes for each in (old, new) if each))

    def _reclassify(self, tracked: _Tracked, classifier: DaemonClassifier, name: str, now: Instant) -> bool:
        """Bring one node's entry up to date, and return whether it changed."""
        node = self._cluster.nodes.get(name)
        found = classifier.classify(node) if node else None
        old, new = tracked.missing.pop(name, None), _entry_for(found, now)
        if new is not None:
            tracked.missing[name] = new
        when = classifier.next_change(node) if node else None
        if found and found.room and pod_came_late(found.room.shortage, found.room.filled):
            when = min(when or math.inf, now + _RECHECK_INFERRED)
        if when is None:
            tracked.timer_of.pop(name, None)
        elif tracked.timer_of.get(name) != when:
            tracked.timer_of[name] = when
            heapq.heappush(tracked.timers, (when, name))
        return old != new

    def _mark(self, key: Key, nodes: Iterable[str], coverage: bool = False) -> None:
        """Mark nodes of a DaemonSet as changed. `coverage` says that `runs_nowhere` may have changed too."""
        if (tracked := self._tracked.get(key)) is not None:
            tracked.changed.update(nodes)
            tracked.nowhere_is_stale |= coverage
            if tracked.changed or coverage:
                self._wake(key)

    def _on_room(self, name: str | None) -> None:
        node = None if name is None else self._cluster.nodes.get(name)
        # Whether a leaving node needs its daemons, and whether an unready node was ever Ready, depend on the
        # node's other pods.
        unsettled = node is not None and (is_being_removed(node) or is_unready(node))
        for key, tracked in self._tracked.items():
            if name is None:
                self._mark(key, tracked.missing)
            elif unsettled or name in tracked.missing:
                self._mark(key, [name])

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old and new and old.admits_like(new) and _health_of(old) == _health_of(new):
            return
        if node := new or old:
            for key in self._tracked:
                self._mark(key, [node.name], coverage=True)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            if pod.is_daemon and (daemonset := self._cluster.owner_of(pod, DAEMONSET)):
                node = self._cluster.nodes.get(pod.target)
                self._mark(daemonset.key, [pod.target], coverage=bool(node and node.taints))
            if pod.nominated_node:
                self._on_room(pod.nominated_node)
        if old and new and new.node and (old.phase, old.bound_at) != (new.phase, new.bound_at):
            self._on_room(new.node)

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new is None:
            self._tracked.pop(old.key if old else "", None)
        elif old is not None and _demands_of(old) != _demands_of(new):
            self._mark(new.key, self._cluster.nodes, coverage=True)

    def _on_revision(self, old: ControllerRevision | None, new: ControllerRevision | None) -> None:
        for revision in filter(None, (old, new)):
            if daemonset := self._cluster.owner_of(revision, DAEMONSET):
                # A pod that a taint keeps on an expected node counts only if it is of the current revision.
                expects = EXPECT_NODES in daemonset.annotations
                nodes = self._cluster.nodes if expects else self.missing(daemonset.key)
                self._mark(daemonset.key, nodes, coverage=True)

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if not old or not new or not initialize_alike(old, new):
            for key in self._tracked:
                self._mark(key, self._cluster.nodes, coverage=True)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        for claim in filter(None, (old, new)):
            if claim.node:
                self._on_room(claim.node)


def _entry_for(found: MissingDaemon | None, now: Instant) -> MissingNode | None:
    if found is None or (found.cause is Cause.NODE_UNUSABLE and not found.desired):
        return None
    expected_by = None
    if found.obstacle is Obstacle.POD_NOT_SERVING and found.pod is not None:
        expected_by = pod_health(found.pod, now).expected_by
    return MissingNode(found.cause, starting=expected_by is not None and now < expected_by)


def _health_of(node: Node) -> tuple[object, ...]:
    readiness = node.readiness and (node.readiness.status, node.readiness.since)
    return node.deleted, readiness, node.labelled


def _demands_of(daemonset: DaemonSet) -> tuple[object, ...]:
    return daemonset.template, daemonset.deleted, daemonset.annotations.get(EXPECT_NODES)
