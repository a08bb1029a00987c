"""The bundled controllers' cost per episode, beside doing nothing, LQR and the third-party ones.

python -m benchmarks.teachers
"""

import numpy as np
from scipy.linalg import solve_discrete_are

from benchmarks.common import jacobians, open_loop, task_for, third_party
from distill.core.bundled import ENVS, plant_names
from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.plants.file import builtin_plant
from distill.plants.ranges import box_of


def lqr_gain(plant):
    """LQR, linearised at the origin, with each variable weighted by the cost of one unit of it."""
    n, m = plant.states, plant.interface.actions.size
    (A, B), exogenous = jacobians(plant), box_of(plant.exogenous).mean(0)
    weights = np.array(
        [plant.cost.compute(np.insert(unit, n, exogenous)) for unit in np.eye(n + m)]
    )
    Q, R = np.diag(weights[:n]), np.diag(weights[n:])
    P = solve_discrete_are(A, B, Q, R)
    gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    loop = open_loop(plant)
    at = loop.placed(np.zeros((1, n)), loop.initial.mean(0)[loop.moving :])
    state, calm = seeded(np.nan_to_num(at), n), seeded(loop.calm(at), n, n)
    (C,) = jacobian(loop.observe(state, calm, NUMPY_DUALS), n)
    return gain @ np.linalg.pinv(C)


def policies(name):
    gain = lqr_gain(builtin_plant(name))
    return {
        "bundled": ENVS / f"{name}.safetensors",
        "nothing": lambda x: 0 * x @ gain.T,
        "LQR": lambda x: -x @ gain.T,
        "third-party": third_party().get(name, False),
    }


def cell(name, teacher):
    """The mean cost of the safe episodes, and their share where some fail."""
    if teacher is False:
        return "none"
    task = task_for(name, teacher)
    episodes = task.run_teacher(np.arange(2000), record=False)
    safe = ~episodes.failed
    if safe.mean() < 0.5:
        return f"unsafe ({safe.mean():.1%})"
    return f"{-episodes.returns[safe].mean():.4g}" + f" ({safe.mean():.2%})" * (not safe.all())


if __name__ == "__main__":
    print("| Plant | Bundled | Doing nothing | LQR | Third-party |\n|---|---|---|---|---|")
    for name in plant_names():
        print(f"| {name} | " + " | ".join(cell(name, t) for t in policies(name).values()) + " |")
