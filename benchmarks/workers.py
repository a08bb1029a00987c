"""Steps per second on Hopper: one worker against a bare loop, and two workers against one.

Also a whole `evaluate`, whose policy stays in the main process, on two workers against one.
"""

from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import nn

import distill
from benchmarks.common import best_time
from distill.core.spaces import Actions
from distill.laws.law import Law
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.jobs import Job
from distill.sim.gym.workers.pools import InProcess, Processes

SOURCE = GymSource("Hopper-v4")


def evaluation():
    """Swimmer never falls, so an untrained network of SAC's size runs whole episodes."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)
    teacher = nn.Sequential(*layers, nn.Tanh())
    evaluate = partial(distill.evaluate, "Swimmer-v4", teacher=teacher, episodes=128, device="cpu")
    rounds = [[best_time(partial(evaluate, workers=n), 1) for n in (1, 2)] for _ in range(2)]
    one, two = np.min(rounds, axis=0)
    print(f"evaluate: one worker {one:.1f} s, two {two:.1f} s")
    return one / two


def run():
    rng = np.random.default_rng(0)
    laws = Law.of(rng.normal(0, 0.003, (32, 3, 12)), Actions.box([-1] * 3, [1] * 3))
    jobs = [Job(law, seed, 400) for seed, law in enumerate(laws)]  # one generation
    env, episodes = SOURCE.make(), []
    for job in jobs:  # the bare loop replays the same actions, so its physics is the same
        observation, actions, done = env.reset(seed=job.seed)[0], [], False
        while not done and len(actions) < job.horizon:
            actions.append(job.law(observation).astype("f4"))
            observation, _, done, *_ = env.step(actions[-1])
        episodes.append(actions)

    def bare():
        for job, actions in zip(jobs, episodes, strict=True):
            env.reset(seed=job.seed)
            for action in actions:
                env.step(action)

    steps = sum(map(len, episodes))
    with closing(InProcess(SOURCE)) as one, closing(Processes(SOURCE, 2)) as two:
        assert sum(result.length for result in two.run(jobs)) == steps
        versions = bare, lambda: one.run(jobs), lambda: two.run(jobs)
        times = np.min([[best_time(version, 1) for version in versions] for _ in range(12)], axis=0)
    print("steps/s: bare {:,.0f}, one worker {:,.0f}, two {:,.0f}".format(*steps / times))
    return {
        "one_worker_vs_bare_loop": times[0] / times[1],
        "two_workers_vs_one": times[1] / times[2],
        "evaluate_two_workers_vs_one": evaluation(),
    }
