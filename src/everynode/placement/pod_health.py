"""Judges a bound pod by its recent history, not only by whether it is Ready at this second.

`check`, `wait`, the DaemonSet conditions and the metrics all use `pod_health`, so they agree.
"""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from everynode.model.container_statuses import Restart
from everynode.model.events import Event
from everynode.model.pods import Pod
from everynode.model.times import Instant

POD_GRACE = 120.0
"""Seconds for which a pod may be absent, pending or unready before it is called slow."""
INIT_GRACE = 600.0
"""Seconds that a pod's init containers may take. They have no probes that could say how long they need."""
SETTLE_TIME = 10.0
"""Seconds for which new pods should stay up before a rollout is called finished."""

_STABLE_RUN = 600.0
"""After a run of this many seconds, the kubelet resets a container's crash back-off."""
_FREQUENT_RESTARTS = 5
"""This many restarts, at a rate of at least one an hour, are a crash loop however long each run is."""
_HOUR = 3600.0

_PULL_ERRORS = frozenset({"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"})
_CONFIG_ERRORS = frozenset({"CreateContainerConfigError", "CreateContainerError", "RunContainerError"})
_SETUP_WARNINGS = frozenset(
    {"FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedCreatePodSandBox", "NetworkNotReady"}
)
"""The reasons of the events that say why a pod's volumes or network cannot be set up."""
_SETUP_RETRIES, _SETUP_GRACE = 3, 60.0
"""Such a failure is often brief, so it is a fault only after this many attempts and seconds."""
_WARNING_LIFETIME = 330.0
"""The kubelet repeats an event at least every five minutes, so an older one no longer applies."""


class PodState(Enum):
    """How a bound pod is doing."""

    READY = "ready"
    STARTING = "starting"
    """Not Ready, but still within its time."""
    SLOW = "slow"
    """Not Ready after its time, with no evidence of a fault."""
    FAILING = "failing"
    """There is evidence of a fault. The pod may be Ready at this moment."""


class PodFault(Enum):
    """What is wrong with a pod that is failing."""

    REJECTED = "rejected"
    """The kubelet refused to admit the pod."""
    EVICTED = "evicted"
    """The kubelet evicted the pod, because of node pressure or a limit of the pod's."""
    ENDED = "ended"
    """The pod has ended for another reason."""
    IMAGE = "image"
    CONFIG = "config"
    """A container cannot be created or started."""
    CRASH_LOOP = "crash-loop"
    SETUP = "setup"
    """The pod's volumes or its network cannot be set up."""


class PodHealth(NamedTuple):
    """A bound pod's state, with the evidence for it."""

    state: PodState
    fault: PodFault | None = None
    restart: Restart | None = None
    """The restart that shows a crash loop or, for a pod that is READY, its most recent one."""
    warning: Event | None = None
    """The warning event that best explains why the pod is not Ready."""
    up_since: Instant | None = None
    """For a pod that is READY: since when it has been Ready without a container restarting."""
    expected_by: Instant | None = None
    """When the extra time for its probes or init containers ends, if it is starting and has any."""
    recovers_at: Instant | None = None
    """For a crash loop whose container is up: when it will count as over, if the container stays up."""

    def stayed_up(self, seconds: float, now: Instant) -> bool:
        """Return whether the pod has been Ready, without a restart, for the given settling time.

        A container that has crashed after a short run must also last twice as long as that run.
        """
        if self.up_since is None:
            return False
        if seconds and self.restart and (ran_for := self.restart.ran_for or 0.0) < _STABLE_RUN:
            seconds = max(seconds, min(2 * ran_for, POD_GRACE))
        return not seconds or now - self.up_since >= seconds


def pod_health(pod: Pod, now: Instant, warnings: Iterable[Event] = ()) -> PodHealth:
    """Return the health of a bound pod. `warnings` are its warning events, if the caller has them."""
    if pod.terminal:
        return PodHealth(PodState.FAILING, _why_ended(pod))
    if pod.ready_since is not None and not pod.last_restarts:
        return PodHealth(PodState.READY, up_since=pod.ready_since)
    if failure := _container_failure(pod, now):
        return failure
    if pod.ready_since is not None:
        restart = max(pod.last_restarts, key=lambda each: each.running_since or 0.0)
        up_since = max(pod.ready_since, restart.running_since or 0.0)
        return PodHealth(PodState.READY, restart=restart, up_since=up_since)
    warning = _best_warning(pod, warnings)
    if warning is not None and _setup_keeps_failing(pod, warning, now):
        return PodHealth(PodState.FAILING, PodFault.SETUP, warning=warning)
    expected_by = _expected_by(pod)
    slow = now >= max(pod.arrived + POD_GRACE, expected_by or 0.0)
    return PodHealth(PodState.SLOW if slow else PodState.STARTING, warning=warning, expected_by=expected_by)


def is_serving(pod: Pod, now: Instant) -> bool:
    """Return whether the pod is Ready, is not being deleted, and is not between two crashes."""
    return (
        pod.ready and pod.active and (not pod.last_restarts or pod_health(pod, now).state is PodState.READY)
    )


def _why_ended(pod: Pod) -> PodFault:
    if pod.reason == "Evicted" and not pod.message.startswith("Pod was rejected"):
        return PodFault.EVICTED
    rejected = pod.reason.startswith("OutOf") or pod.message.startswith("Pod was rejected")
    # A node that is shutting down rejects every pod, which says nothing about the pod.
    return PodFault.REJECTED if rejected and pod.reason != "NodeShutdown" else PodFault.ENDED


def _container_failure(pod: Pod, now: Instant) -> PodHealth | None:
    """Return the failure that the container statuses show, if it is more than a single crash."""
    not_running = pod.container_failure
    if not_running is not None:
        if not_running.reason in _PULL_ERRORS:
            return PodHealth(PodState.FAILING, PodFault.IMAGE)
        if not_running.reason in _CONFIG_ERRORS:
            return PodHealth(PodState.FAILING, PodFault.CONFIG)
        if not_running.reason == "CrashLoopBackOff":
            restart = next(
                (each for each in pod.last_restarts if each.container == not_running.container), None
            )
            return PodHealth(PodState.FAILING, PodFault.CRASH_LOOP, restart)
    for restart in pod.last_restarts:
        proof = _run_that_ends_the_loop(pod, restart)
        if proof is None:
            continue
        if restart.running_since is None:
            if not pod.ready:
                return PodHealth(PodState.FAILING, PodFault.CRASH_LOOP, restart)
        elif now < (recovers_at := restart.running_since + proof):
            return PodHealth(PodState.FAILING, PodFault.CRASH_LOOP, restart, recovers_at=recovers_at)
    return None


def _run_that_ends_the_loop(pod: Pod, restart: Restart) -> float | None:
    """Return how long a container must stay up to be out of its crash loop, or None if it is not in one."""
    lifetime = (restart.running_since or pod.last_reported or pod.arrived) - pod.arrived
    if restart.restarts >= max(_FREQUENT_RESTARTS, lifetime / _HOUR):
        return _STABLE_RUN
    # The kubelet drops lastState once it has removed the dead container. The average run stands in for it.
    ran_for = lifetime / restart.restarts if restart.ran_for is None else restart.ran_for
    if restart.restarts < 2 or ran_for >= _STABLE_RUN:
        return None
    return min(max(3 * ran_for, POD_GRACE), _STABLE_RUN)


def _best_warning(pod: Pod, warnings: Iterable[Event]) -> Event | None:
    """Return the latest warning about the step that the pod is at: setting up, or running its containers."""
    if pod.is_set_up:
        relevant = [each for each in warnings if each.reason not in _SETUP_WARNINGS]
    else:
        relevant = list(warnings)
    return max(
        (each for each in relevant if each.reason != "FailedScheduling"),
        key=lambda each: (each.reason in _SETUP_WARNINGS or each.reason == "Unhealthy", each.last_seen),
        default=None,
    )


def _setup_keeps_failing(pod: Pod, warning: Event, now: Instant) -> bool:
    return (
        warning.reason in _SETUP_WARNINGS
        and warning.count >= _SETUP_RETRIES
        and now - pod.arrived >= _SETUP_GRACE
        and now - warning.last_seen < _WARNING_LIFETIME
    )


def _expected_by(pod: Pod) -> Instant | None:
    """Return when the time that the pod's init containers or probes allow it ends, or None if it has none."""
    startup = pod.startup
    if startup is None:
        return None
    if startup.init_container:
        return (startup.running_since or pod.arrived) + max(INIT_GRACE, startup.probe_allowance)
    if startup.running_since is None:
        return None
    # If the containers started late, an init container or an image pull may have used up most of `POD_GRACE`.
    started_late = not pod.last_restarts and startup.running_since - pod.arrived > POD_GRACE / 2
    allowance = max(startup.probe_allowance, POD_GRACE / 2 if started_late else 0.0)
    return startup.running_since + allowance if allowance else None
