"""The simulated kubelets, on a real API server."""

import time

import pytest

from tests.support import kubelet_sequences as sequences
from tests.support.objects import container, manifest, node, pod
from tests.support.plane import condition, eventually, is_ready, settings, stays

pytestmark = pytest.mark.extra

NOT_READY = "node.kubernetes.io/not-ready:NoSchedule"


def taints(item):
    return {f"{taint['key']}:{taint['effect']}" for taint in item["spec"].get("taints", ())}


def start(plane, name, node_name="n1", **options):
    plane.create(pod(name, nodeName=node_name, **options))
    eventually(lambda: is_ready(plane.get("Pod", name)))


def test_a_node_joins_tainted_and_is_ready_before_the_taint_goes(bare):
    with bare.record("Node") as nodes:
        bare.add_nodes([node("n1", taints=["team=a:NoSchedule"])])
    assert [(is_ready(change.object), taints(change.object)) for change in nodes.changes] == [
        (False, {"team:NoSchedule", NOT_READY}),
        (True, {"team:NoSchedule", NOT_READY}),
        (True, {"team:NoSchedule"}),
    ]


def test_a_node_with_only_a_name_gets_resources_and_labels(bare):
    (joined,) = bare.add_nodes([manifest("v1", "Node", "n1")])
    assert joined["status"]["allocatable"] == joined["status"]["capacity"] == settings.DEFAULT_ALLOCATABLE
    assert joined["metadata"]["labels"]["kubernetes.io/hostname"] == "n1"


def test_a_node_is_not_ready_until_its_delay_has_passed(bare):
    created = time.monotonic()
    bare.add_nodes([node("slow", annotations={settings.READY_AFTER: "700ms"})])
    bare.add_nodes([node("held", annotations={settings.READY_AFTER: "never"})])
    eventually(lambda: taints(bare.get("Node", "slow")), set())
    assert time.monotonic() - created >= 0.7
    eventually(lambda: condition(bare.get("Node", "held"), "Ready")["status"], "False")
    assert taints(bare.get("Node", "held")) == {NOT_READY}
    bare.annotate("Node", "held", {settings.READY_AFTER: None})
    eventually(lambda: taints(bare.get("Node", "held")), set())


def test_a_cordon_brings_its_taint(bare):
    bare.add_nodes([node("n1")])
    bare.kubectl("cordon", "n1")
    eventually(lambda: taints(bare.get("Node", "n1")), {"node.kubernetes.io/unschedulable:NoSchedule"})
    bare.kubectl("uncordon", "n1")
    eventually(lambda: taints(bare.get("Node", "n1")), set())


def test_kubectl_shows_the_fate_that_each_image_asks_for(bare):
    fates = {
        "app": "1/1 Running",
        settings.PULL_ERROR: "0/1 ImagePullBackOff",
        settings.CRASH_LOOP: "0/1 CrashLoopBackOff",
        settings.NEVER_READY: "0/1 Running",
        settings.ENDS_SUCCEEDED: "0/1 Completed",
        settings.ENDS_FAILED: "0/1 Error",
    }
    bare.add_nodes([node("n1")])
    bare.create_all(
        pod(name, image=f"example.test/app:{name}", nodeName="n1", initContainers=[container("prepare")])
        for name in fates
    )
    eventually(lambda: all(each["status"].get("startTime") for each in bare.pods()))
    rows = [line.split() for line in bare.kubectl("get", "pods", "--no-headers").stdout.splitlines()]
    assert {row[0]: " ".join(row[1:3]) for row in rows} == fates


def test_readiness_follows_the_annotation_and_the_gates(bare):
    bare.add_nodes([node("n1")])
    bare.create(pod("gated", nodeName="n1", readinessGates=[{"conditionType": "example.test/balanced"}]))
    start(bare, "web")
    bare.annotate("Pod", "web", {settings.READY_AFTER: "never"})
    eventually(lambda: not is_ready(bare.get("Pod", "web")))
    eventually(lambda: condition(bare.get("Pod", "gated"), "Ready")["status"], "False")
    opened = {"status": {"conditions": [{"type": "example.test/balanced", "status": "True"}]}}
    bare.patch("Pod", "gated", opened, subresource="status", how="strategic")
    eventually(lambda: is_ready(bare.get("Pod", "gated")))


def test_a_pod_takes_its_time_to_stop_but_no_more_than_its_grace_period(bare):
    bare.add_nodes([node("n1")])
    start(bare, "quick", terminationGracePeriodSeconds=3600)
    start(bare, "slow", annotations={settings.STOP_AFTER: "500ms"}, terminationGracePeriodSeconds=3600)
    start(bare, "stubborn", annotations={settings.STOP_AFTER: "never"}, terminationGracePeriodSeconds=1)
    with bare.record("Pod") as pods:
        asked = time.monotonic()
        for name in ("quick", "slow", "stubborn"):
            bare.delete("Pod", name)
        eventually(pods.current, [])
    took = {
        each.object["metadata"]["name"]: each.at - asked for each in pods.changes if each.type == "DELETED"
    }
    assert took["slow"] >= 0.5
    assert took["stubborn"] >= 1


REJECTIONS = {
    "OutOfcpu": ({"cpu": "1"}, {"cpu": "600m"}),
    "OutOfmemory": ({"memory": "1Gi"}, {"memory": "600Mi"}),
    "OutOfpods": ({"pods": 1}, {}),
    "NodePorts": ({}, {"host_port": 9100}),
}


@pytest.mark.parametrize("reason", REJECTIONS)
def test_a_pod_is_rejected_while_even_a_stopping_pod_has_its_room(bare, reason):
    size, wants = REJECTIONS[reason]
    bare.add_nodes([node("n1", **size)])
    start(
        bare, "first", annotations={settings.STOP_AFTER: "never"}, terminationGracePeriodSeconds=3600, **wants
    )
    bare.delete("Pod", "first")
    bare.create(pod("second", nodeName="n1", **wants))
    eventually(lambda: [bare.status("Pod", "second")[key] for key in ("phase", "reason")], ["Failed", reason])
    bare.delete("Pod", "first", grace=0)
    start(bare, "third", **wants)


def test_pods_of_a_dead_node_are_unready_and_cannot_finish_stopping(bare):
    bare.add_nodes([node("n1")])
    start(bare, "web")
    bare.annotate("Node", "n1", {settings.DEAD: "true"})
    unreachable = {f"node.kubernetes.io/unreachable:{effect}" for effect in ("NoSchedule", "NoExecute")}
    eventually(lambda: taints(bare.get("Node", "n1")), unreachable)
    assert condition(bare.get("Node", "n1"), "Ready")["status"] == "Unknown"
    eventually(lambda: not is_ready(bare.get("Pod", "web")))
    bare.delete("Pod", "web")
    stays(bare.pods, seconds=0.3)
    bare.annotate("Node", "n1", {settings.DEAD: None})
    eventually(bare.pods, [])
    eventually(lambda: taints(bare.get("Node", "n1")), set())


def test_ignored_and_misannotated_objects_get_no_writes(bare):
    ignored = {settings.IGNORE: "true"}
    left = bare.add_nodes([node("n1"), node("n2", annotations=ignored)])[1:]
    left += bare.create_all(
        [
            pod("a", nodeName="n1", annotations=ignored),
            pod("b", nodeName="n2"),
            pod("c", nodeName="n1", annotations={settings.READY_AFTER: "soon"}),
        ]
    )
    start(bare, "later")
    for item in left:
        now = bare.get(item["kind"], item["metadata"]["name"])
        assert now["metadata"]["resourceVersion"] == item["metadata"]["resourceVersion"]
    eventually(lambda: f"{settings.READY_AFTER}: 'soon' is not a duration" in bare.kubelets.logs())


def test_pods_go_with_their_node(bare):
    bare.add_nodes([node("n1"), node("n2")])
    start(bare, "lost")
    start(bare, "kept", "n2")
    bare.delete("Node", "n1")
    eventually(lambda: [each["metadata"]["name"] for each in bare.pods()], ["kept"])


def test_each_status_and_warning_is_one_that_a_real_kubelet_gave(bare):
    bare.add_nodes([node("n1")])
    with bare.record("Pod") as history:
        for name in sequences.SCENARIOS:
            sequences.start(bare, name, "n1")
        seen = {name: sequences.observe(bare, history, name) for name in sequences.SCENARIOS}

    for name, simulated in seen.items():
        real = sequences.recorded(name)
        later = iter(real["statuses"])
        assert [line for line in simulated["statuses"] if line not in later] == [], (
            f"{name}: not in this order"
        )
        assert simulated["statuses"][-1] == real["statuses"][-1]
        assert set(simulated["warnings"]) <= set(real["warnings"])
    # The pod is Ready whenever its container runs.
    assert sum("Ready=True" in line for line in seen["crashes-later"]["statuses"]) == 3
