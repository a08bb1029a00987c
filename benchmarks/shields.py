"""Making shields, against the time to import torch; and the compiled guard against its network.

`python -m benchmarks.shields 53` repeats it with another seed.
"""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import distill
from benchmarks.commands import measure
from benchmarks.common import DATA, third_party
from distill.exporting.c.syntax import array

SEED = 37
WITH_MEMORY = ("pendulum_encoder", "motor")
_STATES = 1024  # that the timed loops go through

# Each takes one state at a time. The network's loops are laid out so that the compiler vectorises
# them, and the proposals are its own, so that the guard steps in as often as it really does.
TIMER = """
#include <math.h>
#include <stdio.h>
#include <time.h>
#include "law.h"
{arrays}
static void network(const float *x, float *u) {{
{layers}
}}
static double now(void) {{ return (double)clock() / CLOCKS_PER_SEC; }}
int main(void) {{
    static float proposed[{count}][LAW_ACTIONS];
    static double y[{count}][LAW_STATES], wanted[{count}][LAW_ACTIONS];
    volatile double sink = 0;
    double u[LAW_ACTIONS], began, least[2] = {{1e9, 1e9}};
    for (int round = 0; round < 5; ++round) {{
        began = now();
        for (int again = 0; again < 4; ++again)
            for (int i = 0; i < {count}; ++i) {{
                network(states[i], proposed[i]);
                sink += *proposed[i];
            }}
        least[0] = fmin(least[0], (now() - began) / 4 / {count});
        for (int i = 0; i < {count}; ++i) {{
            for (int j = 0; j < LAW_STATES; ++j) y[i][j] = states[i][j];
            for (int j = 0; j < LAW_ACTIONS; ++j) wanted[i][j] = proposed[i][j] * limits[j];
        }}
        began = now();
        for (int again = 0; again < 100; ++again)
            for (int i = 0; i < {count}; ++i) {{ law_guard(y[i], wanted[i], u); sink += *u; }}
        least[1] = fmin(least[1], (now() - began) / 100 / {count});
    }}
    printf("%g %g", least[0], least[1]);
}}
"""
LAYER = """
    float h{k}[{outputs}];
    for (int j = 0; j < {outputs}; ++j) h{k}[j] = b{k}[j];
    for (int i = 0; i < {inputs}; ++i)
        for (int j = 0; j < {outputs}; ++j) h{k}[j] += w{k}[i][j] * {x}[i];
    for (int j = 0; j < {outputs}; ++j) {result};"""


def _array(name, values):
    shape = "".join(f"[{n}]" for n in values.shape)
    return f"static const float {name}{shape} = {array(values)};"


def guard_and_network(shielded, teacher, folder):
    """The seconds that each takes in C for one state, on states of the shielded network."""
    law, tensors = distill.load(shielded), load_file(teacher)
    distill.export(law, folder / "law.h")
    distill.evaluate(law, episodes=16, trajectories=folder / "run.csv")
    table = np.genfromtxt(folder / "run.csv", delimiter=",", names=True)
    states = np.column_stack([table[name] for name in law.state_names])
    states = states[np.random.default_rng(0).integers(len(states), size=_STATES)]
    arrays, layers = [_array("states", states), _array("limits", law.action.high)], []
    for k in range(0, len(tensors), 2):
        weights = tensors[f"{k}.weight"]
        arrays += [_array(f"w{k}", weights.T), _array(f"b{k}", tensors[f"{k}.bias"])]
        last = k + 2 == len(tensors)
        result = f"u[j] = tanhf(h{k}[j])" if last else f"h{k}[j] = h{k}[j] > 0 ? h{k}[j] : 0"
        sizes = {"outputs": len(weights), "inputs": weights.shape[1]}
        layers.append(LAYER.format(k=k, x=f"h{k - 2}" if k else "x", result=result, **sizes))
    source = TIMER.format(arrays="\n".join(arrays), layers="".join(layers), count=_STATES)
    (folder / "timer.c").write_text(source)
    subprocess.run(
        ["cc", "-O3", "-march=native", "timer.c", "-o", "timer", "-lm"], cwd=folder, check=True
    )
    network, guard = map(float, subprocess.check_output(folder / "timer").split())
    return guard, network


def shield(name, seed, folder):
    """The seconds that `shield` takes, its file, and the plant as the judge takes it."""
    plant, teacher, flags = name, third_party().get(name), ()
    if teacher is None:
        plant, teacher = DATA / f"rigs/{name}.toml", DATA / f"rigs/{name}.onnx"
        flags = "--margin", 0
    law, shielded, common = (
        folder / "law.json",
        folder / "shielded.json",
        ("--seed", seed, "--quiet"),
    )
    fit = "fit", plant, "--teacher", teacher, "--goal", "safe", "-o", law, *flags
    measure("-m", "distill", *fit, *common)
    return measure("-m", "distill", "shield", law, "-o", shielded, *common)[0], shielded, str(plant)


def run(seed=SEED):
    if not (DATA / "interventions.json").is_file():
        print("The plants and their networks are not in ../shared/data.")
        return {}
    sys.path.append(str(DATA.parent))
    judge = runpy.run_path(str(DATA.parent / "judge_shield.py"))["judge"]
    importing, _ = measure("-c", "import torch", repeats=3)
    print(f"import torch {importing:.2f} s")
    judged, rows = json.loads((DATA / "interventions.json").read_text()), []
    for name in (*judged, *WITH_MEMORY):
        with tempfile.TemporaryDirectory() as folder:
            seconds, shielded, plant = shield(name, seed, Path(folder))
            file = json.loads(shielded.read_text())
            row = {"time": seconds / importing, "safety": file["safety"]}
            if name in judged:
                row |= judge(plant, file, seed)
            else:
                row["interventions"] = file["metrics"]["shielded"]["interventions"]
            if teacher := third_party().get(name):
                row["guard"], row["network"] = guard_and_network(shielded, teacher, Path(folder))
        print(name, json.dumps(row), flush=True)
        rows.append(row)
    times = [row["time"] for row in rows if "met" in row]
    shares = [row["guard"] / row["network"] for row in rows if "guard" in row]
    return {
        "shields_judged_met": sum(row.get("met", False) for row in rows),
        "shields_proved": sum(row["safety"] == "proved" for row in rows),
        "median_shield_vs_import_torch": statistics.median(times),
        "slowest_shield_vs_import_torch": max(row["time"] for row in rows),
        "median_guard_vs_network": statistics.median(shares),
    }


if __name__ == "__main__":
    for given in sys.argv[1:]:
        print(json.dumps(run(int(given))))
