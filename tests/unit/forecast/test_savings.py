"""What `everynode plan` says that consolidation would save in a dump."""

import pytest

from everynode.model.times import format_instant
from tests.support import objects, views
from tests.unit.solver.builders import CATALOG, disruption_budget, nodeclaim, nodepool
from tests.unit.solver.consolidating import pool_node, replicas

KEEP = {"karpenter.sh/do-not-disrupt": "true"}
DUMP = [
    nodepool(),
    pool_node("idle", "c2"),
    pool_node("large", "c16"),
    *replicas("web", "large", 5),
    pool_node("kept", "c4"),
    *replicas("db", "kept", 3, annotations=KEEP),
]


def removed(report):
    return sorted(node["node"] for move in report["consolidation"]["moves"] for node in move["remove"])


def test_the_json_has_the_moves_and_the_plan_still_passes(run_json):
    status, report = run_json(DUMP)
    assert (status, report["nodes"], report["hourlyCost"], report["existing"]) == (0, [], 0, [])
    assert any(note.startswith("Instance types and prices are from") for note in report["notes"])
    assert len(report["consolidation"].pop("notes")) == 2
    assert report["consolidation"] == {
        "hourlyCostBefore": 1.1,
        "hourlyCostAfter": 0.4,
        "hourlySaving": 0.7,
        "complete": True,
        "moves": [
            {
                "remove": [{"node": "idle", "instanceType": "c2", "price": 0.1}],
                "launch": [],
                "destinations": [],
                "hourlySaving": 0.1,
            },
            {
                "remove": [{"node": "large", "instanceType": "c16", "price": 0.8}],
                "launch": [
                    {
                        "node": "(new 1)",
                        "pool": "general",
                        "instanceType": "c4",
                        "zone": "a",
                        "capacityType": "on-demand",
                        "price": 0.2,
                    }
                ],
                "destinations": [
                    {"node": "kept", "pods": {"default/web": 1}},
                    {"node": "(new 1)", "pods": {"default/web": 4}},
                ],
                "hourlySaving": 0.6,
            },
        ],
        "blocked": [
            {"node": "kept", "message": "pod default/db-kept-0 is marked karpenter.sh/do-not-disrupt"}
        ],
    }


@pytest.mark.parametrize(
    ("output", "details"),
    [
        ("table", ["large 1 × c4 5 0.6000", "kept: pod default/db-kept-0 is marked"]),
        ("html", ["(new 1): 4 × default/web", "kept: pod default/db-kept-0 is marked"]),
        ("markdown", []),
    ],
)
def test_each_format_shows_the_saving(run, output, details):
    status, out, _ = run(DUMP, "-o", output)
    text = " ".join(out.replace("\\", "").split())
    assert status == 0
    assert "would save 0.7000 an hour, 511.00 a month, which is 64%" in text
    assert "by removing 2 nodes, launching 1 and moving 5 pods" in text
    assert [each for each in details if each not in text] == []


def marked_claim(node):
    claim = nodeclaim(node, "c16", nodeName=node, conditions=[{"type": "Initialized", "status": "True"}])
    claim["metadata"]["annotations"] = KEEP
    return claim


STAYS = {
    "a budget allows no eviction": [disruption_budget("web", allowed=0)],
    "its NodeClaim is marked": [marked_claim("large")],
    "a manifest needs its room": [objects.deployment("new", replicas=1, cpu="9")],
}


@pytest.mark.parametrize("more", STAYS.values(), ids=STAYS)
def test_a_node_stays_if(run_json, more):
    assert removed(run_json([*DUMP, *more])[1]) == ["idle"]


def test_a_budget_that_cannot_be_read_is_named_and_does_not_fail_the_plan(run_json):
    faulty = views.stored(disruption_budget("web", allowed=1) | {"spec": {"selector": 3}})
    status, report = run_json([*DUMP, faulty])
    assert status == 0
    assert any(
        "PodDisruptionBudget" in note and "cannot be read" in note
        for note in report["consolidation"]["notes"]
    )


def test_no_saving_is_claimed_for_a_node_without_a_price(run_json):
    _, report = run_json(DUMP, catalog=CATALOG.replace("c16,0.80", "c16,unknown"))
    assert removed(report) == ["idle"]
    assert {"node": "large", "message": "the catalog has no price for its instance type"} in report[
        "consolidation"
    ]["blocked"]


@pytest.mark.parametrize(
    ("given", "change"),
    [(DUMP[1:], None), ([nodepool(replicas=3), *DUMP[1:]], None), (DUMP, [objects.daemonset("logs")])],
    ids=["no NodePool", "a static NodePool", "a change"],
)
def test_there_is_no_consolidation_for(run_json, given, change):
    assert "consolidation" not in run_json(given, change=change)[1]


def test_a_replacement_that_waits_for_a_draining_nodes_pods_is_no_saving(run_json):
    old = pool_node("old", "c4", taints=["karpenter.sh/disrupted:NoSchedule"])
    _, report = run_json([nodepool(), old, *replicas("web", "old", 3), pool_node("new", "c4")])
    assert removed(report) == []
    assert report["consolidation"]["blocked"] == [
        {"node": "new", "message": "other pods need its room"},
        {"node": "old", "message": "it is already being removed"},
    ]


@pytest.mark.parametrize(("duration", "stays"), [("2h", True), ("30m", False)])
def test_a_pods_mark_is_judged_at_the_time_of_the_dump(run_json, duration, stays):
    [pod] = replicas("db", "large", annotations=dict.fromkeys(KEEP, duration))
    pod["status"]["startTime"] = format_instant(views.T0 - 3600)
    assert ("large" not in removed(run_json([*DUMP, pod])[1])) is stays


@pytest.mark.parametrize("dumped", [True, False])
def test_missing_daemonsets_are_noted(run_json, dumped):
    logs = views.stored(objects.daemonset("logs"))
    _, report = run_json([*DUMP, views.daemon_pod(logs, "large"), *[logs] * dumped])
    assert any("lacks the DaemonSets" in note for note in report["consolidation"]["notes"]) is not dumped


@pytest.mark.parametrize(("schedule", "noted"), [("0 9 * * mon-fri", 0), ("0 9 * * mon-fry", 1)])
def test_a_mistyped_budget_schedule_is_noted_and_does_not_fail_the_plan(run_json, schedule, noted):
    budget = {"nodes": "0", "schedule": schedule, "duration": "8h"}
    status, report = run_json([nodepool(disruption={"budgets": [budget]}), *DUMP[1:]])
    notes = [note for note in report["notes"] if "budgets" in note]
    assert (status, removed(report), len(notes)) == (0, ["idle", "large"], noted)
    assert all("NodePool general let no node be disrupted" in note and "fry" in note for note in notes)
