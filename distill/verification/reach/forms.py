"""Affine arithmetic for a batch of P regions: the table of operations that encloses any formula.

After de Figueiredo and Stolfi, "Affine arithmetic: concepts and applications" (2004). Each form
also carries plain interval bounds, which stay exact where no operation rounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import Extra, Operations
from distill.laws.arithmetic import RoundedMap
from distill.verification.reach.curves import CURVES, Curve, power
from distill.verification.reach.cuts import Cuts
from distill.verification.reach.rounding import (
    EPS,
    TINY,
    hull,
    interval_sum,
    length,
    of_sum,
    summed,
    up,
    widened,
)


class Constants(NamedTuple):
    """Some `rows` of a region that never change. Each is within `radius` [P, c] of its centre."""

    rows: slice
    radius: np.ndarray

    def pick(self, sets: np.ndarray) -> "Constants":
        return Constants(self.rows, self.radius[sets])


@dataclass(frozen=True, eq=False)
class Region:
    """The points centre + lead ξ + rest η + ball ζ + δ that lie within `bounds`, where
    |ξ|∞, |η|∞ and |ζ|₂ are at most 1, and |δ| ≤ box.

    The J `lead` generators are those that a finer proof would shrink.

    A form over it has a slope in each entry of δz = z − centre. Given `constants`, it has one in
    each of the products δp₁ δz, δp₂ δz, … too, in blocks of N after those.
    """

    centre: np.ndarray  # [P, N]
    lead: np.ndarray  # [P, N, J]
    rest: np.ndarray  # [P, N, G]
    ball: np.ndarray  # [P, N, B]
    box: np.ndarray  # [P, N]
    bounds: np.ndarray  # [2, P, N]
    constants: Constants | None = None
    round_leads: int = 0  # so many of the first entries of ξ lie within the unit ball
    cuts: Cuts | None = None  # on the first entries of ξ, of which none is round

    @cached_property
    def _factors(self) -> np.ndarray:
        """The most [P, 1 + c] that δz is multiplied by in each block."""
        ones = np.ones((len(self.centre), 1))
        return ones if self.constants is None else np.hstack([ones, self.constants.radius])

    @property
    def width(self) -> int:
        """How many slopes a form has."""
        return int(self.centre.shape[1] * self._factors.shape[1])

    @property
    def reach(self) -> np.ndarray:
        """The most [P, width] that each slope is multiplied by."""
        if self.constants is None:
            return self.radius
        return up(self._factors[..., None] * self.radius[:, None]).reshape(-1, self.width)

    @cached_property
    def _terms(self) -> int:
        return sum(self.lead.shape[1:]) + self.rest.shape[2] + self.ball.shape[2]

    @cached_property
    def radius(self) -> np.ndarray:
        total = summed(np.abs(self.lead), self.round_leads) + self.box
        if self.rest.size or self.ball.size:
            total += np.abs(self.rest).sum(2) + length(self.ball)
        return up(total, self._terms)

    @cached_property
    def _box_and_rounding(self) -> np.ndarray:
        return (self.box + of_sum(self._terms * (1 + self.round_leads)) * self.radius)[..., None]

    def spread(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most [P, k] that slopes · (z − centre) can be, and each lead's part [P, k, J]."""
        (sets, count, width), size = slopes.shape, self.centre.shape[1]
        if width > size:
            blocks, factors = width // size, self._factors[:, None]
            totals, parts = self.spread(slopes.reshape(sets, count * blocks, size))
            totals = totals.reshape(len(totals), count, blocks) * factors
            parts = parts.reshape(*totals.shape, parts.shape[2])
            return up(totals.sum(2), blocks), (factors[..., None, :] @ parts)[:, :, 0]
        parts = np.abs(slopes @ self.lead)
        total = summed(parts, self.round_leads) + (np.abs(slopes) @ self._box_and_rounding)[..., 0]
        if self.rest.size:
            total += np.abs(slopes @ self.rest).sum(2)
        if self.ball.size:
            total += length(slopes @ self.ball)
        return up(total, self._terms), parts

    @cached_property
    def hull(self) -> np.ndarray:
        """A box [2, P, N] around it."""
        reach = up(self.radius) + of_sum(0) * np.abs(self.centre)
        low, high = self.bounds
        return np.array(
            [np.maximum(self.centre - reach, low), np.minimum(self.centre + reach, high)]
        )

    def variables(self) -> "Form":
        centre, identity = self.centre, np.eye(self.centre.shape[1], self.width)[None]
        return Form(
            self, identity, centre, 0 * centre, np.abs(centre) + self.radius, self.hull, _NONE
        )

    def unknowns(self, count: int) -> "Form":
        """So many numbers within ±1, of which nothing else is known."""
        ones = np.ones((len(self.centre), count))
        slopes = np.zeros((1, count, self.width))
        return Form(self, slopes, 0 * ones, ones, ones, np.array([-ones, ones]), _NONE)

    def __getitem__(self, rows: np.ndarray) -> "Region":
        parts = self.centre, self.lead, self.rest, self.ball, self.box
        constants = self.constants and self.constants.pick(rows)
        rest = self.bounds[:, rows], constants, self.round_leads, self.cuts and self.cuts[rows]
        return Region(*(part[rows] for part in parts), *rest)  # type: ignore[call-arg]

    def cut_off(self, slopes: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """How much [P, k] less than its `spread` the most of slopes · (z − centre) is, within the
        cuts. That is sought only as far as it is `needed` [P, k]."""
        if self.cuts is None or not (needed > 0).any():
            return np.zeros(needed.shape)
        size, leads = self.centre.shape[1], self.cuts.rows.shape[2]
        linear = slopes[..., :size]
        rounding = 2 * of_sum(size) * (np.abs(linear) @ self.radius[..., None])[..., 0]
        needed = np.where(needed > 0, needed + 2 * rounding, 0)
        return (self.cuts.gains(linear @ self.lead[..., :leads], needed) - rounding).clip(min=0)


_NONE = np.zeros((1, 1, 1))
_DEEP = 0.1  # a chord's slope, below which it says less than the limits do


@dataclass(eq=False)
class Form:
    """k numbers. At any z of the region, each is within `error` of middle + slopes · (z − centre).

    An axis of length 1 stands for all. NaN means that a number may have no value.
    """

    region: Region | None  # None for a constant
    slopes: np.ndarray  # [P, k, width]
    middle: np.ndarray  # [P, k]
    error: np.ndarray  # [P, k]
    size: np.ndarray  # [P, k], at least the sum of its terms' magnitudes, which rounding goes by
    bounds: np.ndarray  # [2, P, k], by plain intervals
    sensitivity: np.ndarray  # [P, k, J]: the part of the error that is due to each lead generator

    def __getitem__(self, rows: slice | list[int]) -> "Form":
        sensitivity = self.sensitivity if self.sensitivity is _NONE else self.sensitivity[:, rows]
        columns = (a[:, rows] for a in (self.slopes, self.middle, self.error, self.size))
        return Form(self.region, *columns, self.bounds[..., rows], sensitivity)  # type: ignore[call-arg]

    @cached_property
    def _reach(self) -> tuple[np.ndarray, np.ndarray]:
        if self.region is None:
            return self.bounds, _NONE
        spread, parts = self.region.spread(self.slopes)
        radius = spread + self.error + EPS * self.size
        low, high = self.middle - radius, self.middle + radius
        self.bounds = np.array([np.maximum(low, self.bounds[0]), np.minimum(high, self.bounds[1])])
        return self.bounds, parts / (parts.sum(2, keepdims=True) + TINY)

    @property
    def range(self) -> np.ndarray:
        """The tightest bounds [2, P, k] known."""
        return self._reach[0]

    def range_beside(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Its `range`: within those limits, or else as narrow as its region's cuts make it."""
        if self.region is None or self.region.cuts is None:
            return self.range
        ends = self.range_toward(low, high)
        if not (beyond := (ends[0] < low) | (ends[1] > high)).any():
            return ends
        wanted = np.where(beyond, np.inf, -np.inf)
        return np.where(beyond, self.range_toward(wanted, -wanted), ends)

    def range_toward(self, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
        """Its `range`, which its region's cuts narrow where that is not within those limits."""
        ends, region = self.range, self.region
        if region is None or region.cuts is None:
            return ends
        radius = up(region.spread(self.slopes)[0] + self.error + EPS * self.size)
        least, most = self.middle - radius, self.middle + radius
        needed = np.hstack(
            [np.where(ends[0] < low, low - least, 0), np.where(ends[1] > high, most - high, 0)]
        )
        slopes = np.concatenate([-self.slopes, self.slopes], 1)
        below, above = np.split(region.cut_off(slopes, needed) * (1 - EPS), 2, axis=1)
        return np.array([np.maximum(ends[0], least + below), np.minimum(ends[1], most - above)])

    @property
    def shares(self) -> np.ndarray:
        """How its spread divides [P, k, J] among the lead generators."""
        return self._reach[1]


def constant(value: float | np.ndarray) -> Form:
    middle = np.array(value, float).reshape(1, -1)
    return Form(None, _NONE, middle, 0 * middle, np.abs(middle), np.array([middle, middle]), _NONE)


def _near(
    terms: Sequence[tuple[Any, Form]],
    bounds: np.ndarray,
    offset: Any = 0.0,
    width: Any = 0.0,
    shares: np.ndarray | None = None,
) -> Form:
    """A number within `width` of offset + Σ factor · form. Every operation is rounded here."""
    middle, error, size = offset, width, abs(offset) + width
    slopes, sensitivity, region = (
        _NONE,
        _NONE if shares is None else width[..., None] * shares,
        None,
    )
    for factor, form in terms:
        weight, each = abs(factor), np.asarray(factor)[..., None]
        middle, error = middle + factor * form.middle, error + weight * form.error
        size, region = size + weight * form.size, region or form.region
        if form.region:
            slopes = each * form.slopes if slopes is _NONE else slopes + each * form.slopes
        if form.sensitivity is not _NONE:
            sensitivity = sensitivity + np.abs(each) * form.sensitivity
    return Form(region, slopes, middle, error + EPS * size + TINY, size, bounds, sensitivity)


def _add(a: Form, b: Form) -> Form:
    return _near([(1.0, a), (1.0, b)], interval_sum(a.bounds, b.bounds))


def _multiply(a: Form, b: Form) -> Form:
    """a b = α b + β a − α β + (a − α)(b − β), for the middles α and β of their ranges."""
    if a is b:
        return _curve(power(2.0), a)
    for fixed, other in ((a, b), (b, a)):
        if _is_exact(fixed):
            k = fixed.middle
            exact = (other.bounds == 0) | (k == 0) | (np.abs(k) == 1)
            return _near([(k, other)], hull(k * other.bounds, exact))
    (alpha, ra), (beta, rb) = middle_and_radius(a.range), middle_and_radius(b.range)
    left, right = a.range[[0, 0, 1, 1]], b.range[[0, 1, 0, 1]]
    bounds = hull(left * right, exact=(left == 0) | (right == 0))
    terms, error = [(beta, a), (alpha, b)], ra * rb
    if a.region and b.region and a.region.constants:
        kept, rest = _bilinear_part(_Deviation.of(a, alpha, ra), _Deviation.of(b, beta, rb))
        terms.append((np.where(rest < error, 1.0, 0.0), kept))
        error = np.where(rest < error, rest, error)
    return _near(terms, bounds, -alpha * beta, error, (a.shares + b.shares) / 2)


class _Deviation(NamedTuple):
    """A form less some number, as the sum of its linear parts in the constants and in the other
    entries, and a rest. The last three fields [P, k] are bounds."""

    form: Form
    by_constants: np.ndarray  # [P, k, c]
    by_others: np.ndarray  # [P, k, N]
    of_constants: np.ndarray
    of_rest: np.ndarray
    of_others_and_rest: np.ndarray

    @classmethod
    def of(cls, form: Form, number: np.ndarray, radius: np.ndarray) -> "_Deviation":
        """The form is within `radius` of that number."""
        region = form.region
        assert region and region.constants
        (rows, widths), size = region.constants, region.centre.shape[1]
        by_constants, apart = form.slopes[..., rows], form.slopes.copy()
        apart[..., rows] = 0
        of_constants = up((np.abs(by_constants) @ widths[..., None])[..., 0], widths.shape[1])
        sets, count, width = apart.shape
        blocks = region.spread(apart.reshape(sets, count * width // size, size))[0]
        blocks = blocks.reshape(len(blocks), count, width // size)
        products = (blocks[..., 1:] @ widths[..., None])[..., 0]
        rest = up(products + form.error + np.abs(form.middle - number) + EPS * form.size, width)
        both = up(np.minimum(blocks[..., 0] + rest, radius + of_constants))
        return cls(form, by_constants, apart[..., :size], of_constants, rest, both)


def _bilinear_part(a: _Deviation, b: _Deviation) -> tuple[Form, np.ndarray]:
    """The terms δpⱼ δz of their product, and a bound on all its others."""
    size = a.by_others.shape[2]
    products = a.by_constants[..., None] * b.form.slopes[..., None, :size]
    products = products + b.by_constants[..., None] * a.by_others[..., None, :]
    slopes = np.concatenate([np.zeros_like(products[..., :1, :]), products], 2)
    sizes = a.of_constants * b.form.size + b.of_constants * a.form.size
    rest = a.of_constants * b.of_rest + b.of_constants * a.of_rest
    flat = slopes.reshape(*slopes.shape[:2], a.form.slopes.shape[2])
    kept = Form(a.form.region, flat, 0 * sizes, 0 * sizes, sizes, _NONE, _NONE)
    return kept, up(rest + a.of_others_and_rest * b.of_others_and_rest)


def _is_exact(form: Form) -> bool:
    return form.region is None and not form.error.any()


def middle_and_radius(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    middle = (bounds[0] + bounds[1]) / 2
    return middle, up(np.maximum(bounds[1] - middle, middle - bounds[0]))


def _curve(curve: Curve, a: Form) -> Form:
    band = curve.band(a.range)
    return _near([(band.slope, a)], band.image, band.offset, band.width, a.shares)


def _power(base: Form, exponent: Form) -> Form:
    if _is_exact(exponent):
        return _curve(power(exponent.middle.item()), base)
    return _curve(CURVES["exp"], _multiply(exponent, _curve(CURVES["log"], base)))


def _negative(a: Form) -> Form:
    return Form(a.region, -a.slopes, -a.middle, a.error, a.size, -a.bounds[::-1], a.sensitivity)


def _maximum(a: Form, b: Form) -> Form:
    """With d = a − b, it is λ a + (1 − λ) b plus between 0 and max(−λ d, (1 − λ) d)."""
    gap = _add(a, _negative(b))
    low, high = gap.range
    share = np.where(low >= 0, 1.0, np.where(high <= 0, 0.0, high / (high - low)))
    half = up(np.maximum(-share * low, (1 - share) * high).clip(min=0)) / 2
    return _near([(share, a), (1 - share, b)], np.maximum(a.range, b.range), half, half, gap.shares)


def _minimum(a: Form, b: Form) -> Form:
    return _negative(_maximum(_negative(a), _negative(b)))


def _absolute(a: Form) -> Form:
    result = _maximum(a, _negative(a))
    result.bounds = result.bounds.clip(min=0)
    return result


def _angle(y: Form, x: Form) -> Form:
    """By the half plane that the region lies in. Across the cut, it is any angle."""
    right, above, below = x.range[0] > 0, y.range[0] > 0, y.range[1] < 0
    over, under = (
        _curve(CURVES["atan"], _multiply(a, _curve(CURVES["inv"], b))) for a, b in ((y, x), (x, y))
    )
    quarter = np.where(above, math.pi / 2, -math.pi / 2)
    whole = np.array([-math.pi - 1e-9, math.pi + 1e-9])[:, None, None] + 0 * (x.range + y.range)
    turned = _near([(-1.0, under)], whole, quarter)
    anything = _near([(0.0, x), (0.0, y)], whole, width=whole[1], shares=(x.shares + y.shares) / 2)
    return _where(right, over, _where(above | below, turned, anything))


def _where(chosen: np.ndarray, a: Form, b: Form) -> Form:
    flat = (
        np.where(chosen, getattr(a, key), getattr(b, key))
        for key in ("middle", "error", "size", "bounds")
    )
    slopes, sensitivity = (
        np.where(chosen[..., None], getattr(a, key), getattr(b, key))
        for key in ("slopes", "sensitivity")
    )
    return Form(a.region or b.region, slopes, *flat, sensitivity)  # type: ignore[call-arg]


def stack(forms: Sequence[Form]) -> Form:
    """One after another."""
    region = next(form.region for form in forms if form.region)
    if len(filled := [form for form in forms if form.middle.size]) == 1 and filled[0].region:
        return filled[0]
    (count, _, leads), sizes = region.lead.shape, [form.middle.shape[1] for form in forms]

    def joined(
        key: str, front: tuple[int, ...] = (count,), back: tuple[int, ...] = ()
    ) -> np.ndarray:
        parts = (
            np.broadcast_to(getattr(f, key), (*front, k, *back))
            for f, k in zip(forms, sizes, strict=True)
        )
        return np.concatenate(list(parts), len(front))

    slopes = joined("slopes", (max(len(form.slopes) for form in forms),), (region.width,))
    sensitivity = (
        _NONE
        if all(form.sensitivity is _NONE for form in forms)
        else joined("sensitivity", back=(leads,))
    )
    return Form(
        region,
        slopes,
        joined("middle"),
        joined("error"),
        joined("size"),
        joined("bounds", (2, count)),
        sensitivity,
    )


def _affine(weights: np.ndarray, bias: np.ndarray, v: Form, extra: Extra = ()) -> Form:
    assert v.region is not None
    (count, _, leads), sizes = v.region.lead.shape, np.abs(weights)
    middle, error = v.middle @ weights.T + bias, v.error @ sizes.T
    size, bounds = v.size @ sizes.T + np.abs(bias), _affine_bounds(weights, bias, v.bounds)
    slopes = weights @ v.slopes
    sensitivity = _NONE if v.sensitivity is _NONE else sizes @ v.sensitivity
    if extra:
        slopes = slopes + np.zeros((count, 1, v.region.width))
        sensitivity = sensitivity + np.zeros((count, len(bias), leads))
    for rows, form in extra:
        rows = np.atleast_1d(rows)
        totals = slopes, middle, error, size, sensitivity
        terms = form.slopes, form.middle, form.error, form.size, form.sensitivity
        for total, term in zip(totals, terms, strict=True):
            total[:, rows] += term
        bounds[..., rows] = interval_sum(bounds[..., rows], form.bounds)
    error = error + of_sum(weights.shape[1]) * size + TINY
    return Form(v.region, slopes, middle, error, size, bounds, sensitivity)


def _affine_bounds(weights: np.ndarray, bias: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """An end is exact where all of its terms are zero, or its row adds two entries that fit."""
    signed = np.concatenate([np.maximum(weights, 0), np.minimum(weights, 0)], 1).T
    ends, sizes = np.concatenate([bounds, bounds[::-1]], 2), np.abs(signed)
    totals = ends @ signed + bias
    rounding = of_sum(2 * len(signed)) * (np.abs(ends) @ sizes + np.abs(bias)) + TINY
    rounding *= np.sign(np.sign(np.abs(ends)) @ np.sign(sizes))
    plain = (sizes.sum(0) <= 2) & (sizes == (sizes > 0)).all(0) & (bias == 0)
    if plain.any():
        # A rounded sum less its larger term is exact (Dekker), so this tells whether it rounded.
        first = signed * (sizes.cumsum(0) == 1)
        a, b = ends @ first, ends @ (signed - first)
        rounding *= ~(plain & (totals - a == b) & (totals - b == a))
    return widened(totals, rounding)


def _rounded_affine(rounded: RoundedMap, v: Form) -> Form:
    """The exact map of the saturated input, with the error of the code that computes it."""
    if np.isfinite(rounded.saturation).any():
        v = _clip(v, -rounded.saturation, rounded.saturation)
    weights, bias, (low, high) = rounded.exact[:, :-1], rounded.exact[:, -1], v.range
    exact, sizes = _affine(weights, bias, v), np.maximum(np.abs(low), np.abs(high))
    error = rounded.error_within(sizes) * (1 + EPS + of_sum(weights.shape[1]))
    terms = sizes @ np.abs(weights).T + np.abs(bias)
    error[np.maximum(terms, sizes.max(1, keepdims=True)) > rounded.overflow] = np.nan
    bounds = widened(exact.bounds, error + EPS * np.abs(exact.bounds) * (error > 0))
    flushed = np.where(np.abs(bounds) < TINY, 0, bounds)  # as even a copy of a tiny input may be
    bounds = np.array([np.minimum(bounds[0], flushed[0]), np.maximum(bounds[1], flushed[1])])
    if rounded.keeps_signs:  # so that an action may touch a bound of zero
        below, above, plus, minus = ~(low >= 0), ~(high <= 0), weights.T > 0, weights.T < 0
        negative = below @ plus | above @ minus | (bias < 0)
        positive = above @ plus | below @ minus | (bias > 0)
        bounds = bounds.clip(np.where(negative, -np.inf, 0), np.where(positive, np.inf, 0))
    return replace(exact, error=exact.error + error, size=exact.size + error, bounds=bounds)


def _clip(v: Form, low: np.ndarray, high: np.ndarray) -> Form:
    """Between two lines that are parallel to its chord. Deep in both limits they are level."""
    ends = v.range_beside(low, high)
    if ((ends[0] >= low) & (ends[1] <= high)).all():
        return v if ends is v.range else replace(v, bounds=ends)
    ends = np.sort(ends, 0)  # they cross where the cuts leave nothing
    image, width = ends.clip(low, high), ends[1] - ends[0]
    slope = np.where(width > 0, (image[1] - image[0]) / width, 0)
    slope[(ends[0] < low) & (ends[1] > high) & (slope < _DEEP)] = 0
    knots = np.concatenate([ends, np.array([[low], [high]]).clip(ends[0], ends[1])])
    gaps = knots.clip(low, high) - slope * knots
    least, most = gaps.min(0), gaps.max(0)
    return _near([(slope, v)], image, (least + most) / 2, (most - least) / 2, v.shares)


def _round(v: Form, steps: np.ndarray, shares: Form) -> Form:
    """It lies between the multiples that the ends of its range round to, whichever way ties go.

    Where those are one and the same, so is the result. The `shares` may be a part of `v` already,
    as its noise, but nothing else may read them.
    """
    near = _add(v, _multiply(constant(steps / 2), shares))
    (low, high), rounds = hull(v.range / np.where(steps > 0, steps, 1)), steps > 0
    counts = np.array([np.ceil(low - 0.5 - EPS), np.floor(high + 0.5 + EPS)])
    bounds = np.where(rounds, hull(counts * steps), v.range)
    middle, radius = middle_and_radius(bounds)
    level = _near([(0.0, near)], bounds, middle, radius)
    return _where(rounds & (counts[0] == counts[1]), level, replace(near, bounds=bounds))


def _entries(v: Form) -> list[Form]:
    return [v[index : index + 1] for index in range(v.middle.shape[1])]


FORMS: Operations = {
    "const": constant,
    "add": _add,
    "mul": _multiply,
    "pow": _power,
    "min": _minimum,
    "max": _maximum,
    "abs": _absolute,
    "atan2": _angle,
    **{name: partial(_curve, curve) for name, curve in CURVES.items()},
    "entries": _entries,
    "join": lambda a, b: stack([a, b]),
    "part": lambda v, first, end: v[first:end],
    "scale": _multiply,
    "affine": _affine,
    "rounded affine": _rounded_affine,
    "clip": _clip,
    "round": _round,
}
