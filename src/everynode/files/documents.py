"""Split one file into its JSON or YAML documents, and split each list into its items."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec import UNSET, Raw, UnsetType

from everynode.errors import CannotRun
from everynode.files.yaml_values import DEEPEST_NESTING, yaml_values

MAX_YAML_SIZE = 256 * 1024**2

# What kubectl, Helm and shells print around their output when standard error goes to the same file, and
# the fences of a pasted block.
_TOOL_MESSAGES = (
    rb"Error from server|[IWE][0-9]{4} [0-9:]{8}|No resources found|Warning: |```"
    rb"|To learn more, |Kubeconfig user entry |Flag --|Cluster info dumped to "
)
# The repetition is bounded, because the regular expression engine needs memory for each repeat.
_TOOL_OUTPUT = re.compile(
    rb"(?:\s*(?:\n|\Z)|[ \t\r]*(?:#|//|\$ |warning: |WARNING: |Pulled: |Digest: |%b)[^\n]*\n?){1,1000}"
    % _TOOL_MESSAGES
)
_TOOL_OUTPUT_IN_YAML = re.compile(rb"\n(?:%b)[^\n]*" % _TOOL_MESSAGES)
# kubectl plugins can print any text. Prose is skipped only before a document, or after the last JSON.
_SENTENCE = re.compile(rb"[ \t]*(?:[A-Za-z][^\s:]* (?! *:)|(?i:error|info|note|notice): )[^\n]*\n?")
_DATA = re.compile(rb"[{\[]|---|(?:apiVersion|kind|items|metadata):")
_MAX_SENTENCES = 10
_LOGS_START, _LOGS_END = b"==== START logs for container ", b"==== END logs for container "
_STARTS_AS_JSON = re.compile(rb"\s*[{\[]")
_AT_BYTE = re.compile(r"(?:JSON is malformed: )?(.*) \(byte ([0-9]+)\)")
_MAX_RETRY_AS_YAML = 8 * 1024**2


class Document(NamedTuple):
    """One top-level JSON or YAML value of a file, and the line on which it starts."""

    line: int
    kind: str
    api_version: str
    items: Iterable[Raw] | None
    """The JSON of each item, or None if the document is not a list."""
    body: Raw


class _Envelope(msgspec.Struct, rename="camel"):
    kind: Any = ""
    api_version: Any = ""
    items: list[Raw] | UnsetType | None = UNSET


_decode_envelope = msgspec.json.Decoder(_Envelope | list[Raw]).decode
_validate_json = msgspec.json.Decoder(Raw).decode


def documents(text: bytes, source: str) -> list[Document]:
    """Return the documents in UTF-8 `text`. `source` names the file in error messages."""
    if b"\n" not in text:
        text = text.replace(b"\r", b"\n")  # Otherwise a leading comment would seem to fill the whole file.
    text = _without_logs(text)
    start = _start_of_data(text, 0)
    first_line = 1 + text.count(b"\n", 0, start)
    try:
        if not _STARTS_AS_JSON.match(text, start):
            return list(_yaml_documents(text[start:], source, first_line))
        try:
            return list(_json_documents(text, start, source, first_line))
        except CannotRun as not_json:
            # YAML can begin with a brace too, and JSON documents can be joined by `---`.
            if len(text) > _MAX_RETRY_AS_YAML:
                raise
            try:
                return list(_yaml_documents(text[start:], source, first_line))
            except CannotRun:
                raise not_json from None
    except RecursionError:
        raise CannotRun(f"{source}: is nested deeper than the limit of {DEEPEST_NESTING} levels") from None


def _start_of_data(text: bytes, position: int) -> int:
    """Return the offset of the first document at or after `position`, skipping what tools printed."""
    after_json = position > 0
    start = position = _skip_tool_output(text, position)
    for _ in range(_MAX_SENTENCES):
        if not (sentence := _SENTENCE.match(text, position)):
            break
        position = _skip_tool_output(text, sentence.end())
        if _DATA.match(text, position) or (after_json and position == len(text)):
            return position
    return start


def _skip_tool_output(text: bytes, position: int) -> int:
    """Return the offset after any blank lines, comments and known kubectl or Helm messages."""
    while position < len(text) and (output := _TOOL_OUTPUT.match(text, position)):
        position = output.end()
    return position


def _without_logs(text: bytes) -> bytes:
    """Blank out the container logs that `kubectl cluster-info dump` prints between its lists.

    The newlines are kept, so that error messages still give the right line.
    """
    kept, position = [], 0
    while (start := text.find(b"\n" + _LOGS_START, position)) >= 0:
        end = text.find(_LOGS_END, start)
        end = text.find(b"\n", end) if end >= 0 else end
        end = len(text) if end < 0 else end
        kept += [text[position:start], b"\n" * text.count(b"\n", start, end)]
        position = end
    return b"".join([*kept, text[position:]]) if kept else text


def _document(line: int, body: Raw) -> Document:
    """Read the kind of a JSON value and, if it is a list, the bounds of its items."""
    try:
        envelope = _decode_envelope(body)
    except msgspec.ValidationError:
        _validate_json(body)  # Valid JSON that is not a Kubernetes object is no error.
        return Document(line, "", "", None, body)
    if isinstance(envelope, list):
        return Document(line, "", "", envelope, body)
    kind, api_version = (
        text if isinstance(text, str) else "" for text in (envelope.kind, envelope.api_version)
    )
    is_list = kind.endswith("List") or (not kind and envelope.items is not UNSET)
    return Document(line, kind, api_version, (envelope.items or []) if is_list else None, body)


def _json_documents(text: bytes, start: int, source: str, line: int) -> Iterator[Document]:
    """Yield each of the JSON values that follow one another in `text`, without copying them."""
    view = memoryview(text)
    while True:
        try:
            yield _document(line, Raw(view[start:]))
            return
        except msgspec.DecodeError as error:
            found = _AT_BYTE.fullmatch(str(error))
            problem, offset = (found[1], int(found[2])) if found else ("it is cut short", len(text) - start)
        if problem != "trailing characters":
            line += text.count(b"\n", start, start + offset)
            raise CannotRun(f"{source}, line {line}: not valid JSON: {problem}")
        end = start + offset - 1
        yield _document(line, Raw(view[start:end]))
        end = _start_of_data(text, end)
        line, start = line + text.count(b"\n", start, end), end
        if start == len(text):
            return


def _yaml_documents(text: bytes, source: str, first_line: int) -> Iterator[Document]:
    """Yield each YAML document, converted to JSON so that one decoder serves both formats."""
    if len(text) > MAX_YAML_SIZE:
        raise CannotRun(
            f"{source}: YAML is limited to {MAX_YAML_SIZE // 1024**2} MiB; dump with `-o json` instead"
        )
    line = first_line
    try:
        for lines_before, content in yaml_values(_TOOL_OUTPUT_IN_YAML.sub(b"\n", text)):
            line = first_line + lines_before
            if content is not None:
                yield _document(line, Raw(msgspec.json.encode(content)))
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        line, hint = first_line + index, _yaml_hint(text, index)
        raise CannotRun(f"{source}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = first_line + text.count(b"\n", 0, error.position)
        raise CannotRun(f"{source}, line {line}: not valid YAML: {error.reason}") from None
    except (ValueError, OverflowError):
        raise CannotRun(f"{source}, line {line}: has a value that JSON cannot hold") from None


def _yaml_hint(text: bytes, line: int) -> str:
    """Return the likely cause of a YAML error on this zero-based line, if the parser would not name it."""
    near = b"\n".join(text.split(b"\n", line + 1)[max(0, line - 1) : line + 1])
    if "\N{NO-BREAK SPACE}".encode() in near:
        return "; replace the no-break space there with an ordinary one"
    if re.search(rb"^ *\t", near, re.MULTILINE):
        return "; indent with spaces, not tabs"
    return "; render templates first, as `helm template` does" if b"{{" in text else ""
