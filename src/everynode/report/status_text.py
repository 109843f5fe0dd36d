"""Print the output of `everynode status` in a terminal."""

from collections.abc import Iterator, Sequence

from everynode.diagnosis.core.installations import ComponentState, CordonedNode, Installation, ReviewsState
from everynode.diagnosis.core.wording import listing
from everynode.report.terminal import Terminal

_MARGIN = 14
_MAX_NODES = 20


def print_installation(terminal: Terminal, installation: Installation) -> None:
    """Print what is installed in a namespace, who leads, whether reviews arrive, and any pause."""
    terminal.line((f"everynode in namespace {installation.namespace}", "bold"))
    _print_field(terminal, "Installed", list(_deployments(installation)))
    no_leaders = "No replica holds a Lease." if installation.leases_known else "Not known."
    _print_field(terminal, "Leaders", list(_leaders(installation.components)) or [no_leaders])
    _print_field(
        terminal, "Reviews", [*map(_reviews, installation.reviews)] or ["No guard webhook was found."]
    )
    _print_field(terminal, "Paused", [_pause(installation)])


def print_cordoned(terminal: Terminal, nodes: Sequence[CordonedNode]) -> None:
    """Print the cordoned nodes, and which of the cordons are everynode's."""
    terminal.line((f"Cordoned nodes: {len(nodes) or 'none'}", "bold"))
    for label, ours in (("By everynode", True), ("By others", False)):
        if names := [each.name for each in nodes if each.by_everynode == ours]:
            _print_field(terminal, label, [listing(names, _MAX_NODES)])


def _print_field(terminal: Terminal, label: str, paragraphs: Sequence[str]) -> None:
    for index, text in enumerate(paragraphs):
        terminal.paragraph(text, (f"  {'' if index else label:{_MARGIN}}", "dim"))


def _deployments(installation: Installation) -> Iterator[str]:
    for each in installation.deployments:
        dry_run = " It is a dry run, and changes nothing." if each.dry_run else ""
        yield (
            f"Deployment {each.name} has {each.ready} of {each.replicas} replicas ready, with image "
            f"{each.image} and components {', '.join(each.components)}.{dry_run}"
        )
    if not installation.deployments:
        yield "No Deployment of the chart was found."


def _leaders(components: Sequence[ComponentState]) -> Iterator[str]:
    by_leader: dict[str, list[str]] = {}
    for each in components:
        by_leader.setdefault(each.leader, []).append(each.name)
    for leader, names in by_leader.items():
        yield f"{leader or 'NOBODY'} leads {listing(names, len(names))}."


def _reviews(reviews: ReviewsState) -> str:
    state = {True: "Arriving", False: "NOT ARRIVING", None: "Not known"}[reviews.arriving]
    through = f" (webhook configuration {reviews.configuration})" if reviews.configuration else ""
    return f"{state}{through}: {reviews.why.rstrip('.')}." if reviews.why else f"{state}{through}."


def _pause(installation: Installation) -> str:
    paused, leaders = installation.paused, installation.leaders
    if paused is None:
        return "Not known, because the Namespace could not be read."
    if contrary := [each.name for each in leaders if each.paused is (not paused)]:
        state = "active" if paused else "paused"
        return (
            f"{'Requested' if paused else 'No'}, but the leader of {listing(contrary, 9)} is still {state}."
        )
    if not paused:
        return "No."
    confirmed = leaders and all(each.paused for each in leaders)
    proof = "and every leader confirms it" if confirmed else "but that is not confirmed by every leader"
    return f"YES, {proof}. `everynode resume` ends the pause."
