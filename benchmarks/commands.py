"""Whole commands, against the time that Python takes to import torch."""

import subprocess
import sys
import tempfile
import time

from benchmarks.common import teachers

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


def fit(name, *flags, **options):
    teacher = teachers()[name]
    return measure(
        "-m",
        "distill",
        "fit",
        name,
        "--teacher",
        teacher,
        "--quiet",
        "--device",
        "cpu",
        *flags,
        **options,
    )


def run():
    importing, _ = measure("-c", "import torch", repeats=3)
    seconds, memory = fit("cartpole", repeats=3)
    tenfold, _ = fit("cartpole", "--episodes", 20480)
    print(f"import torch {importing:.2f} s; fit cartpole {seconds:.2f} s in {memory:.2f} GiB")
    print(f"with ten times the samples {tenfold:.2f} s", flush=True)
    safe = {}
    for name in teachers():
        safe[name], _ = fit(name, "--goal", "safe")
        if safe[name] == max(safe.values()):  # the slowest so far: again, with its kernel cached
            safe[name], _ = fit(name, "--goal", "safe")
        print(f"fit {name} --goal safe: {safe[name]:.1f} s", flush=True)
    return {
        "fit_vs_import_torch": seconds / importing,
        "fit_peak_gib": memory,
        "tenfold_samples_vs_fit": tenfold / seconds,
        "slowest_safe_fit_vs_import_torch": max(safe.values()) / importing,
    }
