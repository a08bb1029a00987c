"""Fitting and proving the rigs, against the time to import torch; and their rollouts against JAX.

`python -m benchmarks.rigs 71 83` runs the fits with other seeds.
"""

import json
import math
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.commands import measure
from benchmarks.common import DATA
from benchmarks.requirements import compile_kernel
from benchmarks.rollouts import compare

SEED = 127
# Edits to cart's file, for the cost of a proof by the number of its ranges.
RANGES = {
    1: {"[0.05, 0.15]": "0.1", "[0.45, 0.55]": "0.5"},
    3: {},
    6: {
        "g = 9.8": "g = [9.7, 9.9]\nmotor = [0.98, 1.02]\nfriction = [0, 0.05]",
        "(force +": "(motor * force - friction * v +",
    },
}


def fit(plant, seed, output):
    """Seconds and GiB. The kernel for a law without memory is compiled beforehand."""
    compile_kernel(plant, gain_tolerance=0)
    command = "-m", "distill", "fit", plant, "--teacher", plant.with_suffix(".onnx"), "-o", output
    flags = "--goal", "safe", "--margin", 0, "--seed", seed, "--device", "cpu"
    return measure(*command, *flags, "--quiet")


def certify(controller, *flags):
    began = time.perf_counter()
    command = sys.executable, "-m", "distill", "certify", controller, *flags, "--json", "--quiet"
    printed = subprocess.run(command, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - began, json.loads(printed)


def fit_and_prove(seed, folder, importing):
    sys.path.append(str(DATA.parent))
    judge, rows = runpy.run_path(str(DATA.parent / "judge_rigs.py")), {}
    for name in json.loads((DATA / "rigs/index.json").read_text()):
        plant, output = DATA / f"rigs/{name}.toml", Path(folder, f"{name}.json")
        fitting, gib = fit(plant, seed, output)
        (proving, found), file = certify(output), json.loads(output.read_text())
        score = judge["judge"](plant, judge["Law"](file), seed)
        rows[name] = row = {
            "memory": file.get("memory", {}).get("names"),
            "network_meets": file["metrics"]["teacher"]["safe_rate"],
            "met": score["met"],
            "distance": score["distance"],
            "fit_says": file["safety"],
            "certify_says": found["verdict"],
            "for_all_time": found["verdict"] == "proved" and found["until"] is None,
            "fit": fitting / importing,
            "proof": proving / importing,
            "gib": gib,
        }
        print(name, json.dumps(row), flush=True)
    columns = {key: [each[key] for each in rows.values()] for key in row}
    return {
        "rigs_judged_met": sum(columns["met"]),
        "rigs_proved_for_all_time": sum(columns["for_all_time"]),
        "rigs_refuted": columns["certify_says"].count("refuted"),
        "median_rig_fit_vs_import_torch": statistics.median(columns["fit"]),
        "slowest_rig_fit_vs_import_torch": max(columns["fit"]),
        "rig_fit_peak_gib": max(columns["gib"]),
        "cart_fit_vs_import_torch": rows["cart"]["fit"],
        "cart_proof_vs_import_torch": rows["cart"]["proof"],
    }


def by_ranges(folder, importing):
    """The law that was fitted to cart, proved with fewer ranges and with more."""
    figures = {}
    for count, edits in RANGES.items():
        text = (DATA / "rigs/cart.toml").read_text()
        for old, new in edits.items():
            assert old in text
            text = text.replace(old, new)
        Path(folder, "cart.toml").write_text(text)
        flags = "--env", Path(folder, "cart.toml"), "--budget", "5000000"
        seconds, found = certify(Path(folder, "cart.json"), *flags)
        print(f"{count} ranges: {seconds:.1f} s, {found['pieces']} pieces, {found['verdict']}")
        proved = found["verdict"] == "proved"
        figures[f"proof_of_{count}_ranges_vs_import_torch"] = (
            seconds / importing if proved else math.nan
        )
    return figures


def run(seed=SEED, whole=True):
    if not (DATA / "rigs").is_dir():
        print("The rigs are not in ../shared/data.")
        return {}
    importing, _ = measure("-c", "import torch", repeats=3)
    print(f"import torch {importing:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        figures = fit_and_prove(seed, folder, importing)
        if whole:
            ours, theirs = compare(DATA / "rigs/cart.toml", torch.device("cpu"), 16, 256)
            figures |= {"rig_rollouts_vs_jax": ours / theirs} | by_ranges(folder, importing)
    return figures


if __name__ == "__main__":
    for given in sys.argv[1:]:
        print(json.dumps(run(int(given), whole=False)))
