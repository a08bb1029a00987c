"""Reset seeds, and the random numbers that follow from them.

One reset seed fixes one whole episode, wherever it stands in a batch and on any device.
Reported figures use seeds below 2**30 and searches use seeds above, so the two never meet.
"""

import numpy as np

_SPLIT = 1 << 30


def report_seeds(seed: int, count: int) -> np.ndarray:
    """Seeds for reported figures: 0, 1, 2, ... for seed 0, and a run far from it for others."""
    return (seed * 1_000_003 % _SPLIT + np.arange(count)) % _SPLIT


def search_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(_SPLIT, 2 * _SPLIT, count)


def _mix(z: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    z = z + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


START, DISTURBANCE, SENSOR = range(3)


def uniform(seeds: np.ndarray, stream: int, steps: np.ndarray | int, width: int) -> np.ndarray:
    """Numbers within (-1, 1), [*steps.shape, len(seeds), width], a pure function of the inputs."""
    key = _mix(_mix(seeds.astype(np.uint64)) + np.uint64(stream))[:, None]
    counter = np.asarray(steps)[..., None, None] * width + np.arange(width)
    bits = _mix(key + _mix(counter.astype(np.uint64))) >> np.uint64(12)
    return (bits + 0.5) * 2.0**-51 - 1
