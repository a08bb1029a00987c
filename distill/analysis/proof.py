"""A proof that a linear plant under a linear law never leaves its safe box. Needs no torch.

docs/safety.md gives the argument. Sets of states are zonotopes, {centre + G ξ : |ξ|∞ ≤ 1}, in
coordinates divided by the plant's scale.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.sim.plant import EDGE, Plant

TOLERANCE = EDGE / 2  # half of what simulation allows, so that rounding cannot set the two apart
MAX_STEPS = 1 << 20
MAX_SATURATED_STEPS = 2048
MAX_PIECES = 64


class Doubt(NamedTuple):
    """Why there is no proof. `start` and `step` point at a likely failure, if one is in sight."""

    reason: str
    step: int = 0
    start: np.ndarray | None = None
    saturates: bool = False


def actuator_gains(margin: float) -> list[float]:
    return [1.0, 1 - margin, 1 + margin] if margin else [1.0]


def prove(plant: Plant, matrix: np.ndarray, gain: float = 1.0) -> Doubt | None:
    """None means proved: for all time, all starts, and every disturbance within its bound."""
    if not plant.linear:
        return Doubt("the plant is nonlinear, and proofs are for linear plants")
    with np.errstate(all="ignore"):
        loop = _Loop.of(plant, matrix, gain)
        low, high = (plant.initial / plant.scale)[:, loop.kept]
        centre, radius = (high + low) / 2, (high - low) / 2
        doubt = loop.unsaturated(centre, np.diag(radius))
        if doubt is None or loop.safe_under_any_action(centre, np.diag(radius)):
            return None
        if doubt.saturates and _through_saturation(loop, centre, radius):
            return None
    if doubt.start is not None:
        unit = np.zeros(len(plant.scale))
        unit[loop.kept] = doubt.start
        doubt = doubt._replace(start=plant.within_initial(unit))
    return doubt


def proved_with_margin(plant: Plant, matrix: np.ndarray, margin: float) -> bool:
    return all(prove(plant, matrix, gain) is None for gain in actuator_gains(margin))


@dataclass(frozen=True)
class _Loop:
    """x' = A x + B clip(W x + b) + c + D w, with |w|∞ ≤ 1."""

    A: np.ndarray
    B: np.ndarray
    c: np.ndarray
    D: np.ndarray
    W: np.ndarray
    b: np.ndarray
    safe: np.ndarray  # [2, n]
    limits: np.ndarray  # [2, m]
    kept: np.ndarray  # which of the plant's states these are

    @classmethod
    def of(cls, plant: Plant, matrix: np.ndarray, gain: float) -> "_Loop":
        n, scale, actions = len(plant.scale), plant.scale, plant.interface.actions
        rows = plant.transition / scale[:, None]
        A, W = rows[:, :n] * scale, matrix[:, :-1] * scale
        # A state with no bound, on which no bounded state and no action depends, may do anything.
        kept = np.isfinite(plant.safe).any(0) | W.any(0)
        kept[0] |= not kept.any()
        while not (A[kept].any(0) <= kept).all():
            kept |= A[kept].any(0)
        noise = np.diag(plant.disturbance / scale)[kept][:, plant.disturbed]
        parts = A[kept][:, kept], gain * rows[kept, n:-1], rows[kept, -1], noise, W[:, kept]
        limits = np.stack([actions.low, actions.high])
        return cls(*parts, matrix[:, -1], (plant.safe / scale)[:, kept], limits, kept)

    def unsaturated(self, centre: np.ndarray, generators: np.ndarray) -> Doubt | None:
        """Prove that the states stay in the box and the actions within their limits."""
        n = len(self.A)
        rows = np.vstack([np.eye(n), self.W])
        bounds = np.hstack(
            [self.safe + np.array([[-TOLERANCE], [TOLERANCE]]), self.limits - self.b]
        )
        system = self.A + self.B @ self.W, self.B @ self.b + self.c, self.D
        return _stays_within(*system, rows, bounds, centre, generators)

    def safe_under_any_action(self, centre: np.ndarray, generators: np.ndarray) -> bool:
        """Treat the action as one more disturbance."""
        if not np.isfinite(self.limits).all():
            return False
        noise = np.hstack([self.D, self.B * np.diff(self.limits, axis=0) / 2])
        system = self.A, self.B @ self.limits.mean(0) + self.c, noise
        if np.abs(np.linalg.eigvals(self.A)).max() >= 1:
            return False
        return _stays_within(*system, np.eye(len(self.A)), self.safe, centre, generators) is None

    def step(self, centre: np.ndarray, generators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Enclose one step, with clip(v) bounded between two parallel lines over v's range."""
        middle, reach = self.W @ centre + self.b, np.abs(self.W @ generators).sum(1)
        ends = np.stack([middle - reach, middle + reach])
        clipped = np.clip(ends, *self.limits)
        slope = np.where(ends[1] > ends[0], (clipped[1] - clipped[0]) / (ends[1] - ends[0]), 0)
        knots = np.vstack([ends, np.clip(self.limits, *ends)])
        gaps = np.clip(knots, *self.limits) - slope * knots
        offset, error = (gaps.max(0) + gaps.min(0)) / 2, np.ptp(gaps, axis=0) / 2
        centre = self.A @ centre + self.B @ (slope * middle + offset) + self.c
        moved = (self.A + (self.B * slope) @ self.W) @ generators
        generators = np.hstack([moved, (self.B * error)[:, error > 0], self.D])
        if generators.shape[1] > 400 + 2 * len(centre):  # enclose the smallest ones in a box
            order = np.abs(generators).sum(0).argsort()
            box = np.diag(np.abs(generators[:, order[:-300]]).sum(1))
            generators = np.hstack([generators[:, order[-300:]], box])
        return centre, generators


def _stays_within(
    M: np.ndarray,
    c: np.ndarray,
    D: np.ndarray,
    rows: np.ndarray,
    bounds: np.ndarray,
    centre: np.ndarray,
    generators: np.ndarray,
) -> Doubt | None:
    """For x' = M x + c + D w, prove that `rows · x` stays within `bounds` [2, k] for ever.

    The first len(M) rows are states, and the rest actions.
    """
    n = len(M)
    if not np.isfinite(M).all():
        return Doubt("the coefficients overflow")
    radius = np.abs(np.linalg.eigvals(M)).max()
    stable = radius < 1 - 1e-12
    rest = np.linalg.solve(np.eye(n) - M, c) if stable else np.zeros(n)
    drift = np.zeros(n) if stable else c  # an unstable loop is only followed to find its failure
    powers = np.eye(n)[None]
    while len(powers) < 256 and len(powers) * n * n < 1 << 20:
        powers = np.concatenate([powers, powers @ (powers[-1] @ M)])
    leap, power = powers[-1] @ M, np.eye(n)
    low, high = bounds - rows @ rest
    pushed, drifted, peak, total = np.zeros((4, len(rows)))
    for first in range(0, min(MAX_STEPS, max(10**10 // n**3, 64)), len(powers)):
        seen = (rows @ power) @ powers  # [L, k, n]: rows · Mᵗ
        pushes, drifts = np.abs(seen @ D).sum(-1), seen @ drift
        middle = seen @ (centre - rest) + drifted + drifts.cumsum(0) - drifts
        reach = np.abs(seen @ generators).sum(-1) + pushed + pushes.cumsum(0) - pushes
        broken = ~((middle + reach <= high) & (middle - reach >= low))
        if broken.any():
            time, row = np.argwhere(broken)[0]
            side = 1 if middle[time, row] + reach[time, row] > high[row] else -1
            corner = np.nan_to_num(side * np.sign(seen[time, row] @ generators))
            what = "an action can saturate" if row >= n else "the worst case leaves the safe box"
            return Doubt(
                f"{what} at step {first + time}", int(first + time), corner, bool(row >= n)
            )
        pushed, drifted, power = pushed + pushes.sum(0), drifted + drifts.sum(0), power @ leap
        sizes = np.abs(seen).sum(-1)
        peak, total = np.maximum(peak, sizes.max(0)), total + sizes.sum(0)
        contraction = np.abs(power).sum(1).max()
        if stable and contraction < 1:
            left = (np.abs(power @ (centre - rest)) + np.abs(power @ generators).sum(1)).max()
            tail = peak * left + pushed + total * np.abs(power @ D).sum(1).max() / (1 - contraction)
            if ((tail <= high) & (-tail >= low)).all():
                return None
    return Doubt(f"the closed loop does not contract fast enough (spectral radius {radius:.9g})")


def _through_saturation(loop: _Loop, centre: np.ndarray, radius: np.ndarray) -> bool:
    """Follow pieces of the initial box until they no longer saturate, halving those that fail."""
    pieces = deque([(centre, radius)])
    influence = np.abs(loop.W).sum(0) + np.abs(loop.W @ loop.A).sum(0)
    for _ in range(2 * MAX_PIECES - 1 if len(centre) <= 64 else 1):
        centre, radius = pieces.pop()
        if not _piece_is_safe(loop, centre, np.diag(radius)):
            half = np.where(np.arange(len(radius)) == (influence * radius).argmax(), radius / 2, 0)
            if not half.any() or len(pieces) > 12:
                return False
            pieces += [(centre - half, radius - half), (centre + half, radius - half)]
        if not pieces:
            return True
    return False


def _piece_is_safe(loop: _Loop, centre: np.ndarray, generators: np.ndarray) -> bool:
    next_try = 0
    for time in range(MAX_SATURATED_STEPS):
        if time == next_try:
            doubt = loop.unsaturated(centre, generators)
            if doubt is None or not doubt.saturates:
                return doubt is None
            next_try = time + max(doubt.step + 1, time // 2)
            if next_try >= MAX_SATURATED_STEPS:
                break
        centre, generators = loop.step(centre, generators)
        reach = np.abs(generators).sum(1) - TOLERANCE
        if not ((centre - reach >= loop.safe[0]) & (centre + reach <= loop.safe[1])).all():
            break
    return False
