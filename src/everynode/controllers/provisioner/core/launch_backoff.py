"""Backs off launches for pods that stay Pending after several nodes were launched for them.

Otherwise a pod that the provisioner misjudges would make it launch nodes without end. Attempts are counted by
fingerprint, a hash of what a pod needs from a node, so that equal pods share one count. They are stored in an
annotation on the NodePool, and so survive a restart.
"""

from collections.abc import Collection, Mapping, Sequence

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.backoff import exponential_backoff
from everynode.model.karpenter import NodePool
from everynode.model.pods import Pod
from everynode.model.pool_observations import Attempts
from everynode.model.times import Instant

ATTEMPTS_BEFORE_BACKOFF = 3
FIRST_PAUSE, LONGEST_PAUSE = 300.0, 6 * 3600.0
_MOST_STORED = 500
"""The most fingerprints stored on one NodePool, whose annotations are limited to 256 KiB."""


class LaunchBackoff:
    """The launch attempts that are stored on the NodePools, for pods that are still in `waiting`.

    A claim that found no capacity is not a failed attempt, because another zone or capacity type may work.
    """

    def __init__(
        self,
        state: ClusterState,
        waiting: Collection[Pod],
        claims_without_capacity: Collection[str],
        now: Instant,
    ) -> None:
        self._without_capacity = claims_without_capacity
        self._state, self._now = state, now
        self._waiting = {pod.uid for pod in waiting}
        stored = [item for pool in state.pools.values() for item in self._valid_attempts(pool).items()]
        self.latest = dict(sorted(stored, key=lambda item: (item[1].count, item[1].at)))

    def paused_until(self, fingerprint: str) -> Instant:
        """Return the earliest time of the next launch for pods with this fingerprint."""
        attempts = self.latest.get(fingerprint)
        if attempts is None or attempts.count < ATTEMPTS_BEFORE_BACKOFF or self._is_undecided(attempts):
            return 0.0
        pauses = attempts.count - ATTEMPTS_BEFORE_BACKOFF
        return attempts.at + exponential_backoff(pauses, first=FIRST_PAUSE, longest=LONGEST_PAUSE)

    def attempts_after(
        self, pool: NodePool, claims: Mapping[str, str], pods: Mapping[str, Sequence[Pod]]
    ) -> dict[str, Attempts]:
        """Return the attempts to store on the pool once it launches `claims` for `pods`.

        Both arguments and the result are keyed by fingerprint.
        """
        stored = self._valid_attempts(pool)
        for fingerprint, claim in claims.items():
            before = self.latest.get(fingerprint)
            if before is None:
                count, pending_pod = 1, pods[fingerprint][0].uid
            else:
                # A launch for more such pods is not a failure while the last launch is still starting.
                count, pending_pod = before.count + (not self._is_undecided(before)), before.pod
            stored[fingerprint] = Attempts(count, int(self._now), claim, pending_pod, pool.generation)
        return dict(sorted(stored.items(), key=lambda item: -item[1].count)[:_MOST_STORED])

    def _valid_attempts(self, pool: NodePool) -> dict[str, Attempts]:
        """Return the pool's attempts, unless their pod has stopped waiting or the pool was edited since."""
        return {
            fingerprint: attempts
            for fingerprint, attempts in pool.observations.attempts.items()
            if attempts.pod in self._waiting and attempts.generation == pool.generation
        }

    def _is_undecided(self, attempts: Attempts) -> bool:
        """Return whether the last launch is still starting, or never got a machine."""
        if attempts.claim in self._without_capacity:
            return True
        claim = self._state.claims.get(attempts.claim)
        return claim is not None and self._state.is_starting(claim, self._now)
