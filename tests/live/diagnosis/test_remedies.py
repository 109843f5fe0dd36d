"""Faults on a real API server: each remedy's command is run as printed, and the fault must then go."""

import json
import re
import shlex
import time

import pytest
import yaml

import everynode
from everynode.files.kubectl_lists import kubectl_list
from everynode.files.parallel_decoding import parsed_items
from everynode.model.times import format_instant
from everynode.placement.evictability import EvictionBlocker
from everynode.sandbox import settings
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.live.diagnosis.stage import POOL, Stage, let_pass
from tests.support import objects
from tests.support.plane import condition, eventually, is_ready
from tests.support.processes import metric

ALL_AT_ONCE = objects.rolling("100%")


@pytest.fixture(scope="module")
def cluster(start_plane):
    return start_plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, lifted=True)


@pytest.fixture(scope="module")
def status(cluster):
    """The `status` component alone, without the guard."""
    return cluster.everynode("--components", "status", "--missing-after", "1s")


def report_on(stage):
    return everynode.check(namespace=stage.name, kubeconfig=stage.plane.kubeconfig)


def await_finding(stage, cause):
    return eventually(lambda: [each for each in report_on(stage).findings if each.cause == cause])[0]


def paste(stage, finding, *more):
    (command,) = finding.problem.commands
    return run(stage, command, *more)


def run(stage, command, *more, **options):
    program, *arguments = shlex.split(command)
    return {"kubectl": stage.plane.kubectl, "everynode": stage.plane.cli}[program](
        *arguments, *more, **options
    )


def await_health(stage):
    eventually(
        lambda: {(each.verdict, each.findings) for each in report_on(stage).workloads}, {("healthy", ())}
    )


def missing_reason(stage):
    return condition(stage.plane.get("DaemonSet", "agent", stage.name), "DaemonsMissing").get("reason")


def change_template(stage, **spec):
    stage.patch("DaemonSet", "agent", {"template": {"spec": spec}})


def test_a_selector_typo_fails_everywhere_until_it_is_rolled_back(cluster, status):
    stage = Stage(cluster, "typo")
    stage.node(), stage.node()
    stage.daemon(ready=2)
    change_template(stage, nodeSelector={"kubernetes.io/os": "Linux"})
    eventually(lambda: stage.pods("agent"), [])

    def missing():
        return metric(status, "everynode_missing_daemons", namespace=stage.name, cause="coverage-lost")

    finding = await_finding(stage, "coverage-lost")
    waited = everynode.wait("ds/agent", namespace=stage.name, grace=0, kubeconfig=cluster.kubeconfig)
    assert waited.outcome == "stuck"
    eventually(missing, 2)
    eventually(lambda: missing_reason(stage), "CoverageLost")
    eventually(lambda: metric(status, "everynode_missing_daemon_node_seconds_total", namespace=stage.name))
    dry_run = cluster.everynode("--components", "daemonset", "--dry-run")
    eventually(lambda: metric(dry_run, "everynode_missing_daemons", cause="coverage-lost"), 2)

    paste(stage, finding)
    await_health(stage)
    eventually(lambda: (bool(missing()), missing_reason(stage)), (False, None))


def test_a_crash_loop_is_reported_while_the_pod_is_ready(cluster, status):
    stage = Stage(cluster, "flapping")
    stage.node()
    stage.daemon(ready=1)
    (pod,) = stage.pods("agent")
    (running,) = pod["status"]["containerStatuses"]
    times = {"startedAt": format_instant(time.time() - 20), "finishedAt": format_instant(time.time() - 10)}
    running |= {
        "restartCount": 2,
        "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137, **times}},
    }
    cluster.patch(
        "Pod", pod["metadata"]["name"], {"status": {"containerStatuses": [running]}}, stage.name, "status"
    )

    finding = await_finding(stage, "pod-failing")
    assert "OOMKilled" in finding.message
    waited = everynode.wait("ds/agent", namespace=stage.name, grace=0, kubeconfig=cluster.kubeconfig)
    assert waited.outcome == "stuck"
    eventually(lambda: missing_reason(stage), "PodFailing")
    assert all(map(is_ready, stage.pods("agent")))

    # No kubelet serves logs here. Once the pod is gone, kubectl gets as far as asking for it by name.
    name = pod["metadata"]["name"]
    cluster.delete("Pod", name, stage.name, grace=0)
    (command,) = finding.problem.commands
    assert command.startswith("kubectl logs")
    assert f'pods "{name}" not found' in run(stage, command, check=False).stderr


def test_a_slow_pod_is_waited_for_until_the_timeout_and_its_warning_is_quoted(cluster):
    stage = Stage(cluster, "slow")
    stage.node()
    stage.daemon(image=f"example.test/{settings.NEVER_READY}")
    (pod,) = eventually(
        lambda: [each for each in stage.pods("agent") if each["status"]["phase"] == "Running"]
    )
    about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("namespace", "name", "uid")}}
    body = {"involvedObject": about, "type": "Warning", "reason": "Unhealthy", "message": "probe refused"}
    cluster.create(objects.manifest("v1", "Event", "unhealthy", stage.name, **body))
    waited = everynode.wait(
        "ds/agent", namespace=stage.name, timeout=1, grace=0, kubeconfig=cluster.kubeconfig
    )
    assert waited.outcome == "timed-out"
    assert "Unhealthy: probe refused" in waited.report.workloads[0].waiting_for


def container(**fields):
    return {"containers": [{"name": "main", **fields}]}


BAD_UPDATES = {
    "pod-failing": container(image=f"example.test/{settings.PULL_ERROR}"),
    "node-too-small": container(resources={"requests": {"cpu": "2100m"}}),
    "added-later": container(resources={"requests": {"cpu": "1500m"}}),
    "expected-but-excluded": {"nodeSelector": {"tier": "first"}},
    "create-refused": {"priorityClassName": "mistyped"},
    "port-clash": container(ports=[{"containerPort": 8080, "hostPort": 8080}]),
}


@pytest.mark.parametrize("cause", BAD_UPDATES)
def test_the_rollback_cures_a_bad_update_of_a_daemonset(cluster, cause):
    stage = Stage(cluster, cause)
    stage.node({"tier": "first"}), stage.node()
    stage.daemon(cpu="150m", strategy=ALL_AT_ONCE, ready=2)
    stage.deployment(cpu="1", host_port=8080, replicas=2, ready=2)
    cluster.annotate("DaemonSet", "agent", {"everynode.io/expect-nodes": f"{POOL}={stage.name}"}, stage.name)
    let_pass()
    change_template(stage, **BAD_UPDATES[cause])
    finding = await_finding(stage, cause)
    assert finding.problem.commands[0].startswith("kubectl rollout undo daemonset/agent")
    paste(stage, finding)
    await_health(stage)


def test_the_printed_toleration_lets_the_daemon_onto_a_barred_node(cluster):
    stage = Stage(cluster, "barred")
    stage.node(), stage.node(taints=["example.test/gpu=true:NoSchedule"])
    stage.daemon(ready=1, tolerations=[{"key": "example.test/gpu", "value": "yes"}])
    (toleration,) = re.findall(r"\{.*\}", await_finding(stage, "barred-by-taint").remedy)
    change_template(stage, tolerations=[yaml.safe_load(toleration)])
    stage.await_ready("agent", 2)
    await_health(stage)


def test_the_rollback_cures_a_deployment_that_missed_its_deadline_after_two_bad_updates(cluster):
    stage = Stage(cluster, "deadline")
    stage.node()
    stage.deployment(ready=1, fields={"progressDeadlineSeconds": 2})
    stage.update("Deployment", "web", image=f"example.test/{settings.NEVER_READY}")
    eventually(lambda: len(stage.pods("web")), 2)
    stage.update("Deployment", "web", image=f"example.test/{settings.PULL_ERROR}")
    stage.failing("web")
    paste(stage, await_finding(stage, "deadline-exceeded"))
    await_health(stage)


def test_fix_respects_a_budget_and_cures_a_full_node_once_the_budget_allows(cluster):
    stage = Stage(cluster, "full")
    full = stage.node()
    stage.deployment(cpu="950m", replicas=2, ready=2, volumes=[{"name": "cache", "emptyDir": {}}])
    stage.node()
    spec = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}}
    cluster.create(objects.manifest("policy/v1", "PodDisruptionBudget", "web", stage.name, spec=spec))
    let_pass()
    stage.daemon(cpu="200m", ready=1)
    finding = await_finding(stage, "added-later")
    assert (finding.node, finding.problem.commands) == (
        full,
        (f"everynode fix ds/agent -n {stage.name} --evict-local-storage",),
    )

    before = {pod["metadata"]["uid"] for pod in stage.pods("web")}
    assert paste(stage, finding, "--yes", "--timeout", "2s").returncode == 1
    assert {pod["metadata"]["uid"] for pod in stage.pods("web")} == before
    assert not cluster.get("Node", full)["spec"].get("unschedulable")

    cluster.patch("PodDisruptionBudget", "web", {"spec": {"maxUnavailable": 1}}, stage.name)
    eventually(lambda: cluster.status("PodDisruptionBudget", "web", stage.name)["disruptionsAllowed"], 1)
    assert paste(stage, finding, "--yes").returncode == 0
    await_health(stage)
    assert not cluster.get("Node", full)["spec"].get("unschedulable")


def test_fix_evicts_an_unready_pod_whose_budget_always_allows_that(cluster):
    stage = Stage(cluster, "unready")
    stage.node()
    stage.deployment(cpu="1900m", image=f"example.test/{settings.NEVER_READY}")
    eventually(lambda: [each["status"]["phase"] for each in stage.pods("web")], ["Running"])
    stage.node(cpu="4")
    spec = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}}
    spec["unhealthyPodEvictionPolicy"] = "AlwaysAllow"
    cluster.create(objects.manifest("policy/v1", "PodDisruptionBudget", "web", stage.name, spec=spec))
    let_pass()
    stage.daemon(cpu="200m", ready=1)
    assert paste(stage, await_finding(stage, "added-later"), "--yes").returncode == 0
    stage.await_ready("agent", 2)


def test_fix_cures_a_node_that_jobs_have_filled(cluster):
    stage = Stage(cluster, "jobs")
    stage.node()
    pod_spec = objects.pod_spec(cpu="950m", restartPolicy="Never", nodeSelector={POOL: stage.name})
    template = {"metadata": {"labels": {"app": "batch"}}, "spec": pod_spec}
    # A simulated pod succeeds when it is evicted, so the Job needs more completions to replace it.
    spec = {"parallelism": 2, "completions": 9, "template": template}
    cluster.create(objects.manifest("batch/v1", "Job", "batch", stage.name, spec=spec))
    stage.await_ready("batch", 2)
    stage.node()
    let_pass()
    stage.daemon(cpu="200m", ready=1)
    finding = await_finding(stage, "added-later")
    assert finding.problem.commands[0].endswith(" --evict-jobs")
    assert paste(stage, finding, "--yes").returncode == 0
    await_health(stage)
    stage.await_ready("batch", 2)


def test_fix_makes_room_for_large_growth_that_is_intended(cluster):
    stage = Stage(cluster, "growth")
    stage.node()
    stage.daemon(cpu="150m", strategy=ALL_AT_ONCE, ready=1)
    stage.deployment(cpu="1", ready=1)
    stage.node(cpu="4")
    stage.await_ready("agent", 2)
    let_pass()
    change_template(stage, **BAD_UPDATES["added-later"])
    stage.starved("agent", 1)
    (command,) = re.findall(
        r"`(everynode fix .*? --allow-growth)`", await_finding(stage, "added-later").remedy
    )
    assert run(stage, command, "--yes").returncode == 0
    await_health(stage)


def test_the_dry_run_says_why_the_pods_in_the_way_may_not_be_evicted(cluster):
    stage = Stage(cluster, "bare")
    stage.node()
    stage.add(objects.pod, "bare", cpu="1900m", labels={"app": "bare"})
    stage.await_ready("bare", 1)
    let_pass()
    stage.daemon(cpu="200m")
    stage.starved("agent", 1)
    finding = await_finding(stage, "added-later")
    assert finding.problem.commands[0].endswith(" --dry-run")
    shown = paste(stage, finding)
    assert shown.returncode == 1
    assert f"{stage.name}/bare {EvictionBlocker.OWNERLESS.value}" in " ".join(shown.stdout.split())


def test_the_commands_that_only_look_show_the_pod_that_fails(cluster):
    stage = Stage(cluster, "look")
    stage.node()
    stage.daemon(image=f"example.test/{settings.PULL_ERROR}")
    (pod,) = stage.failing("agent")
    await_finding(stage, "pod-failing")
    printed = everynode.render(report_on(stage))
    commands = re.findall(r"^ +((?:kubectl|everynode) .*)$", printed, re.MULTILINE)
    assert [command.split()[1] for command in commands] == ["describe", "explain"]
    for command in commands:
        assert pod["metadata"]["name"] in run(stage, command).stdout


def test_the_command_for_a_pod_that_was_never_created_shows_what_the_dump_left_out(cluster, tmp_path):
    stage = Stage(cluster, "uncreated")
    stage.node(), stage.node()
    stage.quota(pods=1)
    stage.daemon(ready=1)
    stage.await_refusal()
    dump = tmp_path / "dump.json"
    listed = json.loads(run(stage, f"kubectl get nodes,daemonsets,pods -n {stage.name} -o json").stdout)
    # The `status` component of an earlier test may have written the refusal into a condition by now.
    (daemonset,) = (each for each in listed["items"] if each["kind"] == "DaemonSet")
    daemonset["status"].pop("conditions", None)
    dump.write_text(json.dumps(listed))
    report = everynode.check(dump, namespace=stage.name, now=time.time() + 3600)
    (finding,) = (each for each in report.findings if each.cause == "unknown")
    assert "FailedCreate" in paste(stage, finding).stdout


def test_the_dump_that_a_remedy_asks_for_lets_check_judge(cluster, tmp_path):
    stage = Stage(cluster, "partial")
    stage.node()
    stage.daemon(ready=1)
    stage.settle("DaemonSet", "agent")
    partial, rest = tmp_path / "partial.json", tmp_path / "rest.json"
    partial.write_text(run(stage, "kubectl get daemonsets -A -o json").stdout)
    (finding,) = everynode.check(partial, namespace=stage.name).findings
    (command,) = re.findall(r"`(kubectl .*?)`", finding.remedy)
    rest.write_text(run(stage, command).stdout)
    assert everynode.check([partial, rest], namespace=stage.name).ok
    in_pieces = parsed_items(kubectl_list(str(rest)), decode_pods=True)
    assert list(in_pieces), "what kubectl really writes is read in pieces"
