"""The faults of one schedule. Each schedule has only some kinds, as one kind can hide another's effects."""

import asyncio

from everynode.model.pods import POD
from tests.simulation.process import Odds

KINDS = ("crash", "stale", "skip", "conflict", "refusal", "timeout", "clock", "lease", "firewall")
FIRED = (
    "crash",
    "stale events",
    "skipped events",
    "conflict",
    "refusal",
    "timeout that took effect",
    "clock jump",
    "lost Lease",
)
"""What `Process.fired` counts: a fault that struck, and not merely one that was possible."""

LONGEST_STALL = 50
"""A watch that is silent for longer than this is known to be broken."""


class Faults:
    def __init__(self, rng, process, webhook=None):
        self._rng, self._process, self._webhook = rng, process, webhook
        self._loop = asyncio.get_running_loop()
        self.kinds = [kind for kind in KINDS if rng.random() < 0.45]
        self.lateness = 0.0
        """The seconds of all clock jumps together. A deadline may be late by as much."""
        rates = {"crash": 0.01, "conflict": 0.15, "refusal": 0.08, "timeout": 0.08}
        process.odds = Odds(**{kind: rate for kind, rate in rates.items() if kind in self.kinds})

    def blur(self, workload):
        """minReadySeconds sets our clock against a kubelet's, so under a wrong clock nobody can keep it."""
        return bool(self.lateness and workload.min_ready_seconds)

    def strike(self):
        """Perhaps start one of the faults that are not tied to a request."""
        rng, life = self._rng, self._process.life
        if life.dead or not life.synced:
            return
        busy = [kind for kind in life.watches if self._process.world.truth.table(kind)]
        kind = rng.choice(busy + [POD] * 4)
        match rng.choice([*self.kinds, None]):
            case "crash":
                self._process.crash()
            case "stale":
                life.stall(kind, rng.choice((0.5, 3, 20, LONGEST_STALL)))
            case "skip":
                life.stall(kind, seconds := rng.choice((0.5, 3, 20)))
                self._loop.call_later(seconds - 0.01, life.break_watch, kind, rng.choice((0.05, 5)))
            case "clock":
                self._set_clock(rng.choice((-400, -45, -3, 3, 45, 400)))
            case "lease":
                life.lose_lease(rng.choice((0.01, 5, 40)))
            case "firewall" if self._webhook:
                self._webhook.cut_until = self._loop.time() + rng.choice((0.5, 10))

    def stop(self):
        self._process.odds = Odds()
        self._set_clock(0)

    def _set_clock(self, skew):
        if jump := abs(skew - self._loop.skew):
            self._process.fired["clock jump"] += 1
            self.lateness += jump
            self._loop.skew = skew
