"""Reset seeds, and the random numbers that follow from them.

One reset seed fixes one whole episode, wherever it stands in a batch and on any device.
Reported figures use seeds below 2**30 and searches use seeds above, so the two never meet.
"""

import numpy as np

from distill.core.operations import Array

_SPLIT = 1 << 30


def report_seeds(seed: int, count: int) -> np.ndarray:
    """Seeds for reported figures: 0, 1, 2, ... for seed 0, and a run far from it for others."""
    return (seed * 1_000_003 % _SPLIT + np.arange(count)) % _SPLIT


def search_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(_SPLIT, 2 * _SPLIT, count)


# SplitMix64's output function: add the increment, then in each round (z xor z >> shift) · factor.
INCREMENT, ROUNDS = (
    0x9E3779B97F4A7C15,
    ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)),
)
START, SIGNAL, GAUSSIAN_NOISE, PARAMETER = range(4)


def _mix(z: Array) -> Array:
    """On int64 arrays or tensors, since torch has no unsigned shifts."""
    z = z + _signed(INCREMENT)
    for shift, factor in ROUNDS:
        z = (z ^ _shifted(z, shift)) * _signed(factor)
    return z


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _shifted(z: Array, places: int) -> Array:
    return (z >> places) & ((1 << 64 - places) - 1)


def keys_of(seeds: np.ndarray, stream: int) -> np.ndarray:
    return _mix(_mix(seeds.astype(np.int64)) + stream)


def random_bits(keys: Array, counters: Array) -> Array:
    """52 of them for each key and counter. Entry i of `width` at step t has counter t·width + i."""
    return _shifted(_mix(keys + _mix(counters)), 12)


def to_unit(bits: Array) -> Array:
    """From `random_bits` as floats, to numbers within (-1, 1)."""
    return (bits + 0.5) * 2.0**-51 - 1


def uniform(seeds: np.ndarray, stream: int, steps: np.ndarray | int, width: int) -> np.ndarray:
    """Numbers within (-1, 1), [*steps.shape, len(seeds), width], a pure function of the inputs."""
    counters = np.asarray(steps, np.int64)[..., None, None] * width + np.arange(width)
    return to_unit(random_bits(keys_of(seeds, stream)[:, None], counters))


def held_out(count: int, rng: np.random.Generator) -> np.ndarray:
    """A fifth of so many rows, in whole blocks, since neighbours are nearly the same."""
    blocks = min(100, count)
    chosen = rng.permutation(blocks) < round(blocks / 5)
    return chosen[np.arange(count) * blocks // count]
