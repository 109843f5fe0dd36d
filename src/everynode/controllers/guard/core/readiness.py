"""Hold until Ready: keeps workloads off a new node until the daemons that ask for it are Ready there.

A DaemonSet asks with the annotation `everynode.io/hold-until-ready`, as a security agent might. The guard, a
webhook on pod bindings, then refuses other pods on that node, so no taint is needed. The node is opened
(released) without the daemon for any `OpenReason`. To mark a node is to annotate it so that Karpenter does
not remove it as empty meanwhile, which `node_marks.py` does.

A `view` is a node together with its pods. `HoldPolicy` says for which daemons the guard keeps room free on a
node. A daemon that has neither a pod nor such room there is not waited for.
"""

from collections.abc import Sequence
from enum import StrEnum

from everynode.controllers.guard.core.holds import HoldPolicy, ready_since
from everynode.controllers.guard.core.node_view import ReviewedNode
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.karpenter import INITIALIZED_LABEL, KARPENTER_POOL_HASH, NODE_POOL, POOL_LABEL
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.times import Instant
from everynode.placement.admission import BUILT_IN_PRIORITIES
from everynode.placement.daemons import Daemon
from everynode.placement.evictability import DO_NOT_DISRUPT

HOLD_UNTIL_READY = "everynode.io/hold-until-ready"

_CRITICAL_PRIORITY = min(BUILT_IN_PRIORITIES.values())
_FLEET_VERDICT_TTL = 1.0
_KARPENTER_SPARES = 10.0
"""For this many seconds, Karpenter spares a new node that it launched for pods, even if it stays empty."""


class OpenReason(StrEnum):
    """Why a new node is opened to workloads although a daemon is not Ready on it."""

    DEADLINE = "the deadline has passed"
    FAILING_EVERYWHERE = "its current revision is failing, and is Ready on no node"
    CANNOT_BE_PLACED = "its pod cannot be placed on this node"
    CANNOT_BE_MARKED = (
        "the guard may not mark the node, so Karpenter would remove it (set guard.markHeldNodes)"
    )


def holds_until_ready(daemonset: DaemonSet) -> bool | None:
    """Return what the DaemonSet's annotation says, or None if that is neither `true` nor `false`."""
    return {"true": True, "false": False}.get(
        daemonset.annotations.get(HOLD_UNTIL_READY, "false").strip().lower()
    )


def may_be_needed_by(pod: Pod, daemonset: DaemonSet) -> bool:
    """Return True if the daemon may need this pod in order to become Ready, as it may its operator or DNS."""
    return pod.namespace == daemonset.namespace or pod.requirements.priority >= _CRITICAL_PRIORITY


class ReadinessPolicy:
    """Says which DaemonSets a new node still waits for. A node is new until `deadline` after its creation."""

    def __init__(self, holds: HoldPolicy, deadline: float) -> None:
        self.deadline = deadline
        self._holds, self._cluster = holds, holds.reservations.cluster
        self._annotated = self._cluster.index(DAEMONSET, lambda each: holds_until_ready(each) or None)
        """An index whose entry `[True]` has the DaemonSets that ask for the hold."""
        self._has_been_ready: set[tuple[str, str]] = set()
        """Pairs of a DaemonSet's UID and a node's UID.

        If the daemon restarts later, the node is not held again.
        """
        self._failing: dict[str, tuple[Instant, bool]] = {}
        """By DaemonSet UID: when it was last checked for failing on all nodes, and the result."""
        self.unmarkable: set[str] = set()
        """The UIDs of the nodes on which the API server has refused the guard's do-not-disrupt annotation."""
        self._cluster.subscribe(POD, self._on_pod)

    def awaited(self, view: ReviewedNode, now: Instant) -> list[DaemonSet]:
        """Return the DaemonSets for which workloads are kept off the node."""
        if not self._annotated[True] or now >= view.node.created + self.deadline:
            return []
        return [each.daemonset for each in self.not_yet_ready(view) if not self.release(each, view, now)]

    def held_nodes(self, now: Instant) -> list[Node]:
        """Return the nodes that workloads are kept off."""
        nodes = self._cluster.nodes.values() if self._annotated[True] else ()
        new = (node for node in nodes if now < node.created + self.deadline)
        return [node for node in new if self.awaited(ReviewedNode(node, self._cluster, exact=True), now)]

    def not_yet_ready(self, view: ReviewedNode) -> list[Daemon]:
        """Return the node's annotated daemons that have never been Ready on it."""
        node, scope = view.node, self._holds.scope
        annotated = {daemonset.uid for daemonset in self._annotated[True]}
        return [
            daemon
            for daemon in (self._holds.reservations.eligible(node) if scope.covers_node(node) else ())
            if daemon.daemonset.uid in annotated
            and scope.covers_daemonset(daemon.daemonset)
            and (daemon.daemonset.uid, node.uid) not in self._has_been_ready
            and not any(pod.ready for pod in view.store.daemon_pods(daemon.daemonset, node.name))
        ]

    def release(self, daemon: Daemon, view: ReviewedNode, now: Instant) -> OpenReason | None:
        """Return why the node no longer waits for a daemon that is not Ready, or None if it still does."""
        if now >= view.node.created + self.deadline:
            return OpenReason.DEADLINE
        if self._karpenter_may_remove(view.node, now):
            return OpenReason.CANNOT_BE_MARKED
        uid = daemon.daemonset.uid
        placed = any(pod.owner and pod.owner.uid == uid and pod.active for pod in view.occupants)
        if not placed and not any(
            hold.daemon.key == daemon.key for hold in self._holds.held_on(view, now).holds
        ):
            return OpenReason.CANNOT_BE_PLACED
        return OpenReason.FAILING_EVERYWHERE if self._is_failing_everywhere(daemon, now) else None

    def sweep(self, now: Instant) -> None:
        """Forget the nodes that are no longer new."""
        new = {node.uid for node in self._cluster.nodes.values() if now < node.created + self.deadline}
        self._has_been_ready = {pair for pair in self._has_been_ready if pair[1] in new}
        self.unmarkable &= new
        self._failing.clear()

    def _karpenter_may_remove(self, node: Node, now: Instant) -> bool:
        """Return whether Karpenter may now choose to consolidate a node that the guard could not mark.

        It would launch another for the same pods, which would be held and removed in turn. Karpenter acts
        15 s after choosing, and the scheduler tries a refused pod again within 10 s, so this is early enough.
        """
        if node.uid not in self.unmarkable or DO_NOT_DISRUPT in node.annotations:
            return False
        if KARPENTER_POOL_HASH not in node.annotations:
            return False  # Karpenter did not launch it. Our provisioner keeps a node that pods wait for.
        pool = self._cluster.table(NODE_POOL).get(node.labels.get(POOL_LABEL, ""))
        if pool is None or pool.consolidate_after is None or INITIALIZED_LABEL not in node.labels:
            return False
        return now >= ready_since(node) + max(pool.consolidate_after, _KARPENTER_SPARES)

    def _is_failing_everywhere(self, daemon: Daemon, now: Instant) -> bool:
        """Return whether the current revision fails on all nodes. That scan is cached for a second."""
        known = self._failing.get(daemon.daemonset.uid)
        if known is None or now - known[0] >= _FLEET_VERDICT_TTL:
            pods = self._cluster.owned_by(POD, daemon.daemonset)
            current = [pod for pod in pods if pod.node and daemon.update_revision.covers(pod)]
            known = self._failing[daemon.daemonset.uid] = now, self._all_fail(current, now)
        return known[1]

    def _all_fail(self, pods: Sequence[Pod], now: Instant) -> bool:
        """Return True if no pod is Ready, and at least one has had the chance and failed."""
        return not any(pod.ready for pod in pods) and any(
            pod.container_failure or pod.restarts or pod.terminal or now - pod.arrived >= self.deadline
            for pod in pods
        )

    def _on_pod(self, _: Pod | None, new: Pod | None) -> None:
        if new is None or not new.is_daemon or not new.ready:
            return
        daemonset, node = self._cluster.owner_of(new, DAEMONSET), self._cluster.nodes.get(new.node)
        if daemonset is not None and node is not None and holds_until_ready(daemonset):
            self._has_been_ready.add((daemonset.uid, node.uid))
