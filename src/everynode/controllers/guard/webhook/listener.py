"""Accepts TLS connections, caps their number and closes the idle ones.

The API server keeps 25 idle connections to a webhook, and opens a new one for every further review in a
burst. asyncio's TLS transport allocates large buffers for each connection, and tells the application of a
connection only after the handshake. Plain non-blocking sockets are cheaper, and can be counted at once.

A review is an AdmissionReview request. It is authenticated if it came to the webhook's secret path.
"""

import asyncio
import os
import resource
import socket
import ssl
import time
from collections.abc import Callable

from everynode.errors import CannotRun
from everynode.runtime.settings.flags import Address

MAX_CONNECTIONS = 1024
UNKNOWN_PEER_TIMEOUT = 10.0
"""How long a connection may stay open without carrying an authenticated review."""
IDLE_TIMEOUT = 120.0
"""How long an authenticated connection may be idle.

The API server drops its idle connections sooner, so we never close one that it is about to use.
"""

_BACKLOG = 1024
_ACCEPTS_AT_ONCE = 32
_READS_AT_ONCE = 8
_TLS_RECORD = 16 * 1024


class TlsConnection:
    """One accepted connection. It passes the bytes that it reads to `on_data`."""

    def __init__(self, sock: ssl.SSLSocket, on_close: Callable[["TlsConnection"], None]) -> None:
        self.on_data: Callable[[bytes], None] = lambda data: None
        self.authenticated = False
        """True once it has carried a review from an API server or from another replica."""
        self.busy = False
        """True while a request waits for its answer."""
        self.deadline = time.monotonic() + UNKNOWN_PEER_TIMEOUT
        self._socket, self._fd, self._on_close = sock, sock.fileno(), on_close
        self._loop = asyncio.get_running_loop()
        self._unsent = b""
        self._closed = self._awaiting_write = False
        self._loop.add_reader(self._fd, self._transfer)

    def send(self, data: bytes) -> None:
        """Send the bytes now if the socket takes them, and otherwise as soon as it does."""
        self._unsent += data
        self._transfer(reads=0)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._await_write(False)
            self._loop.remove_reader(self._fd)
            self._socket.close()
            self.on_data = lambda data: None  # this breaks a reference cycle, which frees the TLS state now
            self._on_close(self)

    def _transfer(self, reads: int = _READS_AT_ONCE) -> None:
        """Write what is unsent, and then read. OpenSSL carries out the handshake within the first reads."""
        try:
            while self._unsent and not self._closed:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            self._await_write(False)
            for _ in range(reads):
                if self._closed or not (data := self._socket.recv(_TLS_RECORD)):
                    self.close()
                    return
                self.on_data(data)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLWantWriteError:
            self._await_write(True)
        except OSError:
            self.close()

    def _await_write(self, wanted: bool) -> None:
        """Switch between waiting to write and waiting to read.

        While a peer is not reading our answers, we read no more requests from it.
        """
        if wanted and not self._awaiting_write:
            self._loop.remove_reader(self._fd)
            self._loop.add_writer(self._fd, self._transfer)
        elif self._awaiting_write and not wanted:
            self._loop.remove_writer(self._fd)
            self._loop.add_reader(self._fd, self._transfer)
        self._awaiting_write = wanted


class TlsListener:
    """Listens from its construction until `close`.

    It calls `tls` for each new connection, so that a renewed certificate is used without a restart.
    """

    def __init__(
        self, listen: Address, tls: Callable[[], ssl.SSLContext], on_open: Callable[[TlsConnection], None]
    ) -> None:
        self.connections: dict[TlsConnection, None] = {}
        """The open connections, oldest first."""
        self._tls, self._on_open = tls, on_open
        self._socket = _listen_on(listen)
        self.address = Address(*self._socket.getsockname()[:2])
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._accept)
        self._timer = self._loop.call_later(1, self._close_expired)

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for connection in list(self.connections):
            connection.close()

    def _accept(self) -> None:
        """Accept waiting connections. At the limit, each replaces a less useful one or is closed."""
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, _peer = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the process has no file descriptor left
                self._close_least_useful()
                return
            if len(self.connections) < _connection_limit() or self._close_least_useful():
                self._open(sock)
            else:
                sock.close()

    def _open(self, sock: socket.socket) -> None:
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secured = self._tls().wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        except OSError:
            sock.close()
            return
        connection = TlsConnection(secured, self.connections.pop)
        self.connections[connection] = None
        self._on_open(connection)

    def _close_least_useful(self) -> bool:
        """Close the oldest unauthenticated connection, or else the oldest idle one. False if all are busy."""
        unauthenticated = (each for each in self.connections if not each.authenticated)
        idle = (each for each in self.connections if not each.busy)
        victim = next(unauthenticated, None) or next(idle, None)
        if victim is not None:
            victim.close()
        return victim is not None

    def _close_expired(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self.connections if each.deadline <= now and not each.busy]:
            connection.close()
        self._timer = self._loop.call_later(1, self._close_expired)


def _connection_limit() -> int:
    """Return the most connections to keep open.

    Half of the process's file descriptors are left to its watches, probes and metrics.
    """
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if open_files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, open_files // 2)


def _listen_on(listen: Address) -> socket.socket:
    """Return a non-blocking listening socket. An empty host stands for every IPv4 and IPv6 address."""
    dual = not listen.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in listen.host else socket.AF_INET
    try:
        sock = socket.create_server(
            (listen.host, listen.port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise CannotRun(f"cannot listen on {listen}: {reason}; choose another --webhook-listen") from None
    sock.setblocking(False)
    return sock
