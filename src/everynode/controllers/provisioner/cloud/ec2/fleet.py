"""Launches from an EC2NodeClass with one CreateFleet call, across a claim's instance types and zones.

The provisioner passes in a NodeClaim and its "choices": one set of node labels for each acceptable instance
type and zone, best first. Those that EC2 can be asked for are the candidates, and become the fleet's
overrides. Each choice that cannot be had is reported through `on_no_capacity`, so that the provisioner avoids
it for a while.
"""

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from everynode.controllers.provisioner.cloud.ec2.api import (
    NO_CAPACITY_CODES,
    SPOT_FORBIDDEN,
    THROTTLING_CODES,
    Aws,
    AwsError,
    filters,
    tag_specifications,
)
from everynode.controllers.provisioner.cloud.ec2.instances import (
    SPEC_HASH_TAG,
    Instances,
    client_token,
    provider_id,
)
from everynode.controllers.provisioner.cloud.ec2.launch_templates import LaunchTemplates, template_data
from everynode.controllers.provisioner.cloud.ec2.resolver import Resolver
from everynode.controllers.provisioner.cloud.launcher import LauncherFailed, OnNoCapacity
from everynode.controllers.provisioner.core.ec2_spec import launch_spec
from everynode.controllers.provisioner.core.node_classes import image_for, launch_record, spec_hash
from everynode.model.karpenter import CAPACITY_TYPE, NodeClaim
from everynode.model.machines import Machine
from everynode.model.node_classes import NodeClass, Subnet
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.quantities import PODS
from everynode.model.records import Json, Labels

_CREATE_FLEET = "ec2.create_fleet"
_MOST_OVERRIDES = 300
_OFFERINGS_KEPT_FOR = 3600.0
_MOST_CLAIMS_REMEMBERED = 4096
_SUBNET_FULL = "InsufficientFreeAddressesInSubnet"

_Candidates = Mapping[tuple[str, str], Labels]
"""A claim's choices in order of preference, keyed by instance type and subnet ID."""


class FleetLauncher:
    """Launches one instance for a claim, from the resources in its node class's status."""

    def __init__(
        self, aws: Aws, instances: Instances, resolver: Resolver, templates: LaunchTemplates
    ) -> None:
        self._aws, self._instances, self._resolver, self._templates = aws, instances, resolver, templates
        self._offered: dict[str, tuple[float, set[str]]] = {}
        """For each instance type, when its zones were looked up, and those zones."""
        self._empty_fleets: OrderedDict[str, int] = OrderedDict()
        """How many CreateFleet calls have launched nothing, by the claim's UID."""

    async def launch(
        self, claim: NodeClaim, node_class: NodeClass, choices: Sequence[Labels], on_no_capacity: OnNoCapacity
    ) -> Machine | None:
        """Launch one of the choices. Return None if some had no capacity, and none was launched."""
        candidates = await self._candidates(node_class, choices, on_no_capacity)
        if not candidates:
            return None
        request = await self._request(claim, node_class, candidates)
        # EC2 answers a repeated client token with the first result, so use a new token after a fleet that
        # launched nothing.
        token = client_token(claim.uid, self._empty_fleets.get(claim.uid, 0), request)
        try:
            response = await self._aws.write(_CREATE_FLEET, **request, ClientToken=token)
        except AwsError as refusal:
            if refusal.code not in NO_CAPACITY_CODES:
                self._forget_if_missing(refusal, request)
                raise
            response = {
                "Errors": [{"ErrorCode": refusal.code, "ErrorMessage": "the whole request was refused"}]
            }
        failures = [(_error_of(each), _place_of(each)) for each in response.get("Errors", ())]
        shortages = [(error, place) for error, place in failures if error.code in NO_CAPACITY_CODES]
        launched = next((each for each in response.get("Instances", ()) if each.get("InstanceIds")), None)
        for error, place in shortages:
            # If nothing was launched, an error that names no single instance type and subnet applies to all
            # of them.
            for each in [place] if place in candidates else () if launched else candidates:
                if error.code != _SUBNET_FULL or not self._has_other_subnet(node_class, each[1]):
                    on_no_capacity(candidates[each], str(error))
        if launched:
            return self._machine(claim, node_class, candidates, launched)

        self._empty_fleets[claim.uid] = self._empty_fleets.pop(claim.uid, 0) + 1
        if len(self._empty_fleets) > _MOST_CLAIMS_REMEMBERED:
            self._empty_fleets.popitem(last=False)
        if forbidden := next((error for error, _ in failures if error.code == SPOT_FORBIDDEN), None):
            on_no_capacity({CAPACITY_TYPE: "spot"}, str(forbidden))
        if any(error.code in THROTTLING_CODES for error, _ in failures):
            self._aws.slow_down(_CREATE_FLEET)
        if shortages:
            return None
        failure = failures[0][0] if failures else AwsError("NoInstance", "the fleet gave no reason")
        self._forget_if_missing(failure, request)
        raise failure

    async def _candidates(
        self, node_class: NodeClass, choices: Sequence[Labels], on_no_capacity: OnNoCapacity
    ) -> _Candidates:
        """Return the choices that EC2 can be asked for, and report the others as having no capacity."""
        await self._look_up_offerings({labels[INSTANCE_TYPE] for labels in choices})
        # EC2 refuses a fleet with two subnets in one zone, so each zone uses its emptiest subnet.
        subnets = {
            each.zone: each.id for each in sorted(node_class.selected.subnets, key=self._free_addresses)
        }
        candidates = {}
        for labels in choices[:_MOST_OVERRIDES]:
            name, zone = labels[INSTANCE_TYPE], labels.get(ZONE, "")
            if zone not in subnets:
                on_no_capacity(labels, f"EC2NodeClass {node_class.name} has no subnet in the zone {zone!r}")
            elif zone not in self._offered[name][1]:
                on_no_capacity(labels, f"EC2 does not offer it in {zone}")
            elif not image_for(node_class, labels):
                on_no_capacity(labels, f"EC2NodeClass {node_class.name} has no image for it")
            else:
                candidates[name, subnets[zone]] = labels
        return candidates

    async def _look_up_offerings(self, names: set[str]) -> None:
        now = time.monotonic()
        stale = {
            name
            for name in names
            if name not in self._offered or now > self._offered[name][0] + _OFFERINGS_KEPT_FOR
        }
        if stale:
            found = await self._aws.items(
                "ec2.describe_instance_type_offerings",
                "InstanceTypeOfferings",
                LocationType="availability-zone",
                Filters=filters({"instance-type": sorted(stale)}),
            )
            for name in stale:
                self._offered[name] = (
                    now,
                    {each["Location"] for each in found if each["InstanceType"] == name},
                )

    async def _request(self, claim: NodeClaim, node_class: NodeClass, candidates: _Candidates) -> Json:
        """Return the parameters of CreateFleet, and create the launch template that they name."""
        try:
            spec = launch_spec(node_class)
            cluster = await self._resolver.cluster_for(spec)
            data = template_data(spec, node_class.selected, cluster, claim, list(candidates.values()))
        except ValueError as error:
            raise LauncherFailed(f"EC2NodeClass {node_class.name}: {error}") from None
        shared_tags = {**spec.tags, f"kubernetes.io/cluster/{cluster.name}": "owned"}
        tags = {**shared_tags, **self._instances.tags_for(claim), SPEC_HASH_TAG: spec_hash(node_class)}
        template = {
            "LaunchTemplateName": await self._templates.ensure(data, shared_tags),
            "Version": "$Latest",
        }
        spot = claim.labels.get(CAPACITY_TYPE) == "spot"
        overrides = [
            {"InstanceType": name, "SubnetId": subnet, "ImageId": image_for(node_class, labels)}
            | ({} if spot else {"Priority": float(rank)})
            for rank, ((name, subnet), labels) in enumerate(candidates.items())
        ]
        # For on-demand instances, EC2 must follow our order, because a catalog may hold negotiated prices.
        options, strategy = (
            ("SpotOptions", "price-capacity-optimized") if spot else ("OnDemandOptions", "prioritized")
        )
        return {
            "Type": "instant",
            "LaunchTemplateConfigs": [{"LaunchTemplateSpecification": template, "Overrides": overrides}],
            "TargetCapacitySpecification": {
                "TotalTargetCapacity": 1,
                "DefaultTargetCapacityType": "spot" if spot else "on-demand",
            },
            options: {"AllocationStrategy": strategy},
            "TagSpecifications": tag_specifications(tags, "instance", "volume", "fleet"),
            **({"Context": spec.context} if spec.context else {}),
        }

    def _machine(
        self, claim: NodeClaim, node_class: NodeClass, candidates: _Candidates, launched: Json
    ) -> Machine:
        place = name, subnet = _place_of(launched)
        if place not in candidates:
            # The next attempt finds the instance by its tags.
            raise LauncherFailed(f"EC2 did not say where it launched {launched['InstanceIds'][0]}")
        self._empty_fleets.pop(claim.uid, None)
        free = self._resolver.free_addresses
        free[subnet] = max(0, free.get(subnet, 0) - 1 - claim.requests.get(PODS, 0))
        labels, groups = candidates[place], [group.id for group in node_class.selected.security_groups]
        return Machine(
            provider_id(labels[ZONE], launched["InstanceIds"][0]),
            claim.uid,
            {INSTANCE_TYPE: name, ZONE: labels[ZONE]},
            time.time(),
            launch_record(spec_hash(node_class), image_for(node_class, labels), subnet, groups),
        )

    def _free_addresses(self, subnet: Subnet) -> int:
        return self._resolver.free_addresses.get(subnet.id, 0)

    def _has_other_subnet(self, node_class: NodeClass, full: str) -> bool:
        """Record that a subnet is full, and return whether its zone has another with free addresses."""
        self._resolver.free_addresses[full] = 0
        subnets = node_class.selected.subnets
        zone = next(each.zone for each in subnets if each.id == full)
        return any(each.zone == zone and self._free_addresses(each) for each in subnets)

    def _forget_if_missing(self, error: AwsError, request: Json) -> None:
        """If the error says that the launch template was deleted, have the next launch create it again."""
        if error.code.startswith("InvalidLaunchTemplate"):
            self._templates.forget(
                request["LaunchTemplateConfigs"][0]["LaunchTemplateSpecification"]["LaunchTemplateName"]
            )


def _error_of(item: Json) -> AwsError:
    return AwsError(item.get("ErrorCode", ""), item.get("ErrorMessage", ""))


def _place_of(item: Json) -> tuple[str, str]:
    """Return the instance type and subnet of an entry of a fleet's `Instances` or `Errors`."""
    override = item.get("LaunchTemplateAndOverrides", {}).get("Overrides", {})
    return override.get("InstanceType", ""), override.get("SubnetId", "")
