"""Several laws beside one, on Gymnasium tasks, within 300,000 environment steps.

    python -m benchmarks.regions [SEED ...]

A seed takes about ten minutes on one core. Every finished run is kept in benchmarks/results/, and
is not run again.
"""

import json
import runpy
import statistics
import sys
import warnings

import distill
from benchmarks.common import DATA, RESULTS, mean_return

BUDGET = 300_000
TASKS = [  # with the teacher, the regions and the target
    ("Pendulum-v1", "ddpg/Pendulum-v1_1", 4, "the teacher's − 10"),
    ("HalfCheetah-v4", "sac/HalfCheetah-v3_1", 8, 8300),
    ("HalfCheetah-v4", "sac/HalfCheetah-v3_1", 32, 9100),
    ("Walker2d-v4", "sac/Walker2d-v3_1", 8, 3500),
    ("Ant-v4", "trpo/Ant-v3_1", 8, 5000),
    ("Hopper-v4", "ppo/Hopper-v3_1", 4, 2400),
    ("LunarLanderContinuous-v3", "ddpg/LunarLanderContinuous-v2_1", 4, 260),
]


def kept(name, measure):
    path = RESULTS / f"regions.{name}.json"
    if not path.exists():
        path.write_text(json.dumps(measure()))
        print(name, path.read_text(), flush=True)
    return json.loads(path.read_text())["return"]


def of_teacher(env_id, teacher):
    network = distill.load_teacher(DATA / "zoo" / teacher, env_id)
    return kept(f"{env_id}.teacher", lambda: {"return": mean_return(env_id, network)})


def of_export(env_id, teacher, regions, seed):
    name = f"{env_id}.{regions}.{seed}"

    def measure():
        options = {"regions": regions, "seed": seed, "budget": BUDGET, "eval_episodes": 1}
        law = distill.fit(env_id, DATA / "zoo" / teacher, goal="return", workers=1, **options)
        distill.export(law, module := RESULTS / f"regions.{name}.py")
        figures = {key: law.metrics[key] for key in ("env_steps", "seconds", "descends_from")}
        return {"return": mean_return(env_id, runpy.run_path(str(module))["act"])} | figures

    return kept(name, measure)


def cell(returns):
    return f"{statistics.median(returns):,.0f} ({'; '.join(f'{each:,.0f}' for each in returns)})"


if __name__ == "__main__":
    seeds = list(map(int, sys.argv[1:])) or [200, 201, 202]
    RESULTS.mkdir(exist_ok=True)
    warnings.filterwarnings("ignore", message=".*out of date")
    rows = ["| Task | Teacher | K | Target | K laws | One law |", "|---" * 6 + "|"]
    for env_id, teacher, regions, target in TASKS:
        cells = (cell([of_export(env_id, teacher, k, s) for s in seeds]) for k in (regions, 1))
        theirs = f"{of_teacher(env_id, teacher):,.0f}"
        rows.append(f"| {' | '.join([env_id, theirs, str(regions), str(target), *cells])} |")
    print(*rows, sep="\n")
