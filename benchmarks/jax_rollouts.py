"""The peer of the fused rollouts: the same work in JAX, written in several ways.

Each takes matrices [P, m, n + 1], starts [S, N] and a table of signals [T, d, S], and gives the
kernel's figures [·, P, S].
"""

import os

import jax
import jax.numpy as jnp
import numpy as np

from distill.sim.kernels.codegen import generate, indent

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_default_matmul_precision", "highest")
DIALECT = {
    "copy": "{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lesser": "jnp.minimum({}, {})",
    "greater": "jnp.maximum({}, {})",
    "if_ge": "jnp.where({} >= {}, {}, {})",
    **{name: f"jnp.{name}({{}})" for name in ("abs", "sin", "cos")},
}
PER_STATE = """
def rollouts(matrices, starts, signals):
    shape = len(matrices), len(starts)
    full = lambda *values: tuple(jnp.broadcast_to(jnp.float32(v), shape) for v in values)
    {weights}, = matrices.reshape(len(matrices), -1).T[..., None]
    {states}, = starts.T
{before}
    def step(carried, now):
        {carried} = carried
        [{signals}] = now
{step}
        return full({carried}), None
    {carried} = jax.lax.scan(step, full({carried}), signals)[0]
    return jnp.stack([{figures}])
"""


def per_state(loop, pack="tuple"):
    """One array per state, from the very same straight-line code as our kernel.

    `pack` is how a continuous plant's are carried from substep to substep.
    """
    code, continuous = generate(loop, "cost", DIALECT, "float32"), loop.plant.continuous
    source = PER_STATE.format(
        weights=", ".join(code.parameters),
        states=", ".join(code.inputs),
        carried=code.step[-1].partition(" = ")[0],
        before=indent(code.before, 1),
        step=indent(with_jax_loop(code.step, pack) if continuous else code.step, 2),
        signals=", ".join(code.signals),
        figures=", ".join(code.results),
    )
    scope = {"jax": jax, "jnp": jnp, **code.constants}
    exec(source, scope)
    return scope["rollouts"]


def with_jax_loop(lines, pack):
    """Make the loop over substeps JAX's own. Unrolled, it runs slower and compiles for minutes."""
    first = next(index for index, line in enumerate(lines) if line.startswith("for "))
    end = next(index for index in range(first + 1, len(lines)) if lines[index][0] != " ")
    names, count = lines[first - 1].partition(" = ")[0], lines[first].split("(")[1][:-2]
    return [
        *lines[:first],
        "def substep(_, carried):",
        f"    {names} = carried",
        *lines[first + 1 : end],
        f"    return {pack}(full({names}))",
        f"{names} = jax.lax.fori_loop(0, {count}, substep, {pack}(full({names})))",
        *lines[end:],
    ]


def by_matrices(plant, steps):
    """For a linear plant."""
    actions, n = plant.interface.actions, plant.interface.states
    A, B = plant.transition.A.T, plant.transition.B.T
    operations = {"const": float, "add": jnp.add, "mul": jnp.multiply, "abs": jnp.abs}
    operations["pow"] = lambda base, exponent: base ** int(exponent)

    def rollouts(matrices, starts, _):
        def step(carried, _):
            x, cost, margin, length = carried
            outputs = x @ matrices[..., :-1].mT + matrices[:, None, :, -1]
            u = jnp.clip(outputs, actions.low, actions.high)
            x = x @ A + u @ B
            values = [*jnp.moveaxis(x, -1, 0), *jnp.moveaxis(u, -1, 0)]
            room = (jnp.minimum(x - plant.safe.low, plant.safe.high - x) / plant.safe.unit).min(-1)
            alive = margin >= 0
            cost += jnp.where(alive, plant.cost.compute(values, operations), 0)
            return (x, cost, jnp.minimum(margin, room), length + alive), None

        zeros = jnp.zeros((len(matrices), len(starts)))
        first = jnp.broadcast_to(starts, (*zeros.shape, n)), zeros, zeros + jnp.inf, zeros
        return jnp.stack(jax.lax.scan(step, first, length=steps)[0][1:])

    return rollouts


def versions(loop, steps, device, *inputs):
    """Functions that run and wait, by name. It raises RuntimeError where JAX lacks the device."""
    arrays = [jax.device_put(np.float32(a), jax.devices(device)[0]) for a in inputs]
    ways = {"JAX per state": per_state(loop)}
    if loop.plant.continuous:
        ways["JAX stacked"] = per_state(loop, "jnp.stack")
    else:
        ways["JAX matrices"] = by_matrices(loop.plant, steps)
    compiled = {name: jax.jit(way) for name, way in ways.items()}
    return {
        name: lambda run=run: run(*arrays).block_until_ready() for name, run in compiled.items()
    }
