"""Launches for the pods that ReplicaSets have yet to create."""

from collections import Counter

import pytest

from everynode.controllers.provisioner.core.expected_pods import KEEP_EMPTY_FOR, expected_pods
from everynode.controllers.provisioner.core.provisioning import build_input, solve_input
from everynode.model.fingerprints import fingerprint
from everynode.model.karpenter import NODE_CLAIM
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.policies import RESOURCE_QUOTA
from tests.support import objects
from tests.support.views import T0, record, stored
from tests.unit.controllers.provisioner.scenes import Scene, member, pool, unscheduled, waiting, workload

ADDED = [{"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"}]
"""A toleration that admission adds to every pod."""
VOLUMES = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


def web(replicas=4, **stored_as):
    return stored(objects.replicaset("web", replicas=replicas, cpu="1"), **stored_as)


def batch(replicas=2, **spec):
    return objects.replicaset("batch", replicas=replicas, cpu="500m", **spec)


def pending(name="web-0", cpu="1", **spec):
    return waiting(name, cpu=cpu, tolerations=ADDED, **spec)


def quota(namespace):
    return objects.manifest("v1", "ResourceQuota", "quota", namespace)


def expected(scene):
    return list(expected_pods(scene.cluster, scene.state.waiting()))


FAILING = {"conditions": [{"type": "ReplicaFailure", "status": "True"}]}
CASES = {
    "the rest of a ReplicaSet": ([web(), pending()], {1000: 3}),
    "it has all its pods": ([web(2), pending(), workload(cpu="1")], {}),
    "a pod that no scheduler has tried": (
        [web(2), pending(), stored(objects.pod("new"), owner=web())],
        {1000: 1},
    ),
    "no pod is pending": ([web(), workload(cpu="1")], {}),
    "far more than are pending": ([web(10**9), pending()], {1000: 10}),
    "its creates are refused": ([web(status=FAILING), pending()], {}),
    "it is being deleted": ([web(deleted=T0), pending()], {}),
    "a quota could stop it": ([web(), pending(), quota("default")], {}),
    "another namespace has a quota": ([web(), pending(), quota("other")], {1000: 3}),
    "its pods have volumes": ([web(), pending(volumes=VOLUMES)], {}),
    "its newest pod has a gate": ([web(), pending(), pending("web-1", reason="SchedulingGated")], {}),
    "a webhook enlarges its pods": ([web(), pending(cpu="1200m")], {1200: 3}),
    "one that has no pod yet": ([web(1), pending(), batch()], {500: 2}),
    "that, where a webhook changes pods": ([web(1), pending(cpu="1200m"), batch()], {}),
    "that, in another namespace": ([web(1), pending(), batch(namespace="other")], {}),
    "that, with a gate": ([web(1), pending(), batch(schedulingGates=[{"name": "wait"}])], {}),
    "that, for another scheduler": ([web(1), pending(), batch(schedulerName="other")], {}),
    "that, with a nodeName": ([web(1), pending(), batch(nodeName="n")], {}),
    "that, with volumes": ([web(1), pending(), batch(volumes=VOLUMES)], {}),
}


@pytest.mark.parametrize(("manifests", "want"), CASES.values(), ids=CASES)
def test_which_pods_are_expected(manifests, want):
    assert Counter(pod.requirements.requests["cpu"] for pod in expected(Scene(*manifests))) == want


def test_no_pod_is_expected_if_the_quotas_cannot_be_read():
    scene = Scene(web(), pending())
    scene.cluster.unavailable[RESOURCE_QUOTA] = "forbidden"
    assert expected(scene) == []


def test_a_pod_that_is_expected_from_a_template_matches_the_real_one():
    [pod] = expected(Scene(web(1), pending(), batch(1)))
    assert fingerprint(pod) == fingerprint(record(objects.pod("real", cpu="500m", tolerations=ADDED)))


def planned(scene):
    """Run a pass, and return the instance type and the number of pods of each NodeClaim."""
    scene.round()
    claims = scene.cluster.table(NODE_CLAIM).values()
    return [(each.labels[INSTANCE_TYPE], sum(each.plan.pods.values())) for each in claims]


def test_a_launch_has_room_for_the_expected_pods_and_they_get_no_second_one():
    scene = Scene(pool(), objects.daemonset("logs", cpu="900m"), web(7), pending())
    assert planned(scene) == [("large", 7)]
    scene.put(*(pending(f"web-{n}") for n in range(7)))
    assert planned(scene) == [("large", 7)]


def test_expected_pods_alone_cause_no_launch():
    assert Scene(pool(), *member(), web(9), pending()).round() == []


def test_expected_pods_do_not_use_up_the_limits_that_a_real_pod_needs():
    small = stored(objects.pod("small", cpu="500m"), status=unscheduled())
    scene = Scene(pool(limits={"cpu": 2}), web(), pending(), small)
    scene.round()
    [claim] = scene.cluster.table(NODE_CLAIM).values()
    assert claim.plan.pods == {fingerprint(record(each)): 1 for each in (small, pending())}


@pytest.mark.parametrize(("replicas", "kept_for"), [(0, 0), (1, KEEP_EMPTY_FOR)])
def test_a_new_node_stays_empty_for_a_while_if_pods_are_expected(replicas, kept_for):
    scene = Scene(pool(disruption={"consolidateAfter": "0s"}), pending())
    scene.boot(*scene.round())
    scene.remove("Pod", "web-0")
    scene.put(web(replicas))
    assert next(at for at in (0, KEEP_EMPTY_FOR - 1, KEEP_EMPTY_FOR) if scene.disrupt(T0 + at)) == kept_for


def test_nothing_is_launched_if_the_pending_pods_go_while_the_solver_runs():
    scene = Scene(pool(), web(11), pending())
    solver_input = build_input(scene.state, scene.cloud(T0), T0)
    solution = solve_input(solver_input)
    assert len(solution.launches) > 1
    scene.remove("Pod", "web-0")
    scene.carry_out(scene.provisioning.apply_solution(solver_input, solution, T0), T0)
    assert scene.created == []
