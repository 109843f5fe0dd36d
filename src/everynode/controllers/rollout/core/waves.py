"""Decides the next step of one rollout: its new state, and the old pods to delete now.

A staged rollout takes a DaemonSet from its last good revision to a new one in growing groups of nodes, called
waves. Within a wave it works through a batch of nodes at a time, by deleting their old pods within
`maxUnavailable` or `maxSurge` (the "budget"). The wave then soaks, which means that it must stay healthy for
a set time, and any harm halts the rollout. The stock controller is Kubernetes' own DaemonSet controller.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from everynode.controllers.rollout.core.canaries import spread
from everynode.controllers.rollout.core.evidence import Harm
from everynode.controllers.rollout.core.progress import NodeProgress, RolloutView
from everynode.model.daemonsets import REVISION_HASH, DaemonSet
from everynode.model.nodes import Node
from everynode.model.quantities import shortfall
from everynode.model.rollouts import RolloutState, Waves, is_paused
from everynode.model.times import Instant
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.daemon_nodes import PodRemoval

COVERAGE_LOST = "CoverageLost"
INVALID_ANNOTATION = "InvalidAnnotation"
BATCH = 100
"""The most nodes that are named in the stored state at once, unless the update's budget is larger."""
_MOST_IN_A_BATCH = 1000
_FIT_RECHECK = 10.0


@dataclass(frozen=True, slots=True)
class Step:
    """The next step of a rollout: its new state, the pods to delete, and what it waits for."""

    state: RolloutState
    deletions: Sequence[PodRemoval] = ()
    waiting_for: str = ""
    soak_ends: Instant | None = None
    wake_at: Instant | None = None
    lacks_room: bool = False
    """True if the only pods left to replace are on nodes where the new pod will not fit."""


@dataclass(slots=True)
class WaveStep:
    """Works out one `Step` from the progress of all nodes.

    `deleting` has the UIDs of the pods whose deletion the watch has yet to show. `fits` says whether the new
    pod will fit on a node once the old one has gone.
    """

    view: RolloutView
    waves: Waves
    nodes: Mapping[str, NodeProgress]
    deleting: Collection[str]
    fits: Callable[[Node], bool]
    now: Instant
    members: list[NodeProgress] = field(init=False)
    """The nodes in the waves that are Ready and are not being removed."""
    targets: list[int] = field(init=False)
    """How many of `members` must be updated by the end of each wave."""

    def __post_init__(self) -> None:
        self.members = [each for each in self.nodes.values() if each.in_waves and each.alive]
        self.targets = self.waves.targets(len(self.members))

    def decide(self) -> Step:
        """Return the next step: halt, stay paused, update more nodes, or wait for the wave's soak."""
        state = self.view.state
        if not state.under_way:
            return self._replace_without_waves()
        if state.halt_reason:
            return Step(state)
        if harm := self._harm():
            return Step(
                replace(state, batch=self._in_flight(), halt_reason=harm.reason, halt_message=harm.message)
            )
        if is_paused(self.view.daemonset):
            return Step(replace(state, batch=self._in_flight()), waiting_for="someone to resume it")
        target = self.targets[min(state.wave, len(self.targets) - 1)]
        pending = [each for each in self.members if each.old]
        if pending and (target >= len(self.members) or self._can_update_more(pending, target)):
            return self._update(pending, target)
        return self._soak(pending)

    def _replace_without_waves(self) -> Step:
        """Between rollouts, replace old pods with the last good revision.

        A rollback has no waves or soaks.
        """
        if self.view.daemonset.on_delete:
            return Step(self.view.state)
        outdated = [each for each in self.nodes.values() if each.old]
        due = [each for each in outdated if each.is_broken or self._fits(each)]
        wake_at = self.now + _FIT_RECHECK if len(due) < len(outdated) else None
        return Step(self.view.state, self._within_budget(due), wake_at=wake_at)

    def _can_update_more(self, pending: list[NodeProgress], target: int) -> bool:
        """Return True if more nodes can be updated without going beyond the wave's target.

        The stock controller creates no surge pod while one of its deletions is being denied, and creates
        `maxSurge` of them as soon as none is. So with that controller, a wave grows by `maxSurge` nodes at a
        time.
        """
        updated = self._updated_count()
        if self._stock_surges and updated and not any(each.is_removal for each in pending):
            return updated + self._budgets()[0] <= target
        return updated < target

    def _harm(self) -> Harm | None:
        """Return the evidence on which the rollout must halt, if there is any."""
        if self.waves.error:
            return Harm(INVALID_ANNOTATION, self.waves.error)
        losing = sum(each.old is not None for each in self.nodes.values())
        if (
            losing
            and not self.view.state.promoted_at
            and all(each.is_removal for each in self.nodes.values())
        ):
            return Harm(
                COVERAGE_LOST, f"this revision would leave the daemon on no node, and {losing} run it now"
            )
        harms = [each.verdict.harm for each in self.nodes.values() if each.verdict and each.verdict.harm]
        if not harms:
            return None
        first = min(harms)
        return Harm(
            first.reason, first.message + (f" (and {len(harms) - 1} more nodes)" if harms[1:] else "")
        )

    def _updated_count(self) -> int:
        return sum(each.updated for each in self.members)

    def _in_flight(self) -> tuple[str, ...]:
        """Return the nodes of the batch whose update has begun, and that do not have their new pod yet."""
        batch = (self.nodes.get(name) for name in self.view.state.batch)
        return tuple(
            each.node.name
            for each in batch
            if each
            and each.new is None
            and not each.is_removal
            and (not each.old or each.old.uid in self.deleting)
        )

    def _update(self, pending: list[NodeProgress], target: int) -> Step:
        """Continue a wave that has not reached its target: refill the batch, and delete its old pods."""
        state, broken = self.view.state, [each for each in pending if each.is_broken]
        in_batch = set(state.batch)
        # With `maxSurge`, the stock controller chooses the nodes to update. We choose only the removals.
        ours_to_choose = [each for each in pending if each.is_removal or not self._stock_surges]
        batch = [
            each
            for each in ours_to_choose
            if each.node.name in in_batch
            and not each.updated
            and (self._is_deleting(each) or self._fits(each))
        ]
        surge, unavailable = self._budgets()
        if len(batch) <= max(surge, unavailable):
            size = min(max(BATCH, 2 * max(surge, unavailable)), _MOST_IN_A_BATCH)
            reserved = self._updated_count() + len(batch)
            room = size if target >= len(self.members) else target - reserved
            others = [each for each in ours_to_choose if not each.updated and each.node.name not in in_batch]
            batch += self._choose(others, batch, min(size - len(batch), room))
        batch += [each for each in broken if self._fits(each)][:_MOST_IN_A_BATCH]

        names = tuple(dict.fromkeys((*self._in_flight(), *(each.node.name for each in batch))))
        deletions = self._within_budget([*batch, *self._surges_to_finish()])
        state = replace(state, batch=names)
        if batch or self._stock_surges or any(each.updated for each in pending):
            return Step(state, deletions)
        waiting_for = f"room for the new pod on {len(pending)} node(s)"
        return Step(state, deletions, waiting_for, wake_at=self.now + _FIT_RECHECK, lacks_room=True)

    def _choose(
        self, candidates: list[NodeProgress], batch: list[NodeProgress], count: int
    ) -> list[NodeProgress]:
        """Return the next `count` nodes to update.

        First come nodes whose pod is not of the last good revision, then nodes that lose the daemon, then the
        rest. Removals precede updates because the stock controller reports the rollout as complete once the
        last pod is updated.
        """
        chosen: list[NodeProgress] = []
        for tier in range(3):
            done = [each.node for each in (*batch, *chosen, *(each for each in self.members if each.updated))]
            nodes = [each.node for each in candidates if self._tier(each) == tier]
            picked = spread(nodes, done, count - len(chosen), lambda node: self._fits(self.nodes[node.name]))
            chosen += [self.nodes[node.name] for node in picked]
        return chosen

    def _tier(self, each: NodeProgress) -> int:
        if each.old is not None and each.old.labels.get(REVISION_HASH) != self.view.state.good:
            return 0
        return 1 if each.is_removal else 2

    def _soak(self, pending: list[NodeProgress]) -> Step:
        """Wait for the updated nodes to prove healthy, and then start the next wave or finish."""
        state = self.view.state
        broken = [each for each in pending if each.is_broken and self._fits(each)][:_MOST_IN_A_BATCH]
        names = tuple(dict.fromkeys((*self._in_flight(), *(each.node.name for each in broken))))
        state = replace(state, batch=names)
        finishing = [] if self._stock_surges else [each for each in pending if each.updated]
        deletions = self._within_budget([*broken, *finishing])

        verdicts = [each.verdict for each in self.nodes.values() if each.verdict]
        if waits := sorted(verdict.waiting_for for verdict in verdicts if verdict.waiting_for):
            return Step(state, deletions, waits[0] + (f", and {len(waits) - 1} more" if waits[1:] else ""))
        # Nodes that are down get the release without waves once the rollout has finished. So it must not
        # finish early just because they are the only nodes left.
        postponed = any(each.in_waves and each.old for each in self.nodes.values())
        if postponed and not self.members:
            return Step(state, deletions, "a node that is Ready and is not being removed")
        if not pending and (not postponed or state.wave >= len(self.targets) - 1):
            return Step(RolloutState(good=state.revision, revision=state.revision))
        ends = max((verdict.healthy_since or 0.0 for verdict in verdicts), default=0.0) + self.waves.soak
        if self.now < ends:
            return Step(state, deletions, soak_ends=ends, wake_at=ends)
        return Step(replace(state, wave=next_wave(self.targets, state.wave)), deletions)

    @property
    def _stock_surges(self) -> bool:
        return self.view.daemonset.surges and not self.view.own_controller

    @property
    def surges_beyond_first_wave(self) -> bool:
        return self._stock_surges and min(self._budgets()[0], len(self.members)) > self.targets[0]

    def _surges_to_finish(self) -> list[NodeProgress]:
        """Return the nodes whose old pod keeps the DaemonSet controller from starting another surge."""
        return [
            each
            for each in self.nodes.values()
            if each.old and (each.new or (self._stock_surges and each.is_removal and not each.alive))
        ]

    def _within_budget(self, nodes: Sequence[NodeProgress]) -> list[PodRemoval]:
        """Return the deletions of these nodes' old pods that `maxUnavailable` or `maxSurge` allows now.

        Nodes that are not Ready or are being removed use none of the budget, or one of them could block a
        rollback.
        """
        spent = sum(
            each.alive and (each.unavailable or (self._is_deleting(each) and not each.is_removal))
            for each in self.nodes.values()
        )
        left = self._budgets()[1] - spent
        deletions: dict[str, PodRemoval] = {}
        for each in nodes:
            if each.old is None or self._is_deleting(each) or each.old.uid in deletions:
                continue
            if each.is_removal:
                why = "the daemon may no longer run on its node"
            elif self._is_replaced(each):
                why = "its replacement is available"
            elif not each.alive or not each.old.ready or each.is_broken:
                why = "it is outdated and not working"
            elif not self.view.daemonset.surges and left + each.unavailable > 0:
                why, left = "it is outdated", left - (not each.unavailable)
            else:
                continue
            deletions[each.old.uid] = PodRemoval(each.old, why)
        return list(deletions.values())

    def _budgets(self) -> tuple[int, int]:
        """Return `maxSurge` and `maxUnavailable` as numbers of nodes."""
        return self.view.daemonset.update_budgets(sum(not each.is_removal for each in self.nodes.values()))

    def _is_replaced(self, each: NodeProgress) -> bool:
        return each.new is not None and each.new.available(self.view.daemonset.min_ready_seconds, self.now)

    def _is_deleting(self, each: NodeProgress) -> bool:
        return each.old is not None and each.old.uid in self.deleting

    def _fits(self, each: NodeProgress) -> bool:
        return each.is_removal or each.new is not None or self.fits(each.node)


def will_fit(reservations: ReservationCache, daemonset: DaemonSet, node: Node) -> bool:
    """Return True if the daemon's new pod fits on the node, in the room of the old one or beside it."""
    room = reservations.of(node)
    if any(hold.daemon.key == daemonset.key for hold in room.unfit):
        return False
    return not daemonset.surges or not shortfall(
        reservations.daemon(daemonset).requirements.requests, room.free
    )


def next_wave(targets: Sequence[int], wave: int) -> int:
    """Return the index of the next wave that adds a node, or of the last wave."""
    last = len(targets) - 1
    return next((index for index in range(wave + 1, last) if targets[index] > targets[wave]), last)
