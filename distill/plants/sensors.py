"""What a law reads of a plant."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.plants.formulas import Formula


@dataclass(frozen=True, eq=False)
class Sensors:
    """reading = round(exact + error), to a multiple of `resolution`, with |error| ≤ `noise`.

    A resolution of zero stands for no rounding.
    """

    exact: Formula
    noise: np.ndarray  # [s]
    resolution: np.ndarray  # [s]
    of_the_observations: bool  # whether `exact` is just what the teacher sees

    @cached_property
    def inexact(self) -> np.ndarray:
        """The indices of those that have noise or are rounded."""
        return np.flatnonzero(self.noise + self.resolution)

    @cached_property
    def _maps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the shares of the `inexact` ones: to their noise, and to a share for every one."""
        placing = np.eye(len(self.noise))[:, self.inexact]
        return np.diag(self.noise[self.inexact]), placing, np.zeros(len(self.noise))

    def read(self, variables: Any, shares: Any, operations: Operations = NUMPY) -> Any:
        """`shares` are the errors of the `inexact` ones, from −1 to 1."""
        affine, (scaling, placing, zero) = operations["affine"], self._maps
        errors = []
        if self.noise.any():
            errors = [(self.inexact, affine(scaling, zero[: len(scaling)], shares))]
        values = self.exact.compute(variables, operations, errors)
        if not self.resolution.any():
            return values
        return operations["round"](values, self.resolution, affine(placing, zero, shares))
