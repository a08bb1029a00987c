"""What the benchmarks share."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from distill.core.bundled import ENVS, plant_names
from distill.core.config import Config
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import linearise
from distill.sim.kernels.lanes import vector_registers
from distill.task.opening import open_task
from distill.task.setup import Setup
from distill.task.sources import resolve_env

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
RESULTS = Path(__file__).parent / "results"


def third_party():
    """The third-party DDPG controllers, by plant."""
    return {path.stem: path for path in sorted((DATA / "ddpg").glob("*.safetensors"))}


def vector_instructions():
    return (
        f"Vector instructions: {vector_registers().instructions} in the fused kernels, "
        f"{torch.backends.cpu.get_cpu_capability()} in torch. Threads: {torch.get_num_threads()}."
    )


def best_time(function, repeats=5):
    """The shortest of several runs, which is the one least disturbed by the rest of the machine."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


def teachers():
    """The third-party controllers, or the bundled ones where those are not here."""
    return third_party() or {name: ENVS / f"{name}.safetensors" for name in plant_names()}


def task_for(env, teacher, horizon=None, device="cpu"):
    return open_task(resolve_env(env), teacher, Setup(device=device), Config(), horizon)


def open_loop(plant):
    """The plant under a law that does nothing."""
    return ClosedLoop(plant, Law.zero(plant.interface.states, plant.interface.actions))


def jacobians(plant):
    """A and B of one period, at the origin and the middle of any ranges. They have no delay."""
    loop, n = open_loop(plant), plant.states
    local = linearise(loop, loop.initial.mean(0)[None] * (np.arange(loop.size) >= n))
    return local.A[0, :n, :n], local.B[0, :n]


def mean_return(env_id, act):
    """Of 100 episodes in a plain loop, on seeds that no search uses."""
    total = 0.0
    with gym.make(env_id) as env:
        low, high = env.action_space.low, env.action_space.high
        for seed in range(10_000, 10_100):
            observation, done = env.reset(seed=seed)[0], False
            while not done:
                action = np.clip(act(observation), low, high).astype(low.dtype)
                observation, reward, terminated, truncated, _ = env.step(action)
                total, done = total + float(reward), terminated or truncated
    return total / 100
