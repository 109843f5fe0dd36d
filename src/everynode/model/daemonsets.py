"""DaemonSets and their ControllerRevisions."""

from datetime import datetime
from typing import NamedTuple

from msgspec import Raw

from everynode.model.records import ApiMeta, ApiStruct, Kind, Object, reader
from everynode.model.templates import Template, template_from
from everynode.model.times import Instant, instant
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

REVISION_HASH = "controller-revision-hash"
TEMPLATE_GENERATION = "pod-template-generation"
TEMPLATE_GENERATION_ANNOTATION = "deprecated.daemonset.template.generation"
DAEMONS_MISSING = "DaemonsMissing"
EXPECT_NODES = "everynode.io/expect-nodes"
"""An annotation with a label selector. Every node that matches it must run the DaemonSet."""


class DaemonCounts(NamedTuple):
    """The counters of a DaemonSet's status, under the API's names."""

    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    number_misscheduled: int = 0
    number_ready: int = 0
    number_available: int = 0
    number_unavailable: int = 0
    updated_number_scheduled: int = 0

    @property
    def complete(self) -> bool:
        """Whether kubectl, Helm and Argo CD would take these counts for a finished rollout."""
        return self.updated_number_scheduled == self.number_available == self.desired_number_scheduled


class DaemonSet(Workload, frozen=True, kw_only=True):
    on_delete: bool
    max_unavailable: Budget
    max_surge: Budget
    history_limit: int
    counts: DaemonCounts
    collision_count: int

    @property
    def template_generation(self) -> str | None:
        """The API server's count of changes to the pod template."""
        return self.annotations.get(TEMPLATE_GENERATION_ANNOTATION)

    @property
    def surges(self) -> bool:
        """Whether a rolling update starts the new pod on a node before it deletes the old one."""
        return not self.on_delete and resolve_budget(self.max_surge, 100, round_up=True) > 0

    def update_budgets(self, desired: int) -> tuple[int, int]:
        """Return maxSurge and maxUnavailable as numbers of nodes, out of `desired` nodes."""
        surge = resolve_budget(self.max_surge, desired, round_up=True)
        unavailable = resolve_budget(self.max_unavailable, desired, round_up=True)
        return (max(surge, 1), unavailable) if self.surges else (0, max(unavailable, 1))


class ControllerRevision(Object, frozen=True, kw_only=True):
    number: int
    template: Template | None
    """None if the revision's data is not a pod template, as with some other controllers' revisions."""
    written: Instant = 0.0
    """When it was last written, if its managed fields say. A rollback reuses a revision and renumbers it."""

    @property
    def hash(self) -> str:
        return self.labels.get(REVISION_HASH, "")


class _DaemonSetRollingUpdate(ApiStruct, frozen=True):
    max_unavailable: Budget = 1
    max_surge: Budget = 0


class _DaemonSetStrategy(ApiStruct, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: _DaemonSetRollingUpdate = _DaemonSetRollingUpdate()


class _DaemonSetSpec(WorkloadSpec, frozen=True):
    update_strategy: _DaemonSetStrategy = _DaemonSetStrategy()
    revision_history_limit: int = 10


class _DaemonSetStatus(WorkloadStatus, frozen=True):
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    number_misscheduled: int = 0
    number_ready: int = 0
    number_available: int = 0
    number_unavailable: int = 0
    updated_number_scheduled: int = 0
    collision_count: int = 0


class _DaemonSet(ApiStruct, frozen=True):
    metadata: WorkloadMeta = WorkloadMeta()
    spec: _DaemonSetSpec = _DaemonSetSpec()
    status: _DaemonSetStatus = _DaemonSetStatus()


def _build_daemonset(api: _DaemonSet) -> DaemonSet:
    strategy = api.spec.update_strategy
    return DaemonSet(
        **workload_fields(api.metadata, api.spec, api.status),
        on_delete=strategy.type == "OnDelete",
        max_unavailable=checked_budget(strategy.rolling_update.max_unavailable),
        max_surge=checked_budget(strategy.rolling_update.max_surge),
        history_limit=api.spec.revision_history_limit,
        counts=DaemonCounts(*(getattr(api.status, name) for name in DaemonCounts._fields)),
        collision_count=api.status.collision_count,
    )


class _RevisionManager(ApiStruct, frozen=True):
    time: datetime | None = None


class _RevisionMeta(ApiMeta, frozen=True):
    managed_fields: tuple[_RevisionManager, ...] | None = None


class _Revision(ApiStruct, frozen=True):
    metadata: _RevisionMeta = _RevisionMeta()
    revision: int = 0
    data: Raw = Raw(b"{}")


class _DataSpec(ApiStruct, frozen=True):
    template: Raw


class _Data(ApiStruct, frozen=True):
    spec: _DataSpec


_template_in = reader(_Data, lambda data: template_from(data.spec.template))


def _build_revision(api: _Revision) -> ControllerRevision:
    try:
        template = _template_in(api.data)
    except ValueError:
        template = None
    written = max((instant(each.time) or 0.0 for each in api.metadata.managed_fields or ()), default=0.0)
    return ControllerRevision(
        **api.metadata.common(), number=api.revision, template=template, written=written
    )


DAEMONSET = Kind("DaemonSet", "apps/v1", "daemonsets", True, reader(_DaemonSet, _build_daemonset))
CONTROLLER_REVISION = Kind(
    "ControllerRevision", "apps/v1", "controllerrevisions", True, reader(_Revision, _build_revision)
)
