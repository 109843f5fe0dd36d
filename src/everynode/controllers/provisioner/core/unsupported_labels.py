"""The node labels that stand for something that the launchers cannot provide, and that no node may get.

A launcher is the provisioner's cloud provider. It cannot use capacity reservations, nor dedicated tenancy or
placement groups from an EC2NodeClass. A node with such a label would attract pods that rely on what it lacks.
"""

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.ec2_sizing import KARPENTER_AWS, TENANCY
from everynode.model.karpenter import CAPACITY_TYPE, NodePool
from everynode.model.selectors import Requirement

_NOT_RESERVED = Requirement(CAPACITY_TYPE, "NotIn", ("reserved",))
_NEVER_FROM_A_NODE_CLASS = (
    "capacity-reservation-id",
    "capacity-reservation-type",
    "capacity-reservation-interruptible",
    "placement-group-id",
    "placement-group-partition",
)
_FROM_A_NODE_CLASS = (
    Requirement(TENANCY, "NotIn", ("dedicated",)),
    *(Requirement(KARPENTER_AWS + name, "DoesNotExist") for name in _NEVER_FROM_A_NODE_CLASS),
)


def launcher_requirements(state: ClusterState, pool: NodePool) -> tuple[Requirement, ...]:
    """Return the requirements that keep the solver from giving such labels to the pool's nodes."""
    return (_NOT_RESERVED, *(_FROM_A_NODE_CLASS if state.node_classes.name_for(pool) else ()))


def unsupported_labels(state: ClusterState, pool: NodePool) -> list[str]:
    """Return each such label that the pool's template sets or lists in a requirement, as `key=value`."""
    listed = (
        (each.key, value) for each in pool.requirements if each.operator == "In" for value in each.values
    )
    rules = {rule.key: rule for rule in launcher_requirements(state, pool)}
    return [
        f"{key}={value}"
        for key, value in sorted({*pool.node_labels.items(), *listed})
        if key in rules and not rules[key].allows(value)
    ]
