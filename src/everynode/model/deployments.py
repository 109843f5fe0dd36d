"""Deployments and ReplicaSets."""

import re
from typing import NamedTuple

from everynode.model.records import ApiStruct, Kind, Object, reader
from everynode.model.workloads import (
    Budget,
    Workload,
    WorkloadMeta,
    WorkloadSpec,
    WorkloadStatus,
    checked_budget,
    resolve_budget,
    workload_fields,
)

TEMPLATE_HASH = "pod-template-hash"

REVISION = "deployment.kubernetes.io/revision"
REVISION_HISTORY = "deployment.kubernetes.io/revision-history"
DESIRED_REPLICAS = "deployment.kubernetes.io/desired-replicas"
MAX_REPLICAS = "deployment.kubernetes.io/max-replicas"

AVAILABLE = "Available"
PROGRESSING = "Progressing"

_NO_DEADLINE = 2**31 - 1
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")


def number_in(record: Object, annotation: str) -> int | None:
    """Return an annotation's value as an integer, or None if it is absent or is not an integer."""
    text = record.annotations.get(annotation, "")
    return int(text) if _WHOLE_NUMBER.fullmatch(text) else None


class ReplicaCounts(NamedTuple):
    """The counters of a ReplicaSet's status, under the API's names."""

    replicas: int = 0
    fully_labeled_replicas: int = 0
    ready_replicas: int = 0
    available_replicas: int = 0


class DeploymentCounts(NamedTuple):
    """The counters of a Deployment's status, under the API's names."""

    replicas: int = 0
    updated_replicas: int = 0
    ready_replicas: int = 0
    available_replicas: int = 0
    unavailable_replicas: int = 0


class ScaledWorkload(Workload, frozen=True, kw_only=True):
    """What a ReplicaSet and a Deployment have in common."""

    replicas: int
    terminating_replicas: int | None = None
    """`status.terminatingReplicas`, or None if the status lacks it."""

    def misreports_terminating(self, actual: int) -> bool:
        """Return whether `status.terminatingReplicas` is present and wrong.

        An API server without the feature drops the field from every write, so its absence is never a reason
        to write. A server that has the feature keeps it from the next write on.
        """
        return self.terminating_replicas not in (None, actual)


class ReplicaSet(ScaledWorkload, frozen=True, kw_only=True):
    counts: ReplicaCounts

    @property
    def revision(self) -> int:
        return number_in(self, REVISION) or 0


class Deployment(ScaledWorkload, frozen=True, kw_only=True):
    paused: bool
    recreate: bool
    max_unavailable: Budget
    max_surge: Budget
    history_limit: int
    progress_deadline: int
    counts: DeploymentCounts
    collision_count: int

    @property
    def has_deadline(self) -> bool:
        return self.progress_deadline != _NO_DEADLINE

    @property
    def ceiling(self) -> int:
        """The most pods that may exist during a rollout: the replicas plus maxSurge."""
        if self.recreate or not self.replicas:
            return self.replicas
        return self.replicas + resolve_budget(self.max_surge, self.replicas, round_up=True)

    @property
    def floor(self) -> int:
        """The fewest pods that must be available: the replicas minus maxUnavailable."""
        if self.recreate:
            return self.replicas
        unavailable = resolve_budget(self.max_unavailable, self.replicas, round_up=False)
        if not unavailable and self.ceiling == self.replicas:
            unavailable = 1
        return max(0, self.replicas - unavailable)


class _DeploymentRollingUpdate(ApiStruct, frozen=True):
    max_unavailable: Budget = "25%"
    max_surge: Budget = "25%"


class _DeploymentStrategy(ApiStruct, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: _DeploymentRollingUpdate = _DeploymentRollingUpdate()


class _DeploymentSpec(WorkloadSpec, frozen=True):
    replicas: int = 1
    paused: bool = False
    strategy: _DeploymentStrategy = _DeploymentStrategy()
    revision_history_limit: int = 10
    progress_deadline_seconds: int = 600


class _DeploymentStatus(WorkloadStatus, frozen=True):
    replicas: int = 0
    fully_labeled_replicas: int = 0
    updated_replicas: int = 0
    ready_replicas: int = 0
    available_replicas: int = 0
    unavailable_replicas: int = 0
    terminating_replicas: int | None = None
    collision_count: int = 0


class _DeploymentOrReplicaSet(ApiStruct, frozen=True):
    """A Deployment or a ReplicaSet as the API writes it. They are alike enough to share a struct."""

    metadata: WorkloadMeta = WorkloadMeta()
    spec: _DeploymentSpec = _DeploymentSpec()
    status: _DeploymentStatus = _DeploymentStatus()


def _build_replicaset(api: _DeploymentOrReplicaSet) -> ReplicaSet:
    return ReplicaSet(
        **workload_fields(api.metadata, api.spec, api.status),
        replicas=api.spec.replicas,
        terminating_replicas=api.status.terminating_replicas,
        counts=ReplicaCounts(*(getattr(api.status, name) for name in ReplicaCounts._fields)),
    )


def _build_deployment(api: _DeploymentOrReplicaSet) -> Deployment:
    spec = api.spec
    return Deployment(
        **workload_fields(api.metadata, spec, api.status),
        replicas=spec.replicas,
        terminating_replicas=api.status.terminating_replicas,
        paused=spec.paused,
        recreate=spec.strategy.type == "Recreate",
        max_unavailable=checked_budget(spec.strategy.rolling_update.max_unavailable),
        max_surge=checked_budget(spec.strategy.rolling_update.max_surge),
        history_limit=spec.revision_history_limit,
        progress_deadline=spec.progress_deadline_seconds,
        counts=DeploymentCounts(*(getattr(api.status, name) for name in DeploymentCounts._fields)),
        collision_count=api.status.collision_count,
    )


REPLICASET = Kind(
    "ReplicaSet", "apps/v1", "replicasets", True, reader(_DeploymentOrReplicaSet, _build_replicaset)
)
DEPLOYMENT = Kind(
    "Deployment", "apps/v1", "deployments", True, reader(_DeploymentOrReplicaSet, _build_deployment)
)
