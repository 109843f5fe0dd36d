"""Decides whether to refuse a preemption that a daemon's pod does not really need.

The guard is the webhook that keeps ("holds") room on a node for a DaemonSet's pod, by refusing the bindings
of other pods.

The scheduler counts a pod on a node as soon as it chooses that node, before the guard reviews the binding. So
on a joining node, it sees held room as taken by pods that the guard is about to refuse. A daemon of higher
priority would then preempt, although it fits. The scheduler's first step is to set a condition on each
victim, and the guard reviews that write.
"""

from everynode.controllers.guard.core.hold_expiry import hold_id
from everynode.controllers.guard.core.holds import HoldPolicy
from everynode.controllers.guard.core.node_view import ReviewedNode, could_be_scheduled
from everynode.controllers.guard.core.overcommit import OvercommitCheck
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement.unsupported import unsupported_feature


class PreemptionReviewer:
    """Judges the write with which the scheduler marks a pod as a preemption victim."""

    def __init__(self, holds: HoldPolicy, overcommit: OvercommitCheck) -> None:
        self._holds, self._overcommit, self._cluster = holds, overcommit, holds.reservations.cluster

    def is_needless(self, victim: Pod, now: Instant) -> bool:
        """Return True if a daemon that already has its room explains the preemption, and no other pod does.

        The scheduler does not say for which pod it preempts. If that is a pod which our cache has yet to
        show, its next attempt is admitted.
        """
        if victim.deleted is not None:
            return False
        # A victim that is only assumed has no node yet, and could be on any.
        node = self._cluster.nodes.get(victim.node)
        if victim.node and (node is None or not self._is_contested(node, now)):
            return False
        daemons = self._holds.reservations.eligible(node) if node else self._holds.reservations.daemons()
        protected = (each for each in daemons if self._holds.scope.covers_daemonset(each.daemonset))
        if not any(daemon.requirements.outranks(victim.requirements) for daemon in protected):
            return False
        preemptors = (
            pod for pod in self._cluster.unbound_pods() if pod.requirements.outranks(victim.requirements)
        )
        return not any(self._may_need_victims(pod, node, now) for pod in preemptors)

    def _is_contested(self, node: Node, now: Instant) -> bool:
        if self._overcommit.has_recently_bound(node, now):
            return True
        return any(hold.missing for hold in self._holds.held_on(self._view(node), now).holds)

    def _may_need_victims(self, pod: Pod, node: Node | None, now: Instant) -> bool:
        if self._cluster.ledger.get(pod) is not None or pod.requirements.gates:
            return False
        if node is not None and not could_be_scheduled(self._cluster, pod, node):
            return False
        target = self._cluster.nodes.get(pod.pinned_to)
        if unsupported_feature(pod.requirements, self._cluster, target):
            return True
        return not (pod.is_daemon and target is not None and self._has_held_room(pod, target, now))

    def _has_held_room(self, pod: Pod, node: Node, now: Instant) -> bool:
        """Return True if the daemon's pod fits on its node now, in room that the guard still holds for it."""
        view, timers = self._view(node), self._holds.state.timers
        return not view.overflows(pod) and any(
            hold.pod is pod and not timers.has_expired(node.name, hold_id(hold), now)
            for hold in self._holds.held_on(view, now).holds
        )

    def _view(self, node: Node) -> ReviewedNode:
        return ReviewedNode(node, self._cluster, exact=True)
