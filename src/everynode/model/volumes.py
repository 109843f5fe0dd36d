"""PersistentVolumes, their claims, and the storage objects that limit where a volume can be used."""

from collections.abc import Mapping

from everynode.model.disks import AZURE_DISK, CINDER, EBS, GCE_PD
from everynode.model.quantities import Quantity, amount_of
from everynode.model.records import (
    NO_LABELS,
    ApiMeta,
    ApiStruct,
    Json,
    Key,
    Kind,
    Labels,
    Object,
    key_of,
    reader,
)
from everynode.model.selectors import NodeSelector, NodeTerm, Requirement, Selector

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_LEGACY_CLASS = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_STORAGE_API = "storage.k8s.io/v1"
_CSI_MIGRATIONS = {
    "kubernetes.io/aws-ebs": EBS,
    "kubernetes.io/gce-pd": GCE_PD,
    "kubernetes.io/azure-disk": AZURE_DISK,
    "kubernetes.io/cinder": CINDER,
}


def _bytes(quantity: Quantity) -> int:
    return amount_of("storage", quantity)


class VolumeClaim(Object, frozen=True, kw_only=True):
    """A PersistentVolumeClaim."""

    storage_class: str
    volume: str
    """The `spec.volumeName`. It can be set before the binding is complete: see `bound`."""
    bound: bool
    lost: bool
    selected_node: str
    size: int
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str
    selector: Selector | None


class Volume(Object, frozen=True, kw_only=True):
    """A PersistentVolume."""

    storage_class: str
    claim: Key
    """The key of the claim in its claimRef, or empty."""
    claim_uid: str
    available: bool
    size: int
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str
    node_affinity: NodeSelector | None
    driver: str
    """The CSI driver that attaches it, or empty."""
    handle: str


class _Resources(ApiStruct, frozen=True):
    requests: dict[str, Quantity] = {}


class _VolumeReference(ApiStruct, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _Affinity(ApiStruct, frozen=True):
    required: NodeSelector | None = None


class _VolumeSource(ApiStruct, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class _VolumeSpec(ApiStruct, frozen=True):
    """The spec of a PersistentVolumeClaim or of a PersistentVolume."""

    storage_class_name: str | None = None
    access_modes: frozenset[str] = frozenset()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str | None = None
    volume_name: str = ""
    selector: Selector | None = None
    resources: _Resources = _Resources()
    capacity: dict[str, Quantity] = {}
    claim_ref: _VolumeReference = _VolumeReference()
    node_affinity: _Affinity = _Affinity()
    csi: _VolumeSource | None = None
    aws_elastic_block_store: _VolumeSource | None = None
    gce_persistent_disk: _VolumeSource | None = None
    azure_disk: _VolumeSource | None = None
    cinder: _VolumeSource | None = None


class _VolumeStatus(ApiStruct, frozen=True):
    phase: str = ""


class _ClaimOrVolume(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _VolumeSpec = _VolumeSpec()
    status: _VolumeStatus = _VolumeStatus()

    @property
    def storage_class(self) -> str:
        return (self.metadata.annotations or {}).get(_LEGACY_CLASS, self.spec.storage_class_name or "")

    def common(self) -> Json:
        """Return the fields of `Object` without the annotations, which can be large."""
        return {**self.metadata.common(), "annotations": NO_LABELS}


def _build_claim(api: _ClaimOrVolume) -> VolumeClaim:
    spec, annotations = api.spec, api.metadata.annotations or {}
    return VolumeClaim(
        **api.common(),
        storage_class=api.storage_class,
        volume=spec.volume_name,
        bound=bool(spec.volume_name) and _BIND_COMPLETED in annotations,
        lost=api.status.phase == "Lost",
        selected_node=annotations.get(SELECTED_NODE, ""),
        size=_bytes(spec.resources.requests.get("storage", 0)),
        access_modes=spec.access_modes,
        volume_mode=spec.volume_mode,
        attributes_class=spec.volume_attributes_class_name or "",
        selector=spec.selector,
    )


def _build_volume(api: _ClaimOrVolume) -> Volume:
    spec = api.spec
    in_tree = (spec.aws_elastic_block_store, spec.gce_persistent_disk, spec.azure_disk, spec.cinder)
    migrated = [name for name, source in zip(_CSI_MIGRATIONS.values(), in_tree, strict=True) if source]
    source = spec.csi or _VolumeSource(migrated[0] if migrated else "", api.metadata.name)
    return Volume(
        **api.common(),
        storage_class=api.storage_class,
        claim=key_of(spec.claim_ref.namespace, spec.claim_ref.name),
        claim_uid=spec.claim_ref.uid,
        available=api.status.phase == "Available",
        size=_bytes(spec.capacity.get("storage", 0)),
        access_modes=spec.access_modes,
        volume_mode=spec.volume_mode,
        attributes_class=spec.volume_attributes_class_name or "",
        node_affinity=spec.node_affinity.required,
        driver=source.driver,
        handle=source.volume_handle,
    )


VOLUME_CLAIM = Kind(
    "PersistentVolumeClaim", "v1", "persistentvolumeclaims", True, reader(_ClaimOrVolume, _build_claim)
)
VOLUME = Kind("PersistentVolume", "v1", "persistentvolumes", False, reader(_ClaimOrVolume, _build_volume))


class StorageClass(Object, frozen=True, kw_only=True):
    driver: str
    """The driver that provisions its volumes, or empty if they are all created beforehand."""
    waits_for_pod: bool
    """Whether its volumeBindingMode is WaitForFirstConsumer."""
    topologies: NodeSelector | None


class _TopologyLabel(ApiStruct, frozen=True):
    key: str = ""
    values: tuple[str, ...] = ()


class _Topology(ApiStruct, frozen=True):
    match_label_expressions: tuple[_TopologyLabel, ...] = ()


class _StorageClass(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_Topology, ...] | None = None


def _build_class(api: _StorageClass) -> StorageClass:
    terms = tuple(
        NodeTerm(tuple(Requirement(label.key, "In", label.values) for label in each.match_label_expressions))
        for each in api.allowed_topologies or ()
    )
    provisioner = api.provisioner
    return StorageClass(
        **api.metadata.common(),
        driver="" if provisioner == _NO_PROVISIONER else _CSI_MIGRATIONS.get(provisioner, provisioner),
        waits_for_pod=api.volume_binding_mode == "WaitForFirstConsumer",
        topologies=NodeSelector(terms) if terms else None,
    )


STORAGE_CLASS = Kind(
    "StorageClass", _STORAGE_API, "storageclasses", False, reader(_StorageClass, _build_class)
)


class CsiNode(Object, frozen=True, kw_only=True):
    limits: Mapping[str, int]
    """The most volumes that each driver can attach to the node, for drivers that have a limit."""


class CsiDriver(Object, frozen=True, kw_only=True):
    reports_capacity: bool


class _Allocatable(ApiStruct, frozen=True):
    count: int | None = None


class _NodeDriver(ApiStruct, frozen=True):
    name: str = ""
    allocatable: _Allocatable = _Allocatable()


class _CsiSpec(ApiStruct, frozen=True):
    drivers: tuple[_NodeDriver, ...] | None = None
    storage_capacity: bool = False


class _Csi(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _CsiSpec = _CsiSpec()


def _build_csi_node(api: _Csi) -> CsiNode:
    counts = {driver.name: driver.allocatable.count for driver in api.spec.drivers or ()}
    return CsiNode(**api.metadata.common(), limits={name: n for name, n in counts.items() if n is not None})


def _build_csi_driver(api: _Csi) -> CsiDriver:
    return CsiDriver(**api.metadata.common(), reports_capacity=api.spec.storage_capacity)


CSI_NODE = Kind("CSINode", _STORAGE_API, "csinodes", False, reader(_Csi, _build_csi_node))
CSI_DRIVER = Kind("CSIDriver", _STORAGE_API, "csidrivers", False, reader(_Csi, _build_csi_driver))


class StorageCapacity(Object, frozen=True, kw_only=True):
    storage_class: str
    nodes: Selector | None
    largest: int
    """The size in bytes of the largest volume that can be provisioned now."""

    def reaches(self, node_labels: Labels) -> bool:
        """Return whether a node with these labels can use this storage."""
        return self.nodes is not None and self.nodes.matches(node_labels)


class _Capacity(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    storage_class_name: str = ""
    node_topology: Selector | None = None
    capacity: Quantity = 0
    maximum_volume_size: Quantity | None = None


def _build_capacity(api: _Capacity) -> StorageCapacity:
    return StorageCapacity(
        **api.metadata.common(),
        storage_class=api.storage_class_name,
        nodes=api.node_topology,
        largest=_bytes(api.capacity if api.maximum_volume_size is None else api.maximum_volume_size),
    )


STORAGE_CAPACITY = Kind(
    "CSIStorageCapacity", _STORAGE_API, "csistoragecapacities", True, reader(_Capacity, _build_capacity)
)


class VolumeAttachment(Object, frozen=True, kw_only=True):
    node: str
    volume: str


class _AttachedSource(ApiStruct, frozen=True):
    persistent_volume_name: str = ""


class _AttachmentSpec(ApiStruct, frozen=True):
    node_name: str = ""
    source: _AttachedSource = _AttachedSource()


class _Attachment(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _AttachmentSpec = _AttachmentSpec()


def _build_attachment(api: _Attachment) -> VolumeAttachment:
    spec = api.spec
    return VolumeAttachment(
        **api.metadata.common(), node=spec.node_name, volume=spec.source.persistent_volume_name
    )


VOLUME_ATTACHMENT = Kind(
    "VolumeAttachment", _STORAGE_API, "volumeattachments", False, reader(_Attachment, _build_attachment)
)

VOLUME_KINDS = (
    VOLUME_CLAIM,
    VOLUME,
    STORAGE_CLASS,
    CSI_NODE,
    CSI_DRIVER,
    STORAGE_CAPACITY,
    VOLUME_ATTACHMENT,
)
