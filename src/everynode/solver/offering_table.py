"""The offerings of all NodePools as numpy arrays, so that a pod can be tested against all of them at once.

An "offering" is a node that could be launched: one instance type of a NodePool, with a zone and a capacity
type. Its "overhead" is what daemons and static pods take on it. A "group" is a set of interchangeable pods.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from everynode.model.karpenter import NodePool, usage_of
from everynode.model.nodes import Node
from everynode.model.quantities import PODS, Resources
from everynode.model.records import Key
from everynode.model.requests import clashing_ports
from everynode.placement.filter_reasons import FilterStatus
from everynode.solver.groups import PodGroup, labels_that_matter
from everynode.solver.offerings import minimums_of, offerings_of, started_node
from everynode.solver.problem import Flags, Floats, Indexes
from everynode.solver.snapshot import Snapshot
from everynode.solver.solution import Offering


def filter_static(group: PodGroup, node: Node) -> FilterStatus | None:
    """Run the filters that do not depend on a node's other pods: labels, taints and volume topology."""
    for each in group.node_filters:
        if failure := each.check_node(group.info, node):
            return failure
    return None


class OfferingRows:
    """The offerings of all NodePools, sorted into the rows and classes that `OfferingTable` describes."""

    def __init__(self, snapshot: Snapshot, asked: Mapping[str, set[str]], daemons: Collection[Key]) -> None:
        """`asked` has the labels and values, and `daemons` the DaemonSets, that the pods depend on."""
        self.equivalents: list[list[Offering]] = []
        """For each row, all the offerings that it represents."""
        self.classes: list[int] = []
        """For each row, the index of its class in `samples`."""
        self.pools: list[int] = []
        """For each row, the index of its pool in `Snapshot.pools`."""
        self.samples: list[tuple[Offering, Node]] = []
        """For each class, one offering and its simulated node."""
        for place, pool in enumerate(snapshot.pools):
            keys = sorted({*asked, *(key for key, _ in minimums_of(pool))})
            self._add(pool, offerings_of(pool, snapshot, asked), keys, daemons)
            self.pools += [place] * (len(self.classes) - len(self.pools))

    def _add(
        self, pool: NodePool, offerings: Iterable[Offering], keys: list[str], related: Collection[Key]
    ) -> None:
        """Add the rows of one pool. `keys` are the labels that pods depend on."""
        rows: dict[object, list[Offering]] = {}
        numbers: dict[object, int] = {}
        for offering in offerings:
            listed = offering.type
            observed = tuple(pool.observations.late_labels_by_type.get(listed.name, {}).items())
            daemons = tuple(key for key in related if key in offering.overhead.daemons)
            # Offerings with one signature form a class. With the same type and overhead too, they form a row.
            signature = (observed, tuple(offering.overhead.ports), daemons, *map(offering.labels.get, keys))
            figures = listed.name, listed.price, tuple(offering.allocatable.items())
            equivalents = rows.setdefault((figures, id(offering.overhead), signature), [])
            equivalents.append(offering)
            if len(equivalents) == 1:
                if signature not in numbers:
                    numbers[signature] = len(self.samples)
                    self.samples.append((offering, started_node(offering, "new")))
                self.equivalents.append(equivalents)
                self.classes.append(numbers[signature])


KnownRows = dict[object, OfferingRows]
"""A cache of `OfferingRows`, for runs of the solver that differ only in their pods, nodes and usage."""


class OfferingTable:
    """A table with one row for each set of equivalent offerings.

    Offerings are equivalent if they differ in nothing that a pending pod depends on, which often means that
    they differ only in zone. The solver refers to an offering by its row number, and to a set of offerings by
    a boolean mask over the rows.

    Rows are further grouped into classes. The nodes of a class have the same values for every label that pods
    select, so the filters need to run only once for each class.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        groups: Sequence[PodGroup],
        also_asked: Mapping[str, set[str]] | None = None,
        known_rows: KnownRows | None = None,
    ) -> None:
        """`also_asked` has more labels and values to tell offerings apart by, beyond those of the pods."""
        self.pools = snapshot.pools
        self.minimums = [minimums_of(pool) for pool in self.pools]
        self.daemon_pods = {key: pod for group in groups for key, pod in group.related_daemons.items()}
        """A sample pod of each DaemonSet that an affinity or spread term relates to a pending pod."""
        asked = {**labels_that_matter(groups), **(also_asked or {})}
        known_rows = {} if known_rows is None else known_rows
        case = frozenset((key, frozenset(each)) for key, each in asked.items()), frozenset(self.daemon_pods)
        if case not in known_rows:
            known_rows[case] = OfferingRows(snapshot, asked, self.daemon_pods)
        rows = known_rows[case]
        self.equivalents, self._samples = rows.equivalents, rows.samples
        self.offerings = offerings = [equivalents[0] for equivalents in self.equivalents]
        self._class: Indexes = np.array(rows.classes, dtype=np.intp)
        self.pool: Indexes = np.array(rows.pools, dtype=np.intp)
        self.weight = np.array([pool.weight for pool in self.pools])[self.pool]
        """For each row, the `spec.weight` of its NodePool."""
        self.price: Floats = np.array([offering.type.price for offering in offerings])
        self._by_price = np.argsort(self.price, kind="stable")

        self.resources = sorted(
            {PODS, *(name for group in groups for name in group.sample.requirements.requests)}
        )
        self.need = dict(
            zip(groups, self.matrix([each.sample.requirements.requests for each in groups]), strict=True)
        )
        """For each group, the requests of one pod, in the order of `resources`."""
        overheads = [offering.overhead.requests for offering in offerings]
        names = [*self.resources, *sorted(set().union(*overheads).difference(self.resources))]
        room = self.matrix([offering.allocatable for offering in offerings], names) - self.matrix(
            overheads, names
        )
        self.room: Floats = np.asfortranarray(room[:, : len(self.resources)])
        """row × resource: the allocatable that the daemons leave."""
        self.holds_daemons: Flags = np.asarray((room >= 0).all(axis=1))
        """For each row, whether the node is large enough for its daemons."""

        self.limited = sorted({name for pool in self.pools for name in pool.limits})
        """The resources on which any NodePool has a limit."""
        sizes = [usage_of([offering.type.capacity]) if self.limited else {} for offering in offerings]
        self.size = self.matrix(sizes, self.limited)
        """row × limited resource: what one node counts as against its pool's limits."""
        left = [pool.headroom(snapshot.usage.get(pool.name, {})) for pool in self.pools]
        self.headroom = np.maximum(self.matrix(left, self.limited), 0)
        """pool × limited resource: what the limits allow before any launch."""
        for place, pool in enumerate(self.pools):
            self.headroom[place, [name not in pool.limits for name in self.limited]] = np.inf

        results: dict[object, Flags] = {}
        self.admitting = {group: self._admitting(group, results) for group in groups}
        """For each group, the rows whose labels, taints, host ports and daemons allow its pods."""
        self._codes: dict[str, Indexes] = {}
        self._domains: dict[tuple[str, ...], list[Flags]] = {}

    def _admitting(self, group: PodGroup, known: dict[object, Flags]) -> Flags:
        """Return the rows that allow the group's pods. Groups with equal rules share an entry in `known`."""
        requirements, pinned = group.sample.requirements, bool(group.sample.pinned_to)
        beside, apart = frozenset(group.beside_daemons), frozenset(group.apart_from_daemons)
        case = group.node_rules, requirements.ports, pinned, beside, apart
        if case not in known:
            results = [
                not (
                    pinned
                    or filter_static(group, node)
                    or clashing_ports(requirements.ports, offering.overhead.ports)
                    or not apart.isdisjoint(offering.overhead.daemons)
                    or (beside and beside.isdisjoint(offering.overhead.daemons))
                )
                for offering, node in self._samples
            ]
            known[case] = np.array(results, dtype=bool)[self._class]
        return known[case]

    def matrix(self, amounts: Sequence[Resources], names: Sequence[str] | None = None) -> Floats:
        """Return the amounts as an array, with a row for each mapping and a column for each resource."""
        names = self.resources if names is None else names
        columns = [[each.get(name, 0) for each in amounts] for name in names]
        return np.array(columns, dtype=float).reshape(len(names), len(amounts)).T

    def total(self, load: Mapping[PodGroup, int]) -> Floats:
        """Return the total requests of these numbers of pods."""
        total: Floats = np.dot(list(load.values()), [self.need[group] for group in load])
        return total

    def node(self, row: int) -> Node:
        """Return a simulated node that passes the same filters as the row's nodes."""
        return self._samples[int(self._class[row])][1]

    def alike(self, row: int) -> Flags:
        """Return the rows in the same class as this row."""
        same: Flags = self._class == self._class[row]
        return same

    def cheapest_first(self, rows: Flags) -> list[int]:
        ordered: list[int] = self._by_price[rows[self._by_price]].tolist()
        return ordered

    def cheapest(self, rows: Flags) -> int:
        return int(self._by_price[rows[self._by_price].argmax()])

    def usable(self, group: PodGroup) -> Flags:
        """Return the rows that could hold one of the group's pods beside their daemons."""
        return self.admitting[group] & self._holding(self.need[group])

    def _holding(self, need: Floats) -> Flags:
        return self.holds_daemons & (self.room >= need).all(axis=1)

    def within(self, headroom: Floats) -> Flags:
        """Return the rows of which one more node would stay within its pool's limits."""
        return np.asarray((self.size <= headroom[self.pool]).all(axis=1))

    def codes(self, key: str) -> Indexes:
        """Return a number for each row's value of a label. Equal values share one, and no value is zero."""
        if key not in self._codes:
            numbers: dict[str | None, int] = {None: 0}
            codes = [numbers.setdefault(node.labels.get(key), len(numbers)) for _, node in self._samples]
            self._codes[key] = np.array(codes, dtype=np.intp)[self._class]
        return self._codes[key]

    def domains(self, keys: Sequence[str]) -> list[Flags]:
        """Return the rows of each combination of values of these labels."""
        if (known := self._domains.get(tuple(keys))) is None:
            combined = np.zeros(len(self.price), dtype=np.intp)
            for key in keys:
                # Pair the number so far with this label's, and renumber the pairs from zero.
                combined = np.unique(combined * (len(combined) + 1) + self.codes(key), return_inverse=True)[1]
            known = self._domains[tuple(keys)] = [combined == code for code in np.unique(combined)]
        return known

    def alternatives(self, row: int, load: Mapping[PodGroup, int]) -> Flags:
        """Return the rows of the same pool and topology domains as `row` that could hold these pods."""
        rows: Flags = self._holding(self.total(load)) & (self.pool == self.pool[row])
        for admitting in {id(each): each for each in map(self.admitting.__getitem__, load)}.values():
            rows &= admitting
        for key in {key for group in load for key in group.domain_keys}:
            rows &= self.codes(key) == self.codes(key)[row]
        return rows

    def too_few_values(self, pool: int, rows: Flags) -> tuple[str, int] | None:
        """Return the first of a pool's `minValues` that these rows do not satisfy, or None."""
        for key, least in self.minimums[pool]:
            codes = self.codes(key)[rows & (self.pool == pool) & self.within(self.headroom)]
            if len(np.unique(codes[codes > 0])) < least:
                return key, least
        return None
