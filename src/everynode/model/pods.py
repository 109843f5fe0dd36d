"""Pods. A cluster can have 150,000, so the values that pods have in common are stored only once."""

from functools import lru_cache
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from everynode.model.container_statuses import (
    ContainerFailure,
    ContainerStatus,
    Restart,
    Startup,
    first_failure,
    latest_restarts,
    startup_of,
)
from everynode.model.interning import shared, shared_labels
from everynode.model.pod_outline import (
    SpecOutline,
    controller_from,
    decode_in_full,
    decode_outline,
    decode_strings,
    labels_from,
    shared_spec,
)
from everynode.model.pod_requirements import PodRequirements
from everynode.model.records import (
    NO_LABELS,
    ApiCondition,
    Condition,
    Encoded,
    Kind,
    Labels,
    Object,
)
from everynode.model.times import Instant, instant

_TERMINAL_PHASES = ("Succeeded", "Failed")
_MIRROR = "kubernetes.io/config.mirror"
_KEPT_ANNOTATIONS = (
    _MIRROR,
    "controller.kubernetes.io/",
    "karpenter.sh/",
    "cluster-autoscaler.kubernetes.io/",
    "everynode.io/",
    "sandbox.everynode.io/",
)


class Pod(Object, frozen=True):
    """A pod. Only the annotations that affect scheduling and disruption are kept.

    Its fields are not keyword-only, because such a struct takes several times as long to unpickle.
    """

    requirements: PodRequirements
    node: str
    """Empty until the pod is bound."""
    pinned_to: str
    """The node that its affinity selects by name, as for a DaemonSet's pod, or empty.

    That affinity is left out of `requirements`, so that all the pods of a DaemonSet share one object.
    """
    has_local_storage: bool
    grace_period: int
    """Its grace period in seconds: the spec's at first, and that of the deletion once it is being deleted."""
    phase: str
    reason: str
    message: str
    ready_since: Instant | None
    """When the pod became Ready, or None if it is not Ready."""
    bound_at: Instant | None
    """When PodScheduled became true."""
    unscheduled: Condition | None
    """The PodScheduled condition, if it is False."""
    disruption: Condition | None
    """The DisruptionTarget condition, if it is True."""
    nominated_node: str
    started: Instant | None
    restarts: int = 0
    """The highest restart count among its containers."""
    container_failure: ContainerFailure | None = None
    claims: tuple[str, ...] = ()
    """The names of its PersistentVolumeClaims, those of ephemeral volumes included."""
    ephemeral_claims: tuple[str, ...] = ()
    """The `claims` of its generic ephemeral volumes, which the pod must own."""
    unready_since: Instant | None = None
    """When Ready became false."""
    last_reported: Instant | None = None
    """The latest time in its conditions and container states. None while it is Ready."""
    last_restarts: tuple[Restart, ...] = ()
    """The latest restart of each container that has restarted."""
    startup: Startup | None = None
    """How far its containers have come. None while it is Ready, and before the kubelet has reported."""
    is_set_up: bool = False
    """Whether the kubelet has mounted its volumes and created its sandbox."""

    @property
    def target(self) -> str:
        """The node that the pod is bound or pinned to, or empty."""
        return self.node or self.pinned_to

    @property
    def terminal(self) -> bool:
        return self.phase in _TERMINAL_PHASES

    @property
    def active(self) -> bool:
        """Whether the pod is neither terminating nor finished."""
        return self.deleted is None and self.phase not in _TERMINAL_PHASES

    @property
    def ready(self) -> bool:
        return self.ready_since is not None

    @property
    def unschedulable(self) -> bool:
        """Whether the scheduler found no node for the pod. A refused binding does not count."""
        return self.unscheduled is not None and self.unscheduled.reason == "Unschedulable"

    @property
    def arrived(self) -> Instant:
        """When the pod was bound, or its creation time if it was created with a nodeName."""
        return self.created if self.bound_at is None else self.bound_at

    @property
    def deletion_requested(self) -> Instant | None:
        """When its deletion was requested. `deleted` is later: the end of the grace period."""
        return None if self.deleted is None else self.deleted - self.grace_period

    @property
    def has_volumes(self) -> bool:
        """Whether the pod has claims or inline disks, the volumes that affect scheduling."""
        return bool(self.claims or self.requirements.disks)

    @property
    def is_daemon(self) -> bool:
        return self.owner is not None and self.owner.kind == "DaemonSet"

    @property
    def is_static(self) -> bool:
        return _MIRROR in self.annotations or (self.owner is not None and self.owner.kind == "Node")

    @property
    def is_workload(self) -> bool:
        """Whether the pod is neither a DaemonSet's nor a static pod."""
        return not self.is_daemon and not self.is_static

    def available_at(self, min_ready_seconds: int) -> Instant | None:
        """Return when the pod becomes available if it stays Ready, or None if it is not Ready.

        Without minReadySeconds the answer is 0, so that a kubelet whose clock is ahead causes no delay.
        """
        if self.ready_since is None:
            return None
        return self.ready_since + min_ready_seconds if min_ready_seconds else 0.0

    def available(self, min_ready_seconds: int, now: Instant) -> bool:
        when = self.available_at(min_ready_seconds)
        return when is not None and when <= now


_restart_count = attrgetter("restart_count")


# This cache is small because annotations can be large, and some network plugins give each pod its own.
@lru_cache(maxsize=64)
def _kept_annotations(encoded: bytes) -> Labels:
    """Return those of the annotations in this JSON that `Pod` keeps."""
    annotations = decode_strings(encoded) or NO_LABELS
    kept = [item for item in annotations.items() if item[0].startswith(_KEPT_ANNOTATIONS)]
    return shared_labels(tuple(kept)) if kept else NO_LABELS


def _without_pin(spec: SpecOutline) -> tuple[SpecOutline, str]:
    """If the node affinity selects one node by name, return the spec without it, and that name."""
    nodes = spec.affinity.node_affinity
    if nodes.required is None or len(nodes.required.node_selector_terms) != 1:
        return spec, ""
    term = nodes.required.node_selector_terms[0]
    if term.match_expressions or len(term.match_fields) != 1:
        return spec, ""
    pin = term.match_fields[0]
    if pin.key != "metadata.name" or pin.operator != "In" or len(pin.values) != 1:
        return spec, ""
    affinity = replace(spec.affinity, node_affinity=replace(nodes, required=None))
    return replace(spec, affinity=affinity), pin.values[0]


def _last_reported(conditions: tuple[ApiCondition, ...], statuses: tuple[ContainerStatus, ...]) -> Instant:
    times = [condition.last_transition_time for condition in conditions]
    for status in statuses:
        for state in (status.state, status.last_state):
            times.append(state.running.started_at if state.running else None)
            times.append(state.terminated.finished_at if state.terminated else None)
    return max(filter(None, map(instant, times)), default=0.0)


def _build(encoded: Encoded) -> Pod:
    api = decode_outline(encoded)
    meta, status = api.metadata, api.status
    ready_since = unready_since = bound_at = unscheduled = disruption = None
    infeasible = has_sandbox = False
    for condition in status.conditions:
        match condition.type:
            case "Ready" if condition.status == "True":
                ready_since = instant(condition.last_transition_time) or 0.0
            case "Ready":
                unready_since = instant(condition.last_transition_time)
            # A bound pod's condition can be False, if the guard bound it while the scheduler worked on it.
            case "PodScheduled" if condition.status == "True" or api.spec.node_name:
                bound_at = instant(condition.last_transition_time)
            case "PodScheduled":
                unscheduled = condition.record()
            case "PodReadyToStartContainers":
                has_sandbox = condition.status == "True"
            case "DisruptionTarget" if condition.status == "True":
                disruption = condition.record()
            case "PodResizePending":
                infeasible = condition.reason == "Infeasible"
    statuses = status.init_container_statuses + status.container_statuses
    spec, pinned_to = _without_pin(api.spec)
    requirements, containers = shared_spec(encoded, spec, status, infeasible)
    claims, ephemeral_claims, has_local_storage = [], [], False
    for volume in spec.volumes:
        if volume.persistent_volume_claim:
            claims.append(volume.persistent_volume_claim.claim_name)
        elif volume.ephemeral:
            ephemeral_claims.append(f"{meta.name}-{volume.name}")
        elif volume.empty_dir or volume.host_path:
            has_local_storage = True
    deleted, grace_period = None, spec.termination_grace_period_seconds
    if meta.deletion_timestamp:
        deleted, grace_period = instant(meta.deletion_timestamp), meta.deletion_grace_period_seconds or 0
    # The arguments are in the order of the fields. With this many keywords, the call takes six times as long.
    pod = Pod(
        shared(meta.namespace),
        meta.name,
        meta.uid,
        meta.resource_version,
        meta.generation,
        instant(meta.creation_timestamp) or 0.0,
        deleted,
        labels_from(bytes(meta.labels)),
        _kept_annotations(bytes(meta.annotations)),
        controller_from(bytes(meta.owner_references)),
        meta.finalizers or (),
        requirements,
        shared(spec.node_name),
        shared(pinned_to),
        has_local_storage,
        grace_period,
        shared(status.phase),
        status.reason,
        status.message,
        ready_since,
        bound_at,
        unscheduled,
        disruption,
        status.nominated_node_name,
        instant(status.start_time),
        is_set_up=has_sandbox or status.phase == "Running",
        unready_since=unready_since,
    )
    # Most pods need none of the fields below. Setting them separately keeps the call of `Pod` above fast.
    if claims or ephemeral_claims:
        pod = replace(pod, claims=(*claims, *ephemeral_claims), ephemeral_claims=tuple(ephemeral_claims))
    if statuses and (restarts := max(map(_restart_count, statuses))):
        pod = replace(pod, restarts=restarts, last_restarts=latest_restarts(containers, statuses))
    if ready_since is not None:
        return pod
    return replace(
        pod,
        startup=startup_of(containers, statuses) if statuses else None,
        container_failure=first_failure(statuses),
        last_reported=_last_reported(status.conditions, statuses),
    )


def _read(encoded: Encoded) -> Pod:
    try:
        return _build(encoded)
    except msgspec.ValidationError:
        decode_in_full(encoded)  # This raises the same error, with the full path of the wrong field.
        raise


POD = Kind("Pod", "v1", "pods", True, _read)
