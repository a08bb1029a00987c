"""What the benchmarks share."""

import time
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def third_party():
    """The third-party DDPG controllers, by plant."""
    return {path.stem: path for path in sorted((DATA / "ddpg").glob("*.safetensors"))}


def best_time(function, repeats=5):
    """The shortest of several runs, which is the one least disturbed by the rest of the machine."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)
