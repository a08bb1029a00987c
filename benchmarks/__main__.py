"""`make bench`: ratios measured side by side. The last line of output is one JSON object.

`make bench ONLY="match rollouts"` runs just those parts. Run it on an idle machine.
"""

import importlib
import json
import sys

PARTS = ("match", "rollouts", "commands", "requirements", "workers", "falsification")

ratios = {}
for part in sys.argv[1:] or PARTS:
    if part not in PARTS:
        sys.exit(f"The parts are {', '.join(PARTS)}.")
    print(f"\n== {part}", flush=True)
    ratios |= importlib.import_module(f"benchmarks.{part}").run()
print(json.dumps({key: float(f"{value:.4g}") for key, value in ratios.items()}))
