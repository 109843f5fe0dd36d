"""The scheduling filters that kube-scheduler also has. Each class holds one rule and its fast path.

`check` judges one node. The fast path, `failures` and `feasible`, judges all nodes at once in NumPy arrays
with one row per node (see `filter_interface.py`). A hold is room that a node keeps free for a DaemonSet's pod
that is not bound yet.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from everynode.model.nodes import Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.requests import clashing_ports
from everynode.model.taints import CORDON, untolerated
from everynode.placement.filter_interface import Failures, Filter, NodeFilter, NodeView, PodInfo
from everynode.placement.filter_reasons import (
    CLAIM_IN_USE,
    CORDONED,
    NOT_SELECTED,
    PORTS_TAKEN,
    VOLUME_ELSEWHERE,
    VOLUME_ZONE,
    FilterStatus,
    insufficient,
)
from everynode.placement.node_arrays import NodeArrays
from everynode.placement.node_index import ABSENT, Mask


def filter_node(requirements: PodRequirements, node: Node) -> FilterStatus | None:
    """Return why a node's cordon, taints or labels rule the pod out, or None if they do not."""
    if node.cordoned and untolerated((CORDON,), requirements.tolerations):
        return CORDONED
    if node.taints and (taints := untolerated(node.taints, requirements.tolerations)):
        return FilterStatus(f"node(s) had untolerated taint {{{taints[0].key}: {taints[0].value}}}", False)
    return None if requirements.selects(node.name, node.labels) else NOT_SELECTED


def filter_ports(requirements: PodRequirements, view: NodeView) -> Sequence[FilterStatus]:
    """Return a reason if one of the pod's host ports is in use on the node."""
    taken = requirements.ports and clashing_ports(requirements.ports, view.host_ports())
    return (PORTS_TAKEN,) if taken else ()


def filter_resources(requirements: PodRequirements, view: NodeView) -> Sequence[FilterStatus]:
    """Return a reason for each resource of which the node has less free than the pod requests."""
    requests = requirements.requests.items()
    return [insufficient(name) for name, amount in requests if amount and amount > view.free(name)]


class TaintsAndNodeAffinity(NodeFilter):
    """Rejects a node that is cordoned, has an untolerated taint, or fails the selector or node affinity."""

    def check_node(self, info: PodInfo, node: Node) -> FilterStatus | None:
        return filter_node(info.pod.requirements, node)

    def cache_key(self, info: PodInfo) -> Hashable:
        return info.pod.requirements.node_rules


class NodePorts(Filter):
    """Rejects a node on which one of the pod's host ports is in use."""

    fast_path_is_complete = True

    def applies_to(self, info: PodInfo) -> bool:
        return bool(info.pod.requirements.ports)

    def check(self, info: PodInfo, view: NodeView) -> Sequence[FilterStatus]:
        return filter_ports(info.pod.requirements, view)

    def failures(self, info: PodInfo, arrays: NodeArrays) -> Failures:
        taken = np.zeros(arrays.rows.size, bool)
        for port, rows in arrays.port_rows.items():
            if any(map(port.clashes, info.pod.requirements.ports)):
                taken[list(rows)] = True
        return [(PORTS_TAKEN, taken)]


class NodeResourcesFit(Filter):
    """Rejects a node that has too little of a requested resource, or no free pod slot."""

    fast_path_is_complete = True

    def check(self, info: PodInfo, view: NodeView) -> Sequence[FilterStatus]:
        return filter_resources(info.pod.requirements, view)

    def failures(self, info: PodInfo, arrays: NodeArrays) -> Failures:
        none_free = np.zeros(arrays.rows.size, np.int64)
        return [
            (insufficient(name), arrays.free.get(name, none_free) < amount)
            for name, amount in info.pod.requirements.requests.items()
        ]

    def feasible(self, info: PodInfo, arrays: NodeArrays) -> Mask | None:
        # A daemon's pod may use its own hold, so holds are checked for it one node at a time.
        return arrays.has_room_for(info.pod.requirements, leave_holds=not info.pod.is_daemon)


class VolumeBinding(NodeFilter):
    """Rejects a node that cannot reach a bound volume, or on which an unbound claim would get no volume."""

    # Which volumes are available changes without any change to a node, so only bound volumes are cached.
    fast_path_is_complete = False

    def applies_to(self, info: PodInfo) -> bool:
        return info.mounts is not None

    def check_node(self, info: PodInfo, node: Node) -> FilterStatus | None:
        found = info.mounts and info.mounts.provisions(node)
        return found if isinstance(found, FilterStatus) else None

    def cache_key(self, info: PodInfo) -> Hashable:
        return info.mounts

    def failures(self, info: PodInfo, arrays: NodeArrays) -> Failures:
        mounts = info.mounts
        if mounts is None or mounts.obstacle or not mounts.bound_topology:
            return ()
        statuses = None, VOLUME_ELSEWHERE, VOLUME_ZONE
        codes = arrays.derived(
            (self, mounts.bound_topology),
            lambda node: statuses.index(mounts.check_bound_volumes(node)),
            np.int8,
        )
        return [(status, codes == code) for code, status in enumerate(statuses) if status]

    def feasible(self, info: PodInfo, arrays: NodeArrays) -> Mask | None:
        return Filter.feasible(self, info, arrays)


class VolumeConflicts(Filter):
    """Rejects a node if a ReadWriteOncePod claim or a disk is in use, or the attach limit is reached."""

    def applies_to(self, info: PodInfo) -> bool:
        return info.mounts is not None

    def check(self, info: PodInfo, view: NodeView) -> Sequence[FilterStatus]:
        assert info.mounts is not None
        if view.claim_users(info.mounts):
            return (CLAIM_IN_USE,)
        status = view.attached().check(info.mounts.attachments)
        return (status,) if status else ()


class SpreadAndPodAffinity(Filter):
    """Rejects a node by topology spread, pod affinity, or the anti-affinity of this pod or of other pods."""

    fast_path_is_complete = True

    def applies_to(self, info: PodInfo) -> bool:
        return info.topology is not None

    def check(self, info: PodInfo, view: NodeView) -> Sequence[FilterStatus]:
        assert info.topology is not None
        status = info.topology.check(view.node, view.without, view.beside)
        return (status,) if status else ()

    def failures(self, info: PodInfo, arrays: NodeArrays) -> Failures:
        assert info.topology is not None
        found: list[tuple[FilterStatus, Mask]] = []
        for blocked in info.topology.blocked_domains():
            rows = blocked.closed[blocked.topology_key.by_row]
            for _, earlier in found:
                rows &= ~earlier  # `check` reports only the first rule that blocks a node
            unlabelled = blocked.topology_key.by_row == ABSENT
            found += [(blocked.status_in(ABSENT), rows & unlabelled), (blocked.status, rows & ~unlabelled)]
        return found

    def feasible(self, info: PodInfo, arrays: NodeArrays) -> Mask | None:
        assert info.topology is not None
        allowed = None
        for blocked in info.topology.blocked_domains():
            rows = ~blocked.closed[blocked.topology_key.by_row]
            allowed = rows if allowed is None else allowed & rows
        return allowed
