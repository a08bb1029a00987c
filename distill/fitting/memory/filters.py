"""From gains and the tuning of some filters to a law with memory, and back."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.operations import like
from distill.core.spaces import Interface
from distill.fitting.memory.estimators import Estimator, Rates
from distill.laws.law import Law
from distill.laws.memory import Integral, Memory, filters_in

_TRACKING = 0.1  # of what the limits take off the actions, that the integrals give up in a sample


class Integrated(NamedTuple):
    reading: int
    target: float
    gains: np.ndarray  # [m], with which a slow loop would close a gap in one unit of time
    response: np.ndarray  # [m], of its settled reading to the actions; zero if that is not known


@dataclass(frozen=True)
class Filters:
    """A law is a vector: the rows of its matrix as gains, and then the estimator's tuning.

    The gains are on the readings, the estimator's features, the rest of the memory and 1.
    """

    interface: Interface
    memory: Memory  # as it is where the estimator's gain is zero and no action is clipped
    estimator: Estimator  # of its first entries
    tracking: np.ndarray  # [k], as `_TRACKING`; zero for an entry that is no integral
    centre: np.ndarray | float = 0.0  # [n + k], the [y; m] from which the features are measured
    floors: np.ndarray | None = None  # [k, m]; each row's product with its entry's gains is ≥ 1

    @classmethod
    def of(
        cls, interface: Interface, estimator: Estimator, integrated: tuple[Integrated, ...] = ()
    ) -> "Filters":
        n, first, dt = interface.states, len(estimator.names), interface.dt or 1
        k, taken = first + len(integrated), list(interface.state_names + interface.action_names)
        for name in (*estimator.names, *(f"{taken[each.reading]}_integral" for each in integrated)):
            while name in taken:
                name += "_"
            taken.append(name)
        update = np.zeros((k, n + k + interface.actions.size + 1))
        update[:first, n : n + first] = estimator.A
        update[:first, n + k :] = np.column_stack([estimator.B, estimator.c])
        for entry, (reading, target, *_) in enumerate(integrated, first):
            update[entry, [reading, n + entry, -1]] = dt, 1, -dt * target
        start = np.pad(estimator.start, ((0, len(integrated)), (0, 0)))
        tracking = (np.arange(k) >= first) * _TRACKING / max(len(integrated), 1)
        return cls(interface, Memory(tuple(taken[-k:]), update, start), estimator, tracking)

    @classmethod
    def of_law(cls, interface: Interface, law: Law) -> "Filters":
        """Its filters stay as they are, but that its integrals are held back by any new gains."""
        assert law.memory is not None
        (names, update, start), n = vars(law.memory).values(), interface.states
        update, tracking, matrix = update.copy(), np.zeros(len(names)), law.local(0).matrix
        for each in filters_in(law.memory, matrix):
            if isinstance(each, Integral) and each.held_back:
                row, column = update[each.entry], n + each.entry
                tracking[each.entry] = row[n + len(names) : -1] @ matrix[:, column]
                row[:] = 0
                row[[each.reading, column, -1]] = each.step, 1, -each.step * each.target
        return cls(interface, Memory(names, update, start), Rates.of(interface, []), tracking)

    @property
    def width(self) -> int:
        """Of a row of gains."""
        return self.interface.states + len(self.tracking) + 1

    def split(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The gains [..., rows, width] and the tuning [..., q], as views."""
        end = vectors.shape[-1] - self.estimator.tunings.shape[1]
        return vectors[..., :end].unflatten(-1, (-1, self.width)), vectors[..., end:]

    def features(self, tuning: Tensor) -> Tensor:
        """What the gains are on [P, width, width], as rows on [y; m; 1]."""
        n, k = self.interface.states, len(self.estimator.names)
        rows = like(tuning, np.eye(self.width)).repeat(len(tuning), 1, 1)
        rows[:, n : n + k, : n + k] = self.estimator.features(self.estimator.gain(tuning))
        rows[:, :-1, -1] = -rows[:, :-1, :-1] @ like(tuning, self.centre + np.zeros(self.width - 1))
        return rows

    def laws(self, vectors: Tensor) -> Law:
        """Of a batch [P, D].

        An integral is held back by back-calculation: Åström and Hägglund, "Advanced PID control".
        Of several laws it tracks the first.
        """
        estimator, n, m = self.estimator, self.interface.states, self.interface.actions.size
        (gains, tuning), k = self.split(vectors), len(estimator.names)
        matrix = self._above_the_floors(gains) @ self.features(tuning)
        update = like(vectors, self.memory.update).repeat(len(vectors), 1, 1)
        unread = np.zeros((n, self.width - n - k - 1 + m))
        innovation = np.column_stack([np.eye(n), -estimator.C, unread, -estimator.d])
        update[:, :k] += estimator.gain(tuning) @ like(vectors, innovation)

        first = matrix[:, : 1 + m][:, -m:]
        weights = first[..., n:-1].mT
        shares = like(vectors, self.tracking) / (weights.square().sum(2) + 1e-300)
        excess = -torch.cat([pad(first[..., :-1], (0, m)), first[..., -1:]], 2)
        excess[..., -1 - m : -1] = like(vectors, np.eye(m))
        update += shares[..., None] * weights @ excess

        start = like(vectors, self.memory.start).expand(len(vectors), -1, -1)
        parameters = torch.cat([part.flatten(1) for part in (matrix, update, start)], 1)
        regions = max(matrix.shape[1] // (1 + m), 1)
        return Law(parameters, self.interface.actions, regions, memory_names=self.memory.names)

    def _above_the_floors(self, gains: Tensor) -> Tensor:
        """An integral whose gain changed its sign would drive the loop away, however slowly."""
        if self.floors is None:
            return gains
        floors, n, m = like(gains, self.floors), self.interface.states, self.interface.actions.size
        gains = gains.clone()
        first = gains[:, : 1 + m][:, -m:, n:-1]
        lacking = (1 - (first * floors.T).sum(1, keepdim=True)).clamp(min=0)
        first += lacking * floors.T / (floors.square().sum(1) + 1e-300)
        return gains

    def vectors(self, laws: Law) -> Tensor:
        """The inverse of `laws`."""
        assert laws.memory is not None
        update = cast(Tensor, laws.memory.update)
        gain = update[:, : len(self.estimator.names), : self.interface.states]
        tuning = self.estimator.tuning_of(gain)
        gains = torch.linalg.solve(self.features(tuning), laws.matrix, left=False)
        return torch.cat([gains.flatten(1), tuning], 1)
