"""Watches the annotation on everynode's own Namespace that pauses every component.

A pause stops all changes to pods, nodes and workloads. Leases, the guard's webhook configuration and its
certificate are still kept up to date, so that work can resume at once.
"""

import logging

from everynode.cache.store import Store
from everynode.model.pause import PAUSED, asks_for_pause
from everynode.model.records import Kind, Object, read_metadata

log = logging.getLogger(__name__)


class Pause:
    """Follows the pause annotation. `on` is its state, and `kind` must be watched to keep that current."""

    def __init__(self, cluster: Store, namespace: str) -> None:
        # This watch selects one name, so that a role can grant access to just that Namespace.
        self.kind = Kind("Namespace", "v1", "namespaces", False, read_metadata, f"metadata.name={namespace}")
        self.on = False
        cluster.subscribe(self.kind, self._observe)

    def _observe(self, _: Object | None, namespace: Object | None) -> None:
        on = asks_for_pause(namespace)
        if on != self.on:
            self.on = on
            message = "paused: pods, nodes and workloads will be left alone" if on else "resumed"
            log.warning(message, extra={"annotation": PAUSED})
