"""Fused rollouts against two JAX formulations and the torch step, all doing the same work.

No version stops an episode early, and each one's costs, margins and lengths are checked.
"""

import os
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.common import best_time
from distill.laws.law import Law
from distill.plants.file import builtin_plant
from distill.sim.kernels.codegen import closed_loop, indent
from distill.sim.kernels.reference import TorchKernel
from distill.sim.kernels.rollouts import select_kernel

PLANTS, STEPS = ("cartpole", "oscillator", "car_platoon_8"), 200
JAX_DIALECT = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "lesser": "jnp.minimum({}, {})",
    "greater": "jnp.maximum({}, {})",
    "abs": "jnp.abs({})",
    "if_ge": "jnp.where({} >= {}, {}, {})",
}
PER_STATE = """
def rollouts(matrices, starts):
    shape, gain = (len(matrices), len(starts)), 1.0
    {weights}, = matrices.reshape(len(matrices), -1).T[..., None]
    {states}, = starts.T
{before}
    def step(carried, _):
        {carried}, = carried
{step}
        return ({carried},), None
    first = tuple(jnp.broadcast_to(jnp.float32(value), shape) for value in ({carried},))
    return jnp.stack(jax.lax.scan(step, first, length={steps})[0][-3:])
"""


def jax_per_state(plant):
    """One array per state, from the very same straight-line code as our kernel."""
    loop, m = closed_loop(plant, JAX_DIALECT, "float32"), plant.interface.actions.size
    states = ", ".join(loop.states)
    source = PER_STATE.format(
        weights=", ".join(loop.parameters),
        states=states,
        carried=f"{states}, {', '.join(f'v{j}' for j in range(m))}, cost, margin, length",
        before=indent(loop.before, 1),
        step=indent(loop.step, 2),
        steps=STEPS,
    )
    scope = {"jax": jax, "jnp": jnp, **loop.constants}
    exec(source, scope)
    return jax.jit(scope["rollouts"])


def jax_matrices(plant):
    actions, n = plant.interface.actions, plant.interface.states
    A, B = plant.transition.A.T, plant.transition.B.T
    operations = {"const": float, "add": jnp.add, "mul": jnp.multiply, "abs": jnp.abs}
    operations["pow"] = lambda base, exponent: base ** int(exponent)

    def rollouts(matrices, starts):
        def step(carried, _):
            x, cost, margin, length = carried
            u = jnp.clip(
                x @ matrices[..., :-1].mT + matrices[:, None, :, -1], actions.low, actions.high
            )
            x = x @ A + u @ B
            paid = plant.cost.compute(
                [*jnp.moveaxis(x, -1, 0), *jnp.moveaxis(u, -1, 0)], operations
            )
            room = (jnp.minimum(x - plant.safe.low, plant.safe.high - x) / plant.safe.unit).min(-1)
            alive = margin >= 0
            return (
                x,
                cost + jnp.where(alive, paid, 0),
                jnp.minimum(margin, room),
                length + alive,
            ), None

        zeros = jnp.zeros((len(matrices), len(starts)))
        first = jnp.broadcast_to(starts, (*zeros.shape, n)), zeros, zeros + jnp.inf, zeros
        return jnp.stack(jax.lax.scan(step, first, length=STEPS)[0][1:])

    return jax.jit(rollouts)


def compare(name, device, candidates, starts):
    """Plant steps per second of our kernel, and of the faster JAX formulation."""
    plant = builtin_plant(name)
    shape = candidates, plant.interface.actions.size, plant.interface.states + 1
    arrays = np.random.default_rng(0).normal(0, 0.1, shape), plant.starts(np.arange(starts))
    matrices, states = (torch.tensor(a, dtype=torch.float32, device=device) for a in arrays)
    laws = Law.of(matrices, plant.interface.actions)
    inputs = laws, states, matrices.new_ones(starts), matrices.new_zeros(0, 0, starts), STEPS
    on_jax = [jax.device_put(a.astype("f4"), jax.devices(device.type)[0]) for a in arrays]

    def finished(kernel):
        results = kernel(*inputs)
        return (results, torch.cuda.synchronize())[0] if results.is_cuda else results

    began = time.perf_counter()
    kernel = select_kernel(plant, device, torch.float32)
    totals = finished(kernel).double().mean((1, 2)).cpu().numpy()
    compiling = time.perf_counter() - began
    per_state, by_matrix = jax_per_state(plant), jax_matrices(plant)
    versions = {
        "fused": (lambda: finished(kernel), 9),
        "JAX per state": (lambda: per_state(*on_jax).block_until_ready(), 5),
        "JAX matrices": (lambda: by_matrix(*on_jax).block_until_ready(), 3),
        "torch step": (lambda: finished(TorchKernel(plant, torch.float32)), 1),
    }
    rates = {}
    for label, (function, repeats) in versions.items():
        results = function()
        results = results.cpu().numpy() if torch.is_tensor(results) else np.asarray(results)
        np.testing.assert_allclose(
            results.mean((1, 2), dtype=float), totals, rtol=1e-3, err_msg=label
        )
        rates[label] = candidates * starts * STEPS / best_time(function, repeats)
    shown = "   ".join(f"{label} {rate / 1e6:,.0f}" for label, rate in rates.items())
    print(f"{name:14} M steps/s: {shown}   compiled in {compiling:.1f} s", flush=True)
    return rates["fused"], max(rates["JAX per state"], rates["JAX matrices"])


def run():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_default_matmul_precision", "highest")
    with tempfile.TemporaryDirectory() as os.environ["DISTILL_CACHE"]:  # so that it compiles
        rates = [compare(name, torch.device("cpu"), 256, 256) for name in PLANTS]
        result = {"rollouts_vs_jax": min(ours / theirs for ours, theirs in rates)}
        if torch.cuda.is_available():
            print(torch.cuda.get_device_name())
            ours, theirs = compare("cartpole", torch.device("cuda"), 4096, 1024)
            result |= {"gpu_steps_per_second": ours, "gpu_rollouts_vs_jax": ours / theirs}
    del os.environ["DISTILL_CACHE"]
    return result
