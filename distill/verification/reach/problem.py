"""What all the stages of one proof share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import schur

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    OperatingPoint,
    natural_scale,
    operating_point,
    time_constant,
)
from distill.loops.structure import Structure
from distill.plants.stepping import MAX_SUBSTEPS
from distill.verification.reach.budget import Budget
from distill.verification.reach.checks import Check
from distill.verification.reach.zonotopes import Zonotopes

_RATE_PER_SUBSTEP = 0.4  # of the plant's fastest mode: its series then converges in a few terms
_LEAP_TOLERANCE = 8.0
# Sets that vary with the constants cannot leap, which a flowpipe of so many steps must. One lasts
# for about so many time constants.
_NEEDS_LEAPS, _TO_SETTLE = 1000, 5
_FEWEST_GENERATORS, _GENERATORS_PER_ROW, MOST_GENERATORS = 40, 4, 2560
_PER_CONSTANT = 0.6  # of a set's cost, that each block of its variation adds
_FEWEST_WITH_SIGNALS = 160  # whose generators are the set itself, and not only its errors


class Resolution(NamedTuple):
    """How finely sets are followed."""

    order: int  # the error generators that are kept
    leap_tolerance: float  # by how much a leap may widen the errors
    substeps: int  # a power of two, so that the substep is exact
    early_steps: int = 0  # the first periods, which have more substeps
    early_factor: int = 1  # by so much, which is a power of two as well

    def substeps_at(self, step: int) -> int:
        return self.substeps * (self.early_factor if step < self.early_steps else 1)


@dataclass(frozen=True)
class Problem:
    loop: ClosedLoop
    budget: Budget
    structure: Structure
    checks: list[Check]
    essential: np.ndarray  # [N], the entries that must settle; the rest run free
    point: OperatingPoint  # at which those stand still
    scale: np.ndarray  # [N]
    metric: np.ndarray  # [·, N + m]: the length of its product with an error is that error's effect
    resolution: Resolution  # to begin with
    parametric: bool  # whether sets vary with the constants

    @classmethod
    def of(cls, loop: ClosedLoop, budget: Budget) -> "Problem":
        plant, structure, n = loop.plant, Structure(loop), loop.moving
        checks, scale = Check.all_of(loop, structure), natural_scale(loop)
        settling = [c for c in checks if c.schedule.periods == math.inf or not plant.endless]
        essential = structure.essential(node for c in settling for node in c.cases.nodes)
        essential = (essential if essential[:n].any() else ~essential) & (np.arange(loop.size) < n)
        point = operating_point(loop, essential)

        # An error's effect is the energy of the response to it: the observability Gramian.
        M = point.local.M[:n, :n] * scale[:n] / scale[:n, None]
        radius = point.spectral_radius()
        steps = min(time_constant(radius), plant.interface.horizon if radius >= 1 else math.inf)
        root = gramian_root(M.T / max(radius, 1), steps).T / scale[:n]
        metric = np.hstack([root, np.zeros((n, loop.size - n)), root @ point.local.B[:n]])
        length = (
            _TO_SETTLE * steps if plant.endless else min(_TO_SETTLE * steps, plant.steps_to_prove)
        )
        parametric = structure.nonlinear_in_constants and length < _NEEDS_LEAPS
        fewest = _FEWEST_WITH_SIGNALS // (1 + parametric) if loop.signals else _FEWEST_GENERATORS
        order = max(fewest, _GENERATORS_PER_ROW * loop.size)
        resolution = Resolution(order, _LEAP_TOLERANCE, _first_substeps(loop))
        return cls(
            loop, budget, structure, checks, essential, point, scale, metric, resolution, parametric
        )

    @property
    def cost_of_a_set(self) -> float:
        """Beside one that does not vary with the constants."""
        return 1 + _PER_CONSTANT * len(self.loop.constants) * self.parametric

    def starting(self, sets: Zonotopes) -> Zonotopes:
        """Sets as a flowpipe takes them. Their last leads are those of the constants."""
        constants = slice(self.loop.moving, self.loop.size)
        return sets.varying_with(constants) if self.parametric else sets


def gramian_root(
    M: np.ndarray, time_constant: float, inputs: np.ndarray | None = None
) -> np.ndarray:
    """A square L with L Lᵀ = Σ Mᵗ (I + B Bᵀ) Mᵗᵀ over a few time constants, where B is `inputs`.

    It is the identity if that overflows. It squares the Schur form, whose eigenvalues rounding
    cannot move, and never forms L Lᵀ.
    """
    power, basis = schur(np.nan_to_num(M).clip(-1e100, 1e100))
    identity = np.eye(len(M))
    root = identity if inputs is None else np.hstack([identity, basis.T @ inputs])
    for _ in range(math.ceil(math.log2(4 * min(time_constant, 1e12) + len(M)))):
        root, power = np.linalg.qr(np.vstack([root.T, (power @ root).T])).R.T, power @ power
    root = np.linalg.qr((basis @ root).T).R.T
    return root if np.abs(root).max() < 1e50 else identity


def _first_substeps(loop: ClosedLoop) -> int:
    plant, start = loop.plant, loop.initial.mean(0)[None]
    if not (plant.continuous and plant.interface.dt):
        return 1
    n, calm = plant.states, loop.calm(start)
    held = loop.held(start, loop.sample(start, calm).inputs, calm)
    held, signals = seeded(held, n, n), seeded(calm, n, n)
    rates = loop.equations(seeded(start[:, :n], n), held, signals, NUMPY_DUALS)
    fastest = np.abs(
        np.linalg.eigvals(np.abs(np.nan_to_num(jacobian(rates, n)[0], posinf=0, neginf=0)))
    ).max()
    needed = fastest * plant.interface.dt / _RATE_PER_SUBSTEP
    return int(2 ** math.ceil(math.log2(np.clip(needed, 1, MAX_SUBSTEPS))))
