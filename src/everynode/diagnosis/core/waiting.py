"""Decides which workloads `wait` waits for, and when the wait has passed or cannot pass.

A wait passes when every workload has rolled out. It is stuck if a named workload is deleted, or if a fault
outlasts the grace period. A fault is a `fatal` finding, or a rollout that needs a person to go on. A missed
progress deadline and a halted rollout get no grace.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Assessment, Report, Subject, Verdict
from everynode.diagnosis.core.report import assess, report_of, subjects_in
from everynode.diagnosis.core.selection import unreadable
from everynode.diagnosis.core.targets import WORKLOAD_KINDS, suggestion_for, workload_of
from everynode.diagnosis.core.wording import listing
from everynode.model.causes import Cause
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.records import Kind, Object
from everynode.model.replicated import STATEFULSET
from everynode.model.selectors import Selector

REQUIRED_KINDS: dict[str, tuple[Kind[Object], ...]] = {
    DAEMONSET.name: (DAEMONSET, NODE, POD),
    DEPLOYMENT.name: (DEPLOYMENT, REPLICASET, POD),
    STATEFULSET.name: (STATEFULSET, POD),
}
"""For each kind of workload, the kinds without which it cannot be judged."""


class WaitOutcome(StrEnum):
    """How a wait ended."""

    ROLLED_OUT = "rolled-out"
    STUCK = "stuck"
    TIMED_OUT = "timed-out"


@dataclass(frozen=True, slots=True)
class Waited:
    """The result of a wait. It is true only if every workload has rolled out."""

    outcome: WaitOutcome
    report: Report
    """The workloads as they were last seen."""
    stuck: tuple[Assessment, ...] = ()
    """The workloads that cannot finish."""

    def __bool__(self) -> bool:
        return self.outcome is WaitOutcome.ROLLED_OUT


@dataclass(frozen=True, slots=True)
class WaitTargets:
    """The workloads to wait for: those that are named, and those in `namespace` that `selector` matches."""

    named: tuple[Subject, ...] = ()
    namespace: str = ""
    selector: Selector | None = None
    unsupported: tuple[str, ...] = ()
    """The workloads in the manifests that are of another kind, such as `Job migrate`."""

    @property
    def kinds(self) -> list[str]:
        """The names of the workload kinds that may be waited for."""
        every = self.selector is not None
        return [kind for kind in WORKLOAD_KINDS if every or any(each.kind == kind for each in self.named)]

    @property
    def namespaces(self) -> list[str]:
        selected = {self.namespace} if self.selector is not None else set()
        return sorted({each.namespace for each in self.named} | selected)


class GraceTracker:
    """Times each fault, and gives it `grace` seconds to clear.

    Some faults clear by themselves, as when a ServiceAccount is applied just after its Deployment.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._since: dict[tuple[object, ...], float] = {}

    def stuck(self, assessments: Iterable[Assessment], now: float) -> list[Assessment]:
        """Return the workloads that cannot finish. Call it with every new set of assessments."""
        before, self._since = self._since, {}
        stuck = []
        for assessment in assessments:
            if assessment.rolled_out:
                continue
            findings = [each for each in assessment.findings if each.problem.fatal]
            # Each fault has its own timer, so brief faults on one node after another do not add up.
            faults: list[tuple[object, ...]] = [(finding.node, finding.cause) for finding in findings]
            if assessment.needs_a_person:
                # The count is part of the key, so the timer starts again whenever another pod is updated.
                faults.append((assessment.updated,))
            keys = ((assessment.kind, assessment.key, *fault) for fault in faults)
            timers = {key: before.get(key, now) for key in keys}
            self._since |= timers
            final = any(
                finding.cause in (Cause.DEADLINE_EXCEEDED, Cause.ROLLOUT_HALTED) for finding in findings
            )
            if final or any(now - since >= self._grace for since in timers.values()):
                stuck.append(assessment)
        return stuck


class RolloutWait:
    """The state of one wait. The caller calls `observe` repeatedly, until it has a result."""

    def __init__(self, targets: WaitTargets, grace: float) -> None:
        self._targets = targets
        self._tracker = GraceTracker(grace)
        self._seen: set[Subject] = set()

    def observe(self, context: DiagnosisContext, elapsed: float, *, up_to_date: bool = True) -> Waited:
        """Judge the workloads, `elapsed` seconds into the wait.

        An outcome of TIMED_OUT means that the wait goes on if there is time left. If the cache is not
        `up_to_date`, the wait neither passes nor fails. Raises `CannotRun` if a required kind is unreadable.
        """
        selected = list(self._selected(context))
        subjects = list(dict.fromkeys((*self._targets.named, *selected)))
        required = {kind for subject in subjects for kind in REQUIRED_KINDS[subject.kind]}
        required |= {WORKLOAD_KINDS[kind] for kind in self._targets.kinds}
        if lacking := context.lacks(*sorted(required, key=lambda kind: kind.name)):
            raise unreadable(lacking)
        present = {each: assess(context, each) for each in subjects if _exists(context, each)}
        absent = {each: self._absent(context, each) for each in subjects if each not in present}
        self._seen.update(present)
        workloads = [*present.values(), *absent.values()]
        notes = [note for each in workloads for note in each.notes]
        if unsupported := listing(self._targets.unsupported, 5):
            notes.append(f"Not waited for, because everynode cannot judge that kind: {unsupported}.")
        outcome, stuck = WaitOutcome.TIMED_OUT, []
        if nothing_selected := self._targets.selector is not None and not selected:
            which = "exists" if self._targets.selector.empty else "matches the selector"
            notes.append(f"No workload {which} in namespace {self._targets.namespace}.")
        if not up_to_date:
            notes.append("The API server is not answering, so this may be out of date.")
        elif all(each.rolled_out for each in workloads) and not nothing_selected:
            outcome = WaitOutcome.ROLLED_OUT
        else:
            deleted = [assessment for each, assessment in absent.items() if each in self._seen]
            if stuck := [*deleted, *self._tracker.stuck(present.values(), elapsed)]:
                outcome = WaitOutcome.STUCK
        return Waited(outcome, report_of(context, workloads, notes), tuple(stuck))

    def _selected(self, context: DiagnosisContext) -> Iterator[Subject]:
        """Yield the workloads that the selector matches now. One that is deleted just drops out."""
        namespace, selector = self._targets.namespace, self._targets.selector
        if selector is None:
            return
        for kind in WORKLOAD_KINDS.values():
            for each in context.cluster.table(kind).values():
                if each.namespace == namespace and each.deleted is None and selector.matches(each.labels):
                    yield Subject(kind.name, each.namespace, each.name)

    def _absent(self, context: DiagnosisContext, subject: Subject) -> Assessment:
        """Return the assessment of a named workload that has been deleted, or does not exist yet."""
        named = subject.kind, subject.namespace, subject.name
        if subject in self._seen:
            return Assessment(*named, Verdict.UNKNOWN, notes=(f"{subject.kind} {subject.key} was deleted.",))
        # Do not suggest a workload that is also being waited for: it cannot be what a typo meant.
        others = [each for each in subjects_in(context) if each not in self._targets.named]
        hint = suggestion_for(subject, others)
        return Assessment(
            *named, Verdict.UNKNOWN, waiting_for="it to be created" + (f" ({hint})" if hint else "")
        )


def _exists(context: DiagnosisContext, subject: Subject) -> bool:
    workload = workload_of(context.cluster, subject)
    return workload is not None and workload.deleted is None
