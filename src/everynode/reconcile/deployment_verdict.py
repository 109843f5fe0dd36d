"""Computes a Deployment's `Progressing` condition, which we call the verdict on its rollout.

A verdict applies to one ReplicaSet at one revision. The reasons and messages are the stock controller's,
because kubectl, Helm, Argo CD and the stock controller itself read them.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

from everynode.model.deployments import PROGRESSING, REVISION, Deployment, DeploymentCounts, number_in
from everynode.model.records import Condition
from everynode.model.times import Instant
from everynode.reconcile.deployment_rollout import Rollout, available_in, is_observed


class Reason(StrEnum):
    """The reasons of the `Progressing` condition."""

    CREATED = "NewReplicaSetCreated"
    FOUND = "FoundNewReplicaSet"
    PROGRESSED = "ReplicaSetUpdated"
    SUCCEEDED = "NewReplicaSetAvailable"
    TIMED_OUT = "ProgressDeadlineExceeded"
    CREATE_REFUSED = "ReplicaSetCreateError"
    PAUSED = "DeploymentPaused"
    RESUMED = "DeploymentResumed"


_WORDING = {
    Reason.CREATED: ("True", 'Created new replica set "{name}"'),
    Reason.FOUND: ("True", 'Found new replica set "{name}"'),
    Reason.PROGRESSED: ("True", '{kind} "{name}" is progressing.'),
    Reason.SUCCEEDED: ("True", '{kind} "{name}" has successfully progressed.'),
    Reason.TIMED_OUT: ("False", '{kind} "{name}" has timed out progressing.'),
    Reason.CREATE_REFUSED: ("False", ""),
    Reason.PAUSED: ("Unknown", "Deployment is paused"),
    Reason.RESUMED: ("Unknown", "Deployment is resumed"),
}
"""The condition's status and message for each reason."""
_NAMED_SET = re.compile(r'(?:ReplicaSet|(?:Created|Found) new replica set) "([^"]+)"')


@dataclass(frozen=True, slots=True)
class Creation:
    """The result of our attempt to create the current ReplicaSet, which the cache does not show."""

    unannounced: bool = False
    """True if we created the ReplicaSet after the last verdict was written."""
    refusal: str = ""
    """The message that says why it could not be created, or an empty string."""


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a rollout has come, in counters that should move only one way while it succeeds."""

    attempt: tuple[str, int]
    """The current ReplicaSet's UID, or an empty string if there is none, and its revision."""
    updated: int
    ready: int
    available: int
    """Like `updated` and `ready`, it counts only the pods of the current ReplicaSet."""
    old: int
    """The pods of all the other ReplicaSets."""

    @classmethod
    def of(cls, rollout: Rollout) -> "Progress":
        # An old pod that its ReplicaSet is about to replace has not really gone.
        old = sum(max(each.counts.replicas, each.replicas) for each in rollout.old)
        if (current := rollout.current) is None:
            return cls(("", rollout.revision), 0, 0, 0, old)
        counts = current.counts
        attempt = current.uid, rollout.revision
        return cls(attempt, counts.replicas, counts.ready_replicas, available_in(current), old)


def best_progress(rollout: Rollout, best: Progress | None) -> Progress:
    """Return the best value that each counter has had in this rollout, given its best until now."""
    now = Progress.of(rollout)
    if best is None or best.attempt != now.attempt:
        return now
    best = _within_reach(rollout, best)
    return Progress(
        now.attempt,
        max(now.updated, best.updated),
        max(now.ready, best.ready),
        max(now.available, best.available),
        min(now.old, best.old),
    )


def _within_reach(rollout: Rollout, best: Progress) -> Progress:
    """Limit the counters to what the ReplicaSets' sizes allow, in case the Deployment has been scaled."""
    size = rollout.current.replicas if rollout.current else 0
    old = max(best.old, sum(each.replicas for each in rollout.old))
    return Progress(
        best.attempt, min(best.updated, size), min(best.ready, size), min(best.available, size), old
    )


def named_set(verdict: Condition) -> str | None:
    """Return the name of the ReplicaSet in a verdict's message, or None if it names none."""
    named = _NAMED_SET.match(verdict.message)
    return named[1] if named else None


def names_another_set(rollout: Rollout) -> bool:
    """Return whether the published verdict is about a ReplicaSet other than the current one."""
    verdict = rollout.deployment.condition(PROGRESSING)
    named = verdict and named_set(verdict)
    return named is not None and (rollout.current is None or named != rollout.current.name)


def is_outdated(rollout: Rollout) -> bool:
    """Return whether the published verdict is about another ReplicaSet, or an earlier revision."""
    renumbered = rollout.current is not None and rollout.revision != number_in(rollout.deployment, REVISION)
    return renumbered or names_another_set(rollout)


def fresh_verdict(rollout: Rollout, now: Instant, created: bool = False) -> Condition:
    """Return the first verdict of a new rollout. The progress deadline counts from it."""
    if rollout.current is None:
        return _verdict(rollout, Reason.PROGRESSED, now)
    return _verdict(rollout, Reason.CREATED if created else Reason.FOUND, now)


def deadline_of(deployment: Deployment, verdict: Condition | None) -> Instant | None:
    """Return when the rollout times out unless it progresses, or None if no deadline is running."""
    stopped = (Reason.SUCCEEDED, Reason.TIMED_OUT, Reason.PAUSED)
    if verdict is None or verdict.reason in stopped or deployment.paused or not deployment.has_deadline:
        return None
    # The stored time is rounded down to a second, and no rollout should fail early.
    return (verdict.updated or 0.0) + deployment.progress_deadline + 1


def next_verdict(
    rollout: Rollout, creation: Creation, now: Instant, best: Progress | None = None
) -> Condition | None:
    """Return the `Progressing` condition that the Deployment should have, or None if it has no deadline.

    `best` is the rollout's best progress as of the last status write, if the caller knows it.
    """
    deployment = rollout.deployment
    last = deployment.condition(PROGRESSING)
    if not deployment.has_deadline:
        return None
    if deployment.deleted is not None:
        return last
    if deployment.paused:
        keep_last = last is not None and last.reason in (Reason.PAUSED, Reason.TIMED_OUT)
        return last if keep_last else _verdict(rollout, Reason.PAUSED, now)

    if last is None or creation.unannounced or is_outdated(rollout) or _is_new_rollout(rollout, last):
        verdict = fresh_verdict(rollout, now, creation.unannounced)
    elif last.reason == Reason.SUCCEEDED and rollout.counts.replicas == rollout.counts.updated_replicas:
        # A completed rollout stays successful, even if it is scaled or its pods crash later.
        return last
    elif _has_progressed(last, deployment.counts, rollout.counts) and _is_new_best(rollout, last, best):
        verdict = _verdict(rollout, Reason.PROGRESSED, now)
    elif last.reason == Reason.PAUSED:
        verdict = _verdict(rollout, Reason.RESUMED, now)
    else:
        verdict = last

    if rollout.complete:
        return _verdict(rollout, Reason.SUCCEEDED, now)
    deadline = deadline_of(deployment, verdict)
    if deadline is not None and deadline <= now:
        return _verdict(rollout, Reason.TIMED_OUT, now, creation.refusal)
    if creation.refusal and verdict.reason != Reason.TIMED_OUT:
        return _verdict(rollout, Reason.CREATE_REFUSED, verdict.updated or now, creation.refusal)
    return verdict


def _is_new_rollout(rollout: Rollout, last: Condition) -> bool:
    """Return whether a rollout has begun that the last verdict cannot be about.

    Without a current ReplicaSet there is no revision to compare, so any new generation counts. With one, a
    verdict counts as outdated if it was written before that ReplicaSet existed.
    """
    if rollout.current is None:
        return not is_observed(rollout.deployment)
    return last.message.startswith('Deployment "') or last.reason == Reason.CREATE_REFUSED


def _has_progressed(last: Condition, before: DeploymentCounts, after: DeploymentCounts) -> bool:
    """Return whether the counters show progress, by the stock controller's rule."""
    # A new ReplicaSet's first pods count as progress, even if the status already included them.
    updated_before = 0 if last.reason in (Reason.CREATED, Reason.FOUND) else before.updated_replicas
    return (
        after.updated_replicas > updated_before
        or after.replicas - after.updated_replicas < before.replicas - before.updated_replicas
        or after.ready_replicas > before.ready_replicas
        or after.available_replicas > before.available_replicas
    )


def _is_new_best(rollout: Rollout, last: Condition, best: Progress | None) -> bool:
    """Return whether any counter is better than ever before in this rollout.

    The stock controller compares only with the last status, so a pod that flaps between Ready and not Ready
    puts off its deadline for ever.
    """
    if best is None or last.reason in (Reason.CREATED, Reason.FOUND, Reason.SUCCEEDED):
        return True
    before, after = _within_reach(rollout, best), best_progress(rollout, best)
    return (
        after.attempt != before.attempt
        or after.updated > before.updated
        or after.ready > before.ready
        or after.available > before.available
        or after.old < before.old
    )


def _verdict(rollout: Rollout, reason: Reason, when: Instant, detail: str = "") -> Condition:
    """Build the condition. It keeps its `lastTransitionTime` unless its status changes."""
    deployment, current = rollout.deployment, rollout.current
    status, wording = _WORDING[reason]
    kind, name = ("ReplicaSet", current.name) if current else ("Deployment", deployment.name)
    message = f"{wording.format(kind=kind, name=name)} {detail}".strip()
    last, second = deployment.condition(PROGRESSING), float(int(when))
    since = last.since if last is not None and last.status == status else second
    return Condition(PROGRESSING, status, reason.value, message, since, second)
