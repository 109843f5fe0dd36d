"""Memory under churn: for 20 minutes, nodes, pods and workloads with new names are created and deleted."""

import time
from statistics import median

from bench.figures import Figure
from bench.usage import resident_mib
from everynode.runtime.settings import COMPONENTS
from everynode.sandbox import manifests
from everynode.sandbox.cluster import Sandbox, in_place_of_stock
from everynode.sandbox.control_plane import CORE_CONTROLLERS
from tests.support.processes import metric

MINUTES = 20
INTERVAL = 3.0
"""Seconds between two rounds of changes."""
NODES, DEPLOYMENTS, DAEMONSETS = 5, 4, 2
EARLY, LATE = (0.15, 0.25), (0.9, 1.0)
"""The parts of the run whose memory is compared. Before the first, the process is still warming up."""

_IN_POOL = {"nodeSelector": {"karpenter.sh/nodepool": "general"}}
_POOL = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodePool",
    "metadata": {"name": "general"},
    "spec": {"disruption": {"consolidateAfter": "5s"}, "template": {"spec": {"requirements": []}}},
}


def _spec(tick, millicores, role):
    return manifests.pod_spec(millicores + tick % 37, f"example.test/{role}:{tick}", f"{32768 + tick}Ki")


def _change(sandbox, tick):
    """Make one round of changes.

    The cluster keeps its size and is slightly too small, so that pods are pending, refused and evicted.
    """
    sandbox.create(manifests.node(f"node-{tick}", cpu="2"))
    sandbox.delete("Node", f"node-{tick - NODES}")
    sandbox.create(manifests.workload("Deployment", f"web-{tick}", _spec(tick, 600, "web"), replicas=3))
    sandbox.delete("Deployment", f"web-{tick - DEPLOYMENTS}")
    if tick >= 2:
        image = f"example.test/{'never-ready' if tick % 5 == 0 else 'newer'}:{tick}"
        sandbox.patch("Deployment", f"web-{tick - 2}", manifests.image_patch(image), how="strategic")

    turn, step = divmod(tick, 4)
    if step == 0:
        sandbox.create(manifests.workload("DaemonSet", f"agent-{turn}", _spec(tick, 200, "agent")))
        sandbox.delete("DaemonSet", f"agent-{turn - DAEMONSETS}")
    elif step == 2:
        newer = manifests.image_patch(f"example.test/newer-agent:{tick}")
        sandbox.patch("DaemonSet", f"agent-{turn}", newer, how="strategic")

    sandbox.create(manifests.pod(f"task-{tick}", _spec(tick, 100 if tick % 2 else 10**6, "task")))
    sandbox.delete("Pod", f"task-{tick - 2}", grace=0)
    if tick % 16 == 0:
        sandbox.create(manifests.pod(f"pooled-{tick}", _spec(tick, 500, "pooled") | _IN_POOL))
    sandbox.delete("Pod", f"pooled-{tick - 6}", grace=0)


def _between(samples, shares):
    """Return the median of the samples in one part of the run."""
    first, last = (int(share * len(samples)) for share in shares)
    return median(samples[first : max(last, first + 1)])


def run(scale, rounds):
    """Run once, whatever `rounds` is, because the comparison is between two parts of the same run."""
    # Events are cached while they exist. With the default TTL of an hour, they would grow throughout the run.
    with Sandbox(controllers=(*CORE_CONTROLLERS, "podgc"), api_server_flags=["--event-ttl=2m"]) as sandbox:
        sandbox.create(_POOL)
        ours = sandbox.everynode(
            *in_place_of_stock(COMPONENTS), "--repair", "evict", "--repair-after", "1s", leader_elect=True
        )
        samples, started = [], time.monotonic()
        for tick in range(max(10, round(scale * MINUTES * 60 / INTERVAL))):
            _change(sandbox, tick)
            time.sleep(max(0.0, started + (tick + 1) * INTERVAL - time.monotonic()))
            ours.check()
            samples.append(resident_mib(ours.pid))
        writes = metric(ours, "everynode_actions_total", result="done")
        bindings = metric(ours, "everynode_actions_total", result="done", action="bind")
        launches = metric(ours, "everynode_provisioner_launches_total")
        errors = metric(ours, "everynode_plan_errors_total")

    early, late = _between(samples, EARLY), _between(samples, LATE)
    return [
        Figure("Resident memory, late in the run", "MiB", [late], "early", [early], at_most=1.1),
        Figure("Writes that took effect", "", [writes]),
        Figure("Pods bound", "", [bindings], at_least=len(samples)),
        Figure("Machines launched", "", [launches]),
        Figure("Plans that raised an exception", "", [errors], at_most=0),
    ]
