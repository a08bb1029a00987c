"""`make gpu`: the CUDA tests and benchmarks within eight minutes, and a table of the results.

Each part is a process of its own with a time limit, so one that fails or hangs costs only itself.
"""

import importlib.metadata
import json
import sys
import tempfile
from contextlib import suppress

import psutil
import torch

PARTS = {  # the arguments to Python, and the seconds allowed
    "tests": (["-m", "pytest", "-q", "-n", "4", "tests/test_cuda.py"], 150),
    "objective": (["-m", "benchmarks", "--gpu", "objective"], 45),
    "rollouts": (["-m", "benchmarks", "--gpu", "rollouts"], 45),
    "commands": (["-m", "benchmarks", "--gpu", "commands"], 220),
}


def run_part(arguments, seconds):
    """Whether it succeeded, and the last line that it printed."""
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, "-u", *arguments], stdout=output)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            status = None
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        output.seek(0)
        print(text := output.read(), flush=True)
    if status is None:
        return False, f"stopped after {seconds} s"
    return status == 0, (text.strip().splitlines() or ["no output"])[-1]


def table(parts):
    """Its rows, and whether every part succeeded."""
    rows, fine = {}, True
    for name, (arguments, seconds) in parts.items():
        passed, last = run_part(arguments, seconds)
        fine &= passed
        if passed and last.startswith("{"):
            rows |= {k: "no peer" if v is None else f"{v:.3g}" for k, v in json.loads(last).items()}
        else:
            rows[name] = last if passed else f"FAILED: {last}"
    return rows, fine


def version(package):
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"{package} {importlib.metadata.version(package)}"
    return f"no {package}"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so there is nothing to run.")
    rows, fine = table(PARTS)
    beside = ", ".join(map(version, ("torch", "triton", "jax")))
    print(f"| {torch.cuda.get_device_name()} | {torch.get_num_threads()} CPU threads, {beside} |")
    print("|---|---|", *(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")
    sys.exit(not fine)
