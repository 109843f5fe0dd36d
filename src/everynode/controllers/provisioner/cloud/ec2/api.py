"""Calls AWS from the event loop, paces calls that are throttled, and turns errors into `LauncherFailed`."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from everynode.controllers.provisioner.cloud.ec2.pacing import Pacer
from everynode.controllers.provisioner.cloud.launcher import LauncherFailed
from everynode.errors import CannotRun
from everynode.model.records import Json, Labels

try:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
except ImportError:
    raise CannotRun("--launcher ec2 needs boto3: install everynode[aws]") from None

SPOT_FORBIDDEN = "AuthFailure.ServiceLinkedRoleCreationNotPermitted"
NO_CAPACITY_CODES = frozenset(
    {
        "InsufficientInstanceCapacity",
        "InsufficientCapacity",
        "InsufficientFreeAddressesInSubnet",
        "InstanceLimitExceeded",
        "MaxFleetCountExceeded",
        "MaxSpotInstanceCountExceeded",
        "ReservationCapacityExceeded",
        "SpotMaxPriceTooLow",
        "UnfulfillableCapacity",
        "Unsupported",
        "VcpuLimitExceeded",
        # The account may not use spot at all, so a pool that also allows on-demand must fall back to that.
        SPOT_FORBIDDEN,
    }
)
THROTTLING_CODES = frozenset(
    {
        "RequestLimitExceeded",
        "RequestThrottled",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
    }
)
_TRIES_WHILE_THROTTLED = 5
_THREADS = 8
# boto3's retries are off. The provisioner retries instead, after checking that it still leads. boto3 would
# also retry a lack of capacity, because EC2 reports that as a server error.
_CONFIG = Config(connect_timeout=10, read_timeout=30, retries={"total_max_attempts": 1})


class AwsError(LauncherFailed):
    """AWS answered with an error code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code


class Aws:
    """Clients of some AWS services. It finds the region, credentials and endpoints as any AWS tool does.

    An operation is named by its service and boto3's method, as in `ec2.describe_subnets`.
    """

    def __init__(self, services: Iterable[str], may_act: Callable[[], bool]) -> None:
        self._may_act = may_act
        self._pacers: defaultdict[str, Pacer] = defaultdict(Pacer)
        # Slow calls must not take asyncio's few default threads, which the solver needs.
        self._threads = ThreadPoolExecutor(_THREADS, "aws")
        try:
            # EKS gives pods AWS_REGION, which boto3 does not read.
            session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
            self._clients = {name: session.client(name, config=_CONFIG) for name in services}
        except (BotoCoreError, ValueError) as error:
            raise CannotRun(f"cannot use EC2: {error}") from None

    async def read(self, operation: str, /, **request: Any) -> Json:
        return await self._call(operation, request, mutates=False)

    async def write(self, operation: str, /, **request: Any) -> Json:
        """Make a call that changes something, unless everynode is paused or no longer leads."""
        return await self._call(operation, request, mutates=True)

    async def items(self, operation: str, key: str, /, **request: Any) -> list[Json]:
        """Return the list under `key` from every page of a response."""
        items = []
        while True:
            page = await self.read(operation, **request)
            items += page.get(key, ())
            if not page.get("NextToken"):
                return items
            request["NextToken"] = page["NextToken"]

    def slow_down(self, operation: str) -> None:
        """Record that a call of this operation was throttled."""
        self._pacers[operation].throttled(time.monotonic())

    async def _call(self, operation: str, request: Json, *, mutates: bool) -> Json:
        service, _, method = operation.partition(".")
        send, pacer = partial(getattr(self._clients[service], method), **request), self._pacers[operation]
        for _ in range(_TRIES_WHILE_THROTTLED):
            await asyncio.sleep(pacer.reserve(time.monotonic()))
            if mutates and not self._may_act():
                raise LauncherFailed("everynode may not act at the moment")
            try:
                response: Json = await asyncio.get_running_loop().run_in_executor(self._threads, send)
            except BotoCoreError as error:
                raise LauncherFailed(str(error)) from None
            except ClientError as error:
                details = error.response.get("Error", {})
                failure = AwsError(details.get("Code", ""), details.get("Message", ""))
                if failure.code not in THROTTLING_CODES:
                    raise failure from None
                self.slow_down(operation)
            else:
                pacer.accepted()
                return response
        raise failure


def filters(values: Mapping[str, Sequence[str]]) -> list[Json]:
    """Return the `Filters` parameter of a Describe call."""
    return [{"Name": name, "Values": list(each)} for name, each in values.items()]


def tag_specifications(tags: Labels, *resource_types: str) -> list[Json]:
    """Return the `TagSpecifications` parameter that puts the tags on resources of these types."""
    listed = [{"Key": key, "Value": value} for key, value in sorted(tags.items())]
    return [{"ResourceType": each, "Tags": listed} for each in resource_types]
