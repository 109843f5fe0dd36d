"""The entry point. It imports almost nothing until SIGTERM is taken care of."""

import os
import signal
import sys
from collections.abc import Sequence

from everynode.errors import CannotRun
from everynode.runtime.garbage_collector import tune_collector

COMMANDS = {
    "demo": "Run stock Kubernetes and everynode side by side, in sandboxes.",
    "sandbox": "Start a local control plane with simulated nodes.",
    "run": "Run the controllers against a cluster.",
    "check": "Say which workloads are unhealthy, and why.",
    "explain": "Explain one workload or one node.",
    "fix": "Make room on the nodes where a DaemonSet's pod does not fit.",
    "wait": "Wait until rollouts have really finished.",
    "rollout": "Watch or steer a DaemonSet's staged rollout.",
    "plan": "Work out the nodes that some manifests need, daemons included.",
    "catalog": "Write a catalog of instance types, from AWS or from a cluster's nodes.",
    "status": "Show whether everynode is installed, working or paused.",
    "pause": "Stop everynode from acting, and confirm that it has.",
    "resume": "End a pause.",
    "cleanup": "Remove everynode's conditions and cordons after an uninstall.",
    "completion": "Print the script that completes commands in a shell.",
}
"""The summary of each command. The function `command` in `everynode.cli.<name>` implements it."""


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with the command's status."""
    _exit_on_sigterm_in_a_container()
    tune_collector()
    from everynode.cli.app import dispatch

    args = list(sys.argv[1:] if args is None else args)
    # By default numpy starts a busy thread for each core, which our small arrays do not need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        dispatch(COMMANDS, args)
    except CannotRun as error:
        from everynode.report.terminal import printable

        print(f"everynode: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _exit_on_sigterm_in_a_container() -> None:
    """Make SIGTERM end a container's first process, as it ends any other.

    The kernel drops a signal for PID 1 unless it has a handler. A command that has something to clean up
    replaces this handler once it has started.
    """
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
