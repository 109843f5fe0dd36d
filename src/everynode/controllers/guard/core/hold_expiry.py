"""Decides when a hold's timer pauses, when it expires, and when it is dropped.

A hold is room on one node that the guard keeps free for one daemon, by refusing other pods' bindings. Its
timer starts at the first refusal, and after `--max-hold` those pods are admitted, so that a daemon which
never comes cannot block a node. The timer is dropped once the daemon's current pod is bound. A daemon is
starved if it no longer fits on its node.

The room rule lists a node's holds in `holds` if they fit and in `unfit` if not. A `missing` hold is for a
daemon with no running pod there. A DaemonSet is "defended" on a node once a pod was refused that would surely
have taken its room. The node counts as "saved" if its timers then end, none has expired since, and no daemon
is starved.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from everynode.controllers.guard.core.daemon_history import STOCK_SCHEDULER
from everynode.controllers.guard.core.hold_timers import HoldId, HoldTimers
from everynode.model.nodes import Node
from everynode.model.times import Instant
from everynode.placement.daemon_reservation import Hold
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.actions import earliest

_QUEUE_PAUSE = 10.0
"""Seconds by which a timer's pause is extended at a time, while the daemon's pod is still queued.

The pause is short so that it ends by itself if our cache goes stale.
"""


@dataclass(frozen=True, slots=True)
class TimerUpdate:
    """The result of advancing one node's hold timers."""

    expired: Sequence[Hold] = ()
    """The holds that have just expired. Each is reported once."""
    wake_at: Instant | None = None
    """When to advance the timers again, or None if only a change to the node can matter."""
    saved: bool = False
    """True if the node's last hold has just ended, and a refusal has kept a daemon from being starved."""


def hold_id(hold: Hold) -> HoldId:
    return HoldId(hold.daemon.daemonset.uid, hold.missing)


def paused_until(hold: Hold, now: Instant) -> Instant:
    """Return the time until which the hold's timer is paused, because the daemon is not yet overdue.

    That is so while its old pod is within its grace period, and while its new pod waits in the stock
    scheduler's queue.
    """
    grace_ends = max((pod.deleted or 0.0 for pod in hold.replaces), default=0.0)
    return max(grace_ends, now + _QUEUE_PAUSE) if _is_queueing(hold) else grace_ends


def advance_timers(
    reservations: ReservationCache, timers: HoldTimers, name: str, now: Instant
) -> TimerUpdate:
    """Bring one node's timers up to date. Call it whenever that node's room changes, and at `wake_at`."""
    node = reservations.cluster.nodes.get(name)
    awaited = _awaited_daemonsets(reservations, node) if node is not None and timers.on(name) else set()
    # Drop the timers of the daemons that have their pod now, or no longer belong on the node.
    for served in [each for each in timers.on(name) if each.daemonset_uid not in awaited]:
        timers.drop(name, served)
    if node is None or not timers.on(name):
        defended = timers.defended.pop(name, set())
        return TimerUpdate(saved=node is not None and _is_saved(reservations, node, defended))

    room = reservations.of(node)
    holds = {hold_id(hold): hold for hold in (*room.holds, *room.unfit)}
    expired, wake_at = [], None
    for identity, timer in timers.on(name).items():
        hold = holds.get(identity)
        timer.pause_until(paused_until(hold, now) if hold else 0.0, now)
        if hold is None or timer.reported:
            continue
        if timers.has_expired(name, identity, now):
            timer.reported = True
            expired.append(hold)
            timers.defended.pop(name, None)
        elif _is_queueing(hold):
            wake_at = earliest(wake_at, now + _QUEUE_PAUSE / 2)
        else:
            wake_at = earliest(wake_at, timer.expires_at(timers.max_hold))
    return TimerUpdate(expired, wake_at)


def _is_saved(reservations: ReservationCache, node: Node, defended: set[str]) -> bool:
    """Return True if a DaemonSet in `defended` still belongs on the node, and no daemon is starved there."""
    if not defended or defended.isdisjoint(each.daemonset.uid for each in reservations.eligible(node)):
        return False
    return not any(hold.missing for hold in reservations.of(node).unfit)


def _is_queueing(hold: Hold) -> bool:
    """Return True if the daemon's pod exists, and the stock scheduler has not reported on it yet."""
    pod = hold.pod
    return pod is not None and pod.unscheduled is None and pod.requirements.scheduler_name == STOCK_SCHEDULER


def _awaited_daemonsets(reservations: ReservationCache, node: Node) -> set[str]:
    """Return the UIDs of the node's DaemonSets that the watch shows no current, bound pod of."""
    return {
        daemon.daemonset.uid
        for daemon in reservations.eligible(node)
        if not any(
            pod.node and pod.active and daemon.update_revision.covers(pod)
            for pod in reservations.cluster.daemon_pods(daemon.daemonset, node.name)
        )
    }
