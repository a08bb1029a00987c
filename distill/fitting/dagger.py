"""DAgger (Ross et al., arXiv 1011.0686): fit, run it, and have the teacher label its states."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.analysis.task import Task
from distill.core.seeds import search_seeds
from distill.fitting.imitation import Imitation
from distill.fitting.simulator import Simulator
from distill.fitting.whitening import Samples
from distill.sim.workers.episodes import Result

# Least squares shrinks toward the mean action, which damps a gait until it dies out.
AMPLIFICATIONS = (1.0, 2.0, 4.0)


class Round(NamedTuple):
    matrices: Tensor  # [A, m, n + 1]: this round's fit, at each amplification
    results: list[Result]  # the same episodes for each, one matrix after another
    imitation: Imitation  # all samples so far


def dagger_rounds(
    task: Task,
    simulator: Simulator,
    imitation: Imitation,
    seeds: np.ndarray,
    horizon: int,
    rng: np.random.Generator,
    amplifications: Sequence[float] = AMPLIFICATIONS,
) -> Iterator[Round]:
    """Each fit runs from `seeds`, so that rounds compare, and from one fresh seed."""
    samples = imitation.parts[0]
    while True:
        matrix = imitation.least_squares(imitation.zero())
        matrices = torch.stack([_amplified(matrix, factor, imitation) for factor in amplifications])
        row = np.append(seeds, search_seeds(rng, 1))
        results = simulator.run(
            matrices, np.tile(row, (len(matrices), 1)), horizon, keep_states=True
        )
        visited = [result.states for result in results if result.states is not None]
        states = matrix.new_tensor(np.concatenate(visited))
        if len(states):
            steps = torch.tensor(
                np.concatenate([np.arange(len(v)) for v in visited]), device=task.device
            )
            targets = torch.cat([samples.targets, task.label(states, steps)])
            samples = Samples(torch.cat([samples.states, states]), targets)
            imitation = Imitation([samples], imitation.actions, imitation.free.cpu().numpy())
        yield Round(matrices, results, imitation)


def _amplified(matrix: Tensor, factor: float, imitation: Imitation) -> Tensor:
    """Scale the swing of the outputs about their mean."""
    mean = matrix[:, :-1] @ imitation.moments.mean[: imitation.moments.n] + matrix[:, -1]
    scaled = factor * matrix
    scaled[:, -1] -= (factor - 1) * mean * imitation.free[-1]
    return scaled
