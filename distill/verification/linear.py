"""The exact worst case of a linear plant under a linear law, at one gain. Needs no torch.

docs/safety.md gives the argument. States are measured in the safe box's unit.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from distill.laws.law import Law, Piece
from distill.plants.plant import Plant
from distill.plants.requirements import SafeBox
from distill.sim.linearisation import MARGINAL, feedback, stability
from distill.verification.between import Limits, between_samples
from distill.verification.verdicts import Proved, Unknown
from distill.verification.zonotopes import ZONOTOPES, Zonotope

SLACK_SHARE = 0.5  # of what simulation allows, so that rounding cannot set the two apart
_ROUNDING = 1e-15  # of a sum, as a share of the size of its terms
MAX_STEPS = 1 << 20
MAX_SATURATED_STEPS = 2048
MAX_PARTS = 64  # of the initial box
_SPEED_ROOM = 30  # times the rates of change that the box suggests


def applies_to(plant: Plant, law: Law) -> bool:
    simple = plant.linear and not (plant.requirements or law.switches)
    return simple and bool(plant.safe.bounded.any())


def doubts_of(plant: Plant, law: Law, gains: list[float]) -> dict[float, Unknown]:
    attempts = {gain: prove(plant, law, gain) for gain in gains}
    return {gain: found for gain, found in attempts.items() if isinstance(found, Unknown)}


def prove(plant: Plant, law: Law, gain: float = 1.0) -> Proved | Unknown:
    if not applies_to(plant, law):
        return Unknown("this proof is for one law on a linear plant with only a safe box")
    if growing := unchecked_growth(plant, law):
        return Unknown(
            f"{', '.join(growing)} can grow until it overflows, with no bound to stop it"
        )
    with np.errstate(all="ignore"):
        if (loop := _Loop.of(plant, law, gain)) is None:
            return Unknown("the plant moves too fast between samples to be bounded there")
        low, high = loop.plant.initial
        centre, radius = (high + low) / 2, (high - low) / 2
        initial = Zonotope.box(centre, radius)
        verdict = loop.unsaturated(initial)
        if isinstance(verdict, Proved) or loop.safe_under_any_action(initial):
            return Proved()
        if verdict.saturates and _through_saturation(loop, centre, radius):
            return Proved()
    return verdict


def unchecked_growth(plant: Plant, law: Law) -> list[str]:
    """The states of a linear plant that no bound or action depends on, and that are unstable.

    One that overflows makes every action NaN, since 0 · inf is NaN.
    """
    rest = np.flatnonzero(~states_that_matter(plant, law))
    values, vectors = np.linalg.eig(plant.transition.A[np.ix_(rest, rest)])
    moved = vectors[:, np.abs(values) > 1 + MARGINAL].any(1)
    return [plant.state_names[index] for index in rest[moved]]


def states_that_matter(plant: Plant, law: Law) -> np.ndarray:
    """Those [n] that have a bound, or on which such a state or an action depends."""
    seen, used = plant.observations, law.reads
    return plant.dynamics.with_causes(plant.watched | (seen.reads()[used].any(0) if seen else used))


@dataclass(frozen=True)
class _Loop:
    """x' = A x + gain · B clip(W x + b) + c + D w, with |w|∞ ≤ 1, on the states that matter."""

    plant: Plant
    law: Law
    gain: float
    between: Limits  # what must hold at each sample, for a continuous plant

    @classmethod
    def of(cls, plant: Plant, law: Law, gain: float) -> "_Loop | None":
        piece, safe = feedback(plant, law), plant.safe
        transition, W = plant.transition.scaled(safe.unit), piece.weights * safe.unit
        kept = states_that_matter(plant, law)
        names = tuple(np.array(safe.names)[kept])
        low, high = (safe.faces(SLACK_SHARE) / safe.unit)[:, kept]
        smaller = replace(
            plant,
            interface=replace(plant.interface, state_names=names, dt=None),
            dynamics=transition.only(kept),
            initial=(plant.initial / safe.unit)[:, kept],
            safe=SafeBox(names, low, high, np.ones(len(names)), np.zeros((2, len(names)))),
            continuous=False,
            observations=None,
        )
        law = Law.of_piece(Piece(W[:, kept], piece.bias), law.actions)
        between: Limits | None = Limits.none(len(names), law.actions.size)
        if plant.continuous and (dt := plant.interface.dt):
            f, size = (
                plant.dynamics.scaled(safe.unit).only(kept),
                np.abs(smaller.initial).max(0) + 1,
            )
            action = np.abs(law.matrix) @ np.append(size, 1)
            usual = np.abs(f.slopes) @ np.append(size, action) + np.abs(f.c) + np.abs(f.D).sum(1)
            between = between_samples(f, dt, smaller.safe.bounds, _SPEED_ROOM * usual + 1e-9)
        return None if between is None else cls(smaller, law, gain, between)

    @property
    def _open_loop(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A, gain · B, c and D."""
        f = self.plant.transition
        return f.A, self.gain * f.B, f.c, f.D

    def unsaturated(self, states: Zonotope) -> Proved | Unknown:
        """Prove that the states stay in the box and the actions within their limits."""
        (A, B, c, D), ((W, b),) = self._open_loop, self.law.pieces
        (X, U, within), limits = self.between, self.plant.interface.actions.limits
        rows = np.vstack([np.eye(len(A)), W, X + self.gain * U @ W])
        bounds = np.hstack([self.plant.safe.bounds, limits - b, within - self.gain * U @ b])
        return _stays_within(A + B @ W, B @ b + c, D, rows, bounds, states, len(b))

    def safe_under_any_action(self, states: Zonotope) -> bool:
        """Treat the action as one more disturbance."""
        (A, B, c, D), actions = self._open_loop, self.plant.interface.actions
        if (
            not (actions.bounded and np.isfinite(A).all())
            or np.abs(np.linalg.eigvals(A)).max() >= 1
        ):
            return False
        system = A, B @ actions.middle + c, np.hstack([D, B * actions.half_range])
        (X, U, within), swing = self.between, np.abs(self.between.U) @ actions.half_range
        within = within + self.gain * (np.outer([1, -1], swing) - U @ actions.middle)
        rows, bounds = np.vstack([np.eye(len(A)), X]), np.hstack([self.plant.safe.bounds, within])
        return _stays_within(*system, rows, bounds, states, 0) == Proved()

    def step(self, states: Zonotope) -> Zonotope | None:
        """None where they may leave the safe box."""
        noise = Zonotope.box(0 * self.plant.noise_bound, self.plant.noise_bound)
        outputs = self.law.outputs(states, ZONOTOPES)
        after, action = self.plant.step(states, outputs, self.gain, noise, ZONOTOPES)
        (X, U, (low, high)), both = self.between, ZONOTOPES["join"](states, action)
        least, most = ZONOTOPES["affine"](np.hstack([X, U]), 0.0, both).hull
        inside = self.plant.safe.holds(after.hull).all() and ((low <= least) & (most <= high)).all()
        return after.reduced() if inside else None


def _stays_within(
    M: np.ndarray,
    c: np.ndarray,
    D: np.ndarray,
    rows: np.ndarray,
    bounds: np.ndarray,
    states: Zonotope,
    actions: int,
) -> Proved | Unknown:
    """For x' = M x + c + D w, prove that `rows · x` stays within `bounds` [2, k] for ever.

    The first len(M) rows are states, then come the `actions`, and the rest lie between samples.
    """
    n, centre, generators = len(M), states.centre, states.generators
    if not np.isfinite(M).all():
        return Unknown("the coefficients overflow")
    radius = np.abs(np.linalg.eigvals(M)).max()
    stable = radius < 1 - 1e-12
    rest = np.linalg.solve(np.eye(n) - M, c) if stable else np.zeros(n)
    drift = np.zeros(n) if stable else c  # an unstable loop is only followed to find its failure
    powers = np.eye(n)[None]
    while len(powers) < 256 and len(powers) * n * max(n, len(rows) // 2) < 1 << 20:
        powers = np.concatenate([powers, powers @ (powers[-1] @ M)])
    leap, power = powers[-1] @ M, np.eye(n)
    low, high = bounds - rows @ rest
    pushed, drifted, peak, total = np.zeros((4, len(rows)))
    for first in range(0, min(MAX_STEPS, max(10**10 // n**3, 64)), len(powers)):
        seen = (rows @ power) @ powers  # [L, k, n]: rows · Mᵗ
        pushes, drifts = np.abs(seen @ D).sum(-1), seen @ drift
        middle = seen @ (centre - rest) + drifted + drifts.cumsum(0) - drifts
        spread = np.abs(seen @ generators).sum(-1) + pushed + pushes.cumsum(0) - pushes
        # Where large terms cancel, their rounding must not hide a bound.
        error = _ROUNDING * (np.abs(seen) @ np.abs(centre - rest) + spread + np.abs(rows @ rest))
        past = np.maximum(middle + spread - high, low - middle + spread)
        broken = ~(past + error <= 0)
        if broken.any():
            time, row = np.argwhere(broken)[0]
            if row < n and past[time, row] < error[time, row]:
                return Unknown(f"rounding could hide a failure at step {first + time}")
            if row >= n + actions:
                reason = (
                    f"the worst case may leave the safe box just before step {first + time + 1}"
                )
                return Unknown(reason, int(first + time + 1), between=True)
            what = "an action can saturate" if row >= n else "the worst case leaves the safe box"
            return Unknown(f"{what} at step {first + time}", int(first + time), bool(row >= n))
        pushed, drifted, power = pushed + pushes.sum(0), drifted + drifts.sum(0), power @ leap
        sizes = np.abs(seen).sum(-1)
        peak, total = np.maximum(peak, sizes.max(0)), total + sizes.sum(0)
        contraction = np.abs(power).sum(1).max()
        if stable and contraction < 1:
            left = (np.abs(power @ (centre - rest)) + np.abs(power @ generators).sum(1)).max()
            tail = peak * left + pushed + total * np.abs(power @ D).sum(1).max() / (1 - contraction)
            tail += _ROUNDING * np.abs(rows @ rest)
            if ((tail <= high) & (-tail >= low)).all():
                return Proved()
    why = "contracts too slowly" if stability(radius) == "stable" else f"is {stability(radius)}"
    return Unknown(f"the closed loop {why} (spectral radius {radius:.9g})")


def _through_saturation(loop: _Loop, centre: np.ndarray, radius: np.ndarray) -> bool:
    """Follow parts of the initial box until they no longer saturate, halving those that fail."""
    parts, ((W, _),) = deque([(centre, radius)]), loop.law.pieces
    influence = np.abs(W).sum(0) + np.abs(W @ loop.plant.transition.A).sum(0)
    for _ in range(2 * MAX_PARTS - 1 if len(centre) <= 64 else 1):
        centre, radius = parts.pop()
        if not _part_is_safe(loop, Zonotope.box(centre, radius)):
            half = np.where(np.arange(len(radius)) == (influence * radius).argmax(), radius / 2, 0)
            if not half.any() or len(parts) > 12:
                return False
            parts += [(centre - half, radius - half), (centre + half, radius - half)]
        if not parts:
            return True
    return False


def _part_is_safe(loop: _Loop, states: Zonotope) -> bool:
    next_try = 0
    for time in range(MAX_SATURATED_STEPS):
        if time == next_try:
            verdict = loop.unsaturated(states)
            if isinstance(verdict, Proved) or not verdict.saturates:
                return verdict == Proved()
            next_try = time + max(verdict.step + 1, time // 2)
            if next_try >= MAX_SATURATED_STEPS:
                break
        if (after := loop.step(states)) is None:
            break
        states = after
    return False
