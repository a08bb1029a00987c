"""`distill evaluate`, `distill certify` and `distill falsify`."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import distill
from distill.commands import console
from distill.commands import options as o
from distill.core.errors import blame
from distill.core.files import write_atomically, writing
from distill.core.wording import number
from distill.evaluation import summaries
from distill.evaluation.figures import Figures
from distill.loops.linearisation import stability
from distill.verification.verdicts import when

_COURSES = "disturbance", "sensor_error"
_LONGEST_FLAG = 1000  # characters; a longer course goes through a pipe


def _scenario_flags(failure: dict[str, Any]) -> str:
    """With which `evaluate` meets it."""
    values = ",".join(f"{name}={value!r}" for name, value in (failure["parameters"] or {}).items())
    texts = {"parameters": values} | {key: failure.get(key) for key in _COURSES}
    words = (f"--{key.replace('_', '-')}={text}" for key, text in texts.items() if text)
    return " ".join([console.state_flag(failure["state"]), *map(shlex.quote, words)])


@click.command(cls=o.Command)
@click.argument("subject", metavar="CONTROLLER|ENV")
@o.as_json
@o.quiet
def evaluate(subject: str, as_json: bool, **flags: Any) -> None:
    """Run a controller beside its teacher, or a teacher alone."""
    if piped := [key for key in _COURSES if flags[key] == "-"]:
        with blame("The value - reads what `certify --json` printed, and found no failure"):
            failure = json.load(sys.stdin)["failure"]
            flags |= {key: failure[key] for key in piped}
    result = distill.evaluate(subject, **o.keywords(flags))
    document = asdict(result)
    lines = summaries.overview(Figures.of(result)) + summaries.switching(result.switching)
    if result.student is None:
        document = {key: document[key] for key in ("teacher", "teacher_name", "device")}
    if (run := result.student or result.teacher) and result.episodes > 1:
        who = "controller" if result.student else "teacher"
        rows = [
            [
                f"--reset-seed {e['reset_seed']}",
                f"return {number(e['return'], 5)}",
                f"{e['length']} steps",
            ]
            for e in run.worst
        ]
        lines += [
            "",
            f"The {who}'s worst episodes:",
            *(f"  {line}" for line in summaries.table(rows)),
        ]
    console.show(as_json, document, lines)


@click.command(cls=o.Command)
@click.argument("controller")
@o.as_json
@o.quiet
def certify(controller: str, as_json: bool, **flags: Any) -> None:
    """Prove a controller safe, or find a start that fails.

    Exits with 0 only on a proof.
    """
    result = distill.certify(controller, **o.keywords(flags))
    values = [
        f"{real:.6g}" + (f"{imaginary:+.4g}j" if imaginary else "")
        for real, imaginary in result.eigenvalues
    ]
    rows = [["pieces", f"{result.pieces:,}"]] if result.verdict == "proved" else []
    nominal = " at the middle of the ranges" if result.worst_at else ""
    radius = f"{number(result.spectral_radius, 7)} ({stability(result.spectral_radius)}){nominal}"
    rows += [
        ["spectral radius", radius],
        ["eigenvalues", ", ".join(values[:6]) + ", ..." * (len(values) > 6)],
    ]
    rows += [["equilibrium", "none found"]] if result.equilibrium is None else []
    lines = [
        f"{result.verdict.capitalize()}: {result.reason}.",
        *summaries.claim_table(result.claim),
        "",
        *summaries.table(rows),
        "",
        *summaries.review_table(result, result.claim.dt),
    ]
    if failure := result.failure:
        replay = f"distill evaluate {shlex.quote(controller)}{console.repeated_flags(flags, 'env')}"
        piped = {key: "-" for key in _COURSES if len(failure[key] or "") > _LONGEST_FLAG}
        replay += f" {_scenario_flags(failure | piped)} --horizon {failure['horizon']}"
        replay += f" --gain {failure['gain']!r}" if failure["gain"] != 1 else ""
        if piped:
            again = console.repeated_flags(flags, "env", "margin", "seed", "budget")
            replay = f"distill certify {shlex.quote(controller)}{again} --json | {replay}"
        lines += ["", "Replay it with:", f"  {replay}"]
    console.show(as_json, asdict(result), lines)
    sys.exit(int(result.verdict != "proved"))


@click.command(cls=o.Command)
@click.argument("env")
@click.option(
    "-o",
    "--output",
    type=o.FILE,
    metavar="FILE",
    help="Write the failing states and their parameters as CSV for `refine --state FILE`.",
)
@o.as_json
@o.quiet
def falsify(output: Path | None, as_json: bool, **flags: Any) -> None:
    """Find starts from which the network fails.

    It fails by leaving the safe box or breaking a requirement. Exits with 1 where it finds one.
    """
    with writing(output):
        result = distill.falsify(**o.keywords(flags))
    found = result.violations
    effort = f"{result.teacher_rollouts:,} of the network, {result.proxy_rollouts:,} of proxies"
    lines = [
        f"{len(found) or 'No'} violation{'s' * (len(found) != 1)} within {result.horizon:,} steps.",
        summaries.teacher(result.teacher_name),
        f"Rollouts: {effort}.",
        "",
    ]
    rows = [
        [
            f"breaks {v['bound']} {when(v['step'], v['time'])}",
            _scenario_flags(v) + console.repeated_flags(v, "reset_seed"),
        ]
        for v in found
    ]
    lines += summaries.table(rows) if found else ["That is no proof of safety."]
    if output is not None and found:
        starts = ([*v["state"], *(v["parameters"] or {}).values()] for v in found)
        write_atomically(output, "".join(",".join(map(repr, row)) + "\n" for row in starts))
    console.show(as_json, asdict(result), lines)
    sys.exit(int(bool(found)))
