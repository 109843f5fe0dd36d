"""Advances each stored disruption command: taint the nodes, wait, recheck, and then drain or cancel.

A command is the provisioner's decision to remove some nodes (its "members") and launch their replacements,
and `commands.py` has stored it on their NodeClaims. The drain starts only once the replacements are ready,
the NodePools' budgets allow it, and the solver (the bin packer) still finds room for every pod.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from everynode.controllers.provisioner.core.cluster_state import has_disrupted_taint
from everynode.controllers.provisioner.core.disruption.candidates import (
    Candidate,
    CandidateRules,
    candidate_for,
)
from everynode.controllers.provisioner.core.disruption.commands import cancel_command
from everynode.controllers.provisioner.core.disruption.context import PassContext
from everynode.controllers.provisioner.core.draining import taint_disrupted, untaint
from everynode.controllers.provisioner.core.removals import RemovalReason, delete_claim
from everynode.controllers.provisioner.core.solver_input import pods_to_move
from everynode.model.disruption_commands import DisruptionCommand, command_of
from everynode.model.karpenter import NodeClaim
from everynode.model.pods import Pod
from everynode.model.times import format_duration
from everynode.reconcile.expectations import Write

TAINTED_FOR = 1.0
"""The seconds between tainting a node and rechecking it, so that bindings in flight can complete."""


class _DrainObstacle(NamedTuple):
    """Why a command's drain cannot start. A `final` obstacle cancels the command, and others delay it."""

    why: str
    final: bool = True


@dataclass(frozen=True, slots=True)
class _RunningCommand:
    """A stored command, with those of its nodes that are not being drained yet."""

    command: DisruptionCommand
    reason: RemovalReason
    members: Sequence[Candidate]

    @property
    def nodes(self) -> list[str]:
        return [each.node.name for each in self.members]


class CommandProgress:
    """Plans the next writes of all commands. It needs only what is stored, so it survives a restart."""

    def __init__(self, context: PassContext, rules: CandidateRules) -> None:
        self._context, self._state, self._rules = context, context.state, rules
        self._draining = {claim.node for claim in self._state.leaving_claims() if claim.deleted is not None}

    def writes(self) -> list[Write]:
        by_id: dict[str, list[tuple[NodeClaim, DisruptionCommand]]] = defaultdict(list)
        writes: list[Write] = []
        for claim in sorted(self._state.claims.values(), key=lambda claim: claim.name):
            if not claim.ours or claim.deleted is not None:
                continue
            if command := command_of(claim):
                by_id[command.id].append((claim, command))
            elif (node := self._state.node_with(claim.provider_id)) and has_disrupted_taint(node):
                writes.append(untaint(node, "no command removes it"))
        for copies in by_id.values():
            writes += self._advance(copies)
        return writes

    def _advance(self, copies: Sequence[tuple[NodeClaim, DisruptionCommand]]) -> list[Write]:
        """Return the next writes of one command, given each NodeClaim with its copy of the command."""
        context, state, command = self._context, self._state, copies[0][1]

        def cancel(why: str) -> list[Write]:
            return [cancel_command(context, claim, command, why) for claim, _ in copies]

        members = [each for claim, _ in copies if (each := candidate_for(state, claim))]
        reason = next((each for each in self._rules.by_priority if each.value == command.reason), None)
        if reason is None or len(members) < len(copies):
            return cancel("its reason, one of its Nodes or a NodePool that can shrink is missing")
        running = _RunningCommand(command, reason, members)
        if why := next(self._reasons_to_cancel(running), ""):
            return cancel(why)
        if untainted := [each.node for each in members if not has_disrupted_taint(each.node)]:
            return [taint_disrupted(node, f"it is to be removed as {reason.value}") for node in untainted]
        tainted_at = max(context.activity.tainted_at.get(name, context.now) for name in running.nodes)
        if not context.has_come(tainted_at + TAINTED_FOR):
            return []
        obstacle = next(self._obstacles(running), None)
        if obstacle is None:
            self._draining.update(running.nodes)
            for each in members:
                context.budgets[each.pool.name].draining.add(each.node.name)
            return [delete_claim(claim, reason, copy.message) for claim, copy in copies]
        if obstacle.final:
            return cancel(obstacle.why)
        if context.has_come(command.started + state.launch_timeout):
            return cancel(f"after {format_duration(state.launch_timeout)}, {obstacle.why}")
        return []

    def _reasons_to_cancel(self, running: _RunningCommand) -> Iterator[str]:
        """Yield the reasons to cancel the command that can be found without running the solver."""
        claims, own = self._state.claims, {each.claim.name for each in running.members}
        for name in running.command.claims:
            if name not in own and name in claims and claims[name].deleted is None:
                yield f"the command is not stored on NodeClaim {name}"
        for name in running.command.replacements:
            if name not in claims or claims[name].deleted is not None:
                yield f"its replacement {name} was not launched, or has gone"
        for each in running.members:
            if not self._rules.still_applies(running.reason, each):
                yield f"the reason no longer applies to {each.node.name}"
            if objection := self._rules.objection_to_drain(running.reason, each):
                yield f"{each.node.name} must stay, because {objection}"

    def _obstacles(self, running: _RunningCommand) -> Iterator[_DrainObstacle]:
        """Yield what keeps the drain from starting. The checks that need the solver come last."""
        context = self._context
        for name in running.command.replacements:
            if why := context.destinations.why_not_ready(name):
                yield _DrainObstacle(why, final=False)
        for pool in sorted({each.pool.name for each in running.members}):
            nodes = [each.node.name for each in running.members if each.pool.name == pool]
            if not context.budgets[pool].allows_drain(running.reason.in_budgets, nodes):
                # If replacements have been launched already, wait for the budget instead of cancelling.
                yield _DrainObstacle(
                    f"the budgets of NodePool {pool} are used up", not running.command.replacements
                )
        pods = pods_to_move(self._state, running.nodes)
        for pod in pods:
            if pod.uid not in self._destination_of:
                yield _DrainObstacle(f"pod {pod.key} would have no room elsewhere")
        for name in sorted({self._destination_of[pod.uid] for pod in pods}):
            if why := context.destinations.why_not_ready(name):
                yield _DrainObstacle(why, final=False)
        if running.reason is RemovalReason.UNDERUTILIZED and not self._fit_as_scheduled(pods):
            starting = any(self._state.is_starting(each, context.now) for each in self._state.claims.values())
            yield _DrainObstacle("its pods fit only if the scheduler follows the plan", final=not starting)

    @cached_property
    def _destination_of(self) -> dict[str, str]:
        """By pod UID, the Node or NodeClaim on which the solver places each pod that needs room."""
        return {pod.uid: name for name, pods in self._context.solution.on_existing.items() for pod in pods}

    def _fit_as_scheduled(self, pods: Sequence[Pod]) -> bool:
        """Return whether the pods' scheduler follows the plan, or else they fit wherever it puts them."""
        context = self._context
        rivals = (
            pod
            for pod in context.snapshot.pods
            if pod.uid in self._destination_of and (not pod.node or pod.node in self._draining)
        )
        return context.follows_plans(pods) or context.fit_in_any_order((*pods, *rivals), context.snapshot)
