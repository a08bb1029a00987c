"""Starts that every law of a population faces."""

from dataclasses import dataclass

import numpy as np

from distill.plants.plant import Plant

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

    def noise(self, plant: Plant, steps: int) -> np.ndarray:
        """The disturbance [T, S, d] from each of the `noise_steps` on."""
        at = self.noise_steps(steps)
        if self.pushes is None:
            return plant.noise(self.seeds, at)
        return np.stack([push(at) for push in self.pushes], axis=1) * plant.noise_bound


def hold_of(steps: int) -> int:
    """For how many steps a run of this length holds each chosen disturbance."""
    return 1 << hold_bits(steps, _MOST_ROWS)


def hold_bits(steps: int, rows: int) -> int:
    """For `rows` of noise to last `steps`, step t takes row t >> this."""
    return ((steps - 1) // max(rows, 1)).bit_length()
