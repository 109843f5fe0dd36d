"""Says where a staged rollout stands, for `everynode rollout status`.

A staged rollout takes a DaemonSet from its last good revision to a new one in waves of nodes. Each wave must
stay healthy for a time (the soak) before the next begins, and the rollout halts if it does not.
"""

from enum import Enum, auto
from typing import NamedTuple

from everynode.controllers.rollout.core.progress import RolloutProgress, RolloutView, is_run_by_everynode
from everynode.controllers.rollout.core.summary import RolloutSummary
from everynode.controllers.rollout.core.waves import Step, WaveStep, will_fit
from everynode.model.daemonsets import DaemonSet
from everynode.model.rollouts import RECONCILING, ROLLOUT_NOT_ENFORCED, Waves, rollout_state
from everynode.model.times import Instant
from everynode.placement.daemons import update_revision_of
from everynode.placement.reservation_cache import ReservationCache


class RolloutPhase(Enum):
    """Whether a staged rollout is still going, has halted or is complete."""

    UNFINISHED = auto()
    HALTED = auto()
    COMPLETE = auto()


class StatusLines(NamedTuple):
    """A rollout's phase, and the lines that describe it."""

    phase: RolloutPhase
    lines: list[str]


def status_lines(
    reservations: ReservationCache, daemonset: DaemonSet, waves: Waves, now: Instant
) -> StatusLines:
    """Describe the rollout from its stored state. Nodes are judged by the same code as in the component."""
    warning = daemonset.condition(ROLLOUT_NOT_ENFORCED)
    lines = [f"Warning: {text}." for text in (warning and warning.message, waves.error) if text]
    state, current = rollout_state(daemonset), update_revision_of(reservations.cluster, daemonset)
    if state is None or state.revision not in current.hashes:
        return StatusLines(
            RolloutPhase.UNFINISHED, [*lines, "Waiting for the rollout component to see this revision."]
        )
    view = RolloutView(daemonset, current, state, waves.soak, is_run_by_everynode(daemonset))
    progress = RolloutProgress(reservations.cluster)
    progress.refresh(view, now)
    decider = WaveStep(
        view, waves, progress.nodes, (), lambda node: will_fit(reservations, daemonset, node), now
    )

    if state.under_way:
        lines.append(f"DaemonSet {daemonset.key} is going from revision {state.good} to {state.revision}.")
        lines += _wave_lines(RolloutSummary.of(decider, Step(state)))
    if state.halt_reason:
        return StatusLines(
            RolloutPhase.HALTED, [*lines, f"Halted ({state.halt_reason}): {state.halt_message}."]
        )
    if state.under_way:
        # Take the headline from the component's condition instead of computing it. If a wave only removes
        # pods, no object records when its soak began, so only the component knows.
        headline, waiting_for = daemonset.condition(RECONCILING), decider.decide().waiting_for
        lines += [f"{headline.message}."] if headline else []
        lines += [f"Waiting for {waiting_for}."] if waiting_for else []
        return StatusLines(RolloutPhase.UNFINISHED, lines)
    alive = [each for each in progress.nodes.values() if each.alive]
    if behind := sum(bool(each.old) or each.unavailable for each in alive):
        lines.append(f"Waiting for {behind} node(s) to run the last good revision, {state.good}.")
        return StatusLines(RolloutPhase.UNFINISHED, lines)
    running = sum(each.new is not None for each in alive)
    lines.append(
        f"DaemonSet {daemonset.key} has rolled out: revision {state.good} runs on {running} node(s)."
    )
    return StatusLines(RolloutPhase.COMPLETE, lines)


def _wave_lines(summary: RolloutSummary) -> list[str]:
    """Return a line for each wave. A wave's target includes the nodes of all earlier waves."""
    lines, before = [], 0
    for number, target in enumerate(summary.targets, 1):
        updated = max(0, min(summary.updated, target) - before)
        passed = ", passed" if number < summary.wave else ""
        lines.append(f"  Wave {number}: {updated} of {target - before} node(s) updated{passed}")
        before = target
    return lines
