"""Tracks which pods the provisioner planned for which nodes, so that the scheduler can follow its packing.

The provisioner launches nodes that fit a set of pods tightly, and a scheduler that spread those pods
differently would leave some without room. So it annotates each new NodeClaim with the pods that it is for
(the launch plan), and each NodeClaim that it removes with where its pods should go (the planned moves). Both
name pods by fingerprint, a hash of what a pod needs from a node, since a controller may replace a pod with an
equal one.

A slot is a place on a node for one pod of a given fingerprint. Slots come from a new NodeClaim's launch plan,
and from the planned moves of a NodeClaim that is being removed. A slot is open until such a pod is there.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from everynode.cache.store import Store
from everynode.controllers.scheduler.core.queue import SchedulingQueue
from everynode.model.fingerprints import fingerprint
from everynode.model.karpenter import INITIALIZED, NODE_CLAIM, NodeClaim
from everynode.model.node_startup import STARTUP_TIMEOUT
from everynode.model.nodes import Node
from everynode.model.planned_moves import PodTotals, moves_of
from everynode.model.pods import Pod
from everynode.model.times import Instant

FOLLOWED_FOR = 60.0
"""How long a plan is followed after its new node is initialized, or after its old NodeClaim has gone."""
LONGEST_WAIT = 30.0
"""The most seconds that a new node is reserved for its planned pods, from when it first refuses another."""


class PlannedSlots:
    """The open slots of every node that has a plan. Call `refresh` before reading them.

    A place is a node's name, or the name of a NodeClaim whose Node has not registered yet.
    """

    def __init__(self, cluster: Store, queue: SchedulingQueue) -> None:
        self._cluster, self._queue = cluster, queue
        self._launches: dict[str, NodeClaim] = {}
        self._moves: dict[str, PodTotals] = {}
        """The planned moves, by the UID of the NodeClaim that is being removed."""
        self._moves_expire: dict[str, Instant | None] = {}
        """When the moves of a claim that has gone expire, or None until the next `refresh`."""
        self._refresh_at = math.inf
        self._node_names: dict[str, str] | None = None
        """The nodes by provider ID. It is built only once there is a plan."""

        self._totals: dict[str, Counter[str]] = {}
        self._starting: set[str] = set()
        self._closed_until: dict[str, Instant | None] = {}
        """For each place with a launch plan, until when it refuses other pods.

        None until it has refused one.
        """
        self._stale: set[str] = set()
        self._open_on: dict[str, Counter[str]] = {}
        self._open_for: dict[str, dict[str, int]] = {}
        for claim in cluster.table(NODE_CLAIM).values():
            self.on_claim(None, claim)

    def __bool__(self) -> bool:
        """Return whether any plan is being followed."""
        return bool(self._totals)

    def on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> bool:
        """Handle a change to a NodeClaim. Return True if it may have changed a plan."""
        changed = False
        if old is not None:
            changed = self._launches.pop(old.name, None) is not None or old.uid in self._moves
            if new is not None:
                self._moves.pop(old.uid, None)
            elif old.uid in self._moves:
                # A controller may replace an evicted pod only after the pod's node and claim have gone.
                self._moves_expire[old.uid] = None
        if new is not None and new.plan.pods and new.deleted is None:
            self._launches[new.name], changed = new, True
        if new is not None and (totals := moves_of(new)):
            self._moves[new.uid], changed = totals, True
        if changed:
            self._refresh_at = -math.inf
        return changed

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if self._node_names is None or (old and old.provider_id) == (new and new.provider_id):
            return
        if old is not None and self._node_names.get(old.provider_id) == old.name:
            del self._node_names[old.provider_id]
        if new is not None and new.provider_id:
            self._node_names[new.provider_id] = new.name
        self._refresh_at = -math.inf

    def on_occupant(self, node: str) -> None:
        if node in self._totals:
            self._stale.add(node)

    def refresh(self, now: Instant) -> None:
        """Drop the expired plans, and add up the pods that the others plan for each place."""
        if now < self._refresh_at:
            return
        self._expire(now)
        places = {self._place_of(name): claim for name, claim in self._launches.items()}
        totals = {place: Counter(claim.plan.pods) for place, claim in places.items()}
        for moves in self._moves.values():
            for destination, counts in moves.items():
                # A later plan's totals include the pods of an earlier one, so the highest count holds.
                total = totals.setdefault(self._place_of(destination), Counter())
                total |= Counter(counts)
        self._stale.update(
            place for place in {*totals, *self._totals} if totals.get(place) != self._totals.get(place)
        )
        self._totals = totals
        self._starting = {place for place, claim in places.items() if claim.reached(INITIALIZED) is None}
        self._closed_until = {place: self._closed_until.get(place) for place in places}
        self._recount()

    def open_for(self, pod: Pod) -> Collection[str]:
        """Return the places that have an open slot for the pod."""
        return self._slots_for(fingerprint(pod)).keys()

    def unfilled(self) -> Collection[str]:
        """Return the places that have an open slot for any pod."""
        self._recount()
        return self._open_on.keys()

    def closed_until(self, node: Node, pod: Pod, now: Instant) -> Instant | None:
        """Return until when a new node refuses a pod that fits there, or None if the pod may go there.

        It refuses a pod that it has no slot for while pods that it does have slots for are pending. It also
        refuses a pod whose own planned node is still starting, because that node would otherwise stay empty.
        """
        if node.name not in self._closed_until:
            return None
        until, key = self._closed_until[node.name] or now + LONGEST_WAIT, fingerprint(pod)
        slots, pending = self._slots_for(key), self._queue.priorities_of
        if now >= until or node.name in slots:
            return None
        is_awaited = any(
            priority >= pod.requirements.priority
            for planned in self._open_on.get(node.name, ())
            for priority in pending(planned)
        )
        if not is_awaited:
            coming = sum(count for place, count in slots.items() if place in self._starting)
            if coming < pending(key).total():
                return None
        self._closed_until[node.name] = until
        return until

    def _expire(self, now: Instant) -> None:
        """Drop the plans that have expired, and note when the next one will."""
        expiries = {name: _expiry_of(claim) for name, claim in self._launches.items()}
        self._launches = {name: claim for name, claim in self._launches.items() if now < expiries[name]}
        gone = {uid: expiry or now + FOLLOWED_FOR for uid, expiry in self._moves_expire.items()}
        self._moves = {uid: moves for uid, moves in self._moves.items() if now < gone.get(uid, math.inf)}
        self._moves_expire = {uid: expiry for uid, expiry in gone.items() if now < expiry}
        later = (expiry for expiry in (*expiries.values(), *gone.values()) if now < expiry)
        self._refresh_at = min(later, default=math.inf)

    def _place_of(self, name: str) -> str:
        """Return the name of a NodeClaim's node if it has one, or else the name that was given."""
        claim = self._cluster.table(NODE_CLAIM).get(name)
        if claim is None:
            return name
        if self._node_names is None:
            nodes = self._cluster.nodes.values()
            self._node_names = {node.provider_id: node.name for node in nodes if node.provider_id}
        # A Node can take pods before its name is written to the claim.
        return claim.node or self._node_names.get(claim.provider_id, name)

    def _slots_for(self, key: str) -> Mapping[str, int]:
        self._recount()
        return self._open_for.get(key, {})

    def _recount(self) -> None:
        """Count the open slots again in each place whose plan or pods have changed."""
        while self._stale:
            place = self._stale.pop()
            for key in self._open_on.pop(place, ()):
                del self._open_for[key][place]
                if not self._open_for[key]:
                    del self._open_for[key]
            if place not in self._totals:
                continue
            pods = self._cluster.node_info(place).pods.values()
            present = Counter(fingerprint(pod) for pod in pods if pod.is_workload and pod.deleted is None)
            for key, count in (self._totals[place] - present).items():
                self._open_on.setdefault(place, Counter())[key] = count
                self._open_for.setdefault(key, {})[place] = count


def _expiry_of(claim: NodeClaim) -> Instant:
    """Return when the scheduler stops following a NodeClaim's launch plan."""
    initialized = claim.reached(INITIALIZED)
    return claim.created + STARTUP_TIMEOUT if initialized is None else initialized + FOLLOWED_FOR
