"""Closed-loop rollouts of a population, on the fastest kernel that the device has."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.progress import note
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import is_met
from distill.sim.kernels.closed_loop import clause_owners
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.cuda import CudaKernel
from distill.sim.kernels.reference import TorchKernel
from distill.sim.starts import Starts

# (P laws, starts [S, n], gains [S], noise [T, d, S], steps) → [·, P, S]; see `hold_bits`.
# The rows are `Figures.results`, and with `finals` the n states after the last step.
Kernel = Callable[[Law, Tensor, Tensor, Tensor, int], Tensor]
MAX_COEFFICIENTS = 1500  # straight-line code for more takes minutes to compile
_NOISE_PER_BATCH = 1 << 23


class Outcome(NamedTuple):
    """The figures are [P, S], for candidates and starts."""

    cost: Tensor  # summed up to and with the step that leaves; without the plant's unsafe_cost
    margins: Tensor  # [P, S, ·]: the safe box's and then each clause's, had the episode gone on
    length: Tensor  # up to and with the step that leaves the safe box
    lasted: Tensor  # the same, for any failure
    final: Tensor  # [P, S, n], the last states; [P, S, 0] unless they were asked for

    @property
    def margin(self) -> Tensor:
        return self.margins.amin(-1)

    @property
    def left(self) -> Tensor:
        return ~is_met(self.margins[..., 0])

    @property
    def failed(self) -> Tensor:
        return ~is_met(self.margin)


def select_kernel(
    plant: Plant, device: torch.device, dtype: torch.dtype, finals: bool = False
) -> Kernel:
    law = plant.interface.actions.size * (plant.interface.states + 1)
    if law + plant.step_size > MAX_COEFFICIENTS:
        return TorchKernel(plant, dtype, finals)
    if device.type == "cpu":
        return CpuKernel(plant, dtype, finals)
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        return CudaKernel(plant, dtype, finals)
    note(f"There is no fused kernel for {device} here, so rollouts use the slower torch step.")
    return TorchKernel(plant, dtype, finals)


class Rollouts:
    def __init__(
        self,
        plant: Plant,
        device: torch.device,
        dtype: torch.dtype,
        kernel: Kernel | None = None,
    ) -> None:
        self.plant, self.device, self.dtype = plant, device, dtype
        self._kernel = kernel or select_kernel(plant, device, dtype)
        self.steps_taken = 0

    def prepare(self, starts: Starts, steps: int) -> Callable[[Law], Outcome]:
        """Put the starts and their noise on the device once, for many populations to face."""
        disturbed = len(self.plant.disturbed)
        noise = starts.noise(self.plant, steps) if disturbed else np.zeros((0, len(starts), 0))
        arrays = starts.states, starts.gains, np.ascontiguousarray(noise.swapaxes(1, 2))
        states, gains, draws = (
            torch.tensor(a, dtype=self.dtype, device=self.device) for a in arrays
        )

        def run(laws: Law) -> Outcome:
            self.steps_taken += len(laws) * len(states) * steps
            laws = laws.map(partial(torch.as_tensor, dtype=self.dtype, device=self.device))
            return self._outcome(self._kernel(laws, states, gains, draws, steps), steps)

        return run

    def _outcome(self, results: Tensor, steps: int) -> Outcome:
        cost, box, length, *rest = results
        if not (owners := clause_owners(self.plant)):
            return Outcome(cost, box[..., None], length, length, results[3:].permute(1, 2, 0))
        # A goal that is not yet due has not been missed.
        clauses = [
            margin.clamp(min=1) if owner.window.some and owner.window.last > steps else margin
            for owner, margin in zip(owners, rest[1:], strict=False)
        ]
        final = results[4 + len(owners) :].permute(1, 2, 0)
        return Outcome(cost, torch.stack([box, *clauses], -1), length, rest[0], final)

    def once(self, laws: Law, starts: Starts, steps: int) -> Outcome:
        """For many starts and steps: their noise is made a batch at a time."""
        per_start = len(starts.noise_steps(steps)) * len(self.plant.disturbed)
        size = max(_NOISE_PER_BATCH // (per_start or 1), 1)
        cuts = range(0, len(starts), size)
        parts = [self.prepare(starts[at : at + size], steps)(laws) for at in cuts]
        return Outcome(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))
