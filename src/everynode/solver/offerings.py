"""Lists the nodes that a NodePool can launch, each with the daemons that would run on it.

An instance type fixes some labels, such as the architecture. The pool chooses the others, such as the zone
and the capacity type, within its requirements. Each combination is one offering.

The labels that the pool's template and the type fix are a node's "own" labels, and one choice of the others
is a "variant". "Late labels" are those that a node gets only after it has registered.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product

from everynode.cache.store import Store
from everynode.model.catalog import Catalog, InstanceType
from everynode.model.karpenter import CAPACITY_TYPE, POOL_LABEL, NodePool
from everynode.model.nodes import HOSTNAME, INSTANCE_TYPE, OS, ZONE, Node
from everynode.model.quantities import LARGEST_AMOUNT, total
from everynode.model.records import Labels
from everynode.model.selectors import Requirement, all_allow
from everynode.placement.daemon_reservation import eligible_daemons, room_on
from everynode.placement.daemons import Daemon
from everynode.placement.eligibility import as_initialized
from everynode.solver.groups import label_values
from everynode.solver.simulated_nodes import ARCH, OLDER_NAMES, real_allocatable, simulated_node
from everynode.solver.snapshot import Snapshot, UnavailableOffering
from everynode.solver.solution import Offering, Overhead

_ON_DEMAND, _SPOT = "on-demand", "spot"
_DEFAULT_LABELS = {OS: "linux", ARCH: "amd64"}
_MOST_VARIANTS = 256
"""The limit on the combinations of label values for one instance type in one pool."""
TYPE_LABEL_PREFIXES = (
    "karpenter.k8s.aws/instance-",
    "eks.amazonaws.com/instance-",
    "karpenter.azure.com/sku-",
)
"""Labels with these prefixes describe an instance type, so only a catalog can supply their values."""


def started_node(offering: Offering, name: str) -> Node:
    """Return the offering's node as it will be once started, with late labels and no startup taints."""
    return _started(offering.pool, offering.type, offering.labels, name)


def _started(pool: NodePool, listed: InstanceType, labels: Labels, name: str) -> Node:
    node = simulated_node(name, pool.with_late_labels(labels), pool.taints, real_allocatable(pool, listed))
    return as_initialized(node, pool, ())


def offerings_of(
    pool: NodePool, snapshot: Snapshot, asked: Mapping[str, Collection[str]]
) -> Iterator[Offering]:
    """Yield the pool's offerings. `asked` has the labels and values that pods depend on.

    There is an offering for each zone, but for each value of another label only if the value can matter.
    """
    if not pool.grows:
        return
    pod_requirements = (
        requirements
        for each in snapshot.daemons
        for requirements in (each.requirements, each.daemonset.template.requirements)
    )
    daemon_keys = sorted(label_values(pod_requirements))
    variants = _variants(pool, snapshot, asked)
    overheads: dict[object, Overhead] = {}
    for listed in snapshot.catalogs[pool.name].types:
        own = _own_labels(pool, listed)
        if own is None or not all(each.allows(own.get(each.key)) for each in variants.checked_against(own)):
            continue
        allocatable = real_allocatable(pool, listed)
        observed = tuple(pool.observations.late_labels_by_type.get(listed.name, {}).items())
        for variant in variants.beside(own):
            labels = {**variant, **own}
            if snapshot.unavailable and _is_unavailable(snapshot.unavailable, labels):
                continue
            # Nodes that agree on every label that a DaemonSet selects run the same daemons.
            signature = (observed, *map(labels.get, daemon_keys))
            if signature not in overheads:
                overheads[signature] = _overhead(
                    pool, _started(pool, listed, labels, "new"), snapshot.daemons
                )
            yield Offering(pool, listed, labels, allocatable, overheads[signature])


def _own_labels(pool: NodePool, listed: InstanceType) -> Labels | None:
    """Return the labels that the pool and the type fix, or None if the two contradict each other."""
    labels = {**listed.labels, INSTANCE_TYPE: listed.name}
    if any(labels.get(key, value) != value for key, value in pool.node_labels.items()):
        return None
    return {**pool.node_labels, **labels, POOL_LABEL: pool.name}


def _is_unavailable(unavailable: Collection[UnavailableOffering], labels: Labels) -> bool:
    parts = (("", labels.get(key, "")) for key in (INSTANCE_TYPE, ZONE, CAPACITY_TYPE))
    return any(each in unavailable for each in product(*parts))


def _overhead(pool: NodePool, node: Node, daemons: Sequence[Daemon]) -> Overhead:
    """Compute the resources and host ports that daemons and static pods take on a new node."""
    # Count even a daemon whose pods the API server is refusing, for example by a quota. The node will still
    # be there when the refusals stop.
    eligible = [replace(daemon, refused=False) for daemon in eligible_daemons(node, daemons)]
    needs = total(daemon.requirements.requests for daemon in eligible)
    # On a node of unlimited size, a daemon can fail to fit only because of a host port.
    unlimited = simulated_node(node.name, node.labels, node.taints, dict.fromkeys(needs, LARGEST_AMOUNT))
    room = room_on(Store(), unlimited, eligible)
    ports = dict.fromkeys(pool.observations.static_ports, "a static pod")
    ports |= {port: f"DaemonSet {hold.daemon.key}" for hold in room.holds for port in hold.requirements.ports}
    return Overhead(
        daemons=tuple(sorted(hold.daemon.key for hold in room.holds)),
        requests=total((room.held, pool.observations.static_requests)),
        ports=ports,
        port_conflicts=tuple(hold.daemon.key for hold in room.unfit),
    )


class _Variants:
    """The combinations of values that a pool may choose for the labels that an instance type leaves open."""

    def __init__(self, requirements: Sequence[Requirement], choices: Mapping[str, list[str | None]]) -> None:
        self._requirements, self._choices = requirements, choices
        self._known: dict[tuple[str, ...], list[Labels]] = {}

    def checked_against(self, own: Labels) -> Iterator[Requirement]:
        """Yield the requirements that `own` must satisfy, because the pool cannot choose their labels."""
        return (each for each in self._requirements if each.key in own or each.key not in self._choices)

    def beside(self, own: Labels) -> list[Labels]:
        """Return each combination of values for the labels that are not in `own`."""
        keys = tuple(key for key in self._choices if key not in own)
        if keys not in self._known:
            self._known[keys] = [
                {key: value for key, value in zip(keys, values, strict=True) if value is not None}
                for values in islice(product(*map(self._choices.__getitem__, keys)), _MOST_VARIANTS)
            ]
        return self._known[keys]


def node_requirements_of(pool: NodePool) -> list[Requirement]:
    """Return the pool's requirements, with older label keys replaced by the current ones."""
    return [
        Requirement(OLDER_NAMES.get(each.key, each.key), each.operator, each.values, each.min_values)
        for each in pool.requirements
        if each.key != HOSTNAME
    ]


def minimums_of(pool: NodePool) -> list[tuple[str, int]]:
    """Return the pool's `minValues`, as pairs of a label key and the number of values that are required."""
    return [(each.key, each.min_values) for each in node_requirements_of(pool) if each.min_values]


def labels_in_pool(pool: NodePool, labels: Labels) -> Labels:
    """Return the labels of the pool's node that is most like an existing node, without using a catalog.

    Where the pool's requirements rule out the existing node's value, the pool's preferred value replaces it.
    """
    if labels.get(POOL_LABEL) != pool.name:
        labels = {key: value for key, value in labels.items() if "kubernetes.io/" in key}
    result = {**labels, **pool.node_labels, POOL_LABEL: pool.name}
    requirements = node_requirements_of(pool)
    for key in dict.fromkeys(each.key for each in requirements):
        own = [each for each in requirements if each.key == key]
        if not all_allow(own, result):
            result.pop(key, None)
            if (preferred := next(iter(_values(key, own, (), ())), None)) is not None:
                result[key] = preferred
    current = {key: value for key, value in result.items() if key not in OLDER_NAMES}
    return simulated_node(labels.get(HOSTNAME, ""), pool.with_late_labels(current), (), {}).labels


def _is_set_by_pool(key: str, catalog: Catalog) -> bool:
    """Return whether a pool's requirement on this key sets the label, instead of selecting instance types."""
    return key in (ZONE, CAPACITY_TYPE, *_DEFAULT_LABELS) or not (
        key in catalog.label_keys or key.startswith(TYPE_LABEL_PREFIXES) or key in (INSTANCE_TYPE, POOL_LABEL)
    )


def _variants(pool: NodePool, snapshot: Snapshot, asked: Mapping[str, Collection[str]]) -> _Variants:
    requirements, choices = node_requirements_of(pool), {}
    for key in dict.fromkeys((*(each.key for each in requirements), *_DEFAULT_LABELS, CAPACITY_TYPE, ZONE)):
        if _is_set_by_pool(key, snapshot.catalogs[pool.name]):
            own = [each for each in requirements if each.key == key]
            values = _values(key, own, snapshot.zones, asked.get(key, ()))
            matters = key == ZONE or key in asked or any(each.min_values for each in own)
            choices[key] = (
                values if matters or (key == CAPACITY_TYPE and snapshot.unavailable) else values[:1]
            )
    return _Variants(requirements, choices)


def _values(
    key: str, own: Sequence[Requirement], zones: Sequence[str], asked: Collection[str]
) -> list[str | None]:
    """Return the values that the requirements allow for a label, best first. None means no such label.

    `own` has the pool's requirements on this key, and `asked` the values that pods select.
    """
    candidates: list[str | None] = [value for each in own if each.operator == "In" for value in each.values]
    if key == CAPACITY_TYPE:
        candidates = sorted(candidates, key=lambda value: value != _SPOT) or [_ON_DEMAND]
        if _SPOT in asked or not all_allow(own, {key: _ON_DEMAND}):
            candidates.append(_SPOT)
    elif not candidates and key == ZONE:
        candidates = [*zones] or [None]
    elif not candidates and key in _DEFAULT_LABELS:
        candidates = [_DEFAULT_LABELS[key]]
    elif not candidates:
        # No `In` lists the values. Try no label, the pods' values, numbers near a Gt or Lt bound, and a
        # made-up value, which satisfies Exists.
        bounds = [int(value) for each in own for value in each.values if value.isdecimal()]
        candidates = [
            None,
            *sorted(asked),
            *(str(bound + step) for bound in bounds for step in (0, 1, -1)),
            "any",
        ]
    return [
        value for value in dict.fromkeys(candidates) if all_allow(own, {} if value is None else {key: value})
    ]


def why_no_offerings(pool: NodePool, snapshot: Snapshot) -> str:
    """Explain why a pool cannot launch any node."""
    if pool.deleted is not None:
        return "it is being deleted"
    if pool.obstacle:
        return pool.obstacle
    if pool.static:
        return "it has a fixed number of replicas"
    catalog, variants = snapshot.catalogs[pool.name], _variants(pool, snapshot, {})
    left = [own for listed in catalog.types if (own := _own_labels(pool, listed)) is not None]
    if not left:
        return "its labels contradict those of every instance type"
    for requirement in node_requirements_of(pool):
        left = [
            own
            for own in left
            if requirement not in variants.checked_against(own)
            or requirement.allows(own.get(requirement.key))
        ]
        if not left:
            known = requirement.key in (*catalog.label_keys, *pool.node_labels, INSTANCE_TYPE, POOL_LABEL)
            hint = "" if known else f" (the catalog has no column label:{requirement.key})"
            return f"no instance type meets its requirements, once {requirement} is added{hint}"
    if not any(map(variants.beside, left)):
        return "its requirements leave no zone, capacity type or label value to choose"
    return "there is no capacity for its instance types just now"
