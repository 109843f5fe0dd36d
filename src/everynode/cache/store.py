"""The cache of API objects, with its indexes and its listeners for changes.

A "ledger" of assumed pods counts each binding that was sent or admitted, until the watch shows it, as
kube-scheduler does. The "occupancy" is the pods on each node, both bound and assumed.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Generic, TypeVar

from everynode.cache.assumed_pods import AssumedPods
from everynode.cache.node_info import NodeInfo, Occupancy
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Key, Kind, Object, Owner, R, key_of

G = TypeVar("G", bound=Hashable)


class Index(Generic[G, R]):
    """Objects grouped by a value that is computed from each. Empty groups are removed."""

    def __init__(self, group_of: Callable[[R], G | None]) -> None:
        self._group_of = group_of
        self._groups: dict[G, dict[Key, R]] = {}

    def __getitem__(self, group: G) -> Collection[R]:
        members = self._groups.get(group)
        return members.values() if members else ()

    def groups(self) -> Collection[G]:
        return self._groups.keys()

    def update(self, key: Key, old: R | None, new: R | None) -> None:
        """Move the object from its old group to its new one. None means that the object is absent."""
        after = None if new is None else self._group_of(new)
        if old is not None and (before := self._group_of(old)) is not None and before != after:
            del self._groups[before][key]
            if not self._groups[before]:
                del self._groups[before]
        if after is not None and new is not None:
            self._groups.setdefault(after, {})[key] = new


def _owner_key(record: Object) -> str:
    """Return the UID of the object's controller, or `namespace/` for an orphan, which cannot be a UID."""
    return record.owner.uid if record.owner else f"{record.namespace}/"


def _daemon_on_node(pod: Pod) -> tuple[str, str] | None:
    return (pod.owner.uid, pod.target) if pod.owner and pod.owner.kind == "DaemonSet" else None


class _Table(Generic[R]):
    """The objects of one kind, with their indexes and listeners."""

    def __init__(self) -> None:
        self.records: dict[Key, R] = {}
        self.owner_index: Index[str, R] = Index(_owner_key)
        self.indexes: list[Index[Any, R]] = [self.owner_index]
        self.listeners: list[Callable[[R | None, R | None], None]] = []


class Store:
    """The cached objects of every kind.

    Informers and file readers write to it. Planners only read it, and get the objects without a copy.
    """

    def __init__(self) -> None:
        self._tables: defaultdict[Kind[Any], _Table[Any]] = defaultdict(_Table)
        self.unavailable: dict[Kind[Object], str] = {}
        """The kinds that could not be listed, with the reason. Objects of these kinds may exist uncached."""
        self.nodes: Mapping[Key, Node] = self.table(NODE)
        self.pods: Mapping[Key, Pod] = self.table(POD)
        self.daemonsets: Mapping[Key, DaemonSet] = self.table(DAEMONSET)
        self.occupancy = Occupancy()
        self.ledger = AssumedPods(self.occupancy, self.pods)
        self._daemon_pods = self.index(POD, _daemon_on_node)
        # Pending pods by their nominated node. Those that have none are under the empty string.
        self._unbound = self.index(
            POD, lambda pod: None if pod.node or not pod.active else pod.nominated_node
        )

    def table(self, kind: Kind[R]) -> Mapping[Key, R]:
        """Return a live, read-only view of the objects of one kind, by key."""
        return self._tables[kind].records

    def owned_by(self, kind: Kind[R], owner: Object | Owner) -> Collection[R]:
        """Return the objects of this kind whose controller is `owner`."""
        return self._tables[kind].owner_index[owner.uid]

    def orphans(self, kind: Kind[R], namespace: str) -> Collection[R]:
        """Return the objects of this kind in the namespace that have no controller."""
        return self._tables[kind].owner_index[f"{namespace}/"]

    def owner_of(self, record: Object, kind: Kind[R]) -> R | None:
        """Return the object's controller, if it is of this kind and still exists."""
        if record.owner is None or record.owner.kind != kind.name:
            return None
        owner = self.table(kind).get(key_of(record.namespace if kind.namespaced else "", record.owner.name))
        return owner if owner is not None and owner.uid == record.owner.uid else None

    def node_info(self, node: str) -> NodeInfo:
        """Return the pods that count against a node, and their total requests."""
        return self.occupancy.of(node)

    def daemon_pods(self, daemonset: Object, node: str) -> Collection[Pod]:
        """Return the DaemonSet's pods that are bound or pinned to the node, in any phase."""
        return self._daemon_pods[daemonset.uid, node]

    def unbound_pods(self) -> list[Pod]:
        """Return the pods that have no node and are neither terminating nor finished."""
        return [pod for group in self._unbound.groups() for pod in self._unbound[group]]

    def nominated_nodes(self) -> list[str]:
        """Return the nodes that are the `nominatedNodeName` of some unbound pod."""
        return [node for node in self._unbound.groups() if node]

    def nominees(self, node: str) -> Collection[Pod]:
        """Return the unbound pods whose `nominatedNodeName` is this node."""
        return self._unbound[node]

    def index(self, kind: Kind[R], group_of: Callable[[R], G | None]) -> Index[G, R]:
        """Return a new index that stays up to date. It leaves out objects for which `group_of` is None."""
        index = Index(group_of)
        for key, record in self.table(kind).items():
            index.update(key, None, record)
        self._tables[kind].indexes.append(index)
        return index

    def subscribe(self, kind: Kind[R], listener: Callable[[R | None, R | None], None]) -> None:
        """Call `listener(old, new)` after each change to an object, once the indexes show the change.

        `old` is None for an addition and `new` is None for a deletion. Otherwise both have the same UID.
        """
        self._tables[kind].listeners.append(listener)

    def put(self, kind: Kind[R], record: R) -> None:
        """Add or update an object. A new UID under a known name is a deletion followed by an addition."""
        key = record.key
        old = self._tables[kind].records.get(key)
        if old is not None and old.uid != record.uid:
            self._change(kind, key, old, None)
            old = None
        self._change(kind, key, old, record)

    def remove(self, kind: Kind[R], key: Key) -> None:
        old = self.table(kind).get(key)
        if old is not None:
            self._change(kind, key, old, None)

    def _change(self, kind: Kind[Any], key: Key, old: Any, new: Any) -> None:
        table = self._tables[kind]
        if new is None:
            del table.records[key]
        else:
            table.records[key] = new
        for index in table.indexes:
            index.update(key, old, new)
        if kind is POD:
            self._update_occupancy(key, old, new)
        for listener in table.listeners:
            listener(old, new)

    def _update_occupancy(self, key: Key, old: Pod | None, new: Pod | None) -> None:
        self.ledger.confirm(key, old, new)
        if old is not None and old.node and (new is None or new.node != old.node):
            self.occupancy.set(old.node, key, None)
        if new is not None and new.node:
            self.occupancy.set(new.node, key, None if new.terminal else new)
