"""Plans the conditions of DaemonSets that the stock controller runs.

That controller sets no conditions itself, and it preserves the ones that others set.

The stock controller is Kubernetes' own, and the conditions say why a DaemonSet's pods are missing.
`DaemonHealth` computes them. This module adds whether the API server is refusing to create the pods, which it
can learn only from that controller's FailedCreate events.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.events import DAEMONSET_EVENT, Event
from everynode.model.pods import POD, Pod
from everynode.model.records import Key, key_of
from everynode.model.times import Instant
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.actions import Plan, earliest
from everynode.reconcile.conditions import condition_changes, status_patch
from everynode.reconcile.daemonset_conditions import DaemonHealth
from everynode.reconcile.pod_control import FAILED_CREATE

_EVENT_PREFIX = re.compile(r"(\(combined from similar events\): )?(Error creating: )?")
_RANDOM_SUFFIX = 5
_LONGEST_PREFIX = 58
_NEW_GENERATION_GRACE = 10.0
"""Seconds for which FailedCreate events from an earlier generation are ignored.

The stock controller drops repeated events, so a refusal that continues may cause no new one. If no pod
appears in this time, the old events are therefore taken to still apply.
"""


@dataclass(slots=True)
class _RefusalEvidence:
    """What is needed to tell whether a DaemonSet's FailedCreate events still apply."""

    last_created: Instant
    """When its newest pod was created."""
    resolved: frozenset[str] = frozenset()
    """The resourceVersions of events from before it last had all of its pods. They are ignored."""
    from_old_generation: frozenset[str] = frozenset()
    """The resourceVersions of events about an earlier generation. They are ignored until `grace_ends`."""
    grace_ends: Instant | None = 0.0
    """None after a new generation is seen. The next `plan` sets it, since only that knows the time."""


class DaemonConditionPlanner:
    """Plans status patches for DaemonSets. It calls `wake(key)` when a DaemonSet needs a new `plan`."""

    def __init__(
        self,
        reservations: ReservationCache,
        wake: Callable[[Key], None],
        missing_after: float,
        set_stalled: bool = False,
    ) -> None:
        cluster = self._cluster = reservations.cluster
        self._wake = wake
        self._health = DaemonHealth(reservations, missing_after, set_stalled, wake)
        self._failures = cluster.index(
            DAEMONSET_EVENT, lambda event: event.about.uid if event.reason == FAILED_CREATE else None
        )
        self._evidence: dict[str, _RefusalEvidence] = {}
        """By the DaemonSet's UID."""
        cluster.subscribe(DAEMONSET, self._on_daemonset)
        cluster.subscribe(DAEMONSET_EVENT, self._on_event)
        cluster.subscribe(POD, self._on_pod)

    def start_over(self) -> None:
        """Forget the times recorded while this replica last led. Call it whenever it becomes the leader."""
        self._health.start_over()

    def plan(self, key: Key, now: Instant) -> Plan:
        """Return the patch of the DaemonSet's conditions, if they have changed, and when to look again."""
        daemonset = self._cluster.daemonsets.get(key)
        if daemonset is None or daemonset.deleted is not None:
            return Plan()
        evidence = self._evidence[daemonset.uid]
        if evidence.grace_ends is None:
            evidence.grace_ends = now + _NEW_GENERATION_GRACE
        in_grace = now < evidence.grace_ends
        wanted, wake_at = self._health.conditions(
            daemonset, self._refusal(daemonset, evidence, in_grace), now
        )
        if in_grace:
            wake_at = earliest(wake_at, evidence.grace_ends)
        if changes := condition_changes(daemonset, wanted):
            patch = status_patch(DAEMONSET, daemonset, {}, changes, "its conditions changed")
            return Plan([[patch]], wake_at=wake_at)
        return Plan(wake_at=wake_at)

    def _refusal(self, daemonset: DaemonSet, evidence: _RefusalEvidence, in_grace: bool) -> str | None:
        """Return the API server's refusal, if the DaemonSet lacks pods and none has been created since."""
        ignored = evidence.resolved | evidence.from_old_generation if in_grace else evidence.resolved
        events = (event for event in self._failures[daemonset.uid] if event.version not in ignored)
        event = max(events, key=lambda event: (event.last_seen, event.name), default=None)
        published = daemonset.condition(REPLICA_FAILURE)
        if event is not None:
            text, when = refusal_in(event), event.last_seen
        elif published is not None and published.holds and not in_grace:
            # Events expire after an hour, so fall back on the condition that we published.
            text, when = published.message, published.since or 0.0
        else:
            return None
        if _lacks_pods(daemonset):
            # Times are whole seconds, and a quota may admit one pod of a batch and refuse the next.
            return text if evidence.last_created <= when else None
        return text if _awaits_surge(daemonset) and evidence.last_created < when else None

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new is None:
            self._evidence.pop(old.uid if old else "", None)
            return
        if old is None:
            pods = self._cluster.owned_by(POD, new)
            self._evidence[new.uid] = _RefusalEvidence(max((pod.created for pod in pods), default=0.0))
        else:
            evidence = self._evidence[new.uid]
            so_far = frozenset(event.version for event in self._failures[new.uid])
            if new.generation != old.generation:
                evidence.from_old_generation, evidence.grace_ends = so_far, None
            if _is_short(old) and not _is_short(new):
                evidence.resolved = so_far
        self._wake(new.key)

    def _on_event(self, old: Event | None, new: Event | None) -> None:
        if new is not None and new.reason == FAILED_CREATE:
            self._wake(key_of(new.about.namespace, new.about.name))

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new is None or new.owner is None:
            return
        evidence = self._evidence.get(new.owner.uid)
        if evidence is not None and new.created > evidence.last_created:
            evidence.last_created = new.created
            self._wake(key_of(new.namespace, new.owner.name))


def _lacks_pods(daemonset: DaemonSet) -> bool:
    return daemonset.counts.current_number_scheduled < daemonset.counts.desired_number_scheduled


def _awaits_surge(daemonset: DaemonSet) -> bool:
    """Return whether an update with maxSurge still has pods to create."""
    counts = daemonset.counts
    return daemonset.surges and counts.updated_number_scheduled < counts.desired_number_scheduled


def _is_short(daemonset: DaemonSet) -> bool:
    return _lacks_pods(daemonset) or _awaits_surge(daemonset)


def refusal_in(event: Event) -> str:
    """Return the API server's message from a FailedCreate event, without the pod name's random suffix."""
    text = _EVENT_PREFIX.sub("", event.message, count=1)
    prefix = f"{event.about.name}-"
    return re.sub(f'"{re.escape(prefix[:_LONGEST_PREFIX])}[a-z0-9]{{{_RANDOM_SUFFIX}}}"', f'"{prefix}"', text)
