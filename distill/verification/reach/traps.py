"""Sets around the equilibrium that map into themselves, which carry a proof on for ever."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.linearisation import MARGINAL, linearise, tangent_under
from distill.verification.reach.budget import Budget
from distill.verification.reach.flowpipe import Flowpipe
from distill.verification.reach.rounding import HUGE, of_sum, up
from distill.verification.reach.zonotopes import Zonotopes

RUNGS = 2.0 ** np.arange(2, -11, -1)  # sizes of a trap, where 1 is about that of the initial box
_TIME_CONSTANTS = 12  # of the slowest mode, within which a trap must return
_ESCAPED = 1e3  # times its own size


class NoTrap(Exception):
    """Its text says why."""


class Frame(NamedTuple):
    """The sets centre + size · axes ξ, with |ξ|∞ ≤ 1, on the states that are `kept`.

    `inverse` is that of `axes`, enlarged to allow for its error.
    """

    centre: np.ndarray  # [Q, n]
    axes: np.ndarray  # [Q, n, k]
    inverse: np.ndarray  # [Q, k, n], with zero columns for the other states
    settling: np.ndarray  # [Q], the time constant of the slowest mode, in steps

    def size_of(self, sets: Zonotopes, owner: np.ndarray) -> np.ndarray:
        """The least size [P] that holds each set, in the frame of its `owner`."""
        n, inverse = self.centre.shape[1], np.pad(self.inverse[owner], ((0, 0), (0, 0), (0, 1)))
        gap = np.pad(sets.centre[:, :n] - self.centre[owner], ((0, 0), (0, 1)))[..., None]
        offset = np.abs(inverse @ gap) + of_sum(n) * np.abs(inverse) @ np.abs(gap)
        return up(offset[..., 0] + sets.region.spread(inverse)[0]).max(1)


@dataclass(frozen=True)
class Traps:
    """For Q intervals of gains: a state within a rung is safe for ever from `waits` steps on."""

    frame: Frame
    waits: np.ndarray  # [Q, len(RUNGS)]; inf for a rung that is no trap

    def wait_of(self, sets: Zonotopes, owner: np.ndarray) -> np.ndarray:
        within = self.frame.size_of(sets, owner)[:, None] <= RUNGS
        return np.asarray(np.where(within, self.waits[owner], np.inf).min(1))


def find_traps(plant: Plant, law: Law, gains: np.ndarray, substeps: int, budget: Budget) -> Traps:
    """`gains` are [Q, 2], each a middle and a radius.

    Say a rung is back within itself after k steps, and safe for k steps on end from step K.
    A state in it is there again every k steps, and so safe from K steps on.
    """
    kept = _states_to_trap(plant, law)
    frame = Frame(
        *map(np.array, zip(*(_frame(plant, law, gain, kept) for gain in gains[:, 0]), strict=True))
    )
    owner, size = (
        grid.ravel() for grid in np.meshgrid(np.arange(len(gains)), RUNGS, indexing="ij")
    )
    if not budget.allows(len(size), 3 * frame.settling.max() * substeps):
        raise NoTrap(
            f"the loop's time constant, {frame.settling.max():,.0f} steps, is too long for the "
            f"limit of {budget.total:,} steps of pieces, which --budget raises"
        )
    generators = np.pad(size[:, None, None] * frame.axes[owner], ((0, 0), (0, 1), (0, 1)))
    generators[:, -1, -1] = gains[owner, 1]
    sets = Zonotopes.spanned(np.column_stack([frame.centre[owner], gains[owner, 0]]), generators)
    pipe, live = Flowpipe(plant, law, sets, substeps, lasting=True), np.arange(len(size))
    back, waits = np.full((2, len(size)), np.inf)
    safe_from = np.zeros(len(size))
    limit = _TIME_CONSTANTS * frame.settling.max() + 4 * plant.states
    while len(live) and pipe.steps < limit:
        budget.spend(len(live), substeps)
        progress("looking for a set that maps into itself", pipe.steps, int(limit))
        unsafe = pipe.advance().doubts.time < np.inf
        safe_from[live[unsafe]] = pipe.steps
        growth = frame.size_of(pipe.sets, owner[live]) / size[live]
        back[live] = np.where(growth <= 1, back[live].clip(max=pipe.steps), back[live])
        done = pipe.steps >= safe_from[live] + back[live]
        waits[live[done]] = safe_from[live[done]]
        if (waits.reshape(len(gains), -1) < np.inf).any(1).all():  # larger ones get a little longer
            limit = min(limit, 1.5 * pipe.steps)
        if not (on := ~done & (growth < _ESCAPED)).all():
            live = live[on]
            pipe.keep(on)
    if not (waits.reshape(len(gains), -1) < np.inf).any(1).all():
        raise NoTrap("no safe set around the equilibrium was found to map into itself")
    return Traps(frame, waits.reshape(len(gains), -1))


def _states_to_trap(plant: Plant, law: Law) -> np.ndarray:
    """The rest are linear in themselves, and act on nothing that must last."""
    f, seen = plant.dynamics, plant.observations
    kept = plant.safe.bounded | (seen.reads()[law.reads].any(0) if seen else law.reads)
    trees = [*f.nonlinear.values(), *(seen.nonlinear.values() if seen else ())]
    for node in [*trees, *(clause for each in plant.lasting for clause in each.clauses)]:
        kept[[index for index in f.definitions.reads(node) if index < plant.states]] = True
    kept = f.with_causes(kept)
    linear = replace(plant, dynamics=replace(f, nonlinear={}), stated_substeps=1)
    rest = linear.transition.A[np.ix_(~kept, ~kept)]
    if np.abs(np.linalg.eigvals(rest)).max(initial=0) > 1 + MARGINAL:
        raise NoTrap("a state with no bound can grow until it overflows")
    return kept if kept.any() else ~kept


def _frame(plant: Plant, law: Law, gain: float, kept: np.ndarray) -> tuple[np.ndarray | float, ...]:
    """The axes are those of the ellipsoid X = M X Mᵀ + Q of the linearised loop."""
    loop = linearise(plant, law, gain, kept)
    if (centre := loop.equilibrium) is None:
        raise NoTrap("the loop has no equilibrium to come to rest at")
    if not plant.may_rest(centre, plant.act(law.outputs(plant.observe(centre)), gain)):
        raise NoTrap("the loop's equilibrium is not safe")
    M = (loop.A + gain * loop.B @ loop.K)[kept][:, kept]
    if not (radius := np.abs(np.linalg.eigvals(M)).max()) < 1 - MARGINAL:
        raise NoTrap(f"the loop is not stable at its equilibrium (spectral radius {radius:.9g})")
    settling = max(-1 / np.log(max(radius, 1e-9)), 1)
    pushed = np.abs(tangent_under(plant, law, centre, gain).transition.D).sum(1)
    scale = np.maximum(np.abs(plant.initial - centre).max(0), settling * pushed)[kept]
    scale = np.maximum(scale, 1e-3 * plant.safe.unit[kept])
    shape, power = np.eye(len(M)), M / scale[:, None] * scale
    for _ in range(math.ceil(math.log2(_TIME_CONSTANTS * settling + len(M)))):  # X = Σ Mᵗ Mᵗᵀ
        shape, power = shape + power @ shape @ power.T, power @ power
    if not np.abs(shape).max() * scale.max() < HUGE:
        raise NoTrap("the loop is too badly conditioned at its equilibrium")
    values, vectors = np.linalg.eigh(shape)
    own = vectors * np.sqrt(values.clip(min=1) / values.min().clip(min=1)) * scale[:, None]
    inverse = np.linalg.pinv(own / scale[:, None]) / scale
    # With |I − inverse · axes| ≤ η in the ∞-norm, the true inverse gives at most 1 / (1 − η) more.
    rounding = 2 * of_sum(len(M)) * np.abs(inverse) @ np.abs(own)
    error = np.abs(np.eye(len(M)) - inverse @ own) + rounding
    if not error.sum(1).max() < 1e-7:
        raise NoTrap("the loop is too badly conditioned at its equilibrium")
    axes, wide = np.zeros((plant.states, len(M))), np.zeros((len(M), plant.states))
    axes[kept], wide[:, kept] = own, inverse * (1 + 1e-6)
    return centre, axes, wide, settling
