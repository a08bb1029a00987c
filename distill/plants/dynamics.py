"""The right-hand side of a plant's equations."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.plants.expressions import combine, const
from distill.plants.formulas import Formula


@dataclass(frozen=True, eq=False)
class Dynamics(Formula):
    """f(x, u, w) = A x + B u + c + nonlinear(x, u) + E w, with |w| ≤ `noise_bound`.

    It is a rate of change or a next state, as its owner says. u is all that is held for a period.
    `slopes` is [A | B].
    """

    E: np.ndarray  # [n, d]
    noise_bound: np.ndarray  # [d]

    @property
    def A(self) -> np.ndarray:
        return self.slopes[:, : len(self.c)]

    @property
    def B(self) -> np.ndarray:
        return self.slopes[:, len(self.c) :]

    @property
    def D(self) -> np.ndarray:
        """E for disturbances within ±1."""
        return self.E * self.noise_bound

    @cached_property
    def disturbed(self) -> np.ndarray:
        """The indices of the states that w acts on."""
        return np.flatnonzero(self.E.any(1))

    @cached_property
    def _mixing(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The map from w to those states, or None where each has its own entry as it is."""
        rows = self.E[self.disturbed]
        return None if np.array_equal(rows, np.eye(len(rows))) else (rows, np.zeros(len(rows)))

    def __call__(self, x: Any, u: Any, w: Any = None, operations: Operations = NUMPY) -> Any:
        """None stands for no disturbance."""
        pushes = []
        if w is not None and len(self.disturbed):
            pushes = [
                (self.disturbed, operations["affine"](*self._mixing, w) if self._mixing else w)
            ]
        return self.compute(operations["join"](x, u), operations, pushes)

    def euler(self, dt: float) -> "Dynamics":
        """The next state x + dt · f, where f is a rate. Its w is dt times this one's."""
        return replace(
            self,
            slopes=dt * self.slopes + np.eye(*self.slopes.shape),
            c=dt * self.c,
            nonlinear={i: combine("mul", const(dt), node) for i, node in self.nonlinear.items()},
            noise_bound=dt * self.noise_bound,
        )

    def held(self, dt: float) -> "Dynamics":
        """The exact next state, where f is a linear rate, and u and w are held for `dt`."""
        from scipy.linalg import expm  # slow to import

        (n, width), rates = self.slopes.shape, np.column_stack([self.slopes, self.c, self.E])
        # A large input column would otherwise set the scaling, and cost the rest its accuracy.
        sizes = np.append(np.ones(n), np.abs(dt * rates[:, n:]).max(0).clip(min=1))
        with np.errstate(all="ignore"):
            square = np.pad(dt * rates / sizes, ((0, len(sizes) - n), (0, 0)))
            step = expm(square)[:n] * sizes if np.isfinite(square).all() else np.nan * rates
        return replace(self, slopes=step[:, :width], c=step[:, width], E=step[:, width + 1 :])
