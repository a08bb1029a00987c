"""Goal `safe`: the closest controller that keeps to the plant's safe box and requirements."""

from functools import cached_property
from itertools import count, islice

import numpy as np
from torch import Tensor

from distill.core.progress import progress
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.plans import plant_work
from distill.fitting.safe.constrained import Constrained
from distill.fitting.safe.provable import PROOF_IS_WORTH, Prover
from distill.fitting.safe.simulated import SimulatedSearch, usual_work
from distill.fitting.safe.stabilising import stabilised
from distill.fitting.safe.worst_case import MAX_STATES, WorstCase
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.verification import linear
from distill.verification.verdicts import Proved, actuator_gains

_STEADIER_TRIES = 3
_ROOM = 1e-3  # that projected steps keep, since they only come near their linearised margins


def closest_safe(
    plant: Plant,
    settings: FitSettings,
    context: Context,
    imitation: Imitation,
    closest: Law,
    known_safe: Law | None,
) -> Found:
    """`closest` ignores safety. The result is no further than a `known_safe` that is safe.

    States that the teacher barely excites keep its slope, unless nothing is safe that way.
    """
    gains = actuator_gains(settings.margin)
    if _is_proved(plant, closest, gains):
        return Found(closest, "proved", Proved(interval=len(gains) == 1))
    there = imitation.on(context.place(plant_work(settings, plant, usual_work(plant))))
    start = closest.beside(there.moments.mean)
    known = None if known_safe is None else known_safe.beside(there.moments.mean)

    def searching(free: Tensor) -> Found:
        return _Search(Constrained(plant, there, settings, context, free)).run(start, known)

    found = searching(there.searched)
    if found.safety == "unsafe" and not there.searched.equal(there.free):
        bolder = searching(there.free)
        found = found if bolder.safety == "unsafe" else bolder
    return found._replace(law=found.law.beside(imitation.moments.mean))


def _is_proved(plant: Plant, law: Law, gains: list[float]) -> bool:
    """By the linear proof; also once rounded to float32, as an export may be."""
    own = law.numpy()
    return not any(linear.doubts_of(plant, version, gains) for version in (own, own.rounded()))


class _Search:
    def __init__(self, search: Constrained) -> None:
        self._search, self._plant, self._loss = search, search.plant, search.imitation.loss
        self._gains = actuator_gains(search.settings.margin)

    @cached_property
    def _simulated(self) -> SimulatedSearch:
        return SimulatedSearch(self._search, self._gains)

    def run(self, closest: Law, known_safe: Law | None) -> Found:
        found = self._closest(closest, known_safe)
        if found.law is not closest and found.law is not known_safe and found.safety != "unsafe":
            steadied = self._steadied(found)
            if known_safe is None or self._loss(steadied.law) <= self._loss(known_safe):
                found = steadied
        if found.safety == "proved":
            found = found._replace(proof=Proved(interval=len(self._gains) == 1))
        elif found.safety == "sampled":
            at_most = (
                np.inf if known_safe is None else max(self._loss(known_safe), self._loss(found.law))
            )
            found = Prover(self._search, self._simulated).run(found.law, closest, at_most)
        if "_simulated" in vars(self):
            self._search.context.kernel_steps += self._simulated.sampler.rollouts.steps_taken
        return found

    def _closest(self, closest: Law, known_safe: Law | None) -> Found:
        plant, loss, proved = self._plant, self._loss, None
        start = closest if known_safe is None else known_safe
        if linear.applies_to(plant, closest) and plant.states <= MAX_STATES:
            worst_case = WorstCase(plant, self._gains, self._search.free.device)
            proved = self._by_worst_case(worst_case, start)
            if known_safe is not None and self._proved(known_safe):
                proved = known_safe if proved is None else min(proved, known_safe, key=loss)
            limits = slice(-start.actions.size, None)
            if proved is not None and worst_case.excess(proved[None])[0, limits].max() < -0.01:
                return Found(proved, "proved")  # the action limits did not hold it back
        if self._simulated.sample(closest).passed:
            sampled = Found(closest, "sampled")
        else:
            sampled = self._simulated.run(start if proved is None else proved)
        if sampled.safety == "sampled" and self._proved(sampled.law):
            sampled = Found(sampled.law, "proved")
        price = {"proved": 1.0, "sampled": PROOF_IS_WORTH}.get(sampled.safety)
        if proved is not None and (price is None or loss(proved) <= price * loss(sampled.law)):
            return Found(proved, "proved")
        return sampled

    def _steadied(self, found: Found) -> Found:
        """Take back the fragile gains that the search made, as far as it stays as safe."""
        imitation = self._search.imitation
        if imitation.anchor and imitation.anchor.is_fragile(found.law):
            for law in islice(imitation.steadier_nearby(found.law), _STEADIER_TRIES):
                sampled = found.safety == "sampled" and self._simulated.sample(law).passed
                if sampled or self._proved(law):
                    return found._replace(law=law)
        return found

    def _proved(self, law: Law) -> bool:
        return _is_proved(self._plant, law, self._gains)

    def _stable_start(self, worst_case: WorstCase, law: Law) -> Law:
        """The closest safe one of the law and its LQR corrections, or else the least unsafe."""
        if self._plant.observations or not self._search.free.all():
            return law
        own = law.numpy()
        nearby = np.stack([each.parameters for each in (own, *stabilised(self._plant, own))])
        laws = Law(nearby, law.actions).beside(law.parameters)
        ranked = zip(worst_case.violation(laws).tolist(), map(self._loss, laws), count())
        return laws[min(ranked)[-1]]

    def _by_worst_case(self, worst_case: WorstCase, start: Law) -> Law | None:
        """The grid can miss a peak, so go back through the search's bests until one is proved."""
        if self._search.suits_projection(start):
            start = self._stable_start(worst_case, start)
            # A start on a face of the safe box leaves no room there, whatever the law.
            if self._plant.safe.margins(self._plant.initial).min() > 2 * _ROOM:
                law = self._search.by_projection(
                    start, lambda laws, _: -worst_case.excess(laws)[:, None], _ROOM
                )
                if self._proved(law):
                    return law
        for sigma in (0.05, 0.5, 5.0):
            bests, feasible = self._search.by_ranks(start, worst_case.violation, sigma)
            if not feasible:
                continue
            progress("proving")
            backs = np.unique(np.geomspace(1, len(bests), 16).round().astype(int))
            for back in backs:
                if self._proved(bests[-back]):
                    return bests[-back]
            worst_case = WorstCase(self._plant, self._gains, self._search.free.device, doublings=9)
        return None
