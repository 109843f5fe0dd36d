"""Reads the output of `kubectl get -o json` in pieces, so that the whole file is never in memory.

This is only a faster way to read the commonest large input. If it fails, the general reader in `documents`
reads or refuses the file, so users never see the errors of this module.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Raw

from everynode.files.sources import LARGEST_FILE
from everynode.files.text import as_utf8

PIECE_SIZE = 256 * 1024
"""The bytes that are read at a time. A piece this small stays in the CPU's cache while it is decoded."""

_SEARCH_SIZE = 64 * 1024
_LARGEST_ITEM = 16 * 1024**2
_EDGE_SIZE = 256
"""The bytes at each end of a file that are read to recognise kubectl's List."""
_BEFORE_ITEMS = re.compile(rb'\{\s*"apiVersion": "v1",\s*"items": \[(?:(?P<indent>\r?\n *)(?=\{)|(?=\]))')
_AFTER_ITEMS = re.compile(
    rb'\],\s*"kind": "List",\s*"metadata": \{\s*"resourceVersion": "\d*"\s*\}\s*\}\s*\Z'
)
_split_array = msgspec.json.Decoder(list[Raw]).decode


class KubectlList(NamedTuple):
    """A file that begins and ends like kubectl's List. Its items lie between the bytes `start` and `end`."""

    path: str
    start: int
    end: int
    separator: bytes
    """The bytes at which one item follows another: a comma, a line break, the items' indent and `{`."""

    def items(self) -> Iterator[Raw]:
        """Yield the JSON of each item. Raise ValueError if the file turns out to hold anything else."""
        for piece in self._pieces():
            array = b"".join((b"[", piece, b"]"))
            if as_utf8(array, self.path) != array:
                raise ValueError("it is not plain UTF-8")
            # This also proves that the cut was between two items: otherwise the array would be invalid.
            yield from _split_array(array)

    def parts(self, size: int) -> Iterator["KubectlList"]:
        """Yield Lists of about `size` bytes that together have the same items, and can be read separately."""
        start = self.start
        with Path(self.path).open("rb", buffering=0) as file:
            for offset in range(self.start + size, self.end, size):
                file.seek(offset)
                found = file.read(min(_SEARCH_SIZE, size, self.end - offset)).find(self.separator)
                if found >= 0:
                    yield self._replace(start=start, end=offset + found)
                    start = offset + found + 1
        yield self._replace(start=start)

    def _pieces(self) -> Iterator[memoryview]:
        """Yield the text of the items, cut at the last separator in each piece."""
        start, size = self.start, PIECE_SIZE
        with Path(self.path).open("rb", buffering=0) as file:
            while start + size < self.end:
                file.seek(start)
                data = file.read(size)
                if (comma := data.rfind(self.separator)) >= 0:
                    yield memoryview(data)[:comma]
                    start += comma + 1
                elif (size := size * 2) > _LARGEST_ITEM:
                    raise ValueError("its items are not all indented alike")
            file.seek(start)
            yield memoryview(file.read(self.end - start))


def kubectl_list(path: str) -> KubectlList | None:
    """Return the List at this path, or None if there is anything else, such as a folder, a pipe or YAML."""
    file = Path(path)
    try:
        if path == "-" or not file.is_file() or (size := file.stat().st_size) > LARGEST_FILE:
            return None
        with file.open("rb") as stream:
            before = _BEFORE_ITEMS.match(stream.read(_EDGE_SIZE))
            last_edge = stream.seek(max(0, size - _EDGE_SIZE))
            after = _AFTER_ITEMS.search(stream.read(_EDGE_SIZE))
    except OSError:
        return None
    if not before or not after:
        return None
    return KubectlList(path, before.end(), last_edge + after.start(), b",%b{" % (before["indent"] or b""))
