"""Network rollouts, and seconds, to the first violation, on two cases where violations are rare."""

import statistics
import time
from pathlib import Path

import numpy as np
import torch

import distill
from benchmarks.common import task_for, third_party
from distill.optimizers.cem import CEM
from distill.plants.ranges import random_corners, within

SEEDS, MOST, SAMPLE = range(5), 4096, 40_000


def gust_controller():
    """A small network that holds the pendulum up, and does not look at the operating point."""
    network = torch.nn.Sequential(
        torch.nn.Linear(4, 1, False), torch.nn.Tanh(), torch.nn.Linear(1, 1, False)
    )
    network[0].weight.data, network[2].weight.data = (
        torch.tensor([[-2.0, -1, 0, 0]]),
        torch.tensor([[3.0]]),
    )
    return network


def by_sampling(task):
    """The expected cost of random starts, from the failure rate of a large sample."""
    began = time.perf_counter()
    failures = task.run_teacher(np.arange(SAMPLE), record=False).terminated.sum()
    return SAMPLE / failures, (time.perf_counter() - began) / failures


def by_corners(task, seed):
    corners = random_corners(task.source.initial, MOST, np.random.default_rng(seed))
    failed = task.run_teacher(np.arange(len(corners)), corners, record=False).terminated
    return len(corners) if failed.any() else np.inf


def by_cem(task, seed):
    """CEM on the network's own least margin, started afresh every 8 generations."""
    plant, generator = task.source, torch.Generator().manual_seed(seed)
    optimizer = CEM(16, 0.7, parents=4, floor=0.02)
    for generation in range(MOST // optimizer.population):
        if generation % 8 == 0:
            state = optimizer.start(torch.zeros(plant.interface.states, dtype=torch.float64))
        units = optimizer.ask(state, generator).clamp(-1, 1)
        episodes = task.run_teacher(np.arange(len(units)), within(plant.initial, units.numpy()))
        if episodes.terminated.any():
            return (generation + 1) * len(units)
        margins = plant.safe.margin(episodes.trace.states.numpy()).reshape(len(units), -1).min(1)
        state = optimizer.tell(state, units, torch.tensor(margins))
    return np.inf


def median_cost(search):
    costs = []
    for seed in SEEDS:
        began = time.perf_counter()
        costs.append((search(seed), time.perf_counter() - began))
    return [statistics.median(column) for column in zip(*costs, strict=True)]


def compare(name, env, teacher, horizon):
    task = task_for(env, teacher, horizon)

    def by_proxy(seed):
        found = distill.falsify(
            env, teacher, horizon=horizon, seed=seed, violations=1, rollouts=MOST, device="cpu"
        )
        return found.teacher_rollouts if found.violations else np.inf

    costs = {
        "proxy": median_cost(by_proxy),
        "random": by_sampling(task),
        "corners": median_cost(lambda seed: by_corners(task, seed)),
        "CEM": median_cost(lambda seed: by_cem(task, seed)),
    }
    for label, (rollouts, seconds) in costs.items():
        cost = f"{rollouts:,.0f} rollouts, {seconds:.2f} s" if rollouts < np.inf else "finds none"
        print(f"{name:9} {label:8} {cost}", flush=True)
    return {
        f"falsify_{name}_vs_{k.lower()}": min(costs[k][0], 1e9) / costs["proxy"][0]
        for k in ("random", "CEM")
    }


def run():
    result = compare("gust", Path(__file__).with_name("gust.toml"), gust_controller(), None)
    if "pendulum" in third_party():
        result |= compare("pendulum", "pendulum", third_party()["pendulum"], 215)
    return result
