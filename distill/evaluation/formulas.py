"""A controller's laws, written out as formulas."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distill.core.wording import number
from distill.evaluation.summaries import printable
from distill.laws.controller import Controller, column_names, for_reading, law_of
from distill.laws.law import Law
from distill.laws.memory import Lag, filters_in

_MOST_TERMS = 160  # coefficients that are worth reading as a formula


def control_law(controller: Controller) -> list[str]:
    controller = for_reading(controller)
    law, actions = law_of(controller), controller.action
    if law.matrix.size > _MOST_TERMS * min(law.regions, 2):
        laws = f"{law.regions} regions, each with a law" if law.switches else "A law"
        size = f"{actions.size} × {law.matrix.shape[1]}"
        return [f"{laws} of {size} coefficients; `distill export` prints them."]
    terms, legend = _terms(controller)
    terms = terms._replace(digits=_digits(law))
    lines = ["The region with the highest gate is in force."] * law.switches
    lines += ["The action is the choice with the highest score:"] * (
        actions.discrete and actions.size != 2
    )
    for region in range(law.regions):
        own = _one_law(controller, terms, law.local(region).matrix)
        if law.switches:
            gate = _equation("gate", terms.sum(law.blocks[region, 0]), -np.inf, np.inf)
            own = [f"Region {region}:", *(f"  {line}" for line in gate + own)]
        lines += own
    return lines + legend


def _digits(law: Law) -> int:
    """A bias far beyond the limits cancels other terms, so four digits of each would not do."""
    biases = np.abs([piece.bias for piece in law.pieces]).max(0)
    widths = np.inf if law.actions.discrete else np.ptp(law.actions.limits, axis=0)
    return 4 + int(np.log10(np.clip(np.max(biases / (widths + 1e-300)), 1, 1e7)) + 0.5)


class _Terms(NamedTuple):
    """What a row [W | b] is written in. Its product with `change` gives their coefficients."""

    names: list[str]
    change: np.ndarray
    digits: int = 4

    @classmethod
    def plain(cls, names: Sequence[str]) -> "_Terms":
        return cls(list(map(printable, names)), np.eye(len(names) + 1))

    def sum(self, row: np.ndarray) -> str:
        pairs = zip(row @ self.change, [*(f"*{name}" for name in self.names), ""], strict=True)
        text = " ".join(
            f"{'-' if k < 0 else '+'}\0{number(abs(k), self.digits)}{x}" for k, x in pairs if k
        )
        text = text.removeprefix("+\0") or "0"
        return "-" + text[2:] if text.startswith("-\0") else text


def _terms(controller: Controller) -> tuple[_Terms, list[str]]:
    """With rates and integrals in place of the memory that holds them, and lines on each entry."""
    terms, memory, law = (
        _Terms.plain(column_names(controller)),
        controller.memory,
        law_of(controller),
    )
    if memory is None:
        return terms, []
    n, dt, unit = len(controller.state_names), controller.dt or 1, "s" if controller.dt else "steps"
    filters = list(filters_in(memory, law.local(0).matrix))
    legend = []
    for each in filters:
        column, reading = n + each.entry, terms.names[each.reading]
        if isinstance(each, Lag):  # rate = share · (reading − entry) / dt
            name = f"rate({reading})"
            terms.change[column, [each.reading, column]] = 1, -dt / each.share
            lag = f"filtered over {number(dt / each.share, 3)} {unit}"
            legend.append(
                f"{name} is {lag if each.share < 1 else 'the difference of two samples'}."
            )
        else:
            target = (
                f" {'-+'[each.target < 0]} {number(abs(each.target), 7)}" if each.target else ""
            )
            name = f"integral({reading}{target})"
            terms.change[column, column] = each.step / dt
            limits = "is held back" if each.held_back else "goes on, and can wind up,"
            legend.append(f"{name} {limits} while an action is at its limit.")
            if each.held_back and law.switches:
                legend.append("Outside region 0 it also moves that region's law toward the action.")
        terms.names[column] = name
    if len(filters) == len(memory.names):
        return terms, legend
    if memory.update.size > _MOST_TERMS:
        return terms, [*legend, "`distill export` prints how the rest of its memory changes."]
    known = _Terms.plain(column_names(controller) + controller.action_names)
    known = known._replace(digits=_digits(law))
    for entry in sorted(set(range(len(memory.names))) - {each.entry for each in filters}):
        first = _Terms.plain(controller.state_names).sum(memory.start[entry])
        name = known.names[n + entry]
        legend += _wrapped(f"next {name} = {known.sum(memory.update[entry])}, at first {first}")
    return terms, legend


def _one_law(controller: Controller, terms: _Terms, matrix: np.ndarray) -> list[str]:
    actions, names = controller.action, controller.action_names
    if actions.discrete and actions.size == 2:  # the first wins a tie
        lead, (first, second) = matrix[1] - matrix[0], map(printable, names)
        reading = terms.sum(np.append(lead[:-1], 0))
        return _wrapped(f"{second} if {reading} >\0{number(-lead[-1])}, else\0{first}")
    rows = zip(names, map(terms.sum, matrix), *actions.limits, strict=True)
    return [line for row in rows for line in _equation(*row)]


def _equation(name: str, law: str, low: float, high: float) -> list[str]:
    if not (low == -high == -np.inf):
        law = f"clip({law}, {low:g},\0{high:g})"
    return _wrapped(f"{printable(name)} = {law}")


def _wrapped(text: str) -> list[str]:
    """A NUL stands for a space that no line may break at."""
    lines = textwrap.wrap(text, 96, subsequent_indent="    ", break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
