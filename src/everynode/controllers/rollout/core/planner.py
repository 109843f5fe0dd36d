"""Plans the writes of staged rollouts: the stored state, the conditions, and the deletions of old pods.

A staged rollout updates a DaemonSet in waves of nodes, and halts if the new revision (the "release") does
harm. Its state is an annotation on the DaemonSet, which names the last good revision, the present wave and
the batch: the nodes that are being updated now. `waves.py` decides each step, and this module turns it into
writes.

The DaemonSet controller still creates every pod. Once a DaemonSet has opted in, that controller may no longer
delete its running pods. So this planner deletes them, even for reasons other than an update, such as a node
that lost its label.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from everynode.controllers.rollout.core.progress import (
    NodeProgress,
    RolloutProgress,
    RolloutView,
    is_run_by_everynode,
)
from everynode.controllers.rollout.core.summary import RolloutSummary, events_for, wanted_conditions
from everynode.controllers.rollout.core.transitions import (
    FAILED_BEFORE,
    apply_request,
    first_state,
    follow_template,
)
from everynode.controllers.rollout.core.waves import (
    COVERAGE_LOST,
    INVALID_ANNOTATION,
    Step,
    WaveStep,
    will_fit,
)
from everynode.model.daemonsets import CONTROLLER_REVISION, DAEMONSET, ControllerRevision, DaemonSet
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Json, Key
from everynode.model.rollouts import (
    ROLLOUT_REQUEST,
    ROLLOUT_STATE,
    RolloutState,
    Waves,
    rollout_state,
    waves_of,
)
from everynode.model.times import Instant
from everynode.placement.daemons import revision_with_hash, update_revision_of
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.actions import (
    Action,
    Delete,
    EventSpec,
    Outcome,
    Patch,
    Plan,
    Result,
    earliest,
)
from everynode.reconcile.conditions import condition_changes
from everynode.reconcile.daemon_nodes import PodRemoval
from everynode.reconcile.pod_control import delete_pod

MOST_DELETIONS = 250
_NEEDS_A_PERSON = (COVERAGE_LOST, INVALID_ANNOTATION, FAILED_BEFORE)
"""The halts that say nothing about the release's health, and so are never rolled back automatically."""


@dataclass(slots=True)
class _RolloutMemory:
    """What the planner remembers about one DaemonSet. All of it can be rebuilt from the cluster."""

    uid: str
    progress: RolloutProgress
    stored: RolloutState | None = None
    """The state that our last write stored, if it succeeded. The cache may still show an older one."""
    deleting: set[str] = field(default_factory=set)
    """The UIDs of the pods whose deletion was sent, and that the watch still shows."""
    unsure: set[str] = field(default_factory=set)
    """The UIDs in `deleting` whose request got no answer. Those requests are sent again."""
    summary: RolloutSummary | None = None
    warning: str = ""
    """The last warning that was sent about the DaemonSet's annotations, so that it is not repeated."""


class RolloutPlanner:
    """Plans the next writes of each DaemonSet that has opted in to staged rollouts.

    `unenforced` returns why the stock controller can still delete a DaemonSet's pods, if it can.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        wake: Callable[[Key], None],
        *,
        auto_undo: bool = False,
        unenforced: Callable[[DaemonSet], str] = lambda daemonset: "",
    ) -> None:
        self._reservations, self._cluster, self._wake = reservations, reservations.cluster, wake
        self._auto_undo, self.unenforced = auto_undo, unenforced
        self._rollouts: dict[Key, _RolloutMemory] = {}
        self._cluster.subscribe(DAEMONSET, self._on_daemonset)
        self._cluster.subscribe(CONTROLLER_REVISION, self._on_revision)
        self._cluster.subscribe(NODE, self._on_node)
        self._cluster.subscribe(POD, self._on_pod)

    def start_over(self) -> None:
        """Forget everything on becoming the leader, because another leader may have advanced the rollouts."""
        self._rollouts.clear()
        for key in self._cluster.daemonsets:
            self._wake(key)

    def summaries(self) -> dict[Key, RolloutSummary]:
        return {key: each.summary for key, each in self._rollouts.items() if each.summary}

    def is_deleting(self, pod: Pod) -> bool:
        """Return True if this planner has asked for the pod to be deleted."""
        return any(pod.uid in each.deleting for each in self._rollouts.values())

    def plan(self, key: Key, now: Instant) -> Plan:
        """Return the DaemonSet's next writes: first its stored state and conditions, then any deletions."""
        daemonset = self._cluster.daemonsets.get(key)
        if daemonset is None or daemonset.deleted is not None:
            return Plan()
        if (waves := waves_of(daemonset)) is None:
            self._rollouts.pop(key, None)
            patch = opt_out_patch(daemonset)
            return Plan([[patch]] if patch else ())
        rollout = self._rollout_of(daemonset)
        decided = self._decide(daemonset, waves, rollout, now)
        if decided is None:
            return Plan()
        decider, step = decided
        rollout.summary = RolloutSummary.of(decider, step)

        # Store the state before deleting, so that the next leader knows every node whose update has begun.
        steps: list[Sequence[Action]] = []
        if patch := self._status_patch(daemonset, rollout, rollout.summary, now):
            steps.append([patch])
        if writes := self._deletions(daemonset, rollout, step) or self._undo(daemonset, step.state):
            steps.append(writes)
        wake_at = earliest(step.wake_at, rollout.progress.recheck_at)
        return Plan(steps, self._warnings(decider, rollout), wake_at)

    def record_outcomes(self, key: Key, outcomes: Sequence[Outcome], now: Instant) -> None:
        if (rollout := self._rollouts.get(key)) is None:
            return
        for action, result in ((each.action, each.result) for each in outcomes):
            if isinstance(action, Delete) and action.target.uid in rollout.deleting:
                uid = action.target.uid
                if result is Result.UNKNOWN:
                    rollout.unsure.add(uid)
                elif result in (Result.DONE, Result.STALE):
                    rollout.unsure.discard(uid)
                elif uid not in rollout.unsure:
                    rollout.deleting.discard(uid)
            elif isinstance(action, Patch) and action.subresource:
                rollout.stored = rollout.summary.state if rollout.summary and result is Result.DONE else None

    def _rollout_of(self, daemonset: DaemonSet) -> _RolloutMemory:
        rollout = self._rollouts.get(daemonset.key)
        if rollout is None or rollout.uid != daemonset.uid:
            rollout = _RolloutMemory(daemonset.uid, RolloutProgress(self._cluster))
            self._rollouts[daemonset.key] = rollout
        return rollout

    def _decide(
        self, daemonset: DaemonSet, waves: Waves, rollout: _RolloutMemory, now: Instant
    ) -> tuple[WaveStep, Step] | None:
        """Return the rollout's next step, or None until a revision records the current template."""
        current = update_revision_of(self._cluster, daemonset)
        if not current.hashes:
            return None
        known = rollout.stored or rollout_state(daemonset)
        state = known or first_state(self._cluster.owned_by(POD, daemonset), current)
        state = follow_template(state, current, waves, now)

        def decider_for(state: RolloutState) -> WaveStep:
            view = RolloutView(daemonset, current, state, waves.soak, is_run_by_everynode(daemonset))
            rollout.progress.refresh(view, now)
            fits = partial(will_fit, self._reservations, daemonset)
            return WaveStep(view, waves, rollout.progress.nodes, rollout.deleting, fits, now)

        decider = decider_for(state)
        if request := daemonset.annotations.get(ROLLOUT_REQUEST):
            decider = decider_for(apply_request(state, request, decider.targets, now))
        step = decider.decide()
        halted = step.state.under_way and step.state.halt_reason not in ("", *_NEEDS_A_PERSON)
        if halted and self._auto_undo:
            step = Step(replace(step.state, undone=step.state.revision))
        return decider, step

    def _status_patch(
        self, daemonset: DaemonSet, rollout: _RolloutMemory, summary: RolloutSummary, now: Instant
    ) -> Patch | None:
        """Return one write of the state and the conditions, if either differs from what is stored."""
        known, requested = (
            rollout.stored or rollout_state(daemonset),
            ROLLOUT_REQUEST in daemonset.annotations,
        )
        wanted = wanted_conditions(daemonset, summary, self.unenforced(daemonset), now)
        conditions = condition_changes(daemonset, wanted)
        if not (conditions or requested or summary.state != known or rollout_state(daemonset) is None):
            return None
        annotations: Json = {ROLLOUT_STATE: summary.state.encode()}
        if requested:
            annotations[ROLLOUT_REQUEST] = None
        # The DaemonSet controller keeps changing the resourceVersion during a rollout. So it is a
        # precondition only when a stale cache would do harm, by hiding an earlier leader's halt or by showing
        # a request that has already been handled.
        unchanged = requested or rollout.stored is None
        events = tuple(events_for(daemonset, known, summary))
        return _status_write(
            daemonset, annotations, conditions, summary.headline, events, unchanged=unchanged
        )

    def _deletions(self, daemonset: DaemonSet, rollout: _RolloutMemory, step: Step) -> list[Action]:
        """Return the pod deletions to send now: retries of unanswered ones, surplus pods, and updates."""
        nodes = rollout.progress.nodes
        surplus = [removal for each in nodes.values() for removal in each.surplus]
        resends = []
        if rollout.unsure:
            outdated = (PodRemoval(each.old, "it is outdated") for each in nodes.values() if each.old)
            resends = [each for each in (*outdated, *surplus) if each.pod.uid in rollout.unsure]
            no_longer_wanted = rollout.unsure - {each.pod.uid for each in resends}
            rollout.unsure -= no_longer_wanted
            rollout.deleting -= no_longer_wanted
        surplus = [each for each in surplus if each.pod.uid not in rollout.deleting]
        updates = [
            each for each in step.deletions if _gets_the_update(daemonset, step, nodes[each.pod.target])
        ]
        deletions = [*resends, *surplus, *updates][:MOST_DELETIONS]
        rollout.deleting.update(pod.uid for pod, _ in deletions)
        return [delete_pod(DAEMONSET, daemonset, pod, why) for pod, why in deletions]

    def _undo(self, daemonset: DaemonSet, state: RolloutState) -> list[Action]:
        """Return the patch back to the last good revision, if the rollout is marked for automatic undo."""
        if not (self._auto_undo and state.under_way and state.undone == state.revision):
            return []
        good = revision_with_hash(self._cluster, daemonset, state.good)
        return [undo_patch(daemonset, good)] if good is not None and good.template is not None else []

    def _warnings(self, decider: WaveStep, rollout: _RolloutMemory) -> list[EventSpec]:
        """Return an Event, once, if the next update cannot be staged as the annotations ask."""
        daemonset, reason, message = decider.view.daemonset, "", ""
        if decider.waves.error:
            reason, message = INVALID_ANNOTATION, f"Updates will halt: {decider.waves.error}"
        elif decider.surges_beyond_first_wave:
            reason = "SurgeExceedsWave"
            message = "maxSurge is larger than the first wave, so updates will start on maxSurge nodes"
        is_news, rollout.warning = message not in ("", rollout.warning), message
        return [EventSpec(DAEMONSET, daemonset, reason, message, True)] if is_news else []

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new is not None:
            self._wake(new.key)
        elif old is not None:
            self._rollouts.pop(old.key, None)

    def _on_revision(self, old: ControllerRevision | None, new: ControllerRevision | None) -> None:
        revision = new or old
        if revision and (daemonset := self._cluster.owner_of(revision, DAEMONSET)):
            self._wake(daemonset.key)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old and new and old.admits_like(new) and (old.ready, old.deleted) == (new.ready, new.deleted):
            return
        if node := new or old:
            for key in self._rollouts:
                self._touch(key, node.name)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or not self._rollouts:
            return
        owners = {each.owner.uid for each in (old, new) if each and each.owner}
        for key, rollout in self._rollouts.items():
            if rollout.uid in owners:
                if new is None or new.deleted is not None:
                    rollout.deleting.discard(pod.uid)
                    rollout.unsure.discard(pod.uid)
                self._touch(key, pod.target)
            elif (progress := rollout.progress.nodes.get(pod.node)) and progress.verdict:
                self._touch(key, pod.node)
            elif new is None and rollout.summary and rollout.summary.lacks_room:
                self._wake(key)

    def _touch(self, key: Key, node: str) -> None:
        self._rollouts[key].progress.touch(node)
        self._wake(key)


def _gets_the_update(daemonset: DaemonSet, step: Step, node: NodeProgress) -> bool:
    """Return False if our own DaemonSet controller would still give the node the last good revision.

    That controller reads the batch from the cache, which shows it only some time after it was stored.
    """
    if node.new or node.is_removal or not is_run_by_everynode(daemonset):
        return True
    seen = rollout_state(daemonset)
    if seen is None or seen.revision != step.state.revision:
        return False
    return not seen.under_way or node.node.name in seen.batch


def undo_patch(daemonset: DaemonSet, revision: ControllerRevision) -> Patch:
    """Return the patch that restores a revision's template, as `kubectl rollout undo` does."""
    template = {**(revision.template.content() if revision.template else {}), "$patch": "replace"}
    why = f"roll back to revision {revision.number}"
    return Patch(DAEMONSET, daemonset, {"spec": {"template": template}}, strategic=True, why=why)


def opt_out_patch(daemonset: DaemonSet) -> Patch | None:
    """Return the patch that removes the rollout's state and conditions, if the DaemonSet has any.

    The write also wakes the stock controller, which has backed off while its deletions were denied.
    """
    conditions = condition_changes(daemonset, wanted_conditions(daemonset, None, "", 0.0))
    annotations = {name: None for name in (ROLLOUT_STATE, ROLLOUT_REQUEST) if name in daemonset.annotations}
    if not conditions and not annotations:
        return None
    return _status_write(daemonset, annotations, conditions, "remove the state of its staged rollout")


def _status_write(
    daemonset: DaemonSet,
    annotations: Json,
    conditions: list[Json],
    why: str,
    events: tuple[EventSpec, ...] = (),
    *,
    unchanged: bool = True,
) -> Patch:
    """Return a patch of the annotations and conditions, sent to the status subresource.

    That subresource accepts annotations too, so we need no permission to patch the DaemonSet itself.
    """
    body = {
        "metadata": {"annotations": annotations},
        "status": {"conditions": conditions} if conditions else {},
    }
    return Patch(
        DAEMONSET, daemonset, body, "status", strategic=True, unchanged=unchanged, why=why, events=events
    )
