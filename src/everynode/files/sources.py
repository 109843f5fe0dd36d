"""Find the files in a path, which is a file, a folder, an archive or `-`. Nothing is extracted to disk."""

import bz2
import copy
import gzip
import io
import lzma
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from everynode.errors import CannotRun

LARGEST_FILE = 4 * 1024**3
MAX_FILES = 200_000
MAX_EXPANSION = 500
"""An archive may unpack to this many times its own size, or to `_MIN_ALLOWANCE` if that is more."""

_MIN_ALLOWANCE = 64 * 1024**2
_MAX_TAR_HEADER = 1024**2
_CHUNK = 16 * 1024**2
_SUFFIXES = (".json", ".yaml", ".yml")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], object]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_READ_ERRORS = (
    OSError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    lzma.LZMAError,
    zlib.error,
    RuntimeError,
    ValueError,
)


class Source(NamedTuple):
    """The name and the contents of one file."""

    name: str
    data: bytes
    named: bool
    """True if the user named this file, and False if it was found in a folder or an archive."""


def sources(path: str) -> Iterator[Source]:
    """Yield each file in `path` that may hold Kubernetes objects. Raise `CannotRun` on a read error."""
    name = "standard input" if path == "-" else path
    try:
        if path == "-":
            yield from _contents(name, _read(sys.stdin.buffer, name))
        elif Path(path).is_dir():
            yield from _folder(Path(path))
        else:
            yield from _contents(name, read_file(Path(path)))
    except _READ_ERRORS as error:
        where = getattr(error, "filename", None) or name
        raise CannotRun(f"{where}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_file(path: Path) -> bytes:
    """Return the contents of a file or a pipe, unless it exceeds the size limit."""
    with path.open("rb") as file:
        if not path.is_file():
            return _read(file, str(path))  # The size of a pipe is not known in advance.
        _check_size(os.fstat(file.fileno()).st_size, str(path))
        return file.read()


def _check_size(size: int, name: str, allowance: int | None = None) -> None:
    """Raise `CannotRun` if `size` exceeds the file limit, or what an archive may still unpack to."""
    if size > LARGEST_FILE:
        raise CannotRun(f"{name}: is larger than the limit of {LARGEST_FILE // 1024**3} GiB")
    if allowance is not None:
        _check_expansion(size, name, allowance)


def _check_expansion(size: int, name: str, allowance: int) -> None:
    if size > allowance:
        raise CannotRun(
            f"{name}: unpacks to over {MAX_EXPANSION} times its size; unpack it yourself if it is genuine"
        )


def _read(stream: IO[bytes], name: str, allowance: int | None = None) -> bytes:
    """Read a stream of unknown length, and stop as soon as it exceeds a size limit."""
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK):
        data.write(chunk)
        _check_size(data.tell(), name, allowance)
    return data.getvalue()


def _is_json_or_yaml(name: str) -> bool:
    """Return whether a file name is that of JSON or YAML, and not of macOS's `._` metadata."""
    return name.lower().endswith(_SUFFIXES) and not PurePosixPath(name).name.startswith("._")


def _check_count(count: int, name: str) -> None:
    if count > MAX_FILES:
        raise CannotRun(f"{name}: has more than the limit of {MAX_FILES:,} files")


def _folder(root: Path) -> Iterator[Source]:
    def fail(error: OSError) -> None:
        raise error

    count = 0
    for folder, subfolders, files in os.walk(root, onerror=fail):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        count += len(files)
        _check_count(count, str(root))
        for path in (Path(folder, name) for name in sorted(files)):
            if _is_json_or_yaml(path.name) and path.is_file():
                yield Source(str(path), read_file(path), named=False)


def _contents(name: str, data: bytes) -> Iterator[Source]:
    """Yield the files of an archive, or else the data itself, decompressed if need be."""
    allowance = max(_MIN_ALLOWANCE, len(data) * MAX_EXPANSION)
    decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if data.startswith(magic)), None)

    def opened() -> IO[bytes]:
        return cast(IO[bytes], decompress(io.BytesIO(data))) if decompress else io.BytesIO(data)

    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        yield from _zip(name, opened(), allowance)
    elif opened().read(263)[257:] in (b"ustar\0", b"ustar "):  # A tar header has its magic at byte 257.
        yield from _tar(name, opened(), allowance)
    else:
        yield Source(name, _read(opened(), name, allowance) if decompress else data, named=True)


def _zip(name: str, stream: IO[bytes], allowance: int) -> Iterator[Source]:
    with zipfile.ZipFile(stream) as archive:
        _check_count(len(archive.infolist()), name)
        for member in archive.infolist():
            if _is_json_or_yaml(member.filename):
                _check_size(member.file_size, name, allowance)
                allowance -= member.file_size
                yield Source(f"{name}/{member.filename}", _unzip(archive, member), named=False)


def _unzip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Return a member's contents, and never unpack more than the size that its header claims."""
    if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with archive.open(member) as file:
            # Without a size, `read` would unpack up to 1 GiB before it noticed a false header.
            return file.read(member.file_size + 1)
    # `zipfile` unpacks these two methods without any limit, so ask it for the packed bytes instead.
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC
    packed = archive.read(stored)
    if member.compress_type == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(packed, member.file_size)
    else:
        # Convert to the .lzma format: drop zip's 4-byte prefix, keep the 5 bytes of LZMA properties, and
        # insert the 8-byte size field that zip omits. All ones there means that the size is unknown.
        stream = packed[4:9] + b"\xff" * 8 + packed[9:]
        data = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(stream, member.file_size)
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")
    return data


class _TarStream:
    """The stream under a tar archive. It refuses to read a header that is absurdly large.

    `tarfile` reads a long name or an extended header into memory before it shows us the member.
    """

    def __init__(self, name: str, stream: IO[bytes], allowance: int) -> None:
        self._name, self._stream, self._allowance = name, stream, allowance
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable
        self.in_member = False

    def read(self, size: int) -> bytes:
        if not self.in_member and not 0 <= size <= _MAX_TAR_HEADER:
            raise CannotRun(f"{self._name}: has a tar header larger than the limit of 1 MiB")
        _check_expansion(self.tell() + size, self._name, self._allowance)
        return self._stream.read(size)


def _tar(name: str, stream: IO[bytes], allowance: int) -> Iterator[Source]:
    guarded = _TarStream(name, stream, allowance)
    with tarfile.open(fileobj=cast(IO[bytes], guarded), mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            _check_count(count, name)
            _check_size(member.size, name, allowance)
            allowance -= member.size
            if member.isfile() and _is_json_or_yaml(member.name) and (file := archive.extractfile(member)):
                guarded.in_member = True
                yield Source(f"{name}/{member.name}", file.read(), named=False)
                guarded.in_member = False
