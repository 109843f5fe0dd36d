"""Recognises nodes that an autoscaler, a cloud or an operator is removing."""

from everynode.model.karpenter import DISRUPTED
from everynode.model.nodes import Node
from everynode.model.taints import Taint
from everynode.model.times import Instant, instant

REMOVAL_TAINTS = frozenset(
    {
        DISRUPTED,  # Karpenter v1, and our provisioner
        "karpenter.sh/disruption",  # Karpenter v1beta1
        "ToBeDeletedByClusterAutoscaler",
        "aws-node-termination-handler/spot-itn",
        "aws-node-termination-handler/asg-lifecycle-termination",
        "aws-node-termination-handler/scheduled-maintenance",
        "cloud.google.com/impending-node-termination",
        "remediator.kubernetes.azure.com/unschedulable",  # AKS, before a preemption, reboot or reimage
    }
)
"""The keys of taints that announce that a node's machine is about to stop.

Taints that only suggest it, such as `DeletionCandidateOfClusterAutoscaler`, are not among them.
"""


def removal_taint(node: Node) -> Taint | None:
    """Return the taint that announces the node's removal, if it has one."""
    return next((taint for taint in node.taints if taint.key in REMOVAL_TAINTS), None)


def is_being_removed(node: Node) -> bool:
    """Return whether the node has a deletionTimestamp or a removal taint. A cordon alone does not count."""
    return node.deleted is not None or (bool(node.taints) and removal_taint(node) is not None)


def removal_began(node: Node) -> Instant | None:
    """Return the earliest time that the node records for its removal. Most removal taints carry no time."""
    times = [node.deleted]
    for taint in node.taints:
        if taint.key in REMOVAL_TAINTS:
            times.append(instant(taint.time_added))
        # cluster-autoscaler writes the Unix time as the taint's value.
        if (
            taint.key == "ToBeDeletedByClusterAutoscaler"
            and taint.value.isdecimal()
            and len(taint.value) == 10
        ):
            times.append(float(taint.value))
    return min(filter(None, times), default=None)
