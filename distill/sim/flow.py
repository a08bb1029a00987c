"""The path of a continuous plant while its inputs are held, with each episode's error checked."""

from dataclasses import dataclass

import numpy as np

from distill.plants.plant import Plant
from distill.plants.stepping import FEWEST_SUBSTEPS, TOLERANCE, Exact, RungeKutta

_SPARE_ATTEMPTS = 200  # of smaller steps in one path, which is enough to cross a few switches


@dataclass(frozen=True)
class Flow:
    """What each of B episodes holds for one period."""

    stepping: Exact | RungeKutta
    held: np.ndarray  # [B, ·], as the plant's equations take it
    noise: np.ndarray  # [B, d]
    ranges: np.ndarray  # [B, n], how far each state has moved so far
    checked: np.ndarray  # [B]; `path` clears it where the tolerance cannot be met

    def __getitem__(self, rows: np.ndarray) -> "Flow":
        columns = self.held, self.noise, self.ranges, self.checked
        return Flow(self.stepping, *(column[rows] for column in columns))

    @property
    def count(self) -> int:
        """The steps of a path that shows what happens within a whole period."""
        stepping = self.stepping
        if isinstance(stepping, RungeKutta) and stepping.ranges is not None:
            return stepping.substeps
        return max(stepping.substeps + stepping.substeps % 2, FEWEST_SUBSTEPS)

    def path(self, x: np.ndarray, share: np.ndarray | float, count: int) -> np.ndarray:
        """The states [count + 1, B, n] from x on, evenly over a `share` [B] of the period.

        `count` is even. Half as many steps, of twice the length, give the error (Richardson).
        """
        h = np.reshape(share, (-1, 1)) * self.stepping.dt / count
        nodes = self._steps(x, h, count)
        if isinstance(self.stepping, Exact) or self.stepping.ranges is None:
            return nodes
        errors = (nodes[-1] - self._steps(x, 2 * h, count // 2)[-1]) / 15
        fine = (np.abs(errors) <= self._tolerance(x, nodes[-1])).all(1)
        nodes[-1, fine] += errors[fine]
        if len(rows := np.flatnonzero(~fine & self.checked & np.isfinite(x).all(1))):
            better, done = self[rows]._adaptive(
                x[rows], np.broadcast_to(h, (len(x), 1))[rows], count
            )
            nodes[:, rows[done]], self.checked[rows] = better[:, done], done
        if self.stepping.rates.switches:
            self.checked[self._stalled(nodes[-2], nodes[-1], h)] = False
        return nodes

    def _stalled(self, before: np.ndarray, after: np.ndarray, h: np.ndarray) -> np.ndarray:
        """Next to a switch the stages can cancel at any h, which the estimate cannot see."""
        first, last = (h * self.stepping.rates(x, self.held, self.noise) for x in (before, after))
        due = np.minimum(np.abs(first), np.abs(last)) * (first * last > 0)
        return np.asarray(
            (4 * np.abs(after - before) + self._tolerance(before, after) < due).any(1)
        )

    def _steps(self, x: np.ndarray, h: np.ndarray, count: int) -> np.ndarray:
        nodes = [np.asfortranarray(x)]
        for _ in range(count):
            nodes.append(self._step(nodes[-1], h))
        return np.stack([node.T for node in nodes]).swapaxes(1, 2)

    def _step(self, x: np.ndarray, h: np.ndarray) -> np.ndarray:
        stepping, u, w = self.stepping, np.asfortranarray(self.held), self.noise
        if isinstance(stepping, RungeKutta):
            return stepping.over(h.item() if len(h) == 1 else h, x, u, w)
        if len(h) == 1:
            return stepping.over(h.item())(x, u, w)
        after = np.empty_like(x)
        for span in np.unique(h).tolist():
            rows = h[:, 0] == span
            after[rows] = stepping.over(span)(x[rows], u[rows], w[rows])
        return after

    def _tolerance(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The plant's usual ranges add a little, for a state that has not yet moved."""
        assert isinstance(self.stepping, RungeKutta) and self.stepping.ranges is not None
        moved = self.ranges + np.abs(end - start) + 1e-3 * self.stepping.ranges
        return TOLERANCE * moved + 1e-14 * np.abs(end) + 1e-18

    def _adaptive(self, start: np.ndarray, h: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
        """The same path, where each episode sizes its own steps; and which reached its end."""
        nodes, x = np.repeat(start[None], count + 1, axis=0), start.copy()
        time, stride = np.zeros(len(x)), np.full(len(x), 0.5)  # in units of h
        for _ in range(2 * count + _SPARE_ATTEMPTS):
            if not len(rows := np.flatnonzero(time < count)):
                break
            own, node = self[rows], np.floor(time[rows]) + 1
            end = np.minimum(time[rows] + stride[rows], node)
            span = (end - time[rows])[:, None] * h[rows]
            after = own._step(own._step(x[rows], span / 2), span / 2)
            gap = after - own._step(x[rows], span)
            # At a switch the gap is about the error, where elsewhere it is 15 times that.
            excess = np.nan_to_num(np.abs(gap) / own._tolerance(start[rows], after), nan=np.inf)
            good = (excess := excess.max(1)) <= 1
            stride[rows] = (end - time[rows]) * (0.8 * excess**-0.2).clip(0.2, 10)
            x[rows[good]], time[rows[good]] = (after + gap / 15)[good], end[good]
            nodes[node[good].astype(int), rows[good]] = x[rows[good]]
        return nodes, time >= count


def at_substeps(plant: Plant, x: np.ndarray, u: np.ndarray, w: np.ndarray) -> np.ndarray:
    """A continuous plant's state at every substep, in order, of the periods from x [T, n]."""
    stepping = plant.stepping
    assert isinstance(stepping, Exact | RungeKutta)
    flow = Flow(stepping, u, w, np.zeros_like(x), np.ones(len(x), bool))
    with np.errstate(all="ignore"):
        return flow.path(x, 1.0, flow.count)[:-1].swapaxes(0, 1).reshape(-1, x.shape[1])
