"""Writes the PodScheduled condition and the FailedScheduling event of pods that cannot be scheduled.

A pod gets its first reason at once. If only the message changes after that, it is rewritten at growing
intervals, so that a busy cluster does not cause a write for each pending pod on every change.

The scheduling queue keeps equivalent pods in a group, which fails as one and has one message. A group has
`triggers`, the changes that it waits for, only while it is unschedulable.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from everynode.controllers.scheduler.core.queue import QueuedGroup, SchedulingQueue
from everynode.controllers.scheduler.core.tasks import Task, Timers
from everynode.model.backoff import exponential_backoff
from everynode.model.pods import POD, Pod
from everynode.model.records import Condition, Json, Key
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Outcome, Patch, Plan, Result

UNSCHEDULABLE = "Unschedulable"
SCHEDULER_ERROR = "SchedulerError"

_LONGEST_MESSAGE = 1024
_LONGEST_UPDATE_INTERVAL = 60.0
_UPDATES_PER_SECOND = 20
_RETRY_AFTER = 5.0


def not_scheduled(
    pod: Pod, reason: str, message: str, now: Instant, nominate: str | None = None
) -> Patch | None:
    """Return the patch that sets PodScheduled to False with this reason, or None if nothing differs.

    `nominate` also sets `nominatedNodeName`, and an empty string clears it. The patch is conditional on the
    pod's resourceVersion, so it cannot apply to a pod that has been bound since.
    """
    message, old = message[:_LONGEST_MESSAGE], pod.unscheduled
    status: Json = {}
    if nominate is not None and nominate != pod.nominated_node:
        status["nominatedNodeName"] = nominate or None
    events: tuple[EventSpec, ...] = ()
    if old is None or (old.reason, old.message) != (reason, message):
        since = now if old is None or old.since is None else old.since
        status["conditions"] = [Condition("PodScheduled", "False", reason, message, since).to_json()]
        events = (EventSpec(POD, pod, "FailedScheduling", message, warning=True),)
    if not status:
        return None
    return Patch(POD, pod, {"status": status}, "status", strategic=True, why=message, events=events)


class Reporter:
    """Queues the status writes for unschedulable pods. First reports go before updated messages."""

    def __init__(self, queue: SchedulingQueue, timers: Timers) -> None:
        self._queue = queue
        self._timers = timers
        self._unreported: OrderedDict[Key, None] = OrderedDict()
        self._outdated: OrderedDict[Key, None] = OrderedDict()
        self._written: dict[Key, str] = {}
        """The resourceVersion at which we patched each pod, until the watch shows a later one."""

    def on_unschedulable(self, group: QueuedGroup, now: Instant) -> None:
        """Queue the reports for a group that has just failed to schedule."""
        if not group.reported_message:
            self._start_update_interval(group, now)
        elif group.reported_message != group.message:
            self._update_message(group, now)
        if not group.keeps_nomination and group.head.nominated_node:
            group.unreported[group.head.key] = None
        self._unreported.update(group.unreported)
        group.unreported.clear()

    def on_pod(self, key: Key, group: QueuedGroup | None) -> None:
        """Handle a new version of a pod. `group` is None if the pod is no longer in the queue."""
        self._written.pop(key, None)
        if group is None:
            self._unreported.pop(key, None)
            self._outdated.pop(key, None)
        elif key in group.unreported or group.pods[key].unscheduled is None:
            (self._unreported if group.triggers else group.unreported)[key] = None

    def next(self, now: Instant) -> Task | None:
        """Return the next status write, or None if none is due."""
        while waiting := self._unreported or self._outdated:
            key, _ = waiting.popitem(last=False)
            group = self._queue.group_of(key)
            if group is None:
                continue
            if key in self._written or not group.triggers:
                # The watch has not shown our last write, or the group is about to be tried again.
                group.unreported[key] = None
                continue
            group.unreported.pop(key, None)
            pod = group.pods[key]
            nominate = None if group.keeps_nomination else ""
            if patch := not_scheduled(pod, group.reason, group.message, now, nominate):
                self._written[key] = pod.version
                return Task(Plan([[patch]]), partial(self._record_outcomes, pod))
        return None

    def _record_outcomes(self, pod: Pod, outcomes: Sequence[Outcome], now: Instant) -> None:
        def retry() -> None:
            if self._written.get(pod.key) == pod.version:
                del self._written[pod.key]
            self._unreported[pod.key] = None

        if outcomes[0].result is not Result.DONE:
            # It is retried as soon as the watch shows a newer version, or else after the timer.
            self._unreported[pod.key] = None
            self._timers.at(now + _RETRY_AFTER, retry)

    def _start_update_interval(self, group: QueuedGroup, now: Instant) -> None:
        """Record the reported message, and set the earliest time at which it may be rewritten."""
        group.reported_message = group.message
        interval = exponential_backoff(group.message_updates, first=1.0, longest=_LONGEST_UPDATE_INTERVAL)
        group.next_update_at = now + max(interval, len(group.pods) / _UPDATES_PER_SECOND)

    def _update_message(self, group: QueuedGroup, now: Instant) -> None:
        """Rewrite the group's message if that is allowed by now, or else retry the group when it is."""

        def retry_group() -> None:
            group.update_scheduled = False
            self._queue.wake(group)

        if now >= group.next_update_at:
            was_stable = now - group.next_update_at > _LONGEST_UPDATE_INTERVAL
            group.message_updates = 0 if was_stable else min(group.message_updates + 1, 8)
            self._start_update_interval(group, now)
            self._outdated.update(dict.fromkeys(group.pods))
        elif not group.update_scheduled:
            group.update_scheduled = True
            self._timers.at(group.next_update_at, retry_group)
