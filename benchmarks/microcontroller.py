"""The rigs' integer C: judged in closed loop, proved, and measured on a Cortex-M0.

`python -m benchmarks.microcontroller 71` repeats it with another seed. The network needs newlib's
`tanhf`: apt-get install libnewlib-arm-none-eabi.
"""

import json
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import distill
from benchmarks.common import DATA
from benchmarks.compiled import Header, OnTheHost
from benchmarks.cortex_m0 import Firmware, missing_tools
from distill.exporting.c.syntax import array

SEED = 131
_STEPS, _OF_THE_NETWORK = 200, 10  # of one episode, over which instructions are counted
_LAW = """
#include "pole.h"
#ifdef POLE_MEMORY
int reset(pole_memory *m, const pole_real *x) { return pole_reset(m, x); }
int step(pole_memory *m, const pole_real *x, pole_real *u) { return pole_step(m, x, u); }
#else
int step(void *m, const pole_real *x, pole_real *u) { (void)m; return pole_act(x, u); }
#endif
"""
_LAYER = """\
    float h{k}[{outputs}];
    for (int i = 0; i < {outputs}; ++i) {{
        float sum = b{k}[i];
        for (int j = 0; j < {inputs}; ++j) sum += w{k}[i][j] * {x}[j];
        h{k}[i] = {activation};
    }}
"""
_ACTIVATIONS = {
    "Relu": "sum > 0 ? sum : 0",
    "LeakyRelu": "sum > 0 ? sum : 0.01f * sum",
    "Tanh": "tanhf(sum)",
}


def law_on_the_core(path, readings):
    """Its flash and RAM in bytes, and its mean instructions per step."""
    header = Header(path)
    functions = ["step", "reset"] if header.k else ["step"]
    libraries = ["-lgcc"] if header.dtype.kind == "f" else []
    firmware = Firmware(_LAW, path.parent, functions, header.flags, libraries)
    inputs = header.counts(readings, header.x_scale).astype(header.dtype)
    memory = bytes(4 * (header.k + (header.dtype.kind == "f")) if header.k else 0)
    if header.k:
        memory = firmware.call("reset", memory, inputs[0].tobytes())[1][0]
    counts, stack = [], 0
    for x in inputs:
        memory = firmware.call("step", memory, x.tobytes(), bytes(4 * header.m))[1][0]
        counts.append(firmware.instructions)
        stack = max(stack, firmware.stack)
    return firmware.flash, firmware.static_ram + len(memory) + stack, statistics.mean(counts)


def network_on_the_core(path, observations, teacher, folder):
    """The same for a chain of ONNX Gemm nodes and activations, in float."""
    graph = onnx.load(path).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    tables, layers, x = "", "", "x"
    for k, node in enumerate(graph.node):
        if node.op_type == "Gemm":
            w, b = (constants[name].astype("f4") for name in node.input[1:])
            tables += f"static const float w{k}[{len(w)}][{w.shape[1]}] = {array(w)};\n"
            tables += f"static const float b{k}[{len(b)}] = {array(b)};\n"
            activation = _ACTIVATIONS[graph.node[k + 1].op_type] if graph.node[k + 1 :] else "sum"
            sizes = {"outputs": len(w), "inputs": w.shape[1]}
            layers += _LAYER.format(k=k, x=x, activation=activation, **sizes)
            x = f"h{k}"
    source = f"float tanhf(float);\n{tables}void step(const float *x, float *u) {{\n{layers}"
    source += f"    for (int i = 0; i < {len(b)}; ++i) u[i] = {x}[i];\n}}\n"
    firmware = Firmware(source, folder, ["step"], libraries=["-lm", "-lc_nano", "-lgcc"])
    counts = []
    for seen in observations:
        u = firmware.call("step", seen.astype("f4").tobytes(), bytes(4 * len(b)))[1][1]
        np.testing.assert_allclose(np.frombuffer(u, "f4"), teacher(seen), rtol=1e-3, atol=1e-3)
        counts.append(firmware.instructions)
    return firmware.flash, firmware.static_ram + firmware.stack, statistics.mean(counts)


def one_rig(name, seed, folder, judge):
    plant = DATA / f"rigs/{name}.toml"
    law = distill.fit(plant, plant.with_suffix(".onnx"), goal="safe", margin=0, seed=seed)
    row, headers = {"real": law.safety}, {}
    for precision in ("fixed", "float"):
        headers[precision] = Path(folder, precision, "pole.h")
        headers[precision].parent.mkdir()
        began = time.perf_counter()
        distill.export(law, headers[precision], precision=precision)
        row[f"{precision}_seconds"] = round(time.perf_counter() - began, 1)
        row[f"{precision}_proved"] = "safety: proved" in headers[precision].read_text()
    compiled = OnTheHost(headers["fixed"])
    row["met"] = judge["judge"](plant, compiled.in_closed_loop(), seed)["met"]

    rig, rng = judge["Rig"](plant), np.random.default_rng(seed)
    episode = rig.run(compiled.in_closed_loop(), rig.draw(1, rng), rng, min(_STEPS, rig.horizon))
    for precision, path in headers.items():
        row[precision] = law_on_the_core(path, episode.readings[:, 0])
    seen = episode.observations[:: len(episode.observations) // _OF_THE_NETWORK, 0]
    teacher = judge["load_teacher"](plant.with_suffix(".onnx"), 0)
    row["network"] = network_on_the_core(plant.with_suffix(".onnx"), seen, teacher, folder)
    return row


def run(seed=SEED):
    if lack := missing_tools() or (not (DATA / "rigs").is_dir() and "the rigs are not here"):
        print(f"Skipped: {lack}.")
        return {}
    sys.path.append(str(DATA.parent))
    judge, rows = runpy.run_path(str(DATA.parent / "judge_rigs.py")), []
    print("Each triple is bytes of flash, bytes of RAM, and instructions per step.")
    for name in json.loads((DATA / "rigs/index.json").read_text()):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(one_rig(name, seed, folder, judge))
        print(name, json.dumps(rows[-1]), flush=True)
    return {
        "integer_rigs_judged_met": sum(row["met"] for row in rows),
        "rigs_proved_in_reals": sum(row["real"] == "proved" for row in rows),
        "rigs_proved_in_integers": sum(row["fixed_proved"] for row in rows),
        "largest_integer_flash_bytes": max(row["fixed"][0] for row in rows),
        "median_integer_vs_float_instructions": statistics.median(
            row["fixed"][2] / row["float"][2] for row in rows
        ),
    }


if __name__ == "__main__":
    for given in sys.argv[1:]:
        print(json.dumps(run(int(given))))
