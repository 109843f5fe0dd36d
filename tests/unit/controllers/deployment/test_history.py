"""Which ReplicaSet is current, and how sets are numbered, pruned and created."""

import msgspec
import pytest

from everynode.cache.store import Store
from everynode.controllers.deployment.core.planner import DeploymentPlanner
from everynode.controllers.deployment.core.replicasets import history_deletions, new_set_name, update_set
from everynode.model.deployments import REVISION, REVISION_HISTORY
from everynode.reconcile.actions import Create, Outcome, Result
from everynode.reconcile.deployment_rollout import comparison_hash
from tests.support.objects import container, deployment
from tests.support.views import T0, cluster_of, put, record, stored
from tests.unit.controllers.deployment.scenes import (
    KEY,
    NOW,
    RECREATE,
    pod_of,
    rollout_of,
    rs,
    status_in,
    web,
)


def volume(**source):
    return {"volumes": [{"name": "v", **source}]}


TEMPLATES = {
    "quantities are numbers": ({"cpu": "0.5", "memory": "1Ki"}, {"cpu": "500m", "memory": "1024"}, True),
    "in a volume too": (volume(emptyDir={"sizeLimit": "1e3"}), volume(emptyDir={"sizeLimit": "1k"}), True),
    "empty is absent": ({"tolerations": [], "nodeSelector": {}}, {}, True),
    "an empty source is a volume": (volume(emptyDir={}), volume(), False),
    "a label is text": ({"nodeSelector": {"sizeLimit": "1e3"}}, {"nodeSelector": {"sizeLimit": "1k"}}, False),
    "zero is a value": ({"terminationGracePeriodSeconds": 0}, {}, False),
    "order counts": (
        {"containers": [container("a"), container("b")]},
        {"containers": [container("b"), container("a")]},
        False,
    ),
    "so does a field that we do not know": ({"futureField": True}, {}, False),
}


@pytest.mark.parametrize(("one", "other", "equal"), TEMPLATES.values(), ids=TEMPLATES)
def test_templates_are_compared_by_meaning(one, other, equal):
    hashes = {comparison_hash(record(deployment("web", **spec)).template) for spec in (one, other)}
    assert (len(hashes) == 1) is equal


def test_the_oldest_matching_set_is_current_whatever_its_hash():
    twin = rs("new", 1, created=T0 - 1)
    twin["metadata"] |= {"name": "twin", "uid": "twin"}
    twin["spec"]["template"]["metadata"]["labels"]["pod-template-hash"] = "foreign"
    assert rollout_of(web(), rs("new", 1), twin).current.name == "twin"


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, "2"), ("1", "1,2"), ("9," * 999 + "10", "9," * 998 + "10,2")],
    ids=["first", "again", "full"],
)
def test_a_reused_set_gets_the_next_number_and_remembers_its_last(before, after):
    reused = rs("new", 0)
    reused["metadata"]["annotations"] |= {REVISION_HISTORY: before} if before else {}
    rollout = rollout_of(web(), rs("old", 1, revision=7), reused)
    patch = update_set(rollout, rollout.current, None)
    assert patch.body["metadata"]["annotations"] == {REVISION: "8", REVISION_HISTORY: after}


EMPTY = [rs("older", 0, revision=2, created=T0), rs("old", 0, revision=1)]
PRUNING = {
    "the lowest revision first": (web(revisionHistoryLimit=1), [*EMPTY, rs("new", 1)], ["old"]),
    "not in mid-rollout": (web(revisionHistoryLimit=0), [*EMPTY, rs("new", 1, 0)], []),
    "but in a pause": (web(revisionHistoryLimit=0, paused=True), EMPTY, ["old", "older"]),
    "never one with pods": (
        web(revisionHistoryLimit=0, paused=True),
        [rs("old", 0, pods=1), rs("older", 1)],
        [],
    ),
    "a terminating pod keeps the set of a Recreate": (
        web(strategy=RECREATE, revisionHistoryLimit=0, paused=True),
        [*EMPTY, pod_of(EMPTY[0], deleted=NOW)],
        ["old"],
    ),
    "but of no other": (
        web(revisionHistoryLimit=0, paused=True),
        [*EMPTY, pod_of(EMPTY[0], deleted=NOW)],
        ["old", "older"],
    ),
    "never one that is behind": (
        web(revisionHistoryLimit=0, paused=True),
        [rs("old", 0, observed=False)],
        [],
    ),
}


@pytest.mark.parametrize(("owner", "sets", "want"), PRUNING.values(), ids=PRUNING)
def test_pruning(owner, sets, want):
    deletes = history_deletions(cluster_of(owner, *sets), rollout_of(owner, *sets))
    assert [delete.target.name for delete in deletes] == want


def planner_for(*manifests):
    cluster = Store()
    planner = DeploymentPlanner(cluster, lambda key: None)
    put(cluster, *manifests)
    return cluster, planner


def test_a_name_that_another_set_has_is_a_collision():
    squatter = rs("old", 0)
    squatter["metadata"]["name"] = new_set_name(record(web()))
    plan = planner_for(web(), squatter)[1].plan(KEY, NOW)
    assert (len(plan.actions), status_in(plan)["collisionCount"]) == (1, 1)


def test_a_deleting_deployment_gets_only_its_status():
    plan = planner_for(stored(web(3), deleted=NOW), rs("old", 1))[1].plan(KEY, NOW)
    assert (len(plan.actions), status_in(plan)["replicas"]) == (1, 1)


def test_a_template_that_admission_rewrites_is_reported_and_not_created_without_end():
    cluster, planner = planner_for(web())
    (create,) = planner.plan(KEY, NOW).actions
    admitted = {"kind": "ReplicaSet", **msgspec.json.decode(msgspec.json.encode(create.body))}
    admitted["spec"]["template"]["spec"]["containers"].append(container("injected"))
    planner.record_outcomes(KEY, [Outcome(create, Result.DONE, body=msgspec.json.encode(admitted))], NOW)
    put(cluster, stored(admitted, status={"observedGeneration": 1}))
    plan = planner.plan(KEY, NOW)
    assert not any(isinstance(action, Create) for action in plan.actions)
    assert "collisionCount" not in status_in(plan)
    assert "admission changed its pod template" in status_in(plan)["conditions"][-1]["message"]
