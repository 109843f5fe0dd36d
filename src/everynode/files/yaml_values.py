"""Parse YAML as Kubernetes does, with limits on nesting and on the expansion of aliases.

Values are built straight from the parser's events. PyYAML's own loader first builds a tree of nodes, which
for a dump takes forty times the size of the file.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import yaml

DEEPEST_NESTING = 100
MOST_ALIASED_VALUES = 1_000_000

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SCALARS = yaml.SafeLoader("")
_TAG = "tag:yaml.org,2002:"
_TEXT = {"!", *(f"{_TAG}{name}" for name in ("str", "timestamp", "binary"))}
_NOT_TEXT = {f"{_TAG}{name}" for name in ("null", "bool", "int", "float")}
_MERGE = object()


def yaml_values(text: bytes, *, unique_keys: bool = False) -> Iterator[tuple[int, Any]]:
    """Yield each document with its zero-based line number. Dates and all keys are read as strings.

    Objects that were appended to one file without `---` between them, as by `kubectl get -o yaml >> file`,
    are separate documents. A `yaml.YAMLError` raised here never quotes a value, because the value might be a
    password.
    """
    parser = _Parser(text)
    try:
        builder = _Builder(parser, unique_keys)
        while not isinstance(event := parser.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                assert event.start_mark is not None
                yield event.start_mark.line, builder.value(event, 1)
                yield from builder.appended()
    finally:
        parser.dispose()


def _error(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


class _Builder:
    """Builds Python values from the events of one parser."""

    def __init__(self, parser: Any, unique_keys: bool) -> None:
        self._unique_keys = unique_keys
        self._next = parser.get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0
        """How many values there would be so far, with every alias expanded."""
        self._aliased = 0
        self._next_object: Any = None
        """The first key of an object that follows the last one without a `---`."""

    def appended(self) -> Iterator[tuple[int, Any]]:
        """Yield the objects that follow the last one without a `---`."""
        while (first := self._next_object) is not None:
            self._next_object = None
            yield first.start_mark.line, self._mapping(first, 1)

    def value(self, event: Any, depth: int) -> Any:
        """Return the value that starts with `event`, consuming all of its events."""
        if type(event) is yaml.AliasEvent:
            return self._alias(event)
        before = self._size
        self._size += 1
        if type(event) is yaml.ScalarEvent:
            self._size += len(event.value) // 100  # A long string counts as many values.
            value = _scalar(event)
        else:
            value = self._collection(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _error("an alias has no anchor", event)
        value, size = self._anchors[event.anchor]
        self._size += size
        self._aliased += size
        if self._aliased > MOST_ALIASED_VALUES:
            limit = f"the limit of {MOST_ALIASED_VALUES:,} values"
            raise _error(f"its aliases expand to more than {limit}", event)
        return value

    def _collection(self, start: Any, depth: int) -> Any:
        """Return the mapping or the list that begins with the event `start`."""
        if depth > DEEPEST_NESTING:
            raise _error(f"nested deeper than the limit of {DEEPEST_NESTING} levels", start)
        if start.tag not in (None, "!", f"{_TAG}map", f"{_TAG}seq"):
            raise _error("a value has an unknown tag", start)
        if start.anchor:
            # Until the collection ends, give its anchor a size over the limit, so it cannot contain itself.
            self._anchors[start.anchor] = (None, MOST_ALIASED_VALUES + 1)
        if type(start) is yaml.MappingStartEvent:
            return self._mapping(self._next(), depth, bool(start.flow_style))
        items = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.append(self.value(event, depth + 1))
        return items

    def _mapping(self, event: Any, depth: int, in_braces: bool = False) -> dict[str, Any]:
        """Return the mapping whose first key is `event`, with any `<<` merges applied."""
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event) is not yaml.MappingEndEvent:
            key = self._key(event, depth)
            if self._unique_keys and key in own:
                raise _error(f"the key {key[:60]!r} is repeated", event)
            if depth == 1 and key in own and _begins_another(key, own):
                self._next_object = event
                break
            value = self.value(first := self._next(), depth + 1)
            if value is None and in_braces and _is_mistyped_pair(event, first):
                raise _error(
                    "a key has no value; write a space after a colon, and decimals with a point", event
                )
            if key is _MERGE:
                merged |= _merged(value, event)
            else:
                own[key] = value
            event = self._next()
        return merged | own if merged else own

    def _key(self, event: Any, depth: int) -> Any:
        if type(event) is yaml.ScalarEvent:
            if event.anchor:
                self.value(event, depth)
            self._size += 1 + len(event.value) // 100
            return _MERGE if event.value == "<<" and event.implicit[0] else event.value
        key = self.value(event, depth + 1)
        if not isinstance(key, str):
            raise _error("a key is not text", event)
        return key


def _is_mistyped_pair(key: Any, value: Any) -> bool:
    """Return whether a key without a value is a slip such as `{cpu:1}`, or the `5` of `{cpu: 0,5}`."""
    if type(key) is not yaml.ScalarEvent or type(value) is not yaml.ScalarEvent or value.value:
        return False
    room_for_colon = value.start_mark.index - key.end_mark.index >= len(": ")  # type: ignore[union-attr]
    return bool(key.implicit[0]) and not room_for_colon and (":" in key.value or key.value[:1].isdigit())


def _begins_another(repeated: str, own: dict[str, Any]) -> bool:
    """Return whether a repeated top-level key is the start of the next appended object."""
    return repeated in ("apiVersion", "kind", "items") and ("metadata" in own or "items" in own)


def _merged(value: Any, key: Any) -> dict[str, Any]:
    """Return the fields that a `<<` merge key adds. Earlier mappings take precedence."""
    merged: dict[str, Any] = {}
    for source in reversed(value) if isinstance(value, list) else (value,):
        if not isinstance(source, dict):
            raise _error("only mappings can be merged", key)
        merged |= source
    return merged


def _scalar(event: Any) -> Any:
    tag = event.tag
    if tag is not None and tag not in _TEXT and tag not in _NOT_TEXT:
        raise _error("a value has an unknown tag", event)
    try:
        return _plain(event.value) if event.implicit[0] and not tag else _tagged(tag, event.value)
    except (ValueError, LookupError, ArithmeticError):
        raise _error("a value does not match its tag", event) from None


@lru_cache(maxsize=4096)
def _plain(text: str) -> Any:
    """Return the value of an unquoted scalar, such as `1`, `true` or `web`."""
    return _tagged(_SCALARS.resolve(yaml.ScalarNode, text, (True, False)), text)  # type: ignore[no-untyped-call]


def _tagged(tag: str, text: str) -> Any:
    return _SCALARS.yaml_constructors[tag](_SCALARS, yaml.ScalarNode(tag, text)) if tag in _NOT_TEXT else text
