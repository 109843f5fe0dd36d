"""The texts of the guard's refusals and Events.

The guard refuses a pod's binding if it would take resources that a DaemonSet's pod needs on the node. Room
that is kept free in this way is a hold, and lasts for up to `max_hold` seconds. A whole new node is "held" if
it takes no workloads until a daemon is Ready there.

A refusal names no time. If it did, each retry would make the scheduler rewrite the pod's status.
"""

from collections.abc import Iterable

from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.quantities import PODS, Resources, describe_resources
from everynode.model.times import format_duration
from everynode.placement.daemon_reservation import Hold
from everynode.reconcile.actions import EventSpec


def hold_refusal(node: Node, holds: Iterable[Hold]) -> str:
    daemons = ", ".join(hold.daemon.key for hold in holds)
    return f"room on node {node.name} is held for DaemonSet {daemons}; the scheduler will try again"


def overcommit_refusal(node: Node) -> str:
    return f"that room on node {node.name} has just gone to a daemon's pod; the scheduler will try again"


def unverified_refusal(node: str) -> str:
    return f"the room that node {node} owes its daemons cannot be counted yet; the scheduler will try again"


def not_ready_refusal(node: Node, daemonsets: Iterable[DaemonSet]) -> str:
    names = ", ".join(daemonset.key for daemonset in daemonsets)
    return f"node {node.name} is held for DaemonSet {names} until it is Ready; the scheduler will try again"


PREEMPTION_REFUSAL = "the daemon's pod fits in the room that is held for it, so no pod needs to be preempted"


def node_held(node: Node, daemonset: DaemonSet, deadline: float) -> list[EventSpec]:
    """Return the Events that say that a new node takes no workloads until a daemon is Ready."""
    message = (
        f"Keeping workloads off the new node {node.name} until DaemonSet {daemonset.key} is Ready there, "
        f"for up to {format_duration(deadline)} after the node's creation"
    )
    return _on_both(daemonset, node, "NodeHeld", message, warning=False)


def node_released(node: Node, daemonset: DaemonSet, why: str) -> list[EventSpec]:
    """Return the Events that say that a new node takes workloads although a daemon is not Ready."""
    message = (
        f"Opened node {node.name} to workloads although DaemonSet {daemonset.key} is not Ready there: {why}. "
        f"See: everynode explain ds/{daemonset.name} -n {daemonset.namespace}"
    )
    return _on_both(daemonset, node, "HoldExpired", message, warning=True)


def mark_refused(node: Node, awaited: Iterable[DaemonSet], attempt: str, answer: str) -> list[EventSpec]:
    """Return the Events, on the node and the DaemonSets that it waits for, for a patch that was refused."""
    message = (
        f"On node {node.name}, the guard could not {attempt}. It needs the right to patch nodes, which the "
        f"chart's guard.markHeldNodes grants. The API server said: {answer}"
    )
    return [
        EventSpec(NODE, node, "NodeMarkRefused", message, warning=True),
        *(EventSpec(DAEMONSET, each, "NodeMarkRefused", message, warning=True) for each in awaited),
    ]


def invalid_annotation(daemonset: DaemonSet, annotation: str) -> EventSpec:
    value = daemonset.annotations[annotation][:60]
    message = f"The annotation {annotation} must be true or false, and {value!r} is ignored"
    return EventSpec(DAEMONSET, daemonset, "InvalidAnnotation", message, warning=True)


def room_held(node: Node, hold: Hold, max_hold: float) -> list[EventSpec]:
    """Return the Events that say that workloads are being refused to keep a daemon's room free."""
    needs = [_size(hold.requirements.requests), *(f"host port {port}" for port in hold.requirements.ports)]
    message = (
        f"Holding room for DaemonSet {hold.daemon.key} ({', '.join(needs)}) on node {node.name}: "
        f"workloads that would take it wait for up to {format_duration(max_hold)}"
    )
    return _on_both(hold.daemon.daemonset, node, "RoomHeld", message, warning=False)


def hold_expired(node: Node, hold: Hold, max_hold: float) -> list[EventSpec]:
    """Return the Events that say that a hold ran out before the daemon's pod was bound."""
    daemonset = hold.daemon.daemonset
    state = "has no new pod for it" if hold.pod is None else f"has not had its pod {hold.pod.name} bound"
    message = (
        f"Stopped holding room on node {node.name} after {format_duration(max_hold)}: DaemonSet "
        f"{daemonset.key} {state}. See: everynode explain ds/{daemonset.name} -n {daemonset.namespace}"
    )
    return _on_both(daemonset, node, "HoldExpired", message, warning=True)


def daemon_bound(daemonset: DaemonSet, pod: Pod, node: Node) -> tuple[EventSpec, ...]:
    """Return the Events that say that the guard has bound a daemon's pod itself."""
    message = f"Bound {pod.key} to node {node.name}: it fits, and the scheduler had not bound it yet"
    return (
        *_on_both(daemonset, node, "DaemonBound", message, warning=False),
        EventSpec(POD, pod, "Scheduled", f"Successfully assigned {pod.key} to {node.name}"),
    )


def node_too_small(pod: Pod, node: Node, limit: int) -> list[EventSpec]:
    """Return the Events that say that a pod cannot fit beside the node's daemons, even alone."""
    message = (
        f"Pod {pod.key} ({_size(pod.requirements.requests)}) cannot fit "
        f"beside the daemons of node {node.name}, "
        f"even alone. After {limit} such nodes in this pool it is admitted, and a daemon goes without"
    )
    return [
        EventSpec(kind, about, "NodeTooSmall", message, True) for kind, about in ((POD, pod), (NODE, node))
    ]


def launch_loop_broken(pod: Pod, node: Node) -> EventSpec:
    """Return the Event that says that a pod got a daemon's room, to stop repeated node launches."""
    message = (
        f"Admitted pod {pod.key} into room that the daemons of node {node.name} need, "
        "so that no more nodes that are too small are launched for it"
    )
    return EventSpec(NODE, node, "NodeTooSmall", message, warning=True)


def _on_both(daemonset: DaemonSet, node: Node, reason: str, message: str, warning: bool) -> list[EventSpec]:
    return [
        EventSpec(DAEMONSET, daemonset, reason, message, warning),
        EventSpec(NODE, node, reason, message, warning),
    ]


def _size(requests: Resources) -> str:
    amounts = {resource: amount for resource, amount in requests.items() if resource != PODS}
    return describe_resources(amounts) if amounts else "a pod slot"
