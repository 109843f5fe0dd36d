"""Keeps a NodePool's observations and status up to date.

The observations are what the provisioner has learnt from the pool's real nodes, such as their true
allocatable, and are kept in an annotation (see `pool_observer.py`). The status has the pool's usage, whether
it can launch, and which of its fields everynode ignores. The hash is the one by which `drift.py` notices that
a pool was edited.
"""

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.conditions import HONOURED, fields_condition, merge_conditions
from everynode.controllers.provisioner.core.drift import adopt_claims
from everynode.controllers.provisioner.core.pool_observer import MATURE_AFTER, observe, store_observations
from everynode.controllers.provisioner.core.unsupported_labels import unsupported_labels
from everynode.model.karpenter import NODE_POOL, NODES, READY, NodePool, usage_of
from everynode.model.quantities import format_resources
from everynode.model.records import Condition, Json, find_condition
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Patch, Plan, earliest

_NODE_CLASS_REF = "spec.template.spec.nodeClassRef"


def plan_pool_update(state: ClusterState, name: str, now: Instant) -> Plan:
    """Return the next patch of the pool's observations or status, and those that give old claims its hash."""
    pool = state.pools.get(name)
    if pool is None:
        return Plan()
    observations = observe(state, pool, now)
    # Both patches are conditional on the pool's resourceVersion, so the status waits for the next plan.
    if observations != pool.observations:
        catalog = state.node_classes.catalog_for(pool)
        return Plan([[store_observations(pool, observations, catalog, "keep what its nodes have shown")]])
    patch = _status_patch(state, pool, now)
    maturing = (node.created + MATURE_AFTER for node in state.nodes_in[name])
    patches = [*filter(None, [patch]), *adopt_claims(state, pool)]
    return Plan([patches] if patches else (), wake_at=earliest(*(when for when in maturing if when > now)))


def _status_patch(state: ClusterState, pool: NodePool, now: Instant) -> Patch | None:
    """Return the patch that updates the pool's status, or None if it is up to date."""
    capacities, fields = state.capacities(pool.name), _fields_condition(state, pool)
    usage = {name: amount for name, amount in usage_of(capacities).items() if amount or name == NODES}
    conditions = merge_conditions(pool.conditions, (_ready_condition(state, pool), fields), now)
    if conditions == pool.conditions and usage == pool.usage:
        return None
    status: Json = {
        "nodes": len(capacities),
        "resources": dict.fromkeys(pool.usage) | format_resources(usage),
        "conditions": [each.to_json() for each in conditions],
    }
    before = find_condition(pool.conditions, HONOURED)
    changed = not fields.holds and (before is None or before.message != fields.message)
    events = (EventSpec(NODE_POOL, pool, fields.reason, fields.message, warning=True),) if changed else ()
    return Patch(NODE_POOL, pool, {"status": status}, "status", why="report its status", events=events)


def _fields_condition(state: ClusterState, pool: NodePool) -> Condition:
    uses_class = state.node_classes.name_for(pool)
    unhonoured = [each for each in pool.unhonoured if not (uses_class and each == _NODE_CLASS_REF)]
    remarks = [f"No node is disrupted, because {each.fault}." for each in pool.budgets if each.fault]
    if labels := unsupported_labels(state, pool):
        remarks.append(f"It cannot launch a node with {' or '.join(labels)}.")
    return fields_condition(unhonoured, remarks)


def _ready_condition(state: ClusterState, pool: NodePool) -> Condition:
    if pool.static:
        return Condition(READY, "False", "FixedSize", "A pool that sets spec.replicas gets no nodes.")
    if obstacle := state.node_classes.obstacle(pool):
        return Condition(READY, "False", "NodeClassNotReady", obstacle)
    return Condition(READY, "True", READY)
