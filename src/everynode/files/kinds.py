"""Match an object's `kind` and `apiVersion` to the kinds that a command wants, and catch mistyped ones.

Kinds that a command has no use for are skipped. A workload with a mistake in its kind must not be skipped
with them, because the result would then look fine without it.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import msgspec

from everynode.model.records import Kind, Object

# Every kind of the API groups that hold workloads.
_KINDS_OF_GROUP = {
    "apps": ("ControllerRevision", "DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"),
    "batch": ("CronJob", "Job"),
}
_CORE_KINDS = ("Node", "Pod")
"""The kinds of `v1` whose absence changes a result without any note."""


def _group_of(api_version: str) -> str:
    return api_version.rpartition("/")[0]


def matching_kinds(wanted: Sequence[Kind[Object]], name: str, api_version: str) -> list[Kind[Object]]:
    """Return the wanted kinds that have this name and API group. The version is ignored.

    Raise ValueError if the name or the group is a misspelling that the API server would refuse.
    """
    written = _group_of(api_version)
    group = "apps" if written == "extensions" else written
    named = [kind for kind in wanted if kind.name.lower() == name.strip().lower()]
    in_group = [kind for kind in named if not api_version or group == _group_of(kind.api_version)]
    if in_group and in_group[0].name != name:
        raise ValueError(f"there is no kind {name[:60]!r}; write {in_group[0].name}")
    # The group of a custom resource always has a dot, and its kind may have the name of a built-in one.
    if named and not in_group and "." not in group:
        kind = named[0]
        raise ValueError(f"{api_version[:60]!r} has no {kind.name}; write apiVersion: {kind.api_version}")
    known = _KINDS_OF_GROUP.get(written, ())
    if name and known and name not in known:
        close = get_close_matches(name[:60].title(), known, 1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise ValueError(f"{api_version[:60]!r} has no kind {name[:60]!r}{hint}")
    # Many files that are not API objects say `v1` too, so there a kind is refused only if it looks mistyped.
    if api_version == "v1" and not in_group and name not in _CORE_KINDS:
        for meant in get_close_matches(normalize("NFKC", name[:60]).title(), _CORE_KINDS, 1, 0.75):
            raise ValueError(f"'v1' has no kind {name[:60]!r}; did you mean {meant}?")
    return in_group


class _Outline(msgspec.Struct, rename="camel"):
    api_version: Any = None
    metadata: dict[str, Any] | None = None
    spec: dict[str, msgspec.Raw] | None = None


_decode_outline = msgspec.json.Decoder(_Outline).decode


def name_if_workload(body: msgspec.Raw) -> str | None:
    """Return the name of an object whose pods run once it is applied, such as a Job, or else None."""
    try:
        outline = _decode_outline(body)
    except msgspec.DecodeError:
        return None
    template = (outline.spec or {}).get("template")
    if template is None or b'"containers"' not in bytes(template):
        return None
    return str((outline.metadata or {}).get("name") or "")[:253]


def name_if_object(body: msgspec.Raw) -> str | None:
    """Return the name of a document that is plainly meant as a Kubernetes object, or else None.

    Other documents without a kind, such as Helm's Chart.yaml and values.yaml, are not an error.
    """
    try:
        outline = _decode_outline(body)
    except msgspec.DecodeError:
        return None
    has_pods = not {"template", "containers", "jobTemplate"}.isdisjoint(outline.spec or ())
    if outline.metadata is None or not (outline.api_version or has_pods):
        return None
    return str(outline.metadata.get("name") or "")[:253]
