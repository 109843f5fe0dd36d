"""Finds out whether reviews reach the leader, and reports it loudly when they do not.

The guard is a webhook on pod bindings, a review is one AdmissionReview sent to it, and the leader is the
replica that holds its Lease.

With `failurePolicy: Ignore`, a firewall that blocks the webhook causes no visible error. So the leader asks
the API server for a dry-run binding of a pod that does not exist, and refuses the AdmissionReview that
results. If the API server's answer quotes that refusal, the probe has "come back", and the webhook works.

The leader probes before it binds a pod itself, after any binding that had no review, and otherwise once a
minute. `WebhookHealth` decides whether the results allow it to bind.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

from everynode.controllers.guard.core.webhook_health import WebhookHealth
from everynode.controllers.guard.webhook.registration import Registration
from everynode.kube.client import ApiError, RequestFailed
from everynode.kube.tasks import run_together
from everynode.model.admission_review import Binding
from everynode.model.pods import POD
from everynode.model.policies import NAMESPACE
from everynode.model.webhooks import ARRIVING, NOT_ARRIVING, REVIEWS
from everynode.reconcile.actions import EventSpec
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_ANSWER = "the guard answered its own probe"
_ALARM_AFTER = 3.0
"""Seconds of failed probes before the alarm. A rollout or a change of leader makes them fail for a moment."""
_REMIND_EVERY = 60.0
_PROBE_EVERY = 60.0
_HEARTBEAT = 0.1
_RETRY = 0.2
_RETRY_AFTER_ALARM = 5.0


class WebhookProbe:
    """Checks with dry-run bindings that the API server's reviews reach this replica."""

    def __init__(self, context: Context, registration: Registration) -> None:
        self.arriving: bool | None = None
        """Whether the last probe came back.

        None if there has been none since this replica became the leader.
        """
        self.concluded = False
        """True once a probe has come back since this replica became the leader, or the alarm was raised."""
        self._context, self._registration = context, registration
        self._health = WebhookHealth()
        self._wanted = asyncio.Event()
        """Set to ask for a probe before the next regular one."""
        self._review_arrived = asyncio.Event()
        """Set by each authenticated review of a binding. After an alarm, it brings the next probe forward."""
        self._name = f"everynode-probe-{secrets.token_hex(8)}"
        self._alarmed_at: float | None = None
        context.cluster.subscribe(registration.kind, lambda _old, _new: self.doubt())

    @property
    def fully_arriving(self) -> bool | None:
        """Like `arriving`, but also False if the configuration keeps some namespaces' reviews from us."""
        return self.arriving and not self._registration.unreviewed_namespaces()

    def refusal_of(self, binding: Binding) -> str:
        """Return the probe's answer if the binding is our own probe, and otherwise an empty string."""
        self._review_arrived.set()
        return _ANSWER if binding.dry_run and binding.pod == self._name else ""

    def doubt(self) -> None:
        """Note that a binding may have passed unreviewed. The guard then binds nothing until a new probe."""
        self._health.doubted_at = time.monotonic()
        self._wanted.set()

    def allows_binding(self) -> bool:
        """Return True if reviews are known to arrive. If not, ask for a probe, so that a retry can pass."""
        if self._health.allows_binding(time.monotonic()):
            return True
        self._wanted.set()
        return False

    async def run(self) -> None:
        """Probe for as long as this replica leads."""
        self.arriving, self.concluded, self._alarmed_at = None, False, None
        self._health = WebhookHealth()
        self.doubt()
        await run_together(self._keep_heartbeat(), self._keep_probing())

    async def _keep_heartbeat(self) -> None:
        """Record that this process is responsive. After a gap, the guard binds nothing until a new probe."""
        while True:
            self._health.timeout = self._registration.timeout()
            # A broken watch counts as a gap, because it would hide a binding that had no review.
            if self._context.current():
                self._health.heartbeat(time.monotonic())
            await asyncio.sleep(_HEARTBEAT)

    async def _keep_probing(self) -> None:
        await self._registration.done.wait()
        while True:
            await self._probe_until_answered()
            await _wait(self._wanted, _PROBE_EVERY)
            # A probe permits bindings only if it is sent after every review that we missed has timed out.
            await asyncio.sleep(max(0.0, self._health.quiet_at - time.monotonic()) + 0.005)

    async def _probe_until_answered(self) -> None:
        """Send probes until one comes back, and raise the alarm if that takes too long."""
        began = time.monotonic()
        while problem := await self._probe():
            self.arriving = False
            self._health.doubted_at = time.monotonic()
            if time.monotonic() - began >= _ALARM_AFTER:
                await self._raise_alarm(problem, "no daemon is protected")
                if not self.concluded:
                    self._registration.claim_url()  # the webhook may still point at the previous leader
                self.concluded = True
            self._review_arrived.clear()
            await asyncio.sleep(_RETRY)
            if self._alarmed_at is not None:
                await _wait(self._review_arrived, _RETRY_AFTER_ALARM)
        self.arriving = True
        if excluded := self._excluded_namespaces():
            await self._raise_alarm(excluded, "pods there can take a daemon's room")
        else:
            if self._alarmed_at is not None:
                log.warning("reviews arrive again")
                self._alarmed_at = None
            await self._publish(ARRIVING)
        self.concluded = True

    async def _probe(self) -> str:
        """Send one probe. Return what went wrong, or an empty string."""
        self._wanted.clear()
        sent = time.monotonic()
        target = {"apiVersion": "v1", "kind": "Node", "name": self._name}
        body = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": self._name}, "target": target}
        path = POD.path(self._reviewed_namespace(), self._name, "binding")
        try:
            await self._context.client.request(
                "POST", path, body, {"dryRun": "All"}, limited=False, retries=0
            )
        except ApiError as error:
            if _ANSWER in error.message:
                self._health.proven_at = sent
                return ""
            # A 404 means that the binding got past admission without our refusal, and found no such pod.
            if error.code != 404:
                return f"its probe was turned down: {error.message.replace(self._name, 'everynode-probe')}"
        except RequestFailed as error:
            return str(error)
        return self._why_unanswered()

    def _reviewed_namespace(self) -> str:
        """Return our own namespace, or another if the webhook's selector leaves ours out."""
        own, unreviewed = self._context.namespace, self._registration.unreviewed_namespaces()
        if own not in unreviewed:
            return own
        namespaces = self._context.cluster.table(NAMESPACE).values()
        return min(
            (each.name for each in namespaces if each.name not in unreviewed and not each.deleted),
            default=own,
        )

    def _why_unanswered(self) -> str:
        """Return the likely reason why the API server did not get the guard's answer to a probe."""
        firewall = (
            f"the API server does not get the guard's answer within {self._registration.timeout():g} s; "
            "check firewalls and NetworkPolicies between it and the webhook's port"
        )
        configuration = self._registration.configuration
        if configuration is None or not configuration.filters:
            return firewall
        added = f"something has added {configuration.filters} to the webhook"
        leaves_probe_out = self._reviewed_namespace() in self._registration.unreviewed_namespaces()
        return added if leaves_probe_out else f"{firewall}; also, {added}"

    def _excluded_namespaces(self) -> str:
        """Return a sentence on the namespaces whose bindings are not reviewed, or an empty string."""
        configuration, names = (
            self._registration.configuration,
            sorted(self._registration.unreviewed_namespaces()),
        )
        if configuration is None or not names:
            return ""
        listed = ", ".join(names[:5]) + (" and others" if len(names) > 5 else "")
        return f"something has added {configuration.filters} to the webhook, which can leave out {listed}"

    async def _raise_alarm(self, problem: str, consequence: str) -> None:
        """Report that reviews do not arrive: in the annotation, and once a minute in a log and an Event."""
        now = time.monotonic()
        if self._alarmed_at is None or now - self._alarmed_at >= _REMIND_EVERY:
            self._alarmed_at = now
            log.error(f"reviews do not arrive, so {consequence}", extra={"why": problem})
            if (configuration := self._registration.configuration) is not None:
                message = f"Reviews do not arrive, so {consequence}: {problem}"
                event = EventSpec(self._registration.kind, configuration, "ReviewsNotArriving", message, True)
                self._context.executor.notify(event)
        await self._publish(NOT_ARRIVING + problem)

    async def _publish(self, state: str) -> None:
        """Write the state into an annotation of the webhook configuration, if it has changed."""
        configuration = self._registration.configuration
        if configuration is not None and configuration.annotations.get(REVIEWS) == state:
            return
        try:
            await self._registration.report(state)
        except RequestFailed as error:
            if not (isinstance(error, ApiError) and error.code == 404):
                log.warning("could not record whether reviews arrive", extra={"error": str(error)})
                self.doubt()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
