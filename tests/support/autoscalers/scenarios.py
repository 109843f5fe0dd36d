"""The scenarios that `make test` plays beside the stand-in, and `make test-autoscalers` beside the real ones.

Each takes a `Trial`, asserts what must hold with or without everynode, and returns its `Outcome`.
"""

import time
from contextlib import contextmanager

from everynode.model.karpenter import LATE_LABELS
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.rightsize import LAUNCH_LOG
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.sandbox import settings
from everynode.sandbox.cluster import has_joined
from tests.support import objects
from tests.support.autoscalers.background import repeating
from tests.support.autoscalers.karpenter import DISRUPTION_DELAY
from tests.support.autoscalers.pools import node_pool
from tests.support.plane import condition, eventually

BURST_NODES = 16
"""The fewest nodes that hold the full-size burst beside its daemons."""
PAST_THE_RECOUNT = 130
"""Long enough for Karpenter to recount a daemon, for our mark to be removed, and for a consolidation."""
LARGE_TYPES = ("m.8", "m.16", "m.32")
LATE_LABEL, _LABEL_DELAY = "example.test/network", 3


def burst(trial):
    """Many pods arrive at a cluster with no nodes and three daemons. A node has room for 13 of them."""
    plane, nodes = trial.plane, BURST_NODES if trial.full_size else 2
    for name, cpu in (("logs", "500m"), ("metrics", "300m"), ("network", "200m")):
        plane.create(objects.daemonset(name, cpu=cpu))
    trial.start(node_pool(consolidate_after="Never"), ["m.8"])
    plane.create(objects.deployment("web", replicas=200 if trial.full_size else 26, cpu="500m"))
    trial.wait_until_steady()
    trial.diagnose()

    outcome = trial.outcome()
    assert outcome.causes <= {"room-taken"}, outcome
    assert outcome.launches <= nodes, outcome
    if trial.with_everynode:
        assert (outcome.starved, outcome.evicted) == (0, 0), outcome
    return outcome


def added_daemon(trial):
    """A daemon is added to nodes that are full."""
    nodes = 8 if trial.full_size else 2
    fill_nodes(trial, nodes, ["m.4"])
    await_next_second()
    trial.begin()
    trial.plane.create(objects.daemonset("security", cpu="400m"))
    trial.settle()

    outcome = trial.outcome()
    if trial.with_everynode:
        assert (outcome.starved, outcome.survivors) == (0, nodes), outcome
        assert outcome.evicted == nodes, outcome
        assert outcome.waited_for_boot == 0 or not trial.rightsizes, outcome
    else:
        assert (outcome.starved, outcome.causes, outcome.launches) == (nodes, {"added-later"}, 0), outcome
    return outcome


def limit_range(trial):
    """A LimitRange gives a daemon 1 CPU, which its template does not show."""
    add_daemon_sized_by_limit_range(trial.plane)
    trial.start(node_pool(), LARGE_TYPES)
    return one_large_pod(trial)


def late_label(trial):
    """A daemon of 1 CPU selects a label that a node gets only after it has joined."""
    with daemon_with_late_label(trial):
        return one_large_pod(trial)


def consolidation_and_drift(trial):
    """Workloads shrink while a daemon is updated. Then the pool drifts while the daemon grows."""
    plane = trial.plane
    fill_nodes(trial, 2, ["m.2", "m.4", "m.8"])
    trial.begin()
    update_daemon(plane, objects.pod_spec("example.test/app:2", cpu="400m"))
    plane.patch("Deployment", "web", {"spec": {"replicas": 7}})
    trial.settle()
    consolidated = trial.outcome()
    assert consolidated.cost == 0.2, consolidated

    # The drifted node is then replaced while Karpenter still has the daemon's old size.
    trial.autoscaler.await_recount()
    await_next_second()
    trial.begin()
    update_daemon(plane, objects.pod_spec("example.test/app:3", cpu="600m"))
    if not trial.with_everynode:
        trial.wait_until_steady()
        trial.diagnose()
        assert trial.outcome().causes == {"added-later"}
    plane.patch("NodePool", "default", {"spec": {"template": {"metadata": {"labels": {"release": "2"}}}}})
    trial.settle()

    outcome = trial.outcome()
    assert outcome.survivors == 0, outcome
    if trial.with_everynode:
        assert consolidated.starved == outcome.starved == 0, outcome
    return outcome


def hold_until_ready(trial):
    """A daemon that asks to hold new nodes takes longer to start than Karpenter leaves an empty node."""
    plane = trial.plane
    namespace = add_daemon_that_holds_nodes(plane)
    trial.start(node_pool(consolidate_after="0s"), ["m.2"])
    plane.create(objects.deployment("web", cpu="500m"))

    def is_marked():
        return DO_NOT_DISRUPT in plane.list("Node")[0]["metadata"].get("annotations", {})

    if trial.with_everynode:
        eventually(lambda: "until it is Ready" in condition(plane.pods()[0], "PodScheduled")["message"])
        eventually(is_marked)
    else:
        eventually(lambda: plane.pods()[0]["spec"]["nodeName"])
    assert not trial.autoscaler.disrupt(), "the node was removed while its daemon was starting"

    (pod,) = eventually(lambda: plane.pods(namespace=namespace))
    plane.annotate("Pod", pod["metadata"]["name"], {settings.IGNORE: None}, namespace)
    trial.wait_until_steady()
    eventually(is_marked, False)

    outcome = trial.outcome()
    assert (outcome.launches, outcome.starved) == (1, 0), outcome
    assert outcome.ahead_of_daemons == (0 if trial.with_everynode else 1), outcome
    return outcome


def node_too_small(trial):
    """`everynode fix` replaces a node that can never hold a new daemon beside its one pod."""
    plane = trial.plane
    trial.start(node_pool(consolidate_after="Never"), ["m.4", "m.8"])
    plane.create(objects.deployment("large", cpu="3800m"))
    trial.wait_until_steady()
    plane.create(objects.daemonset("logs", cpu="400m"))
    trial.wait_until_steady()
    eventually(lambda: LAUNCH_LOG in plane.list("NodePool")[0]["metadata"]["annotations"])
    trial.begin()

    fixed = plane.cli("fix", "ds/logs", "-n", plane.namespace, "--yes", check=True)
    assert "Asked rightsize for a new node" in fixed.stdout
    eventually(lambda: [node["metadata"]["labels"][INSTANCE_TYPE] for node in plane.list("Node")], ["m.8"])
    trial.wait_until_steady()

    outcome = trial.outcome()
    assert (outcome.launches, outcome.evicted, outcome.starved) == (1, 1, 0), outcome
    assert (outcome.waited_for_boot, outcome.ahead_of_daemons) == (0, 0), outcome
    return outcome


def add_daemon_sized_by_limit_range(plane):
    namespace = plane.new_namespace()
    limits = [{"type": "Container", "defaultRequest": {"cpu": "1"}}]
    plane.create(objects.manifest("v1", "LimitRange", "defaults", namespace, spec={"limits": limits}))
    plane.create(objects.daemonset("logs", namespace))


@contextmanager
def daemon_with_late_label(trial):
    """Start the trial with a daemon that selects `LATE_LABEL`, and give new nodes that label in the block."""
    plane, joined_at = trial.plane, {}

    def label_nodes():
        for node in trial.nodes.current():
            name = node["metadata"]["name"]
            if not has_joined(node) or LATE_LABEL in node["metadata"]["labels"]:
                continue
            if time.monotonic() > joined_at.setdefault(name, time.monotonic()) + _LABEL_DELAY:
                plane.patch("Node", name, {"metadata": {"labels": {LATE_LABEL: "ready"}}})

    plane.create(objects.daemonset("network", cpu="1", nodeSelector={LATE_LABEL: "ready"}))
    trial.start(node_pool(annotations={LATE_LABELS: f"{LATE_LABEL}=ready"}), LARGE_TYPES)
    with repeating(label_nodes):
        yield


def fill_nodes(trial, nodes, types):
    """Launch nodes of 4 CPUs, each exactly full with the daemon `logs` and seven pods of `web`.

    The nodes are launched for pods that leave room for the daemon, so that no race decides the scene.
    """
    plane = trial.plane
    plane.create(objects.daemonset("logs", cpu="400m"))
    trial.start(node_pool(types=["m.4"], consolidate_after="Never"), types)
    plane.create(objects.deployment("seed", replicas=nodes, cpu="3"))
    trial.wait_until_steady()
    plane.delete("Deployment", "seed")
    trial.wait_until_steady()
    plane.create(objects.deployment("web", replicas=7 * nodes, cpu="500m"))
    trial.wait_until_steady()
    assert len(trial.nodes.current()) == nodes
    plane.patch("NodePool", "default", {"spec": node_pool(consolidate_after="0s")["spec"]})


def add_daemon_that_holds_nodes(plane):
    """Add a hold-until-ready daemon whose pods the kubelets do not start, and return its namespace."""
    namespace = plane.new_namespace()
    agent = objects.daemonset("agent", namespace, cpu="100m", pod_annotations={settings.IGNORE: "true"})
    agent["metadata"]["annotations"] = {"everynode.io/hold-until-ready": "true"}
    plane.create(agent)
    return namespace


def await_next_second():
    """Kubernetes records whole seconds, so changes within one second cannot be put in order."""
    second = int(time.time())
    eventually(lambda: int(time.time()) > second)


def update_daemon(plane, spec):
    """Give `logs` this pod spec, and wait until its rollout has begun."""
    plane.patch("DaemonSet", "logs", {"spec": {"template": {"spec": spec}}})
    image = spec["containers"][0]["image"]
    eventually(lambda: any(pod["spec"]["containers"][0]["image"] == image for pod in plane.pods("app=logs")))


def one_large_pod(trial):
    """Add a pod of 15 CPUs. It fits the type of 16 CPUs only if the daemon is left out."""
    trial.plane.create(objects.deployment("large", cpu="15"))
    trial.settle(PAST_THE_RECOUNT if trial.with_everynode else DISRUPTION_DELAY)

    outcome = trial.outcome()
    assert outcome.first_type == "m.16", outcome
    if trial.with_everynode:
        assert (outcome.starved, outcome.nodes, outcome.evicted) == (0, 1, 0), outcome
        assert outcome.launches <= 2, outcome
    else:
        # Either the pod gets the small node, or the daemon does and the autoscaler launches again.
        assert outcome.starved or outcome.boots > 1, outcome
        assert outcome.causes <= {"undersized-at-launch"}, outcome
    return outcome


SCENARIOS = (burst, added_daemon, limit_range, late_label, consolidation_and_drift, hold_until_ready)
