"""The options that `check`, `explain` and `wait` share."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated

import typer

from everynode.errors import CannotRun
from everynode.model.times import Instant, parse_instant

Files = Annotated[
    list[str] | None,
    typer.Option(
        "--filename",
        "-f",
        metavar="PATH",
        help="Read a dump instead of a cluster: a file, a folder, an archive, or - for stdin. Repeatable.",
        show_default=False,
    ),
]
Now = Annotated[
    str | None,
    typer.Option(
        "--now",
        metavar="TIME",
        help="Judge at this time, such as 2026-01-31T12:00:00Z. Default: now, or a dump's newest timestamp.",
        show_default=False,
    ),
]


class TextOrJson(StrEnum):
    TABLE = "table"
    JSON = "json"


OutputFormat = Annotated[TextOrJson, typer.Option("--output", "-o", help="The format of the result.")]


@contextmanager
def without_garbage_collection(files: list[str] | None) -> Iterator[None]:
    """Keep the garbage collector away from the objects of a dump, both while it is judged and at exit.

    They are all needed until the command ends. Walking through them, and then freeing them, only takes time.
    """
    if not files:  # Reading from a live cluster leaves garbage, so the collector must run.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def parse_now(now: str | None) -> Instant | None:
    """Parse the value of `--now`, if it was given."""
    try:
        return None if now is None else parse_instant(now)
    except ValueError as error:
        raise CannotRun(f"--now: {error}") from None
