"""Plans each step of a node's repair: cordon it, evict pods if allowed, and uncordon it at the end.

A node needs repair if it is starved: a DaemonSet's pod is Pending because other pods have filled it. A `Hold`
describes the room that such a daemon needs, and victims are the pods chosen for eviction. If they fit on no
other node, the planner may first ask the rightsize component for a new one, in a capacity request.

The repair component and the command `everynode fix` both use this planner. A repair's progress is stored on
its node as a `CordonRecord`, whose `fix_id` says which of them owns it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

from msgspec.structs import replace

from everynode.controllers.repair.core.capacity_requests import CapacityRequests, withdraw
from everynode.controllers.repair.core.cordon import (
    REPAIR_ANNOTATION,
    CordonRecord,
    changes_record,
    cordon,
    cordon_is_ours,
    cordon_record_of,
    release,
)
from everynode.controllers.repair.core.drain_detection import DrainDetector
from everynode.controllers.repair.core.events import BlockedNodes, events_for
from everynode.controllers.repair.core.expected_moves import ExpectedMoves
from everynode.controllers.repair.core.history import Eviction, EvictionHistory
from everynode.controllers.repair.core.policy import Policy
from everynode.controllers.repair.core.victims import (
    EvictionPlan,
    NoEvictionPlan,
    VictimSearch,
    resources_to_free,
)
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import REPLICASET
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.policies import DISRUPTION_BUDGET
from everynode.model.quantities import describe_resources
from everynode.model.records import Key
from everynode.model.rightsize import capacity_answer_of
from everynode.model.times import Instant, format_duration, format_instant
from everynode.placement.daemon_disruption import is_worth_repairing, starved_daemons, trusted_reservations
from everynode.placement.daemon_reservation import Hold, NodeReservations
from everynode.placement.evictability import marked_do_not_disrupt
from everynode.placement.filters import FILTER_KINDS
from everynode.placement.reservation_cache import ROOM_KINDS, ReservationCache
from everynode.placement.scope import SCOPE_KINDS, Scope
from everynode.reconcile.actions import Action, EventSpec, Evict, Outcome, Patch, Plan, Result, earliest
from everynode.reconcile.expectations import Expectations

REPAIR_KINDS = (*ROOM_KINDS, *FILTER_KINDS, *SCOPE_KINDS, DISRUPTION_BUDGET, REPLICASET)
"""The kinds that the planner reads."""
RECHECK_AFTER = 5.0
"""A blocked node is polled this often, because budgets and other nodes change without an event on it."""
_EVICTION_SHOWS_WITHIN = 30.0
"""How many seconds to wait for the watch to show an eviction that may have succeeded."""
_CAPACITY_POLL = 2.0
_FIX_GRACE = 30.0
"""After its timeout, a run of `everynode fix` has this many seconds to lift its own cordon."""


class Ending(Enum):
    """How a repair ended. The value is the reason of its Event."""

    REPAIRED = "RepairFinished"
    EXPIRED = "RepairExpired"
    ABANDONED = "RepairAbandoned"


@dataclass(frozen=True, slots=True)
class _Intent:
    """What a plan is for, kept until the outcomes of its writes are recorded."""

    evictions: EvictionPlan | None = None
    ending: Ending | None = None
    back_off: bool = False


class RepairPlanner:
    """Plans for one node at a time.

    Call `record_outcomes` for each plan before making the next, or the limits on nodes and evictions can be
    exceeded.
    """

    def __init__(self, reservations: ReservationCache, scope: Scope, policy: Policy) -> None:
        self._reservations = reservations
        self._cluster = reservations.cluster
        self._scope = scope
        self._policy = policy
        self._history = EvictionHistory(self._cluster, policy.retry_after)
        self._drains = DrainDetector(self._cluster)
        self._annotated = self._cluster.index(
            NODE, lambda node: node.name if REPAIR_ANNOTATION in node.annotations else None
        )
        self._pending_daemon_pods = self._cluster.index(POD, _node_awaited_by)
        self._intent = _Intent()
        self._expected_patches: dict[str, _Intent] = {}
        """The nodes whose last patch the watch has not shown yet, each with what that patch was for."""
        self._expectations = Expectations(
            self._cluster, (NODE,), lambda p, _: self._forget_patch(p.owner.name)
        )
        self._refused_at: dict[str, Instant] = {}
        self._blocked = BlockedNodes(self._cluster)
        self.blocked = self._blocked.names
        self._requests = CapacityRequests(self._cluster, policy)
        self.awaiting_capacity = self._requests.nodes
        self.endings: Counter[Ending] = Counter()
        self.evictions = 0
        self._cluster.subscribe(NODE, self._on_node)

    def under_repair(self) -> set[str]:
        """Return the nodes that have repair's annotation, or may have it before the cache shows it."""
        return {*self._annotated.groups(), *self._expected_patches}

    def with_pending_daemons(self) -> Collection[str]:
        """Return the nodes for which a daemon's pod is pending. No other node can need a repair."""
        return self._pending_daemon_pods.groups()

    def needs_planning(self, name: str) -> bool:
        """Return False, cheaply, if planning for a node that is not under repair would change nothing."""
        node = self._cluster.nodes.get(name)
        return node is not None and (
            name in self.blocked
            or name in self.awaiting_capacity
            or bool(self._starved(self._trusted_reservations(node)))
        )

    def plan(self, name: str, now: Instant) -> Plan:
        """Return the node's next writes."""
        self._intent = _Intent()
        self._history.forget_old(now)
        node = self._cluster.nodes.get(name)
        if node is None:
            return Plan()
        resends = self._expectations.resends(node, now)
        if name in self._expected_patches:
            self._intent = self._expected_patches[name]
            return Plan([resends] if resends else (), wake_at=self._expectations.wake_at(node))
        record = cordon_record_of(node)
        if record is None:
            plan = self._start(node, now)
        elif record.fix_id == self._policy.fix_id or not record.daemons:
            plan = self._continue(node, record, now)
        else:
            plan = self._beside_other_owner(node, record, now)
        for patch in plan.actions[:1]:
            if isinstance(patch, Patch) and changes_record(patch):
                self._expectations.expect(node, patch, now)
                self._expected_patches[name] = self._intent
        return plan

    def record_outcomes(self, name: str, outcomes: Sequence[Outcome], now: Instant) -> None:
        """Record the results of the last plan's writes."""
        self._expectations.record_outcomes(outcomes, now)
        intent = self._intent
        for outcome in outcomes:
            action, result = outcome.action, outcome.result
            may_have_happened = result in (Result.DONE, Result.UNKNOWN)
            if isinstance(action, Evict) and may_have_happened:
                destination = intent.evictions.destination_of(action.pod) if intent.evictions else ""
                self._history.record(Eviction(action.pod, now, destination))
                self.evictions += result is Result.DONE
            elif isinstance(action, Evict) and result is Result.REFUSED:
                self._refused_at[name] = now
            elif may_have_happened and intent.ending is not None:
                self.endings[intent.ending] += result is Result.DONE
                self._refused_at.pop(name, None)
                if intent.back_off:
                    self._history.back_off(name, now)

    def _forget_patch(self, name: str) -> None:
        self._expected_patches.pop(name, None)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old is not None and new is None:
            self._blocked.forget(old.name)
            self._refused_at.pop(old.name, None)

    def _trusted_reservations(self, node: Node) -> NodeReservations:
        return trusted_reservations(self._reservations, self._scope, node)

    def _starved(self, room: NodeReservations) -> list[Hold]:
        """Return the node's starved daemons that this planner may act for."""
        only = self._policy.only_daemonsets
        return [
            hold
            for hold in starved_daemons(room)
            if self._scope.covers_daemonset(hold.daemon.daemonset)
            and (only is None or hold.daemon.key in only)
        ]

    def _has_free_slot(self, name: str) -> bool:
        """Return whether one more node may be cordoned.

        The component and each run of `everynode fix` count their own nodes against `max_nodes`. Together they
        cordon at most half of the cluster. Another owner's node counts only while it is cordoned, because a
        run that was killed leaves its annotation on a node that the user then uncordons.
        """
        busy = self.under_repair() - {name}
        foreign = [
            node
            for each in busy - self._expected_patches.keys()
            for node in self._annotated[each]
            if (record := cordon_record_of(node)) and record.fix_id != self._policy.fix_id
        ]
        own = len(busy) - len(foreign)
        cordoned = own + sum(node.cordoned for node in foreign)
        return own < self._policy.max_nodes and cordoned < max(1, len(self._cluster.nodes) // 2)

    def _has_assumed_pods(self, node: Node) -> bool:
        """Return whether a binding to the node is unconfirmed. It may fail, so evictions wait for it."""
        return any(not pod.node for pod in self._cluster.node_info(node.name).pods.values())

    def _start(self, node: Node, now: Instant) -> Plan:
        """Cordon the node if it is starved and can be repaired, or report why it cannot."""
        room = self._trusted_reservations(node)
        starved = self._starved(room) if is_worth_repairing(node) and self._scope.covers_node(node) else ()
        if not starved:
            self._blocked.forget(node.name)
            return Plan([[withdraw(node, "it needs no repair")]] if self._requests.is_ours(node) else ())
        due = min(hold.pod.created for hold in starved if hold.pod) + self._policy.after
        if self._policy.after and now < due:
            return Plan(wake_at=due)

        chosen: EvictionPlan | NoEvictionPlan
        if node.cordoned and not cordon_is_ours(node):
            chosen = NoEvictionPlan("someone else has cordoned the node")
        elif retry_at := self._history.retry_at(node.name):
            chosen = NoEvictionPlan(
                f"the last repair did not finish, and the next is due at {format_instant(retry_at)}"
            )
        elif not (node.cordoned or self._has_free_slot(node.name)) or self._has_assumed_pods(node):
            return Plan(wake_at=now + 1)
        else:
            chosen = self._choose_evictions(room, starved, (), now)
        if isinstance(chosen, NoEvictionPlan):
            events = self._blocked.report(node, _keys(starved), chosen.why, now)
            # Other obstacles, such as a budget, often pass while the new node boots, so the request stays.
            unwanted = self._requests.is_ours(node) and (node.cordoned or marked_do_not_disrupt(node))
            return Plan([[withdraw(node, chosen.why)]] if unwanted else (), events, now + RECHECK_AFTER)

        if waiting := self._await_capacity(node, chosen, now):
            return waiting

        self._blocked.forget(node.name)
        keys, need = _keys(chosen.daemons), resources_to_free(self._reservations, room, chosen.daemons)
        how = f"evicting {', '.join(pod.key for pod in chosen.victims)}" if chosen.victims else "waiting"
        message = (
            f"Cordoned {node.name} for at most {format_duration(self._policy.timeout)} to free "
            f"{describe_resources(need) if need else 'a host port'} for {', '.join(keys)} by {how}"
        )
        started = events_for(self._cluster, node, keys, "RepairStarted", message)
        record = CordonRecord(now, keys, (), self._policy.fix_id, now + self._policy.timeout + _FIX_GRACE)
        return self._cordon_and_evict(node, record, chosen, now, started)

    def _await_capacity(self, node: Node, chosen: EvictionPlan, now: Instant) -> Plan | None:
        """Return the plan that asks or waits for a new node, or None if the evictions may go ahead."""
        if not (chosen.without_destination and self._requests.comes_first(node, now)):
            return None
        keys, answer, wake_at = _keys(chosen.daemons), capacity_answer_of(node), now + _CAPACITY_POLL
        if self._requests.has_run_out(node, now):
            self._history.back_off(node.name, now)
            waited = format_duration(self._policy.timeout)
            message = f"Stopped waiting on {node.name}: no new node was ready within {waited}"
            events = events_for(self._cluster, node, keys, Ending.EXPIRED.value, message, warning=True)
            return Plan([[withdraw(node, message, events)]], wake_at=wake_at)
        if request := self._requests.ask(node, chosen, now):
            return Plan([[request]], wake_at=wake_at)
        if answer is not None and answer.refusal:
            why = f"its pods need a new node, and rightsize launches none: {answer.refusal}"
            return Plan(events=self._blocked.report(node, keys, why, now), wake_at=now + RECHECK_AFTER)
        self._blocked.forget(node.name)
        return Plan(wake_at=wake_at)

    def _beside_other_owner(self, node: Node, record: CordonRecord, now: Instant) -> Plan:
        """Plan for a node that the component, or another run of `everynode fix`, is repairing.

        Only the owner evicts, so that the two cannot choose different victims. `everynode fix` takes over a
        repair in which the component has evicted nothing, since that one may only be waiting.
        """
        if not record.fix_id:
            return Plan(wake_at=now + 1) if record.victims else self._start(node, now)
        self._blocked.forget(node.name)
        if now < record.fix_deadline:
            return Plan(wake_at=min(record.fix_deadline, now + RECHECK_AFTER))
        drained = self._drains.check(node, record, now).drained
        why = "the `everynode fix` that cordoned it has stopped"
        return self._end(node, record, Ending.ABANDONED, why, keep_cordon=drained)

    def _continue(self, node: Node, record: CordonRecord, now: Instant) -> Plan:
        """End the node's repair if it is over, or else evict more pods if that is needed."""
        self._blocked.forget(node.name)
        if not cordon_is_ours(node):
            what = "has taken over" if node.cordoned else "lifted"
            return self._end(node, record, Ending.ABANDONED, f"someone else {what} the cordon", back_off=True)
        drain = self._drains.check(node, record, now)
        if drain.drained:
            why = "someone else is draining it"
            return self._end(node, record, Ending.ABANDONED, why, back_off=True, keep_cordon=True)
        if drain.undecided_until is not None:
            return Plan(wake_at=drain.undecided_until)

        room = self._trusted_reservations(node)
        if not record.daemons:
            return self._end(
                node, record, Ending.ABANDONED, f"its annotation {REPAIR_ANNOTATION} cannot be read"
            )
        if not any(self._scope.trusts(key.partition("/")[0]) for key in record.daemons):
            return self._end(node, record, Ending.ABANDONED, "the DaemonSet's namespace is not trusted")
        if not self._lacks_daemon_pods(room, record):
            return self._end(node, record, Ending.REPAIRED, "no daemon waits for room any longer")
        if not self._scope.covers_node(node):
            return self._end(node, record, Ending.ABANDONED, "the node is no longer selected")
        # `abs` also ends a repair whose recorded start is far in the future.
        if abs(now - record.since) >= self._policy.timeout:
            why = f"too little room came free in {format_duration(self._policy.timeout)}"
            return self._end(node, record, Ending.EXPIRED, why, back_off=True)
        starved = [hold for hold in self._starved(room) if hold.daemon.key in record.daemons]
        evicts = starved and self._policy.evict and is_worth_repairing(node)
        plan = self._evict_more(room, record, starved, now) if evicts else Plan()
        return replace(plan, wake_at=earliest(plan.wake_at, record.since + self._policy.timeout))

    def _lacks_daemon_pods(self, room: NodeReservations, record: CordonRecord) -> bool:
        """Return whether a recorded daemon has no bound pod. An assumed binding can still fail."""
        missing = {hold.daemon.key for hold in (*room.holds, *room.unfit) if hold.missing}
        assumed = filter(self._cluster.ledger.get, self._pending_daemon_pods[room.node.name])
        owners = (self._cluster.owner_of(pod, DAEMONSET) for pod in assumed)
        return not missing.union(owner.key for owner in owners if owner).isdisjoint(record.daemons)

    def _evict_more(
        self, room: NodeReservations, record: CordonRecord, starved: Sequence[Hold], now: Instant
    ) -> Plan:
        """Plan evictions again on a cordoned node that still lacks room.

        This follows a crash, a refused eviction, or a pod that was bound before the scheduler saw the cordon.
        """
        node = room.node
        not_before = self._refused_at.get(node.name, 0.0) + RECHECK_AFTER
        for eviction in self._history.evictions_from(node.name):
            if self._history.still_active(eviction.pod):
                not_before = max(not_before, eviction.at + _EVICTION_SHOWS_WITHIN)
        if self._has_assumed_pods(node):
            not_before = max(not_before, now + 1)
        if now < not_before:
            return Plan(wake_at=not_before)
        active = {pod.uid for pod in self._cluster.node_info(node.name).pods.values() if pod.active}
        evicted = tuple(uid for uid in record.victims if uid not in active)
        chosen = self._choose_evictions(room, starved, evicted, now)
        if isinstance(chosen, EvictionPlan):
            waiting = self._await_capacity(node, chosen, now)
            return waiting or self._cordon_and_evict(node, replace(record, victims=evicted), chosen, now)
        if evicted:
            # Keep the cordon, so that no workload takes the room already freed. The rest may yet come free.
            return Plan(wake_at=now + RECHECK_AFTER)
        return self._end(node, record, Ending.ABANDONED, chosen.why)

    def _choose_evictions(
        self, room: NodeReservations, starved: Sequence[Hold], evicted: Sequence[str], now: Instant
    ) -> EvictionPlan | NoEvictionPlan:
        """Search for victims. Pods already evicted count against the limit of evictions for one node."""
        policy, history = self._policy, self._history
        recent = (each.pod for each in history.evictions_from(room.node.name))
        used = len({*evicted, *(pod.uid for pod in recent if not history.still_active(pod))})
        if used >= policy.max_evictions:
            return NoEvictionPlan(f"{used} pods have lately been evicted from the node, which is the cap")
        expected = ExpectedMoves(self._cluster, history.expected_moves(now))
        capacity_first = self._requests.comes_first(room.node, now)
        search = VictimSearch(self._reservations, self._scope, policy, room, expected, now, capacity_first)
        return search.plan(starved, min(policy.max_evictions - used, policy.evictions_per_minute))

    def _cordon_and_evict(
        self,
        node: Node,
        record: CordonRecord,
        chosen: EvictionPlan,
        now: Instant,
        events: tuple[EventSpec, ...] = (),
    ) -> Plan:
        """Return the cordon's patch and then the evictions, or wait if they would exceed the rate limit.

        A cordoned node is patched too: the precondition proves that the repair is still ours.
        """
        if chosen.victims:
            allowed_at = self._history.allowed_at(len(chosen.victims), self._policy.evictions_per_minute)
            if now < allowed_at:
                return Plan(wake_at=allowed_at)
        self._intent = _Intent(evictions=chosen)
        keys = _keys(chosen.daemons)
        why = f"to make room for {', '.join(keys)} on {node.name}"
        record = replace(record, victims=(*record.victims, *(pod.uid for pod in chosen.victims)))
        steps: list[list[Action]] = [[cordon(node, record, f"cordon {why}", events)]]
        for pod in chosen.victims:
            message = f"Evicted {pod.key} {why}"
            on_node = events_for(self._cluster, node, keys, "RepairEvicted", message)
            steps.append(
                [Evict(pod, why=why, events=(*on_node, EventSpec(POD, pod, "RepairEvicted", message)))]
            )
        return Plan(steps)

    def _end(
        self,
        node: Node,
        record: CordonRecord,
        ending: Ending,
        why: str,
        *,
        back_off: bool = False,
        keep_cordon: bool = False,
    ) -> Plan:
        """Return the patch that ends the repair. With `back_off`, the next one waits for `retry_after`."""
        self._intent = _Intent(ending=ending, back_off=back_off)
        lifts = cordon_is_ours(node) and not keep_cordon
        state = "Uncordoned" if lifts else "Left the cordon on" if node.cordoned else "Stopped repairing"
        message = f"{state} {node.name}: {why}"
        warning = ending is not Ending.REPAIRED
        events = events_for(self._cluster, node, record.daemons, ending.value, message, warning)
        return Plan([[release(node, message, events, keep_cordon=keep_cordon)]])


def _node_awaited_by(pod: Pod) -> str | None:
    return pod.pinned_to if pod.pinned_to and not pod.node and pod.is_daemon and pod.active else None


def _keys(holds: Sequence[Hold]) -> tuple[Key, ...]:
    return tuple(hold.daemon.key for hold in holds)
