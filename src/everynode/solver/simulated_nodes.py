"""Builds Node objects for nodes that do not exist yet, so that the scheduling filters can judge them."""

import msgspec
from msgspec.structs import replace

from everynode.model.catalog import Catalog, InstanceType
from everynode.model.karpenter import LIFECYCLE_LABELS, NodeClaim, NodePool
from everynode.model.nodes import HOSTNAME, INSTANCE_TYPE, OS, ZONE, Node
from everynode.model.pods import POD, Pod
from everynode.model.quantities import Resources
from everynode.model.records import ApiMeta, Json, Labels
from everynode.model.taints import Taint
from everynode.placement.daemons import Daemon

ARCH = "kubernetes.io/arch"
REGION = "topology.kubernetes.io/region"
OLDER_NAMES = {
    "beta.kubernetes.io/os": OS,
    "beta.kubernetes.io/arch": ARCH,
    "beta.kubernetes.io/instance-type": INSTANCE_TYPE,
    "failure-domain.beta.kubernetes.io/zone": ZONE,
    "failure-domain.beta.kubernetes.io/region": REGION,
    "topology.ebs.csi.eks.amazonaws.com/zone": ZONE,
    "topology.ebs.csi.aws.com/zone": ZONE,
}
"""Older label keys, each with its current key. Nodes still get them, and manifests still select them."""

_RECORD = ApiMeta().common()


def simulated_node(name: str, labels: Labels, taints: tuple[Taint, ...], allocatable: Resources) -> Node:
    """Return a Node with these labels, plus its hostname and the older names of its labels."""
    older = {old: labels[new] for old, new in OLDER_NAMES.items() if new in labels}
    record: Json = {**_RECORD, "name": name, "labels": {**older, **labels, HOSTNAME: name}}
    return Node(
        **record,
        allocatable=allocatable,
        capacity=allocatable,
        taints=taints,
        cordoned=False,
        provider_id="",
        readiness=None,
        heartbeat=None,
        images={},
    )


def simulated_daemon_pod(daemon: Daemon) -> Pod:
    """Return a pod of the DaemonSet that is on no node, for affinity and spread terms to select."""
    daemonset = daemon.daemonset
    metadata = {"namespace": daemonset.namespace, "name": daemonset.name, "labels": daemonset.template.labels}
    return replace(POD.decode(msgspec.json.encode({"metadata": metadata})), requirements=daemon.requirements)


def real_allocatable(pool: NodePool, listed: InstanceType) -> Resources:
    """Return the allocatable of an instance type. Values seen on the pool's nodes override the catalog."""
    observed = pool.observations.allocatable.get(listed.name)
    return {**listed.allocatable, **observed} if observed else listed.allocatable


def claimed_node(claim: NodeClaim, pool: NodePool | None, catalog: Catalog) -> Node:
    """Return the node that a NodeClaim will become. Before the launch, its first instance type is assumed."""
    labels = {
        each.key: each.values[0] for each in claim.requirements if each.operator == "In" and each.values
    }
    if claim.plan.types:
        labels[INSTANCE_TYPE] = claim.plan.types[0]
    labels |= {**claim.labels, **LIFECYCLE_LABELS}
    name = labels.get(INSTANCE_TYPE, "")
    allocatable = claim.allocatable or claim.requests
    if (listed := catalog.find(name, labels)) is not None:
        labels = {**labels, **listed.labels, **claim.labels}
        allocatable = claim.allocatable or listed.allocatable
    if pool is None:
        return simulated_node(claim.name, labels, claim.taints, allocatable)
    allocatable = {**allocatable, **pool.observations.allocatable.get(name, {})}
    return simulated_node(claim.name, pool.with_late_labels(labels), claim.taints, allocatable)
