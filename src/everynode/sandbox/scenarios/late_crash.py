"""The late-crash scenario: a daemon's new image becomes Ready, and crashes some seconds later."""

from dataclasses import dataclass

from everynode.model.records import Json
from everynode.model.rollouts import ROLLOUT_HALTED, ROLLOUT_STATE, SOAK, WAVES
from everynode.sandbox import manifests, settings
from everynode.sandbox.cluster import Sandbox, condition_holds
from everynode.sandbox.waiting import wait_for

_BAD_IMAGE = f"example.test/{settings.CRASH_LOOP}"


@dataclass(frozen=True, slots=True)
class LateCrashOutcome:
    """What the late-crash scenario measured."""

    nodes: int
    first_wave: int
    reached: int
    """The nodes that got the bad image."""
    halted: bool
    """Whether the DaemonSet has the condition `RolloutHalted`."""


def late_crash(
    sandbox: Sandbox, staged: bool, nodes: int = 40, first_wave: int = 2, crash_after: int = 15
) -> LateCrashOutcome:
    """Update a daemon to the bad image, and wait until every pod of that image has crashed.

    The DaemonSet always asks for waves. `staged` says whether the `rollout` component runs.
    """
    sandbox.add_nodes(manifests.node(f"node-{number}") for number in range(nodes))
    strategy = {"rollingUpdate": {"maxUnavailable": "25%"}}
    daemonset = manifests.workload("DaemonSet", "agent", manifests.pod_spec(200), updateStrategy=strategy)
    daemonset["metadata"]["annotations"] = {WAVES: f"{first_wave},25%", SOAK: "5m"}
    sandbox.create(daemonset)

    def agent() -> Json:
        return sandbox.get("DaemonSet", "agent")

    wait_for(lambda: agent()["status"]["numberReady"] == nodes, "the daemon to be Ready")
    if staged:
        wait_for(lambda: ROLLOUT_STATE in agent()["metadata"]["annotations"], "the daemon to be staged")

    patch = manifests.image_patch(_BAD_IMAGE)
    patch["spec"]["template"]["metadata"] = {"annotations": {settings.CRASH_AFTER: f"{crash_after}s"}}
    sandbox.patch("DaemonSet", "agent", patch, how="strategic")

    def crashed_pods() -> list[Json]:
        pods = sandbox.list("Pod")
        bad = [pod for pod in pods if pod["spec"]["containers"][0]["image"] == _BAD_IMAGE]
        return bad if len(pods) == nodes and all(map(_has_crashed, bad)) else []

    wait_for(crashed_pods, "the new pods to crash")
    if staged:
        wait_for(lambda: condition_holds(agent(), ROLLOUT_HALTED), "the rollout to halt")
    reached = len(wait_for(crashed_pods, "the new pods to crash"))
    return LateCrashOutcome(nodes, first_wave, reached, condition_holds(agent(), ROLLOUT_HALTED))


def _has_crashed(pod: Json) -> bool:
    return any(each["restartCount"] for each in pod["status"].get("containerStatuses", ()))
