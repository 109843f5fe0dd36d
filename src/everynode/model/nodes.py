"""Nodes."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Raw, field

from everynode.model.interning import shared
from everynode.model.quantities import Quantity, Resources, parse_resources
from everynode.model.records import ApiCondition, ApiMeta, ApiStruct, Condition, Kind, Object, reader
from everynode.model.taints import Taint
from everynode.model.times import Instant, instant

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
OS = "kubernetes.io/os"
POOL_LABELS = (
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "agentpool",
    "kops.k8s.io/instancegroup",
)
"""The labels with which autoscalers and clouds name a node's pool."""
ACCELERATORS_READY = "AcceleratedHardwareReady"
_HEALTH_CONDITIONS = frozenset(
    {ACCELERATORS_READY, "ContainerRuntimeReady", "KernelReady", "NetworkingReady", "StorageReady"}
)
"""The conditions that the EKS node monitoring agent writes, and that Karpenter's node repair reads."""


class Node(Object, frozen=True, kw_only=True):
    allocatable: Resources
    capacity: Resources
    taints: tuple[Taint, ...]
    cordoned: bool
    cordoned_by: frozenset[str] = frozenset()
    """The field managers of `spec.unschedulable`. Empty if the object has no managedFields."""
    labelled: Mapping[str, Instant] = {}
    """For each label, when its field manager last wrote to the node. The label is at least that old."""
    provider_id: str
    readiness: Condition | None
    """The Ready condition."""
    failed_checks: tuple[Condition, ...] = ()
    """The node monitoring agent's conditions that are False."""
    heartbeat: Instant | None
    """The lastHeartbeatTime of the Ready condition."""
    images: Mapping[str, int]
    """The size in bytes of each image on the node, under each of the image's names."""

    @property
    def ready(self) -> bool:
        return self.readiness is not None and self.readiness.holds

    @property
    def virtual(self) -> bool:
        """Whether this is a Fargate or virtual-kubelet node. Such a node can never run a DaemonSet's pod."""
        return (
            self.labels.get("eks.amazonaws.com/compute-type") == "fargate"
            or self.labels.get("type") == "virtual-kubelet"
            or any(taint.key == "virtual-kubelet.io/provider" for taint in self.taints)
        )

    def admits_like(self, other: "Node") -> bool:
        """Return whether two versions of a node accept the same pods, as when only its heartbeat changed."""
        return (
            self.labels == other.labels
            and self.taints == other.taints
            and self.cordoned == other.cordoned
            and self.allocatable == other.allocatable
        )


class _NodeSpec(ApiStruct, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    provider_id: str = field(default="", name="providerID")


class _Image(ApiStruct, frozen=True):
    names: tuple[str, ...] | None = None
    size_bytes: int = 0


class _Condition(ApiCondition, frozen=True):
    last_heartbeat_time: datetime | None = None


class _NodeStatus(ApiStruct, frozen=True):
    allocatable: dict[str, Quantity] = {}
    capacity: dict[str, Quantity] = {}
    conditions: tuple[_Condition, ...] = ()
    images: tuple[_Image, ...] = ()


class _ManagedMeta(ApiStruct, frozen=True):
    labels: dict[str, Raw] = field(default={}, name="f:labels")


class _NodeManagedFields(ApiStruct, frozen=True):
    metadata: _ManagedMeta = field(default=_ManagedMeta(), name="f:metadata")
    spec: dict[str, Raw] = field(default={}, name="f:spec")


class _NodeManager(ApiStruct, frozen=True):
    manager: str = ""
    time: datetime | None = None
    fields_v1: _NodeManagedFields = _NodeManagedFields()


class _Meta(ApiMeta, frozen=True):
    managed_fields: tuple[_NodeManager, ...] | None = None


class _Node(ApiStruct, frozen=True):
    metadata: _Meta = _Meta()
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


def _cordoned_by(api: _Node) -> frozenset[str]:
    managers = (api.metadata.managed_fields or ()) if api.spec.unschedulable else ()
    return frozenset(each.manager for each in managers if "f:unschedulable" in each.fields_v1.spec)


def _labelled(api: _Node) -> dict[str, Instant]:
    written: dict[str, Instant] = {}
    for manager in api.metadata.managed_fields or ():
        if (when := instant(manager.time)) is not None:
            for key in (shared(name[2:]) for name in manager.fields_v1.metadata.labels if name != "."):
                written[key] = min(when, written.get(key, when))
    return written


def _build(api: _Node) -> Node:
    status = api.status
    ready = next((condition for condition in status.conditions if condition.type == "Ready"), None)
    return Node(
        **api.metadata.common(),
        allocatable=parse_resources(status.allocatable or status.capacity),
        capacity=parse_resources(status.capacity),
        taints=api.spec.taints,
        cordoned=api.spec.unschedulable,
        cordoned_by=_cordoned_by(api),
        labelled=_labelled(api),
        provider_id=api.spec.provider_id,
        readiness=ready.record() if ready else None,
        failed_checks=tuple(
            each.record()
            for each in status.conditions
            if each.status == "False" and each.type in _HEALTH_CONDITIONS
        ),
        heartbeat=instant(ready.last_heartbeat_time) if ready else None,
        images={shared(name): image.size_bytes for image in status.images for name in image.names or ()},
    )


NODE = Kind("Node", "v1", "nodes", False, reader(_Node, _build))


def pool_of(node: Node) -> str:
    """Return the name of the node's pool, or else its instance type, or else an empty string."""
    return next((node.labels[label] for label in (*POOL_LABELS, INSTANCE_TYPE) if label in node.labels), "")
