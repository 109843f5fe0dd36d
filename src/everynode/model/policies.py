"""The objects that decide whether a pod is admitted, what it requests, and whether it may be evicted."""

from everynode.model.quantities import PODS, Quantity, parse_resources
from everynode.model.records import ApiMeta, ApiStruct, Json, Kind, Labels, Object, read_metadata, reader
from everynode.model.selectors import Selector

NAMESPACE = Kind("Namespace", "v1", "namespaces", False, read_metadata)
SERVICE_ACCOUNT = Kind("ServiceAccount", "v1", "serviceaccounts", True, read_metadata)


class ResourceQuota(Object, frozen=True, kw_only=True):
    pod_limits: tuple[tuple[int, int], ...]
    """The used and hard amounts of `pods` and of `count/pods`. Empty if the quota has scopes."""


class _QuotaSpec(ApiStruct, frozen=True):
    scopes: tuple[str, ...] | None = None
    scope_selector: Json | None = None


class _QuotaStatus(ApiStruct, frozen=True):
    hard: dict[str, Quantity] = {}
    used: dict[str, Quantity] = {}


class _Quota(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _QuotaSpec = _QuotaSpec()
    status: _QuotaStatus = _QuotaStatus()


def _build_quota(api: _Quota) -> ResourceQuota:
    # The quota admission plugin reads the limits from the status, not from the spec.
    hard, used, scoped = api.status.hard, api.status.used, api.spec.scopes or api.spec.scope_selector
    counted = [name for name in (PODS, "count/pods") if name in hard and not scoped]
    limits = tuple((_pods(used.get(name, 0)), _pods(hard[name])) for name in counted)
    return ResourceQuota(**api.metadata.common(), pod_limits=limits)


def _pods(quantity: Quantity) -> int:
    return parse_resources({PODS: quantity}).get(PODS, 0)


RESOURCE_QUOTA = Kind("ResourceQuota", "v1", "resourcequotas", True, reader(_Quota, _build_quota))


class LimitRange(Object, frozen=True, kw_only=True):
    default_requests: dict[str, Quantity]
    """The requests that a container gets for the resources that it does not set."""


class _Limit(ApiStruct, frozen=True):
    type: str = ""
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}


class _LimitRangeSpec(ApiStruct, frozen=True):
    limits: tuple[_Limit, ...] | None = None


class _LimitRange(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _LimitRangeSpec = _LimitRangeSpec()


def _build_limit_range(api: _LimitRange) -> LimitRange:
    defaults: dict[str, Quantity] = {}
    for limit in api.spec.limits or ():
        if limit.type == "Container":
            # Fill in defaultRequest as the API server would, because a manifest from a file has not been
            # through it.
            defaults |= limit.min | limit.max | limit.default | limit.default_request
    return LimitRange(**api.metadata.common(), default_requests=_checked(defaults))


def _checked(quantities: dict[str, Quantity]) -> dict[str, Quantity]:
    """Return the quantities, or raise now if one is invalid, while the error can still name its object."""
    parse_resources(quantities)
    return quantities


LIMIT_RANGE = Kind("LimitRange", "v1", "limitranges", True, reader(_LimitRange, _build_limit_range))


class RuntimeClass(Object, frozen=True, kw_only=True):
    overhead: dict[str, Quantity]
    node_selector: Labels


class _Overhead(ApiStruct, frozen=True):
    pod_fixed: dict[str, Quantity] = {}


class _Scheduling(ApiStruct, frozen=True):
    node_selector: dict[str, str] = {}


class _RuntimeClass(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    overhead: _Overhead = _Overhead()
    scheduling: _Scheduling = _Scheduling()


def _build_runtime_class(api: _RuntimeClass) -> RuntimeClass:
    return RuntimeClass(
        **api.metadata.common(),
        overhead=_checked(api.overhead.pod_fixed),
        node_selector=api.scheduling.node_selector,
    )


RUNTIME_CLASS = Kind(
    "RuntimeClass", "node.k8s.io/v1", "runtimeclasses", False, reader(_RuntimeClass, _build_runtime_class)
)


class PriorityClass(Object, frozen=True, kw_only=True):
    value: int
    is_default: bool
    preemption_policy: str


class _PriorityClass(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


def _build_priority_class(api: _PriorityClass) -> PriorityClass:
    return PriorityClass(
        **api.metadata.common(),
        value=api.value,
        is_default=api.global_default,
        preemption_policy=api.preemption_policy,
    )


PRIORITY_CLASS = Kind(
    "PriorityClass",
    "scheduling.k8s.io/v1",
    "priorityclasses",
    False,
    reader(_PriorityClass, _build_priority_class),
)


class DisruptionBudget(Object, frozen=True, kw_only=True):
    """A PodDisruptionBudget."""

    selector: Selector | None
    allowed: int
    """The disruptionsAllowed, or zero until the disruption controller has observed this generation."""
    disrupted: frozenset[str]
    """The names of pods that are already counted as disrupted."""
    ignores_unready: bool
    """Whether its `unhealthyPodEvictionPolicy` always allows the eviction of a pod that is not Ready."""

    def covers(self, pod: Object) -> bool:
        """Return whether the budget selects this pod."""
        return (
            pod.namespace == self.namespace
            and self.selector is not None
            and self.selector.matches(pod.labels)
        )


class _BudgetSpec(ApiStruct, frozen=True):
    selector: Selector | None = None
    unhealthy_pod_eviction_policy: str | None = None


class _BudgetStatus(ApiStruct, frozen=True):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    disrupted_pods: dict[str, str] = {}


class _Budget(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _BudgetSpec = _BudgetSpec()
    status: _BudgetStatus = _BudgetStatus()


def _build_budget(api: _Budget) -> DisruptionBudget:
    observed = api.status.observed_generation >= api.metadata.generation
    return DisruptionBudget(
        **api.metadata.common(),
        selector=api.spec.selector,
        allowed=api.status.disruptions_allowed if observed else 0,
        disrupted=frozenset(api.status.disrupted_pods),
        ignores_unready=api.spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
    )


DISRUPTION_BUDGET = Kind(
    "PodDisruptionBudget", "policy/v1", "poddisruptionbudgets", True, reader(_Budget, _build_budget)
)
