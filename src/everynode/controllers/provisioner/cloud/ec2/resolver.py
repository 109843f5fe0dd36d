"""Looks up what an EC2NodeClass refers to: subnets, security groups, images and the instance profile."""

from collections.abc import Callable, Sequence

from everynode.controllers.provisioner.cloud.ec2.api import Aws, AwsError
from everynode.controllers.provisioner.cloud.ec2.images import find_images, term_filters
from everynode.controllers.provisioner.cloud.ec2.instances import CLUSTER_TAG, client_token
from everynode.controllers.provisioner.cloud.ec2.user_data import EksCluster, user_data
from everynode.controllers.provisioner.cloud.launcher import LauncherFailed
from everynode.controllers.provisioner.core.ec2_spec import CUSTOM, Ec2Spec, SelectorTerm
from everynode.model.node_classes import SecurityGroup, SelectedResources, Subnet
from everynode.model.records import Json
from everynode.model.times import Instant


class Resolver:
    """Looks up what node classes select, and caches the EKS cluster's details and the subnets' free IPs."""

    def __init__(self, aws: Aws, cluster_name: str, cluster_id: Callable[[], str]) -> None:
        self._aws, self._cluster_name, self._cluster_id = aws, cluster_name, cluster_id
        self._cluster: EksCluster | None = None
        self.free_addresses: dict[str, int] = {}
        """The estimated free IP addresses of each subnet. Launches lower it until the next lookup."""

    async def resolve(self, spec: Ec2Spec, now: Instant) -> SelectedResources:
        """Return what the spec selects. Raise `ValueError` if no user data can be built from it."""
        cluster = await self.cluster_for(spec, fresh=True)
        user_data(spec, cluster, {}, ())
        subnets = await self._select(
            "ec2.describe_subnets", "Subnets", spec.subnet_selector_terms, "subnet-id", "tag:Name"
        )
        groups = await self._select(
            "ec2.describe_security_groups",
            "SecurityGroups",
            spec.security_group_selector_terms,
            "group-id",
            "group-name",
        )
        self.free_addresses |= {each["SubnetId"]: each.get("AvailableIpAddressCount", 0) for each in subnets}
        # The lists are sorted, so that the status changes only when their content does.
        zones = {
            (each["SubnetId"], each["AvailabilityZone"], each.get("AvailabilityZoneId", ""))
            for each in subnets
        }
        names = {(each["GroupId"], each["GroupName"]) for each in groups}
        return SelectedResources(
            subnets=tuple(Subnet(*each) for each in sorted(zones)),
            security_groups=tuple(SecurityGroup(*each) for each in sorted(names)),
            amis=await find_images(self._aws, spec, cluster.version, now),
            instance_profile=spec.instance_profile or await self._profile_for(spec.role.rpartition("/")[2]),
        )

    async def cluster_for(self, spec: Ec2Spec, *, fresh: bool = False) -> EksCluster:
        """Return the EKS cluster's details.

        EKS is not asked for a custom image, whose user data is not ours.
        """
        if spec.family == CUSTOM and not spec.alias[0]:
            return EksCluster(self._cluster_name)
        if fresh or self._cluster is None:
            found = (await self._aws.read("eks.describe_cluster", name=self._cluster_name))["cluster"]
            network = found.get("kubernetesNetworkConfig", {})
            cluster = EksCluster(
                self._cluster_name,
                found.get("version", ""),
                found.get("endpoint", ""),
                found.get("certificateAuthority", {}).get("data", ""),
                network.get("serviceIpv6Cidr") or network.get("serviceIpv4Cidr", ""),
            )
            if lacking := [name for name, value in cluster._asdict().items() if not value]:
                raise LauncherFailed(f"EKS does not report the {lacking[0]} of cluster {cluster.name}")
            self._cluster = cluster
        return self._cluster

    async def _select(
        self, operation: str, key: str, terms: Sequence[SelectorTerm], id_filter: str, name_filter: str
    ) -> list[Json]:
        """Return the resources that match any of the terms. One that matches several is repeated."""
        found = []
        for term in terms:
            found += await self._aws.items(operation, key, Filters=term_filters(term, id_filter, name_filter))
        return found

    async def _profile_for(self, role: str) -> str:
        """Return the name of this cluster's instance profile for the role, which is created if need be."""
        name = f"everynode-{client_token(self._cluster_id(), role)[:32]}"
        try:
            response = await self._aws.read("iam.get_instance_profile", InstanceProfileName=name)
        except AwsError as error:
            if error.code != "NoSuchEntity":
                raise
            tags = [{"Key": CLUSTER_TAG, "Value": self._cluster_id()}]
            response = await self._aws.write(
                "iam.create_instance_profile", InstanceProfileName=name, Tags=tags
            )
        if not response["InstanceProfile"]["Roles"]:
            await self._aws.write("iam.add_role_to_instance_profile", InstanceProfileName=name, RoleName=role)
        return name
