"""The right-hand side of a plant's equations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.plants.expressions import Node, combine, const


@dataclass(frozen=True, eq=False)
class Dynamics:
    """f(x, u, w) = A x + B u + c + nonlinear(x, u) + w, with |w| ≤ `disturbance`.

    It is a rate of change or a next state, as its owner says.
    """

    slopes: np.ndarray  # [A | B], [n, n + m]
    c: np.ndarray  # [n]
    nonlinear: dict[int, Node]  # by state
    disturbance: np.ndarray  # [n]

    @property
    def A(self) -> np.ndarray:
        return self.slopes[:, : len(self.c)]

    @property
    def B(self) -> np.ndarray:
        return self.slopes[:, len(self.c) :]

    @cached_property
    def disturbed(self) -> np.ndarray:
        """The indices [d] of the states that w acts on."""
        return np.flatnonzero(self.disturbance)

    def with_causes(self, chosen: np.ndarray) -> np.ndarray:
        """The `chosen` states [n], and all that they depend on, however remotely."""
        reads = self.slopes != 0
        for row, node in self.nonlinear.items():
            reads[row, list(node.variables())] = True
        while not ((causes := reads[chosen].any(0)[: len(chosen)]) <= chosen).all():
            chosen = chosen | causes
        return chosen

    def __call__(self, x: Any, u: Any, w: Any = None, operations: Operations = NUMPY) -> Any:
        """`w` has one entry per disturbed state, and None stands for no disturbance."""
        both, extra = operations["join"](x, u), []
        if self.nonlinear:
            variables = operations["entries"](both)
            extra = [(i, node.compute(variables, operations)) for i, node in self.nonlinear.items()]
        pushes = [(self.disturbed, w)] if w is not None and len(self.disturbed) else []
        return operations["affine"](self.slopes, self.c, both, [*extra, *pushes])

    def euler(self, dt: float) -> "Dynamics":
        """The next state x + dt · f, where f is a rate."""
        return Dynamics(
            dt * self.slopes + np.eye(*self.slopes.shape),
            dt * self.c,
            {i: combine("mul", const(dt), node) for i, node in self.nonlinear.items()},
            dt * self.disturbance,
        )

    def held(self, dt: float) -> "Dynamics":
        """The exact next state, where f is a linear rate and the action is held for `dt`.

        A held disturbance spreads to other states, so here it is left out.
        """
        from scipy.linalg import expm  # slow to import

        n, width = self.slopes.shape
        rates = np.zeros((width + 1, width + 1))
        rates[:n] = np.column_stack([self.slopes, self.c])
        step = expm(dt * rates)[:n]
        return Dynamics(step[:, :-1], step[:, -1], {}, np.zeros(n))

    def scaled(self, unit: np.ndarray) -> "Dynamics":
        """The linear part, for states measured in `unit` [n]."""
        slopes = np.hstack([self.A / unit[:, None] * unit, self.B / unit[:, None]])
        return Dynamics(slopes, self.c / unit, {}, self.disturbance / unit)

    def only(self, kept: np.ndarray) -> "Dynamics":
        """The linear part on the states that are `kept` [n], which must not depend on the rest."""
        slopes = np.hstack([self.A[kept][:, kept], self.B[kept]])
        return Dynamics(slopes, self.c[kept], {}, self.disturbance[kept])
