"""Closed-loop rollouts of a population, on the fastest kernel that the device has."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.devices import Chunks, breadth
from distill.core.errors import DistillWarning
from distill.core.progress import note
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import natural_scale
from distill.loops.scenarios import Draws, Scenarios, hold_of
from distill.plants.requirements import is_met
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.cuda import CudaKernel
from distill.sim.kernels.reference import TorchKernel
from distill.sim.kernels.rollout import Purpose, watched_clauses
from distill.sim.kernels.self_test import self_tested
from distill.sim.kernels.signals import Signals

# (P laws, `Code.inputs` [·, S], their signals, steps) → `Rollout.results` [·, P, S]
Kernel = Callable[[Law, Tensor, Signals, int], Tensor]
MAX_COEFFICIENTS = 1500  # straight-line code for more is slow to compile
_SIGNALS_PER_BATCH = 1 << 21  # so few that the allocator uses their memory again
_WHOLE_VECTORS = 32  # starts, which no kernel has to pad
_TRIAL_STARTS, _TRIAL_STEPS = 70, 2  # too few steps for rounding to grow
_NUDGE = 0.01  # of each entry's usual size


class Outcome(NamedTuple):
    """The figures are [P, S], for candidates and starts."""

    cost: Tensor  # summed up to and with the step that leaves; without the plant's unsafe_cost
    margins: Tensor  # [P, S, ·]: `Figures.box` and then each clause's, had the episode gone on
    length: Tensor  # up to and with the step at which the first of those margins breaks
    lasted: Tensor  # the same, for any of them
    final: Tensor  # [P, S, N], the last states; [P, S, 0] in a rollout for its cost

    @property
    def margin(self) -> Tensor:
        return self.margins.amin(-1)

    @property
    def left(self) -> Tensor:
        return ~is_met(self.margins[..., 0])

    @property
    def failed(self) -> Tensor:
        return ~is_met(self.margin)


def _can_be_fused(loop: ClosedLoop) -> bool:
    return bool(loop.law.parameters.shape[-1] + loop.plant.step_size <= MAX_COEFFICIENTS)


def select_kernel(
    loop: ClosedLoop, device: torch.device, dtype: torch.dtype, purpose: Purpose
) -> Kernel:
    if _can_be_fused(loop):
        if device.type == "cpu":
            return CpuKernel(loop, dtype, purpose)
        fused = CudaKernel(loop, dtype, purpose) if device.type == "cuda" else None
        if fused and fused.compiles_in_time:
            return fused
    regions = f" with {loop.law.regions} regions" if loop.law.switches else ""
    note(
        f"{loop.plant.name}{regions} is too large for a fused kernel, "
        "so rollouts use the slower torch step."
    )
    return TorchKernel(loop, dtype, purpose)


def runs_well(loop: ClosedLoop, dtype: torch.dtype, purpose: Purpose, device: torch.device) -> bool:
    """Whether a GPU has a fused kernel that works, or the loop is too large for any."""
    if not _can_be_fused(loop):
        return True
    rollouts, laws = Rollouts(loop, device, dtype, purpose), loop.law.numpy()[None]
    starts = loop.within_initial(
        np.random.default_rng(0).uniform(-1, 1, (_TRIAL_STARTS, loop.size))
    )
    trial: Draws | Scenarios = Draws(starts, np.arange(len(starts)))
    if purpose != "cost":
        trial = Scenarios.steady(starts, loop.calm(starts))
    with warnings.catch_warnings(action="ignore", category=DistillWarning), suppress(Exception):
        if CudaKernel(loop, dtype, purpose).compiles_in_time:
            rollouts.once(laws, trial, _TRIAL_STEPS)
    return isinstance(rollouts.kernel, CudaKernel)


class Rollouts:
    """Of the loop under any laws of the same shape as its own.

    Unless a `kernel` is given, the device's own is used, once it has agreed with torch.
    """

    def __init__(
        self,
        loop: ClosedLoop,
        device: torch.device,
        dtype: torch.dtype,
        purpose: Purpose,
        kernel: Kernel | None = None,
    ) -> None:
        self.loop, self.device, self.dtype, self.purpose = loop, device, dtype, purpose
        self.kernel, self.steps_taken = kernel, 0

    def prepare(self, starts: Draws | Scenarios, steps: int) -> Callable[[Law], Outcome]:
        """Put the starts and their signals on the device once, for many populations to face."""
        inputs = self.inputs(starts, steps)

        def run(laws: Law) -> Outcome:
            self.steps_taken += len(laws) * len(starts) * steps
            laws = laws.map(partial(torch.as_tensor, dtype=self.dtype, device=self.device))
            self.kernel = self.kernel or self._tested_kernel(laws, starts)
            return self._outcome(self.kernel(laws, *inputs), steps)

        return run

    def inputs(self, starts: Draws | Scenarios, steps: int) -> tuple[Tensor, Signals, int]:
        """What a kernel takes after the laws."""
        assert isinstance(starts, Draws) == (self.purpose == "cost")
        rows, d = starts.starts, len(self.loop.signals)
        if d and isinstance(starts, Scenarios):
            rows = np.hstack([rows, starts.switches, starts.amplitudes])
        tensor = torch.tensor(np.ascontiguousarray(rows.T), dtype=self.dtype, device=self.device)
        return tensor, Signals(starts, d, steps, self.device, self.dtype), steps

    def _tested_kernel(self, laws: Law, starts: Draws | Scenarios) -> Kernel:
        few = laws.map(lambda rows: torch.stack([rows[0], 0.7 * rows[-1], 0.4 * rows[0]]))
        some = starts[:: max(len(starts) // _TRIAL_STARTS, 1)]
        # Round numbers lie on switches and ties, where rounding may go either way.
        shares = np.random.default_rng(0).uniform(-_NUDGE, _NUDGE, some.starts.shape)
        nudged = some.starts + shares * natural_scale(self.loop.under(self.loop.law.numpy()))
        inputs = self.inputs(replace(some, starts=nudged), _TRIAL_STEPS)
        reference: Kernel = TorchKernel(self.loop, self.dtype, self.purpose)
        return self_tested(
            lambda: select_kernel(self.loop, self.device, self.dtype, self.purpose),
            reference,
            lambda kernel: kernel(few, *inputs).flatten(1),
        )

    def _outcome(self, results: Tensor, steps: int) -> Outcome:
        cost, box, length = results[:3]
        if not (watched := watched_clauses(self.loop.plant, self.purpose)):
            return Outcome(cost, box[..., None], length, length, results[3:].permute(1, 2, 0))
        clauses, final = results[4 : 4 + len(watched)], results[4 + len(watched) :]
        for margin, (each, schedule) in zip(clauses, watched, strict=True):
            if schedule.some and each.window.last > steps:  # it is not due, so not yet missed
                margin.clamp_(min=1)
        margins = torch.cat([box[None], clauses]).permute(1, 2, 0)
        return Outcome(cost, margins, length, results[3], final.permute(1, 2, 0))

    def once(self, laws: Law, starts: Draws | Scenarios, steps: int) -> Outcome:
        """For many starts and steps: their signals are made a batch at a time."""
        rows = steps
        if isinstance(starts, Scenarios):
            rows = steps // hold_of(steps) if any(starts.courses) else 1
        size = (
            _SIGNALS_PER_BATCH * breadth(self.device) ** 2 // (rows * len(self.loop.signals) or 1)
        )
        size = max(size // _WHOLE_VECTORS, 1) * _WHOLE_VECTORS
        parts = Chunks(size).map(lambda at: self.prepare(starts[at], steps)(laws), len(starts))
        return Outcome(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))
