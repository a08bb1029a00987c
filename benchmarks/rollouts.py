"""Fused rollouts against JAX and the torch step, all doing the same work.

No version stops an episode early, and each one's costs, margins and lengths are checked.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.linalg import solve_discrete_are

from benchmarks.common import best_time, jacobians, open_loop
from distill.laws.law import Law
from distill.loops.scenarios import Draws
from distill.sim.kernels.reference import TorchKernel
from distill.sim.kernels.rollouts import Rollouts, select_kernel
from distill.task.sources import resolve_env

LINEAR = ("cartpole", "oscillator", "car_platoon_8")
CONTINUOUS = ("cartpole_nonlinear", Path(__file__).with_name("quadrotor.toml"))


def peers(*arguments):
    """None, where JAX is missing or does not serve the device."""
    try:
        from benchmarks.jax_rollouts import versions

        return versions(*arguments)
    except (ImportError, RuntimeError) as error:
        print(f"Going on without JAX: {error}")
        return {}


def population(plant, candidates):
    """A continuous plant's laws lie around a stable one, so that every version can agree."""
    shape = candidates, plant.interface.actions.size, plant.interface.states + 1
    noise = np.random.default_rng(0).normal(0, 0.1, shape)
    if not plant.continuous:
        return noise
    n, m = plant.states, plant.interface.actions.size
    A, B = jacobians(plant)
    P = solve_discrete_are(0.99 * A, B, np.eye(n), np.eye(m))  # discounted: no action moves yaw
    gain = np.linalg.solve(np.eye(m) + B.T @ P @ B, B.T @ P @ A)
    return np.pad(-gain, ((0, 0), (0, 1))) * (1 + noise)


def compare(name, device, candidates, starts):
    """Plant steps per second of our kernel, and of the fastest JAX version (NaN without JAX)."""
    plant, seeds = resolve_env(name), np.arange(starts)
    steps = plant.interface.horizon if plant.continuous else 200
    loop = open_loop(plant)
    draws = Draws(loop.starts(seeds), seeds)
    matrices = population(plant, candidates)
    laws = Law.of(torch.tensor(matrices, device=device).float(), plant.interface.actions)
    inputs = Rollouts(loop, device, torch.float32, "cost").inputs(draws, steps)

    def finished(kernel):
        results = kernel(laws, *inputs)
        return (results, torch.cuda.synchronize())[0] if results.is_cuda else results

    began = time.perf_counter()
    kernel = select_kernel(loop, device, torch.float32, "cost")
    totals = finished(kernel).double().mean((1, 2)).cpu().numpy()
    compiling, rates = time.perf_counter() - began, {}
    versions = {
        "fused": partial(finished, kernel),
        **peers(loop, steps, device.type, matrices, draws.starts, inputs[1].table.cpu().numpy()),
        "torch step": partial(finished, TorchKernel(loop, torch.float32, "cost")),
    }
    for label, function in versions.items():
        results = function()
        results = results.cpu().numpy() if torch.is_tensor(results) else np.asarray(results)
        means = results.mean((1, 2), dtype=float)
        np.testing.assert_allclose(means, totals, rtol=1e-3, err_msg=label)
        repeats = 1 if label == "torch step" else 7
        rates[label] = candidates * starts * steps / best_time(function, repeats)
    shown = "   ".join(f"{label} {rate / 1e6:,.2f}" for label, rate in rates.items())
    print(f"{plant.name:18} M steps/s: {shown}   compiled in {compiling:.1f} s", flush=True)
    return rates["fused"], max((r for label, r in rates.items() if "JAX" in label), default=np.nan)


def least_ratio(names, candidates, starts):
    rates = [compare(name, torch.device("cpu"), candidates, starts) for name in names]
    return min(ours / theirs for ours, theirs in rates)


def run():
    with tempfile.TemporaryDirectory() as os.environ["DISTILL_CACHE"]:  # so that it compiles
        result = {
            "rollouts_vs_jax": least_ratio(LINEAR, 256, 256),
            "continuous_rollouts_vs_jax": least_ratio(CONTINUOUS, 16, 256),
        }
    del os.environ["DISTILL_CACHE"]
    return result


def run_on_gpu():
    ours, theirs = compare("cartpole", torch.device("cuda"), 4096, 1024)
    return {"cartpole_steps_per_second": ours, "rollouts_vs_jax": ours / theirs}
