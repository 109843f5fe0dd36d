"""Keeps the webhook configuration, and the certificate that this replica serves, in step with each other.

The configuration is the guard's ValidatingWebhookConfiguration, which makes the API server send it an
AdmissionReview for each pod binding. The token is a random secret in the webhook's URL path, by which the
guard tells the API server's reviews from anybody else's. A pause is the state in which an operator has
stopped everynode's other writes.

Like the renewal of Leases, this goes on during a pause. A dry run only reads.
"""

import asyncio
import logging
import math
import secrets
import time
from contextlib import suppress
from dataclasses import replace

from everynode.controllers.guard.webhook.certificates import (
    KeyPair,
    bundle_trusting,
    certificates_in,
    client_context,
    make_pair,
    server_context,
)
from everynode.controllers.guard.webhook.sources import CertificateFolder, SharedSecret
from everynode.errors import CannotRun
from everynode.kube.client import STRATEGIC_PATCH, ApiError, RequestFailed
from everynode.model.policies import NAMESPACE
from everynode.model.records import Json
from everynode.model.webhooks import (
    GUARD_WEBHOOK,
    NO_ADDED_SELECTORS,
    PREEMPTION_WEBHOOK,
    REVIEWS,
    TOKEN_BYTES,
    WEBHOOK_CONFIGURATION,
    WEBHOOK_TIMEOUT,
    Endpoint,
    WebhookConfiguration,
    guard_webhook,
    preemption_webhook,
    with_token,
    without_token,
)
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_PROPAGATION_SECONDS = 2.0
"""The time that API servers get to learn of a new caBundle, before its certificate is served."""
_RETRY_SECONDS = 5.0
_OLD_PATH_SECONDS = 10.0
"""How long the previous path is still trusted, since API servers learn of a new one with some delay."""
_TOKEN_INTERVAL = 60.0
"""The shortest time between two writes of a token. A GitOps tool may keep reverting the path."""


class Registration:
    """Registers the webhooks if asked to, and fills in their `caBundle` and the token in their path."""

    def __init__(self, context: Context) -> None:
        settings = self._settings = context.settings.guard
        self._client, self._dry_run = context.client, context.executor.dry_run
        self._source = (
            CertificateFolder(settings.webhook_cert_dir)
            if settings.webhook_cert_dir
            else SharedSecret(context.client, context.namespace, settings.webhook_secret, self._dry_run)
        )
        self._path = WEBHOOK_CONFIGURATION.path(name=settings.webhook_name)
        self._claim_url = bool(settings.webhook_url)
        self._wake = asyncio.Event()
        self.kind = replace(WEBHOOK_CONFIGURATION, field_selector=f"metadata.name={settings.webhook_name}")
        self.done = asyncio.Event()
        """Set once the webhook is registered, and trusts what we serve."""
        self.pair: KeyPair | None = None
        self.host = "localhost"
        placeholder = make_pair(self.host, time.time())
        self.serving = server_context(placeholder)
        self.trusting = client_context(placeholder.chain)
        """The TLS context for calls to another replica, whose certificate must name `host`."""
        self._trusted = b""
        self._leadership, self._cluster = context.leadership, context.cluster
        self._paths: dict[str, float] = {}
        """Until when each path that the configuration has named is trusted."""
        self._token_written_at = -math.inf
        context.cluster.subscribe(self.kind, self._on_configuration)

    @property
    def configuration(self) -> WebhookConfiguration | None:
        """The webhook configuration, as the watch shows it."""
        return self._cluster.table(self.kind).get(self._settings.webhook_name)

    def timeout(self) -> float:
        """Return the seconds for which the API server waits for an answer."""
        return self.configuration.timeout if self.configuration else WEBHOOK_TIMEOUT

    def unreviewed_namespaces(self) -> set[str]:
        """Return the namespaces that a selector or match condition, added by someone else, may leave out."""
        configuration = self.configuration
        if configuration is None or not configuration.filters:
            return set()
        return {
            namespace.name
            for namespace in self._cluster.table(NAMESPACE).values()
            if configuration.has_match_conditions
            or not configuration.namespace_selector.matches(namespace.labels)
        }

    def authenticates(self, path: str) -> bool:
        """Return True if the configuration names this path, so that the review came from an API server."""
        now, given = time.monotonic(), path.encode(errors="replace")
        return any(
            secrets.compare_digest(given, known.encode()) and now < until
            for known, until in self._paths.items()
        )

    def refresh(self) -> None:
        """Look at the configuration again soon. A new leader calls this, since only it adds the token."""
        self._wake.set()

    def _on_configuration(self, _: WebhookConfiguration | None, new: WebhookConfiguration | None) -> None:
        if new is not None and new.guard is not None:
            self._trust_path(new.guard.path)
        self.refresh()

    def _trust_path(self, path: str) -> None:
        """Accept reviews on this path from now on, and on earlier paths for a few seconds more."""
        now = time.monotonic()
        last = now + _OLD_PATH_SECONDS
        self._paths = {known: min(until, last) for known, until in self._paths.items() if until > now}
        self._paths[path] = math.inf

    def claim_url(self) -> None:
        """Point the webhook at our own --webhook-url again, if there is one."""
        self._claim_url = bool(self._settings.webhook_url)
        self._wake.set()

    async def report(self, state: str) -> None:
        """Record in an annotation of the configuration whether reviews arrive."""
        patch = {"metadata": {"annotations": {REVIEWS: state}}}
        await self._client.request("PATCH", self._path, patch, None, STRATEGIC_PATCH, retries=0)

    async def run(self) -> None:
        """Reconcile the configuration and the certificate for ever, on each change and on a timer."""
        while True:
            self._wake.clear()
            delay = await self._try_reconcile()
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._wake.wait()
            # Somebody who keeps undoing our writes must not make us spin.
            await asyncio.sleep(0.2 if self.done.is_set() else 0)

    async def _try_reconcile(self) -> float:
        """Reconcile once, and return how long to wait before the next time."""
        try:
            await self._reconcile()
        except CannotRun as error:
            code = error.code if isinstance(error, ApiError) else 0
            if code == 409:
                return 0.1
            mistake = code in (400, 401, 403, 404, 422) or not isinstance(error, RequestFailed)
            if self._dry_run:
                return self._source.poll_seconds
            if mistake and not self.done.is_set():
                raise
            log.error("could not keep the webhook's certificate up to date", extra={"error": str(error)})
            return _RETRY_SECONDS
        return self._source.poll_seconds

    async def _reconcile(self) -> None:
        """Bring the `caBundle`, the served certificate and the path's token up to date, in that order."""
        # Read the configuration before the certificate. If another replica renews the certificate in between
        # or afterwards, our resourceVersion is then out of date, and we cannot overwrite its caBundle.
        configuration = await self._registered()
        if configuration is None or configuration.guard is None:
            if not self._dry_run:
                log.error(
                    f"no reviews can arrive: there is no ValidatingWebhookConfiguration "
                    f"{self._settings.webhook_name} with the webhook {GUARD_WEBHOOK}; "
                    "install the chart, or pass --webhook-url"
                )
            return
        endpoint = configuration.guard
        self._trust_path(endpoint.path)
        if (pair := await self._source.pair(endpoint.host)) is None:
            return
        bundle = bundle_trusting(pair, endpoint.ca_bundle)
        outdated = [name for name, each in configuration.endpoints.items() if each.ca_bundle != bundle]
        if outdated and not self._dry_run:
            configuration = await self._patch(
                configuration, [_entry(name, {"caBundle": bundle}) for name in outdated]
            )
        self._trust(endpoint, b"".join(certificates_in(bundle)) + pair.chain)
        if pair != self.pair:
            if self.pair is not None and self.pair.expires > time.time() + _PROPAGATION_SECONDS:
                await asyncio.sleep(_PROPAGATION_SECONDS)
            self.pair, self.serving = pair, server_context(pair)
            log.info("serving a new webhook certificate", extra={"host": endpoint.host})
        await self._add_token(configuration, endpoint.token or secrets.token_hex(TOKEN_BYTES))
        self.done.set()

    async def _add_token(self, configuration: WebhookConfiguration, token: str) -> None:
        """Add the secret token to the path of each webhook that lacks it.

        Only the leader does so, because replicas of version 0.1 cannot serve a path with a token.
        """
        recent = time.monotonic() - self._token_written_at < _TOKEN_INTERVAL
        lacking = {name: each for name, each in configuration.endpoints.items() if each.token != token}
        if not lacking or self._dry_run or recent or not self._leadership.leading:
            return
        try:
            await self._patch(
                configuration, [_entry(name, each.token_patch(token)) for name, each in lacking.items()]
            )
        except ApiError as error:
            if error.code != 403:
                raise
            log.warning("reviews are not authenticated: no token could be added", extra={"error": str(error)})
        self._token_written_at = time.monotonic()

    def _trust(self, endpoint: Endpoint, trusted: bytes) -> None:
        """Set the host name and the certificates by which another replica is verified."""
        self.host = endpoint.host
        if trusted != self._trusted:
            self._trusted, self.trusting = trusted, client_context(trusted)

    async def _registered(self) -> WebhookConfiguration | None:
        """Read the configuration. With --webhook-url, first create it or point it at that URL."""
        name, url = self._settings.webhook_name, self._settings.webhook_url
        configuration = await self._client.get(WEBHOOK_CONFIGURATION, "", name)
        if self._dry_run or not url:
            return configuration
        endpoint = configuration.guard if configuration else None
        secret_url = with_token(url, (endpoint and endpoint.token) or secrets.token_hex(TOKEN_BYTES))
        if configuration is None:
            body = {
                "apiVersion": WEBHOOK_CONFIGURATION.api_version,
                "kind": WEBHOOK_CONFIGURATION.name,
                "metadata": {"name": name, "annotations": NO_ADDED_SELECTORS},
                "webhooks": [guard_webhook({"url": secret_url}), preemption_webhook({"url": secret_url})],
            }
            created = await self._client.request("POST", WEBHOOK_CONFIGURATION.path(), body)
            configuration = WEBHOOK_CONFIGURATION.decode(created)
        elif (endpoint is None or self._claim_url) and (changes := _pointing_at(configuration, secret_url)):
            configuration = await self._patch(configuration, changes)
        # Set the URL only once, or replicas with different URLs would overwrite each other's for ever.
        self._claim_url = False
        return configuration

    async def _patch(self, configuration: WebhookConfiguration, webhooks: list[Json]) -> WebhookConfiguration:
        """Patch the webhooks if the configuration is unchanged, and return the result."""
        patch = {"metadata": {"resourceVersion": configuration.version}, "webhooks": webhooks}
        answer = await self._client.request("PATCH", self._path, patch, None, STRATEGIC_PATCH)
        patched = WEBHOOK_CONFIGURATION.decode(answer)
        if patched.guard is not None:
            self._trust_path(patched.guard.path)
        return patched


def _entry(name: str, client_config: Json) -> Json:
    return {"name": name, "clientConfig": client_config}


def _pointing_at(configuration: WebhookConfiguration, url: str) -> list[Json]:
    """Return the changes that point the guard's webhooks at the URL, and that add those which are missing."""
    target, present = {"url": url, "service": None}, configuration.endpoints
    changes = [
        _entry(name, target)
        for name, each in present.items()
        if without_token(each.url) != without_token(url)
    ]
    if GUARD_WEBHOOK not in present:
        changes.append(guard_webhook(target))
    # If a chart made the configuration without this webhook, the user has turned it off.
    if PREEMPTION_WEBHOOK not in present and "app.kubernetes.io/managed-by" not in configuration.labels:
        changes.append(preemption_webhook(target))
    return changes
