"""Reads everynode's own state from a live cluster, and pauses or resumes it."""

import asyncio
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everynode.cache.store import Store
from everynode.diagnosis.core.installations import (
    ANY_LEASE,
    CHART_DEPLOYMENT,
    CHART_LABEL,
    CordonedNode,
    Installation,
    cordoned_nodes,
    find_installations,
    is_held,
    only_installation,
    our_leases,
    unconfirmed_leaders,
)
from everynode.errors import CannotRun
from everynode.kube.client import MERGE_PATCH, ApiError, Client, RequestFailed, connect
from everynode.kube.informer import load
from everynode.kube.tasks import run_together
from everynode.model.leases import Lease
from everynode.model.nodes import NODE
from everynode.model.pause import PAUSED
from everynode.model.policies import NAMESPACE
from everynode.model.records import Kind
from everynode.model.webhooks import WEBHOOK_CONFIGURATION

_POLL_INTERVAL = 0.3


class ClusterStatus(NamedTuple):
    """What `everynode status` prints."""

    installations: list[Installation]
    cordoned: list[CordonedNode] | None
    """None if nodes could not be read."""
    notes: list[str]
    leases_known: bool


class PauseResult(NamedTuple):
    """What `everynode pause` or `resume` changed, and which leaders confirmed it."""

    namespace: str
    changed: bool
    """False if the annotation was as wanted already."""
    confirmed: list[str]
    """The names of the Leases whose holders have confirmed the new state."""
    unconfirmed: list[str]
    """A sentence on each reason why the change is not confirmed. It is empty if the change is confirmed."""


class _ItemList(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


async def read_status(namespace: str, kubeconfig: Path | None, context: str | None) -> ClusterStatus:
    """Return the state of the installation in `namespace` or, if that is empty, of every installation."""
    async with connect(kubeconfig, context) as client:
        cluster = await _read_installations(client, namespace, NODE)
    notes = [f"No {kind.plural} could be read: {why}" for kind, why in cluster.unavailable.items()]
    cordoned = None if NODE in cluster.unavailable else cordoned_nodes(cluster)
    installations = find_installations(cluster, time.time(), namespace)
    return ClusterStatus(installations, cordoned, notes, ANY_LEASE not in cluster.unavailable)


async def set_paused(
    paused: bool, namespace: str, timeout: float, kubeconfig: Path | None, context: str | None
) -> PauseResult:
    """Set or remove the pause annotation, and wait up to `timeout` seconds for every leader to confirm."""
    async with connect(kubeconfig, context) as client:
        cluster = await _read_installations(client, namespace)
        installation = only_installation(find_installations(cluster, time.time(), namespace))
        namespace = installation.namespace
        patch = {"metadata": {"annotations": {PAUSED: "true" if paused else None}}}
        await client.request("PATCH", NAMESPACE.path(name=namespace), patch, content_type=MERGE_PATCH)
        try:
            confirmed, unconfirmed = await _await_leaders(client, namespace, paused, timeout)
        except RequestFailed as error:
            confirmed, unconfirmed = [], [f"The Leases could not be read: {error}"]
    return PauseResult(namespace, installation.paused != paused, confirmed, unconfirmed)


async def _await_leaders(
    client: Client, namespace: str, paused: bool, timeout: float
) -> tuple[list[str], list[str]]:
    """Return the Leases whose holders have confirmed the state, and a sentence on each that has not."""
    deadline = time.monotonic() + timeout
    held = [each for each in await _list_leases(client, namespace) if is_held(each, time.time())]
    if not held:
        return [], [
            "No replica holds a Lease there. everynode is stopped, runs with another --namespace, or runs "
            "without leader election, as a dry run does."
        ]
    while True:
        await asyncio.sleep(_POLL_INTERVAL)
        reasons = unconfirmed_leaders(held, await _list_leases(client, namespace), paused)
        if not reasons or time.monotonic() >= deadline:
            confirmed = [each.name for each in held if each.name not in reasons]
            return confirmed, [f"{name}: {why}." for name, why in reasons.items()]


async def _list_leases(client: Client, namespace: str) -> list[Lease]:
    cluster = Store()
    await load(client, cluster, [ANY_LEASE], namespace=namespace)
    return our_leases(cluster)


async def _read_installations(client: Client, namespace: str, *more: Kind[Any]) -> Store:
    """Return a store with the objects that show where everynode runs, as far as RBAC allows."""
    cluster = Store()
    kinds = [ANY_LEASE, WEBHOOK_CONFIGURATION, *more, *([] if namespace else [NAMESPACE])]
    await run_together(
        load(client, cluster, (), kinds, namespace=namespace), _load_deployments(client, cluster, namespace)
    )
    if namespace:
        await _load_namespace(client, cluster, namespace)
    elif {ANY_LEASE, CHART_DEPLOYMENT} <= cluster.unavailable.keys():
        why = cluster.unavailable[ANY_LEASE]
        raise CannotRun(f"cannot search for everynode; name its namespace with -n: {why}")
    return cluster


async def _load_deployments(client: Client, cluster: Store, namespace: str) -> None:
    try:
        answer = await client.request(
            "GET", CHART_DEPLOYMENT.path(namespace), params={"labelSelector": CHART_LABEL}
        )
    except ApiError as error:
        if error.code != 403:
            raise
        cluster.unavailable[CHART_DEPLOYMENT] = error.message
        return
    for item in msgspec.json.decode(answer, type=_ItemList).items or ():
        cluster.put(CHART_DEPLOYMENT, CHART_DEPLOYMENT.decode(item))


async def _load_namespace(client: Client, cluster: Store, name: str) -> None:
    try:
        namespace = await client.get(NAMESPACE, "", name)
    except ApiError as error:
        if error.code != 403:
            raise
        cluster.unavailable[NAMESPACE] = error.message
        return
    if namespace is None:
        raise CannotRun(f"there is no namespace {name}")
    cluster.put(NAMESPACE, namespace)
