import pytest

from everynode.controllers.provisioner.core.karpenter_detection import is_held_by_karpenter
from everynode.controllers.provisioner.core.pool_observer import MATURE_AFTER, observe, with_observations
from everynode.controllers.provisioner.core.pools import plan_pool_update
from everynode.errors import CannotRun
from everynode.files.catalog import parse_catalog
from everynode.model.cron import parse_schedule
from everynode.model.leases import KARPENTER_LEASE
from everynode.model.pool_observations import (
    OBSERVATIONS_ANNOTATION,
    Attempts,
    PoolObservations,
    decode_observations,
    encode_observations,
)
from everynode.model.times import format_instant, parse_instant
from everynode.runtime.settings.provisioner import ProvisionerSettings
from tests.simulation.world import merged
from tests.support import objects
from tests.support.views import T0, record, stored
from tests.unit.controllers.provisioner.scenes import Scene, claim, node, pool, waiting, workload

LATE = {"late": "yes"}
OLD = T0 - MATURE_AFTER
AGENT = objects.daemonset("agent", nodeSelector=LATE)
SHY = objects.daemonset(
    "shy", affinity=objects.node_affinity({"matchExpressions": [{"key": "off", "operator": "DoesNotExist"}]})
)


def knowing(**observations):
    return pool(annotations={OBSERVATIONS_ANNOTATION: encode_observations(PoolObservations(**observations))})


def learnt(*manifests):
    state = Scene(pool(), *manifests).state
    return observe(state, state.pools["general"], T0)


LABELS = {
    "a daemon asks for it": ([AGENT, node(labels=LATE)], LATE),
    "nobody asks for it": ([node(labels=LATE)], {}),
    "it only keeps a daemon away": ([SHY, node(labels={"off": "yes"})], {}),
    "the pool sets it": ([AGENT, pool(template={"metadata": {"labels": LATE}}), node(labels=LATE)], {}),
    "a young node lacks it": ([AGENT, node(labels=LATE), node("o")], LATE),
    "a mature node lacks it": ([AGENT, node(labels=LATE), node("o", created=OLD)], {}),
    "nodes disagree": ([AGENT, node(labels=LATE), node("o", labels={"late": "no"})], {}),
    "no nodes are left": ([AGENT, knowing(late_labels=LATE)], LATE),
    "only a young node is left": ([AGENT, knowing(late_labels=LATE), node()], LATE),
    "it no longer comes": ([AGENT, knowing(late_labels=LATE), node(created=OLD)], {}),
}


@pytest.mark.parametrize(("manifests", "want"), LABELS.values(), ids=LABELS)
def test_late_labels(manifests, want):
    assert learnt(*manifests).late_labels == want


def test_a_label_that_only_one_type_gets_is_learnt_for_that_type():
    observations = learnt(AGENT, node(labels=LATE), node("o", "medium", created=OLD))
    assert (observations.late_labels, observations.late_labels_by_type) == ({}, {"small": LATE})
    known = record(pool(annotations={OBSERVATIONS_ANNOTATION: encode_observations(observations)}))
    assert [
        "late" in known.with_late_labels(record(node(kind=kind)).labels) for kind in ("small", "medium")
    ] == [True, False]


def test_allocatable_is_the_least_of_working_nodes_but_a_failed_device_is_ignored():
    nodes = [node(cpu="1900m", more={"a/gpu": "2"}), node("o", more={"a/gpu": "1"})]
    starting = [node("p", cpu="1", ready=False), node("q", cpu="1"), claim("q", stages=2)]
    assert learnt(*nodes, *starting).allocatable["small"].items() >= {"cpu": 1900, "a/gpu": 2}.items()


def test_types_with_the_same_wrong_memory_are_corrected_together():
    catalog = parse_catalog(b"name,price,cpu,memory,pods\na,1,2,3Gi,9\nb,2,4,3Gi,9\nc,3,2,4Gi,9\n", "test")
    observations = PoolObservations(allocatable={"a": {"cpu": 1000, "memory": 2**31}})
    assert with_observations(record(pool()), observations, catalog).observations.allocatable == {
        **observations.allocatable,
        "b": {"memory": 2**31},
    }


PROXY = {"cpu": 100, "pods": 1}
STATIC = {
    "seen": ([node(), workload(owner=node(), cpu="100m")], PROXY),
    "an ordinary pod": ([node(), workload(cpu="100m")], {}),
    "a young node has none yet": ([knowing(static_requests=PROXY), node()], PROXY),
    "a mature node has none": ([knowing(static_requests=PROXY), node(created=OLD)], {}),
}


@pytest.mark.parametrize(("manifests", "want"), STATIC.values(), ids=STATIC)
def test_static_pods(manifests, want):
    assert learnt(*manifests).static_requests == want


def test_stored_observations_open_and_unreadable_ones_are_learnt_again():
    text = (
        '{"lessons":{"allocatable":{"small":{"cpu":1900}},'
        '"attempts":{"f":{"at":5,"claim":"c","count":2,"generation":1,"pod":"u"}},'
        '"lateLabels":{"a":"b"},"lateLabelsByType":{"small":{"c":"d"}},'
        '"staticPorts":[[80,"TCP","0.0.0.0"]],"staticRequests":{"cpu":100}},"version":1}'
    )
    port = record(workload(host_port=80)).requirements.ports[0]
    attempts = {"f": Attempts(2, 5, "c", "u", 1)}
    want = PoolObservations(
        {"small": {"cpu": 1900}}, {"a": "b"}, {"small": {"c": "d"}}, {"cpu": 100}, (port,), attempts
    )
    assert (decode_observations(text), encode_observations(want)) == (want, text)
    assert {
        decode_observations(each) == PoolObservations() for each in ("", "[", '{"version":2,"lessons":{}}')
    } == {True}


EVERY_FIELD = {
    "disruption.budgets": ([{"nodes": "3"}], "budgets"),
    "disruption.consolidateAfter": ("5m", "consolidate_after"),
    "disruption.consolidationPolicy": ("WhenEmptyOrUnderutilized", "consolidates_underutilized"),
    "limits": ({"cpu": "8"}, "limits"),
    "replicas": (2, None),
    "template.metadata.annotations": ({"a": "b"}, "node_annotations"),
    "template.metadata.labels": ({"a": "b"}, "node_labels"),
    "template.spec.expireAfter": ("1h", "expire_after"),
    "template.spec.nodeClassRef": ({"group": "example.test", "kind": "OtherNodeClass", "name": "a"}, None),
    "template.spec.requirements": ([{"key": "a", "operator": "Exists"}], "requirements"),
    "template.spec.startupTaints": ([{"key": "a", "effect": "NoSchedule"}], "startup_taints"),
    "template.spec.taints": ([{"key": "a", "effect": "NoSchedule"}], "taints"),
    "template.spec.terminationGracePeriod": ("1h", "termination_grace"),
    "weight": (3, "weight"),
}
"""Each field of a NodePool's spec in Karpenter 1.14, with a value and the attribute that must show it."""


@pytest.mark.parametrize("path", EVERY_FIELD)
def test_every_field_is_either_read_or_reported(path):
    written, attribute = EVERY_FIELD[path]
    for name in reversed(path.split(".")):
        written = {name: written}
    edited = record(merged(pool(), {"spec": written}))
    assert edited.unhonoured == (() if attribute else (f"spec.{path}",))
    assert attribute is None or getattr(edited, attribute) != getattr(record(pool()), attribute)


FIELDS = {
    "all honoured": ({"weight": 3, "template": {"spec": {"expireAfter": "Never"}}}, ()),
    "another policy": (
        {"disruption": {"consolidationPolicy": "Balanced"}},
        ("spec.disruption.consolidationPolicy",),
    ),
    "unheard of": ({"replicas": 2, "novel": {}}, ("spec.novel", "spec.replicas")),
}


@pytest.mark.parametrize(("spec", "want"), FIELDS.values(), ids=FIELDS)
def test_fields_that_are_not_honoured_are_reported_once(spec, want):
    scene = Scene(pool(**spec))
    [patch] = plan_pool_update(scene.state, "general", T0).actions
    assert [event.message for event in patch.events] == (
        [f"everynode does not act on {', '.join(want)}."] if want else []
    )
    scene.put(stored(pool(**spec), status=patch.body["status"]))
    assert plan_pool_update(scene.state, "general", T0 + 5).actions == []


@pytest.mark.parametrize(
    ("schedule", "hours", "when", "want"),
    [
        ("@daily", 1, "2027-02-01T00:59:59", True),
        ("@daily", 1, "2027-02-01T01:00:00", False),
        ("0 22 * * fri", 60, "2027-02-01T09:00:00", True),
        ("*/20 3 * FEB *", 0.1, "2027-02-01T03:41:00", True),
        ("0 0 15 * mon", 24, "2027-02-01T12:00:00", True),
        ("0 0 * * 7", 24, "2027-01-31T12:00:00", True),
        ("0 0 30 2 *", 10**6, "2027-02-01T12:00:00", False),
    ],
)
def test_schedules(schedule, hours, when, want):
    assert parse_schedule(schedule).fired_within(hours * 3600, parse_instant(when)) == want


@pytest.mark.parametrize("schedule", ["often", "* * * *", "60 * * * *", "*/0 * * * *", "5-1 * * * *"])
def test_a_wrong_schedule_is_named_and_stops_disruption_but_not_launches(schedule):
    faulty = pool(disruption={"budgets": [{"nodes": "1", "schedule": schedule, "duration": "1h"}]})
    scene = Scene(faulty, claim(), node(), waiting(cpu="6"))
    assert (scene.disrupt(), len(scene.round())) == ([], 1)
    [patch] = plan_pool_update(Scene(faulty).state, "general", T0).actions
    assert patch.events[0].message.startswith(
        "everynode does not act on spec.disruption.budgets[0].schedule. "
        f"No node is disrupted, because {schedule!r} is not a cron schedule"
    )


def lease(age, holder="karpenter-1"):
    spec = f'"holderIdentity":"{holder}","renewTime":"{format_instant(T0 - age)}","leaseDurationSeconds":15'
    return KARPENTER_LEASE.decode(f'{{"spec":{{{spec}}}}}'.encode())


LEASES = {
    "held": (None, lease(5), True),
    "expired": (None, lease(15), False),
    "released": (lease(5), lease(0, ""), False),
    "renewed by a slow clock": (lease(100), lease(98), True),
}


@pytest.mark.parametrize(("old", "new", "want"), LEASES.values(), ids=LEASES)
def test_karpenters_lease(old, new, want):
    assert is_held_by_karpenter(old, new, T0) == want


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"launcher": "ec2"}, "--ec2-launch-template"), ({"leak_after": 0}, "--leak-after")],
)
def test_settings_that_cannot_work(settings, named):
    with pytest.raises(CannotRun, match=named):
        ProvisionerSettings(**settings)
