"""Fitting and proving the ten ARCH-COMP problems, against the time to import torch.

`python -m benchmarks.requirements 41 57` runs it with other seeds.
"""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.commands import measure
from benchmarks.common import DATA, open_loop
from distill.core.settings import DEFAULT_GAIN_TOLERANCE
from distill.loops.scenarios import Scenarios
from distill.plants.file import load_plant
from distill.verification.falsifier import rollouts_for

SEED, MARGIN = 23, 0.05


def compile_kernel(plant, gain_tolerance=DEFAULT_GAIN_TOLERANCE):
    loop = replace(open_loop(load_plant(plant)), gain_tolerance=gain_tolerance)
    corners = Scenarios.steady(loop.initial, loop.calm(loop.initial))
    rollouts_for(loop, torch.device("cpu")).once(loop.law[None], corners, 1)


def fit(plant, offset, seed, output):
    """Seconds and GiB, with its kernel compiled beforehand."""
    compile_kernel(plant)
    command = "-m", "distill", "fit", plant, "--teacher", plant.with_suffix(".onnx"), "-o", output
    flags = f"--action-offset={offset}", "--goal", "safe", "--seed", seed, "--device", "cpu"
    return measure(*command, *flags, "--quiet")


def certify(controller):
    began = time.perf_counter()
    command = sys.executable, "-m", "distill", "certify", controller, f"--margin={MARGIN}", "--json"
    printed = subprocess.run([*command, "--quiet"], stdout=subprocess.PIPE).stdout
    return time.perf_counter() - began, json.loads(printed)


def run(seed=SEED):
    if not (DATA / "arch").is_dir():
        print("The ARCH-COMP problems are not in ../shared/data.")
        return {}
    judge = runpy.run_path(str(DATA.parent / "judge_requirements.py"))
    importing, _ = measure("-c", "import torch", repeats=3)
    print(f"import torch {importing:.2f} s")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, known in json.loads((DATA / "arch/index.json").read_text()).items():
            plant, output = DATA / f"arch/{name}.toml", Path(folder, f"{name}.json")
            (fitting, memory), (proving, found) = (
                fit(plant, known["offset"], seed, output),
                certify(output),
            )
            score = judge["judge"](plant, judge["read_law"](output), seed)
            proved = found["verdict"] == "proved"
            rows.append(
                (
                    fitting,
                    memory,
                    proving,
                    score["met"],
                    proved,
                    proved and found["gains"] == [1 - MARGIN, 1 + MARGIN],
                )
            )
            print(
                f"{name}: fit {fitting:.1f} s in {memory:.2f} GiB; judge {score}; "
                f"certify {proving:.1f} s, {found['pieces']} pieces, {found['verdict']}: "
                + found["reason"],
                flush=True,
            )
    fitting, memory, proving, met, proved, whole = zip(*rows, strict=True)
    return {
        "arch_judged_met": sum(met),
        "arch_proved": sum(proved),
        "arch_proved_for_the_interval": sum(whole),
        "median_arch_fit_vs_import_torch": statistics.median(fitting) / importing,
        "slowest_arch_fit_vs_import_torch": max(fitting) / importing,
        "arch_fit_peak_gib": max(memory),
        "median_proof_vs_import_torch": statistics.median(proving) / importing,
        "slowest_proof_vs_import_torch": max(proving) / importing,
    }


if __name__ == "__main__":
    for given in sys.argv[1:]:
        print(json.dumps(run(int(given))))
