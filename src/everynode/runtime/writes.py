"""Turns each action into an HTTP request with its preconditions, and each API error into a `Result`.

An action is one request that a controller has planned, such as a `Patch` or a `Bind` (see
`reconcile/actions.py`). The `Result` tells that controller whether the write happened, certainly did not, or
may have.
"""

from typing import NamedTuple

import msgspec

from everynode.kube.client import JSON, MERGE_PATCH, STRATEGIC_PATCH, ApiError
from everynode.model.pods import POD
from everynode.model.records import Json, Object, key_of
from everynode.reconcile.actions import (
    FIELD_MANAGER,
    Action,
    Bind,
    Create,
    Delete,
    Evict,
    LiveGet,
    Patch,
    Result,
)

_MANAGED = {"fieldManager": FIELD_MANAGER}


class Request(NamedTuple):
    """An HTTP request to the API server."""

    method: str
    path: str
    body: Json | None = None
    params: dict[str, str] | None = None
    content_type: str = JSON


def request_for(action: Action) -> Request:
    """Return the request that carries out an action."""
    match action:
        case Bind(pod=pod, node=node):
            target = {"apiVersion": "v1", "kind": "Node", "name": node}
            metadata: Json = {"name": pod.name, "uid": pod.uid}
            if action.annotations:
                metadata["annotations"] = action.annotations
            body = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}
            return Request("POST", POD.path(pod.namespace, pod.name, "binding"), body)
        case Create(kind=kind):
            typed = {"apiVersion": kind.api_version, "kind": kind.name, **action.body}
            return Request("POST", kind.path(_metadata(action.body).get("namespace", "")), typed, _MANAGED)
        case Patch(kind=kind, target=record):
            guarded = {**_metadata(action.body), **_preconditions(record, action.unchanged)}
            path = kind.path(record.namespace, record.name, action.subresource)
            content_type = STRATEGIC_PATCH if action.strategic else MERGE_PATCH
            return Request("PATCH", path, {**action.body, "metadata": guarded}, _MANAGED, content_type)
        case Delete(kind=kind, target=record):
            options = {
                "preconditions": _preconditions(record, action.unchanged),
                "propagationPolicy": "Background",
            }
            return Request("DELETE", kind.path(record.namespace, record.name), options)
        case Evict(pod=pod):
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"namespace": pod.namespace, "name": pod.name},
                "deleteOptions": {"preconditions": {"uid": pod.uid}},
            }
            return Request("POST", POD.path(pod.namespace, pod.name, "eviction"), eviction)
        case LiveGet(kind=kind, target=record):
            return Request("GET", kind.path(record.namespace, record.name))


def subject_of(action: Action) -> tuple[str, str]:
    """Return the kind's name and the key of the object that an action is about."""
    if isinstance(action, Bind | Evict):
        return POD.name, action.pod.key
    if isinstance(action, Create):
        metadata = _metadata(action.body)
        return action.kind.name, key_of(metadata.get("namespace", ""), metadata.get("name", ""))
    return action.kind.name, action.target.key


def result_of(action: Action, error: ApiError) -> Result:
    """Return what an error from the API server means for the action that got it."""
    if error.code >= 500:
        # The API server reports these two failures as internal errors, although it stored nothing.
        before_storage = ("failed calling webhook", "more than one PodDisruptionBudget")
        return Result.REFUSED if any(words in error.message for words in before_storage) else Result.UNKNOWN
    # Throttling and an expired token are temporary. They must not count as REFUSED, because no room is held
    # for a daemon whose pods the API server refuses.
    if error.code in (401, 408) or (error.code == 429 and "DisruptionBudget" not in error.causes):
        return Result.UNKNOWN
    if error.code == 409:
        return Result.EXISTS if error.reason == "AlreadyExists" else Result.STALE
    if isinstance(action, Create):
        return Result.REFUSED
    # A patch that names another UID is reported as an attempt to change that field.
    if error.code == 404 or (error.code == 422 and "metadata.uid" in error.fields):
        return Result.STALE
    return Result.REFUSED


def _metadata(body: Json) -> Json:
    metadata = body.get("metadata") or {}
    decoded: Json = msgspec.json.decode(metadata) if isinstance(metadata, msgspec.Raw) else metadata
    return decoded


def _preconditions(target: Object, unchanged: bool) -> Json:
    """Return the target's UID and, if it must be `unchanged`, its resourceVersion."""
    return {"uid": target.uid, "resourceVersion": target.version} if unchanged else {"uid": target.uid}
