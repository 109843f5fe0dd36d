"""Read dumps and manifests into a Store."""

import dataclasses
import gc
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.errors import CannotRun
from everynode.files.documents import Document, documents
from everynode.files.field_names import misspelt_fields
from everynode.files.kinds import matching_kinds, name_if_object
from everynode.files.kubectl_lists import KubectlList, kubectl_list
from everynode.files.manifests import as_stored, without_nulls
from everynode.files.parallel_decoding import parsed_items
from everynode.files.sources import Source, sources
from everynode.files.text import as_utf8
from everynode.model.events import Event
from everynode.model.leases import Lease
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Key, Kind, Object, Undecodable
from everynode.model.times import Instant
from everynode.model.workloads import Workload

# kubectl sorts keys, so an item's kind is nearly always in its first bytes.
_HEADER = re.compile(rb'\{\s*"apiVersion"\s*:\s*"([\w./-]*)"\s*,\s*"kind"\s*:\s*"(\w*)"')
_MENTIONS_OBJECTS = re.compile(rb'"metadata"\s*:|^apiVersion:', re.MULTILINE)
_MOST_MISSPELT_FIELDS = 5


@dataclass(slots=True)
class Dump:
    """The objects that were read from some files, and what was learned while reading them."""

    cluster: Store = field(default_factory=Store)
    """The objects. `cluster.unavailable` names each wanted kind that the input lacks."""
    newest: Instant | None = None
    """The newest timestamp in the input, which stands for the time of the dump."""
    warnings: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The error of each file in a folder or an archive that could not be parsed. Each is also a warning."""
    manifests: set[tuple[Kind[Object], Key]] = field(default_factory=set)
    """The objects that have no UID, which means that they are manifests and were not dumped."""
    replaced: dict[tuple[Kind[Object], Key], Object] = field(default_factory=dict)
    """The dumped objects that a manifest of the same name replaced."""


class _Header(msgspec.Struct, rename="camel"):
    kind: str | None = None
    api_version: str | None = None


class _Manifest(NamedTuple):
    """An object without a UID. It is applied after all dumped objects have been read."""

    kind: Kind[Object]
    body: Raw
    record: Object
    where: str


SkippedHandler = Callable[[str, str, Raw], None]
"""Called with the kind, the apiVersion and the body of each object whose kind is not wanted."""

_decode_header = msgspec.json.Decoder(_Header).decode


def read_dump(
    paths: Sequence[str | PurePath],
    kinds: Iterable[Kind[Any]],
    namespace: str = "default",
    on_skipped: SkippedHandler | None = None,
) -> Dump:
    """Read files, folders, archives and `-`. A manifest replaces the dumped object of the same name.

    A manifest without a namespace gets `namespace`.
    """
    kinds = list(kinds)
    lists = [found for path in paths if (found := kubectl_list(str(path)))]
    # If reading in pieces fails, everything is read again, which would repeat the calls of `on_skipped`.
    if len(lists) == len(paths) and on_skipped is None:
        with suppress(CannotRun, ValueError, OSError, RecursionError, msgspec.DecodeError):
            return _Reader(kinds, namespace, None).read_all(lists)
    return _Reader(kinds, namespace, on_skipped).read_all(map(str, paths))


def read_changes(
    base: Dump,
    paths: Sequence[str | PurePath],
    kinds: Sequence[Kind[Any]],
    namespace: str,
    on_skipped: SkippedHandler | None = None,
) -> Dump:
    """Return a copy of `base` with more objects applied. All count as manifests, even if they have a UID."""
    copy = dataclasses.replace(
        base,
        cluster=Store(),
        warnings=[*base.warnings],
        skipped=[*base.skipped],
        manifests={*base.manifests},
        replaced={**base.replaced},
    )
    copy.cluster.unavailable.update(base.cluster.unavailable)
    for kind in dict.fromkeys(kinds):
        for record in base.cluster.table(kind).values():
            copy.cluster.put(kind, record)
    return _Reader(kinds, namespace, on_skipped, onto=copy).read_all(map(str, paths))


class _Reader:
    """Collects the objects of the wanted kinds from any number of paths."""

    def __init__(
        self,
        kinds: Iterable[Kind[Any]],
        namespace: str,
        on_skipped: SkippedHandler | None,
        onto: Dump | None = None,
    ) -> None:
        """With `onto`, every object is applied to that dump as a manifest."""
        self._kinds = list(dict.fromkeys(kinds))
        self._namespace, self._on_skipped = namespace, on_skipped
        self._dump, self._only_manifests = onto or Dump(), onto is not None
        self._present: set[Kind[Object]] = set()
        self._manifests: list[_Manifest] = []
        self._matches: dict[tuple[str, str], list[Kind[Object]]] = {}
        self._newest = 0.0
        self._found_objects = False

    def read_all(self, inputs: Iterable[str | KubectlList]) -> Dump:
        """Read each path or List, and return the result."""
        gc_was_enabled = gc.isenabled()
        gc.disable()  # The objects form no cycles, and each collection would walk all of them.
        try:
            for each in inputs:
                if isinstance(each, KubectlList):
                    self._read_list(each)
                else:
                    self._read_path(each)
            return self._finish()
        finally:
            if gc_was_enabled:
                gc.enable()

    def _read_list(self, listed: KubectlList) -> None:
        """Read a List that kubectl wrote. Raise ValueError if an item has no kind."""
        wants_pods = self._matching(POD.name, POD.api_version, listed.path) == [POD]
        for number, item in enumerate(parsed_items(listed, wants_pods), 1):
            if isinstance(item, Pod):
                self._present.add(POD)
                self._newest = _newest_timestamp(item, self._newest)
                self._dump.cluster.put(POD, item)
                continue
            kind, version = _header_of(item)
            if not kind:
                raise ValueError("an item has no kind")
            self._read_object(item, kind, version, f"{listed.path}, line 1, item {number}")

    def _read_path(self, path: str) -> None:
        """Read one path. Raise `CannotRun` if it holds no Kubernetes object at all."""
        self._found_objects = False
        for source in sources(path):
            for document in self._documents(source):
                self._read_document(source.name, document)
        if not self._found_objects:
            name = "standard input" if path == "-" else path
            raise CannotRun(
                f"{name}: has no Kubernetes objects; give manifests, or `kubectl get -o json` or `-o yaml`"
            )

    def _finish(self) -> Dump:
        """Apply the manifests on top of the dumped objects, and return the result."""
        dump = self._dump
        dump.newest = dump.newest or self._newest or None
        seen = set()
        for kind, body, written, where in self._manifests:
            replaced = dump.cluster.table(kind).get(written.key)
            if (kind, written.key) in seen:
                dump.warnings.append(
                    f"{where}: {kind.name} {written.key} is defined again; the last one counts"
                )
            elif replaced is not None and (kind, written.key) not in dump.manifests:
                dump.replaced[kind, written.key] = replaced
            content = _content(body, where)
            dump.warnings += [
                f"{where}: {path} is not a field and is ignored; write {name}"
                for path, name in islice(misspelt_fields(content), _MOST_MISSPELT_FIELDS)
            ]
            stored = as_stored(content, kind.name, written, replaced, dump.newest)
            dump.cluster.put(kind, _decode(kind, Raw(msgspec.json.encode(stored)), where))
            dump.manifests.add((kind, written.key))
            seen.add((kind, written.key))
        if not self._only_manifests:
            absent = (kind for kind in self._kinds if kind not in self._present)
            dump.cluster.unavailable.update(dict.fromkeys(absent, "not in the input"))
        return dump

    def _documents(self, source: Source) -> list[Document]:
        """Return a file's documents. An unrelated broken file in a folder gives only a warning."""
        text = b""
        try:
            text = as_utf8(source.data, source.name)
            return documents(text, source.name)
        except CannotRun as error:
            # Skipping a damaged list of objects would make the cluster look smaller than it is.
            if source.named or _MENTIONS_OBJECTS.search(text):
                raise
            self._dump.skipped.append(str(error))
            self._dump.warnings.append(f"skipped {error}")
            return []

    def _read_document(self, source: str, document: Document) -> None:
        """Read one document, which is either a single object or a list of them."""
        where = f"{source}, line {document.line}"
        if document.items is None:
            if not document.kind:
                _refuse_if_object(document.body, where)
            self._read_object(document.body, document.kind, document.api_version, where)
            return
        implied = document.kind.removesuffix("List") or self._kind_named_by(source)
        api_version = document.api_version if document.kind.removesuffix("List") else ""
        if document.kind or implied:
            self._found_objects = True
            self._present.update(self._matching(implied, api_version, where))
        # A bare array in a support bundle has no kinds at all. Anywhere else, a missing kind is a mistake.
        kinds_expected = not implied and (
            document.kind == "List" or any(_header_of(item)[0] for item in islice(document.items, 2))
        )
        for number, item in enumerate(document.items, 1):
            kind, version = _header_of(item)
            if kinds_expected and not kind:
                _refuse_if_object(item, f"{where}, item {number}")
            self._read_object(item, kind or implied, version or api_version, f"{where}, item {number}")

    def _kind_named_by(self, source: str) -> str:
        """Return the kind that a path such as `pods/default.json` names, or an empty string.

        Support bundles leave `kind` out of their items, and name the file or its folder instead.
        """
        path = PurePath(source.lower())
        if path.stem.endswith("-errors"):
            return ""
        for word in (path.stem, path.parent.name):
            for kind in self._kinds:
                if kind.plural == word.replace("-", ""):
                    return kind.name
        return ""

    def _matching(self, name: str, api_version: str, where: str) -> list[Kind[Object]]:
        """Return the wanted kinds that an object of this kind and apiVersion is read as."""
        matches = self._matches.get((name, api_version))
        if matches is None:
            try:
                matches = self._matches[name, api_version] = matching_kinds(self._kinds, name, api_version)
            except ValueError as error:
                raise CannotRun(f"{where}: {error}") from None
        return matches

    def _read_object(self, body: Raw, name: str, api_version: str, where: str) -> None:
        """Store a dumped object of a wanted kind, or keep it for later if it is a manifest."""
        self._found_objects = self._found_objects or bool(name)
        if name == "List":
            raise CannotRun(f"{where}: a list inside a list is not supported")
        kinds = self._matching(name, api_version, where)
        if name and not kinds and self._on_skipped:
            self._on_skipped(name, api_version, body)
        for kind in kinds:
            self._present.add(kind)
            record = _decode(kind, body, where)
            self._newest = _newest_timestamp(record, self._newest)
            if record.uid and record.name and not self._only_manifests:
                self._dump.cluster.put(kind, record)
            else:
                named = _with_name(kind, record, body, where, self._namespace)
                self._manifests.append(_Manifest(kind, body.copy(), named, where))


def _refuse_if_object(body: Raw, where: str) -> None:
    """Raise `CannotRun` if a document that has no kind is meant as a Kubernetes object."""
    if (name := name_if_object(body)) is not None:
        raise CannotRun(f"{where}: the object {name or 'there'} has no kind")


def _header_of(item: Raw) -> tuple[str, str]:
    """Return the kind and apiVersion of a list item, or empty strings if it has none."""
    if found := _HEADER.match(item):
        return found[2].decode(), found[1].decode()
    try:
        header = _decode_header(item)
    except msgspec.DecodeError:
        return "", ""
    return header.kind or "", header.api_version or ""


def _content(body: Raw, where: str) -> Any:
    """Decode an object into plain dictionaries and lists, without its null fields."""
    try:
        return without_nulls(msgspec.json.decode(body))
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{where}: {error}") from None


def _decode(kind: Kind[Object], body: Raw, where: str) -> Object:
    """Decode an object. If that fails, try again without its null fields, as the API server would."""
    try:
        return kind.decode(body)
    except Undecodable:
        cleaned = msgspec.json.encode(_content(body, where))
    try:
        return kind.decode(cleaned)
    except Undecodable as error:
        raise CannotRun(f"{where}: {error}") from None


def _with_name(kind: Kind[Object], record: Object, body: Raw, where: str, namespace: str) -> Object:
    """Return a manifest's object with a name and a namespace, which a manifest may leave out."""
    name = record.name or _content(body, where).get("metadata", {}).get("generateName")
    if not name or not isinstance(name, str):
        raise CannotRun(f"{where}: {kind.name} has no metadata.name")
    return replace(record, name=name, namespace=(record.namespace or namespace) if kind.namespaced else "")


def _newest_timestamp(record: Object, newest: Instant) -> Instant:
    """Return the newest timestamp in an object, or `newest` if that is later."""
    times: list[Instant | None] = []
    if isinstance(record, Pod):
        times = [record.ready_since, record.bound_at, record.started, record.last_reported]
        times.append(record.deletion_requested)
    elif isinstance(record, Node):
        times = [record.heartbeat, record.readiness.since if record.readiness else None]
    elif isinstance(record, Workload):
        times = [when for condition in record.conditions for when in (condition.since, condition.updated)]
    elif isinstance(record, Event):
        times = [record.last_seen]
    elif isinstance(record, Lease):
        times = [record.renewed]
    times.append(record.created)
    for when in times:
        if when is not None and when > newest:
            newest = when
    return newest
