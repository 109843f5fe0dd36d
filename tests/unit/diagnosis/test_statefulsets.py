"""The verdict on a StatefulSet."""

import json

import pytest

from tests.support import objects
from tests.support.views import T0, stored
from tests.unit.diagnosis.clusters import (
    NOW,
    bound,
    daemon,
    dead,
    node,
    report_on,
    said,
    stamp,
    status_of,
    turned_down,
)

ON_DELETE, PARALLEL = {"updateStrategy": {"type": "OnDelete"}}, {"podManagementPolicy": "Parallel"}
PARTITION = {"updateStrategy": {"rollingUpdate": {"partition": 1}}}


def db(observed=2, **fields):
    manifest = objects.statefulset("db", replicas=2, fields=fields)
    manifest["metadata"]["generation"] = 2
    return stored(
        manifest, status={"observedGeneration": observed, "updateRevision": "db-new", "replicas": 2}
    )


def member(ordinal, revision="new", at=10, on="n1", deleted=None, **state):
    labels = {"controller-revision-hash": f"db-{revision}"}
    manifest = objects.pod(f"db-{ordinal}", labels=labels, nodeName=on)
    status = status_of(at, **state) if on else turned_down()
    return stored(manifest, T0 + at, deleted and T0 + deleted, owner=db(), status=status)


def refusal(at):
    message = "create Pod db-1 in StatefulSet db failed error: forbidden: exceeded quota: few, requested: 1"
    about = {"kind": "StatefulSet", "uid": db()["metadata"]["uid"]}
    body = {"involvedObject": about, "reason": "FailedCreate", "message": message, "lastTimestamp": stamp(at)}
    return stored(objects.manifest("v1", "Event", "refusal", "default", **body))


BROKEN = {"waiting": "ErrImagePull"}
# Each case: its objects, and the verdict, the causes that stop a rollout, and words of the report.
CASES = {
    "all is well": ([db(), member(0), member(1)], "healthy", [], ""),
    "ordinals start at 5": ([db(ordinals={"start": 5}), member(5), member(6)], "healthy", [], ""),
    "a new spec": ([db(observed=1), member(0), member(1)], "progressing", [], "to see generation 2"),
    "an update": ([db(), member(0, "old"), member(1)], "progressing", [], "the update to reach 1 pod"),
    "a partition": ([db(**PARTITION), member(0, "old"), member(1)], "healthy", [], "keeps 1 pod on an older"),
    "a partition counts from the first ordinal": (
        [db(ordinals={"start": 5}, **PARTITION), member(5, "old"), member(6, "old")],
        "progressing",
        [],
        "the update to reach 1 pod",
    ),
    "OnDelete": ([db(**ON_DELETE), member(0, "old"), member(1)], "paused", [], "someone to delete 1 old pod"),
    "a scale-down": ([db(), member(0), member(1), member(2)], "progressing", [], "1 surplus pod to go"),
    "a pod starts": (
        [db(), member(0, at=NOW - 5, ready=False)],
        "progressing",
        [],
        "db-0 to become available",
    ),
    "minReadySeconds": (
        [db(minReadySeconds=60), member(0), member(1, at=NOW - 5)],
        "progressing",
        [],
        "db-1 to become available",
    ),
    "a pod is replaced": (
        [db(), member(0), member(1, deleted=NOW)],
        "progressing",
        [],
        "db-1 to be replaced",
    ),
    "a pod never goes": ([db(), member(0), member(1, deleted=20)], "degraded", ["rollout-blocked"], "grace"),
    "a new pod fails": ([db(), member(0, "old"), member(1, **BROKEN)], "degraded", ["pod-failing"], "pulled"),
    "a slow pod": ([db(), member(0), member(1, ready=False)], "degraded", [], "runs, but is not Ready"),
    "no node fits": ([db(), member(0), member(1, on="")], "degraded", [], "The scheduler says: 0/1 nodes"),
    "a dead node": ([db(), member(0), member(1, on="n2"), dead("n2")], "degraded", ["node-unusable"], "down"),
    "a rollback that waits for a broken pod": (
        [db(), member(0), member(1, "bad", **BROKEN)],
        "degraded",
        ["rollout-blocked"],
        "kubectl delete --wait=false pod db-1 -n default",
    ),
    "the same under Parallel": ([db(**PARALLEL), member(0), member(1, "bad", **BROKEN)], "degraded", [], ""),
    "a pod is due": ([db(), member(0, at=NOW - 5)], "progressing", [], "1 pod to be created"),
    "a pod never comes": ([db(), member(0)], "degraded", [], "The pod was never created"),
}


@pytest.mark.parametrize(("manifests", "verdict", "fatal", "words"), CASES.values(), ids=CASES)
def test_the_verdict(manifests, verdict, fatal, words):
    report = report_on(node(), *manifests)
    (workload,) = report.workloads
    assert (workload.verdict, workload.rolled_out) == (verdict, verdict == "healthy")
    assert [each.cause for each in report.findings if each.problem.fatal] == fatal
    assert workload.needs_a_person == (verdict == "paused")
    assert words in said(report)


@pytest.mark.parametrize(("unready_for", "deletes"), [(2, False), (120, True)])
def test_an_old_pod_is_to_be_deleted_only_once_it_has_been_unready_for_a_while(unready_for, deletes):
    old = member(0, "old", ready=False)
    (ready,) = (each for each in old["status"]["conditions"] if each["type"] == "Ready")
    ready["lastTransitionTime"] = stamp(NOW - unready_for)
    report = report_on(node(), db(), old, member(1, at=NOW - 5, ready=False))
    assert ("kubectl delete" in said(report)) is deletes


@pytest.mark.parametrize(("at", "causes"), [(20, ["create-refused"]), (5, [])])
def test_a_refusal_counts_unless_a_pod_has_been_created_since(cli, at, causes):
    report = json.loads(cli([node(), db(), member(0), refusal(at)], "check", "sts/db", "-o", "json")[1])
    assert [each["cause"] for each in report["findings"]] == causes


def test_an_input_without_statefulsets_still_passes_but_names_them(cli):
    logs = daemon(counts=(1, 1, 1))
    status, out, _ = cli([node(), logs, bound(logs), member(0)], "check")
    assert (status, "these are not judged: default/db" in " ".join(out.split())) == (0, True)


def test_explain_shows_each_pods_revision(cli):
    out = cli([node(), db(**PARTITION), member(0, "old"), member(1)], "explain", "statefulset/db")[1]
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {"db-0 old n1 0s Ready", "db-1 current n1 0s Ready"} <= set(lines)
    assert "- Updates: RollingUpdate, partition 1. Pod management: OrderedReady." in lines
