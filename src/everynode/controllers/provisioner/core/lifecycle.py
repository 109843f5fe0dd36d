"""Plans each step of a NodeClaim's life: launch, register, initialize, and at the end drain and terminate.

The stages are Karpenter's, and are stored as conditions on the claim. The launcher is the provisioner's cloud
provider, which `lifecycle_loop.py` calls when this module asks for it. A claim's "choices" are the label sets
that its node may have, one for each acceptable instance type and zone, and the catalog is the table of those
types.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from everynode.controllers.provisioner.core.claims import labels_for_type
from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.conditions import merge_conditions
from everynode.controllers.provisioner.core.draining import Drain
from everynode.controllers.provisioner.core.node_classes import LAUNCH_RECORD
from everynode.controllers.provisioner.core.removals import RemovalReason, delete_claim
from everynode.controllers.provisioner.core.unavailable_offerings import UnavailableOfferings, offering_of
from everynode.controllers.provisioner.core.zones import other_zones
from everynode.model.backoff import exponential_backoff
from everynode.model.karpenter import (
    DO_NOT_SYNC_TAINTS,
    INITIALIZED,
    LAUNCH_PLAN,
    LAUNCHED,
    LIFECYCLE_LABELS,
    MACHINE_FINALIZER,
    NODE_CLAIM,
    POOL_HASH,
    READY,
    REGISTERED,
    REGISTERED_LABEL,
    UNREGISTERED,
    NodeClaim,
)
from everynode.model.machines import Machine
from everynode.model.nodes import INSTANCE_TYPE, NODE, ZONE, Node
from everynode.model.quantities import format_resources
from everynode.model.records import Condition, Json, Labels, find_condition
from everynode.model.times import Instant, format_duration
from everynode.placement.evictability import marked_do_not_disrupt
from everynode.reconcile.actions import Action, Delete, EventSpec, Outcome, Patch, Plan
from everynode.solver.simulated_nodes import real_allocatable

NODE_MISSING_FOR = 5.0
"""A claim is deleted once its node has been missing this long. The wait allows for a lagging node watch."""
_LONGEST_RETRY = 60.0
_LONGEST_SHUTDOWN_POLL = 15.0
_LONGEST_MESSAGE = 1024


@dataclass(frozen=True, slots=True)
class LaunchMachine:
    """Asks the caller to launch the first of `choices` that has capacity."""

    claim: NodeClaim
    choices: Sequence[Labels]


@dataclass(frozen=True, slots=True)
class TerminateMachine:
    """Asks the caller to terminate the claim's machine."""

    claim: NodeClaim


@dataclass(slots=True)
class _ClaimState:
    """What is known about a claim but not stored on it. Losing this only repeats a call or a wait."""

    machine: Machine | None = None
    shutdown_polls: int = 0
    """How many times the launcher has said that the machine is still shutting down."""
    terminated: bool = False
    failure: str = ""
    failures: int = 0
    retry_at: Instant = 0.0
    node_missing_since: Instant | None = None
    drain: Drain | None = None


class Lifecycle:
    """Plans the next step of each NodeClaim.

    The caller makes the launcher calls, and reports back with `launched`, `shutting_down`, `terminated` or
    `failed`.
    """

    def __init__(
        self, state: ClusterState, unavailable: UnavailableOfferings, deregistration_delay: float = 0.0
    ) -> None:
        """`deregistration_delay` is how many seconds the cloud's load balancers take to deregister a node."""
        self._deregistration_delay = deregistration_delay
        self._state, self._unavailable, self._timeout = state, unavailable, state.launch_timeout
        self._claim_states: dict[str, _ClaimState] = {}
        state.cluster.subscribe(NODE_CLAIM, self._on_claim)

    def plan(self, name: str, now: Instant) -> Plan | LaunchMachine | TerminateMachine:
        """Return the claim's next step: API writes, or a call to the launcher."""
        claim = self._state.claims.get(name)
        if claim is None or not claim.ours:
            return Plan()
        local, node = (
            self._claim_states.setdefault(claim.uid, _ClaimState()),
            self._state.node_with(claim.provider_id),
        )
        if claim.deleted is not None:
            return self._finalize(claim, claim.deleted, node, local, now)
        if not claim.reached(LAUNCHED):
            return self._launch(claim, local, now)
        if node is None:
            return self._await_node(claim, local, now)
        local.node_missing_since = None
        if not claim.reached(REGISTERED):
            return _register(claim, node, now)
        return Plan() if claim.reached(INITIALIZED) else self._initialize(claim, node, now)

    def launched(self, claim: NodeClaim, machine: Machine) -> None:
        self._state_of(claim).machine = machine

    def shutting_down(self, claim: NodeClaim, now: Instant) -> None:
        """Record that the machine has not stopped yet, so that the launcher is asked again a little later.

        The Node stays meanwhile. Deleting it deletes its pods, and a StatefulSet's pod could then run twice.
        """
        local = self._state_of(claim)
        pause = exponential_backoff(local.shutdown_polls, first=1.0, longest=_LONGEST_SHUTDOWN_POLL)
        local.failure, local.retry_at = "", now + pause
        local.shutdown_polls += 1

    def terminated(self, claim: NodeClaim) -> None:
        self._state_of(claim).terminated = True

    def failed(self, claim: NodeClaim, message: str, now: Instant) -> None:
        """Record that a launcher call failed, so that it is retried after a back-off."""
        local = self._state_of(claim)
        local.failure = message[:_LONGEST_MESSAGE]
        local.retry_at = now + exponential_backoff(local.failures, first=1.0, longest=_LONGEST_RETRY)
        local.failures += 1

    def record_outcomes(self, name: str, outcomes: Sequence[Outcome], now: Instant) -> None:
        """Record any refused eviction, so that the drain reports it and retries a little later."""
        claim = self._state.claims.get(name)
        if claim and (drain := self._state_of(claim).drain):
            drain.record_outcomes(outcomes, now)

    def _state_of(self, claim: NodeClaim) -> _ClaimState:
        """Return the claim's local state, or a throwaway one if the claim went while a call was in flight."""
        return self._claim_states.get(claim.uid) or _ClaimState()

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old is not None and (new is None or new.deleted != old.deleted):
            self._claim_states.pop(old.uid, None)

    def _launch(self, claim: NodeClaim, local: _ClaimState, now: Instant) -> Plan | LaunchMachine:
        """Launch the machine, or delete the claim if it has timed out or none of its types has capacity."""
        if local.machine is not None:
            return self._record_launch(claim, local.machine, now)
        deadline, catalog = claim.created + self._timeout, self._state.node_classes.catalog_for(claim)
        if now >= deadline:
            return self._give_up(claim, "was not launched", local.failure)
        if now < local.retry_at:
            failure = Condition(LAUNCHED, "False", "LaunchFailed", local.failure)
            return _set_condition(claim, failure, now, min(local.retry_at, deadline), warn=True)
        unavailable = self._unavailable.at(now)
        zones = [{}, *({ZONE: zone} for zone in other_zones(self._state, claim))]
        by_type = (labels_for_type(claim, name, catalog) for name in claim.plan.types)
        choices = [{**labels, **zone} for labels in by_type for zone in zones]
        if available := [labels for labels in choices if offering_of(labels) not in unavailable]:
            return LaunchMachine(claim, available)
        self._unavailable.claims_without_capacity.append(claim.name)
        why = f"None of its {len(claim.plan.types)} instance types has capacity."
        return Plan([[delete_claim(claim, RemovalReason.NO_CAPACITY, why)]])

    def _record_launch(self, claim: NodeClaim, machine: Machine, now: Instant) -> Plan:
        """Write the machine's labels to the claim, and in the next plan its provider ID and size."""
        name, catalog = machine.labels[INSTANCE_TYPE], self._state.node_classes.catalog_for(claim)
        labels = {**labels_for_type(claim, name, catalog), **machine.labels}
        if labels != claim.labels or not machine.annotations.items() <= claim.annotations.items():
            body = {
                "metadata": {
                    "labels": dict.fromkeys(claim.labels) | labels,
                    "annotations": dict(machine.annotations),
                }
            }
            return Plan([[Patch(NODE_CLAIM, claim, body, why="record what was launched")]])
        status: Json = {"providerID": machine.provider_id}
        if listed := catalog.find(name, labels):
            pool = self._state.pools.get(claim.pool)
            status["allocatable"] = format_resources(
                real_allocatable(pool, listed) if pool else listed.allocatable
            )
            status["capacity"] = format_resources(listed.capacity)
        return Plan(
            [[_stage_patch(claim, LAUNCHED, f"Launched {name} as {machine.provider_id}.", status, now)]]
        )

    def _await_node(self, claim: NodeClaim, local: _ClaimState, now: Instant) -> Plan:
        """Wait for a claim that has no Node, and delete it if the Node never comes or was deleted."""
        if claim.reached(REGISTERED):
            local.node_missing_since = local.node_missing_since or now
            if now < local.node_missing_since + NODE_MISSING_FOR:
                return Plan(wake_at=local.node_missing_since + NODE_MISSING_FOR)
            return Plan([[delete_claim(claim, RemovalReason.GONE, f"Node {claim.node} was deleted.")]])
        deadline = claim.created + self._timeout
        return Plan(wake_at=deadline) if now < deadline else self._give_up(claim, "did not register")

    def _initialize(self, claim: NodeClaim, node: Node, now: Instant) -> Plan:
        """Mark the node and the claim as initialized once the node is usable, or record what is missing."""
        problem = self._why_not_initialized(claim, node)
        if not problem:
            status = {"allocatable": format_resources(node.allocatable)}
            label = Patch(NODE, node, {"metadata": {"labels": LIFECYCLE_LABELS}}, why="it is initialized")
            record = _stage_patch(claim, INITIALIZED, f"Node {node.name} is ready for pods.", status, now)
            is_labelled = LIFECYCLE_LABELS.items() <= node.labels.items()
            return Plan([[record]] if is_labelled else [[label], [record]])
        deadline = claim.created + self._timeout
        # A pod on a dead node is terminating for ever, so it must not keep the machine.
        in_use = any(pod.active for pod in self._state.workloads_on(node))
        if now >= deadline and not in_use and not marked_do_not_disrupt(node):
            return self._give_up(claim, "did not initialize", problem)
        wake_at = deadline if now < deadline else now + _LONGEST_RETRY
        return _set_condition(claim, Condition(INITIALIZED, "Unknown", "Starting", problem), now, wake_at)

    def _why_not_initialized(self, claim: NodeClaim, node: Node) -> str:
        """Return why the node is not usable yet, or an empty string if it is."""
        if not node.ready:
            return "The node is not Ready."
        lasting = {taint.key for taint in self._state.reservations.as_initialized(node).taints}
        lasting -= {taint.key for taint in claim.startup_taints}
        lasting |= {taint.key for taint in claim.taints}
        if taints := [str(taint) for taint in node.taints if taint.key not in lasting]:
            return f"The node still has the taints {', '.join(taints)}."
        wanted = [name for name, amount in claim.requests.items() if amount and "/" in name]
        devices = [name for name in wanted if not node.allocatable.get(name)]
        return f"The node does not report {', '.join(devices)}." if devices else ""

    def _give_up(self, claim: NodeClaim, what: str, detail: str = "") -> Plan:
        why = f"It {what} within {format_duration(self._timeout)}. {detail}".strip()
        return Plan([[delete_claim(claim, RemovalReason.TIMED_OUT, why)]])

    def _finalize(
        self, claim: NodeClaim, since: Instant, node: Node | None, local: _ClaimState, now: Instant
    ) -> Plan | TerminateMachine:
        """Drain a deleted claim's node, terminate its machine, and then remove the finalizer."""
        if local.terminated:
            finalizers = [each for each in claim.finalizers if each != MACHINE_FINALIZER]
            remove_finalizer = Patch(
                NODE_CLAIM, claim, {"metadata": {"finalizers": finalizers}}, why="its machine is gone"
            )
            return Plan(
                [[Delete(NODE, node, why="its machine is gone")], [remove_finalizer]]
                if node
                else [[remove_finalizer]]
            )
        local.drain = local.drain or Drain(self._state, since, self._deregistration_delay)
        if node and not local.shutdown_polls and (step := local.drain.plan(claim, node, now)) is not None:
            return step
        if now < local.retry_at:
            event = EventSpec(NODE_CLAIM, claim, "TerminationFailed", local.failure, warning=True)
            return Plan(events=[event] if local.failure else [], wake_at=local.retry_at)
        return TerminateMachine(claim)


def _register(claim: NodeClaim, node: Node, now: Instant) -> Plan:
    """Copy the claim's labels, annotations and taints to its Node, and remove the `unregistered` taint."""
    given = claim.taints
    # A daemon removes its startup taint only once, and may already have done so. So add the startup taints
    # only if the kubelet did not set them, and the `unregistered` taint has kept ordinary pods off the node.
    kept_empty = any(taint.key == UNREGISTERED for taint in node.taints)
    if kept_empty and node.labels.get(DO_NOT_SYNC_TAINTS) != "true":
        given += claim.startup_taints
    taints = {(each.key, each.effect): each for each in (*node.taints, *given) if each.key != UNREGISTERED}
    wanted = {**claim.labels, REGISTERED_LABEL: "true"}
    labels = {key: value for key, value in wanted.items() if key not in node.labels}
    annotations = dict(claim.annotations.items() - node.annotations.items())
    for own in (LAUNCH_PLAN, LAUNCH_RECORD, POOL_HASH):
        annotations.pop(own, None)
    steps: list[list[Action]] = []
    if labels or annotations or tuple(taints.values()) != node.taints:
        body = {
            "metadata": {"labels": labels, "annotations": annotations},
            "spec": {"taints": msgspec.to_builtins(list(taints.values()))},
        }
        steps.append([Patch(NODE, node, body, why=f"it belongs to NodeClaim {claim.name}")])
    steps.append(
        [_stage_patch(claim, REGISTERED, f"Node {node.name} has joined.", {"nodeName": node.name}, now)]
    )
    return Plan(steps)


def _stage_patch(claim: NodeClaim, stage: str, message: str, status: Json, now: Instant) -> Patch:
    """Return the status patch that marks this stage, and all earlier ones, as reached."""
    stages = (LAUNCHED, REGISTERED, INITIALIZED, READY)
    reached = stages if stage == INITIALIZED else stages[: stages.index(stage) + 1]
    wanted = [
        Condition(each, "True", each) if each in reached else Condition(each, "Unknown", "Starting")
        for each in stages
    ]
    return _status_patch(claim, wanted, status, now, message, EventSpec(NODE_CLAIM, claim, stage, message))


def _set_condition(
    claim: NodeClaim, condition: Condition, now: Instant, wake_at: Instant, warn: bool = False
) -> Plan:
    """Return a plan that writes the condition to the claim, unless the claim already has it."""
    old = find_condition(claim.conditions, condition.type)
    if old is not None and (old.status, old.message) == (condition.status, condition.message):
        return Plan(wake_at=wake_at)
    events = [EventSpec(NODE_CLAIM, claim, condition.reason, condition.message, warning=True)] if warn else []
    return Plan([[_status_patch(claim, [condition], {}, now, condition.message, *events)]], wake_at=wake_at)


def _status_patch(
    claim: NodeClaim, wanted: Sequence[Condition], status: Json, now: Instant, why: str, *events: EventSpec
) -> Patch:
    conditions = [each.to_json() for each in merge_conditions(claim.conditions, wanted, now)]
    body = {"status": {**status, "conditions": conditions}}
    return Patch(NODE_CLAIM, claim, body, "status", why=why, events=events)
