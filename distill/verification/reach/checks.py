"""Lower bounds on a requirement's margin, at a sample and throughout a substep."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from distill.core.duals import Dual, dual_operations
from distill.loops.closed_loop import ClosedLoop
from distill.loops.structure import Structure
from distill.plants.cases import Cases, Junction
from distill.plants.requirements import Requirement, Schedule
from distill.verification.reach.forms import FORMS, Form, Region, stack
from distill.verification.reach.integrator import StepEnclosure, states_and_held
from distill.verification.reach.rounding import EPS, of_sum, up
from distill.verification.reach.zonotopes import SUBSTEP, Zonotopes

_DUALS = dual_operations(FORMS)
_SECOND_DUALS = dual_operations(_DUALS)


class Bound(NamedTuple):
    """On a margin, for P sets. `slopes` and `sensitivity` are those of the case that decides it."""

    low: np.ndarray  # [P]; NaN where the margin may have no value
    case: np.ndarray  # [P]
    slopes: np.ndarray  # [P, N]
    sensitivity: np.ndarray  # [P, J]


@dataclass(frozen=True)
class Check:
    """The safe box or a requirement, as a proof sees it."""

    loop: ClosedLoop
    requirement: Requirement
    schedule: Schedule
    cases: Cases
    jumpy: np.ndarray  # for each case, whether it jumps when a signal does
    jerky: np.ndarray  # the same, of its rate of change

    @classmethod
    def all_of(cls, loop: ClosedLoop, structure: Structure) -> list["Check"]:
        checks, n = [], loop.plant.states
        for requirement, schedule in loop.plant.checks:
            cases = Cases(loop.plant, requirement)
            reads = (structure.read_by([node], held=True)[:n] for node in cases.nodes)
            jerky = np.array([(read & structure.disturbed).any() for read in reads])
            jumpy = np.array([structure.jumps(node) for node in cases.nodes])
            if cases.nodes:
                checks.append(cls(loop, requirement, schedule, cases, jumpy, jerky))
        return checks

    def name(self, case: int) -> str:
        return self.requirement.clause_name(self.cases.clause_of[case])

    def margins(self, region: Region) -> Form:
        signals = region.unknowns(len(self.loop.signals))
        x, held = states_and_held(region.variables(), signals, self.loop)
        return _stacked(self.cases.margins(x, held, FORMS), x)

    def at(self, sets: Zonotopes) -> Bound:
        margins = self.margins(sets.region)
        low = margins.range[0]
        if (sets.variation or sets.cuts) and (low < 0).any():
            low = np.maximum(low, least(margins, sets, np.where(low < 0, 0, -np.inf)))
        return self.decided(low, margins)

    def between(
        self,
        start: Zonotopes,
        end: Zonotopes,
        step: StepEnclosure,
        shares: tuple[float, float],
        h: float,
        early: bool,
    ) -> Bound:
        """Over those shares of a substep of h seconds. A chord's least value is at an end."""
        margins, n = self.margins(step.tube(start.rough)), self.loop.plant.states
        bend = up((np.abs(margins.slopes[..., :n]) @ step.curve[..., None])[..., 0], n)
        low = margins.bounds[0].copy()
        if (bound := self.decided(low, margins, bend)).low.min() >= 0 and start.variation:
            return bound  # closer bounds on such sets cost much
        first, last = (
            least(margins, sets, np.where(low < 0, bend, -np.inf)) for sets in (start, end)
        )
        chord = np.minimum(*((1 - share) * first + share * last for share in shares))
        low = np.maximum(chord - bend - EPS * (np.abs(first) + np.abs(last)), low)
        bound = self.decided(low, margins, bend)
        # `early` on, a set on the edge has no room for any error, but it may be moving inward.
        if len(rows := np.flatnonzero(early & (bound.low < 0))):
            rows = rows[self.at(start[rows]).low >= 0]
        if len(rows):
            low[rows] = np.fmax(low[rows], self._by_taylor(start[rows], step.pick(rows), h))
            return self.decided(low, margins, bend)
        return bound

    def _by_taylor(self, start: Zonotopes, step: StepEnclosure, h: float) -> np.ndarray:
        """By Taylor's theorem from the substep's start: to first order, and to second."""
        region = start.region
        value, rate = self.margins(region), self._derivatives(region)[0]
        first, second = (
            _from_start(form, region, step) for form in self._derivatives(step.tube(start.rough))
        )
        add, times, fixed = FORMS["add"], FORMS["mul"], FORMS["const"]

        def ahead(*terms: tuple[float, Form]) -> np.ndarray:
            total = reduce(add, (times(fixed(k), form) for k, form in terms), value)
            return np.asarray(total.range[0])

        # A parabola lies above the least of its Bernstein coefficients.
        curved = np.minimum(
            ahead((h / 2, rate)), ahead((h, rate), (h / 2, times(fixed(h), second)))
        )
        straight = np.where(self.jumpy, np.nan, ahead((h, first)))
        curved = np.where(np.isnan(straight) | self.jerky, np.nan, curved)
        return np.minimum(value.range[0], np.fmax(straight, curved))

    def _derivatives(self, region: Region) -> tuple[Form, Form]:
        """The margins' first and second in time, unless they are `jumpy` or `jerky`."""
        loop, signals = self.loop, region.unknowns(len(self.loop.signals))
        x, u = states_and_held(region.variables(), signals, loop)
        moving, held = Dual(x, loop.equations(x, u, signals, FORMS)), _held(u)
        twice = Dual(moving, loop.equations(moving, held, _held(signals), _DUALS))
        margins = self.cases.margins(twice, Dual(held, _held(held.derivative)), _SECOND_DUALS)
        rates = [margin.derivative for margin in margins]
        return _stacked([r.value for r in rates], x), _stacked([r.derivative for r in rates], x)

    def decided(self, low: np.ndarray, margins: Form, bend: np.ndarray | float = 0.0) -> Bound:
        """From a bound [P, C] on each of the cases' `margins`."""
        assert margins.region is not None
        (_, width, columns), rows = margins.region.lead.shape, np.arange(len(low))
        case = _deciding(self.cases.junction, low)
        slopes, sensitivity = (
            np.broadcast_to(values, (*low.shape, size))[rows, case]
            for values, size in ((margins.slopes, width), (margins.sensitivity, columns))
        )
        sensitivity[:, SUBSTEP] += np.broadcast_to(bend, low.shape)[rows, case]
        return Bound(
            np.where(np.isnan(low).any(1), np.nan, low[rows, case]), case, slopes, sensitivity
        )


def _held(form: Form) -> Dual:
    return Dual(form, FORMS["mul"](FORMS["const"](0), form))


def _stacked(forms: list[Form], beside: Form) -> Form:
    """Even where all of them are constants."""
    return stack([beside[:0], *forms])


def least(margins: Form, sets: Zonotopes, wanted: np.ndarray) -> np.ndarray:
    """Of the margins' linear lower bounds [P, k], over some sets within their region. No work goes
    into raising one above what is `wanted` [P, k]."""
    assert margins.region is not None
    gap = (sets.centre - margins.region.centre)[..., None]
    terms = margins.size + (np.abs(margins.slopes) @ np.abs(gap))[..., 0]
    middle = margins.middle + (margins.slopes @ gap)[..., 0]
    spread = sets.most(-margins.slopes, middle - margins.error - wanted - 1e-9 * terms)
    rounding = of_sum(gap.shape[1]) * (terms + np.abs(spread))
    return np.asarray(middle - spread - margins.error - rounding)


def _from_start(form: Form, start: Region, step: StepEnclosure) -> Form:
    """A form over the tube, as one of the point that the substep started from."""
    n, width = step.drift.shape[1], start.centre.shape[1]
    rounding = EPS * (np.abs(start.centre[:, :n]) + np.abs(step.drift))
    stray = np.abs(step.drift) / 2 + step.margin + rounding
    more = up((np.abs(form.slopes[..., :n]) @ stray[..., None])[..., 0], width)
    return replace(form, region=start, error=form.error + more, size=form.size + more)


def _deciding(junction: Junction | int, low: np.ndarray) -> np.ndarray:
    if isinstance(junction, int):
        return np.full(len(low), junction)
    if len(junction.necessary()) == low.shape[1]:
        return np.asarray(low.argmin(1))
    terms = np.stack([_deciding(term, low) for term in junction.terms], 1)
    values = np.take_along_axis(low, terms, 1)
    return terms[np.arange(len(low)), values.argmin(1) if junction.every else values.argmax(1)]
