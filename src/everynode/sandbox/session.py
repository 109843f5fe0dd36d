"""What `everynode sandbox` does with a running sandbox: load files, then wait or run the user's command."""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from everynode.errors import CannotRun
from everynode.sandbox.cluster import Sandbox

STDIN = Path("-")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CHECK_SECONDS = 0.5
_LAST_WORDS_SECONDS = 5.0
"""How long the command may take to end once it has been told to."""


@contextlib.contextmanager
def _handling_stop_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    # Whoever ignored SIGHUP for us, as nohup does, wants the sandbox to outlive the terminal.
    numbers = [
        each for each in _STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stopping_like_ctrl_c() -> contextlib.AbstractContextManager[None]:
    """Within it, SIGTERM and SIGHUP raise `KeyboardInterrupt` too, so that `with` blocks clean up."""
    return _handling_stop_signals(signal.default_int_handler)


def apply_file(sandbox: Sandbox, path: Path) -> str:
    """`kubectl apply` a file, a folder or standard input, and return what kubectl said."""
    # kubectl reads this flag as a row of CSV, and would fetch a name that looks like a URL.
    quoted = "-" if path == STDIN else '"{}"'.format(str(path.absolute()).replace('"', '""'))
    result = subprocess.run(
        [sandbox.control.programs.path("kubectl"), "apply", "--recursive", f"--filename={quoted}"],
        env={**os.environ, **sandbox.environment()},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        errors = [
            line for line in result.stderr.splitlines() if line.strip() and not line.startswith("Warning:")
        ]
        raise CannotRun(f"cannot apply {path}: {' '.join(errors)[:600]}")
    return result.stdout + result.stderr


def serve(sandbox: Sandbox) -> NoReturn:
    """Wait for an interruption, or for one of the sandbox's programs to fail."""
    while True:
        time.sleep(_CHECK_SECONDS)
        sandbox.group.check()


def run_command(sandbox: Sandbox, command: Sequence[str]) -> int:
    """Run the user's command against the sandbox, and return its exit status as a shell would."""
    # To read the terminal, it must stay in our process group. Otherwise it gets its own, through
    # which its descendants can be reached too.
    shares_terminal = _in_foreground()
    environment, group = {**os.environ, **sandbox.environment()}, None if shares_terminal else 0
    # The command can be running, and be sent Ctrl-C, before `Popen` has returned.
    early: list[int] = []
    with _handling_stop_signals(lambda number, _: early.append(number)):
        try:
            child = subprocess.Popen(command, env=environment, process_group=group)
        except OSError as error:
            raise CannotRun(f"cannot run {command[0]}: {error.strerror}") from None
        return _attend(sandbox, child, shares_terminal, early)


def _attend(sandbox: Sandbox, child: subprocess.Popen[bytes], shares_terminal: bool, early: list[int]) -> int:
    target = child.pid if shares_terminal else -child.pid
    sandbox.group.also_reap(target)
    give_up = math.inf

    def send(number: int) -> None:
        if target < 0 or child.returncode is None:
            with contextlib.suppress(OSError):
                os.kill(target, number)

    def pass_on(number: int, _: FrameType | None) -> None:
        nonlocal give_up
        # The terminal has told the command of Ctrl-C itself, and a shell rightly lives on after one.
        if not (shares_terminal and number == signal.SIGINT):
            send(number)
            give_up = min(give_up, time.monotonic() + _LAST_WORDS_SECONDS)

    try:
        with _handling_stop_signals(pass_on):
            for number in early:
                pass_on(number, None)
            while child.returncode is None and time.monotonic() < give_up:
                sandbox.group.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_CHECK_SECONDS)
    finally:
        send(signal.SIGKILL)
        status = child.wait()
        sandbox.group.also_reap()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        with Path(os.ctermid()).open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
