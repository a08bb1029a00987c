"""A batch of zonotopes, whose generators remember what they came from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distill.verification.reach.forms import Form, Region
from distill.verification.reach.rounding import HUGE, TINY, of_sum, up

_FEWEST_KEPT, _KEPT_PER_ROW = 40, 4  # generators. Order reduction starts at twice that.


@dataclass(frozen=True, eq=False)
class Zonotopes:
    """{centre + G ξ : |ξ|∞ ≤ 1}. The first J − 1 generators are the starting set's own.

    `blame` says how far each generator is an error that would shrink if one of those were halved,
    or, in its last column, the substep.
    """

    centre: np.ndarray  # [P, N]
    generators: np.ndarray  # [P, N, G]
    blame: np.ndarray  # [P, G, J]
    fresh: int = 0  # the generators that were added last

    @classmethod
    def spanned(cls, centre: np.ndarray, generators: np.ndarray) -> "Zonotopes":
        count, _, leads = generators.shape
        return cls(centre, generators, np.zeros((count, leads, leads + 1)))

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: np.ndarray) -> "Zonotopes":
        return Zonotopes(self.centre[rows], self.generators[rows], self.blame[rows], self.fresh)

    @property
    def leads(self) -> int:
        return self.blame.shape[2] - 1

    @cached_property
    def region(self) -> Region:
        own, rest = np.split(self.generators, [self.leads], axis=2)
        lead = np.concatenate([own, np.zeros((*self.centre.shape, 1))], axis=2)
        return Region(self.centre, lead, rest, np.zeros_like(self.centre))

    @cached_property
    def rough(self) -> Region:
        """A larger region that is quicker to work with."""
        lead, rest = self.region.lead, self.region.rest
        return Region(self.centre, lead, rest[..., :0], up(np.abs(rest).sum(2), rest.shape[2]))

    @property
    def lost(self) -> np.ndarray:
        return np.asarray(~(np.abs(self.centre) + self.rough.radius < HUGE).all(1))

    def first(self, rows: int) -> "Zonotopes":
        return Zonotopes(self.centre[:, :rows], self.generators[:, :rows], self.blame)

    def with_rows(self, at: int, form: Form, merging: bool = False) -> "Zonotopes":
        """With those numbers in place of the rows from `at` on. The form is about this centre.

        Its errors become new generators. If `merging`, they take in the `fresh` ones too.
        """
        count, width, known = self.generators.shape
        rows = slice(at, at + form.middle.shape[1])

        def spliced(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.concatenate([old[:, :at], new, old[:, rows.stop :]], axis=1)

        centre, generators = (
            spliced(self.centre, form.middle),
            spliced(self.generators, form.slopes @ self.generators),
        )
        error = spliced(0 * self.centre, form.error + of_sum(width) * form.size)
        blame, new = np.zeros((*centre.shape, self.leads + 1)), np.arange(centre.shape[1])[rows]
        blame[:, rows], kept = form.blame, max(_FEWEST_KEPT, _KEPT_PER_ROW * width)
        if merging:
            old = known - self.fresh
            grown, taken = (
                Zonotopes(centre, generators[..., :old], self.blame[:, :old]),
                np.abs(generators[..., old:]),
            )
            error, blame = error + taken.sum(2), blame + taken @ self.blame[:, old:]
            new = np.flatnonzero(error.any(0))
        elif known > self.leads + 2 * kept + width:
            grown, residue = Zonotopes(centre, generators, self.blame)._reduced(kept)
            error, new = error + residue, np.arange(centre.shape[1])
        else:
            grown = Zonotopes(centre, generators, self.blame)
        error, boxes = up(error[:, new], width), np.zeros((count, centre.shape[1], len(new)))
        boxes[:, new, np.arange(len(new))] = error
        blame = np.concatenate([grown.blame, blame[:, new] / error[..., None]], 1)
        return Zonotopes(centre, np.concatenate([grown.generators, boxes], 2), blame, len(new))

    def _reduced(self, kept: int) -> tuple["Zonotopes", np.ndarray]:
        """Replace the smallest generators by a box along their own principal axes.

        The result holds this set once a box [P, N] of what rounding left over is added.
        """
        (_, width, known), leads = self.generators.shape, self.leads
        radius = self.rough.radius[..., None]
        scaled = np.nan_to_num(self.generators[..., leads:] / radius, nan=0, posinf=0, neginf=0)
        order = np.square(scaled).sum(1).argsort(1, kind="stable")
        small, large = order[:, :-kept], order[:, -kept:] + leads
        batch, own = np.arange(len(self))[:, None], np.arange(leads) + 0 * large[:, :1]
        scaled = scaled[batch, :, small].swapaxes(1, 2)
        axes = np.linalg.eigh(scaled @ scaled.swapaxes(1, 2))[1]
        frame, along = axes * radius, axes.swapaxes(1, 2) @ scaled
        originals, extents = self.generators[batch, :, small + leads].swapaxes(1, 2), np.abs(along)
        merged = frame * up(extents.sum(2), known)[:, None]
        residue = np.abs(originals - frame @ along).sum(2) + of_sum(width) * np.abs(merged).sum(2)
        blame = extents @ self.blame[batch, small + leads] / (extents.sum(2, keepdims=True) + TINY)
        chosen = np.hstack([own, large])
        generators = np.concatenate([self.generators[batch, :, chosen].swapaxes(1, 2), merged], 2)
        return Zonotopes(
            self.centre, generators, np.concatenate([self.blame[batch, chosen], blame], 1)
        ), up(residue, known)
