"""The tags that mark an instance as this cluster's, and the listing and termination of such instances."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import msgspec

from everynode.controllers.provisioner.cloud.ec2.api import Aws, filters
from everynode.controllers.provisioner.core.node_classes import launch_record
from everynode.model.karpenter import NodeClaim
from everynode.model.machines import Machine
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.records import Json, Labels

SCHEME = "aws:///"

CLUSTER_TAG = "everynode.io/cluster"
CLAIM_UID_TAG = "everynode.io/nodeclaim-uid"
CLAIM_TAG = "everynode.io/nodeclaim"
POOL_TAG = "everynode.io/nodepool"
SPEC_HASH_TAG = "everynode.io/ec2nodeclass-hash"

_LIVE_STATES = ("pending", "running", "stopping", "stopped", "shutting-down")


class Instances:
    """The instances that this cluster owns."""

    def __init__(self, aws: Aws, cluster_id: Callable[[], str]) -> None:
        self._aws, self._cluster_id = aws, cluster_id

    def tags_for(self, claim: NodeClaim) -> Labels:
        return {
            CLUSTER_TAG: self._cluster_id(),
            CLAIM_UID_TAG: claim.uid,
            CLAIM_TAG: claim.name,
            POOL_TAG: claim.pool,
        }

    async def of(self, claim_uid: str) -> list[Machine]:
        """Return the live instances of one claim, or of all claims if `claim_uid` is empty."""
        return await self._owned({f"tag:{CLAIM_UID_TAG}": [claim_uid]} if claim_uid else {})

    async def terminate(self, machine: Machine) -> bool:
        """Terminate the instance if it is ours. Return whether it had already gone."""
        if machine.shutting_down:
            return False
        instance = machine.provider_id.rpartition("/")[2]
        if not await self._owned({"instance-id": [instance]}):
            return True
        await self._aws.write("ec2.terminate_instances", InstanceIds=[instance])
        return False

    async def _owned(self, wanted: Mapping[str, Sequence[str]]) -> list[Machine]:
        """Return the live instances that match the filters and have this cluster's tags."""
        wanted = {**wanted, f"tag:{CLUSTER_TAG}": [self._cluster_id()], "instance-state-name": _LIVE_STATES}
        groups = await self._aws.items(
            "ec2.describe_instances", "Reservations", Filters=filters(wanted), MaxResults=1000
        )
        instances = (each for group in groups for each in group["Instances"])
        return [machine_from(each, uid) for each in instances if (uid := _tags_of(each).get(CLAIM_UID_TAG))]


def provider_id(zone: str, instance_id: str) -> str:
    return f"{SCHEME}{zone}/{instance_id}"


def machine_from(instance: Json, claim_uid: str) -> Machine:
    """Return the `Machine` for an instance as DescribeInstances and RunInstances report it."""
    zone, annotations = instance["Placement"]["AvailabilityZone"], None
    if spec_hash := _tags_of(instance).get(SPEC_HASH_TAG):
        groups = [group["GroupId"] for group in instance.get("SecurityGroups", ())]
        annotations = launch_record(spec_hash, instance["ImageId"], instance.get("SubnetId", ""), groups)
    labels = {INSTANCE_TYPE: instance["InstanceType"], ZONE: zone}
    return Machine(
        provider_id(zone, instance["InstanceId"]),
        claim_uid,
        labels,
        instance["LaunchTime"].timestamp(),
        annotations or {},
        shutting_down=instance["State"]["Name"] == "shutting-down",
    )


def client_token(*parts: object) -> str:
    """Return a hash of 64 characters, which is the longest that an idempotency token may be."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def _tags_of(instance: Json) -> Labels:
    return {tag["Key"]: tag["Value"] for tag in instance.get("Tags", ())}
