"""Bind 4,000 pending pods on 1,000 nodes: our scheduler, the stock one and a bare client, in turn.

Each starts from a copy of one etcd store, with a fresh API server, no kubelets and no rate limit. The clock
runs from the first binding until every pod has its `Scheduled` event. CPU time includes start-up.
"""

import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import uvloop

from bench.bare import place_all, place_all_watching
from bench.contest import NO_STARTUP_TAINT, TIMEOUT, ready_node
from bench.figures import Figure
from bench.usage import cpu_seconds
from everynode.model.nodes import HOSTNAME, ZONE
from everynode.sandbox import manifests
from everynode.sandbox.cluster import Sandbox, in_place_of_stock
from everynode.sandbox.control_plane import EVERYNODE

NODES = 1000
PODS = 4000
APPS = 20
ZONES = 3


class Result(NamedTuple):
    pods_per_second: float
    cpu_seconds: float


def _node(index):
    node = ready_node(f"node-{index}")
    node["metadata"]["labels"][ZONE] = f"zone-{index % ZONES}"
    return node


def plain_pod(index):
    return manifests.pod(f"pod-{index}", manifests.pod_spec(100))


def spread_pod(index):
    """Return a pod with a zone spread constraint and host anti-affinity against the other pods of its app."""
    app_number = index % APPS
    labels = {"app": f"app-{app_number}"}
    own = {"labelSelector": {"matchLabels": labels}}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{**own, "topologyKey": HOSTNAME}]}
    even = {**own, "topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spec = manifests.pod_spec(100 + 10 * app_number, memory=f"{64 + 32 * app_number}Mi")
    spec |= {"affinity": {"podAntiAffinity": apart}, "topologySpreadConstraints": [even]}
    pod = manifests.pod(f"pod-{index}", spec)
    pod["metadata"]["labels"] = labels
    return pod


@contextmanager
def ours(sandbox, _nodes, _pods):
    process = sandbox.everynode(*in_place_of_stock(["scheduler"]), "--qps", "0", wait=False)
    yield process.pid
    process.kill()


@contextmanager
def stock(sandbox, _nodes, _pods):
    sandbox.control.start_scheduler(lifted=True)
    yield sandbox.pids["kube-scheduler"]
    sandbox.control.stop("kube-scheduler")


@contextmanager
def bare_client(sandbox, nodes, pods, place=place_all):
    """Bind the pods with a client that reads and decides nothing: the upper limit for any scheduler."""
    kubeconfig = sandbox.control.kubeconfig(EVERYNODE)
    placements = ((f"pod-{index}", f"node-{index % nodes}", None) for index in range(pods))
    with ThreadPoolExecutor(1) as thread:
        posting = thread.submit(uvloop.run, place(kubeconfig, "default", placements))
        yield None
        posting.result()


def watching_client(sandbox, nodes, pods):
    return bare_client(sandbox, nodes, pods, place_all_watching)


def _copy_store(sandbox, source, target):
    """Stop etcd, copy one of its data folders over another, and start the control plane again."""
    control, folder = sandbox.control, sandbox.group.folder
    control.stop("kube-apiserver")
    control.running["etcd"].stop()
    shutil.rmtree(folder / target, ignore_errors=True)
    shutil.copytree(folder / source, folder / target)
    control.start()


def count(sandbox, kind):
    """Count the objects of a kind with a one-item list, which costs the API server far less than a watch."""
    page = sandbox.request("GET", sandbox.path(kind), query={"limit": "1"})
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def measure(sandbox, side, nodes, pods):
    """Let one side bind all pods, and return its rate and its CPU time."""
    listed = sandbox.request("GET", sandbox.path("Pod"), query={"limit": "1"})
    assert count(sandbox, "Pod") == pods and not count(sandbox, "Event")
    changes = f"{sandbox.path('Pod')}?watch=true&resourceVersion={listed['metadata']['resourceVersion']}"
    watch = sandbox.connect()
    stream = sandbox.send(watch, "GET", changes)
    with side(sandbox, nodes, pods) as pid:
        with closing(watch), stream:
            assert b'"nodeName"' in stream.readline()
        started = time.monotonic()
        while (left := pods - count(sandbox, "Event")) > 0:
            assert time.monotonic() - started < TIMEOUT, f"{side.__name__} left {left} pods"
            time.sleep(min(0.5, 0.01 + left / 3000))
        result = Result(pods / (time.monotonic() - started), cpu_seconds(pid) if pid else 0.0)
    assert not sandbox.list("Event", fields="reason!=Scheduled")
    assert not sandbox.list("Pod", fields="spec.nodeName=")
    return result


def _check_spread(sandbox):
    """Assert that the placements satisfy the pods' anti-affinity and spread constraints."""
    placed = [(pod["metadata"]["labels"]["app"], pod["spec"]["nodeName"]) for pod in sandbox.list("Pod")]
    assert len(set(placed)) == len(placed), "two pods of one app share a host"
    in_zone = Counter((app, int(node.removeprefix("node-")) % ZONES) for app, node in placed)
    for app in {app for app, _ in placed}:
        counts = [in_zone[app, zone] for zone in range(ZONES)]
        assert max(counts) - min(counts) <= 1, f"{app} is skewed: {counts}"


def run_rounds(make_pod, scale, rounds, sides):
    """Measure each side in each round, from the same etcd data, and return the results by side."""
    nodes = max(2 * ZONES, round(NODES * scale))
    pods = nodes * PODS // NODES
    results = {side: [] for side in sides}
    with Sandbox(controllers=(), kubelets=False, api_server_flags=NO_STARTUP_TAINT) as sandbox:
        sandbox.create_all([*map(_node, range(nodes)), *map(make_pod, range(pods))])
        copy = "etcd-data", "etcd-start"
        for side in sides * rounds:
            _copy_store(sandbox, *copy)
            copy = "etcd-start", "etcd-data"
            results[side].append(measure(sandbox, side, nodes, pods))
            if side is ours and make_pod is spread_pod:
                _check_spread(sandbox)
    return results


def figures(work, results, share_of_bare=None, share_of_cpu=None):
    rates = {who: [result.pods_per_second for result in each] for who, each in results.items()}
    cpu = {who: [result.cpu_seconds for result in each] for who, each in results.items()}
    return [
        Figure(f"{work}: rate", "pods/s", rates[ours], "stock", rates[stock], at_least=1.5),
        Figure(f"{work}: rate", "pods/s", rates[ours], "bare client", rates[bare_client], share_of_bare),
        Figure(f"{work}: scheduler's CPU", "s", cpu[ours], "stock", cpu[stock], at_most=share_of_cpu),
    ]


def run(scale, rounds):
    everyone = (ours, stock, bare_client)
    plain = run_rounds(plain_pod, scale, rounds, (ours, stock, watching_client, bare_client))
    rate, watching = ([result.pods_per_second for result in plain[who]] for who in (ours, watching_client))
    return [
        *figures("Plain pods", plain, 0.85, 1 / 3),
        Figure("Plain pods: rate", "pods/s", rate, "bare client that also watches", watching),
        *figures("Zone spread and host anti-affinity", run_rounds(spread_pod, scale, rounds, everyone)),
    ]
