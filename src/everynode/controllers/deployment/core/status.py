"""Builds a Deployment's status write.

The observed generation, the revision, the counters and the conditions go in one write, so that a reader never
sees a new generation with an old verdict.

The verdict is the `Progressing` condition, which says whether the rollout has succeeded. A `Rollout` is the
Deployment together with its current and old ReplicaSets.
"""

from msgspec.structs import replace

from everynode.model.deployments import AVAILABLE, DEPLOYMENT, PROGRESSING, REVISION, Deployment
from everynode.model.records import Condition
from everynode.model.times import Instant
from everynode.model.workloads import REPLICA_FAILURE
from everynode.reconcile.actions import Patch
from everynode.reconcile.conditions import condition_changes, counters_json, status_patch
from everynode.reconcile.deployment_rollout import Rollout, is_observed
from everynode.reconcile.deployment_verdict import Creation, Progress, Reason, deadline_of, next_verdict

_UNDER_WAY = (Reason.CREATED, Reason.FOUND, Reason.PROGRESSED)
_PROGRESS_INTERVAL = 2.0


def status_write(
    rollout: Rollout, creation: Creation, collided: bool, now: Instant, best: Progress | None = None
) -> tuple[Patch | None, Instant | None]:
    """Return the status write that is due, if any, and when to check again.

    `creation` is the result of our attempt to create the current ReplicaSet. `collided` says that the name
    for a new ReplicaSet is taken, which raises `collisionCount`. `best` is the furthest that the rollout had
    come as of the last status write, if the caller knows it.
    """
    deployment, counts = rollout.deployment, rollout.counts
    terminating = sum(each.terminating_replicas or 0 for each in rollout.sets)
    verdict = next_verdict(rollout, creation, now, best)
    others = {AVAILABLE: _availability(rollout, now), REPLICA_FAILURE: _replica_failure(rollout)}
    revision = str(rollout.revision)
    renumbered = rollout.current is not None and revision != deployment.annotations.get(REVISION)
    if is_observed(deployment) and not (renumbered or collided or condition_changes(deployment, others)):
        counted = counts == deployment.counts and not deployment.misreports_terminating(terminating)
        if counted and verdict == deployment.condition(PROGRESSING):
            return None, deadline_of(deployment, verdict)
        if now < (until := _next_progress_write(deployment, verdict)) <= now + _PROGRESS_INTERVAL:
            return None, until

    fields = {
        **counters_json(counts),
        "terminatingReplicas": terminating,
        "observedGeneration": deployment.generation,
    }
    if collided:
        fields["collisionCount"] = deployment.collision_count + 1
    conditions = condition_changes(deployment, {**others, PROGRESSING: verdict})
    patch = status_patch(DEPLOYMENT, deployment, fields, conditions, "bring its status up to date")
    if renumbered:
        # Set the annotation through the status subresource, where it does not raise the generation.
        patch = replace(patch, body={**patch.body, "metadata": {"annotations": {REVISION: revision}}})
    return patch, None


def _next_progress_write(deployment: Deployment, verdict: Condition | None) -> Instant:
    """Return when a status that only reports progress may be written. Other changes need not wait."""
    last = deployment.condition(PROGRESSING)
    if last is None or verdict is None or last.reason not in _UNDER_WAY or verdict.reason not in _UNDER_WAY:
        return 0.0
    # `progressDeadlineSeconds` counts from the last progress that was written, so a delayed write extends
    # the deadline. A short deadline therefore gets a shorter delay.
    return (last.updated or 0.0) + (_PROGRESS_INTERVAL if deployment.progress_deadline >= 60 else 1.0)


def _availability(rollout: Rollout, now: Instant) -> Condition:
    """Return the `Available` condition."""
    if rollout.counts.available_replicas >= rollout.deployment.floor:
        status, reason, message = "True", "MinimumReplicasAvailable", "Deployment has minimum availability."
    else:
        status, reason = "False", "MinimumReplicasUnavailable"
        message = "Deployment does not have minimum availability."
    last = rollout.deployment.condition(AVAILABLE)
    if last is not None and (last.status, last.reason) == (status, reason):
        return last
    return Condition(AVAILABLE, status, reason, message, float(int(now)), float(int(now)))


def _replica_failure(rollout: Rollout) -> Condition | None:
    """Return a copy of the first `ReplicaFailure` condition of any ReplicaSet, the current one first."""
    for replicaset in filter(None, (rollout.current, *rollout.old)):
        if failure := replicaset.condition(REPLICA_FAILURE):
            since = failure.since or replicaset.created
            return Condition(REPLICA_FAILURE, failure.status, failure.reason, failure.message, since, since)
    return None
