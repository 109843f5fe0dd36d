"""`everynode check`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from everynode.cli.diagnosis_options import Files, Now, parse_now, without_garbage_collection
from everynode.cli.options import Kubeconfig, KubeContext


class CheckOutput(StrEnum):
    TABLE = "table"
    NODES = "nodes"
    JSON = "json"
    HTML = "html"
    MARKDOWN = "markdown"
    JUNIT = "junit"


def command(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KIND/NAME]...", help="Judge only these. Default: all.", show_default=False),
    ] = None,
    files: Files = None,
    namespaces: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="Judge only this namespace. Repeatable. Default: all."
        ),
    ] = None,
    selector: Annotated[
        str | None,
        typer.Option("--selector", "-l", metavar="SELECTOR", help="Judge the workloads with these labels."),
    ] = None,
    node: Annotated[
        str | None,
        typer.Option("--node", metavar="NAME", help="Report only on this node. A part of its name will do."),
    ] = None,
    ignore: Annotated[
        Path | None,
        typer.Option("--ignore", metavar="FILE", help="Accept the known findings that this YAML file lists."),
    ] = None,
    output: Annotated[
        CheckOutput, typer.Option("--output", "-o", help="The report's format.")
    ] = CheckOutput.TABLE,
    now: Now = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Judge DaemonSets, Deployments and StatefulSets by their pods, and say what is wrong and what to do.

    It only reads. The exit status is 0 if there is no finding, 1 if there is one, and 2 if it could not run.

    \b
    Examples:
      everynode check
      everynode check ds/logs deploy/web -n obs -n shop
      everynode check -o nodes
      everynode check -l team=platform --ignore known.yaml -o junit > report.xml
      everynode check -f dump.json -o html > report.html

    \b
    An ignore file lists entries with a reason and any of the other fields:
      ignore:
        - workload: ds/logs
          namespace: obs
          node: gpu-*
          cause: room-taken
          reason: The GPU pool is being replaced.
          expires: 2027-01-31
    """
    from everynode import api
    from everynode.report.formats import print_result

    with without_garbage_collection(files):
        report = api.check(
            files or (),
            workloads=workloads or (),
            namespace=namespaces,
            selector=selector,
            node=node,
            ignore=ignore,
            now=parse_now(now),
            kubeconfig=kubeconfig,
            context=context,
        )
    print_result(report, output)
    raise typer.Exit(0 if report.ok else 1)
