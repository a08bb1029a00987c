"""How a set's generators vary with the constants, to first order.

A product of a constant and a state would otherwise be an error of first order in the constant's
range, which a proof must take for a disturbance at every step. Kept here, it leaves one of second
order. The sets are then polynomial zonotopes of a simple kind; see Kochdumper and Althoff, "Sparse
polynomial zonotopes" (2021).
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from distill.verification.reach.forms import Constants
from distill.verification.reach.rounding import TINY, length, summed, up

_MOST_CORNERED = 4  # constants, of which each doubles the linear programs to solve


@dataclass(frozen=True, eq=False)
class Variation:
    """A set's generators G and its ball L stand for G + Σ ηⱼ Gⱼ and L + Σ ηⱼ Lⱼ.

    ηⱼ = δpⱼ / radiusⱼ is a point's own place along the lead of constant j. Those leads come last.
    """

    constants: Constants
    generators: np.ndarray  # [P, c, N, leads + G]
    ball: np.ndarray  # [P, c, N, B]

    @classmethod
    def none(cls, generators: np.ndarray, leads: int, rows: slice) -> "Variation":
        """Of starting sets, whose last leads each move one of the constants in those rows."""
        count = rows.stop - rows.start
        radius = generators[:, rows, leads - count : leads].diagonal(0, 1, 2)
        assert np.count_nonzero(generators[:, rows, :leads]) == np.count_nonzero(radius)
        zeros = np.zeros((len(generators), count, *generators.shape[1:]))
        return cls(Constants(rows, radius), zeros, zeros[..., :0])

    def __len__(self) -> int:
        return int(self.generators.shape[1])

    def __getitem__(self, sets: np.ndarray) -> "Variation":
        return Variation(self.constants.pick(sets), self.generators[sets], self.ball[sets])

    def radius(self, round_leads: int) -> np.ndarray:
        """The most [P, N] that it adds to each row."""
        total = (summed(np.abs(self.generators), round_leads) + length(self.ball)).sum(1)
        return up(total, len(self) * (self.generators.shape[3] + 1))

    def resized(self, rows: int, columns: int) -> "Variation":
        """With so many rows and generators. Those that are new are zero."""
        return Variation(
            self.constants,
            _resized(self.generators, rows, columns),
            _resized(self.ball, rows, self.ball.shape[3]),
        )

    def mapped(
        self, rows: np.ndarray, slopes: np.ndarray, generators: np.ndarray, ball: np.ndarray
    ) -> tuple["Variation", np.ndarray, np.ndarray]:
        """With a form in place of some `rows` [k] of the set that has those generators and ball.

        What is left are the terms ηⱼ ηₗ. Half of each square's goes into the generators, as the
        second result [P, k, G]. The third [P, c, c, k, G + 1] has the sizes of all the others,
        for each generator and last for the ball.
        """
        (count, c, size, _), k = self.generators.shape, len(rows)
        blocks = np.broadcast_to(slopes, (count, *slopes.shape[1:])).reshape(count, k, 1 + c, size)
        linear = blocks[:, None, :, 0]
        products = blocks[:, :, 1:].swapaxes(1, 2) * self.constants.radius[..., None, None]
        moved = Variation(self.constants, self.generators.copy(), self.ball.copy())
        moved.generators[:, :, rows] = linear @ self.generators + products @ generators[:, None]
        moved.ball[:, :, rows] = linear @ self.ball + products @ ball[:, None]

        stacked, each = products.reshape(count, 1, c * k, size), np.arange(c)
        second = (stacked @ self.generators).reshape(count, c, c, k, -1)
        second[:, each, each] /= 2
        of_ball = length(stacked @ self.ball).reshape(count, c, c, k, 1)
        return moved, second[:, each, each].sum(1), np.concatenate([np.abs(second), of_ball], 4)

    def most(
        self, slopes: np.ndarray, along: np.ndarray, leads: int, round_leads: int
    ) -> np.ndarray:
        """The most [P, k] of slopes · ((G + Σ ηⱼ Gⱼ) ξ + Σ ηⱼ Lⱼ ζ), but for rounding.

        `along` is slopes · G. Where |t| ≤ r, |g + t| is below its chord max(|g|, r) + λ t.
        """
        varied, own = slopes[:, None] @ self.generators, slice(leads - len(self), leads)
        of_round = length(along[..., :round_leads]) + length(varied[..., :round_leads]).sum(1)
        others = along.copy()
        varied[..., :round_leads] = others[..., :round_leads] = 0
        reach = np.abs(varied).sum(1)
        others[..., own] = 0
        chord = np.clip(others / (reach + TINY), -1, 1)
        linear = along[..., own] + (chord[:, None] * varied).sum(3).swapaxes(1, 2)
        total = np.maximum(np.abs(others), reach).sum(2) + np.abs(linear).sum(2)
        return np.asarray(total + of_round + length(slopes[:, None] @ self.ball).sum(1))

    def at_corners(
        self, slopes: np.ndarray, along: np.ndarray, leads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """What `most` bounds, for one of the `slopes` [P, N] each, and with no round leads.

        But for rounding, it is at most objective · ξ + rest at some corner of the first few η.
        Gives the objectives [P, C, leads] and the rests [P, C], which hold each term with two η.
        """
        first, few = leads - len(self), min(len(self), _MOST_CORNERED)
        corners = np.array(list(itertools.product([-1.0, 1.0], repeat=few)))
        varied = (slopes[:, None, None] @ self.generators)[:, :, 0]
        objectives = np.zeros((len(slopes), len(corners), leads))
        objectives[..., :first] = along[:, None, :first] + corners @ varied[:, :few, :first]
        varied[:, :few, :first] = 0
        rest = np.abs(varied).sum((1, 2)) + np.abs(along[:, first + few :]).sum(1)
        rest += length((slopes[:, None, None] @ self.ball)[:, :, 0]).sum(1)
        return objectives, rest[:, None] + along[:, first : first + few] @ corners.T

    def with_blocks(self, generators: np.ndarray, ball: np.ndarray) -> "Variation":
        return replace(self, generators=generators, ball=ball)


def _resized(blocks: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if rows <= blocks.shape[2] and columns == blocks.shape[3]:
        return blocks[:, :, :rows]
    larger = np.zeros((*blocks.shape[:2], rows, columns))
    larger[:, :, : blocks.shape[2], : blocks.shape[3]] = blocks
    return larger
