"""A pod is judged by its restarts, its events and its probes, not only by whether it is Ready."""

import pytest

import everynode
from everynode.model.nodes import NODE
from tests.support import objects
from tests.support.views import T0, daemon_pod, stored
from tests.unit.diagnosis import test_deployments as web
from tests.unit.diagnosis.clusters import (
    NOW,
    bound,
    daemon,
    logs_in,
    node,
    pending,
    report_on,
    revision,
    said,
    write_dump,
)
from tests.unit.diagnosis.histories import (
    creating,
    ended,
    restarted,
    unready,
    up,
    waiting,
    warning,
    with_container,
    with_containers,
)

LOGS, WELL = daemon(), daemon(counts=(1, 1, 1))
LIMITED = with_container(WELL, resources={"requests": {"cpu": "200m"}, "limits": {"memory": "32Mi"}})
PROBED = with_container(LOGS, startupProbe={"initialDelaySeconds": 60, "failureThreshold": 60})
WITH_INIT = daemon(initContainers=[objects.container("install")])
INITIALIZED = daemon(counts=(1, 1, 1), initContainers=[objects.container("install")])
STUCK, YOUNG = creating(LOGS, 100), creating(LOGS, NOW - 20)
REJECTION = "Pod was rejected: Node didn't have enough resource: cpu"


def initializing(at):
    return unready(WITH_INIT, at, waiting("PodInitializing"), init=[up(at, name="install")], phase="Pending")


def after_a_flaky_init_container():
    pod = bound(INITIALIZED, at=NOW - 20)
    install = up(NOW - 20, 3, 1, name="install") | {"state": {"terminated": {"reason": "Completed"}}}
    return {**pod, "status": with_containers(pod["status"], up(NOW - 20), init=[install])}


# Each case gives the objects, the outcome, and words that the report must have.
CASES = {
    "up for 3 s between OOM kills": (
        [LIMITED, restarted(LIMITED, NOW - 3, 212, 40, "OOMKilled")],
        *("fails", "ended with OOMKilled (exit code 137), and its memory limit is 32Mi"),
    ),
    "two quick crashes": ([WELL, restarted(WELL, NOW - 1, 2, 8)], "fails", "Error (exit code 1)"),
    "it exits cleanly, at once": ([WELL, restarted(WELL, NOW, 3, 0, "Completed")], "fails", "exit code 0"),
    "frequent restarts without a last state": (
        [WELL, restarted(WELL, NOW - 300, 9, None)],
        "fails",
        "9 times",
    ),
    "two crashes without a last state": (
        [WELL, restarted(WELL, NOW, 2, None, at=NOW - 60)],
        "fails",
        "2 times",
    ),
    "two restarts in a day": ([WELL, restarted(WELL, NOW, 2, None, at=-86400)], "healthy", ""),
    "one crash": ([WELL, restarted(WELL, NOW - 1, 1, 8)], "healthy", ""),
    "it crashed at first, and has stayed up": ([WELL, restarted(WELL, NOW - 130, 3, 2)], "healthy", ""),
    "many restarts, long ago": ([WELL, restarted(WELL, NOW - 700, 212, 40)], "healthy", ""),
    "a restart after a long run": ([WELL, restarted(WELL, NOW - 3, 2, 900)], "healthy", ""),
    "an init container crashed, and finished": ([INITIALIZED, after_a_flaky_init_container()], "healthy", ""),
    "within its startup probe": (
        [PROBED, unready(PROBED, NOW - 600, up(NOW - 600))],
        "starts",
        "allow it 11m",
    ),
    "past its startup probe": ([PROBED, unready(PROBED, NOW - 700, up(NOW - 700))], "slow", "not Ready"),
    "an init container of 170 s": (
        [WITH_INIT, initializing(NOW - 170)],
        "starts",
        "install has not finished",
    ),
    "an init container of 15 minutes": ([WITH_INIT, initializing(100)], "slow", "install has not finished"),
    "its image took long, and it has just started": ([LOGS, unready(LOGS, 100, up(NOW - 5))], "starts", ""),
    "its readiness probe fails": (
        [LOGS, pod := unready(LOGS, 100, up(100)), warning(pod, "Unhealthy", "refused", NOW, 90)],
        *("slow", "Unhealthy (90 times): refused"),
    ),
    "no address is left": (
        [LOGS, STUCK, warning(STUCK, "FailedCreatePodSandBox", "no IP address", NOW - 5, 60)],
        *("fails", "FailedCreatePodSandBox (60 times): no IP address"),
    ),
    "a mount has only just begun to fail": (
        [LOGS, YOUNG, warning(YOUNG, "FailedMount", "cache sync", NOW, 5)],
        *("starts", "FailedMount: cache sync"),
    ),
    "a mount failed long ago": (
        [LOGS, STUCK, warning(STUCK, "FailedMount", "x", 200, 9)],
        "slow",
        "FailedMount",
    ),
    "the event is about an earlier pod": (
        [LOGS, STUCK, warning(STUCK, "FailedMount", "x", NOW, 9, uid="another")],
        *("slow", ""),
    ),
    "the kubelet rejected it": (
        [LOGS, daemon_pod(LOGS, "n1", status=ended("OutOfcpu", REJECTION))],
        *("fails", "The kubelet rejects the pod"),
    ),
    "the kubelet evicted it": (
        [LOGS, daemon_pod(LOGS, "n1", status=ended("Evicted", "low on ephemeral-storage"))],
        *("fails", "low on ephemeral-storage"),
    ),
}


def outcome_of(workload):
    faults = [each.problem for each in workload.findings if each.cause != "stale-status"]
    assert {each.cause for each in faults} <= {"pod-failing"}
    assert workload.rolled_out == (workload.verdict == "healthy")
    if faults:
        return "fails" if faults[0].fatal else "slow"
    return {"healthy": "healthy", "progressing": "starts"}[workload.verdict]


@pytest.mark.parametrize(("manifests", "outcome", "words"), CASES.values(), ids=CASES)
def test_a_daemon_pod(manifests, outcome, words):
    report = report_on(node(), *manifests)
    assert outcome_of(logs_in(report)) == outcome
    assert words in said(report)


@pytest.mark.parametrize(("ready_since", "outcome"), [(NOW - 30, "fails"), (NOW - 10, "slow")])
def test_a_network_warning_from_before_the_node_was_ready_is_no_fault(ready_since, outcome):
    event = warning(STUCK, "NetworkNotReady", "cni plugin not initialized", NOW - 20, 22)
    assert outcome_of(logs_in(report_on(node(since=ready_since), LOGS, STUCK, event))) == outcome


def failures(reason, message, *seconds_ago):
    return [
        stored(
            objects.pod(f"failed-{number}", nodeName="n1"),
            T0 + NOW - ago,
            None,
            web.NEW,
            ended(reason, message),
        )
        for number, ago in enumerate(seconds_ago)
    ]


def web_pod(*containers, at, ready, **status):
    pod = web.pod(at=at, ready=ready)
    return {**pod, "status": with_containers(pod["status"], *containers) | status}


MOUNTING = web_pod(waiting("ContainerCreating"), at=NOW - 90, ready=False, phase="Pending")
STARTING = [web.rolling(NOW), web.pod(at=NOW, ready=False)]
DONE = web.web(counts=(1, 1, 1))
OF_A_DEPLOYMENT = {
    "a crash loop that is up": (
        [DONE, web_pod(up(NOW, 4, 5), at=10, ready=True)],
        "fails",
        "keeps restarting",
    ),
    "a volume is absent": (
        [
            web.rolling(NOW - 90),
            MOUNTING,
            warning(MOUNTING, "FailedMount", 'configmap "c" not found', NOW, 8),
        ],
        *("fails", 'configmap "c" not found'),
    ),
    "each pod is rejected": (
        [*STARTING, *failures("OutOfcpu", REJECTION, 1, 2, 3)],
        "fails",
        "3 pods failed",
    ),
    "one pod was rejected": ([*STARTING, *failures("OutOfcpu", REJECTION, 1)], "starts", ""),
    "rejections have ended": (
        [DONE, web.pod(at=NOW), *failures("OutOfcpu", REJECTION, 1, 2, 3)],
        "healthy",
        "",
    ),
    "each pod is evicted in time": (
        [DONE, web.pod(at=NOW - 20), *failures("Evicted", "over its limit", 100, 200, 300)],
        *("fails", "The kubelet evicts the pod"),
    ),
    "old evictions": ([*STARTING, *failures("Evicted", "low on memory", 700, 800, 900)], "starts", ""),
    "nodes shut down": ([*STARTING, *failures("NodeShutdown", "Pod was rejected", 1, 2, 3)], "starts", ""),
    "no node is large enough": ([web.rolling(NOW), web.pod(at=NOW, on="")], "starts", "scheduled: 0/1 nodes"),
}


@pytest.mark.parametrize(("manifests", "outcome", "words"), OF_A_DEPLOYMENT.values(), ids=OF_A_DEPLOYMENT)
def test_the_pods_of_a_deployment(manifests, outcome, words):
    report = report_on(node(), web.NEW, *manifests)
    assert outcome_of(report.workloads[0]) == outcome
    assert words in said(report)


SETTLING = {
    "Ready for 9 s": ([WELL, bound(WELL, at=NOW - 9)], False),
    "Ready for 10 s": ([WELL, bound(WELL, at=NOW - 10)], True),
    "it has not outlived the run that crashed": ([WELL, restarted(WELL, NOW - 50, 1, 50)], False),
    "it has outlived it twice": ([WELL, restarted(WELL, NOW - 100, 1, 50)], True),
    "a Deployment, Ready for 9 s": ([DONE, web.NEW, web.pod(at=NOW - 9)], False),
    "a Deployment, Ready for 10 s": ([DONE, web.NEW, web.pod(at=NOW - 10)], True),
}


@pytest.mark.parametrize(("manifests", "rolled_out"), SETTLING.values(), ids=SETTLING)
def test_a_rollout_is_finished_once_its_pods_have_stayed_up(manifests, rolled_out):
    (workload,) = report_on(node(), *manifests, settle=10).workloads
    assert (workload.rolled_out, "to stay up" in workload.waiting_for) == (rolled_out, not rolled_out)


UPDATED = daemon(generation=2, counts=(2, 2, 1))
HISTORY = revision(UPDATED, 1, 0, image="old"), revision(UPDATED, 2, 900)


def test_an_old_pod_that_crashes_does_not_fail_the_update_that_replaces_it():
    pods = restarted(UPDATED, NOW - 1, 9, 5, current=False), bound(UPDATED, "n2", at=NOW)
    (finding,) = report_on(UPDATED, *HISTORY, node(), node("n2"), *pods).findings
    assert (finding.cause, finding.problem.fatal) == ("pod-failing", False)


@pytest.mark.parametrize(
    ("other_is_current", "command"), [(False, "kubectl rollout undo"), (True, "kubectl logs")]
)
def test_the_remedy_is_the_rollback_only_if_no_new_pod_works(other_is_current, command):
    pods = restarted(UPDATED, NOW - 1, 3, 5, at=900), bound(UPDATED, "n2", current=other_is_current)
    finding = report_on(UPDATED, *HISTORY, node(), node("n2"), *pods).findings[0]
    assert [each.startswith(command) for each in finding.problem.commands] == [True]


def test_the_schedulers_message_is_shown_without_nodes():
    report = report_on(LOGS, pending(LOGS), lacking=[NODE])
    assert (logs_in(report).verdict, "The scheduler says: 0/1 nodes" in said(report)) == ("unknown", True)


def stripped(manifest, *fields):
    metadata = {key: value for key, value in manifest["metadata"].items() if key not in fields}
    return {key: value for key, value in {**manifest, "metadata": metadata}.items() if key not in fields}


@pytest.mark.parametrize(
    ("fields", "lacks"),
    [
        (("status", "creationTimestamp", "managedFields"), "statuses"),
        (("status", "creationTimestamp", "managedFields", "uid"), "statuses"),
        (("status",), "statuses"),
        (("creationTimestamp",), "timestamps"),
    ],
)
def test_a_cleaned_export_is_not_judged(tmp_path, fields, lacks):
    manifests = [stripped(each, *fields) for each in (LOGS, node(), bound(LOGS, at=10, ready=False))]
    report = everynode.check(write_dump(tmp_path, manifests), now=None if "status" in fields else T0 + 20)
    assert (logs_in(report).verdict, report.ok) == ("unknown", False)
    assert f"cannot be judged without {lacks}" in said(report)
