"""Compare `check` on a dump of 5,000 nodes and 150,000 pods with Python's `json.load` of the same file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import realistic
from bench.figures import Figure
from everynode.files.parallel_decoding import worker_count

NODES, PODS, STARVED = 5000, 150_000, 500
# The baseline exits without freeing its objects, so that freeing does not count against it.
_LOAD = "import json, os, sys; loaded = json.load(open(sys.argv[1], 'rb')); os._exit(0)"
_MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


def _measure(arguments, output, exit_status, processes=1):
    """Run a Python process, and return its seconds and its peak memory in MiB, start-up included.

    The kernel reports the peak of the largest process, so that is counted once for each of `processes`.
    """
    with output.open("wb") as file:
        started = time.monotonic()
        process = subprocess.Popen([sys.executable, *arguments], stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == exit_status, f"{arguments} exited with {process.returncode}"
    return seconds, processes * usage.ru_maxrss / _MAXRSS_PER_MIB


def run(scale, rounds):
    nodes, pods, starved = (max(1, round(full * scale)) for full in (NODES, PODS, STARVED))
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        dump, output = Path(folder, "dump.json"), Path(folder, "report.json")
        realistic.write_list(dump, realistic.cluster(nodes, pods, starved))
        size = f"{dump.stat().st_size / 2**20:,.0f} MiB"
        for _ in range(rounds):
            theirs.append(_measure(["-c", _LOAD, dump], output, 0))
            check = ["-m", "everynode", "check", "-f", dump, "-o", "json"]
            ours.append(_measure(check, output, 1, processes=1 + worker_count()))
            causes = [finding["cause"] for finding in json.loads(output.read_text())["findings"]]
            assert causes == ["room-taken"] * starved, f"found {len(causes)} of {set(causes)}"
    (seconds, peaks), (their_seconds, their_peaks) = zip(*ours, strict=True), zip(*theirs, strict=True)
    return [
        Figure(
            f"check of {nodes:,} nodes, {pods:,} pods ({size})",
            "s",
            seconds,
            "json.load",
            their_seconds,
            at_most=0.25,
        ),
        Figure("Its peak memory, at most", "MiB", peaks, "json.load", their_peaks, at_most=0.25),
    ]
