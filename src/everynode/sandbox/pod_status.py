"""Decides what a kubelet would admit, and builds the pod statuses that it would write. No container runs."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import POD, Pod
from everynode.model.podspec import Container
from everynode.model.quantities import PODS, Resources, total
from everynode.model.records import ApiCondition, ApiStruct, Encoded, Json, Kind
from everynode.model.requests import clashing_ports
from everynode.model.times import Instant, format_instant
from everynode.sandbox import settings
from everynode.sandbox.restarts import ContainerRun

REJECTED = "Pod was rejected: "
"""The start of the status message of a pod that the kubelet did not admit."""


class _ReadinessGate(ApiStruct, frozen=True):
    condition_type: str = ""


class _KubeletPodSpec(ApiStruct, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    readiness_gates: tuple[_ReadinessGate, ...] = ()


class _KubeletPodStatus(ApiStruct, frozen=True):
    conditions: tuple[ApiCondition, ...] = ()


class _KubeletPod(ApiStruct, frozen=True):
    spec: _KubeletPodSpec = _KubeletPodSpec()
    status: _KubeletPodStatus = _KubeletPodStatus()


class BoundPod(Pod, frozen=True, kw_only=True):
    """A pod that is bound to a node, with the extra fields that only its kubelet reads."""

    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...]
    gates_open: bool
    """Whether all its readiness gates are true."""


_decode_kubelet_pod = msgspec.json.Decoder(_KubeletPod).decode


def _read(encoded: Encoded) -> BoundPod:
    details = _decode_kubelet_pod(encoded)
    true_conditions = {
        condition.type for condition in details.status.conditions if condition.status == "True"
    }
    return BoundPod(
        **msgspec.structs.asdict(POD.read(encoded)),
        containers=details.spec.containers,
        init_containers=details.spec.init_containers,
        gates_open=all(gate.condition_type in true_conditions for gate in details.spec.readiness_gates),
    )


BOUND_POD = Kind("Pod", "v1", "pods", True, _read, field_selector="spec.nodeName!=")


class Stage(NamedTuple):
    """The part of a pod's status that the simulation chooses: its phase, readiness and waiting reason."""

    phase: str
    ready: bool = False
    waiting: str = ""
    """The reason that a container gives for not running."""


READY = Stage("Running", ready=True)
UNREADY = Stage("Running")
SUCCEEDED = Stage("Succeeded")
FAILED = Stage("Failed")
_PULL_ERROR = Stage("Pending", waiting="ImagePullBackOff")
_CRASH_LOOP = Stage("Running", waiting="CrashLoopBackOff")
_CRASHED = Stage("Running", waiting="Error")
# The first text that is found in any container's image decides the stage of the whole pod.
_STAGE_BY_IMAGE_TEXT = {
    settings.PULL_ERROR: _PULL_ERROR,
    settings.CRASH_LOOP: _CRASH_LOOP,
    settings.ENDS_FAILED: FAILED,
    settings.ENDS_SUCCEEDED: SUCCEEDED,
    settings.NEVER_READY: UNREADY,
}


def _stage_for_images(images: Collection[str]) -> Stage:
    return next(
        (stage for text, stage in _STAGE_BY_IMAGE_TEXT.items() if any(text in image for image in images)),
        READY,
    )


def runs_between_crashes(pod: BoundPod) -> bool:
    """Return whether a pod is in a crash loop that includes restarts, and not only one lasting back-off."""
    return (
        settings.CRASH_AFTER in pod.annotations and _stage_for_images(pod.requirements.images) == _CRASH_LOOP
    )


def desired_stage(pod: BoundPod, delay_over: bool, run: ContainerRun | None) -> Stage:
    """Return the stage that an admitted pod should be in. It is not Ready until its delay is over.

    `run` is given for a pod that runs between its crashes.
    """
    if run and run.finished is not None:
        return _CRASH_LOOP if run.backing_off else _CRASHED
    image_stage = READY if run else _stage_for_images(pod.requirements.images)
    if image_stage.waiting:
        return image_stage
    return image_stage if delay_over and (pod.gates_open or not image_stage.ready) else UNREADY


def reported_stage(pod: Pod) -> Stage:
    """Return the stage that a pod's status shows now."""
    return Stage(pod.phase, pod.ready, pod.container_failure.reason if pod.container_failure else "")


def rejection(
    requirements: PodRequirements, running: Collection[PodRequirements], allocatable: Resources
) -> Json | None:
    """Return the Failed status for a pod that does not fit beside the running pods, or None if it fits."""
    used = total(each.requests for each in running)
    # A real kubelet also ignores requests for extended resources that its node does not have.
    known = sorted(requirements.requests.keys() & allocatable.keys(), key=lambda name: (name != PODS, name))
    for resource in known:
        wanted, taken, capacity = (
            requirements.requests[resource],
            used.get(resource, 0),
            allocatable[resource],
        )
        if wanted and wanted + taken > capacity:
            amounts = f"{resource}, requested: {wanted}, used: {taken}, capacity: {capacity}"
            return _rejected(f"OutOf{resource}", f"Node didn't have enough resource: {amounts}")
    if requirements.ports and clashing_ports(
        requirements.ports, [port for each in running for port in each.ports]
    ):
        cause = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports"
        return _rejected("NodePorts", cause)
    return None


def _rejected(reason: str, cause: str) -> Json:
    return {"phase": "Failed", "reason": reason, "message": REJECTED + cause}


def unreachable_status(now: Instant) -> Json:
    """Return the status patch for a pod whose node has died. Only its Ready condition changes."""
    return {"conditions": [_condition("Ready", False, now)]}


def status(pod: BoundPod, stage: Stage, address: str, run: ContainerRun | None, now: Instant) -> Json:
    """Return the status of an admitted pod in this stage, for a strategic merge patch."""
    started = now if pod.started is None else pod.started
    inits = [_container_status(each, stage, run, started, now, init=True) for each in pod.init_containers]
    mains = [_container_status(each, stage, run, started, now, init=False) for each in pod.containers]
    ended = {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(stage.phase)
    reason = ended or "ContainersNotReady"
    return {
        "phase": stage.phase,
        "startTime": format_instant(started),
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [
            _condition("PodScheduled", True, pod.bound_at or started),
            _condition("PodReadyToStartContainers", not ended, started),
            _condition("Initialized", True, started),
            _condition("ContainersReady", stage.ready, now, reason),
            _condition("Ready", stage.ready, now, reason),
        ],
        "initContainerStatuses": inits or None,
        "containerStatuses": mains,
    }


def _condition(type_: str, is_true: bool, since: Instant, reason: str | None = None) -> Json:
    return {
        "type": type_,
        "status": str(is_true),
        "reason": None if is_true else reason,
        "lastTransitionTime": format_instant(since),
    }


def _container_status(
    container: Container, stage: Stage, run: ContainerRun | None, started: Instant, now: Instant, init: bool
) -> Json:
    """Return the status of one container of a pod that is in this stage."""
    image_stage = _stage_for_images([container.image])
    common = {"name": container.name, "image": container.image, "imageID": "", "restartCount": 0}
    stopped = {**common, "ready": False, "started": False}
    if stage == image_stage == _PULL_ERROR:
        message = f'Back-off pulling image "{container.image}"'
        return {**stopped, "state": {"waiting": {"reason": stage.waiting, "message": message}}}
    if stage in (SUCCEEDED, FAILED):
        return {**stopped, "state": _exited(int(stage == image_stage == FAILED), started, now)}
    running = {**common, "ready": stage.ready, "started": True}
    if image_stage == _CRASH_LOOP and (run or stage == _CRASH_LOOP):
        run = run or ContainerRun(started, now, backing_off=True, restarts=1)
        return running | _restart_fields(container, run)
    if init and not container.is_sidecar:
        return {**stopped, "ready": True, "state": _exited(0, started, started)}
    return {**running, "state": {"running": {"startedAt": format_instant(started)}}}


def _restart_fields(container: Container, run: ContainerRun) -> Json:
    """Return the fields of a container's status that show its crashes and restarts."""
    fields = {"restartCount": run.restarts, "lastState": _exited(1, *run.previous) if run.previous else {}}
    if run.finished is None:
        return {**fields, "state": {"running": {"startedAt": format_instant(run.started)}}}
    fields |= {"ready": False, "started": False}
    crash = _exited(1, run.started, run.finished)
    if not run.backing_off:
        return {**fields, "state": crash}
    message = f"back-off {run.backoff:g}s restarting failed container={container.name}"
    return {
        **fields,
        "state": {"waiting": {"reason": _CRASH_LOOP.waiting, "message": message}},
        "lastState": crash,
    }


def _exited(code: int, started: Instant, finished: Instant) -> Json:
    times = {"startedAt": format_instant(started), "finishedAt": format_instant(finished)}
    return {"terminated": {"exitCode": code, "reason": "Error" if code else "Completed", **times}}


def needs_final_delete(pod: BoundPod) -> bool:
    """Return whether a stopped pod needs a delete without a grace period, and does not just await finalizers.

    The API server first stores the zero grace period, and then removes the pod. If it dies in between, the
    pod stays until the delete is sent again.
    """
    return pod.deleted is None or bool(pod.grace_period) or not pod.finalizers
