"""Choosing the size of parameter noise by its effect on the actions.

The noise is from Plappert et al., arXiv 1706.01905.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Calibration(NamedTuple):
    sigma: float
    distance: float
    reached: bool  # false where saturation puts the target out of reach


def calibrate(
    act: Callable[[Tensor], Tensor],
    params: Tensor,
    noise: Tensor,
    target: float,
    tolerance: float = 0.02,
) -> Calibration:
    """Bisect on σ until `params + σ · noise` moves the actions by `target`, within `tolerance`.

    `act` maps parameters [P, D] to actions [P, B, m], and the distance is the mean Euclidean one.
    `noise` [P, D] is one draw, held fixed. `params` [D] is never written to.
    """
    original = act(params[None])
    low, high, sigma = 0.0, math.inf, 0.1
    tried: list[Calibration] = []
    for _ in range(40):
        distance = (act(params + sigma * noise) - original).norm(dim=-1).mean().item()
        tried.append(Calibration(sigma, distance, abs(distance - target) <= tolerance * target))
        if tried[-1].reached:
            return tried[-1]
        low, high = (sigma, high) if distance < target else (low, sigma)
        sigma = 4 * low if high == math.inf else math.sqrt(low * high) if low else high / 4
    # Give the smallest σ that does about as well as any, not one that runs off to infinity.
    least = min(abs(trial.distance - target) for trial in tried if math.isfinite(trial.distance))
    near = [trial for trial in tried if abs(trial.distance - target) <= least + tolerance * target]
    return min(near)
