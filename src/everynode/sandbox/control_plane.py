"""A real etcd, API server, controller manager and scheduler that only this user on this machine can reach."""

import base64
import json
import secrets
import ssl
from collections.abc import Sequence
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from everynode.sandbox.processes import Process, ProcessGroup
from everynode.sandbox.programs import Programs
from everynode.sandbox.waiting import LOOPBACK, free_port

ADMIN = "sandbox-admin"
EVERYNODE = "everynode"
KUBELETS = "sandbox-kubelets"
CONTROLLER_MANAGER = "system:kube-controller-manager"
SCHEDULER = "system:kube-scheduler"
_GROUPS = {
    ADMIN: "system:masters",
    KUBELETS: "system:nodes",
    EVERYNODE: "",
    CONTROLLER_MANAGER: "",
    SCHEDULER: "",
}

# The stock controllers that everynode can replace.
WORKLOAD_CONTROLLERS = ("daemonset", "deployment", "replicaset")
# The stock controllers that workloads, quotas, disruption budgets and volumes rely on.
CORE_CONTROLLERS = (
    "clusterrole-aggregation",
    "disruption",
    "garbagecollector",
    "job",
    "namespace",
    "persistentvolume-binder",
    "pv-protection",
    "pvc-protection",
    "resourcequota",
    "serviceaccount",
    "statefulset",
)
# The other stock controllers that work without real machines. The node lifecycle controller stays off,
# because simulated kubelets send no heartbeats. They stand in for it, and for the pod garbage collector.
FURTHER_CONTROLLERS = (
    "cronjob",
    "endpoint",
    "endpointslice",
    "ephemeral-volume",
    "replicationcontroller",
    "root-ca-cert-publisher",
    "taint-eviction-controller",
    "ttl-after-finished",
)

# etcd has no password, so it listens on a Unix socket in the private folder and not on a port. It needs
# the socket's name to look like host:port. The path is relative because socket paths must be short.
ETCD_URL = "unix://etcd:0"
_ETCD_PEER_URL = "unix://etcd-peer:0"
_NO_RATE_LIMITS = ("--kube-api-qps=100000", "--kube-api-burst=100000")
# Makes etcd and the API server use more memory and less CPU. The controller manager and the scheduler
# keep Go's default, because the benchmarks measure them.
_FEWER_GARBAGE_COLLECTIONS = {"GOGC": "300"}


class ControlPlane:
    """Starts and stops the stock programs. Each can be restarted while the others keep running."""

    def __init__(self, programs: Programs, group: ProcessGroup, api_server_flags: Sequence[str] = ()) -> None:
        self.programs = programs
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        self.certificate = group.folder / "apiserver.crt"
        self.tokens = {user: secrets.token_urlsafe(32) for user in _GROUPS}
        self.running: dict[str, Process] = {}
        self._group = group
        self._folder = group.folder
        self._api_server_flags = api_server_flags

    def start(self) -> None:
        """Start etcd and the API server, and wait until they serve."""
        self._write_credentials()
        etcd = self._start(
            "etcd",
            "--data-dir=etcd-data",
            f"--listen-client-urls={ETCD_URL}",
            f"--advertise-client-urls={ETCD_URL}",
            f"--listen-peer-urls={_ETCD_PEER_URL}",
            f"--initial-advertise-peer-urls={_ETCD_PEER_URL}",
            f"--initial-cluster=default={_ETCD_PEER_URL}",
            "--unsafe-no-fsync",
            "--enable-grpc-gateway=false",
            f"--quota-backend-bytes={8 << 30}",
            "--logger=zap",
            "--log-level=warn",
            # This etcd release works on ARM, but refuses to start there without this variable.
            env={**_FEWER_GARBAGE_COLLECTIONS, "ETCD_UNSUPPORTED_ARCH": "arm64"},
        )
        etcd.wait_until((self._folder / ETCD_URL.removeprefix("unix://")).exists, "etcd to listen")
        self.start_api_server()

    def start_api_server(self) -> None:
        """Start the API server, or restart it with the same data, address and credentials."""
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers={ETCD_URL}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={self.port}",
            "--cert-dir=.",
            "--endpoint-reconciler-type=none",
            "--token-auth-file=tokens.csv",
            "--anonymous-auth=false",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-account-key-file=service-accounts.key",
            "--service-account-signing-key-file=service-accounts.key",
            # The API server connects to the Services of webhooks, so their addresses must be loopback.
            "--service-cluster-ip-range=127.96.0.0/16",
            "--allow-privileged",
            "--profiling=false",
            "--delete-collection-workers=16",
            *self._api_server_flags,
            env=_FEWER_GARBAGE_COLLECTIONS,
        )
        server.wait_until(self._api_server_ready, "the API server to become ready", timeout=180)

    def start_controllers(
        self, controllers: Sequence[str], lifted: bool = False, flags: Sequence[str] = ()
    ) -> None:
        """Start or restart the controller manager, with exactly these controllers."""
        self._start(
            "kube-controller-manager",
            *self._client_flags(CONTROLLER_MANAGER, lifted),
            f"--controllers={','.join(controllers)}",
            "--use-service-account-credentials",
            f"--root-ca-file={self.certificate}",
            # Without this flag, the controller manager creates a folder under /usr.
            "--flex-volume-plugin-dir=volume-plugins",
            *flags,
        )

    def start_scheduler(self, lifted: bool = False, flags: Sequence[str] = ()) -> None:
        self._start("kube-scheduler", *self._client_flags(SCHEDULER, lifted), *flags)

    def stop(self, name: str) -> None:
        """Kill the program of this name, such as kube-scheduler, if it runs."""
        if process := self.running.pop(name, None):
            process.kill()

    def kubeconfig(self, user: str, token: str | None = None, namespace: str = "default") -> Path:
        """Write a kubeconfig and return its path. A user other than the sandbox's own needs a `token`."""
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        name = "everynode-sandbox"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": name, "cluster": {"server": self.url, "certificate-authority-data": authority}}
            ],
            "users": [{"name": user, "user": {"token": token or self.tokens[user]}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": user, "namespace": namespace}}],
            "current-context": name,
        }
        path = self._folder / f"{user.replace(':', '-')}.kubeconfig"
        # Replace the file atomically, because a program that is starting may be reading it.
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(config, indent=2))
        return draft.replace(path)

    def _start(self, name: str, *flags: str, env: dict[str, str] | None = None) -> Process:
        self.stop(name)
        process = Process(self._group, name, [self.programs.path(name), *flags], env, cwd=self._folder)
        self.running[name] = process
        return process

    def _client_flags(self, user: str, lifted: bool) -> list[str]:
        limits = _NO_RATE_LIMITS if lifted else ()
        return [f"--kubeconfig={self.kubeconfig(user)}", "--secure-port=0", "--leader-elect=false", *limits]

    def _write_credentials(self) -> None:
        rows = [filter(None, (self.tokens[user], user, user, group)) for user, group in _GROUPS.items()]
        (self._folder / "tokens.csv").write_text("".join(",".join(row) + "\n" for row in rows))
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self._folder / "service-accounts.key").write_bytes(key)

    def _api_server_ready(self) -> bool:
        self.running["etcd"].check()
        try:
            trust = ssl.create_default_context(cafile=self.certificate)
            connection = HTTPSConnection(LOOPBACK, self.port, timeout=10, context=trust)
            try:
                connection.request(
                    "GET", "/readyz", headers={"Authorization": f"Bearer {self.tokens[ADMIN]}"}
                )
                return connection.getresponse().status == 200
            finally:
                connection.close()
        except (OSError, HTTPException):  # it has not written its certificate or opened its port yet
            return False
