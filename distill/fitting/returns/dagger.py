"""DAgger (Ross et al., arXiv 1011.0686): fit, run it, and have the teacher label its states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.core.wording import number
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.fitting.returns.halving import Entry
from distill.fitting.returns.mixture_learner import MixtureLearner
from distill.fitting.returns.simulator import Simulator
from distill.laws.law import Law
from distill.sim.gym.workers.jobs import Result


@dataclass
class LeastSquares:
    """One law, fitted to all samples so far, at each of some multiples of its gain.

    Least squares shrinks toward the mean action, which damps a gait until it dies out.
    """

    imitation: Imitation
    gains: Sequence[float] = (1.0, 2.0, 4.0)

    def fit(self) -> list[Law]:
        imitation = self.imitation
        law = imitation.steadied(imitation.least_squares(imitation.zero()))
        if imitation.actions.discrete:
            return [law]
        # About the mean output, or about zero where the law may have no bias.
        about = law.outputs(imitation.moments.state_mean) * imitation.free[-1]
        # States that never moved keep the teacher's slope, which no episode would correct.
        kept = law.matrix * ~imitation.searched
        kept[:, -1] = -(kept[:, :-1] @ imitation.moments.state_mean) * imitation.free[-1]
        matrices = (law.amplified(gain, about).matrix - (gain - 1) * kept for gain in self.gains)
        return [Law.of(matrix, law.actions) for matrix in matrices]

    def add(self, samples: Samples, times: Tensor) -> None:
        earlier = self.imitation.parts[0]
        states = torch.cat([earlier.states, samples.states])
        targets = torch.cat([earlier.targets, samples.targets])
        self.imitation = self.imitation.of([Samples(states, targets)])


Learner = LeastSquares | MixtureLearner


def dagger(
    simulator: Simulator, learner: Learner, episodes: int, length: int, rng: np.random.Generator
) -> Iterator[Entry]:
    """The best law of each round, where each runs so many fresh `episodes` of that `length`."""
    while True:
        laws = learner.fit()
        runs = [_run(simulator, law, episodes, length, rng) for law in laws]
        entries = [Entry(law).add(results) for law, results in zip(laws, runs, strict=True)]
        best = max(entries, key=lambda entry: entry.mean)
        progress("DAgger", simulator.spent, simulator.budget, f"return {number(best.mean, 5)}")
        yield best
        visited = [each.states for results in runs for each in results if each.states is not None]
        states = laws[0].parameters.new_tensor(np.concatenate(visited))
        times = torch.cat([torch.arange(len(each), device=states.device) for each in visited])
        if len(states):  # an episode that diverged keeps none
            targets = simulator.task.label(states, times)
            if laws[0].actions.discrete:  # only the differences between scores decide
                targets = targets - targets.mean(1, True)
            learner.add(Samples(states, targets), times)


def _run(
    simulator: Simulator, law: Law, episodes: int, length: int, rng: np.random.Generator
) -> list[Result]:
    """Several laws need many states. So where their episodes end early they get up to three times
    as many, beyond which the same few states would swamp the rest."""
    results = simulator.run([law], search_seeds(rng, episodes), length, keep_states=True)
    usual = np.mean([result.length for result in results])
    more = min(int(episodes * (length / usual - 1)), 2 * episodes, simulator.left // length)
    if law.switches and more:
        results += simulator.run([law], search_seeds(rng, more), length, keep_states=True)
    return results
