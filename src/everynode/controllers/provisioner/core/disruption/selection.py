"""Chooses which candidates to remove next, by simulating their removal within the budgets.

A candidate is a node that the provisioner could remove, and the budgets are its NodePool's disruption
budgets. The result is a `Proposal`, which `commands.py` stores as a command: one decision to remove nodes and
launch their replacements. Under-used nodes are chosen by a slower search between two passes (rounds of
planning), whose results are called moves.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from everynode.controllers.provisioner.core.disruption.candidates import (
    SETTLED_AFTER,
    Candidate,
    CandidateRules,
)
from everynode.controllers.provisioner.core.disruption.commands import Proposal, current_backoff
from everynode.controllers.provisioner.core.disruption.context import PassContext
from everynode.controllers.provisioner.core.disruption.search import LastSearch, Search
from everynode.controllers.provisioner.core.expected_pods import KEEP_EMPTY_FOR, growing_replicasets
from everynode.controllers.provisioner.core.removals import RemovalReason
from everynode.controllers.provisioner.core.solver_input import pods_to_move
from everynode.model.karpenter import INITIALIZED
from everynode.model.nodes import NODE
from everynode.model.planned_moves import moves_of
from everynode.model.times import Instant
from everynode.placement.pool_budgets import PoolBudget
from everynode.reconcile.actions import EventSpec
from everynode.solver.consolidation_input import PoolAllowance, consolidation_input
from everynode.solver.moves import Move
from everynode.solver.solution import Unplaced
from everynode.solver.solve import solve

RETRY_AFTER = 60.0
"""A node that cannot be replaced is left alone for this many seconds."""
MOST_NODES = 20
"""The most nodes in one command. If one replacement fails, the whole command is cancelled."""
SEARCH_EVERY = 10.0
"""The fewest seconds between two searches for consolidation."""
SEARCH_AT_LEAST_EVERY = 3600.0
"""A search that found nothing is repeated after this many seconds, even if nothing has changed."""
_LONGEST_WAIT_FOR_DRAIN = 300.0
"""The most seconds that consolidation waits for an earlier drain, which may be stuck."""
LONGEST_WAIT_FOR_QUIET = 60.0
"""The most seconds that consolidation waits for pods to stop arriving and leaving."""

Due = Sequence[tuple[Candidate, str]]
"""The candidates to which a reason applies, oldest first, each with a phrase that says why."""
BlockedAt = Mapping[tuple[str, RemovalReason], Instant]
"""When each node's replacement was last found to be impossible, by node name and removal reason."""


class CommandSelector:
    """Proposes the commands of one pass."""

    def __init__(
        self,
        context: PassContext,
        rules: CandidateRules,
        blocked_at: BlockedAt,
        last_search: LastSearch,
    ) -> None:
        self._context, self._state, self._rules = context, context.state, rules
        self.blocked_at = {key: at for key, at in blocked_at.items() if key[0] in self._state.cluster.nodes}
        self._found, self.last_search = last_search.found, last_search._replace(found=None)
        if not self._state.claims:
            self.last_search = LastSearch(last_search.at)  # Its nodes have all gone.
        self.search: Search | None = None
        """The search for consolidation to run after this pass."""
        self.events: list[EventSpec] = []

    def propose(self, due: Mapping[RemovalReason, Due]) -> list[Proposal]:
        """Return proposals for the first reason that has any. The next pass sees their effect."""
        for reason, nodes in due.items():
            if reason is RemovalReason.EMPTY:
                proposals = self._remove_empty(nodes)
            elif reason is RemovalReason.UNDERUTILIZED:
                proposals = self._consolidate([each for each, _ in nodes if not self._in_backoff(each)])
            else:
                proposals = self._replace(reason, nodes)
            if proposals:
                return proposals
        return []

    def _remove_empty(self, due: Due) -> list[Proposal]:
        """Propose a command for each empty node that no pod is waiting for."""
        if not due:
            return []
        context, proposals = self._context, []
        unplanned = context.not_nominated([each.node.name for each, _ in due])
        # If a command moves pods to a node, keep it until the command's old nodes have gone. It can be empty
        # until then, because a StatefulSet creates its new pod only after the old one has terminated.
        destinations = {name for claim in self._state.leaving_claims() for name in moves_of(claim)}
        growing = any(growing_replicasets(self._state.cluster))
        for candidate, why in due:
            pool, claim, node = candidate
            budget = context.budgets[pool.name]
            if (
                node.name in unplanned
                and (not growing or context.has_come((claim.reached(INITIALIZED) or 0) + KEEP_EMPTY_FOR))
                and destinations.isdisjoint((node.name, claim.name))
                and budget.allows_command(RemovalReason.EMPTY.in_budgets, [node.name])
                and not self._rules.objection_to_start(RemovalReason.EMPTY, candidate)
                and node.name not in context.solution.on_existing
            ):
                budget.in_commands.add(node.name)
                proposals.append(Proposal(RemovalReason.EMPTY, [(candidate, why)]))
        return proposals

    def _replace(self, reason: RemovalReason, due: Due) -> list[Proposal]:
        """Propose one command for as many of the nodes as the budgets allow and the pods have room for."""
        batch = self._first_allowed(reason, due)
        if not batch:
            return []
        unusable = self._unusable_destinations()
        due_later = self._context.not_nominated([each.node.name for each, _ in due])
        while True:
            # First avoid the nodes that will be replaced later, because a pod that went there would move
            # twice.
            result = self._simulate(reason, batch, unusable | due_later)
            if isinstance(result, Unplaced) and len(due) > len(batch):
                result = self._simulate(reason, batch, unusable)
            if isinstance(result, Proposal):
                return [self._for_their_scheduler(result, unusable)]
            if len(batch) == 1:
                self._block(reason, *batch[0], f"pod {result.pod.key} has nowhere to go: {result.message}")
                if len(due) > 1:
                    self._context.has_come(self._context.now + 1)  # The next pass tries the others.
                return []
            batch = batch[: len(batch) // 2]

    def _for_their_scheduler(self, proposal: Proposal, unusable: Collection[str]) -> Proposal:
        """Return the proposal, or one with new nodes for all its pods if their scheduler could strand one.

        kube-scheduler ignores the plan, and may give the only room for a large pod to a small one. If new
        nodes cannot take all the pods, the proposal stands, because otherwise the old nodes could never go.
        """
        context, nodes = self._context, {each.node.name for each, _ in proposal.nodes}
        pods = pods_to_move(self._state, nodes)
        if not proposal.on_existing or context.follows_plans(pods):
            return proposal
        if not proposal.launches:
            planned = [pod for each in proposal.on_existing.values() for pod in each]
            if context.fit_in_any_order(planned, context.snapshot_with(pods, {*nodes, *unusable})):
                return proposal
        on_new = self._simulate(
            proposal.reason, proposal.nodes, context.not_nominated(self._state.cluster.nodes)
        )
        return on_new if isinstance(on_new, Proposal) else proposal

    def _first_allowed(self, reason: RemovalReason, due: Due) -> Due:
        """Return the first nodes that the budgets allow together, and to which nothing objects."""
        context, batch = self._context, list[tuple[Candidate, str]]()

        def blocked_at(candidate: Candidate) -> Instant:
            return self.blocked_at.get((candidate.node.name, reason), 0.0)

        for candidate, why in sorted(due, key=lambda each: blocked_at(each[0])):
            pool, _, node = candidate
            if len(batch) == MOST_NODES:
                break
            chosen = [each.node.name for each, _ in batch if each.pool is pool]
            if (
                not context.has_come(blocked_at(candidate) + RETRY_AFTER)
                or self._in_backoff(candidate)
                or not context.budgets[pool.name].allows_command(reason.in_budgets, [*chosen, node.name])
            ):
                continue
            if objection := self._rules.objection_to_start(reason, candidate):
                self._block(reason, candidate, why, objection)
            else:
                batch.append((candidate, why))
        return batch

    def _simulate(self, reason: RemovalReason, batch: Due, closed: Collection[str]) -> Proposal | Unplaced:
        """Return where the nodes' pods would go, or the first pod that would have no room."""
        nodes = {each.node.name for each, _ in batch}
        pods = pods_to_move(self._state, nodes)
        if not pods:
            return Proposal(reason, batch)
        solution = solve(self._context.snapshot_with(pods, {*nodes, *closed}))
        if stuck := next((each for each in solution.unplaced if each.pod.node in nodes), None):
            return stuck
        return Proposal(
            reason,
            batch,
            [launch for launch in solution.launches if any(pod.node in nodes for pod in launch.pods)],
            {name: each for name, each in solution.on_existing.items() if any(p.node in nodes for p in each)},
        )

    def _consolidate(self, candidates: Sequence[Candidate]) -> list[Proposal]:
        """Propose the moves that the last search found, or else prepare a search if one is due."""
        context = self._context
        allowances = {
            name: PoolAllowance(
                empty=0, underutilized=budget.remaining(RemovalReason.UNDERUTILIZED.in_budgets)
            )
            for name, budget in context.budgets.items()
        }
        by_name = {
            each.node.name: each
            for each in candidates
            if allowances[each.pool.name].underutilized
            and not self._rules.objection_to_drain(RemovalReason.UNDERUTILIZED, each)
        }
        if not by_name or self._pods_are_moving():
            return []
        if self._found:
            return self._start_moves(self._found.still_valid(self._state), by_name)
        self.search = self._next_search(by_name, allowances)
        return []

    def _start_moves(self, moves: Sequence[Move], candidates: Mapping[str, Candidate]) -> list[Proposal]:
        """Propose those moves whose nodes are still candidates, and that the budgets still allow."""
        context, proposals = self._context, []
        for move in moves:
            if not candidates.keys() >= set(move.nodes):
                continue
            by_budget = defaultdict[PoolBudget, list[str]](list)
            for name in move.nodes:
                by_budget[context.budgets[candidates[name].pool.name]].append(name)
            reason = RemovalReason.UNDERUTILIZED.in_budgets
            if all(budget.allows_command(reason, names) for budget, names in by_budget.items()):
                for budget, names in by_budget.items():
                    budget.in_commands.update(names)
                proposals.append(_proposal_for(move, candidates))
        return proposals

    def _next_search(self, nodes: Collection[str], allowances: Mapping[str, PoolAllowance]) -> Search | None:
        """Return a search among these nodes, or None if it is pointless or too soon."""
        context, last = self._context, self.last_search
        pools, pods = [pool.version for pool in self._state.pools.values()], {pod.uid for pod in context.pods}
        inputs = context.activity.changes, [*nodes], allowances, pools, pods, context.cloud
        wait = SEARCH_AT_LEAST_EVERY if inputs == last.fruitless_for else SEARCH_EVERY
        if not context.has_come(last.at + wait):
            return None
        # In the middle of a scale-down, pods would be sent to the very nodes that should go next.
        since = last.postponed_since or context.now
        quiet_at = max(context.activity.last_pod_event.values(), default=0.0) + SETTLED_AFTER
        if not last.unexamined and not context.has_come(min(quiet_at, since + LONGEST_WAIT_FOR_QUIET)):
            self.last_search = last._replace(postponed_since=since)
            return None
        self.last_search = LastSearch(context.now, unexamined=last.unexamined)
        given = consolidation_input(
            self._state.reservations,
            context.snapshot_with((), self._unusable_destinations()),
            nodes,
            allowances,
            context.now,
            following_schedulers=context.rules.following_schedulers,
            first=last.unexamined,
        )
        return Search(given, inputs, frozenset(claim.uid for claim in self._state.claims.values()))

    def _pods_are_moving(self) -> bool:
        """Return whether an earlier command is still moving pods, which makes the free room uncertain."""
        return any(
            claim.deleted is None or not self._context.has_come(claim.deleted + _LONGEST_WAIT_FOR_DRAIN)
            for claim in self._state.leaving_claims()
            if moves_of(claim)
        )

    def _unusable_destinations(self) -> set[str]:
        """Return the nodes that are unhealthy or lack a daemon, except new ones that await planned pods."""
        return self._context.not_nominated(self._context.destinations.unusable())

    def _in_backoff(self, candidate: Candidate) -> bool:
        backoff = current_backoff(candidate.pool, candidate.claim)
        return backoff is not None and not self._context.has_come(backoff.until)

    def _block(self, reason: RemovalReason, candidate: Candidate, why: str, objection: str) -> None:
        """Leave the node alone for a while, and say why in an Event."""
        self.blocked_at[candidate.node.name, reason] = self._context.now
        message = f"The node {why}, but is not replaced: {objection.removesuffix('.')}."
        self.events.append(EventSpec(NODE, candidate.node, "ReplacementBlocked", message, warning=True))


def _proposal_for(move: Move, candidates: Mapping[str, Candidate]) -> Proposal:
    why = (
        f"is under-used: removing {len(move.nodes)} and launching {len(move.launches)} lowers the hourly "
        f"cost of these nodes from {move.cost_before:.4g} to {move.cost_after:.4g}"
    )
    nodes = [(candidates[name], why) for name in move.nodes]
    return Proposal(RemovalReason.UNDERUTILIZED, nodes, move.launches, move.on_existing)
