"""The instance types that can be launched."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.quantities import CPU, MEMORY, Resources, larger
from everynode.model.records import Labels

_STATED_SIZES = {
    CPU: ("karpenter.k8s.aws/instance-cpu", 1000),
    MEMORY: ("karpenter.k8s.aws/instance-memory", 1024**2),
}
_BYTES_PER_MILLICORE = 8 * 1024**2
"""When a price is estimated from a type's size, this much memory counts as one millicore."""


@dataclass(frozen=True, eq=False)
class InstanceType:
    """One row of a catalog. A type has several rows if its price differs by zone or capacity type."""

    name: str
    price: float
    """The price of one hour."""
    allocatable: Resources
    labels: Labels
    priced: bool = True
    """If false, `price` is only an estimate that lets the solver compare types, and must not be reported."""
    stated_capacity: Resources | None = None
    """The value of `capacity`, for a row whose allocatable or labels a node class has changed."""

    @cached_property
    def capacity(self) -> Resources:
        """The resources that count against a NodePool's limits.

        They come from Karpenter's size labels if it has them, and otherwise from its allocatable, with CPU
        rounded up to whole cores.
        """
        if self.stated_capacity is not None:
            return self.stated_capacity
        sizes = {CPU: -(-self.allocatable.get(CPU, 0) // 1000) * 1000}
        for resource, (label, unit) in _STATED_SIZES.items():
            if self.labels.get(label, "").isdecimal():
                sizes[resource] = int(self.labels[label]) * unit
        return larger(self.allocatable, sizes)


class Catalog:
    """The instance types that may be launched. `source` names the catalog in messages."""

    def __init__(
        self,
        types: Iterable[InstanceType],
        source: str = "the catalog",
        *,
        from_nodes: bool = False,
        built_in: bool = False,
    ) -> None:
        self.source = source
        self.from_nodes = from_nodes
        """Whether it was derived from a cluster's own nodes."""
        self.built_in = built_in
        """Whether it is the shipped list of all EC2 types, which the user did not choose."""
        self.types = _with_estimates(tuple(types))
        self.label_keys = frozenset(key for each in self.types for key in each.labels)
        self._by_name: dict[str, list[InstanceType]] = {}
        for each in self.types:
            self._by_name.setdefault(each.name, []).append(each)

    def find(self, name: str, labels: Labels) -> InstanceType | None:
        """Return the row of this instance type that shares the most labels with a node, or None."""
        rows = self._by_name.get(name, ())
        return max(rows, key=lambda row: len(row.labels.items() & labels.items()), default=None)

    def with_prices(self, prices: Mapping[str, float], source: str) -> "Catalog":
        """Return a copy in which the named instance types have these prices. Spot prices are kept."""
        types = (
            replace(each, price=prices[each.name], priced=True)
            if each.name in prices and each.labels.get(CAPACITY_TYPE) != "spot"
            else each
            for each in self.types
        )
        named = f"{len(self._by_name.keys() & prices.keys()):,} of its {len(self._by_name):,} types"
        source = f"{self.source}, with the prices in {source} for {named}"
        return Catalog(types, source, from_nodes=self.from_nodes, built_in=self.built_in)


def _with_estimates(types: tuple[InstanceType, ...]) -> tuple[InstanceType, ...]:
    """Give each type without a price an estimate in proportion to its size, at the other types' rate."""
    if all(each.priced for each in types):
        return types

    def size(each: InstanceType) -> float:
        return 1 + each.allocatable.get(CPU, 0) + each.allocatable.get(MEMORY, 0) / _BYTES_PER_MILLICORE

    rate = median([each.price / size(each) for each in types if each.priced] or [0.001])
    return tuple(each if each.priced else replace(each, price=rate * size(each)) for each in types)
