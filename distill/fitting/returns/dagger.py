"""DAgger (Ross et al., arXiv 1011.0686): fit, run it, and have the teacher label its states."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.seeds import search_seeds
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.fitting.returns.simulator import Simulator
from distill.laws.law import Law
from distill.sim.gym.workers.jobs import Result
from distill.task.task import Task

# Least squares shrinks toward the mean action, which damps a gait until it dies out.
AMPLIFICATIONS = (1.0, 2.0, 4.0)


class Round(NamedTuple):
    laws: list[Law]  # this round's fit, at each amplification
    results: list[Result]  # the same episodes for each, one law after another
    imitation: Imitation  # all samples so far


def dagger_rounds(
    simulator: Simulator,
    imitation: Imitation,
    seeds: np.ndarray,
    horizon: int,
    rng: np.random.Generator,
    amplifications: Sequence[float] = AMPLIFICATIONS,
) -> Iterator[Round]:
    """Each fit runs from `seeds`, so that rounds compare, and from one fresh seed."""
    samples, task = imitation.parts[0], simulator.task
    while True:
        law = imitation.steadied(imitation.least_squares(imitation.zero()))
        # About the mean output, or about zero where the law may have no bias.
        about = law.outputs(imitation.moments.state_mean) * imitation.free[-1]
        laws = [law.amplified(factor, about) for factor in amplifications]
        row = np.append(seeds, search_seeds(rng, 1))
        results = simulator.run(laws, row, horizon, keep_states=True)
        fresh, _ = labelled(task, results, imitation)
        samples = Samples(
            torch.cat([samples.states, fresh.states]), torch.cat([samples.targets, fresh.targets])
        )
        imitation = imitation.of([samples])
        yield Round(laws, results, imitation)


def labelled(task: Task, results: Sequence[Result], like: Imitation) -> tuple[Samples, Tensor]:
    """The teacher's outputs on the states that some episodes kept, and the step of each."""
    visited, usual = [own.states for own in results if own.states is not None], like.parts[0]
    states = usual.states.new_tensor(np.concatenate(visited))
    steps = np.concatenate([np.arange(len(own)) for own in visited])
    times = torch.tensor(steps, device=task.device)
    targets = task.label(states, times) if len(states) else usual.targets[:0]
    return Samples(states, targets - targets.mean(1, True) * like.actions.discrete), times
