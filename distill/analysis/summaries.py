"""Controllers and their figures in words, for the terminal and for reports."""

import textwrap
from collections.abc import Sequence
from typing import Any

from distill.controller import LinearController

_MOST_TERMS = 160  # coefficients that are worth reading as a formula


def number(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value + 0.0:.{digits}g}"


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


def control_law(controller: LinearController) -> list[str]:
    actions, (m, n) = controller.action, controller.weights.shape
    if controller.matrix.size > _MOST_TERMS:
        return [f"A law of {m} × {n + 1} coefficients; `distill export` prints them."]
    lines = ["The action is the choice with the highest score:"] * actions.discrete
    for row, name, low, high in zip(
        controller.matrix, controller.action_names, actions.low, actions.high, strict=True
    ):
        factors = [f"*{printable(state)}" for state in controller.state_names] + [""]
        terms = [
            f"{'-' if k < 0 else '+'}\0{abs(k):.4g}{x}"
            for k, x in zip(row, factors, strict=True)
            if k
        ]
        law = " ".join(terms).removeprefix("+\0") or "0"
        law = "-" + law[2:] if law.startswith("-\0") else law
        if not (low == -high == float("-inf")):
            law = f"clip({law}, {low:g},\0{high:g})"
        wrapped = textwrap.wrap(
            f"{printable(name)} = {law}", 96, subsequent_indent="    ", break_on_hyphens=False
        )
        lines += [line.replace("\0", " ") for line in wrapped]
    return lines


def figures(metrics: dict[str, Any]) -> list[str]:
    """The policy distance with its scale, then each policy's closed-loop figures."""
    lines = []
    if metrics.get("policy_distance") is not None:
        scale = [
            f"least squares {number(v)}"
            for v in [metrics.get("least_squares_distance")]
            if v is not None
        ]
        if metrics.get("r_squared") is not None:
            scale.append(f"R² {metrics['r_squared']:.4f}")
        if errors := metrics.get("rms_error"):
            scale.append(
                "RMS error "
                + " ".join(number(error, 3) for error in errors[:8])
                + " ..." * (len(errors) > 8)
            )
        else:
            scale.append("the share of states where the choices differ")
        lines.append(f"Policy distance {number(metrics['policy_distance'])} ({'; '.join(scale)})")
    if "held_out_rows" in metrics:
        lines.append(
            f"Measured on {metrics['held_out_rows']:,} held-out rows of {metrics['rows']:,}."
        )
    policies = {"teacher": metrics.get("teacher"), "controller": metrics.get("student")}
    rows = [[who, *_performance(run)] for who, run in policies.items() if run]
    if rows:
        count = metrics["episodes"]
        header = [
            f"{count:,} episode{'s' * (count > 1)}",
            "return ± s.e.",
            "worst",
            "length",
            "safe",
        ]
        lines += ["", *table([row[: len(rows[0])] for row in [header, *rows]])]
    return lines


def _performance(run: dict[str, Any]) -> list[str]:
    error = "" if run["return_stderr"] is None else f" ± {number(run['return_stderr'], 2)}"
    cells = [
        number(run["return_mean"], 5) + error,
        number(run["return_min"], 5),
        number(run["length_mean"]),
    ]
    return cells + ([] if run["safe_rate"] is None else [share(run["safe_rate"])])


def share(value: float) -> str:
    """Never rounded up to 100%."""
    return f"{min(value, 0.999) if value < 1 else value:.1%}"


def safety(controller: LinearController) -> str:
    margin = controller.settings.get("margin")
    gains = (
        f", at actuator gains of 1 and 1 ± {margin:g}"
        if isinstance(margin, float) and margin
        else ""
    )
    return {
        "proved": f"Safety: proved for all time from the whole initial box{gains}.",
        "sampled": f"Safety: sampled, not proved. No start tried left the safe box{gains}.",
        "unsafe": f"Safety: UNSAFE. No controller was found that stays in the safe box{gains}.",
        "unchecked": "",
    }[controller.safety]


def resting_point(controller: LinearController) -> str:
    metrics = controller.metrics
    if "equilibrium" not in metrics:
        return ""
    if metrics["equilibrium"] is None:
        return "No resting point was found."
    if metrics["spectral_radius"] >= 1:
        radius = number(metrics["spectral_radius"], 6)
        return f"It does not come to rest: its equilibrium is unstable (spectral radius {radius})."
    where = assignments(
        controller.state_names, [round(value, 12) for value in metrics["equilibrium"]]
    )
    outside = "" if metrics["equilibrium_is_safe"] else ", outside the safe box"
    return textwrap.fill(f"Comes to rest at {where}{outside}.", 96, subsequent_indent="    ")


def shortfall(controller: LinearController) -> str | None:
    """Where a fitted controller does clearly worse than its teacher: how, and what to try."""
    metrics, goal = controller.metrics, controller.settings["goal"]
    theirs, ours = metrics["teacher"], metrics["student"]
    if not (theirs and ours) or controller.safety == "unsafe":
        return None
    if theirs["safe_rate"] is not None and theirs["safe_rate"] < 0.5:
        return (
            f"The teacher itself is safe in only {share(theirs['safe_rate'])} of episodes. "
            "If it did better in training, check --activation, --squash and the plant."
        )
    if ours["safe_rate"] is not None and goal != "safe":
        if ours["safe_rate"] < theirs["safe_rate"] - 0.005:
            rates = share(ours["safe_rate"]), share(theirs["safe_rate"])
            return "It is safe in {} of episodes, and its teacher in {}. Try --goal safe.".format(
                *rates
            )
        if metrics["equilibrium"] and (
            metrics["spectral_radius"] > 1 or not metrics["equilibrium_is_safe"]
        ):
            return (
                "The loop has no stable resting point in the safe box, so longer runs may fail. "
                "Try --goal safe."
            )
    gap = theirs["return_mean"] - ours["return_mean"]
    noise = 2 * sum((run["return_stderr"] or 0) ** 2 for run in (theirs, ours)) ** 0.5
    if gap <= max(noise, 0.1 * abs(theirs["return_mean"])):
        return None
    advice = "Try --goal return."
    if goal == "return":
        advice = (
            "This is the best found. A larger --budget or another --seed may help, "
            "unless no linear law can do this task."
        )
    return (
        f"The controller does clearly worse than its teacher in closed loop: its return is "
        f"{number(ours['return_mean'])} against {number(theirs['return_mean'])}, "
        f"short by {number(gap)}. {advice}"
    )
