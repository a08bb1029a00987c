"""Fits of the third-party controllers, scored by judges that use none of the product's code."""

import json
import runpy
import tempfile
import warnings
from pathlib import Path

import distill
from benchmarks.common import DATA, third_party

SEED = 31


def vrl(name, teacher, goal, output):
    """Whether it meets the judge, and whether it is proved at every gain from 0.95 to 1.05."""
    judge = runpy.run_path(str(DATA.parent / "judge.py"))
    fitted = distill.fit(name, teacher, goal=goal, seed=SEED, output=output, eval_episodes=8)
    score = judge["judge"](name, judge["read_matrix"](output), goal, SEED)
    print(f"{name}, goal {goal}: {fitted.safety}; judge {score}", flush=True)
    return score["met"], fitted.safety == "proved" and fitted.metrics["gains"] == [0.95, 1.05]


def unicycle_with_four_laws(output):
    """Its distance, or NaN where it fails the judge. No one law has been found below 0.55."""
    judge = runpy.run_path(str(DATA.parent / "judge_requirements.py"))
    plant = DATA / "arch/unicycle.toml"
    offset = json.loads((DATA / "arch/index.json").read_text())["unicycle"]["offset"]
    options = {"goal": "safe", "regions": 4, "action_offset": offset, "seed": SEED}
    fitted = distill.fit(plant, plant.with_suffix(".onnx"), output=output, **options)
    score = judge["judge"](plant, judge["read_law"](output), SEED)
    print(f"unicycle, 4 laws: {fitted.safety}; judge {score}", flush=True)
    return score["distance"] if score["met"] else float("nan")


def run():
    if not third_party():
        print("The third-party controllers are not in ../shared/data.")
        return {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        output = Path(folder, "controller.json")
        match, safe = (
            [vrl(name, teacher, goal, output) for name, teacher in third_party().items()]
            for goal in ("match", "safe")
        )
        return {
            "vrl_match_met": sum(met for met, _ in match),
            "vrl_safe_met": sum(met for met, _ in safe),
            "vrl_proved_for_the_interval": sum(proved for _, proved in safe),
            "unicycle_distance_with_four_laws": unicycle_with_four_laws(output),
        }
