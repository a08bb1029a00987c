"""Steps per second on Hopper: one worker against a bare loop, and two workers against one."""

from contextlib import closing

import numpy as np

from benchmarks.common import best_time
from distill.sim.gym_source import GymSource
from distill.sim.workers.episodes import Job
from distill.sim.workers.pools import InProcess, Processes

SOURCE = GymSource("Hopper-v4")


def run():
    rng = np.random.default_rng(0)
    jobs = [Job(rng.normal(0, 0.003, (3, 12)), seed, 400) for seed in range(32)]  # one generation
    env, episodes = SOURCE.make(), []
    for job in jobs:  # the bare loop replays the same actions, so its physics is the same
        observation, actions, done = env.reset(seed=job.seed)[0], [], False
        while not done and len(actions) < job.horizon:
            actions.append(np.clip(job.matrix @ [*observation, 1], -1, 1).astype("f4"))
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
    }
