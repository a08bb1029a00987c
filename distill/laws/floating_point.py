"""The rounding errors of a law in IEEE floating point. docs/deploying.md has the argument.

The bounds on sums are those of Higham, "Accuracy and stability of numerical algorithms" (2002),
section 3.1. They hold in any order of summation, with or without fused multiply-adds.
"""

from typing import Literal

import numpy as np

from distill.core.errors import DistillError
from distill.laws.arithmetic import Arithmetic, RoundedMap
from distill.laws.law import Law
from distill.laws.shield import Shield

_MORE_IN_A_GUARD = 7  # roundings: three in the share of the way, three in the action, one to spare


@np.errstate(over="ignore")
def floating_point(
    law: Law, shield: Shield | None, number_type: Literal["float64", "float32"]
) -> Arithmetic:
    matrices = [*law.matrices, *([shield.rows] if shield else [])]
    if not all(np.isfinite(matrix.astype(number_type)).all() for matrix in matrices):
        raise DistillError(f"A coefficient is too large for {number_type}.")
    maps = tuple(_rounded_map(matrix, number_type) for matrix in law.matrices)
    limits = _moved_inward(law.actions.limits, number_type)
    guard_error = _guard_error(law, shield, maps[0], limits, number_type) if shield else None
    return Arithmetic(number_type, maps, limits, guard_error)


def _rounded_map(matrix: np.ndarray, number_type: str) -> RoundedMap:
    stored, numbers = matrix.astype(number_type), np.finfo(number_type)

    def compute(v: np.ndarray) -> np.ndarray:
        return np.asarray(v.astype(number_type) @ stored[:, :-1].T + stored[:, -1], float)

    # Below this, adding it to any finite number, such as a proposal, cannot overflow either.
    overflow = float(numbers.max) * float(numbers.eps) / 8
    unsaturated = np.full(matrix.shape[1] - 1, np.inf)
    return RoundedMap(matrix, _error(matrix, number_type), compute, unsaturated, overflow)


def _error(matrix: np.ndarray, number_type: str, more_roundings: int = 0) -> np.ndarray:
    """Each term is rounded as an input, as a product, and in each addition that follows.

    A rounding counts as a whole unit in the last place, which is twice what it is to nearest. A
    number too small to be normal may be flushed to zero.
    """
    stored, numbers = matrix.astype(number_type).astype(float), np.finfo(number_type)
    sizes, eps, tiny = np.abs(stored), float(numbers.eps), float(numbers.tiny)
    reads = matrix[:, :-1].any(1)  # a row that does not is its bias, with no operation on it
    roundings = reads * (np.count_nonzero(stored, axis=1) + 1 + more_roundings)
    if number_type == "float64" and not more_roundings:
        # A copy of one input is exact. The input's own rounding takes it past no bound that is a
        # double, and is less than what a proof allows for its own.
        roundings *= ~((np.count_nonzero(stored, axis=1) == 1) & (sizes.sum(1) == 1))
    error = np.abs(stored - matrix) + sizes * ((sizes < tiny) + eps * roundings[:, None])
    error[:, -1] += 2 * roundings * tiny * (1 + sizes[:, :-1].sum(1))
    return np.asarray(error)


def _guard_error(
    law: Law, shield: Shield, outputs: RoundedMap, limits: np.ndarray, number_type: str
) -> np.ndarray:
    """A blend of the law's action and a proposal has the errors of the margins at both.

    Those go by the size of the blend, and by twice that of the law's action.
    """
    m = law.actions.size
    error = _error(shield.rows, number_type, _MORE_IN_A_GUARD)
    sizes = (np.abs(outputs.exact) + outputs.error).reshape(law.regions, -1, law.matrix.shape[1])
    action_sizes = sizes[:, -m:].max(0)
    action_sizes[:, -1] += np.abs(np.clip(0, *limits))
    by_the_law = 2 * error[:, -1 - m : -1] @ action_sizes
    return np.asarray(error + np.insert(by_the_law, [-1] * m, 0, axis=1))


def _moved_inward(limits: np.ndarray, number_type: str) -> np.ndarray:
    low, high = limits.astype(number_type)
    low = np.where(np.isfinite(low) & (low < limits[0]), np.nextafter(low, np.inf), low)
    high = np.where(np.isfinite(high) & (high > limits[1]), np.nextafter(high, -np.inf), high)
    return np.array([np.minimum(low, high), high], float)
