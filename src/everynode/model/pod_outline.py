# mypy: disable-error-code="assignment"
"""Speeds up the decoding of pods: the fields that a workload's replicas share are decoded only once.

A pod is first read as an *outline*, in which larger values, such as its labels and its containers' resources,
are left as raw JSON. That JSON is looked up in the bounded caches here, and is decoded only if it is new.
"""

from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from everynode.model.container_statuses import ContainerStatus
from everynode.model.pod_requirements import PodRequirements, requirements_of, shared_fields
from everynode.model.podspec import Container, PodSpec
from everynode.model.podstatus import PodStatus, as_resized
from everynode.model.records import NO_LABELS, ApiMeta, ApiStruct, Encoded, Labels, Owner, controller_in

MAX_SHARED_SPECS = 4096
_NULL = Raw(b"null")


class _MetaOutline(ApiMeta, frozen=True):
    labels: Raw = _NULL
    annotations: Raw = _NULL
    owner_references: Raw = _NULL


class _ContainerOutline(Container, frozen=True):
    resources: Raw = Raw()
    ports: Raw = Raw()
    startup_probe: Raw = Raw()
    readiness_probe: Raw = Raw()


class SpecOutline(PodSpec, frozen=True):
    containers: tuple[_ContainerOutline, ...] = ()
    init_containers: tuple[_ContainerOutline, ...] = ()
    topology_spread_constraints: Raw = Raw()


class _ContainerStatusOutline(ContainerStatus, frozen=True):
    resources: Raw = Raw(b"{}")
    allocated_resources: Raw = _NULL


class _StatusOutline(PodStatus, frozen=True):
    container_statuses: tuple[_ContainerStatusOutline, ...] = ()
    init_container_statuses: tuple[_ContainerStatusOutline, ...] = ()


class _PodOutline(ApiStruct, frozen=True):
    metadata: _MetaOutline = _MetaOutline()
    spec: SpecOutline = SpecOutline()
    status: _StatusOutline = _StatusOutline()


class _FullPod(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


decode_outline = msgspec.json.Decoder(_PodOutline).decode
decode_in_full = msgspec.json.Decoder(_FullPod).decode
decode_strings = msgspec.json.Decoder(dict[str, str] | None).decode
_decode_owners = msgspec.json.Decoder(tuple[Owner, ...] | None).decode


@lru_cache(maxsize=4096)
def labels_from(encoded: bytes) -> Labels:
    """Return the labels in this JSON. Callers must not change them."""
    return decode_strings(encoded) or NO_LABELS


@lru_cache(maxsize=4096)
def controller_from(encoded: bytes) -> Owner | None:
    """Return the controlling owner in the JSON of `ownerReferences`."""
    return controller_in(_decode_owners(encoded))


class SharedSpec(NamedTuple):
    """What the replicas of a workload have in common."""

    requirements: PodRequirements
    containers: PodSpec
    """A spec that has only the containers and the init containers, as they are written."""


_cache: dict[bytes, SharedSpec] = {}
_key_of = msgspec.msgpack.Encoder().encode


def shared_spec(pod: Encoded, spec: SpecOutline, status: _StatusOutline, infeasible: bool) -> SharedSpec:
    """Return the requirements and containers of a pod, given its JSON and the outlines read from it.

    `infeasible` says that the kubelet has refused to resize the pod.
    """
    claim = status.extended_resource_claim_status
    key = _key_of(
        (
            shared_fields(spec),
            [
                (each.name, each.resources, each.allocated_resources)
                for each in status.init_container_statuses + status.container_statuses
            ],
            status.resources,
            status.allocated_resources,
            claim,
            infeasible,
        )
    )
    shared = _cache.get(key)
    if shared is None:
        full = decode_in_full(pod)
        containers = PodSpec(containers=full.spec.containers, init_containers=full.spec.init_containers)
        # The caller may have taken a DaemonSet pod's node out of the outline's affinity.
        resized = as_resized(replace(full.spec, affinity=spec.affinity), full.status, infeasible)
        claimed = tuple(each.resource_name for each in claim.request_mappings) if claim else ()
        if len(_cache) >= MAX_SHARED_SPECS:
            _cache.clear()
        shared = _cache[key] = SharedSpec(requirements_of(resized, claimed), containers)
    return shared
