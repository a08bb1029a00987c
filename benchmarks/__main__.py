"""`make bench`: ratios measured side by side. The last line of output is one JSON object.

`make bench ONLY="match rollouts"` runs just those parts. Run it on an idle machine.
"""

import importlib
import json
import math
import sys

from benchmarks.common import vector_instructions

PARTS = (
    *("match", "objective", "rollouts", "commands", "judged", "requirements", "workers"),
    *("falsification", "rigs", "shields", "microcontroller"),
)

ratios, on_gpu = {}, "--gpu" in sys.argv  # as `make gpu` runs a part
print(vector_instructions(), flush=True)
for part in sys.argv[1 + on_gpu :] or PARTS:
    if part not in PARTS:
        sys.exit(f"The parts are {', '.join(PARTS)}.")
    print(f"\n== {part}", flush=True)
    module = importlib.import_module(f"benchmarks.{part}")
    ratios |= module.run_on_gpu() if on_gpu else module.run()
print(json.dumps({k: None if math.isnan(v) else float(f"{v:.4g}") for k, v in ratios.items()}))
