"""Describes pods that fail, are slow to start, are not scheduled, or do not finish terminating."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Problem
from everynode.diagnosis.core.redaction import HasTemplate, redact_env
from everynode.diagnosis.core.wording import count, kubectl, listing, quoted
from everynode.model.causes import Cause
from everynode.model.container_statuses import Restart
from everynode.model.events import Event
from everynode.model.pods import Pod
from everynode.model.times import format_duration
from everynode.placement.filters import Filters
from everynode.placement.node_health import FIRST_REPORT, ROUNDING
from everynode.placement.pod_health import PodFault, PodHealth, PodState
from everynode.placement.unsupported import unsupported_feature

_WORDING = {
    PodFault.REJECTED: (
        "The kubelet rejects the pod.",
        "Correct what its message names. A template with nodeName bypasses the scheduler's checks.",
    ),
    PodFault.EVICTED: (
        "The kubelet evicts the pod.",
        "Raise the pod's requests or limits for the resource that its message names, or relieve the node.",
    ),
    PodFault.ENDED: (
        "The pod has ended.",
        "Its controller replaces it after a back-off. Remove what ends it.",
    ),
    PodFault.IMAGE: (
        "The pod's image cannot be pulled.",
        "Check the image's name and tag, the pull secret, and that the node reaches the registry.",
    ),
    PodFault.CONFIG: (
        "The pod's container cannot be started.",
        "Supply what the kubelet's message names, such as a Secret or ConfigMap.",
    ),
    PodFault.CRASH_LOOP: ("The pod's container keeps crashing.", "Read its last log, then fix or roll back."),
    PodFault.SETUP: (
        "The pod's volumes or network cannot be set up.",
        "Correct what the warning event names.",
    ),
}
"""The summary and the advice for each fault."""
_OUT_OF_MEMORY = "Raise the container's memory limit, or find out why it uses more memory than it should."


def pod_problem(context: DiagnosisContext, pod: Pod, owner: HasTemplate) -> Problem | None:
    """Return the problem of a bound pod, or None if it is Ready or is still within its time to start."""
    if problem := evident_failure(context, pod, owner):
        return problem
    if pod.ready:
        return None
    slow = context.health(pod).state is PodState.SLOW
    return not_ready(context, pod, owner) if slow else no_longer_ready(context, pod, owner)


def evident_failure(context: DiagnosisContext, pod: Pod, owner: HasTemplate) -> Problem | None:
    """Return the problem of a bound pod whose status or events show a fault. Being slow is not one."""
    health = context.health(pod)
    if health.fault is None:
        return None
    summary, advice = _WORDING[health.fault]
    evidence = []
    command = kubectl("describe", "pod", about=pod)
    if pod.container_failure and pod.container_failure.message and not pod.terminal:
        evidence.append(f"The kubelet says: {redact_env(pod.container_failure.message, owner)}")
    if pod.terminal:
        detail = describe_ending(pod, owner)
    elif health.warning is not None:
        detail = f"Pod {pod.name}: {_quote(health.warning, owner)}"
        evidence.append(f"The pod was bound {context.age(pod.arrived)} ago, and no container has started.")
    elif (restart := health.restart) is not None:
        state = f": {pod.container_failure.reason}" if pod.container_failure else " keeps restarting"
        detail = f"Container {restart.container} of pod {pod.name}{state}. {_last_exit(restart)}".strip()
        evidence += _restart_evidence(context, restart)
        advice = _OUT_OF_MEMORY if restart.reason == "OOMKilled" else advice
    else:
        assert pod.container_failure is not None
        detail = (
            f"Container {pod.container_failure.container} of pod {pod.name}: {pod.container_failure.reason}."
        )
    if health.fault is PodFault.IMAGE:
        evidence.append(f"Its images: {listing(pod.requirements.images)}.")
    if health.fault is PodFault.CRASH_LOOP and (crashed := health.restart or pod.container_failure):
        command = kubectl("logs", "--previous", f"--container={crashed.container}", about=pod)
    return Problem(Cause.POD_FAILING, summary, detail, advice, evidence=tuple(evidence), commands=(command,))


def describe_ending(pod: Pod, owner: HasTemplate) -> str:
    """Return a sentence with the phase of a finished pod, and the kubelet's reason."""
    why = f": {redact_env(f'{pod.reason} {pod.message}', owner)}" if pod.reason or pod.message else ""
    return f"Pod {pod.name} is {pod.phase}{why.rstrip('.')}."


def _last_exit(restart: Restart) -> str:
    if not restart.reason:
        return ""
    exit_ = f"Its last run ended with {quoted(restart.reason)} (exit code {restart.exit_code})"
    if restart.reason != "OOMKilled":
        return f"{exit_}."
    if restart.memory_limit:
        return f"{exit_}, and its memory limit is {quoted(restart.memory_limit)}."
    return f"{exit_}, and it has no memory limit."


def _restart_evidence(context: DiagnosisContext, restart: Restart) -> Iterator[str]:
    lasted = "" if restart.ran_for is None else f" Its last run lasted {format_duration(restart.ran_for)}."
    yield f"It has restarted {count(restart.restarts, 'time')}.{lasted}"
    if restart.running_since is not None:
        yield f"It is up at the moment, but only for the last {context.age(restart.running_since)}."


def _quote(warning: Event, owner: HasTemplate) -> str:
    times = f" ({count(warning.count, 'time')})" if warning.count > 1 else ""
    return f"{quoted(warning.reason)}{times}: {redact_env(warning.message, owner)}"


def failing_repeatedly(context: DiagnosisContext, failed: Sequence[Pod], owner: HasTemplate) -> Problem:
    """Return the problem of a workload whose pods the kubelet keeps rejecting or evicting."""
    latest = max(failed, key=lambda pod: (pod.created, pod.name))
    problem = evident_failure(context, latest, owner)
    assert problem is not None
    first = min(pod.created for pod in failed)
    nodes = listing(sorted({pod.node for pod in failed}))
    proof = f"{count(len(failed), 'pod')} failed in the last {context.age(first)}, on {nodes}."
    return replace(problem, evidence=(proof, *problem.evidence))


def startup_progress(context: DiagnosisContext, pod: Pod, owner: HasTemplate) -> str:
    """Return why a bound pod is not Ready yet, or nothing if that is not known.

    The words contain no age, so that they stay the same while the pod's state does.
    """
    health = context.health(pod)
    if pod.container_failure is not None:
        return f"container {pod.container_failure.container} is in {quoted(pod.container_failure.reason)}"
    if health.warning is not None:
        return f"{quoted(health.warning.reason)}: {redact_env(health.warning.message, owner)}"
    return _step_in_progress(pod, health)


def _step_in_progress(pod: Pod, health: PodHealth) -> str:
    if pod.startup is None:
        return ""
    if pod.startup.init_container:
        return f"init container {pod.startup.init_container} has not finished"
    if pod.startup.running_since is None:
        return "its containers have not started"
    if health.state is PodState.STARTING and pod.startup.probe_allowance:
        return f"its probes allow it {format_duration(pod.startup.probe_allowance)} to start"
    return "its containers run, but do not report Ready"


def not_ready(context: DiagnosisContext, pod: Pod, owner: HasTemplate) -> Problem:
    """Return the problem of a bound pod that is not Ready and shows no fault. It may only be slow."""
    health = context.health(pod)
    if pod.phase == "Running" and pod.container_failure is None:
        summary, advice = "The pod runs, but is not Ready.", "Check its readiness probe and readiness gates."
    else:
        summary = "The pod is bound, but its containers do not run."
        advice = "Check its volumes, its init containers, its image's size and the pod network."
    reason = f", {pod.container_failure.reason}" if pod.container_failure else ""
    evidence = [f"It is {pod.phase}{reason}, with {count(pod.restarts, 'restart')}."]
    if health.warning is not None:
        evidence.insert(0, f"Its latest warning event is {_quote(health.warning, owner)}")
    if pod.startup and pod.startup.init_container:
        evidence.append(f"Init container {pod.startup.init_container} has not finished.")
    return Problem(
        Cause.POD_FAILING,
        summary,
        f"Pod {pod.name} was bound {context.age(pod.arrived)} ago.",
        advice,
        evidence=tuple(evidence),
        commands=(kubectl("describe", "pod", about=pod),),
        fatal=False,
    )


def outage(context: DiagnosisContext, pod: Pod, owner: HasTemplate, proof: str) -> Problem:
    """Return the problem of an unready pod that may not be given time to start. `proof` says why not."""
    problem = not_ready(context, pod, owner)
    return replace(problem, evidence=(proof, *problem.evidence))


def no_longer_ready(context: DiagnosisContext, pod: Pod, owner: HasTemplate) -> Problem | None:
    """Return a problem if an unready pod has been Ready before."""
    # The kubelet first writes Ready=False together with the start time. A later transition means that the pod
    # was Ready in between.
    first = pod.arrived + FIRST_REPORT if pod.started is None else pod.started + ROUNDING
    if pod.phase == "Running" and pod.unready_since is not None and pod.unready_since > first:
        return outage(context, pod, owner, "It has been Ready, and is no longer.")
    return None


def stuck_terminating(context: DiagnosisContext, pod: Pod) -> Problem:
    """Return the problem of a pod that is still there well after its grace period."""
    assert pod.deleted is not None
    return Problem(
        Cause.ROLLOUT_BLOCKED,
        "A pod that does not finish terminating holds up its successor.",
        f"The grace period of pod {pod.key} ended {context.age(pod.deleted)} ago.",
        "Look at its finalizers and its node's kubelet. Force its deletion only if its containers are gone.",
        evidence=(f"Its finalizers: {listing(pod.finalizers) or 'none'}.",),
    )


def scheduler_message(pod: Pod) -> str:
    """Return why the scheduler did not place a pending pod, or nothing if it has not said."""
    if pod.unscheduled is None or pod.node:
        return ""
    return quoted(pod.unscheduled.message or pod.unscheduled.reason)


def not_scheduled(context: DiagnosisContext, pod: Pod) -> Problem:
    """Return the problem of a pod that has been pending for too long, when we cannot prove why."""
    detail = f"Pod {pod.name} has waited for {context.age(pod.created)}."
    if pod.requirements.gates:
        summary, advice = "The pod is gated.", "The controller that owns the gate must remove it."
        evidence = [f"Its scheduling gates: {listing(pod.requirements.gates)}."]
    elif pod.unscheduled is None:
        summary = "No scheduler has looked at the pod."
        advice = "Check that the scheduler that it names is running."
        scheduler = pod.requirements.scheduler_name
        evidence = [f"It names the scheduler {scheduler}, and has no PodScheduled condition."]
    else:
        summary = "The scheduler does not place the pod."
        advice = "Add nodes that suit the pod, or relax what the scheduler's message names."
        detail += f" The scheduler says: {scheduler_message(pod)}"
        evidence = [f"Its PodScheduled condition is False, with the reason {quoted(pod.unscheduled.reason)}."]
        node = context.cluster.nodes.get(pod.pinned_to)
        if why := unsupported_feature(pod.requirements, context.cluster, node):
            evidence.insert(0, f"everynode cannot check the scheduler's answer: {why}.")
        elif node is not None and not pod.claims:
            reasons = listing([status.reason for status in Filters(context.cluster, pod).run(node)])
            evidence.insert(0, f"On this node: {reasons or 'the pods at hand leave room for it'}.")
            advice = "The pods of every namespace would tell more."
            if reasons:
                advice = "Relax what rules this node out."
    return Problem(Cause.UNKNOWN, summary, detail, advice, evidence=tuple(evidence), fatal=False)
