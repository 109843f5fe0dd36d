"""Reports another release of everynode that runs one of our components in the same cluster.

A release is one installation, as in Helm, and a component is one of the controllers that it runs, each under
its own Lease.

Releases in different namespaces have separate Leases, so both act. Each leader notices the other by listing
the Leases of its own name in every namespace. Releases in one namespace share a Lease, so only one acts. The
other notices, because the Lease carries the name of its holder's release.

A duplicate is only reported, and stops nothing: anyone who can write a Lease in any namespace can fake one.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Gauge

from everynode.kube.client import ApiError, Client, RequestFailed
from everynode.kube.events import Recorder
from everynode.kube.informer import list_from_server_cache
from everynode.kube.tasks import run_together, run_until_first
from everynode.model.leases import RELEASE, Lease, leases_named
from everynode.model.records import Kind, Undecodable
from everynode.reconcile.actions import EventSpec
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_REPEAT_AFTER = 600.0
_MOST_NAMED = 3


class LeaseRenewals:
    """Tells the Leases that are being renewed from abandoned ones, without trusting their holders' clocks."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Lease, float]] = {}
        """By UID: each Lease as last read, and when we last saw its renewTime change."""

    def live(self, leases: Iterable[Lease], now: float) -> list[Lease]:
        """Return the held Leases whose renewTime we have seen change within their duration."""
        before, self._seen = self._seen, {}
        for lease in leases:
            last, changed = before.get(lease.uid, (lease, -math.inf))
            self._seen[lease.uid] = lease, changed if lease.renewed == last.renewed else now
        return [
            lease
            for lease, changed in self._seen.values()
            if lease.holder and now - changed <= lease.expires - lease.renewed
        ]


def other_releases(leases: Iterable[Lease], namespace: str, release: str) -> list[str]:
    """Describe the holder of each Lease that is not a replica of this release.

    Older versions put no release's name on a Lease. In our namespace, such a holder is taken for a replica of
    ours that has yet to be upgraded.
    """
    others = []
    for lease in sorted(leases, key=lambda lease: lease.namespace):
        name = lease.annotations.get(RELEASE, "")
        if lease.namespace != namespace or name not in ("", release):
            others.append(f"{repr(name[:80]) if name else 'a release'} in namespace {lease.namespace}")
    return others


class DuplicateReleases:
    """Looks for duplicates of each component. `contexts` has each component's context by its Lease's name."""

    def __init__(self, client: Client, registry: CollectorRegistry, contexts: Mapping[str, Context]) -> None:
        self._client, self._contexts = client, contexts
        # A follower must be able to report, so the executor, which writes only on the leader, is not used.
        self._recorder = Recorder(client, "everynode")
        self._gauge = Gauge(
            "everynode_duplicate_releases",
            "Other releases that run this component in the same cluster.",
            ["component"],
            registry=registry,
        )
        for context in contexts.values():
            self._gauge.labels(context.name)
        self._may_list = True

    async def run(self) -> None:
        checks = (self._check(leases_named(name), name, context) for name, context in self._contexts.items())
        await run_together(self._recorder.run(), *checks)

    async def _check(self, kind: Kind[Lease], name: str, context: Context) -> None:
        """Look for other holders of one component's Lease for ever, and report those that are found."""
        renewals, interval = LeaseRenewals(), 2 * context.settings.common.lease_duration
        reported, reported_at = list[str](), -math.inf
        while True:
            leading = context.leadership.leading
            try:
                leases = await self._read(kind, name, context.namespace, everywhere=leading)
            except (RequestFailed, Undecodable) as error:
                log.debug("could not look for duplicate releases", extra={"error": str(error)})
            else:
                now = time.monotonic()
                others = other_releases(
                    renewals.live(leases, now), context.namespace, context.settings.release
                )
                self._gauge.labels(context.name).set(len(others))
                if others and (others != reported or now - reported_at >= _REPEAT_AFTER):
                    self._report(kind, leases, others, context)
                    reported_at = now
                reported = others
            await run_until_first(asyncio.sleep(interval), *(() if leading else (context.leadership.won(),)))

    async def _read(self, kind: Kind[Lease], name: str, namespace: str, *, everywhere: bool) -> list[Lease]:
        """Return the Lease of this name in our namespace or, with `everywhere`, those in all namespaces."""
        if not everywhere:
            lease = await self._client.get(kind, namespace, name, limited=False, retries=0)
            return [lease] if lease else []
        try:
            return await list_from_server_cache(self._client, kind)
        except ApiError as error:
            if error.code != 403:
                raise
            if self._may_list:
                self._may_list = False
                log.info("a release in another namespace would go unnoticed", extra={"error": error.message})
            return []

    def _report(self, kind: Kind[Lease], leases: list[Lease], others: list[str], context: Context) -> None:
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        message = (
            f"The component {context.name} is run by this release, {context.settings.release!r}, and also by "
            f"{', '.join(others[:_MOST_NAMED])}{more}. Remove it from all releases but one."
        )
        log.warning(
            "another release runs the same component", extra={"component": context.name, "why": message}
        )
        for lease in leases:
            if lease.namespace == context.namespace and not context.paused():
                self._recorder.publish(
                    EventSpec(kind, lease, "DuplicateRelease", message, warning=True), time.time()
                )
