"""Goal `safe` on the ten ARCH-COMP problems, against the time that Python takes to import torch."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.commands import measure
from benchmarks.common import DATA

SEED = 11


def run():
    if not (DATA / "arch").is_dir():
        print("The ARCH-COMP problems are not in ../shared/data.")
        return {}
    importing, _ = measure("-c", "import torch", repeats=3)
    print(f"import torch {importing:.2f} s")
    fits = []
    with tempfile.TemporaryDirectory() as folder:
        for name, known in json.loads((DATA / "arch/index.json").read_text()).items():
            plant, output = DATA / f"arch/{name}.toml", Path(folder, f"{name}.json")
            command = "-m", "distill", "fit", plant, "--teacher", plant.with_suffix(".onnx")
            command += f"--action-offset={known['offset']}", "--goal", "safe", "--seed", SEED
            command += "--quiet", "--device", "cpu", "-o", output
            measure(*command, "--episodes", 64, "--eval-episodes", 2)  # compiles its kernel
            fits.append(measure(*command))
            metrics = json.loads(output.read_text())["metrics"]
            print(
                f"{name}: {fits[-1][0]:.1f} s, {fits[-1][1]:.2f} GiB, "
                f"distance {metrics['policy_distance']:.3g} "
                f"(least squares {metrics['least_squares_distance']:.3g}), "
                f"the network meets it in {metrics['teacher']['safe_rate']:.1%}",
                flush=True,
            )
    seconds, memory = zip(*fits, strict=True)
    return {
        "median_arch_fit_vs_import_torch": statistics.median(seconds) / importing,
        "slowest_arch_fit_vs_import_torch": max(seconds) / importing,
        "arch_fit_peak_gib": max(memory),
    }
