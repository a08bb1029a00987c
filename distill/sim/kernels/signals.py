"""The signals of a rollout's starts, in the few numbers that they are generated from."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distill.core.seeds import SIGNAL, keys_of
from distill.loops.scenarios import Draws, Scenarios
from distill.sim.tensors import uniform


class Signals:
    """For S starts and d signals. Each value is held for `hold` steps.

    Drawn ones are `seeds.uniform` of each start's entry of `keys` [S]. For scenarios, that entry is
    a column of `courses` [T, d, C].
    """

    def __init__(
        self,
        starts: Draws | Scenarios,
        d: int,
        steps: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._drawn, self._steps = isinstance(starts, Draws), steps
        if isinstance(starts, Draws):
            courses, keys, self.hold = np.zeros((1, d, 1)), keys_of(starts.seeds, SIGNAL), 1
        else:
            courses, keys, self.hold = starts.course_table(steps)
        self.keys = torch.tensor(keys, device=device)
        self.courses = torch.tensor(courses, dtype=dtype, device=device)

    @cached_property
    def table(self) -> Tensor:
        """All of them [T, d, S], for a kernel that reads them. Step t takes row t // `hold`."""
        if not self._drawn:
            return self.courses.gather(2, self.keys.expand(*self.courses.shape[:2], -1))
        values = uniform(self.keys, range(self._steps), self.courses.shape[1]).mT
        return values.to(self.courses.dtype).contiguous()
