"""What an environment shows to a controller, and what it takes from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Array, Operations, like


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
        return bool(np.isfinite(self.limits).all())

    @property
    def limits(self) -> np.ndarray:
        """Low and high, [2, size]."""
        return np.stack([self.low, self.high])

    @cached_property
    def _span(self) -> np.ndarray:
        """The limits [2, size], with ±1 in place of a range that has no end."""
        return np.where(np.isfinite(self.limits).all(0), self.limits, [[-1], [1]])

    @property
    def middle(self) -> np.ndarray:
        return (self._span[1] + self._span[0]) / 2

    @property
    def half_range(self) -> np.ndarray:
        return (self._span[1] - self._span[0]) / 2

    @property
    def safe(self) -> np.ndarray:
        """The action for a reading that is not finite: as near zero as the limits allow."""
        return np.asarray(self.apply(np.zeros(self.size)))

    def from_unit(self, unit: Array) -> Array:
        """Map ±1 onto the limits. An action with no finite range stays as it is."""
        return like(unit, self.middle) + like(unit, self.half_range) * unit

    def to_unit(self, actions: Array) -> Array:
        return (actions - like(actions, self.middle)) / like(actions, self.half_range)

    def clip(self, outputs: Any, operations: Operations = NUMPY) -> Any:
        """Outputs within the limits. Scores have none."""
        return operations["clip"](outputs, self.low, self.high)

    def apply(self, outputs: Array) -> Array:
        """Turn outputs [..., size] into the actions [..., size] or the choices [...] applied."""
        return outputs.argmax(-1) + self.start if self.discrete else self.clip(outputs)

    def same_limits(self, other: "Actions") -> bool:
        return np.allclose(self.limits, other.limits, rtol=1e-6, atol=0)

    def __str__(self) -> str:
        if self.discrete:
            return f"a choice among {self.size} discrete actions"
        return f"{self.size} continuous action{'s' * (self.size > 1)}"


class Normalisation(NamedTuple):
    """What an environment's wrapper would do to its observations, from so many samples."""

    mean: np.ndarray
    variance: np.ndarray
    epsilon: float
    clip: np.ndarray
    samples: float


@dataclass(frozen=True, eq=False)
class Interface:
    """An environment as seen from outside."""

    name: str
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    actions: Actions
    dt: float | None = None
    horizon: int = 1000
    # What numbered states and actions are, where that is known: {"x2": "pole_angle"}.
    titles: Mapping[str, str] = field(default_factory=dict)
    normalisation: Normalisation | None = None  # left to the teacher: a law reads raw states
    from_registry: bool = False  # whether it is one of Gymnasium's own, made from its id
    observation_names: tuple[str, ...] | None = None  # where a law reads sensors in their place

    @property
    def states(self) -> int:
        return len(self.state_names)

    @property
    def for_teacher(self) -> "Interface":
        names = self.observation_names or self.state_names
        return replace(self, state_names=names, observation_names=None)

    def renamed(self, state_names: Sequence[str]) -> "Interface":
        """Under other names, `x1` need not be the state that its title is about."""
        same = tuple(state_names) == self.state_names
        titles = {key: own for key, own in self.titles.items() if same or key in self.action_names}
        return replace(self, state_names=tuple(state_names), titles=titles)


def numbered(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{index}" for index in range(count))


def titled(names: Sequence[str], titles: Mapping[str, str]) -> tuple[str, ...]:
    """The names that people read. Files and exports keep the numbered ones."""
    return tuple(titles.get(name, name) for name in names)
