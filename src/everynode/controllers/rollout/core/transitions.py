"""Updates a rollout's state when a user opts in, changes the template, resumes or promotes.

A staged rollout takes a DaemonSet from its last good revision (`good`) to a new one (`revision`) in waves of
nodes, and halts if that does harm. To resume is to retry after a halt, and to promote is to accept the
present wave without further checks. `undone` names a revision that was rolled back automatically, so that
applying it again halts at once.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from everynode.controllers.rollout.core.waves import COVERAGE_LOST, INVALID_ANNOTATION, next_wave
from everynode.model.daemonsets import REVISION_HASH
from everynode.model.pods import Pod
from everynode.model.rollouts import RolloutState, Waves
from everynode.model.times import Instant
from everynode.placement.daemons import UpdateRevision

ROLLED_BACK = "RolledBack"
FAILED_BEFORE = "FailedBefore"
RESUME, PROMOTE, PROMOTE_FULL = "resume", "promote", "promote-full"


def first_state(pods: Collection[Pod], current: UpdateRevision) -> RolloutState:
    """Return the state of a DaemonSet that has just opted in.

    If it still has old pods, their most common revision is taken as the last good one, so that the rest of
    the update is staged.
    """
    old = Counter(pod.labels.get(REVISION_HASH, "") for pod in pods if pod.ready and not current.covers(pod))
    good = min(old, key=lambda hash_: (-old[hash_], hash_)) if old else min(current.hashes)
    return RolloutState(good=good, revision=good)


def follow_template(state: RolloutState, current: UpdateRevision, waves: Waves, now: Instant) -> RolloutState:
    """Return the state for the DaemonSet's current template. A new template starts at the first wave."""
    if state.revision in current.hashes:
        mended = state.halt_reason == INVALID_ANNOTATION and not waves.error
        return replace(state, halt_reason="", halt_message="") if mended else state
    if state.good in current.hashes:
        rolled_back = RolloutState(good=state.good, revision=state.good, undone=state.undone)
        if state.undone != state.revision:
            return rolled_back
        # Report an automatic rollback as a halt, or a pipeline that waits for the release would see a
        # success.
        message = f"revision {state.revision} was rolled back: {state.halt_message}"
        return replace(rolled_back, halt_reason=ROLLED_BACK, halt_message=message)
    started = RolloutState(good=state.good, revision=min(current.hashes), started=now)
    if state.undone not in current.hashes:
        return started
    message = "this revision failed before, and was rolled back"
    return replace(started, halt_reason=FAILED_BEFORE, halt_message=message)


def request_value(verb: str, state: RolloutState) -> str:
    """Return the value of the request annotation. It applies only to the wave that the user has seen."""
    return f"{verb} {state.revision} {state.wave}"


def apply_request(state: RolloutState, request: str, targets: Sequence[int], now: Instant) -> RolloutState:
    """Return the state after a resume or promote request.

    A request for another revision or wave is ignored.
    """
    verb = request.partition(" ")[0]
    if verb not in (RESUME, PROMOTE, PROMOTE_FULL) or request != request_value(verb, state):
        return state
    if verb == RESUME and not state.halt_reason:
        return state
    cleared = replace(state, halt_reason="", halt_message="", undone="")
    if not state.under_way:
        return cleared
    if verb == RESUME:
        return replace(cleared, resumed_at=now)
    # Round down. Pod timestamps have whole seconds, and the next wave's pods must not seem older than the
    # promotion.
    promoted = replace(cleared, promoted_at=float(int(now)))
    if verb == PROMOTE_FULL:
        return replace(promoted, wave=len(targets) - 1)
    # A rollout that halted before it changed any node still goes through its first wave.
    untried = state.halt_reason in (COVERAGE_LOST, FAILED_BEFORE)
    return (
        promoted if untried else replace(promoted, wave=next_wave(targets, min(state.wave, len(targets) - 1)))
    )
