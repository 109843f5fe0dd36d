"""What is launched, what is learnt from it, and when it goes again."""

import pytest

from everynode.model.pool_observations import OBSERVATIONS_ANNOTATION, decode_observations
from everynode.sandbox.cluster import in_place_of_stock
from tests.live.controllers.provisioner.steps import (
    CATALOG,
    QUICK,
    ever,
    names,
    pool,
    running,
    said,
    scale,
    types,
)
from tests.support import objects
from tests.support.plane import condition, eventually, is_ready, stays
from tests.support.processes import metric

LATE = {"example.test/ready": "true"}
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


@pytest.fixture(scope="module")
def module_plane(start_plane):
    plane = start_plane()
    plane.provisioner = plane.everynode(*in_place_of_stock(), "--catalog", str(CATALOG), *QUICK)
    return plane


@pytest.fixture
def claims(plane):
    with plane.record("NodeClaim") as recording:
        yield recording


def observations_of(plane):
    return decode_observations(
        plane.get("NodePool", "general")["metadata"]["annotations"].get(OBSERVATIONS_ANNOTATION, "")
    )


def empty_out(plane, name):
    scale(plane, name, 0)
    eventually(lambda: plane.list("Node") + plane.list("NodeClaim"), [])


def test_a_claim_is_followed_from_launch_to_removal(plane, claims):
    starting = {"key": "example.test/starting", "effect": "NoSchedule"}
    template = {
        "metadata": {"labels": {"team": "a"}},
        "spec": {"startupTaints": [starting], "expireAfter": "1h", "novel": 1},
    }
    plane.create(pool(template=template))
    plane.create(objects.daemonset("logs", cpu="200m", nodeSelector={"karpenter.sh/initialized": "true"}))
    plane.create(objects.deployment("web", cpu="1900m"))

    def held_back():
        return condition(plane.list("NodeClaim")[0], "Initialized")["message"]

    eventually(held_back, "The node still has the taints example.test/starting:NoSchedule.")
    [node] = plane.list("Node")
    assert node["metadata"]["labels"]["team"] == "a"
    plane.patch("Node", node["metadata"]["name"], {"spec": {"taints": None}})
    running(plane, "web", 1)
    running(plane, "logs", 1)
    eventually(lambda: is_ready(plane.list("NodeClaim")[0]))

    [claim] = ever(claims)
    assert (types([claim]), claim["spec"]["expireAfter"]) == (["medium"], "3600s")
    assert claim["spec"]["resources"]["requests"] == {"cpu": "2100m", "pods": "2"}
    assert claim["status"]["providerID"] == node["spec"]["providerID"]
    stages = ("Launched", "Registered", "Initialized")
    reached = [sum(is_ready(change.object, stage) for stage in stages) for change in claims.changes]
    assert list(dict.fromkeys(reached)) == [0, 1, 2, 3]
    eventually(lambda: plane.status("NodePool", "general")["resources"]["cpu"], "4")
    assert "spec.template.spec.novel" in said(plane, "FieldsNotHonoured", "general")
    eventually(
        lambda: metric(
            plane.provisioner, "everynode_provisioner_claims", pool="general", stage="initialized"
        ),
        1,
    )

    empty_out(plane, "web")
    eventually(lambda: metric(plane.provisioner, "everynode_provisioner_removals_total", reason="Empty"))
    eventually(lambda: plane.status("NodePool", "general")["resources"], {"nodes": "0"})


def test_a_daemon_counts_with_the_request_that_a_limit_range_will_give_it(plane, claims):
    limits = [{"type": "Container", "defaultRequest": {"cpu": "1"}}]
    plane.create(objects.manifest("v1", "LimitRange", "defaults", "default", spec={"limits": limits}))
    plane.create(pool())
    plane.create(objects.daemonset("bare"))
    plane.create(objects.daemonset("logs", cpu="100m"))
    plane.create(objects.deployment("big", cpu="15"))
    for app in ("big", "bare", "logs"):
        running(plane, app, 1)
    [claim] = ever(claims)
    assert (types([claim]), claim["spec"]["resources"]["requests"]["cpu"]) == (["huge"], "16100m")


def test_room_is_sized_and_held_for_a_label_that_the_pool_declares(plane, claims):
    plane.create(pool(annotations={"everynode.io/late-labels": "example.test/ready=true"}))
    plane.create(objects.daemonset("late", cpu="400m", nodeSelector=LATE))
    plane.create(objects.deployment("web", cpu="1800m"))
    [pod] = running(plane, "web", 1)
    assert types(ever(claims)) == ["medium"]

    plane.create(objects.deployment("filler", cpu="2"))
    [filler] = running(plane, "filler", 1)
    assert filler["spec"]["nodeName"] != pod["spec"]["nodeName"]
    plane.patch("Node", pod["spec"]["nodeName"], {"metadata": {"labels": LATE}})
    running(plane, "late", 1)


def test_a_late_label_is_learnt_and_outlives_the_node(plane, claims):
    plane.create(pool())
    plane.create(objects.daemonset("late", cpu="400m", nodeSelector=LATE))
    plane.create(objects.deployment("first", cpu="100m"))
    [pod] = running(plane, "first", 1)
    plane.patch("Node", pod["spec"]["nodeName"], {"metadata": {"labels": LATE}})
    eventually(lambda: observations_of(plane).late_labels, LATE)
    empty_out(plane, "first")

    plane.create(objects.deployment("web", cpu="1800m"))
    running(plane, "web", 1)
    assert [types([claim]) for claim in ever(claims)] == [["small"], ["medium"]]


def test_real_allocatable_is_learnt_and_the_wrong_launch_is_not_repeated(plane, claims):
    plane.create(pool(simulated={"reserved": "memory=80Mi"}))
    plane.create(objects.daemonset("logs", memory="100Mi"))
    plane.create(objects.deployment("web", memory="3000Mi"))
    running(plane, "web", 1)
    learnt = "small have memory 3034Mi allocatable, not memory 3114Mi"
    eventually(
        lambda: any(learnt in each["message"] for each in plane.events("general", "Learnt", "default"))
    )
    empty_out(plane, "web")
    scale(plane, "web", 1)
    running(plane, "web", 1)
    assert [types([claim]) for claim in ever(claims)] == [["small"], ["medium"], ["medium"]]


def test_static_pods_are_learnt(plane, claims):
    plane.create(pool())
    plane.create(objects.deployment("first", cpu="100m"))
    [pod] = running(plane, "first", 1)
    mirror = {"kubernetes.io/config.mirror": "1"}
    plane.create(objects.pod("proxy", annotations=mirror, cpu="100m", nodeName=pod["spec"]["nodeName"]))
    eventually(lambda: observations_of(plane).static_requests, {"cpu": 100, "pods": 1})
    empty_out(plane, "first")

    plane.create(objects.deployment("web", cpu="1950m"))
    running(plane, "web", 1)
    assert [types([claim]) for claim in ever(claims)] == [["small"], ["medium"]]


def test_nothing_is_launched_for_a_port_that_a_daemon_takes(plane, claims):
    plane.create(pool())
    plane.create(objects.daemonset("exporter", host_port=9100))
    plane.create(objects.deployment("web", host_port=9100))
    message = said(plane, "NotProvisioned", namespace=plane.namespace)
    assert "9100" in message and "exporter" in message
    eventually(lambda: metric(plane.provisioner, "everynode_provisioner_stuck_pods", reason="unplaceable"), 1)
    stays(lambda: ever(claims), [])


def test_nothing_is_launched_for_daemon_pods_of_fargate_nodes(plane, claims):
    fargate = {"cpu": "250m", "labels": {"eks.amazonaws.com/compute-type": "fargate"}}
    fargate["taints"] = ["eks.amazonaws.com/compute-type=fargate:NoSchedule"]
    plane.add_nodes([objects.node(f"ec2-{n}") for n in range(3)])
    plane.add_nodes([objects.node(f"fargate-{n}", **fargate) for n in range(2)])
    plane.create(pool())
    plane.create(objects.daemonset("logs", cpu="300m", tolerations=[{"operator": "Exists"}]))
    eventually(
        lambda: sum(condition(pod, "PodScheduled").get("status") == "False" for pod in plane.pods()), 2
    )

    # A round that does launch shows that the daemon's pods were there to be seen.
    plane.create(objects.deployment("web", cpu="3"))
    running(plane, "web", 1)
    [claim] = ever(claims)
    assert claim["spec"]["resources"]["requests"] == {"cpu": "3300m", "pods": "2"}


def test_empty_nodes_go_within_the_budget_unless_they_are_marked(plane):
    plane.create(pool(disruption={"budgets": [{"nodes": "0"}]}))
    plane.create(objects.deployment("web", replicas=3, host_port=80))
    running(plane, "web", 3)
    marked, *_ = everyone = names(plane.list("Node"))
    plane.annotate("Node", marked, {DO_NOT_DISRUPT: "true"})

    def tainted(nodes):
        return sum("disrupted" in str(node["spec"].get("taints")) for node in nodes)

    with plane.record("Node") as nodes:
        scale(plane, "web", 0)
        eventually(plane.pods, [])
        stays(lambda: (names(nodes.current()), tainted(nodes.current())), (everyone, 0))
        plane.patch("NodePool", "general", {"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}})
        eventually(lambda: names(nodes.current()), [marked])
        stays(lambda: (names(nodes.current()), tainted(nodes.current())), ([marked], 0))
    assert max(map(tainted, nodes.states())) == 1


def test_a_node_too_small_for_a_new_daemon_is_replaced_before_it_is_drained(plane, claims):
    plane.create(pool())
    plane.create(objects.deployment("web", replicas=2, cpu="950m"))
    [old] = {pod["spec"]["nodeName"] for pod in running(plane, "web", 2)}
    spec = {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    plane.create(objects.manifest("policy/v1", "PodDisruptionBudget", "web", "default", spec=spec))

    with plane.record("Pod") as pods:
        plane.create(objects.daemonset("logs", cpu="400m"))
        eventually(lambda: plane.find("Node", old) is None)
        running(plane, "web", 2)
        running(plane, "logs", len(plane.list("Node")))

    def serving(pod):
        return (
            pod["metadata"]["labels"]["app"] == "web"
            and is_ready(pod)
            and "deletionTimestamp" not in pod["metadata"]
        )

    assert min(sum(map(serving, state)) for state in list(pods.states())[2:]) == 1
    assert all(types([claim]) != ["large"] for claim in ever(claims)) and len(ever(claims)) <= 3
    drain_began = next(
        state for state in claims.states() if any("deletionTimestamp" in claim["metadata"] for claim in state)
    )
    assert len(drain_began) == len(ever(claims)) and all(map(is_ready, drain_began))


def test_a_too_small_node_stays_while_a_pod_may_not_be_disrupted(plane, claims):
    plane.create(pool())
    plane.create(objects.deployment("web", cpu="1900m", pod_annotations={DO_NOT_DISRUPT: "true"}))
    [pod] = running(plane, "web", 1)
    plane.create(objects.daemonset("logs", cpu="400m"))
    assert DO_NOT_DISRUPT in said(plane, "ReplacementBlocked", pod["spec"]["nodeName"])
    [claim] = names(ever(claims))

    plane.delete("NodeClaim", claim)
    assert DO_NOT_DISRUPT in said(plane, "DrainBlocked", claim)
    assert names(running(plane, "web", 1)) == names([pod])
    plane.annotate("Pod", pod["metadata"]["name"], {DO_NOT_DISRUPT: None})
    eventually(lambda: plane.find("NodeClaim", claim) is None)
    running(plane, "web", 1)
    running(plane, "logs", 1)
    assert [types([each]) for each in ever(claims)] == [["small"], ["medium"]]
