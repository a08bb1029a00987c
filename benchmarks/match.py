"""Matching a teacher: against EvoTorch's PGPE, and against the plain loop."""

import logging
import math
import statistics
import time

import numpy as np
import torch
from evotorch import Problem
from evotorch.algorithms import PGPE

from benchmarks.common import best_time, task_for, teachers
from benchmarks.plain_loop import plain_loop
from distill.core.settings import SearchSettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.objectives import ClippedObjective
from distill.fitting.match.whitening import Samples
from distill.laws.law import Law

EPISODES, PATIENCE = 256, 2.0  # PGPE's time counts as PATIENCE seconds where it has not arrived
# Population, then the initial σ and the step as shares of the actions' size over the states' size.
PGPE_SETTINGS = [(50, 0.3, 0.1), (50, 0.1, 0.02), (20, 1.0, 0.3), (100, 0.03, 0.005)]


def imitation_of(samples, actions):
    return Imitation([samples], actions, np.ones(samples.states.shape[1] + 1, bool))


def time_ours(samples, actions, target):
    """The product's whole search, from the raw samples: moments, whitening and every generation."""

    def solve():
        imitation = imitation_of(samples, actions)
        return imitation.solve(imitation.zero(), SearchSettings(), Context.seeded(0))

    assert imitation_of(samples, actions).loss(solve()) <= target
    return best_time(solve)


def time_pgpe(samples, actions, target, setting, patience):
    """Checking whether it has arrived is not counted."""
    judge, (population, sigma, step) = imitation_of(samples, actions), setting
    design = torch.nn.functional.pad(samples.states, (0, 1), value=1.0).float().T.contiguous()
    targets, shape = samples.targets.float().T, (actions.size, len(design))
    low, high = (torch.tensor(limit).float()[:, None] for limit in (actions.low, actions.high))

    def loss(params):
        outputs = (params.clone().reshape(-1, shape[1]) @ design).view(len(params), *targets.shape)
        return outputs.clamp_(low, high).sub_(targets).square_().sum(1).mean(1)

    scale, size = judge.unit / samples.states.square().mean().sqrt().item(), math.prod(shape)
    problem = Problem(
        "min", loss, solution_length=size, initial_bounds=(-1, 1), vectorized=True, seed=0
    )
    searcher = PGPE(
        problem,
        popsize=population,
        center_init=torch.zeros(size),
        stdev_init=sigma * scale,
        center_learning_rate=step * scale,
        stdev_learning_rate=0.1,
    )
    seconds = 0.0
    while seconds < patience:
        began = time.perf_counter()
        searcher.step()
        seconds += time.perf_counter() - began
        if judge.loss(Law(searcher.status["center"].double(), actions)) <= target:
            return seconds
    return math.inf


def pairs_per_second(samples, actions, candidates):
    imitation = imitation_of(samples, actions)
    around = imitation.coordinates(imitation.zero())
    objective = ClippedObjective([samples], around, imitation.unit)
    params = torch.randn(candidates, around.size, dtype=torch.float64)
    objective.fuse(around.rows(params).float())
    return candidates * len(samples.states) / best_time(lambda: objective(params).sum().item(), 3)


def run():
    logging.getLogger("evotorch").setLevel(logging.WARNING)
    ratios, result = [], {}
    for name, teacher in teachers().items():
        task = task_for(name, teacher)
        trace, actions = task.run_teacher(np.arange(EPISODES)).trace, task.interface.actions
        samples = Samples(trace.states, trace.outputs)
        imitation = imitation_of(samples, actions)
        least_squares = imitation.loss(imitation.least_squares(imitation.zero()))
        target = 1.01 * least_squares + 1e-6 * imitation.unit**2
        ours, theirs = time_ours(samples, actions, target), PATIENCE
        for setting in PGPE_SETTINGS:
            theirs = min(theirs, time_pgpe(samples, actions, target, setting, theirs))
        ratios.append(theirs / ours)
        arrived = f"{theirs:.2f} s" if theirs < PATIENCE else f"not there after {PATIENCE:g} s"
        print(f"{name:17} ours {ours * 1e3:5.1f} ms   PGPE {arrived}", flush=True)
        if name == "cartpole":
            matrix, plain = plain_loop(task)
            batched = pairs_per_second(samples, actions, 256)
            worse = imitation.loss(Law.of(matrix, actions)) / least_squares
            print(f"  pairs/s: batched {batched:.3g}, plain loop {plain:.3g}")
            print(f"  the plain loop ends at {worse:.3g} times the least-squares distance")
            result["evaluations_vs_plain_loop"] = batched / plain
    return {"match_vs_evotorch": statistics.median(ratios), **result}
