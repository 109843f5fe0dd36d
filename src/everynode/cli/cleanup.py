"""The `everynode cleanup` command."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from everynode.cache.store import Store
from everynode.cli.options import Kubeconfig, KubeContext
from everynode.controllers.cleanup import CLEANUP_KINDS, OPTIONAL_CLEANUP_KINDS, plan_cleanup
from everynode.controllers.rollout import cleanup as rollouts
from everynode.errors import CannotRun
from everynode.kube.client import ApiError, Client, connect
from everynode.kube.informer import load, unreadable_kinds
from everynode.reconcile.actions import Patch, Result
from everynode.report.terminal import Terminal
from everynode.runtime.writes import request_for, result_of

_PASSES = 5
"""How many times a patch is planned again because its object changed."""


def command(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the changes, and make none.")] = False,
    keep_rollouts: Annotated[
        bool, typer.Option("--keep-rollouts", help="Leave staged rollouts as they are.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Remove everynode's conditions from DaemonSets, its cordons from nodes, and rightsize's marks.

    Run it once everynode has stopped. A cordon that someone else set is left in place. Staged rollouts go
    back to the stock controller, which finishes them without waves, even if they were halted. Unless you are
    uninstalling, pass --keep-rollouts.

    \b
    Examples:
      everynode cleanup --dry-run
      everynode cleanup --keep-rollouts
      everynode cleanup --context production
    """
    asyncio.run(_clean(kubeconfig, context, dry_run, keep_rollouts))


async def _clean(kubeconfig: Path | None, context: str | None, dry_run: bool, keep_rollouts: bool) -> None:
    """Remove the conditions and cordons, and raise `CannotRun` if any remain."""
    terminal = Terminal()
    async with connect(kubeconfig, context) as client:
        cluster = await _read_cluster(client)
        unreadable = unreadable_kinds(cluster)
        for kind, why in unreadable.items():
            terminal.line(f"{kind.name}s could not be listed, so any marks of rightsize stay on them: {why}")
        patches = plan_cleanup(cluster, keep_rollouts)
        released = not keep_rollouts and await _release_daemonsets(client, terminal, dry_run)
        if not (patches or released):
            terminal.line("Nothing else to clean up." if unreadable else "Nothing to clean up.")
        if dry_run:
            for patch in patches:
                terminal.line(f"{_subject(patch)}: {patch.why} (dry run)")
            return
        refusals: dict[str, str] = {}
        for _ in range(_PASSES):
            if not patches:
                break
            await _apply(client, patches, terminal, refusals)
            # List again, because a patch fails if its object has changed since it was read.
            planned = plan_cleanup(await _read_cluster(client), keep_rollouts)
            patches = [patch for patch in planned if _subject(patch) not in refusals]
    if refusals:
        raise CannotRun(f"{len(refusals)} object(s) could not be cleaned: {next(iter(refusals.values()))}")
    if patches:
        raise CannotRun(f"{_subject(patches[0])} keeps changing; stop everynode first, then run this again")


async def _release_daemonsets(client: Client, terminal: Terminal, dry_run: bool) -> bool:
    """Empty the lists of the staged rollouts' admission policy. Return True if there were any."""
    try:
        config_maps = await rollouts.policy_lists(client)
    except ApiError as error:
        if error.code != 403:
            raise
        terminal.line(
            "ConfigMaps may not be listed, so the admission policy of staged rollouts was not checked."
        )
        return False
    for config_map in config_maps:
        if not dry_run:
            await rollouts.empty_list(client, config_map)
        name = "{namespace}/{name}".format_map(config_map["metadata"])
        released = ", ".join(sorted(config_map["data"].values()))
        terminal.line(f"ConfigMap {name}: release {released}" + (" (dry run)" if dry_run else ""))
    if config_maps and not dry_run:
        await rollouts.until_released(client)
    return bool(config_maps)


async def _read_cluster(client: Client) -> Store:
    cluster = Store()
    await load(client, cluster, CLEANUP_KINDS, OPTIONAL_CLEANUP_KINDS)
    return cluster


async def _apply(client: Client, patches: list[Patch], terminal: Terminal, refusals: dict[str, str]) -> None:
    for patch in patches:
        try:
            await client.request(*request_for(patch))
        except ApiError as error:
            if result_of(patch, error) is not Result.STALE:
                refusals[_subject(patch)] = error.message
        else:
            terminal.line(f"{_subject(patch)}: {patch.why}")


def _subject(patch: Patch) -> str:
    return f"{patch.kind.name} {patch.target.key}"
