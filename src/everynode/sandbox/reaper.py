"""A process that kills a sandbox's programs and removes its folder if the sandbox's parent process dies.

The reaper leads the process group of those programs. Its standard input is a pipe from the parent,
which closes when the parent ends, even by SIGKILL. Each line on the pipe is a JSON list of more process
IDs to kill (negative for a group), and replaces the line before it.

It is run by its path in Python's isolated mode, so it may import only the standard library.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path


def main(folder: Path) -> None:
    """Wait until standard input closes, and then kill the programs and remove the folder."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    others: list[int] = []
    for line in sys.stdin:
        others = json.loads(line)

    group = os.getpgrp()
    # This process leads the group, so it cannot leave it, and killing the group would kill it too. It
    # therefore forks a child, which leaves the group and does the rest.
    if os.fork():
        return
    os.setsid()
    for pid in (*others, -group):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    for _ in range(20):  # a dying program may still add a file
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
