"""The guard's work between reviews: it expires holds, binds daemon pods and rechecks old admissions.

The guard refuses pod bindings in order to keep room on a node free for a DaemonSet's pod. Such a hold has a
time limit, as has the wait of a new node for a daemon to be Ready, and the worker reports when either runs
out. On the leading replica it also binds the daemon's pod, provided that a recent probe (a dry-run binding)
has shown that the API server's reviews arrive.

A review is the API server's request to admit or refuse one binding. An admitted binding counts against its
node until the watch shows it, and is "overdue" if that takes too long. Three loops run side by side: one
reconciles the queued nodes, one reads the pods of overdue admissions, and one forgets old state.
"""

import asyncio
import logging
from contextlib import suppress

from everynode.controllers.guard.core import events
from everynode.controllers.guard.core.bind import awaited_on
from everynode.controllers.guard.core.hold_expiry import advance_timers
from everynode.controllers.guard.core.node_view import ReviewedNode
from everynode.controllers.guard.core.policies import GuardPolicies
from everynode.controllers.guard.metrics import GuardMetrics
from everynode.controllers.guard.probe import WebhookProbe
from everynode.kube.client import RequestFailed
from everynode.kube.tasks import run_together
from everynode.model.daemonsets import DaemonSet
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD
from everynode.model.records import Undecodable
from everynode.model.times import Instant
from everynode.reconcile.actions import Bind, EventSpec, Result, earliest
from everynode.runtime.component import Context
from everynode.runtime.workqueue import WorkQueue

log = logging.getLogger(__name__)

_WORKERS = 16
# The following are all in seconds.
_AWAIT_PROBE = 0.1
_TRY_LATER = 1.0
_AFTER_FAILURE = 5.0
_SETTLE_EVERY = 5.0
_BETWEEN_READS = 0.02
_SWEEP_EVERY = 60.0


class GuardWorker:
    """Reconciles the nodes that have holds or waiting daemon pods.

    It runs on every replica, because a follower that cannot reach the leader refuses bindings itself, and so
    starts hold timers of its own.
    """

    def __init__(
        self, context: Context, policies: GuardPolicies, probe: WebhookProbe, metrics: GuardMetrics
    ) -> None:
        self.may_bind = False
        """True while this replica leads, and its cache has caught up."""
        self._context, self._policies, self._probe, self._metrics = context, policies, probe, metrics
        self._reservations, self._state = context.reservations, policies.state
        self._awaited = context.cluster.index(POD, awaited_on)
        """By node, the daemon pods that wait to be bound to it."""
        self._queue: WorkQueue[str] = WorkQueue()
        self._reservations.subscribe(self.enqueue)
        context.cluster.subscribe(NODE, self._on_node)

    async def run(self) -> None:
        workers = (self._work() for _ in range(_WORKERS))
        await run_together(*workers, self._check_overdue_admissions(), self._sweep())

    def enqueue(self, node: str | None) -> None:
        """Queue the node if it has a hold, or a daemon's pod that is waiting to be bound.

        None stands for all nodes.
        """
        # `timed` nodes have a hold timer. `closed` nodes have refused a pod because a daemon is not Ready.
        timed, closed = self._state.timers.nodes(), self._state.awaiting_ready
        if node is None:
            for name in (*timed, *closed, *(self._awaited.groups() if self.may_bind else ())):
                self._queue.add(name)
        elif node in timed or node in closed or (self.may_bind and self._awaited[node]):
            self._queue.add(node)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        """Forget a deleted node's holds at once, since a new node may take its name before a worker looks."""
        if old is not None and new is None:
            self._state.timers.forget(old.name)
            self._state.awaiting_ready.pop(old.name, None)

    async def _work(self) -> None:
        while True:
            node = await self._queue.get()
            try:
                if (wake_at := await self._reconcile(node, self._context.now())) is not None:
                    self._queue.add_after(node, wake_at - self._context.now())
            except Exception:
                # One odd node must not take the webhook down with it.
                log.exception("could not reconcile a node", extra={"node": node})
                self._queue.add_after(node, _AFTER_FAILURE)
            finally:
                self._queue.done(node)
            await asyncio.sleep(0)

    async def _reconcile(self, name: str, now: Instant) -> Instant | None:
        """Expire the node's holds, bind a daemon's pod if one is due, and return when to look again."""
        # The cache is stale, so it could show a daemon as missing that has long been bound.
        if not self._context.current():
            return now + _TRY_LATER
        wake_at = earliest(self._expire_holds(name, now), self._report_releases(name, now))
        return earliest(wake_at, await self._bind(name, now)) if self.may_bind else wake_at

    def _expire_holds(self, name: str, now: Instant) -> Instant | None:
        timers = self._state.timers
        update = advance_timers(self._reservations, timers, name, now)
        for hold in update.expired:
            news = events.hold_expired(self._context.cluster.nodes[name], hold, timers.max_hold)
            self._report_expiry(name, hold.daemon.daemonset, news)
        # A node is "saved" if its holds have ended, and a refusal kept the room that a daemon needed.
        # Only the leader counts it, because a follower with holds of its own would count the same node again.
        if update.saved and self._context.leadership.leading:
            self._metrics.saved.inc()
        return update.wake_at

    def _report_releases(self, name: str, now: Instant) -> Instant | None:
        """Report each daemon for which this new node has stopped waiting, although the daemon is not Ready.

        A node waits for the DaemonSets that have `everynode.io/hold-until-ready`. Return when to look again.
        """
        node, readiness = self._context.cluster.nodes.get(name), self._policies.readiness
        awaited = self._state.awaiting_ready.pop(name, None)
        if node is None or not awaited:
            return None
        view, still_awaited = ReviewedNode(node, self._context.cluster, exact=True), set()
        for daemon in (each for each in readiness.not_yet_ready(view) if each.key in awaited):
            if release := readiness.release(daemon, view, now):
                self._report_expiry(
                    name, daemon.daemonset, events.node_released(node, daemon.daemonset, release)
                )
            else:
                still_awaited.add(daemon.key)
        if not still_awaited:
            return None
        self._state.awaiting_ready[name] = still_awaited
        return now + _TRY_LATER

    def _report_expiry(self, node: str, daemonset: DaemonSet, news: list[EventSpec]) -> None:
        self._metrics.expired.labels(daemonset.namespace, daemonset.name).inc()
        log.warning("a hold ran out", extra={"node": node, "daemonset": daemonset.key})
        for event in news:
            self._context.executor.notify(event)

    async def _bind(self, name: str, now: Instant) -> Instant | None:
        """Bind one waiting daemon pod to the node if that is due. Return when to look again."""
        executor, binder = self._context.executor, self._policies.binder
        plan = binder.plan(name, now)
        bind = next((action for action in plan.actions if isinstance(action, Bind)), None)
        if bind is None:
            return plan.wake_at
        if executor.dry_run:
            await executor.do(bind)
            return None
        # This replica may not write just now.
        if not executor.acting:
            return now + _TRY_LATER
        if not self._probe.allows_binding():
            return now + (_AWAIT_PROBE if self._probe.arriving else _TRY_LATER)
        binder.commit(bind, now)
        outcome = await executor.do(bind, urgent=True)
        # Stop counting the binding only if it surely did not happen. After any other result the pod may be
        # bound, and the watch or a later read will tell.
        if outcome.result in (Result.REFUSED, Result.SKIPPED):
            binder.withdraw(bind, self._context.now(), refused=outcome.result is Result.REFUSED)
        return None

    async def _check_overdue_admissions(self) -> None:
        """Read each pod whose admitted binding the watch has not shown.

        Another webhook may have refused the binding, or the pod may have come and gone unseen.
        """
        context = self._context
        while True:
            await asyncio.sleep(_SETTLE_EVERY)
            for record in self._state.overdue_admissions(context.now()):
                read_at, pod = context.now(), record.pod
                with suppress(RequestFailed, Undecodable):
                    latest = await context.client.get(POD, pod.namespace, pod.name, limited=False, retries=0)
                    self._state.confirm_or_drop(record, latest, read_at)
                await asyncio.sleep(_BETWEEN_READS)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            self._policies.sweep(self._context.now())
