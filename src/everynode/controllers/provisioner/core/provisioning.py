"""Plans one provisioning pass: it builds the solver's input, and turns the solution into NodeClaims.

A pass is one round of choosing new nodes for all the pods that need one, and the solver is the bin packer
that chooses. Pods are matched by fingerprint, a hash of what they need from a node. A pod is "nominated" if a
node is already planned for it, and "capped" if launches for it are in back-off because earlier ones did not
help. A disruption command is a decision to remove some nodes, and launches its own replacements.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from everynode.controllers.provisioner.core.claims import claim_name, create_claim
from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.expected_pods import expected_pods
from everynode.controllers.provisioner.core.launch_backoff import LaunchBackoff
from everynode.controllers.provisioner.core.launch_delay import LaunchDelay
from everynode.controllers.provisioner.core.nominations import by_fingerprint, nominate
from everynode.controllers.provisioner.core.pending_writes import PendingWrites
from everynode.controllers.provisioner.core.pool_observer import (
    observe,
    store_observations,
)
from everynode.controllers.provisioner.core.solver_input import CloudState, pods_needing_nodes, snapshot_for
from everynode.model.fingerprints import fingerprint
from everynode.model.karpenter import NODE_POOL
from everynode.model.pods import POD, Pod
from everynode.model.times import Instant, format_instant
from everynode.reconcile.actions import Create, EventSpec, Outcome, Plan, Result
from everynode.solver.snapshot import Snapshot
from everynode.solver.solution import Launch, Solution
from everynode.solver.solve import solve

_MOST_POD_EVENTS = 100
"""The most Events on pods in one pass. The other pods get theirs in later passes."""


@dataclass(frozen=True, slots=True)
class SolverInput:
    """The solver's snapshot for one pass, with what is needed to act on its solution."""

    snapshot: Snapshot
    with_expected: Snapshot | None
    """`snapshot` plus the pods that ReplicaSets are about to create, or None if no pod is expected."""
    nominated: frozenset[str]
    """The UIDs of the pods that already have a NodeClaim."""
    capped: Sequence[tuple[Pod, str]]
    """The pods whose launches are in back-off, each with the message that says so."""
    in_commands: frozenset[str]
    """The nodes that a disruption command is to remove. Their pods need room, but get no launch here."""
    claims_without_capacity: frozenset[str]
    """The NodeClaims for which the cloud had no capacity. They do not count towards the back-off."""

    @property
    def pods(self) -> list[Pod]:
        return [*self.snapshot.pods, *(pod for pod, _ in self.capped)]


def build_input(state: ClusterState, cloud: CloudState, now: Instant) -> SolverInput | None:
    """Return the solver's input, or None if no pod needs a node or there is no NodePool."""
    pods = pods_needing_nodes(state) if state.pools else []
    in_commands = frozenset(claim.node for claim in state.leaving_claims() if claim.deleted is None)
    if all(pod.node in in_commands for pod in pods):
        return None
    nominations = nominate(state, pods, now)
    uids = frozenset(pod.uid for each in nominations.values() for pod in each)
    backoff = LaunchBackoff(state, pods, cloud.claims_without_capacity, now)
    capped = {
        pod.uid: (pod, why)
        for pod in pods
        if pod.uid not in uids and (why := _backoff_reason(backoff, pod, now))
    }
    pods = [pod for pod in pods if pod.uid not in capped]
    coming = expected_pods(state.cluster, [pod for pod in pods if not pod.node])
    expected = [pod for pod in coming if not _backoff_reason(backoff, pod, now)]
    all_pods = [*pods, *expected]
    return SolverInput(
        snapshot_for(state, cloud, pods, nominations, now),
        snapshot_for(state, cloud, all_pods, nominate(state, all_pods, now), now) if expected else None,
        uids,
        list(capped.values()),
        in_commands,
        cloud.claims_without_capacity,
    )


def solve_input(solver_input: SolverInput) -> Solution:
    """Return where the pods go. If they need new nodes, those are packed together with the expected pods.

    The expected pods are left out if they would take a real pod's place, as they can at a pool's limit.
    """
    # With expected pods, the launches come from a second solve, so a quick packing is enough for the first.
    solution = solve(solver_input.snapshot, thorough=solver_input.with_expected is None)
    if solver_input.with_expected is None or not solution.launches:
        return solution
    wider = solve(solver_input.with_expected)
    placed = {pod.uid for pod in solver_input.snapshot.pods} - {each.pod.uid for each in solution.unplaced}
    if any(each.pod.uid in placed for each in wider.unplaced):
        return solve(solver_input.snapshot)
    return Solution(wider.launches, solution.on_existing, solution.unplaced, solution.lower_bound)


class Provisioning:
    """Turns the solver's solutions into NodeClaims, against the live cache.

    A pass calls `creates.resends`, `build_input`, `solve_input`, `apply_solution` and `record_outcomes`.
    """

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.creates = PendingWrites(state.cluster)
        """No pass may run while a NodeClaim that we may have created is missing from the cache."""
        self._launch_delay = LaunchDelay()
        self._last_reason: dict[str, str] = {}
        self.unplaced = self.capped = 0

    def start_term(self) -> None:
        """Forget pending creates on becoming the leader, since another may have launched meanwhile."""
        self.creates.forget()

    def record_idle(self) -> None:
        """Record that a pass found no pod that needs a node."""
        self._last_reason, self._launch_delay = {}, LaunchDelay()
        self.unplaced = self.capped = 0

    def apply_solution(self, solver_input: SolverInput, solution: Solution, now: Instant) -> list[Plan]:
        """Return independent plans for the Events and the launches."""
        self.unplaced, self.capped = len(solution.unplaced), len(solver_input.capped)
        postponed = self._launch_delay.should_wait(self._placeable(solution), now)
        plans = [] if postponed else self._launch_plans(solver_input, solution, now)
        return [Plan(events=list(self._pod_events(solver_input, solution))), *plans]

    def record_outcomes(self, outcomes: Sequence[Outcome], now: Instant) -> list[EventSpec]:
        """Record the outcomes of a plan. Return Events for the NodeClaims that the API server refused."""
        self.creates.record_outcomes(outcomes, now)
        refusals = {
            each.action.body["metadata"]["ownerReferences"][0]["name"]: each.message
            for each in outcomes
            if isinstance(each.action, Create) and each.result is Result.REFUSED
        }
        return [
            EventSpec(NODE_POOL, pool, "FailedCreate", message, warning=True)
            for name, message in refusals.items()
            if (pool := self._state.pools.get(name))
        ]

    def _has_changed(self, pod: Pod) -> bool:
        """Return whether the pod was bound, deleted or finished while the solver ran."""
        current = self._state.cluster.pods.get(pod.key)
        return current is None or not current.active or current.node != pod.node

    def _placeable(self, solution: Solution) -> list[Pod]:
        """Return the pending pods that a scheduler can bind without waiting for a new node.

        Launches wait a while for these pods to be bound. A pod with topology spread is left out if a pod like
        it is planned for a new node, because the spread may keep it Pending until that node is up.
        """
        on_working, on_new = list[Pod](), [pod for launch in solution.launches for pod in launch.pods]
        for name, pods in solution.on_existing.items():
            node = self._state.cluster.nodes.get(name)
            (on_working if node is not None and self._state.is_initialized(node) else on_new).extend(pods)
        waiting = {fingerprint(pod) for pod in on_new if pod.requirements.spread}
        return [pod for pod in on_working if not pod.node and fingerprint(pod) not in waiting]

    def _launch_plans(self, solver_input: SolverInput, solution: Solution, now: Instant) -> list[Plan]:
        """Return a plan for each pool, with the launches that at least one of their pods still needs."""
        state = self._state
        backoff = LaunchBackoff(state, solver_input.pods, solver_input.claims_without_capacity, now)
        claims_starting = any(state.is_starting(claim, now) for claim in state.claims.values())
        real = {pod.uid for pod in solver_input.snapshot.pods}
        # Launch for expected pods, which do not exist yet, only while some real pod is still pending.
        any_pending = any(not pod.node and not self._has_changed(pod) for pod in solver_input.snapshot.pods)

        def needs_launch(pod: Pod) -> bool:
            # While any NodeClaim is starting, do not launch again for a pod that already has one. If another
            # pod has taken its planned room, the room that was planned for that other pod is free instead.
            has_claim = claims_starting and pod.uid in solver_input.nominated
            return not (
                has_claim
                or pod.node in solver_input.in_commands
                or _backoff_reason(backoff, pod, now)
                or (self._has_changed(pod) if pod.uid in real else not any_pending)
            )

        by_pool = defaultdict(list)
        for launch in solution.launches:
            if any(map(needs_launch, launch.pods)):
                by_pool[launch.offering.pool.name].append(launch)
        groups = by_fingerprint(solver_input.snapshot.pods) if by_pool else {}
        return [self._pool_launch_plan(launches, backoff, groups, now) for launches in by_pool.values()]

    def _pool_launch_plan(
        self,
        launches: Sequence[Launch],
        backoff: LaunchBackoff,
        groups: Mapping[str, Sequence[Pod]],
        now: Instant,
    ) -> Plan:
        """Return the plan for one pool's launches. It is empty if the pool changed while the solver ran."""
        state, solved_for = self._state, launches[0].offering.pool
        if not state.is_unedited(solved_for):
            return Plan()
        pool = state.pools[solved_for.name]
        creates = [create_claim(pool, launch) for launch in launches]
        self.creates.expect(creates, now)
        claims = {fingerprint(pod): claim_name(pool, launch) for launch in launches for pod in launch.pods}
        # Record launch attempts only for pods that exist, and not for expected ones.
        claims = {key: name for key, name in claims.items() if key in groups}
        observations = replace(
            observe(state, pool, now), attempts=backoff.attempts_after(pool, claims, groups)
        )
        # The attempt is stored first, so that a crash cannot hide it. That patch's precondition also stops a
        # new leader whose cache does not show the previous leader's launches yet.
        return Plan(
            [
                [
                    store_observations(
                        pool, observations, state.node_classes.catalog_for(pool), "count its launches"
                    )
                ],
                creates,
            ]
        )

    def _pod_events(self, solver_input: SolverInput, solution: Solution) -> Iterator[EventSpec]:
        """Yield an Event for each pending pod that gets no node, once and again when the reason changes."""
        stuck = [(pod, "LaunchesCapped", why) for pod, why in solver_input.capped]
        types = sorted({each.instance_type for each in solver_input.snapshot.unavailable})
        aside = f" (left out for lack of capacity: {', '.join(types)})" if types else ""
        stuck += [(pod, "NotProvisioned", why + aside) for pod, why in solution.unplaced]
        self._last_reason = {pod.uid: why for pod, _, why in stuck if self._last_reason.get(pod.uid) == why}
        unreported = [each for each in stuck if not each[0].node and each[0].uid not in self._last_reason]
        for pod, reason, why in unreported[:_MOST_POD_EVENTS]:
            self._last_reason[pod.uid] = why
            yield EventSpec(POD, pod, reason, why, warning=True)


def _backoff_reason(backoff: LaunchBackoff, pod: Pod, now: Instant) -> str:
    """Return why launches for the pod are in back-off, or an empty string if they are not."""
    key = fingerprint(pod)
    if now >= (until := backoff.paused_until(key)):
        return ""
    attempts = backoff.latest[key]
    return (
        f"{attempts.count} launches for pods like this one have not helped; the last was NodeClaim "
        f"{attempts.claim}. The next waits until {format_instant(until)}, or until the NodePool is edited."
    )
