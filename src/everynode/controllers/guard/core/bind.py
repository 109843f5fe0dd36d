"""Decides which daemon pods the guard binds itself.

The stock scheduler can take minutes to reach a daemon's pod behind a backlog. Even then it may find no room,
because it counts the pods that the guard is about to refuse.

So the guard, which keeps a node's room free for a DaemonSet's pod by refusing other pods' bindings, sends
that pod's Binding itself once it passes every filter. A hold is the room kept for one daemon on one node. The
ledger counts a binding against its node until the watch shows it, like kube-scheduler's assumed pods.

The worker calls `plan`, then `commit`, and then sends the Binding. It calls `withdraw` if the Binding surely
did not happen. The "overcommit check" refuses pods that the scheduler chose before it saw the guard's
binding, and that no longer fit. A `view` is a node together with its pods.
"""

from collections.abc import Callable, Collection

from everynode.controllers.guard.core import events
from everynode.controllers.guard.core.daemon_history import STOCK_SCHEDULER
from everynode.controllers.guard.core.holds import HoldPolicy
from everynode.controllers.guard.core.local_volumes import LocalVolumes
from everynode.controllers.guard.core.node_view import ReviewedNode, could_be_scheduled
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.model.webhooks import BOUND_BY, GUARD
from everynode.placement.daemon_reservation import NodeReservations
from everynode.placement.filters import Filters
from everynode.placement.unsupported import unsupported_feature
from everynode.reconcile.actions import Bind, Plan, earliest

HEAD_START = 1.0
"""On a node where the guard has refused nothing, the scheduler gets this long to bind the daemon itself.

If the guard bound at once, the daemon could take the room of the pod for which the node was launched. The
autoscaler would then launch another node for that pod, again and again.
"""
BIND_RETRY = 1.0
"""After the API server has refused the guard's binding of a pod, the guard waits this long to try again."""
_RECHECK = 2.0
"""Seconds after which a daemon's pod that cannot be bound is checked again.

Nominations, volumes and the pods of other nodes can change the answer without any event for this node.
"""


def awaited_on(pod: Pod) -> str | None:
    """Return the node for which a daemon's pod waits, if the stock scheduler is the one to place it."""
    if pod.node or not (pod.is_daemon and pod.active):
        return None
    return (pod.pinned_to or None) if pod.requirements.scheduler_name == STOCK_SCHEDULER else None


class DaemonBinder:
    """Plans the guard's own bindings of daemon pods, and counts them until the watch shows them.

    `unreviewed` returns the namespaces whose bindings the API server does not send to the guard.
    """

    def __init__(
        self, holds: HoldPolicy, volumes: LocalVolumes, unreviewed: Callable[[], Collection[str]] = frozenset
    ) -> None:
        self._holds, self._volumes, self._unreviewed = holds, volumes, unreviewed
        self._cluster, self._state = holds.reservations.cluster, holds.state

    def plan(self, name: str, now: Instant) -> Plan:
        """Return at most one binding for the node.

        Committing it changes the node's room, which queues the node again for its next daemon.
        """
        node = self._cluster.nodes.get(name)
        if node is None:
            return Plan()
        view = ReviewedNode(node, self._cluster, exact=True)
        room, everything = self._holds.held_on(view, now), self._holds.all_reservations(view)
        # `room` is what the guard holds. `everything` adds the daemons that it holds no room for now.
        wake_at = now + _RECHECK if len(room.holds) < len(everything.holds) else None
        for hold in room.holds:
            pod = hold.pod
            # A pod with a volume claim needs the scheduler's own volume binder.
            if pod is None or awaited_on(pod) != name or pod.claims:
                continue
            if unsupported_feature(pod.requirements, self._cluster, node):
                continue
            due = self._due(pod, view, room, now)
            if due <= now:
                why = "a daemon's pod fits, and the scheduler has not bound it"
                news = events.daemon_bound(hold.daemon.daemonset, pod, node)
                return Plan([[Bind(pod, name, annotations={BOUND_BY: GUARD}, why=why, events=news)]])
            wake_at = earliest(wake_at, due)
        return Plan(wake_at=wake_at)

    def commit(self, bind: Bind, now: Instant) -> None:
        """Count the binding and start the overcommit check.

        Call it before sending, with no `await` since `plan`.
        """
        self._state.bound_at[bind.node] = now
        self._state.note_admission(bind.pod, bind.node, now)

    def withdraw(self, bind: Bind, now: Instant, refused: bool) -> None:
        """Stop counting a binding that was not sent, or that was `refused`, as another webhook may do."""
        self._cluster.ledger.forget(bind.pod)
        if refused:
            record = self._state.of(bind.pod)
            record.bind_failed_at, record.bind_failures = now, record.bind_failures + 1

    def _due(self, pod: Pod, view: ReviewedNode, room: NodeReservations, now: Instant) -> Instant:
        """Return when to bind the pod, or when to look at it again."""
        record, name = self._state.of(pod), view.node.name
        # Wait if the pod would take room that is held for another daemon, or might not be able to run.
        if room.holds_broken_by(pod) or not self._is_safe(pod, view):
            record.bindable_since = None
            return now + _RECHECK
        if record.bindable_since is None:
            record.bindable_since = now
        has_refused = name in self._state.timers.nodes() or name in self._state.awaiting_ready
        return max(
            record.bindable_since + (0.0 if has_refused else HEAD_START), record.bind_failed_at + BIND_RETRY
        )

    def _is_safe(self, pod: Pod, view: ReviewedNode) -> bool:
        """Return True if the pod passes every filter, and leaves room for the pods that we cannot refuse."""
        node = view.node
        # A pod ahead in the scheduler's queue may be about to get a local volume here, and would be stranded
        # if we took its room. Once the daemon's pod is marked Unschedulable, no such pod is ahead of it.
        if view.has_unknown_pods or (not pod.unschedulable and self._volumes.may_be_claimed_soon(node)):
            return False
        filters = Filters(self._cluster, pod)
        coming = self._pods_we_cannot_refuse(node, pod)
        return not filters.run(node) and not (coming and filters.run(node, beside=coming))

    def _pods_we_cannot_refuse(self, node: Node, daemon_pod: Pod) -> list[Pod]:
        """Return the pods that may be bound to the node and that the guard cannot refuse.

        These are the pods nominated to it, those that a volume ties to it, and those that get no review.
        """
        pods = [*self._cluster.nominees(node.name), *self._volumes.pods_tied_to(node)]
        if namespaces := self._unreviewed():
            unreviewed = (each for each in self._cluster.unbound_pods() if each.namespace in namespaces)
            pods += [each for each in unreviewed if could_be_scheduled(self._cluster, each, node)]
        uncounted = {each.uid: each for each in pods if self._cluster.ledger.get(each) is None}
        uncounted.pop(daemon_pod.uid, None)
        return list(uncounted.values())
