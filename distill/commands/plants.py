"""`distill envs` and `distill train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import distill
from distill.commands import console
from distill.commands import options as o
from distill.core import bundled
from distill.core.errors import DistillError
from distill.evaluation import summaries
from distill.plants.file import builtin_plant
from distill.task.sources import interface_of, resolve_env


@click.command(cls=o.Command)
@click.argument("name", required=False)
@o.as_json
def envs(name: str | None, as_json: bool) -> None:
    """List the built-in plants, or print the file of one."""
    known = name and bundled.builtin_name(name)
    if name and not known:
        raise DistillError(
            f"There is no built-in plant {name!r}. There are {', '.join(bundled.plant_names())}."
        )
    plants = [builtin_plant(key) for key in ([known] if known else bundled.plant_names())]
    listed = {
        plant.name: {
            "description": plant.description,
            "states": plant.state_names,
            "actions": plant.interface.action_names,
            "linear": plant.linear,
            "dt": plant.interface.dt,
            "horizon": plant.interface.horizon,
        }
        for plant in plants
    }
    rows = [
        [
            p.name,
            str(p.states),
            str(p.interface.actions.size),
            "yes" if p.linear else "no",
            p.description,
        ]
        for p in plants
    ]
    lines = summaries.table([["name", "states", "actions", "linear", ""], *rows])
    console.show(as_json, listed, [plants[0].text] if known else lines)


@click.command(cls=o.Command)
@click.argument("env")
@o.as_json
@o.quiet
def train(output: Path | None, as_json: bool, **flags: Any) -> None:
    """Train a neural controller to distil.

    The optimiser's flags are for --algo nes. Other settings come from configs.json.
    """
    from distill.teachers.native import trained_on  # it imports torch

    named, output = output is not None, output or Path("teacher.safetensors")
    if not named and output.is_file():
        name = interface_of(resolve_env(flags["env"], flags["env_kwargs"])).name
        if trained_on(output) != name:
            raise DistillError(
                f"{output} is here already, and is not for {name}. Say where to save with -o."
            )
    result = distill.train(output=output, **o.keywords(flags))
    document = asdict(result) | {"path": str(output)}
    table = summaries.performances(result.episodes, teacher=result.teacher)
    saved = f"Saved {output} ({result.env_steps:,} environment steps on {result.device})."
    console.show(as_json, document, [*table, "", saved])
