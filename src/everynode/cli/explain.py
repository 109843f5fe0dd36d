"""`everynode explain`."""

from typing import Annotated

import typer

from everynode.cli.diagnosis_options import (
    Files,
    Now,
    OutputFormat,
    TextOrJson,
    parse_now,
    without_garbage_collection,
)
from everynode.cli.options import Kubeconfig, KubeContext


def command(
    workload: Annotated[
        str, typer.Argument(metavar="KIND/NAME", help="Such as ds/logs, deploy/web or node/n1.")
    ],
    node: Annotated[
        str | None,
        typer.Option(
            "--node", metavar="NAME", help="Explain the workload on this node. A part of its name will do."
        ),
    ] = None,
    files: Files = None,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="Its namespace. Default: the context's, or else the only one that has such a workload.",
        ),
    ] = None,
    output: OutputFormat = TextOrJson.TABLE,
    now: Now = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Show the whole reasoning about one workload or one node.

    It only reads. The exit status is 0 if there is no finding, 1 if there is one, and 2 if it could not run.

    \b
    Examples:
      everynode explain ds/logs -n obs
      everynode explain ds/logs --node ip-10-0-3-17
      everynode explain node/ip-10-0-3-17
      everynode explain deploy/web -f dump.json -o json
    """
    from everynode import api
    from everynode.report.formats import print_result

    with without_garbage_collection(files):
        explanation = api.explain(
            workload,
            files or (),
            node=node,
            namespace=namespace,
            now=parse_now(now),
            kubeconfig=kubeconfig,
            context=context,
        )
    print_result(explanation, output)
    raise typer.Exit(0 if explanation.report.ok else 1)
