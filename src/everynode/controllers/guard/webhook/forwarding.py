"""Passes a follower's reviews on to the leader, since only the leader's ledger has every admitted binding.

A review is an AdmissionReview of a pod binding, and a follower is a replica of the guard that does not hold
the Lease. The ledger lists the admitted bindings that the watch has not shown yet. Without it, two replicas
could each admit a pod into the same free room.
"""

import asyncio
import math
import time
from typing import Self

import aiohttp

from everynode.controllers.guard.webhook.registration import Registration
from everynode.controllers.guard.webhook.server import FORWARDED, ReviewCall

_CONNECTIONS = 64
_IDLE_TIMEOUT = 8.0
"""Shorter than any time after which the leader closes an idle connection."""
_RETRY_AFTER = 1.0
_HEADERS = {FORWARDED: "1", "Content-Type": "application/json"}


class Forwarder:
    """The client with which a follower asks the leader. Use it with `async with`.

    The leader must show a certificate that the API server would accept too. Once the leader has failed to
    answer, it is asked only about once a second until it answers again. Waiting for a frozen leader would
    otherwise use up half of every review's time.
    """

    def __init__(self, registration: Registration) -> None:
        self._registration = registration
        self._silent_leader, self._retry_at = "", -math.inf

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=_CONNECTIONS, keepalive_timeout=_IDLE_TIMEOUT)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, leader: str, call: ReviewCall, deadline: float) -> bytes | None:
        """Return the leader's answer, or None if none came by the deadline."""
        now = time.monotonic()
        if not leader or (leader == self._silent_leader and now < self._retry_at):
            return None
        self._retry_at = now + _RETRY_AFTER
        try:
            async with asyncio.timeout(deadline - now):
                answer = await self.post(leader, call)
        except (aiohttp.ClientError, OSError, TimeoutError, ValueError):
            answer = None
        if call.authenticated:  # otherwise anyone could cut this replica off from the leader
            self._silent_leader = leader if answer is None else ""
        return answer

    async def post(self, leader: str, call: ReviewCall) -> bytes | None:
        """Send the review to the path on which it came, so that the leader can authenticate it too."""
        async with self._session.post(
            f"https://{leader}{call.path}",
            data=call.body,
            headers=_HEADERS,
            ssl=self._registration.trusting,
            server_hostname=self._registration.host,
            allow_redirects=False,
        ) as response:
            return await response.read() if response.status == 200 else None
