"""The webhook's HTTP server. Anything that is not a well-formed review gets a quick 4xx.

A review is an AdmissionReview. It comes from the API server, or from a follower: a replica of the guard that
does not lead, and passes its reviews on. The token is a random secret in the webhook's URL path, which
authenticates the sender. This module only parses and replies, and `routing.py` supplies the answers.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Collection
from http import HTTPStatus
from typing import NamedTuple, Self
from urllib.parse import unquote

import httptools

from everynode.controllers.guard.webhook.listener import IDLE_TIMEOUT, TlsConnection, TlsListener
from everynode.model.admission_review import LARGEST_REVIEW, Review, read_review
from everynode.model.records import Undecodable
from everynode.model.webhooks import REVIEW_PATH, WEBHOOK_TIMEOUT, without_token
from everynode.runtime.settings.flags import Address

log = logging.getLogger(__name__)

FORWARDED = "Everynode-Forwarded"
"""The header of a review that a follower passes on. Such a review is never passed on again."""

_FORWARDED_NAME = FORWARDED.lower().encode()
_LARGEST_REQUEST = LARGEST_REVIEW + 64 * 1024
"""The most bytes in one request, including its headers and the framing of chunks."""
_LINGER = 2.0
"""How long a rejected request is still read and dropped, so that its sender gets to read our answer."""


class ReviewCall(NamedTuple):
    """One review, as it was received."""

    review: Review
    path: str
    body: bytes
    authenticated: bool
    """True if it came to the path that the webhook configuration names."""
    forwarded: bool
    received: float
    """On the monotonic clock."""


class ReviewServer:
    """Serves reviews within `async with`.

    `answer` returns the body of the answer, or None if a forwarded review has come to a replica that does
    not lead. Each of `paths` is served with any token or none, and `authenticates` recognises the right one.
    """

    def __init__(
        self,
        listen: Address,
        paths: Collection[str],
        *,
        tls: Callable[[], ssl.SSLContext],
        authenticates: Callable[[str], bool],
        answer: Callable[[ReviewCall], Awaitable[bytes | None]],
        on_malformed: Callable[[], None],
    ) -> None:
        self.authenticates, self.on_malformed = authenticates, on_malformed
        self._listen, self._tls, self._answer = listen, tls, answer
        self._paths = {path.rstrip("/") for path in paths}
        self._answering: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self.listener = TlsListener(self._listen, self._tls, self._on_open)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._answering:
                await asyncio.wait(self._answering, timeout=WEBHOOK_TIMEOUT)
        finally:
            self.listener.close()

    def serves(self, path: str) -> bool:
        """Return whether this is a path for reviews, whatever its token."""
        return without_token(path).rstrip("/") in self._paths

    def start_answer(self, connection: TlsConnection, call: ReviewCall) -> None:
        """Answer the review in a task of its own."""
        connection.busy = True
        task = asyncio.create_task(self._send_answer(connection, call))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    def _on_open(self, connection: TlsConnection) -> None:
        connection.on_data = _RequestReader(self, connection).feed

    async def _send_answer(self, connection: TlsConnection, call: ReviewCall) -> None:
        try:
            body = await self._answer(call)
        except Exception:
            log.exception("could not answer a review")
            connection.close()
            return
        connection.busy = False
        if call.authenticated:
            connection.authenticated, connection.deadline = True, time.monotonic() + IDLE_TIMEOUT
        if body is None:
            connection.send(_response(HTTPStatus.CONFLICT, b"this replica does not lead\n"))
        else:
            connection.send(_response(HTTPStatus.OK, body))


class _RequestReader:
    """Parses the requests of one connection. httptools calls the methods whose names start with `on_`."""

    def __init__(self, server: ReviewServer, connection: TlsConnection) -> None:
        self._server, self._connection = server, connection
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._body = b"", bytearray()
        self._size = 0
        self._forwarded = self._rejected = False

    def feed(self, data: bytes) -> None:
        """Parse the next bytes of the connection, and reject a request that is malformed or too large."""
        self._size += len(data)
        if self._size > _LARGEST_REQUEST:
            self._reject_as_too_large()
        if self._rejected:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reject(HTTPStatus.BAD_REQUEST, "this is not an HTTP/1.1 request")

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, _value: bytes) -> None:
        self._forwarded = self._forwarded or name.lower() == _FORWARDED_NAME

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        path = unquote(self._url.partition(b"?")[0].decode("latin-1"))
        body, forwarded = bytes(self._body), self._forwarded
        self._url, self._body, self._size, self._forwarded = b"", bytearray(), 0, False
        if self._rejected or self._connection.busy:
            self._reject(HTTPStatus.BAD_REQUEST, "requests may not be pipelined")
        elif not self._server.serves(path):
            self._reject(HTTPStatus.NOT_FOUND, f"reviews go to {REVIEW_PATH}")
        elif self._parser.get_method() != b"POST":
            self._reject(HTTPStatus.METHOD_NOT_ALLOWED, "reviews are POSTed")
        elif len(body) > LARGEST_REVIEW:
            self._reject_as_too_large()
        else:
            self._accept(path, body, forwarded)

    def _accept(self, path: str, body: bytes, forwarded: bool) -> None:
        try:
            review = read_review(body)
        except Undecodable as error:
            self._reject(HTTPStatus.BAD_REQUEST, str(error))
            return
        call = ReviewCall(review, path, body, self._server.authenticates(path), forwarded, time.monotonic())
        self._server.start_answer(self._connection, call)

    def _reject_as_too_large(self) -> None:
        self._reject(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a review may have up to {LARGEST_REVIEW} bytes")

    def _reject(self, status: HTTPStatus, text: str) -> None:
        """Answer with an error, once, and have the connection closed shortly."""
        if not self._rejected:
            self._rejected, self._body = True, bytearray()
            self._server.on_malformed()
            self._connection.deadline = time.monotonic() + _LINGER
            self._connection.send(_response(status, f"{text}\n".encode(), close=True))


def _response(status: HTTPStatus, body: bytes, close: bool = False) -> bytes:
    content_type = "application/json" if status is HTTPStatus.OK else "text/plain; charset=utf-8"
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        f"Content-Type: {content_type}\r\n"
        f"Content-Length: {len(body)}\r\n"
        f"Connection: {'close' if close else 'keep-alive'}\r\n\r\n"
    )
    return head.encode() + body
