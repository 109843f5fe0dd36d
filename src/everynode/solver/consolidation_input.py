"""The input of consolidation, and the rules for which nodes it must leave alone.

Consolidation makes a cluster cheaper by "moves". Each removes some nodes, and sends their pods to other nodes
or to cheaper replacements. A "candidate" is a node that the caller offers for removal.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from everynode.model.catalog import InstanceType
from everynode.model.karpenter import POOL_LABEL
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import INSTANCE_TYPE, Node
from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.placement.attachments import attached_to
from everynode.placement.evictability import (
    DO_NOT_DISRUPT,
    Budgets,
    eviction_blocker,
    is_protected,
    marked_do_not_disrupt,
)
from everynode.placement.filters import unsupported_reason
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.volumes import Mounts
from everynode.solver.moves import MIN_SAVING
from everynode.solver.snapshot import ExistingNode, Snapshot
from everynode.solver.snapshot_changes import workloads_on


class PoolAllowance(NamedTuple):
    """How many more nodes a NodePool's disruption budgets allow removing now, for each reason."""

    empty: int
    underutilized: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ConsolidationInput:
    """Everything that one search reads. `consolidation_input` describes the fields."""

    snapshot: Snapshot
    candidates: frozenset[str]
    allowances: Mapping[str, PoolAllowance]
    now: Instant
    only_if_empty: frozenset[str]
    following_schedulers: frozenset[str]
    first: frozenset[str]
    min_saving: float
    budgets: Budgets
    """The cluster's PodDisruptionBudgets."""
    unsupported: Mapping[Key, str]
    """The candidates' pods that the filters cannot place anywhere, each with the reason."""


def consolidation_input(
    reservations: ReservationCache,
    snapshot: Snapshot,
    candidates: Iterable[str],
    allowances: Mapping[str, PoolAllowance],
    now: Instant,
    *,
    only_if_empty: Collection[str] = (),
    following_schedulers: Collection[str] = (),
    first: Collection[str] = (),
    min_saving: float = MIN_SAVING,
) -> ConsolidationInput:
    """Add to a snapshot what consolidation needs from the cache, so that it can run on another thread.

    - `snapshot` is that of a provisioning pass. Its pods get the free room first.
    - `candidates` names the nodes that may be removed, and `allowances` limits their number by NodePool.
    - `only_if_empty` names the nodes that recent moves sent pods to, so that no pod moves twice.
    - `following_schedulers` names the schedulers that bind a pod where the move planned it. If a candidate
      runs a pod of another scheduler, moves must fit in any order.
    - `first` names the candidates to examine before the others.
    """
    cluster, names = reservations.cluster, frozenset(candidates)
    pods = [pod for each in snapshot.nodes if each.node.name in names for pod in workloads_on(each)]
    mounts = {pod.key: Mounts(cluster, pod) for pod in pods if pod.has_volumes}
    unsupported = {key: each.obstacle for key, each in mounts.items() if each.obstacle}
    unsupported |= {pod.key: why for pod in pods if (why := unsupported_reason(pod, cluster))}
    if mounts and not snapshot.mounts:
        nodes = (
            each._replace(attached=attached_to(cluster, each.node.name, each.pods)) for each in snapshot.nodes
        )
        snapshot = replace(snapshot, nodes=tuple(nodes))
    return ConsolidationInput(
        snapshot=replace(snapshot, mounts={**snapshot.mounts, **mounts}),
        candidates=names,
        allowances=dict(allowances),
        now=now,
        only_if_empty=frozenset(only_if_empty),
        following_schedulers=frozenset(following_schedulers),
        first=frozenset(first),
        min_saving=min_saving,
        budgets=Budgets(cluster),
        unsupported=unsupported,
    )


def pool_name(node: Node) -> str:
    return node.labels.get(POOL_LABEL, "")


def instance_type_of(snapshot: Snapshot, node: Node) -> InstanceType | None:
    """Return the node's row in the catalog of its NodePool, or None if it has none."""
    catalog = snapshot.catalogs.get(pool_name(node))
    return catalog.find(node.labels.get(INSTANCE_TYPE, ""), node.labels) if catalog else None


class RemovalRules:
    """Says why a candidate must stay, whatever its removal would save."""

    def __init__(self, given: ConsolidationInput) -> None:
        self._given = given
        self._by_budgets: dict[object, str | None] = {}

    def objection(self, existing: ExistingNode) -> str | None:
        """Return why the node must not be removed, or None if it may be."""
        node = existing.node
        if marked_do_not_disrupt(node):
            return f"it is marked {DO_NOT_DISRUPT}"
        for pod in existing.pods:
            if pod.active and (why := self._pod_objection(pod)):
                return f"pod {pod.key} {why}"
        if not workloads_on(existing):
            return None
        if node.cordoned:
            return "it is cordoned"
        if is_being_removed(node) or not (node.ready or node.readiness is None):
            return "it is not Ready, or is already being removed"
        if instance_type_of(self._given.snapshot, node) is None:
            return "the catalog has no price for its instance type"
        return None

    def _pod_objection(self, pod: Pod) -> str | None:
        if not pod.is_workload:
            return f"is marked {DO_NOT_DISRUPT}" if is_protected(pod, self._given.now) else None
        if not pod.node:
            return "is about to be bound to it"
        if blocker := eviction_blocker(pod, self._given.now):
            return blocker.value
        if why := self._given.unsupported.get(pod.key):
            return f"cannot be placed elsewhere: {why}"
        # Replicas share their labels object, so the budgets' selectors run once for all of them.
        replicas = pod.namespace, id(pod.labels), pod.phase, pod.ready
        if replicas not in self._by_budgets:
            # The drain waits for budgets, so a budget only has to allow one eviction at a time.
            self._by_budgets[replicas] = self._given.budgets.objection([pod])
        return self._by_budgets[replicas]
