"""The parts of a pod spec that bear on placement, as the API writes them."""

from msgspec import Raw, field

from everynode.model.disks import DiskSources
from everynode.model.quantities import Quantity
from everynode.model.records import Wire
from everynode.model.selectors import NodeSelector, NodeTerm, Selector

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Requirements(Wire, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


NO_REQUIREMENTS = Requirements()


class ContainerPort(Wire, frozen=True):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class Container(Wire, frozen=True):
    name: str = ""
    image: str = ""
    resources: Requirements = NO_REQUIREMENTS
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""

    @property
    def is_sidecar(self) -> bool:
        """Meaningful for init containers only."""
        return self.restart_policy == "Always"


class PreferredNodes(Wire, frozen=True):
    weight: int = 0
    preference: NodeTerm = NodeTerm()


class NodeAffinity(Wire, frozen=True):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[PreferredNodes, ...] = field(default=(), name=_PREFERRED)


class PodTerm(Wire, frozen=True):
    topology_key: str = ""
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class PreferredPods(Wire, frozen=True):
    weight: int = 0
    pod_affinity_term: PodTerm = PodTerm()


class PodAffinity(Wire, frozen=True):
    required: tuple[PodTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[PreferredPods, ...] = field(default=(), name=_PREFERRED)


class Affinity(Wire, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(Wire, frozen=True):
    topology_key: str = ""
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: Selector | None = None
    min_domains: int = 1
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class Named(Wire, frozen=True):
    name: str = ""


class ClaimSource(Wire, frozen=True):
    claim_name: str = ""


class Present(Wire, frozen=True):
    """A block of which we need to know only that it is there."""


class Volume(DiskSources, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Present | None = None
    empty_dir: Present | None = None
    host_path: Present | None = None


class PodSpec(Wire, frozen=True):
    node_name: str = ""
    volumes: tuple[Volume, ...] = ()
    # The two fields above differ from pod to pod. The rest, and the disks among its volumes, make its shape.
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Requirements = NO_REQUIREMENTS
    overhead: dict[str, Quantity] = {}
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: Raw = Raw(b"[]")
    """Nearly every pod has the same ones, so they are decoded once per shape."""
    topology_spread_constraints: tuple[Spread, ...] = ()
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    scheduler_name: str = "default-scheduler"
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[Named, ...] = ()
    host_network: bool = False
    service_account_name: str = ""
    runtime_class_name: str = ""
    restart_policy: str = "Always"
