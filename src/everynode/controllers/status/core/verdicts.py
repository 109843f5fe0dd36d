"""Resets a Deployment's Progressing condition when it is left over from another ReplicaSet.

The stock controller stops checking the progress deadline while that condition reports a success, even the
success of an earlier ReplicaSet. After the reset, the deadline works again.

The stock controller is Kubernetes' own Deployment controller, beside which this runs, and "verdict" is
everynode's word for that condition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.model.deployments import (
    DEPLOYMENT,
    PROGRESSING,
    REPLICASET,
    REVISION,
    Deployment,
    ReplicaSet,
    number_in,
)
from everynode.model.records import Condition, Key
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Outcome, Plan, Result
from everynode.reconcile.conditions import status_patch
from everynode.reconcile.deployment_rollout import Rollout, is_observed
from everynode.reconcile.deployment_verdict import fresh_verdict, named_set, names_another_set

VERDICT_RESET = "StaleVerdictReset"

_WATCH_LAG = 2.0
"""Seconds to wait for our watches of Deployments and ReplicaSets to agree."""
_STOCK_CORRECTION_TIME = 15.0
"""Seconds to wait for the stock controller to correct the condition, which it can while old pods remain."""


@dataclass(slots=True)
class _StaleCondition:
    """A Progressing condition that names another ReplicaSet, and when we first saw it."""

    about: tuple[int, str]
    """The Deployment's current revision and the condition's message."""
    since: Instant
    reset: bool = False


class VerdictPlanner:
    """Plans the resets. It calls `wake(key)` when a Deployment needs a new `plan`."""

    def __init__(self, cluster: Store, wake: Callable[[Key], None]) -> None:
        self._cluster, self._wake = cluster, wake
        self._stale: dict[Key, _StaleCondition] = {}
        cluster.subscribe(DEPLOYMENT, self._on_deployment)
        cluster.subscribe(REPLICASET, self._on_replicaset)

    def plan(self, key: Key, now: Instant) -> Plan:
        """Return the reset of the Deployment's condition, once it has been stale for long enough."""
        deployment = self._cluster.table(DEPLOYMENT).get(key)
        verdict = deployment.condition(PROGRESSING) if deployment else None
        if deployment is None or verdict is None or not is_observed(deployment):
            return Plan()
        rollout = Rollout.of(self._cluster, deployment)
        if (
            deployment.paused
            or deployment.deleted
            or not (names_another_set(rollout) and _stock_agrees(rollout))
        ):
            self._stale.pop(key, None)
            return Plan()

        about = rollout.revision, verdict.message
        stale = self._stale.get(key)
        if stale is None or stale.about != about or now < stale.since:
            stale = self._stale[key] = _StaleCondition(about, now)
        if stale.reset:
            return Plan()
        if now < (due := stale.since + _delay_before_reset(rollout)):
            return Plan(wake_at=due)
        # A Recreate has already waited for a whole deadline, so its deadline does not start again.
        fresh = fresh_verdict(rollout, now if rollout.current else stale.since)
        return _reset(rollout, verdict, fresh)

    def record_outcomes(self, key: Key, outcomes: Sequence[Outcome], now: Instant) -> None:
        if (stale := self._stale.get(key)) and outcomes[0].result is Result.DONE:
            stale.reset = True

    def _on_deployment(self, old: Deployment | None, new: Deployment | None) -> None:
        if new is not None:
            self._wake(new.key)
        elif old is not None:
            self._stale.pop(old.key, None)

    def _on_replicaset(self, old: ReplicaSet | None, new: ReplicaSet | None) -> None:
        for replicaset in filter(None, (old, new)):
            if deployment := self._cluster.owner_of(replicaset, DEPLOYMENT):
                self._wake(deployment.key)


def _stock_agrees(rollout: Rollout) -> bool:
    """Return whether the stock controller treats the same ReplicaSet as current that we do."""
    deployment = rollout.deployment
    if rollout.current is None:
        return deployment.recreate and not rollout.active and not deployment.counts.updated_replicas
    return rollout.current.revision == number_in(deployment, REVISION)


def _delay_before_reset(rollout: Rollout) -> float:
    """Return how many seconds the condition must stay stale before it is reset."""
    deployment = rollout.deployment
    if rollout.current is None:
        # Every healthy Recreate shows its last success while the old pods shut down.
        return deployment.progress_deadline
    if deployment.counts.replicas == deployment.counts.updated_replicas:
        return _WATCH_LAG
    return max(_WATCH_LAG, min(_STOCK_CORRECTION_TIME, deployment.progress_deadline / 2))


def _reset(rollout: Rollout, stale: Condition, fresh: Condition) -> Plan:
    """Return the plan that replaces the stale condition and records an event about it."""
    deployment = rollout.deployment
    current = f"the current one is {rollout.current.name}" if rollout.current else "it is no longer current"
    message = f"Reset the verdict {stale.reason}: it was about ReplicaSet {named_set(stale)}, but {current}"
    patch = status_patch(
        DEPLOYMENT, deployment, {}, [fresh.to_json()], "its verdict is about another ReplicaSet"
    )
    return Plan([[replace(patch, events=(EventSpec(DEPLOYMENT, deployment, VERDICT_RESET, message),))]])
