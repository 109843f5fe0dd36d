"""The parts of a pod spec that affect scheduling, as the API writes them."""

from msgspec import Raw, field

from everynode.model.disks import DiskSources
from everynode.model.quantities import Quantity
from everynode.model.records import ApiStruct
from everynode.model.selectors import NodeSelector, NodeTerm, Selector

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class ResourceRequirements(ApiStruct, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


NO_RESOURCE_REQUIREMENTS = ResourceRequirements()


class ContainerPort(ApiStruct, frozen=True):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class Probe(ApiStruct, frozen=True):
    """The timing of a startup or readiness probe."""

    initial_delay_seconds: int = 0
    period_seconds: int = 10
    failure_threshold: int = 3


class RestartRule(ApiStruct, frozen=True):
    action: str = ""


class VolumeMount(ApiStruct, frozen=True):
    """A container's mount. Its name is not read, because that of the token's mount differs in every pod."""

    bind_mount_options: tuple[str, ...] | None = None


class Container(ApiStruct, frozen=True):
    name: str = ""
    image: str = ""
    resources: ResourceRequirements = NO_RESOURCE_REQUIREMENTS
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""
    startup_probe: Probe | None = None
    readiness_probe: Probe | None = None
    restart_policy_rules: tuple[RestartRule, ...] | None = None
    volume_mounts: tuple[VolumeMount, ...] | None = None

    @property
    def is_sidecar(self) -> bool:
        """Whether this init container keeps running beside the main containers."""
        return self.restart_policy == "Always"


class PreferredNodes(ApiStruct, frozen=True):
    """A weighted term of preferred node affinity."""

    weight: int = 0
    preference: NodeTerm = NodeTerm()


class NodeAffinity(ApiStruct, frozen=True):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[PreferredNodes, ...] = field(default=(), name=_PREFERRED)


class PodTerm(ApiStruct, frozen=True):
    """A term of pod affinity or anti-affinity."""

    topology_key: str = ""
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class PreferredPods(ApiStruct, frozen=True):
    """A weighted term of preferred pod affinity or anti-affinity."""

    weight: int = 0
    pod_affinity_term: PodTerm = PodTerm()


class PodAffinity(ApiStruct, frozen=True):
    required: tuple[PodTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[PreferredPods, ...] = field(default=(), name=_PREFERRED)


class Affinity(ApiStruct, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(ApiStruct, frozen=True):
    """A topology spread constraint."""

    topology_key: str = ""
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: Selector | None = None
    min_domains: int = 1
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class Named(ApiStruct, frozen=True):
    """A reference to another object, of which only the name is read."""

    name: str = ""


class ClaimSource(ApiStruct, frozen=True):
    claim_name: str = ""


class Present(ApiStruct, frozen=True):
    """A field whose content we ignore. Only its presence matters."""


class PodVolume(DiskSources, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Present | None = None
    empty_dir: Present | None = None
    host_path: Present | None = None


class PodSpec(ApiStruct, frozen=True):
    node_name: str = ""
    volumes: tuple[PodVolume, ...] = ()
    termination_grace_period_seconds: int = 30
    # The three fields above must stay first, because `shared_fields` skips them.
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: ResourceRequirements = NO_RESOURCE_REQUIREMENTS
    overhead: dict[str, Quantity] = {}
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: Raw = Raw(b"[]")
    """Left as JSON here, and decoded only once for each `PodRequirements`."""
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
    host_users: bool | None = None
    scheduling_group: Present | None = None
    workload_ref: Present | None = None
    """The name that `schedulingGroup` has in Kubernetes 1.35."""
