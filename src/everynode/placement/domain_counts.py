"""Counts per topology domain, and an index that finds the selectors which may match a given pod.

These are the building blocks of `topology_index.py`, which counts pods for topology spread and pod affinity.
A domain is one value of a topology key, such as one zone, and has a number so that counts fit in arrays. A
`Query` is a term's label selector together with its namespaces.
"""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import numpy as np

from everynode.model.affinity_terms import Query
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.placement.node_index import ABSENT, Numbers, TopologyKey

T = TypeVar("T", bound=Hashable)

_IndexKey = tuple[str, str, str]
"""A namespace, a label key and a label value. An empty part matches anything."""
_OWNER = "/"
"""Stands in place of a label key, to index by the controller's UID."""
_KEEP_ARRAY_FROM = 48
"""With this many non-zero counts, the array is kept between calls."""


class DomainCounts:
    """A count for each domain of one topology key. Nodes that lack the label are not counted."""

    __slots__ = ("_array", "counts", "topology_key")

    def __init__(self, topology_key: TopologyKey) -> None:
        self.topology_key = topology_key
        self.counts: dict[int, int] = {}
        self._array: Numbers | None = None

    def add(self, node: Node, amount: int) -> None:
        """Add an amount, which may be negative, to the count of the node's domain."""
        domain = self.topology_key.domain(node)
        if domain == ABSENT:
            return
        count = self.counts[domain] = self.counts.get(domain, 0) + amount
        if not count:
            del self.counts[domain]
        if self._array is not None and domain < len(self._array):
            self._array[domain] = count

    def array(self) -> Numbers:
        """Return the counts, indexed by domain number. The caller must not modify or keep the array."""
        array = self._array
        if array is None or len(array) != self.topology_key.size:
            array = np.zeros(self.topology_key.size, np.int32)
            if self.counts:
                array[list(self.counts)] = list(self.counts.values())
            # Most counts cover a few pods among thousands of hosts, so keeping an array for each would waste
            # memory.
            worth_keeping = len(self.counts) >= min(_KEEP_ARRAY_FROM, self.topology_key.size // 64)
            self._array = array if worth_keeping else None
        return array


class QueryIndex(Generic[T]):
    """Indexes items by their pod query, under a label that every matching pod must have."""

    def __init__(self) -> None:
        self._items: dict[_IndexKey, dict[T, None]] = {}
        self._keys_of: dict[T, list[_IndexKey]] = {}

    def __bool__(self) -> bool:
        return bool(self._keys_of)

    def add(self, item: T, query: Query) -> None:
        """Index an item under whichever of its query's labels has the fewest items so far."""
        keys = min(_key_choices(query), key=lambda each: sum(len(self._items.get(a, ())) for a in each))
        self._keys_of[item] = keys
        for index_key in keys:
            self._items.setdefault(index_key, {})[item] = None

    def remove(self, item: T) -> None:
        for index_key in self._keys_of.pop(item):
            del self._items[index_key][item]
            if not self._items[index_key]:
                del self._items[index_key]

    def candidates(self, pod: Pod) -> Iterator[T]:
        """Yield once each item whose query matches the pod. Some that do not match may be yielded too."""
        by_key = self._items
        labels = [("", ""), *pod.labels.items()]
        if pod.owner is not None:
            labels.append((_OWNER, pod.owner.uid))
        for namespace in {pod.namespace, ""}:
            for key, value in labels:
                if items := by_key.get((namespace, key, value)):
                    yield from items


def _key_choices(query: Query) -> list[list[_IndexKey]]:
    """Return the sets of keys under which a query could be indexed. A matching pod has one key of each."""
    if query.selector is None:
        return [[]]
    one_namespace = query.namespace_selector is None and len(query.namespaces) == 1
    namespace = next(iter(query.namespaces)) if one_namespace else ""
    if query.owner:
        return [[(namespace, _OWNER, query.owner)]]
    choices = [[(namespace, key, value)] for key, value in query.selector.match_labels.items()]
    choices += [
        [(namespace, each.key, value) for value in set(each.values)]
        for each in query.selector.match_expressions
        if each.operator == "In"
    ]
    return choices or [[(namespace, "", "")]]
