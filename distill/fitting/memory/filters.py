"""From gains and the tuning of some filters to a law with memory, and back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.operations import like
from distill.core.spaces import Interface
from distill.laws.law import Law

_TRACKING = 0.1  # of what the limits take off the actions, that the integrals give up in a sample


@dataclass(frozen=True)
class Estimator(ABC):
    """m' = A m + B u + c + L (y − C m − d), from m = start [y; 1]. Its tuning sets L."""

    names: tuple[str, ...]
    A: np.ndarray
    B: np.ndarray
    c: np.ndarray
    C: np.ndarray
    d: np.ndarray
    start: np.ndarray
    tunings: np.ndarray  # [Q, q], for a search to start from the best of

    @abstractmethod
    def gain(self, tuning: Tensor) -> Tensor:
        """L [P, k, n], from [P, q]. A change of 1 in an entry is a large one."""

    @abstractmethod
    def tuning_of(self, gain: Tensor) -> Tensor: ...

    @abstractmethod
    def features(self, gain: Tensor) -> Tensor:
        """Rows [P, k, n + k] on [y; m], whose meaning hardly depends on the tuning."""


@dataclass(frozen=True)
class Rates(Estimator):
    """Each entry follows one reading, by a share of the gap. What it moves by gives the rate."""

    @classmethod
    def of(cls, interface: Interface, k: int) -> "Rates":
        """Of the first k readings."""
        n, m = interface.states, interface.actions.size
        return cls(
            tuple(f"{name}_filtered" for name in interface.state_names[:k]),
            A=np.eye(k), B=np.zeros((k, m)), c=np.zeros(k), C=np.eye(n, k), d=np.zeros(n),
            start=np.eye(k, n + 1), tunings=np.outer(np.linspace(-4, 3, 8 if k else 1), np.ones(k)),
        )  # fmt: skip

    def gain(self, tuning: Tensor) -> Tensor:
        return tuning.clamp(-10, 10).sigmoid()[..., None] * like(tuning, self.C.T)

    def tuning_of(self, gain: Tensor) -> Tensor:
        return gain.diagonal(0, -2, -1).logit()

    def features(self, gain: Tensor) -> Tensor:
        return torch.cat([gain, -gain[..., : len(self.names)]], -1)


@dataclass(frozen=True)
class Observer(Estimator):
    """The entries are the estimated states, and then the actions on their way."""

    sizes: np.ndarray  # [states, n], usual for the entries of L

    def gain(self, tuning: Tensor) -> Tensor:
        gain = tuning.unflatten(-1, self.sizes.shape) * like(tuning, self.sizes)
        return pad(gain, (0, 0, 0, len(self.names) - len(self.sizes)))

    def tuning_of(self, gain: Tensor) -> Tensor:
        return (gain[..., : len(self.sizes), :] / like(gain, self.sizes)).flatten(-2)

    def features(self, gain: Tensor) -> Tensor:
        k, n = gain.shape[-2:]
        return like(gain, np.eye(k, n + k, n)).expand(len(gain), -1, -1)


class Integrated(NamedTuple):
    reading: int
    target: float


@dataclass(frozen=True)
class Filters:
    """A law is a vector: the rows of its gains, and then the estimator's tuning.

    The gains are on the readings, the estimator's features, the integrals and 1.
    """

    interface: Interface
    estimator: Estimator
    integrated: tuple[Integrated, ...]

    @property
    def names(self) -> tuple[str, ...]:
        integrals = (self.interface.state_names[each.reading] for each in self.integrated)
        return (*self.estimator.names, *(f"{name}_integral" for name in integrals))

    @property
    def shape(self) -> tuple[int, int]:
        """Of the gains."""
        return self.interface.actions.size, self.interface.states + len(self.names) + 1

    def laws(self, vectors: Tensor) -> Law:
        """Of a batch [P, D].

        An integral is held back by back-calculation: Åström and Hägglund, "Advanced PID control".
        """
        estimator, (m, width), n = self.estimator, self.shape, self.interface.states
        gains, k = vectors[:, : m * width].unflatten(1, self.shape), len(estimator.names)
        gain = estimator.gain(vectors[:, m * width :])
        on_readings, on_features, rest = gains.split([n, k, width - n - k], 2)
        matrix = pad(on_readings, (0, k)) + on_features @ estimator.features(gain)
        matrix = torch.cat([matrix, rest], 2)

        update, start = self._without_gains()
        update = like(vectors, update).repeat(len(vectors), 1, 1)
        errors = np.column_stack([np.eye(n), -estimator.C, np.zeros((n, width - n - k - 1 + m))])
        update[:, :k] += gain @ like(vectors, np.column_stack([errors, -estimator.d]))
        on_integrals = rest[..., :-1].mT
        sizes = on_integrals.square().sum(2, keepdim=True) * len(self.integrated) + 1e-300
        identity = like(vectors, np.eye(m)).expand(len(vectors), -1, -1)
        excess = torch.cat([-matrix[..., :-1], identity, -matrix[..., -1:]], 2)
        update[:, k:] += _TRACKING * on_integrals / sizes @ excess
        parts = matrix, update, like(vectors, start).expand(len(vectors), -1, -1)
        parameters = torch.cat([part.flatten(1) for part in parts], 1)
        return Law(parameters, self.interface.actions, memory_names=self.names)

    def vectors(self, laws: Law) -> Tensor:
        """The inverse of `laws`."""
        assert laws.memory is not None
        estimator, n, k = self.estimator, self.interface.states, len(self.estimator.names)
        gain = laws.memory.update[:, :k, :n]
        on_readings, on_memory, rest = laws.matrix.split([n, k, self.shape[1] - n - k], 2)
        of_readings, of_memory = estimator.features(gain).split([n, k], 2)
        on_features = on_memory / of_memory.diagonal(0, 1, 2)[:, None]
        gains = torch.cat([on_readings - on_features @ of_readings, on_features, rest], 2)
        return torch.cat([gains.flatten(1), estimator.tuning_of(gain)], 1)

    def _without_gains(self) -> tuple[np.ndarray, np.ndarray]:
        """The memory's update and start, where L and the gains are zero."""
        estimator, (m, width), n = self.estimator, self.shape, self.interface.states
        k, dt = len(estimator.names), self.interface.dt or 1
        update = np.zeros((len(self.names), width + m))
        update[:k, n : n + k] = estimator.A
        update[:k, width - 1 :] = np.column_stack([estimator.B, estimator.c])
        for entry, (reading, target) in enumerate(self.integrated, k):
            update[entry, [reading, n + entry, -1]] = dt, 1, -dt * target
        return update, np.pad(estimator.start, ((0, len(self.integrated)), (0, 0)))
