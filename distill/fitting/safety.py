"""Goal `safe`: the closest controller that keeps the plant in its safe box for ever."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.analysis.proof import actuator_gains, proved_with_margin
from distill.analysis.sampling import demanding_starts, long_run
from distill.controller import Safety
from distill.core.progress import progress
from distill.core.settings import FitSettings
from distill.fitting.imitation import Imitation
from distill.fitting.optimizers import for_plant
from distill.fitting.reach import Reach
from distill.fitting.search import Search
from distill.fitting.whitening import Space, whiten
from distill.sim.kernels.rollouts import Outcome, Rollouts, Starts
from distill.sim.plant import Plant

_BUFFER = 0.005  # scaled room that a sampled controller keeps, where it can, for untried starts
_PROOF_IS_WORTH = 1.1  # a controller with no proof must be this much closer to be preferred
# Large coefficients that cancel on the teacher's states cost no distance, but amplify sensor noise.
_RIDGE = 1e-4
_MAX_REACH_STATES = 64


class Found(NamedTuple):
    matrix: Tensor
    safety: Safety


class SafeSearch:
    """Safe candidates are ranked by distance, and the others after them by how badly they fail."""

    def __init__(
        self, plant: Plant, imitation: Imitation, settings: FitSettings, search: Search
    ) -> None:
        self._plant, self._imitation, self._settings, self._search = (
            plant,
            imitation,
            settings,
            search,
        )
        self._gains, self._device = actuator_gains(settings.margin), imitation.free.device

    def run(self, closest: Tensor, known_safe: Tensor | None = None) -> Found:
        """`closest` ignores safety. The result is no further than a `known_safe` that is safe."""
        if self._proved(closest):
            return Found(closest, "proved")
        start, loss = closest if known_safe is None else known_safe, self._imitation.loss
        proved = None
        if self._plant.linear and self._plant.interface.states <= _MAX_REACH_STATES:
            reach = Reach(self._plant, self._gains, self._device)
            proved = self._by_reach(reach, start)
            if known_safe is not None and self._proved(known_safe):
                proved = known_safe if proved is None else min(proved, known_safe, key=loss)
            limits = slice(-len(start), None)
            if proved is not None and reach.excess(proved[None])[0, limits].max() < -0.01:
                return Found(proved, "proved")  # the action limits did not hold it back
        if self._passes(closest):
            sampled = Found(closest, "sampled")
        else:
            sampled = self._by_rollouts(start if proved is None else proved)
        self._search.plant_steps += self._rollouts.steps_taken
        if sampled.safety == "sampled" and self._proved(sampled.matrix):
            sampled = Found(sampled.matrix, "proved")
        price = {"proved": 1.0, "sampled": _PROOF_IS_WORTH}.get(sampled.safety)
        if proved is not None and (price is None or loss(proved) <= price * loss(sampled.matrix)):
            return Found(proved, "proved")
        return sampled

    def _proved(self, matrix: Tensor) -> bool:
        """Also with the coefficients rounded to float32, as an export may hold them."""
        versions = (matrix.cpu().numpy(), matrix.float().double().cpu().numpy())
        return all(proved_with_margin(self._plant, v, self._settings.margin) for v in versions)

    def _space(self, origin: Tensor) -> Space:
        """Whitened, but with a little of the initial box mixed in: safety may need a direction
        that the teacher's states never excite."""
        imitation, plant = self._imitation, self._plant
        n, box = imitation.moments.n, np.where(np.isfinite(plant.safe).any(0), plant.scale, 0)
        covariance = imitation.moments.covariance[:n, :n]
        extra = 1e-4 * covariance.diagonal() + origin.new_tensor(1e-6 * box**2)
        basis = whiten(imitation.moments.mean[:n], covariance + extra.diag(), imitation.free)
        return Space(origin, imitation.unit * basis)

    def _constrained(
        self, start: Tensor, violation: Callable[[Tensor], Tensor], sigma: float
    ) -> tuple[list[Tensor], bool]:
        """Every best matrix so far, oldest first: the safe ones, if it found any."""
        imitation, space = self._imitation, self._space(start)
        if not space.size:
            return [start], False
        distance = imitation.objective(space, imitation.clipping_matters(start), self._search)

        def objective(params: Tensor) -> Tensor:
            matrices = space.matrices(params)
            moved = (matrices - start)[..., :-1] * imitation.moments.spread / imitation.unit
            far = distance(params).clamp(min=0) + _RIDGE * moved.square().sum((1, 2))
            past = violation(matrices)
            far = far / (1 + far)
            return far.where(past <= 0, 1 + past + 1e-6 * far)

        def describe(loss: float) -> dict[str, float]:
            return (
                {"distance": loss / (1 - loss) * imitation.unit**2}
                if loss < 1
                else {"violation": loss - 1}
            )

        plan = for_plant(self._settings, space.size, sigma)
        adapts = self._settings.optimizer == "es" and not self._settings.iterations
        steps = self._search.run(
            "safe", plan, objective, space.zero(), describe, 40 if adapts else None, 1e-3
        )
        bests = [(space.matrices(step.best), step.best_loss < 1) for step in steps if step.improved]
        safe = [matrix for matrix, fine in bests if fine]
        return safe or [matrix for matrix, _ in bests] or [start], bool(safe)

    def _by_reach(self, reach: Reach, start: Tensor) -> Tensor | None:
        """The grid can miss a peak, so go back through the search's bests until one is proved."""
        for sigma in (0.05, 0.5, 5.0):
            bests, feasible = self._constrained(start, reach.violation, sigma)
            if not feasible:
                continue
            progress("proving")
            backs = np.unique(np.geomspace(1, len(bests), 16).round().astype(int))
            for back in backs:
                if self._proved(bests[-back]):
                    return bests[-back]
            reach = Reach(self._plant, self._gains, self._device, doublings=9)
        return None

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self._plant, self._device, torch.float64, harsh=True)

    @cached_property
    def _pool(self) -> Starts:
        return demanding_starts(self._plant, self._gains, self._search.rng)

    def _sample(self, matrix: Tensor) -> Outcome:
        progress("checking every start")
        return self._rollouts.once(matrix[None], self._pool, long_run(self._plant))

    def _passes(self, matrix: Tensor) -> bool:
        return not self._sample(matrix).left.any()

    def _by_rollouts(self, start: Tensor) -> Found:
        """Search against a few starts, check against all, and add the ones that fail."""
        best, outcome, steps, sigma = start, self._sample(start), 1000, 0.05
        fallback = Found(start, "unsafe" if outcome.left.any() else "sampled")
        fewest, active = int(outcome.left.sum()), np.zeros(0, int)
        for _ in range(8):
            worst = _worst_starts(outcome, self._pool)
            active = np.concatenate(
                [active, worst[~np.isin(worst, active)][: 8 if len(active) else 16]]
            )
            exits = outcome.length[0, active].where(outcome.left[0, active], 0)
            steps = min(max(steps, 2 * int(exits.max())), long_run(self._plant))
            run = self._rollouts.prepare(self._pool.pick(active), steps)
            bests, feasible = self._constrained(best, lambda m: _violation(run(m), steps), sigma)  # noqa: B023
            best, outcome = bests[-1], self._sample(bests[-1])
            if not outcome.left.any():
                closer = fallback.safety == "unsafe" or self._imitation.loss(
                    best
                ) <= self._imitation.loss(start)
                return Found(best, "sampled") if closer else fallback
            if fallback.safety == "unsafe" and int(outcome.left.sum()) < fewest:
                fallback, fewest = Found(best, "unsafe"), int(outcome.left.sum())
            if not feasible and run(best[None]).left.any():
                if sigma >= 5:
                    break
                best, sigma = start, 10 * sigma
        return fallback


def _worst_starts(outcome: Outcome, pool: Starts) -> np.ndarray:
    """Indices in order of danger, but spread out: near neighbours of a worse start come later."""
    margin, length = (field[0].cpu().numpy() for field in (outcome.margin, outcome.length))
    order = np.lexsort((margin, length))
    sides = np.column_stack([pool.states > np.median(pool.states, axis=0), pool.gains])[order]
    first = np.zeros(len(order), bool)
    first[np.unique(sides, axis=0, return_index=True)[1]] = True
    return np.concatenate([order[first], order[~first]])


def _violation(outcome: Outcome, steps: int) -> Tensor:
    """Above 1 where a start fails, and up to 1 where all stay in but with less than the buffer."""
    overshoot = (-outcome.margin).clamp(0, 10).log1p() + 1 - outcome.length / steps
    tight = (1 - outcome.margin.amin(1) / _BUFFER).clamp(0, 1)
    return (1 + overshoot.mean(1)).where(outcome.left.any(1), tight)
