"""A whole sandbox: the control plane, the simulated kubelets and, if asked for, everynode."""

import os
import secrets
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from everynode.model.records import Json
from everynode.model.taints import NOT_READY, UNSCHEDULABLE
from everynode.sandbox import crds, settings
from everynode.sandbox.api import Api, Objects, Refused
from everynode.sandbox.control_plane import ADMIN, CORE_CONTROLLERS, EVERYNODE, KUBELETS, ControlPlane
from everynode.sandbox.everynode_run import NO_PUBLIC_AUTHORITIES, PYTHON_MODULE, EverynodeRun
from everynode.sandbox.processes import Process, ProcessGroup
from everynode.sandbox.programs import Programs, find_programs
from everynode.sandbox.recording import Recording
from everynode.sandbox.scratch import Scratch
from everynode.sandbox.waiting import wait_for

OUR_COMPONENTS = ("daemonset", "replicaset", "deployment", "scheduler", "provisioner")


def in_place_of_stock(components: Sequence[str] = OUR_COMPONENTS) -> list[str]:
    """Return the arguments that make `everynode run` replace the stock controllers and scheduler.

    Its scheduler takes the name `default-scheduler`, so manifests need no edit.
    """
    return ["--components", ",".join(components), "--scheduler-name", "default-scheduler"]


def condition_of(item: Json, type_: str) -> Json:
    """Return an object's status condition of this type, or an empty dict."""
    conditions = item.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == type_), {})


def condition_holds(item: Json, type_: str = "Ready") -> bool:
    """Return whether an object has a condition of this type whose status is True."""
    return condition_of(item, type_).get("status") == "True"


def has_joined(node: Json) -> bool:
    """Return whether a node is Ready, and its kubelet has brought its taints up to date."""
    taints = {taint["key"] for taint in node["spec"].get("taints", ())}
    cordon_tainted = not node["spec"].get("unschedulable") or UNSCHEDULABLE in taints
    return condition_holds(node) and NOT_READY not in taints and cordon_tainted


class Sandbox(Api):
    """A running sandbox, and a client of its API server with an admin's rights.

    It starts when it is created, and stops at `close` or at the end of its `with` block.
    """

    def __init__(
        self,
        controllers: Sequence[str] = CORE_CONTROLLERS,
        scheduler: bool = False,
        lifted: bool = False,
        kubelets: bool = True,
        api_server_flags: Sequence[str] = (),
        programs: Programs | None = None,
    ) -> None:
        """Start the sandbox.

        `controllers` and `scheduler` say which stock programs run. `lifted` removes their rate limits.
        """
        programs = programs or find_programs()
        self.group = ProcessGroup()
        try:
            self.tools = _link_tools(self.group.folder / "bin", programs)
            self.control = ControlPlane(programs, self.group, api_server_flags)
            self.control.start()
            super().__init__(self.control.port, self.control.certificate, self.control.tokens[ADMIN])
            self.kubeconfig = self.control.kubeconfig(ADMIN)
            self.create(_role_binding(EVERYNODE, "cluster-admin"))
            self.create(_role_binding(KUBELETS, "system:node"))
            self.kubelets = self._start_kubelets() if kubelets else None
            self._install_definitions()
            if controllers:
                self.control.start_controllers(controllers, lifted)
            if scheduler:
                self.control.start_scheduler(lifted)
            self._add_default_account("default")
        except BaseException:
            self.group.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.group.close()
        self.disconnect()

    @property
    def pids(self) -> dict[str, int]:
        """The process ID of each running program, by its name."""
        return {process.name: process.pid for process in self.group.processes if process.returncode is None}

    def everynode(
        self,
        *arguments: str,
        kubeconfig: Path | None = None,
        leader_elect: bool = False,
        wait: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> EverynodeRun:
        """Start `everynode run` with these arguments, by default as the user `everynode`."""
        election = () if leader_elect else ("--no-leader-elect",)
        identity = kubeconfig or self.control.kubeconfig(EVERYNODE)
        run = EverynodeRun(self.group, [*election, *arguments], identity, env)
        if wait:
            run.wait_ready()
        return run

    def environment(self) -> dict[str, str]:
        """Return the environment variables that point kubectl, Helm and everynode at this sandbox."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.group.folder / "kubectl-cache"),
            "PATH": os.pathsep.join((str(self.tools), os.environ.get("PATH", os.defpath))),
        }

    def new_namespace(self, name: str = "", labels: Mapping[str, str] | None = None) -> str:
        """Make a namespace in which pods can be created at once, and return its name."""
        name = name or f"scratch-{secrets.token_hex(3)}"
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self._add_default_account(name)
        return name

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """Work in a new default namespace, and afterwards delete the nodes, workloads and policies added."""
        before, outer = Scratch(self), self.namespace
        self.namespace = self.new_namespace()
        try:
            yield self.namespace
            before.clear()
        finally:
            self.namespace = outer

    def add_nodes(self, nodes: Iterable[Json]) -> Objects:
        """Create nodes, wait until they have joined, and return them.

        It does not wait for a node whose sandbox annotations delay or stop its kubelet.
        """
        created = self.create_all(nodes)
        delaying = {settings.READY_AFTER, settings.DEAD, settings.IGNORE}
        names = [node["metadata"]["name"] for node in created]
        awaited = {
            node["metadata"]["name"]
            for node in created
            if delaying.isdisjoint(node["metadata"].get("annotations", ()))
        }

        def joined() -> Objects | None:
            self.group.check()
            found = {node["metadata"]["name"]: node for node in self.list("Node")}
            return (
                [found[name] for name in names] if all(has_joined(found[name]) for name in awaited) else None
            )

        return wait_for(joined, "nodes to join", timeout=120 + len(names) / 5) if names else []

    def record(self, kind: str, namespace: str | None = None) -> Recording:
        """Start recording every change to the objects of one kind."""
        return Recording(self, kind, namespace)

    def _start_kubelets(self) -> Process:
        command = [*PYTHON_MODULE, "everynode.sandbox.kubelets", str(self.control.kubeconfig(KUBELETS))]
        return Process(self.group, "kubelets", command, NO_PUBLIC_AUTHORITIES)

    def _install_definitions(self) -> None:
        for definition in self.create_all(crds.DEFINITIONS):
            kind = definition["spec"]["names"]["kind"]
            wait_for(partial(self.serves, kind), f"the API server to serve {kind}")

    def _add_default_account(self, namespace: str) -> None:
        """Create the `default` ServiceAccount, which pods need, without waiting for the stock controller."""
        try:
            self.create(
                {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}, namespace
            )
        except Refused as error:
            if error.status != 409:
                raise


def _link_tools(folder: Path, programs: Programs) -> Path:
    """Make a folder for the user's PATH, with links to just kubectl and everynode, and return it."""
    folder.mkdir()
    (folder / "kubectl").symlink_to(programs.path("kubectl"))
    for name in ("everynode", "kubectl-everynode"):
        if (script := Path(sysconfig.get_path("scripts")) / name).exists():
            (folder / name).symlink_to(script)
    return folder


def _role_binding(user: str, role: str) -> Json:
    group = "rbac.authorization.k8s.io"
    return {
        "apiVersion": f"{group}/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": f"sandbox:{user}"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
    }
