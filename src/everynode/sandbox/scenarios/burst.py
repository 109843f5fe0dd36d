"""The burst scenario: workloads arrive in a cluster with no nodes, and the provisioner launches some."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.quantities import minus, shortfall, total
from everynode.model.records import Json, Kind, R
from everynode.sandbox import manifests
from everynode.sandbox.api import Objects
from everynode.sandbox.cluster import Sandbox, condition_holds, has_joined
from everynode.sandbox.scenarios.room import DAEMONS, is_daemon, node_of
from everynode.sandbox.waiting import wait_for

_DAEMONS = {name: manifests.pod_spec(millicores) for name, millicores in DAEMONS.items()}
_WORKLOADS = {
    "web": manifests.pod_spec(250, memory="512Mi"),
    "worker": manifests.pod_spec(1000, memory="1Gi"),
    "cache": manifests.pod_spec(500, memory="3Gi"),
}
# On small nodes the daemons take a large share, which exposes a provisioner that overlooks them.
_SMALL_INSTANCES = {"key": "karpenter.k8s.aws/instance-cpu", "operator": "Lt", "values": ["9"]}
_POOL = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodePool",
    "metadata": {"name": "general"},
    "spec": {
        "template": {"spec": {"requirements": [_SMALL_INSTANCES]}},
        "disruption": {"consolidationPolicy": "WhenEmpty"},
    },
}


@dataclass(frozen=True, slots=True)
class BurstOutcome:
    """What the burst scenario measured."""

    workloads_ready: int
    nodes: int
    starved_nodes: int
    idle_nodes: int
    """The nodes that were launched and got no workload, including those that have been removed since."""
    seconds: float
    """The time from creating the workloads until all are Ready, including the simulated boot."""


def burst(
    sandbox: Sandbox,
    replicas: int = 20,
    timeout: float = 240,
    workloads: Mapping[str, Json] = _WORKLOADS,
    daemons: Mapping[str, Json] = _DAEMONS,
    in_one_batch: bool = False,
) -> BurstOutcome:
    """Create a Deployment of `replicas` pods for each pod spec in `workloads`, and wait until all run.

    With `in_one_batch`, the NodePool is created only once the scheduler has failed to place every pod.
    """
    if not in_one_batch:
        sandbox.create(_POOL)
    for name, spec in daemons.items():
        sandbox.create(manifests.workload("DaemonSet", name, spec))

    with (
        sandbox.record("Pod") as pods,
        sandbox.record("Node") as nodes,
        sandbox.record("NodeClaim") as claims,
    ):
        started = time.monotonic()
        for name, spec in workloads.items():
            sandbox.create(manifests.workload("Deployment", name, spec, replicas=replicas))
        if in_one_batch:
            wait_for(
                lambda: (
                    sum(_read(POD, pod).unschedulable for pod in pods.current()) == replicas * len(workloads)
                ),
                "every workload to be unschedulable",
                timeout,
            )
            sandbox.create(_POOL)

        def at_rest() -> Objects | None:
            current, current_nodes = pods.current(), nodes.current()
            daemon_pods = list(filter(is_daemon, current))
            workloads_ready = sum(condition_holds(pod) for pod in current if not is_daemon(pod))
            if workloads_ready < replicas * len(workloads) or len(daemon_pods) < len(daemons) * len(
                current_nodes
            ):
                return None
            if len(current_nodes) < len(claims.current()) or not all(map(has_joined, current_nodes)):
                return None
            not_ready = [pod for pod in daemon_pods if not condition_holds(pod)]
            return current if _none_fits(not_ready, current, current_nodes) else None

        final = wait_for(at_rest, "every workload to run", timeout)
        seconds = time.monotonic() - started

    launched = {change.object["metadata"]["name"] for change in nodes.changes}
    running = [pod for pod in final if condition_holds(pod) and not is_daemon(pod)]
    starved = {_read(POD, pod).target for pod in final if is_daemon(pod) and not condition_holds(pod)}
    return BurstOutcome(
        workloads_ready=len(running),
        nodes=len(launched),
        starved_nodes=len(starved),
        idle_nodes=len(launched - set(map(node_of, running))),
        seconds=seconds,
    )


def _none_fits(daemon_pods: Objects, pods: Objects, nodes: Objects) -> bool:
    """Return whether none of these daemon pods fits on its node.

    An Unschedulable condition would not show this, because it can be out of date.
    """
    allocatable = {node.name: node.allocatable for node in (_read(NODE, each) for each in nodes)}
    for daemon in (_read(POD, each) for each in daemon_pods):
        used = total(_read(POD, pod).requirements.requests for pod in pods if node_of(pod) == daemon.target)
        if daemon.node or not shortfall(
            daemon.requirements.requests, minus(allocatable.get(daemon.target, {}), used)
        ):
            return False
    return True


def _read(kind: Kind[R], item: Json) -> R:
    return kind.decode(msgspec.json.encode(item))
