"""What a kubelet reports about a pod's containers, reduced to the facts that `Pod` keeps."""

from datetime import datetime
from typing import NamedTuple

from everynode.model.podspec import NO_RESOURCE_REQUIREMENTS, Container, PodSpec, ResourceRequirements
from everynode.model.quantities import MEMORY, Quantity
from everynode.model.records import ApiStruct
from everynode.model.times import Instant, instant


class _StateDetails(ApiStruct, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _Running(ApiStruct, frozen=True):
    started_at: datetime | None = None


class _ContainerState(ApiStruct, frozen=True):
    waiting: _StateDetails | None = None
    running: _Running | None = None
    terminated: _StateDetails | None = None


class ContainerStatus(ApiStruct, frozen=True):
    name: str = ""
    restart_count: int = 0
    state: _ContainerState = _ContainerState()
    last_state: _ContainerState = _ContainerState()
    resources: ResourceRequirements = NO_RESOURCE_REQUIREMENTS
    allocated_resources: dict[str, Quantity] | None = None


class ContainerFailure(NamedTuple):
    """Why a container is not running: the reason and message that the kubelet reports."""

    container: str
    reason: str
    message: str


class Restart(NamedTuple):
    """The latest restart of one container."""

    container: str
    restarts: int
    reason: str
    """Why its previous run ended, such as `OOMKilled`. Empty if the kubelet no longer knows."""
    exit_code: int
    ran_for: float | None
    """The length of its previous run in seconds, if that is known."""
    running_since: Instant | None
    """When its current run began, or None if it is not running."""
    memory_limit: str


class Startup(NamedTuple):
    """How far the containers of a pod that is not Ready have come."""

    init_container: str
    """The init container that has yet to finish, or empty."""
    running_since: Instant | None
    """When a container last started, or None if none is running."""
    probe_allowance: int
    """The seconds that a running container's probes allow it before it has to be Ready."""


def first_failure(statuses: tuple[ContainerStatus, ...]) -> ContainerFailure | None:
    """Return why the first failing container is not running, or None if no container is failing."""
    for status in statuses:
        state = status.state
        cause = state.waiting or (
            state.terminated if state.terminated and state.terminated.exit_code else None
        )
        if cause and cause.reason not in ("PodInitializing", "ContainerCreating"):
            return ContainerFailure(status.name, cause.reason, cause.message)
    return None


def latest_restarts(spec: PodSpec, statuses: tuple[ContainerStatus, ...]) -> tuple[Restart, ...]:
    """Return the latest restart of each container that has had one, except for finished init containers."""
    containers = {each.name: each for each in (*spec.init_containers, *spec.containers)}
    finished = {each.name for each in spec.init_containers if not each.is_sidecar} & _succeeded(statuses)
    return tuple(
        _restart(status, containers.get(status.name, Container()))
        for status in statuses
        if status.restart_count and status.name not in finished
    )


def _succeeded(statuses: tuple[ContainerStatus, ...]) -> set[str]:
    return {each.name for each in statuses if each.state.terminated and not each.state.terminated.exit_code}


def _restart(status: ContainerStatus, container: Container) -> Restart:
    ended = status.state.terminated or status.last_state.terminated or _StateDetails()
    began, finished = instant(ended.started_at), instant(ended.finished_at)
    return Restart(
        container=status.name,
        restarts=status.restart_count,
        reason=ended.reason,
        exit_code=ended.exit_code,
        # A container that could not be started at all has the start time 1970-01-01. That makes `began` zero,
        # and it counts as having run for no time.
        ran_for=None if began is None or finished is None else max(0.0, finished - (began or finished)),
        running_since=_running_since(status),
        memory_limit=str(container.resources.limits.get(MEMORY, "")),
    )


def _running_since(status: ContainerStatus) -> Instant | None:
    return instant(status.state.running.started_at) if status.state.running else None


def startup_of(spec: PodSpec, statuses: tuple[ContainerStatus, ...]) -> Startup:
    """Return the progress of a pod that is not Ready."""
    unfinished = {status.name for status in statuses} - _succeeded(statuses)
    pending = (each.name for each in spec.init_containers if not each.is_sidecar and each.name in unfinished)
    running = {status.name: since for status in statuses if (since := _running_since(status)) is not None}
    containers = (each for each in (*spec.init_containers, *spec.containers) if each.name in running)
    return Startup(
        init_container=next(pending, ""),
        running_since=max(running.values(), default=None),
        probe_allowance=max(map(_probe_allowance, containers), default=0),
    )


def _probe_allowance(container: Container) -> int:
    startup, readiness = container.startup_probe, container.readiness_probe
    return max(
        startup.initial_delay_seconds + startup.period_seconds * startup.failure_threshold if startup else 0,
        readiness.initial_delay_seconds if readiness else 0,
    )
