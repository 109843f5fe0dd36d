"""Memory and idle CPU on a real API server with 300 nodes and 9,000 realistic pods that do not change."""

import time
from itertools import groupby
from typing import NamedTuple

from bench import realistic
from bench.contest import (
    NO_STARTUP_TAINT,
    STOCK,
    TIMEOUT,
    cpu_spent,
    in_turn,
    measured_pids,
    ready_node,
    writes_once_quiet,
    writes_served,
)
from bench.figures import Figure
from bench.usage import peak_mib
from everynode.runtime.settings import COMPONENTS
from everynode.sandbox.cluster import Sandbox, in_place_of_stock
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.waiting import wait_for

PODS_PER_NODE = 30
IDLE_SECONDS = 15
_BUSY = 0.1
"""While a side uses more than this share of a core, it counts as still starting."""


class Round(NamedTuple):
    memory: float
    cpu_percent: float
    writes: int


def as_manifest(item):
    metadata = {name: item["metadata"][name] for name in ("name", "namespace", "labels")}
    return {
        "apiVersion": item["apiVersion"],
        "kind": item["kind"],
        "metadata": metadata,
        "spec": item["spec"],
    }


def populate(sandbox, nodes):
    """Create the generated nodes and workloads, and let everynode's controllers start all their pods."""
    wanted = {"Node": [], "DaemonSet": [], "Deployment": []}
    for item in realistic.cluster(nodes, nodes * PODS_PER_NODE):
        wanted.get(item["kind"], []).append(item)
    for node in wanted["Node"]:
        node["metadata"] = {name: node["metadata"][name] for name in ("name", "labels", "annotations")}
        node["status"]["conditions"] = ready_node("")["status"]["conditions"]
    workloads = sorted(map(as_manifest, wanted["DaemonSet"] + wanted["Deployment"]), key=_namespace)
    for namespace, _ in groupby(workloads, _namespace):
        sandbox.new_namespace(namespace)
    sandbox.add_nodes(wanted["Node"])
    run = sandbox.everynode(*in_place_of_stock(), "--qps", "0")
    sandbox.create_all(workloads)

    def all_ready():
        daemons = sum(each["status"]["numberReady"] for each in sandbox.list("DaemonSet", ""))
        replicas = sum(each["status"].get("availableReplicas", 0) for each in sandbox.list("Deployment", ""))
        return daemons + replicas == nodes * PODS_PER_NODE

    run.wait_until(all_ready, "every pod to be Ready", TIMEOUT)
    run.stop()
    # Nothing changes from here on, so the kubelets would only take memory and processor time.
    sandbox.kubelets.kill()


def _namespace(manifest):
    return manifest["metadata"]["namespace"]


def run_round(sandbox, side):
    """Start one side, wait until it is idle, and measure its memory, CPU and writes."""
    if side == STOCK:
        sandbox.control.start_controllers(WORKLOAD_CONTROLLERS, lifted=True)
        sandbox.control.start_scheduler(lifted=True)
    else:
        run = sandbox.everynode(*in_place_of_stock(COMPONENTS), leader_elect=True)
    wait_for(lambda: _share_of_a_core(sandbox, 2) < _BUSY, "the start to be over", TIMEOUT)
    writes_once_quiet(sandbox, writes_served(sandbox))
    before = writes_served(sandbox)
    share = _share_of_a_core(sandbox, IDLE_SECONDS)
    result = Round(
        sum(map(peak_mib, measured_pids(sandbox))), 100 * share, writes_once_quiet(sandbox, before).total()
    )
    if side == STOCK:
        sandbox.control.stop("kube-controller-manager")
        sandbox.control.stop("kube-scheduler")
    else:
        run.stop()
    return result


def _share_of_a_core(sandbox, seconds):
    before = cpu_spent(sandbox)
    time.sleep(seconds)
    return (cpu_spent(sandbox) - before) / seconds


def run(scale, rounds):
    nodes = max(2, round(300 * scale))
    with Sandbox(controllers=(), api_server_flags=NO_STARTUP_TAINT) as sandbox:
        populate(sandbox, nodes)
        ours, stock = in_turn(rounds, lambda side: run_round(sandbox, side))
    size = f"{nodes:,} nodes and {nodes * PODS_PER_NODE:,} pods"
    return [
        Figure(f"Peak memory, {size}", "MiB", ours.memory, STOCK, stock.memory, at_most=1),
        Figure("Idle CPU, of one core", "%", ours.cpu_percent, at_most=2),
        Figure("Idle CPU of the stock programs", "%", stock.cpu_percent),
        Figure(f"Writes in {IDLE_SECONDS} idle seconds, Leases aside", "", ours.writes, at_most=0),
    ]
