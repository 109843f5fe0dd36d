"""Plans an EC2NodeClass's status: what its selectors found, and whether nodes can be launched from it."""

from collections.abc import Sequence

import msgspec

from everynode.controllers.provisioner.core.conditions import fields_condition, merge_conditions
from everynode.model.karpenter import READY
from everynode.model.node_classes import EC2_NODE_CLASS, NodeClass, SelectedResources
from everynode.model.records import Condition, Json
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Patch, Plan

_LONGEST_MESSAGE = 1024


def resolved_status(
    node_class: NodeClass, selected: SelectedResources, unhonoured: Sequence[str], now: Instant
) -> Plan:
    """Return the plan that records what the selectors found."""
    found = {"subnet": selected.subnets, "security group": selected.security_groups, "image": selected.amis}
    ready = Condition(READY, "True", READY)
    if lacking := [name for name, each in found.items() if not each]:
        ready = Condition(
            READY, "False", "NothingSelected", f"its selectors match no {' and no '.join(lacking)}"
        )
    return _update(node_class, selected, [ready, fields_condition(unhonoured)], now)


def invalid_status(node_class: NodeClass, problem: str, now: Instant) -> Plan:
    """Return the plan that reports a spec from which nothing can be launched."""
    return _update(node_class, node_class.selected, [Condition(READY, "False", "InvalidSpec", problem)], now)


def failed_status(node_class: NodeClass, error: str, now: Instant) -> Plan:
    """Return the plan for a failed lookup. A class that is Ready stays Ready, and keeps its last results."""
    if node_class.status_is_current and any(
        each.type == READY and each.holds for each in node_class.conditions
    ):
        return Plan(events=[EventSpec(EC2_NODE_CLASS, node_class, "LookupFailed", error, warning=True)])
    failed = Condition(READY, "False", "LookupFailed", error[:_LONGEST_MESSAGE])
    return _update(node_class, node_class.selected, [failed], now)


def _update(
    node_class: NodeClass, selected: SelectedResources, wanted: Sequence[Condition], now: Instant
) -> Plan:
    conditions = merge_conditions(node_class.conditions, wanted, now)
    if node_class.status_is_current and (selected, conditions) == (
        node_class.selected,
        node_class.conditions,
    ):
        return Plan()
    # A merge patch keeps a field that is left out, so empty ones are set to null.
    status: Json = dict.fromkeys(each.encode_name for each in msgspec.structs.fields(selected))
    status |= msgspec.to_builtins(selected)
    status["conditions"] = [
        each.to_json() | {"observedGeneration": node_class.generation} for each in conditions
    ]
    events = tuple(
        EventSpec(EC2_NODE_CLASS, node_class, each.reason, each.message, warning=True)
        for each in wanted
        if not each.holds and all(each.message != old.message for old in node_class.conditions)
    )
    return Plan(
        [
            [
                Patch(
                    EC2_NODE_CLASS,
                    node_class,
                    {"status": status},
                    "status",
                    why="report its status",
                    events=events,
                )
            ]
        ]
    )
