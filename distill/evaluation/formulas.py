"""A controller's laws, written out as formulas."""

import textwrap

import numpy as np

from distill.evaluation.summaries import printable
from distill.laws.controller import Controller, law_of

_MOST_TERMS = 160  # coefficients that are worth reading as a formula


def control_law(controller: Controller) -> list[str]:
    law, actions = law_of(controller), controller.action
    if law.parameters.size > _MOST_TERMS * min(law.regions, 2):
        laws = f"{law.regions} regions, each with a law" if law.switches else "A law"
        size = f"{actions.size} × {len(controller.state_names) + 1}"
        return [f"{laws} of {size} coefficients; `distill export` prints them."]
    lines = ["The region with the highest gate is in force."] * law.switches
    lines += ["The action is the choice with the highest score:"] * actions.discrete
    for region in range(law.regions):
        rows = zip(controller.action_names, law.local(region).matrix, *actions.limits, strict=True)
        own = [line for row in rows for line in _equation(controller, *row)]
        if law.switches:
            gate = _equation(controller, "gate", law.blocks[region, 0], -np.inf, np.inf)
            own = [f"Region {region}:", *(f"  {line}" for line in gate + own)]
        lines += own
    return lines


def _equation(
    controller: Controller, name: str, row: np.ndarray, low: float, high: float
) -> list[str]:
    """A NUL stands for a space that no line may break at."""
    factors = [f"*{printable(state)}" for state in controller.state_names] + [""]
    terms = [
        f"{'-' if k < 0 else '+'}\0{abs(k):.4g}{x}" for k, x in zip(row, factors, strict=True) if k
    ]
    law = " ".join(terms).removeprefix("+\0") or "0"
    law = "-" + law[2:] if law.startswith("-\0") else law
    if not (low == -high == -np.inf):
        law = f"clip({law}, {low:g},\0{high:g})"
    wrapped = textwrap.wrap(
        f"{printable(name)} = {law}", 96, subsequent_indent="    ", break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in wrapped]
