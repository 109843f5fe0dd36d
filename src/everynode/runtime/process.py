"""Sets up the process that the manager runs in: the event loop, signals, logs and garbage collection."""

import asyncio
import gc
import logging
import signal
from pathlib import Path

from prometheus_client import disable_created_metrics

from everynode.kube.client import Client
from everynode.kube.credentials import load_credentials
from everynode.kube.tasks import run_until_first
from everynode.runtime.event_loop import new_event_loop
from everynode.runtime.logs import configure_logs
from everynode.runtime.manager import Crashed, Manager
from everynode.runtime.settings import Settings

log = logging.getLogger(__name__)

_COLLECT_EVERY = 60.0


def run_process(settings: Settings, kubeconfig: Path | None, context: str | None) -> int:
    """Run until SIGTERM or SIGINT, and return the exit status."""
    configure_logs(settings.common.log_level)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(run_until_first(_wait_for_signal(), _manage(settings, kubeconfig, context)))
    except Crashed:
        return 1
    log.info("stopped")
    return 0


async def _wait_for_signal() -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()


async def _manage(settings: Settings, kubeconfig: Path | None, context: str | None) -> None:
    credentials = await load_credentials(kubeconfig, context)
    async with Client(credentials, settings.common.qps, settings.common.request_timeout) as client:
        manager = Manager(client, settings)
        await run_until_first(manager.run(), _collect_garbage(manager))


async def _collect_garbage(manager: Manager) -> None:
    """Collect garbage once a minute.

    A closed connection leaves a cycle of a few objects with large buffers. The thresholds count objects, so
    they would not free it for a long time.
    """
    await manager.informers.synced.wait()
    # Collections need not walk the imported modules and the first lists again.
    gc.freeze()
    while True:
        await asyncio.sleep(_COLLECT_EVERY)
        gc.collect()
