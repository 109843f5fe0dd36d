"""Memory at 5,000 nodes and 150,000 pods, and the cost of an event there and at a tenth of that size.

No API server holds so much on a small machine. A child process runs every component, as a dry run against an
empty sandbox, and is then fed generated objects through the real decoders, cache and planners.
"""

import asyncio
import gc
import json
import os
import subprocess
import sys
import time
from itertools import islice

import msgspec

from bench import realistic
from bench.figures import Figure
from bench.usage import peak_mib
from everynode.cli.run import read_settings
from everynode.kube.client import connect
from everynode.kube.informer import PAGE_SIZE
from everynode.kube.tasks import run_until_first
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.runtime.garbage_collector import tune_collector
from everynode.runtime.manager import Manager
from everynode.runtime.settings import COMPONENTS
from everynode.sandbox.cluster import Sandbox
from everynode.sandbox.waiting import LOOPBACK, free_port

PODS_PER_NODE = 30
EVENTS = 500
"""How many events of each type are sent in each round."""
KINDS = {kind.name.encode(): kind for kind in (NODE, POD, DAEMONSET, DEPLOYMENT, REPLICASET)}
_QUIET = 0.001
"""The CPU seconds below which the process counts as idle during one short sleep."""


def _line(item):
    return item["kind"].encode() + b" " + msgspec.json.encode(item) + b"\n"


def _unready(pod):
    conditions = [
        {**each, "status": "False"} if each["type"] == "Ready" else each
        for each in pod["status"]["conditions"]
    ]
    return {**pod, "status": {**pod["status"], "conditions": conditions}}


def _relabelled(node):
    metadata = node["metadata"]
    return {**node, "metadata": {**metadata, "labels": {**metadata["labels"], "example.test/ring": "2"}}}


EVENT_TYPES = {
    "a workload pod's readiness": _unready,
    "a daemon pod's readiness": _unready,
    "a node's labels": _relabelled,
}


def _event_type_of(item):
    workload, daemon, node = EVENT_TYPES
    if item["kind"] != "Pod":
        return node if item["kind"] == "Node" else None
    return daemon if item["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet" else workload


def measure(sandbox, nodes, rounds):
    """Return the child's peak memory, the µs per event of each type, and the ms per garbage collection."""
    command = [sys.executable, "-m", __name__, str(sandbox.kubeconfig)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, process_group=sandbox.group.id) as child:

        def send(items):
            child.stdin.writelines(map(_line, items))
            child.stdin.write(b"\n")
            child.stdin.flush()
            return json.loads(child.stdout.readline())

        samples = {event_type: [] for event_type in EVENT_TYPES}

        def sampling(items):
            for item in items:
                if (event_type := _event_type_of(item)) and len(samples[event_type]) < EVENTS // 2:
                    samples[event_type].append(item)
                yield item

        send(sampling(realistic.cluster(nodes, nodes * PODS_PER_NODE)))
        costs = {event_type: [] for event_type in EVENT_TYPES}
        for _ in range(rounds):
            for event_type, change in EVENT_TYPES.items():
                events = [version for item in samples[event_type] for version in (change(item), item)]
                costs[event_type].append(1e6 * send(events) / len(events))
        memory = peak_mib(child.pid)
        pauses = [1000 * send(()) for _ in range(rounds)]
        child.stdin.close()
    return memory, costs, pauses


def run(scale, rounds):
    large = max(10, round(5000 * scale))
    with Sandbox(controllers=(), kubelets=False) as sandbox:
        _, few, _ = measure(sandbox, large // 10, rounds)
        memory, many, pauses = measure(sandbox, large, rounds)
    size = f"{large:,} nodes and {large * PODS_PER_NODE:,} pods"
    return [
        Figure(f"Peak memory, all components, {size}", "MiB", [memory], at_most=600),
        *(
            Figure(
                f"A change of {event_type}",
                "µs",
                many[event_type],
                f"at {large // 10} nodes",
                few[event_type],
                at_most=2,
            )
            for event_type in EVENT_TYPES
        ),
        Figure("A full garbage collection, nothing frozen", "ms", pauses),
    ]


def _batch():
    """Yield the objects on standard input, up to the next empty line."""
    for line in iter(sys.stdin.buffer.readline, b"\n"):
        if not line:
            os._exit(0)
        kind, _, encoded = line.partition(b" ")
        yield KINDS[kind], encoded


async def _work_done(manager):
    """Let the planners run until their queues are empty."""
    depths = manager.metrics.restricted_registry(["everynode_queue_depth"])
    while True:
        spent = time.process_time()
        await asyncio.sleep(0.02)
        waiting = any(sample.value for family in depths.collect() for sample in family.samples)
        if time.process_time() - spent < _QUIET and not waiting:
            return


async def _follow_input(manager):
    """Load the first batch as the cluster. Then print the CPU seconds that each later batch takes.

    An empty batch asks for a garbage collection instead.
    """
    await manager.informers.synced.wait()
    first_list = _batch()
    while page := list(islice(first_list, PAGE_SIZE)):
        for kind, encoded in page:
            manager.cluster.put(kind, kind.decode(encoded))
    gc.freeze()
    await _work_done(manager)
    print(0, flush=True)
    while True:
        events = list(_batch())
        print(await _seconds_for(manager, events) if events else _seconds_to_collect(), flush=True)


def _seconds_to_collect():
    """Time a full garbage collection with nothing frozen, as in a process that has run for a long time."""
    gc.unfreeze()
    started = time.process_time()
    gc.collect()
    return time.process_time() - started


async def _seconds_for(manager, events):
    """Return the CPU seconds that it takes to store these events and plan for them."""
    started = time.process_time()
    for kind, encoded in events:
        manager.cluster.put(kind, kind.decode(encoded))
        # Let the planners run after each event. In a burst, one pass would serve many and hide the cost.
        for _ in range(6):
            await asyncio.sleep(0)
    await _work_done(manager)
    return time.process_time() - started


async def _child(kubeconfig):
    webhook = f"{LOOPBACK}:{free_port()}"
    flags = {"components": ",".join(COMPONENTS), "scheduler_name": "default-scheduler", "dry_run": True}
    flags |= {"listen": f"{LOOPBACK}:0", "webhook_listen": webhook, "webhook_url": f"https://{webhook}"}
    async with connect(kubeconfig) as client:
        manager = Manager(client, read_settings(flags))
        await run_until_first(manager.run(), _follow_input(manager))


if __name__ == "__main__":
    tune_collector()
    asyncio.run(_child(sys.argv[1]))
