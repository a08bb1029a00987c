"""`distill compare`."""

from dataclasses import asdict
from typing import Any

import click

import distill
from distill.commands import console
from distill.commands import options as o
from distill.core.progress import note
from distill.evaluation.tables import to_lines


@click.command(cls=o.Command)
@click.argument("controllers", nargs=-1, required=True)
@o.as_json
@o.quiet
def compare(controllers: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Tabulate controllers beside their teacher, on the same episodes.

    Fits that differ only in their seed are also pooled.
    """
    result = distill.compare(*controllers, **o.keywords(flags))
    console.show(as_json, asdict(result), to_lines(result))
    if flags["output"] is not None:
        note(f"Wrote {flags['output']}.")
