"""The pods on each node, both bound and assumed, with their total requests and host ports."""

from collections.abc import Callable

from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.requests import HostPort

OccupancyListener = Callable[[str, Pod | None, Pod | None], None]
"""Called with the node's name, the pod as it was counted before, and the pod as it is counted now."""


class NodeInfo:
    """The pods that count against one node, including terminating ones, and the sum of their requests."""

    __slots__ = ("pods", "ports", "terminating", "used")

    def __init__(self) -> None:
        self.pods: dict[Key, Pod] = {}
        """The pods by key. A pod whose `node` is empty is an assumed pod."""
        self.terminating: dict[Key, Pod] = {}
        self.used: dict[str, int] = {}
        self.ports: list[HostPort] = []

    def replace(self, key: Key, pod: Pod | None) -> Pod | None:
        """Store `pod` under `key`, or remove that key if `pod` is None. Return the previous pod."""
        old = self.pods.pop(key, None)
        if old is not None:
            self.terminating.pop(key, None)
        if pod is not None:
            self.pods[key] = pod
            if pod.deleted is not None:
                self.terminating[key] = pod
        if old is None or pod is None or old.requirements is not pod.requirements:
            if old is not None:
                self._count(old, -1)
            if pod is not None:
                self._count(pod, 1)
        return old

    def _count(self, pod: Pod, sign: int) -> None:
        """Add the pod's requests and host ports to the totals, or with a `sign` of -1 subtract them."""
        for resource, amount in pod.requirements.requests.items():
            self.used[resource] = self.used.get(resource, 0) + sign * amount
        for port in pod.requirements.ports:
            if sign > 0:
                self.ports.append(port)
            else:
                self.ports.remove(port)


_EMPTY = NodeInfo()


class Occupancy:
    """The `NodeInfo` of every node that has pods, and the listeners for changes to them."""

    def __init__(self) -> None:
        self._node_infos: dict[str, NodeInfo] = {}
        self._listeners: list[OccupancyListener] = []

    def of(self, node: str) -> NodeInfo:
        """Return the node's `NodeInfo`, which is empty if it has no pods. Callers must not change it."""
        return self._node_infos.get(node, _EMPTY)

    def subscribe(self, listener: OccupancyListener) -> None:
        self._listeners.append(listener)

    def set(self, node: str, key: Key, pod: Pod | None) -> None:
        """Add, replace or remove a pod on a node. Only `Store` and `AssumedPods` call this."""
        info = self._node_infos.get(node)
        if info is None:
            info = self._node_infos[node] = NodeInfo()
        old = info.replace(key, pod)
        if not info.pods:
            del self._node_infos[node]
        if old is not pod:
            for listener in self._listeners:
                listener(node, old, pod)
