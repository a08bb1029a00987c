"""What an environment shows to a controller, and what it takes from it."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

Array = TypeVar("Array", bound=Any)  # a numpy array or a torch tensor


@dataclass(frozen=True, eq=False)
class Actions:
    """Continuous actions within limits, or one of several choices.

    A policy gives `size` outputs: the actions before clipping, or one score per choice.
    """

    kind: Literal["box", "discrete"]
    low: np.ndarray
    high: np.ndarray
    start: int = 0  # the number of the first choice

    @classmethod
    def box(cls, low: Any, high: Any) -> "Actions":
        return cls("box", np.array(low, float).ravel(), np.array(high, float).ravel())

    @classmethod
    def unbounded(cls, size: int) -> "Actions":
        return cls.box(np.full(size, -np.inf), np.full(size, np.inf))

    @classmethod
    def choices(cls, count: int, start: int = 0) -> "Actions":
        return cls("discrete", np.full(count, -np.inf), np.full(count, np.inf), start)

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def discrete(self) -> bool:
        return self.kind == "discrete"

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    @property
    def middle(self) -> np.ndarray:
        return (self.high + self.low) / 2

    @property
    def half_range(self) -> np.ndarray:
        return (self.high - self.low) / 2

    def apply(self, outputs: Array) -> Array:
        """Turn outputs [..., size] into the actions [..., size] or the choices [...] applied."""
        if self.discrete:
            return outputs.argmax(-1) + self.start
        if isinstance(outputs, np.ndarray):
            return np.minimum(np.maximum(outputs, self.low), self.high)
        return outputs.clamp(outputs.new_tensor(self.low), outputs.new_tensor(self.high))

    def same_limits(self, other: "Actions") -> bool:
        return np.allclose([self.low, self.high], [other.low, other.high], rtol=1e-6, atol=0)

    def __str__(self) -> str:
        if self.discrete:
            return f"a choice among {self.size} discrete actions"
        return f"{self.size} continuous action{'s' * (self.size > 1)}"


@dataclass(frozen=True, eq=False)
class Interface:
    """An environment as seen from outside."""

    name: str
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    actions: Actions
    dt: float | None = None
    horizon: int = 1000

    @property
    def states(self) -> int:
        return len(self.state_names)


def numbered(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{index}" for index in range(count))
