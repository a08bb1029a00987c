"""Goal `safe`: the closest controller that keeps the plant in its safe box for ever."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from distill.core.progress import progress
from distill.core.settings import FitSettings
from distill.evaluation.figures import Figure
from distill.fitting.context import Context
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Coordinates
from distill.fitting.plans import for_plant
from distill.fitting.safe.worst_case import WorstCase
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.rollouts import Outcome
from distill.sim.linearisation import operating_point, tangent_plant
from distill.sim.starts import Starts
from distill.verification.deciding import doubts_of
from distill.verification.proof import actuator_gains, is_proved
from distill.verification.sampling import Sample, Sampler
from distill.verification.timescales import usual_steps

_BUFFER = 0.005  # scaled room that a sampled controller keeps, where it can, for untried starts
_PROOF_IS_WORTH = 1.1  # a controller with no proof must be this much closer to be preferred
# Large coefficients that cancel on the teacher's states cost no distance, but amplify sensor noise.
_RIDGE = 1e-4
_MAX_WORST_CASE_STATES = 64
_SLOW_OCTAVES = 20  # for loops whose failures take too long for rollouts to show


class SafeSearch:
    """Safe candidates are ranked by distance, and the others after them by how badly they fail."""

    def __init__(
        self, plant: Plant, imitation: Imitation, settings: FitSettings, context: Context
    ) -> None:
        self._plant, self._imitation = plant, imitation
        self._settings, self._context = settings, context
        self._gains, self._device = actuator_gains(settings.margin), imitation.free.device

    def run(self, closest: Law, known_safe: Law | None = None) -> Found:
        """`closest` ignores safety. The result is no further than a `known_safe` that is safe."""
        if self._proved(closest):
            return Found(closest, "proved")
        start, loss = closest if known_safe is None else known_safe, self._imitation.loss
        proved = None
        if self._plant.linear and self._plant.interface.states <= _MAX_WORST_CASE_STATES:
            worst_case = WorstCase(self._plant, self._gains, self._device)
            proved = self._by_worst_case(worst_case, start)
            if known_safe is not None and self._proved(known_safe):
                proved = known_safe if proved is None else min(proved, known_safe, key=loss)
            limits = slice(-start.actions.size, None)
            if proved is not None and worst_case.excess(proved[None])[0, limits].max() < -0.01:
                return Found(proved, "proved")  # the action limits did not hold it back
        if self._sample(closest).passed:
            sampled = Found(closest, "sampled")
        else:
            sampled = self._by_rollouts(start if proved is None else proved)
        self._context.kernel_steps += self._sampler.rollouts.steps_taken
        if sampled.safety == "sampled" and self._proved(sampled.law):
            sampled = Found(sampled.law, "proved")
        price = {"proved": 1.0, "sampled": _PROOF_IS_WORTH}.get(sampled.safety)
        if proved is not None and (price is None or loss(proved) <= price * loss(sampled.law)):
            return Found(proved, "proved")
        return sampled

    def _proved(self, law: Law) -> bool:
        """Also with the coefficients rounded to float32, as an export may hold them."""
        versions = law.numpy(), law.rounded()
        return all(is_proved(self._plant, version, self._settings.margin) for version in versions)

    def _coordinates(self, origin: Law) -> Coordinates:
        """With a little of the safe box mixed in: safety may need a direction that the teacher's
        states never excite."""
        variance, safe = self._imitation.moments.state_covariance.diagonal(), self._plant.safe
        box = variance.new_tensor(1e-6 * np.where(safe.bounded, safe.unit, 0) ** 2)
        return self._imitation.coordinates(origin, 1e-4 * variance + box)

    def _constrained(
        self, start: Law, violation: Callable[[Law], Tensor], sigma: float
    ) -> tuple[list[Law], bool]:
        """Every best law so far, oldest first: the safe ones, if it found any."""
        imitation, around = self._imitation, self._coordinates(start)
        if not around.size:
            return [start], False
        distance = imitation.objective(around, imitation.clipping_matters(start), self._context)

        def objective(params: Tensor) -> Tensor:
            laws = around.laws(params)
            (change,) = laws.map(lambda own: own - start.parameters).pieces
            moved = change.weights * imitation.moments.spread / imitation.unit
            far = distance(params).clamp(min=0) + _RIDGE * moved.square().sum((1, 2))
            past = violation(laws)
            far = far / (1 + far)
            return far.where(past <= 0, 1 + past + 1e-6 * far)

        def describe(loss: float) -> tuple[Figure, float]:
            if loss < 1:
                return "distance", loss / (1 - loss) * imitation.unit**2
            return "violation", loss - 1

        plan = for_plant(self._settings, around.size, sigma)._replace(tolerance=1e-3)
        steps = self._context.descend("safe", plan, objective, around.zero(), describe)
        bests = [(around.laws(step.best), step.best_loss < 1) for step in steps if step.improved]
        safe = [law for law, fine in bests if fine]
        return safe or [law for law, _ in bests] or [start], bool(safe)

    def _by_worst_case(self, worst_case: WorstCase, start: Law) -> Law | None:
        """The grid can miss a peak, so go back through the search's bests until one is proved."""
        for sigma in (0.05, 0.5, 5.0):
            bests, feasible = self._constrained(start, worst_case.violation, sigma)
            if not feasible:
                continue
            progress("proving")
            backs = np.unique(np.geomspace(1, len(bests), 16).round().astype(int))
            for back in backs:
                if self._proved(bests[-back]):
                    return bests[-back]
            worst_case = WorstCase(self._plant, self._gains, self._device, doublings=9)
        return None

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._plant, self._gains, self._context.rng, str(self._device))

    def _sample(self, law: Law) -> Sample:
        sample = self._sampler.check(law)
        doubts = doubts_of(self._plant, law.numpy(), self._gains) if sample.passed else {}
        # A linear loop's exact worst case may come later than the longest run.
        late = any(doubt.fails for doubt in doubts.values())
        return replace(sample, long_enough=False) if late else sample

    def _by_rollouts(self, start: Law) -> Found:
        """Search against a few starts, check against all, and add the ones that fail."""
        best, sample, steps, sigma = start, self._sample(start), 1000, 0.05
        fallback, least = Found(start, "sampled" if sample.passed else "unsafe"), _badness(sample)
        active, usual = sample.starts[:0], usual_steps(self._plant)
        for _ in range(8):
            if not sample.passed and sample.length.min() >= usual:
                best, stuck = self._by_tangent(best, sigma)
            else:
                worst = sample.by_danger()
                worst = worst[~np.isin(_ids(sample.starts[worst]), _ids(active))]
                added = worst[: 8 if len(active) else 16]
                active += sample.starts[added]
                last_exit = sample.length[added][sample.left[added]].max(initial=0)
                steps = min(max(steps, 2 * int(last_exit)), usual)
                run = self._sampler.rollouts.prepare(active, steps)
                bests, feasible = self._constrained(best, partial(_violation, run, steps), sigma)
                best = bests[-1]
                stuck = not feasible and bool(run(best[None]).left.any())
            sample = self._sample(best)
            if sample.passed:
                loss = self._imitation.loss
                closer = fallback.safety == "unsafe" or loss(best) <= loss(start)
                return Found(best, "sampled") if closer else fallback
            if fallback.safety == "unsafe" and _badness(sample) < least:
                fallback, least = Found(best, "unsafe"), _badness(sample)
            if stuck:
                if sigma >= 5:
                    break
                best, sigma = start, 10 * sigma
        return fallback

    def _by_tangent(self, start: Law, sigma: float) -> tuple[Law, bool]:
        """Against a failure too slow to simulate in a search, make the linearised loop safe.

        Also says whether that could not be done.
        """
        if self._plant.interface.states > _MAX_WORST_CASE_STATES:
            return start, True
        at = operating_point(self._plant, start.numpy())
        tangent = tangent_plant(self._plant, at, start.numpy()(at))
        worst_case = WorstCase(tangent, self._gains, self._device, octaves=_SLOW_OCTAVES)
        bests, feasible = self._constrained(start, worst_case.violation, sigma)
        return bests[-1], not feasible


def _ids(starts: Starts) -> list[int]:
    assert starts.pushes is not None
    return [id(push) for push in starts.pushes]


def _badness(sample: Sample) -> tuple[int, float]:
    """Failing in a shorter run is worse, and then failing from more starts."""
    return -sample.steps, float(sample.left.mean())


def _violation(run: Callable[[Law], Outcome], steps: int, laws: Law) -> Tensor:
    """Above 1 where a start fails, and up to 1 where all stay in but with less than the buffer."""
    outcome = run(laws)
    overshoot = (-outcome.margin).clamp(0, 10).log1p() + 1 - outcome.length / steps
    tight = (1 - outcome.margin.amin(1) / _BUFFER).clamp(0, 1)
    return (1 + overshoot.mean(1)).where(outcome.left.any(1), tight)
