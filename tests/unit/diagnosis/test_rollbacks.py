"""A refusal or a port clash gets the rollback command only if the DaemonSet's last update caused it."""

import pytest

from tests.support import objects
from tests.unit.diagnosis.clusters import bound, daemon, job, node, pending, refusal, report_on, revision

ROLLBACK = ("kubectl rollout undo daemonset/logs -n default --to-revision=1",)
NO_CLASS = "no PriorityClass with name typo was found"
NO_ACCOUNT = 'serviceaccount "typo" not found'
INSECURE = 'violates PodSecurity "baseline:latest": host namespaces'


def updated(before, after, joined=0, new_pods=0):
    """Return a DaemonSet whose update has reached n1, and the cluster in which an old pod serves on n2."""
    daemonset = daemon(generation=2, counts=(2, 1, new_pods), **after)
    revisions = revision(daemonset, 1, 0, **before), revision(daemonset, 2, 700, **after)
    old = bound(daemonset, "n2", current=False, spec=objects.pod_spec(cpu="200m"))
    return daemonset, [daemonset, *revisions, node(joined=joined), node("n2"), old]


REFUSALS = {
    "a new class": ({}, {"priorityClassName": "typo"}, NO_CLASS, ROLLBACK),
    "a new account": ({}, {"serviceAccountName": "typo"}, NO_ACCOUNT, ROLLBACK),
    "a new runtime": ({}, {"runtimeClassName": "typo"}, 'RuntimeClass "typo" not found', ROLLBACK),
    "new host access": ({}, {"hostPID": True}, INSECURE, ROLLBACK),
    "old host access": ({"hostPID": True}, {"hostPID": True, "hostIPC": True}, INSECURE, ()),
    "an account that was deleted": (
        {"serviceAccountName": "typo"},
        {"serviceAccountName": "typo", "priorityClassName": "high"},
        NO_ACCOUNT,
        (),
    ),
    "a webhook that is down": ({}, {"priorityClassName": "high"}, 'failed calling webhook "a.test"', ()),
}


@pytest.mark.parametrize(("before", "after", "message", "want"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal(before, after, message, want):
    daemonset, cluster = updated(before, after)
    (finding,) = report_on(*cluster, refusal(daemonset, message, at=990)).findings
    assert (finding.cause, finding.problem.commands) == ("create-refused", want)


def test_no_rollback_to_a_revision_whose_account_is_gone():
    daemonset, cluster = updated({"serviceAccountName": "gone"}, {"serviceAccountName": "typo"})
    default = objects.manifest("v1", "ServiceAccount", "default", "default")
    (finding,) = report_on(*cluster, default, refusal(daemonset, NO_ACCOUNT, at=990)).findings
    assert (finding.cause, finding.problem.commands) == ("create-refused", ())


CLASHES = {
    "a new port": ({}, 0, ROLLBACK),
    "an old port": ({"host_port": 80, "hostPID": True}, 0, ()),
    "a node that joined after the update": ({}, 701, ()),
}


@pytest.mark.parametrize(("before", "joined", "want"), CLASHES.values(), ids=CLASHES)
def test_a_port_clash(before, joined, want):
    daemonset, cluster = updated(before, {"host_port": 80}, joined, new_pods=1)
    (finding,) = report_on(*cluster, pending(daemonset, at=702), job(cpu="1m", host_port=80)).findings
    assert (finding.cause, finding.problem.commands) == ("port-clash", want)


def test_no_rollback_for_one_clash_while_the_new_revision_works_elsewhere():
    daemonset, cluster = updated({}, {"host_port": 80}, new_pods=1)
    clash = pending(daemonset, at=702), job(cpu="1m", host_port=80)
    findings = report_on(*cluster, *clash, node("n3"), bound(daemonset, "n3")).findings
    assert [each.problem.commands for each in findings if each.cause == "port-clash"] == [()]
