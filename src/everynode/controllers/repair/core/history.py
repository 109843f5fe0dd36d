"""Remembers repair's recent evictions and failed repairs, to enforce the limits on both.

Repair evicts pods ("victims") from a node that is too full for a DaemonSet's pod. There are three limits:
the number of evictions in any minute, the number of recent evictions from one node, and a wait before a
failed repair is tried again. This history is in memory only.
"""

from dataclasses import dataclass

from everynode.cache.store import Store
from everynode.controllers.repair.core.expected_moves import Moves
from everynode.model.pods import Pod
from everynode.model.times import Instant

MINUTE = 60.0
_REPLACEMENT_EXPECTED_FOR = 15.0
"""For this many seconds after an evicted pod has gone, the room for its replacement still counts as taken."""


@dataclass(frozen=True, slots=True)
class Eviction:
    """One eviction that repair has made."""

    pod: Pod
    at: Instant
    destination: str
    """The node that has room for the pod's replacement, or empty if an autoscaler must add one."""


class EvictionHistory:
    """Repair's recent evictions, and the time at which each failed repair may be tried again."""

    def __init__(self, cluster: Store, retry_after: float) -> None:
        self._cluster, self._retry_after = cluster, retry_after
        self._evictions: list[Eviction] = []
        self._last_seen: dict[str, Instant] = {}
        """When each evicted pod was last seen in the cache, by UID."""
        self._retry_at: dict[str, Instant] = {}

    def forget_old(self, now: Instant) -> None:
        kept_for = max(self._retry_after, MINUTE)
        self._evictions = [each for each in self._evictions if now < each.at + kept_for]
        self._last_seen = {each.pod.uid: self._last_seen[each.pod.uid] for each in self._evictions}
        self._retry_at = {node: when for node, when in self._retry_at.items() if now < when}

    def record(self, eviction: Eviction) -> None:
        self._evictions = [each for each in self._evictions if each.pod.uid != eviction.pod.uid]
        self._evictions.append(eviction)
        self._last_seen[eviction.pod.uid] = eviction.at

    def evictions_from(self, node: str) -> list[Eviction]:
        return [each for each in self._evictions if each.pod.node == node]

    def allowed_at(self, count: int, per_minute: int) -> Instant:
        """Return the earliest time at which `count` more evictions stay within the limit per minute.

        A time that is not in the future, such as 0, means that they may be made at once.
        """
        must_expire = self._evictions[: max(0, len(self._evictions) + count - per_minute)]
        return max((each.at + MINUTE for each in must_expire), default=0.0)

    def expected_moves(self, now: Instant) -> Moves:
        """Return the nodes on which the replacements of recently evicted pods are expected.

        A StatefulSet creates the replacement only after the evicted pod has gone, so the time runs from then.
        """
        moves: dict[str, list[Pod]] = {}
        for each in self._evictions:
            if self.cached(each.pod) is not None:
                self._last_seen[each.pod.uid] = now
            if each.destination and now < self._last_seen[each.pod.uid] + _REPLACEMENT_EXPECTED_FOR:
                moves.setdefault(each.destination, []).append(each.pod)
        return moves

    def cached(self, victim: Pod) -> Pod | None:
        """Return the cache's current version of an evicted pod, or None if it has gone."""
        pod = self._cluster.pods.get(victim.key)
        return pod if pod is not None and pod.uid == victim.uid else None

    def still_active(self, victim: Pod) -> bool:
        """Return whether the cache has yet to show that the pod is terminating or gone."""
        pod = self.cached(victim)
        return pod is not None and pod.active

    def back_off(self, node: str, now: Instant) -> None:
        """Delay the node's next repair, after one that failed or that an operator ended."""
        self._retry_at[node] = now + self._retry_after

    def retry_at(self, node: str) -> Instant | None:
        return self._retry_at.get(node)
