"""Reads what the `rollout` component has stored on a DaemonSet, for `check` and `wait`.

In a staged rollout, everynode replaces a DaemonSet's pods in waves of nodes, and halts if a wave goes wrong.
`waves` is the DaemonSet's setting for that, and `state` is the progress that the component has recorded.
"""

import shlex
from typing import NamedTuple

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Problem
from everynode.model.causes import Cause
from everynode.model.daemonsets import DaemonSet
from everynode.model.rollouts import RECONCILING, ROLLOUT_NOT_ENFORCED, is_paused, rollout_state, waves_of
from everynode.reconcile.deployment_rollout import is_observed


class StagedRollout(NamedTuple):
    """The state of a DaemonSet's staged rollout, as `check` and `wait` report it."""

    halt: Problem | None = None
    waiting_for: str = ""
    """Set for as long as a staged rollout is unfinished."""
    paused: bool = False
    notes: tuple[str, ...] = ()


def staged_rollout(context: DiagnosisContext, daemonset: DaemonSet) -> StagedRollout:
    """Return how the DaemonSet's staged rollout stands. Without `waves`, all fields are empty."""
    waves, state = waves_of(daemonset), rollout_state(daemonset)
    if waves is None:
        return StagedRollout()
    subject, warning = f"Updates of DaemonSet {daemonset.key}", daemonset.condition(ROLLOUT_NOT_ENFORCED)
    if state is None:
        return StagedRollout(notes=(f"{subject} are not staged: the rollout component has not taken it on.",))
    notes: tuple[str, ...] = (f"{subject} will halt: {waves.error}.",) if waves.error else ()
    notes += (f"{subject} may not be staged: {warning.message}.",) if warning else ()

    # Ignore a state that is about an earlier revision: just after a fix is applied, it still has the old
    # halt. Without ControllerRevisions to compare with, go by the DaemonSet's `observedGeneration`.
    hashes = context.reservations.daemon(daemonset).update_revision.hashes
    if not (state.revision in hashes if context.revisions(daemonset) else is_observed(daemonset)):
        return StagedRollout(waiting_for="the rollout component to see this revision", notes=notes)
    if state.halt_reason:
        target = shlex.join((f"ds/{daemonset.name}", "-n", daemonset.namespace))
        halt = Problem(
            Cause.ROLLOUT_HALTED,
            "The staged rollout is halted.",
            f"{state.halt_reason}: {state.halt_message}.",
            "Apply a fix, or roll back. If the release is not at fault, resume or promote the rollout.",
            commands=(f"everynode rollout {'undo' if state.under_way else 'status'} {target}",),
        )
        return StagedRollout(halt, "someone to end the halt of its staged rollout", notes=notes)
    if not state.under_way:
        return StagedRollout(notes=notes)
    if is_paused(daemonset):
        return StagedRollout(waiting_for="someone to resume its staged rollout", paused=True, notes=notes)
    headline = daemonset.condition(RECONCILING)
    return StagedRollout(
        waiting_for="its staged rollout" + (f" ({headline.message})" if headline else ""), notes=notes
    )
