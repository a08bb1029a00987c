"""What `--labels critic` does to the controller's return.

python -m benchmarks.critic
"""

import distill
from benchmarks.common import DATA

CASES = [
    ("pendulum", None),
    ("cartpole", None),
    ("lane_keeping", None),
    ("cartpole", "tensorflow/cartpole"),
    ("quadcopter", "tensorflow/quadcopter"),
    ("MountainCarContinuous-v0", "zoo/ddpg/MountainCarContinuous-v0_1"),
    ("LunarLanderContinuous-v3", "zoo/ddpg/LunarLanderContinuous-v2_1"),
    ("Hopper-v4", "zoo/sac/Hopper-v3_1"),
]


def cell(run):
    if run["safe_rate"] not in (None, 1):
        return f"safe {run['safe_rate']:.1%}"
    return f"{run['return_mean']:.4g} ± {float(format(run['return_stderr'], '.2g')):g}"


if __name__ == "__main__":
    print("| Task | Teacher | Its return | Actor labels | Critic labels |\n|---|---|---|---|---|")
    for env, teacher in CASES:
        plain, guided = (
            distill.fit(env, teacher and DATA / teacher, labels=labels).metrics
            for labels in ("actor", "critic")
        )
        cells = map(cell, (plain["teacher"], plain["student"], guided["student"]))
        print(f"| {env} | {teacher or 'bundled'} | " + " | ".join(cells) + " |", flush=True)
