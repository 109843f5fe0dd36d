"""The parts of a pod's spec that scheduling depends on, shared between pods that have the same ones."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import astuple

from everynode.model.disks import Disk
from everynode.model.podspec import PodAffinity, PodSpec, PreferredNodes, Spread
from everynode.model.quantities import CPU, MEMORY, Resources
from everynode.model.records import Labels
from everynode.model.requests import HostPort, effective_requests, host_ports
from everynode.model.selectors import NodeSelector, has_labels
from everynode.model.taints import Toleration

_ASSUMED_FOR_SCORING = {CPU: 100, MEMORY: 200 * 1024**2}


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class PodRequirements:
    """A pod's scheduling requirements.

    Equal specs give the same object, so it is a cheap key for caching any result that depends on it.
    """

    requests: Resources
    scored_requests: Resources
    """The requests used in scoring, where a container without a CPU or memory request gets a default."""
    ports: tuple[HostPort, ...]
    disks: tuple[Disk, ...]
    node_selector: Labels
    node_affinity: NodeSelector | None
    preferred_nodes: tuple[PreferredNodes, ...]
    pod_affinity: PodAffinity
    pod_anti_affinity: PodAffinity
    tolerations: tuple[Toleration, ...]
    spread: tuple[Spread, ...]
    priority: int
    priority_class: str
    preempts: bool
    scheduler_name: str
    gates: tuple[str, ...]
    resource_claims: tuple[str, ...]
    images: tuple[str, ...]
    host_network: bool
    service_account: str
    runs_to_completion: bool
    in_scheduling_group: bool = False
    """Whether the pod is scheduled and preempted together with others, as a gang can be."""
    node_features: tuple[str, ...] = ()
    """The features that a node must list in `status.declaredFeatures` to get the pod."""
    claimed_resources: tuple[str, ...] = ()
    """The extended resources for which kube-scheduler has made the pod a ResourceClaim."""
    fingerprint: bytes = field(default=b"", init=False, repr=False)
    """The key under which it is interned. A changed copy has none."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it so that equal specs give the same object in the process that loads them, too."""
        return _unpickle, (self.fingerprint, *(getattr(self, name) for name in self.__match_args__))

    @property
    def node_rules(self) -> tuple[object, ...]:
        """The node selector, required node affinity and tolerations, as a hashable key."""
        return tuple(self.node_selector.items()), self.node_affinity, self.tolerations

    @property
    def size(self) -> tuple[object, ...]:
        """The requests and scored requests, as a hashable key."""
        return tuple(self.requests.items()), tuple(self.scored_requests.items())

    def selects(self, name: str, labels: Labels) -> bool:
        """Return whether a node matches the node selector and the required node affinity."""
        return has_labels(labels, self.node_selector) and (
            self.node_affinity is None or self.node_affinity.matches(name, labels)
        )

    def outranks(self, other: "PodRequirements") -> bool:
        """Return whether a pod with these requirements may preempt a pod with the other's."""
        return self.preempts and self.priority > other.priority


_interned: WeakValueDictionary[bytes, PodRequirements] = WeakValueDictionary()
_fingerprint = msgspec.msgpack.Encoder().encode
_decode_tolerations = msgspec.json.Decoder(tuple[Toleration, ...] | None).decode


def requirements_of(spec: PodSpec, claimed_resources: tuple[str, ...] = ()) -> PodRequirements:
    """Return the interned requirements of a pod spec. `claimed_resources` come from the pod's status."""
    fingerprint = _fingerprint((shared_fields(spec), claimed_resources))
    return _interned.get(fingerprint) or _intern(fingerprint, _build(spec, claimed_resources))


def _intern(fingerprint: bytes, requirements: PodRequirements) -> PodRequirements:
    object.__setattr__(requirements, "fingerprint", fingerprint)
    return _interned.setdefault(fingerprint, requirements)


def _unpickle(fingerprint: bytes, *values: Any) -> PodRequirements:
    requirements = PodRequirements(*values)
    return _intern(fingerprint, requirements) if fingerprint else requirements


def shared_fields(spec: PodSpec) -> tuple[object, ...]:
    """Return the values of a spec that its requirements depend on. Replicas have equal ones."""
    return _disks(spec), astuple(spec)[3:]


def _disks(spec: PodSpec) -> tuple[Disk, ...]:
    disks: tuple[Disk, ...] = ()
    for volume in spec.volumes:
        disks += volume.disks()
    return disks


def _build(spec: PodSpec, claimed_resources: tuple[str, ...]) -> PodRequirements:
    requests = effective_requests(spec)
    containers = (*spec.init_containers, *spec.containers)
    needs_defaults = any(_ASSUMED_FOR_SCORING.keys() - each.resources.requests.keys() for each in containers)
    return PodRequirements(
        requests=requests,
        scored_requests=effective_requests(spec, _ASSUMED_FOR_SCORING) if needs_defaults else requests,
        ports=host_ports(spec),
        disks=_disks(spec),
        node_selector=spec.node_selector,
        node_affinity=spec.affinity.node_affinity.required,
        preferred_nodes=spec.affinity.node_affinity.preferred,
        pod_affinity=spec.affinity.pod_affinity,
        pod_anti_affinity=spec.affinity.pod_anti_affinity,
        tolerations=_decode_tolerations(spec.tolerations) or (),
        spread=spec.topology_spread_constraints,
        priority=spec.priority or 0,
        priority_class=spec.priority_class_name,
        preempts=spec.preemption_policy != "Never",
        scheduler_name=spec.scheduler_name,
        gates=tuple(gate.name for gate in spec.scheduling_gates),
        resource_claims=tuple(claim.name for claim in spec.resource_claims),
        images=tuple(container.image for container in containers),
        host_network=spec.host_network,
        service_account=spec.service_account_name or "default",
        runs_to_completion=spec.restart_policy in ("Never", "OnFailure"),
        in_scheduling_group=spec.scheduling_group is not None or spec.workload_ref is not None,
        node_features=_node_features(spec),
        claimed_resources=claimed_resources,
    )


def _node_features(spec: PodSpec) -> tuple[str, ...]:
    """Return the node declared features that kube-scheduler infers from a pod's spec."""
    containers = (*spec.init_containers, *spec.containers)
    actions = {rule.action for each in containers for rule in each.restart_policy_rules or ()}
    mounts = [mount for each in containers for mount in each.volume_mounts or ()]
    needs = {
        "RestartAllContainersOnContainerExits": "RestartAllContainers" in actions,
        "UserNamespacesHostNetworkSupport": spec.host_network and spec.host_users is False,
        "VolumeBindMountOptions": any(mount.bind_mount_options for mount in mounts),
    }
    return tuple(feature for feature, needed in needs.items() if needed)
