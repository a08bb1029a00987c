"""A shield: rows that say which proposed actions may take the place of a law's.

After Zhu, Xiong, Magill and Jagannathan, "An inductive synthesis framework for verifiable
reinforcement learning" (2019).
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from distill.laws.law import Law

MAX_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Shield:
    """With readings y and memory m, an action u passes where rows · [y; m; u; 1] ≥ 0."""

    rows: np.ndarray  # [R, n + k + m + 1]

    @classmethod
    def around(cls, law: Law, leeway: np.ndarray) -> "Shield":
        """It passes the actions that are within `leeway` [m] of one law's outputs."""
        outputs, actions = law.matrix, np.eye(len(leeway))
        below = np.column_stack([outputs[:, :-1], -actions, outputs[:, -1] + leeway])
        above = np.column_stack([-outputs[:, :-1], actions, leeway - outputs[:, -1]])
        return cls(np.vstack([below, above]) + 0.0)

    def margins(self, seen: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Each row's [..., R], from the readings and the memory [..., n + k]."""
        return np.concatenate([seen, actions], -1) @ self.rows[:, :-1].T + self.rows[:, -1]

    @np.errstate(all="ignore")
    def guard(
        self, law: Law, seen: np.ndarray, proposed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions to apply [..., m], and where [...] it stepped in.

        A proposal that passes is applied. Otherwise, if the law's action passes, the action goes
        from that toward the proposal as far as it passes. Otherwise it is the law's.
        """
        fallback, finite = law(seen), np.isfinite(proposed).all(-1, keepdims=True)
        wanted = np.where(finite, law.actions.clip(proposed), fallback)
        at_fallback, at_wanted = self.margins(seen, fallback), self.margins(seen, wanted)
        drop = at_fallback - at_wanted
        finite &= np.isfinite(drop).all(-1, keepdims=True)  # an overflow may have the wrong sign
        passes = finite & (at_wanted >= 0).all(-1, keepdims=True)
        share = np.where(at_wanted >= 0, 1, at_fallback / drop).min(-1, keepdims=True)
        partly = finite & (at_fallback >= 0).all(-1, keepdims=True) & (share > 0)
        between = law.actions.clip(fallback + share * (wanted - fallback))
        return np.where(passes, wanted, np.where(partly, between, fallback)), ~passes[..., 0]

    def leeway(self, law: Law) -> np.ndarray | None:
        """Bounds [2, m] on an action that passes, less one law's outputs. They hold zero.

        It is None unless the rows bound that difference, on both sides, whatever the readings are.
        """
        if law.switches:
            return None
        bounds = self._band(law)[0]
        if not np.isfinite(bounds).all():
            return None
        return np.array([bounds[0].clip(max=0), bounds[1].clip(min=0)])

    def beyond_the_leeway(self, law: Law, guard_error: np.ndarray) -> np.ndarray:
        """A guard with that error applies actions within E · |[y; m; 1]| of the `leeway`.

        This is E [m, n + k + 1]. The error goes by the action's size too, and so by itself.
        """
        (bounds, rows), m = self._band(law), law.actions.size
        own = rows, np.arange(-1 - m, -1)
        error = guard_error[rows] / np.abs(self.rows[own])[..., None]
        by_the_action = (guard_error[own] / np.abs(self.rows[own])).max(0)[:, None]
        sizes = np.abs(law.matrix)
        sizes[:, -1] += np.abs(bounds).max(0)
        error = np.delete(error.max(0), own[1], axis=1) + by_the_action * sizes
        return np.where(by_the_action < 0.25, 2 * error, np.inf)

    def _band(self, law: Law) -> tuple[np.ndarray, np.ndarray]:
        """The tightest bounds [2, m] on an action less one law's outputs, and the row of each."""
        m = law.actions.size
        bounds, rows = np.tile([[-np.inf], [np.inf]], m), np.zeros((2, m), int)
        for index in np.flatnonzero(np.count_nonzero(self.rows[:, -1 - m : -1], axis=1) == 1):
            row = self.rows[index]
            action = int(np.flatnonzero(row[-1 - m : -1])[0])
            factor = Fraction(row[-1 - m + action])
            *weights, bias = map(Fraction, law.matrix[action].tolist())
            if all(Fraction(entry) == -factor * w for entry, w in zip(row, weights, strict=False)):
                edge, side = -Fraction(row[-1]) / factor - bias, int(factor < 0)
                if abs(edge) < abs(bounds[side, action]) and abs(edge) < 1e100:
                    bounds[side, action] = np.nextafter(float(edge), (-np.inf, np.inf)[side])
                    rows[side, action] = index
        return bounds, rows
