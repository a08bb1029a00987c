"""A law's memory, and the filters that an engineer would see in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_MEMORY = 64
_NEGLIGIBLE = 1e-6  # of a row's terms, which is above what float32 rounds them by


@dataclass(frozen=True, eq=False)
class Memory:
    """With the readings y, the k entries m of memory and the law's clipped actions u:

    m' = update [y; m; u; 1]        and at the first sample        m = start [y; 1]
    """

    names: tuple[str, ...]
    update: np.ndarray  # [k, n + k + m + 1]
    start: np.ndarray  # [k, n + 1]

    def state_space(self, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        """A, B, C and D from readings to actions, under the law [W | b] and without its limits."""
        n, end = self.start.shape[1] - 1, matrix.shape[1] - 1
        closed = self.update[:, :end] + self.update[:, end:-1] @ matrix[:, :end]
        return closed[:, n:], closed[:, :n], matrix[:, n:end], matrix[:, :n]


class Lag(NamedTuple):
    """The `entry` of memory moves a `share` of the way to a `reading` at each sample."""

    entry: int
    reading: int
    share: float


class Integral(NamedTuple):
    """While no action is clipped, the `entry` gains `step` · (`reading` − `target`) a sample."""

    entry: int
    reading: int
    step: float
    target: float
    held_back: bool  # by what the limits take off the actions, so that it does not wind up


def filters_in(memory: Memory, law: np.ndarray) -> Iterator[Lag | Integral]:
    """Those of its entries that are one, under the law [W | b]."""
    k, n = len(memory.names), memory.start.shape[1] - 1
    for entry, (row, start) in enumerate(zip(memory.update, memory.start, strict=True)):
        by_actions = row[n + k : -1]
        direct = np.append(row[: n + k], row[-1])
        closed, sizes = direct + by_actions @ law, np.abs(direct) + np.abs(by_actions) @ np.abs(law)
        closed[np.abs(closed) <= _NEGLIGIBLE * sizes] = 0
        read, (kept,) = np.flatnonzero(closed[:n]), closed[n + entry : n + entry + 1]
        if len(read) != 1 or np.delete(closed[n:-1], entry).any():
            continue
        reading, gain = int(read[0]), float(closed[read[0]])
        if np.isclose(kept, 1, _NEGLIGIBLE, 0) and not start.any():
            yield Integral(entry, reading, gain, float(-closed[-1] / gain), bool(by_actions.any()))
        elif np.array_equal(start, np.eye(n + 1)[reading]) and not row[n + k :].any():
            follows = np.isclose(kept + gain, 1, _NEGLIGIBLE, 0) and 0 < gain <= 1
            yield from [Lag(entry, reading, gain)] if follows else []
