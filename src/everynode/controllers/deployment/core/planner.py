"""Plans the ReplicaSet and status writes of a Deployment.

This is the core of everynode's replacement for Kubernetes' own Deployment controller. `OwnerPlanner` supplies
adoption, expectations and back-off, and calls the methods here for the writes to the "children", which are
the ReplicaSets. A `Rollout` is a Deployment together with its current and old ReplicaSets.
"""

from collections.abc import Callable, Iterator, Sequence

import msgspec

from everynode.cache.store import Store
from everynode.controllers.deployment.core.replicasets import (
    create_set,
    history_deletions,
    new_set_name,
    update_set,
)
from everynode.controllers.deployment.core.sizes import next_sizes
from everynode.controllers.deployment.core.status import status_write
from everynode.model.deployments import DEPLOYMENT, REPLICASET, Deployment, ReplicaSet
from everynode.model.pods import POD, Pod
from everynode.model.policies import RESOURCE_QUOTA
from everynode.model.records import Key, key_of
from everynode.model.templates import template_from
from everynode.model.times import Instant
from everynode.reconcile.actions import Action, Create, EventSpec, Outcome, Patch, Result
from everynode.reconcile.deployment_rollout import Rollout, comparison_hash
from everynode.reconcile.deployment_verdict import Creation, Progress, Reason, best_progress
from everynode.reconcile.expectations import Write
from everynode.reconcile.owner_planner import OwnerPlanner, OwnerState
from everynode.reconcile.write_backoff import WriteBackoff

_ALTERED = "admission changed its pod template, so that it can never match the Deployment's"


class DeploymentPlanner(OwnerPlanner[Deployment, ReplicaSet]):
    """Creates, scales and prunes each Deployment's ReplicaSets, and writes its status."""

    def __init__(self, cluster: Store, wake: Callable[[Key], None]) -> None:
        super().__init__(cluster, wake, DEPLOYMENT, REPLICASET, (RESOURCE_QUOTA,))
        self._unannounced: dict[Key, Patch | None] = {}
        """The Deployments whose status has yet to report a ReplicaSet that we created.

        The value is the status write that reports it, once that has been planned.
        """
        self._altered: dict[Key, str] = {}
        """For each Deployment, the comparison hash of a template that admission changed on creation.

        That ReplicaSet can never match the Deployment, so trying again would create ReplicaSets without end.
        """
        self._best: dict[Key, Progress] = {}
        """The best progress of each unfinished rollout, as of its last successful status write."""
        self._best_if_written: dict[Key, tuple[Patch, Progress]] = {}
        """Each Deployment's latest status write, with what `_best` becomes if it succeeds."""
        cluster.subscribe(DEPLOYMENT, self._on_deployment)
        cluster.subscribe(POD, self._on_pod)

    def start_over(self) -> None:
        self._unannounced.clear()
        self._best.clear()
        self._best_if_written.clear()
        super().start_over()

    def record_outcomes(self, key: Key, outcomes: Sequence[Outcome], now: Instant) -> None:
        """Record the outcomes, and check whether admission changed a new ReplicaSet's template."""
        super().record_outcomes(key, outcomes, now)
        for outcome in outcomes:
            action = outcome.action
            if outcome.result is not Result.DONE or key not in self._workloads:
                continue
            if isinstance(action, Create):
                created = REPLICASET.decode(outcome.body)
                self._unannounced[key] = None
                sent = comparison_hash(template_from(msgspec.json.encode(action.body["spec"]["template"])))
                if comparison_hash(created.template) != sent:
                    self._altered[key] = sent
            elif action is self._unannounced.get(key):
                del self._unannounced[key]
            if key in self._best_if_written and action is self._best_if_written[key][0]:
                self._best[key] = self._best_if_written.pop(key)[1]

    def _child_writes(self, owner: Deployment, now: Instant) -> Iterator[Write]:
        rollout = Rollout.of(self._cluster, owner)
        sizes = next_sizes(self._cluster, rollout)
        if sizes.new is not None and not self._name_is_taken(owner) and not self._is_altered(owner):
            yield create_set(rollout, sizes.new)
        updates = [
            patch
            for each in rollout.sets
            if (patch := update_set(rollout, each, sizes.resized.get(each.name)))
        ]
        yield from updates or history_deletions(self._cluster, rollout)

    def _in_steps(self, writes: Sequence[Write]) -> list[Sequence[Action]]:
        """Scale down before scaling up, so that the total never exceeds `maxSurge` in between."""
        steps = [[write for write in writes if _grows(write) is growing] for growing in (False, True)]
        return [step for step in steps if step]

    def _status(
        self, owner: Deployment, state: OwnerState, now: Instant
    ) -> tuple[Patch | None, Instant | None]:
        rollout = Rollout.of(self._cluster, owner)
        if rollout.complete:
            self._best.pop(owner.key, None)
        best = self._best.get(owner.key)
        if rollout.current is not None:
            unannounced = owner.key in self._unannounced
            patch, wake_at = status_write(rollout, Creation(unannounced=unannounced), False, now, best)
            if unannounced and patch is not None:
                self._unannounced[owner.key] = patch
            elif unannounced:
                del self._unannounced[owner.key]
        else:
            collided = self._name_is_taken(owner) and not (
                owner.paused or owner.deleted or state.may_claim or self._is_altered(owner)
            )
            creation = Creation(refusal=self._refusal(owner, state.backoff))
            patch, wake_at = status_write(rollout, creation, collided, now, best)
        if patch is not None:
            self._best_if_written[owner.key] = patch, best_progress(rollout, best)
        return patch, wake_at

    def _refusal_events(self, workload: Deployment, backoff: WriteBackoff) -> list[EventSpec]:
        refusal = self._refusal(workload, backoff)
        event = EventSpec(DEPLOYMENT, workload, Reason.CREATE_REFUSED.value, refusal, warning=True)
        return [event] if refusal else []

    def _refusal(self, deployment: Deployment, backoff: WriteBackoff) -> str:
        """Return the message that says why the new ReplicaSet cannot be created, or an empty string."""
        cause = backoff.message if isinstance(backoff.refused, Create) else None
        if self._is_altered(deployment):
            cause = _ALTERED
        return f'Failed to create new replica set "{new_set_name(deployment)}": {cause}' if cause else ""

    def _name_is_taken(self, deployment: Deployment) -> bool:
        return key_of(deployment.namespace, new_set_name(deployment)) in self._cluster.table(REPLICASET)

    def _is_altered(self, deployment: Deployment) -> bool:
        return self._altered.get(deployment.key) == comparison_hash(deployment.template)

    def _on_deployment(self, old: Deployment | None, new: Deployment | None) -> None:
        if old is not None and new is None:
            self._unannounced.pop(old.key, None)
            self._best.pop(old.key, None)
            self._best_if_written.pop(old.key, None)
        if old is not None and (new is None or new.template != old.template):
            self._altered.pop(old.key, None)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Wake a Recreate Deployment when one of its pods ends.

        It waits for terminating pods, whose end changes no ReplicaSet's status.
        """
        if old is not None and not old.terminal and (new is None or new.terminal or new.owner != old.owner):
            replicaset = self._cluster.owner_of(old, REPLICASET)
            deployment = self._cluster.owner_of(replicaset, DEPLOYMENT) if replicaset else None
            if deployment is not None and deployment.recreate:
                self._wake(deployment.key)


def _grows(write: Write) -> bool:
    """Return whether a write scales a ReplicaSet up."""
    return (
        isinstance(write, Patch)
        and isinstance(write.target, ReplicaSet)
        and write.body["spec"].get("replicas", 0) > write.target.replicas
    )
