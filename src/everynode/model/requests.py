"""What a pod takes from its node: effective requests and host ports."""

from collections.abc import Iterable
from typing import NamedTuple

from everynode.model.podspec import Container, PodSpec
from everynode.model.quantities import CPU, MEMORY, PODS, Resources, larger, parse_resources, total

_EVERY_ADDRESS = "0.0.0.0"


class HostPort(NamedTuple):
    port: int
    protocol: str = "TCP"
    address: str = _EVERY_ADDRESS

    def clashes(self, other: "HostPort") -> bool:
        """Return whether two pods with these host ports cannot share a node."""
        return (
            self.port == other.port
            and self.protocol == other.protocol
            and (self.address == other.address or _EVERY_ADDRESS in (self.address, other.address))
        )

    def __str__(self) -> str:
        address = "" if self.address == _EVERY_ADDRESS else f"{self.address}:"
        return f"{address}{self.port}/{self.protocol}"


def clashing_ports(wanted: Iterable[HostPort], taken: Iterable[HostPort]) -> list[HostPort]:
    """Return the `wanted` ports that clash with a `taken` one. `taken` must be iterable more than once."""
    return [port for port in wanted if any(map(port.clashes, taken))]


def host_ports(spec: PodSpec) -> tuple[HostPort, ...]:
    """Return the pod's host ports. With hostNetwork, every container port is also a host port."""
    ports = {
        HostPort(number, port.protocol or "TCP", port.host_ip or _EVERY_ADDRESS)
        for container in (*spec.containers, *(c for c in spec.init_containers if c.is_sidecar))
        for port in container.ports
        if (number := port.host_port or (port.container_port if spec.host_network else 0))
    }
    return tuple(sorted(ports))


def effective_requests(spec: PodSpec, assumed: Resources | None = None) -> dict[str, int]:
    """Return the requests that the scheduler counts for a pod, including 1 of the `pods` resource.

    That is the most that the pod needs at any time, from its init containers to its main ones, plus its
    overhead. A missing request defaults to the limit, as in the API server. `assumed` gives the default for a
    container that has neither.
    """

    def requested(container: Container) -> dict[str, int]:
        return {
            **(assumed or {}),
            **parse_resources(container.resources.limits | container.resources.requests),
        }

    sidecars: dict[str, int] = {}
    start_up: dict[str, int] = {}
    # Each init container runs beside the sidecars that were started before it. `start_up` is their peak.
    for container in spec.init_containers:
        running = total((sidecars, requested(container)))
        start_up = larger(start_up, running)
        if container.is_sidecar:
            sidecars = running
    containers = larger(start_up, total((sidecars, *map(requested, spec.containers))))
    # Later entries win: a pod-level request overrides the containers', which override a pod-level limit.
    whole_pod = {
        **_pod_level(parse_resources(spec.resources.limits)),
        **containers,
        **_pod_level(parse_resources(spec.resources.requests)),
    }
    needs = total((whole_pod, parse_resources(spec.overhead)))
    return {**{name: amount for name, amount in needs.items() if amount}, PODS: 1}


def _pod_level(amounts: Resources) -> Resources:
    """Return only the resources that `spec.resources` may set for the whole pod."""
    return {n: amount for n, amount in amounts.items() if n in (CPU, MEMORY) or n.startswith("hugepages-")}
