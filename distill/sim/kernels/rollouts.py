"""Closed-loop rollouts of a population, on the fastest kernel that the device has."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distill.core.devices import Chunks, breadth
from distill.core.progress import note
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import is_met
from distill.sim.kernels.closed_loop import clause_owners
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.cuda import CudaKernel
from distill.sim.kernels.first_contact import checked
from distill.sim.kernels.noise import Noise
from distill.sim.kernels.reference import TorchKernel
from distill.sim.starts import Starts

# (P laws, starts [S, n], gains [S], their noise, steps) → [·, P, S].
# The rows are `Figures.results`, and with `finals` the n states after the last step.
Kernel = Callable[[Law, Tensor, Tensor, Noise, int], Tensor]
MAX_COEFFICIENTS = 1500  # straight-line code for more takes minutes to compile
_NOISE_PER_BATCH = 1 << 23
_TRIAL_STARTS, _TRIAL_STEPS = 70, 2  # too few steps for rounding to grow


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
    plant: Plant, device: torch.device, dtype: torch.dtype, finals: bool = False, regions: int = 1
) -> Kernel:
    law = Law.zero(plant.interface.states, plant.interface.actions, regions)
    if law.parameters.size + plant.step_size <= MAX_COEFFICIENTS:
        if device.type == "cpu":
            return CpuKernel(plant, dtype, finals, regions)
        fused = CudaKernel(plant, dtype, finals, regions) if device.type == "cuda" else None
        if fused and fused.compiles_in_time:
            return fused
    loop = plant.name + f" with {regions} regions" * law.switches
    note(f"{loop} is too large for a fused kernel, so rollouts use the slower torch step.")
    return TorchKernel(plant, dtype, finals)


class Rollouts:
    """Unless a `kernel` is given, the device's own is used, once it has agreed with torch.

    All the laws that it runs have the same number of regions.
    """

    def __init__(
        self,
        plant: Plant,
        device: torch.device,
        dtype: torch.dtype,
        kernel: Kernel | None = None,
        finals: bool = False,
    ) -> None:
        self.plant, self.device, self.dtype = plant, device, dtype
        self.kernel, self._finals, self.steps_taken = kernel, finals, 0

    def prepare(self, starts: Starts, steps: int) -> Callable[[Law], Outcome]:
        """Put the starts and their noise on the device once, for many populations to face."""
        inputs = self.inputs(starts, steps)

        def run(laws: Law) -> Outcome:
            self.steps_taken += len(laws) * len(starts) * steps
            laws = laws.map(partial(torch.as_tensor, dtype=self.dtype, device=self.device))
            self.kernel = self.kernel or self._first_contact(laws, starts)
            return self._outcome(self.kernel(laws, *inputs), steps)

        return run

    def inputs(self, starts: Starts, steps: int) -> tuple[Tensor, Tensor, Noise, int]:
        """What a kernel takes after the laws."""
        tensor = partial(torch.tensor, dtype=self.dtype, device=self.device)
        noise = Noise(self.plant, starts, steps, self.device, self.dtype)
        return tensor(starts.states), tensor(starts.gains), noise, steps

    def _first_contact(self, laws: Law, starts: Starts) -> Kernel:
        few = laws.map(lambda own: torch.stack([own[0], 0.7 * own[-1], 0.4 * own[0]]))
        inputs = self.inputs(starts[:: max(len(starts) // _TRIAL_STARTS, 1)], _TRIAL_STEPS)
        reference: Kernel = TorchKernel(self.plant, self.dtype, self._finals)
        return checked(
            lambda: select_kernel(self.plant, self.device, self.dtype, self._finals, laws.regions),
            reference,
            lambda kernel: kernel(few, *inputs).flatten(1),
        )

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
        chunks = Chunks(_NOISE_PER_BATCH * breadth(self.device) ** 2 // (per_start or 1))
        parts = chunks.map(lambda rows: self.prepare(starts[rows], steps)(laws), len(starts))
        return Outcome(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))
