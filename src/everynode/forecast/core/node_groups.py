"""Derives a catalog and NodePools from the nodes that a cluster already has.

This serves clusters on a cloud for which there is no catalog, and clusters that grow by node groups instead
of NodePools. A further node is assumed to be like the nodes of an existing group.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import msgspec

from everynode.model.catalog import Catalog, InstanceType
from everynode.model.karpenter import CAPACITY_TYPE, NODE_POOL, POOL_LABEL, NodePool
from everynode.model.node_classes import ZONE_ID
from everynode.model.nodes import HOSTNAME, INSTANCE_TYPE, ZONE, Node
from everynode.model.pool_observations import PoolObservations
from everynode.model.quantities import CPU, MEMORY, PODS, format_amount
from everynode.model.records import Json, Labels
from everynode.model.taints import Taint
from everynode.placement.eligibility import is_temporary
from everynode.solver.simulated_nodes import OLDER_NAMES

_GROUP_LABELS = (
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "doks.digitalocean.com/node-pool",
    "kops.k8s.io/instancegroup",
)
_PER_NODE_LABELS = {HOSTNAME, ZONE, ZONE_ID, INSTANCE_TYPE, *OLDER_NAMES}
_PER_NODE_TAINTS = ("node.kubernetes.io/", "karpenter.sh/", "ToBeDeleted", "DeletionCandidate")
_CONTROL_PLANE = "node-role.kubernetes.io/control-plane"


def type_name(node: Node) -> str:
    """Return the node's instance type. A node without that label is named for its size."""
    if name := node.labels.get(INSTANCE_TYPE) or node.labels.get("beta.kubernetes.io/instance-type"):
        return name
    size = node.capacity or node.allocatable
    return f"{format_amount(CPU, size.get(CPU, 0))}cpu-{round(size.get(MEMORY, 0) / 1024**3)}Gi"


def group_name(node: Node) -> str:
    """Return the name of the node's cloud node group, or an empty string."""
    return next((node.labels[key] for key in _GROUP_LABELS if key in node.labels), "")


def workers(nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes that a new node could be modelled on: real workers that report their size."""
    return [
        node
        for node in sorted(nodes, key=lambda node: node.name)
        if not node.virtual
        and all(node.allocatable.get(name) for name in (CPU, MEMORY, PODS))
        and all(taint.key != _CONTROL_PLANE for taint in node.taints)
    ]


def catalog_from(nodes: Iterable[Node]) -> Catalog:
    """Return a catalog without prices that has a row for each instance type of each node group."""
    alike = defaultdict[tuple[str, ...], list[Node]](list)
    for node in workers(nodes):
        capacity_type, pool = (node.labels.get(key, "") for key in (CAPACITY_TYPE, POOL_LABEL))
        alike[type_name(node), group_name(node), pool, capacity_type].append(node)
    rows = [
        InstanceType(name, 0.0, _allocatable(same), _common_labels(same), priced=False)
        for (name, *_), same in sorted(alike.items())
    ]
    return Catalog(rows, "the cluster's own nodes", from_nodes=True)


def pools_from(nodes: Iterable[Node], catalog: Catalog) -> list[NodePool]:
    """Return a NodePool for each node group whose instance types are in the catalog.

    Nodes that are in no group are grouped by their taints.
    """
    groups = defaultdict[tuple[str, tuple[Taint, ...]], list[Node]](list)
    for node in workers(nodes):
        if catalog.find(type_name(node), node.labels):
            name = group_name(node)
            groups[name, () if name else _common_taints([node])].append(node)
    return [_pool(name or f"like-{same[0].name}", same) for (name, _), same in groups.items()]


def simple_pool(name: str, spec: Json) -> NodePool:
    """Return a NodePool that is not in the cluster."""
    return NODE_POOL.decode(msgspec.json.encode({"metadata": {"name": name}, "spec": spec}))


def _pool(name: str, nodes: Sequence[Node]) -> NodePool:
    """Return a NodePool that launches nodes like these: same types, zones, labels and taints."""
    by_type = defaultdict[str, list[Node]](list)
    for node in nodes:
        by_type[type_name(node)].append(node)
    allowed = {
        INSTANCE_TYPE: sorted(by_type),
        ZONE: sorted({node.labels[ZONE] for node in nodes if ZONE in node.labels}),
    }
    requirements = [{"key": key, "operator": "In", "values": each} for key, each in allowed.items() if each]
    labels = _common_labels(nodes)
    spec = {"requirements": requirements, "taints": _common_taints(nodes)}
    pool = simple_pool(name, {"template": {"spec": spec}})
    # The common labels are given as late labels. Those are added to the catalog row's labels, and so cannot
    # contradict them.
    observed = PoolObservations(allocatable={each: _allocatable(same) for each, same in by_type.items()})
    own_group = {key: labels[key] for key in _GROUP_LABELS if key in labels}
    return msgspec.structs.replace(pool, node_labels=own_group, late_labels=labels, observations=observed)


def _allocatable(nodes: Sequence[Node]) -> dict[str, int]:
    """Return the least of each resource that any of the nodes has."""
    least = {name: min(node.allocatable.get(name, 0) for node in nodes) for name in nodes[0].allocatable}
    return {name: amount for name, amount in least.items() if amount and not name.startswith("attachable-")}


def _common_labels(nodes: Sequence[Node]) -> Labels:
    """Return the labels that all the nodes share, except those that identify a node or its zone."""
    shared = reduce(set.intersection, (set(node.labels.items()) for node in nodes))
    zone = nodes[0].labels.get(ZONE)
    return {key: value for key, value in sorted(shared) if key not in _PER_NODE_LABELS and value != zone}


def _common_taints(nodes: Sequence[Node]) -> tuple[Taint, ...]:
    """Return the lasting taints that all the nodes share."""
    return tuple(
        taint
        for taint in nodes[0].taints
        if all(taint in node.taints for node in nodes)
        and not is_temporary(taint, None, ())
        and not taint.key.startswith(_PER_NODE_TAINTS)
    )
