"""DAgger for several laws, whose gradients go on from round to round.

A few laws cannot follow the teacher everywhere, so what matters most is which states count.
"""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.seeds import search_seeds
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.match.critic_labels import sensitivities
from distill.fitting.regions.mixture import Mixture, Phase
from distill.fitting.returns.dagger import labelled
from distill.fitting.returns.simulator import Simulator
from distill.laws.law import Law
from distill.sim.gym.workers.jobs import Result

_ROUNDS, _MOST_STEPS = 30, 20_000  # rounds that would fill the budget, and steps in one
_EFFORT = (0.25, 200, 2500)  # Adam's steps: for each of a round's, the fewest and the most
_FIRST_RATE, _RATE_DECAY, _LEAST_RATE = 0.04, 0.88, 0.003
_RIVALS, _RIVAL_ROUNDS, _RIVAL_RATE = 4, (0, 3, 6), 0.06  # fresh starts, which may take over
_SHARPNESS = 4  # of the gate, once it has no more rivals
_FADING = 0.88  # of a state's weight, in each round
_EARLY_WEIGHT, _EARLY_STEPS = 3, 30  # every episode must get through its first few steps
_RECOVERY = 10  # steps after leaving the teacher's states, in which a law may still get back


def mixture_rounds(
    simulator: Simulator, data: Data, one: Law, regions: int, context: Context
) -> Iterator[tuple[Law, list[Result]]]:
    """Each round's law, and how it did from fresh seeds."""
    (samples,), times, task = data.plain.parts, data.episodes.trace.step, simulator.task
    teacher, generator = task.need_teacher(), context.generator(samples.states)
    mixture = Mixture(data.plain, one, regions, generator, root=True)
    felt = sensitivities(teacher, samples, times)
    usually = felt.mean().item() or 1.0
    table = mixture.table(samples, _stakes(felt / usually))
    edges, ages = (
        _edges(mixture.remoteness(table), times, task.horizon),
        torch.ones_like(table[:, 0]),
    )
    steps = min(simulator.budget / _ROUNDS, _MOST_STEPS)
    effort = int(np.clip(_EFFORT[0] * steps, *_EFFORT[1:]))
    for number in count():
        odds = ages * (1 + _EARLY_WEIGHT * (-times / _EARLY_STEPS).exp())
        lately = pad(mixture.remoteness(table), (_RECOVERY, 0)).unfold(0, _RECOVERY + 1, 1).amin(1)
        odds, even = odds / (1 + (lately / edges[times]) ** 2), torch.ones_like(ages)
        if number in _RIVAL_ROUNDS:
            mixture.add_starts(_RIVALS)
            mixture.train(table, odds, even, Phase(2 * effort, _RIVAL_RATE))
            mixture.keep_best(table, odds)
        rate = max(_FIRST_RATE * _RATE_DECAY**number, _LEAST_RATE)
        mixture.train(
            table, odds, even, Phase(effort, rate, _SHARPNESS if number > max(_RIVAL_ROUNDS) else 1)
        )
        results = _run_for(steps, law := mixture.law(), simulator, context.rng)
        yield law, results
        samples, later = labelled(task, results, data.plain)
        fresh = mixture.table(samples, _stakes(sensitivities(teacher, samples, later) / usually))
        table, times = torch.cat([table, fresh]), torch.cat([times, later])
        ages = torch.cat([_FADING * ages, torch.ones_like(fresh[:, 0])])


def _stakes(felt: Tensor) -> Tensor:
    """What a squared error counts for, where the critic feels it so many times as much as usual."""
    return (felt + 0.1).clamp(max=10) ** 3


def _edges(remoteness: Tensor, times: Tensor, horizon: int) -> Tensor:
    """For each step, how remote a state is that counts for half: as far as the teacher's rarest,
    or as its own at that time. States beyond that follow a fall, and no law will serve them."""
    sums, counts = times.bincount(remoteness, horizon), times.bincount(minlength=horizon)
    rarest = remoteness[:: len(times) // 1_000_000 + 1].quantile(0.95)
    return (1.2 * sums / counts.clamp(min=1)).maximum(0.8 * rarest) + 1e-9


def _run_for(
    steps: float, law: Law, simulator: Simulator, rng: np.random.Generator
) -> list[Result]:
    """A law that falls at once gets fewer, or the same few states would swamp the rest."""
    horizon = simulator.task.horizon
    batch, results = max(round(steps / horizon), 2), list[Result]()
    while len(results) < 3 * batch and (left := steps - _steps_of(results)) > 0:
        length = _steps_of(results) / len(results) if results else horizon
        seeds = search_seeds(rng, int(np.clip(left / length, 2, batch)))
        results += simulator.run([law], seeds, horizon, keep_states=True)
    return results


def _steps_of(results: Sequence[Result]) -> int:
    return sum(result.length for result in results)
