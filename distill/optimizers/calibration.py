"""Choosing the size of parameter noise by its effect on the actions.

The noise is from Plappert et al., arXiv 1706.01905.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from distill.core.errors import DistillError, warn
from distill.core.progress import note
from distill.core.spaces import Actions

_TOLERANCE = 0.02  # of the target


class Calibration(NamedTuple):
    sigma: float
    distance: float
    reached: bool  # false where saturation puts the target out of reach


def calibrate(
    act: Callable[[Tensor], Tensor], params: Tensor, noise: Tensor, target: float
) -> Calibration:
    """Bisect on σ until `params + σ · noise` moves the actions by `target`.

    `act` maps parameters [P, D] to actions [P, B, m], and the distance is the mean Euclidean one.
    `noise` [P, D] is one draw, held fixed. `params` [D] is never written to.
    """
    from scipy.optimize import bisect  # slow to import, and few runs come here

    original = act(params[None])
    tried: list[Calibration] = []

    @cache
    def miss(level: float) -> float:
        """For σ = 0.1 · 4^level. Within the tolerance it is zero, where bisection stops."""
        sigma = 0.1 * 4**level
        distance = (act(params + sigma * noise) - original).norm(dim=-1).mean().item()
        tried.append(Calibration(sigma, distance, abs(distance - target) <= _TOLERANCE * target))
        return 0.0 if tried[-1].reached else -1.0 if distance < target else 1.0

    toward = -miss(0)
    if beyond := next((k * toward for k in range(1, 40) if miss(k * toward) != miss(0)), None):
        bisect(miss, beyond - toward, beyond, disp=False)
    if tried[-1].reached:
        return tried[-1]
    # Give the smallest σ that does about as well as any, not one that runs off to infinity.
    least = min(abs(trial.distance - target) for trial in tried if math.isfinite(trial.distance))
    near = [trial for trial in tried if abs(trial.distance - target) <= least + _TOLERANCE * target]
    return min(near)


def sigma_for_action_noise(
    actions: Actions, act: Callable[[Tensor], Tensor], params: Tensor, noise: Tensor, target: float
) -> float:
    """`calibrate`, where the user asked for it."""
    if actions.discrete:
        raise DistillError("--action-noise is a distance between continuous actions; use --sigma.")
    found = calibrate(act, params, noise, target)
    if not found.reached:
        warn(f"The action limits put a noise of {target:g} out of reach.")
    note(f"Sigma {found.sigma:.3g} moves the actions by {found.distance:.3g}.")
    return found.sigma
