"""No pod is stranded, and no pod waits for a hold that helps no daemon. The stock scheduler places them."""

import pytest

from everynode.sandbox import settings
from tests.live.controllers.guard.steps import (
    REFUSALS,
    REVIEW_TIMEOUT,
    STARVED,
    WAIVERS,
    bind,
    hold_room,
    is_held_back,
    node_of,
    waiting,
)
from tests.support import objects
from tests.support.chart import install
from tests.support.plane import eventually, is_ready
from tests.support.processes import metric

GPU = "example.test/gpu"


def is_never_refused(plane, guard, pod):
    """Let the scheduler place the pod, and return True if the guard admitted its first binding."""
    before = metric(guard, REFUSALS)
    name = plane.create(pod)["metadata"]["name"]
    eventually(lambda: node_of(plane, name))
    return metric(guard, REFUSALS) == before


def test_pods_whose_local_volumes_are_bound_all_run(plane, release):
    guard = release.run()
    storage = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    plane.create(objects.manifest("storage.k8s.io/v1", "StorageClass", "local", **storage))
    common = {"storageClassName": "local", "accessModes": ["ReadWriteOnce"]}
    nodes = [f"node-{number}" for number in range(9)]

    def volume(node, index):
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
        spec = {"capacity": {"storage": "1Gi"}, "local": {"path": f"/disks/{index}"}}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [here]}}
        return objects.manifest("v1", "PersistentVolume", f"{node}-{index}", spec=common | spec)

    plane.create_all(volume(node, index) for node in nodes for index in range(4))
    plane.create(objects.daemonset("logs", cpu="500m"))
    for name in (f"db-{index}" for index in range(24)):
        size = {"resources": {"requests": {"storage": "1Gi"}}}
        plane.create(objects.manifest("v1", "PersistentVolumeClaim", name, "default", spec=common | size))
        mount = {"name": "data", "persistentVolumeClaim": {"claimName": name}}
        plane.create(objects.pod(name, labels={"app": "db"}, cpu="500m", volumes=[mount]))
    eventually(lambda: {each["status"]["phase"] for each in plane.list("PersistentVolume")}, {"Available"})
    eventually(lambda: sum("conditions" in pod["status"] for pod in plane.pods("app=db")), 24)

    plane.add_nodes(map(objects.node, nodes[:6]))
    eventually(lambda: sum(map(is_ready, plane.pods("app=db"))) >= 18)
    plane.add_nodes(map(objects.node, nodes[6:]))
    eventually(lambda: sum(map(is_ready, plane.pods("app=db"))), 24)
    full = sum(len(plane.pods("app=db", node=node)) == 4 for node in nodes)
    eventually(lambda: metric(guard, STARVED, reason="local-volume"), full)


def asking_for(resource, cpu):
    return [objects.container(resources={"requests": {"cpu": cpu}, "limits": {resource: 1}})]


def test_a_resource_that_the_node_does_not_list_is_no_reason_to_refuse(plane, release):
    release.run()
    plane.add_nodes([objects.node("n")])
    plane.control.stop("kube-scheduler")
    try:
        plane.create(objects.daemonset("logs", cpu="500m"))
        eventually(lambda: plane.pods("app=logs", node="n"))
    finally:
        plane.control.start_scheduler()
    assert "has just gone to a daemon" in bind(plane, waiting(plane, "big", "2"), dry_run=True)
    assert bind(plane, waiting(plane, "shares", None, containers=asking_for(GPU, "1"))) == ""


def test_cpu_is_held_for_a_daemon_whose_device_registers_late(plane, release):
    release.run()
    plane.add_nodes([objects.node("earlier", cpu="500m", more={GPU: "1"})])
    plane.create(objects.daemonset("driver", containers=asking_for(GPU, "500m")))
    eventually(lambda: plane.pods("app=driver", node="earlier"))
    plane.create_all(objects.pod(f"web-{index}", labels={"app": "web"}, cpu="500m") for index in range(4))
    plane.add_nodes([objects.node("n")])
    eventually(lambda: plane.events("n", "RoomHeld", "default"))

    device = {"status": {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}}
    plane.patch("Node", "n", device, subresource="status")
    eventually(lambda: plane.pods("app=driver", node="n"))
    eventually(lambda: len(plane.pods("app=web", node="n")), 3)


@pytest.mark.parametrize("strategy", [objects.rolling(), {"type": "OnDelete"}], ids=["stuck", "OnDelete"])
def test_no_room_is_held_for_growth_that_a_stopped_rollout_will_not_bring(plane, release, strategy):
    guard = release.run("--max-hold=1h")
    # On a fourth node, the pod could get the `launch-loop` waiver first.
    plane.add_nodes(objects.node(f"node-{number}") for number in range(3))
    plane.create(objects.daemonset("logs", cpu="100m", strategy=strategy))
    eventually(lambda: sum(map(is_ready, plane.pods())), 3)
    larger = objects.pod_spec(f"example.test/{settings.NEVER_READY}", cpu="600m")
    plane.patch("DaemonSet", "logs", {"spec": {"template": {"spec": larger}}})
    eventually(lambda: plane.status("DaemonSet", "logs")["observedGeneration"], 2)

    plane.create(objects.pod("web", cpu="1900m"))
    eventually(lambda: node_of(plane, "web"))
    assert metric(guard, WAIVERS, reason="not-held") == 1


SHUNS_DB = {
    "requiredDuringSchedulingIgnoredDuringExecution": [
        {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "kubernetes.io/hostname"}
    ]
}
CANNOT_RUN = {
    "no-claim": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]},
    "barred": {"affinity": {"podAntiAffinity": SHUNS_DB}},
    "no-scheduler": {"schedulerName": "absent"},
}


def test_a_daemon_that_can_never_run_delays_nobody_however_often_it_is_changed(plane, release):
    guard = release.run("--max-hold=1h")
    plane.add_nodes([objects.node("n")])
    tenant = plane.new_namespace()
    plane.create(objects.pod("db", tenant, {"app": "db"}, nodeName="n"))
    for name, spec in CANNOT_RUN.items():
        plane.create(objects.daemonset(name, tenant, cpu="500m", **spec))
    eventually(lambda: metric(guard, "everynode_missing_daemons"), len(CANNOT_RUN))

    for turn in range(3):
        for name in CANNOT_RUN:
            change = {"spec": {"template": {"metadata": {"annotations": {"turn": str(turn)}}}}}
            plane.patch("DaemonSet", name, change, tenant)
        assert is_never_refused(plane, guard, objects.pod("web", cpu="2"))
        plane.delete("Pod", "web", grace=0)
    assert metric(guard, WAIVERS, reason="not-held") == 3


def test_a_daemon_that_keeps_failing_delays_nobody(plane, release):
    release.run("--max-hold=1h")
    plane.add_nodes([objects.node("n")])
    web = waiting(plane, "web", "2")
    with plane.record("Pod") as pods:
        plane.create(objects.daemonset("logs", image=f"example.test/{settings.ENDS_FAILED}", cpu="500m"))

        def failed():
            changes = (each.object for each in pods.changes)
            return {pod["metadata"]["uid"] for pod in changes if pod["status"]["phase"] == "Failed"}

        eventually(lambda: len(failed()) >= 3)
    assert not is_held_back(plane, web)


def test_only_a_trusted_namespaces_daemons_delay_other_pods(plane):
    tenant = plane.new_namespace()
    values = {"scope": {"trustedNamespaces": [plane.namespace]}, "guard": {"timeoutSeconds": REVIEW_TIMEOUT}}
    guard = install(plane, values).run()
    hold_room(plane)
    hoarder = objects.daemonset("hoarder", tenant, cpu="1500m", schedulerName="nobody")
    hoarder["metadata"]["annotations"] = {"everynode.io/hold-until-ready": "true"}
    plane.create(hoarder)
    eventually(lambda: metric(guard, "everynode_missing_daemons"), 2)

    assert is_never_refused(plane, guard, objects.pod("web", cpu="1500m"))
    assert is_held_back(plane, waiting(plane, "more", "1m"))
