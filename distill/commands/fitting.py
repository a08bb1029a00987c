"""`distill fit`, `distill refine` and `distill shield`, which each save a controller."""

import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import distill
from distill.commands import console
from distill.commands import options as o
from distill.core import bundled
from distill.core.errors import DistillError
from distill.core.files import writing
from distill.core.progress import note
from distill.evaluation import advice, summaries
from distill.evaluation.figures import Figures
from distill.evaluation.formulas import control_law
from distill.laws.controller import Controller
from distill.laws.inputs import inputs_of
from distill.task.controllers import open_controller
from distill.task.sources import env_record, plant_for, resolve_env


@click.command(cls=o.Command)
@click.argument("env", required=False)
@click.option(
    "--report", type=o.FILE, metavar="FILE", help="Also write a report, as HTML or an image."
)
@o.as_json
@o.quiet
def fit(output: Path | None, report: Path | None, as_json: bool, **flags: Any) -> None:
    """Distil a teacher into u = clip(Wx + b).

    ENV is a plant's TOML file, a built-in plant, a Gymnasium id or module:factory.
    """
    output = output or _default_output(flags["env"], flags["env_kwargs"], flags["data"])
    _check_controller_path(output)
    if report is not None:
        from distill.reporting.report import check_report_path

        check_report_path(report)
    chosen = o.keywords(flags)
    if not {"config", "teacher", "data"} & set(chosen) and _has_own_config():
        note("Using the bundled settings. This folder's configs.json counts only with --config.")
    with writing(report):
        controller = distill.fit(output=output, **chosen)
    _summarise(controller, output, as_json)
    if report is not None:
        shared = ("env", "device", "workers", "env_kwargs", "trust", "seed", "horizon")
        again = {key: chosen[key] for key in shared if key in chosen}
        distill.report(controller, report, episodes=chosen.get("eval_episodes"), **again)
        note(f"Wrote {report}.")
    sys.exit(int(controller.safety == "unsafe"))


@click.command(cls=o.Command)
@click.argument("controller", type=o.FILE)
@o.as_json
@o.quiet
def refine(controller: Path, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Improve a controller around one state, keeping its goal."""
    output = output or controller.parent / f"{controller.stem}.refined.json"
    _check_controller_path(output)
    refined = distill.refine(controller, output=output, **o.keywords(flags))
    _summarise(refined, output, as_json)
    sys.exit(int(refined.safety == "unsafe"))


@click.command(cls=o.Command)
@click.argument("controller", type=o.FILE)
@o.as_json
@o.quiet
def shield(controller: Path, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Give a proved law a shield, so that it can guard the network.

    The network acts for as long as the law is sure to recover, and the law steps in otherwise.
    """
    if output is None:
        output = controller.parent / f"{controller.stem}.shielded.json"
        _require_same_plant(output, controller, flags["env"])
    _check_controller_path(output)
    _summarise(distill.shield(controller, output=output, **o.keywords(flags)), output, as_json)


def _require_same_plant(path: Path, controller: Path, env: str | None) -> None:
    """A name that the user did not choose replaces only an earlier controller for that plant."""
    if not path.is_file():
        return
    ours = open_controller(controller).env if env is None else env_record(resolve_env(env))
    if not _earlier_for(path, ours):
        raise DistillError(f"{path} is here already, for another plant. Say where to save with -o.")


def _earlier_for(path: Path, env: dict[str, Any]) -> Controller | None:
    """The controller in that file, if it holds one for that environment."""
    with suppress(DistillError):
        earlier = distill.load(path)
        if all(earlier.env.get(key) == env.get(key) for key in ("kind", "name", "path")):
            return earlier
    return None


def _default_output(env: str | None, env_kwargs: dict[str, Any] | None, log: Path | None) -> Path:
    """It replaces only an earlier fit for the same environment, or without one to the same log."""
    path = Path("controller.json")
    if not path.is_file() or (env is None and log is None):
        return path
    ours = {} if env is None else env_record(resolve_env(env, env_kwargs))
    if earlier := _earlier_for(path, ours):
        made_from = {Path(each["path"]) for each in inputs_of(earlier)}
        if ours or (log and log.resolve() in made_from):
            return path
    raise DistillError(
        f"{path} is here already, and is not a fit of {env or log}. Say where to save with -o."
    )


def _has_own_config() -> bool:
    here = Path("configs.json")
    return here.is_file() and not here.samefile(bundled.CONFIGS)


def _check_controller_path(output: Path) -> None:
    """A slip of the hand must not put JSON over some other kind of file."""
    if output.suffix.lower() != ".json" and (output.is_file() or output.suffix[1:].isalpha()):
        raise DistillError(f"{output} should end in .json. `distill export` writes other formats.")


def _summarise(controller: Controller, output: Path, as_json: bool) -> None:
    figures = Figures.from_metrics(controller.metrics)
    plant = plant_for(controller)
    reasons = (summaries.printable(each) for each in figures.memory_reasons or ())
    lines = [*control_law(controller), *(textwrap.fill(each, 96) for each in reasons)]
    lines += [*summaries.shield(controller), ""]
    lines += summaries.overview(figures)
    if figures.refinement:
        lines += summaries.before_and_after(figures.refinement)
    verdict = []
    if statement := figures.statement:
        verdict = [
            textwrap.fill(summaries.safety(controller, statement), 96, break_on_hyphens=False),
            *summaries.claim_table(statement.claim),
        ]
    remarks = [
        *verdict,
        summaries.equilibrium(controller, figures.equilibrium),
        summaries.descent(figures.descent),
        advice.poor_match(controller, figures.distance),
    ]
    if controller.safety == "unchecked" and plant and plant.constrained:
        remarks.append("Its safety is not checked. `distill certify` does that.")
    if controller.safety == "unsafe":
        remarks += advice.in_the_way(figures.obstacles)
    work = figures.work
    steps = f"{work.env_steps:,} environment steps, " if work and work.env_steps else ""
    device = f" on {work.device}" if work else ""
    remarks.append(f"Saved {output} ({steps}{figures.seconds:.1f} s{device}).")
    keys = "gate", "gate_bias", "weights", "bias", "safety"
    law = {key: getattr(controller, key) for key in keys if hasattr(controller, key)}
    law |= {"memory": vars(controller.memory)} if controller.memory else {}
    law |= {"shield": vars(controller.shield)} if controller.shield else {}
    console.show(
        as_json,
        controller.metrics | law | {"output": str(output)},
        [*lines, *summaries.switching(figures.switching), "", *filter(None, remarks)],
    )
