"""Starts that every law of a population faces."""

from dataclasses import dataclass

import numpy as np

_MOST_ROWS = 1 << 15  # of chosen disturbances; a longer run holds each for several steps


@dataclass(frozen=True)
class Starts:
    states: np.ndarray  # [S, n]
    seeds: np.ndarray  # [S], reset seeds, which draw the disturbance unless it is chosen
    gains: np.ndarray  # [S], of the actuator
    pushes: np.ndarray | None = None  # [S], each start's chosen `Push`

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: np.ndarray | slice) -> "Starts":
        return Starts(*(None if c is None else c[index] for c in vars(self).values()))  # type: ignore[arg-type]

    def __add__(self, other: "Starts") -> "Starts":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Starts(*(None if a is None else np.concatenate([a, b]) for a, b in pairs))  # type: ignore[arg-type]

    def noise_steps(self, steps: int) -> np.ndarray:
        """The steps of a run at which its disturbance may change. They are evenly spaced."""
        return np.arange(0, steps, 1 if self.pushes is None else hold_of(steps))


def hold_of(steps: int) -> int:
    """For how many steps a run of this length holds each chosen disturbance."""
    return 1 << ((steps - 1) // _MOST_ROWS).bit_length()
