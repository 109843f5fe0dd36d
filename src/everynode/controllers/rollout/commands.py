"""Carries out `everynode rollout status`, `pause`, `resume`, `promote` and `undo` on a live cluster.

A staged rollout updates a DaemonSet in waves of nodes, and halts itself if the new revision does harm.
`promote` skips the rest of the present wave's checks, and `undo` restores the last good revision, which the
rollout started from. These commands change only the DaemonSet, mostly its annotations, and the `rollout`
component in the cluster acts on that.
"""

import asyncio
import math
import time
from collections.abc import Callable

from everynode.cache.store import Store
from everynode.controllers.rollout.core.planner import undo_patch
from everynode.controllers.rollout.core.status_lines import RolloutPhase, status_lines
from everynode.controllers.rollout.core.transitions import PROMOTE, PROMOTE_FULL, RESUME, request_value
from everynode.controllers.rollout.core.waves import COVERAGE_LOST, INVALID_ANNOTATION
from everynode.errors import CannotRun
from everynode.kube.client import ApiError, Client
from everynode.kube.informer import Informers, load
from everynode.kube.rbac_scope import informers_within_rights
from everynode.kube.tasks import run_until_first
from everynode.model.daemonsets import CONTROLLER_REVISION, DAEMONSET, DaemonSet
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.records import Json, key_of
from everynode.model.rollouts import (
    ROLLOUT_PAUSED,
    ROLLOUT_REQUEST,
    WAVES,
    RolloutState,
    Waves,
    is_paused,
    rollout_state,
    waves_of,
)
from everynode.placement.daemons import revision_with_hash, update_revision_of
from everynode.placement.reservation_cache import ROOM_KINDS, ReservationCache
from everynode.reconcile.actions import Patch, Result
from everynode.runtime.writes import request_for, result_of

_POLL = 0.25
_CONFIRM_TIMEOUT, _SYNC_TIMEOUT = 30.0, 120.0
_UNDO_ATTEMPTS = 20


class RolloutCommands:
    """The `everynode rollout` commands for one DaemonSet.

    Each prints its lines with `say`, and returns whether it succeeded.
    """

    def __init__(self, client: Client, namespace: str, name: str, say: Callable[[str], None]) -> None:
        self._client, self._namespace, self._name, self._say = client, namespace, name, say
        self._key = key_of(namespace, name)
        self._phase = RolloutPhase.UNFINISHED

    async def status(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        await self._read()
        reservations = ReservationCache(Store())
        informer_sets, _ = await informers_within_rights(
            self._client, reservations.cluster, ROOM_KINDS, self._namespace, (POD,), lambda error: None
        )
        await run_until_first(
            self._follow(reservations, informer_sets, deadline), *(each.run() for each in informer_sets)
        )
        if self._phase is RolloutPhase.HALTED:
            target = f"ds/{self._name} -n {self._namespace}"
            self._say(f"Apply a fix, or run: everynode rollout undo|resume|promote {target}")
        return self._phase is RolloutPhase.COMPLETE

    async def pause(self) -> bool:
        daemonset = await self._read()
        await self._annotate(daemonset, {ROLLOUT_PAUSED: "true"})
        self._say(f"The rollout of {self._key} is paused. No update reaches more nodes until you resume it.")
        self._mention_halt(daemonset, "A pause does not change that.")
        return True

    async def resume(self, timeout: float | None) -> bool:
        """End a pause or, if there is none, retry a halted rollout.

        One command never does both, because the user may not know that the rollout halted while it was
        paused.
        """
        daemonset = await self._read()
        if is_paused(daemonset):
            await self._annotate(daemonset, {ROLLOUT_PAUSED: None})
            self._say(f"The rollout of {self._key} is no longer paused.")
            return not self._mention_halt(daemonset, "Resume it again to retry.")
        state = self._state_of(daemonset)
        if not state.halt_reason:
            self._say(f"The rollout of {self._key} is neither paused nor halted.")
            return True
        if state.halt_reason == COVERAGE_LOST:
            raise CannotRun(f"{state.halt_message}; promote the rollout if you meant that, or else undo it")
        return await self._request(
            daemonset, RESUME, timeout, f"The rollout of {self._key} is no longer halted."
        )

    async def promote(self, full: bool, timeout: float | None) -> bool:
        daemonset = await self._read()
        if not self._state_of(daemonset).under_way:
            raise CannotRun(f"no staged rollout of {self._key} is under way")
        done = f"The rollout of {self._key} is promoted" + (" to its last wave." if full else ".")
        paused = " It goes on once you resume it." if is_paused(daemonset) else ""
        return await self._request(daemonset, PROMOTE_FULL if full else PROMOTE, timeout, done + paused)

    async def undo(self) -> bool:
        """Restore the template of the DaemonSet's last good revision."""
        cluster = Store()
        await load(self._client, cluster, (CONTROLLER_REVISION,), namespace=self._namespace)
        # The patch depends on the resourceVersion, which the controller keeps changing during a rollout.
        for _ in range(_UNDO_ATTEMPTS):
            daemonset = await self._read()
            good = self._state_of(daemonset).good
            if good in update_revision_of(cluster, daemonset).hashes:
                raise CannotRun(
                    f"{self._key} has its last good revision already; kubectl rollout undo goes further back"
                )
            revision = revision_with_hash(cluster, daemonset, good)
            if revision is None or revision.template is None:
                raise CannotRun(f"the last good revision of {self._key}, {good}, is no longer stored")
            patch = undo_patch(daemonset, revision)
            try:
                await self._client.request(*request_for(patch))
            except ApiError as error:
                if result_of(patch, error) is not Result.STALE:
                    raise
            else:
                self._say(
                    f"DaemonSet {self._key} is rolling back to revision {good}. Revert its manifest too."
                )
                return True
        raise CannotRun(f"DaemonSet {self._key} keeps changing; pause its rollout, and try again")

    async def _follow(
        self, reservations: ReservationCache, informer_sets: list[Informers], deadline: float
    ) -> None:
        """Print each line of the status that is new, until the rollout has ended or the time is up."""
        try:
            async with asyncio.timeout(_SYNC_TIMEOUT):
                for informers in informer_sets:
                    await informers.synced.wait()
        except TimeoutError:
            raise CannotRun("the cluster could not be read in time") from None
        for kind in (DAEMONSET, CONTROLLER_REVISION, NODE, POD):
            if why := reservations.cluster.unavailable.get(kind):
                raise CannotRun(f"{kind.plural} could not be read: {why}")
        shown: list[str] = []
        while True:
            began = time.monotonic()
            if all(each.healthy for each in informer_sets):
                daemonset = self._checked(reservations.cluster.daemonsets.get(self._key))
                self._phase, lines = status_lines(
                    reservations, daemonset, self._waves_of(daemonset), time.time()
                )
            else:
                lines = ["Waiting for the API server to answer."]
            for line in lines:
                if line not in shown:
                    self._say(line)
            shown = lines
            if self._phase is not RolloutPhase.UNFINISHED or began >= deadline:
                return
            # Sleep three times as long as `status_lines` took, so that the watches can keep up on a large
            # cluster.
            await asyncio.sleep(max(_POLL, 3 * (time.monotonic() - began)))

    async def _request(self, daemonset: DaemonSet, verb: str, timeout: float | None, done: str) -> bool:
        """Write a resume or promote request to the DaemonSet, and wait until the component has handled it."""
        state = self._state_of(daemonset)
        if state.halt_reason == INVALID_ANNOTATION:
            raise CannotRun(f"correct the annotation first: {state.halt_message}")
        await self._annotate(daemonset, {ROLLOUT_REQUEST: request_value(verb, state)})
        deadline = time.monotonic() + (_CONFIRM_TIMEOUT if timeout is None else timeout)
        while ROLLOUT_REQUEST in (daemonset := await self._read()).annotations:
            if time.monotonic() >= deadline:
                self._say(
                    f"The request is stored in the annotation {ROLLOUT_REQUEST}, but nothing has taken it."
                )
                self._say("Check that the rollout component is running, and that everynode is not paused.")
                return False
            await asyncio.sleep(_POLL)
        after = self._state_of(daemonset)
        missed_its_wave = verb == PROMOTE_FULL and after.under_way and after.promoted_at == state.promoted_at
        if missed_its_wave or (after.revision != state.revision and not after.halt_reason):
            self._say(f"The rollout of {self._key} has moved on meanwhile, so the request was dropped.")
            return False
        if self._mention_halt(daemonset, "The request did not end that."):
            return False
        self._say(done)
        return True

    def _mention_halt(self, daemonset: DaemonSet, advice: str) -> bool:
        """Print the evidence and return True if the rollout is halted."""
        state = rollout_state(daemonset)
        if state is None or not state.halt_reason:
            return False
        self._say(f"The rollout is halted: {state.halt_message}. {advice}")
        return True

    async def _annotate(self, daemonset: DaemonSet, annotations: Json) -> None:
        body = {"metadata": {"annotations": annotations}}
        await self._client.request(*request_for(Patch(DAEMONSET, daemonset, body, unchanged=False, why="")))

    async def _read(self) -> DaemonSet:
        daemonset = self._checked(await self._client.get(DAEMONSET, self._namespace, self._name))
        self._waves_of(daemonset)
        return daemonset

    def _checked(self, daemonset: DaemonSet | None) -> DaemonSet:
        if daemonset is None:
            raise CannotRun(f"there is no DaemonSet {self._name} in namespace {self._namespace}")
        return daemonset

    def _waves_of(self, daemonset: DaemonSet) -> Waves:
        if (waves := waves_of(daemonset)) is None:
            raise CannotRun(f"the rollouts of {self._key} are not staged: it lacks the annotation {WAVES}")
        return waves

    def _state_of(self, daemonset: DaemonSet) -> RolloutState:
        if (state := rollout_state(daemonset)) is None:
            raise CannotRun(f"the rollout component has not taken {self._key} on; check that it is running")
        return state
