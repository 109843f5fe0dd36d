"""Which nodes consolidation removes, what it launches in their place, and what it leaves alone."""

import pytest

from everynode.files.catalog import parse_catalog
from everynode.solver import consolidation
from everynode.solver.consolidation import after_moves, consolidate
from tests.support import objects, views
from tests.unit.solver.builders import (
    HOSTNAME,
    ZONE,
    apart_from,
    beside,
    disruption_budget,
    nodeclaim,
    nodepool,
    requirement,
    spread,
)
from tests.unit.solver.consolidating import (
    consolidated,
    highest_cost,
    input_for,
    pool_node,
    replicas,
    summary,
)
from tests.unit.solver.solving import POOL

KEEP = {"karpenter.sh/do-not-disrupt": "true"}


def filled(name, instance_type, count, zone="a", app="web", **pod):
    """Return a node and `count` pods on it, of one CPU unless `pod` says otherwise."""
    return [pool_node(name, instance_type, zone), *replicas(app, name, count, **pod)]


def catalog_of(*rows):
    return parse_catalog("\n".join(("name,price,cpu,memory,label:family", *rows)).encode(), "test")


MOVES = {
    "a full node stays": (filled("n1", "c4", 4), []),
    "an empty node goes": ([*filled("n1", "c4", 4), *filled("n2", "c4", 0)], [(["n2"], [])]),
    "the emptier node moves into the fuller": (
        [*filled("n1", "c4", 1), *filled("n2", "c4", 3)],
        [(["n1"], [])],
    ),
    "a large node becomes a small one": (filled("n1", "c16", 4), [(["n1"], ["c4"])]),
    "a new node is sized with its daemons": (
        [objects.daemonset("logs", cpu="100m"), *filled("n1", "c16", 1, cpu="4")],
        [(["n1"], ["c8"])],
    ),
    "room that a missing daemon needs is not used": (
        [objects.daemonset("logs", cpu="100m"), *filled("n1", "c2", 1), *filled("n2", "c2", 1)],
        [],
    ),
    "many nodes become many": (
        [
            *(each for name in ("n1", "n2") for each in filled(name, "c32", 2, nodeSelector={ZONE: "a"})),
            *filled("n3", "c32", 4, zone="b", nodeSelector={ZONE: "b"}),
        ],
        [(["n1", "n2", "n3"], ["c4", "c4"])],
    ),
    "a host port keeps pods apart": (
        [*filled("n1", "c2", 1, host_port=80), *filled("n2", "c2", 1, host_port=80)],
        [],
    ),
    "anti-affinity keeps pods apart": (
        [
            each
            for name in ("n1", "n2")
            for each in filled(name, "c2", 1, affinity=apart_from("web", HOSTNAME))
        ],
        [],
    ),
    "the anti-affinity of a pod that stays counts too": (
        [*filled("n1", "c2", 1), *filled("n2", "c2", 1, app="db", affinity=apart_from("web", HOSTNAME))],
        [],
    ),
    "zone spread keeps a node in each zone": (
        [
            each
            for zone in "ab"
            for each in filled(zone, "c2", 1, zone, topologySpreadConstraints=[spread("web", ZONE)])
        ],
        [],
    ),
    "pods that need each other on one node cannot move one by one": (
        filled("n1", "c16", 2, affinity=beside("web", HOSTNAME)),
        [],
    ),
    "a node whose pod can go nowhere else does not stop the others": (
        [*filled("n1", "c32", 1, nodeSelector={HOSTNAME: "n1"}), *filled("n2", "c16", 1)],
        [(["n2"], [])],
    ),
    "a pending pod gets the free room first": (
        [*filled("n1", "c2", 1), *filled("n2", "c2", 1), objects.pod("pending", cpu="1")],
        [],
    ),
    "an empty node that a pending pod needs stays": (
        [*filled("n1", "c2", 0), objects.pod("pending", cpu="1")],
        [],
    ),
    "a node that is still launching is not counted on": (
        [*filled("n1", "c2", 1), nodeclaim("starting", "c4", labels={ZONE: "a"})],
        [],
    ),
}


@pytest.mark.parametrize(("cluster", "want"), MOVES.values(), ids=MOVES)
def test_moves(cluster, want):
    assert summary(consolidated(POOL, *cluster)) == want


def test_the_room_on_a_node_that_stays_is_filled_with_pods_that_match_it():
    """First fit would use up that node's CPUs with the larger pods, and leave its memory idle."""
    staying = filled("n2", "m4", 1, app="other", memory="1Gi")
    moving = *filled("n1", "c32", 1, cpu="3", memory="3Gi"), *replicas("cache", "n1", 3, memory="5Gi")
    (move,) = consolidated(POOL, *staying, *moving, candidates=["n1"]).moves
    assert ([pod.labels["app"] for pod in move.on_existing["n2"]], move.cost_after) == (["cache"] * 3, 0.2)


BLOCKED = {
    "the node is marked": (
        [pool_node("n1", "c16", annotations=KEEP)],
        "it is marked karpenter.sh/do-not-disrupt",
    ),
    "a pod is marked": (
        filled("n1", "c16", 1, annotations=KEEP),
        "pod default/web-n1-0 is marked karpenter.sh/do-not-disrupt",
    ),
    "a daemon's pod is marked": (
        filled("n1", "c16", 1, annotations=KEEP, owner=objects.daemonset),
        "pod default/web-n1-0 is marked karpenter.sh/do-not-disrupt",
    ),
    "a pod has no controller": (
        filled("n1", "c16", 1, owner=None),
        "pod default/web-n1-0 has no controller to replace it",
    ),
    "a budget allows no eviction": (
        [*filled("n1", "c16", 1), disruption_budget("web", allowed=0)],
        "pod default/web-n1-0 is protected by the disruption budget default/web",
    ),
    "a pod has a resource claim": (
        filled("n1", "c16", 1, resourceClaims=[{"name": "gpu"}]),
        "pod default/web-n1-0 uses a scheduling feature that everynode cannot judge",
    ),
    "a pod's volume claim is missing": (
        filled("n1", "c16", 1, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]),
        'pod default/web-n1-0 cannot be placed elsewhere: persistentvolumeclaim "data" not found',
    ),
    "the node is cordoned": (
        [pool_node("n1", "c16", unschedulable=True), *replicas("web", "n1")],
        "it is cordoned",
    ),
    "the node has no price": (
        [pool_node("n1", "x", catalog=catalog_of("x,9,16,32Gi,x")), *replicas("web", "n1")],
        "the catalog has no price for its instance type",
    ),
}


@pytest.mark.parametrize(("cluster", "why"), BLOCKED.values(), ids=BLOCKED)
def test_a_protected_node_stays_and_is_named(cluster, why):
    result = consolidated(POOL, *cluster)
    assert (result.moves, result.blocked) == ((), {"n1": why})


def test_a_budget_that_allows_one_eviction_at_a_time_is_enough():
    result = consolidated(POOL, *filled("n1", "c16", 4), disruption_budget("web", allowed=1))
    assert summary(result) == [(["n1"], ["c4"])]


@pytest.mark.parametrize(("zone", "want"), [("a", []), ("b", [(["n1"], [])])])
def test_a_pod_moves_only_to_a_node_that_reaches_its_volume(zone, want):
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [requirement(ZONE, "In", "b")]}]}}
    volume = objects.manifest("v1", "PersistentVolume", "disk", spec={"nodeAffinity": affinity})
    claim = objects.manifest(
        "v1",
        "PersistentVolumeClaim",
        "data",
        "default",
        annotations={"pv.kubernetes.io/bind-completed": "yes"},
        spec={"volumeName": "disk"},
        status={"phase": "Bound"},
    )
    mounted = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    cluster = [*filled("n1", "c2", 1, "b", volumes=mounted), *filled("n2", "c4", 3, zone, app="other")]
    result = consolidated(POOL, volume, claim, *cluster, candidates=["n1"])
    assert (summary(result), result.blocked) == (want, {})


@pytest.mark.parametrize(("price", "want"), [(0.96, []), (0.95, [(["n1"], ["new"])])])
def test_a_move_must_save_the_stated_share(price, want):
    catalog = catalog_of("old,1,4,8Gi,x", f"new,{price},4,8Gi,x")
    cluster = pool_node("n1", "old", catalog=catalog), *replicas("web", "n1", 4)
    assert summary(consolidated(POOL, *cluster, catalog=catalog)) == want


def test_a_replacement_may_not_fall_back_to_a_type_that_saves_too_little():
    (move,) = consolidated(POOL, *filled("n1", "c8", 1)).moves
    assert [each.type.name for each in move.launches[0].alternatives] == ["c4", "m4"]
    assert (move.cost_before, move.cost_after, highest_cost(move)) == (0.40, 0.10, 0.25)


@pytest.mark.parametrize(("price", "want"), [(0.99, []), (0.9, [(["n1"], ["cheap"])])])
def test_the_types_that_min_values_demands_must_all_save_enough(price, want):
    catalog = catalog_of("old,1,4,8Gi,x", "cheap,0.5,4,8Gi,x", f"other,{price},4,8Gi,y")
    pool = nodepool("general", requirement("family", "Exists", minValues=2))
    cluster = pool_node("n1", "old", catalog=catalog), *replicas("web", "n1", 4)
    assert summary(consolidated(pool, *cluster, catalog=catalog)) == want


@pytest.mark.parametrize(("limit", "want"), [(19, []), (20, [(["n1"], ["c4"])])])
def test_the_old_node_counts_against_the_limits_while_its_replacement_starts(limit, want):
    assert summary(consolidated(nodepool(limits={"cpu": limit}), *filled("n1", "c16", 4))) == want


@pytest.mark.parametrize(
    ("allowed", "empty", "underutilized"),
    [((0, 0), 0, 0), ((1, 0), 1, 0), ((0, 2), 0, 2), ((3, 3), 2, 1), ((9, 9), 2, 3)],
)
def test_removing_an_empty_node_uses_the_allowance_for_both_reasons(allowed, empty, underutilized):
    nodes = [each for name, pods in enumerate((0, 0, 1, 1, 1)) for each in filled(f"n{name}", "c32", pods)]
    moves = consolidated(POOL, *nodes, allowed=allowed).moves
    assert sum(move.empty for move in moves) == empty
    assert sum(len(move.nodes) for move in moves if not move.empty) == underutilized


def test_a_node_that_pods_were_moved_to_goes_only_once_it_is_empty():
    cluster = *filled("n1", "c16", 1), *filled("n2", "c16", 0)
    assert summary(consolidated(POOL, *cluster, only_if_empty=["n1", "n2"])) == [(["n2"], [])]


def test_a_small_budget_sends_no_pod_to_a_node_that_should_go_next():
    nodes = [each for name in ("n1", "n2", "n3") for each in filled(name, "c32", 2)]
    given, removed = input_for(views.cluster_of(POOL, *nodes), allowed=(1, 1)), []
    while moves := consolidate(given).moves:
        removed += [name for move in moves for name in move.nodes]
        given = after_moves(given, moves)
    assert sorted(removed) == ["n1", "n2", "n3"]


def test_searches_that_run_out_of_effort_examine_every_node_in_turn(monkeypatch):
    monkeypatch.setattr(consolidation, "MOST_NODES_IN_A_MOVE", 1)
    monkeypatch.setattr(consolidation, "_MOST_EFFORT", 1)
    nodes = [each for name in ("n1", "n2", "n3") for each in filled(name, "c4", 4)]
    left = [consolidated(POOL, *nodes).unexamined]
    while left[-1]:
        left.append(consolidated(POOL, *nodes, first=left[-1]).unexamined)
    assert left == [{"n2", "n3"}, {"n3"}, set()]


def sized(node, *cpus):
    return [each for number, cpu in enumerate(cpus) for each in replicas(f"app{number}", node, cpu=cpu)]


ZONE_SPREAD = {"topologySpreadConstraints": [spread("web", ZONE)]}
ANY_ORDER = {
    "equal pods fill the gaps exactly": (
        [*filled("n1", "c2", 2), *filled("n2", "c4", 3), *filled("n3", "c4", 3)],
        True,
    ),
    "the small pod could take the large pod's room": (
        [
            pool_node("n1", "c2"),
            *sized("n1", "1", "500m"),
            *filled("n2", "c4", 3),
            *filled("n3", "c2", 3, cpu="500m"),
        ],
        False,
    ),
    "one node has room for all": (
        [pool_node("n1", "c2"), *sized("n1", "1", "500m"), *filled("n2", "c4", 2)],
        True,
    ),
    "another pod could take the only room in the pod's zone": (
        [
            *filled("n1", "c2", 1, nodeSelector={ZONE: "a"}),
            *replicas("worker", "n1"),
            *filled("n2", "c4", 3),
            *filled("n3", "c4", 3, "b"),
        ],
        False,
    ),
    "spread sends both pods back to a zone that has room": (
        [
            *filled("n1", "c2", 2, **ZONE_SPREAD),
            *filled("n2", "c4", 2, app="other"),
            *filled("n3", "c2", 2, "b", **ZONE_SPREAD),
        ],
        True,
    ),
}


@pytest.mark.parametrize(("cluster", "accepted"), ANY_ORDER.values(), ids=ANY_ORDER)
def test_beside_kube_scheduler_a_move_must_fit_in_any_order(cluster, accepted):
    assert summary(consolidated(POOL, *cluster, candidates=["n1"])) == [(["n1"], [])]
    result = consolidated(POOL, *cluster, candidates=["n1"], following_schedulers=[])
    assert summary(result) == [(["n1"], [])] * accepted


def test_beside_kube_scheduler_one_new_node_can_take_all_the_pods():
    cluster = pool_node("n1", "c32"), *sized("n1", "1", "2", "500m", "500m"), *filled("n2", "c4", 3)
    result = consolidated(POOL, *cluster, candidates=["n1"], following_schedulers=[])
    assert summary(result) == [(["n1"], ["c4"])]


@pytest.mark.parametrize(("following", "want"), [(["default-scheduler"], [(["n3"], [])]), ([], [])])
def test_beside_kube_scheduler_a_move_waits_for_the_one_in_progress(following, want):
    cluster = *filled("n3", "c2", 1), *filled("n2", "c2", 1), *filled("n1", "c8", 4)
    result = consolidated(POOL, *cluster, candidates=["n3"], leaving=["n2"], following_schedulers=following)
    assert summary(result) == want
