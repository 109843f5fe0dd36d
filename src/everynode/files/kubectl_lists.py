"""Reads the output of `kubectl get -o json` in pieces, so that the whole file is never in memory.

This is only a faster way to read the commonest large input. If it fails, the general reader in `documents`
reads or refuses the file, so users never see the errors of this module.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Raw

from everynode.files.sources import LARGEST_FILE
from everynode.files.text import as_utf8

PIECE_SIZE = 64 * 1024
"""The bytes that are read at a time. Larger pieces are slower, because each gets fresh pages of memory."""

_LARGEST_ITEM = 16 * 1024**2
_EDGE_SIZE = 256
"""The bytes at each end of a file that are read to recognise kubectl's List."""
_BEFORE_ITEMS = re.compile(rb'\{\s*"apiVersion": "v1",\s*"items": \[(?:(?P<indent>\r?\n *)(?=\{)|(?=\]))')
_AFTER_ITEMS = re.compile(
    rb'\],\s*"kind": "List",\s*"metadata": \{\s*"resourceVersion": "\d*"\s*\}\s*\}\s*\Z'
)


class KubectlList(NamedTuple):
    """A file that begins and ends like kubectl's List. Its items lie between the bytes `start` and `end`."""

    path: str
    start: int
    end: int
    separator: bytes
    """The bytes at which one item follows another: a comma, a line break, the items' indent and `{`."""

    def items(self) -> Iterator[Raw]:
        """Yield the text between each two separators, without parsing it.

        The caller must parse each one. That proves that it is one whole item, because a part of a JSON object
        is never valid JSON. Raise ValueError if the text is not UTF-8 or has too few separators.
        """
        start, size = self.start, PIECE_SIZE
        with Path(self.path).open("rb", buffering=0) as file:
            while start < self.end:
                file.seek(start)
                piece = file.read(min(size, self.end - start))
                ends = _find_all(piece, self.separator)
                if start + size >= self.end:
                    ends.append(self.end - start)
                if not ends and (size := size * 2) > _LARGEST_ITEM:
                    raise ValueError("its items are not all indented alike")
                whole, is_ascii, first = memoryview(piece), piece.isascii(), 0
                for end in ends:
                    if not is_ascii and as_utf8(item := piece[first:end], self.path) != item:
                        raise ValueError("it is not plain UTF-8")
                    yield Raw(whole[first:end])
                    first = end + len(self.separator) - 1
                start += first

    def parts(self, size: int) -> Iterator["KubectlList"]:
        """Yield Lists of about `size` bytes that together have the same items, and can be read separately."""
        start = self.start
        with Path(self.path).open("rb", buffering=0) as file:
            for offset in range(self.start + size, self.end, size):
                file.seek(offset)
                found = file.read(min(PIECE_SIZE, size, self.end - offset)).find(self.separator)
                if found >= 0:
                    yield self._replace(start=start, end=offset + found)
                    start = offset + found + len(self.separator) - 1
        yield self._replace(start=start)


def _find_all(text: bytes, separator: bytes) -> list[int]:
    """Return where each separator starts.

    numpy looks for its line break and its `{` at the right distance. `bytes.find` is several times slower.
    """
    codes, last = np.frombuffer(text, np.uint8), len(separator) - 1
    (candidates,) = ((codes[1:][: 1 - last] == separator[1]) & (codes[last:] == separator[last])).nonzero()
    return [start for start in candidates.tolist() if text.startswith(separator, start)]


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
    return KubectlList(path, before.end(), last_edge + after.start(), b",%b{" % (before["indent"] or b"\n"))
