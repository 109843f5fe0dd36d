"""Says how far a rollout has come, for its conditions, Events and metrics, and for `rollout status`.

A staged rollout updates a DaemonSet in waves of nodes, starting from its last good revision. A wave is
"soaking" while it must stay healthy before the next begins. The rollout is halted if it has stopped itself,
paused if a user has stopped it, and not enforced if Kubernetes' own DaemonSet controller can still replace
the pods.
"""

from dataclasses import dataclass

from everynode.controllers.rollout.core.waves import Step, WaveStep
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.rollouts import (
    RECONCILING,
    ROLLOUT_HALTED,
    ROLLOUT_NOT_ENFORCED,
    STAGED_ROLLOUT,
    RolloutState,
    is_paused,
)
from everynode.model.times import Instant, format_instant
from everynode.reconcile.actions import EventSpec
from everynode.reconcile.conditions import Wanted, raised


@dataclass(frozen=True, slots=True)
class RolloutSummary:
    """A rollout's state, with the numbers of its waves and nodes."""

    state: RolloutState
    targets: tuple[int, ...]
    """How many nodes are updated by the end of each wave. Waves that add no node are left out."""
    wave: int
    """The current wave's position in `targets`, counted from 1."""
    updated: int
    new_nodes: int
    """How many nodes got the new revision outside the waves, because they had no pod of the last good one."""
    paused: bool
    waiting_for: str
    soak_ends: Instant | None
    lacks_room: bool

    @classmethod
    def of(cls, decider: WaveStep, step: Step) -> "RolloutSummary":
        targets, nodes = sorted(set(decider.targets)), decider.nodes.values()
        target = decider.targets[min(step.state.wave, len(decider.targets) - 1)]
        outside = [each for each in nodes if each.new and not each.in_waves]
        return cls(
            step.state,
            tuple(targets),
            targets.index(target) + 1,
            updated=sum(each.updated for each in decider.members),
            new_nodes=len(outside) if step.state.under_way else 0,
            paused=is_paused(decider.view.daemonset),
            waiting_for=step.waiting_for,
            soak_ends=step.soak_ends,
            lacks_room=step.lacks_room,
        )

    @property
    def headline(self) -> str:
        """The message of the `Reconciling` condition.

        It has no pod counts, so that it is seldom rewritten.
        """
        wave = f"Wave {self.wave} of {len(self.targets)}, up to {self.targets[self.wave - 1]} node(s),"
        if self.state.halt_reason:
            doing = "is halted"
        elif self.paused:
            doing = "is paused"
        elif self.soak_ends is not None:
            doing = f"is soaking until {format_instant(self.soak_ends)}"
        elif self.lacks_room:
            doing = f"is waiting for {self.waiting_for}"
        else:
            doing = "is under way"
        outside = (
            f"; {self.new_nodes} new node(s) got this revision outside the waves" if self.new_nodes else ""
        )
        return f"{wave} {doing}{outside}"


def wanted_conditions(
    daemonset: DaemonSet, summary: RolloutSummary | None, unenforced: str, now: Instant
) -> Wanted:
    """Return the rollout's conditions. A `summary` of None stands for a DaemonSet that has opted out."""
    state = summary.state if summary else None
    halted = reconciling = None
    if state and state.halt_reason:
        halted = raised(daemonset, ROLLOUT_HALTED, state.halt_reason, state.halt_message, now)
    if summary and summary.state.under_way:
        reconciling = raised(daemonset, RECONCILING, STAGED_ROLLOUT, summary.headline, now)
    warning = (
        raised(daemonset, ROLLOUT_NOT_ENFORCED, "PolicyNotEnforced", unenforced, now) if unenforced else None
    )
    wanted = {ROLLOUT_HALTED: halted, ROLLOUT_NOT_ENFORCED: warning}
    foreign = (known := daemonset.condition(RECONCILING)) is not None and known.reason != STAGED_ROLLOUT
    return wanted if foreign else {**wanted, RECONCILING: reconciling}


def events_for(daemonset: DaemonSet, before: RolloutState | None, summary: RolloutSummary) -> list[EventSpec]:
    """Return the Events for a change of the stored state."""
    state = summary.state
    if state.halt_reason and (before is None or before.halt_reason != state.halt_reason):
        return [
            EventSpec(DAEMONSET, daemonset, ROLLOUT_HALTED, f"Halted the rollout: {state.halt_message}", True)
        ]
    if before is not None and before.under_way and before.revision == state.good:
        return [
            EventSpec(DAEMONSET, daemonset, "RolloutComplete", f"Revision {state.good} has passed every wave")
        ]
    if state.under_way and (before is None or (before.revision, before.wave) != (state.revision, state.wave)):
        return [EventSpec(DAEMONSET, daemonset, "WaveStarted", summary.headline)]
    return []
