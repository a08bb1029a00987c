"""Whole commands, against the time that Python takes to import torch."""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.common import teachers, third_party
from distill.core.bundled import plant_names
from distill.plants.file import builtin_plant

GPU_FITS = [("cartpole", "safe"), ("car_platoon_8", "safe"), ("car_platoon_8", "return")]

# A child's peak memory starts from its parent's, so it is read by a small parent of its own.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / 2 ** (30 if sys.platform == "darwin" else 20))
"""


def measure(*args, repeats=1):
    """The least seconds of some runs, and the peak memory in GiB."""
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(repeats):
            began = time.perf_counter()
            peak = subprocess.check_output(
                [sys.executable, "-c", MEASURE, *map(str, args)], cwd=folder
            )
            runs.append((time.perf_counter() - began, float(peak)))
    return min(runs)


def fit(name, *flags, device="cpu", **options):
    return measure("-m", "distill", "fit", name, "--quiet", "--device", device, *flags, **options)


def safe_fits(plants):
    """The seconds for each plant with its flags. Kernels are compiled anew, as on a first run."""
    seconds = []
    for name, flags in plants.items():
        with tempfile.TemporaryDirectory() as os.environ["DISTILL_CACHE"]:
            seconds.append(fit(name, "--goal", "safe", *flags)[0])
        del os.environ["DISTILL_CACHE"]
        print(
            f"fit {name} --goal safe{' --teacher' * bool(flags)}: {seconds[-1]:.1f} s", flush=True
        )
    return seconds


def million_rows():
    """The peak GiB of a fit to a CSV log of a clock, four states and a clipped action."""
    states = np.random.default_rng(0).normal(size=(1_000_000, 4))
    table = np.c_[np.arange(len(states)), states, (states @ [-20, -5, 1, 2]).clip(-30, 30)]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(log := f"{folder}/log.csv", table, delimiter=",", header="t,a,b,c,d,u")
        return measure("-m", "distill", "fit", "--data", log, "--quiet")[1]


def run():
    importing, _ = measure("-c", "import torch", repeats=3)
    teacher = "--teacher", teachers()["cartpole"]
    seconds, memory = fit("cartpole", *teacher, repeats=3)
    tenfold, _ = fit("cartpole", *teacher, "--episodes", 20480)
    print(f"import torch {importing:.2f} s; fit cartpole {seconds:.2f} s in {memory:.2f} GiB")
    print(f"with ten times the samples {tenfold:.2f} s", flush=True)
    bundled = safe_fits({name: () for name in plant_names() if not builtin_plant(name).continuous})
    others = safe_fits({name: ("--teacher", path) for name, path in third_party().items()})
    return {
        "fit_vs_import_torch": seconds / importing,
        "fit_peak_gib": memory,
        "million_rows_peak_gib": million_rows(),
        "tenfold_samples_vs_fit": tenfold / seconds,
        "slowest_bundled_safe_fit_vs_import_torch": max(bundled) / importing,
        "slowest_safe_fit_vs_import_torch": max(bundled + others) / importing,
    }


def chosen_by_auto(name, goal):
    """The device that a default fit's search ran on."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "distill",
            "fit",
            name,
            "--goal",
            goal,
            "--json",
            "--quiet",
        ]
        return json.loads(subprocess.check_output(command, cwd=folder))["device"].partition(":")[0]


def run_on_gpu():
    """The GPU's time over the CPU's, and 1 where `auto` chose the faster.

    The first command only warms the disk's cache.
    """
    fit("pendulum")
    ratios = {}
    for name, goal in GPU_FITS:
        seconds = {
            device: fit(name, "--goal", goal, device=device)[0] for device in ("cpu", "cuda")
        }
        chosen = chosen_by_auto(name, goal)
        print(f"{name} {goal}: {seconds}; auto chose {chosen}", flush=True)
        ratios[f"{name}_{goal}_cuda_vs_cpu"] = seconds["cuda"] / seconds["cpu"]
        ratios[f"{name}_{goal}_auto_chose_the_faster"] = int(
            chosen == min(seconds, key=seconds.get)
        )
    return ratios
