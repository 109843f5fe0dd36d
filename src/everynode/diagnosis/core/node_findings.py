"""Describes nodes that cannot run pods: down, without a network, stuck starting, or virtual."""

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Problem
from everynode.diagnosis.core.wording import listing, quoted
from everynode.model.causes import Cause
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.taints import Taint
from everynode.model.times import format_instant
from everynode.placement import node_health

_NO_NETWORK_PLUGIN = ("NetworkPluginNotReady", "cni plugin not initialized", "cni config uninitialized")
"""What the kubelet's Ready condition says when the container runtime has no CNI configuration."""


def is_down(context: DiagnosisContext, node: Node) -> bool:
    """Return whether the node's pods serve nobody, even if their statuses still say Ready."""
    return node_health.is_down(context.cluster, node, context.now)


def is_starting(context: DiagnosisContext, node: Node) -> bool:
    """Return whether the node is new, and still has time to become Ready and lose its startup taints."""
    return node_health.is_starting(context.cluster, node, context.now)


def is_leaving(context: DiagnosisContext, node: Node) -> bool:
    """Return whether the node is being removed, and has been emptied or has recently shut down."""
    return node_health.is_leaving(context.cluster, node, context.now)


def is_drained_and_stopped(context: DiagnosisContext, node: Node) -> bool:
    """Return whether the node is cordoned, has no workloads and has just gone down, as for a reboot."""
    if not node.cordoned or node.readiness is None or node.ready:
        return False
    pods = context.cluster.node_info(node.name).pods.values()
    recent = context.is_recent(node.readiness.since or node.created, node_health.NODE_SHUTDOWN)
    return recent and not any(pod.is_workload for pod in pods)


def node_down(context: DiagnosisContext, node: Node) -> Problem:
    """Return the problem of a node that is not Ready."""
    condition, unreachable = node.readiness, node_health.is_unreachable(node)
    if condition is None:
        detail, evidence = "It has never reported its state.", []
    else:
        since = condition.since or node.created
        detail = f"It has been {'unreachable' if unreachable else 'NotReady'} for {context.age(since)}."
        message = quoted(condition.message or condition.reason)
        evidence = [
            f"Ready is {condition.status} since {format_instant(since)}"
            + (f": {message}" if message else ".")
        ]
    if node.taints:
        evidence.append(f"Its taints: {listing([str(taint) for taint in node.taints])}.")
    if is_being_removed(node):
        summary = "The node is being removed, and its removal is stuck."
        advice = "Check the controller that removes it, and the Node object's finalizers."
        evidence.append(f"Its finalizers: {listing(node.finalizers) or 'none'}.")
    elif condition and not unreachable and any(text in condition.message for text in _NO_NETWORK_PLUGIN):
        summary = "No network plugin is running on the node, so it is not Ready."
        advice = (
            "Install the CNI plugin, or check that its DaemonSet selects the node and tolerates its taints."
        )
    else:
        summary = "The node is down."
        advice = "Bring the node back or, if its machine is gone, delete the Node object."
    return Problem(Cause.NODE_UNUSABLE, summary, detail, advice, evidence=tuple(evidence))


def node_never_started(context: DiagnosisContext, node: Node, taints: list[Taint]) -> Problem:
    """Return the problem of a Ready node that keeps startup taints or, without any, lacks late labels."""
    if taints:
        unfinished = f"still has the taint {listing([str(taint) for taint in taints])}"
    else:
        unfinished = "still lacks the labels that its pool's nodes get after joining"
    return Problem(
        Cause.NODE_UNUSABLE,
        "The node has not finished starting.",
        f"It joined {context.age(node.created)} ago and {unfinished}.",
        "Check the agent that should finish setting the node up, or replace the node.",
        evidence=(f"It joined at {format_instant(node.created)}.",),
    )


def virtual_node(node: Node) -> Problem:
    """Return the problem of a DaemonSet that is eligible for a Fargate or virtual-kubelet node."""
    fargate = node.labels.get("eks.amazonaws.com/compute-type") == "fargate"
    exclusion = (
        "eks.amazonaws.com/compute-type NotIn [fargate]" if fargate else "type NotIn [virtual-kubelet]"
    )
    return Problem(
        Cause.NODE_UNUSABLE,
        f"A {'Fargate' if fargate else 'virtual-kubelet'} node can never run a daemon.",
        "The DaemonSet counts it all the same, so its rollouts never finish.",
        f"Add a required node affinity to the DaemonSet: {exclusion}.",
        evidence=("The template selects the node and tolerates its taints. No room is held there.",),
    )
