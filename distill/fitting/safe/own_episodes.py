"""The distance to the teacher along a law's own episodes, which is what counts on a rig.

A teacher that was trained on the ideal plant may fail on the rig, so its episodes show little of
where a safe law goes. The law's are labelled and added in rounds, as in DAgger: Ross, Gordon and
Bagnell, "A reduction of imitation learning and structured prediction to no-regret online
learning" (2011).
"""

from dataclasses import dataclass

import numpy as np

from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.laws.law import Law
from distill.task.task import PlantTask

# Of the newest episodes in each round's distance. Alone, they would swing the law to and fro.
WEIGHTS = 0.9, 0.5, 0.5, 0.3
_EPISODES = 256


@dataclass(frozen=True)
class OwnEpisodes:
    task: PlantTask
    seeds: np.ndarray

    @classmethod
    def within(
        cls, task: PlantTask, budget: int | None, most: int, rng: np.random.Generator
    ) -> "OwnEpisodes | None":
        """None where the budget has no room for them. `most` are the episodes of a round."""
        left = (budget or np.inf) - task.env.steps_taken
        count = int(min(_EPISODES, most, left / (4 * len(WEIGHTS) * task.horizon)))
        return cls(task, search_seeds(rng, count)) if count > 0 else None

    def imitation(self, law: Law, before: Imitation, weight: float = 1.0) -> Imitation:
        """With that `weight` on the law's episodes, and the rest on the samples from `before`."""
        progress("running the law's own episodes")
        trace, like = self.task.run_student(law.numpy(), self.seeds, record=True).trace, before.free
        targets = self.task.label(trace.states, trace.step)
        new = Samples(trace.readings.to(like.device), targets.to(like.device), weight)
        old = (part._replace(weight=(1 - weight) * part.weight) for part in before.parts)
        return before.with_samples([new, *old])
