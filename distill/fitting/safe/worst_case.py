"""How far a population's worst cases go past the safe box, for a linear plant, in one batch.

This is the proof's bound on a grid of times that thins out as time grows: exact for the first
steps, and then 32 to the octave. It guides the search; `verification.linear` has the last word.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from distill.core.devices import Chunks
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.stepping import FEWEST_SUBSTEPS
from distill.sim.linearisation import feedback
from distill.verification.linear import SLACK_SHARE

MAX_STATES = 64
_UNSTABLE = 1e3


class WorstCase:
    """The loop must have settled after 2^`octaves` steps. The first 2^`doublings` are exact."""

    def __init__(
        self,
        plant: Plant,
        gains: list[float],
        device: torch.device,
        doublings: int = 6,
        octaves: int = 17,
    ) -> None:
        def tensor(values: np.ndarray | list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)

        n, safe, actions = plant.states, plant.safe, plant.interface.actions
        self._plant, self._doublings, self._octaves = plant, doublings, octaves
        self._units = tensor(np.append(safe.unit, 1))
        # States are in the safe box's unit, and a constant 1 is appended to carry the bias.
        f = plant.transition.scaled(safe.unit)
        self._open = tensor(np.block([[f.A, f.c[:, None]], [np.zeros(n), 1]]))
        self._inputs = tensor(gains)[:, None, None] * pad(tensor(f.B), (0, 0, 0, 1))

        half = np.where(actions.half_range > 0, actions.half_range, 1)
        self._action_units = tensor(half)[:, None]
        box = (safe.faces(SLACK_SHARE) / safe.unit)[:, safe.bounded]
        # The bounded states at each sample, and for a continuous plant at some instants after it.
        instants = np.arange(1, FEWEST_SUBSTEPS if plant.continuous else 0) / FEWEST_SUBSTEPS
        later = [
            plant.dynamics.scaled(safe.unit).held(t * (plant.interface.dt or 0)) for t in instants
        ]
        rows = [np.eye(n, n + 1), *(np.column_stack([g.A, g.c]) for g in later)]
        self._watched = tensor(np.array(rows)[:, safe.bounded]).flatten(0, 1)
        through = tensor(np.array([0 * f.B, *(g.B for g in later)])[:, safe.bounded]).flatten(0, 1)
        self._through = tensor(gains)[:, None, None] * through
        pushed = (np.outer([1, -1], np.abs(g.D[safe.bounded]).sum(1)) for g in later)
        self._bounds = tensor(np.hstack([box, *(box + by for by in pushed), actions.limits / half]))

        low, high = plant.initial / safe.unit
        self._centre = tensor(np.append((low + high) / 2, 1))
        self._radius, self._noise = (
            tensor(np.append((high - low) / 2, 0)),
            pad(tensor(f.D), (0, 0, 0, 1)),
        )
        strides = np.repeat(2.0 ** np.arange(1, octaves - doublings + 1), 2 ** (doublings - 1))
        self._strides = tensor(np.append(np.ones(2**doublings), strides))[:, None]
        grid = len(gains) * 2**doublings * self._bounds.shape[1] * (n + 1)
        self._chunks = Chunks((1 << 19 if device.type == "cpu" else 1 << 26) // grid)

    def excess(self, laws: Law) -> Tensor:
        """The scaled excess [P, k] past each bounded state's box, then each action's limits.

        A loop that does not settle gets a large figure that falls with its growth rate.
        """
        weights, bias = feedback(self._plant, laws)
        matrices = torch.cat([weights, bias[..., None]], -1)
        return torch.cat(self._chunks.map(lambda part: self._excess(matrices[part]), len(laws)))

    def violation(self, laws: Law) -> Tensor:
        """Zero [P] where the worst case is within all bounds, and else positive."""
        return self.excess(laws).clamp(min=0).sum(1)

    def _excess(self, matrices: Tensor) -> Tensor:
        laws = matrices * self._units
        power = self._open + self._inputs @ laws[:, None]  # [P, gains, n + 1, n + 1]
        growth = _growth(power[..., :-1, :-1], self._octaves).amax(1)
        outputs = (laws / self._action_units)[:, None].expand(-1, power.shape[1], -1, -1)
        grid = torch.cat([self._watched + self._through @ laws[:, None], outputs], 2)
        k = grid.shape[2]
        for _ in range(self._doublings):  # rows · Mᵗ for t = 0, 1, 2, ...
            grid, power = torch.cat([grid, grid @ power], 2), power @ power
        grid = grid.unflatten(2, (-1, k))
        half, earlier = grid.shape[2] // 4, grid[:, :, ::2].contiguous()
        seen, later, spare = [self._measure(grid)], *(torch.empty_like(earlier) for _ in range(2))
        for _ in range(self._octaves - self._doublings):  # every other time so far, one span later
            torch.matmul(earlier.flatten(2, 3), power, out=later.flatten(2, 3))
            spare[:, :, :half], spare[:, :, half:] = earlier[:, :, ::2], later[:, :, ::2]
            earlier, spare = spare, earlier
            seen.append(self._measure(later))
            power = hardshrink(power @ power, 1e-12)  # before it becomes denormal, and slow
            # Once it has died out nothing changes. A GPU would lose more by being asked.
            if power.device.type == "cpu" and not power[..., :-1, :-1].nan_to_num(0, 0, 0).any():
                break
        middle, radius, *pushes = (torch.cat(part, 2) for part in zip(*seen, strict=True))
        for each in pushes:
            radius[:, :, 1:] += (each * self._strides[: each.shape[2]]).cumsum(2)[:, :, :-1]
        past = torch.maximum(middle - self._bounds[1], self._bounds[0] - middle).add_(radius)
        # Between two samples a peak can rise by an eighth of the second difference. Allow double.
        dense = 2**self._doublings
        past[:, :, dense - 1 : -1] += (
            past[:, :, dense - 2 :].diff(2, 2).nan_to_num().clamp(max=0) / -4
        )
        past = (
            past.amax((1, 2)).nan_to_num(torch.inf).clamp(min=-0.5).log1p().clamp(max=_UNSTABLE / 2)
        )
        unsettled = (growth - np.log(1e-3)).nan_to_num(torch.inf)[:, None]
        return past.where(unsettled <= 0, _UNSTABLE + unsettled.clamp(max=1e12).log1p())

    def _measure(self, rows: Tensor) -> list[Tensor]:
        """Each row's value at the centre, and its radius from the box and from any one step's
        noise. It writes over the rows."""
        middle = rows @ self._centre
        pushes = [(rows @ self._noise).abs_().sum(-1)] if self._noise.numel() else []
        return [middle, rows.abs_() @ self._radius, *pushes]


def _growth(power: Tensor, octaves: int) -> Tensor:
    """log |M^(2^octaves)|, by squaring with rescaling."""
    total = power.new_zeros(power.shape[:-2])
    for _ in range(octaves):
        size = torch.linalg.matrix_norm(power).clamp(min=1e-150)
        total, power = 2 * (total + size.log()), power / size[..., None, None]
        power = hardshrink(power @ power, 1e-140)
    return total + torch.linalg.matrix_norm(power).clamp(min=1e-150).log()
