"""Decides which pods use a scheduling feature that everynode cannot judge.

Such a pod is left to kube-scheduler: no component binds it, evicts it, preempts it, launches a node for it or
keeps it out of held room. `check`, `explain` and `plan` name it. Its requests still count against its node.
"""

from everynode.cache.store import Store
from everynode.model.device_classes import DEVICE_CLASS, IMPLICIT_RESOURCE_PREFIX
from everynode.model.nodes import Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.quantities import is_extended


def unsupported_feature(
    requirements: PodRequirements, cluster: Store | None = None, node: Node | None = None
) -> str | None:
    """Return why everynode cannot judge where a pod with these requirements may run, or None if it can.

    Pass the store for a pod that has yet to be scheduled, because only a DeviceClass shows that DRA will
    supply its extended resource. Pass a node to ask about that node alone.
    """
    if requirements.resource_claims:
        return "resource claims are not supported"
    if requirements.in_scheduling_group:
        return "scheduling groups are not supported"
    if requirements.node_features:
        return f"node declared features ({', '.join(requirements.node_features)}) are not supported"
    names = dra_backed_resources(requirements, cluster)
    # Where a device plugin advertises the resource, kube-scheduler counts it as usual and makes no claim.
    if names and (node is None or not all(node.allocatable.get(name) for name in names)):
        return f"extended resources backed by DRA ({', '.join(names)}) are not supported"
    return None


def dra_backed_resources(requirements: PodRequirements, cluster: Store | None) -> tuple[str, ...]:
    """Return the pod's extended resources that DRA supplies, or may supply, in place of a device plugin."""
    extended = [name for name in requirements.requests if is_extended(name)]
    if not extended:
        return ()
    classes = () if cluster is None else cluster.table(DEVICE_CLASS).values()
    backed = {*requirements.claimed_resources, *(each.extended_resource for each in classes)}
    return tuple(
        sorted(name for name in extended if name in backed or name.startswith(IMPLICIT_RESOURCE_PREFIX))
    )
