"""What an EC2NodeClass changes in planning: sizes, zones, readiness and drift."""

import pytest

from everynode.controllers.provisioner.core.node_class_status import failed_status, resolved_status
from everynode.controllers.provisioner.core.node_classes import (
    LAUNCH_RECORD,
    LAUNCH_TEMPLATE,
    NodeClasses,
    image_for,
    launch_record,
    spec_hash,
)
from everynode.controllers.provisioner.core.pool_observer import observe
from everynode.controllers.provisioner.core.pools import plan_pool_update
from everynode.files.catalog import parse_catalog
from everynode.model.catalog import Catalog, InstanceType
from everynode.model.ec2_sizing import GPU_COUNT
from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.node_classes import ZONE_ID, SelectedResources
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.pool_observations import OBSERVATIONS_ANNOTATION, encode_observations
from everynode.solver.simulated_nodes import REGION
from tests.support.views import T0, cluster_of, record, stored
from tests.unit.controllers.provisioner.ec2_objects import REFERENCE, node_class, pool_with_class
from tests.unit.controllers.provisioner.scenes import Scene, claim, node, summary, waiting, workload

AMD64 = [{"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]}]
SUBNETS = [{"id": f"subnet-{zone}", "zone": zone, "zoneID": f"az-{zone}"} for zone in "ab"]


def resolved(ready="True", generation=1, status=None, **spec):
    condition = {"type": "Ready", "status": ready, "message": "no subnet", "observedGeneration": generation}
    found = {
        "subnets": SUBNETS,
        "securityGroups": [{"id": "sg-1"}],
        "amis": [{"id": "ami-1", "requirements": AMD64}],
        "instanceProfile": "node",
        "conditions": [condition],
    }
    return stored(node_class(**spec), status=found | (status or {}))


def scene_of(*manifests):
    return Scene(*manifests, node_classes=True)


def pods(count, **spec):
    return [waiting(f"web-{n}", **spec) for n in range(count)]


def choices_of(scene):
    [created] = scene.round()
    return scene.lifecycle.plan(created["metadata"]["name"], T0).choices


@pytest.mark.parametrize(
    ("enabled", "annotations", "want"),
    [(True, {}, 3), (False, {}, 1), (True, {LAUNCH_TEMPLATE: "own"}, 1)],
    ids=["from the class", "node classes are not in use", "the pool has its own launch template"],
)
def test_nodes_are_sized_by_the_class_only_if_they_are_launched_from_it(enabled, annotations, want):
    pool = pool_with_class(metadata={"annotations": annotations})
    scene = Scene(pool, resolved(kubelet={"maxPods": 2}), *pods(6), node_classes=enabled)
    assert len(scene.round()) == want
    assert scene.round() == []


def test_a_class_that_allows_more_pods_than_the_catalog_gets_no_second_launch():
    scene = scene_of(pool_with_class(), resolved(kubelet={"maxPods": 200}), *pods(150))
    assert len(scene.round()) == 1
    scene.put(waiting("late"))
    assert scene.round() == []


def test_a_type_that_lists_its_gpus_only_as_a_resource_gets_the_image_with_drivers():
    amis = [
        {"id": name, "requirements": [{"key": GPU_COUNT, "operator": operator}]}
        for name, operator in (("ami-standard", "DoesNotExist"), ("ami-nvidia", "Exists"))
    ]
    with_images = resolved(status={"amis": amis})
    listed = InstanceType("g5.xlarge", 1.0, {"cpu": 4000, "memory": 2**34, "nvidia.com/gpu": 1}, {})
    classes = NodeClasses(cluster_of(with_images), Catalog([listed]), enabled=True)
    [row] = classes.catalog_for(record(pool_with_class())).types
    assert image_for(record(with_images), row.labels) == "ami-nvidia"


STUCK = {
    "the class is missing": ([], {}, "EC2NodeClass default does not exist"),
    "it has no status": ([node_class()], {}, "has not been resolved yet"),
    "its status is for an older spec": ([resolved(generation=0)], {}, "has not been resolved yet"),
    "it is not Ready": ([resolved("False")], {}, "is not Ready: no subnet"),
    "it has no image for the architecture": ([resolved()], {"kubernetes.io/arch": "arm64"}, "arch"),
    "it has no subnet in the zone": ([resolved()], {ZONE: "c"}, "zone"),
}


@pytest.mark.parametrize(("manifests", "selector", "words"), STUCK.values(), ids=STUCK)
def test_no_claim_is_created_that_could_not_be_launched(manifests, selector, words):
    scene = scene_of(pool_with_class((ZONE, "a", "b", "c")), *manifests, waiting(nodeSelector=selector))
    assert scene.round() == []
    [event] = scene.events
    assert words in event.message


def test_a_zone_without_a_subnet_gets_no_launch_from_a_launch_template_either():
    scene = Scene(pool_with_class((ZONE, "a", "b", "c")), *pods(4, host_port=80))
    scene.zones = ("b",)
    assert [each["metadata"]["labels"][ZONE] for each in scene.round()] == ["b"] * 4


def test_a_pool_that_requires_a_zone_id_launches_in_that_zone():
    choices = choices_of(scene_of(pool_with_class((ZONE_ID, "az-b")), resolved(), waiting()))
    assert {(each[ZONE], each[ZONE_ID]) for each in choices} == {("b", "az-b")}


RESERVATION, TENANCY = "karpenter.k8s.aws/capacity-reservation-id", "karpenter.k8s.aws/instance-tenancy"
UNSUPPORTED = {
    "reserved capacity, or else on demand": ((CAPACITY_TYPE, "reserved", "on-demand"), 1),
    "a capacity reservation": ((RESERVATION, "cr-1"), 0),
    "a placement group": (("karpenter.k8s.aws/placement-group-id", "pg-1"), 0),
    "dedicated tenancy, or else shared": ((TENANCY, "dedicated", "default"), 1),
    "dedicated tenancy": ((TENANCY, "dedicated"), 0),
}


@pytest.mark.parametrize(("requirement", "launches"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_a_label_that_no_launch_makes_true_is_reported_and_never_set(requirement, launches):
    key, value, *_ = requirement
    scene = scene_of(pool_with_class(requirement), resolved(), waiting())
    [patch] = plan_pool_update(scene.state, "general", T0).actions
    assert [each.message for each in patch.events] == [f"It cannot launch a node with {key}={value}."]
    assert [each["metadata"]["labels"][key] == value for each in scene.round()] == [False] * launches


@pytest.mark.parametrize(("region", "launches"), [("eu-west-1", 1), ("us-east-1", 0)])
def test_a_pod_may_select_the_region_of_the_subnets(region, launches):
    in_ireland = resolved(status={"subnets": [{"id": "subnet-a", "zone": "eu-west-1a"}]})
    scene = scene_of(pool_with_class(), in_ireland, waiting(nodeSelector={REGION: region}))
    assert len(scene.round()) == launches


def test_a_types_capacity_follows_the_class_and_has_no_efa_devices():
    efa, disk = "vpc.amazonaws.com/efa", {"deviceName": "/dev/xvda", "ebs": {"volumeSize": "100Gi"}}
    catalog = parse_catalog(f"name,price,cpu,memory,pods,{efa}\nbig,1,8,8Gi,50,1".encode(), "types.csv")
    classes = NodeClasses(
        cluster_of(resolved(kubelet={"maxPods": 9}, blockDeviceMappings=[disk])), catalog, True
    )
    [sized] = classes.catalog_for(record(pool_with_class())).types
    assert (efa in catalog.types[0].allocatable, efa in sized.allocatable) == (True, False)
    assert (sized.capacity["pods"], sized.capacity["ephemeral-storage"]) == (9, 89 * 1024**3)


SPREAD = {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}}
ZONES = {
    "any zone will do": ([], {}, {"a", "b"}),
    "the pool allows one": ([(ZONE, "b", "c")], {}, {"b"}),
    "the pod selects one": ([], {"nodeSelector": {ZONE: "b"}}, {"b"}),
    "the pod spreads over zones": ([], {"topologySpreadConstraints": [SPREAD]}, {"a"}),
}


@pytest.mark.parametrize(("requirements", "spec", "want"), ZONES.values(), ids=ZONES)
def test_the_zones_that_a_launch_may_use(requirements, spec, want):
    choices = choices_of(scene_of(pool_with_class(*requirements), resolved(), waiting(**spec)))
    assert {each[ZONE] for each in choices} == want
    assert {each[INSTANCE_TYPE] for each in choices[: len(want)]} == {"small"}, (
        "another zone before a dearer type"
    )


def test_spot_can_be_unavailable_for_every_type_and_zone():
    scene = scene_of(pool_with_class((CAPACITY_TYPE, "on-demand", "spot")), resolved(), waiting(cpu="1"))
    scene.unavailable.add({CAPACITY_TYPE: "spot"}, T0)
    assert {each[CAPACITY_TYPE] for each in choices_of(scene)} == {"on-demand"}


def test_a_pool_falls_back_to_on_demand_when_spot_has_no_capacity():
    scene = scene_of(pool_with_class((CAPACITY_TYPE, "on-demand", "spot")), resolved(), waiting(cpu="1"))
    [first] = scene.round()
    name = first["metadata"]["name"]
    for labels in scene.lifecycle.plan(name, T0).choices:
        assert labels[CAPACITY_TYPE] == "spot"
        scene.unavailable.add(labels, T0)
    assert summary(scene.lifecycle.plan(name, T0)) == [f"Delete NodeClaim {name} NoCapacity"]
    scene.put(stored(first, deleted=T0))
    [second] = scene.round()
    assert (
        second["metadata"]["labels"].items() >= {CAPACITY_TYPE: "on-demand", INSTANCE_TYPE: "small"}.items()
    )


def launched_from(manifest):
    annotations = launch_record(spec_hash(record(manifest)), "ami-1", "subnet-a", ["sg-1"])
    return claim(annotations=annotations, spec={"nodeClassRef": REFERENCE})


DRIFT = {
    "nothing changed": (resolved(), ""),
    "a selector changed, but selects the same": (resolved(subnetSelectorTerms=[{"id": "subnet-a"}]), ""),
    "the user data changed": (resolved(userData="x"), "has changed"),
    "a field that is not honoured changed": (resolved(cpuOptions={"coreCount": 2}), ""),
    "a newer image": (
        resolved(status={"amis": [{"id": "ami-2", "requirements": AMD64}]}),
        "ami-2, not ami-1",
    ),
    "its subnet is no longer selected": (resolved(status={"subnets": SUBNETS[1:]}), "subnet-a"),
    "another subnet is no longer selected": (resolved(status={"subnets": SUBNETS[:1]}), ""),
    "other security groups": (resolved(status={"securityGroups": [{"id": "sg-2"}]}), "security groups"),
    "the class is not Ready": (resolved("False", userData="x"), ""),
}


@pytest.mark.parametrize(("now", "words"), DRIFT.values(), ids=DRIFT)
def test_drift(now, words):
    state = scene_of(now, launched_from(node_class())).state
    drift = state.node_classes.drift(state.claims["n"])
    assert words in drift and bool(drift) == bool(words)


@pytest.mark.parametrize(
    ("now", "replacements"), [(resolved(), 0), (resolved(userData="x"), 1)], ids=["same", "edited"]
)
def test_a_node_that_has_drifted_from_its_class_gets_a_replacement(now, replacements):
    scene = scene_of(pool_with_class(), now, launched_from(node_class()), node(), workload(cpu="1"))
    scene.disrupt()
    assert len(scene.created) == replacements


STORED = '{"version":1,"specHash":"1064191c4c","image":"ami-1","subnet":"subnet-a","securityGroups":["sg-1"]}'


@pytest.mark.parametrize(
    ("annotations", "want"),
    [({LAUNCH_RECORD: STORED}, [False, True]), ({}, [False, False]), ({LAUNCH_RECORD: "{"}, [False, False])],
    ids=["a stored record keeps opening", "launched by an earlier release", "unreadable"],
)
def test_only_a_claim_with_a_launch_record_can_drift(annotations, want):
    old = claim(annotations=annotations, spec={"nodeClassRef": REFERENCE})
    states = [scene_of(each, old).state for each in (resolved(), resolved(userData="x"))]
    assert [bool(state.node_classes.drift(state.claims["n"])) for state in states] == want


def test_sizes_that_were_observed_are_dropped_when_the_class_changes():
    scene = scene_of(pool_with_class(), resolved(), launched_from(node_class()), node(pods=29))
    before = observe(scene.state, scene.state.pools["general"], T0)
    assert before.allocatable["small"]["pods"] == 29
    pool = pool_with_class()
    pool["metadata"]["annotations"][OBSERVATIONS_ANNOTATION] = encode_observations(before)
    scene.put(pool, resolved(kubelet={"maxPods": 110}))
    assert observe(scene.state, scene.state.pools["general"], T0).allocatable == {}


@pytest.mark.parametrize(
    ("enabled", "manifests", "ready", "ignored"),
    [(True, [resolved()], "True", False), (True, [], "False", False), (False, [resolved()], "True", True)],
)
def test_a_pool_says_whether_its_class_is_ready_or_ignored(enabled, manifests, ready, ignored):
    state = Scene(pool_with_class(), *manifests, node_classes=enabled).state
    [patch] = plan_pool_update(state, "general", T0).actions
    conditions = {each["type"]: each for each in patch.body["status"]["conditions"]}
    assert conditions["Ready"]["status"] == ready
    assert ("nodeClassRef" in conditions["FieldsHonoured"]["message"]) == ignored


def test_a_status_is_written_once_and_survives_a_failed_lookup():
    selected = record(resolved()).selected
    [patch] = resolved_status(record(node_class()), selected, ["spec.cpuOptions"], T0).actions
    assert [event.reason for event in patch.events] == ["FieldsNotHonoured"]
    written = record(stored(node_class(), status=patch.body["status"]))
    assert summary(resolved_status(written, selected, ["spec.cpuOptions"], T0 + 60)) == []
    assert summary(failed_status(written, "Throttling", T0)) == ["LookupFailed"]
    assert summary(failed_status(record(node_class()), "no", T0)) == [
        "Patch EC2NodeClass default LookupFailed"
    ]

    [patch] = resolved_status(written, SelectedResources(amis=selected.amis), [], T0).actions
    assert patch.body["status"]["subnets"] is None
    assert patch.events[0].message == "its selectors match no subnet and no security group"
