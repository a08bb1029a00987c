"""The disturbances of a rollout's starts, in the few numbers that they are generated from."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distill.core.seeds import DISTURBANCE, keys_of
from distill.plants.disturbances import SquareWave
from distill.plants.plant import Plant
from distill.sim.starts import Starts, hold_of
from distill.sim.tensors import uniform


class Noise:
    """For S starts and d disturbances. Each value is held for `hold` steps.

    A `drawn` one is `seeds.uniform` of the start's entry of `keys` [S], times `amplitudes` [d, S].
    A chosen one is a square wave of `amplitudes` and `half_periods` [d, S], plus the start's entry
    of `keys` as a column of `schedules` [T, d, ·]. One of those two parts is zero.
    """

    def __init__(
        self, plant: Plant, starts: Starts, steps: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.drawn, self.hold = (
            starts.pushes is None,
            1 if starts.pushes is None else hold_of(steps),
        )
        self._steps, self._dtype, d = steps, dtype, len(plant.disturbed)
        signs, halves = np.ones((2, len(starts), d))
        keys, columns = np.zeros(len(starts), np.int64), [np.zeros((1, d))]
        if starts.pushes is None:
            keys = keys_of(starts.seeds, DISTURBANCE)
        elif d:
            at = starts.noise_steps(steps)
            columns = [np.zeros((len(at), d))]
            for index, push in enumerate(starts.pushes):
                if isinstance(push, SquareWave):
                    signs[index], halves[index] = push.sign, push.half_period
                else:
                    signs[index], keys[index] = 0, len(columns)
                    columns.append(push(at) * plant.noise_bound)
        arrays = keys, (signs * plant.noise_bound).T, halves.T, np.stack(columns, -1)
        self.keys, self.amplitudes, self.half_periods, self.schedules = (
            torch.tensor(np.ascontiguousarray(array), device=device) for array in arrays
        )

    @cached_property
    def table(self) -> Tensor:
        """All of them [T, d, S], for a kernel that reads them. Step t takes row t // `hold`."""
        if self.drawn:
            values = uniform(self.keys, range(self._steps), len(self.amplitudes)).mT
            return (values * self.amplitudes).to(self._dtype).contiguous()
        times = torch.arange(0, self._steps, self.hold, device=self.keys.device)
        values = (times[:, None, None] / self.half_periods).floor_().div_(2).frac_()  # 0 or ½
        torch.addcmul(self.amplitudes, values, self.amplitudes, value=-4, out=values)
        return values.add_(self.schedules.index_select(2, self.keys)).to(self._dtype)
