"""Every field of an EC2NodeClass changes the launch template, is tested on moto, or is reported."""

import base64
import email
import re
import tomllib

import botocore.session
import pytest
import yaml
from botocore.validate import validate_parameters

from everynode.controllers.provisioner.cloud.ec2.launch_templates import template_data
from everynode.controllers.provisioner.cloud.ec2.user_data import EksCluster
from everynode.controllers.provisioner.core.ec2_spec import launch_spec, unhonoured_fields
from everynode.model.node_classes import SecurityGroup, SelectedResources
from tests.support import objects
from tests.support.pages import ROOT
from tests.support.views import record
from tests.unit.controllers.provisioner.ec2_objects import node_class
from tests.unit.controllers.provisioner.scenes import claim

CLUSTER = EksCluster("prod", "1.34", "https://prod.example.test", "Q0E=", "172.20.0.0/16")
SELECTED = SelectedResources(security_groups=(SecurityGroup("sg-1"),), instance_profile="node")
CLAIM = record(claim(spec={"taints": [objects.taint("team=a:NoSchedule")]}))
LABELS = {"team": "a", "karpenter.sh/nodepool": "general", "kubernetes.io/arch": "amd64"}
CHOICES = [LABELS | {"example.test/size": size} for size in "12"]
BOTTLEROCKET = {"amiSelectorTerms": [{"alias": "bottlerocket@latest"}]}
CUSTOM = {"amiFamily": "Custom", "amiSelectorTerms": [{"id": "ami-1"}]}

# The fields of the spec in the CustomResourceDefinition of Karpenter 1.14, in three sets.
ON_MOTO = "amiSelectorTerms subnetSelectorTerms securityGroupSelectorTerms role instanceProfile context"
DISK = {
    "deleteOnTermination": (False, "DeleteOnTermination", False),
    "encrypted": (True, "Encrypted", True),
    "iops": (4000, "Iops", 4000),
    "kmsKeyID": ("key", "KmsKeyId", "key"),
    "snapshotID": ("snap-1", "SnapshotId", "snap-1"),
    "throughput": (250, "Throughput", 250),
    "volumeInitializationRate": (100, "VolumeInitializationRate", 100),
    "volumeSize": ("100G", "VolumeSize", 94),
    "volumeType": ("io2", "VolumeType", "io2"),
}
IN_THE_TEMPLATE = {
    "amiFamily": ("Custom", lambda data: "UserData" in data, False),
    "associatePublicIPAddress": (False, lambda data: interface(data)["AssociatePublicIpAddress"], False),
    "blockDeviceMappings": (
        [{"deviceName": "/dev/b", "rootVolume": True, "ebs": {name: each[0] for name, each in DISK.items()}}],
        lambda data: data["BlockDeviceMappings"],
        [{"DeviceName": "/dev/b", "Ebs": {name: value for _, name, value in DISK.values()}}],
    ),
    "connectionTracking": (
        {"tcpEstablishedTimeout": 90, "udpStreamTimeout": 80, "udpTimeout": 40},
        lambda data: interface(data)["ConnectionTrackingSpecification"],
        {"TcpEstablishedTimeout": 90, "UdpStreamTimeout": 80, "UdpTimeout": 40},
    ),
    "detailedMonitoring": (True, lambda data: data["Monitoring"], {"Enabled": True}),
    "instanceStorePolicy": (
        "RAID0",
        lambda data: node_config(data)["instance"],
        {"localStorage": {"strategy": "RAID0"}},
    ),
    "ipPrefixCount": (2, lambda data: interface(data)["Ipv4PrefixCount"], 2),
    "kubelet": ({"maxPods": 7}, lambda data: node_config(data)["kubelet"]["config"]["maxPods"], 7),
    "metadataOptions": (
        {
            "httpEndpoint": "disabled",
            "httpProtocolIPv6": "enabled",
            "httpPutResponseHopLimit": 2,
            "httpTokens": "optional",
        },
        lambda data: data["MetadataOptions"],
        {
            "HttpEndpoint": "disabled",
            "HttpProtocolIpv6": "enabled",
            "HttpPutResponseHopLimit": 2,
            "HttpTokens": "optional",
        },
    ),
    "tags": ({"a": "b"}, lambda data: data["TagSpecifications"][0]["Tags"], [{"Key": "a", "Value": "b"}]),
    "userData": ("echo hi", lambda data: parts(data)[0], ("text/x-shellscript", "echo hi")),
}
REPORTED = {
    "capacityReservationSelectorTerms": [{"id": "cr-1"}],
    "cpuOptions": {"nestedVirtualization": "enabled"},
    "networkInterfaces": [{"deviceIndex": 0, "networkCardIndex": 0, "interfaceType": "efa-only"}],
    "placementGroupSelector": {"name": "rack"},
}


@pytest.fixture(scope="module")
def template_shape():
    return botocore.session.get_session().get_service_model("ec2").shape_for("RequestLaunchTemplateData")


def data_for(cluster=CLUSTER, **spec):
    return template_data(launch_spec(record(node_class(**spec))), SELECTED, cluster, CLAIM, CHOICES)


def reported(**spec):
    written = record(node_class(**spec))
    return unhonoured_fields(written, launch_spec(written))


def interface(data):
    [only] = data["NetworkInterfaces"]
    return only


def text_of(data):
    return base64.b64decode(data["UserData"]).decode()


def parts(data):
    archive = email.message_from_string(text_of(data))
    return [(part.get_content_type(), part.get_payload()) for part in archive.get_payload()]


def node_config(data):
    content_type, content = parts(data)[-1]
    assert content_type == "application/node.eks.aws"
    return yaml.safe_load(content)["spec"]


@pytest.mark.parametrize("name", IN_THE_TEMPLATE)
def test_a_field_reaches_a_template_that_the_api_model_accepts(name, template_shape):
    value, read, want = IN_THE_TEMPLATE[name]
    data = data_for(**{name: value})
    validate_parameters(data, template_shape)
    assert (read(data), reported(**{name: value})) == (want, [])
    assert data != data_for()


@pytest.mark.parametrize("name", REPORTED)
def test_a_field_that_is_not_honoured_is_reported(name):
    assert reported(**{name: REPORTED[name]}) == [f"spec.{name}"]


def test_the_manual_lists_the_iam_action_of_every_call_and_no_other():
    folder = ROOT / "src/everynode/controllers/provisioner/cloud/ec2"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    calls = re.findall(r'"(ec2|eks|iam|sqs|ssm)\.([a-z_]+)"', source)
    actions = {f"{service}:{method.title().replace('_', '')}" for service, method in calls}
    # These have no call of their own. They authorize the tags and the role in another call.
    actions |= {"ec2:CreateTags", "iam:PassRole", "iam:TagInstanceProfile"}
    section = (ROOT / "docs" / "ec2.md").read_text().partition("## IAM permissions")[2]
    table = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+:\w+)`", table)) == actions


def test_the_manual_lists_every_field():
    page = (ROOT / "docs" / "ec2.md").read_text()
    assert [name for name in (*ON_MOTO.split(), *IN_THE_TEMPLATE, *REPORTED) if f"`{name}`" not in page] == []


PARTLY_HONOURED = {
    "a future field": ({"novelty": 1}, ["spec.novelty"]),
    "a future field of a disk": (
        {"blockDeviceMappings": [{"deviceName": "/dev/b", "ebs": {"novelty": 1}}]},
        ["spec.blockDeviceMappings.ebs.novelty"],
    ),
    "CEL expressions": (
        {"kubelet": {"maxPods": "vcpus * 8", "kubeReserved": {"cpu": "vcpus * 10", "memory": "1Gi"}}},
        ["spec.kubelet.kubeReserved.cpu", "spec.kubelet.maxPods"],
    ),
    "a setting that Bottlerocket lacks": (
        {**BOTTLEROCKET, "kubelet": {"podsPerCore": 2, "maxPods": 9}},
        ["spec.kubelet.podsPerCore"],
    ),
    "a setting that does not size a custom image's node": (
        {**CUSTOM, "userData": "join", "kubelet": {"clusterDNS": ["10.0.0.2"], "maxPods": 9}},
        ["spec.kubelet.clusterDNS"],
    ),
}


@pytest.mark.parametrize(("spec", "want"), PARTLY_HONOURED.values(), ids=PARTLY_HONOURED)
def test_a_part_of_a_field_is_reported_and_left_out(spec, want):
    assert reported(**spec) == want
    assert "vcpus" not in text_of(data_for(**spec))


INVALID = {
    "no subnets": ({"subnetSelectorTerms": None}, "subnetSelectorTerms"),
    "a term that would match everything": ({"securityGroupSelectorTerms": [{}]}, "must select something"),
    "every image of an owner": (
        {**CUSTOM, "amiSelectorTerms": [{"owner": "amazon"}]},
        "must select something",
    ),
    "a role and a profile": ({"instanceProfile": "p"}, "exactly one"),
    "no family": ({"amiSelectorTerms": [{"id": "ami-1"}]}, "amiFamily is needed"),
    "Windows": ({"amiSelectorTerms": [{"alias": "windows2022@latest"}]}, "windows2022 is not supported"),
    "an alias without a version": ({"amiSelectorTerms": [{"alias": "al2023"}]}, "al2023@VERSION"),
    "a wrong type": ({"tags": {"cost": 1}}, "spec.tags"),
    "too much user data": ({"userData": "x" * 17000}, "EC2 allows 16384"),
    "a broken archive": (
        {"userData": 'Content-Type: multipart/mixed; boundary="B"\n\nx'},
        "not a valid MIME",
    ),
    "broken TOML": ({**BOTTLEROCKET, "userData": "#!/bin/sh\necho"}, "not valid TOML"),
    "TOML of the wrong shape": ({**BOTTLEROCKET, "userData": "settings = 1"}, "must be a TOML table"),
}


@pytest.mark.parametrize(("spec", "words"), INVALID.values(), ids=INVALID)
def test_a_spec_that_cannot_be_launched_is_refused_with_the_cause(spec, words):
    with pytest.raises(ValueError, match=words):
        data_for(**spec)


def test_by_default_a_node_has_an_encrypted_disk_needs_tokens_and_joins_unregistered():
    data = data_for()
    assert data["BlockDeviceMappings"] == [
        {"DeviceName": "/dev/xvda", "Ebs": {"Encrypted": True, "VolumeSize": 20, "VolumeType": "gp3"}}
    ]
    assert data["MetadataOptions"].items() >= {"HttpTokens": "required", "HttpPutResponseHopLimit": 1}.items()
    assert (interface(data)["Groups"], data["IamInstanceProfile"]) == (["sg-1"], {"Name": "node"})
    taints = [objects.taint("team=a:NoSchedule"), {"key": "karpenter.sh/unregistered", "effect": "NoExecute"}]
    assert node_config(data) == {
        "cluster": {
            "name": "prod",
            "apiServerEndpoint": "https://prod.example.test",
            "certificateAuthority": "Q0E=",
            "cidr": "172.20.0.0/16",
        },
        "kubelet": {
            "config": {"registerWithTaints": taints},
            "flags": [
                "--node-labels=karpenter.sh/do-not-sync-taints=true,karpenter.sh/nodepool=general,team=a"
            ],
        },
    }


def test_the_parts_of_the_users_archive_come_before_ours():
    own = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\n"
    archive = (
        'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="B"\n\n'
        "--B\nContent-Type: text/x-shellscript\n\necho é\n"
        f"--B\nContent-Type: application/node.eks.aws\n\n{own}\n--B--\n"
    )
    want = [("text/x-shellscript", "echo é"), ("application/node.eks.aws", own)]
    assert parts(data_for(userData=archive))[:-1] == want
    assert parts(data_for(userData=own))[:-1] == want[1:]


def test_bottlerocket_gets_our_settings_over_the_users():
    own = '[settings.kubernetes]\ncluster-name = "x"\nevent-qps = 5\n'
    own += '[settings.kubernetes.node-labels]\nown = "1"'
    kubelet = {"maxPods": 9, "imageGCHighThresholdPercent": 80, "kubeReserved": {"cpu": 1}}
    data = data_for(**BOTTLEROCKET, userData=own, kubelet=kubelet, instanceStorePolicy="RAID0")
    settings = tomllib.loads(text_of(data))["settings"]
    assert settings["kubernetes"] == {
        "cluster-name": "prod",
        "api-server": "https://prod.example.test",
        "cluster-certificate": "Q0E=",
        "event-qps": 5,
        "max-pods": 9,
        "image-gc-high-threshold-percent": "80",
        "kube-reserved": {"cpu": "1"},
        "node-labels": {
            "own": "1",
            "team": "a",
            "karpenter.sh/nodepool": "general",
            "karpenter.sh/do-not-sync-taints": "true",
        },
        "node-taints": {"team": ["a:NoSchedule"], "karpenter.sh/unregistered": [":NoExecute"]},
    }
    [command] = settings["bootstrap-commands"].values()
    assert command["commands"][0] == ["apiclient", "ephemeral-storage", "init"]
    assert [each["DeviceName"] for each in data["BlockDeviceMappings"]] == ["/dev/xvda", "/dev/xvdb"]


def test_a_custom_image_gets_the_user_data_as_written():
    assert text_of(data_for(**CUSTOM, userData="#cloud-config\n")) == "#cloud-config\n"


def test_a_node_of_an_ipv6_cluster_gets_an_ipv6_address():
    got = interface(data_for(CLUSTER._replace(service_cidr="fd00::/108"), ipPrefixCount=2))
    assert (got["Ipv6AddressCount"], got["Ipv6PrefixCount"], "Ipv4PrefixCount" in got) == (1, 2, False)
    assert (got["PrimaryIpv6"], "PrimaryIpv6" in interface(data_for())) == (True, False)
