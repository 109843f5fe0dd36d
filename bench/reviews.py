"""The guard's review time at 5,000 nodes and 150,000 pods, and what it costs the stock scheduler.

Review time is taken at a TLS client that sends 200 reviews a second, one at a time, to `guard,status`. That
process gets its nodes, workloads and pods from `fed_guard`. One node in twenty holds room for a daemon, and
each admitted binding then arrives in the watch. Throughput is measured as in `binding`, at half its size.
"""

import base64
import itertools
import json
import ssl
import statistics
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from bench import binding, fed_guard, realistic, usage
from bench.figures import Figure
from everynode.controllers.guard.webhook.certificates import make_pair
from everynode.model.webhooks import WEBHOOK_CONFIGURATION, guard_webhook
from everynode.sandbox import manifests
from everynode.sandbox.api import in_parallel
from everynode.sandbox.cluster import Sandbox
from everynode.sandbox.control_plane import EVERYNODE
from everynode.sandbox.everynode_run import EverynodeRun
from everynode.sandbox.processes import Process
from everynode.sandbox.waiting import LOOPBACK, free_port
from tests.support.processes import metric
from tests.support.reviews import review_of

NODES = 5000
PODS_PER_NODE = 30
CONNECTIONS = 500
REVIEWS = 2000
PER_SECOND = 200
HOLDING_EVERY = 20
_ROOT = Path(__file__).parents[1]
_NAME = "everynode"


def _cluster(nodes):
    """On the first nodes, exactly the room of one daemon is free, and its pod does not exist yet."""
    holding = {realistic.node_name(index) for index in range(nodes // HOLDING_EVERY)}
    for each in realistic.cluster(nodes, nodes * PODS_PER_NODE, starved=len(holding)):
        if each["kind"] == "Node" and each["metadata"]["name"] in holding:
            room = each["status"]["allocatable"]
            room["cpu"] = f"{int(room['cpu'].removesuffix('m')) + 100}m"
        if each["kind"] != "Pod" or "nodeName" in each["spec"]:
            yield each


def _event(event):
    return msgspec.json.encode(event) + b"\n"


def _backlog(nodes, count):
    """Small pending pods, each with its review and the watch event of its binding."""
    owners = (realistic.deployment(index)[1] for index in itertools.count(1_000_000))
    owner = next(each for each in owners if '"cpu": "100m"' in json.dumps(each))
    for serial in range(count):
        index = serial * nodes // count
        pod = realistic.pod(owner, serial, index, bound=False)
        meta = pod["metadata"]
        review = review_of(meta["namespace"], meta["name"], realistic.node_name(index), meta["uid"])
        yield pod, review, _event({"type": "MODIFIED", "object": realistic.pod(owner, serial, index)})


class FedGuard(EverynodeRun):
    def __init__(self, sandbox, folder):
        self.port, self.webhook_address = free_port(), f"{LOOPBACK}:{free_port()}"
        command = [sys.executable, "-m", fed_guard.__name__, str(folder), "run", "--max-hold=1h"]
        command += [
            f"--kubeconfig={sandbox.control.kubeconfig(EVERYNODE)}",
            f"--listen={LOOPBACK}:{self.port}",
        ]
        command += [
            f"--webhook-listen={self.webhook_address}",
            f"--webhook-url=https://{self.webhook_address}",
        ]
        Process.__init__(self, sandbox.group, "everynode", command, cwd=_ROOT)
        self.wait_ready(timeout=600)
        client = sandbox.get(WEBHOOK_CONFIGURATION.name, _NAME)["webhooks"][0]["clientConfig"]
        self._path = urlsplit(client["url"]).path
        self._trust = ssl.create_default_context(cadata=base64.b64decode(client["caBundle"]).decode())

    def has_settled(self):
        return metric(self, "everynode_missing_daemons") and not metric(self, "everynode_queue_depth")

    def timed(self, reviews):
        """For each review, the milliseconds that it took and whether it was allowed."""
        with closing(HTTPSConnection(self.webhook_address, context=self._trust)) as connection:
            connection.connect()
            for review in reviews:
                sent = time.perf_counter()
                connection.request("POST", self._path, review)
                answer = connection.getresponse().read()
                taken = time.perf_counter() - sent
                yield 1000 * taken, json.loads(answer)["response"]["allowed"]
                time.sleep(max(0.0, sent + 1 / PER_SECOND - time.perf_counter()))


def _steadily(guard, watch, reviews, bound):
    times, refused = [], 0
    for (taken, allowed), event in zip(guard.timed(reviews), bound, strict=True):
        times.append(taken)
        refused += not allowed
        if allowed:
            watch.write(event)
    assert refused >= len(times) // HOLDING_EVERY // 2, "the reviews were not judged"
    return times


def _during_a_relist(guard, watch, reviews):
    relists = metric(guard, "everynode_lists_total", kind="Pod")
    watch.write(_event(fed_guard.EXPIRED))
    guard.wait_until(lambda: metric(guard, "everynode_lists_total", kind="Pod") > relists, "the relist")
    times, batches = [], itertools.cycle(reviews)
    while not times or not metric(guard, "everynode_cache_current"):
        times += [taken for taken, _ in guard.timed(itertools.islice(batches, PER_SECOND // 2))]
    return times


def review_times(scale, rounds):
    nodes = max(HOLDING_EVERY, round(NODES * scale))
    pending, reviews, bound = zip(*_backlog(nodes, min(REVIEWS, nodes)), strict=True)
    steady, relisting = [], []
    with Sandbox(controllers=(), kubelets=False) as sandbox:
        folder = sandbox.group.folder / "fed"
        folder.mkdir()
        fed_guard.write_pages(folder, itertools.chain(pending, _cluster(nodes)))
        guard = FedGuard(sandbox, folder)
        with (folder / fed_guard.POD_WATCH).open("wb", buffering=0) as watch:
            for _ in range(rounds):
                # A long relist makes the leader step down, and its next term starts with a pass too.
                guard.wait_until(guard.has_settled, "the pass over every object to end")
                steady.append(_steadily(guard, watch, reviews, bound))
                relisting.append(_during_a_relist(guard, watch, reviews))

    def percentile(rank, samples):
        return [statistics.quantiles(each, n=100, method="inclusive")[rank - 1] for each in samples]

    size = f"{nodes:,} nodes and {nodes * PODS_PER_NODE:,} pods"
    return [
        Figure(f"Median review, {size}", "ms", percentile(50, steady)),
        Figure("p99 review", "ms", percentile(99, steady), at_most=5),
        Figure("p99 review during a relist of pods", "ms", percentile(99, relisting), at_most=100),
        Figure("Slowest review during that relist", "ms", list(map(max, relisting))),
    ]


def _add_daemon(sandbox, nodes):
    """With a pod on every node, so that the guard has room to work out and nothing to refuse."""
    namespace, spec = sandbox.new_namespace(), manifests.pod_spec(100)
    daemonset = sandbox.create(manifests.workload("DaemonSet", "logs", spec), namespace)
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "logs", "controller": True}
    metadata = {"namespace": namespace, "labels": {"app": "logs", "pod-template-generation": "1"}}
    metadata["ownerReferences"] = [{**owner, "uid": daemonset["metadata"]["uid"]}]
    running = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}

    def add_pod(index):
        pod = manifests.pod(f"logs-{index}", {**spec, "nodeName": f"node-{index}"})
        sandbox.create({**pod, "metadata": pod["metadata"] | metadata})
        sandbox.patch("Pod", f"logs-{index}", running, namespace, "status")

    in_parallel(add_pod, range(nodes))


def _calls_answered(sandbox):
    """By the API server's own count, which leaves out the calls that failed open."""
    prefix = 'apiserver_admission_webhook_request_total{code="200"'
    lines = sandbox.request("GET", "/metrics").splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix))


@contextmanager
def _scheduling_through(webhook, sandbox, nodes, pods):
    # The clock starts at the first binding, which must find a connection open to either webhook.
    trial = {"metadata": {"name": "pod-0"}, "target": {"name": "node-0"}}
    while not _calls_answered(sandbox):
        webhook.check()
        sandbox.request("POST", sandbox.path("Pod", "pod-0", subresource="binding"), trial, {"dryRun": "All"})
    with binding.stock(sandbox, nodes, pods):
        yield webhook.pid
    assert _calls_answered(sandbox) >= 0.9 * pods, "the webhook was not asked"
    webhook.kill()


def with_the_guard(sandbox, nodes, pods):
    _add_daemon(sandbox, nodes)
    return _scheduling_through(sandbox.everynode(), sandbox, nodes, pods)


def _start_always_allow(sandbox):
    """Start the reference webhook, and return its process and the `clientConfig` that leads to it."""
    pair, port, pem = make_pair(LOOPBACK, time.time()), free_port(), sandbox.group.folder / "allow.pem"
    pem.write_bytes(pair.chain + pair.key)
    command = [sys.executable, "-m", "bench.always_allow", str(port), str(pem)]
    webhook = Process(sandbox.group, "always-allow", command, cwd=_ROOT)
    webhook.wait_until(lambda: "serving" in webhook.logs(), "the webhook to serve")
    return webhook, {"url": f"https://{LOOPBACK}:{port}/", "caBundle": base64.b64encode(pair.chain).decode()}


def with_always_allow(sandbox, nodes, pods):
    _add_daemon(sandbox, nodes)
    webhook, client = _start_always_allow(sandbox)
    kind = {"apiVersion": WEBHOOK_CONFIGURATION.api_version, "kind": WEBHOOK_CONFIGURATION.name}
    sandbox.create({**kind, "metadata": {"name": _NAME}, "webhooks": [guard_webhook(client)]})
    return _scheduling_through(webhook, sandbox, nodes, pods)


def _connection_cost(webhook, client, review):
    """Return the milliseconds of CPU and the KiB of memory that a new connection and its review cost."""
    url = urlsplit(client["url"])
    trust = ssl.create_default_context(cadata=base64.b64decode(client["caBundle"]).decode())
    cpu, memory = usage.cpu_seconds(webhook.pid), usage.resident_mib(webhook.pid)
    with ExitStack() as connections:
        for _ in range(CONNECTIONS):
            connection = connections.enter_context(closing(HTTPSConnection(url.netloc, context=trust)))
            connection.request("POST", url.path, review)
            assert json.load(connection.getresponse())["response"]["allowed"]
        memory = usage.resident_mib(webhook.pid) - memory
    return 1000 * (usage.cpu_seconds(webhook.pid) - cpu) / CONNECTIONS, 1024 * memory / CONNECTIONS


def connection_costs(rounds):
    ours, theirs = [], []
    with Sandbox(controllers=()) as sandbox:
        sandbox.add_nodes([manifests.node("node-0")])
        meta = sandbox.create(manifests.pod("pod-0", manifests.pod_spec(100)))["metadata"]
        review = review_of(meta["namespace"], meta["name"], "node-0", meta["uid"])
        for _ in range(rounds):
            guard, (reference, client) = sandbox.everynode(), _start_always_allow(sandbox)
            registered = sandbox.get(WEBHOOK_CONFIGURATION.name, _NAME)["webhooks"][0]["clientConfig"]
            ours.append(_connection_cost(guard, registered, review))
            theirs.append(_connection_cost(reference, client, review))
            guard.kill()
            reference.kill()
    (our_cpu, our_memory), (cpu, memory) = zip(*ours, strict=True), zip(*theirs, strict=True)
    return [
        Figure("CPU for a new connection and its review", "ms", our_cpu, "always-allow webhook", cpu),
        Figure("Memory for an open connection", "KiB", our_memory, "always-allow webhook", memory),
    ]


def throughput(scale, rounds):
    results = binding.run_rounds(binding.plain_pod, scale / 2, rounds, (with_the_guard, with_always_allow))
    ours, theirs = ([result.pods_per_second for result in each] for each in results.values())
    return [Figure("Stock scheduler's rate", "pods/s", ours, "always-allow webhook", theirs, at_least=0.9)]


def run(scale, rounds):
    # Throughput goes first, or it would share the machine with the writing out of the pages.
    rates = throughput(scale, rounds)
    return [*review_times(scale, rounds), *connection_costs(rounds), *rates]
