"""A pod that everynode cannot judge is never bound, moved or refused, and the reports name it.

Each test has a plain pod as its control. The fields that 1.34 lacks are written from the API reference.
"""

import json

import pytest

from everynode.diagnosis.core.explanation import explain
from everynode.diagnosis.core.findings import Subject
from everynode.diagnosis.core.node_explanation import explain_node
from everynode.model.causes import Cause
from everynode.placement.evictability import SAFE_TO_EVICT, eviction_blocker
from everynode.placement.unsupported import unsupported_feature
from tests.support.objects import container, daemonset, deployment, node, pod
from tests.support.views import T0, cluster_of, daemon_pod, record, running, stored
from tests.unit.controllers.guard import scenes as guard
from tests.unit.controllers.repair import scenes as repair
from tests.unit.controllers.scheduler.term import Term
from tests.unit.diagnosis import clusters
from tests.unit.forecast.conftest import cli, run, run_json
from tests.unit.placement.builders import device_class

__all__ = ["cli", "run", "run_json"]

GPU = "example.test/gpu"
GPUS = device_class("gpus", GPU)
IMPLICIT = "deviceclass.resource.kubernetes.io/gpus"

# What a reason says about each feature, and the fields of the pod and of its container that use it.
FEATURES = {
    "claim": ("resource claims", {"resourceClaims": [{"name": "gpu"}]}, {}),
    "group": ("scheduling groups", {"schedulingGroup": {"podGroupName": "training"}}, {}),
    "group in 1.35": ("scheduling groups", {"workloadRef": {"name": "training", "podGroup": "workers"}}, {}),
    "restart all": (
        "RestartAllContainersOnContainerExits",
        {},
        {"restartPolicyRules": [{"action": "RestartAllContainers"}]},
    ),
    "user namespace": ("UserNamespacesHostNetworkSupport", {"hostNetwork": True, "hostUsers": False}, {}),
    "mount options": ("VolumeBindMountOptions", {}, {"volumeMounts": [{"bindMountOptions": ["noexec"]}]}),
    "named by a class": (f"backed by DRA ({GPU})", {}, {"requests": {GPU: "1"}}),
    "implicit name": (f"backed by DRA ({IMPLICIT})", {}, {"requests": {IMPLICIT: "1"}}),
}


@pytest.fixture(params=FEATURES)
def feature(request):
    return request.param


def using(feature, cpu="100m"):
    """Return the fields of a pod spec that uses the feature, or with None those of a plain one."""
    _, spec, fields = FEATURES.get(feature, ("", {}, {}))
    main = container(**{name: value for name, value in fields.items() if name != "requests"})
    main["resources"]["requests"] = {"cpu": cpu, **fields.get("requests", {})}
    return {"containers": [main], **spec}


def started(feature):
    """Return a running pod's status, with the claim that kube-scheduler makes for an extended resource."""
    names = FEATURES[feature][2].get("requests") if feature else None
    claim = {"requestMappings": [{"resourceName": name} for name in names or ()]}
    return running() | ({"extendedResourceClaimStatus": claim} if names else {})


def words(feature):
    return FEATURES[feature][0]


SUPPORTED = {
    "a restart rule for one container": {
        "containers": [container(restartPolicyRules=[{"action": "Restart"}])]
    },
    "a user namespace on the pod network": {"hostUsers": False},
    "the host's network and users": {"hostNetwork": True, "hostUsers": True},
    "an ordinary mount": {"containers": [container(volumeMounts=[{"name": "data", "mountPath": "/data"}])]},
    "a resource that no class names": {
        "containers": [container(resources={"limits": {"example.test/fpga": 1}})]
    },
}


@pytest.mark.parametrize("spec", SUPPORTED.values(), ids=SUPPORTED)
def test_what_only_resembles_such_a_feature_is_judged(spec):
    assert unsupported_feature(record(pod("p", **spec)).requirements, cluster_of(GPUS)) is None


@pytest.mark.parametrize(("advertised", "is_judged"), [({GPU: "1"}, True), ({GPU: "0"}, False), ({}, False)])
def test_a_device_plugin_outranks_dra_on_its_own_node(advertised, is_judged):
    requirements = record(pod("p", **using("named by a class"))).requirements
    why = unsupported_feature(requirements, cluster_of(GPUS), record(node("n", more=advertised)))
    assert (why is None) is is_judged


def test_the_scheduler_does_not_bind_it(feature):
    def does(feature):
        return Term(node("n", more={GPU: "1"}), GPUS, pod("p", **using(feature))).does()

    assert does(None) == ["bind p to n"]
    (told,) = does(feature)
    assert told.startswith("tell p Unschedulable: everynode cannot place this pod: ")
    assert words(feature) in told


def test_the_scheduler_does_not_preempt_it(feature):
    def does(feature):
        resident = stored(pod("low", nodeName="n", **using(feature, "2")), status=started(feature))
        return Term(node("n"), GPUS, resident, pod("high", cpu="1", priority=9)).does()

    assert "delete low" in does(None)
    assert "delete low" not in does(feature)


def test_the_guard_does_not_refuse_it(feature):
    def outcomes(feature):
        awaited = daemonset("agent", "security")
        awaited["metadata"]["annotations"] = {"everynode.io/hold-until-ready": "true"}
        web = pod("web", **using(feature, "1501m"))
        in_doubt = guard.Scene(guard.NODE, guard.LOGS, GPUS)
        in_doubt.exact = False
        scenes = guard.Scene(guard.NODE, guard.LOGS, GPUS), in_doubt, guard.Scene(guard.NODE, awaited, GPUS)
        return [guard.outcome(scene.judge(web)) for scene in scenes]

    assert outcomes(None) == ["held for logs", "held for logs", "not-ready"]
    assert outcomes(feature) == ["unsupported", "unsupported", "admit"]


def test_the_guard_holds_room_for_such_a_daemon_but_does_not_bind_it(feature):
    def scene(feature):
        agent = daemonset("agent", **using(feature, "500m"))
        return guard.Scene(guard.NODE, agent, guard.given_up(agent), GPUS)

    assert scene(None).binds()
    assert not scene(feature).binds()
    assert guard.outcome(scene(feature).judge(pod("web", cpu="1501m"))) == "held for agent"


def test_the_guard_holds_nothing_for_a_daemon_that_needs_a_feature_which_the_node_lacks():
    agent = daemonset("agent", **using("restart all", "500m"))
    status = guard.unscheduled(message="1 node(s) didn't match Pod's required features.")
    scene = guard.Scene(guard.NODE, agent, daemon_pod(agent, "n", bound=False, status=status))
    assert guard.outcome(scene.judge(pod("web", cpu="1501m"))) == "not-held"


@pytest.mark.parametrize(("cpu", "want"), [("1500m", "admit"), ("1501m", "overcommit")])
def test_the_guard_refuses_it_only_where_the_kubelet_would_reject_it(cpu, want):
    scene = guard.Scene(node("n", more={GPU: "0"}), guard.LOGS, guard.given_up(), GPUS)
    scene.bind_daemon()
    assert guard.outcome(scene.judge(pod("web", **using("named by a class", cpu)))) == want


def starved_by(workload, daemon=repair.LOGS):
    spare = repair.node("spare", cpu="64", more={GPU: "1"})
    return repair.Scene(repair.node(), spare, GPUS, daemon, repair.pending(daemon), workload).step()


def test_it_is_not_evicted_even_if_it_is_marked_safe(feature):
    def workload(feature):
        spec = using(feature, "1900m")
        return repair.workload("web", status=started(feature), annotations={SAFE_TO_EVICT: "true"}, **spec)

    assert repair.victims(starved_by(workload(None))) == ["web"]
    plan = starved_by(workload(feature))
    assert repair.victims(plan) == []
    assert "default/web uses a scheduling feature that everynode cannot judge" in str(repair.told(plan))
    # The provisioner asks the same function before it removes a node.
    assert eviction_blocker(record(workload(feature)), T0)


def test_nothing_is_evicted_for_such_a_daemon(feature):
    plan = starved_by(repair.workload("web", "1900m"), daemonset("agent", **using(feature, "200m")))
    assert repair.victims(plan) == []
    assert words(feature) in str(repair.told(plan))


def test_check_and_explain_name_it(feature):
    logs = clusters.daemon(**using(feature))
    bare = stored(pod("bare", nodeName="n1", **using(feature)), status=started(feature))
    elsewhere = pod("bare", "other", **using(feature))
    waiting = daemon_pod(logs, "n1", bound=False, status=clusters.turned_down())
    manifests = clusters.node(), GPUS, logs, waiting, bare, elsewhere, deployment("plain", replicas=0)

    report = clusters.report_on(*manifests)
    (note,) = (each for each in report.notes if words(feature) in each)
    assert "the scheduling of DaemonSet default/logs and Pod default/bare, because" in note
    # The node lists no GPU, but that does not make it too small.
    (finding,) = (each for each in report.findings if each.node)
    assert finding.cause == Cause.UNKNOWN
    assert words(feature) in finding.evidence[0]

    context = clusters.context_of(manifests)
    assert words(feature) in str(explain(context, Subject("DaemonSet", "default", "logs")).report.notes)
    assert words(feature) not in str(explain(context, Subject("Deployment", "default", "plain")).report.notes)
    rows = [row for section in explain_node(context, "n1").sections for row in section.table]
    assert any(row[0] == "default/bare" and words(feature) in row[1] for row in rows)


def test_a_running_pod_shows_what_dra_supplies_to_its_daemonset_if_no_class_was_read():
    feature = "named by a class"
    logs = clusters.daemon(counts=(2, 1, 2), **using(feature))
    pods = (
        daemon_pod(logs, "n2", bound=False, status=clusters.turned_down()),
        daemon_pod(logs, "n1", status=started(feature)),
    )
    report = clusters.report_on(clusters.node(), clusters.node("n2"), logs, *pods)
    assert [(each.node, each.cause) for each in report.findings] == [("n2", Cause.UNKNOWN)]
    assert words(feature) in str(report.notes)


def test_plan_launches_nothing_for_it_and_names_it(run_json, feature):
    agent = daemonset("agent", **using(feature))
    _, result = run_json([GPUS, agent, deployment("odd", **using(feature)), deployment("plain")])
    (unplaced,) = result["unplaced"]
    assert "odd" in json.dumps(unplaced) and words(feature) in unplaced["message"]
    assert len(result["nodes"]) == 1
    assert any(words(feature) in note and "default/agent" in note for note in result["notes"])
