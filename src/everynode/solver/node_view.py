"""Runs the scheduler's filters on the solver's placements.

The packing works on arrays of resources and knows only some of the rules. Every pod that it puts on a node
is therefore checked here with all registered filters. Spread and pod affinity depend on the order of the
bindings, so `PlanState.recheck` checks those separately.

A "group" is a set of interchangeable pods. The plan only counts them, and `group.sample` stands for each.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from math import inf

from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources
from everynode.model.records import Key
from everynode.model.requests import HostPort
from everynode.placement.attachments import Attached
from everynode.placement.filter_interface import NodeView
from everynode.placement.filter_reasons import FilterStatus
from everynode.placement.filters import run_filters
from everynode.placement.volumes import Mounts
from everynode.solver.groups import PodGroup


class PlannedNodeView(NodeView):
    """A node of the plan as the filters see it: what it had before the plan, plus the planned pods."""

    __slots__ = ("_attached", "_free", "_planned", "_pods", "_ports")

    def __init__(
        self,
        node: Node,
        free: Resources | None,
        pods: Sequence[Pod],
        ports: Sequence[HostPort],
        attached: Attached,
        planned: Mapping[PodGroup, int],
    ) -> None:
        """`free` is None for a node whose instance type can still grow, so that resources never run out."""
        self.node, self._pods, self._ports, self._attached = node, pods, ports, attached
        self._free = None if free is None else dict(free)
        self._planned: dict[PodGroup, int] = {}
        for group, count in planned.items():
            self._add(group, count)

    def check(self, group: PodGroup) -> list[FilterStatus]:
        """Return why one more pod of the group may not run here, or an empty list if it may."""
        return run_filters(group.filters, group.info, self)

    def add_allowed(self, group: PodGroup, wanted: int) -> tuple[int, FilterStatus | None]:
        """Add up to `wanted` pods. Return how many the filters allowed, and why the next was refused."""
        # Usually all of them fit, and one check of the last pod beside the others shows that.
        if wanted > 1:
            self._add(group, wanted - 1)
            if not self.check(group):
                self._add(group, 1)
                return wanted, None
            self._add(group, 1 - wanted)
        for added in range(wanted):
            if statuses := self.check(group):
                return added, statuses[0]
            self._add(group, 1)
        return wanted, None

    def _add(self, group: PodGroup, count: int) -> None:
        self._planned[group] = self._planned.get(group, 0) + count
        if (free := self._free) is not None:
            for name, amount in group.sample.requirements.requests.items():
                free[name] = free.get(name, 0) - count * amount

    def _planned_pods(self) -> Iterable[Pod]:
        return chain.from_iterable(repeat(group.sample, count) for group, count in self._planned.items())

    def pods(self) -> Iterable[Pod]:
        return chain(self._pods, self._planned_pods())

    def free(self, resource: str) -> float:
        return inf if self._free is None else self._free.get(resource, 0)

    def host_ports(self) -> Sequence[HostPort]:
        return [*self._ports, *(port for pod in self._planned_pods() for port in pod.requirements.ports)]

    def attached(self) -> Attached:
        planned = (group.mounts for group, count in self._planned.items() if count)
        return self._attached.plus(mounts.attachments for mounts in planned if mounts)

    def claim_users(self, mounts: Mounts) -> Sequence[Key]:
        """Return no users: `rwop_claims` has already left only one pod for each ReadWriteOncePod claim."""
        return ()
