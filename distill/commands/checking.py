"""`distill evaluate`, `distill certify` and `distill falsify`."""

import csv
import io
import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import distill
from distill.commands import console
from distill.commands import options as o
from distill.core.errors import blame
from distill.core.files import write_atomically, writing
from distill.core.wording import number, spreadsheet_text
from distill.evaluation import summaries
from distill.evaluation.figures import Figures
from distill.loops.linearisation import stability
from distill.readers.states import SEED_COLUMN
from distill.verification.verdicts import at_values, when

if TYPE_CHECKING:  # it imports torch
    from distill.falsification import Falsification

_COURSES = "disturbance", "sensor_error", "proposals"
_LONGEST_FLAG = 1000  # characters; a longer course goes through a pipe


def _course_flags(failure: dict[str, Any]) -> str:
    words = (f"--{key.replace('_', '-')}={failure[key]}" for key in _COURSES if failure.get(key))
    return "".join(f" {shlex.quote(word)}" for word in words)


def _start(violation: dict[str, Any]) -> list[float]:
    """As `--state` takes it."""
    return [*violation["state"], *(violation["parameters"] or {}).values()]


def _starts_as_csv(result: "Falsification") -> str:
    """It has a header where there is more to a start than the states."""
    found, text = result.violations, io.StringIO()
    seeded = any(each["reset_seed"] for each in found)
    more = [*(found[0]["parameters"] or ()), *([SEED_COLUMN] if seeded else [])]
    rows = [_start(each) + ([each["reset_seed"]] if seeded else []) for each in found]
    header = [list(map(spreadsheet_text, [*result.state_names, *more]))] if more else []
    csv.writer(text, lineterminator="\n").writerows(header + rows)
    return text.getvalue()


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
    if (run := result.shielded or result.student or result.teacher) and result.episodes > 1:
        who = "shielded run" if result.shielded else "controller" if result.student else "teacher"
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
        piped = {key: "-" for key in _COURSES if len(failure.get(key) or "") > _LONGEST_FLAG}
        replay += f" {console.state_flag(failure['state'])} --horizon {failure['horizon']}"
        if named := ",".join(f"{k}={v!r}" for k, v in (failure["parameters"] or {}).items()):
            replay += " " + shlex.quote(f"--parameters={named}")
        replay += _course_flags(failure | piped)
        replay += f" --gain {failure['gain']!r}" if failure["gain"] != 1 else ""
        if piped:
            again = console.repeated_flags(flags, "env", "margin", "seed", "budget")
            replay = f"distill certify {shlex.quote(controller)}{again} --json | {replay}"
        lines += ["", "Replay it with:", f"  {replay}"]
    console.show(as_json, asdict(result), lines)
    sys.exit(int(result.verdict != "proved"))


@click.command(cls=o.Command)
@click.argument("env", metavar="ENV|SHIELDED")
@click.option(
    "-o",
    "--output",
    type=o.FILE,
    metavar="FILE",
    help="Write the failing starts as CSV, for `refine --state FILE`.",
)
@o.as_json
@o.quiet
def falsify(output: Path | None, as_json: bool, **flags: Any) -> None:
    """Find starts from which the network fails.

    It fails by leaving the safe box or breaking a requirement. Given a shielded controller, the
    network runs behind that shield. Exits with 1 where it finds one.
    """
    with writing(output):
        result = distill.falsify(**o.keywords(flags))
    found = result.violations
    effort = f"{result.teacher_rollouts:,} of the network, {result.proxy_rollouts:,} of proxies"
    lines = [
        f"{len(found) or 'No'} violation{'s' * (len(found) != 1)} within {result.horizon:,} steps.",
        summaries.teacher(result.teacher_name) + (", behind the shield" if result.shielded else ""),
        f"Rollouts: {effort}.",
        "",
    ]
    rows = [
        [
            f"breaks {v['bound']} {when(v['step'], v['time'])}"
            + at_values(v["parameters"] or {}, ", at "),
            console.state_flag(_start(v))
            + console.repeated_flags(v, "reset_seed")
            + _course_flags(v),
        ]
        for v in found
    ]
    lines += summaries.table(rows) if found else ["That is no proof of safety."]
    if any(v["disturbance"] for v in found):
        lines += [
            "",
            "These need their disturbance to fail, which only `evaluate` takes as a flag.",
        ]
    if output is not None and found:
        write_atomically(output, _starts_as_csv(result))
    console.show(as_json, asdict(result), lines)
    sys.exit(int(bool(found)))
