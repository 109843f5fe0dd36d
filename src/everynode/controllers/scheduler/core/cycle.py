"""The scheduling loop: take the next pod from the queue, then bind it, preempt for it or report on it.

Equivalent pods wait in the queue as one group. An unschedulable group is tried again only after one of its
*triggers* fires, which is a change that could help it. A specific trigger names one node or volume claim, and
wakes its groups at once. A shared trigger is a `ClusterEvent`, and wakes its groups when the *pause* ends.

The pause is a back-off for all groups together. Each failed attempt extends it by about ten times the
attempt's estimated CPU time, so that unschedulable pods cannot keep the scheduler busy.

Unlike kube-scheduler, this loop treats the room that a missing DaemonSet pod needs as taken ("held"). It also
follows launch plans: annotations on NodeClaims in which everynode's provisioner says which pods each new node
is for. `slots` tracks those.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from everynode.cache.volumes import claim_keys
from everynode.controllers.scheduler.core.binder import PodBinder
from everynode.controllers.scheduler.core.node_search import FitError, NodeSearch
from everynode.controllers.scheduler.core.planned_slots import PlannedSlots
from everynode.controllers.scheduler.core.preemption import (
    TERMINATION_WINDOW,
    Preemption,
    PreemptionSearch,
    SearchSteps,
)
from everynode.controllers.scheduler.core.preemptor import Preemptor
from everynode.controllers.scheduler.core.queue import QueuedGroup, SchedulingQueue, Trigger
from everynode.controllers.scheduler.core.reporter import SCHEDULER_ERROR, UNSCHEDULABLE, Reporter
from everynode.controllers.scheduler.core.tasks import Task, Timers
from everynode.model.nodes import Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.model.volumes import VOLUME_CLAIM
from everynode.placement.filters import Filters, unsupported_reason
from everynode.placement.node_arrays import NodeArrays
from everynode.reconcile.actions import earliest

_NODES_REFRESHED_AT_ONCE = 256
_MOST_HIGHER_PRIORITY_CHECKS = 16
_PAUSE_PER_ATTEMPT = 0.002
_PAUSE_PER_NODE_CHECKED = 0.0001
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 10.0
_RETRY_AFTER_ERROR = 30.0


class SchedulingError(Exception):
    """Scheduling the pod with this key raised an exception. It is retried later, and the loop can go on."""


class ClusterEvent(Enum):
    """The changes that many groups of pods wait for. A node's name or a claim's key can also be a trigger."""

    ANY_NODE = auto()
    """Any node has changed, or the pods on it."""
    RULES = auto()
    """A DaemonSet, a storage object or a namespace has changed."""
    PLANS = auto()
    """A NodeClaim's launch plan, its planned moves or its startup progress has changed."""
    PREEMPTION_DONE = auto()
    """No preemption is in progress any longer."""


@dataclass(slots=True)
class PreemptionRun:
    """A search for victims in progress. It can take a second, so each `advance` checks only one node."""

    group: QueuedGroup
    filters: Filters
    fit_error: FitError
    search: PreemptionSearch
    steps: SearchSteps
    cluster_changed: bool = False
    """Whether the cluster has changed since the search began."""


class SchedulingLoop:
    """The scheduler's state for as long as this replica leads. `Scheduler` tells it about changes."""

    def __init__(self, arrays: NodeArrays, name: str, results: Counter[str]) -> None:
        self.timers = Timers()
        self.queue = SchedulingQueue()
        self.reporter = Reporter(self.queue, self.timers)
        self._arrays, self._name, self._results = arrays, name, results
        self._cluster = arrays.reservations.cluster
        self.slots = PlannedSlots(self._cluster, self.queue)
        self.binder = PodBinder(self._cluster, self.timers, self.update_pod)
        on_preemption_ended = partial(self.changed, shared=ClusterEvent.ANY_NODE)
        self.preemptor = Preemptor(self._cluster, self.timers, self.update_pod, on_preemption_ended)
        self._preemption_run: PreemptionRun | None = None
        self._fired: set[Trigger] = set()
        """The shared triggers that have fired. Their groups are woken when the pause ends."""
        self._changed_nodes: set[Trigger] = set()
        """The nodes that have changed since the unschedulable groups were last tried."""
        self._paused_until = 0.0
        """Until this time, shared triggers wake no groups."""
        self._failed_requirements: dict[PodRequirements, str] = {}
        """The failure message for pod requirements that fit nowhere. Any change clears it."""
        for pod in sorted(self._cluster.unbound_pods(), key=lambda pod: pod.created):
            if not self.update_pod(pod.key) and pod.requirements.scheduler_name == name:
                self.binder.resume(pod)

    @property
    def wake_at(self) -> Instant | None:
        """When to call `advance` again if nothing changes before then."""
        return earliest(self.timers.next, self._paused_until if self._fired else None)

    def update_pod(self, key: Key) -> bool:
        """Add, update or remove a pod in the queue to match the cache. Return True if it is queued."""
        pod = self._cluster.pods.get(key)
        group = None
        if pod is None or pod.node or not pod.active:
            self.binder.forget(key)
        elif self._is_ours(pod) and key not in self.binder and pod not in self.preemptor:
            group = self.queue.put(pod)
            if key in group.unreported and not self._fired.isdisjoint(group.triggers):
                # Try again now, so that the new pod is not given a reason that may be out of date.
                self.queue.wake(group)
        if group is None:
            self.queue.discard(key)
        self.reporter.on_pod(key, group)
        return group is not None

    def changed(self, trigger: Trigger | None, shared: ClusterEvent) -> bool:
        """Handle a change in the cluster. Return True if the loop has new work.

        Groups that wait for the specific `trigger` are woken now. Those that wait for the `shared` event are
        woken when the pause ends.
        """
        self._failed_requirements.clear()
        if self._preemption_run is not None:
            self._preemption_run.cluster_changed = True
            if isinstance(trigger, str):
                self._preemption_run.search.changed.add(trigger)
        if self.queue.awaits(shared):
            self._changed_nodes.add(trigger)
        woken = trigger is not None and self.queue.awaits(trigger)
        if woken:
            self.queue.wake_all(trigger)
        if shared not in self._fired and self.queue.awaits(shared):
            self._fired.add(shared)
            return True
        return woken

    def catch_up(self, now: Instant) -> None:
        """Run due timers, finish preemptions and wake groups. Call this before a series of `advance`."""
        self.timers.run_due(now)
        self.slots.refresh(now)
        self.preemptor.finish_visible()
        if self._fired and now >= self._paused_until:
            for trigger in self._fired:
                self.queue.wake_all(trigger)
            self._fired.clear()
            self._changed_nodes.clear()

    def advance(self, now: Instant) -> Task | bool:
        """Do a bounded amount of work. Return a task to execute, or else whether there is more to do."""
        if task := self.binder.next(now):
            return task
        if not self.preemptor.nominating and self.queue.awaits(ClusterEvent.PREEMPTION_DONE):
            self.queue.wake_first(ClusterEvent.PREEMPTION_DONE)
        if self._preemption_run is not None and self._preemption_run.group.queued_as is None:
            self._preemption_run = None  # Its group has left the active queue.
        group = self.queue.next() if self._preemption_run is None else self._preemption_run.group
        if group is None:
            return False
        # A pod that may go to any node needs the arrays of all nodes to be up to date.
        if not group.head.pinned_to and not self._arrays.refresh(_NODES_REFRESHED_AT_ONCE):
            return True
        pod = group.head
        try:
            return (
                self._schedule_one(group, now)
                if self._preemption_run is None
                else self._continue_preemption(self._preemption_run, now)
            ) or True
        except Exception as error:
            self._preemption_run = None
            # A bug that one pod triggers must not stop the scheduling of all the others.
            if self.queue.group_of(pod.key) is not group:
                raise
            self._mark_unschedulable(
                group, f"everynode failed on this pod: {error!r}", [ClusterEvent.RULES], now
            )
            group.reason = SCHEDULER_ERROR
            self.timers.at(now + _RETRY_AFTER_ERROR, partial(self.queue.wake, group))
            raise SchedulingError(pod.key) from error

    def _is_ours(self, pod: Pod) -> bool:
        """Return whether the pod names this scheduler, has no scheduling gates, and is not assumed."""
        ours = pod.requirements.scheduler_name == self._name and not pod.requirements.gates
        return ours and self._cluster.ledger.get(pod) is None

    def _schedule_one(self, group: QueuedGroup, now: Instant, found: Preemption | None = None) -> Task | None:
        """Try to schedule the first pod of a group.

        `found` is the result of a finished search for victims. It is checked again, because the cluster may
        have changed during the search.
        """
        pod = group.head
        if why := unsupported_reason(pod, self._cluster):
            self._mark_unschedulable(
                group, f"everynode cannot place this pod: {why}.", [ClusterEvent.RULES], now
            )
            return None
        filters = Filters(self._cluster, pod, self.preemptor.nominating)
        if filters.mounts and filters.mounts.obstacle:
            message = f"0/{len(self._cluster.nodes)} nodes are available: {filters.mounts.obstacle}."
            self._mark_unschedulable(group, message, [ClusterEvent.RULES, *_claim_triggers(pod)], now)
            return None
        if pod.requirements in self._failed_requirements and _only_requirements_matter(filters):
            self._mark_unschedulable(
                group, self._failed_requirements[pod.requirements], _triggers(filters), now, attempts=0.1
            )
            return None
        node_search = NodeSearch(self._arrays, filters)
        choice = node_search.planned(self.slots, now) if self.slots else node_search.best()
        if isinstance(choice, Node):
            return (
                None
                if self._yields_to_higher_priority(group, choice)
                else self._place(filters, choice, now, "it fits")
            )
        if choice is not None:
            triggers = [*_triggers(filters), ClusterEvent.PLANS]
            self._mark_unschedulable(group, choice.message, triggers, now, choice.nodes_checked)
            self.timers.at(choice.until, partial(self.queue.wake, group))
            return None
        return self._preempt_or_fail(group, filters, node_search.fit_error(), now, found)

    def _yields_to_higher_priority(self, group: QueuedGroup, node: Node) -> bool:
        """Wake higher-priority groups that fit on this node. Return True if one goes first.

        Without this, a new pod could take room that came free during the pause, ahead of an unschedulable pod
        with a higher priority.
        """
        if node.name not in self._changed_nodes:
            return False
        self._changed_nodes.remove(node.name)
        for higher in self.queue.unschedulable_above(
            ClusterEvent.ANY_NODE, group, _MOST_HIGHER_PRIORITY_CHECKS
        ):
            filters = Filters(self._cluster, higher.head, self.preemptor.nominating)
            if NodeSearch(self._arrays, filters).admits(node):
                self.queue.wake(higher)
        return self.queue.next() is not group

    def _place(self, filters: Filters, node: Node, now: Instant, why: str) -> Task:
        """Take the pod out of the queue, and start binding it to the node."""
        self._results["placed"] += 1
        self._dequeue(filters.pod)
        task = self.binder.start(filters.pod, node, filters.mounts, now, why)
        # This change only took room, so `_yields_to_higher_priority` need not check the node again.
        self._changed_nodes.discard(node.name)
        return task

    def _dequeue(self, pod: Pod) -> None:
        self.queue.discard(pod.key)
        self.reporter.on_pod(pod.key, None)

    def _preempt_or_fail(
        self,
        group: QueuedGroup,
        filters: Filters,
        fit_error: FitError,
        now: Instant,
        found: Preemption | None,
    ) -> Task | None:
        """Handle a pod that fits nowhere: wait for earlier victims, search for new ones, or preempt."""
        pod, message, triggers = filters.pod, fit_error.message, _triggers(filters)
        search = PreemptionSearch(self._arrays.reservations, filters, now)
        nominated = self._cluster.nodes.get(pod.nominated_node)
        if nominated is not None and (until := search.waits_until(nominated)) is not None:
            self._wait_as_nominee(group, filters, fit_error, now, until)
            return None
        candidates = self._candidates(pod, fit_error)
        if candidates and self.preemptor.must_wait(pod):
            triggers.append(ClusterEvent.PREEMPTION_DONE)
            self._mark_unschedulable(
                group, message, triggers, now, fit_error.nodes_checked, keep_nomination=True
            )
            return None
        if found is None:
            self._preemption_run = PreemptionRun(group, filters, fit_error, search, search.steps(candidates))
            return self._continue_preemption(self._preemption_run, now)
        node = self._cluster.nodes.get(found.node.name)
        if node is None or (preemption := search.on(node, found.tier)) is None:
            self._mark_unschedulable(group, message, triggers, now, fit_error.nodes_checked)
            self._fired.update(triggers)  # The result was out of date, so search again when the pause ends.
            return None
        if node is nominated and preemption.awaited and not preemption.victims:
            self._wait_as_nominee(group, filters, fit_error, now, now + TERMINATION_WINDOW)
            return None
        return self._preempt(filters, preemption, message, now)

    def _wait_as_nominee(
        self, group: QueuedGroup, filters: Filters, fit_error: FitError, now: Instant, until: Instant
    ) -> None:
        """Let a pod keep its nomination while it waits for terminating pods, until `until` at most."""
        self._mark_unschedulable(
            group, fit_error.message, _triggers(filters), now, fit_error.nodes_checked, keep_nomination=True
        )
        if until < math.inf:
            self.timers.at(until, partial(self.queue.wake, group))

    def _continue_preemption(self, run: PreemptionRun, now: Instant) -> Task | None:
        """Search one more node for victims. When the search ends, act on its result."""
        try:
            return next(run.steps)
        except StopIteration as end:
            self._preemption_run, found = None, end.value
        if found is not None:
            return self._schedule_one(run.group, now, found)
        message, triggers = run.fit_error.message, _triggers(run.filters)
        self._mark_unschedulable(
            run.group, message, triggers, now, run.fit_error.nodes_checked + run.search.cost
        )
        if run.cluster_changed:
            self._fired.update(triggers)
        elif _only_requirements_matter(run.filters):
            self._failed_requirements[run.filters.pod.requirements] = message
        return None

    def _preempt(self, filters: Filters, preemption: Preemption, message: str, now: Instant) -> Task:
        """Start the preemption, or bind the pod at once if it only takes room held for daemons."""
        if preemption.immediate:
            daemons = ", ".join(hold.daemon.key for hold in preemption.taken)
            return self._place(filters, preemption.node, now, f"it outranks {daemons}, whose room it takes")
        self._results["preempting"] += 1
        self._dequeue(filters.pod)
        return self.preemptor.start(filters.pod, preemption, message, now)

    def _candidates(self, pod: Pod, fit_error: FitError) -> list[Node]:
        """Return the nodes to search for victims: the nominated node, then by lowest pod priority."""
        if not pod.requirements.preempts:
            return []
        rows, arrays = fit_error.resolvable, self._arrays
        if not pod.pinned_to:
            rows = [row for row in rows if arrays.lowest_priority[row] < pod.requirements.priority]
            rows.sort(key=arrays.lowest_workload_priority.__getitem__)
        nodes = filter(None, map(arrays.rows.nodes.__getitem__, rows))
        return sorted(nodes, key=lambda node: node.name != pod.nominated_node)

    def _mark_unschedulable(
        self,
        group: QueuedGroup,
        message: str,
        triggers: Sequence[Trigger],
        now: Instant,
        nodes_checked: int = 0,
        attempts: float = 1.0,
        keep_nomination: bool = False,
    ) -> None:
        """Set a group aside until a trigger fires, report why, and extend the pause.

        `nodes_checked` and `attempts` estimate what the failed attempt cost. Reusing an earlier failure
        counts as a fraction of an attempt.
        """
        self._results["unschedulable"] += 1
        pause = attempts * _PAUSE_PER_ATTEMPT + nodes_checked * _PAUSE_PER_NODE_CHECKED
        until = max(max(self._paused_until, now) + pause, now + _SHORTEST_PAUSE)
        self._paused_until = min(until, now + _LONGEST_PAUSE)
        group.reason, group.message, group.keeps_nomination = UNSCHEDULABLE, message, keep_nomination
        self.queue.mark_unschedulable(group, triggers)
        self.reporter.on_unschedulable(group, now)


def _only_requirements_matter(filters: Filters) -> bool:
    """Return whether the result for this pod holds for every pod with the same requirements.

    Pods of a StatefulSet or an indexed Job each have their own labels, and so their own group. The labels
    rarely affect scheduling, so one failure can stand for all of them.
    """
    pod = filters.pod
    plain = not (pod.pinned_to or pod.claims or pod.is_daemon)
    return plain and not filters.topology.blocked_domains() and not filters.nominated_nodes()


def _claim_triggers(pod: Pod) -> list[Trigger]:
    return [(VOLUME_CLAIM, key) for key in claim_keys(pod)]


def _triggers(filters: Filters) -> list[Trigger]:
    """Return the changes that could make this pod schedulable."""
    pod = filters.pod
    triggers = [ClusterEvent.RULES, *_claim_triggers(pod)]
    if pod.pinned_to:
        triggers.append(pod.pinned_to)
    if not pod.pinned_to or pod.claims or filters.topology.blocked_domains():
        triggers.append(ClusterEvent.ANY_NODE)
    return triggers
