"""Decides which nodes a DaemonSet should run on, both now and once a node has finished starting.

The first answer is the DaemonSet controller's own rule. The second lets everynode keep room for a daemon on a
new node that still has its startup taints, or lacks a "late label": one that the nodes of its NodePool get
only some time after they join.
"""

from collections.abc import Collection
from enum import Enum

from msgspec.structs import replace

from everynode.model.daemonsets import DaemonSet
from everynode.model.karpenter import INITIALIZED_LABEL, REGISTERED_LABEL, UNREGISTERED, NodePool
from everynode.model.nodes import Node
from everynode.model.taints import (
    NETWORK_UNAVAILABLE,
    NO_EXECUTE,
    NOT_READY,
    UNREACHABLE,
    Taint,
    Toleration,
    untolerated,
    with_daemon_tolerations,
)

_TEMPORARY_TAINTS = frozenset(
    {
        NOT_READY,
        UNREACHABLE,
        NETWORK_UNAVAILABLE,
        "node.cloudprovider.kubernetes.io/uninitialized",
        UNREGISTERED,
    }
)
"""Taints that a node is expected to lose as it starts. So are those with the prefixes below."""
_TEMPORARY_PREFIXES = (
    "readiness.k8s.io/",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
)


class Eligibility(Enum):
    """Whether a DaemonSet may have a pod on a node."""

    RUN = "run"
    """The node should have a pod."""
    KEEP = "keep"
    """An existing pod may stay, but none is created: the node has an untolerated NoSchedule taint."""
    BARRED = "barred"
    """An existing pod is deleted: the node is not selected, or has an untolerated NoExecute taint."""


def daemon_tolerations(daemonset: DaemonSet) -> tuple[Toleration, ...]:
    """Return the template's tolerations, plus those that the DaemonSet controller adds to each pod."""
    requirements = daemonset.template.requirements
    return with_daemon_tolerations(requirements.tolerations, requirements.host_network)


def selects(daemonset: DaemonSet, node: Node) -> bool:
    """Return whether the template's node name, node selector and node affinity all allow the node."""
    template = daemonset.template
    return template.node_name in ("", node.name) and template.requirements.selects(node.name, node.labels)


def barring_taints(daemonset: DaemonSet, node: Node) -> list[Taint]:
    """Return the node's taints that the DaemonSet's pods do not tolerate."""
    return untolerated(node.taints, daemon_tolerations(daemonset)) if node.taints else []


def eligibility(daemonset: DaemonSet, node: Node) -> Eligibility:
    """Return whether the DaemonSet may have a pod on the node. Capacity and node conditions do not count."""
    if not selects(daemonset, node):
        return Eligibility.BARRED
    taints = barring_taints(daemonset, node)
    if not taints:
        return Eligibility.RUN
    return Eligibility.BARRED if any(taint.effect == NO_EXECUTE for taint in taints) else Eligibility.KEEP


def is_temporary(taint: Taint, pool: NodePool | None, more_keys: Collection[str]) -> bool:
    """Return whether a node is expected to lose this taint as it starts. `more_keys` are the user's."""
    key = taint.key
    return (
        key in _TEMPORARY_TAINTS
        or key in more_keys
        or key.startswith(_TEMPORARY_PREFIXES)
        or key.endswith("/agent-not-ready")
        or (pool is not None and any(key == startup.key for startup in pool.startup_taints))
    )


def as_initialized(node: Node, pool: NodePool | None, temporary_taints: Collection[str]) -> Node:
    """Return the node without its temporary taints, and with the labels that its pool's nodes get later."""
    taints = tuple(taint for taint in node.taints if not is_temporary(taint, pool, temporary_taints))
    labels = node.labels if pool is None else pool.with_late_labels(node.labels)
    if REGISTERED_LABEL in labels and INITIALIZED_LABEL not in labels:
        labels = {**labels, INITIALIZED_LABEL: "true"}
    return replace(node, taints=taints, labels=labels)


def initialize_alike(old: NodePool, new: NodePool) -> bool:
    """Return whether `as_initialized` gives the same results under both versions of a NodePool."""
    return (
        old.late_labels == new.late_labels
        and old.observations.late_labels_by_type == new.observations.late_labels_by_type
        and old.startup_taints == new.startup_taints
    )
