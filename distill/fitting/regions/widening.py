"""Several laws that hold up in a plant's closed loop.

A teacher's episodes fill a thin tube, which several laws can match closely with any slopes across
it. So they are fitted to episodes that were pushed off it as well.
"""

import numpy as np
import torch

from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings, SearchSettings
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.match.whitening import Samples
from distill.fitting.memory.distance import FilteredImitation
from distill.fitting.memory.regions import scheduled_with_memory
from distill.fitting.regions.by_region import ByRegion
from distill.fitting.regions.scheduling import schedule
from distill.laws.law import Law
from distill.sim.episodes import Perturbations
from distill.task.task import Task

Gated = ByRegion | FilteredImitation  # a distance under the gate of its `law`
_GAINS = (0.85, 0.95, 1.05, 1.15)
_NOISE = 0.05  # of each observation's spread
_EPISODES = 0.125  # at each gain, as a share of the teacher's usual ones


def widely_scheduled(
    task: Task, data: Data, one: Law, settings: FitSettings, context: Context
) -> Gated | None:
    """The wider distance, under the gate of its `law`. None where more laws were not asked for, or
    do not help."""
    if settings.regions == 1 or data.focus:
        return None
    if isinstance(data.imitation, FilteredImitation):
        return scheduled_with_memory(task, data.imitation, one, settings, context)
    imitation, left = data.imitation, (settings.budget or np.inf) - task.env.steps_taken
    count = int(min(np.ceil(_EPISODES * len(data.episodes.seeds)), left / task.horizon / 8))
    noise = _NOISE * data.episodes.trace.states.std(0, correction=0).cpu().numpy()
    parts = [imitation.parts[0][:2]]
    for gain in _GAINS if count else ():
        seeds = search_seeds(context.rng, count)
        trace = task.run_teacher(seeds, perturbations=Perturbations(gain, noise=noise)).trace
        parts.append((trace.readings, task.label(trace.states, trace.step)))
    states, targets = (torch.cat(own) for own in zip(*parts, strict=True))
    usual = states.isfinite().all(1) & (states.abs() <= 10 * parts[0][0].abs().amax(0) + 1).all(1)
    wide = imitation.of([Samples(states[usual], targets[usual])])
    law = schedule(wide, one, settings.regions, SearchSettings(), context)
    return ByRegion(wide, law) if law.switches else None
