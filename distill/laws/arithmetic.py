"""The arithmetic of exported code, as bounded errors that a proof can take into the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

NumberType = Literal["float64", "float32", "int32"]


@dataclass(frozen=True, eq=False)
class RoundedMap:
    """One of a law's affine maps, as code computes it.

    With v the input, clipped to ± `saturation` and followed by a 1, the code's result is within
    `error` · |v| of `exact` · v. That covers the rounding of the coefficients, of the input, and of
    each operation.
    """

    exact: np.ndarray  # [R, C + 1]
    error: np.ndarray  # [R, C + 1]
    compute: Callable[[np.ndarray], np.ndarray]  # as the code does, for arrays [..., C]
    saturation: np.ndarray  # [C], infinite in floating point
    overflow: float = np.inf  # an input, or a sum of magnitudes, from which on it has no value
    keeps_signs: bool = True  # whether terms that all have one sign never give the other

    def error_within(self, sizes: np.ndarray) -> np.ndarray:
        """[..., R], for inputs of at most those magnitudes [..., C]."""
        return np.asarray(sizes @ self.error[:, :-1].T + self.error[:, -1])


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """How one law's code computes.

    Its guard applies the law's action, or else one that nearly passes: with v = [y; m; u; 1],
    the shield's rows · v ≥ −`guard_error` · |v|.
    """

    number_type: NumberType
    maps: tuple[RoundedMap, ...]  # the law's matrix, and then any memory's update and start
    limits: np.ndarray  # [2, m] of the actions, moved inward to numbers that the type holds
    guard_error: np.ndarray | None  # [R, n + k + m + 1]
