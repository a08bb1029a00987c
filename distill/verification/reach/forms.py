"""Affine arithmetic for a batch of P regions: the table of operations that encloses any formula."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from distill.core.operations import Extra, Operations
from distill.verification.reach.curves import CURVES, Curve, power
from distill.verification.reach.rounding import EPS, TINY, hull, of_sum, up


@dataclass(frozen=True, eq=False)
class Region:
    """The points centre + lead ξ + rest η + δ, with |ξ|, |η| ≤ 1 and |δ| ≤ box.

    The J `lead` generators are those that splitting would shrink.
    """

    centre: np.ndarray  # [P, N]
    lead: np.ndarray  # [P, N, J]
    rest: np.ndarray  # [P, N, G]
    box: np.ndarray  # [P, N]

    @cached_property
    def _terms(self) -> int:
        return self.lead.shape[1] + self.lead.shape[2] + self.rest.shape[2]

    @cached_property
    def radius(self) -> np.ndarray:
        return up(np.abs(self.lead).sum(2) + np.abs(self.rest).sum(2) + self.box, self._terms)

    def spread(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most [P, k] that slopes · (z − centre) can be, and each lead's part [P, k, J]."""
        parts, box = np.abs(slopes @ self.lead), self.box + of_sum(self._terms) * self.radius
        total = parts.sum(2) + (np.abs(slopes) @ box[..., None])[..., 0]
        if self.rest.size:
            total += np.abs(slopes @ self.rest).sum(2)
        return up(total, self._terms), parts

    def variables(self) -> "Form":
        centre, radius = self.centre, self.radius
        bounds, size = hull(np.array([centre - radius, centre + radius])), np.abs(centre) + radius
        return Form(self, np.eye(centre.shape[1])[None], centre, 0 * centre, size, bounds, _NONE)

    def __getitem__(self, rows: np.ndarray) -> "Region":
        return Region(self.centre[rows], self.lead[rows], self.rest[rows], self.box[rows])


_NONE = np.zeros((1, 1, 1))


@dataclass(eq=False)
class Form:
    """k numbers. At any z of the region, each is within `error` of middle + slopes · (z − centre).

    An axis of length 1 stands for all. NaN means that a number may have no value.
    """

    region: Region | None  # None for a constant
    slopes: np.ndarray  # [P, k, N]
    middle: np.ndarray  # [P, k]
    error: np.ndarray  # [P, k]
    size: np.ndarray  # [P, k], at least the sum of its terms' magnitudes, which rounding goes by
    bounds: np.ndarray  # [2, P, k], by plain intervals
    blame: np.ndarray  # [P, k, J]: the part of the error that is due to each lead generator

    def __getitem__(self, rows: slice | list[int]) -> "Form":
        blame = self.blame if self.blame is _NONE else self.blame[:, rows]
        columns = (a[:, rows] for a in (self.slopes, self.middle, self.error, self.size))
        return Form(self.region, *columns, self.bounds[..., rows], blame)  # type: ignore[call-arg]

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

    @property
    def shares(self) -> np.ndarray:
        """How its spread divides [P, k, J] among the lead generators."""
        return self._reach[1]


def constant(value: float) -> Form:
    middle = np.full((1, 1), float(value))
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
    slopes, blame, region = _NONE, _NONE if shares is None else width[..., None] * shares, None
    for factor, form in terms:
        weight, each = abs(factor), np.asarray(factor)[..., None]
        middle, error = middle + factor * form.middle, error + weight * form.error
        size, region = size + weight * form.size, region or form.region
        if form.region:
            slopes = each * form.slopes if slopes is _NONE else slopes + each * form.slopes
        if form.blame is not _NONE:
            blame = blame + np.abs(each) * form.blame
    return Form(region, slopes, middle, error + EPS * size + TINY, size, bounds, blame)


def _add(a: Form, b: Form) -> Form:
    return _near([(1.0, a), (1.0, b)], hull(a.bounds + b.bounds))


def _multiply(a: Form, b: Form) -> Form:
    """a b = α b + β a − α β + (a − α)(b − β), for the middles α and β of their ranges."""
    if a is b:
        return _curve(power(2.0), a)
    for fixed, other in ((a, b), (b, a)):
        if _is_exact(fixed):
            return _near([(fixed.middle, other)], hull(fixed.middle * other.bounds))
    (alpha, ra), (beta, rb) = middle_and_radius(a.range), middle_and_radius(b.range)
    bounds = hull(np.concatenate([a.range[0] * b.range, a.range[1] * b.range]))
    return _near([(beta, a), (alpha, b)], bounds, -alpha * beta, ra * rb, (a.shares + b.shares) / 2)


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
    return Form(a.region, -a.slopes, -a.middle, a.error, a.size, -a.bounds[::-1], a.blame)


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
    slopes, blame = (
        np.where(chosen[..., None], getattr(a, key), getattr(b, key)) for key in ("slopes", "blame")
    )
    return Form(a.region or b.region, slopes, *flat, blame)  # type: ignore[call-arg]


def stack(forms: Sequence[Form]) -> Form:
    """One after another."""
    region = next(form.region for form in forms if form.region)
    (count, width, leads), sizes = region.lead.shape, [form.middle.shape[1] for form in forms]

    def joined(
        key: str, front: tuple[int, ...] = (count,), back: tuple[int, ...] = ()
    ) -> np.ndarray:
        parts = (
            np.broadcast_to(getattr(f, key), (*front, k, *back))
            for f, k in zip(forms, sizes, strict=True)
        )
        return np.concatenate(list(parts), len(front))

    slopes = joined("slopes", (max(len(form.slopes) for form in forms),), (width,))
    blame = _NONE if all(form.blame is _NONE for form in forms) else joined("blame", back=(leads,))
    return Form(
        region,
        slopes,
        joined("middle"),
        joined("error"),
        joined("size"),
        joined("bounds", (2, count)),
        blame,
    )


def _affine(weights: np.ndarray, bias: np.ndarray, v: Form, extra: Extra = ()) -> Form:
    assert v.region is not None
    (count, width, leads), sizes = v.region.lead.shape, np.abs(weights)
    middle, error, size = (
        v.middle @ weights.T + bias,
        v.error @ sizes.T,
        v.size @ sizes.T + np.abs(bias),
    )
    slopes, blame = weights @ v.slopes, _NONE if v.blame is _NONE else sizes @ v.blame
    if extra:
        slopes, blame = (
            slopes + np.zeros((count, 1, width)),
            blame + np.zeros((count, len(bias), leads)),
        )
    for rows, form in extra:
        rows = np.atleast_1d(rows)
        totals = slopes, middle, error, size, blame
        for total, own in zip(
            totals, (form.slopes, form.middle, form.error, form.size, form.blame), strict=True
        ):
            total[:, rows] += own
    error = error + of_sum(weights.shape[1]) * size + TINY
    return Form(
        v.region,
        slopes,
        middle,
        error,
        size,
        np.array([-2 * size, 2 * size]),
        blame,
    )


def _clip(v: Form, low: np.ndarray, high: np.ndarray) -> Form:
    if ((v.range[0] >= low) & (v.range[1] <= high)).all():
        return v
    entries = _entries(v)
    for index, (bottom, top) in enumerate(zip(low, high, strict=True)):
        if bottom > -math.inf:
            entries[index] = _maximum(entries[index], constant(bottom))
        if top < math.inf:
            entries[index] = _minimum(entries[index], constant(top))
    return stack(entries)


def _entries(v: Form) -> list[Form]:
    return [v[index : index + 1] for index in range(v.middle.shape[1])]


FORMS: Operations = {
    "const": constant,
    "known": lambda a: a.middle.item() if _is_exact(a) else None,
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
    "scale": _multiply,
    "affine": _affine,
    "clip": _clip,
}
