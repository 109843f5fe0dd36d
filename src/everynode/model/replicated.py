"""StatefulSets, Jobs, CronJobs, Argo Rollouts and bare pods: each is a pod template and a number of pods."""

from everynode.model.podspec import Present
from everynode.model.records import ApiNamed, ApiStruct, Encoded, Kind, Object, read_metadata, reader
from everynode.model.templates import Template, template_from
from everynode.model.workloads import Workload, WorkloadMeta, WorkloadSpec, WorkloadStatus, workload_fields


class Replicated(Workload, frozen=True, kw_only=True):
    """A StatefulSet, a Job or an Argo Rollout."""

    replicas: int
    """How many of its pods should be running at once."""


class StatefulSet(Replicated, frozen=True, kw_only=True):
    first_ordinal: int
    partition: int
    """How many of its lowest ordinals a rolling update leaves alone."""
    on_delete: bool
    ordered: bool
    """True for podManagementPolicy OrderedReady, under which each pod waits for those before it."""
    update_revision: str
    """The name of the ControllerRevision of its template, as of the generation that was last observed."""
    reported_replicas: int
    """`status.replicas`: how many pods its controller last counted."""
    has_claim_templates: bool = False


class _ReplicatedRollingUpdate(ApiStruct, frozen=True):
    partition: int = 0


class _UpdateStrategy(ApiStruct, frozen=True):
    type: str = ""
    rolling_update: _ReplicatedRollingUpdate = _ReplicatedRollingUpdate()


class _Ordinals(ApiStruct, frozen=True):
    start: int = 0


class _ReplicatedSpec(WorkloadSpec, frozen=True):
    replicas: int = 1
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False
    update_strategy: _UpdateStrategy = _UpdateStrategy()
    ordinals: _Ordinals = _Ordinals()
    pod_management_policy: str = ""
    volume_claim_templates: tuple[Present, ...] = ()


class _ReplicatedStatus(WorkloadStatus, frozen=True):
    succeeded: int = 0
    replicas: int = 0
    update_revision: str = ""


class _Replicated(ApiStruct, frozen=True):
    metadata: WorkloadMeta = WorkloadMeta()
    spec: _ReplicatedSpec = _ReplicatedSpec()
    status: _ReplicatedStatus = _ReplicatedStatus()


def _replicated(api: _Replicated, replicas: int) -> Replicated:
    return Replicated(**workload_fields(api.metadata, api.spec, api.status), counts=(), replicas=replicas)


def _build_statefulset(api: _Replicated) -> StatefulSet:
    spec, status = api.spec, api.status
    on_delete = spec.update_strategy.type == "OnDelete"
    return StatefulSet(
        **workload_fields(api.metadata, spec, status),
        counts=(),
        replicas=spec.replicas,
        first_ordinal=spec.ordinals.start,
        partition=0 if on_delete else spec.update_strategy.rolling_update.partition,
        on_delete=on_delete,
        ordered=spec.pod_management_policy != "Parallel",
        update_revision=status.update_revision,
        reported_replicas=status.replicas,
        has_claim_templates=bool(spec.volume_claim_templates),
    )


class _Rollout(ApiStruct, frozen=True):
    """Its status is not read: unlike the built-in kinds, it has `observedGeneration` as a string."""

    metadata: WorkloadMeta = WorkloadMeta()
    spec: _ReplicatedSpec = _ReplicatedSpec()


def _build_rollout(api: _Rollout) -> Replicated:
    return _replicated(_Replicated(api.metadata, api.spec), api.spec.replicas)


def _build_job(api: _Replicated) -> Replicated:
    spec, status = api.spec, api.status
    ended = any(each.type in ("Complete", "Failed") and each.status == "True" for each in status.conditions)
    if ended or spec.suspend:
        replicas = 0
    elif spec.completions is None:
        replicas = 0 if status.succeeded else spec.parallelism
    else:
        replicas = max(0, min(spec.parallelism, spec.completions - status.succeeded))
    return _replicated(api, replicas)


STATEFULSET = Kind("StatefulSet", "apps/v1", "statefulsets", True, reader(_Replicated, _build_statefulset))
JOB = Kind("Job", "batch/v1", "jobs", True, reader(_Replicated, _build_job))
ARGO_ROLLOUT = Kind("Rollout", "argoproj.io/v1alpha1", "rollouts", True, reader(_Rollout, _build_rollout))
CRONJOB = Kind("CronJob", "batch/v1", "cronjobs", True, read_metadata)


class WrittenPod(Object, frozen=True, kw_only=True):
    """A Pod manifest that no API server has stored. It is treated as a template."""

    template: Template


def _read_written_pod(encoded: Encoded) -> Object:
    api = _decode_named(encoded)
    if api.metadata.resource_version:
        return Object(**api.metadata.common())
    return WrittenPod(**api.metadata.common(), template=template_from(encoded))


_decode_named = reader(ApiNamed, lambda api: api)
WRITTEN_POD = Kind("Pod", "v1", "pods", True, _read_written_pod, field_selector="spec.nodeName=")
"""Reads a Pod without a resourceVersion as a `WrittenPod`, because admission has yet to change it."""
