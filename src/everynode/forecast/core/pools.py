"""Decides which NodePools a plan launches from, and what each pool's nodes look like.

A catalog describes instance types in general. A pool's own catalog also has the effects of its node class,
and the labels that Karpenter or EKS Auto Mode puts on every node. Whatever has to be assumed on the way is
recorded as a note.

For each pool, `launch_options` does three things:

1. It limits the pool to the zones of its node class's subnets.
2. It builds the pool's own catalog, with the allocatable and the labels that its nodes would have.
3. For a real pool, it adds what the pool's existing nodes show, such as their true allocatable.

A pool is "real" if it is in the input, and "assumed" if it was made up because the input has none. A field is
`unhonoured` if the object sets it and everynode does not apply it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from msgspec import structs

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.pool_observer import observe, with_observations
from everynode.diagnosis.core.wording import listing
from everynode.forecast.core.inputs import PlanInput
from everynode.forecast.core.node_groups import group_name, pools_from, simple_pool, workers
from everynode.forecast.core.ordinary_types import ordinary_types
from everynode.model.affinity_terms import terms_of
from everynode.model.catalog import Catalog, InstanceType
from everynode.model.ec2_sizing import KARPENTER_AWS, TENANCY, allocatable_under, region_of
from everynode.model.karpenter import CAPACITY_TYPE, LIFECYCLE_LABELS, NODE_POOL, POOL_LABEL, NodePool
from everynode.model.node_classes import (
    AUTO_MODE_NODE_CLASS,
    AUTO_MODE_SIZING,
    EC2_NODE_CLASS,
    ZONE_ID,
    NodeClass,
    Sizing,
    is_reference_to,
)
from everynode.model.nodes import INSTANCE_TYPE, OS, ZONE
from everynode.model.pods import Pod
from everynode.model.quantities import CPU, PODS
from everynode.model.records import Kind, Labels
from everynode.model.selectors import Requirement
from everynode.placement.reservation_cache import ReservationCache
from everynode.solver.groups import label_values
from everynode.solver.offerings import TYPE_LABEL_PREFIXES, node_requirements_of
from everynode.solver.simulated_nodes import ARCH, REGION
from everynode.solver.snapshot import zones_of

AUTO_MODE = "eks.amazonaws.com/"
"""The prefix of EKS Auto Mode's labels. Its `instance-*` labels have the same values as Karpenter's."""

_ASSUMED_ZONES = ("zone-a", "zone-b", "zone-c")
_AUTO_MODE_MAX_PODS = 110
_AUTO_MODE_TOO_SMALL = (".nano", ".micro", ".small")
_NO_EFFECT_ON_PLANS = (
    "spec.disruption.budgets",
    "spec.disruption.consolidationPolicy",
    "spec.replicas",
    "spec.template.metadata",
    "spec.template.spec.nodeClassRef",
    "spec.template.spec.expireAfter",
    "spec.template.spec.terminationGracePeriod",
)


@dataclass(frozen=True, slots=True)
class LaunchOptions:
    """The pools that the solver may launch from."""

    pools: Sequence[NodePool]
    catalogs: Mapping[str, Catalog]
    """The catalog of each pool, by the pool's name."""
    zones: tuple[str, ...]
    notes: Sequence[str]
    """What was assumed or not applied. It matters only if the plan needs new nodes."""


def refers_to_aws(pool: NodePool) -> bool:
    """Return whether the pool's node class or requirements show that it launches EC2 instances."""
    names = (f"{pool.node_class.get('group')}/", *(each.key for each in pool.requirements))
    return any(name.startswith((KARPENTER_AWS, AUTO_MODE)) for name in names)


def launch_options(
    given: PlanInput, reservations: ReservationCache, catalog: Catalog, pods: Sequence[Pod]
) -> LaunchOptions:
    """Return the cluster's NodePools, prepared for the solver, or assumed pools if it has none."""
    cluster, notes = given.cluster, list[str]()
    pools = [pool for _, pool in sorted(cluster.table(NODE_POOL).items())]
    are_real = bool(pools)
    pools = pools or _assumed_pools(given, catalog, notes)
    zones = zones_of(cluster.nodes.values()) or _likely_zones(pools, pods)
    asked = _selected_labels(reservations, pods)
    cluster_state = ClusterState(reservations, catalog, launch_timeout=inf)
    prepared, catalogs = [], {}
    for written in pools:
        builder = _PoolCatalog(given, written, catalog, asked, is_real=are_real)
        pool, own = builder.pool(), builder.catalog()
        if are_real:
            observed = observe(cluster_state, pool, given.now)
            if builder.is_changing():
                # The pool's nodes were made under the old settings, so they do not show the new size.
                observed = structs.replace(observed, allocatable={})
            pool = with_observations(pool, observed, own)
            cluster.put(NODE_POOL, pool)
        prepared.append(pool)
        catalogs[pool.name] = own
        notes += builder.notes(own)
    notes += _unknown_label_notes(asked, catalogs.values())
    return LaunchOptions(prepared, catalogs, zones, notes)


class _PoolCatalog:
    """Applies a pool's node class and the well-known labels to a catalog."""

    def __init__(
        self,
        given: PlanInput,
        pool: NodePool,
        catalog: Catalog,
        asked: Mapping[str, set[str]],
        *,
        is_real: bool,
    ) -> None:
        """`asked` has the node labels that pods and daemons select, with the values that they ask for."""
        self._given, self._pool, self._catalog, self._asked = given, pool, catalog, asked
        self._is_real = is_real
        self._required = {each.key for each in node_requirements_of(pool)}
        """The label keys on which the pool has requirements."""
        # If the pool does not choose its instance types, the burstable, old and tiny ones are left out.
        self._ordinary_only = catalog.built_in and not any(
            key == INSTANCE_TYPE or key.startswith(TYPE_LABEL_PREFIXES)
            for key in (*self._required, *pool.node_labels)
        )
        ref = pool.node_class
        self._class_kind: Kind[NodeClass] | None = next(
            (kind for kind in (EC2_NODE_CLASS, AUTO_MODE_NODE_CLASS) if is_reference_to(ref, kind)), None
        )
        self._class = self._class_kind and given.cluster.table(self._class_kind).get(ref.get("name", ""))
        self._auto_mode = self._class_kind is AUTO_MODE_NODE_CLASS
        default_sizing = AUTO_MODE_SIZING if self._auto_mode else Sizing()
        self._sizing = self._class.sizing if self._class else default_sizing
        """The node class's settings that decide a node's allocatable."""

    def is_changing(self) -> bool:
        """Return whether a manifest gives the pool's future nodes another size than its present ones."""
        replaced = self._given.replaced
        old_pool = replaced.get((NODE_POOL, self._pool.name))
        if isinstance(old_pool, NodePool) and old_pool.node_class != self._pool.node_class:
            return True
        if not (self._class_kind and self._class):
            return False
        address = self._class_kind, self._class.name
        old = replaced.get(address)
        return address in self._given.written and not (
            isinstance(old, NodeClass) and old.sizing == self._sizing
        )

    def pool(self) -> NodePool:
        """Return the pool, limited to the zones of its node class's subnets if those are known."""
        if not (zones := self._subnet_zone_ids()):
            return self._pool
        in_subnets = Requirement(ZONE, "In", tuple(sorted(zones)))
        return structs.replace(self._pool, requirements=(*self._pool.requirements, in_subnets))

    def catalog(self) -> Catalog:
        common, prefixes = self._common_labels(), self._label_prefixes()
        types = [listed for listed in self._catalog.types if self._supports(listed)]
        if self._ordinary_only:
            asked = {key.replace(AUTO_MODE, KARPENTER_AWS): values for key, values in self._asked.items()}
            types = ordinary_types(types, asked)
        rows = [self._row(listed, common, prefixes) for listed in types]
        # A zone's ID goes with its name, so each type gets one row for each pair of them.
        if ZONE_ID in (*self._required, *self._asked) and (zone_ids := self._zone_ids()):
            rows = [
                replace(row, labels={**row.labels, ZONE: zone, ZONE_ID: zone_id})
                for row in rows
                for zone, zone_id in sorted(zone_ids.items())
                if row.labels.get(ZONE, zone) == zone
            ]
        return Catalog(rows, self._catalog.source)

    def notes(self, own: Catalog) -> Iterator[str]:
        """Yield what is assumed about the pool's nodes. `own` is the result of `catalog`."""
        pool, ref = f"NodePool {self._pool.name}", self._pool.node_class
        node_class = f"{ref.get('kind', 'node class')} {ref.get('name')}"
        if self._ordinary_only:
            yield (
                "Where no NodePool requirement selects instance types, burstable, previous-generation and "
                "very small types are left out unless a pod names them. Karpenter itself may launch those."
            )
        if ref and not self._class:
            reason = "is not in the input" if self._class_kind else "is of a kind that is not read"
            yield f"{pool} uses {node_class}, which {reason}, so default node settings are assumed."
        if self._class and self._class.unhonoured:
            yield f"{node_class} sets {', '.join(self._class.unhonoured)}, which the plan does not apply."
        if fields := [each for each in self._pool.unhonoured if not each.startswith(_NO_EFFECT_ON_PLANS)]:
            yield f"{pool} sets {', '.join(fields)}, which the plan does not apply."
        if self._auto_mode:
            yield (
                f"{pool} uses EKS Auto Mode. The prices leave out its management fee, its reservations "
                "are assumed to be Karpenter's, and it may not support every instance family."
            )
        if self._sizing.family.windows_build:
            yield f"{pool} launches Windows nodes, which are priced like any other."
        for each in node_requirements_of(self._pool):
            if each.key == CAPACITY_TYPE and "reserved" in each.values and each.operator == "In":
                yield f"{pool} allows reserved capacity, but capacity reservations are not counted."
            elif each.key == TENANCY and not each.allows("default"):
                yield f"{pool} requires {each}, but dedicated instances are priced like any other."
            elif self._is_real and not self._can_judge(each, own):
                assumed = (
                    "no instance type is taken to have that label"
                    if each.key.startswith(TYPE_LABEL_PREFIXES)
                    else "any instance type is taken to meet it"
                )
                yield f"{pool} requires {each}. The catalog has no column for that label, so {assumed}."

    def _can_judge(self, requirement: Requirement, own: Catalog) -> bool:
        """Return whether the catalog or the pool itself says which nodes meet the requirement."""
        usual = {OS: "linux", ARCH: "amd64"}.get(requirement.key)
        settled = (*own.label_keys, *self._pool.node_labels, INSTANCE_TYPE, POOL_LABEL, ZONE, CAPACITY_TYPE)
        return requirement.key in settled or (usual is not None and requirement.allows(usual))

    def _supports(self, listed: InstanceType) -> bool:
        if self._auto_mode:
            return listed.capacity[CPU] > 1000 and not listed.name.endswith(_AUTO_MODE_TOO_SMALL)
        return not self._sizing.family.windows_build or listed.labels.get(ARCH, "amd64") == "amd64"

    def _row(self, listed: InstanceType, common: Labels, prefixes: Sequence[str]) -> InstanceType:
        allocatable = allocatable_under(self._sizing, listed)
        if self._auto_mode:
            allocatable = {**allocatable, PODS: min(allocatable[PODS], _AUTO_MODE_MAX_PODS)}
        labels = {**common, **listed.labels}
        if self._sizing.family.windows_build:
            labels |= {OS: "windows", "node.kubernetes.io/windows-build": self._sizing.family.windows_build}
        # The catalog has the `instance-*` labels under Karpenter's prefix. Move them to the pool's prefixes.
        if prefixes != [KARPENTER_AWS]:
            for key in [key for key in labels if key.startswith(f"{KARPENTER_AWS}instance-")]:
                value = labels.pop(key)
                labels |= {prefix + key.removeprefix(KARPENTER_AWS): value for prefix in prefixes}
        return replace(listed, allocatable=allocatable, labels=labels, stated_capacity=listed.capacity)

    def _label_prefixes(self) -> list[str]:
        """Return the prefixes under which the pool's nodes have the `instance-*` labels."""
        own = AUTO_MODE if self._auto_mode else KARPENTER_AWS
        # A pool without a node class does not say which it uses, so it gets those that pods select as well.
        keys = self._required if self._class_kind else {*self._required, *self._asked}
        return [
            prefix
            for prefix in (KARPENTER_AWS, AUTO_MODE)
            if prefix == own or any(key.startswith(f"{prefix}instance-") for key in keys)
        ]

    def _common_labels(self) -> Labels:
        """Return the labels that all the pool's nodes get, whatever their type."""
        labels, ref = {}, self._pool.node_class
        if region := self._region():
            labels[REGION] = region
        if self._is_real:
            labels |= LIFECYCLE_LABELS
        if ref.get("group") and ref.get("kind"):
            labels[f"{ref['group']}/{ref['kind'].lower()}"] = ref.get("name", "")
        if self._auto_mode:
            labels[f"{AUTO_MODE}compute-type"] = "auto"
        if refers_to_aws(self._pool):
            shared = all(each.allows("default") for each in self._pool.requirements if each.key == TENANCY)
            labels[TENANCY] = "default" if shared else "dedicated"
        return {key: value for key, value in labels.items() if key not in self._pool.node_labels}

    def _region(self) -> str:
        """Return the region that the nodes are in, or else one that the input names, or an empty string."""
        of_nodes = [
            node.labels[REGION] for node in self._given.cluster.nodes.values() if REGION in node.labels
        ]
        named = {REGION: [*sorted(self._asked.get(REGION, ()))], ZONE: []}
        for each in node_requirements_of(self.pool()):
            if each.key in named and each.operator == "In":
                named[each.key][:0] = each.values
        of_zones = filter(None, map(region_of, named[ZONE]))
        return next(iter((*of_nodes, *of_zones, *named[REGION])), "")

    def _subnet_zone_ids(self) -> Mapping[str, str]:
        """Return the zones in the node class's status. A manifest keeps those of the dumped object."""
        if not (self._class_kind and self._class):
            return {}
        old = self._given.replaced.get((self._class_kind, self._class.name))
        return self._class.zone_ids or (old.zone_ids if isinstance(old, NodeClass) else {})

    def _zone_ids(self) -> dict[str, str]:
        labels = (node.labels for node in self._given.cluster.nodes.values())
        of_nodes = {each[ZONE]: each[ZONE_ID] for each in labels if ZONE in each and ZONE_ID in each}
        return of_nodes | {zone: zone_id for zone, zone_id in self._subnet_zone_ids().items() if zone_id}


def _selected_labels(reservations: ReservationCache, pods: Sequence[Pod]) -> dict[str, set[str]]:
    """Return the node labels that the pods and daemons select or spread by, with the values asked for."""
    samples = {pod.requirements: pod for pod in pods}
    asked = label_values([*samples, *(daemon.requirements for daemon in reservations.daemons())])
    return {key: set() for key in _topology_keys(samples.values())} | asked


def _topology_keys(pods: Iterable[Pod]) -> set[str]:
    return {
        term.key
        for terms in map(terms_of, pods)
        for required in (terms.spread, terms.anti_affinity, terms.affinity)
        for term in required
    }


def _unknown_label_notes(asked: Iterable[str], catalogs: Iterable[Catalog]) -> Iterator[str]:
    known = {key for catalog in catalogs for key in catalog.label_keys}
    facts = (*TYPE_LABEL_PREFIXES, ZONE_ID, REGION)
    if unknown := sorted(key for key in asked if key.startswith(facts) and key not in known):
        yield (
            f"Pods or daemons select by {listing(unknown, len(unknown))}, which is not in the catalog, "
            "so new nodes are taken not to have that label."
        )


def _assumed_pools(given: PlanInput, catalog: Catalog, notes: list[str]) -> list[NodePool]:
    """Return pools for an input without NodePools, and add a note that describes them."""
    nodes = workers(given.cluster.nodes.values())
    if (catalog.from_nodes or any(map(group_name, nodes))) and (pools := pools_from(nodes, catalog)):
        notes.append(
            "The input has no NodePool, so new nodes are assumed to be like those of an existing node group, "
            f"without limits: {listing([pool.name for pool in pools], 8)}."
        )
        return pools

    def pool(name: str, weight: int, operator: str) -> NodePool:
        requirements = [{"key": ARCH, "operator": operator, "values": ["arm64"]}]
        return simple_pool(name, {"weight": weight, "template": {"spec": {"requirements": requirements}}})

    notes.append(
        "The input has no NodePool, so one without requirements or limits is assumed. "
        "Arm types are used only for pods that no other type suits."
    )
    has_arm = any(each.labels.get(ARCH) == "arm64" for each in catalog.types)
    return [pool("default", 1, "NotIn"), *([pool("default-arm64", 0, "In")] if has_arm else [])]


def _likely_zones(pools: Sequence[NodePool], pods: Sequence[Pod]) -> tuple[str, ...]:
    """Return zones for an input without nodes: those that it names, and made-up ones if pods need more."""
    requirements = [each for pool in pools for each in pool.requirements]
    of_pools = [each for each in requirements if (each.key, each.operator) == (ZONE, "In")]
    if named := {value for each in of_pools for value in each.values}:
        return tuple(sorted(named))
    samples = {pod.requirements: pod for pod in pods}
    asked = label_values(samples)
    named = asked.get(ZONE, set())
    keys = _topology_keys(samples.values()) | {each.key for each in requirements}
    need_more = ZONE in keys or (ZONE in asked and not named)
    return (*sorted(named), *(_ASSUMED_ZONES[len(named) :] if need_more else ()))
