"""One step of a rollout with its running figures, over any table of operations."""

import math
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from distill.core.operations import Operations
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant
from distill.plants.requirements import Requirement, Schedule

# A rollout for its `cost` meets the random signals of episodes. One for its `margins` meets the
# signals of scenarios, has a margin for each face of the safe box, and gives its last state.
Purpose = Literal["cost", "margins"]
_Moment = Literal["opening", "substep", "sample"]
RAMP = 0.1  # of the horizon
_AMPLE = 0.8  # a margin, which is all the slack that a search may ask for


class Figures(NamedTuple):
    """Those of `Outcome`, as they run."""

    cost: Any
    box: Any  # the least margin to the safe box, or the worst there is once a state is not finite
    length: Any
    lasted: Any
    clock: Any  # in substeps
    clauses: list[Any]  # the least margin of each, or for `by` the best of all together


def watched_clauses(plant: Plant, purpose: Purpose) -> list[tuple[Requirement, Schedule]]:
    """The check behind each of `Figures.clauses`."""
    checks = plant.checks if purpose == "margins" else plant.checks[1:]
    return [
        (each, schedule)
        for each, schedule in checks
        for _ in range(1 if schedule.some else len(each.clauses))
    ]


class Rollout:
    """For its `margins`, a margin counts for more early on, as (ramp / time)² times itself. That
    keeps its sign, and lets a search ask for slack even of a start that lies on an edge. A face of
    the safe box that is far from every start is not weighted."""

    def __init__(
        self, loop: ClosedLoop, purpose: Purpose, table: Operations, largest: float
    ) -> None:
        self._loop, self._plant, self._purpose, self._table = loop, loop.plant, purpose, table
        self._zero, self._one, self._best, self._worst = map(
            table["const"], (0, 1, largest, -largest)
        )
        self._substeps = loop.plant.stepping.substeps
        self._watched = watched_clauses(loop.plant, purpose)
        self._checks = list(dict.fromkeys(self._watched))

    def start(self, state: Any, signals: Any) -> tuple[Any, Figures]:
        """A start that meets a condition on the states leaves no margin that a law could widen."""
        loop, table, zero = self._loop, self._table, self._zero
        state = loop.begin(state, signals, table)
        held = loop.held(state, loop.sample(state, signals, table).inputs, signals, table)
        values = self._plant.values(loop.split(state, table)[0], held, table)
        clauses = []
        for each, schedule in self._checks:
            if each.window.acting or not schedule.opens(0):
                clauses += [self._best] * len(each.clauses)
            elif schedule.some:
                clauses += self._margins(each, values)
            else:
                margins = self._margins(each, values)
                clauses += [table["if_ge"](m, zero, self._best, m) for m in margins]
        return state, Figures(zero, self._best, zero, zero, zero, clauses)

    def step(self, state: Any, signals: Any, old: Figures) -> tuple[Any, Figures]:
        loop, plant, table = self._loop, self._plant, self._table
        add, if_ge = table["add"], table["if_ge"]
        (inputs, memory), x = loop.sample(state, signals, table), loop.split(state, table)[0]
        held, disturbance = (
            loop.held(state, inputs, signals, table),
            loop.disturbance(signals, table),
        )

        def substep(x: Any, box: Any, clock: Any, *clauses: Any) -> tuple[Any, ...]:
            x = plant.stepping.substep(x, held, disturbance, table)
            if self._purpose == "cost":
                box = table["lesser"](plant.safe.margin(x, table), box)
            clock = add(clock, self._one) if clauses else clock
            return x, box, clock, *self._watch(clauses, x, held, clock, "substep")

        clauses = self._watch(old.clauses, x, held, old.clock, "opening")
        carried = x, old.box, old.clock, *clauses
        x, box, clock, *clauses = table["repeat"](self._substeps, substep, carried)
        clauses = self._watch(clauses, x, held, clock, "sample")
        state = loop.with_parts(state, x, memory, table)

        def counted(total: Any, more: Any, unless_below_zero: Any) -> Any:
            # Choosing zero is a mask, which is cheaper than a choice between two sums.
            return add(total, if_ge(unless_below_zero, self._zero, more, self._zero))

        # A sum stops being finite when one of its terms does. The cost stands for what it reads.
        cost, terms = old.cost, table["entries"](x)
        if self._purpose == "cost":
            now, read = (
                plant.step_cost(x, held, table),
                plant.dynamics.definitions.reads(plant.cost),
            )
            cost = counted(cost, now, old.box)
            terms = [now, *(term for index, term in enumerate(terms) if index not in read)]
        for vector in [*loop.must_be_finite(state, signals, table), *[memory] * loop.begins]:
            terms += table["entries"](vector)
        box = if_ge(self._best, table["abs"](reduce(add, terms)), box, self._worst)
        length = counted(old.length, self._one, old.box)
        lasted = counted(old.lasted, self._one, self._least(old)) if clauses else old.lasted
        figures = Figures(cost, box, length, lasted, clock, clauses)
        return state, figures

    def results(self, state: Any, figures: Figures) -> list[Any]:
        """The rows that a kernel gives."""
        rows = [*figures[:3], *([figures.lasted, *figures.clauses] if figures.clauses else [])]
        return rows + (self._table["entries"](state) if self._purpose == "margins" else [])

    def _least(self, figures: Figures) -> Any:
        """Of the margins that are settled."""
        table, least = self._table, figures.box
        for (_, schedule), margin in zip(self._watched, figures.clauses, strict=True):
            if schedule.some:
                due = table["const"](schedule.periods * self._substeps)
                margin = table["if_ge"](figures.clock, due, margin, self._best)
            least = table["lesser"](margin, least)
        return least

    def _margins(self, each: Requirement, values: Any) -> list[Any]:
        """Its entries of `Figures.clauses`. NaN counts as worst."""
        table, margins = self._table, each.clause_margins(values, self._table)
        if each is self._plant.safe:  # `Figures.box` sees to states that are NaN
            return margins
        margins = [reduce(table["min"], margins)] if each.window.some else margins
        return [table["if_ge"](margin, self._worst, margin, self._worst) for margin in margins]

    def _watch(self, known: Any, x: Any, held: Any, clock: Any, moment: _Moment) -> list[Any]:
        table, known = self._table, list(known)
        if_ge, const, values = table["if_ge"], table["const"], self._plant.values(x, held, table)
        for each, schedule in self._checks:
            if moment == "opening":  # `start` has seen to those that read no action
                span = schedule.openings if each.window.acting else None
            else:
                span = schedule.held if schedule.dense == (moment == "substep") else None
            if span is None or span[0] > span[1]:
                continue
            first, last = _ticks(span[0] * self._substeps, span[1] * self._substeps)
            margins = self._margins(each, values)
            if self._purpose == "margins" and not (first or schedule.some):
                margins = self._weighted(each, margins, clock)
            for index, margin in enumerate(margins, self._watched.index((each, schedule))):
                new = table["greater" if schedule.some else "lesser"](margin, known[index])
                new = if_ge(clock, const(first), new, known[index]) if first else new
                new = if_ge(const(last), clock, new, known[index]) if last < math.inf else new
                known[index] = new
        return known

    def _weighted(self, each: Requirement, margins: list[Any], clock: Any) -> list[Any]:
        plant, table = self._plant, self._table
        ramp = table["const"](RAMP * plant.interface.horizon * self._substeps)
        early = table["mul"](ramp, table["inv"](table["greater"](clock, self._one)))
        weight = table["greater"](table["mul"](early, early), self._one)
        room = plant.safe.margins(plant.initial).min(0) if each is plant.safe else 0
        near = np.broadcast_to(room < _AMPLE, len(margins))
        return [
            table["mul"](m, weight) if is_near else m
            for m, is_near in zip(margins, near, strict=True)
        ]


def _ticks(first: float, last: float) -> tuple[float, float]:
    """The substeps within a span, or the nearest where there is none."""
    low, high = math.ceil(first - 1e-6), last if last == math.inf else math.floor(last + 1e-6)
    return (low, high) if low <= high else (round(first), round(first))
