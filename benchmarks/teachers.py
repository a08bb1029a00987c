"""The bundled controllers' cost per episode, beside doing nothing, LQR and the third-party ones.

python -m benchmarks.teachers
"""

import numpy as np
from scipy.linalg import solve_discrete_are

import distill
from benchmarks.common import third_party
from distill.analysis.stability import jacobians
from distill.core.bundled import plant_names
from distill.sim.expressions import NUMPY, evaluate
from distill.sim.plant_file import builtin_plant


def lqr_gain(plant):
    """LQR, linearised at the origin, with each variable weighted by the cost of one unit of it."""
    n, m = plant.interface.states, plant.interface.actions.size
    A, B = jacobians(plant, np.zeros(n), np.zeros(m))
    weights = np.array([evaluate(plant.cost, unit, NUMPY) for unit in np.eye(n + m)])
    Q, R = np.diag(weights[:n]), np.diag(weights[n:])
    P = solve_discrete_are(A, B, Q, R)
    return np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)


def policies(name):
    gain = lqr_gain(builtin_plant(name))
    return {
        "bundled": None,
        "nothing": lambda x: 0 * x @ gain.T,
        "LQR": lambda x: -x @ gain.T,
        "third-party": third_party().get(name, False),
    }


def cell(name, teacher):
    """Episodes that leave the box cost the plant's unsafe_cost, which would drown the rest."""
    if teacher is False:
        return "none"
    run = distill.evaluate(name, teacher=teacher, episodes=2000).teacher
    return f"{-run.return_mean:.4g}" if run.safe_rate == 1 else f"safe {run.safe_rate:.2%}"


if __name__ == "__main__":
    print("| Plant | Bundled | Doing nothing | LQR | Third-party |\n|---|---|---|---|---|")
    for name in plant_names():
        print(f"| {name} | " + " | ".join(cell(name, t) for t in policies(name).values()) + " |")
