"""Observes a NodePool's real nodes for what the catalog cannot say: allocatable, late labels, static pods.

The observations are stored in an annotation on the pool, so they outlive the nodes.

The catalog is the provisioner's table of instance types, and the solver chooses new nodes from it. A late
label is one that a node gets some time after it joins. A DaemonSet that selects on it needs room on the node,
although the NodePool does not show that.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce

from msgspec.structs import replace

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.node_classes import spec_hash
from everynode.model.catalog import Catalog
from everynode.model.karpenter import CAPACITY_TYPE, LIFECYCLE_LABELS, NODE_POOL, POOL_LABEL, NodePool
from everynode.model.nodes import HOSTNAME, INSTANCE_TYPE, ZONE, Node
from everynode.model.pool_observations import OBSERVATIONS_ANNOTATION, PoolObservations, encode_observations
from everynode.model.quantities import MEMORY, describe_resources, larger, total
from everynode.model.records import Labels
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Patch
from everynode.solver.simulated_nodes import OLDER_NAMES

MATURE_AFTER = 300.0
"""A node this old should have all its labels and static pods, so one that is missing will not come."""
_SET_AT_LAUNCH = frozenset({HOSTNAME, INSTANCE_TYPE, ZONE, CAPACITY_TYPE, POOL_LABEL, *OLDER_NAMES})


def observe(state: ClusterState, pool: NodePool, now: Instant) -> PoolObservations:
    """Return the pool's stored observations, updated from its initialized nodes."""
    nodes = [node for node in state.nodes_in[pool.name] if state.is_initialized(node) and not node.virtual]
    old = pool.observations
    if node_class := state.node_classes.of(pool):
        # Nodes from an earlier spec of the node class say nothing about the size of new ones.
        nodes = [
            node
            for node in nodes
            if not ((claim := state.claim_of(node)) and state.node_classes.has_old_spec(claim))
        ]
        if (nodes or old.allocatable) and old.node_class != (current := spec_hash(node_class)):
            old = replace(old, allocatable={}, node_class=current)
    if not nodes:
        return old
    keys = _late_label_keys(state, pool)
    by_type = defaultdict(list)
    for node in nodes:
        if name := node.labels.get(INSTANCE_TYPE):
            by_type[name].append(node)
    labels_by_type = old.late_labels_by_type | {
        name: _common_labels(old.late_labels_by_type.get(name, {}), keys, same_type, now)
        for name, same_type in by_type.items()
    }
    observations = replace(
        old,
        allocatable=old.allocatable | {name: _allocatable(same_type) for name, same_type in by_type.items()},
        late_labels=_common_labels(old.late_labels, keys, nodes, now),
        late_labels_by_type={name: labels for name, labels in labels_by_type.items() if labels},
    )
    return _with_static_pods(observations, state, nodes, now)


def with_observations(pool: NodePool, observations: PoolObservations, catalog: Catalog) -> NodePool:
    """Return the pool as the solver should see it, with observations that may not be stored yet.

    If a type has less memory than the catalog says, so do the other types for which the catalog gives the
    same amount, because the catalog estimates them all with one formula.
    """
    real: dict[int, int] = {}
    for name, observed in observations.allocatable.items():
        listed = catalog.find(name, {})
        if listed and MEMORY in observed and observed[MEMORY] < (stated := listed.allocatable.get(MEMORY, 0)):
            real[stated] = max(real.get(stated, 0), observed[MEMORY])
    guessed = {
        each.name: {MEMORY: real[each.allocatable[MEMORY]]}
        for each in catalog.types
        if each.allocatable.get(MEMORY) in real
    }
    return replace(
        pool,
        observations=replace(observations, allocatable=guessed | observations.allocatable),
        late_labels={**observations.late_labels, **pool.declared_late_labels},
    )


def store_observations(pool: NodePool, observations: PoolObservations, catalog: Catalog, why: str) -> Patch:
    """Return the patch that stores the observations on the pool, with an Event for each new fact."""
    events = tuple(
        EventSpec(NODE_POOL, pool, "Learnt", message)
        for message in _describe_changes(pool.observations, observations, catalog)
    )
    body = {"metadata": {"annotations": {OBSERVATIONS_ANNOTATION: encode_observations(observations)}}}
    return Patch(NODE_POOL, pool, body, why=why, events=events)


def _describe_changes(old: PoolObservations, new: PoolObservations, catalog: Catalog) -> Iterator[str]:
    for name, real in new.allocatable.items():
        listed = catalog.find(name, {})
        assumed = {**(listed.allocatable if listed else {}), **old.allocatable.get(name, {})}
        if less := {key: amount for key, amount in real.items() if amount < assumed.get(key, 0)}:
            expected = describe_resources({key: assumed[key] for key in less})
            yield f"Nodes of type {name} have {describe_resources(less)} allocatable, not {expected}."
    for key, value in sorted(new.late_labels.items() - old.late_labels.items()):
        yield f"Nodes get the label {key}={value} after their launch."
    if new.static_requests != old.static_requests:
        yield f"Static pods take {describe_resources(new.static_requests)} of each node."


def _is_mature(node: Node, now: Instant) -> bool:
    return now - node.created >= MATURE_AFTER


def _allocatable(nodes: Sequence[Node]) -> dict[str, int]:
    """Return the smallest allocatable of these nodes. For devices take the largest, since one can fail."""
    amounts = defaultdict(list)
    for node in nodes:
        for name, amount in node.allocatable.items():
            if amount:
                amounts[name].append(amount)
    return {name: max(seen) if "/" in name else min(seen) for name, seen in amounts.items()}


def _late_label_keys(state: ClusterState, pool: NodePool) -> set[str]:
    """Return the keys of labels that daemons require and that no launch sets.

    A label that only keeps a daemon away is left out. If it were wrongly learnt, new nodes would have no room
    for that daemon.
    """
    keys: set[str] = set()
    for daemon in state.reservations.daemons():
        for requirements in (daemon.daemonset.template.requirements, daemon.requirements):
            terms = requirements.node_affinity.node_selector_terms if requirements.node_affinity else ()
            asked = (each for term in terms for each in term.match_expressions if not each.allows(None))
            keys.update(requirements.node_selector, (each.key for each in asked))
    required = (each.key for each in pool.requirements)
    return keys.difference(
        _SET_AT_LAUNCH,
        LIFECYCLE_LABELS,
        state.node_classes.catalog_for(pool).label_keys,
        pool.node_labels,
        required,
    )


def _common_labels(old: Labels, keys: Collection[str], nodes: Sequence[Node], now: Instant) -> dict[str, str]:
    """Return the labels on which the nodes agree. A young node that lacks a label is ignored."""
    common = {}
    for key in {*keys, *old}:
        values = {node.labels.get(key) for node in nodes if key in node.labels or _is_mature(node, now)}
        value = old.get(key) if not values else values.pop() if len(values) == 1 else None
        if value is not None:
            common[key] = value
    return common


def _with_static_pods(
    observations: PoolObservations, state: ClusterState, nodes: Sequence[Node], now: Instant
) -> PoolObservations:
    """Record the largest static pod requests on any node. The figure falls only once a node is mature."""
    by_node = [[pod.requirements for pod in state.static_pods_on[node.name]] for node in nodes]
    sums: list[Mapping[str, int]] = [
        total(requirements.requests for requirements in each) for each in by_node
    ]
    ports = {port for each in by_node for requirements in each for port in requirements.ports}
    if not any(_is_mature(node, now) for node in nodes):
        sums.append(observations.static_requests)
        ports.update(observations.static_ports)
    return replace(
        observations, static_requests=dict(reduce(larger, sums)), static_ports=tuple(sorted(ports))
    )
