"""Sends requests to the API server, with the rate limit, retries and the refresh of credentials."""

import asyncio
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from everynode.kube.credentials import Credentials, RestConfig, load_credentials
from everynode.kube.errors import ApiError, RequestFailed, Unreachable, Withheld
from everynode.kube.limiter import TokenBucket
from everynode.kube.proxies import SOCKS_SCHEMES
from everynode.kube.write_transport import CONNECT_TIMEOUT, Answer, Gate, WriteTransport
from everynode.model.records import Kind, R

__all__ = [
    "JSON",
    "MERGE_PATCH",
    "STRATEGIC_PATCH",
    "ApiError",
    "Client",
    "RequestFailed",
    "Unreachable",
    "Withheld",
    "connect",
]

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

_RETRIES = 10
_LONGEST_RETRY_AFTER = 30.0
_NO_ANSWER = (aiohttp.ClientError, OSError, TimeoutError)
_encode = msgspec.json.Encoder().encode


class _ConnectionPool:
    """A set of connections that are all replaced together.

    A load balancer that silently drops one connection has usually dropped them all. So the first timeout
    replaces the whole pool, and the other connections do not each cost a timeout.
    """

    def __init__(self, proxy: str | None) -> None:
        connector: aiohttp.BaseConnector
        if proxy and URL(proxy).scheme in SOCKS_SCHEMES:
            from everynode.kube.socks import SocksConnector

            connector, self._http_proxy = SocksConnector(proxy), None
        else:
            connector, self._http_proxy = aiohttp.TCPConnector(limit=0), proxy
        self.session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**18,
        )
        self.users = 0
        """The requests and watches in progress. A pool that was replaced is closed when none is left."""
        self.streams: set[aiohttp.ClientResponse] = set()
        self._write_transport: WriteTransport | None = None

    async def exchange(
        self,
        config: RestConfig,
        method: str,
        target: str,
        data: bytes | None,
        content_type: str,
        gate: Gate | None,
    ) -> Answer:
        """Send a request and read its whole answer. Writes use the `WriteTransport` where they can."""
        if data is not None and (transport := self._write_transport_for(config)).possible:
            return await transport.send(method, target, data, content_type, gate)
        async with await self.open(config, method, target, data, content_type) as response:
            return await _read_answer(response)

    async def open(
        self,
        config: RestConfig,
        method: str,
        target: str,
        data: bytes | None = None,
        content_type: str = JSON,
        silence: float | None = None,
    ) -> aiohttp.ClientResponse:
        """Send a request through aiohttp, and return the response before its body is read."""
        return await self.session.request(
            method,
            URL(config.server + target, encoded=True),
            data=data,
            headers=_headers(config) + ([] if data is None else [("Content-Type", content_type)]),
            ssl=config.tls,
            server_hostname=config.tls_server_name,
            proxy=self._http_proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT, sock_read=silence),
        )

    async def close(self) -> None:
        if self._write_transport:
            self._write_transport.close()
        await self.session.close()

    def _write_transport_for(self, config: RestConfig) -> WriteTransport:
        if self._write_transport is None or self._write_transport.config is not config:
            if self._write_transport:
                self._write_transport.close()
            self._write_transport = WriteTransport(config, _headers(config))
        return self._write_transport


class Client:
    """A client of one API server. Use it with `async with`. A `qps` of 0 lifts the rate limit."""

    def __init__(self, credentials: Credentials, qps: float = 0, timeout: float = 30.0) -> None:
        self.credentials = credentials
        self.answers: Counter[tuple[str, int]] = Counter()
        """The number of requests by method and status code. Code 0 means that no answer came."""
        self._timeout = timeout
        self._bucket = TokenBucket(qps)
        self._retired: set[_ConnectionPool] = set()
        """The pools that were replaced after a timeout, and that are still in use."""

    async def __aenter__(self) -> Self:
        self._pool = _ConnectionPool(self.credentials.current().proxy)
        return self

    async def __aexit__(self, *_: object) -> None:
        for pool in (self._pool, *self._retired):
            await pool.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
        timeout: float | None = None,
        *,
        limited: bool = True,
        retries: int = _RETRIES,
        gate: Gate | None = None,
    ) -> bytes:
        """Return the body of the answer, or raise a `RequestFailed`.

        A `body` of bytes is sent as it is, and any other is encoded as JSON. `timeout` limits each attempt.
        Only answers with a Retry-After header are retried. `limited=False` skips the rate limit. `gate` is
        called just before each attempt, after any wait, and stops the request by returning False.
        """
        data = body if body is None or isinstance(body, bytes) else _encode(body)
        ambiguous: ApiError | None = None
        reauthenticated = False
        while True:
            if limited:
                await self._bucket.take()
            if gate is not None and not gate():
                raise ambiguous or Withheld(f"{method} {path} was not sent")
            config = self.credentials.current()
            try:
                return await self._attempt(config, method, path, data, params, content_type, timeout, gate)
            except Withheld as withheld:
                raise (ambiguous or withheld) from None
            except ApiError as error:
                if error.code == 401 and not reauthenticated:
                    reauthenticated = True
                    if await self.credentials.replace_rejected(config):
                        continue
                if error.code >= 500 and method != "GET":
                    # The write may have taken effect. If a retry then gets a conflict, the cause may be this
                    # very attempt, so report this error instead.
                    ambiguous = error
                if retries <= 0 or error.retry_after is None or "DisruptionBudget" in error.causes:
                    raise (ambiguous or error) from None
                retries -= 1
                await asyncio.sleep(error.retry_after)

    async def get(self, kind: Kind[R], namespace: str, name: str, **options: Any) -> R | None:
        """Read one object from the API server, or return None if it is absent. Takes `request`'s options."""
        try:
            return kind.decode(await self.request("GET", kind.path(namespace, name), **options))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    @asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, str], silence: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Open a watch and yield its chunks. It fails if no byte arrives for `silence` seconds."""
        pool, config = self._pool, self.credentials.current()
        pool.users += 1
        try:
            async with asyncio.timeout(self._timeout):
                response = await pool.open(config, "GET", _target(path, params), silence=silence)
            async with response:
                self.answers["WATCH", response.status] += 1
                if response.status != 200:
                    error = _api_error("WATCH", path, await _read_answer(response))
                    if error.code == 401:
                        await self.credentials.replace_rejected(config)
                    raise error
                pool.streams.add(response)
                try:
                    yield response.content.iter_any()
                finally:
                    pool.streams.discard(response)
        except _NO_ANSWER as error:
            raise self._unreachable(pool, "WATCH", error) from None
        finally:
            await self._stop_using(pool)

    async def _attempt(
        self,
        config: RestConfig,
        method: str,
        path: str,
        data: bytes | None,
        params: Mapping[str, str] | None,
        content_type: str,
        timeout: float | None,
        gate: Gate | None,
    ) -> bytes:
        """Send a request once. Return the body of the answer, or raise a `RequestFailed`."""
        pool = self._pool
        pool.users += 1
        try:
            async with asyncio.timeout(timeout or self._timeout):
                answer = await pool.exchange(config, method, _target(path, params), data, content_type, gate)
        except _NO_ANSWER as error:
            # A very short timeout can expire on a healthy connection, so it does not replace the pool.
            raise self._unreachable(pool, method, error, blame_pool=not timeout or timeout > 1) from None
        finally:
            await self._stop_using(pool)
        self.answers[method, answer.status] += 1
        if answer.status >= 300:
            raise _api_error(method, path, answer)
        return answer.body

    def _unreachable(
        self, pool: _ConnectionPool, method: str, error: Exception, blame_pool: bool = True
    ) -> Unreachable:
        """Return the error for an unanswered request, and replace the pool if the request timed out."""
        self.answers[method, 0] += 1
        if isinstance(error, TimeoutError) and blame_pool and pool is self._pool:
            self._pool = _ConnectionPool(self.credentials.current().proxy)
            self._retired.add(pool)
            for response in list(pool.streams):
                response.close()
        return Unreachable(f"cannot reach the API server at {self.credentials.server}: {_describe(error)}")

    async def _stop_using(self, pool: _ConnectionPool) -> None:
        pool.users -= 1
        if not pool.users and pool in self._retired:
            await pool.close()
            self._retired.discard(pool)


@asynccontextmanager
async def connect(
    kubeconfig: str | Path | None = None, context: str | None = None, qps: float = 0
) -> AsyncIterator[Client]:
    """Yield a client for the cluster that a command's --kubeconfig and --context name."""
    async with Client(await load_credentials(kubeconfig, context), qps) as client:
        yield client


def _target(path: str, params: Mapping[str, str] | None) -> str:
    return quote(path, safe="/:") + (f"?{urlencode(params)}" if params else "")


def _headers(config: RestConfig) -> list[tuple[str, str]]:
    authorization = [("Authorization", config.authorization)] if config.authorization else []
    return [("Accept", JSON), ("User-Agent", "everynode"), *config.impersonate, *authorization]


async def _read_answer(response: aiohttp.ClientResponse) -> Answer:
    return Answer(response.status, await response.read(), response.headers.get("Retry-After", ""))


def _api_error(method: str, path: str, answer: Answer) -> ApiError:
    retry_after = None
    if answer.status == 429 or answer.status >= 500:
        with suppress(ValueError):
            retry_after = min(max(0, int(answer.retry_after)), _LONGEST_RETRY_AFTER)
    return ApiError(answer.status, answer.body, f"{method} {path}", retry_after)


def _describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    words = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(words.split()) or type(error).__name__
