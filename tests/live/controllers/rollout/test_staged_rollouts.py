"""Staged rollouts under the chart's roles, beside the stock DaemonSet controller and beside ours."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

import everynode
from everynode.controllers.rollout.core import policy
from everynode.model.rollouts import RECONCILING, ROLLOUT_HALTED, ROLLOUT_NOT_ENFORCED, SOAK, WAVES
from everynode.sandbox import settings
from tests.live.controllers.rollout.agent import GOOD, NEW, Agent, image_of, next_second, node_of
from tests.support import chart, objects
from tests.support.argocd import health_of
from tests.support.plane import Refused, condition, eventually, is_ready, stays
from tests.support.processes import metric, metrics

STOCK_CONTROLLER = f"system:serviceaccount:{policy.CONTROLLER_NAMESPACE}:{policy.CONTROLLER_ACCOUNT}"

on_both = pytest.mark.parametrize("release", ["stock", "ours"], indirect=True)
beside_stock = pytest.mark.parametrize("release", ["stock"], indirect=True)


@pytest.fixture(scope="module")
def stock_release(start_plane):
    """One policy lasts for the whole module. See "Reinstalling" in docs/rollouts.md."""
    plane = start_plane(stock=["daemonset"], scheduler=True)
    return chart.install(plane, {"components": ["rollout"], "rollout": {"autoUndo": True}})


@pytest.fixture(scope="module")
def ours_release(start_plane):
    values = {"components": ["daemonset", "rollout"], "rollout": {"autoUndo": True}}
    return chart.install(start_plane(scheduler=True), values)


@pytest.fixture
def release(request):
    return request.getfixturevalue(f"{request.param}_release")


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def run(release, runs):
    """The process that a plane's tests share. It is started again only if a test has killed it."""
    if release.plane not in runs or runs[release.plane].returncode is not None:
        runs[release.plane] = start(release)
    return runs[release.plane]


@pytest.fixture
def plane(release, run):
    with release.plane.one_test() as plane:
        yield plane
        assert [write for write in plane.writes(release.user) if write.code == 403] == []


def start(release, auto_undo=False):
    arguments = [word for word in release.arguments if auto_undo or word != "--rollout-auto-undo"]
    return release.plane.everynode(*arguments, kubeconfig=release.kubeconfig)


def is_stock(release):
    return any(each["kind"] == "ValidatingAdmissionPolicy" for each in release.manifests)


def findings(plane):
    return everynode.check(namespace=plane.namespace, kubeconfig=plane.kubeconfig).findings


def run_the_remedy_for_the_halt(plane):
    (halt,) = (each for each in findings(plane) if each.cause == "rollout-halted")
    ((program, *arguments),) = map(shlex.split, halt.problem.commands)
    assert program == "everynode"
    return plane.cli(*arguments)


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def fewest_ready_nodes(history):
    return min(
        len({node_of(pod) for pod in pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]})
        for pods in list(history.states())[history.listed :]
    )


def surging_nodes(pods):
    nodes = [node_of(pod) for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    return len(nodes) - len(set(nodes))


def unready_new_pods(pods):
    return sum(image_of(pod) == NEW and not is_ready(pod) for pod in pods)


def policy_denies(plane, pod):
    options = {"dryRun": ["All"], "gracePeriodSeconds": policy.PROBE_GRACE_PERIOD}
    try:
        plane.request("DELETE", plane.path("Pod", pod["metadata"]["name"]), options)
    except Refused as refusal:
        return policy.DENIAL in refusal.message
    return False


def record_pods(plane):
    history = plane.record("Pod")
    history.listed = len(history.current())
    return history


@on_both
def test_a_good_release_goes_out_in_waves_and_opting_in_or_out_restarts_nothing(plane):
    agent = Agent(plane, nodes=8, strategy=objects.rolling(2))
    before = agent.uids()
    agent.opt_in("2,50%", soak="2s")
    assert agent.uids() == before

    with record_pods(plane) as history:
        agent.update()
        plane.kubectl("rollout", "status", "ds/agent", "--timeout=90s")
        assert agent.nodes_with(NEW) == agent.all
        agent.finishes()
    pods = sorted(agent.pods(), key=lambda pod: pod["metadata"]["creationTimestamp"])
    assert {node_of(pod) for pod in pods[:2]} == {"n0", "n7"}
    for wave_end in (2, 4):
        ready = max(seconds(condition(pod, "Ready")["lastTransitionTime"]) for pod in pods[:wave_end])
        assert seconds(pods[wave_end]["metadata"]["creationTimestamp"]) >= ready + 2
    assert fewest_ready_nodes(history) >= 6
    assert len({change.object["metadata"]["uid"] for change in history.changes}) == 16
    eventually(lambda: plane.events("agent", "RolloutComplete"))

    before = agent.uids()
    agent.opt_out()
    eventually(agent.state, None)
    stays(agent.uids, before, seconds=0.3)


@on_both
def test_a_late_crash_halts_through_an_outage_and_a_rollback_waits_for_no_soak(plane, release, run):
    agent = Agent(plane).opt_in()
    agent.update()
    canaries = agent.soaks()
    agent.crash_once("n5")
    evidence = agent.halts("PodRestarted")
    assert "on node n5 has restarted: OOMKilled, exit code 137" in evidence
    assert evidence in eventually(lambda: plane.events("agent", ROLLOUT_HALTED))[0]["message"]
    assert metric(run, "everynode_rollout_halted", daemonset="agent", reason="PodRestarted") == 1

    # The evidence goes, and the soak is shortened, so only the stored halt can hold the release now.
    run.kill()
    plane.delete("Pod", next(pod for pod in agent.pods() if node_of(pod) == "n5")["metadata"]["name"])
    plane.forget_writes()
    plane.annotate("DaemonSet", "agent", {SOAK: "0s"})
    if is_stock(release):
        agent.runs(NEW, canaries)
        eventually(lambda: any(write.code == 403 for write in plane.writes(STOCK_CONTROLLER)))
    again = start(release)
    eventually(lambda: metric(again, "everynode_rollout_halted"), 1)
    stays(lambda: agent.nodes_with(NEW) <= canaries, seconds=0.5)

    plane.annotate("DaemonSet", "agent", {SOAK: "1h"})
    plane.kubectl("rollout", "undo", "ds/agent")
    agent.finishes(GOOD)
    assert not agent.condition(ROLLOUT_HALTED)


@on_both
def test_dead_and_vanished_nodes_are_no_evidence_but_a_canary_that_dies_is(plane, release, run):
    agent = Agent(plane).opt_in()
    plane.annotate("Node", "n0", {settings.DEAD: "true"})
    agent.runs(GOOD, agent.all - {"n0"})
    agent.update()
    assert agent.soaks() == {"n1", "n5"}

    next_second()
    plane.delete("Node", "n1")
    eventually(lambda: agent.nodes_with(NEW) - {"n1"}, {"n2", "n5"})
    plane.add_nodes([objects.node("joiner", labels={"agent": "yes"})])
    eventually(lambda: "joiner" in agent.nodes_with(NEW if is_stock(release) else GOOD))
    if is_stock(release):
        eventually(lambda: "1 new node(s) got this revision" in agent.condition(RECONCILING)["message"])
        assert metric(run, "everynode_rollout_new_nodes") == 1
    assert not agent.condition(ROLLOUT_HALTED)

    plane.annotate("Node", "n2", {settings.DEAD: "true"})
    assert agent.halts("NodeNotReady") == "node n2 stopped being Ready after its update"


@beside_stock
def test_workloads_that_stop_being_ready_on_a_canary_halt_the_rollout(plane):
    agent = Agent(plane).opt_in()
    plane.create(objects.pod("web", nodeName="n5"))
    eventually(lambda: is_ready(plane.get("Pod", "web")))
    next_second()
    agent.update()
    assert "n5" in agent.soaks()
    plane.annotate("Pod", "web", {settings.READY_AFTER: settings.NEVER})
    assert agent.halts("WorkloadsNotReady").endswith(f"{plane.namespace}/web")


@beside_stock
def test_a_pod_stays_until_its_successor_fits(plane):
    agent = Agent(plane, nodes=3, cpu="100m").opt_in("1", soak="0s")
    plane.create(objects.pod("large", cpu="1800m", nodeName="n0"))
    eventually(lambda: is_ready(plane.get("Pod", "large")))
    agent.update(containers=[objects.container(image=NEW, cpu="300m")])
    eventually(
        lambda: "waiting for room for the new pod on 1 node(s)" in agent.condition(RECONCILING)["message"]
    )
    agent.runs(NEW, {"n1", "n2"})
    agent.runs(GOOD, {"n0"})
    plane.delete("Pod", "large", grace=0)
    agent.finishes()


@on_both
def test_a_surge_stays_within_each_wave_and_leaves_no_node_without_a_pod(plane, release):
    # Pods take a moment to start, so that their readiness does not fall inside the syncs that created them.
    slow, strategy = {settings.READY_AFTER: "700ms"}, objects.rolling(0, max_surge=2)
    agent = Agent(plane, nodes=8, strategy=strategy, pod_annotations=slow).opt_in("2,5")
    with record_pods(plane) as history:
        agent.update()
        eventually(lambda: len(agent.soaks(wave=1)) >= 2)
        first = len(agent.nodes_with(NEW))
        agent.request("promote")
        second = len(agent.soaks(wave=2))
        agent.request("promote")
        agent.finishes()
    assert fewest_ready_nodes(history) == 8
    assert max(map(unready_new_pods, history.states())) in (1, 2)
    # The stock controller lists the pods twice in a pass. If a new pod becomes Ready in between, it surges on
    # another node before the old pod has gone, with or without everynode. Only then may a wave be too large.
    early = max(0, max(map(surging_nodes, history.states())) - 2)
    if is_stock(release):
        # It surges on two nodes at a time, so it may have to stop one short.
        assert first <= 2 + early and 4 <= second <= 5 + early
    else:
        assert (early, first, second) == (0, 2, 5)


@on_both
def test_a_change_that_leaves_no_node_halts_and_once_promoted_is_staged(plane):
    agent = Agent(plane).opt_in()
    plane.patch("Node", "n3", {"metadata": {"labels": {"agent": None}}})
    agent.runs(GOOD, agent.all - {"n3"})

    before = agent.uids()
    agent.update(GOOD, nodeSelector={"agent": "Yes"})
    assert "on no node, and 5 run it now" in agent.halts("CoverageLost")
    stays(agent.uids, before, seconds=0.3)
    agent.request("promote")
    agent.soaks()
    assert agent.nodes_with(GOOD) == {"n1", "n2", "n4"}
    assert "Waiting" in plane.kubectl("rollout", "status", "ds/agent", "--watch=false").stdout
    agent.request("promote")
    agent.finishes(GOOD, set())
    plane.kubectl("rollout", "status", "ds/agent", "--timeout=120s")


@on_both
def test_a_failed_release_can_be_rolled_back_automatically_but_only_once(plane, release, run):
    run.kill()
    start(release, auto_undo=True)
    agent, broken = Agent(plane).opt_in(), f"example.test/{settings.CRASH_LOOP}"
    agent.update(broken)
    assert "CrashLoopBackOff" in agent.halts("RolledBack")
    agent.finishes(GOOD)
    assert "CrashLoopBackOff" in run_the_remedy_for_the_halt(plane).stdout
    before = agent.uids()
    agent.update(broken)
    agent.halts("FailedBefore")
    stays(agent.uids, before, seconds=0.3)


@on_both
def test_a_bad_annotation_halts_the_update_and_opting_out_hands_it_back(plane):
    agent = Agent(plane, nodes=3).opt_in("two")
    assert (
        "'two' is not a rising list"
        in eventually(lambda: plane.events("agent", "InvalidAnnotation"))[0]["message"]
    )
    agent.update()
    assert WAVES in agent.halts("InvalidAnnotation")
    stays(lambda: agent.nodes_with(NEW), set(), seconds=0.3)
    agent.opt_in("1")
    assert agent.soaks() == {"n0"}

    agent.opt_out()
    agent.finishes()
    eventually(agent.state, None)


@beside_stock
def test_outside_the_chart_it_creates_its_policy_and_cleanup_hands_a_halted_rollout_back(plane, run):
    run.kill()
    run = plane.everynode("--components=rollout", "--release=solo")
    agent = Agent(plane, nodes=3).opt_in("1")
    agent.update()
    agent.crash_once(*agent.soaks())
    agent.halts("PodRestarted")
    run.kill()
    halted = agent.state()
    plane.cli("cleanup", "--keep-rollouts", check=True)
    assert (agent.state(), agent.condition(ROLLOUT_HALTED)["status"]) == (halted, "True")
    assert f"release {plane.namespace}/agent" in plane.cli("cleanup", check=True).stdout
    agent.finishes()
    assert (agent.state(), agent.condition(ROLLOUT_HALTED)) == (None, {})


@beside_stock
def test_a_policy_that_is_not_enforced_is_reported(plane, run):
    agent, binding = Agent(plane, nodes=2).opt_in(), ("ValidatingAdmissionPolicyBinding", "everynode-rollout")
    plane.patch(*binding, {"spec": {"validationActions": ["Warn"]}})
    try:
        eventually(lambda: not policy_denies(plane, agent.pods()[0]))
        plane.patch("DaemonSet", "agent", {"spec": {"revisionHistoryLimit": 5}})
        assert "does not enforce" in eventually(lambda: agent.condition(ROLLOUT_NOT_ENFORCED))["message"]
        eventually(lambda: plane.events("agent", ROLLOUT_NOT_ENFORCED))
        assert 'everynode_rollout_enforced{daemonset="agent"' in metrics(run)
        assert metric(run, "everynode_rollout_enforced") == 0
    finally:
        plane.patch(*binding, {"spec": {"validationActions": ["Deny"]}})
        eventually(lambda: policy_denies(plane, agent.pods()[0]))
    plane.patch("DaemonSet", "agent", {"spec": {"revisionHistoryLimit": 6}})
    eventually(lambda: metric(run, "everynode_rollout_enforced"), 1)


@beside_stock
def test_old_pods_that_something_else_deletes_show_that_the_policy_is_bypassed(plane):
    agent = Agent(plane, nodes=5).opt_in("1")
    agent.update()
    agent.soaks()
    assert not agent.condition(ROLLOUT_NOT_ENFORCED)
    for pod in agent.pods(GOOD)[:3]:
        plane.delete("Pod", pod["metadata"]["name"])
    assert "is deleting old pods" in eventually(lambda: agent.condition(ROLLOUT_NOT_ENFORCED))["message"]


@pytest.mark.parametrize("release", ["ours"], indirect=True)
def test_a_cluster_without_the_stock_controllers_account_is_reported(plane, run):
    run.kill()
    plane.everynode("--components=rollout")
    plane.create(objects.daemonset("agent"))
    plane.annotate("DaemonSet", "agent", {WAVES: "1"})
    assert "another identity" in eventually(lambda: plane.events("agent", ROLLOUT_NOT_ENFORCED))[0]["message"]


@beside_stock
def test_no_tool_passes_before_the_last_wave(plane, tmp_path):
    def helm_upgrade(daemonset):
        (tmp_path / "templates").mkdir(exist_ok=True)
        (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: agent, version: 1.0.0}")
        daemonset["metadata"] |= {"namespace": plane.namespace, "annotations": {WAVES: "1", SOAK: "1h"}}
        (tmp_path / "templates" / "agent.yaml").write_text(json.dumps(daemonset))
        return plane.helm("upgrade", "--install", "agent", tmp_path, "--wait", "--timeout=120s")

    agent = Agent(plane, nodes=3, create=helm_upgrade).opt_in("1")
    with ThreadPoolExecutor(4) as threads:
        helm = threads.submit(
            helm_upgrade, objects.daemonset("agent", image=NEW, nodeSelector={"agent": "yes"})
        )
        agent.soaks()
        kubectl = threads.submit(plane.kubectl, "rollout", "status", "ds/agent", "--timeout=120s")
        wait = threads.submit(plane.cli, "wait", "ds/agent", "--settle=0s", "--timeout=120s", check=True)
        status = threads.submit(plane.cli, "rollout", "status", "ds/agent", "--timeout=120s", check=True)
        assert "Wave 1: 1 of 1" in plane.cli("rollout", "status", "ds/agent", "--timeout=0").stdout
        assert health_of(plane.get("DaemonSet", "agent")).startswith("Progressing: ")
        stays(lambda: not any(each.done() for each in (helm, kubectl, wait, status)))
        plane.cli("rollout", "promote", "ds/agent", check=True)
        assert helm.result() and agent.nodes_with(NEW) == agent.all
    assert kubectl.result() and wait.result()
    assert "runs on 3 node(s)" in status.result().stdout


@beside_stock
def test_the_command_that_check_prints_for_a_halt_ends_it(plane):
    agent = Agent(plane, nodes=2)
    agent.opt_in("1").update()
    agent.crash_once(*agent.soaks())
    agent.halts("PodRestarted")
    assert run_the_remedy_for_the_halt(plane).returncode == 0
    agent.finishes(GOOD)
    eventually(lambda: findings(plane), ())


@beside_stock
def test_the_commands_report_and_steer_a_halted_rollout(plane):
    def rollout(action):
        result = plane.cli("rollout", action, "ds/agent")
        return result.returncode, result.stdout + result.stderr

    agent, key = Agent(plane, nodes=3), f"{plane.namespace}/agent"
    assert rollout("pause") == (
        2,
        f"everynode: the rollouts of {key} are not staged: it lacks the annotation {WAVES}\n",
    )
    agent.opt_in("1").update()
    agent.crash_once(*agent.soaks())
    agent.halts("PodRestarted")
    health = health_of(plane.get("DaemonSet", "agent"))
    assert health.startswith("Degraded: ") and "OOMKilled" in health
    waited = plane.cli("wait", "ds/agent", "--grace=1h", "--timeout=1h", "-o", "json")
    assert waited.returncode == 1
    assert "rollout-halted" in waited.stdout and "OOMKilled" in waited.stdout
    for action, status in (("status", 1), ("pause", 0), ("resume", 1)):
        code, output = rollout(action)
        assert (code, "OOMKilled" in output) == (status, True), output
    assert rollout("resume")[0] == 0
    assert agent.soaks() == {"n0"}
    assert rollout("undo")[0] == 0
    agent.finishes(GOOD)
