"""Controllers and their figures in words, for the terminal and for reports."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from distill.core.settings import given
from distill.core.wording import number
from distill.evaluation.figures import (
    Baseline,
    Descent,
    Distance,
    Equilibrium,
    Figures,
    Performance,
    Refinement,
    Shielded,
    Switching,
)
from distill.laws.controller import Controller, law_of
from distill.loops.linearisation import stability
from distill.readers.columns import in_words
from distill.verification.claim import Claim
from distill.verification.review import Review
from distill.verification.verdicts import Statement

_MOST_ROWS = 24


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def assignments(names: Sequence[str], values: Sequence[float]) -> str:
    pairs = [
        f"{printable(name)}={number(value, 3)}" for name, value in zip(names, values, strict=True)
    ]
    return ", ".join(pairs[:20]) + ", ..." * (len(pairs) > 20)


def overview(figures: Figures) -> list[str]:
    """Those there are of the teacher's name, the distance, the log's rows and the returns."""
    lines = [] if figures.teacher_name is None else [teacher(figures.teacher_name)]
    if figures.distance:
        lines.append(_distance(figures.distance, figures.baseline))
    if figures.evaluation and (along := figures.evaluation.own_distance) is not None:
        theirs = f"That is along the teacher's episodes. Along its own it is {number(along)}."
        same = along == figures.evaluation.policy_distance
        lines.append("That is along its own episodes." if same else theirs)
    if log := figures.held_out:
        lines.append(f"Measured on {log.held_out_rows:,} held-out rows of {log.rows:,}.")
        lines += [f"In the log, {in_words(log.columns)}."] if log.columns else []
        if log.fitted_distance is not None:  # a wide gap shows that the log is too short
            lines[-1] += f" On the rows that were fitted it is {number(log.fitted_distance)}."
    if run := figures.evaluation:
        policies = {"teacher": run.teacher, "controller": run.student, "shielded": run.shielded}
        lines += ["", *performances(run.episodes, **policies)]
    return lines


def switching(counted: Switching | None) -> list[str]:
    if counted is None:
        return []
    shares, per_step, per_second, jump = vars(counted).values()
    listed = ", ".join(f"{region}:\0{share(time)}" for region, time in enumerate(shares))
    lines = textwrap.wrap(f"Share of the time by region: {listed}.", 96, subsequent_indent="    ")
    if per_step:
        rate = f"{number(per_second, 3)} per second, " if per_second else ""
        largest = f" The largest jump in an action at one is {number(jump, 3)}."
        lines.append(
            f"Switches: {rate}at {number(100 * per_step, 3)}% of steps."
            + largest * (jump is not None)
        )
    elif per_step is not None:
        lines.append("It never switched within an episode.")
    return ["", *(line.replace("\0", " ") for line in lines)]


def shield(controller: Controller) -> list[str]:
    if controller.shield is None:
        return []
    rows, leeway = len(controller.shield.rows), controller.shield.leeway(law_of(controller))
    if leeway is None:
        return [f"Its shield has {rows:,} row{'s' * (rows > 1)}, on the readings and the action."]
    band = assignments(controller.action_names, np.abs(leeway).max(0).tolist()).replace("=", " ±")
    return textwrap.wrap(f"Its shield passes what is near the law's output: {band}.", 96)


def descent(found: Descent | None) -> str:
    if found is None:
        return ""
    start = "the imitation"
    if found.descends_from == "zero":
        start = "the start from zero, which beat the imitation"
    text = f"The result descends from {start}."
    if found.at_highest_return:
        text += "\nThe search stopped early: "
        text += "every step of every episode earned the highest reward seen."
    return text


def teacher(name: str) -> str:
    return f"Teacher: {printable(name)}"


def _distance(distance: Distance, baseline: Baseline | None) -> str:
    scale = [f"least squares {number(baseline.least_squares_distance)}"] if baseline else []
    if distance.r_squared is not None:
        scale.append(f"R² {distance.r_squared:.4f}")
    if errors := distance.rms_error:
        shown = " ".join(number(error, 3) for error in errors[:8])
        scale.append(f"RMS error {shown}" + " ..." * (len(errors) > 8))
    else:
        scale.append("the share of states where the choices differ")
    return f"Policy distance {number(distance.policy_distance)} ({'; '.join(scale)})"


def performances(episodes: int, **policies: Performance | None) -> list[str]:
    count = f"{episodes:,} episode{'s' * (episodes > 1)}"
    cells = {who: _performance(run) for who, run in policies.items() if run}
    titles = list(dict.fromkeys(title for own in cells.values() for title in own))
    rows = [
        [who, *(own.get(title, "" if title == "interventions" else "n/a") for title in titles)]
        for who, own in cells.items()
    ]
    met = _requirements({who: run.requirements for who, run in policies.items() if run})
    return table([[count, *titles], *rows]) + met


def _requirements(policies: dict[str, list[dict[str, Any]]]) -> list[str]:
    lines = []
    for entries in zip(*policies.values(), strict=False):
        rows = [
            [
                f"  {who}",
                f"met in {share(entry['met'])}",
                _least(entry["least_margin"]),
            ]
            for who, entry in zip(policies, entries, strict=True)
        ]
        title = printable(entries[0]["requirement"])
        lines += ["", *textwrap.wrap(title, 96, break_on_hyphens=False), *table(rows)]
    return lines


def _least(margin: float | None) -> str:
    return (
        "its window was never reached" if margin == math.inf else f"least margin {number(margin)}"
    )


def mean_return(run: Performance) -> str:
    """With no more digits than its standard error leaves meaningful."""
    mean, error, digits = run.return_mean, run.return_stderr, 5
    if error is None:
        return number(mean, digits)
    if 0 < error < abs(mean) < math.inf:
        digits = min(digits, 2 + math.floor(math.log10(abs(mean))) - math.floor(math.log10(error)))
    return f"{number(mean, digits)} ± {number(error, 2)}"


def _performance(run: Performance) -> dict[str, str]:
    cells = {
        "return ± s.e.": mean_return(run),
        "worst": number(run.return_min, 5),
        "length": number(run.length_mean),
    }
    rates = given(safe=run.safe_rate, success=run.success_rate)
    cells |= {title: share(rate) for title, rate in rates.items()}
    return cells | (
        {"interventions": small_share(run.interventions)} if isinstance(run, Shielded) else {}
    )


def small_share(value: float) -> str:
    """Never rounded down to 0%."""
    return f"{number(100 * value, 3)}%"


def before_and_after(refinement: Refinement) -> list[str]:
    sides = refinement.before, refinement.after
    rows = [
        ["", "before", "after"],
        ["distance from there", *(number(side.local_distance, 5) for side in sides)],
        ["return from there", *(number(side.local_return, 5) for side in sides)],
        ["distance overall", *(number(side.policy_distance, 5) for side in sides)],
        ["return overall", *(number(side.return_mean, 5) for side in sides)],
        ["  standard error", *(number(side.return_stderr, 2) for side in sides)],
    ]
    if rates := [share(side.safe_rate) for side in sides if side.safe_rate is not None]:
        rows.append(["safe", *rates])
    met = {"before": sides[0].requirements, "after": sides[1].requirements}
    return table(rows) + _requirements(met)


def share(value: float) -> str:
    """Never rounded up to 100%."""
    return f"{min(value, 0.999) if value < 1 else value:.1%}"


def safety(controller: Controller, statement: Statement) -> str:
    """The verdict in a sentence. `claim_table` has what it covers."""
    claim = statement.claim
    if statement.verdict == "proved":
        span = claim.span(claim.until)
        guards = claim.shield and claim.shield.keeps
        shield = " So is its shield, whatever is proposed." if guards else ""
        return f"Safety: proved {span} from the whole initial box{claim.at_constants}.{shield}"
    if controller.safety == "sampled":
        advice = (
            " One law is easier to prove: try without --regions."
            if law_of(controller).switches
            else ""
        )
        return f"Safety: sampled, not proved: {statement.reason}.{advice}"
    if controller.safety == "unsafe":
        return f"Safety: UNSAFE. No safe controller was found. In this one, {statement.reason}."
    return f"It is not the safe controller that its file says: {statement.reason}."


def claim_table(claim: Claim) -> list[str]:
    facts = claim.facts(printable)
    width = max(map(len, facts)) + 5
    return [
        textwrap.fill(
            text,
            96,
            initial_indent=f"  {key}".ljust(width),
            subsequent_indent=" " * width,
            break_on_hyphens=False,
            max_lines=8,
        )
        for key, text in facts.items()
    ]


def review_table(review: Review, dt: float | None) -> list[str]:
    """The figures, with the parameters at which each is worst; and then a row for each state."""
    figures = {"damping": ("least damping", number(review.damping, 3))}
    if review.worst_at:
        radius = f"{number(review.worst_spectral_radius, 7)} ({review.stability})"
        figures = {"spectral_radius": ("largest spectral radius", radius), **figures}
    if review.gain_margin and review.phase_margin is not None and review.delay_margin is not None:
        (low, high), delay = review.gain_margin, review.delay_margin
        seconds = f" ({number(delay * dt)} s)" if dt else ""
        figures |= {
            "lower_gain_margin": ("lower gain margin", _gain(low)),
            "upper_gain_margin": ("upper gain margin", _gain(high)),
            "phase_margin": ("phase margin", _limit(review.phase_margin, " degrees")),
            "delay_margin": ("delay margin", _limit(delay, f" steps{seconds}")),
        }
    rows = [
        [title, value, "" if value == "any" else _place(review.worst_at.get(key))]
        for key, (title, value) in figures.items()
    ]
    columns = {
        "equilibrium": review.named_equilibrium,
        "settled error": review.settled_error,
        "settles within": review.settled,
        "simulated envelope": review.envelope,
    }
    known = {title: column for title, column in columns.items() if column}
    states = [
        [printable(name), *(_amount(column[name]) for column in known.values())]
        for name in review.envelope
    ]
    lines = table([["", *known], *states[:_MOST_ROWS]]) + ["..."] * (len(states) > _MOST_ROWS)
    return [*table(rows), "", *lines]


def _gain(factor: float) -> str:
    if factor in (0, math.inf):
        return "any"
    return f"{number(factor)} ({20 * math.log10(factor):+.3g} dB)"


def _limit(value: float, unit: str) -> str:
    return "any" if math.isinf(value) else number(value) + unit


def _place(parameters: dict[str, float] | None) -> str:
    return f"at {assignments(list(parameters), list(parameters.values()))}" if parameters else ""


def _amount(values: float | list[float]) -> str:
    return " to ".join(number(round(value, 12)) for value in np.ravel(values).tolist())


def equilibrium(controller: Controller, rest: Equilibrium | None) -> str:
    if rest is None:
        return ""
    if rest.equilibrium is None:
        return "No resting point was found."
    if rest.equilibrium_on_boundary:
        return "Its equilibrium lies on a boundary between regions, so it may not come to rest."
    if (kind := stability(rest.spectral_radius)) != "stable":
        radius = number(rest.spectral_radius, 10)
        return f"It need not come to rest: its equilibrium is {kind} (spectral radius {radius})."
    where = assignments(
        rest.equilibrium_names or controller.state_names,
        [round(value, 12) for value in rest.equilibrium],
    )
    outside = "" if rest.equilibrium_is_safe else ", which is not safe"
    return textwrap.fill(f"Comes to rest at {where}{outside}.", 96, subsequent_indent="    ")
