"""Records when workloads last came to or left each node, which the API does not store.

The provisioner removes an empty or under-used node only after it has been quiet for `consolidateAfter`, and
these records tell it since when. They also cover recent drains, so that a pod which replaces an evicted one
(its "successor") can be recognised by its fingerprint, a hash of what it needs from a node. A command is one
decision to remove nodes, and a pass is one round of planning such commands.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from everynode.controllers.provisioner.core.cluster_state import ClusterState, has_disrupted_taint
from everynode.model.karpenter import NODE_CLAIM, NodeClaim
from everynode.model.nodes import NODE, Node
from everynode.model.planned_moves import moves_of
from everynode.model.pods import Pod
from everynode.model.policies import DISRUPTION_BUDGET
from everynode.model.times import Instant

_LATEST_SUCCESSOR = 60.0
"""A moved pod's replacement is still expected this many seconds after its old node has gone."""


class RecentDrain(NamedTuple):
    """The drain of a command's node, whose pods' successors may still be arriving on other nodes."""

    began: Instant
    fingerprints: frozenset[str]
    expected_until: Instant


class Activity(NamedTuple):
    """A copy of the tracker's records, for one pass."""

    since: Instant
    """When this replica began to lead. Nothing is known about earlier times."""
    last_pod_event: Mapping[str, Instant]
    tainted_at: Mapping[str, Instant]
    drains: Sequence[RecentDrain]
    changes: int
    """A counter that rises when a node's room, a pod's annotations or a PodDisruptionBudget changes."""


class ActivityTracker:
    """Records activity from the cache's events. After a restart, every node's quiet period starts again."""

    def __init__(self, state: ClusterState, clock: Callable[[], Instant]) -> None:
        self._state, self._clock = state, clock
        self._since, self._changes = clock(), 0
        self._last_pod_event: dict[str, Instant] = {}
        self._tainted_at: dict[str, Instant] = {}
        self._drains: dict[str, RecentDrain] = {}
        state.cluster.subscribe(NODE_CLAIM, self._on_claim)
        state.cluster.subscribe(NODE, self._on_node)
        state.cluster.subscribe(DISRUPTION_BUDGET, self._on_change)
        state.cluster.occupancy.subscribe(self._on_occupant)
        state.reservations.subscribe(self._on_change)

    def start_term(self) -> None:
        self._since = self._clock()

    def current(self, now: Instant) -> Activity:
        self._forget_old_drains(now)
        return Activity(
            self._since,
            dict(self._last_pod_event),
            dict(self._tainted_at),
            list(self._drains.values()),
            self._changes,
        )

    def _on_change(self, *_: object) -> None:
        self._changes += 1

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new is not None and has_disrupted_taint(new):
            self._tainted_at.setdefault(new.name, self._clock())
        elif old is not None:
            self._tainted_at.pop(old.name, None)
            if new is None:
                self._last_pod_event.pop(old.name, None)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        now = self._clock()
        if (claim := new or old) and claim.deleted is not None and (moves := moves_of(claim)):
            fingerprints = frozenset(key for totals in moves.values() for key in totals)
            until = inf if new else now + _LATEST_SUCCESSOR
            self._drains[claim.uid] = RecentDrain(claim.deleted, fingerprints, until)
        if new is None:
            self._forget_old_drains(now)  # A follower never calls `current`.

    def _forget_old_drains(self, now: Instant) -> None:
        self._drains = {uid: drain for uid, drain in self._drains.items() if now < drain.expected_until}

    def _on_occupant(self, node: str, old: Pod | None, new: Pod | None) -> None:
        if old is not None and new is not None and old.annotations != new.annotations:
            self._on_change()
        pod = new or old
        if pod is None or (old and new) or not pod.is_workload or node not in self._state.cluster.nodes:
            return
        self._last_pod_event[node] = self._clock()
