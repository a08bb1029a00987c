"""The .nnet text format of the ACAS Xu networks: ReLU layers between two rescalings."""

import itertools
from pathlib import Path

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import read_text
from distill.core.settings import TeacherOptions
from distill.teachers.network import HIDDEN, Network, affine, clamp, linear
from distill.teachers.teacher import Stored, guess_of_units

# Counts, sizes, an unused flag, and then each input's least, most, mean and range.
_HEADER_LINES = 7


def read_nnet(path: Path, options: TeacherOptions) -> Stored:
    lines = [line.strip() for line in read_text(path).split("\n")]
    rows = [line.replace(",", " ").split() for line in lines if line and not line.startswith("//")]
    if len(rows) < _HEADER_LINES:
        raise ValueError("its header is not whole")
    sizes = [int(size) for size in rows[1]]
    low, high, means, ranges = (np.array(row, float) for row in rows[3:_HEADER_LINES])
    n, shapes = sizes[0], list(itertools.pairwise(sizes))
    if all(len(row) == 1 and not row.any() for row in (low, high, means, ranges)):  # no scaling
        low, high = np.full(n, -np.inf), np.full(n, np.inf)
        means, ranges = np.zeros(n + 1), np.ones(n + 1)
    if [len(low), len(high), len(means), len(ranges)] != [n, n, n + 1, n + 1] or not ranges.all():
        raise DistillError(
            f"its header should hold {n} minima and maxima, and {n + 1} means and ranges, "
            "with no range of zero."
        )
    numbers = np.array([word for row in rows[_HEADER_LINES:] for word in row], float)
    counts = [count for inputs, outputs in shapes for count in (inputs * outputs, outputs)]
    if len(numbers) != sum(counts):
        raise ValueError(f"it has {len(numbers):,} weights, and its sizes need {sum(counts):,}")
    # Writers end each line with a comma, so a last number without one was cut short.
    ends = [line.endswith(",") for line in lines if line][-2:]
    if ends == [True, False] and lines[-1]:
        raise ValueError("its last number is cut short")
    parts = np.split(numbers, np.cumsum(counts)[:-1])
    steps = [clamp(low, high), affine(1 / ranges[:n], -means[:n] / ranges[:n])]
    for weight, bias in zip(parts[::2], parts[1::2], strict=True):
        steps += [linear(weight.reshape(len(bias), -1), bias), HIDDEN]
    network = Network([*steps[:-1], affine(ranges[n], means[n])], options.activation or "relu")
    return Stored(network, n, "clip", guesses=guess_of_units(network))
