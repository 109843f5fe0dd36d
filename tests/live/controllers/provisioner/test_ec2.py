"""The EC2 launcher, on a moto server. No real cloud is involved."""

import asyncio
import copy
import functools
import json
import os
import time
from types import SimpleNamespace

import boto3
import pytest
from moto.ec2.models import ec2_backends
from moto.ssm.models import ssm_backends

from everynode.controllers.provisioner.cloud.ec2.instances import CLAIM_UID_TAG, CLUSTER_TAG
from everynode.controllers.provisioner.cloud.ec2.interruption_loop import InterruptionLoop
from everynode.controllers.provisioner.cloud.ec2.launch_templates import UNUSED_FOR
from everynode.controllers.provisioner.cloud.ec2.launcher import Ec2
from everynode.controllers.provisioner.cloud.ec2.node_class_loop import NodeClassLoop
from everynode.controllers.provisioner.cloud.launcher import LauncherFailed, launch_once
from everynode.controllers.provisioner.core.ec2_spec import launch_spec
from everynode.controllers.provisioner.core.node_class_status import resolved_status
from everynode.controllers.provisioner.core.node_classes import LAUNCH_TEMPLATE, NodeClasses
from everynode.model.catalog import Catalog
from everynode.model.karpenter import CAPACITY_TYPE, POOL_LABEL, UNREGISTERED
from everynode.model.machines import Machine
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.runtime.settings.provisioner import ProvisionerSettings
from everynode.sandbox.cluster import in_place_of_stock
from tests.live.controllers.provisioner.cloud import REGION, Cloud, overrides_of
from tests.live.controllers.provisioner.steps import QUICK, WITHOUT_PROVISIONER, pool, running, said, scale
from tests.support import objects
from tests.support.plane import condition, eventually, stays
from tests.support.processes import metric
from tests.support.views import cluster_of, put, record, stored
from tests.unit.controllers.provisioner.ec2_objects import DISCOVERY, REFERENCE, node_class, pool_with_class

ACCOUNT = "123456789012"
ZONES = [f"{REGION}a", f"{REGION}b"]
SMALL, LARGE = {INSTANCE_TYPE: "c5.large"}, {INSTANCE_TYPE: "c5.xlarge"}


def add_what_a_node_class_selects(cloud, vpc):
    ec2 = cloud.ec2
    cloud.spare_subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.8.0/25", AvailabilityZone=ZONES[0])[
        "Subnet"
    ]["SubnetId"]
    cloud.group = ec2.create_security_group(GroupName="nodes", Description="nodes", VpcId=vpc)["GroupId"]
    tags = [{"Key": key, "Value": value} for key, value in DISCOVERY.items()]
    ec2.create_tags(Resources=[*cloud.subnets, cloud.spare_subnet, cloud.group], Tags=tags)
    role = cloud.client("iam").create_role(RoleName="node", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    cloud.client("eks").create_cluster(
        name="prod",
        version="1.34",
        roleArn=role,
        resourcesVpcConfig={"subnetIds": cloud.subnets},
        kubernetesNetworkConfig={"serviceIpv4Cidr": "172.20.0.0/16"},
    )
    cloud.gpu_image = ec2.register_image(Name="node-gpu")["ImageId"]
    # The API refuses to write under /aws, so the public parameters are put straight into moto.
    parameters = ssm_backends[ACCOUNT][REGION]._parameters
    folder = "/aws/service/eks/optimized-ami/1.34/amazon-linux-2023/x86_64"
    for variant, image in (("standard", cloud.image), ("nvidia", cloud.gpu_image)):
        # moto does not store an image's architecture or owner when it is registered.
        registered = ec2_backends[ACCOUNT][REGION].amis[image]
        registered.architecture, registered.owner_id = "x86_64", ACCOUNT
        cloud.client("ssm").put_parameter(Name=f"/images/{variant}", Value=image, Type="String")
        public = copy.copy(parameters[f"/images/{variant}"][-1])
        public.name = f"{folder}/{variant}/recommended/image_id"
        parameters[public.name] = [public]
    cloud.sqs = cloud.client("sqs")
    cloud.queue = cloud.sqs.create_queue(QueueName="notices")["QueueUrl"]


@pytest.fixture(scope="module")
def module_cloud(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        cloud = Cloud(tmp_path_factory.mktemp("aws") / "absent")
        for name, value in cloud.environment.items():
            patch.setenv(name, value)
        # A new session takes most of a second to load EC2's API model, so the launchers share one.
        patch.setattr(boto3, "Session", functools.cache(boto3.Session))
        cloud.connect()
        ec2 = cloud.ec2
        vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        cloud.subnets = [
            ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.0.{n}.0/24", AvailabilityZone=zone)["Subnet"][
                "SubnetId"
            ]
            for n, zone in enumerate(ZONES)
        ]
        cloud.image = ec2.register_image(Name="node")["ImageId"]
        ec2.create_launch_template(LaunchTemplateName="nodes", LaunchTemplateData={"ImageId": cloud.image})
        add_what_a_node_class_selects(cloud, vpc)
        yield cloud
        cloud.close()


@pytest.fixture
def cloud(module_cloud):
    cloud = module_cloud
    cloud.refusing, cloud.losing_answers = lambda request: None, 0
    cloud.fleet_errors = lambda override: None
    if left := [each["InstanceId"] for each in cloud.instances()]:
        cloud.ec2.terminate_instances(InstanceIds=left)
    cloud.requests.clear()
    return cloud


def launcher(subnets=(), template="nodes", may_act=True, cluster=None, **flags):
    settings = ProvisionerSettings(launcher="ec2", ec2_launch_template=template, ec2_subnet=subnets, **flags)
    node_classes = NodeClasses(cluster or cluster_of(), Catalog(()), bool(settings.ec2_cluster_name))
    return Ec2(settings, node_classes, lambda: "ours", lambda: may_act)


def claim(name="a", annotations=None, labels=None):
    labels, spec = {POOL_LABEL: "general", **(labels or {})}, {"nodeClassRef": REFERENCE}
    return record(
        objects.manifest("karpenter.sh/v1", "NodeClaim", name, None, labels, annotations, spec=spec)
    )


async def launch(ec2, for_claim, *choices, short=None):
    """`short` collects each choice that had no capacity, with the reason."""
    return await ec2.launch(for_claim, choices, lambda *refused: short.append(refused))


async def test_an_instance_comes_from_the_template_with_tags_and_in_the_zone_asked_for(cloud):
    ec2 = launcher(cloud.subnets)
    machine = await launch(ec2, claim(), {**SMALL, ZONE: ZONES[1], CAPACITY_TYPE: "spot"})
    [instance] = cloud.instances()
    assert machine.provider_id == f"aws:///{ZONES[1]}/{instance['InstanceId']}"
    assert (instance["ImageId"], instance["InstanceType"]) == (cloud.image, "c5.large")
    assert (instance["SubnetId"], instance["InstanceLifecycle"]) == (cloud.subnets[1], "spot")
    assert instance["Tags"].items() >= {CLUSTER_TAG: "ours", CLAIM_UID_TAG: claim().uid}.items()
    assert [each.provider_id for each in await ec2.machines()] == [machine.provider_id]
    assert await ec2.zones() == ZONES
    short = []
    assert await launch(ec2, claim("b"), {**SMALL, ZONE: "elsewhere"}, short=short) is None
    assert [why for _, why in short] == ["no --ec2-subnet is in elsewhere"]


async def test_a_pool_may_name_its_own_template_and_a_template_its_own_subnet(cloud):
    data = {"ImageId": cloud.image, "NetworkInterfaces": [{"DeviceIndex": 0, "SubnetId": cloud.subnets[1]}]}
    made = cloud.ec2.create_launch_template(LaunchTemplateName="other", LaunchTemplateData=data)
    template = made["LaunchTemplate"]["LaunchTemplateId"]
    assert (await launcher().zones(), await launcher(template="other").zones()) == ([], [ZONES[1]])
    await launch(launcher(), claim(annotations={LAUNCH_TEMPLATE: f"{template}:1"}), SMALL)
    [request] = cloud.launch_requests()
    assert (request["LaunchTemplate.LaunchTemplateId"], request["LaunchTemplate.Version"]) == (template, "1")


async def test_a_token_is_repeated_only_with_the_same_request(cloud):
    """moto ignores tokens, so this looks at what is sent."""
    for name, labels in (("a", SMALL), ("a", SMALL), ("a", LARGE), ("b", SMALL)):
        await launch(launcher(cloud.subnets), claim(name), labels)
    first, again, *others = cloud.launch_requests()
    assert first == again
    assert len({each["ClientToken"] for each in (first, *others)}) == 3
    assert len(first["ClientToken"]) <= 64


async def test_a_shortage_moves_on_and_a_lost_answer_makes_no_second_instance(cloud):
    ec2, short = launcher(cloud.subnets), []
    cloud.refusing = lambda request: (
        "InsufficientInstanceCapacity" if request["InstanceType"] == "c5.large" else None
    )
    cloud.losing_answers = 1

    def start():
        return launch_once(ec2, claim(), [SMALL, LARGE], lambda labels, _: short.append(labels))

    with pytest.raises(LauncherFailed, match="InternalError"):
        await start()
    assert [each["InstanceType"] for each in cloud.launch_requests()] == ["c5.large", "c5.large", "c5.xlarge"]
    cloud.refusing = lambda request: None
    machine = await start()
    assert (machine.labels[INSTANCE_TYPE], len(cloud.instances()), short) == ("c5.xlarge", 1, [SMALL])


async def test_only_its_own_instances_are_listed_or_terminated(cloud):
    ec2 = launcher()
    tags = ({"Name": "database"}, {CLUSTER_TAG: "theirs", CLAIM_UID_TAG: claim().uid}, {CLUSTER_TAG: "ours"})
    strangers = {cloud.start(each) for each in tags}
    machine = await launch(ec2, claim(), SMALL)
    assert [each.provider_id for each in await ec2.machines(claim().uid)] == [machine.provider_id]
    for each in (machine, machine, *(Machine(f"aws:///z/{name}", claim().uid, {}, 0) for name in strangers)):
        await ec2.terminate(each)
    assert {each["InstanceId"] for each in cloud.instances()} == strangers
    assert await ec2.machines() == []


async def test_an_instance_that_is_shutting_down_has_not_gone_and_is_not_taken_for_a_launch(cloud):
    ec2 = launcher()
    first = await launch(ec2, claim(), SMALL)
    assert not await ec2.terminate(first)
    # moto skips this state.
    state = ec2_backends[ACCOUNT][REGION].get_instance(first.provider_id.rpartition("/")[2])._state
    state.name = "shutting-down"
    [listed] = await ec2.machines(claim().uid)
    assert (listed.shutting_down, await ec2.terminate(listed)) == (True, False)
    second = await launch_once(ec2, claim(), [SMALL], None)
    state.name = "terminated"
    assert (second.provider_id != first.provider_id, await ec2.terminate(first)) == (True, True)
    assert len(cloud.sent("TerminateInstances")) == 1


async def test_nothing_changes_while_everynode_may_not_act(cloud):
    machine, held = await launch(launcher(), claim(), SMALL), launcher(may_act=False)
    for call in (launch(held, claim("b"), SMALL), held.terminate(machine)):
        with pytest.raises(LauncherFailed, match="may not act"):
            await call
    assert len(cloud.instances()) == 1


async def test_a_throttled_call_is_repeated_unchanged_until_it_gets_through(cloud):
    cloud.refusing = lambda request: "RequestLimitExceeded" if len(cloud.launch_requests()) < 3 else None
    await launch(launcher(), claim(), SMALL)
    first, *again = cloud.launch_requests()
    assert (again, len(cloud.instances())) == ([first, first], 1)


async def with_node_class(**spec):
    """Return a launcher whose cache has the resolved node class, and what the class selects."""
    cluster, manifest = cluster_of(), node_class(**spec)
    ec2 = launcher(template="", cluster=cluster, ec2_cluster_name="prod")
    selected = await ec2.resolver.resolve(launch_spec(record(manifest)), time.time())
    [patch] = resolved_status(record(manifest), selected, [], time.time()).actions
    status = {name: value for name, value in patch.body["status"].items() if value is not None}
    cluster.put(patch.kind, record(stored(manifest, status=status)))
    return ec2, selected


def everywhere(*types):
    return [{**each, ZONE: zone} for each in types for zone in ZONES]


async def test_selectors_find_subnets_groups_images_and_a_profile(cloud):
    _, found = await with_node_class()
    assert {each.id for each in found.subnets} == {*cloud.subnets, cloud.spare_subnet}
    assert [each.id for each in found.security_groups] == [cloud.group]
    assert {each.id: str(each.requirements[1]) for each in found.amis} == {
        cloud.image: "karpenter.k8s.aws/instance-gpu-count DoesNotExist",
        cloud.gpu_image: "karpenter.k8s.aws/instance-gpu-count Exists",
    }
    assert (await with_node_class())[1] == found
    [profile] = cloud.client("iam").list_instance_profiles()["InstanceProfiles"]
    assert (profile["InstanceProfileName"], profile["Roles"][0]["RoleName"]) == (
        found.instance_profile,
        "node",
    )

    _, found = await with_node_class(
        subnetSelectorTerms=[
            {"id": cloud.subnets[1]},
            {"tags": {"karpenter.sh/discovery": "*", "absent": "x"}},
        ],
        securityGroupSelectorTerms=[{"name": "nodes"}, {"id": cloud.group}],
        amiSelectorTerms=[{"ssmParameter": "/images/nvidia"}, {"ssmParameter": "/absent"}],
        amiFamily="Custom",
        role=None,
        instanceProfile="own",
    )
    ids = [[each.id for each in group] for group in (found.subnets, found.security_groups, found.amis)]
    assert (ids, found.instance_profile) == ([[cloud.subnets[1]], [cloud.group], [cloud.gpu_image]], "own")


async def test_an_image_is_found_by_name_only_among_trusted_owners(cloud):
    _, found = await with_node_class(amiFamily="AL2023", amiSelectorTerms=[{"name": "node-g*"}])
    assert [each.id for each in found.amis] == [cloud.gpu_image]
    [request] = cloud.sent("DescribeImages")
    assert (request["Owner.1"], request["Owner.2"]) == ("self", "amazon")


@pytest.mark.parametrize(
    ("capacity_type", "option", "strategy"),
    [("on-demand", "OnDemandOptions", "prioritized"), ("spot", "SpotOptions", "price-capacity-optimized")],
)
async def test_one_fleet_offers_every_type_in_every_zone(cloud, capacity_type, option, strategy):
    ec2, _ = await with_node_class(tags={"team": "a"}, context="reserved")
    short, unknown = [], {INSTANCE_TYPE: "z9.large", ZONE: ZONES[0]}
    wanted = claim(labels={CAPACITY_TYPE: capacity_type})
    machine = await launch(ec2, wanted, unknown, *everywhere(SMALL, LARGE), short=short)
    assert short == [(unknown, f"EC2 does not offer it in {ZONES[0]}")]

    [request], [instance] = cloud.sent("CreateFleet"), cloud.instances()
    assert [(each["InstanceType"], each["SubnetId"], each["ImageId"]) for each in overrides_of(request)] == [
        (name, subnet, cloud.image) for name in ("c5.large", "c5.xlarge") for subnet in cloud.subnets
    ]
    assert (request["Type"], request[f"{option}.AllocationStrategy"], request["Context"]) == (
        "instant",
        strategy,
        "reserved",
    )
    assert instance.get("InstanceLifecycle", "on-demand") == capacity_type
    assert instance["Tags"].items() >= {"team": "a", "kubernetes.io/cluster/prod": "owned"}.items()
    assert machine.provider_id == f"aws:///{ZONES[0]}/{instance['InstanceId']}"
    assert [each.provider_id for each in await ec2.machines(wanted.uid)] == [machine.provider_id]


async def test_a_fleet_moves_on_from_a_full_subnet_and_from_a_zone_without_capacity(cloud):
    ec2, _ = await with_node_class()
    short, codes = (
        [],
        {cloud.subnets[0]: "InsufficientFreeAddressesInSubnet", cloud.subnets[1]: "Unsupported"},
    )
    cloud.fleet_errors = lambda override: codes.get(override["SubnetId"])
    assert await launch(ec2, claim(), *everywhere(SMALL), short=short) is None
    assert [labels[ZONE] for labels, _ in short] == [ZONES[1]], "the first zone has another subnet"
    await launch(ec2, claim(), *everywhere(SMALL), short=short)
    assert [each["SubnetId"] for each in cloud.instances()] == [cloud.spare_subnet]

    codes = {cloud.spare_subnet: "InsufficientInstanceCapacity"}
    machine = await launch(ec2, claim("b"), *everywhere(SMALL), short=short)
    assert (machine.labels[ZONE], short[-1][0][ZONE]) == (ZONES[1], ZONES[0])


async def test_an_account_that_may_not_use_spot_has_no_spot_capacity_for_any_type(cloud):
    ec2, short = (await with_node_class())[0], []
    cloud.fleet_errors = lambda override: "AuthFailure.ServiceLinkedRoleCreationNotPermitted"
    assert await launch(ec2, claim(labels={CAPACITY_TYPE: "spot"}), *everywhere(SMALL), short=short) is None
    assert [labels for labels, _ in short] == [*everywhere(SMALL), {CAPACITY_TYPE: "spot"}]


async def test_a_fleets_token_changes_only_after_an_answer_that_nothing_was_launched(cloud):
    ec2, _ = await with_node_class()

    def start():
        return launch_once(ec2, claim(), everywhere(SMALL), None)

    cloud.refusing = lambda request: "InternalError"
    with pytest.raises(LauncherFailed, match="InternalError"):
        await start()
    cloud.refusing, cloud.fleet_errors = lambda request: None, lambda override: "InvalidParameterValue"
    with pytest.raises(LauncherFailed, match="InvalidParameterValue"):
        await start()
    cloud.fleet_errors, cloud.losing_answers = lambda override: None, 1
    with pytest.raises(LauncherFailed, match="InternalError"):
        await start()
    machine = await start()
    first, second, third = (each["ClientToken"] for each in cloud.sent("CreateFleet"))
    assert first == second != third
    assert len(cloud.instances()) == 1
    assert json.loads(machine.annotations["everynode.io/ec2-launch"])["image"] == cloud.image


async def test_claims_share_a_launch_template_that_is_deleted_once_unused_and_made_again_if_lost(cloud):
    def templates():
        return {
            each["LaunchTemplateName"] for each in cloud.ec2.describe_launch_templates()["LaunchTemplates"]
        }

    ec2, _ = await with_node_class(userData="echo shared")
    before = templates()
    for name in "ab":
        await launch(ec2, claim(name), *everywhere(SMALL))
    [ours] = templates() - before
    assert len(cloud.sent("CreateLaunchTemplate")) == 1

    cloud.ec2.delete_launch_template(LaunchTemplateName=ours)
    with pytest.raises(LauncherFailed, match="InvalidLaunchTemplateName"):
        await launch(ec2, claim("c"), *everywhere(SMALL))
    await launch(ec2, claim("c"), *everywhere(SMALL))

    await ec2.templates.delete_unused(time.time())
    assert ours in templates()
    await ec2.templates.delete_unused(time.time() + UNUSED_FOR)
    assert templates() == {name for name in before if not name.startswith("everynode-")}


def spot_warning(instance):
    kind = "EC2 Spot Instance Interruption Warning"
    return json.dumps({"source": "aws.ec2", "detail-type": kind, "detail": {"instance-id": instance}})


async def test_a_message_stays_in_the_queue_until_it_has_been_dealt_with(cloud):
    queue = cloud.sqs.create_queue(QueueName="mixed")["QueueUrl"]
    for body in (spot_warning("i-done"), spot_warning("i-failed"), "not JSON"):
        cloud.sqs.send_message(QueueUrl=queue, MessageBody=body)

    def handle(notice):
        return asyncio.sleep(0, notice.instances == ("i-done",))

    await InterruptionLoop(launcher(ec2_interruption_queue="mixed").aws, "mixed", handle).poll()
    counts = cloud.sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]
    assert sum(int(counts[f"ApproximateNumberOfMessages{each}"]) for each in ("", "NotVisible")) == 1


async def test_the_loop_writes_a_node_classs_status_and_reports_a_spec_that_it_cannot_use(cloud):
    too_deep = node_class(amiFamily="Bottlerocket", userData="a = " + "[" * 9999)
    too_deep["metadata"]["name"] = "breaks-the-parser"
    cluster, plans = cluster_of(too_deep, node_class(cpuOptions={})), asyncio.Queue()

    async def run(plan):
        plans.put_nowait(plan)
        return []

    async def conditions():
        [patch] = (await plans.get()).actions
        return {each["type"]: each["reason"] for each in patch.body["status"]["conditions"]}

    executor = SimpleNamespace(run=run, until_acting=lambda: asyncio.sleep(0))
    context = SimpleNamespace(
        cluster=cluster, executor=executor, now=time.time, leadership=SimpleNamespace(leading=True)
    )
    ec2 = launcher(cluster=cluster, ec2_cluster_name="prod")
    loop = asyncio.create_task(NodeClassLoop(context, ec2, lambda *_: None).run())
    try:
        assert await conditions() == {"Ready": "Ready", "FieldsHonoured": "FieldsNotHonoured"}
        edited = node_class(amiFamily="AL2")
        edited["metadata"]["generation"] = 2
        put(cluster, edited)
        assert await conditions() == {"Ready": "InvalidSpec"}
    finally:
        loop.cancel()


def test_the_provisioner_launches_from_a_node_class_and_replaces_an_interrupted_instance(cloud, bare):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": schema,
    }
    names = {"kind": "EC2NodeClass", "plural": "ec2nodeclasses"}
    spec = {"group": "karpenter.k8s.aws", "scope": "Cluster", "names": names, "versions": [version]}
    definition = "CustomResourceDefinition", "ec2nodeclasses.karpenter.k8s.aws"
    bare.create(objects.manifest("apiextensions.k8s.io/v1", *definition, spec=spec))
    path = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses"
    eventually(lambda: bare.request("GET", path))
    bare.request("POST", path, node_class(kubelet={"maxPods": 9}, cpuOptions={}))
    flags = ("--launcher", "ec2", "--ec2-cluster-name", "prod", "--ec2-interruption-queue", cloud.queue)
    bare.everynode(*in_place_of_stock(), *flags, *QUICK, env=cloud.environment)

    def launched():
        [only] = [each for each in bare.list("NodeClaim") if "deletionTimestamp" not in each["metadata"]]
        assert only["status"]["providerID"]
        return record(only)

    bare.create(pool_with_class((CAPACITY_TYPE, "spot", "on-demand"), (INSTANCE_TYPE, "c5.large")))
    cloud.fleet_errors = lambda each: (
        "InsufficientInstanceCapacity" if each["SubnetId"] != cloud.subnets[1] else None
    )
    bare.create(objects.deployment("web", cpu="1"))
    first = eventually(launched)
    assert (first.labels[ZONE], first.labels[CAPACITY_TYPE], first.allocatable["pods"]) == (
        ZONES[1],
        "spot",
        9,
    )
    assert "spec.cpuOptions" in condition(bare.request("GET", f"{path}/default"), "FieldsHonoured")["message"]

    cloud.sqs.send_message(
        QueueUrl=cloud.queue, MessageBody=spot_warning(first.provider_id.rpartition("/")[2])
    )
    assert "two minutes" in said(bare, "Interrupted")
    second = eventually(lambda: (each := launched()).uid != first.uid and each)
    assert second.labels[CAPACITY_TYPE] == "on-demand", (
        "spot is unavailable in one zone, and interrupted in the other"
    )
    eventually(
        lambda: [each["InstanceId"] for each in cloud.instances()], [second.provider_id.rpartition("/")[2]]
    )


def test_the_provisioner_launches_matches_sweeps_and_terminates(cloud, bare):
    ours = bare.get("Namespace", "kube-system")["metadata"]["uid"]
    stranger = cloud.start({CLUSTER_TAG: "theirs", CLAIM_UID_TAG: "x"})
    cloud.start({CLUSTER_TAG: ours, CLAIM_UID_TAG: "a claim that is gone"})
    flags = ("--launcher", "ec2", "--ec2-launch-template", "nodes", "--ec2-subnet", cloud.subnets[1])
    bare.everynode(*WITHOUT_PROVISIONER)
    run = bare.everynode(
        "--components", "provisioner", *flags, "--leak-after", "2s", *QUICK, env=cloud.environment
    )

    def instances():
        return {each["InstanceId"] for each in cloud.instances()} - {stranger}

    def launched():
        [only] = [each for each in bare.list("NodeClaim") if "deletionTimestamp" not in each["metadata"]]
        return only["status"]["providerID"]

    eventually(instances, set())
    eventually(lambda: metric(run, "everynode_provisioner_leaks_total"), 1)

    bare.create(pool(template={"metadata": {"labels": {"team": "a"}}}))
    bare.create(objects.deployment("web", cpu="1", nodeSelector={"team": "a"}))
    lost = eventually(launched)
    cloud.ec2.terminate_instances(InstanceIds=list(instances()))
    assert lost in said(bare, "Gone")
    provider_id = eventually(lambda: launched() != lost and launched())
    assert provider_id == f"aws:///{ZONES[1]}/{instances().pop()}"

    bare.create(objects.node("ip-10-0-1-7", taints=[f"{UNREGISTERED}:NoExecute"], providerID=provider_id))
    [pod] = running(bare, "web", 1)
    assert pod["spec"]["nodeName"] == "ip-10-0-1-7"
    stays(lambda: len(instances()), 1)

    scale(bare, "web", 0)
    eventually(lambda: bare.list("Node") + bare.list("NodeClaim"), [])
    assert [each["InstanceId"] for each in cloud.instances()] == [stranger]
