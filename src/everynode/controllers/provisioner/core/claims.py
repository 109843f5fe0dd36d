"""Builds the NodeClaim for a launch that the solver has planned.

The solver is the provisioner's bin packer. Each `Launch` in its result is one new node: an offering (an
instance type, zone and capacity type of one NodePool), some alternatives, and the pods that it is for. The
claim's `LaunchPlan` annotation counts those pods by fingerprint, a hash of what a pod needs from a node. If
the node replaces others, `command` is the ID of that disruption.
"""

from collections import Counter

import msgspec

from everynode.controllers.provisioner.core.drift import PoolHash
from everynode.controllers.provisioner.core.zones import depends_on_zone
from everynode.model.catalog import Catalog
from everynode.model.fingerprints import digest, fingerprint
from everynode.model.karpenter import (
    CAPACITY_TYPE,
    LAUNCH_PLAN,
    MACHINE_FINALIZER,
    NODE_CLAIM,
    NODE_POOL,
    POOL_HASH,
    POOL_LABEL,
    LaunchPlan,
    NodeClaim,
    NodePool,
)
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.quantities import format_resources
from everynode.model.records import Json, Labels
from everynode.model.selectors import Requirement
from everynode.reconcile.actions import Create, EventSpec
from everynode.solver.solution import Launch

_PLAN_VERSION = 1
_LONGEST_PREFIX = 52
"""How much of a pool's name goes into a claim's. A simulated node's hostname label must hold that name."""
_SHARED_BY_CHOICES = (POOL_LABEL, ZONE, CAPACITY_TYPE)


def claim_name(pool: NodePool, launch: Launch, command: str = "") -> str:
    """Return a name that is derived from the pods, and from the command's ID or the pool's resourceVersion.

    Every batch of launches patches the pool, so a second launch for the same pods gets a new name.
    """
    prefix = pool.name[:_LONGEST_PREFIX].rstrip(".-")
    return f"{prefix}-{digest(command or pool.version, sorted(pod.uid for pod in launch.pods))}"


def create_claim(pool: NodePool, launch: Launch, replacements: int = 0, command: str = "") -> Create:
    """Return the write that creates a launch's NodeClaim. See `LaunchPlan` for the last two arguments."""
    load = f"pods: {len(launch.pods)}, daemons: {len(launch.offering.overhead.daemons)}"
    why = f"NodeClaim {claim_name(pool, launch, command)} is for a {launch.offering.type.name} ({load})."
    body = _manifest(pool, launch, replacements, command)
    return Create(NODE_CLAIM, body, why=why, events=(EventSpec(NODE_POOL, pool, "Launching", why),))


def _manifest(pool: NodePool, launch: Launch, replacements: int, command: str) -> Json:
    labels = launch.offering.labels
    types = tuple(dict.fromkeys(offering.type.name for offering in (launch.offering, *launch.alternatives)))
    plan = LaunchPlan(
        _PLAN_VERSION, types, dict(Counter(map(fingerprint, launch.pods))), replacements, command
    )
    chosen = {INSTANCE_TYPE: types} | {key: (labels[key],) for key in _SHARED_BY_CHOICES if key in labels}
    if ZONE not in pool.node_labels and not any(map(depends_on_zone, launch.pods)):
        # The label keeps the planned zone, and the launch may fall back to the pool's others.
        chosen.pop(ZONE, None)
    requirements = [each for each in pool.requirements if each.key not in chosen]
    requirements += [Requirement(key, "In", values) for key, values in chosen.items()]
    spec = {
        "requirements": requirements,
        "resources": {"requests": format_resources(launch.requests)},
        "taints": pool.taints,
        "startupTaints": pool.startup_taints,
        "nodeClassRef": pool.node_class,
        "terminationGracePeriod": None
        if pool.termination_grace is None
        else f"{pool.termination_grace:.0f}s",
        "expireAfter": "Never" if pool.expire_after is None else f"{pool.expire_after:.0f}s",
    }
    owner = {"apiVersion": NODE_POOL.api_version, "kind": NODE_POOL.name, "name": pool.name, "uid": pool.uid}
    metadata = {
        "name": claim_name(pool, launch, command),
        "labels": dict(labels),
        "annotations": {
            **pool.node_annotations,
            POOL_HASH: str(PoolHash.of(pool)),
            LAUNCH_PLAN: msgspec.json.encode(plan).decode(),
        },
        "finalizers": [MACHINE_FINALIZER],
        "ownerReferences": [owner],
    }
    return {"metadata": metadata, "spec": msgspec.to_builtins({k: v for k, v in spec.items() if v})}


def labels_for_type(claim: NodeClaim, instance_type: str, catalog: Catalog) -> Labels:
    """Return the labels that the claim would have with another of its instance types."""
    current, labels = claim.labels.get(INSTANCE_TYPE, ""), claim.labels
    if instance_type == current:
        return labels
    old_type, new_type = catalog.find(current, labels), catalog.find(instance_type, labels)
    stale = old_type.labels.keys() - set(_SHARED_BY_CHOICES) if old_type else ()
    kept = {key: value for key, value in labels.items() if key not in stale}
    return {**kept, **(new_type.labels if new_type else {}), INSTANCE_TYPE: instance_type}
