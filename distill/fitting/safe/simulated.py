"""Searching for a law that is safe in simulation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from distill.core.devices import breadth
from distill.fitting.data import Found
from distill.fitting.safe.constrained import Constrained
from distill.fitting.safe.worst_case import MAX_STATES, WorstCase
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.rollouts import Outcome
from distill.sim.linearisation import operating_point, tangent_under
from distill.sim.starts import Starts
from distill.verification.linear import doubts_of
from distill.verification.sampling import Sample, Sampler
from distill.verification.timescales import usual_steps

ROOM = 0.005  # the margin that a sampled controller keeps, where it can, for untried starts
_MOST_ROOM = 0.3
_ENOUGH = 0.8  # of the room that is insisted on
_ROUNDS, _PATIENT_ROUNDS = 12, 4  # after the latter, each asks for more room
_FIRST_STEPS = 1000
_ADDED = 8  # starts in each round, and twice that in the first
# A loop whose failures take too long for rollouts to show must settle within 2 to these powers.
_SLOW_OCTAVES = (20, 16, 13, 10)


def usual_work(plant: Plant) -> int:
    """The steps that a candidate takes, over all its starts, once a few rounds have added some."""
    return 4 * _ADDED * _first_steps(plant)


def _first_steps(plant: Plant) -> int:
    return plant.interface.horizon if plant.timed else _FIRST_STEPS


class SimulatedSearch:
    def __init__(self, search: Constrained, gains: list[float]) -> None:
        self._search, self._plant, self._gains = search, search.plant, gains
        self._device = search.free.device
        self.sampler = Sampler(self._plant, gains, search.context.rng, str(self._device))

    def sample(self, law: Law) -> Sample:
        sample = self.sampler.check(law)
        doubts = doubts_of(self._plant, law.numpy(), self._gains) if sample.passed else {}
        # A linear loop's exact worst case may come later than the longest run.
        late = any(doubt.fails for doubt in doubts.values())
        return replace(sample, long_enough=False) if late else sample

    def run(self, start: Law, room: float = ROOM) -> Found:
        """Search against a few starts, check against all, and add the ones that fail.

        A safe `start` is kept where it is closer, unless more than the usual room is asked for.
        """
        plant, search, insists = self._plant, self._search, room > ROOM
        best, sample, sigma, usual = start, self.sample(start), 0.05, usual_steps(plant)
        fallback, least = Found(start, "sampled" if sample.passed else "unsafe"), _badness(sample)
        active, project = sample.starts[:0], search.suits_projection(start) and not plant.endless
        steps = _first_steps(plant)
        octaves, roomiest = iter(_SLOW_OCTAVES), sample.margin.min()
        for done in range(_ROUNDS):
            if sample.overlooked or done >= _PATIENT_ROUNDS:
                room = max(room, min(1.5 * max(room, sample.overlooked), _MOST_ROOM))
            if plant.endless and not sample.passed and sample.length.min() >= usual:
                best, stuck = self._by_tangent(best, sigma, next(octaves, _SLOW_OCTAVES[-1]))
            elif project:
                margins, stuck = partial(self._margins, sample.starts, steps), False
                best = search.by_projection(best, margins, room)
                project = bool(margins(best[None]).min() >= 0)
            else:
                worst = sample.by_danger()
                worst = worst[~np.isin(_ids(sample.starts[worst]), _ids(active))]
                added = worst[: breadth(self._device) * (_ADDED if len(active) else 2 * _ADDED)]
                active += sample.starts[added]
                last_exit = sample.length[added][sample.failed[added]].max(initial=0)
                steps = min(max(steps, 2 * int(last_exit)), usual)
                run = self.sampler.rollouts.prepare(active, steps)
                bests, feasible = search.by_ranks(
                    best, partial(_violation, run, steps, room), sigma
                )
                best = bests[-1]
                stuck = not feasible and bool(run(best[None]).failed.any())
            sample = self.sample(best)
            if sample.passed and insists:  # go on until every start has nearly that room
                if sample.margin.min() > roomiest:
                    fallback, roomiest = Found(best, "sampled"), sample.margin.min()
                if roomiest >= _ENOUGH * room or done + 1 >= _PATIENT_ROUNDS:
                    return fallback
                continue
            if sample.passed:
                loss = search.imitation.loss
                closer = fallback.safety == "unsafe" or loss(best) <= loss(start)
                return Found(best, "sampled") if closer else fallback
            if fallback.safety == "unsafe" and _badness(sample) < least:
                fallback, least = Found(best, "unsafe"), _badness(sample)
            if stuck:
                if sigma >= 5:
                    break
                best, sigma = start, 10 * sigma
        return fallback

    def _margins(
        self, starts: Starts, steps: int, laws: Law, rows: np.ndarray | None = None
    ) -> Tensor:
        return self.sampler.rollouts.once(
            laws, starts if rows is None else starts[rows], steps
        ).margins

    def _by_tangent(self, start: Law, sigma: float, octaves: int) -> tuple[Law, bool]:
        """Against a failure too slow to simulate in a search, make the linearised loop safe.

        Also says whether that could not be done.
        """
        if self._plant.states > MAX_STATES:
            return start, True
        law = start.numpy()
        at = operating_point(self._plant, law)
        tangent, region = tangent_under(self._plant, law, at), law.region(self._plant.observe(at))
        worst_case = WorstCase(tangent, self._gains, self._device, octaves=octaves)
        bests, feasible = self._search.by_ranks(
            start, lambda laws: worst_case.violation(laws.local(region)), sigma
        )
        return bests[-1], not feasible


def _ids(starts: Starts) -> list[int]:
    assert starts.pushes is not None
    pairs = zip(starts.pushes, starts.states, strict=True)
    return [hash((id(push), state.tobytes())) for push, state in pairs]


def _badness(sample: Sample) -> tuple[int, float]:
    """Failing in a shorter run is worse, and then failing from more starts."""
    return -sample.steps, float(sample.failed.mean())


def _violation(run: Callable[[Law], Outcome], steps: int, room: float, laws: Law) -> Tensor:
    """Above 1 where a start fails, and up to 1 where none does but some lack the room."""
    outcome = run(laws)
    most = 10 if outcome.margins.shape[-1] == 1 else 1e6  # a goal may lie many of its widths away
    overshoot = (-outcome.margins).clamp(0, most).log1p().sum(-1) + 1 - outcome.lasted / steps
    tight = (1 - outcome.margin.amin(1) / room).clamp(0, 1)
    return (1 + overshoot.mean(1)).where(outcome.failed.any(1), tight)
