"""From no nodes to a running burst, and back to none."""

from collections import Counter, defaultdict

import pytest

from everynode.model.fingerprints import fingerprint
from everynode.sandbox.cluster import in_place_of_stock
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.scenarios.burst import burst
from everynode.sandbox.scenarios.room import is_daemon, node_of
from tests.live.controllers.provisioner.steps import names, scale
from tests.support.objects import pod_spec
from tests.support.plane import eventually
from tests.support.views import record

DAEMONS = {
    "logs": pod_spec(cpu="200m", memory="256Mi"),
    "metrics": pod_spec(cpu="100m", memory="64Mi", host_port=9100),
    "network": pod_spec(cpu="150m", memory="128Mi", hostNetwork=True),
    "security": pod_spec(cpu="300m", memory="512Mi"),
    "storage": pod_spec(),
}
WORKLOADS = {
    "tiny": pod_spec(cpu="50m", memory="64Mi"),
    "web": pod_spec(cpu="250m", memory="512Mi"),
    "api": pod_spec(cpu="500m", memory="768Mi"),
    "worker": pod_spec(cpu="1", memory="1Gi"),
    "cache": pod_spec(cpu="300m", memory="3Gi"),
    "arm": pod_spec(cpu="400m", memory="256Mi", nodeSelector={"kubernetes.io/arch": "arm64"}),
}


@pytest.fixture(scope="module")
def module_plane(start_plane):
    return start_plane()


@pytest.fixture
def with_stock_and_the_guard(plane):
    plane.run_stock(*WORKLOAD_CONTROLLERS)
    plane.control.start_scheduler()
    plane.everynode("--components", "guard,provisioner")
    # A binding whose review times out is admitted, by design. A slow machine must not cause that here.
    (configuration,) = plane.list("ValidatingWebhookConfiguration")
    webhooks = [{"name": each["name"], "timeoutSeconds": 30} for each in configuration["webhooks"]]
    plane.patch(
        configuration["kind"], configuration["metadata"]["name"], {"webhooks": webhooks}, how="strategic"
    )
    yield
    plane.control.stop("kube-scheduler")
    plane.run_stock()


SIZES = [48, pytest.param(300, marks=pytest.mark.long)]


def run_burst(plane, pods, **options):
    outcome = burst(plane, pods // len(WORKLOADS), workloads=WORKLOADS, daemons=DAEMONS, **options)
    assert (outcome.workloads_ready, outcome.starved_nodes) == (pods, 0), outcome
    return outcome


def scale_to_no_nodes(plane):
    plane.patch("NodePool", "general", {"spec": {"disruption": {"budgets": [{"nodes": "100%"}]}}})
    for name in WORKLOADS:
        scale(plane, name, 0)
    eventually(lambda: len(plane.list("Node") + plane.list("NodeClaim")), 0, timeout=180)


@pytest.mark.parametrize("pods", SIZES)
def test_with_our_scheduler_a_burst_runs_with_all_daemons_and_leaves_no_surplus_node(plane, pods):
    plane.everynode(*in_place_of_stock())
    outcome = run_burst(plane, pods, in_one_batch=True)
    assert outcome.idle_nodes == 0, outcome

    running = defaultdict(Counter)
    for pod in filter(lambda pod: pod.is_workload, map(record, plane.pods())):
        running[pod.node][fingerprint(pod)] += 1
    assert running == {claim.node: claim.plan.pods for claim in map(record, plane.list("NodeClaim"))}
    scale_to_no_nodes(plane)


@pytest.mark.parametrize("pods", SIZES)
@pytest.mark.usefixtures("with_stock_and_the_guard")
def test_with_kube_scheduler_a_burst_runs_with_all_daemons_and_surplus_nodes_are_few_and_removed(plane, pods):
    outcome = run_burst(plane, pods)
    # kube-scheduler can pass over a small node that was meant for a pod. That is rare, and the node goes.
    assert outcome.idle_nodes <= outcome.nodes // 3, outcome

    def surplus():
        used = {node_of(pod) for pod in plane.pods() if not is_daemon(pod)}
        return set(names(plane.list("NodeClaim") + plane.list("Node"))) - used

    eventually(surplus, set())
    scale_to_no_nodes(plane)
