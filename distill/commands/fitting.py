"""`distill fit` and `distill refine`."""

import sys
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
from distill.task.sources import plant_for


@click.command(cls=o.Command)
@click.argument("env", required=False)
@o.teacher
@o.option(
    "--goal",
    "Closest to the teacher; closest that is safe; or highest return.  [default: match]",
    ("match", "safe", "return"),
)
@o.option(
    "-o --output FILE",
    "Where to save it.  [default: controller.json]",
    o.FILE,
    default="controller.json",
)
@o.option("--report FILE", "Also write a report, as HTML or an image.", o.FILE)
@o.printing
@o.option(
    "--margin X",
    "Goal safe: also safe with the action scaled by 1 ± X.  [default: 0.05]",
    float,
    "The law",
)
@o.option(
    "--regions K",
    "Up to K linear laws, and a linear gate that picks one.  [default: 1]",
    int,
    "The law",
)
@o.option("--features A,B", "Use only these states.", o.name_list, "The law")
@o.option("--max-features N", "Use at most N states, which the fit chooses.", int, "The law")
@o.option("--no-bias", "Keep the bias at zero.", bool, "The law")
@o.option("--names A,B", "Names for the states.", o.name_list, "The law")
@o.option(
    "--labels",
    "Imitate the actor, or actions improved by its critic.  [default: actor]",
    ("actor", "critic"),
    "The law",
)
@o.option(
    "--data FILE",
    "Fit a log (CSV, xlsx, Parquet, NPZ, HDF5 or MAT) instead of episodes. ENV is then optional.",
    o.FILE,
    "Logged data",
)
@o.option(
    "--actions A,B",
    "The log's action columns.  [default: u*, action*, else the last]",
    o.name_list,
    "Logged data",
)
@o.sampling
@o.workers
@o.opening
@o.long_searches
@o.optimiser
def fit(output: Path, report: Path | None, as_json: bool | None, **flags: Any) -> None:
    """Distil a teacher into u = clip(Wx + b).

    ENV is a plant's TOML file, a built-in plant, a Gymnasium id or module:factory.
    """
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
@o.state
@o.option("--reset-seed N", "Or the episode with this reset seed, as `evaluate` lists them.", int)
@o.option("--radius R", "Also starts within R times each state's spread.  [default: 0]", float)
@o.option("--weight W", "Share of the local term, against drift elsewhere.  [default: 0.5]", float)
@o.option("-o --output FILE", "Where to save it.  [default: NAME.refined.json]", o.FILE)
@o.stored_env
@o.stored_teacher
@o.printing
@o.sampling
@o.workers
@o.opening
@o.long_searches
@o.optimiser
def refine(controller: Path, output: Path | None, as_json: bool | None, **flags: Any) -> None:
    """Improve a controller around one state, keeping its goal."""
    output = output or controller.parent / f"{controller.stem}.refined.json"
    _check_controller_path(output)
    refined = distill.refine(controller, output=output, **o.keywords(flags))
    _summarise(refined, output, as_json)
    sys.exit(int(refined.safety == "unsafe"))


def _has_own_config() -> bool:
    here = Path("configs.json")
    return here.is_file() and not here.samefile(bundled.CONFIGS)


def _check_controller_path(output: Path) -> None:
    """A slip of the hand must not put JSON over some other kind of file."""
    if output.suffix.lower() != ".json" and (output.is_file() or output.suffix[1:].isalpha()):
        raise DistillError(f"{output} should end in .json. `distill export` writes other formats.")


def _summarise(controller: Controller, output: Path, as_json: bool | None) -> None:
    figures = Figures.from_metrics(controller.metrics)
    plant = plant_for(controller)
    lines = [*control_law(controller), "", *summaries.overview(figures)]
    if figures.refinement:
        lines += summaries.before_and_after(figures.refinement)
    remarks = [
        summaries.safety(controller, figures.coverage, plant),
        summaries.equilibrium(controller, figures.equilibrium),
        summaries.descent(figures.descent),
        advice.poor_match(controller, figures.distance),
    ]
    if controller.safety == "unchecked" and plant and plant.constrained:
        remarks.append("Its safety is not checked. `distill certify` does that.")
    if controller.safety == "unsafe":
        remarks.append("Try a smaller --margin or initial box, wider limits, or more --features.")
    work = figures.work
    assert work is not None
    steps = f"{work.env_steps:,} environment steps, " if work.env_steps else ""
    remarks.append(f"Saved {output} ({steps}{figures.seconds:.1f} s on {work.device}).")
    keys = "gate", "gate_bias", "weights", "bias", "safety"
    law = {key: getattr(controller, key) for key in keys if hasattr(controller, key)}
    console.show(
        as_json,
        controller.metrics | law | {"output": str(output)},
        [*lines, *summaries.switching(figures.switching), "", *filter(None, remarks)],
    )
