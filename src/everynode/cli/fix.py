"""The `everynode fix` command."""

import asyncio
import logging
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from everynode.cache.store import Store
from everynode.cli.options import Kubeconfig, KubeContext, duration
from everynode.controllers.repair.component import policy_from
from everynode.controllers.repair.core.fix_preview import FixPreview, preview_fix
from everynode.controllers.repair.core.planner import REPAIR_KINDS
from everynode.controllers.repair.core.policy import Policy
from everynode.controllers.repair.fix import FixRun
from everynode.diagnosis.core.findings import Subject
from everynode.diagnosis.core.targets import checked_namespace, find_target, parse_target
from everynode.errors import CannotRun
from everynode.kube.client import Client
from everynode.kube.credentials import Credentials, load_credentials
from everynode.kube.informer import load
from everynode.kube.server_version import server_version_warnings
from everynode.model.daemonsets import DAEMONSET
from everynode.model.quantities import describe_resources
from everynode.model.records import Key
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ReservationCache
from everynode.report.terminal import Terminal
from everynode.runtime.settings.guard import GuardSettings
from everynode.runtime.settings.repair import RepairSettings

_SCOPE = GuardSettings().scope(own_namespace="")
"""The default scope, in which no pod of kube-system is evicted."""


def command(
    daemonsets: Annotated[list[str], typer.Argument(metavar="KIND/NAME...", help="Such as ds/logs.")],
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Their namespace. Default: the context's."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the pods to evict, and stop.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before evicting.")] = False,
    timeout: Annotated[
        str,
        typer.Option("--timeout", metavar="DURATION", help="Give up if no node is repaired for this long."),
    ] = "5m",
    max_evictions: Annotated[
        int, typer.Option("--max-evictions", metavar="N", min=1, help="The most pods to evict from one node.")
    ] = RepairSettings().repair_max_evictions,
    evict_jobs: Annotated[
        bool, typer.Option("--evict-jobs", help="Allow evicting the pods of Jobs.")
    ] = False,
    evict_local_storage: Annotated[
        bool, typer.Option("--evict-local-storage", help="Allow evicting pods with emptyDir or hostPath.")
    ] = False,
    assume_autoscaler: Annotated[
        bool, typer.Option("--assume-autoscaler", help="Trust an autoscaler to add nodes for evicted pods.")
    ] = False,
    allow_growth: Annotated[
        bool, typer.Option("--allow-growth", help="Make room even for an update that looks mistyped.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Make room on the nodes where a DaemonSet's pod does not fit, by evicting as few pods as possible.

    It shows the pods and asks first. It never breaks a disruption budget, and it uncordons every node that it
    cordoned, even after Ctrl-C. The exit status is 0 if no node lacks room at the end, 1 if one does, and 2
    if it could not run.

    \b
    Examples:
      everynode fix ds/logs -n obs --dry-run
      everynode fix ds/logs -n obs
      everynode fix ds/logs ds/metrics -n obs --yes --evict-local-storage
    """
    targets = [_daemonset_named(text, checked_namespace(namespace)) for text in daemonsets]
    if (seconds := duration("--timeout", timeout)) < 2:
        raise CannotRun("--timeout must be at least 2s")
    settings = RepairSettings(
        repair="evict",
        repair_after=0,
        repair_timeout=seconds,
        repair_max_evictions=max_evictions,
        repair_evictions_per_minute=max(max_evictions, RepairSettings().repair_evictions_per_minute),
        repair_evict_jobs=evict_jobs,
        repair_evict_local_storage=evict_local_storage,
        repair_assume_autoscaler=assume_autoscaler,
    )
    # Failed writes are reported with the result, so their log records must not reach the terminal too.
    logging.getLogger("everynode").addHandler(logging.NullHandler())
    policy = replace(policy_from(settings), fix_id=secrets.token_hex(4), allow_growth=allow_growth)
    with asyncio.Runner() as runner:
        # The kubeconfig is read once, because its current context can change while the user reads the plan.
        credentials = runner.run(load_credentials(kubeconfig, context))
        raise typer.Exit(_show_and_repair(runner, credentials, targets, policy, dry_run, yes))


def _show_and_repair(
    runner: asyncio.Runner,
    credentials: Credentials,
    targets: Sequence[Subject],
    policy: Policy,
    dry_run: bool,
    yes: bool,
) -> int:
    """Print the plan, ask for consent, repair the nodes, and return the exit status."""
    terminal = Terminal()
    reservations, keys = runner.run(_read_cluster(credentials, targets, terminal))
    policy = replace(policy, only_daemonsets=keys)
    preview = preview_fix(reservations, _SCOPE, policy, time.time())
    del reservations  # The repair keeps a cache of its own.
    _print_preview(terminal, preview, keys)
    if dry_run or not preview.fixes:
        return 1 if preview.blocked else 0
    if not yes and not _confirmed():
        terminal.line("Nothing was changed.")
        return 1

    victims = {pod.uid for fix in preview.fixes for pod in fix.plan.victims}
    terminal.line()
    run = runner.run(_repair(credentials, replace(policy, only_victims=victims), preview, terminal))
    _print_failures(terminal, "Not repaired", run.failed)
    terminal.line()
    terminal.line(f"Repaired {_count(len(run.repaired), 'node')}.")
    return 128 + run.stopped_by if run.stopped_by else 1 if run.failed else 0


def _daemonset_named(text: str, namespace: str) -> Subject:
    target = parse_target(text, namespace)
    if target.kind != DAEMONSET.name:
        raise CannotRun(f"fix makes room for DaemonSets only, and {text} is a {target.kind}")
    return target


async def _read_cluster(
    credentials: Credentials, targets: Sequence[Subject], terminal: Terminal
) -> tuple[ReservationCache, list[Key]]:
    """List the cluster, and return it with the keys of the DaemonSets that the user named."""
    cluster = Store()
    async with Client(credentials) as client:
        await load(client, cluster, REPAIR_KINDS, OPTIONAL_ROOM_KINDS)
        for warning in await server_version_warnings(client):
            terminal.line(warning)
    preferred = credentials.namespace or "default"
    known = [Subject(DAEMONSET.name, each.namespace, each.name) for each in cluster.daemonsets.values()]
    keys = dict.fromkeys(find_target(target, known, preferred).key for target in targets)
    return ReservationCache(cluster), list(keys)


async def _repair(
    credentials: Credentials, policy: Policy, preview: FixPreview, terminal: Terminal
) -> FixRun:
    async with Client(credentials) as client:
        run = FixRun(client, _SCOPE, policy, preview, terminal.line)
        await run.run()
    return run


def _confirmed() -> bool:
    if not sys.stdin.isatty():
        raise CannotRun("nothing was changed: there is no terminal to ask on, so pass --yes to go ahead")
    try:
        return input("\nCordon these nodes briefly and evict these pods? [y/N] ").strip().lower() in (
            "y",
            "yes",
        )
    except EOFError:
        return False


def _print_preview(terminal: Terminal, preview: FixPreview, keys: Sequence[Key]) -> None:
    """Print the pods that would be evicted, and the nodes that cannot be repaired."""
    if not preview.fixes and not preview.blocked:
        terminal.paragraph(f"No node lacks room for {', '.join(keys)}. `everynode check` finds other faults.")
    if preview.fixes:
        rows = [
            (
                fix.node,
                describe_resources(fix.short_of) if fix.short_of else "a host port",
                pod.key,
                fix.plan.destination_of(pod) or "a new node",
            )
            for fix in preview.fixes
            for pod in fix.plan.victims
        ]
        terminal.paragraph(
            f"Evicting {_count(len(rows), 'pod')} makes room for {', '.join(keys)} "
            f"on {_count(len(preview.fixes), 'node')}:"
        )
        terminal.table(("NODE", "SHORT OF", "EVICT", "FITS ON"), rows, indent=2)
    _print_failures(terminal, "Cannot be repaired", preview.blocked, separate=bool(preview.fixes))
    for growth in preview.rollbacks:
        terminal.line()
        terminal.line(f"To roll back {growth.daemonset.key}, run:")
        terminal.line("  ", growth.rollback_command)
        terminal.line("If the new request is intended, run this again with --allow-growth.")


def _print_failures(
    terminal: Terminal, title: str, failures: Mapping[str, str], separate: bool = True
) -> None:
    """Print each reason once, after the nodes that it applies to."""
    by_reason: dict[str, list[str]] = {}
    for node, why in sorted(failures.items()):
        by_reason.setdefault(why, []).append(node)
    if by_reason:
        if separate:
            terminal.line()
        terminal.line(f"{title}:")
    for why, nodes in by_reason.items():
        terminal.paragraph(f"{', '.join(nodes)}: {why}.", lead="  ")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
