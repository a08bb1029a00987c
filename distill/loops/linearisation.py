"""A closed loop to first order: its Jacobians at given states, and its equilibria."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np

from distill.core.duals import NUMPY_DUALS, Dual, jacobian, seeded
from distill.core.operations import Operations
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop

Stability = Literal["stable", "marginal", "unstable"]
_Solver = Callable[[np.ndarray, Operations], tuple[np.ndarray, np.ndarray]]
MARGINAL = 1e-9  # a modulus this near 1 is taken as 1
_MOST_BLOCKS = 2048
_NEWTON_STEPS, _NEWTON_PATIENCE = 30, 5  # in all, and without halving the residual
_AT_REST = 1e-13  # a state that moves by less than this share stands still
_SETTLING_STEPS, _MOST_TRIED = 300, 8  # for a switching law: of one run, and regions near its end


def stability(radius: float) -> Stability:
    if radius < 1 - MARGINAL:
        return "stable"
    return "marginal" if radius <= 1 + MARGINAL else "unstable"


def time_constant(radius: float) -> float:
    """In steps, of a mode of that modulus."""
    return max(-1 / math.log(max(radius, 1e-9)), 1) if radius < 1 else math.inf


@dataclass(frozen=True)
class Linearisation:
    """Near `state`, δz' = A δz + B δu + E s, with the inputs δu = K δz + L s and the signals s.

    Every field may have a leading axis, for several states.
    """

    state: np.ndarray  # [N]
    inputs: np.ndarray  # [m]
    following: np.ndarray  # [N], the state one period later
    A: np.ndarray
    B: np.ndarray
    E: np.ndarray
    K: np.ndarray
    L: np.ndarray

    def __getitem__(self, index: Any) -> "Linearisation":
        return Linearisation(*(field[index] for field in vars(self).values()))

    @property
    def M(self) -> np.ndarray:
        """δz' = M δz + D s."""
        return np.nan_to_num(self.A + self.B @ self.K)

    @property
    def D(self) -> np.ndarray:
        return np.nan_to_num(self.E + self.B @ self.L)

    def signal_responses(self, steps: float) -> np.ndarray:
        """Generators [N, ·] of about all that the signals can add to the state in so many steps:
        the impulse response, summed over short blocks of them."""
        responses, power = self.D, self.M
        for doubling in range(math.ceil(math.log2(steps)), 0, -1):
            later, power = power @ responses, power @ power
            in_blocks = 2**doubling > _MOST_BLOCKS
            responses = responses + later if in_blocks else np.concatenate([responses, later], -1)
        return responses


@np.errstate(all="ignore")
def linearise(
    loop: ClosedLoop, states: np.ndarray, table: Operations = NUMPY_DUALS
) -> Linearisation:
    """At states [Q, N], with the signals at zero. A slope that has no value counts as zero."""
    size, d = loop.size, len(loop.signals)
    width = size + d + loop.plant.interface.actions.size
    state, signals = seeded(states, width), seeded(loop.calm(states), width, size)
    sample = loop.sample(state, signals, table)
    inputs = sample.inputs.value[::width]
    opened = sample._replace(inputs=seeded(inputs, width, size + d))
    after = loop.hold(state, opened, signals, table)
    A, E, B = np.split(np.nan_to_num(jacobian(after, width)), [size, size + d], -1)
    K, L, _ = np.split(np.nan_to_num(jacobian(sample.inputs, width)), [size, size + d], -1)
    return Linearisation(states, inputs, after.value[::width], A, B, E, K, L)


@np.errstate(all="ignore")
def observations_by_readings(loop: OpenLoop) -> np.ndarray | None:
    """Any G [o, s] with δobservations = G δreadings, at the middle of the initial box."""
    middle, width = loop.initial.mean(0)[None], loop.size + loop.disturbances
    state, signals = seeded(middle, width), seeded(loop.calm(middle), width, loop.size)
    observed, read = (
        np.nan_to_num(jacobian(see(state, signals, NUMPY_DUALS), width)[0])
        for see in (loop.observe, loop.read)
    )
    G = observed @ np.linalg.pinv(read)
    return G if np.allclose(G @ read, observed, atol=1e-9 * np.abs(observed).max()) else None


@np.errstate(all="ignore")
def beginning(loop: ClosedLoop, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What `begin` gives [N] for a start [N] under calm signals, and its Jacobian [N, N]."""
    size, states = loop.size, state[None]
    begun = loop.begin(seeded(states, size), seeded(loop.calm(states), size, size), NUMPY_DUALS)
    return np.nan_to_num(begun.value[0]), np.nan_to_num(jacobian(begun, size)[0])


def first_box(loop: ClosedLoop) -> np.ndarray:
    """About the box [2, N] that the state is in at the first sample."""
    if not loop.begins:
        return loop.initial
    middle, slopes = beginning(loop, loop.initial.mean(0))
    return np.asarray(middle + np.outer([-1, 1], np.abs(slopes) @ np.ptp(loop.initial, axis=0) / 2))


def in_region(table: Operations, region: int) -> Operations:
    """The same table, with that region's law in force everywhere."""

    def switch(rows: Dual, count: int) -> Any:
        size = rows.value.shape[-1] // count
        return table["part"](rows, region * size + 1, (region + 1) * size)

    return {**table, "switch": switch}


def unsaturated(table: Operations) -> Operations:
    return {**table, "clip": lambda v, low, high: v}


@np.errstate(all="ignore")
def natural_scale(loop: ClosedLoop) -> np.ndarray:
    """A usual size [N] for each entry of the state, which changes with the units as it does.

    An entry with no bound and no start takes it from what drives it, or else from what it drives.
    """
    plant, scale = loop.plant, np.abs(first_box(loop)).max(0)
    scale[: plant.states] = np.where(plant.safe.bounded, plant.safe.unit, scale[: plant.states])
    if scale.all():
        return scale
    local = linearise(loop, first_box(loop).mean(0)[None], unsaturated(NUMPY_DUALS))[0]
    slopes = np.abs(local.M)
    driven = np.nan_to_num(np.abs(local.following - local.state)) + np.abs(local.D).sum(1)
    forgetting = np.maximum(1 - slopes.diagonal(), 1 / plant.interface.horizon)
    for _ in range(int((scale == 0).sum())):
        scale = np.where(scale > 0, scale, (slopes @ scale + driven) / forgetting)
    felt = np.where((slopes > 0) & (scale[:, None] > 0), scale[:, None] / slopes, np.inf).min(0)
    scale = np.where(scale > 0, scale, felt)
    return np.where(np.isfinite(scale), scale, 1)


@dataclass(frozen=True)
class OperatingPoint:
    """The loop at its equilibrium, or where it has none, at the middle of the initial box.

    On a boundary between regions it is the least stable one's, which says nothing of the whole.
    """

    local: Linearisation
    moving: int  # as in `ClosedLoop`
    at_rest: bool
    region: int = 0
    on_boundary: bool = False

    def eigenvalues(self, gain: float = 1.0) -> np.ndarray:
        """Largest first, with all inputs multiplied by `gain`."""
        matrix = replace(self.local, K=gain * self.local.K).M[: self.moving, : self.moving]
        values = np.linalg.eigvals(matrix)
        return values[np.argsort(-np.abs(values), kind="stable")]

    def spectral_radius(self, gain: float = 1.0) -> float:
        return float(np.abs(self.eigenvalues(gain)[0]))


def operating_point(loop: ClosedLoop, resting: np.ndarray | None = None) -> OperatingPoint:
    """At the middle of the constants' ranges. If given, only the `resting` [N] must rest."""
    all_rest = resting is None or resting[: loop.moving].all()
    return _whole_point(loop) if all_rest else _operating_point(loop, resting)


@lru_cache(maxsize=2)  # every stage of a verdict asks for it
def _whole_point(loop: ClosedLoop) -> OperatingPoint:
    return _operating_point(loop, None)


@np.errstate(all="ignore")
def _operating_point(loop: ClosedLoop, resting: np.ndarray | None) -> OperatingPoint:
    solve, start = _solver(loop, resting), first_box(loop).mean(0)
    if loop.law.switches:
        return _in_its_region(loop, start, solve)
    # A saturated law has no slope to follow, so the first search ignores the limits.
    states, found = solve(start[None], unsaturated(NUMPY_DUALS))
    if np.isfinite(loop.plant.interface.actions.limits).any():
        states, found = solve(states if found[0] else start[None], NUMPY_DUALS)
    return OperatingPoint(
        linearise(loop, states if found[0] else start[None])[0], loop.moving, bool(found[0])
    )


@np.errstate(all="ignore")
def at_constants(
    loop: ClosedLoop,
    point: OperatingPoint,
    constants: np.ndarray,
    resting: np.ndarray | None = None,
) -> list[OperatingPoint]:
    """Where that point goes for other values [Q, c] of the constants."""
    if not loop.constants:
        return [point] * len(constants)
    starts = np.hstack([np.tile(point.local.state[: loop.moving], (len(constants), 1)), constants])
    table, states, found = in_region(NUMPY_DUALS, point.region), starts, np.zeros(len(starts), bool)
    if point.at_rest:
        states, found = _solver(loop, resting)(starts, table)
    local = linearise(loop, np.where(found[:, None], states, starts), table)
    return [replace(point, local=local[i], at_rest=rests) for i, rests in enumerate(found.tolist())]


def _solver(loop: ClosedLoop, resting: np.ndarray | None) -> _Solver:
    moving = np.arange(loop.size) < loop.moving
    return partial(
        _equilibria, loop, moving if resting is None else moving & resting, natural_scale(loop)
    )


def _equilibria(
    loop: ClosedLoop, resting: np.ndarray, scale: np.ndarray, states: np.ndarray, table: Operations
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method on z' = z, and where [Q] it converged. An integrator gives a whole line of
    equilibria, so each step is the shortest one, which leaves such a state where it starts."""
    found, moving, sizes = np.zeros(len(states), bool), loop.moving, []
    for attempt in range(4 if loop.plant.linear else _NEWTON_STEPS):
        local = linearise(loop, states, table)
        residual = np.where(resting, local.following - states, 0) / scale
        slope = (np.eye(loop.size) - local.M) * scale / scale[:, None] * resting[:, None]
        sound = np.isfinite(residual).all(1) & np.isfinite(slope).all((1, 2))
        terms = (np.abs(local.A) + np.abs(local.B) @ np.abs(local.K)) @ np.abs(states)[..., None]
        rounding = _AT_REST * (1 + np.maximum(np.abs(states), terms[..., 0] / 10) / scale)
        found = sound & (np.abs(residual) <= rounding).all(1)
        sizes.append(np.abs(residual).max(1))
        earlier = np.min(sizes[:-_NEWTON_PATIENCE], 0, initial=np.inf)
        stalled = np.min(sizes[-_NEWTON_PATIENCE:], 0) > earlier / 2
        if attempt and (found | ~sound | stalled).all():
            break
        states = states.copy()
        inverse = np.linalg.pinv(slope[sound, :, :moving], rcond=1e-14)
        states[sound, :moving] += (inverse @ residual[sound, :, None])[..., 0] * scale[:moving]
    return states, found


def _in_its_region(loop: ClosedLoop, start: np.ndarray, solve: _Solver) -> OperatingPoint:
    """Each region's law may have an equilibrium. Look near the end of a run, for one in force."""
    end, plant = start, loop.plant
    for _ in range(min(plant.interface.horizon, _SETTLING_STEPS)):
        after = loop.step(end, loop.calm(end))
        if not (np.isfinite(after).all() and plant.safe.holds(after[: plant.states])):
            break
        end = after

    def point(state: np.ndarray, region: int, at_rest: bool) -> OperatingPoint:
        local = linearise(loop, state[None], in_region(NUMPY_DUALS, region))[0]
        return OperatingPoint(local, loop.moving, at_rest, region)

    for region in np.argsort(-_scores(loop, end)[0])[:_MOST_TRIED].tolist():
        table = in_region(NUMPY_DUALS, region)
        (rest,), (found,) = solve(solve(end[None], unsaturated(table))[0], table)
        scores, slopes = _scores(loop, rest)
        near = np.abs(slopes - slopes[scores.argmax()]) @ natural_scale(loop)
        tied = np.flatnonzero(scores >= scores.max() - MARGINAL * near).tolist()
        if found and region in tied and _rests(solve, rest):
            worst = max((point(rest, k, True) for k in tied), key=OperatingPoint.spectral_radius)
            return replace(worst, on_boundary=len(tied) > 1)
    return point(start, int(_scores(loop, start)[0].argmax()), False)


def _rests(solve: _Solver, state: np.ndarray) -> bool:
    """Under the law that is really in force there."""
    (again,), (found,) = solve(state[None], NUMPY_DUALS)
    return bool(found) and np.allclose(
        again, state, rtol=MARGINAL, atol=MARGINAL * np.abs(state).max()
    )


def _scores(loop: ClosedLoop, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each region [K] at a state, and their slopes [K, N]."""
    seen = []

    def switch(rows: Dual, count: int) -> Any:
        seen.append(Dual(*(part[..., :: part.shape[-1] // count] for part in rows[:2])))
        return NUMPY_DUALS["switch"](rows, count)

    size, states = loop.size, state[None]
    loop.sample(
        seeded(states, size),
        seeded(loop.calm(states), size, size),
        {**NUMPY_DUALS, "switch": switch},
    )
    return seen[0].value[0], np.nan_to_num(jacobian(seen[0], size)[0])
