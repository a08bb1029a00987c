"""A controller's laws, written out as formulas."""

import textwrap

import numpy as np

from distill.core.wording import number
from distill.evaluation.summaries import printable
from distill.laws.controller import Controller, for_reading, law_of

_MOST_TERMS = 160  # coefficients that are worth reading as a formula


def control_law(controller: Controller) -> list[str]:
    controller = for_reading(controller)
    law, actions = law_of(controller), controller.action
    if law.parameters.size > _MOST_TERMS * min(law.regions, 2):
        laws = f"{law.regions} regions, each with a law" if law.switches else "A law"
        size = f"{actions.size} × {len(controller.state_names) + 1}"
        return [f"{laws} of {size} coefficients; `distill export` prints them."]
    lines = ["The region with the highest gate is in force."] * law.switches
    lines += ["The action is the choice with the highest score:"] * (
        actions.discrete and actions.size != 2
    )
    for region in range(law.regions):
        own = _one_law(controller, law.local(region).matrix)
        if law.switches:
            gate = _equation(controller, "gate", law.blocks[region, 0], -np.inf, np.inf)
            own = [f"Region {region}:", *(f"  {line}" for line in gate + own)]
        lines += own
    return lines


def _one_law(controller: Controller, matrix: np.ndarray) -> list[str]:
    actions, names = controller.action, controller.action_names
    if actions.discrete and actions.size == 2:  # the first wins a tie
        lead, (first, second) = matrix[1] - matrix[0], map(printable, names)
        reading = _sum(controller, np.append(lead[:-1], 0))
        return _wrapped(f"{second} if {reading} >\0{number(-lead[-1])}, else\0{first}")
    rows = zip(names, matrix, *actions.limits, strict=True)
    return [line for row in rows for line in _equation(controller, *row)]


def _equation(
    controller: Controller, name: str, row: np.ndarray, low: float, high: float
) -> list[str]:
    law = _sum(controller, row)
    if not (low == -high == -np.inf):
        law = f"clip({law}, {low:g},\0{high:g})"
    return _wrapped(f"{printable(name)} = {law}")


def _sum(controller: Controller, row: np.ndarray) -> str:
    factors = [f"*{printable(state)}" for state in controller.state_names] + [""]
    pairs = zip(row, factors, strict=True)
    text = " ".join(f"{'-' if k < 0 else '+'}\0{number(abs(k))}{x}" for k, x in pairs if k)
    text = text.removeprefix("+\0") or "0"
    return "-" + text[2:] if text.startswith("-\0") else text


def _wrapped(text: str) -> list[str]:
    """A NUL stands for a space that no line may break at."""
    lines = textwrap.wrap(text, 96, subsequent_indent="    ", break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
