"""Level sets of the linearised loop's Lyapunov function, and which of them are worth trying."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    Linearisation,
    OperatingPoint,
    first_box,
    time_constant,
)
from distill.verification.reach.problem import Problem, gramian_root
from distill.verification.reach.reduction import farthest, spectral_norm
from distill.verification.reach.rounding import length, of_sum, up
from distill.verification.reach.zonotopes import Zonotopes, middle_and_radius

# Levels are tried in three groups: the likeliest, then smaller ones, for a loop that is far from
# linear, and then those that hold the initial box, for one that saturates.
_SMALLER, _LARGER = 2.0 ** -np.array([1.5, 3, 5, 6.5, 10]), np.array([1.001, 2, 5])
GROUPS = slice(0, 1), slice(1, 1 + len(_SMALLER)), slice(1 + len(_SMALLER), None)
_ROOM = 0.5  # of the level that touches a limit
_AROUND_THE_SIGNALS = 2.0, 2.6  # times what they reach: the more, as far as no action saturates
TO_DIE_OUT = 8  # time constants
_BY_THE_SIGNALS = 20  # how much more they shape a level set than a box as wide as their effect


class NoInvariant(Exception):
    """Its text says why. `constants` [c] are those at which it fails, where that is known."""

    def __init__(self, reason: str, constants: np.ndarray | None = None) -> None:
        super().__init__(reason)
        self.constants = constants


class Basis(NamedTuple):
    """For Q cells of the constants p. The level set r is centre + slope · δp + r · axes ζ, with
    |ζ|₂ ≤ 1, on the k essential entries of the state. It says nothing of the others."""

    cells: np.ndarray  # [Q, 2, c]
    centre: np.ndarray  # [Q, N], with the middle of the cell
    slope: np.ndarray  # [Q, N, c], of the equilibrium in the constants
    axes: np.ndarray  # [Q, N, k]
    rows: np.ndarray  # [Q, k, N], which give r ζ from z − centre, but for rounding
    row_sizes: np.ndarray  # [Q, k, N], the magnitudes of the terms that those were summed from
    stretch: np.ndarray  # [Q], which makes up for the error in inverting the axes
    settling: np.ndarray  # [Q], the time constant of the slowest mode, in steps
    levels: np.ndarray  # [Q, L]

    @property
    def filled_by_signals(self) -> np.ndarray:
        """Where [Q] signals keep every level from being much smaller than the likeliest."""
        return self.levels.min(1) > 0.3 * self.levels[:, 0]

    def pick(self, rows: np.ndarray) -> "Basis":
        return Basis(*(column[rows] for column in self))

    def level_of(self, sets: Zonotopes, cell: np.ndarray) -> np.ndarray:
        """The least level [P] that holds each set, in its own cell."""
        rows, gap = self.rows[cell], sets.centre - self.centre[cell]
        generators, ball = (rows[:, None] @ blocks for blocks in sets.blocks())
        start, generators = np.split(generators, [sets.round_leads], axis=3)
        varied = length(np.abs(generators[:, 1:]).sum(3)) + length(length(ball[:, 1:]))
        spread = (
            farthest(generators[:, 0], ball[:, 0]) + varied.sum(1) + spectral_norm(start).sum(1)
        )
        reach = (np.abs(gap) + sets.rough.radius)[..., None]
        rounding = 3 * of_sum(gap.shape[1]) * length((self.row_sizes[cell] @ reach)[..., 0])
        total = length((rows @ gap[..., None])[..., 0]) + spread + rounding
        return up(total, sum(generators.shape[1:])) * self.stretch[cell]

    def level_sets(self, cell: np.ndarray, level: np.ndarray) -> Zonotopes:
        """Their round leads are the axes."""
        radius = middle_and_radius(self.cells[cell, 0], self.cells[cell, 1])[1]
        leads = [level[:, None, None] * self.axes[cell], self.slope[cell] * radius[:, None]]
        sets = Zonotopes.spanned(self.centre[cell], np.concatenate(leads, 2))
        sets = replace(sets, round_leads=self.axes.shape[2])
        return sets.plus_box(np.arange(sets.centre.shape[1]), of_sum(0) * sets.rough.radius)


def essential_radius(problem: Problem, point: OperatingPoint) -> float:
    kept = np.flatnonzero(problem.essential)
    return float(np.abs(np.linalg.eigvals(point.local.M[np.ix_(kept, kept)])).max())


def basis_at(problem: Problem, point: OperatingPoint, cell: np.ndarray) -> Basis:
    """Of one cell. The axes are those of a Gramian of M / ρ, in which M contracts by ρ at least."""
    loop, local, kept = problem.loop, point.local, np.flatnonzero(problem.essential)
    constants, size = np.arange(loop.moving, loop.size), len(kept)
    centre = np.append(local.state[: loop.moving], middle_and_radius(*cell)[0])
    radius = essential_radius(problem, point)
    settling = time_constant(radius)
    extent = np.maximum(np.abs(first_box(loop) - centre).max(0), settling * np.abs(local.D).sum(1))
    extent = np.maximum(extent, (1e-3 if point.at_rest else 1) * problem.scale)[kept]
    M = local.M[np.ix_(kept, kept)] * extent / extent[:, None]
    pushes = _BY_THE_SIGNALS * math.sqrt(settling) * local.D[kept] / extent[:, None]
    root = gramian_root(M / ((1 + radius) / 2), 2 * settling, pushes)
    axes, inverse = root * extent[:, None], np.linalg.inv(root) / extent
    error = np.abs(np.eye(size) - inverse @ axes) + 2 * of_sum(size) * np.abs(inverse) @ np.abs(
        axes
    )
    if not (off := float(length(error.ravel()))) < 0.01:
        raise NoInvariant("the loop is too badly conditioned at its equilibrium")

    slope, offsets = np.eye(loop.size)[:, constants], np.eye(loop.size)[kept]
    pull = local.M[np.ix_(kept, constants)] / extent[:, None]
    slope[kept] = np.linalg.solve(np.eye(size) - M, pull) * extent[:, None]
    offsets[:, constants] = -slope[kept]
    basis = Basis(
        cells=cell,
        centre=centre,
        slope=slope,
        axes=np.eye(loop.size)[:, kept] @ axes,
        rows=inverse @ offsets,
        row_sizes=np.abs(inverse) @ np.abs(offsets),
        stretch=up(np.array(1 / (1 - off))),
        settling=np.array(settling),
        levels=np.zeros(0),
    )
    return basis._replace(levels=_levels(loop, local, basis, 1 / length(root).max()))


def _levels(loop: ClosedLoop, local: Linearisation, basis: Basis, as_wide: float) -> np.ndarray:
    """The likeliest is well within the safe box and the actions' limits, but holds all that the
    signals can do. The level `as_wide` is as wide as the initial box and the signals' effect."""
    box = np.hstack([first_box(loop)[:, : loop.moving], basis.cells])
    start = Zonotopes.boxes(box[:1], box[1:], np.arange(loop.size))
    holding = stacked([basis]).level_of(start, np.zeros(1, int)).item()

    plant, sent = loop.plant, local.inputs
    values = np.append(basis.centre[: plant.states], sent)
    limits = np.hstack(
        [plant.safe.bounds, [plant.interface.actions.low, plant.interface.actions.high]]
    )
    reach = np.abs(np.vstack([basis.axes[: plant.states], local.K @ basis.axes])).sum(1)
    room = np.nanmin(np.abs(limits - values).min(0) / reach, initial=np.inf)

    responses = basis.rows @ local.signal_responses(TO_DIE_OUT * basis.settling)
    signals = farthest(responses[None], responses[None, :, :0]).item()
    swings = 1.25 * length(local.K @ basis.axes)
    unsaturated = (np.abs(limits - values).min(0)[plant.states :] / swings).min()
    around = np.clip(unsaturated, *(times * signals for times in _AROUND_THE_SIGNALS))
    likeliest = max(min(_ROOM * room, 2 * holding) or as_wide, around)
    smaller = signals + _SMALLER * (likeliest - signals)
    return np.concatenate([[likeliest], smaller, _LARGER * max(holding, as_wide, 2 * signals)])


def joined(bases: list[Basis]) -> Basis:
    return Basis(*map(np.concatenate, zip(*bases, strict=True)))


def stacked(bases: list[Basis]) -> Basis:
    return Basis(*map(np.array, zip(*bases, strict=True)))
