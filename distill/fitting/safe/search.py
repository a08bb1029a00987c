"""Goal `safe`: the closest controller that keeps to the plant's safe box and requirements."""

from functools import cached_property
from itertools import islice

import numpy as np
from torch import Tensor

from distill.core.progress import progress
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.safe.constrained import Constrained
from distill.fitting.safe.provable import PROOF_IS_WORTH, Prover
from distill.fitting.safe.simulated import SimulatedSearch
from distill.fitting.safe.worst_case import MAX_STATES, WorstCase
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.verification import linear
from distill.verification.verdicts import Proved, actuator_gains

_STEADIER_TRIES = 3


def closest_safe(
    plant: Plant,
    imitation: Imitation,
    settings: FitSettings,
    context: Context,
    closest: Law,
    known_safe: Law | None,
) -> Found:
    """`closest` ignores safety. The result is no further than a `known_safe` that is safe.

    States that the teacher barely excites keep its slope, unless nothing is safe that way.
    """

    def searching(free: Tensor) -> Found:
        return _Search(Constrained(plant, imitation, settings, context, free)).run(
            closest, known_safe
        )

    found = searching(imitation.searched)
    if found.safety == "unsafe" and not imitation.searched.equal(imitation.free):
        bolder = searching(imitation.free)
        return found if bolder.safety == "unsafe" else bolder
    return found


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
        if self._proved(closest):
            return Found(closest, "proved")
        plant, loss, proved = self._plant, self._loss, None
        start = closest if known_safe is None else known_safe
        if linear.applies_to(plant) and plant.states <= MAX_STATES:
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
        if imitation.anchor and imitation.anchor.is_fragile(found.law.pieces[0].weights):
            for law in islice(imitation.steadier_nearby(found.law), _STEADIER_TRIES):
                sampled = found.safety == "sampled" and self._simulated.sample(law).passed
                if sampled or self._proved(law):
                    return found._replace(law=law)
        return found

    def _proved(self, law: Law) -> bool:
        """By the linear proof; also once rounded to float32, as an export may be."""
        versions = law.numpy(), law.rounded()
        return not any(linear.doubts_of(self._plant, version, self._gains) for version in versions)

    def _by_worst_case(self, worst_case: WorstCase, start: Law) -> Law | None:
        """The grid can miss a peak, so go back through the search's bests until one is proved."""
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
