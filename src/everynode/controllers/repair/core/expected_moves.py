"""Tracks the room that evicted pods are expected to take, so that two evictions do not count on the same.

Repair evicts pods ("victims") to make room for a DaemonSet's pod, but only if their replacements have
somewhere to go. A move is a victim together with the node on which its replacement is expected. It is only a
forecast, since the scheduler makes the real choice.
"""

from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from everynode.cache.store import Store
from everynode.model.affinity_terms import terms_of
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import CPU, MEMORY, total

Moves = Mapping[str, Sequence[Pod]]
"""By node, the pods whose replacements are expected there. Pods that need an autoscaler are left out."""


class ExpectedMoves:
    """The moves of earlier evictions, indexed so that planning for one more node need not go through all.

    It is valid only for as long as the cluster does not change.
    """

    def __init__(self, cluster: Store, moves: Moves) -> None:
        self._cluster = cluster
        self._arriving: dict[str, list[Pod]] = {}
        self._leaving: dict[str, list[Pod]] = {}
        self.all: list[tuple[Pod, str]] = []
        """Each pod with the name of its destination."""
        self.with_anti_affinity: list[tuple[Pod, str]] = []
        for name, pods in moves.items():
            self._record(name, pods)

    def add(self, moves: Moves) -> None:
        """Count on more moves. Their destinations must have come from `emptiest_first`."""
        for name, pods in moves.items():
            self._ranking.remove(name)
            self._record(name, pods)
            insort(self._ranking, name, key=self._fullness)

    def arriving_on(self, node: Node) -> Sequence[Pod]:
        """Return the pods whose replacements are expected on the node."""
        return self._arriving.get(node.name, ())

    def leaving(self, node: Node) -> Sequence[Pod]:
        """Return the victims that are still on the node."""
        return self._leaving.get(node.name, ())

    def still_exists(self, pod: Pod) -> bool:
        """Return whether a victim has yet to go. UIDs are compared, because a StatefulSet reuses names."""
        now = self._cluster.pods.get(pod.key)
        return now is not None and now.uid == pod.uid

    def emptiest_first(self) -> Iterator[Node]:
        """Yield the nodes that can take pods, by how full they will be after the moves."""
        return (self._cluster.nodes[name] for name in self._ranking)

    def _record(self, name: str, pods: Sequence[Pod]) -> None:
        self._arriving.setdefault(name, []).extend(pods)
        for pod in pods:
            self.all.append((pod, name))
            if terms_of(pod).anti_affinity:
                self.with_anti_affinity.append((pod, name))
            if self.still_exists(pod):
                self._leaving.setdefault(pod.node, []).append(pod)

    @cached_property
    def _ranking(self) -> list[str]:
        usable = (node for node in self._cluster.nodes.values() if node.ready and not is_being_removed(node))
        return sorted((node.name for node in usable), key=self._fullness)

    def _fullness(self, name: str) -> float:
        used, has = self._cluster.node_info(name).used, self._cluster.nodes[name].allocatable
        if arriving := self._arriving.get(name):
            used = total((used, *(pod.requirements.requests for pod in arriving)))
        return max(used.get(CPU, 0) / (has.get(CPU) or 1), used.get(MEMORY, 0) / (has.get(MEMORY) or 1))
