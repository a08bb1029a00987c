"""The return table: linear controllers on Gymnasium tasks, within 1,000,000 environment steps.

    python -m benchmarks.returns [--tasks ID ...] [--methods NAME ...] [--seeds N ...] [--table]

It takes hours. Every finished run is kept in benchmarks/results/, and is not run again.
"""

import argparse
import json
import statistics
import warnings
from contextlib import closing, suppress

import numpy as np

import distill
from benchmarks.ars import train_ars
from benchmarks.common import DATA, RESULTS, mean_return
from distill.core.config import Config
from distill.core.seeds import search_seeds
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.fitting.returns.dagger import LeastSquares, dagger
from distill.fitting.returns.halving import SuccessiveHalving
from distill.fitting.returns.simulator import OutOfSteps, Simulator
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.pools import InProcess
from distill.task.opening import open_task
from distill.task.setup import Setup

BUDGET = 1_000_000
TASKS = {  # with the teacher, and the targets for the median and the worst seed
    "Hopper-v4": ("sac/Hopper-v3_1", "3,350; 2,900"),
    "HalfCheetah-v4": ("sac/HalfCheetah-v3_1", "4,300; 3,300"),
    "Walker2d-v4": ("sac/Walker2d-v3_1", "3,300; 2,600"),
    "Ant-v4": ("trpo/Ant-v3_1", "4,600; 4,000"),
    "Swimmer-v4": ("sac/Swimmer-v3_1", "345"),
    "LunarLanderContinuous-v3": ("ddpg/LunarLanderContinuous-v2_1", "260"),
    "MountainCarContinuous-v0": ("ddpg/MountainCarContinuous-v0_1", "96"),
}


def fitted(env_id, seed, **options):
    teacher = DATA / "zoo" / TASKS[env_id][0]
    controller = distill.fit(env_id, teacher, seed=seed, budget=BUDGET, eval_episodes=1, **options)
    return controller.matrix, controller.metrics["env_steps"]


def goal_return(env_id, seed):
    output = RESULTS / f"{env_id}.{seed}.controller.json"
    with warnings.catch_warnings(action="ignore", category=distill.DistillWarning):
        return fitted(env_id, seed, goal="return", output=output, resume=True, workers=WORKERS)


def dagger_alone(env_id, seed):
    """Plain rounds of DAgger on full episodes, keeping the best round by validation."""
    source, rng = GymSource(env_id), np.random.default_rng(seed)
    task = open_task(source, DATA / "zoo" / TASKS[env_id][0], Setup(device="cpu"), Config(), None)
    trace = task.run_teacher(search_seeds(rng, 10)).trace
    free = np.ones(task.interface.states + 1, bool)
    imitation = Imitation([Samples(trace.states, trace.outputs)], task.interface.actions, free)
    with closing(InProcess(source)) as pool:
        simulator = Simulator(task, pool, BUDGET, imitation.zero())
        halving = SuccessiveHalving(simulator, Context(seed, rng, "cpu"))
        with suppress(OutOfSteps):
            for latest in dagger(simulator, LeastSquares(imitation, (1.0,)), 20, task.horizon, rng):
                halving.validate(latest.law)
                if simulator.spent > 0.9 * BUDGET:
                    break
        halving.decide()
    return simulator.best.numpy().matrix, simulator.spent


METHODS = {
    "distill": goal_return,
    "cloning": fitted,
    "dagger": dagger_alone,
    "ars": lambda env_id, seed: train_ars(env_id, seed, BUDGET),
}
WORKERS = None


def score(env_id, matrix):
    return mean_return(env_id, lambda x: matrix[:, :-1] @ x + matrix[:, -1])


def run(env_id, method, seed):
    path = RESULTS / f"{env_id}.{method}.{seed}.json"
    if not path.exists():
        matrix, steps = METHODS[method](env_id, seed)
        path.write_text(json.dumps({"matrix": matrix.tolist(), "env_steps": int(steps)}))
    result = json.loads(path.read_text())
    if "return" not in result:
        result["return"] = score(env_id, np.array(result["matrix"]))
        path.write_text(json.dumps(result))
    print(
        f"{env_id} {method} seed {seed}: {result['return']:.1f} in {result['env_steps']:,} steps",
        flush=True,
    )


def table():
    print("| Task | Target | " + " | ".join(METHODS) + " |\n" + "|---" * (len(METHODS) + 2) + "|")
    for env_id, (_, target) in TASKS.items():
        cells = []
        for method in METHODS:
            runs = [
                json.loads(p.read_text()) for p in sorted(RESULTS.glob(f"{env_id}.{method}.*.json"))
            ]
            returns = [result["return"] for result in runs if "return" in result]
            each = ", ".join(f"{value:.4g}" for value in returns)
            cells.append(f"{statistics.median(returns):.4g} ({each})" if returns else "not run")
        print(f"| {env_id} | {target} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[200, 201, 202, 203, 204])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--table", action="store_true", help="only print what has been run")
    args = parser.parse_args()
    WORKERS = args.workers
    RESULTS.mkdir(exist_ok=True)
    warnings.filterwarnings("ignore", message=".*out of date")
    for method in [] if args.table else args.methods:
        for seed in args.seeds:
            for env_id in args.tasks:
                run(env_id, method, seed)
    table()
