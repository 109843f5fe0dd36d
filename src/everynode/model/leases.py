"""Leases. They show which releases of everynode are running, and whether Karpenter is."""

from datetime import datetime

from everynode.model.records import ApiMeta, ApiStruct, Kind, Object, reader
from everynode.model.times import Instant, instant

GUARD_LEASE_NAME = "everynode-guard"
RELEASE = "everynode.io/release"
"""An annotation on each of our Leases: the name of the release that its holder belongs to."""


class Lease(Object, frozen=True, kw_only=True):
    holder: str
    renewed: Instant
    """The renewTime, or the creation time of a Lease that was never renewed."""
    expires: Instant


class _LeaseSpec(ApiStruct, frozen=True):
    holder_identity: str = ""
    renew_time: datetime | None = None
    lease_duration_seconds: int = 0


class _Lease(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _LeaseSpec = _LeaseSpec()


def _build(api: _Lease) -> Lease:
    renewed = instant(api.spec.renew_time)
    return Lease(
        **api.metadata.common(),
        holder=api.spec.holder_identity,
        renewed=renewed or instant(api.metadata.creation_timestamp) or 0.0,
        expires=(renewed or 0.0) + api.spec.lease_duration_seconds,
    )


def leases_named(name: str) -> Kind[Lease]:
    """Return a kind that lists and watches only the Leases of this name, in every namespace."""
    read = reader(_Lease, _build)
    return Kind("Lease", "coordination.k8s.io/v1", "leases", True, read, f"metadata.name={name}")


GUARD_LEASE = leases_named(GUARD_LEASE_NAME)
KARPENTER_LEASE = leases_named("karpenter-leader-election")
