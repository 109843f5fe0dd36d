"""The scheduling queue, which holds pending pods in groups of equivalent pods.

When one pod of a group cannot be scheduled, neither can the others, so the whole group is marked
unschedulable after a single attempt. It returns to the active queue when one of its triggers fires.

A trigger is a change that could make the group schedulable, such as a change to one node or to any node, and
`cycle.py` defines them. A daemon is a DaemonSet's pod, and a workload is any other. A fingerprint is the hash
of a pod's needs by which the provisioner's plans refer to it.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from everynode.model.fingerprints import fingerprint
from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.times import Instant

Trigger = Hashable
"""A kind of change after which an unschedulable group should be tried again."""


class QueueOrder(NamedTuple):
    """A pod's place in the queue: by priority, then daemons before workloads, then oldest first."""

    rank: int
    """The negated priority, because lower values go first."""
    is_workload: bool
    created: Instant
    serial: int
    key: Key


@dataclass(slots=True, eq=False)
class QueuedGroup:
    """Pending pods that are equivalent for scheduling, and what has been reported on them."""

    signature: Hashable
    pods: dict[Key, Pod] = field(default_factory=dict)
    heap: list[QueueOrder] = field(default_factory=list)
    """The order of the pods. It may still have entries for pods that have left."""
    queued_as: QueueOrder | None = None
    """The group's current entry in the active queue, or None while it is unschedulable."""
    triggers: tuple[Trigger, ...] = ()
    """The changes that return it to the active queue. Empty unless it is unschedulable."""

    reason: str = ""
    message: str = ""
    """The reason and message of its last failed attempt, for the PodScheduled condition."""
    keeps_nomination: bool = False
    """Whether its pods keep their `nominatedNodeName` when the failure is reported."""
    unreported: dict[Key, None] = field(default_factory=dict)
    """The pods on which the failure has not been reported yet."""
    reported_message: str = ""
    """The message that was last reported on all of its pods."""
    message_updates: int = 0
    """How often the message has been rewritten lately. Each time lengthens the next wait."""
    next_update_at: Instant = 0.0
    update_scheduled: bool = False

    @property
    def first(self) -> QueueOrder:
        """The place in the queue of the group's first pod."""
        while self.heap[0].key not in self.pods:
            heapq.heappop(self.heap)
        return self.heap[0]

    @property
    def head(self) -> Pod:
        """The pod to schedule next."""
        return self.pods[self.first.key]


def _signature(pod: Pod) -> Hashable:
    """Return a key of everything that the filters and the daemon reservations read from a pod."""
    identity = (pod.uid, pod.nominated_node) if pod.nominated_node or pod.ephemeral_claims else None
    daemon = pod.owner if pod.is_daemon else None
    return (
        pod.requirements,
        pod.namespace,
        tuple(pod.labels.items()),
        pod.pinned_to,
        pod.claims,
        daemon,
        identity,
    )


class SchedulingQueue:
    """Holds each group either in the active queue or among the unschedulable groups."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, QueuedGroup] = {}
        self._group_of: dict[Key, QueuedGroup] = {}
        self._active: list[tuple[QueueOrder, int, QueuedGroup]] = []
        self._unschedulable: dict[Trigger, dict[QueuedGroup, None]] = {}
        self._serial = itertools.count()
        self._priorities: dict[str, Counter[int]] | None = None
        """The counts behind `priorities_of`. They are not kept until it is first called."""

    def __len__(self) -> int:
        return len(self._group_of)

    def group_of(self, key: Key) -> QueuedGroup | None:
        return self._group_of.get(key)

    def priorities_of(self, key: str) -> Counter[int]:
        """Return how many queued pods with this fingerprint have each priority."""
        if self._priorities is None:
            self._priorities = {}
            for group in self._groups.values():
                self._count(group.head, len(group.pods))
        return self._priorities.get(key) or Counter()

    def put(self, pod: Pod) -> QueuedGroup:
        """Add or update a pod, and return its group. An unschedulable group stays unschedulable."""
        key, signature = pod.key, _signature(pod)
        group = self._group_of.get(key)
        if group is not None and group.signature == signature:
            group.pods[key] = pod
            return group
        self.discard(key)
        group = self._groups.get(signature)
        if group is None:
            group = self._groups[signature] = QueuedGroup(signature)
        self._group_of[key] = group
        group.pods[key] = pod
        group.unreported[key] = None
        self._count(pod, 1)
        order = QueueOrder(
            -pod.requirements.priority, not pod.is_daemon, pod.created, next(self._serial), key
        )
        heapq.heappush(group.heap, order)
        if not group.triggers and (group.queued_as is None or order < group.queued_as):
            self._enqueue(group)
        return group

    def discard(self, key: Key) -> None:
        """Remove a pod if it is queued, and its group if that is then empty."""
        group = self._group_of.pop(key, None)
        if group is None:
            return
        self._count(group.pods.pop(key), -1)
        group.unreported.pop(key, None)
        if not group.pods:
            del self._groups[group.signature]
            self._clear_triggers(group)
            group.queued_as = None
        elif len(group.heap) > 2 * len(group.pods) + 16:
            group.heap = sorted(
                {order.key: order for order in group.heap if order.key in group.pods}.values()
            )

    def next(self) -> QueuedGroup | None:
        """Return the first active group. It stays active until it is empty or marked unschedulable."""
        while self._active:
            order, _, group = self._active[0]
            if group.queued_as is not order:
                heapq.heappop(self._active)
            elif group.first is not order:
                heapq.heappop(self._active)
                self._enqueue(group)
            else:
                return group
        return None

    def mark_unschedulable(self, group: QueuedGroup, triggers: Iterable[Trigger]) -> None:
        """Take a group out of the active queue until one of the triggers fires."""
        group.queued_as, group.triggers = None, tuple(triggers)
        for trigger in group.triggers:
            self._unschedulable.setdefault(trigger, {})[group] = None

    def awaits(self, trigger: Trigger) -> bool:
        """Return whether any unschedulable group waits for this trigger."""
        return trigger in self._unschedulable

    def wake(self, group: QueuedGroup) -> None:
        """Move a group back to the active queue, if it is unschedulable."""
        if group.triggers:
            self._clear_triggers(group)
            self._enqueue(group)

    def wake_all(self, trigger: Trigger) -> None:
        """Move every group that waits for this trigger back to the active queue."""
        for group in list(self._unschedulable.get(trigger, ())):
            self.wake(group)

    def unschedulable_above(self, trigger: Trigger, group: QueuedGroup, most: int) -> list[QueuedGroup]:
        """Return the first `most` groups that wait for the trigger and outrank `group`."""
        rank = group.first.rank
        higher = (each for each in self._unschedulable.get(trigger, ()) if each.first.rank < rank)
        return heapq.nsmallest(most, higher, key=lambda each: each.first)

    def wake_first(self, trigger: Trigger) -> None:
        """Move only the first group that waits for this trigger back to the active queue."""
        self.wake(min(self._unschedulable[trigger], key=lambda group: group.first))

    def _count(self, pod: Pod, change: int) -> None:
        if self._priorities is not None:
            key = fingerprint(pod)
            counts = self._priorities.pop(key, Counter())
            counts[pod.requirements.priority] += change
            if counts := +counts:
                self._priorities[key] = counts

    def _clear_triggers(self, group: QueuedGroup) -> None:
        for trigger in group.triggers:
            del self._unschedulable[trigger][group]
            if not self._unschedulable[trigger]:
                del self._unschedulable[trigger]
        group.triggers = ()

    def _enqueue(self, group: QueuedGroup) -> None:
        """Push a group onto the active heap, first dropping outdated entries if there are many."""
        if len(self._active) > 2 * len(self._groups) + 16:
            self._active = sorted(entry for entry in self._active if entry[2].queued_as is entry[0])
        group.queued_as = group.first
        heapq.heappush(self._active, (group.queued_as, next(self._serial), group))
