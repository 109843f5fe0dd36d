"""Chooses one pod for each ReadWriteOncePod claim that several pending pods use.

Only one of them can run, so a node that was launched for another would stay empty. The solver keeps the
waiting pods in "groups" of interchangeable pods, and `group.sample` is one pod of a group.
"""

from everynode.model.records import Key
from everynode.solver.fit_existing import ExistingCapacity
from everynode.solver.groups import PodGroup
from everynode.solver.plan_state import PlanState
from everynode.solver.solution import Unplaced, claim_taken


def withdraw_conflicting(state: PlanState) -> list[Unplaced]:
    """Remove all but one pod for each such claim from the waiting pods, and return those removed.

    A pod that has claims is always alone in its group.
    """
    wanting = {
        group: claims for group in state.waiting if (claims := group.mounts and group.mounts.exclusive)
    }
    holders: dict[Key, Key] = {}
    withdrawn = []
    for group in sorted(wanting, key=lambda group: _precedence(state, group)):
        if holder := next(filter(None, map(holders.get, wanting[group])), None):
            del state.waiting[group]
            withdrawn.append(claim_taken(group.sample, holder))
        else:
            holders |= dict.fromkeys(wanting[group], group.sample.key)
    return withdrawn


def _precedence(state: PlanState, group: PodGroup) -> tuple[bool, bool, int, float, Key]:
    """Return a key that sorts first the pod that should get the claim.

    A pod that is being moved already has it. Otherwise it goes to the pod that a scheduler would place first.
    """
    pod = group.sample
    placeable = state.table.usable(group).any() or ExistingCapacity(state, group).has_room()
    return not pod.node, not placeable, -pod.requirements.priority, pod.created, pod.key
