"""Holding the coefficients that the data barely decides to the teacher's own slopes.

Along a direction that the states hardly move in, least squares buys a tiny gain in distance with a
huge coefficient, which the first start or sensor error off the usual path then meets.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, warn
from distill.core.wording import number
from distill.laws.law import Law
from distill.sim.episodes import Trace, frames_of
from distill.task.task import Task
from distill.teachers import teacher as teachers
from distill.teachers.teacher import Teacher

_SAMPLES = 256
_LEAST_SLOPE = 0.03  # of the largest, that a state which the teacher ignores is credited with
_FAR = 3  # times the teacher's steepest slope in a state, beyond which a gain is fragile
_QUIET = 1e-3  # of the actions' spread: a state that cannot move them more is barely excited


@dataclass(frozen=True)
class Anchor:
    weights: Tensor  # [m, n], what to hold to: the mean slopes
    steepest: Tensor  # [n], the largest slope seen in each state
    spread: float  # of the teacher's outputs
    probes: tuple[Tensor, ...] = ()  # the states [S, n] where it was asked, and the slopes there

    def on(self, device: torch.device) -> "Anchor":
        probes = tuple(own.to(device) for own in self.probes)
        return Anchor(self.weights.to(device), self.steepest.to(device), self.spread, probes)

    def holding_to(self, law: Law, region: int = 0) -> "Anchor":
        return Anchor(law.pieces[region].weights, self.steepest, self.spread)

    def within(self, law: Law, region: int) -> "Anchor":
        """The teacher's mean slopes in that region, or where it was not asked, the law's own."""
        if self.probes and (inside := law.region(self.probes[0]) == region).any():
            return Anchor(self.probes[1][inside].mean(0), self.steepest, self.spread)
        return self.holding_to(law, region)

    def jitter(self, share: float) -> Tensor:
        """How far [n] each state must move, to move the outputs by that share of their spread."""
        return share * self.spread / self.steepest.clamp(min=_LEAST_SLOPE * self.steepest.max())

    def is_fragile(self, law: Law) -> bool:
        return bool((gains_of(law) * self.jitter(1) > _FAR * self.spread).any())

    def warn_of_fragile(self, law: Law, state_spread: Tensor, names: Sequence[str]) -> None:
        gains, steepest = gains_of(law), self.steepest.max().item()
        for index in (
            (self.quiet(state_spread) & (gains > _FAR * steepest)).nonzero()[:3, 0].tolist()
        ):
            warn(
                f"{names[index]} barely moves in the teacher's episodes, and has a gain of "
                f"{number(gains[index].item())} where the teacher's slopes are at most "
                f"{number(steepest, 3)}. "
                "If it can move further, widen its initial range, or leave it out with --features."
            )

    def quiet(self, state_spread: Tensor) -> Tensor:
        """Which states [n] hardly moved, even for the teacher's steepest slope."""
        return state_spread * self.steepest.max() < _QUIET * self.spread


def gains_of(law: Law) -> Tensor:
    """The size [n] of its gain on each state, in the region where that is largest."""
    return torch.stack([piece.weights.norm(dim=0) for piece in law.pieces]).amax(0)


def anchor_along(teacher: Teacher, states: Tensor, step: Tensor) -> Anchor | None:
    """From the slopes at some rows of episodes in order of time. None where it has no slope."""
    return _anchor(teacher, states, step, states, np.eye(states.shape[1]))


def anchor_on_readings(task: Task, trace: Trace) -> Anchor | None:
    """The same for a law, which may read sensors. None if those leave the observations open."""
    if (moves := task.observations_by_readings) is None:
        return None
    return _anchor(task.need_teacher(), trace.states, trace.step, trace.readings, moves)


def _some_rows(states: Tensor) -> Tensor:
    """Spread by the golden ratio, which no episode's length is in step with."""
    turns = torch.arange(min(_SAMPLES, len(states)), dtype=torch.float64, device=states.device)
    return (turns * (5**0.5 - 1) / 2 % 1 * len(states)).long()


def _anchor(
    teacher: Teacher, observations: Tensor, times: Tensor, states: Tensor, moves: np.ndarray
) -> Anchor | None:
    """Its slopes are in the `states`, with which the observations move by `moves` [o, n]."""
    rows, matrix = _some_rows(states), states.new_tensor(moves)
    frames, probed = frames_of(observations, teachers.depth(teacher), rows), states[rows]

    def moved(move: Tensor) -> Tensor:
        values = teachers.outputs(teacher, frames + matrix @ move, times[rows])
        return values - values.mean(1, True) if teacher.actions.discrete else values

    spreads, sizes = states.std(0, correction=0), states.mean(0).abs().clamp(min=1)
    usual = moved(0 * spreads)
    slopes = usual.new_zeros(*usual.shape, len(spreads))
    rounding = 1e-4 * usual.square().mean().sqrt()  # a float32 network resolves this well
    axes, scales = torch.diag(torch.ones_like(spreads)), torch.stack([spreads, sizes], 1).tolist()
    for index, (axis, (deviation, size)) in enumerate(zip(axes, scales, strict=True)):
        widest = 1e-2 * max(size, deviation)
        step = max(1e-2 * deviation, 1e-6 * widest)
        with suppress(DistillError):  # the teacher need have no value off its own path
            while True:
                change = moved(step * axis) - moved(-step * axis)
                slopes[..., index] = (change / (2 * step)).nan_to_num(0, 0, 0)
                if step >= widest or change.abs().max() > rounding:
                    break
                step = min(100 * step, widest)
    steepest, spread = slopes.norm(dim=1).amax(0), usual.var(0, correction=0).sum().sqrt().item()
    anchor = Anchor(slopes.mean(0), steepest, spread, (probed, slopes))
    return anchor if steepest.any() and spread else None
