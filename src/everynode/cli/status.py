"""`everynode status`."""

import typer

from everynode.cli.options import Kubeconfig, KubeContext, OwnNamespace
from everynode.errors import CannotRun


def command(
    namespace: OwnNamespace = None, kubeconfig: Kubeconfig = None, context: KubeContext = None
) -> None:
    """Show what is installed, whether reviews reach the guard, any pause, and the cordoned nodes.

    It only reads. The exit status is 0 if everynode is running, even if it is paused. It is 1 if everynode is
    not found, a component has no leader or reviews do not arrive. It is 2 if the command could not run, or
    may not list Leases.

    \b
    Examples:
      everynode status
      everynode status -n everynode --context staging
    """
    from everynode.diagnosis import live, live_installations
    from everynode.diagnosis.core.targets import checked_namespace
    from everynode.report.findings_text import print_list
    from everynode.report.status_text import print_cordoned, print_installation
    from everynode.report.terminal import report_terminal

    status = live.run(live_installations.read_status(checked_namespace(namespace), kubeconfig, context))
    terminal = report_terminal()
    if not status.installations and status.leases_known:
        terminal.paragraph(
            "everynode is not installed: no Deployment or Lease of it was found.", style="bold"
        )
        terminal.line()
    for installation in status.installations:
        print_installation(terminal, installation)
        terminal.line()
    if status.cordoned is not None:
        print_cordoned(terminal, status.cordoned)
    print_list(terminal, "Notes", status.notes)
    if not status.leases_known:
        raise CannotRun("cannot tell whether everynode is running, because Leases could not be listed")
    raise typer.Exit(0 if status.installations and all(each.works for each in status.installations) else 1)
