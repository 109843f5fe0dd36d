"""Tunes Python's garbage collector."""

import gc


def tune_collector() -> None:
    """Make Python's garbage collector run less often.

    Modules and the cache hold many long-lived objects without cycles. At the default thresholds, a large list
    starts one full collection after another, and each of them blocks the event loop.
    """
    gc.set_threshold(20_000, 10, 100)
