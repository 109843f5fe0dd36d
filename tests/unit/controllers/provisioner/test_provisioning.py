import pytest

from everynode.controllers.provisioner.core.batcher import Batcher
from everynode.controllers.provisioner.core.launch_delay import LAUNCH_DELAY
from everynode.model.fingerprints import fingerprint
from everynode.model.karpenter import CAPACITY_TYPE, LIFECYCLE_LABELS, NODE_CLAIM, REGISTERED_LABEL
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.pods import POD
from everynode.reconcile.actions import Outcome, Result
from tests.support import objects
from tests.support.views import T0, daemon_pod, record, stored
from tests.unit.controllers.provisioner.scenes import (
    TIMEOUT,
    Scene,
    claim,
    member,
    node,
    pool,
    unscheduled,
    waiting,
    workload,
)
from tests.unit.solver.builders import spread

LOGS = objects.daemonset("logs", cpu="200m", memory="100Mi")


def types(claims):
    return sorted(each["metadata"]["labels"][INSTANCE_TYPE] for each in claims)


@pytest.mark.parametrize(
    ("triggers", "due"), [([], None), ([0], 1), ([0, 0.5, 1.25], 2.25), ([n / 2 for n in range(20)], 10)]
)
def test_a_batch_closes_when_it_is_quiet_or_old(triggers, due):
    batch = Batcher(idle=1, longest=10)
    for now in triggers:
        batch.trigger(now)
    assert batch.due == due


CASES = {
    "unschedulable": ([waiting(cpu="1")], ["small"]),
    "refused by the guard": ([waiting(reason="SchedulerError", cpu="1")], ["small"]),
    "too large beside the daemon": ([waiting(cpu="1801m")], ["medium"]),
    "not tried yet": ([objects.pod("web", cpu="1")], []),
    "gated": ([waiting(reason="SchedulingGated", cpu="1")], []),
    "terminating": ([stored(waiting(cpu="1"), deleted=T0)], []),
    "preempting": ([stored(waiting(cpu="1"), status={"nominatedNodeName": "n"})], []),
    "a daemon's": ([node(cpu="100m"), daemon_pod(LOGS, "n", bound=False, status=unscheduled())], []),
    "a node has room": ([*member(), waiting(cpu="1")], []),
    "that node is closed": (
        [
            *member(taints=["karpenter.sh/disrupted:NoSchedule"]),
            waiting(tolerations=[{"operator": "Exists"}]),
        ],
        ["small"],
    ),
    "a starting claim has room": ([claim(stages=1), waiting(cpu="1")], []),
    "that claim is overdue": (
        [claim(stages=2, created=T0 - TIMEOUT), node(ready=False), waiting()],
        ["small"],
    ),
    "nobody will launch that claim": ([claim(stages=0, ours=False), waiting(cpu="1")], ["small"]),
    "on a node that is being drained": ([claim(deleted=T0), node(), workload(cpu="1")], ["small"]),
    "there, with no controller": ([claim(deleted=T0), node(), workload(cpu="1", owner=None)], []),
}


@pytest.mark.parametrize(("manifests", "want"), CASES.values(), ids=CASES)
def test_which_pods_get_a_launch(manifests, want):
    scene = Scene(pool(), LOGS, *manifests)
    assert types(scene.round()) == want
    assert scene.round() == []


def test_a_tight_packing_is_not_launched_for_again_after_a_restart():
    sizes = (1130, 970, 710, 530, 310, 170)
    pods = [waiting(f"p{size}-{n}", cpu=f"{size}m") for size in sizes for n in range(7)]
    claims = Scene(pool(), LOGS, *pods).round()
    assert len(claims) > 1
    assert Scene(pool(), LOGS, *pods, *claims).round() == []
    one_replaced = [*pods[1:], waiting("successor", cpu="1130m")]
    assert Scene(pool(), LOGS, *one_replaced, *claims).round() == []
    assert types(Scene(pool(), LOGS, *pods, waiting("more", cpu="20"), *claims).round()) == ["huge"]


def test_a_pod_that_lost_its_place_waits_until_the_scheduler_is_done():
    scene = Scene(pool(), waiting("a", cpu="2", host_port=80), waiting("b", cpu="1", host_port=80))
    first, second = scene.round()
    scene.put(workload("intruder", scene.boot(first), cpu="2"))
    assert scene.round() == []
    scene.boot(second)
    assert scene.round() == []
    scene.put(workload("b", second["metadata"]["name"], cpu="1", host_port=80))
    assert types(scene.round()) == ["small"]


@pytest.mark.parametrize("busy", [False, True], ids=["a pod that is never placed", "ever new pods"])
def test_launches_wait_for_the_scheduler_but_not_for_ever(busy):
    scene = Scene(pool(), *member(), waiting("fits", cpu="1"), waiting("large", cpu="3"))
    assert scene.round() == scene.round(T0 + LAUNCH_DELAY - 1) == []
    if busy:
        scene.put(waiting("fits too", cpu="1"))
    assert types(scene.round(T0 + LAUNCH_DELAY)) == ["medium"]
    scene.put(waiting("larger", cpu="7"))
    assert types(scene.round(T0 + LAUNCH_DELAY + 1)) == ([] if busy else ["large"])


def test_launches_do_not_wait_for_a_pod_whose_spread_needs_them_first():
    zones = {"key": ZONE, "operator": "In", "values": ["a", "b"]}
    rule = {"labels": {"app": "web"}, "cpu": "100m", "topologySpreadConstraints": [spread("web", ZONE)]}
    full = node("full", labels={ZONE: "b"}, cpu="10m")
    pods = [waiting(f"web-{n}", **rule) for n in range(4)]
    running = workload("first", cpu="100m")
    general = pool(template={"spec": {"requirements": [zones]}})
    [new] = Scene(general, *member(labels={ZONE: "a"}), full, running, *pods).round()
    assert new["metadata"]["labels"][ZONE] == "b"


def test_a_wrong_figure_is_corrected_in_the_very_next_round():
    scene = Scene(pool(), LOGS, waiting(memory="3000Mi"))
    [wrong] = scene.round()
    scene.boot(wrong, memory="3034Mi")
    assert (types([wrong]), types(scene.round())) == (["small"], ["medium"])


def test_nothing_is_planned_while_a_claim_may_exist_unseen():
    scene = Scene(pool(), waiting(cpu="1"))
    [_, plan] = scene.decide()
    [_, create] = plan.actions
    scene.provisioning.record_outcomes([Outcome(create, Result.UNKNOWN)], T0)
    assert [scene.provisioning.creates.resends(T0 + t).actions for t in (0, 1)] == [[], [create]]
    scene.put({"kind": "NodeClaim", **create.body})
    assert scene.round(T0 + 2) == []


def test_a_new_term_resends_no_claim_past_the_limits_that_another_leader_has_used_up():
    scene = Scene(pool(limits={"cpu": "2"}), waiting(cpu="1"))
    [_, create] = scene.decide()[1].actions
    scene.provisioning.record_outcomes([Outcome(create, Result.UNKNOWN)], T0)
    scene.put(*member("by-another-leader"), workload("filler", "by-another-leader", cpu="2"))
    scene.provisioning.start_term()
    assert scene.round(T0 + 20) == []
    assert [event.reason for event in scene.events] == ["NotProvisioned"]


CAPACITY_TYPES = {
    "on demand is allowed too": (["reserved", "on-demand"], {}, ["on-demand"]),
    "spot is allowed too": (["reserved", "on-demand", "spot"], {}, ["spot"]),
    "only reserved": (["reserved"], {}, []),
    "the pod asks for reserved": (["reserved", "on-demand"], {CAPACITY_TYPE: "reserved"}, []),
}


@pytest.mark.parametrize(("allowed", "selector", "want"), CAPACITY_TYPES.values(), ids=CAPACITY_TYPES)
def test_no_node_is_labelled_reserved(allowed, selector, want):
    general = pool()
    general["spec"]["template"]["spec"]["requirements"] = [
        {"key": CAPACITY_TYPE, "operator": "In", "values": allowed}
    ]
    claims = Scene(general, waiting(cpu="1", nodeSelector=selector)).round()
    assert [each["metadata"]["labels"][CAPACITY_TYPE] for each in claims] == want


def test_a_refused_claim_is_reported_on_its_pool():
    scene = Scene(pool(), waiting(cpu="1"))
    [event] = scene.provisioning.record_outcomes(
        [Outcome(scene.decide()[1].actions[1], Result.REFUSED, "no")], T0
    )
    assert (event.about.name, event.reason, event.message) == ("general", "FailedCreate", "no")


def in_vain(scene, now):
    claims = scene.round(now)
    for each in claims:
        scene.cluster.remove(NODE_CLAIM, each["metadata"]["name"])
    return len(claims)


def test_launches_that_do_not_help_are_capped_with_growing_pauses():
    scene = Scene(pool(), waiting(cpu="1"))
    times = (0, 1, 2, 3, 301, 302, 303, 901, 902)
    assert [in_vain(scene, T0 + t) for t in times] == [1, 1, 1, 0, 0, 1, 0, 0, 1]
    assert [event.reason for event in scene.events if event.warning] == ["LaunchesCapped"] * 2
    scene.put(waiting("other", cpu="3"))
    [other] = scene.round(T0 + 903)
    assert other["spec"]["resources"]["requests"]["cpu"] == "3"


def test_launches_that_help_or_are_under_way_are_not_capped():
    scene = Scene(pool())
    for n in range(5):
        scene.put(waiting(f"served-{n}", cpu="2"))
        assert in_vain(scene, T0) == 1
        scene.cluster.remove(POD, f"default/served-{n}")
    for n in range(5):
        scene.put(waiting(f"more-{n}", cpu="2"))
        assert len(scene.round()) == 1


def test_a_stored_claim_still_stands_for_its_pods():
    pod = waiting(
        cpu="1", nodeSelector={"a": "b"}, tolerations=[{"key": "c", "operator": "Exists"}], host_port=80
    )
    written = '{"version":1,"types":["small","medium"],"pods":{"b83f983469":2},"replacements":1}'
    plan = record(claim(annotations={"everynode.io/launch-plan": written})).plan
    assert (plan.types, plan.pods, plan.replacements) == (
        ("small", "medium"),
        {fingerprint(record(pod)): 2},
        1,
    )


def test_shortages_lead_through_every_zone_to_on_demand_without_being_capped():
    choices = {
        "topology.kubernetes.io/zone": ["a", "b", "c"],
        "karpenter.sh/capacity-type": ["spot", "on-demand"],
    }
    requirements = [{"key": key, "operator": "In", "values": values} for key, values in choices.items()]
    scene, tried = Scene(pool(template={"spec": {"requirements": requirements}}), waiting(cpu="1")), []
    for _ in range(4):
        [new] = scene.round()
        name = new["metadata"]["name"]
        tried.append(new["metadata"]["labels"]["karpenter.sh/capacity-type"])
        for labels in scene.lifecycle.plan(name, T0).choices:
            scene.unavailable.add(labels, T0)
        assert [each.events[0].reason for each in scene.lifecycle.plan(name, T0).actions] == ["NoCapacity"]
        scene.cluster.remove(NODE_CLAIM, name)
    assert len(tried) == 4 and "on-demand" in tried


@pytest.mark.parametrize("label", LIFECYCLE_LABELS)
def test_a_first_node_is_sized_for_pods_and_daemons_that_select_karpenters_labels(label):
    selector = {label: "true"}
    daemon = objects.daemonset("logs", cpu="400m", nodeSelector=selector)
    scene = Scene(pool(), daemon, waiting(cpu="1900m", nodeSelector=selector))
    [launched] = scene.round()
    assert (types([launched]), scene.round(T0 + 1)) == (["medium"], [])
    assert label not in launched["metadata"]["labels"]


@pytest.mark.parametrize(("labels", "held"), [({REGISTERED_LABEL: "true"}, 1), ({}, 0)], ids=["new", "0.1.0"])
def test_room_is_held_for_a_daemon_that_waits_for_the_initialized_label(labels, held):
    scene = Scene(pool(), objects.daemonset("logs", nodeSelector=LIFECYCLE_LABELS), *member(labels=labels))
    assert len(scene.state.reservations.of(scene.cluster.nodes["n"]).holds) == held
