"""`distill export` and `distill report`."""

from pathlib import Path
from typing import Any

import click

import distill
from distill.commands import console
from distill.commands import options as o
from distill.core.errors import DistillError
from distill.core.files import writing
from distill.core.progress import note
from distill.exporting.csv import to_csv
from distill.exporting.describing import in_words
from distill.task.controllers import open_controller
from distill.verification.stored import check_stored


@click.command(cls=o.Command)
@click.argument("controller")
@o.quiet
def export(controller: str, output: Path | None, **flags: Any) -> None:
    """Write the coefficient matrix, or code that runs it."""
    with writing(output, flags["self_test"]):
        opened = open_controller(controller, flags["env"])
    if output is not None:
        distill.export(opened, output, **o.keywords(flags))
        note(f"Wrote {output}: {in_words(opened)}.")
        if opened.shield and output.suffix.lower() not in (".h", ".py", ".json"):
            note(
                "It holds the shield's rows, and does not apply them. A .h or a .py has the guard."
            )
    elif flags["precision"] not in (None, "double") or flags["self_test"]:
        given = "--self-test" if flags["self_test"] else f"--precision {flags['precision']}"
        raise DistillError(f"{given} is for a C header. Add -o NAME.h.")
    else:
        console.show(False, {}, [to_csv(check_stored(opened, flags["env"]))])


@click.command(cls=o.Command)
@click.argument("controller")
@o.quiet
def report(controller: str, output: Path, **flags: Any) -> None:
    """Give a verdict on a controller, with plots, as HTML or an image."""
    distill.report(controller, output, **o.keywords(flags))
    note(f"Wrote {output}.")
