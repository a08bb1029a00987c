"""Lower bounds on a requirement's margin, at a sample and throughout a substep."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import Operations
from distill.plants.expressions import Node, const
from distill.plants.plant import Plant
from distill.plants.requirements import Condition, Window
from distill.verification.linear import SLACK_SHARE
from distill.verification.reach.derivatives import Moving, with_rates
from distill.verification.reach.forms import FORMS, Form, Region, stack
from distill.verification.reach.motion import Motion, parts
from distill.verification.reach.rounding import EPS, of_sum, up
from distill.verification.reach.zonotopes import Zonotopes

_MOST_CASES = 64  # that one clause is taken apart into
_RATES = with_rates(FORMS)
_SECOND_RATES = with_rates(_RATES)


class Junction(NamedTuple):
    """Of margins, by their index: `every` one must be at least zero, or else some one."""

    every: bool
    terms: list["Junction | int"]


class Bound(NamedTuple):
    """On a margin, for P sets. `slopes` and `blame` are those of the term that decides it."""

    low: np.ndarray  # [P]; NaN where the margin may have no value
    term: np.ndarray  # [P]
    slopes: np.ndarray  # [P, N]
    blame: np.ndarray  # [P, J]


@dataclass(frozen=True)
class Check:
    """The safe box or a requirement, as margins with few kinks that are joined by and and or."""

    plant: Plant
    window: Window
    nodes: list[Node]  # none for the safe box, whose margins are linear
    names: list[str]  # of each margin's owner
    junction: Junction

    @classmethod
    def all_of(cls, plant: Plant) -> list["Check"]:
        faces = list(range(int(np.isfinite(plant.safe.bounds).sum())))
        box = cls(
            plant, Window(), [], list(map(plant.safe.clause_name, faces)), Junction(True, [*faces])
        )
        return [box] * bool(faces) + [cls._of(plant, each) for each in plant.requirements]

    @classmethod
    def _of(cls, plant: Plant, each: Condition) -> "Check":
        nodes: list[Node] = []
        terms = [
            _cases([(1.0, clause), (1.0, const(SLACK_SHARE * slack * unit))], nodes, _MOST_CASES)
            for clause, slack, unit in zip(each.clauses, each.slack, each.unit, strict=True)
        ]
        return cls(plant, each.window, nodes, [each.text] * len(nodes), Junction(True, terms))

    def _margins(self, x: Any, u: Any, table: Operations) -> list[Any]:
        if self.nodes:
            values = self.plant.values(x, u, table)
            return [node.compute(values, table) for node in self.nodes]
        faces = self.plant.safe.faces(SLACK_SHARE)
        side, index = np.nonzero(np.isfinite(faces))
        inward = 1.0 - 2 * side
        return [
            table["affine"](
                inward[:, None] * np.eye(self.plant.states)[index], -inward * faces[side, index], x
            )
        ]

    def _over(self, region: Region) -> Form:
        x, u, _ = parts(region.variables(), self.plant.dynamics)
        return _stacked(self._margins(x, u, FORMS), x)

    def at(self, sets: Zonotopes) -> Bound:
        margins = self._over(sets.region)
        return self._decided(margins.range[0], margins, 0.0)

    def between(
        self,
        start: Zonotopes,
        end: Zonotopes,
        motion: Motion,
        shares: tuple[float, float],
        h: float,
        early: bool,
    ) -> Bound:
        """Over those shares of a substep of h seconds. A chord's least value is at an end."""
        tube = motion.tube(start.rough)
        margins = self._over(tube)
        first, last = (_least(margins, sets.region) for sets in (start, end))
        bend = up(
            (np.abs(margins.slopes[..., : self.plant.states]) @ motion.curve[..., None])[..., 0],
            self.plant.states,
        )
        chord = np.minimum(*((1 - share) * first + share * last for share in shares))
        low = np.maximum(chord - bend - EPS * (np.abs(first) + np.abs(last)), margins.bounds[0])
        bound = self._decided(low, margins, bend)
        # `early` on, a set on the edge has no room for any error, but it may be moving inward.
        if len(rows := np.flatnonzero(early & (bound.low < 0))):
            rows = rows[self.at(start[rows]).low >= 0]
        if len(rows):
            low[rows] = np.fmax(low[rows], self._by_rates(start[rows], motion.pick(rows), h))
            return self._decided(low, margins, bend)
        return bound

    def _by_rates(self, start: Zonotopes, motion: Motion, h: float) -> np.ndarray:
        """By Taylor's theorem from the substep's start: to first order, and to second."""
        region, tube = start.region, motion.tube(start.rough)
        over_tube, second = self._rates(tube)
        value, rate = self._over(region), self._first_rates(region)
        add, times, fixed = FORMS["add"], FORMS["mul"], FORMS["const"]

        def ahead(base: Form, *steps: tuple[float, Form]) -> np.ndarray:
            return np.asarray(
                reduce(add, (times(fixed(k), form) for k, form in steps), base).range[0]
            )

        over_tube, second = (_from_start(form, region, motion) for form in (over_tube, second))
        # A parabola lies above the least of its Bernstein coefficients.
        curved = np.minimum(
            ahead(value, (h / 2, rate)), ahead(value, (h, rate), (h / 2, times(fixed(h), second)))
        )
        return np.minimum(value.range[0], np.fmax(ahead(value, (h, over_tube)), curved))

    def _first_rates(self, region: Region) -> Form:
        x, u, w = parts(region.variables(), self.plant.dynamics)
        moving = Moving(x, self.plant.dynamics(x, u, w, FORMS))
        return _stacked([margin.rate for margin in self._margins(moving, _held(u), _RATES)], x)

    def _rates(self, region: Region) -> tuple[Form, Form]:
        """The margins' first and second derivatives in time."""
        f = self.plant.dynamics
        x, u, w = parts(region.variables(), f)
        held, pushed = _held(u), _held(w)
        moving = Moving(x, f(x, u, w, FORMS))
        twice = Moving(moving, f(moving, held, pushed, _RATES))
        rates = [
            m.rate
            for m in self._margins(twice, Moving(held, Moving(held.rate, held.rate)), _SECOND_RATES)
        ]
        return _stacked([r.value for r in rates], x), _stacked([r.rate for r in rates], x)

    def _decided(self, low: np.ndarray, margins: Form, bend: np.ndarray | float) -> Bound:
        assert margins.region is not None
        (_, width, leads), rows = margins.region.lead.shape, np.arange(len(low))
        term = _deciding(self.junction, low)
        slopes, blame = (
            np.broadcast_to(a, (*low.shape, k))[rows, term]
            for a, k in ((margins.slopes, width), (margins.blame, leads))
        )
        blame[:, -1] += np.broadcast_to(bend, low.shape)[rows, term]
        return Bound(np.where(np.isnan(low).any(1), np.nan, low[rows, term]), term, slopes, blame)


def _held(form: Form) -> Moving:
    return Moving(form, FORMS["mul"](FORMS["const"](0), form))


def _stacked(forms: list[Form], beside: Form) -> Form:
    """Even where all of them are constants."""
    return stack([beside[:0], *forms])


def _least(margins: Form, region: Region) -> np.ndarray:
    """Of the margins' linear lower bounds, over another region."""
    assert margins.region is not None
    gap = (region.centre - margins.region.centre)[..., None]
    spread = region.spread(margins.slopes)[0]
    terms = margins.size + (np.abs(margins.slopes) @ np.abs(gap))[..., 0] + spread
    middle = margins.middle + (margins.slopes @ gap)[..., 0]
    return np.asarray(middle - spread - margins.error - of_sum(gap.shape[1]) * terms)


def _from_start(form: Form, start: Region, motion: Motion) -> Form:
    """A form over the tube, as one of the point that the motion started from."""
    n, (_, width) = motion.drift.shape[1], start.centre.shape
    stray = (
        np.abs(motion.drift) / 2
        + motion.margin
        + EPS * (np.abs(start.centre[:, :n]) + np.abs(motion.drift))
    )
    more = up((np.abs(form.slopes[..., :n]) @ stray[..., None])[..., 0], width)
    return replace(form, region=start, error=form.error + more, size=form.size + more)


def _deciding(junction: Junction | int, low: np.ndarray) -> np.ndarray:
    if isinstance(junction, int):
        return np.full(len(low), junction)
    terms = np.stack([_deciding(term, low) for term in junction.terms], 1)
    values = np.take_along_axis(low, terms, 1)
    return terms[np.arange(len(low)), values.argmin(1) if junction.every else values.argmax(1)]


def _cases(terms: list[tuple[float, Node]], nodes: list[Node], most: int) -> Junction | int:
    """Σ k · node ≥ 0, taken apart at its abs, min and max. The margins are added to `nodes`."""
    flat = [pair for k, node in terms for pair in _summands(k, node)]

    def whole() -> int:
        nodes.append(
            Node(
                "add", tuple(node if k == 1 else Node("mul", (const(k), node)) for k, node in flat)
            )
        )
        return len(nodes) - 1

    for index, (k, node) in enumerate(flat):
        options = (
            [(k, node.args[0]), (-k, node.args[0])]
            if node.op == "abs"
            else [(k, arg) for arg in node.args]
        )
        if node.op in ("abs", "min", "max") and len(options) <= most:
            every, others = (node.op == "min") == (k > 0), flat[:index] + flat[index + 1 :]
            cases = [_cases([*others, option], nodes, most // len(options)) for option in options]
            # A set may round a corner with no one side to itself. A blend of them covers that.
            return Junction(every, cases if every else [*cases, whole()])
    return whole()


def _summands(k: float, node: Node) -> list[tuple[float, Node]]:
    """Only signs are taken into k, so that nothing is rounded."""
    if node.op == "add":
        return [pair for arg in node.args for pair in _summands(k, arg)]
    if node.op == "mul" and len(node.args) == 2 and node.args[0] == const(-1):
        return _summands(-k, node.args[1])
    return [(k, node)]
