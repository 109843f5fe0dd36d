"""The solver's working state: the existing and new nodes, and how many pods of each group are on them.

A "group" is a set of interchangeable pods. A `row` of the offering table is a type of node that a NodePool
could launch. The "topology" is a simulated cluster in which spread and pod affinity are checked. A planned
pod appears there as a "placeholder", which `place` puts on a node and `lift` takes off again.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, minus
from everynode.model.records import Key
from everynode.model.requests import HostPort
from everynode.placement.attachments import Attached
from everynode.placement.filter_reasons import FilterStatus
from everynode.placement.topology_filters import TopologyFilters
from everynode.placement.topology_index import SimulatedTopology
from everynode.solver.groups import PodGroup, affects_topology_of
from everynode.solver.node_view import PlannedNodeView
from everynode.solver.offering_table import OfferingTable
from everynode.solver.offerings import started_node
from everynode.solver.problem import Floats, Indexes
from everynode.solver.snapshot import Snapshot
from everynode.solver.solution import Offering


@dataclass(eq=False, slots=True)
class PlannedNode:
    """An existing or new node, with the pods that the plan has added to it."""

    node: Node
    free: Floats
    """The resources that are free now, in the order of `OfferingTable.resources`."""
    ports: Sequence[HostPort]
    """The host ports that were taken before the plan."""
    open: bool
    """Whether the solver may place more pods on it."""
    attached: Attached = field(default_factory=Attached)
    """The volumes that were attached before the plan."""
    available: Resources = field(default_factory=dict)
    """The resources that were free for workloads before the plan."""
    pods: Sequence[Pod] = ()
    """The pods that were on the node before the plan."""
    load: Counter[PodGroup] = field(default_factory=Counter)
    """How many pods of each group the plan has added."""

    def admits(self, group: PodGroup) -> bool:
        """Return whether one of the group's pods passes all filters but those on resources and topology."""
        return not self.view(ignore_resources=True).check(group)

    def view(self, *, ignore_resources: bool = False) -> PlannedNodeView:
        """Return the node as the filters see it."""
        available = None if ignore_resources else self.available
        return PlannedNodeView(self.node, available, self.pods, self.ports, self.attached, self.load)


def _available_on(offering: Offering) -> Resources:
    return minus(offering.allocatable, offering.overhead.requests)


@dataclass
class OpenNodes:
    """The nodes that may get more pods, with their free resources as one array."""

    nodes: Sequence[PlannedNode]
    free: Floats
    """node × resource"""
    state: "PlanState"

    @classmethod
    def of(cls, candidates: Iterable[PlannedNode], state: "PlanState") -> "OpenNodes":
        nodes = [planned for planned in candidates if planned.open]
        free = np.array([planned.free for planned in nodes]).reshape(-1, len(state.table.resources))
        return cls(nodes, free, state)

    @cached_property
    def topology_rows(self) -> Indexes:
        """The row of each node in the topology."""
        row_of = self.state.topology().rows.row_of
        return np.array([row_of[planned.node.name] for planned in self.nodes], dtype=np.intp)


class _Placement(NamedTuple):
    """One pod of a group that has been put on a node, and may still be taken off it again."""

    group: PodGroup
    planned: PlannedNode
    placeholder: Pod


class PlanState:
    """Tracks which pods are still waiting, and where the others have been put.

    A new node can invalidate an earlier placement, for example by adding an empty domain to a topology
    spread. Placements of pods with topology rules are therefore provisional until `commit`, and `recheck`
    undoes those that no longer pass.
    """

    def __init__(self, snapshot: Snapshot, table: OfferingTable, groups: Sequence[PodGroup]) -> None:
        self.table = table
        free = np.maximum(table.matrix([existing.free for existing in snapshot.nodes]), 0)
        self.existing = [
            PlannedNode(
                existing.node,
                room,
                existing.ports,
                existing.open,
                existing.attached,
                existing.free,
                existing.pods,
            )
            for existing, room in zip(snapshot.nodes, free, strict=True)
        ]
        self.new: dict[PlannedNode, int] = {}
        """The nodes to launch, each with its row in the offering table."""
        self.waiting = {group: len(group.pods) for group in groups}
        """How many pods of each group still need a node. The groups are in the order of placement."""
        self.last_failure: dict[PodGroup, FilterStatus] = {}
        """For each group, the filter that last rejected one of its pods."""
        self._snapshot = snapshot
        self._serial = count()
        self._not_in_topology: list[PlannedNode] = []
        """The nodes that were added or changed since `topology` was last called."""
        self._provisional: list[_Placement] = []
        """The placements since the last `commit`, of pods that have topology rules."""
        self._open: OpenNodes | None = None

    @cached_property
    def _topology(self) -> SimulatedTopology:
        nodes, matters = self._snapshot.nodes, affects_topology_of(self.waiting, self._snapshot)
        pods = {
            each.node.name: [*filter(matters, each.pods), *self._daemon_pods(each.node, each.awaited_daemons)]
            for each in nodes
        }
        return SimulatedTopology((existing.node for existing in nodes), pods, self._snapshot.namespaces)

    def topology(self) -> SimulatedTopology:
        """Return the simulated topology, which is built on first use.

        It has all nodes, but only those pods that an affinity or spread term relates to the waiting pods.
        """
        while self._not_in_topology:
            if (planned := self._not_in_topology.pop()) in self.new:
                self._put_node(planned.node, self.new[planned])
        return self._topology

    def add_to_topology(self, row: int) -> Node:
        """Add a simulated node of this row to the topology, but not to the plan, and return it."""
        node = self.simulate_node(row)
        self._put_node(node, row)
        return node

    def _put_node(self, node: Node, row: int) -> None:
        """Put a node of this row in the topology, with the daemons that it runs and no others."""
        self._topology.put_node(node)
        for pod in self._daemon_pods(node, self.table.daemon_pods):
            self._topology.lift(pod)
        for pod in self._daemon_pods(node, self.table.offerings[row].overhead.daemons):
            self._topology.place(pod, node.name)

    def _daemon_pods(self, node: Node, daemons: Collection[Key]) -> list[Pod]:
        """Return this node's pod of each of these DaemonSets that a pending pod's placement depends on."""
        samples = self.table.daemon_pods.items()
        return [replace(pod, name=f"({pod.name} on {node.name})") for key, pod in samples if key in daemons]

    def open_nodes(self) -> OpenNodes:
        """Return the existing and new nodes that may get more pods, until a node is added or removed."""
        if self._open is None:
            self._open = OpenNodes.of((*self.existing, *self.new), self)
            # Each node's `free` becomes a view of its row, so that placing a pod updates the array.
            for planned, row in zip(self._open.nodes, self._open.free, strict=True):
                planned.free = row
        return self._open

    def _remove(self, planned: PlannedNode) -> None:
        self.topology().remove_node(planned.node.name)
        del self.new[planned]
        self._open = None

    def topology_filters(self, group: PodGroup) -> TopologyFilters:
        """Return the topology filters for one more pod of the group."""
        return TopologyFilters(self.topology(), group.sample)

    def placeholder(self, group: PodGroup) -> Pod:
        """Return a uniquely named copy of the group's sample pod, to count in the topology."""
        return replace(group.sample, name=f"(pod {next(self._serial)})")

    def simulate_node(self, row: int) -> Node:
        """Return a uniquely named node of this row, without adding it to the plan."""
        return started_node(self.table.offerings[row], f"(node {next(self._serial)})")

    def left(self) -> int:
        """Return how many pods are still waiting."""
        return sum(self.waiting.values())

    def headroom(self) -> Floats:
        """Return, as pool × limited resource, what the pools' limits still allow."""
        left, rows = self.table.headroom.copy(), list(self.new.values())
        np.subtract.at(left, self.table.pool[rows], self.table.size[rows])
        return left

    def launch(self, row: int) -> PlannedNode:
        """Add an empty new node of this row to the plan."""
        table = self.table
        # With minValues, one more pod could leave too few instance types that hold all the pods.
        takes_more = not table.minimums[table.pool[row]]
        ports = tuple(table.offerings[row].overhead.ports)
        planned = PlannedNode(self.simulate_node(row), table.room[row].copy(), ports, takes_more)
        planned.available = _available_on(self.table.offerings[row])
        self.new[planned] = row
        self._not_in_topology.append(planned)
        self._open = None
        return planned

    def change_type(self, planned: PlannedNode, row: int) -> None:
        """Change a new node to the offering of another row. Its pods stay on it."""
        offering = self.table.offerings[row]
        planned.free += self.table.room[row] - self.table.room[self.new[planned]]
        planned.node, planned.ports = (
            started_node(offering, planned.node.name),
            tuple(offering.overhead.ports),
        )
        planned.available = _available_on(self.table.offerings[row])
        self.new[planned] = row
        self._not_in_topology.append(planned)

    def launch_for(self, row: int, load: Mapping[PodGroup, int]) -> None:
        """Add a new node for these pods. If the filters reject some of them, shrink the node or drop it."""
        planned = self.launch(row)
        placed = self.put(planned, load)
        if not placed:
            self._remove(planned)
        elif placed < sum(load.values()):
            self._shrink(planned)

    def put(self, planned: PlannedNode, load: Mapping[PodGroup, int]) -> int:
        """Put as many of these waiting pods on a node as the filters allow, and return how many that is."""
        view, allowed = planned.view(), dict[PodGroup, int]()
        for group, wanted in load.items():
            pods, failure = view.add_allowed(group, wanted)
            if pods:
                allowed[group] = pods
            if failure and not planned.load and planned in self.new:
                self.last_failure[group] = failure
        if allowed:
            planned.free -= self.table.total(allowed)
            planned.load.update(allowed)
        for group, pods in allowed.items():
            self.waiting[group] -= pods
            for _ in range(pods if group.has_topology else 0):
                self._provisional.append(_Placement(group, planned, self.placeholder(group)))
                self.topology().place(self._provisional[-1].placeholder, planned.node.name)
        return sum(allowed.values())

    def commit(self) -> None:
        """Make the placements so far final.

        This is safe for pods on existing nodes: they can be bound before any new node joins, so a new node
        cannot break their spread.
        """
        self._provisional.clear()

    def recheck(self) -> None:
        """Check the provisional placements with all new nodes in place, and undo those that fail.

        A new node that loses pods becomes a cheaper type, or is removed if it is empty. Removing a node
        changes the topology, so the check is then repeated.
        """
        while self._provisional:
            refused = self._replay()
            for group, planned, _ in refused:
                planned.free += self.table.need[group]
                planned.load -= Counter([group])
                self.waiting[group] += 1
            for planned in dict.fromkeys(placement.planned for placement in refused):
                if planned.load and planned in self.new:
                    self._shrink(planned)
            empty = [planned for planned in self.new if not planned.load]
            if not empty:
                return
            for planned in empty:
                self._remove(planned)

    def _shrink(self, planned: PlannedNode) -> None:
        """Change a new node to the cheapest offering of the same class that holds its remaining pods."""
        table, row = self.table, self.new[planned]
        rows = table.alternatives(row, planned.load) & table.alike(row)
        self.change_type(planned, table.cheapest(rows & table.within(self.headroom() + table.size[row])))

    def _replay(self) -> list[_Placement]:
        """Place the provisional pods again one by one, as a scheduler would, and return those that fail.

        A pod that fails is tried again after the others, for as long as any pod succeeds.
        """
        topology, placements = self.topology(), self._interleaved(self._provisional)
        filters = {
            group: self.topology_filters(group) for group in {placement.group for placement in placements}
        }
        for placement in placements:
            topology.lift(placement.placeholder)
        self._provisional = []
        while True:
            refused = []
            for placement in placements:
                if failure := filters[placement.group].check(placement.planned.node):
                    self.last_failure[placement.group] = failure
                    refused.append(placement)
                else:
                    topology.place(placement.placeholder, placement.planned.node.name)
                    self._provisional.append(placement)
            if len(refused) == len(placements):
                return refused
            placements = refused

    def _interleaved(self, placements: Sequence[_Placement]) -> list[_Placement]:
        """Sort placements by group, and alternate between domains so that few need a second attempt."""
        order = {group: place for place, group in enumerate(self.waiting)}
        seen, turns = Counter[object](), []
        for group, planned, _ in placements:
            domains = group, *map(planned.node.labels.get, group.domain_keys)
            seen[domains] += 1
            turns.append((order[group], seen[domains]))
        return [placements[place] for place in sorted(range(len(placements)), key=turns.__getitem__)]
