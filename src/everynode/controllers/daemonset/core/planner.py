"""Plans the pod, ControllerRevision and status writes of a DaemonSet.

This is the core of everynode's replacement for Kubernetes' own ("stock") DaemonSet controller. It does no
I/O: each pass, or reconcile, returns a `Plan`, whose steps are sent in order. As in the stock controller,
expectations record the writes that the watch has not shown yet. Each has a "slot", a label for what it
concerns, and nothing more is planned for that slot meanwhile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from everynode.controllers.daemonset.core.failed_pod_backoff import FailedPodBackoff
from everynode.controllers.daemonset.core.history import RevisionHistory, plan_history
from everynode.controllers.daemonset.core.node_states import NodeStates
from everynode.controllers.daemonset.core.pod_diff import MOST_PER_PASS, nodes_to_fill, removals
from everynode.controllers.daemonset.core.pods import daemon_pod
from everynode.controllers.daemonset.core.staging import has_only_misscheduled_pods, revision_for_node
from everynode.model.daemonsets import (
    CONTROLLER_REVISION,
    DAEMONSET,
    REVISION_HASH,
    ControllerRevision,
    DaemonSet,
)
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Json, Key
from everynode.model.times import Instant
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.daemons import matching_revisions, update_revision_of
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.actions import (
    Action,
    Create,
    Delete,
    EventSpec,
    Outcome,
    Patch,
    Plan,
    Result,
    earliest,
)
from everynode.reconcile.conditions import condition_changes, counters_json, status_patch
from everynode.reconcile.controller_ref import adoptions
from everynode.reconcile.daemonset_conditions import DaemonHealth
from everynode.reconcile.expectations import Pending
from everynode.reconcile.pod_control import create_pod, failure_events, slow_start
from everynode.reconcile.workload_planner import STATUS_SLOT, WorkloadPlanner, WorkloadState
from everynode.reconcile.write_backoff import REFUSAL_KINDS, WriteBackoff

_HISTORY_SLOT = "/history"
"""The `Pending.slot` of adoptions and revision writes. For a pod write, the slot is its node's name."""


@dataclass(slots=True)
class _DaemonSetState(WorkloadState):
    """What the planner remembers about one DaemonSet between passes."""

    nodes: NodeStates = field(default_factory=NodeStates)
    create_backoff: WriteBackoff = field(default_factory=WriteBackoff)
    other_backoff: WriteBackoff = field(default_factory=WriteBackoff)
    """For deletes and patches, which should go on while creates are refused."""
    failed_pods: FailedPodBackoff = field(default_factory=FailedPodBackoff)

    def backoff_for(self, action: Action) -> WriteBackoff:
        return self.create_backoff if isinstance(action, Create) else self.other_backoff


class DaemonSetPlanner(WorkloadPlanner[DaemonSet, _DaemonSetState]):
    """Each pass adopts orphans, records the template as a revision, changes pods, and writes the status.

    No pod is created or deleted until the first two steps are done. An orphaned pod may already serve a node,
    and an orphaned ControllerRevision may show that a pod is up to date.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        wake: Callable[[Key], None],
        missing_after: float,
        set_stalled: bool = False,
    ) -> None:
        cluster = reservations.cluster
        self._health = DaemonHealth(reservations, missing_after, set_stalled, wake)
        super().__init__(cluster, wake, DAEMONSET, (POD, CONTROLLER_REVISION), REFUSAL_KINDS)
        self._by_hash = cluster.index(POD, _owner_and_hash)
        cluster.subscribe(NODE, self._on_node)
        cluster.subscribe(POD, self._on_pod)
        cluster.subscribe(CONTROLLER_REVISION, self._on_revision)

    def start_over(self) -> None:
        super().start_over()
        self._health.start_over()

    def plan(self, key: Key, now: Instant) -> Plan:
        """Return the DaemonSet's next writes: adoptions, revisions or pods, and then its status."""
        daemonset = self._workloads.get(key)
        if daemonset is None or daemonset.deleted is not None:
            return Plan()
        state = self._state(daemonset)
        resends = self._expectations.resends(daemonset, now)
        state.nodes.refresh(self._cluster, daemonset, update_revision_of(self._cluster, daemonset), now)

        steps: list[Sequence[Action]] = []
        history, adopt_at = RevisionHistory(None, []), None
        if not self._awaits(daemonset, _HISTORY_SLOT):
            if state.may_claim:
                steps, adopt_at = self._claim(
                    daemonset,
                    self._adoptions(daemonset),
                    state.other_backoff,
                    now,
                    _HISTORY_SLOT,
                    MOST_PER_PASS,
                )
            # `_claim` clears `may_claim` if it finds nothing to adopt, and the same pass then goes on.
            if not state.may_claim:
                history = plan_history(
                    self._cluster, daemonset, lambda hash_: self._by_hash[daemonset.uid, hash_]
                )
                steps = self._history_writes(daemonset, state, history, now)
        if history.hash is not None and not steps:
            steps = self._pod_writes(daemonset, state, history.hash, now)
        if resends:
            steps = [[*resends, *(steps[0] if steps else ())], *steps[1:]]

        status, status_at = self._status(daemonset, state, history, now)
        retries = (each.retry_at for each in (state.create_backoff, state.other_backoff) if each.waits(now))
        wake_at = earliest(
            status_at, adopt_at, state.nodes.wake_at, self._expectations.wake_at(daemonset), *retries
        )
        return Plan([*steps, [status]] if status else steps, state.take_events(), wake_at)

    def _new_state(self, workload: DaemonSet) -> _DaemonSetState:
        state, failure = _DaemonSetState(workload.generation), workload.condition(REPLICA_FAILURE)
        if failure is not None and failure.holds and workload.observed_generation == workload.generation:
            # Keep the previous leader's ReplicaFailure condition until a create succeeds.
            state.create_backoff.message = failure.message
        return state

    def _on_new_generation(self, state: _DaemonSetState) -> None:
        state.create_backoff.clear()
        state.other_backoff.clear()
        state.failed_pods = FailedPodBackoff()

    def _record_child_outcomes(
        self, workload: DaemonSet, state: _DaemonSetState, outcomes: Sequence[Outcome], now: Instant
    ) -> None:
        for backoff in (state.create_backoff, state.other_backoff):
            own = [outcome for outcome in outcomes if state.backoff_for(outcome.action) is backoff]
            self._update_backoff(workload, backoff, own, now)
        for outcome in outcomes:
            action = outcome.action
            pod = action.target if isinstance(action, Delete) and outcome.result is Result.DONE else None
            if isinstance(pod, Pod) and pod.terminal:
                state.nodes.delay_replacement(pod.target, state.failed_pods.next_allowed(pod.target, now))

    def _refusal_events(self, workload: DaemonSet, backoff: WriteBackoff) -> list[EventSpec]:
        return failure_events(DAEMONSET, workload, backoff.refused, backoff.message)

    def _awaits(self, daemonset: DaemonSet, slot: str) -> bool:
        """Return whether a write with this `Pending.slot` has yet to appear in the watch."""
        return any(pending.slot == slot for pending in self._expectations.of(daemonset))

    def _adoptions(self, daemonset: DaemonSet) -> list[Patch]:
        kinds = (CONTROLLER_REVISION, POD)
        return [patch for kind in kinds for patch in adoptions(self._cluster, DAEMONSET, daemonset, kind)]

    def _history_writes(
        self, daemonset: DaemonSet, state: _DaemonSetState, history: RevisionHistory, now: Instant
    ) -> list[Sequence[Action]]:
        """Return one step with the revision writes that are neither backing off nor already pending."""
        writes = [
            write
            for write in history.writes[:MOST_PER_PASS]
            if not state.backoff_for(write).waits(now)
            and (isinstance(write, Create) or not self._expectations.awaits(write.kind, write.target.key))
        ]
        return [self._expect(daemonset, writes, now, _HISTORY_SLOT, MOST_PER_PASS)] if writes else []

    def _pod_writes(
        self, daemonset: DaemonSet, state: _DaemonSetState, hash_: str, now: Instant
    ) -> list[Sequence[Action]]:
        """Return the steps that delete and create pods. The creates go in slow-start batches."""
        needing_pod = nodes_to_fill(daemonset, state.nodes)
        if not needing_pod and not any(
            isinstance(pending.action, Create) for pending in self._expectations.of(daemonset)
        ):
            state.create_backoff.clear()
        removing = [] if state.other_backoff.waits(now) else removals(daemonset, state.nodes)
        for node, write in removing:
            self._expectations.expect(daemonset, write, now, node)
            state.nodes.write_began(node)
        if state.create_backoff.waits(now):
            needing_pod = []
        elif state.create_backoff.message is not None:
            needing_pod = needing_pod[:1]  # one create is enough to learn whether they are still refused
        creates = []
        for node in needing_pod:
            source = revision_for_node(
                self._cluster, daemonset, hash_, state.nodes.staging, self._cluster.nodes[node]
            )
            pod, why = daemon_pod(*source, node), f"node {node} needs a pod of {daemonset.key}"
            creates.append(create_pod(DAEMONSET, daemonset, pod, f"{node} {now}", self._expectations, why))
            self._expectations.expect(daemonset, creates[-1], now, node)
            state.nodes.write_began(node)
            state.nodes.move_to_end(node)
        first_batch, *later_batches = slow_start(creates) or [[]]
        first_step: list[Action] = [*(write for _, write in removing), *first_batch]
        return [first_step, *later_batches] if first_step else []

    def _status(
        self, daemonset: DaemonSet, state: _DaemonSetState, history: RevisionHistory, now: Instant
    ) -> tuple[Patch | None, Instant | None]:
        """Return the status write that is due, if any, and when to check again."""
        wanted, wake_at = self._health.conditions(daemonset, state.create_backoff.message, now)
        if self._awaits(daemonset, STATUS_SLOT):
            return None, wake_at
        # Keep the old observedGeneration while writes for an earlier generation can still change the counts.
        behind = any(
            pending.owner.generation != daemonset.generation for pending in self._expectations.of(daemonset)
        )
        counts, conditions = state.nodes.counts, condition_changes(daemonset, wanted)
        behind = behind or has_only_misscheduled_pods(daemonset, counts)
        observed = daemonset.observed_generation if behind else daemonset.generation
        if not conditions and observed == daemonset.observed_generation and not history.collided:
            if counts == daemonset.counts:
                return None, wake_at
            # A rollout that completes, or stops being complete, is reported at once: tools wait for that.
            routine = not counts.complete and not daemonset.counts.complete
            if routine and (later := state.next_routine_status(now)):
                return None, earliest(wake_at, later)
        fields: Json = {**counters_json(counts), "observedGeneration": observed}
        if history.collided:
            fields["collisionCount"] = daemonset.collision_count + 1
        patch = status_patch(DAEMONSET, daemonset, fields, conditions, "its status changed")
        self._expect_status(daemonset, patch, now)
        return patch, wake_at

    def _on_write_ended(self, pending: Pending, seen: bool) -> None:
        state = self._states.get(pending.owner.key)
        if state is not None and pending.slot not in (_HISTORY_SLOT, STATUS_SLOT):
            state.nodes.write_ended(pending.slot)
        super()._on_write_ended(pending, seen)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        if node is None or (old is not None and new is not None and old.admits_like(new)):
            return
        for key, state in self._states.items():
            state.nodes.touch(node.name)
            if new is None:
                state.failed_pods.forget(node.name)
            self._wake(key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in (old, new):
            daemonset = pod and self._cluster.owner_of(pod, DAEMONSET)
            if pod and daemonset and (state := self._states.get(daemonset.key)):
                state.nodes.touch(pod.target)
                self._wake(daemonset.key)
        self._wake_adopters(new)

    def _on_revision(self, old: ControllerRevision | None, new: ControllerRevision | None) -> None:
        for revision in filter(None, (old, new)):
            daemonset = self._cluster.owner_of(revision, DAEMONSET)
            # If someone adds a second revision of the current template, merging them waits for the next pass,
            # as it does in the stock controller.
            if daemonset and (old or revision not in matching_revisions(self._cluster, daemonset)):
                self._wake(daemonset.key)
        self._wake_adopters(new)


def _owner_and_hash(pod: Pod) -> tuple[str, str] | None:
    return (pod.owner.uid, pod.labels.get(REVISION_HASH, "")) if pod.owner and pod.is_daemon else None
