"""The false success scenario: Deployments go back to an image that has failed before.

The stock Deployment controller can then keep reporting `NewReplicaSetAvailable`, although no pod works. A
correct controller reports `ProgressDeadlineExceeded`. The scenario counts the Deployments that report each.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from everynode.model.records import Json
from everynode.sandbox import manifests, settings
from everynode.sandbox.cluster import Sandbox, condition_of
from everynode.sandbox.waiting import TimedOut, wait_for

_BAD_IMAGE = f"example.test/app:{settings.PULL_ERROR}"
# Each of these strategies deletes the only old pod before the new one is Ready.
_STRATEGIES = (
    {"type": "Recreate"},
    {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
    {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}},
)


@dataclass(frozen=True, slots=True)
class RolloutOutcome:
    """What the false success scenario measured, in numbers of Deployments."""

    deployments: int
    claim_success: int
    """The Deployments that say `NewReplicaSetAvailable`, though they have no working pod."""
    report_failure: int
    """The Deployments that say `ProgressDeadlineExceeded`."""


def false_success(
    sandbox: Sandbox, deployments: int = 6, deadline: int = 2, grace: float = 4, timeout: float = 120
) -> RolloutOutcome:
    """Roll Deployments of one replica through a good, a bad, the good and the bad image.

    Their Progressing conditions are read once all report the failure, or else `deadline + grace` seconds
    after all have moved to the last image. `deadline` is their `progressDeadlineSeconds`.
    """
    names = [f"web-{number}" for number in range(1, deployments + 1)]
    sandbox.add_nodes(manifests.node(f"node-{number}") for number in range(1, deployments // 50 + 2))

    def wait_for_all(reached: Callable[[Json], bool], what: str, seconds: float = timeout) -> None:
        def all_there() -> bool:
            return all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"] and reached(each)
                for each in sandbox.list("Deployment")
            )

        wait_for(all_there, f"every Deployment to {what}", seconds)

    sandbox.create_all(
        manifests.workload(
            "Deployment", name, manifests.pod_spec(10), strategy=strategy, progressDeadlineSeconds=deadline
        )
        for name, strategy in zip(names, itertools.cycle(_STRATEGIES))
    )
    wait_for_all(_succeeded, "succeed")
    for image in (_BAD_IMAGE, manifests.GOOD_IMAGE, _BAD_IMAGE):
        for name in names:
            sandbox.patch("Deployment", name, manifests.image_patch(image), how="strategic")
        wait_for_all(_is_updated_but_unavailable if image == _BAD_IMAGE else _succeeded, f"move to {image}")

    # A timeout is a valid result: it means that some Deployment has not reported its failure.
    with contextlib.suppress(TimedOut):
        wait_for_all(
            lambda each: _progressing_reason(each) == "ProgressDeadlineExceeded", "fail", deadline + grace
        )
    reasons = [_progressing_reason(each) for each in sandbox.list("Deployment")]
    return RolloutOutcome(
        deployments, reasons.count("NewReplicaSetAvailable"), reasons.count("ProgressDeadlineExceeded")
    )


def _progressing_reason(deployment: Json) -> str:
    return str(condition_of(deployment, "Progressing").get("reason", ""))


def _counters(deployment: Json) -> list[int]:
    """Return a Deployment's numbers of all, updated and available replicas."""
    return [
        deployment["status"].get(name, 0) for name in ("replicas", "updatedReplicas", "availableReplicas")
    ]


def _succeeded(deployment: Json) -> bool:
    return _counters(deployment) == [1, 1, 1] and _progressing_reason(deployment) == "NewReplicaSetAvailable"


def _is_updated_but_unavailable(deployment: Json) -> bool:
    return _counters(deployment) == [1, 1, 0]
