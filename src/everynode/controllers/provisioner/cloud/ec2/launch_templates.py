"""Creates the launch templates that a fleet needs for an EC2NodeClass, and deletes those no longer used."""

import base64
import time
from collections.abc import Callable, Sequence
from math import ceil

from everynode.controllers.provisioner.cloud.ec2.api import Aws, AwsError, filters, tag_specifications
from everynode.controllers.provisioner.cloud.ec2.instances import CLUSTER_TAG, client_token
from everynode.controllers.provisioner.cloud.ec2.user_data import EksCluster, user_data
from everynode.controllers.provisioner.core.ec2_spec import (
    AL2023,
    BOTTLEROCKET,
    BlockDeviceMapping,
    EbsVolume,
    Ec2Spec,
)
from everynode.model.ec2_sizing import KARPENTER_AWS
from everynode.model.karpenter import DO_NOT_SYNC_TAINTS, UNREGISTERED, NodeClaim
from everynode.model.node_classes import STORAGE, SelectedResources
from everynode.model.quantities import amount_of
from everynode.model.records import Json, Labels
from everynode.model.taints import Taint

UNUSED_FOR = 3600.0
"""A launch template is deleted once no launch has needed it for this many seconds."""
_PREFIX = "everynode-"
_GIB = 1024**3


def _default_disk(device: str, size: str) -> BlockDeviceMapping:
    return BlockDeviceMapping(device, EbsVolume(encrypted=True, volume_size=size, volume_type="gp3"))


_DEFAULT_DISKS = {
    AL2023: (_default_disk("/dev/xvda", "20Gi"),),
    BOTTLEROCKET: (_default_disk("/dev/xvda", "4Gi"), _default_disk("/dev/xvdb", "20Gi")),
}


class LaunchTemplates:
    """This cluster's launch templates. Each is named by a hash of its content, so none is ever changed."""

    def __init__(self, aws: Aws, cluster_id: Callable[[], str]) -> None:
        self._aws, self._cluster_id = aws, cluster_id
        self._last_used: dict[str, float] = {}

    async def ensure(self, data: Json, tags: Labels) -> str:
        """Return the name of the template with this content, and create it unless it is known to exist."""
        name = _PREFIX + client_token(self._cluster_id(), data)[:32]
        if name not in self._last_used:
            tagged = tag_specifications({**tags, CLUSTER_TAG: self._cluster_id()}, "launch-template")
            try:
                await self._aws.write(
                    "ec2.create_launch_template",
                    LaunchTemplateName=name,
                    LaunchTemplateData=data,
                    TagSpecifications=tagged,
                )
            except AwsError as error:
                if error.code != "InvalidLaunchTemplateName.AlreadyExistsException":
                    raise
        self._last_used[name] = time.time()
        return name

    def forget(self, name: str) -> None:
        """Record that a template may have been deleted."""
        self._last_used.pop(name, None)

    async def delete_unused(self, now: float) -> None:
        """Delete our templates that have not been needed for a while. Running instances do not need them."""
        ours = filters({f"tag:{CLUSTER_TAG}": [self._cluster_id()]})
        for each in await self._aws.items("ec2.describe_launch_templates", "LaunchTemplates", Filters=ours):
            name = each["LaunchTemplateName"]
            used = self._last_used.get(name, each["CreateTime"].timestamp())
            if name.startswith(_PREFIX) and now >= used + UNUSED_FOR:
                self.forget(name)
                await self._aws.write("ec2.delete_launch_template", LaunchTemplateName=name)


def template_data(
    spec: Ec2Spec,
    selected: SelectedResources,
    cluster: EksCluster,
    claim: NodeClaim,
    choices: Sequence[Labels],
) -> Json:
    """Return a launch template's content. The fleet request adds the image, instance type and subnet."""
    taints = [*claim.taints, *claim.startup_taints, Taint(UNREGISTERED, effect="NoExecute")]
    script = user_data(spec, cluster, {**_kubelet_labels(choices), DO_NOT_SYNC_TAINTS: "true"}, taints)
    options, disks = spec.metadata_options, spec.block_device_mappings or _DEFAULT_DISKS.get(spec.family, ())
    return _without_unset(
        IamInstanceProfile={"Name": selected.instance_profile},
        UserData=base64.b64encode(script.encode()).decode(),
        BlockDeviceMappings=[_block_device(each) for each in disks],
        NetworkInterfaces=[_network_interface(spec, selected, cluster)],
        MetadataOptions={
            "HttpEndpoint": options.http_endpoint,
            "HttpProtocolIpv6": options.http_protocol_ipv6,
            "HttpPutResponseHopLimit": options.http_put_response_hop_limit,
            "HttpTokens": options.http_tokens,
        },
        Monitoring={"Enabled": spec.detailed_monitoring},
        TagSpecifications=tag_specifications(spec.tags, "network-interface") if spec.tags else None,
    )


def _kubelet_labels(choices: Sequence[Labels]) -> Labels:
    """Return the labels that the kubelet registers with. The provisioner adds the others to the Node later.

    Only labels that all the choices share are used. A kubelet may not set most labels in Kubernetes' own
    domains. Instance type labels are left out, so that a pool's claims can share one launch template.
    """
    common = set.intersection(*(set(labels.items()) for labels in choices))
    return {
        key: value
        for key, value in common
        if not key.rpartition("/")[0].endswith(("kubernetes.io", "k8s.io", "topology.k8s.aws"))
        and not key.startswith(f"{KARPENTER_AWS}instance-")
    }


def _network_interface(spec: Ec2Spec, selected: SelectedResources, cluster: EksCluster) -> Json:
    tracking = spec.connection_tracking
    return _without_unset(
        DeviceIndex=0,
        DeleteOnTermination=True,
        Groups=[group.id for group in selected.security_groups],
        AssociatePublicIpAddress=spec.associate_public_ip_address,
        Ipv4PrefixCount=None if cluster.is_ipv6 else spec.ip_prefix_count,
        Ipv6PrefixCount=spec.ip_prefix_count if cluster.is_ipv6 else None,
        Ipv6AddressCount=1 if cluster.is_ipv6 else None,
        PrimaryIpv6=cluster.is_ipv6 or None,
        ConnectionTrackingSpecification=_without_unset(
            TcpEstablishedTimeout=tracking.tcp_established_timeout,
            UdpStreamTimeout=tracking.udp_stream_timeout,
            UdpTimeout=tracking.udp_timeout,
        ),
    )


def _block_device(mapping: BlockDeviceMapping) -> Json:
    ebs = mapping.ebs
    volume = _without_unset(
        DeleteOnTermination=ebs.delete_on_termination,
        Encrypted=ebs.encrypted,
        Iops=ebs.iops,
        KmsKeyId=ebs.kms_key_id,
        SnapshotId=ebs.snapshot_id,
        Throughput=ebs.throughput,
        VolumeInitializationRate=ebs.volume_initialization_rate,
        VolumeSize=None if ebs.volume_size is None else ceil(amount_of(STORAGE, ebs.volume_size) / _GIB),
        VolumeType=ebs.volume_type,
    )
    return {"DeviceName": mapping.device_name, "Ebs": volume}


def _without_unset(**parameters: object) -> Json:
    return {name: value for name, value in parameters.items() if value not in (None, "", [], {})}
