"""Keeps `karpenter.sh/do-not-disrupt` on the nodes that are held until a daemon is Ready.

The guard refuses workloads on a new node while a DaemonSet with `everynode.io/hold-until-ready` is not Ready
there, and Karpenter would remove that node as empty. `core/node_marks.py` plans the patches, and this loop
sends them.
"""

import asyncio
import logging

from everynode.controllers.guard.core.node_marks import NodeMarks
from everynode.reconcile.actions import Result
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_EVERY = 1.0


async def keep_nodes_marked(context: Context, marks: NodeMarks) -> None:
    """Send the patches that `marks` plans, once a second. Only the leader runs this."""
    while True:
        await asyncio.sleep(_EVERY)
        if not (context.current() and context.executor.acting):
            continue
        patches = marks.plan(context.now())
        outcomes = await asyncio.gather(*map(context.executor.do, patches))
        for patch, outcome in zip(patches, outcomes, strict=True):
            if outcome.result is Result.REFUSED:
                news = marks.record_refusal(patch, outcome.message, context.now())
                log.error("could not mark or unmark a held node", extra={"why": news[0].message})
                for event in news:
                    context.executor.notify(event)
