"""Nodes that the desired count hides, and nodes that leave or join."""

import pytest

from tests.support.views import T0, stored
from tests.unit.diagnosis import test_deployments as web
from tests.unit.diagnosis.clusters import (
    NOW,
    bound,
    daemon,
    dead,
    job,
    logs_in,
    node,
    report_on,
    revision,
    said,
    stamp,
)
from tests.unit.diagnosis.histories import annotated

WELL = daemon(counts=(1, 1, 1))
NOWHERE = daemon(counts=(0, 0, 0))
TOLERANT = daemon(counts=(2, 1, 2), tolerations=[{"operator": "Exists"}])
EVERYWHERE = daemon(counts=(2, 2, 2), tolerations=[{"operator": "Exists"}])
NEARLY = daemon(counts=(1, 1, 1), tolerations=[{"key": "a.test/gpu", "value": "present"}])
GPU, DRAINING = "a.test/gpu=true:NoSchedule", "karpenter.sh/disrupted:NoSchedule"
UNREACHABLE = "node.kubernetes.io/unreachable:NoSchedule"
AGENT_NOT_READY = "efs.csi.aws.com/agent-not-ready:NoExecute"
ROLLBACK = "`kubectl rollout undo daemonset/logs -n default --to-revision=1`"
FIRST, TYPO = {"kubernetes.io/hostname": "n1"}, {"kubernetes.io/os": "Linux"}


def beside(daemonset, *more):
    """Return the DaemonSet running on n1, with some more objects."""
    return [daemonset, node(), bound(daemonset), *more]


def expecting(selector="kubernetes.io/os=linux", **options):
    return annotated(daemon(counts=(1, 1, 1), **options), "everynode.io/expect-nodes", selector)


def edited(selector, *times, counts=(0, 0, 0)):
    """Return a DaemonSet that got a node selector at the first time, and a new image at each later one."""
    images = [{"image": f"image-{number}"} for number in range(len(times))]
    logs = daemon(generation=len(times) + 1, counts=counts, nodeSelector=selector, **images[-1])
    later = [revision(logs, n + 2, at, nodeSelector=selector, **images[n]) for n, at in enumerate(times)]
    return [logs, revision(logs, 1, -9000), *later]


def typo_applied_again():
    logs, first, second = edited(TYPO, -9500)
    second["metadata"]["managedFields"] = [{"manager": "kube-controller-manager", "time": stamp(NOW - 60)}]
    return [logs, first, second]


def shut_down(since):
    return node("n2", joined=-9000, ready="Unknown", since=since, taints=[DRAINING, UNREACHABLE])


def cordoned_and_stopped(since):
    stopped = node("n2", joined=-9000, ready="Unknown", since=since, taints=[UNREACHABLE], unschedulable=True)
    return beside(TOLERANT, stopped, bound(TOLERANT, "n2", ready=False))


def kept_on_expected_node(current):
    logs = expecting()
    return beside(logs, revision(logs, 1, 0), node("n2", taints=[GPU]), bound(logs, "n2", current=current))


def without_network():
    manifest = node("n2", ready="False", taints=["node.kubernetes.io/not-ready:NoSchedule"])
    manifest["status"]["conditions"][0]["message"] = "NetworkPluginNotReady: cni plugin not initialized"
    return manifest


NARROWED = edited(FIRST, 900, counts=(1, 1, 1))
BARRED, EXCLUDED = [("n2", "barred-by-taint")], [("n2", "expected-but-excluded")]
LOST, UNUSABLE = [(None, "coverage-lost")], [("n2", "node-unusable")]
# Each case gives the objects, the findings, whether `wait` passes, and words that the report must have.
CASES = {
    "a taint bars a node": (
        beside(WELL, node("n2", taints=[GPU])),
        *([], True, "off 1 node that it selects: a.test/gpu=true:NoSchedule (n2)"),
    ),
    "a toleration nearly matches": (
        beside(NEARLY, node("n2", taints=[GPU])),
        *(BARRED, True, "{key: a.test/gpu, operator: Exists, effect: NoSchedule}"),
    ),
    "another taint would bar it anyway": (
        beside(NEARLY, node("n2", taints=[GPU, "team:NoSchedule"])),
        [],
        True,
        "",
    ),
    "its pod came before the taint": (
        beside(NEARLY, node("n2", taints=[GPU]), bound(NEARLY, "n2")),
        [],
        True,
        "",
    ),
    "that pod keeps crashing": (
        beside(WELL, node("n2", taints=[GPU]), bound(WELL, "n2", waiting="CrashLoopBackOff", restarts=9)),
        *([("n2", "pod-failing")], True, "keeps crashing"),
    ),
    "and it is the only pod": (
        [NOWHERE, node("n2", taints=[GPU]), bound(NOWHERE, "n2", waiting="CrashLoopBackOff", restarts=9)],
        *([("n2", "pod-failing")], True, "keeps crashing"),
    ),
    "an expected node keeps a current pod": (kept_on_expected_node(current=True), [], True, ""),
    "it keeps an old pod, and can get no new one": (
        kept_on_expected_node(current=False),
        EXCLUDED,
        False,
        GPU,
    ),
    "a draining node runs workloads": (
        beside(WELL, node("n2", taints=[DRAINING]), job(on="n2")),
        *(BARRED, True, "{key: karpenter.sh/disrupted, operator: Exists, effect: NoSchedule}"),
    ),
    "a drained node": (beside(WELL, node("n2", taints=[DRAINING])), [], True, ""),
    "an expected node has a taint": (beside(expecting(), node("n2", taints=[GPU])), EXCLUDED, False, GPU),
    "an expected node is not selected": (
        beside(expecting(nodeSelector=FIRST), node("n2")),
        *(EXCLUDED, False, "nodeSelector wants kubernetes.io/hostname=n1"),
    ),
    "the node is not expected": (
        beside(expecting("!gpu"), node("n2", labels={"gpu": "1"}, taints=[GPU])),
        [],
        True,
        "",
    ),
    "an expected node is draining": (
        beside(expecting(), node("n2", taints=[DRAINING]), job(on="n2")),
        BARRED,
        True,
        "",
    ),
    "an expected node is starting": (
        beside(expecting(nodeSelector=FIRST), node("n2", joined=NOW, ready="False")),
        *([], True, ""),
    ),
    "the annotation is not a selector": (
        beside(expecting("a in b")),
        [(None, "unknown")],
        False,
        "'a in b' is not",
    ),
    "a typo": ([*edited(TYPO, 900), node(), node("n2")], LOST, False, ROLLBACK),
    "a typo, and then another edit": ([*edited(TYPO, 800, 900), node()], LOST, False, ROLLBACK),
    "a typo that has no revision yet": ([*edited(TYPO, 900)[:2], node()], LOST, False, "changed just now"),
    "an old typo that was applied again": ([*typo_applied_again(), node()], LOST, False, "changed 1m ago"),
    "switched off an hour ago": (
        [*edited(TYPO, NOW - 3600), node()],
        [],
        True,
        "covers 0 nodes, where its revision 1",
    ),
    "edited since it was switched off": ([*edited(TYPO, NOW - 3600, 900), node()], [], True, ""),
    "coverage fell": ([*NARROWED, node(), bound(NARROWED[0]), node("n2")], [], True, "It lost n2"),
    "a typo, without revisions": ([edited(TYPO, 900)[0], node()], [], True, "ControllerRevisions would tell"),
    "a startup taint stays": (
        beside(EVERYWHERE, node("n2", taints=[AGENT_NOT_READY]), bound(EVERYWHERE, "n2")),
        *(UNUSABLE, True, f"still has the taint {AGENT_NOT_READY}"),
    ),
    "the agent that lifts it has just restarted": (
        beside(EVERYWHERE, node("n2", taints=[AGENT_NOT_READY]), bound(EVERYWHERE, "n2", at=NOW - 30)),
        *([], True, ""),
    ),
    "a node has shut down": (
        beside(TOLERANT, shut_down(NOW - 15), bound(TOLERANT, "n2", ready=False)),
        [],
        True,
        "",
    ),
    "a deleted node has shut down": (
        beside(TOLERANT, stored(dead("n2"), deleted=T0 + NOW - 60), bound(TOLERANT, "n2", ready=False)),
        *([], True, ""),
    ),
    "its removal is stuck": (
        beside(TOLERANT, shut_down(NOW - 900), bound(TOLERANT, "n2", ready=False)),
        *(UNUSABLE, True, "its removal is stuck"),
    ),
    "a node was drained by hand, and has shut down": (cordoned_and_stopped(NOW - 15), UNUSABLE, True, ""),
    "its daemon has broken a drained node": (
        beside(
            TOLERANT,
            node("n2", joined=-9000, ready="False", since=NOW - 60, unschedulable=True),
            bound(TOLERANT, "n2", waiting="CrashLoopBackOff", restarts=9),
        ),
        *([("n2", "pod-failing")], False, "keeps crashing"),
    ),
    "it has not come back": (cordoned_and_stopped(NOW - 900), UNUSABLE, False, "The node is down"),
    "it was not drained": (
        [*cordoned_and_stopped(NOW - 15), job(on="n2")],
        UNUSABLE,
        False,
        "The node is down",
    ),
    "a node has no network plugin": (
        beside(WELL, without_network()),
        UNUSABLE,
        True,
        "No network plugin is running",
    ),
}


@pytest.mark.parametrize(("manifests", "findings", "passes", "words"), CASES.values(), ids=CASES)
def test_coverage(manifests, findings, passes, words):
    report = report_on(*manifests)
    assert ([(each.node, each.cause) for each in report.findings], logs_in(report).rolled_out) == (
        findings,
        passes,
    )
    assert logs_in(report).verdict == ("degraded" if findings else "healthy")
    assert any(each.problem.fatal for each in report.findings) != passes
    assert words in said(report)


def test_barred_nodes_are_counted_and_unselected_ones_are_not():
    logs = daemon(counts=(1, 1, 1), nodeSelector={"kubernetes.io/os": "linux"})
    windows = node("n3", labels={"kubernetes.io/os": "windows"}, taints=[GPU])
    assert logs_in(report_on(*beside(logs, node("n2", taints=[GPU]), windows))).barred == ("n2",)


JOINS = {
    "joined during the wait": (NOW - 10, NOW - 5, {}, True),
    "was there before": (NOW - 10, NOW - 20, {}, False),
    "has just joined, and its pod fails": (NOW - 10, NOW - 5, {"waiting": "ErrImagePull"}, True),
    "its pod still fails after five minutes": (NOW - 310, NOW - 300, {"waiting": "ErrImagePull"}, False),
}


@pytest.mark.parametrize(("began", "joined", "state", "passes"), JOINS.values(), ids=JOINS)
def test_wait_does_not_wait_for_a_node_that_joined_after_it_began(began, joined, state, passes):
    logs = daemon(counts=(2, 1, 2))
    new = node("n2", joined=joined), bound(logs, "n2", at=joined, ready=False, **state)
    assert logs_in(report_on(*beside(logs, *new), wait_began=T0 + began)).rolled_out == passes


def test_wait_does_not_pass_if_the_only_node_was_drained_and_stopped():
    logs, _, _, *stopped = cordoned_and_stopped(NOW - 15)
    assert not logs_in(report_on(logs, *stopped)).rolled_out


def test_wait_does_not_pass_while_every_node_is_still_joining():
    logs = daemon()
    report = report_on(logs, node(joined=NOW), bound(logs, at=NOW, ready=False), wait_began=T0 + NOW - 10)
    assert not logs_in(report).rolled_out


def test_a_deployments_pod_on_a_node_that_has_shut_down_is_no_fault():
    (workload,) = report_on(web.web(), web.NEW, shut_down(NOW - 15), web.pod(on="n2", ready=False)).workloads
    assert (workload.verdict, workload.findings) == ("progressing", ())


def test_a_deployments_pod_on_a_dead_node_is_reported_but_does_not_end_a_wait():
    (finding,) = report_on(web.web(), web.NEW, dead(), web.pod(ready=False)).findings
    assert (finding.cause, finding.problem.fatal) == ("node-unusable", False)
