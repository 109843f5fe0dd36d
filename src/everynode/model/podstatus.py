"""A pod's status as the API writes it, and the requests that count while the pod is resized in place."""

from datetime import datetime

import msgspec
from msgspec.structs import replace

from everynode.model.container_statuses import ContainerStatus
from everynode.model.podspec import Container, PodSpec, ResourceRequirements
from everynode.model.quantities import Quantity, format_resources, larger, parse_resources
from everynode.model.records import ApiCondition, ApiStruct


class _RequestMapping(ApiStruct, frozen=True):
    resource_name: str = ""


class _ExtendedResourceClaim(ApiStruct, frozen=True):
    request_mappings: tuple[_RequestMapping, ...] = ()


class PodStatus(ApiStruct, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    start_time: datetime | None = None
    conditions: tuple[ApiCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    extended_resource_claim_status: _ExtendedResourceClaim | None = None
    # A newer kubelet reports these two for every pod. They are decoded only for one with pod-level requests.
    resources: msgspec.Raw = msgspec.Raw(b"null")
    allocated_resources: msgspec.Raw = msgspec.Raw(b"null")


def as_resized(spec: PodSpec, status: PodStatus, infeasible: bool) -> PodSpec:
    """Return the spec with the requests that the scheduler counts, given what the kubelet reports."""
    if spec.resources.requests:
        spec = _with_resized_pod(spec, status, infeasible)
    return _with_resized_containers(
        spec, status.init_container_statuses + status.container_statuses, infeasible
    )


def _is_resizing(container: Container, status: ContainerStatus | None) -> bool:
    """Return whether the requests that the kubelet reports for a container differ from those in its spec."""
    wanted = container.resources.requests
    return status is not None and not (
        status.resources.requests == wanted == (status.allocated_resources or wanted)
    )


def _requests_during_resize(
    wanted: dict[str, Quantity],
    actual: dict[str, Quantity],
    allocated: dict[str, Quantity] | None,
    infeasible: bool,
) -> dict[str, Quantity]:
    """Return the requests that the scheduler counts during an in-place resize.

    They are the largest of the desired, actual and allocated requests. The desired ones do not count if the
    kubelet has called the resize infeasible.
    """
    amounts = larger(parse_resources(actual), parse_resources(allocated or {}))
    return {**format_resources(amounts if infeasible else larger(amounts, parse_resources(wanted)))}


def _with_resized_pod(spec: PodSpec, status: PodStatus, infeasible: bool) -> PodSpec:
    """Return the spec with the pod-level requests that count while they are being resized."""
    actual = msgspec.json.decode(status.resources, type=ResourceRequirements | None)
    if actual is None:
        return spec
    allocated = msgspec.json.decode(status.allocated_resources, type=dict[str, Quantity] | None)
    requests = _requests_during_resize(spec.resources.requests, actual.requests, allocated, infeasible)
    return replace(spec, resources=replace(spec.resources, requests=requests))


def _with_resized_containers(
    spec: PodSpec, statuses: tuple[ContainerStatus, ...], infeasible: bool
) -> PodSpec:
    """Return the spec with the container requests that count while they are being resized."""
    reported = {status.name: status for status in statuses if status.resources.requests}

    def resized(container: Container) -> Container:
        status, wanted = reported.get(container.name), container.resources.requests
        if status is None or not _is_resizing(container, status):
            return container
        requests = _requests_during_resize(
            wanted, status.resources.requests, status.allocated_resources, infeasible
        )
        return replace(container, resources=ResourceRequirements(requests))

    return replace(
        spec,
        containers=tuple(map(resized, spec.containers)),
        init_containers=tuple(resized(c) if c.is_sidecar else c for c in spec.init_containers),
    )
