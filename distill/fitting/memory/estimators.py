"""The memory that makes up for states which a law's sensors do not give: rates, or an observer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.operations import like
from distill.core.spaces import Interface

_SLOWEST = -8  # tuning of a rate, which is the logarithm of its share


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
    useful: np.ndarray  # [k], the entries that a law may have gains on
    highest: ClassVar[float] = np.inf  # that an entry of a tuning can be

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

    highest = 0.0

    @classmethod
    def of(cls, interface: Interface, readings: list[int]) -> "Rates":
        n, m, k = interface.states, interface.actions.size, len(readings)
        start = np.eye(n + 1)[readings]
        return cls(
            tuple(f"{interface.state_names[index]}_filtered" for index in readings),
            A=np.eye(k), B=np.zeros((k, m)), c=np.zeros(k), C=start[:, :n].T, d=np.zeros(n),
            start=start, tunings=np.outer(np.linspace(-4, 0, 9 if k else 1), np.ones(k)),
            useful=np.ones(k, bool),
        )  # fmt: skip

    def gain(self, tuning: Tensor) -> Tensor:
        return tuning.clamp(_SLOWEST, self.highest).exp()[..., None] * like(tuning, self.C.T)

    def tuning_of(self, gain: Tensor) -> Tensor:
        return gain.sum(-1).log()

    def features(self, gain: Tensor) -> Tensor:
        return torch.cat([gain, -gain.sum(-1).diag_embed()], -1)


@dataclass(frozen=True)
class Observer(Estimator):
    """The entries are the estimated states, and then the actions on their way."""

    sizes: np.ndarray  # [states, n], usual for the entries of L; zero for a sensor that is left out

    def gain(self, tuning: Tensor) -> Tensor:
        gain = tuning.unflatten(-1, self.sizes.shape) * like(tuning, self.sizes)
        return pad(gain, (0, 0, 0, len(self.names) - len(self.sizes)))

    def tuning_of(self, gain: Tensor) -> Tensor:
        sizes = like(gain, np.where(self.sizes, self.sizes, 1))
        return (gain[..., : len(self.sizes), :] / sizes).flatten(-2)

    def features(self, gain: Tensor) -> Tensor:
        k, n = gain.shape[-2:]
        return like(gain, np.eye(k, n + k, n)).expand(len(gain), -1, -1)
