"""One step of a rollout with its running figures, over any table of operations."""

import math
from functools import reduce
from typing import Any, Literal, NamedTuple

from distill.core.operations import Operations
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import Condition

_RAMP = 0.1  # of the horizon
_Moment = Literal["new action", "substep", "sample"]  # `by` is looked at only at the last


class Figures(NamedTuple):
    """The first three are those of `Outcome`, for the safe box alone."""

    cost: Any
    margin: Any
    length: Any
    lasted: Any  # the steps up to and with the first that broke anything
    clock: Any  # in substeps
    clauses: list[Any]  # the least margin of each, or for `by` the best of all together

    def results(self, plant: Plant) -> list[Any]:
        return [*self[:3], *([self.lasted, *self.clauses] if plant.requirements else [])]


def clause_owners(plant: Plant) -> list[Condition]:
    """The requirement behind each of `Figures.clauses`."""
    return [r for r in plant.requirements for _ in range(1 if r.window.some else len(r.clauses))]


class ClosedLoop:
    """A margin counts for more early on, as (ramp / time)² times itself. That keeps its sign,
    and lets a search ask for room even of a start that lies on an edge."""

    def __init__(
        self, plant: Plant, law: Law, gain: Any, table: Operations, largest: float
    ) -> None:
        self._plant, self._law, self._gain, self._table = plant, law, gain, table
        self._largest, self._substeps = table["const"](largest), plant.stepping.substeps
        self._zero, self._one, self._worst = map(table["const"], (0, 1, -largest))
        self._ramp = _RAMP * plant.interface.horizon * self._substeps

    def start(self, state: Any) -> tuple[Any, Figures]:
        """The first outputs, and the figures before any step."""
        plant, zero = self._plant, self._zero
        outputs = self._law.outputs(plant.observe(state, self._table), self._table)
        clauses = [self._worst if r.window.some else self._largest for r in clause_owners(plant)]
        action = plant.act(outputs, self._gain, self._table)
        clauses = self._watched(clauses, state, action, zero, "substep")
        clauses = self._watched(clauses, state, action, zero, "sample")
        return outputs, Figures(zero, self._largest, zero, zero, zero, clauses)

    def step(self, state: Any, outputs: Any, noise: Any, old: Figures) -> tuple[Any, Any, Figures]:
        plant, table, zero = self._plant, self._table, self._zero
        add, if_ge, action = table["add"], table["if_ge"], plant.act(outputs, self._gain, table)

        def substep(x: Any, margin: Any, clock: Any, *clauses: Any) -> tuple[Any, ...]:
            x = plant.stepping.substep(x, action, noise, table)
            room = plant.safe.margin(x, table)
            if plant.timed:
                clock = add(clock, self._one)
                room = self._weighted(room, clock) if plant.safe.bounded.any() else room
            watched = self._watched(clauses, x, action, clock, "substep")
            return x, table["lesser"](room, margin), clock, *watched

        clauses = self._watched(old.clauses, state, action, old.clock, "new action")
        carried = state, old.margin, old.clock, *clauses
        state, margin, clock, *clauses = table["repeat"](self._substeps, substep, carried)
        clauses = self._watched(clauses, state, action, clock, "sample")
        outputs = self._law.outputs(plant.observe(state, table), table)
        # 0 · inf is NaN, so the first output stops being finite as soon as an observation does.
        probes = table["entries"](outputs)[:1]
        probes += table["entries"](state) if plant.observations else []
        margin = if_ge(self._largest, table["abs"](reduce(add, probes)), margin, self._worst)

        def counted(total: Any, more: Any, unless_below_zero: Any) -> Any:
            return if_ge(unless_below_zero, zero, add(total, more), total)

        cost = counted(old.cost, plant.step_cost(state, action, table), old.margin)
        length = counted(old.length, self._one, old.margin)
        lasted = counted(old.lasted, self._one, self._least(old)) if clauses else old.lasted
        return state, outputs, Figures(cost, margin, length, lasted, clock, clauses)

    def _least(self, figures: Figures) -> Any:
        """Of the margins that are settled."""
        table, least = self._table, figures.margin
        for owner, margin in zip(clause_owners(self._plant), figures.clauses, strict=True):
            if owner.window.some:
                due = table["const"](max(owner.window.last * self._substeps, 1))
                margin = table["if_ge"](figures.clock, due, margin, self._largest)
            least = table["lesser"](margin, least)
        return least

    def _weighted(self, margin: Any, clock: Any) -> Any:
        table = self._table
        early = table["mul"](
            table["const"](self._ramp), table["inv"](table["add"](clock, table["const"](1e-6)))
        )
        return table["mul"](margin, table["greater"](table["mul"](early, early), self._one))

    def _watched(
        self, known: Any, state: Any, action: Any, clock: Any, moment: _Moment
    ) -> list[Any]:
        plant, table, known, index = self._plant, self._table, list(known), 0
        if_ge, const = table["if_ge"], table["const"]
        values = plant.values(state, action, table) if known else None
        for requirement in plant.requirements:
            window = requirement.window
            first, last = _ticks(window.first * self._substeps, window.last * self._substeps)
            applies = window.some == (moment == "sample")
            if moment == "new action":
                applies = window.acting
            elif window.acting and not plant.continuous:
                applies = False
            if not applies:
                index += 1 if window.some else len(requirement.clauses)
                continue
            margins = requirement.clause_margins(values, table)
            for margin in [reduce(table["min"], margins)] if window.some else margins:
                margin = if_ge(margin, self._worst, margin, self._worst)  # for NaN
                if window.some:
                    new = table["greater"](margin, known[index])
                else:
                    margin = margin if first else self._weighted(margin, clock)
                    new = table["lesser"](margin, known[index])
                new = if_ge(clock, const(first), new, known[index]) if first else new
                new = if_ge(const(last), clock, new, known[index]) if last < math.inf else new
                known[index], index = new, index + 1
        return known


def _ticks(first: float, last: float) -> tuple[float, float]:
    """The substeps within a window, or the nearest where there is none."""
    low, high = math.ceil(first - 1e-6), last if last == math.inf else math.floor(last + 1e-6)
    return (low, high) if low <= high else (round(first), round(first))
