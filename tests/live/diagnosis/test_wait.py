"""`everynode wait`, against the stock controllers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import everynode
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.live.diagnosis.scenes import NEW_IMAGE, SCENES
from tests.live.diagnosis.stage import Stage, let_pass
from tests.support import objects
from tests.support.plane import eventually, is_ready, settings

LONG = 200


@pytest.fixture(scope="module")
def cluster(start_plane):
    return start_plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, lifted=True)


@pytest.fixture
def stage(cluster, request):
    return Stage(cluster, request.node.name.replace("_", "-").replace("[", "-")[-40:].strip("-]"))


def wait(stage, *workloads, timeout=LONG, **options):
    kubeconfig = stage.plane.kubeconfig
    options.setdefault("settle", 0)
    return everynode.wait(*workloads, namespace=stage.name, timeout=timeout, kubeconfig=kubeconfig, **options)


def wait_while(stage, workloads, seen, act, **options):
    """Start waiting, and `act` once the progress has shown what `seen` looks for."""
    progress = []
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(wait, stage, *workloads.split(), progress=progress.append, **options)
        eventually(lambda: any(map(seen, progress)))
        assert not waiting.done()
        act()
        return waiting.result()


def test_it_passes_once_every_pod_is_current_and_available(stage):
    stage.node(), stage.node()
    stage.daemon(ready=2, fields={"minReadySeconds": 1})
    stage.deployment(replicas=2, ready=2)
    for kind, name in (("DaemonSet", "agent"), ("Deployment", "web")):
        stage.update(kind, name, image=NEW_IMAGE)
    result = stage.plane.cli("wait", "ds/agent", "deployment.apps/web", "-n", stage.name, "--settle", "1s")
    live = [
        pod
        for app in ("agent", "web")
        for pod in stage.pods(app)
        if "deletionTimestamp" not in pod["metadata"]
    ]
    assert [pod["spec"]["containers"][0]["image"] for pod in live] == [NEW_IMAGE] * 4
    assert (result.returncode, result.stderr) == (0, "")
    for name in ("ds/agent", "deploy/web"):
        assert f"{name}: 2/2 available, 2/2 up to date; rolled out" in result.stdout


def test_a_pod_that_is_never_ready_times_out(stage):
    SCENES["never-ready"](stage)
    result = stage.plane.cli("wait", "ds/agent", "-n", stage.name, "--timeout", "1s")
    assert result.returncode == 1
    assert "timed out: waiting for its pod to become Ready" in result.stdout


def test_a_hopeless_rollout_ends_early_with_its_cause(stage):
    SCENES["surge-deadlock"](stage)
    result = stage.plane.cli("wait", "ds/agent", "-n", stage.name, "--grace", "500ms", "--timeout", "1h")
    assert result.returncode == 1
    assert "cannot finish: rollout-blocked on 3 nodes" in result.stdout
    assert "Set maxSurge to 0" in result.stdout


@pytest.mark.parametrize("scene", ["dead-node", "near-miss", "quota", "bad-again-recreated", "paused"])
def test_it_gives_up_on(stage, scene):
    ((name, expected),) = SCENES[scene](stage).items()
    waited = wait(stage, f"{'ds' if name == 'agent' else 'deploy'}/{name}", grace=0.5)
    assert (bool(waited), waited.outcome) == (False, "stuck")
    assert {(each.node, each.cause) for each in waited.report.findings} == expected.findings


def test_a_fault_that_mends_in_time_does_not_fail_the_wait(stage):
    SCENES["quota-blocks-update"](stage)
    waited = wait_while(
        stage,
        "deploy/web",
        lambda workload: [each.cause for each in workload.findings] == ["create-refused"],
        lambda: stage.plane.delete("ResourceQuota", "few", stage.name),
        grace=LONG,
    )
    assert (bool(waited), waited.report.findings) == (True, ())


def test_a_deleted_workload_ends_the_wait(stage):
    stage.deployment()
    waited = wait_while(
        stage, "deploy/web", bool, lambda: stage.plane.delete("Deployment", "web", stage.name)
    )
    assert (waited.outcome, waited.report.notes) == ("stuck", (f"Deployment {stage.name}/web was deleted.",))


def test_a_mistyped_name_gets_a_suggestion(stage):
    stage.daemon()
    with pytest.raises(everynode.CannotRun, match=r"there is no DaemonSet agnet .* did you mean agent"):
        wait(stage, "ds/agnet", timeout=0)
    text = everynode.render(wait(stage, "ds/agnet", timeout=0.5))
    assert "timed out: waiting for it to be created (did you mean agent?)" in text


def names_in(waited):
    return {(each.namespace, each.name) for each in waited.report.workloads}


def test_manifests_are_waited_for_before_they_are_applied_and_across_namespaces(stage, tmp_path):
    other = Stage(stage.plane, f"{stage.name[-30:].strip('-')}-other")
    stage.node(), other.node()
    manifests = [
        objects.daemonset("agent", None),
        objects.statefulset("db", other.name),
        objects.replicaset("bare"),
    ]
    (path := tmp_path / "release.json").write_text(json.dumps(manifests))

    def apply():
        stage.daemon()
        other.add(objects.statefulset, "db")

    waited = wait_while(stage, "", lambda each: each.waiting_for == "it to be created", apply, files=path)
    assert (bool(waited), names_in(waited)) == (True, {(stage.name, "agent"), (other.name, "db")})
    assert "cannot judge that kind: ReplicaSet bare." in waited.report.notes[-1]


def test_a_selector_and_all_choose_among_a_namespaces_workloads(stage):
    stage.node()
    stage.daemon(ready=1)
    stage.deployment(image=f"example.test/{settings.NEVER_READY}")
    nothing = wait(stage, selector="gate=yes", timeout=0)
    assert (nothing.outcome, "No workload matches the selector" in nothing.report.notes[0]) == (
        "timed-out",
        True,
    )

    stage.plane.patch("DaemonSet", "agent", {"metadata": {"labels": {"gate": "yes"}}}, stage.name)
    waited = wait(stage, selector="gate=yes")
    assert (bool(waited), names_in(waited)) == (True, {(stage.name, "agent")})

    result = stage.plane.cli("wait", "--all", "-n", stage.name, "--timeout=0", "--settle=0", "-o", "json")
    document = json.loads(result.stdout)
    assert (result.returncode, document["outcome"], document["stuck"]) == (1, "timed-out", [])
    assert {each["name"]: each["rolledOut"] for each in document["workloads"]} == {
        "agent": True,
        "web": False,
    }
    assert "deploy/web: 0/1 available" in result.stderr


def images_of(stage, app):
    pods = sorted(stage.pods(app), key=lambda pod: pod["metadata"]["name"])
    return [pod["spec"]["containers"][0]["image"] for pod in pods]


def test_a_statefulset_passes_at_its_partition_and_waits_for_deletions_under_on_delete(stage):
    stage.node()
    stage.add(
        objects.statefulset, "db", replicas=3, fields={"updateStrategy": {"rollingUpdate": {"partition": 2}}}
    )
    assert wait(stage, "sts/db")
    stage.update("StatefulSet", "db", image=NEW_IMAGE)
    waited = wait(stage, "sts/db")
    assert (bool(waited), images_of(stage, "db")) == (True, [objects.IMAGE, objects.IMAGE, NEW_IMAGE])
    assert "partition 2, which keeps 2 pods on an older revision" in waited.report.notes[0]

    stage.patch("StatefulSet", "db", {"updateStrategy": {"type": "OnDelete", "rollingUpdate": None}})
    (stuck,) = wait(stage, "sts/db", grace=0.5).stuck
    assert stuck.waiting_for.startswith("someone to delete 2 old pods")
    for name in ("db-0", "db-1"):
        stage.plane.delete("Pod", name, stage.name)
    assert (bool(wait(stage, "sts/db", grace=LONG)), images_of(stage, "db")) == (True, [NEW_IMAGE] * 3)


def test_the_remedy_frees_a_statefulset_that_is_stuck_after_a_rollback(stage):
    stage.node()
    stage.add(objects.statefulset, "db", replicas=2)
    assert wait(stage, "sts/db")
    stage.update("StatefulSet", "db", image=f"example.test/{settings.PULL_ERROR}")
    assert [each.cause for each in wait(stage, "sts/db", grace=0.5).report.findings] == ["pod-failing"]
    stage.update("StatefulSet", "db", image=objects.IMAGE)
    (finding,) = wait(stage, "sts/db", grace=2).report.findings
    (command,) = finding.problem.commands
    assert finding.cause == "rollout-blocked"
    stage.plane.kubectl(*command.split()[1:])
    assert (bool(wait(stage, "sts/db")), images_of(stage, "db")) == (True, [objects.IMAGE] * 2)


def test_a_statefulset_whose_pod_is_refused_cannot_finish(stage):
    stage.node()
    stage.quota(pods=1)
    stage.add(objects.statefulset, "db", replicas=2)
    waited = wait(stage, "sts/db", grace=0.5)
    assert (waited.outcome, [each.cause for each in waited.report.findings]) == ("stuck", ["create-refused"])


def test_a_selector_typo_that_removes_every_pod_fails(stage):
    stage.node(), stage.node()
    stage.daemon(ready=2, selector={"kubernetes.io/os": "linux"})
    stage.patch("DaemonSet", "agent", {"template": {"spec": {"nodeSelector": {"kubernetes.io/os": "Linux"}}}})
    stage.await_ready("agent", 0)
    waited = wait(stage, "ds/agent", grace=0.5)
    assert (waited.outcome, [each.cause for each in waited.report.findings]) == ("stuck", ["coverage-lost"])


def test_nodes_that_leave_or_join_neither_fail_nor_stall_a_rollout(stage):
    plane = stage.plane
    stage.node()
    leaving = stage.node()
    stage.daemon(ready=2, strategy=objects.rolling("100%"), tolerations=[{"operator": "Exists"}])
    # The new pods stay unready until the test releases them, so the wait is under way as the nodes change.
    held = {"metadata": {"annotations": {settings.READY_AFTER: settings.NEVER}}}
    stage.patch("DaemonSet", "agent", {"template": held})

    def new_pods():
        return [
            pod
            for pod in stage.pods("agent")
            if settings.READY_AFTER in pod["metadata"].get("annotations", {})
        ]

    def change_the_nodes():
        taints = [objects.taint("karpenter.sh/disrupted:NoSchedule")]
        plane.patch("Node", leaving, {"spec": {"taints": taints}})
        plane.annotate("Node", leaving, {settings.DEAD: "true"})
        let_pass()
        joined = stage.node()
        eventually(lambda: sum(bool(pod["spec"].get("nodeName")) for pod in new_pods()), 3)
        for pod in new_pods():
            if pod["spec"]["nodeName"] not in (leaving, joined):
                plane.annotate("Pod", pod["metadata"]["name"], {settings.READY_AFTER: None}, stage.name)

    waited = wait_while(
        stage, "ds/agent", lambda each: each.updated == 2, change_the_nodes, grace=0, timeout=60
    )
    assert (bool(waited), waited.report.findings) == (True, ())
    assert sum(map(is_ready, stage.pods("agent"))) == 1


def test_a_pod_that_no_node_fits_times_out_with_the_schedulers_message(stage):
    stage.node()
    stage.deployment(cpu="64")
    eventually(lambda: stage.unschedulable("web"))
    waited = wait(stage, "deploy/web", timeout=1, grace=0)
    assert (waited.outcome, "Insufficient cpu" in everynode.render(waited)) == ("timed-out", True)


def test_check_reads_several_namespaces_with_rights_in_only_some(stage):
    plane, prefix = stage.plane, stage.name[-30:].strip("-")
    second, forbidden = Stage(plane, f"{prefix}-second"), Stage(plane, f"{prefix}-forbidden")
    plane.kubectl("create", "serviceaccount", "reader", "-n", stage.name)
    for each in (stage, second, forbidden):
        each.node()
        each.deployment(ready=1)
    for each in (stage, second):
        plane.kubectl(
            *("create", "role", "read", "-n", each.name, "--verb=list"), "--resource=pods,deploy,rs,ds,sts"
        )
        account = f"--serviceaccount={stage.name}:reader"
        plane.kubectl("create", "rolebinding", "read", "-n", each.name, "--role=read", account)
    kubeconfig = plane.service_account_kubeconfig(stage.name, "reader")

    def verdicts(*stages):
        report = everynode.check(namespace=[each.name for each in stages], kubeconfig=kubeconfig)
        return {each.namespace: each.verdict for each in report.workloads}

    assert verdicts(stage, second) == {stage.name: "healthy", second.name: "healthy"}
    with pytest.raises(everynode.CannotRun, match=f"cannot list .* in the namespace .{forbidden.name}"):
        verdicts(stage, forbidden)


def test_a_status_is_not_believed_while_its_controller_is_down(stage):
    node = stage.node()
    stage.daemon(ready=1)
    stage.deployment(ready=1)
    stage.settle("DaemonSet", "agent")
    eventually(lambda: wait(stage, "deploy/web", timeout=0))
    stage.plane.control.stop("kube-controller-manager")
    try:
        stage.plane.annotate("Node", node, {settings.DEAD: "true"})
        stage.await_ready("agent", 0)
        report = everynode.check(namespace=stage.name, kubeconfig=stage.plane.kubeconfig)
        assert stage.plane.status("DaemonSet", "agent", stage.name)["numberAvailable"] == 1
        assert {each.cause for each in report.findings if each.name == "agent"} == {
            "node-unusable",
            "stale-status",
        }
        assert not wait(stage, "ds/agent", timeout=0)

        stage.plane.annotate("Node", node, {settings.DEAD: None})
        stage.await_ready("agent", 1)
        eventually(lambda: wait(stage, "ds/agent", timeout=0))
        stage.patch("DaemonSet", "agent", {"updateStrategy": objects.rolling(2)})
        (unobserved,) = wait(stage, "ds/agent", timeout=0).report.workloads
        assert (unobserved.rolled_out, unobserved.waiting_for) == (
            False,
            "its controller to see generation 2",
        )
    finally:
        stage.plane.run_stock(*WORKLOAD_CONTROLLERS, lifted=True)
