"""Plans disruption passes, and keeps the state that carries over from one pass to the next.

Disruption is the provisioner's removal or replacement of working nodes. A pass is one round of planning that
for the whole cluster, and a command is one decision to remove some nodes and launch their replacements. A
cool-down keeps a node that has just received evicted pods from being consolidated. The package's docstring
lists the steps.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.disruption.activity import ActivityTracker
from everynode.controllers.provisioner.core.disruption.candidates import CandidateRules, candidate_for
from everynode.controllers.provisioner.core.disruption.commands import NewCommand, new_command
from everynode.controllers.provisioner.core.disruption.context import DisruptionRules, PassContext
from everynode.controllers.provisioner.core.disruption.cool_down import CoolDowns
from everynode.controllers.provisioner.core.disruption.progress import CommandProgress
from everynode.controllers.provisioner.core.disruption.search import LastSearch, Search
from everynode.controllers.provisioner.core.disruption.selection import BlockedAt, CommandSelector
from everynode.controllers.provisioner.core.pending_writes import PendingWrites
from everynode.controllers.provisioner.core.removals import RemovalReason
from everynode.controllers.provisioner.core.solver_input import CloudState
from everynode.model.disruption_commands import command_of
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Outcome, Plan
from everynode.reconcile.expectations import Write


@dataclass(frozen=True, slots=True)
class PassMemory:
    """Results that save the next pass some work. Losing them is harmless, so they are not stored."""

    blocked_at: BlockedAt = field(default_factory=dict)
    last_search: LastSearch = field(default_factory=LastSearch)


@dataclass(frozen=True, slots=True)
class PassResult:
    """What one pass has decided."""

    writes: Sequence[Write]
    """The next steps of the commands that are in progress, and the cool-downs to store."""
    new_commands: Sequence[NewCommand]
    events: Sequence[EventSpec]
    waiting: Mapping[tuple[str, str], int]
    """By pool and reason, how many nodes are due for removal and are in no command."""
    memory: PassMemory
    wake_at: Instant | None
    search: Search | None
    """The search for consolidation to run before the next pass."""


def plan_pass(context: PassContext, memory: PassMemory) -> PassResult:
    """Advance the stored commands. If none of them needs a write, choose new ones."""
    state, rules = context.state, CandidateRules(context)
    writes = CommandProgress(context, rules).writes()
    claims = sorted(state.claims.values(), key=lambda claim: (claim.created, claim.name))
    candidates = [each for claim in claims if not command_of(claim) and (each := candidate_for(state, claim))]
    due = {
        reason: [(each, why) for each in candidates if (why := rule(each))]
        for reason, rule in rules.by_priority.items()
    }
    cool_downs, settled = CoolDowns(context, candidates), due[RemovalReason.UNDERUTILIZED]
    due[RemovalReason.UNDERUTILIZED] = [(each, why) for each, why in settled if not cool_downs.protects(each)]
    selection = CommandSelector(context, rules, memory.blocked_at, memory.last_search)
    proposals = [] if writes else selection.propose(due)
    # Two patches of one claim would conflict, and a node that is chosen for removal needs no cool-down.
    chosen = {each.claim.name for proposal in proposals for each, _ in proposal.nodes}
    writes += [patch for name, patch in cool_downs.unstored.items() if name not in chosen]
    # This list has every node that could be consolidated, under-used or not, so leave it out of `waiting`.
    del due[RemovalReason.UNDERUTILIZED]
    return PassResult(
        writes,
        [new_command(state, proposal, context.now) for proposal in proposals],
        selection.events,
        Counter((each.pool.name, reason.value) for reason, nodes in due.items() for each, _ in nodes),
        PassMemory(selection.blocked_at, selection.last_search),
        context.wake_at,
        selection.search,
    )


class DisruptionQueue:
    """The part of disruption that follows the live cache.

    A pass calls `pending_writes`, `planner`, the function that it returns, `apply` and `record_outcomes`.
    If the `PassResult` has a `search`, the caller runs it and passes the outcome to `record_search`.
    """

    def __init__(
        self,
        state: ClusterState,
        rules: DisruptionRules,
        creates: PendingWrites,
        clock: Callable[[], Instant],
    ) -> None:
        """`creates` is shared with provisioning, so that each waits to see the other's NodeClaims."""
        self._state, self._rules, self._creates = state, rules, creates
        self._writes = PendingWrites(state.cluster)
        self._activity = ActivityTracker(state, clock)
        self._memory = PassMemory()
        self.waiting: Mapping[tuple[str, str], int] = {}
        """As in the latest `PassResult`."""

    def start_term(self) -> None:
        """Forget pending writes on becoming the leader. Another leader may have used the budgets since."""
        self._writes.forget()
        self._activity.start_term()

    def pending_writes(self, now: Instant) -> Plan | None:
        """Return None if no write is pending, or else a plan that resends those with an unknown result.

        No pass may run until the watches show our writes, or it could spend a budget twice.
        """
        return self._creates.resends(now) or self._writes.resends(now)

    def planner(self, cloud: CloudState, now: Instant) -> Callable[[ClusterState], PassResult]:
        """Return the function that plans a pass. It can run on any thread, against a copy of the cache."""
        activity, memory, rules = self._activity.current(now), self._memory, self._rules
        return lambda state: plan_pass(PassContext(state, rules, cloud, activity, now), memory)

    def apply(self, result: PassResult, now: Instant) -> list[Plan]:
        """Return independent plans for a pass's writes, without commands that went stale meanwhile."""
        self._memory, self.waiting = result.memory, result.waiting
        self._writes.expect(result.writes, now)
        plans = [Plan([result.writes] if result.writes else (), result.events)]
        for command in result.new_commands:
            if command.is_current(self._state):
                self._writes.expect(command.marks, now)
                self._creates.expect(command.creates, now)
                # The command is stored first, so that a crash cannot leave a replacement without one.
                plans.append(Plan([step for step in (command.marks, command.creates) if step]))
        return plans

    def record_search(self, search: LastSearch, now: Instant) -> None:
        """Keep the outcome of a search that has just ended, for the next pass."""
        self._memory = replace(self._memory, last_search=search._replace(at=now))

    def record_outcomes(self, outcomes: Sequence[Outcome], now: Instant) -> None:
        self._writes.record_outcomes(outcomes, now)
