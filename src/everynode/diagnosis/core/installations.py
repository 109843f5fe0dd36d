"""Finds where everynode is installed, and the state of each installation, for `status` and `pause`.

A "component" is one of everynode's controllers, and each elects its leader with a Lease `everynode-NAME`. The
"guard" is the component that serves a webhook on pod bindings, and "reviews" are the API server's calls to
it. An annotation on the installation's Namespace pauses it, and each leader confirms that on its Lease.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from everynode.cache.store import Store
from everynode.controllers.repair.core.cordon import cordon_is_ours
from everynode.diagnosis.core.wording import listing, natural_order, quoted
from everynode.errors import CannotRun
from everynode.model.leases import GUARD_LEASE, GUARD_LEASE_NAME, Lease
from everynode.model.pause import asks_for_pause, holder_is_paused
from everynode.model.policies import NAMESPACE
from everynode.model.records import ApiMeta, ApiStruct, Kind, Object, reader
from everynode.model.times import Instant, format_duration
from everynode.model.webhooks import ARRIVING, REVIEWS, WEBHOOK_CONFIGURATION, WebhookConfiguration

CHART_LABEL = "app.kubernetes.io/name=everynode"
ANY_LEASE = replace(GUARD_LEASE, field_selector="metadata.namespace!=kube-node-lease")
"""Every Lease but the kubelets', of which there is one for each node."""

_LEASE_PREFIX = "everynode-"
_CLOCK_SKEW = 15.0
"""Seconds by which a leader's clock may be behind ours before its Lease looks expired."""


class ChartDeployment(Object, frozen=True, kw_only=True):
    """The Deployment that the chart installs, with the arguments of its `everynode run`."""

    image: str
    arguments: tuple[str, ...]
    replicas: int
    ready: int

    @property
    def dry_run(self) -> bool:
        return "--dry-run" in self.arguments

    @property
    def components(self) -> list[str]:
        flags = (each.partition("=") for each in self.arguments)
        return [name for flag, _, value in flags if flag == "--components" for name in value.split(",")]


class _ChartContainer(ApiStruct, frozen=True):
    name: str = ""
    image: str = ""
    args: tuple[str, ...] = ()


class _ChartPodSpec(ApiStruct, frozen=True):
    containers: tuple[_ChartContainer, ...] = ()


class _ChartTemplate(ApiStruct, frozen=True):
    spec: _ChartPodSpec = _ChartPodSpec()


class _ChartSpec(ApiStruct, frozen=True):
    replicas: int = 1
    template: _ChartTemplate = _ChartTemplate()


class _ChartStatus(ApiStruct, frozen=True):
    ready_replicas: int = 0


class _ApiChartDeployment(ApiStruct, frozen=True):
    metadata: ApiMeta = ApiMeta()
    spec: _ChartSpec = _ChartSpec()
    status: _ChartStatus = _ChartStatus()


def _build(api: _ApiChartDeployment) -> ChartDeployment:
    ours = (each for each in api.spec.template.spec.containers if each.name == "everynode")
    container = next(ours, _ChartContainer())
    return ChartDeployment(
        **api.metadata.common(),
        image=container.image,
        arguments=container.args,
        replicas=api.spec.replicas,
        ready=api.status.ready_replicas,
    )


CHART_DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments", True, reader(_ApiChartDeployment, _build))
"""List it with the label selector `CHART_LABEL`."""


class ComponentState(NamedTuple):
    """One component of an installation, and who leads it."""

    name: str
    leader: str
    """The host or pod that leads it, or an empty string if none does."""
    paused: bool | None
    """Whether the leader says that it is paused. None if it does not say."""
    lease: Lease | None


class ReviewsState(NamedTuple):
    """Whether the API server's reviews reach the guard through one webhook configuration."""

    configuration: str
    arriving: bool | None
    why: str = ""


@dataclass(frozen=True, slots=True)
class Installation:
    """The Deployments, components and webhooks of everynode in one namespace. They are paused together."""

    namespace: str
    deployments: Sequence[ChartDeployment]
    components: Sequence[ComponentState]
    leases_known: bool
    """False if Leases could not be listed. `components` is then empty."""
    reviews: Sequence[ReviewsState]
    paused: bool | None
    """Whether the Namespace has the pause annotation, or None if it could not be read."""

    @property
    def leaders(self) -> list[ComponentState]:
        return [each for each in self.components if each.leader]

    @property
    def works(self) -> bool:
        """Whether it runs, each of its components has a leader, and reviews are not known to fail."""
        if any(each.arriving is False for each in self.reviews):
            return False
        running = bool(self.leaders) or any(each.ready for each in self.deployments)
        return running and len(self.leaders) == len(self.components)


class CordonedNode(NamedTuple):
    """A cordoned node, and whether everynode set the cordon."""

    name: str
    by_everynode: bool


def is_held(lease: Lease, now: Instant) -> bool:
    """Return whether a Lease has a holder that still renews it."""
    return bool(lease.holder) and now < lease.expires + _CLOCK_SKEW


def our_leases(cluster: Store, namespace: str = "") -> list[Lease]:
    """Return everynode's Leases, in one namespace or in all."""
    leases = (each for each in cluster.table(ANY_LEASE).values() if each.name.startswith(_LEASE_PREFIX))
    return sorted((each for each in leases if namespace in ("", each.namespace)), key=lambda each: each.key)


def find_installations(cluster: Store, now: Instant, namespace: str = "") -> list[Installation]:
    """Return the installation in `namespace` or, if none is given, every installation.

    Leases and pause annotations outlive an uninstall, so they count only if nothing else is found.
    """
    leases = our_leases(cluster)
    running = {each.namespace for each in cluster.table(CHART_DEPLOYMENT).values()}
    running |= {each.namespace for each in leases if is_held(each, now)}
    traces = {each.namespace for each in leases}
    traces |= {each.name for each in cluster.table(NAMESPACE).values() if asks_for_pause(each)}
    traces |= {_service_namespace(each) for each in cluster.table(WEBHOOK_CONFIGURATION).values()} - {""}
    names = [namespace] if namespace else sorted(running or traces)
    return [_installation(cluster, name, now) for name in names]


def only_installation(installations: Sequence[Installation]) -> Installation:
    """Return the one installation, or raise `CannotRun` if there are none or several."""
    if not installations:
        raise CannotRun("found no Deployment or Lease of everynode; name its namespace with -n")
    if len(installations) > 1:
        namespaces = listing([each.namespace for each in installations], 5)
        raise CannotRun(f"everynode runs in the namespaces {namespaces}; choose one with -n")
    return installations[0]


def cordoned_nodes(cluster: Store) -> list[CordonedNode]:
    nodes = sorted(cluster.nodes.values(), key=lambda node: natural_order(node.name))
    return [CordonedNode(node.name, cordon_is_ours(node)) for node in nodes if node.cordoned]


def _installation(cluster: Store, namespace: str, now: Instant) -> Installation:
    """Collect the Deployments, leaders, webhooks and pause state of one namespace."""
    deployments = [each for each in cluster.table(CHART_DEPLOYMENT).values() if each.namespace == namespace]
    leases_known = ANY_LEASE not in cluster.unavailable
    components = list(_components(deployments, our_leases(cluster, namespace), now)) if leases_known else []
    guard = next((each for each in components if f"{_LEASE_PREFIX}{each.name}" == GUARD_LEASE_NAME), None)
    # A webhook that is reached by URL names no namespace, so it belongs wherever a guard runs.
    reviews = [
        _reviews(each, guard, now)
        for each in cluster.table(WEBHOOK_CONFIGURATION).values()
        if each.guard is not None
        and (_service_namespace(each) == namespace or (each.guard.service is None and guard is not None))
    ]
    if guard is not None and not reviews and WEBHOOK_CONFIGURATION not in cluster.unavailable:
        reviews = [ReviewsState("", False, "the guard has no webhook configuration")]
    known = namespace in cluster.table(NAMESPACE)
    paused = asks_for_pause(cluster.table(NAMESPACE)[namespace]) if known else None
    return Installation(namespace, deployments, components, leases_known, reviews, paused)


def _components(
    deployments: Sequence[ChartDeployment], leases: Sequence[Lease], now: Instant
) -> Iterator[ComponentState]:
    """Yield the components that have a leader, and those that should have one."""
    # A dry run takes no Lease.
    electing = (
        each for each in deployments if not each.dry_run and "--no-leader-elect" not in each.arguments
    )
    leaderless = {name for each in electing for name in each.components}
    for lease in leases:
        name = lease.name.removeprefix(_LEASE_PREFIX)
        if is_held(lease, now):
            leaderless.discard(name.partition("-")[0])  # A scheduler's Lease may end in the scheduler's name.
            # The holder has the form `host_random`, or `host_random@address`.
            leader = lease.holder.partition("@")[0].rpartition("_")[0] or lease.holder
            yield ComponentState(name, leader, holder_is_paused(lease), lease)
        elif lease.holder and not deployments:
            yield ComponentState(name, "", None, lease)
    by_name = {each.name.removeprefix(_LEASE_PREFIX): each for each in leases}
    yield from (ComponentState(name, "", None, by_name.get(name)) for name in sorted(leaderless))


def _service_namespace(configuration: WebhookConfiguration) -> str:
    guard = configuration.guard
    return guard.service.namespace if guard is not None and guard.service is not None else ""


def _reviews(configuration: WebhookConfiguration, guard: ComponentState | None, now: Instant) -> ReviewsState:
    """Return what the guard last reported about its reviews, unless the guard itself has stopped."""
    if guard is not None and not guard.leader:
        since = f" for {format_duration(now - guard.lease.renewed)}" if guard.lease else ""
        return ReviewsState(configuration.name, False, f"no guard has led{since}")
    if configuration.why_no_reviews:
        return ReviewsState(configuration.name, False, quoted(configuration.why_no_reviews))
    if guard is None:
        return ReviewsState(configuration.name, None, "no guard's Lease is known, so its report may be old")
    if configuration.annotations.get(REVIEWS) == ARRIVING:
        return ReviewsState(configuration.name, True)
    return ReviewsState(configuration.name, None, "the guard has not reported yet")


def unconfirmed_leaders(before: Sequence[Lease], after: Sequence[Lease], paused: bool) -> dict[str, str]:
    """Return the Leases whose holder has not confirmed a pause or a resume, each with the reason.

    `before` are the Leases that were held just after the annotation changed. A holder confirms by renewing
    its Lease with the wanted state, so a Lease left by a dead replica confirms nothing.
    """
    latest = {each.name: each for each in after}
    reasons = {}
    for old in before:
        new = latest.get(old.name)
        if new is None or not new.holder or new.renewed == old.renewed:
            reasons[old.name] = "nobody has renewed the Lease"
        elif (state := holder_is_paused(new)) is None:
            reasons[old.name] = "its leader is of an older release, which does not report its state"
        elif state != paused:
            reasons[old.name] = (
                f"its leader is still {'paused' if state else 'active'}; its watch may be broken"
            )
    return reasons
