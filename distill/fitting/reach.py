"""How far a population's worst cases go past the safe box, for a linear plant, in one batch.

This is the proof's bound on a grid of times that thins out as time grows: exact for the first
steps, and then 32 to the octave. It guides the search; `analysis.proof` has the last word.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from distill.analysis.proof import TOLERANCE
from distill.sim.plant import Plant

OCTAVES = 17  # the loop must have settled after 2¹⁷ steps
_UNSTABLE = 1e3


class Reach:
    def __init__(
        self, plant: Plant, gains: list[float], device: torch.device, doublings: int = 6
    ) -> None:
        def tensor(values: np.ndarray | list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)

        n, scale, actions = len(plant.scale), plant.scale, plant.interface.actions
        self._doublings, self._units = doublings, tensor(np.append(scale, 1))
        rows = np.vstack(
            [plant.transition / scale[:, None], np.eye(1, n + actions.size + 1, n + actions.size)]
        )
        self._open = tensor(np.hstack([rows[:, :n] * scale, rows[:, -1:]]))
        self._inputs = tensor(gains)[:, None, None] * tensor(rows[:, n:-1])
        bounded = np.isfinite(plant.safe).any(0)
        self._watched = tensor(np.eye(n, n + 1)[bounded])
        half = (actions.high - actions.low) / 2
        self._action_units = tensor(np.where(np.isfinite(half) & (half > 0), half, 1))[:, None]
        limits = np.stack([actions.low, actions.high]) / self._action_units.cpu().numpy().T
        self._bounds = tensor(np.hstack([(plant.safe / scale)[:, bounded], limits]))
        low, high = plant.initial / scale
        self._centre = tensor(np.append((low + high) / 2, 1))
        self._radii = tensor(
            np.stack([np.append(v, 0) for v in ((high - low) / 2, plant.disturbance / scale)], 1)
        )
        strides = np.repeat(2.0 ** np.arange(1, OCTAVES - doublings + 1), 2 ** (doublings - 1))
        self._strides = tensor(np.append(np.ones(2**doublings), strides))[:, None]

    def excess(self, matrices: Tensor) -> Tensor:
        """The scaled excess [P, k] past each bounded state's box, then each action's limits.

        A loop that does not settle gets a large figure that falls with its growth rate.
        """
        per_candidate = (
            len(self._inputs) * len(self._strides) * self._bounds.shape[1] * len(self._units)
        )
        return torch.cat(
            [self._excess(part) for part in matrices.split(max(2**24 // per_candidate, 1))]
        )

    def violation(self, matrices: Tensor) -> Tensor:
        """Zero [P] where the worst case is within all bounds, and else positive."""
        return (self.excess(matrices) - TOLERANCE).clamp(min=0).sum(1)

    def _excess(self, matrices: Tensor) -> Tensor:
        laws = matrices * self._units
        power = self._open + self._inputs @ laws[:, None]  # [P, gains, n + 1, n + 1]
        growth = _growth(power[..., :-1, :-1]).amax(1)
        grid = torch.cat([self._watched.expand(len(laws), -1, -1), laws / self._action_units], 1)
        grid, k = grid[:, None].expand(-1, power.shape[1], -1, -1), grid.shape[1]
        for _ in range(self._doublings):  # rows · Mᵗ for t = 0, 1, 2, ...
            grid, power = torch.cat([grid, grid @ power], 2), power @ power
        seen = [grid]
        for _ in range(OCTAVES - self._doublings):
            halved = grid.unflatten(2, (-1, k))[:, :, ::2].flatten(2, 3)
            seen.append(halved @ power)
            # What has died out is set to zero, before it becomes denormal and slow.
            grid, power = torch.cat([halved, seen[-1]], 2), hardshrink(power @ power, 1e-40)
        rows = torch.cat(seen, 2).unflatten(2, (-1, k))
        middle = rows @ self._centre
        spread, pushes = (rows.abs_() @ self._radii).unbind(-1)
        reach = spread + pad((pushes * self._strides).cumsum(2)[:, :, :-1], (0, 0, 1, 0))
        past = torch.maximum(middle + reach - self._bounds[1], self._bounds[0] - middle + reach)
        past = (
            past.amax((1, 2)).nan_to_num(torch.inf).clamp(min=-0.5).log1p().clamp(max=_UNSTABLE / 2)
        )
        unsettled = (growth - np.log(1e-3)).nan_to_num(torch.inf)[:, None]
        return past.where(unsettled <= 0, _UNSTABLE + unsettled.clamp(max=1e12).log1p())


def _growth(power: Tensor) -> Tensor:
    """log |M^(2^OCTAVES)|, by squaring with rescaling."""
    total = power.new_zeros(power.shape[:-2])
    for _ in range(OCTAVES):
        size = torch.linalg.matrix_norm(power).clamp(min=1e-150)
        total, power = 2 * (total + size.log()), power / size[..., None, None]
        power = hardshrink(power @ power, 1e-140)
    return total + torch.linalg.matrix_norm(power).clamp(min=1e-150).log()
