"""Keeps what one DaemonSet needs on each node, with running totals, so a pass visits only changed nodes.

This is part of everynode's own DaemonSet controller, in which a pass is one reconcile of a DaemonSet. A
node's `NodeNeeds` say which pods to create, delete or orphan there, and `pod_diff.py` picks from them.
`Staging` restricts them if the DaemonSet's updates are left to the `rollout` component, which works through a
batch of nodes at a time.
"""

import heapq
from collections import Counter

from everynode.cache.store import Store
from everynode.controllers.daemonset.core.staging import Staging, staging_of
from everynode.model.daemonsets import DaemonCounts, DaemonSet
from everynode.model.pods import POD
from everynode.model.times import Instant
from everynode.placement.daemons import UpdateRevision
from everynode.reconcile.actions import earliest
from everynode.reconcile.daemon_nodes import NodeNeeds, assess

_NOTHING = NodeNeeds()


class NodeStates:
    """One DaemonSet's `NodeNeeds` for all nodes.

    The `to_*` dicts are ordered sets of node names. The *budget* is the rolling update's `maxUnavailable` or
    `maxSurge`.
    """

    def __init__(self) -> None:
        self.needs: dict[str, NodeNeeds] = {}
        self.counts = DaemonCounts()
        self.spent = 0
        """How many nodes count against the budget."""
        self.serving = 0
        """How many nodes have an available pod that is not about to be deleted."""
        self.to_create: dict[str, None] = {}
        """Nodes that need a pod, even if the budget is used up."""
        self.to_clean_up: dict[str, None] = {}
        """Nodes with pods to orphan or delete, even if the budget is used up."""
        self.to_update: dict[str, None] = {}
        """Eligible nodes whose old pod is replaced when the budget allows."""
        self.to_update_first: dict[str, None] = {}
        """Nodes whose old pod is Ready but not yet available. They already count in `spent`.

        They are not in `to_update`. With `maxSurge` there are none.
        """
        self.to_retire: dict[str, None] = {}
        """Nodes that are no longer eligible, and whose old pod is deleted when the budget allows."""
        self._changed: set[str] = set()
        self._pending_writes: Counter[str] = Counter()
        self._replace_after: dict[str, Instant] = {}
        self._timers: list[tuple[Instant, str]] = []
        self.staging: Staging | None = None
        self._computed_for: tuple[int, UpdateRevision] | None = None

    def touch(self, node: str) -> None:
        """Mark a node to be assessed again at the next `refresh`."""
        self._changed.add(node)

    def write_began(self, node: str) -> None:
        """Record a pod write for a node. Nothing more is planned there until `write_ended`."""
        self._pending_writes[node] += 1
        self.touch(node)

    def write_ended(self, node: str) -> None:
        self._pending_writes[node] -= 1
        if not self._pending_writes[node]:
            del self._pending_writes[node]
        self.touch(node)

    def move_to_end(self, node: str) -> None:
        """Put a node last in line, so that one whose pod is refused does not keep the others waiting."""
        for nodes in (self.to_create, self.to_update):
            if node in nodes:
                nodes[node] = nodes.pop(node)

    def delay_replacement(self, node: str, until: Instant) -> None:
        """Leave the node's Failed and Succeeded pods in place until the given time."""
        self._replace_after[node] = until
        self.touch(node)

    @property
    def wake_at(self) -> Instant | None:
        """When a pod next becomes available, or the back-off for replacing a finished pod ends."""
        return self._timers[0][0] if self._timers else None

    def refresh(self, cluster: Store, daemonset: DaemonSet, current: UpdateRevision, now: Instant) -> None:
        """Assess the nodes that have changed, or all of them if the DaemonSet or its revision has."""
        if self._computed_for != (daemonset.generation, current):
            self._computed_for = daemonset.generation, current
            self._replace_after.clear()
            self._changed.update(cluster.nodes, self.needs)
            self._changed.update(pod.target for pod in cluster.owned_by(POD, daemonset))
        self._follow_staging(staging_of(daemonset, current))
        while self._timers and self._timers[0][0] <= now:
            self._changed.add(heapq.heappop(self._timers)[1])
        for name in sorted(self._changed):
            node, pods = cluster.nodes.get(name), cluster.daemon_pods(daemonset, name)
            needs = assess(daemonset, current, node, pods, now)
            if self.staging is not None and node is not None:
                needs = self.staging.restrict(needs, daemonset, name, pods)
            self._record(name, self._with_waits_applied(name, needs, now))
        self._changed.clear()

    def _follow_staging(self, staging: Staging | None) -> None:
        """Store a staged rollout's new state, and mark the nodes that it affects to be assessed again."""
        old, self.staging = self.staging, staging
        if old and staging and old.good == staging.good:
            # The last good revision is the same, so only nodes that joined or left the batch are affected.
            self._changed.update(old.batch ^ staging.batch)
        elif old != staging:
            self._changed.update(self.needs)

    def _with_waits_applied(self, node: str, needs: NodeNeeds, now: Instant) -> NodeNeeds:
        """Return a node's needs without the actions that must wait for a pending write or a back-off."""
        if node in self._pending_writes:
            # Until the watch shows our write, count the node against the budget and do nothing there.
            return NodeNeeds(needs.counts, spends=needs.desired, wake_at=needs.wake_at)
        until = self._replace_after.get(node, now)
        if now < until:
            return needs._replace(finished=(), wake_at=earliest(needs.wake_at, until))
        self._replace_after.pop(node, None)
        return needs

    def _record(self, node: str, new: NodeNeeds) -> None:
        """Store a node's needs, and update the totals and the sets of nodes."""
        old = self.needs.pop(node, _NOTHING)
        if new != _NOTHING:
            self.needs[node] = new
        if new.counts != old.counts:
            sums = zip(self.counts, old.counts, new.counts, strict=True)
            self.counts = DaemonCounts(*(total - before + after for total, before, after in sums))
        self.spent += new.spends - old.spends
        self.serving += new.serves - old.serves
        for nodes, belongs in (
            (self.to_create, new.create),
            (self.to_clean_up, new.to_release or new.removals or new.finished),
            (self.to_update, new.outdated and new.desired and not new.spends),
            (self.to_update_first, new.outdated and new.spends),
            (self.to_retire, new.outdated and not new.desired),
        ):
            if belongs:
                nodes[node] = None
            else:
                nodes.pop(node, None)
        if new.wake_at is not None and new.wake_at != old.wake_at:
            heapq.heappush(self._timers, (new.wake_at, node))
