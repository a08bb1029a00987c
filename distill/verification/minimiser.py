"""The one search for a scenario that fails: an evolution strategy on the least margins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distill.loops.scenarios import Scenarios

_FLIPPED = 0.1  # the share of a relay's amplitudes that change sign in a mutation


@dataclass(frozen=True)
class Minimiser:
    """Starts stay in the `box` [2, N]. `scale` [N] is the usual size of each entry of the state."""

    margins: Callable[[Scenarios], np.ndarray]  # [S, K]
    box: np.ndarray
    scale: np.ndarray
    rng: np.random.Generator

    def __call__(
        self, seeds: Scenarios, radii: Sequence[float], population: int, parents: int
    ) -> tuple[Scenarios, np.ndarray]:
        """The lowest that it found, with a share for each margin, and their margins.

        There is a generation for each of the `radii`, which are shares of the box.
        """
        best, margins = seeds, self.margins(seeds)
        for radius in (*radii, None):
            rows = lowest(margins, parents)
            best, margins = best[rows], margins[rows]
            if radius is not None:
                children = self._mutated(
                    best[self.rng.integers(len(best), size=population)], radius
                )
                best, margins = best + children, np.vstack([margins, self.margins(children)])
        return best, margins

    def _mutated(self, parents: Scenarios, radius: float) -> Scenarios:
        """Each moves along some of the axes only, so that it can stay on a face of the box."""
        rng, shape = self.rng, parents.starts.shape
        moves = rng.uniform(-1, 1, shape) * (
            rng.random(shape) <= rng.uniform(0.2, 1.2, (shape[0], 1))
        )
        starts = (parents.starts + radius * np.ptp(self.box, axis=0) * moves).clip(*self.box)
        units = np.append(1 / self.scale, 1)
        size = np.linalg.norm(parents.switches / units, axis=1, keepdims=True)
        switches = parents.switches + radius / 2 * size * units * rng.normal(
            size=parents.switches.shape
        )
        flips = np.where(rng.random(parents.amplitudes.shape) < _FLIPPED, -1, 1)
        return replace(
            parents, starts=starts, switches=switches, amplitudes=flips * parents.amplitudes
        )


def lowest(margins: np.ndarray, count: int) -> np.ndarray:
    """About so many rows of margins [S, K], the lowest of each margin first.

    Of rows that tie in a margin, as those that differ only where it does not matter, one is taken.
    """
    each = [np.unique(column, return_index=True)[1] for column in margins.T]
    ranks = np.concatenate([np.arange(len(rows)) for rows in each])
    values = np.concatenate([column[rows] for column, rows in zip(margins.T, each, strict=True)])
    ordered = np.concatenate(each)[np.lexsort((values, ranks))]
    return ordered[np.sort(np.unique(ordered, return_index=True)[1])][:count]
