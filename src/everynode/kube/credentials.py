"""Reads the API server's address and our credentials, from a kubeconfig or the pod's ServiceAccount.

The official `kubernetes.config` package interprets kubeconfigs and runs exec plugins. It is slow to import
and it blocks, so it is imported on first use and runs in a thread.
"""

import asyncio
import hashlib
import importlib
import logging
import math
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from yarl import URL

from everynode.errors import CannotRun
from everynode.kube.proxies import proxy_for

log = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_FILES_EVERY = 60.0
_PLUGIN_TIMEOUT = 120.0
_MIN_REFRESH_GAP = 1.0


@dataclass(frozen=True, slots=True)
class RestConfig:
    """The address, TLS settings and credentials that a request needs."""

    server: str
    tls: ssl.SSLContext | bool = True
    authorization: str = field(default="", repr=False)
    impersonate: tuple[tuple[str, str], ...] = ()
    tls_server_name: str | None = None
    proxy: str | None = None
    namespace: str = ""
    refresh_at: float = math.inf
    """When to read the credentials again. It is on the wall clock, like an exec plugin's expiry."""


class Credentials:
    """A `RestConfig` that is read again when it is about to expire, or when the server rejects it."""

    def __init__(self, config: RestConfig, read: Callable[[], RestConfig] | None = None) -> None:
        self._config = config
        self._read = read
        self._refresh: asyncio.Task[None] | None = None
        self._refreshed = -math.inf

    @property
    def server(self) -> str:
        return self._config.server

    @property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context or of the pod, or empty if there is none."""
        return self._config.namespace

    def current(self) -> RestConfig:
        """Return the current config at once. If a refresh is due, start it in the background."""
        if time.time() >= self._config.refresh_at:
            self._start_refresh()
        return self._config

    async def replace_rejected(self, rejected: RestConfig) -> bool:
        """Read the credentials again after a 401, and return whether a retry is worthwhile."""
        if self._config is rejected:
            self._start_refresh()
            if self._refresh:
                await asyncio.shield(self._refresh)
        return self._config is not rejected

    def _start_refresh(self) -> None:
        if self._read and not self._refresh and time.monotonic() - self._refreshed >= _MIN_REFRESH_GAP:
            self._refresh = asyncio.create_task(self._read_again(self._read))

    async def _read_again(self, read: Callable[[], RestConfig]) -> None:
        try:
            self._config = replace(await _in_thread(read), server=self.server, proxy=self._config.proxy)
        except CannotRun as error:
            log.warning("could not refresh the credentials", extra={"error": str(error)})
        finally:
            self._refresh, self._refreshed = None, time.monotonic()


async def load_credentials(kubeconfig: str | Path | None = None, context: str | None = None) -> Credentials:
    """Load `kubeconfig`, or else $KUBECONFIG, ~/.kube/config or the pod's ServiceAccount, in that order."""
    read: Callable[[], RestConfig]
    if paths := _kubeconfig_paths(kubeconfig):
        read = _Kubeconfig(paths, context).read
    elif os.environ.get("KUBERNETES_SERVICE_HOST") and not context:
        read = _read_service_account
    else:
        raise CannotRun("no kubeconfig: pass --kubeconfig, set KUBECONFIG or create ~/.kube/config")
    return Credentials(await _in_thread(read), read)


def own_namespace() -> str:
    """Return the namespace of the pod that this process runs in, or an empty string outside a pod."""
    try:
        return (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        return ""


def _kubeconfig_paths(given: str | Path | None) -> list[Path]:
    listed = [str(given)] if given else list(filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep)))
    candidates = [Path(name).expanduser() for name in listed or ["~/.kube/config"]]
    try:
        found = [path for path in candidates if path.exists() and (path.is_fifo() or path.stat().st_size)]
    except OSError as error:
        raise CannotRun(f"cannot read kubeconfig {error.filename}: {error.strerror}") from None
    if listed and not found:
        raise CannotRun(f"kubeconfig {os.pathsep.join(listed)} does not exist or is empty")
    return found


def _read_service_account() -> RestConfig:
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    try:
        return RestConfig(
            server=str(URL.build(scheme="https", host=os.environ["KUBERNETES_SERVICE_HOST"], port=int(port))),
            tls=_tls(str(SERVICE_ACCOUNT / "ca.crt")),
            authorization="Bearer " + (SERVICE_ACCOUNT / "token").read_text().strip(),
            namespace=own_namespace(),
            refresh_at=time.time() + _REREAD_FILES_EVERY,
        )
    except (OSError, ValueError) as error:
        raise CannotRun(
            f"no kubeconfig, and no usable service account in {SERVICE_ACCOUNT}: {error}"
        ) from None


class _Kubeconfig:
    """Reads kubeconfig files. A later read renews the credentials, but never changes context or server."""

    def __init__(self, paths: list[Path], context: str | None) -> None:
        self._paths = paths
        self._texts: dict[Path, bytes] = {}
        self._context = context
        self._server = ""

    def read(self) -> RestConfig:
        """Return the current context's config, or raise `CannotRun` with the cause."""
        try:
            # The library writes inline keys to files, which must be deleted as soon as they are loaded.
            with tempfile.TemporaryDirectory(prefix="everynode-") as scratch:
                return self._read(scratch)
        except Exception as error:  # A malformed file makes the library raise almost anything.
            names = os.pathsep.join(map(str, self._paths))
            raise CannotRun(f"cannot use kubeconfig {names}: {_explain(error)}") from None

    def _parse(self, path: Path) -> Any:
        import yaml

        # A pipe can be read only once. Bytes let the parser see a byte order mark, and so UTF-16.
        if path not in self._texts or path.is_file():
            self._texts[path] = path.read_bytes()
        return yaml.safe_load(self._texts[path]) or {}

    def _read(self, scratch: str) -> RestConfig:
        """Merge the files and load the context. `scratch` is a folder for the library's key files."""
        library = importlib.import_module("kubernetes.config.kube_config")
        files = {path: self._parse(path) for path in self._paths}
        # As in kubectl, the first file to define a name or to set current-context wins. The library's own
        # merge would take current-context from the last file.
        merged: dict[str, list[Any]] = {}
        for section in ("clusters", "contexts", "users"):
            entries: dict[str, Any] = {}
            for path, config in files.items():
                for entry in config.get(section) or ():
                    entries.setdefault(entry["name"], library.ConfigNode(str(path), entry, str(path)))
            merged[section] = list(entries.values())
        named = (config.get("current-context") for config in files.values())
        self._context = self._context or next(filter(None, named), None)
        if not self._context:
            raise ValueError("it has no current context; pass --context")
        if _entry(merged, "context", self._context) is None:
            raise ValueError(f"it has no context named {self._context!r}")

        loader = library.KubeConfigLoader(
            merged, self._context, config_base_path=None, temp_file_path=scratch
        )
        context = loader.current_context["context"]
        cluster = _entry(merged, "cluster", context.get("cluster")) or {}
        user = _entry(merged, "user", context.get("user")) or {}
        found = SimpleNamespace(api_key={}, host="", ssl_ca_cert=None, cert_file=None, key_file=None)
        with _logged_errors_raised():
            loader.load_and_set(found)

        server = URL(found.host if "://" in found.host else f"https://{found.host}")
        if server.scheme not in ("http", "https") or not server.host:
            raise ValueError(f"context {self._context!r} has no usable server address")
        self._server = self._server or found.host
        if found.host != self._server:
            raise ValueError(f"context {self._context!r} now names another server")
        authorization = next(iter(found.api_key.values()), "").strip()
        if not authorization.isprintable():
            raise ValueError("its token has a line break or a control character in it")
        acting_as = [("Impersonate-User", user["as"])] if user.get("as") else []
        return RestConfig(
            server=str(server).rstrip("/"),
            tls=_tls(found.ssl_ca_cert, found.cert_file, found.key_file, getattr(found, "verify_ssl", True)),
            authorization=authorization,
            impersonate=(
                *acting_as,
                *(("Impersonate-Group", group) for group in user.get("as-groups") or ()),
            ),
            tls_server_name=getattr(found, "tls_server_name", None),
            proxy=proxy_for(server, cluster.get("proxy-url"), os.environ),
            namespace=context.get("namespace") or "",
            refresh_at=_refresh_time(loader, "exec" in user),
        )


def _entry(config: dict[str, list[Any]], section: str, name: str | None) -> dict[str, Any] | None:
    entries = (node.value for node in config[f"{section}s"])
    return next((entry.get(section) or {} for entry in entries if entry["name"] == name), None)


_latest_tls: dict[bytes, ssl.SSLContext] = {}


def _tls(
    ca: str | None, cert: str | None = None, key: str | None = None, verify: bool = True
) -> ssl.SSLContext:
    """Return a TLS context, which is the same object for as long as the files are unchanged.

    aiohttp reuses a connection only for requests that have the same context object.
    """
    contents = [name and Path(name).read_bytes() for name in (ca, cert, key)]
    digest = hashlib.sha256(repr((contents, verify)).encode()).digest()
    if (tls := _latest_tls.get(digest)) is not None:
        return tls
    tls = ssl.create_default_context(cafile=ca)
    # Python 3.13 adds checks that the CAs of many old clusters fail, and that kubectl does not make.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # As in kubectl, the CA need not be a root. With a corporate PKI it is often an intermediate.
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if cert:
        tls.load_cert_chain(cert, key)
    _latest_tls.clear()
    _latest_tls[digest] = tls
    return tls


def _refresh_time(loader: Any, from_plugin: bool) -> float:
    """Return when to read the credentials again: at four fifths of their lifetime, if they have one."""
    now = time.time()
    if expiry := getattr(loader, "expiry", None):
        return now + max(0.0, float(expiry.timestamp()) - now) * 0.8
    return math.inf if from_plugin else now + _REREAD_FILES_EVERY


def _explain(error: Exception) -> str:
    """Return an error's cause for the user, without quoting the kubeconfig."""
    # A YAML error quotes the offending line, which may hold a secret.
    if mark := getattr(error, "problem_mark", None):
        return f"it is not valid YAML (line {mark.line + 1})"
    if isinstance(error, AttributeError | TypeError | KeyError):
        return "it does not have the structure of a kubeconfig"
    return " ".join(str(error).split())[:400]


@contextmanager
def _logged_errors_raised() -> Iterator[None]:
    """Raise the errors that the library only logs. It would carry on anonymously after a failed plugin."""
    thread, errors = threading.get_ident(), []

    def keep(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
            return False
        return True

    # Without any handler, the library's first message would configure logging for the whole process.
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    root.addFilter(keep)
    try:
        yield
    finally:
        root.removeFilter(keep)
        root.removeHandler(handler)
    if errors:
        raise ValueError(f"its credential plugin failed: {errors[0]}")


async def _in_thread(read: Callable[[], RestConfig]) -> RestConfig:
    """Call `read` in a daemon thread, so that a plugin that hangs cannot keep the process from exiting."""
    result: Future[RestConfig] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name="credentials", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), _PLUGIN_TIMEOUT)
    except TimeoutError:
        raise CannotRun(f"the credential plugin gave no answer in {_PLUGIN_TIMEOUT:.0f}s") from None
