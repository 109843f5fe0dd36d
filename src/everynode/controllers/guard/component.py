"""Puts the guard together. Every replica serves reviews, and the leader also binds daemon pods.

The guard is a validating webhook on pod bindings. It refuses a pod that would take the resources or host
ports ("room") that a DaemonSet's pod still needs on that node. A review is one AdmissionReview, and a node is
starved if a daemon that belongs on it no longer fits. The rules are in `core/`, and the HTTPS server and its
registration are in `webhook/`.
"""

import asyncio
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from everynode.controllers.guard.core import events
from everynode.controllers.guard.core.local_volumes import LOCAL_VOLUME_KINDS
from everynode.controllers.guard.core.policies import GuardPolicies
from everynode.controllers.guard.core.readiness import HOLD_UNTIL_READY, holds_until_ready
from everynode.controllers.guard.metrics import GuardCollector, GuardMetrics
from everynode.controllers.guard.node_marker import keep_nodes_marked
from everynode.controllers.guard.probe import WebhookProbe
from everynode.controllers.guard.reviews import Reviews
from everynode.controllers.guard.routing import ReviewRouter
from everynode.controllers.guard.webhook.forwarding import Forwarder
from everynode.controllers.guard.webhook.registration import Registration
from everynode.controllers.guard.webhook.server import ReviewServer
from everynode.controllers.guard.worker import GuardWorker
from everynode.errors import CannotRun
from everynode.kube.tasks import run_together
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.webhooks import REVIEW_PATH, WEBHOOK_TIMEOUT
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ROOM_KINDS
from everynode.placement.scope import SCOPE_KINDS
from everynode.runtime.component import Component, Context
from everynode.runtime.settings.flags import Address

_COUNT_EVERY = 1.0
_RECOUNTS_AT_ONCE = 2


class Guard(Component):
    """The `guard` component: a webhook that refuses bindings which would take a daemon's room."""

    optional_kinds = (*OPTIONAL_ROOM_KINDS, *LOCAL_VOLUME_KINDS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.settings.guard
        self._dry_run = context.executor.dry_run
        self._serving = self._ready = False
        self._metrics = GuardMetrics(context.metrics)
        self._registration = registration = Registration(context)
        self._policies = GuardPolicies(
            context.reservations,
            settings.scope(context.namespace),
            context.now,
            max_hold=settings.max_hold,
            max_ready_hold=settings.max_ready_hold,
            unreviewed_namespaces=registration.unreviewed_namespaces,
        )
        self._forwarder = Forwarder(registration)
        self._probe = WebhookProbe(context, registration)
        self._worker = GuardWorker(context, self._policies, self._probe, self._metrics)
        self._reviews = Reviews(
            context, self._policies, self._metrics, self._worker.enqueue, self._probe.doubt
        )
        self._router = ReviewRouter(
            context.leadership,
            self._reviews,
            self._probe,
            self._forwarder,
            self._metrics,
            registration.timeout,
        )
        self._server = ReviewServer(
            settings.webhook_listen,
            {"/", REVIEW_PATH, unquote(urlsplit(settings.webhook_url).path)},
            tls=lambda: registration.serving,
            authenticates=registration.authenticates,
            answer=self._router.answer,
            on_malformed=self._metrics.reviews["malformed"].inc,
        )
        self.kinds = (*ROOM_KINDS, *SCOPE_KINDS, *(() if self._dry_run else (registration.kind,)))
        context.cluster.subscribe(DAEMONSET, self._on_daemonset)
        context.metrics.register(
            GuardCollector(
                self._policies.starved,
                context.cluster.ledger,
                leading=lambda: context.leadership.leading,
                arriving=lambda: self._probe.fully_arriving,
                expiry=lambda: pair.expires if (pair := registration.pair) else None,
                connections=lambda: len(self._server.listener.connections) if self._serving else 0,
            )
        )

    def ready(self) -> bool:
        """Return True once this replica can answer reviews. A change of leader never makes it unready."""
        self._ready = self._ready or (self._serving and (self._dry_run or self._is_registered()))
        return self._ready

    def _is_registered(self) -> bool:
        if not self._registration.done.is_set():
            return False
        # A Service routes only to Ready replicas, so readiness cannot wait for a probe (a test review).
        if not self.context.settings.guard.webhook_url:
            return True
        return self._probe.concluded or bool(self.context.leadership.leader_address)

    async def serve(self) -> None:
        """Answer reviews, keep the webhook registered and run the worker. Every replica does this."""
        async with self._forwarder, self._server:
            self.context.leadership.address = str(await self._advertised(self._server.listener.address))
            self._serving = True
            try:
                await run_together(self._registration.run(), self._worker.run())
            finally:
                await self._serve_a_little_longer()

    async def lead(self) -> None:
        """As the leader, bind daemon pods, probe the webhook, mark held nodes and count starved ones."""
        self._registration.refresh()
        for daemonset in self.context.cluster.daemonsets.values():
            self._on_daemonset(None, daemonset)
        self._worker.may_bind = self._reviews.lookup.has_ledger = True
        self._worker.enqueue(None)
        try:
            probing = () if self._dry_run else (self._probe.run(),)
            marking = keep_nodes_marked(self.context, self._policies.marks)
            await run_together(self._count_starved_nodes(), marking, *probing)
        finally:
            self._worker.may_bind = self._reviews.lookup.has_ledger = False

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        """Report a hold-until-ready annotation that has no valid value."""
        if new is None or holds_until_ready(new) is not None:
            return
        if old is None or old.annotations.get(HOLD_UNTIL_READY) != new.annotations[HOLD_UNTIL_READY]:
            self.context.executor.notify(events.invalid_annotation(new, HOLD_UNTIL_READY))

    async def _advertised(self, bound: Address) -> Address:
        """Return the address at which other replicas reach this one."""
        settings = self.context.settings
        host = settings.guard.webhook_advertise or bound.host
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_unspecified and settings.common.leader_elect:
                host = await asyncio.to_thread(_own_address)
        return Address(host, bound.port)

    async def _serve_a_little_longer(self) -> None:
        """Keep serving for a moment after our last binding, to refuse the pods that would collide with it."""
        last = max(self._policies.state.bound_at.values(), default=0.0)
        await asyncio.sleep(min(WEBHOOK_TIMEOUT, max(0.0, last + WEBHOOK_TIMEOUT - self.context.now())))

    async def _count_starved_nodes(self) -> None:
        starved, first_of_term = self._policies.starved, True
        while True:
            if self.context.current():
                for done, node in enumerate(starved.changed(), 1):
                    starved.recount(node, self.context.now(), first_of_term)
                    if done % _RECOUNTS_AT_ONCE == 0:
                        await asyncio.sleep(0)
                first_of_term = False
            await asyncio.sleep(_COUNT_EVERY)


def _own_address() -> str:
    """Return the address of this host's name, which in a pod is the pod's address."""
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        raise CannotRun("cannot tell where other replicas reach this one; pass --webhook-advertise") from None


COMPONENT = Guard
