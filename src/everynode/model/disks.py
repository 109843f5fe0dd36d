"""Inline disks: the volumes that a pod names directly in its spec, without a PersistentVolumeClaim."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import field

from everynode.model.records import ApiStruct

EBS = "ebs.csi.aws.com"
GCE_PD = "pd.csi.storage.gke.io"
AZURE_DISK = "disk.csi.azure.com"
CINDER = "cinder.csi.openstack.org"


class Disk(NamedTuple):
    """A disk that a pod's inline volume attaches to its node."""

    driver: str
    """The CSI driver that attaches it, or else its protocol."""
    name: str
    exclusive: bool
    """Whether other pods on the same node are barred from mounting it."""


def clashing_disks(wanted: Collection[Disk], mounted: Iterable[Disk]) -> bool:
    """Return whether a wanted disk is already mounted on the node, and either use is exclusive."""
    return any(
        one[:2] == other[:2] and (one.exclusive or other.exclusive) for other in mounted for one in wanted
    )


class _DiskSource(ApiStruct, frozen=True):
    """The fields of all the inline disk sources together."""

    read_only: bool = False
    volume_id: str = field(default="", name="volumeID")
    pd_name: str = ""
    disk_name: str = ""
    iqn: str = ""
    monitors: tuple[str, ...] = ()
    pool: str = "rbd"
    image: str = ""


class DiskSources(ApiStruct, frozen=True):
    """The inline disk sources of a pod's volume. At most one is set."""

    aws_elastic_block_store: _DiskSource | None = None
    gce_persistent_disk: _DiskSource | None = None
    azure_disk: _DiskSource | None = None
    cinder: _DiskSource | None = None
    iscsi: _DiskSource | None = None
    rbd: _DiskSource | None = None

    def disks(self) -> tuple[Disk, ...]:
        """Return the disks that this volume attaches, or nothing if it is of another type."""
        if source := self.aws_elastic_block_store:
            return (Disk(EBS, source.volume_id, True),)
        if source := self.gce_persistent_disk:
            return (Disk(GCE_PD, source.pd_name, not source.read_only),)
        if source := self.azure_disk:
            return (Disk(AZURE_DISK, source.disk_name, False),)
        if source := self.cinder:
            return (Disk(CINDER, source.volume_id, False),)
        if source := self.iscsi:
            return (Disk("iscsi", source.iqn, not source.read_only),)
        if source := self.rbd:
            # Two RBD volumes are in the same Ceph cluster if they have any monitor in common.
            names = (f"{monitor}/{source.pool}/{source.image}" for monitor in source.monitors)
            return tuple(Disk("rbd", name, not source.read_only) for name in names)
        return ()
