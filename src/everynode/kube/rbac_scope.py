"""Chooses the namespaces to watch, so as to read as much of a cluster as RBAC allows."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from everynode.cache.store import Store
from everynode.kube.client import ApiError, Client
from everynode.kube.informer import Informers, Report
from everynode.model.records import Kind


async def informers_within_rights(
    client: Client,
    cluster: Store,
    kinds: Iterable[Kind[Any]],
    namespace: str | Sequence[str],
    everywhere: Collection[Kind[Any]],
    report: Report,
) -> tuple[list[Informers], list[Kind[Any]]]:
    """Return informers in which every kind is optional, and the kinds that RBAC limits to `namespace`.

    If one or more namespaces are given, namespaced kinds are read only there. Kinds in `everywhere` are still
    read in all namespaces, unless that is forbidden.
    """
    namespaces = list(filter(None, [namespace] if isinstance(namespace, str) else namespace))
    scopes: dict[str, list[Kind[Any]]] = {}
    narrowed = []
    for kind in kinds:
        if not namespaces or not kind.namespaced or (kind in everywhere and await _may_list(client, kind)):
            scopes.setdefault("", []).append(kind)
            continue
        if kind in everywhere:
            narrowed.append(kind)
        for scope in await _scopes_for(client, kind, namespaces):
            scopes.setdefault(scope, []).append(kind)
    informer_sets = [
        Informers(client, cluster, (), some, namespace=scope, report=report) for scope, some in scopes.items()
    ]
    return informer_sets, narrowed


async def _scopes_for(client: Client, kind: Kind[Any], namespaces: list[str]) -> list[str]:
    """Return the namespaces in which to list a kind: all those given, or just the first that is forbidden.

    The store records only per kind whether it could be read, so a success elsewhere would hide the refusal.
    """
    if len(namespaces) > 1:
        for namespace in namespaces:
            if not await _may_list(client, kind, namespace):
                return [namespace]
    return namespaces


async def _may_list(client: Client, kind: Kind[Any], namespace: str = "") -> bool:
    try:
        await client.request("GET", kind.path(namespace), params={"limit": "1"})
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        return False
    return True
