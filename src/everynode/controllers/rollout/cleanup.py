"""Hands every DaemonSet back to the stock controller, for `everynode cleanup`.

During staged rollouts, everynode replaces a DaemonSet's pods itself, a group of nodes at a time. A
ValidatingAdmissionPolicy "holds back" Kubernetes' own DaemonSet controller by denying its deletions, for the
DaemonSets that a ConfigMap lists. That policy outlives everynode, so the list must be emptied on
uninstalling.
"""

import asyncio
from contextlib import suppress

import msgspec

from everynode.cache.store import Store
from everynode.controllers.rollout.core.policy import POLICY_LABELS
from everynode.controllers.rollout.gate import SPREAD_SECONDS, is_held_back
from everynode.errors import CannotRun
from everynode.kube.client import MERGE_PATCH, ApiError, Client
from everynode.kube.informer import load
from everynode.model.daemonsets import DAEMONSET
from everynode.model.pods import POD
from everynode.model.records import Json
from everynode.model.rollouts import ROLLOUT_STATE

_ATTEMPTS, _RETRY = 60, 0.5


async def policy_lists(client: Client) -> list[Json]:
    """Return the ConfigMaps, of any Helm release, that still list DaemonSets for the admission policy."""
    selector = ",".join(f"{key}={value}" for key, value in POLICY_LABELS.items())
    found = await client.request("GET", "/api/v1/configmaps", None, {"labelSelector": selector})
    return [each for each in msgspec.json.decode(found)["items"] if each.get("data")]


async def empty_list(client: Client, config_map: Json) -> None:
    """Remove every DaemonSet from the ConfigMap, so that the policy no longer applies to them."""
    metadata = config_map["metadata"]
    path = f"/api/v1/namespaces/{metadata['namespace']}/configmaps/{metadata['name']}"
    await client.request(
        "PATCH", path, {"metadata": {"uid": metadata["uid"]}, "data": None}, None, MERGE_PATCH
    )


async def until_released(client: Client) -> None:
    """Wait until the admission policy no longer denies the stock controller's deletions for any DaemonSet.

    Call this before removing a DaemonSet's rollout state. That write wakes the stock controller, whose
    deletions must be allowed by then.
    """
    for _ in range(_ATTEMPTS):
        cluster = Store()
        await load(client, cluster, (DAEMONSET, POD))
        staged = [each for each in cluster.daemonsets.values() if ROLLOUT_STATE in each.annotations]
        # An error here most likely means that the pod has gone since it was listed.
        with suppress(ApiError):
            if not any([await is_held_back(client, cluster, each) for each in staged]):
                # One API server has seen the emptied list. Give the others time to see it too.
                await asyncio.sleep(SPREAD_SECONDS)
                return
        await asyncio.sleep(_RETRY)
    raise CannotRun("the admission policy still holds DaemonSets back; stop everynode, then run this again")
