"""Decodes the pods of a large kubectl List in several processes, because they are most of the work.

Each forked worker reads every n-th part of the file, and writes the pickled result to its pipe. The parent
reads the pipes in turn, so the items keep their order.
"""

import os
import pickle
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

import msgspec
from msgspec import Raw

from everynode.files.kubectl_lists import KubectlList
from everynode.model.pods import POD, Pod
from everynode.model.records import Undecodable

PART_SIZE = 2 * 1024**2
LEAST_PARTS = 32
"""A List with fewer parts is read in this process alone."""
_MOST_WORKERS = 4
_POD_HEADER = re.compile(rb'\{\s*"apiVersion": "v1",\s*"kind": "Pod"')
_validate = msgspec.json.Decoder(Raw).decode


def parsed_items(listed: KubectlList, decode_pods: bool) -> Iterator[Raw | Pod]:
    """Yield the List's items in order: as valid JSON or, with `decode_pods`, an ordinary pod as a `Pod`.

    Raise ValueError if the file turns out to hold anything else, or if a worker fails.
    """
    if not decode_pods:
        yield from map(_validate, listed.items())
        return
    workers = worker_count()
    if workers < 2 or listed.end - listed.start < LEAST_PARTS * PART_SIZE:
        yield from map(_parse, listed.items())
        return
    parts = list(listed.parts(PART_SIZE))
    with ExitStack() as stack:
        pipes = [stack.enter_context(_worker(parts[first::workers])) for first in range(workers)]
        for number in range(len(parts)):
            try:
                items = pickle.load(pipes[number % workers])
            except (EOFError, pickle.UnpicklingError):
                raise ValueError("a worker could not read its part") from None
            yield from items


def worker_count() -> int:
    """Return how many processes may decode at once. Forking is safe only on Linux, and without threads."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


@contextmanager
def _worker(parts: Sequence[KubectlList]) -> Iterator[BinaryIO]:
    """Fork a process that decodes these parts, and return the pipe that carries a list for each."""
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb") as results:
        with os.fdopen(write_end, "wb") as output:
            _enlarge(write_end)
            if (pid := os.fork()) == 0:
                # Whatever goes wrong, the parent sees the pipe end. If the parent dies, a write fails.
                try:
                    results.close()
                    for part in parts:
                        output.write(_decode_part(part))
                        output.flush()
                finally:
                    os._exit(0)
        try:
            yield results
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # The caller may ignore SIGCHLD.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _enlarge(pipe: int) -> None:
    """Let the pipe hold several parts, so that a worker can go on while the parent is busy."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # The system's limit may be lower.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1024**2)


def _decode_part(part: KubectlList) -> bytes:
    """Return the pickled items of one part."""
    return pickle.dumps([_parse(item) for item in part.items()], pickle.HIGHEST_PROTOCOL)


def _parse(item: Raw) -> Raw | Pod:
    """Return the pod in this text. Another kind, a manifest, or a pod that needs more care stays JSON."""
    try:
        pod = POD.decode(item) if _POD_HEADER.match(item) else None
    except Undecodable:
        pod = None
    return pod if pod and pod.uid and pod.name else _validate(item)
