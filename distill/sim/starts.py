"""Starts that every law of a population faces."""

from typing import NamedTuple

import numpy as np


class Starts(NamedTuple):
    states: np.ndarray  # [S, n]
    seeds: np.ndarray  # [S], reset seeds for the disturbance
    gains: np.ndarray  # [S], of the actuator

    def pick(self, index: np.ndarray | slice) -> "Starts":
        return Starts(*(column[index] for column in self))
