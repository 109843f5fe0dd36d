"""The Join and Update scenarios: the two moments at which workloads can take a daemon's room.

Each needs a sandbox without nodes, in which something runs DaemonSets and schedules pods. It returns when
nothing more can happen, and leaves its objects in the sandbox's default namespace.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from everynode.model.quantities import CPU, amount_of
from everynode.model.records import Json
from everynode.sandbox import manifests
from everynode.sandbox.cluster import Sandbox, condition_holds, condition_of
from everynode.sandbox.recording import Recording
from everynode.sandbox.waiting import wait_for

Edit = Callable[[Json], None]
"""Changes each node, pod and DaemonSet manifest, in place, before it is created."""

DAEMONS = {"logs": 200, "metrics": 200, "security": 100}
"""The CPU request of each daemon, in millicores."""
NODE_MILLICORES = 2000
_NEW_IMAGE = "example.test/app:2"
_FIRST_BACKOFF_SECONDS = 1.0
_HIGH_PRIORITY = "daemons-first"


@dataclass(frozen=True, slots=True)
class RoomOutcome:
    """What one of these scenarios measured."""

    nodes: int
    starved_nodes: int
    """The nodes that end without a current pod of every daemon."""
    workloads_bound: int
    """Pods of the backlog that end on a node."""
    workloads_killed: int
    rejected_pods: int
    """The pods that a kubelet rejected."""
    overcommitted_nodes: int
    """The nodes whose bound pods requested more than the allocatable CPU, at any moment."""
    seconds: float
    """From the first node's arrival, or from the update, until nothing more could happen."""
    placed_seconds: float
    """From the same moment until the last pod of the backlog that got a node was bound."""
    slowest_daemon_seconds: float
    """The longest that a daemon's pod took from its creation to its binding, among those that were bound."""


def join(
    sandbox: Sandbox,
    nodes: int = 20,
    backlog: int = 150,
    gap: float = 0.25,
    priority_class: bool = False,
    edit: Edit | None = None,
    timeout: float = 240,
) -> RoomOutcome:
    """Nodes of 2 CPUs join `gap` seconds apart while 500m pods wait. Daemons need 200m, 200m and 100m."""
    with sandbox.record("Pod") as pods:
        scene = _Scene(sandbox, pods, nodes, priority_class, edit, timeout)
        for name, millicores in DAEMONS.items():
            scene.add_daemon(name, millicores)
        scene.add_backlog(backlog, 500)
        started = time.monotonic()
        for position, name in enumerate(scene.nodes):
            time.sleep(max(0.0, started + position * gap - time.monotonic()))
            sandbox.create(scene.node(name))
        return scene.outcome(started, manifests.GOOD_IMAGE)


def open_under_backlog(
    sandbox: Sandbox, nodes: int = 40, backlog: int = 3000, timeout: float = 240
) -> RoomOutcome:
    """Like `join`, but the nodes arrive together, and the scheduler's queue is minutes long."""
    with sandbox.record("Pod") as pods:
        scene = _Scene(sandbox, pods, nodes, False, None, timeout)
        for name, millicores in DAEMONS.items():
            scene.add_daemon(name, millicores)
        scene.create_backlog(backlog, 500)
        started = time.monotonic()
        sandbox.create_all(map(scene.node, scene.nodes))
        return scene.outcome(started, manifests.GOOD_IMAGE)


def update(
    sandbox: Sandbox,
    nodes: int = 8,
    backlog: int = 200,
    priority_class: bool = False,
    edit: Edit | None = None,
    timeout: float = 240,
) -> RoomOutcome:
    """Nodes are full and 100m pods wait. A 200m daemon gets a new image, on all nodes at once."""
    with sandbox.record("Pod") as pods:
        scene = _Scene(sandbox, pods, nodes, priority_class, edit, timeout)
        sandbox.add_nodes(map(scene.node, scene.nodes))
        scene.add_daemon("logs", 200)
        scene.wait(lambda: sum(map(condition_holds, pods.current())) == nodes, "the daemon to run everywhere")
        per_node = (NODE_MILLICORES - 200) // 100
        sandbox.create_all(
            scene.edited(
                manifests.pod(f"resident-{name}-{index}", {**manifests.pod_spec(100), "nodeName": name})
            )
            for name in scene.nodes
            for index in range(per_node)
        )
        full = nodes * (per_node + 1)
        scene.wait(lambda: sum(map(condition_holds, pods.current())) == full, "the nodes to fill")
        scene.add_backlog(backlog, 100)
        started = time.monotonic()
        sandbox.patch("DaemonSet", "logs", manifests.image_patch(_NEW_IMAGE), how="strategic")
        return scene.outcome(started, _NEW_IMAGE)


class _Scene:
    """Creates one scenario's nodes, daemons and pending pods, and records what happens to them."""

    def __init__(
        self,
        sandbox: Sandbox,
        pods: Recording,
        nodes: int,
        priority_class: bool,
        edit: Edit | None,
        timeout: float,
    ) -> None:
        self.nodes = [f"node-{number}" for number in range(1, nodes + 1)]
        self._sandbox = sandbox
        self._pods = pods
        self._preempting = priority_class
        self._edit = edit
        self._timeout = timeout
        self._daemons = 0
        if priority_class:
            kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
            sandbox.create({**kind, "metadata": {"name": _HIGH_PRIORITY}, "value": 1_000_000})

    def edited(self, manifest: Json) -> Json:
        if self._edit:
            self._edit(manifest)
        return manifest

    def node(self, name: str) -> Json:
        return self.edited(manifests.node(name, cpu=f"{NODE_MILLICORES}m"))

    def wait(self, condition: Callable[[], object], what: str) -> None:
        wait_for(condition, what, self._timeout)

    def add_daemon(self, name: str, millicores: int) -> None:
        spec = manifests.pod_spec(millicores)
        if self._preempting:
            spec["priorityClassName"] = _HIGH_PRIORITY
        strategy = {"rollingUpdate": {"maxUnavailable": "100%"}}
        self._sandbox.create(
            self.edited(manifests.workload("DaemonSet", name, spec, updateStrategy=strategy))
        )
        self._daemons += 1
        self.wait(
            lambda: self._sandbox.get("DaemonSet", name)["status"].get("observedGeneration"),
            f"a controller to see DaemonSet {name}",
        )

    def create_backlog(self, count: int, millicores: int) -> None:
        self._sandbox.create_all(
            self.edited(manifests.pod(f"backlog-{index}", manifests.pod_spec(millicores)))
            for index in range(count)
        )

    def add_backlog(self, count: int, millicores: int) -> None:
        """Create the pods, and wait until the scheduler has tried each of them."""
        self.create_backlog(count, millicores)
        self.wait(
            lambda: sum(_in_backlog(pod) and _was_tried(pod) for pod in self._pods.current()) == count,
            "a scheduler to try every pod of the backlog",
        )
        # A real backlog has waited for a while. A pod in its first back-off would not compete for the new
        # room.
        time.sleep(_FIRST_BACKOFF_SECONDS)

    def outcome(self, started: float, image: str) -> RoomOutcome:
        """Wait until nothing more can happen, and return the measurements."""
        self.wait(lambda: self._at_rest(image), "the cluster to come to rest")
        seconds = time.monotonic() - started
        self._pods.catch_up()
        pods, changes = self._pods.current(), self._pods.changes
        served = Counter(node_of(pod) for pod in pods if is_daemon(pod) and _occupies(pod))
        rejected = {
            change.object["metadata"]["uid"] for change in changes if _phase(change.object) == "Failed"
        }
        waits = _waits_for_a_node(self._pods)
        return RoomOutcome(
            nodes=len(self.nodes),
            starved_nodes=sum(served[name] < self._daemons for name in self.nodes),
            workloads_bound=sum(_in_backlog(pod) and _occupies(pod) for pod in pods),
            workloads_killed=sum(each.type == "DELETED" and not is_daemon(each.object) for each in changes),
            rejected_pods=len(rejected),
            overcommitted_nodes=len(_ever_overcommitted(self._pods)),
            seconds=seconds,
            placed_seconds=max((bound - started for pod, _, bound in waits if _in_backlog(pod)), default=0.0),
            slowest_daemon_seconds=max(
                (bound - seen for pod, seen, bound in waits if is_daemon(pod)), default=0.0
            ),
        )

    def _at_rest(self, image: str) -> bool:
        """Return whether every daemon pod exists, every bound pod runs, and no pending pod can be placed."""
        pods = [pod for pod in self._pods.current() if _phase(pod) != "Failed"]
        daemons = [pod for pod in pods if is_daemon(pod)]
        if sum(pod["spec"]["containers"][0]["image"] == image for pod in daemons) < self._daemons * len(
            self.nodes
        ):
            return False
        if any(
            "deletionTimestamp" in pod["metadata"] or (node_of(pod) and not condition_holds(pod))
            for pod in pods
        ):
            return False
        used = _used(pods)
        free = {name: NODE_MILLICORES - used[name] for name in self.nodes}
        most_free = max(free.values())

        def stuck(pod: Json) -> bool:
            if is_daemon(pod):
                return not self._preempting and _millicores(pod) > free[_pinned_to(pod)]
            return _millicores(pod) > most_free

        return all(stuck(pod) for pod in pods if not node_of(pod))


def _waits_for_a_node(pods: Recording) -> list[tuple[Json, float, float]]:
    """Return each pod that was bound, with the times at which it was first seen, and first seen bound."""
    seen: dict[str, float] = {}
    waits: dict[str, tuple[Json, float, float]] = {}
    for change in pods.changes:
        uid = change.object["metadata"]["uid"]
        seen.setdefault(uid, change.at)
        if node_of(change.object):
            waits.setdefault(uid, (change.object, seen[uid], change.at))
    return list(waits.values())


def _ever_overcommitted(pods: Recording) -> set[str]:
    found = set()
    counted: dict[str, int] = {}
    used: Counter[str] = Counter()
    for change in pods.changes:
        pod = change.object
        uid, node = pod["metadata"]["uid"], node_of(pod)
        amount = _millicores(pod) if change.type != "DELETED" and _occupies(pod) else 0
        used[node] += amount - counted.get(uid, 0)
        counted[uid] = amount
        if used[node] > NODE_MILLICORES:
            found.add(node)
    return found


def _used(pods: Iterable[Json]) -> Counter[str]:
    used: Counter[str] = Counter()
    for pod in filter(_occupies, pods):
        used[node_of(pod)] += _millicores(pod)
    return used


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def _pinned_to(pod: Json) -> str:
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return str(required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0])


def _phase(pod: Json) -> str:
    return str(pod["status"]["phase"])


def _millicores(pod: Json) -> int:
    return amount_of(CPU, pod["spec"]["containers"][0]["resources"]["requests"][CPU])


def _occupies(pod: Json) -> bool:
    return bool(node_of(pod)) and _phase(pod) != "Failed"


def is_daemon(pod: Json) -> bool:
    return any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ()))


def _in_backlog(pod: Json) -> bool:
    return bool(pod["metadata"]["name"].startswith("backlog-"))


def _was_tried(pod: Json) -> bool:
    return bool(node_of(pod) or condition_of(pod, "PodScheduled"))
