"""The inputs that the steps of one disruption pass share: cluster state, budgets and the solver's result.

A pass is one round in which the provisioner decides which nodes to remove or replace, and each such decision
is a command. The budgets are the NodePools' disruption budgets. The solver is the bin packer that places pods
on existing and new nodes.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.disruption.activity import Activity
from everynode.controllers.provisioner.core.disruption.destinations import DestinationRules
from everynode.controllers.provisioner.core.nominations import nominate
from everynode.controllers.provisioner.core.solver_input import CloudState, pods_needing_nodes, snapshot_for
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement.pool_budgets import PoolBudget
from everynode.placement.scope import Scope
from everynode.reconcile.actions import earliest
from everynode.solver.any_order import fits_in_any_order
from everynode.solver.snapshot import Snapshot
from everynode.solver.solution import Solution
from everynode.solver.solve import solve


@dataclass(frozen=True, slots=True)
class DisruptionRules:
    """The settings that disruption depends on. Durations are in seconds."""

    scope: Scope
    replace_after: float
    """How long a daemon must lack room on a node before the node is replaced as too small."""
    unhealthy_after: float
    """How long a node must be unhealthy before it is replaced. Zero turns that off."""
    following_schedulers: frozenset[str] = frozenset()
    """The `schedulerName` values of the schedulers that bind each moved pod to the node planned for it."""


class PassContext:
    """The cluster at one moment. The solver runs only if a step asks for its result."""

    def __init__(
        self, state: ClusterState, rules: DisruptionRules, cloud: CloudState, activity: Activity, now: Instant
    ) -> None:
        self.state, self.rules, self.cloud, self.activity, self.now = state, rules, cloud, activity, now
        self.budgets = {name: PoolBudget(state.cluster, pool, now) for name, pool in state.pools.items()}
        self.destinations = DestinationRules(state, rules.scope, now)
        self.wake_at: Instant | None = None
        """The earliest future time that was passed to `has_come`. The next pass must run by then."""

    def has_come(self, when: Instant) -> bool:
        """Return whether `when` has been reached. If it has not, also schedule a pass for that time."""
        if self.now < when:
            self.wake_at = earliest(self.wake_at, when)
        return self.now >= when

    @cached_property
    def pods(self) -> list[Pod]:
        """The pods that already need a node: pending ones, and those on nodes that are being removed."""
        return pods_needing_nodes(self.state)

    @cached_property
    def nominations(self) -> dict[str, list[Pod]]:
        """Those of `pods` that have a planned node, by the name of its NodeClaim, or else of the Node."""
        return nominate(self.state, self.pods, self.now)

    @cached_property
    def snapshot(self) -> Snapshot:
        return snapshot_for(self.state, self.cloud, self.pods, self.nominations, self.now)

    @cached_property
    def solution(self) -> Solution:
        """The solver's placement of `pods`."""
        return solve(self.snapshot) if self.pods else Solution((), {}, (), 0.0)

    def snapshot_with(self, more: Sequence[Pod], closed: Collection[str]) -> Snapshot:
        """Return a snapshot for placing `pods` and `more`, with no pod going to the `closed` nodes."""
        return snapshot_for(self.state, self.cloud, [*self.pods, *more], self.nominations, self.now, closed)

    def follows_plans(self, pods: Sequence[Pod]) -> bool:
        """Return whether the schedulers of all these pods bind them where a command has planned."""
        return all(pod.requirements.scheduler_name in self.rules.following_schedulers for pod in pods)

    def fit_in_any_order(self, pods: Sequence[Pod], snapshot: Snapshot) -> bool:
        """Return whether the pods fit on the snapshot's initialized nodes, wherever a scheduler puts each."""
        working = {name for name, node in self.state.cluster.nodes.items() if self.state.is_initialized(node)}
        nodes = tuple(
            each._replace(open=each.open and each.node.name in working, nominated=())
            for each in snapshot.nodes
        )
        return fits_in_any_order(replace(snapshot, pods=tuple(pods), nodes=nodes))

    def not_nominated(self, nodes: Collection[str]) -> set[str]:
        """Return those of the named nodes to which no launch or command is sending pods."""
        nominated = filter(None, map(self.state.node_named, self.nominations))
        return set(nodes).difference(node.name for node in nominated)
