"""A batch of sets, each a zonotope plus an ellipsoid, whose generators remember their causes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distill.verification.reach.cuts import Cuts
from distill.verification.reach.forms import Form, Region
from distill.verification.reach.reduction import reduce_order
from distill.verification.reach.rounding import EPS, HUGE, TINY, length, of_sum, up
from distill.verification.reach.variations import Variation

# The last columns of a sensitivity. Those before them are the generators of the starting set.
ORDER, LEAP, SUBSTEP = -3, -2, -1
SETTINGS = 3


@dataclass(frozen=True, eq=False)
class Zonotopes:
    """{centre + generators ξ + ball ζ : |ξ|∞ ≤ 1, |ζ|₂ ≤ 1}, within `bounds`.

    The first `leads` generators are the starting set's own. `sensitivity` says how far each of the
    others, and last the ball, is an error that would shrink if one of those were halved, or if the
    proof's resolution were doubled. A `shadow` goes through the same maps, from another set.
    A `variation` makes the generators and the ball depend on the constants. `cuts` rule out some
    places along the leads.
    """

    centre: np.ndarray  # [P, N]
    generators: np.ndarray  # [P, N, leads + G]
    ball: np.ndarray  # [P, N, B]
    bounds: np.ndarray  # [2, P, N]
    sensitivity: np.ndarray  # [P, G + 1, J]
    leads: int
    shadow: "Zonotopes | None" = None
    variation: Variation | None = None
    round_leads: int = 0  # so many of the first entries of ξ lie within the unit ball
    cuts: Cuts | None = None

    @classmethod
    def spanned(cls, centre: np.ndarray, generators: np.ndarray, columns: int = 0) -> "Zonotopes":
        """With so many `columns` of sensitivity, if not those of its own generators."""
        count, _, leads = generators.shape
        sensitivity = np.zeros((count, 1, columns or leads + SETTINGS))
        return cls(centre, generators, generators[..., :0], unbounded(centre), sensitivity, leads)

    @classmethod
    def boxes(cls, low: np.ndarray, high: np.ndarray, axes: np.ndarray) -> "Zonotopes":
        """Of boxes [P, N], which have width only along those `axes`."""
        centre, radius = middle_and_radius(low, high)
        sets = cls.spanned(centre, radius[..., None] * np.eye(centre.shape[1])[:, axes])
        return replace(sets, bounds=np.array([low, high]))

    def varying_with(self, rows: slice) -> "Zonotopes":
        """The same starting sets, which from now on keep their products with those constants."""
        return replace(self, variation=Variation.none(self.generators, self.leads, rows))

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: np.ndarray) -> "Zonotopes":
        return Zonotopes(
            self.centre[rows], self.generators[rows], self.ball[rows], self.bounds[:, rows],
            self.sensitivity[rows], self.leads, None, self.variation and self.variation[rows],
            self.round_leads, self.cuts and self.cuts[rows],
        )  # fmt: skip

    @property
    def errors(self) -> np.ndarray:
        """The generators [P, N, G] after the leads."""
        return self.generators[..., self.leads :]

    @cached_property
    def region(self) -> Region:
        lead = np.zeros((*self.centre.shape, self.leads + SETTINGS))
        lead[..., : self.leads] = self.generators[..., : self.leads]
        box = self.variation.radius(self.round_leads) if self.variation else 0 * self.centre
        return Region(
            self.centre, lead, self.errors, self.ball, box, self.bounds, None, self.round_leads,
            self.cuts,
        )  # fmt: skip

    @cached_property
    def rough(self) -> Region:
        """A larger region that is quicker to work with."""
        box = np.abs(self.errors).sum(2) + length(self.ball) + self.region.box
        box = up(box, self.generators.shape[2])
        nothing = self.ball[..., :0]
        return replace(self.region, rest=nothing, ball=nothing, box=box)

    def for_maps(self, region: Region) -> Region:
        """One of its regions, as forms need it that are to go to `with_rows`."""
        return replace(region, constants=self.variation.constants) if self.variation else region

    def most(self, slopes: np.ndarray, enough: np.ndarray | float = -np.inf) -> np.ndarray:
        """The most [P, k] that slopes · (z − centre) can be. It is tighter than its `region`'s.

        Cuts are taken into account only as far as it takes to get below `enough` [P, k].
        """
        if self.variation is None:
            most = self.region.spread(slopes)[0]
            return np.asarray(most - self.region.cut_off(slopes, most - enough))
        along = slopes @ self.generators
        terms = (len(self.variation) + 2) * (sum(self.generators.shape[1:]) + self.ball.shape[2])
        terms *= 1 + self.round_leads
        sizes = (np.abs(slopes) @ self.rough.radius[..., None])[..., 0]
        rest = length(slopes @ self.ball) + of_sum(terms) * sizes
        most = up(self.variation.most(slopes, along, self.leads, self.round_leads) + rest)
        if self.cuts is None:
            return most
        return self._cut_and_varied(slopes, along, rest, most, np.broadcast_to(enough, most.shape))

    def _cut_and_varied(
        self,
        slopes: np.ndarray,
        along: np.ndarray,
        rest: np.ndarray,
        most: np.ndarray,
        enough: np.ndarray,
    ) -> np.ndarray:
        """Where the `most` is not low `enough`, that within the cuts, by corners of the ranges."""
        assert self.cuts is not None and self.variation is not None
        sets, entries = np.nonzero(most > enough)
        if not len(sets):
            return most
        chosen = np.broadcast_to(slopes, (*most.shape, slopes.shape[2]))[sets, entries]
        objectives, fixed = self.variation[sets].at_corners(
            chosen, along[sets, entries], self.leads
        )
        fixed += rest[sets, entries, None]
        found = self.cuts.solve(
            sets.repeat(fixed.shape[1]),
            objectives.reshape(-1, self.leads),
            (enough[sets, entries, None] - fixed).ravel(),
        )
        most = most.copy()
        bound = (found.most.reshape(fixed.shape) + fixed).max(1)
        most[sets, entries] = np.fmin(most[sets, entries], bound)
        return most

    def beside_the_leads(self, form: Form) -> np.ndarray:
        """The most [P, k] that a form over its `region` differs from its part in the leads."""
        region = self.region
        others = replace(region, lead=0 * region.lead).spread(form.slopes)[0]
        sizes = form.size + (np.abs(form.slopes) @ region.radius[..., None])[..., 0]
        return up(others + form.error + (EPS + of_sum(self.centre.shape[1])) * sizes)

    def cut(self, form: Form, sets: np.ndarray, signs: np.ndarray) -> "Zonotopes":
        """Some `sets` [P'], each with cuts that keep every point where all the numbers of a form
        [P, k] may have those `signs` [P', k]. A sign of zero asks nothing."""
        rows = signs[..., None] * (form.slopes @ self.generators[..., : self.leads])[sets]
        offsets = signs * form.middle[sets] + self.beside_the_leads(form)[sets]
        if self.cuts:
            rows = np.concatenate([self.cuts.rows[sets], rows], 1)
            offsets = np.hstack([self.cuts.offsets[sets], offsets])
        return replace(self[sets], cuts=Cuts.of(rows, offsets))

    def causes(self, slopes: np.ndarray) -> np.ndarray:
        """How its width along one direction [P, 1, ·] divides [P, J] among the sensitivities.

        An error that keeps itself up outlasts the lead that began it, and still tells of that.
        """
        linear = slopes[..., : self.centre.shape[1]]
        along = np.abs(linear @ self.generators)[:, 0]
        errors = np.hstack([along[:, self.leads :], length(linear @ self.ball)])
        widths = (errors[:, None] @ self.sensitivity)[:, 0]
        widths[:, : self.leads] += along[:, : self.leads]
        return np.asarray(np.nan_to_num(widths / (widths.sum(1, keepdims=True) + TINY)))

    @property
    def lost(self) -> np.ndarray:
        return np.asarray(~(np.abs(self.centre) + self.rough.radius < HUGE).all(1))

    def first(self, rows: int) -> "Zonotopes":
        return Zonotopes(
            self.centre[:, :rows], self.generators[:, :rows], self.ball[:, :rows],
            self.bounds[..., :rows], self.sensitivity, self.leads,
            self.shadow and self.shadow.first(rows),
            self.variation and self.variation.resized(rows, self.generators.shape[2]),
            self.round_leads, self.cuts,
        )  # fmt: skip

    def extended(self, zeros: int, free: int) -> "Zonotopes":
        """With more rows: so many that are zero, and then so many that are anything within ±1."""
        count, more = len(self), np.append(np.zeros(zeros), np.ones(free))

        def longer(values: np.ndarray) -> np.ndarray:
            return np.concatenate([values, np.zeros((count, len(more), *values.shape[2:]))], 1)

        bounds = np.concatenate([self.bounds, np.tile([[-more], [more]], (1, count, 1))], 2)
        sets = Zonotopes(
            longer(self.centre),
            longer(self.generators),
            longer(self.ball),
            bounds,
            self.sensitivity,
            self.leads,
            variation=self.variation
            and self.variation.resized(bounds.shape[2], self.generators.shape[2]),
            round_leads=self.round_leads,
            cuts=self.cuts,
        )
        rows = np.arange(sets.centre.shape[1] - free, sets.centre.shape[1])
        sets = sets.plus_box(rows, np.ones((count, free))) if free else sets
        return replace(sets, shadow=self.shadow and self.shadow.extended(zeros, free))

    def plus(self, generators: np.ndarray, sensitivity: np.ndarray | float = 0.0) -> "Zonotopes":
        """With more generators [P, N, k], which have that sensitivity [P, k, J]."""
        old, shape = self.sensitivity, (len(self), generators.shape[2], self.sensitivity.shape[2])
        generators = np.concatenate([self.generators, generators], 2)
        return Zonotopes(
            self.centre, generators, self.ball, self.bounds,
            np.concatenate([old[:, :-1], np.broadcast_to(sensitivity, shape), old[:, -1:]], 1),
            self.leads, self.shadow,
            self.variation and self.variation.resized(*generators.shape[1:]),
            self.round_leads, self.cuts,
        )  # fmt: skip

    def plus_box(
        self, rows: np.ndarray, radius: np.ndarray, sensitivity: np.ndarray | float = 0.0
    ) -> "Zonotopes":
        """With a generator of that `radius` [P, k] along each of those `rows` [k]."""
        generators = np.zeros((*self.centre.shape, len(rows)))
        generators[:, rows, np.arange(len(rows))] = radius
        return self.plus(generators, sensitivity)

    def with_rows(self, rows: np.ndarray, form: Form) -> "Zonotopes":
        """With those numbers in place of some `rows` [k]. The form is about this centre."""
        centre, generators, ball, bounds = (
            part.copy() for part in (self.centre, self.generators, self.ball, self.bounds)
        )
        centre[:, rows], bounds[..., rows] = form.middle, form.bounds
        linear, sensitivity = form.slopes[..., : centre.shape[1]], form.sensitivity
        generators[:, rows], ball[:, rows] = linear @ self.generators, linear @ self.ball
        moved = (np.abs(form.slopes) @ self.for_maps(self.rough).reach[..., None])[..., 0]
        error, variation = up(form.error + of_sum(form.slopes.shape[2]) * moved), self.variation
        if variation:
            variation, squares, left = variation.mapped(
                rows, form.slopes, self.generators, self.ball
            )
            generators[:, rows] += squares
            error = up(error + left.sum((1, 2, 4)), left[0, :, :, 0].size)
            sensitivity = sensitivity + self._sensitivity_of(left)
        shadow = self.shadow and self.shadow.with_rows(rows, form)
        sets = Zonotopes(
            centre,
            generators,
            ball,
            bounds,
            self.sensitivity,
            self.leads,
            shadow,
            variation,
            self.round_leads,
            self.cuts,
        )
        return sets.plus_box(rows, error, sensitivity / error[..., None])

    def _sensitivity_of(self, left: np.ndarray) -> np.ndarray:
        """[P, k, J], of the terms ηⱼ ηₗ ξ that a `Variation` leaves. Each factor has a third."""
        pairs, leads = left.sum(4), self.leads
        sensitivity = np.zeros((len(self), left.shape[3], self.sensitivity.shape[2]))
        sensitivity[..., :leads] = left[..., :leads].sum((1, 2))
        sensitivity[..., leads - left.shape[1] : leads] += (pairs.sum(1) + pairs.sum(2)).swapaxes(
            1, 2
        )
        return sensitivity / 3

    def reduced(self, order: int, metric: np.ndarray) -> "Zonotopes":
        """Once it has twice `order` error generators, a set that holds it and has only so many."""
        shadow, width = self.shadow and self.shadow.reduced(order, metric), self.centre.shape[1]
        if self.errors.shape[2] < 2 * order + width:
            return self if shadow is self.shadow else replace(self, shadow=shadow)
        generators, ball = self.blocks()
        leads, errors = np.split(generators, [self.leads], axis=3)
        errors, ball, sensitivity, box = reduce_order(
            errors, ball, self.sensitivity, order, metric[:, :width]
        )
        generators = np.concatenate([leads, errors], 3)
        variation = self.variation and self.variation.with_blocks(generators[:, 1:], ball[:, 1:])
        sets = Zonotopes(
            self.centre, generators[:, 0], ball[:, 0], self.bounds, sensitivity, self.leads,
            shadow, variation, self.round_leads, self.cuts,
        )  # fmt: skip
        return sets.plus_box(np.arange(width), box)

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """The generators and the ball [P, 1 + c, N, ·], each followed by its variation's."""
        if self.variation is None:
            return self.generators[:, None], self.ball[:, None]
        return (
            np.concatenate([self.generators[:, None], self.variation.generators], 1),
            np.concatenate([self.ball[:, None], self.variation.ball], 1),
        )


def unbounded(centre: np.ndarray) -> np.ndarray:
    """Bounds [2, P, N] that say nothing."""
    return np.array([np.full(centre.shape, -np.inf), np.full(centre.shape, np.inf)])


def middle_and_radius(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unlike that of `forms`, it leaves a side with no width at exactly zero."""
    middle = (low + high) / 2
    return middle, np.where(low < high, up(np.maximum(high - middle, middle - low)), 0)
