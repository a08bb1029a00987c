"""From one law with memory to several, whose gate reads that memory too."""

import numpy as np

from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings, SearchSettings
from distill.fitting.context import Context
from distill.fitting.match.whitening import Samples
from distill.fitting.memory.distance import FilteredImitation
from distill.fitting.regions.scheduling import schedule
from distill.laws.law import Law
from distill.task.task import Task

_EPISODES, _BUDGET_SHARE = 256, 0.1


def scheduled_with_memory(
    task: Task, imitation: FilteredImitation, one: Law, settings: FitSettings, context: Context
) -> FilteredImitation | None:
    """The distance under the gate that suits that law's episodes. None where no gate helps."""
    left, samples = (settings.budget or np.inf) - task.env.steps_taken, imitation.parts[0]
    if count := int(np.clip(_BUDGET_SHARE * left / task.horizon, 0, _EPISODES)):
        trace = task.run_student(one.numpy(), search_seeds(context.rng, count), record=True).trace
        samples = Samples(trace.law_inputs, task.label(trace.states, trace.step))
    fixed = imitation.of([samples])
    plain = fixed.least_squares(fixed.zero())
    law = schedule(fixed, plain, settings.regions, SearchSettings(), context)
    if not law.switches:
        return None
    law = imitation.law_of(imitation.vector(law.numpy().with_memory(one.numpy().memory)))
    # Other laws fill the memory in other ways, so those from the samples may be further off.
    return imitation.at(min(law, imitation.everywhere(one, law), key=imitation.distance), samples)
