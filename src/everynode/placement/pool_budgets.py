"""Applies a NodePool's `disruption.budgets` to its nodes, as Karpenter counts them.

everynode's provisioner and rightsize both check them before they remove a node. A command is the
provisioner's stored decision to remove some nodes, which count against the budgets from then on.
"""

from collections.abc import Collection

from everynode.cache.derived import cached_on_store
from everynode.cache.store import Store
from everynode.model.disruption_commands import command_of
from everynode.model.karpenter import INITIALIZED, POOL_LABEL, NodePool
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import NODE
from everynode.model.times import Instant
from everynode.model.workloads import resolve_budget
from everynode.placement.undersized_launch import claim_of

_nodes_by_pool = cached_on_store(lambda store: store.index(NODE, lambda node: node.labels.get(POOL_LABEL)))


class PoolBudget:
    """The nodes of one pool that count against its budgets. A planner adds those that it chooses.

    A `reason` is `Empty`, `Underutilized` or `Drifted`. Any other is limited only by budgets that list none.
    """

    def __init__(self, cluster: Store, pool: NodePool, now: Instant) -> None:
        self._pool, self._now = pool, now
        self._limits: dict[str, int] = {}
        nodes = ((node, claim_of(cluster, node)) for node in _nodes_by_pool(cluster)[pool.name])
        started = [(node, claim) for node, claim in nodes if claim is None or claim.reached(INITIALIZED)]
        self._total = len(started)
        self._not_ready = {node.name for node, _ in started if not node.ready}
        self.in_commands: set[str] = set()
        """The nodes that a command of our provisioner is to remove, once its replacements are ready."""
        self.draining: set[str] = set()
        for node, claim in started:
            if claim is not None and claim.deleted is None and command_of(claim):
                self.in_commands.add(node.name)
            elif is_being_removed(node) or (claim is not None and claim.deleted is not None):
                self.draining.add(node.name)

    def remaining(self, reason: str) -> int:
        """Return how many more Ready nodes may be removed for this reason."""
        return max(0, self._limit(reason) - len(self.draining | self.in_commands | self._not_ready))

    def allows_command(self, reason: str, nodes: Collection[str]) -> bool:
        """Return whether a command for these nodes may start."""
        return self._allows(reason, nodes, self.draining | self.in_commands)

    def allows_drain(self, reason: str, nodes: Collection[str]) -> bool:
        """Return whether the drain of these nodes may start. A budget can shrink while a command waits."""
        return self._allows(reason, nodes, self.draining)

    def _allows(self, reason: str, nodes: Collection[str], disrupted: set[str]) -> bool:
        # Removing a node that is down disrupts no pod, so other nodes that are down do not count against it.
        down = () if self._not_ready.issuperset(nodes) else self._not_ready
        return len(disrupted.union(nodes, down)) <= self._limit(reason)

    def _limit(self, reason: str) -> int:
        if reason not in self._limits:
            active = (budget for budget in self._pool.budgets if budget.applies(reason, self._now))
            limits = (resolve_budget(budget.nodes, self._total, round_up=True) for budget in active)
            self._limits[reason] = min(limits, default=self._total)
        return self._limits[reason]


def remaining_budget(cluster: Store, pool: NodePool, reason: str, now: Instant) -> int:
    """Return how many more Ready nodes the pool's budgets allow removing for this reason."""
    return PoolBudget(cluster, pool, now).remaining(reason)
