"""Counts the pods in each topology domain, for spread constraints and pod affinity."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from everynode.cache.derived import cached_on_store
from everynode.cache.store import Store
from everynode.model.affinity_terms import NO_TERMS, Query, SpreadScope, Term, terms_of
from everynode.model.nodes import NODE, Node
from everynode.model.pods import Pod
from everynode.model.policies import NAMESPACE
from everynode.model.records import Key, Labels, Object
from everynode.model.selectors import Selector
from everynode.placement.domain_counts import DomainCounts, QueryIndex
from everynode.placement.node_index import NodeIndex

_MOST_COUNTS = 4096
_MOST_SCOPES = 256


class CountKey(NamedTuple):
    """Identifies a count: the pods that match all `queries`, per domain of `key`, on the nodes in `scope`."""

    queries: tuple[Query, ...]
    key: str
    scope: SpreadScope | None = None


class TopologyIndex(ABC):
    """Pod counts by topology domain.

    A count is computed by one pass over the pods when it is first asked for, and is then updated with each
    change. The least recently used counts are dropped.
    """

    def __init__(self, nodes: Iterable[Node], namespaces: Mapping[Key, Object]) -> None:
        self.rows = NodeIndex()
        self.revision = 0
        """Increases whenever a count may have changed."""
        self._namespaces = namespaces
        self._counts: OrderedDict[CountKey, DomainCounts] = OrderedDict()
        self._count_keys: QueryIndex[CountKey] = QueryIndex()
        self._domains: OrderedDict[tuple[SpreadScope, str], DomainCounts] = OrderedDict()
        self._imposed: dict[Term, DomainCounts] = {}
        """For each affinity term of a placed pod, how many pods with that term each domain has."""
        self._terms: QueryIndex[Term] = QueryIndex()
        for node in nodes:
            self._set_node(node.name, node)

    @abstractmethod
    def pods_on(self, node: str) -> Mapping[Key, Pod]:
        """Return the pods that are counted on a node."""

    @abstractmethod
    def node_of(self, pod: Pod) -> str:
        """Return the node on which the pod is bound or assumed, or an empty string."""

    def locate(self, pod: Pod) -> tuple[Pod, Node] | None:
        """Return the counted version of a pod and its node, or None if it is not placed."""
        node = self.rows.get(self.node_of(pod))
        counted = None if node is None else self.pods_on(node.name).get(pod.key)
        return None if node is None or counted is None else (counted, node)

    def namespace_labels(self, name: str) -> Labels:
        """Return a namespace's labels, including the one that the API server gives each namespace."""
        namespace = self._namespaces.get(name)
        return {"kubernetes.io/metadata.name": name, **(namespace.labels if namespace else {})}

    def counts_in(self, count_key: CountKey, pod: Pod, node: Node) -> bool:
        """Return whether a pod on this node belongs in the count."""
        for query in count_key.queries:
            if not query.matches(pod, self.namespace_labels):
                return False
        return count_key.scope is None or count_key.scope.covers(node)

    def counts(self, count_key: CountKey, among: Callable[[], Iterable[Pod]] | None = None) -> DomainCounts:
        """Return the pod counts for a key.

        If the caller knows every pod that could match, passing them as `among` avoids the pass over all pods.
        """
        counts = self._counts.get(count_key)
        if counts is not None:
            self._counts.move_to_end(count_key)
            return counts
        counts = self._counts[count_key] = DomainCounts(self.rows.topology_key(count_key.key))
        self._count_keys.add(count_key, count_key.queries[0])
        placed = self._in_namespaces(count_key.queries[0]) if among is None else map(self.locate, among())
        for pod, node in filter(None, placed):
            if self.counts_in(count_key, pod, node):
                counts.add(node, 1)
        if len(self._counts) > _MOST_COUNTS:
            self._drop_counts(next(iter(self._counts)))
        return counts

    def _drop_counts(self, count_key: CountKey) -> None:
        del self._counts[count_key]
        self._count_keys.remove(count_key)

    def domains(self, scope: SpreadScope, key: str) -> DomainCounts:
        """Return how many of the nodes in scope each domain has."""
        counts = self._domains.pop((scope, key), None)
        if counts is None:
            counts = DomainCounts(self.rows.topology_key(key))
            for node in self.rows.nodes:
                if node is not None and scope.covers(node):
                    counts.add(node, 1)
        self._domains[scope, key] = counts
        if len(self._domains) > _MOST_SCOPES:
            self._domains.popitem(last=False)
        return counts

    def terms_matching(self, pod: Pod) -> list[tuple[Term, DomainCounts]]:
        """Return placed pods' terms that match this pod, each with the counts of the pods that have it."""
        if not self._terms:
            return []
        return [
            (term, self._imposed[term])
            for term in self._terms.candidates(pod)
            if term.query.matches(pod, self.namespace_labels)
        ]

    def _in_namespaces(self, query: Query) -> Iterator[tuple[Pod, Node]]:
        """Yield the placed pods that match the query's selector and may be in its namespaces.

        Replicas share one labels object, so the selector is evaluated once for all of them.
        """
        selector, anywhere = query.selector, query.namespace_selector is not None
        if selector is None:
            return
        matches: dict[int, bool] = {}
        for node in filter(None, self.rows.nodes):
            for pod in self.pods_on(node.name).values():
                if anywhere or pod.namespace in query.namespaces:
                    matched = matches.get(id(pod.labels))
                    if matched is None:
                        matched = matches[id(pod.labels)] = selector.matches(pod.labels)
                    if matched:
                        yield pod, node

    def _set_node(self, name: str, new: Node | None) -> None:
        """Add, update or remove a node. If its labels or taints changed, count its pods again."""
        old = self.rows.get(name)
        if old is new:
            return
        affects_counts = old is None or new is None or not old.admits_like(new)
        if affects_counts and old is not None:
            self._count_node(old, -1)
        self.rows.set(name, new)
        if affects_counts and new is not None:
            self._count_node(new, 1)

    def _count_node(self, node: Node, sign: int) -> None:
        """Add a node and its pods to all counts, or with a `sign` of -1 subtract them."""
        self.revision += 1
        for (scope, _), counts in self._domains.items():
            if scope.covers(node):
                counts.add(node, sign)
        for pod in self.pods_on(node.name).values():
            self._count_pod(pod, node, sign)

    def _on_occupant(self, name: str, old: Pod | None, new: Pod | None) -> None:
        node = self.rows.get(name)
        if node is None or (old is not None and new is not None and counted_alike(old, new)):
            return
        self.revision += 1
        if new is not None:
            self._count_pod(new, node, 1)
        if old is not None:
            self._count_pod(old, node, -1)

    def _count_pod(self, pod: Pod, node: Node, sign: int) -> None:
        """Add a pod to the counts that it matches, and to those of its own terms, or subtract it."""
        if self._count_keys:
            for count_key in self._count_keys.candidates(pod):
                if self.counts_in(count_key, pod, node):
                    self._counts[count_key].add(node, sign)
        terms = terms_of(pod)
        if terms is NO_TERMS:
            return
        for term in terms.imposed:
            if term.key not in node.labels:
                continue
            counts = self._imposed.get(term)
            if counts is None:
                counts = self._imposed[term] = DomainCounts(self.rows.topology_key(term.key))
                self._terms.add(term, term.query)
            counts.add(node, sign)
            if not counts.counts:
                del self._imposed[term]
                self._terms.remove(term)


def counted_alike(old: Pod, new: Pod) -> bool:
    """Return whether two versions of a pod have the same effect on other pods' spread and affinity."""
    return (
        old.requirements is new.requirements
        and (old.deleted is None) == (new.deleted is None)
        and old.labels == new.labels
        and old.owner == new.owner
    )


class _LiveTopologyIndex(TopologyIndex):
    """A topology index that follows a store."""

    def __init__(self, cluster: Store) -> None:
        self._cluster = cluster
        super().__init__(cluster.nodes.values(), cluster.table(NAMESPACE))
        cluster.subscribe(NODE, self._on_node)
        cluster.subscribe(NAMESPACE, self._on_namespace)
        cluster.occupancy.subscribe(self._on_occupant)

    def pods_on(self, node: str) -> Mapping[Key, Pod]:
        return self._cluster.occupancy.of(node).pods

    def node_of(self, pod: Pod) -> str:
        assumed = None if pod.node else self._cluster.ledger.get(pod)
        return pod.node if assumed is None else assumed.node

    def _on_occupant(self, name: str, old: Pod | None, new: Pod | None) -> None:
        super()._on_occupant(name, old, new)
        if new is None and old is not None and old.owner is not None:
            # Each revision of a workload is a new owner, so drop its counts once its last pod has gone.
            for count_key in list(self._count_keys.candidates(old)):
                if count_key.queries[0].owner and not self._counts[count_key].counts:
                    self._drop_counts(count_key)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if node := new or old:
            self._set_node(node.name, new)

    def _on_namespace(self, old: Object | None, new: Object | None) -> None:
        if old is not None and new is not None and old.labels == new.labels:
            return
        self.revision += 1
        for count_key in list(self._counts):
            if any(query.namespace_selector is not None for query in count_key.queries):
                self._drop_counts(count_key)


topology_index_of: Callable[[Store], TopologyIndex] = cached_on_store(_LiveTopologyIndex)
"""Returns a store's topology index, which is built on first use."""


class SimulatedTopology(TopologyIndex):
    """A topology index whose nodes and pods the caller adds and moves. Use it from one thread at a time."""

    def __init__(
        self,
        nodes: Iterable[Node] = (),
        pods: Mapping[str, Iterable[Pod]] | None = None,
        namespaces: Mapping[Key, Object] | None = None,
    ) -> None:
        """`pods` has the pods of each node, by node name."""
        self._pods = {node: {pod.key: pod for pod in each} for node, each in (pods or {}).items()}
        self._node_names = {key: node for node, each in self._pods.items() for key in each}
        self._by_label: dict[tuple[str, str], dict[Key, Pod]] | None = None
        """The pods with each label and value. It is built for the first query that can use it."""
        super().__init__(nodes, namespaces or {})

    @classmethod
    def of(cls, cluster: Store) -> Self:
        """Return a copy of a store's nodes and pods."""
        pods = {name: cluster.node_info(name).pods.values() for name in cluster.nodes}
        return cls(cluster.nodes.values(), pods, dict(cluster.table(NAMESPACE)))

    def pods_on(self, node: str) -> Mapping[Key, Pod]:
        return self._pods.get(node, {})

    def node_of(self, pod: Pod) -> str:
        return self._node_names.get(pod.key, "")

    def put_node(self, node: Node) -> None:
        """Add a node, or change its labels. Its pods stay on it."""
        self._set_node(node.name, node)

    def remove_node(self, name: str) -> None:
        """Remove a node and the pods on it."""
        for pod in list(self.pods_on(name).values()):
            self.lift(pod)
        self._set_node(name, None)

    def place(self, pod: Pod, node: str) -> None:
        """Put a pod on a node, taking it from wherever it was."""
        self.lift(pod)
        self._node_names[pod.key] = node
        self._pods.setdefault(node, {})[pod.key] = pod
        self._index_labels(pod)
        self._on_occupant(node, None, pod)

    def lift(self, pod: Pod) -> None:
        """Remove a pod from its node, if it has one."""
        if (node := self._node_names.pop(pod.key, None)) is not None:
            placed = self._pods[node].pop(pod.key)
            if self._by_label is not None:
                for label in placed.labels.items():
                    del self._by_label[label][placed.key]
            self._on_occupant(node, placed, None)

    def _index_labels(self, pod: Pod) -> None:
        if self._by_label is not None:
            for label in pod.labels.items():
                self._by_label.setdefault(label, {})[pod.key] = pod

    def _in_namespaces(self, query: Query) -> Iterator[tuple[Pod, Node]]:
        """Yield only the pods with the query's rarest label, since a plan may make thousands of queries."""
        if query.selector is None or not (labels := _required_labels(query.selector)):
            return super()._in_namespaces(query)
        if self._by_label is None:
            self._by_label = {}
            for pods in self._pods.values():
                for pod in pods.values():
                    self._index_labels(pod)
        index = self._by_label
        rarest = min((index.get(label, {}) for label in labels), key=len)
        return filter(None, map(self.locate, rarest.values()))


def _required_labels(selector: Selector) -> list[tuple[str, str]]:
    """Return the labels and values that every pod which the selector matches must have."""
    single = (each for each in selector.match_expressions if each.operator == "In" and len(each.values) == 1)
    return [*selector.match_labels.items(), *((each.key, each.values[0]) for each in single)]
