"""`Plane`, a sandbox with helpers that keep live tests short, and functions that wait for conditions.

The fixtures that start one are in `tests/conftest.py`.
"""

import json
import os
import subprocess
import time
from contextlib import contextmanager

from everynode.sandbox import settings
from everynode.sandbox.api import ALL, Refused
from everynode.sandbox.cluster import Sandbox, condition_holds, condition_of
from everynode.sandbox.control_plane import ADMIN, CORE_CONTROLLERS, ETCD_URL, EVERYNODE
from everynode.sandbox.everynode_run import NO_PUBLIC_AUTHORITIES, PYTHON_MODULE
from everynode.sandbox.recording import Recording, apply_event
from everynode.sandbox.waiting import TimedOut, free_port, wait_for
from tests.support import objects
from tests.support.audit import AUDIT_FLAGS, AuditLog, Write
from tests.support.helm import find_helm

__all__ = [
    "ALL",
    "Plane",
    "Refused",
    "Write",
    "condition",
    "eventually",
    "free_port",
    "is_ready",
    "run_cli",
    "settings",
    "stays",
]

is_ready = condition_holds
condition = condition_of

_ANYTHING_TRUE = object()


def eventually(probe, equals=_ANYTHING_TRUE, timeout=90, what=""):
    """Wait until `probe()` returns something true, or `equals` if that is given, and return that value.

    A failed assert, a missing key or index, or a 404 inside the probe means "not yet". A probe that
    only asserts returns None, so write `eventually(check, None)`. A timeout shows the last outcome.
    """
    __tracebackhide__ = True
    value, error = None, None

    def attempt():
        nonlocal value, error
        try:
            value, error = probe(), None
        except (AssertionError, LookupError, StopIteration, ValueError, Refused) as caught:
            if isinstance(caught, Refused) and caught.status != 404:
                raise
            error = caught
            return False
        return bool(value) if equals is _ANYTHING_TRUE else value == equals

    try:
        wait_for(attempt, what, timeout)
    except TimedOut:
        last = f"raised {error!r}" if error else f"returned {value!r}"
        wanted = "something true" if equals is _ANYTHING_TRUE else repr(equals)
        subject = what or getattr(probe, "__name__", "the probe")
        raise AssertionError(f"after {timeout} s, {subject} {last[:3000]}; wanted {wanted}") from error
    return value


def stays(probe, equals=_ANYTHING_TRUE, seconds=1.0):
    """Assert that `probe()` stays true, or equal to `equals`, for `seconds`.

    Use it for what must not happen. A slow machine can make it miss a fault, but cannot make it fail.
    """
    __tracebackhide__ = True
    end = time.monotonic() + seconds
    while True:
        is_last = time.monotonic() >= end
        value = probe()
        assert value if equals is _ANYTHING_TRUE else value == equals, f"it became {value!r}"
        if is_last:
            return
        time.sleep(0.1)


def run_cli(*arguments, stdin="", env=None, cwd=None, timeout=300):
    """Run `everynode ARGUMENTS` with no cluster configured. `Plane.cli` runs it against a plane."""
    return subprocess.run(
        [*PYTHON_MODULE, "everynode", *map(str, arguments)],
        input=stdin,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


class History(Recording):
    """A `Recording` that can also replay what it has recorded."""

    def states(self):
        """Yield the list of all objects as it stood after each change."""
        by_uid = {}
        for change in list(self.changes):
            apply_event(change, by_uid)
            yield list(by_uid.values())


class Plane(Sandbox):
    """A sandbox for tests. `stock` names the stock controllers to run beside the core ones."""

    def __init__(self, stock=(), audit=True, api_server_flags=(), **options):
        options.setdefault("controllers", (*CORE_CONTROLLERS, *stock))
        super().__init__(api_server_flags=[*(AUDIT_FLAGS if audit else ()), *api_server_flags], **options)
        self._audit_log = AuditLog(self.group.folder) if audit else None
        self._checked_log_sizes = {}

    def __exit__(self, error_type, *_):
        try:
            if error_type is None:
                self._assert_no_new_tracebacks()
        finally:
            self.close()

    def create(self, manifest, namespace=None):
        """Create an object. One in `default`, where the builders put it, goes in the test's namespace."""
        metadata = manifest["metadata"]
        if namespace or metadata.get("namespace") == "default":
            manifest = {**manifest, "metadata": {**metadata, "namespace": namespace or self.namespace}}
        created = super().create(manifest)
        if manifest["kind"] == "PriorityClass":
            # Admission reads classes from a cache, and refuses a pod whose class has yet to arrive there.
            user = objects.pod("probe", priorityClassName=metadata["name"])
            eventually(lambda: "no PriorityClass" not in self.refusal_of(user))
        return created

    def refusal_of(self, manifest, namespace=None):
        """Return the message with which the API server would refuse to create this object, or ""."""
        namespace = namespace or self.namespace
        manifest = {**manifest, "metadata": {**manifest["metadata"], "namespace": namespace}}
        try:
            self.request(
                "POST", self.path(manifest["kind"], namespace=namespace), manifest, {"dryRun": "All"}
            )
        except Refused as refusal:
            return refusal.message
        return ""

    @property
    def minor_version(self):
        """The API server's minor version, such as 34."""
        return int(self.request("GET", "/version")["gitVersion"].split(".")[1])

    def record(self, kind, namespace=None):
        return History(self, kind, namespace)

    def service_account_kubeconfig(self, namespace, name):
        """Write a kubeconfig with a token of an existing ServiceAccount, and return its path."""
        path = self.path("ServiceAccount", name, namespace, "token")
        token = self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]
        return self.control.kubeconfig(f"system:serviceaccount:{namespace}:{name}", token, namespace)

    def compact_etcd(self):
        """Discard etcd's history. The API server's watch cache keeps its own until it restarts."""
        revision = json.loads(self._etcdctl("get", "/", "--write-out=json"))["header"]["revision"]
        self._etcdctl("compaction", "--physical", str(revision))

    def run(self, *command, stdin="", timeout=300, env=None):
        """Run a command against this plane until it ends, and return it with its output."""
        return subprocess.run(
            command,
            input=stdin,
            env={**os.environ, **NO_PUBLIC_AUTHORITIES, **self.environment(), **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            process_group=self.group.id,
        )

    def run_stock(self, *controllers, lifted=False):
        """Restart the controller manager with the core controllers and these others."""
        self.control.start_controllers((*CORE_CONTROLLERS, *controllers), lifted)

    def pods(self, labels="", namespace=None, node=""):
        return self.list("Pod", namespace, labels, f"spec.nodeName={node}" if node else "")

    def status(self, kind, name, namespace=None):
        return self.get(kind, name, namespace).get("status", {})

    def events(self, name="", reason="", namespace=None):
        """List Events, optionally only those about an object of this name or with this reason."""
        terms = {"involvedObject.name": name, "reason": reason}
        return self.list("Event", namespace, fields=",".join(f"{k}={v}" for k, v in terms.items() if v))

    def annotate(self, kind, name, annotations, namespace=None):
        """Set annotations on an object. A value of None removes one."""
        return self.patch(kind, name, {"metadata": {"annotations": annotations}}, namespace)

    def kubectl(self, *arguments, stdin="", check=True, timeout=300):
        """Run kubectl in the test's namespace. With `check`, a failed command fails the test."""
        return self._run_tool([self.control.programs.path("kubectl")], arguments, stdin, check, timeout)

    def helm(self, *arguments, stdin="", check=True, timeout=300):
        return self._run_tool([find_helm()], arguments, stdin, check, timeout)

    def cli(self, *arguments, stdin="", check=False, timeout=300):
        """Run `everynode ARGUMENTS` against this plane until it ends."""
        return self._run_tool([*PYTHON_MODULE, "everynode"], arguments, stdin, check, timeout)

    def writes(self, user=EVERYNODE, ignore=("leases",), dry_runs=False):
        """Return the write requests of `user` in this test, including refused ones. None means any user."""
        real = (write for write in self._audit_log.writes() if dry_runs or not write.dry_run)
        return [write for write in real if user in (None, write.user) and write.resource not in ignore]

    def forget_writes(self):
        """Make `writes` start from now."""
        if self._audit_log:
            self._audit_log.forget()

    def take_tracebacks(self):
        """Return the tracebacks that everynode and the kubelets have logged since the last call.

        A test fails if it leaves any, so one that causes a traceback on purpose must take it.
        """
        found = []
        for process in self._python_processes():
            new = process.logs()[self._checked_log_sizes.get(process.log, 0) :]
            self._checked_log_sizes[process.log] = self._checked_log_sizes.get(process.log, 0) + len(new)
            if (start := new.find("Traceback (most recent call last)")) >= 0:
                found.append(f"{process.log.name}: {new[max(0, start - 300) : start + 4000]}")
        return found

    @contextmanager
    def one_test(self):
        """Give a test a fresh namespace, and afterwards remove the objects and processes that it added."""
        earlier = len(self.group.processes)
        with self.scratch():
            # Events about nodes and other cluster-wide objects go here, and later tests reuse their names.
            self.request("DELETE", self.path("Event", namespace="default"))
            self.forget_writes()
            try:
                yield self
            finally:
                for process in self.group.processes[earlier:]:
                    if process.name == "everynode":
                        process.kill()
        self._assert_no_new_tracebacks()
        self.group.check()

    def log_tails(self):
        """Return the end of the latest logs of everynode and the kubelets, to show beside a failure."""
        ours = self._python_processes()
        return {each.log.name: each.logs()[-3000:] for each in ours[:1] + ours[1:][-3:] if each.log.exists()}

    def _run_tool(self, program, arguments, stdin, check, timeout):
        __tracebackhide__ = True
        token = self.control.tokens[ADMIN]
        helm_home = str(self.group.folder / "helm")
        env = {f"HELM_{part}_HOME": helm_home for part in ("CACHE", "CONFIG", "DATA")}
        env["KUBECONFIG"] = str(self.control.kubeconfig(f"admin-in-{self.namespace}", token, self.namespace))
        result = self.run(*program, *map(str, arguments), stdin=stdin, timeout=timeout, env=env)
        assert not (check and result.returncode), f"{arguments} failed:\n{result.stdout}{result.stderr}"
        return result

    def _python_processes(self):
        return [each for each in self.group.processes if each.name in ("everynode", "kubelets")]

    def _assert_no_new_tracebacks(self):
        tracebacks = self.take_tracebacks()
        assert not tracebacks, "a log has a traceback:\n" + "\n".join(tracebacks).replace("\\n", "\n")

    def _etcdctl(self, *arguments):
        command = [self.control.programs.path("etcdctl"), f"--endpoints={ETCD_URL}", "--command-timeout=60s"]
        result = subprocess.run(
            [*command, *arguments], cwd=self.group.folder, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0 or "has been compacted" in result.stderr, result.stderr
        return result.stdout
