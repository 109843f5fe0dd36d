"""Keeps the admission policy's list of DaemonSets up to date, and checks that the policy is enforced.

In a staged rollout, everynode replaces a DaemonSet's pods itself, a group of nodes at a time. The
ValidatingAdmissionPolicy in `core/policy.py` keeps Kubernetes' own ("stock") DaemonSet controller from
deleting them first, for the DaemonSets that a ConfigMap lists. If that does not work, the DaemonSet gets a
condition that says why. A term is one unbroken period as the leader.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import msgspec

from everynode.cache.store import Store
from everynode.controllers.rollout.core import policy
from everynode.controllers.rollout.core.progress import is_run_by_everynode
from everynode.kube.client import MERGE_PATCH, ApiError, Client, RequestFailed
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.pods import POD, Pod
from everynode.model.records import Json, Key
from everynode.model.rollouts import ROLLOUT_NOT_ENFORCED, rollout_state, waves_of
from everynode.placement.daemons import update_revision_of
from everynode.reconcile.actions import EventSpec
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_CHECK_EVERY = 30.0
_RETRY, _RETRY_WHILE_FAILING = 0.5, 5.0
_ATTEMPTS = 10
"""The API server takes a second or two to enforce a new policy or entry, so one failure proves nothing."""
SPREAD_SECONDS = 1.0
"""How long the other API servers get to see a change, once one of them has."""
_FOREIGN_DELETIONS = 3
"""After this many old pods were deleted by something else, the rollout is reported as not enforced."""


async def is_held_back(client: Client, cluster: Store, daemonset: DaemonSet) -> bool | None:
    """Return whether the policy protects the DaemonSet's pods now, or None if none of them is running.

    It sends a dry-run deletion of one pod, which the policy denies just as it denies the stock controller's.
    """
    options = {"dryRun": ["All"], "gracePeriodSeconds": policy.PROBE_GRACE_PERIOD}
    pods = (pod for pod in cluster.owned_by(POD, daemonset) if pod.phase == "Running" and pod.active)
    if (pod := next(pods, None)) is None:
        return None
    try:
        # The API server reads only the body, but audit logs may have only the URL.
        await client.request("DELETE", POD.path(pod.namespace, pod.name), options, {"dryRun": "All"})
    except ApiError as error:
        if policy.DENIAL in error.message:
            return True
        raise
    return False


class PolicyGate:
    """Lists the staged DaemonSets in the admission policy's ConfigMap, and checks that it is enforced.

    `wake(key)` is called when a DaemonSet's enforcement may have changed. `is_ours(pod)` says whether the
    rollout planner deleted the pod.
    """

    def __init__(self, context: Context, wake: Callable[[Key], None], is_ours: Callable[[Pod], bool]) -> None:
        self._context, self._cluster, self._client = context, context.cluster, context.client
        self._wake, self._is_ours = wake, is_ours
        self._name = f"{context.settings.release}-rollout"
        self._config_maps = f"/api/v1/namespaces/{context.namespace}/configmaps"
        self._listed: set[str] = set()
        """The UIDs that the policy may still apply to."""
        self._checked: set[str] | None = None
        """The UIDs whose enforcement has been confirmed or reported. None until the term's first check."""
        self._changed = asyncio.Event()
        self._problem = ""
        self._foreign_deletions: Counter[tuple[str, str]] = Counter()
        """How many old pods something else has deleted, by DaemonSet UID and revision."""
        context.cluster.subscribe(DAEMONSET, self._on_daemonset)
        context.cluster.subscribe(POD, self._on_pod)

    def is_changing(self, daemonset: DaemonSet) -> bool:
        """Return True if the policy does not yet reflect that the DaemonSet has opted in or out.

        Its plan must wait until then. After opting in, the stored state tells users that the DaemonSet is
        protected. After opting out, removing the state wakes the stock controller, whose deletions must be
        allowed by then.
        """
        if self._checked is None:
            return True
        if waves_of(daemonset) is None:
            return daemonset.uid in self._listed
        return not rollout_state(daemonset) and daemonset.uid not in self._checked

    def unenforced(self, daemonset: DaemonSet) -> str:
        """Return why the stock controller can still replace this DaemonSet's pods, or an empty string."""
        state = rollout_state(daemonset)
        if is_run_by_everynode(daemonset):
            return ""
        if (
            state
            and state.under_way
            and self._foreign_deletions[daemonset.uid, state.revision] >= _FOREIGN_DELETIONS
        ):
            return (
                "something other than everynode is deleting old pods, so this update may not be staged; "
                f"the DaemonSet controller must run as the service account {policy.CONTROLLER_ACCOUNT}"
            )
        return self._problem

    async def run(self) -> None:
        """Keep the policy in place for as long as this replica leads."""
        failures, self._checked = 0, None
        while True:
            await self._context.executor.until_acting()
            self._changed.clear()
            # Include DaemonSets that our own controller wrote last, since the stock one may have taken over.
            staged = [each for each in self._cluster.daemonsets.values() if waves_of(each)]
            problem = await self._reconcile(staged)
            failures = failures + 1 if problem else 0
            settled = not problem or failures >= _ATTEMPTS
            if settled:
                self._report(problem, staged)
            pause = _RETRY if not settled else _RETRY_WHILE_FAILING if problem else _CHECK_EVERY
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._changed.wait()

    async def _reconcile(self, staged: list[DaemonSet]) -> str:
        """Return what keeps the policy from being enforced, or an empty string."""
        admission = f"/apis/{policy.ADMISSION_API}"
        try:
            await self._store_list({each.uid: each.key for each in staged})
            await self._get_or_create(f"{admission}/validatingadmissionpolicies", policy.policy(self._name))
            binding = policy.policy_binding(self._name, self._context.namespace)
            await self._get_or_create(f"{admission}/validatingadmissionpolicybindings", binding)
            not_released = await self._release(self._listed - {each.uid for each in staged})
            if all(map(is_run_by_everynode, staged)):
                return await self._probe(staged) or not_released
            return await self._check_identity() or await self._probe(staged) or not_released
        except RequestFailed as error:
            return f"the admission policy {self._name} could not be set up or checked: {error}"

    async def _get_or_create(self, path: str, manifest: Json) -> Json:
        """Return the object, and create it first if the chart has not."""
        try:
            found = await self._client.request("GET", f"{path}/{self._name}")
        except ApiError as error:
            if error.code != 404:
                raise
            found = await self._client.request("POST", path, manifest)
        decoded: Json = msgspec.json.decode(found)
        return decoded

    async def _store_list(self, wanted: dict[str, str]) -> None:
        metadata = {"name": self._name, "labels": policy.POLICY_LABELS}
        stored = await self._get_or_create(
            self._config_maps, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
        )
        data = stored.get("data") or {}
        self._listed.update(data, wanted)
        if data != wanted:
            patch = {
                "metadata": {"resourceVersion": stored["metadata"]["resourceVersion"]},
                "data": {**dict.fromkeys(data), **wanted},
            }
            await self._client.request("PATCH", f"{self._config_maps}/{self._name}", patch, None, MERGE_PATCH)

    async def _release(self, uids: set[str]) -> str:
        """Forget these DaemonSets once the policy no longer applies to them.

        Return a problem if it still does.
        """
        leaving = [each for each in self._cluster.daemonsets.values() if each.uid in uids]
        for daemonset in leaving:
            if await is_held_back(self._client, self._cluster, daemonset):
                return f"the API server has not seen the latest change to the ConfigMap {self._name}"
        if leaving:
            await asyncio.sleep(SPREAD_SECONDS)
        self._listed -= uids
        return ""

    async def _check_identity(self) -> str:
        """Check that the stock controller runs under the ServiceAccount that the policy names.

        The controller manager creates this account if, and only if, it runs the controller under it.
        """
        path = f"/api/v1/namespaces/{policy.CONTROLLER_NAMESPACE}/serviceaccounts/{policy.CONTROLLER_ACCOUNT}"
        try:
            await self._client.request("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
            return (
                f"there is no service account {policy.CONTROLLER_ACCOUNT}, so the DaemonSet controller has "
                "another identity, and the admission policy does not hold it back"
            )
        return ""

    async def _probe(self, staged: list[DaemonSet]) -> str:
        for daemonset in staged:
            if await is_held_back(self._client, self._cluster, daemonset) is False:
                return f"the API server does not enforce the admission policy {self._name}"
        return ""

    def _report(self, problem: str, staged: list[DaemonSet]) -> None:
        """Record the result of a check, send Events for a new problem, and wake every DaemonSet."""
        if problem and problem != self._problem:
            log.error("staged rollouts are not enforced", extra={"why": problem})
        for daemonset in staged if problem else ():
            is_news = problem != self._problem or daemonset.uid not in (self._checked or ())
            if is_news and not is_run_by_everynode(daemonset):
                event = EventSpec(DAEMONSET, daemonset, ROLLOUT_NOT_ENFORCED, problem, True)
                self._context.executor.notify(event)
        self._problem, self._checked = problem, {each.uid for each in staged}
        for key in self._cluster.daemonsets:
            self._wake(key)

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        before, after = (bool(each and waves_of(each)) for each in (old, new))
        if before != after or (
            after and old and new and (old.uid, old.generation) != (new.uid, new.generation)
        ):
            self._changed.set()
        if new is None and old is not None:
            for entry in [entry for entry in self._foreign_deletions if entry[0] == old.uid]:
                del self._foreign_deletions[entry]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Count the healthy old pods that are deleted during a staged rollout, but not by us or a drain."""
        if old is None or not (old.is_daemon and old.ready and old.active) or (new and new.deleted is None):
            return
        daemonset, node = self._cluster.owner_of(old, DAEMONSET), self._cluster.nodes.get(old.node)
        state = daemonset and rollout_state(daemonset)
        if not (daemonset and state and state.under_way and node and node.ready and not node.cordoned):
            return
        evicted = old.disruption or (new and new.disruption)
        explained = evicted or self._is_ours(old) or node.name in state.batch
        if not explained and not update_revision_of(self._cluster, daemonset).covers(old):
            self._foreign_deletions[daemonset.uid, state.revision] += 1
            self._wake(daemonset.key)
