"""Chooses the commands that findings suggest. None breaks a disruption budget or leaves a node cordoned.

There are two remedies. A rollback is suggested if the DaemonSet's last update is the likely cause. Otherwise
a full node gets `everynode fix`, which evicts workloads to make room for the daemon. "Suspect growth" is a
CPU or memory request that has at least tripled, and by a large amount. A `RoomCause` says why a node is full.
"""

import shlex
from dataclasses import replace
from functools import cached_property

from msgspec.structs import replace as replace_field

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Problem
from everynode.diagnosis.core.refusals import advice_on_changed_fields, certain_refusal
from everynode.diagnosis.core.wording import count
from everynode.model.causes import Cause
from everynode.model.daemonsets import REVISION_HASH, ControllerRevision, DaemonSet
from everynode.model.nodes import Node
from everynode.model.pods import POD
from everynode.model.quantities import minus, shortfall
from everynode.model.requests import clashing_ports
from everynode.placement.daemon_coverage import earlier_revisions
from everynode.placement.daemons import matching_revisions, rollback_command
from everynode.placement.evictability import EvictionBlocker, eviction_blocker
from everynode.placement.node_shortfall import NodeShortfall
from everynode.placement.pod_health import is_serving
from everynode.placement.room_causes import RoomCause
from everynode.placement.suspect_growth import SuspectGrowth, suspect_growth
from everynode.placement.victim_set import smallest_victim_set

_MOST_MOVES_COUNTED = 3
_RECENT_UPDATE = 3600.0
"""Seconds for which an update that has replaced every pod is still suspected of their failure."""
_ROOM_CAUSES = (Cause.ROOM_TAKEN, Cause.ADDED_LATER, Cause.UNKNOWN)
"""The causes that moving workloads can cure."""
_FIX_FLAGS: dict[tuple[EvictionBlocker, ...], str] = {
    (): "",
    (EvictionBlocker.LOCAL_STORAGE,): " --evict-local-storage",
    (EvictionBlocker.JOB,): " --evict-jobs",
    (EvictionBlocker.LOCAL_STORAGE, EvictionBlocker.JOB): " --evict-local-storage --evict-jobs",
}
"""The flags of `everynode fix` that waive each set of eviction blockers, from the mildest."""


class DaemonRemedies:
    """Adds commands to the problems of one DaemonSet."""

    def __init__(self, context: DiagnosisContext, daemonset: DaemonSet) -> None:
        self._context = context
        self._daemonset = daemonset
        self._fix = shlex.join(("everynode", "fix", f"ds/{daemonset.name}", "-n", daemonset.namespace))
        self._growth: dict[bool, SuspectGrowth | None] = {}

    def for_lack_of_room(self, problem: Problem, room: RoomCause) -> Problem:
        """Add the rollback if the last update is to blame, or else `everynode fix` if that can help."""
        node, previous = room.shortage.node, room.change.previous
        eviction_helps = room.cause in _ROOM_CAUSES
        if room.cause is Cause.PORT_CLASH:
            return self._for_port_clash(problem, room.shortage)
        if growth := self._suspect_growth(node):
            anyway = f" If that is intended, run `{self._fix} --allow-growth`." if eviction_helps else ""
            step = f"The fault is that {growth.description}.{anyway}"
            return _rolling_back(problem, step, growth.rollback_command)
        if room.cause is Cause.NODE_TOO_SMALL and previous and _fitted_before(room):
            step = "The daemon fitted on this node before its requests grew."
            return _rolling_back(problem, step, rollback_command(self._daemonset, previous.number))
        return self._with_fix(problem, room) if eviction_helps else problem

    def for_failing_pod(self, problem: Problem) -> Problem:
        """Add the rollback to the problem of an up-to-date pod, if the last update is to blame."""
        if self._revision_that_worked is None:
            return problem
        step = "No pod of the current revision works, so the last update is the likely cause."
        look = "".join(f" For details, run `{command}`." for command in problem.commands)
        return self._with_rollback(problem, f"{step}{look}", self._revision_that_worked)

    def for_refusal(self, problem: Problem) -> Problem:
        """Add the rollback to a refusal of the API server, if it is about something that the update added."""
        revision = self._revision_that_worked
        if revision is None or problem.advice not in self._advice_on_changed_fields:
            return problem
        step = "The last update put that into the template, so you can also roll it back."
        return self._with_rollback(problem, step, revision)

    def _for_port_clash(self, problem: Problem, shortage: NodeShortfall) -> Problem:
        """Add the rollback if the node predates the last update, which added every port that clashes."""
        previous = self._revision_that_worked
        if previous is None or previous.template is None or not self._predates_update(shortage.node):
            return problem
        clashing = [port for port, _ in (*shortage.port_holders(), *shortage.ports_reserved())]
        if clashing_ports(clashing, previous.template.requirements.ports):
            return problem
        step = "The last update added that port, so you can also roll it back."
        return self._with_rollback(problem, step, previous)

    def _with_rollback(self, problem: Problem, step: str, revision: ControllerRevision) -> Problem:
        """Add the command that rolls back to `revision`. The problem keeps its own advice."""
        return replace(problem, step=step, commands=(rollback_command(self._daemonset, revision.number),))

    def _predates_update(self, node: Node) -> bool:
        return all(node.created <= each.created for each in self._current_revisions)

    def _with_fix(self, problem: Problem, room: RoomCause) -> Problem:
        """Add the `everynode fix` command to the problem, and say which pods would have to move."""
        shortage, node = room.shortage, room.shortage.node
        priority = shortage.hold.requirements.priority
        peers = [pod for pod in reversed(shortage.workloads) if pod.requirements.priority <= priority]
        # Use the mildest flags with which enough pods may be evicted.
        for waived, flags in _FIX_FLAGS.items():
            movable = [pod for pod in peers if not eviction_blocker(pod, self._context.now, waived)]
            if shortage.fits_without(movable):
                victims = smallest_victim_set(
                    shortage.short, (), movable, _MOST_MOVES_COUNTED, lambda _: True, lambda _: True
                ).pods
                if victims:
                    step = f"On {node.name}, moving {count(len(victims), 'pod')} is enough."
                else:
                    step = f"On {node.name}, many pods must move, so you may have to raise --max-evictions."
                return replace(problem, step=step, commands=(f"{self._fix}{flags}",))
        step = f"On {node.name}, the pods in the way may not be evicted. This shows why:"
        return replace(problem, step=step, commands=(f"{self._fix} --dry-run",))

    def _suspect_growth(self, node: Node) -> SuspectGrowth | None:
        """Return `suspect_growth`, cached by the node's age, which is all that it reads of the node."""
        predates_update = self._predates_update(node)
        if predates_update not in self._growth:
            self._growth[predates_update] = suspect_growth(self._context.cluster, self._daemonset, node)
        return self._growth[predates_update]

    @cached_property
    def _advice_on_changed_fields(self) -> set[str]:
        """The advice of the refusals that a rollback would end. There are none if it would be refused too."""
        before = self._revision_that_worked.template if self._revision_that_worked else None
        if before is None or certain_refusal(self._context, replace_field(self._daemonset, template=before)):
            return set()
        return advice_on_changed_fields(before, self._daemonset.template)

    @cached_property
    def _current_revisions(self) -> list[ControllerRevision]:
        return matching_revisions(self._context.cluster, self._daemonset)

    @cached_property
    def _revision_that_worked(self) -> ControllerRevision | None:
        """The revision to go back to, if no current pod works and an earlier revision did or may have."""
        context, daemonset = self._context, self._daemonset
        current = context.reservations.daemon(daemonset).update_revision
        pods = context.cluster.owned_by(POD, daemonset)
        serving = [pod for pod in pods if is_serving(pod, context.now)]
        if any(map(current.covers, serving)):
            return None
        earlier = earlier_revisions(context.cluster, daemonset)
        hashes = {pod.labels.get(REVISION_HASH) for pod in serving}
        if in_use := next((each for each in earlier if each.hash in hashes), None):
            return in_use
        updated = max((max(each.created, each.written) for each in self._current_revisions), default=0.0)
        return earlier[0] if earlier and context.is_recent(updated, _RECENT_UPDATE) else None


def _rolling_back(problem: Problem, step: str, command: str) -> Problem:
    """Add a rollback command, and replace the problem's advice, because the rollback is the only remedy."""
    return replace(problem, advice="Roll the DaemonSet's last update back.", step=step, commands=(command,))


def _fitted_before(room: RoomCause) -> bool:
    """Return whether the node predates the daemon's growth, and that growth is all that is lacking."""
    if room.change.requests is None or room.shortage.node.created > room.change.at:
        return False
    before, after = room.change.requests
    return not shortfall(room.shortage.short, minus(after, before))
