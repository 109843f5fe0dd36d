"""Tells apart the reasons why a node is not Ready: it is starting, it is leaving, or it is down."""

from everynode.cache.store import Store
from everynode.model.karpenter import INITIALIZED, NodeClaim
from everynode.model.node_removal import is_being_removed, removal_began
from everynode.model.node_startup import claim_is_starting
from everynode.model.nodes import Node
from everynode.model.taints import NO_EXECUTE, NO_SCHEDULE, NOT_READY, UNREACHABLE, Taint
from everynode.model.times import Instant, instant
from everynode.placement.reservation_cache import ReservationCache

NODE_START = 300.0
"""Seconds that a new node may take to become Ready and lose its startup taints."""
NODE_SHUTDOWN = 900.0
"""Seconds for which a node that is being removed may stay NotReady before its Node object is deleted."""

FIRST_REPORT = 10.0
"""Seconds within which a running kubelet first reports on its node or a pod."""
ROUNDING = 1.0
"""Timestamps have whole seconds, so two that record the same moment may differ by this much."""


def is_unreachable(node: Node) -> bool:
    """Return whether the node's kubelet has stopped reporting, so that its pods' statuses prove nothing."""
    silent = node.readiness is not None and node.readiness.status == "Unknown"
    return silent or (bool(node.taints) and any(taint.key == UNREACHABLE for taint in node.taints))


def is_unready(node: Node) -> bool:
    """Return whether the node is not Ready. One without a Ready condition is judged by its taints."""
    if node.readiness is None:
        return any(taint.key == NOT_READY for taint in node.taints)
    return not node.ready


def is_starting(
    cluster: Store, node: Node, now: Instant, timeout: float = NODE_START, claim: NodeClaim | None = None
) -> bool:
    """Return whether the node joined within `timeout`, and has not already been Ready and gone down.

    Reports use the default timeout. Planning passes the longer one after which a launch is given up, and the
    node's NodeClaim, which records whether the node has ever been Ready.
    """
    if is_unreachable(node):
        return False
    if claim is not None and claim.reached(INITIALIZED) is None:
        return claim_is_starting(claim, now, timeout)
    went_down = node.readiness is not None and not node.ready if claim else _was_ready(cluster, node)
    return now - node.created < timeout and not went_down


def _was_ready(cluster: Store, node: Node) -> bool:
    changed = node.readiness.since if node.readiness and not node.ready else None
    if changed is None or changed - node.created <= ROUNDING:
        return False
    # A node joins with the not-ready taint, and keeps it until it is first Ready.
    if all(taint.key != NOT_READY for taint in node.taints):
        return True
    # The condition's last change may only be the kubelet's first report. It is not if a pod had started
    # before it. A pod on the host's network can start just ahead of that report, so allow for that.
    return any(
        pod.phase == "Running"
        and (pod.started or pod.arrived) < changed - (FIRST_REPORT if pod.requirements.host_network else 0)
        for pod in cluster.node_info(node.name).pods.values()
    )


def is_down(cluster: Store, node: Node, now: Instant) -> bool:
    """Return whether the node's pods serve nobody, even if their statuses still say Ready."""
    return is_unreachable(node) or (
        node.readiness is not None and not node.ready and not is_starting(cluster, node, now)
    )


def shutdown_deadline(node: Node) -> Instant | None:
    """Return by when a node that is being removed and is no longer Ready should be gone, or else None."""
    if not (is_being_removed(node) and (is_unready(node) or is_unreachable(node))):
        return None
    unready_since = node.readiness.since if node.readiness and not node.ready else None
    return max(node.created, removal_began(node) or 0.0, unready_since or 0.0) + NODE_SHUTDOWN


def is_leaving(cluster: Store, node: Node, now: Instant) -> bool:
    """Return whether the node is being removed and has no more use for daemons.

    That is so once it has stopped being Ready, until its shutdown deadline, and while it is Ready but empty.
    """
    if not is_being_removed(node):
        return False
    if (deadline := shutdown_deadline(node)) is not None:
        return now < deadline
    return not any(pod.is_workload for pod in cluster.node_info(node.name).pods.values())


def stuck_startup_taints(reservations: ReservationCache, node: Node, now: Instant) -> list[Taint]:
    """Return the startup taints that a Ready node still has, NODE_START after its last daemon became Ready.

    A taint that keeps a daemon off the node is not returned, because that daemon is reported as missing.
    """
    if not node.ready or node.virtual or is_being_removed(node):
        return []
    lasting = reservations.as_initialized(node).taints
    taints = [
        taint
        for taint in node.taints
        if taint not in lasting
        and taint.effect in (NO_SCHEDULE, NO_EXECUTE)
        and taint.key not in (NOT_READY, UNREACHABLE)
    ]
    # An agent may put its taint back while it restarts, so the time counts from the last such change.
    changes = [node.created, *(instant(taint.time_added) or 0.0 for taint in taints)]
    for daemon in reservations.eligible(node) if taints else ():
        pods = reservations.cluster.daemon_pods(daemon.daemonset, node.name)
        ready_since = [pod.ready_since for pod in pods if pod.active and pod.ready_since is not None]
        if not ready_since:
            return []
        changes += ready_since
    return taints if now - max(changes) >= NODE_START else []
