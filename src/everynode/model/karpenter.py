"""NodePools and NodeClaims of `karpenter.sh/v1`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import field

from everynode.model.cron import Schedule, parse_schedule
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.pool_observations import OBSERVATIONS_ANNOTATION, PoolObservations, decode_observations
from everynode.model.quantities import Quantity, Resources, parse_resources, total
from everynode.model.records import (
    ApiCondition,
    ApiMeta,
    ApiStruct,
    Condition,
    Encoded,
    Json,
    Kind,
    Labels,
    Object,
    conditions_from,
    find_condition,
    reader,
)
from everynode.model.selectors import Requirement
from everynode.model.taints import Taint
from everynode.model.times import Instant, parse_duration
from everynode.model.workloads import Budget, checked_budget

POOL_LABEL = "karpenter.sh/nodepool"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
REGISTERED_LABEL = "karpenter.sh/registered"
INITIALIZED_LABEL = "karpenter.sh/initialized"
LIFECYCLE_LABELS = {REGISTERED_LABEL: "true", INITIALIZED_LABEL: "true"}
"""The labels that a NodePool's node has gained by the time it is initialized."""
UNREGISTERED = "karpenter.sh/unregistered"
DO_NOT_SYNC_TAINTS = "karpenter.sh/do-not-sync-taints"
"""A node label that means: the kubelet has set the startup taints itself, so do not add them again."""
DISRUPTED = "karpenter.sh/disrupted"
LATE_LABELS = "everynode.io/late-labels"
LAUNCH_PLAN = "everynode.io/launch-plan"
POOL_HASH = "everynode.io/nodepool-hash"
KARPENTER_POOL_HASH = "karpenter.sh/nodepool-hash"
"""Karpenter's own hash. Its NodeClaims and their Nodes have this annotation, and our provisioner's do not."""
MACHINE_FINALIZER = "everynode.io/machine"

LAUNCHED, REGISTERED, INITIALIZED = "Launched", "Registered", "Initialized"
READY = "Ready"
NODES = "nodes"
"""The name, in a NodePool's limits, of the limit on its number of nodes."""
_WHEN_EMPTY, _WHEN_UNDERUTILIZED = "WhenEmpty", "WhenEmptyOrUnderutilized"
_DEFAULT_EXPIRY = "720h"


class NodeBudget(NamedTuple):
    """A NodePool's disruption budget: how many of its nodes may be disrupted at once."""

    nodes: Budget
    reasons: tuple[str, ...] = ()
    """The disruption reasons that it limits. Empty means all of them."""
    schedule: Schedule | None = None
    duration: float = 0.0
    fault: str = ""
    """Why its schedule cannot be read. As in Karpenter, it then allows no disruption at any time."""

    def applies(self, reason: str, now: Instant) -> bool:
        """Return whether the budget limits disruptions for this reason at this time."""
        return (not self.reasons or reason in self.reasons) and (
            self.schedule is None or self.schedule.fired_within(self.duration, now)
        )


class NodePool(Object, frozen=True, kw_only=True):
    node_labels: Labels
    node_annotations: Labels
    late_labels: Labels
    """The labels that its nodes get some time after they join, whether declared or observed."""
    declared_late_labels: Labels
    requirements: tuple[Requirement, ...]
    taints: tuple[Taint, ...]
    startup_taints: tuple[Taint, ...]
    node_class: Labels
    termination_grace: float | None = None
    claim_spec: Json
    """The `spec.template.spec` as written, from which Karpenter makes the spec of each NodeClaim."""
    limits: Resources
    weight: int
    static: bool
    """Whether `spec.replicas` fixes its number of nodes, so that pending pods do not add any."""
    consolidate_after: float | None
    """For how many seconds no workload must come or go before a node is consolidated. None means `Never`."""
    consolidates_underutilized: bool
    """Whether its policy and `consolidateAfter` allow consolidating nodes that have workloads."""
    expire_after: float | None
    """The lifetime of its new nodes in seconds. None means `Never`."""
    budgets: tuple[NodeBudget, ...]
    unhonoured: tuple[str, ...]
    """The paths of the fields in its spec that everynode does not act on."""
    observations: PoolObservations
    usage: Resources
    """The resources of its nodes, from `status.resources`."""
    conditions: tuple[Condition, ...]
    obstacle: str = ""
    """Why it can launch nothing at present. The provisioner sets this on the copy that the solver sees."""

    @property
    def grows(self) -> bool:
        """Whether nodes may be launched in it for pending pods, within its limits."""
        return not self.static and self.deleted is None and not self.obstacle

    def headroom(self, usage: Resources) -> Resources:
        """Return what is left of each limit at this usage. An exceeded limit gives a negative amount."""
        return {name: limit - usage.get(name, 0) for name, limit in self.limits.items()}

    def with_late_labels(self, labels: Labels) -> Labels:
        """Return a node's labels plus the late labels of this pool and of the node's instance type."""
        of_type = self.observations.late_labels_by_type.get(labels.get(INSTANCE_TYPE, ""), {})
        return {**self.late_labels, **of_type, **labels} if self.late_labels or of_type else labels


def usage_of(capacities: Collection[Resources]) -> Resources:
    """Return how much machines of these capacities count against a NodePool's limits."""
    return {**total(capacities), NODES: len(capacities)}


class LaunchPlan(ApiStruct, frozen=True):
    """What the provisioner planned for a NodeClaim. It is stored in the `LAUNCH_PLAN` annotation."""

    version: int
    types: tuple[str, ...] = ()
    """The instance types, in the order in which to try them."""
    pods: dict[str, int] = {}
    """The number of pods that it was launched for, by the fingerprint of their requirements."""
    replacements: int = 0
    """How many nodes in a row were replaced soon after their launch, before this one."""
    command: str = ""
    """The ID of the disruption command that it was launched for, if any."""


class NodeClaim(Object, frozen=True, kw_only=True):
    requirements: tuple[Requirement, ...]
    requests: Resources
    """The total requests that the autoscaler expected on the node, including DaemonSet pods."""
    taints: tuple[Taint, ...]
    startup_taints: tuple[Taint, ...]
    node_class: Labels
    termination_grace: float | None = None
    """How many seconds its drain may take at most."""
    expire_after: float | None = None
    """Its lifetime in seconds, which is fixed when it is created. None means `Never`."""
    plan: LaunchPlan
    allocatable: Resources
    capacity: Resources
    provider_id: str
    node: str
    conditions: tuple[Condition, ...]

    @property
    def pool(self) -> str:
        return self.labels.get(POOL_LABEL, "")

    @property
    def ours(self) -> bool:
        """Whether everynode's provisioner manages it, rather than Karpenter."""
        return MACHINE_FINALIZER in self.finalizers

    def reached(self, stage: str) -> Instant | None:
        """Return when the condition `LAUNCHED`, `REGISTERED` or `INITIALIZED` became True, or None."""
        condition = find_condition(self.conditions, stage)
        return (condition.since or self.created) if condition is not None and condition.holds else None


class _Requests(ApiStruct, frozen=True):
    requests: dict[str, Quantity] = {}


class _Requirement(ApiStruct, frozen=True):
    """A node requirement whose values may be numbers, because manifests often have `values: [2]`."""

    key: str
    operator: str
    values: tuple[str | int, ...] = ()
    min_values: int | None = None

    def record(self) -> Requirement:
        return Requirement(self.key, self.operator, tuple(map(str, self.values)), self.min_values)


class _ClaimSpec(ApiStruct, frozen=True):
    requirements: tuple[_Requirement, ...] = ()
    taints: tuple[Taint, ...] = ()
    startup_taints: tuple[Taint, ...] = ()
    resources: _Requests = _Requests()
    node_class_ref: dict[str, str] = {}
    expire_after: str = ""
    termination_grace_period: str = ""

    @property
    def grace(self) -> float | None:
        return parse_duration(self.termination_grace_period) if self.termination_grace_period else None


class _KarpenterStatus(ApiStruct, frozen=True):
    node_name: str = ""
    provider_id: str = field(default="", name="providerID")
    allocatable: dict[str, Quantity] = {}
    capacity: dict[str, Quantity] = {}
    resources: dict[str, Quantity] = {}
    conditions: tuple[ApiCondition, ...] = ()


class _Claim(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _ClaimSpec = _ClaimSpec()
    status: _KarpenterStatus = _KarpenterStatus()


class _PoolBudget(ApiStruct, frozen=True):
    nodes: int | str = "10%"
    reasons: tuple[str, ...] = ()
    schedule: str = ""
    duration: str = ""

    def record(self) -> NodeBudget:
        nodes = checked_budget(int(self.nodes) if str(self.nodes).isdecimal() else self.nodes)
        if not self.schedule:
            return NodeBudget(nodes, self.reasons)
        # Karpenter's CRD accepts any five words. Refusing the pool would leave its last version in force.
        try:
            schedule = parse_schedule(self.schedule)
        except ValueError as error:
            return NodeBudget(0, fault=str(error))
        return NodeBudget(nodes, self.reasons, schedule, parse_duration(self.duration))


class _Disruption(ApiStruct, frozen=True):
    consolidation_policy: str = _WHEN_UNDERUTILIZED
    consolidate_after: str = "0s"
    budgets: tuple[_PoolBudget, ...] = (_PoolBudget(),)


class _PoolSpec(ApiStruct, frozen=True):
    template: _Claim = _Claim()
    limits: dict[str, Quantity] = {}
    weight: int = 0
    replicas: int | None = None
    disruption: _Disruption = _Disruption()


class _Pool(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _PoolSpec = _PoolSpec()
    status: _KarpenterStatus = _KarpenterStatus()


# The fields of a NodePool's spec that everynode acts on. True accepts any value, a dict lists the accepted
# subfields, and a tuple lists the accepted values.
_HONOURED: Json = {
    "limits": True,
    "weight": True,
    "disruption": {
        "consolidateAfter": True,
        "budgets": True,
        "consolidationPolicy": (_WHEN_EMPTY, _WHEN_UNDERUTILIZED),
    },
    "template": {
        "metadata": {"labels": True, "annotations": True},
        "spec": {
            "requirements": True,
            "taints": True,
            "startupTaints": True,
            "expireAfter": True,
            "terminationGracePeriod": True,
        },
    },
}


def _unhonoured(written: Mapping[str, Any], honoured: Json, path: str) -> Iterator[str]:
    """Yield the path of each field in `written` that `honoured` does not cover."""
    for name, value in sorted(written.items()):
        rule = honoured.get(name)
        if isinstance(rule, dict):
            yield from _unhonoured(value, rule, f"{path}.{name}")
        elif rule is not True and value not in (rule or ()):
            yield f"{path}.{name}"


def parse_pairs(text: str) -> dict[str, str]:
    """Parse `a=b,c=d` into a dict."""
    pairs = (item.partition("=") for item in text.split(",") if item.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _duration_or_never(text: str) -> float | None:
    return None if text == "Never" else parse_duration(text)


def _read_pool(encoded: Encoded) -> NodePool:
    api = msgspec.json.decode(encoded, type=_Pool)
    spec, template, annotations = api.spec, api.spec.template, api.metadata.annotations or {}
    declared = parse_pairs(annotations.get(LATE_LABELS, ""))
    observations = decode_observations(annotations.get(OBSERVATIONS_ANNOTATION, ""))
    written = msgspec.json.decode(encoded).get("spec", {})
    consolidate_after = _duration_or_never(spec.disruption.consolidate_after)
    budgets = tuple(each.record() for each in spec.disruption.budgets)
    faulty = (f"spec.disruption.budgets[{n}].schedule" for n, each in enumerate(budgets) if each.fault)
    return NodePool(
        **api.metadata.common(),
        node_labels=template.metadata.labels or {},
        node_annotations=template.metadata.annotations or {},
        late_labels=observations.late_labels | declared,
        declared_late_labels=declared,
        requirements=tuple(each.record() for each in template.spec.requirements),
        taints=template.spec.taints,
        startup_taints=template.spec.startup_taints,
        node_class=template.spec.node_class_ref,
        termination_grace=template.spec.grace,
        claim_spec=written.get("template", {}).get("spec", {}),
        limits=parse_resources(spec.limits),
        weight=spec.weight,
        static=spec.replicas is not None,
        consolidate_after=consolidate_after,
        consolidates_underutilized=consolidate_after is not None
        and spec.disruption.consolidation_policy == _WHEN_UNDERUTILIZED,
        expire_after=_duration_or_never(template.spec.expire_after or _DEFAULT_EXPIRY),
        budgets=budgets,
        unhonoured=(*_unhonoured(written, _HONOURED, "spec"), *faulty),
        observations=observations,
        usage=parse_resources(api.status.resources),
        conditions=conditions_from(api.status.conditions),
    )


def _read_plan(text: str) -> LaunchPlan:
    try:
        return msgspec.json.decode(text, type=LaunchPlan)
    except msgspec.MsgspecError:
        return LaunchPlan(version=0)


def _build_claim(api: _Claim) -> NodeClaim:
    return NodeClaim(
        **api.metadata.common(),
        requirements=tuple(each.record() for each in api.spec.requirements),
        requests=parse_resources(api.spec.resources.requests),
        taints=api.spec.taints,
        startup_taints=api.spec.startup_taints,
        node_class=api.spec.node_class_ref,
        termination_grace=api.spec.grace,
        expire_after=_duration_or_never(api.spec.expire_after or "Never"),
        plan=_read_plan((api.metadata.annotations or {}).get(LAUNCH_PLAN, "")),
        allocatable=parse_resources(api.status.allocatable),
        capacity=parse_resources(api.status.capacity),
        provider_id=api.status.provider_id,
        node=api.status.node_name,
        conditions=conditions_from(api.status.conditions),
    )


NODE_POOL = Kind("NodePool", "karpenter.sh/v1", "nodepools", False, _read_pool)
NODE_CLAIM = Kind("NodeClaim", "karpenter.sh/v1", "nodeclaims", False, reader(_Claim, _build_claim))
