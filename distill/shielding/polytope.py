"""The polytope of readings and actions from which the law recovers, by a cutting-plane method.

It is about the maximal output admissible set of Gilbert and Tan (1991), for every extreme of the
ranges at once. The linearised loop gives the first cuts, and simulation corrects them.
"""

from typing import NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.laws.shield import Shield
from distill.shielding.recoveries import Recoveries
from distill.verification.reach.cuts import Cuts
from distill.verification.reach.passing import NoPolytope

_TOLERATED = 0.6  # of the slack: a margin that keeps so much needs no row of its own
_LOOKS_PER_OCTAVE = 12  # that are candidates for a row
_MOST_ROUNDS, _MOST_ROWS = 40, 600
_MOST_CANDIDATES, _MOST_SIMULATED, _MOST_CORRECTED = 1500, 1024, 24  # in one round
_ALONG_THE_RAY = np.array([0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97, 1.0])
_AT_THE_CENTRE = 2  # times the slack: the least that a correction leaves there
# The most slack, as shares of the room that a margin has at rest after the signals' worst. It grows
# from the first look to the last, as a proof's errors do, so that a recovery soon passes again.
_OF_THE_ROOM = 0.25, 0.8
_OUTER_BOX = 4  # times the box of the readings


class Vertices(NamedTuple):
    """Where some margins are least."""

    pairs: np.ndarray  # [B, D]
    margins: np.ndarray  # [B]


class Polytope:
    """Each row keeps a `slack`, as a share of its margin's usual size, for the proof's errors and
    for the rows that are left out. It is less where the loop settles near that bound."""

    def __init__(
        self, recoveries: Recoveries, box: np.ndarray, slack: float, rng: np.random.Generator
    ) -> None:
        """Only pairs within the `box` [2, D] pass."""
        self._recoveries, self._slack, self._centre = recoveries, slack, recoveries.rests.mean(0)
        self._rng = rng
        rows, taken = recoveries.at_rest, recoveries.taken_by_signals
        resting = rows[..., :-1] @ recoveries.rests.T + rows[..., -1:]
        room = resting.min((0, 1, 3)) - taken.max((0, 1))
        if not (len(room) and (room > 0).all()):
            raise NoPolytope(
                "the law does not recover from each of its equilibria at every extreme"
            )
        usual = np.maximum(resting.max((0, 1, 3)), np.abs(rows[0, 0, :, :-1]) @ recoveries.scale)
        early, late = _OF_THE_ROOM
        shares = late - (late - early) * recoveries.fading
        self._taken, self._units = (
            taken,
            np.minimum(usual, np.outer(shares, room) / slack),
        )  # [T, K]
        limits, size = recoveries.loop.law.actions.limits, box.shape[1]
        limited = np.hstack([np.zeros((2, size - limits.shape[1]), bool), np.isfinite(limits)])
        self._outer = box.mean(0) + _OUTER_BOX * (box - box.mean(0))
        self._outer[limited] = limits[np.isfinite(limits)]
        sides, entries = np.nonzero(~limited)
        inward = (1.0 - 2 * sides) / np.abs(box - self._centre)[sides, entries]
        faces = inward[:, None] * np.eye(size)[entries], -inward * box[sides, entries]
        self._rows = np.column_stack(faces)

    def shield(self) -> Shield:
        extremes, candidates = self._candidates()
        self._add_linear(candidates)
        for done in range(_MOST_ROUNDS):
            progress("making rows", done, _MOST_ROUNDS, f"{len(self._rows)} rows")
            if len(self._rows) > _MOST_ROWS:
                raise NoPolytope(f"it would take more than {_MOST_ROWS} rows")
            if not self._correct(*self._vertices(extremes, candidates)):
                break
        self._drop_implied()
        return Shield(self._rows)

    def _candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The extreme [C] and the row [C, D + 1] of linearised margins, ever further apart."""
        rows, looks = self._recoveries.at_rest, [0]
        while (later := looks[-1] + 1 + looks[-1] // _LOOKS_PER_OCTAVE) < rows.shape[1]:
            looks.append(later)
        rows = rows[:, looks]
        rows[..., -1] -= self._taken[:, looks]
        rows /= self._units[looks, :, None]
        return np.arange(len(rows)).repeat(rows[0, ..., 0].size), rows.reshape(-1, rows.shape[3])

    def _least(self, margins: np.ndarray, without: np.ndarray | None = None) -> Vertices:
        """Of each of those rows [B, D + 1] over the polytope, or `without` one [B] of its own."""
        middle, radius = self._outer.mean(0), np.ptp(self._outer, axis=0) / 2
        rows, offsets = self._rows[:, :-1] * radius, self._rows[:, :-1] @ middle + self._rows[:, -1]
        cuts, sets = Cuts.of(rows[None], offsets[None]), np.zeros(len(margins), int)
        if without is not None:
            kept = np.arange(len(rows)) != without[:, None]
            cuts, sets = Cuts.of(rows * kept[..., None], offsets * kept), np.arange(len(without))
        pairs = middle + radius * cuts.solve(sets, -margins[:, :-1] * radius).points.clip(-1, 1)
        return Vertices(pairs, (margins[:, :-1] * pairs).sum(1) + margins[:, -1])

    def _widths(self) -> np.ndarray:
        axes = np.eye(len(self._centre), len(self._centre) + 1)
        widths = -self._least(np.vstack([axes, -axes])).margins.reshape(2, -1).sum(0)
        return np.asarray(widths.clip(min=1e-9 * self._recoveries.scale))

    def _add_linear(self, candidates: np.ndarray) -> None:
        """The polytope only shrinks, so a margin that holds on it once needs no second look."""
        while len(candidates) and len(self._rows) <= _MOST_ROWS:
            due = np.arange(len(candidates)) % (len(candidates) // _MOST_CANDIDATES + 1) == 0
            pairs, margins = self._least(candidates[due])
            broken = margins < _TOLERATED * self._slack
            order = np.argsort(margins[broken], kind="stable")
            self._add(candidates[due][broken][order], pairs[broken][order])
            candidates = np.vstack([candidates[~due], candidates[due][broken]])

    def _add(self, margins: np.ndarray, pairs: np.ndarray) -> None:
        """Each row in turn, unless an earlier one has cut off the pair that broke it."""
        while len(margins):
            row = margins[0] - self._slack * np.eye(margins.shape[1])[-1]
            self._rows = np.vstack([self._rows, row])
            left = pairs[1:] @ row[:-1] + row[-1] >= 0
            margins, pairs = margins[1:][left], pairs[1:][left]

    @np.errstate(all="ignore")
    def _worst(self, extremes: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The least margin [B] of each simulated recovery, and its look and its case [B]."""
        each = np.arange(len(pairs))
        least, looks, cases = np.full(len(pairs), np.inf), 0 * each, 0 * each
        for look, margins in enumerate(self._recoveries.margins(extremes, pairs)):
            margins = np.fmax((margins - self._taken[extremes, look]) / self._units[look], -1)
            if (lower := margins.min(1) < least).any():
                cases[lower], looks[lower] = margins[lower].argmin(1), look
                least[lower] = margins[lower].min(1)
        return least, looks, cases

    def _vertices(
        self, extremes: np.ndarray, candidates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Distinct extremes [B] and pairs [B, D] that are worth simulating: where the candidates
        are least, and where they are once turned at random."""
        widths, rng = self._widths(), self._rng
        turned = rng.integers(len(candidates), size=_MOST_SIMULATED)
        sizes = np.linalg.norm(candidates[turned, :-1] * widths, axis=1) * rng.random(len(turned))
        turns = sizes[:, None] * rng.normal(size=(len(turned), len(widths))) / widths
        more = candidates[turned] + np.pad(turns, ((0, 0), (0, 1)))
        extremes = np.append(extremes, extremes[turned])
        pairs, predicted = self._least(np.vstack([candidates, more]))
        order = np.argsort(predicted, kind="stable")
        places = np.column_stack([extremes, (pairs / widths).round(6)])
        chosen = order[np.sort(np.unique(places[order], axis=0, return_index=True)[1])]
        chosen = chosen[:: len(chosen) // _MOST_SIMULATED + 1]
        return extremes[chosen], pairs[chosen]

    def _correct(self, extremes: np.ndarray, pairs: np.ndarray) -> bool:
        """Cut off those whose recovery fails, each where its ray from the centre begins to.

        Gives whether there were any.
        """
        least = self._worst(extremes, pairs)[0]
        failing = np.argsort(least, kind="stable")[np.sort(least) < _TOLERATED * self._slack]
        if not len(failing):
            return False
        failing = failing[:: len(failing) // _MOST_CORRECTED + 1]
        extremes, vertices, count = extremes[failing], pairs[failing], len(_ALONG_THE_RAY)
        rays = self._centre + _ALONG_THE_RAY[:, None] * (vertices - self._centre)[:, None]
        found = self._worst(extremes.repeat(count), rays.reshape(-1, rays.shape[2]))
        least, looks, cases = (each.reshape(-1, count) for each in found)
        each, first = np.arange(len(rays)), (least < _TOLERATED * self._slack).argmax(1)
        pairs, looks, cases = rays[each, first], looks[each, first], cases[each, first]
        rows = self._recoveries.linearised(extremes, pairs)[each, looks, cases]
        rows[:, -1] -= self._taken[extremes, looks, cases]
        rows /= self._units[looks, cases, None]
        order = np.argsort(first, kind="stable")
        self._add(self._holding_the_centre(rows, pairs)[order], pairs[order])
        return True

    def _holding_the_centre(self, rows: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Where the law does not recover from a convex set, a tangent may cut off the centre. Such
        a row is turned about its pair, toward one that faces the centre."""
        inward = (self._centre - pairs) / np.ptp(self._outer, axis=0) ** 2
        inward /= (inward * (self._centre - pairs)).sum(1, keepdims=True) + 1e-300
        # It is 0 at the pair, and 1 at the centre.
        facing = np.column_stack([inward, -(inward * pairs).sum(1)])
        lacking = _AT_THE_CENTRE * self._slack - (rows[:, :-1] @ self._centre + rows[:, -1])
        return np.asarray(rows + lacking.clip(min=0)[:, None] * facing)

    def _drop_implied(self) -> None:
        """Two rows may each imply the other, so those that seem idle go one at a time."""
        every = np.arange(len(self._rows))
        for row in every[self._least(self._rows, every).margins >= 0][::-1]:
            if self._least(self._rows[row, None], np.array([row])).margins[0] >= 0:
                self._rows = np.delete(self._rows, row, 0)
