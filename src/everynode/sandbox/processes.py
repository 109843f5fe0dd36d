"""Child processes and a temporary folder that are cleaned up however their parent process ends."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from everynode.errors import CannotRun
from everynode.sandbox import reaper
from everynode.sandbox.waiting import wait_for


class Process:
    """A running program whose output goes to a log file."""

    def __init__(
        self,
        group: "ProcessGroup",
        name: str,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        """Run `command` in `group`, with `env` added to this process's environment."""
        self.name = name
        self.log = group.folder / f"{name}-{sum(other.name == name for other in group.processes) + 1}.log"
        self.exit_expected = False
        """Whether the program is expected to end, so that its end is not an error."""
        try:
            with self.log.open("wb") as output:
                self._child = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    process_group=group.id,
                )
        except OSError as error:
            raise CannotRun(f"cannot start {command[0]}: {error.strerror}") from error
        self.pid = self._child.pid
        group.processes.append(self)

    @property
    def returncode(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._child.poll()

    def logs(self) -> str:
        return self.log.read_text(errors="replace")

    def check(self) -> None:
        """Raise `CannotRun` if the program has ended. The message quotes the last line of its log."""
        if self.returncode is not None:
            last = self.logs().strip().rpartition("\n")[2]
            raise CannotRun(f"{self.name} ended with status {self.returncode}: {last[:500] or 'no output'}")

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = 120) -> None:
        """Wait until `condition` is true. Raise at once if the program ends first."""

        def reached() -> bool:
            self.check()
            return bool(condition())

        wait_for(reached, what, timeout)

    def wait(self, timeout: float = 60) -> int:
        """Wait for the program to end by itself, and return its exit status."""
        self.exit_expected = True
        return self._child.wait(timeout)

    def stop(self, timeout: float = 30) -> int:
        """Send SIGTERM, and SIGKILL after `timeout`. Return the exit status."""
        self._child.terminate()
        self.send_signal(signal.SIGCONT)  # A suspended program acts on SIGTERM only once it resumes.
        try:
            return self.wait(timeout)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        self._child.kill()
        return self.wait()

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)


class ProcessGroup:
    """Programs that are all killed at `close`, or by the reaper process if this process dies first.

    They are not in the terminal's foreground process group, so Ctrl-C reaches only this process.
    """

    def __init__(self) -> None:
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="everynode-sandbox-"))
        except OSError as error:
            raise CannotRun(f"cannot make a temporary folder: {error}") from error
        self.processes: list[Process] = []
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
            bufsize=0,
        )
        self.id = self._reaper.pid

    def also_reap(self, *pids: int) -> None:
        """Set the processes outside the group that the reaper also kills. Each call replaces the last."""
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(json.dumps(pids).encode() + b"\n")

    def check(self) -> None:
        """Raise `CannotRun` if a program has ended unexpectedly."""
        for process in self.processes:
            if not process.exit_expected:
                process.check()

    def close(self) -> None:
        """Kill every program and remove the folder. Nothing is kept, so nothing needs a graceful stop."""
        if self._reaper.returncode is not None:
            return
        for process in reversed(self.processes):
            process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.killpg(self.id, signal.SIGKILL)
        self._reaper.communicate()
