"""Applies a pool's EC2NodeClass to planning: the size of its nodes, their zones, and their drift.

An EC2NodeClass is Karpenter's description of how to launch an instance, and its status lists the subnets,
security groups and images that it selects. The catalog is the provisioner's table of instance types, which
this module narrows and resizes for each class. A node has drifted, and is replaced, once it no longer matches
its class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
from msgspec import structs

from everynode.cache.store import Store
from everynode.controllers.provisioner.core.ec2_spec import Ec2Spec
from everynode.model.catalog import Catalog, InstanceType
from everynode.model.ec2_sizing import ACCELERATOR_COUNT, GPU_COUNT, TENANCY, allocatable_under, region_of
from everynode.model.fingerprints import digest
from everynode.model.karpenter import READY, NodeClaim, NodePool
from everynode.model.node_classes import EC2_NODE_CLASS, ZONE_ID, NodeClass, is_reference_to
from everynode.model.nodes import ZONE
from everynode.model.quantities import CPU, MEMORY
from everynode.model.records import ApiStruct, Labels, find_condition
from everynode.model.selectors import Requirement, all_allow
from everynode.solver.simulated_nodes import ARCH, REGION

LAUNCH_TEMPLATE = "everynode.io/ec2-launch-template"
"""The annotation, in a NodePool's template, that names a launch template for that pool."""
LAUNCH_RECORD = "everynode.io/ec2-launch"
_NODE_CLASS_LABEL = "karpenter.k8s.aws/ec2nodeclass"
_EFA = "vpc.amazonaws.com/efa"
"""A node has this resource only if it is launched with EFA interfaces, which the launcher does not add."""
_COUNT_LABELS = {"nvidia.com/gpu": GPU_COUNT, "aws.amazon.com/neuron": ACCELERATOR_COUNT}
"""For each device, the label by which an alias chooses the image that has its drivers."""
_RECORD_VERSION = 1


class LaunchRecord(ApiStruct, frozen=True):
    """What a NodeClaim's instance got from its EC2NodeClass. It is stored in `LAUNCH_RECORD`."""

    version: int
    spec_hash: str
    image: str
    subnet: str
    security_groups: tuple[str, ...]


def launch_record(spec_hash: str, image: str, subnet: str, security_groups: Sequence[str]) -> Labels:
    """Return the annotation that records a launch on its NodeClaim."""
    record = LaunchRecord(_RECORD_VERSION, spec_hash, image, subnet, tuple(sorted(security_groups)))
    return {LAUNCH_RECORD: msgspec.json.encode(record).decode()}


def spec_hash(node_class: NodeClass) -> str:
    """Return the stored hash of the spec's fields that the launcher uses.

    Selectors are left out, because drift compares what they select.
    """
    hashed = {name for name in Ec2Spec.__struct_encode_fields__ if not name.endswith("SelectorTerms")}
    return digest({name: value for name, value in node_class.spec.items() if name in hashed})


def image_for(node_class: NodeClass, labels: Labels) -> str:
    """Return the ID of the first image that boots on a node with these labels, or an empty string."""
    labels = {ARCH: "amd64", **labels}
    return next((ami.id for ami in node_class.selected.amis if all_allow(ami.requirements, labels)), "")


class NodeClasses:
    """The EC2NodeClasses in the cache. Unless it is `enabled`, no pool or claim has one."""

    def __init__(self, cluster: Store, catalog: Catalog, enabled: bool) -> None:
        self.enabled = enabled
        self._classes, self._catalog = cluster.table(EC2_NODE_CLASS), catalog
        self._catalogs: dict[tuple[str, bool], tuple[NodeClass, Catalog]] = {}

    def name_for(self, owner: NodePool | NodeClaim) -> str:
        """Return the name of the EC2NodeClass that the pool or claim launches from, or an empty string."""
        annotations = owner.node_annotations if isinstance(owner, NodePool) else owner.annotations
        if (
            self.enabled
            and LAUNCH_TEMPLATE not in annotations
            and is_reference_to(owner.node_class, EC2_NODE_CLASS)
        ):
            return owner.node_class.get("name", "")
        return ""

    def of(self, owner: NodePool | NodeClaim) -> NodeClass | None:
        return self._classes.get(self.name_for(owner))

    def obstacle(self, owner: NodePool | NodeClaim) -> str:
        """Return why nothing can be launched from the node class of a pool or claim, or an empty string."""
        name, node_class = self.name_for(owner), self.of(owner)
        if node_class is None or node_class.deleted is not None:
            return name and f"EC2NodeClass {name} does not exist"
        ready = find_condition(node_class.conditions, READY)
        if ready is None or not node_class.status_is_current:
            return f"EC2NodeClass {name} has not been resolved yet"
        return "" if ready.holds else f"EC2NodeClass {name} is not Ready: {ready.message}"

    def limit(self, pool: NodePool, template_zones: Sequence[str]) -> NodePool:
        """Return the pool, limited to the zones that have a subnet, and with its node class's obstacle.

        `template_zones` are the zones of the default launch template, if it limits them.
        """
        zones = () if LAUNCH_TEMPLATE in pool.node_annotations else tuple(template_zones)
        if node_class := self.of(pool):
            zones = tuple(sorted(node_class.zone_ids))
        in_subnets = (Requirement(ZONE, "In", zones),) if zones else ()
        return structs.replace(
            pool, requirements=(*pool.requirements, *in_subnets), obstacle=self.obstacle(pool)
        )

    def catalog_for(self, owner: NodePool | NodeClaim) -> Catalog:
        """Return the instance types that the node class has an image for, sized by its settings."""
        node_class = self.of(owner)
        if node_class is None or not node_class.selected.amis:
            return self._catalog
        by_zone = any(each.key == ZONE_ID for each in owner.requirements)
        known = self._catalogs.get((node_class.name, by_zone))
        if known is None or known[0] is not node_class:
            catalog = Catalog(_rows(node_class, self._catalog, by_zone), self._catalog.source)
            known = self._catalogs[node_class.name, by_zone] = node_class, catalog
        return known[1]

    def has_old_spec(self, claim: NodeClaim) -> bool:
        """Return whether the claim was launched from an earlier spec of its node class."""
        node_class, record = self.of(claim), _record_of(claim)
        return node_class is not None and record is not None and record.spec_hash != spec_hash(node_class)

    def drift(self, claim: NodeClaim) -> str:
        """Return how the claim's instance differs from its node class, or an empty string.

        Nothing drifts from a class that is not Ready, because no replacement could be launched from it.
        """
        node_class, record = self.of(claim), _record_of(claim)
        if node_class is None or record is None or self.obstacle(claim):
            return ""
        name, selected = f"EC2NodeClass {node_class.name}", node_class.selected
        if self.has_old_spec(claim):
            return f"{name} has changed"
        if (image := image_for(node_class, claim.labels)) and image != record.image:
            return f"{name} now selects the image {image}, not {record.image}"
        if all(subnet.id != record.subnet for subnet in selected.subnets):
            return f"{name} no longer selects the subnet {record.subnet}"
        if {group.id for group in selected.security_groups} != set(record.security_groups):
            return f"{name} now selects other security groups"
        return ""


def _record_of(claim: NodeClaim) -> LaunchRecord | None:
    try:
        record = msgspec.json.decode(claim.annotations.get(LAUNCH_RECORD, ""), type=LaunchRecord)
    except msgspec.MsgspecError:
        return None
    return record if record.version == _RECORD_VERSION else None


def _rows(node_class: NodeClass, catalog: Catalog, by_zone: bool) -> Iterator[InstanceType]:
    """Yield the catalog's instance types as this node class launches them, once per zone if `by_zone`."""
    zones = [{ZONE: zone, ZONE_ID: zone_id} for zone, zone_id in sorted(node_class.zone_ids.items())]
    common = {_NODE_CLASS_LABEL: node_class.name, TENANCY: "default"}
    if region := max(map(region_of, node_class.zone_ids), default=""):
        common[REGION] = region
    for listed in catalog.types:
        # A catalog that was written by hand may give a device only as a resource.
        counts = {
            key: str(n) for device, key in _COUNT_LABELS.items() if (n := listed.allocatable.get(device))
        }
        own_labels = {**counts, **listed.labels}
        if not image_for(node_class, own_labels):
            continue
        allocatable = dict(allocatable_under(node_class.sizing, listed))
        allocatable.pop(_EFA, None)
        capacity = {**allocatable, **{name: listed.capacity[name] for name in (CPU, MEMORY)}}
        for place in zones if by_zone else [{}]:
            if all(listed.labels.get(key, value) == value for key, value in place.items()):
                labels = {**own_labels, **place, **common}
                yield replace(listed, allocatable=allocatable, labels=labels, stated_capacity=capacity)
