"""The control law: what a search varies, a kernel runs and a proof reasons about."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Array, Operations
from distill.core.spaces import Actions
from distill.laws.arithmetic import Arithmetic
from distill.laws.memory import Memory

_OUTPUTS, _UPDATE, _START = range(3)  # among a law's `matrices`


class Piece(NamedTuple):
    """outputs = weights · x + bias."""

    weights: Array  # [..., m, n]
    bias: Array  # [..., m]

    @classmethod
    def of(cls, matrix: Array) -> "Piece":
        return cls(matrix[..., :-1], matrix[..., -1])


@dataclass(frozen=True, eq=False)
class Law:
    """u = clip(W x + b), or with discrete actions the index of the largest entry of W x + b.

    With K `regions`, each has its own W and b, and a gate score g · x + c. The first region with
    the highest score is in force.

    Where it has a `Memory`, x is the readings followed by that, and `step` runs it.

    `parameters` [..., D] hold the rows of the `matrix` one after another, and then those of any
    memory's update and start. With a leading axis it is a batch of P laws, which maps observations
    [B, n] or [P, B, n] to [P, B, m].
    """

    parameters: Array
    actions: Actions
    regions: int = 1
    memory_names: tuple[str, ...] = ()
    arithmetic: Arithmetic | None = None  # of its code, which proofs and replays then go by

    @classmethod
    def of(cls, matrix: Array, actions: Actions) -> "Law":
        regions = max(matrix.shape[-2] // (1 + actions.size), 1)
        return cls(matrix.reshape(*matrix.shape[:-2], -1), actions, regions)

    @classmethod
    def of_piece(cls, piece: Piece, actions: Actions) -> "Law":
        return cls.of(np.concatenate([piece.weights, piece.bias[..., None]], axis=-1), actions)

    @classmethod
    def of_blocks(cls, blocks: Array, actions: Actions) -> "Law":
        """A single region needs no gate."""
        if blocks.shape[-3] == 1:
            return cls.of(blocks[..., 0, 1:, :], actions)
        return cls.of(blocks.reshape(*blocks.shape[:-3], -1, blocks.shape[-1]), actions)

    @classmethod
    def zero(cls, observations: int, actions: Actions, regions: int = 1) -> "Law":
        return cls.of_blocks(np.zeros((regions, 1 + actions.size, observations + 1)), actions)

    @property
    def matrix(self) -> Array:
        """[W | b], [..., m, n + 1]; or the `blocks`, one under another."""
        if self.memory_names:
            return self.matrices[0]
        rows = self.regions * (self.switches + self.actions.size)
        return self.parameters.reshape(*self.parameters.shape[:-1], rows, -1)

    @property
    def matrices(self) -> list[Array]:
        """The matrix, and any memory's update and start."""
        if not self.memory_names:
            return [self.matrix]
        k, m, batch = len(self.memory_names), self.actions.size, self.parameters.shape[:-1]
        rows = self.regions * (self.switches + m)
        n = (self.parameters.shape[-1] - (rows + k) * (k + 1) - k * (m + 1)) // (rows + 2 * k)
        parts, first = [], 0
        for count, width in ((rows, n + k + 1), (k, n + k + m + 1), (k, n + 1)):
            values = self.parameters[..., first : (first := first + count * width)]
            parts.append(values.reshape(*batch, count, width))
        return parts

    @cached_property
    def memory(self) -> Memory | None:
        return Memory(self.memory_names, *self.matrices[1:]) if self.memory_names else None

    @property
    def whole_matrix(self) -> np.ndarray:
        """Of a single law: its matrix, and any update and start, as rows on [y; m; u; 1]."""
        width = self.matrix.shape[1] + self.actions.size
        padded = (
            np.insert(rows, [-1] * (width - rows.shape[1]), 0, axis=1) for rows in self.matrices
        )
        return np.vstack(list(padded))

    def with_memory(self, memory: Memory | None) -> "Law":
        """A single law of arrays, with that in place of its own."""
        parts = [self.matrix, *((memory.update, memory.start) if memory else ())]
        parameters = np.concatenate([part.ravel() for part in parts])
        return replace(self, parameters=parameters, memory_names=memory.names if memory else ())

    @property
    def switches(self) -> bool:
        return self.regions > 1

    @property
    def blocks(self) -> Array:
        """Of a law that switches, [..., K, 1 + m, n + 1]: each region's [g | c], then [W | b]."""
        assert self.switches
        shape = *self.parameters.shape[:-1], self.regions, 1 + self.actions.size, -1
        return self.matrix.reshape(shape)

    @cached_property
    def gate(self) -> Piece:
        return Piece.of(self.blocks[..., 0, :])

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The affine map of each region."""
        if not self.switches:
            return (self._maps[_OUTPUTS],)
        return tuple(Piece.of(self.blocks[..., region, 1:, :]) for region in range(self.regions))

    @cached_property
    def _maps(self) -> tuple[Piece, ...]:
        return tuple(map(Piece.of, self.matrices))

    @property
    def reads(self) -> Array:
        """The readings [n] that its actions may depend on."""
        read = self._maps[_OUTPUTS].weights.any(-2)
        if not self.memory:
            return read
        n = self.memory.start.shape[-1] - 1
        return read[:n] | self.memory.update[:, :n].any(0) | self.memory.start[:, :n].any(0)

    def local(self, region: int) -> "Law":
        """That region's law, in force everywhere."""
        if not self.switches:
            return self
        law = Law.of(self.blocks[..., region, 1:, :], self.actions)
        return law.with_memory(self.memory) if self.memory else law

    def region(self, observations: Array) -> Array:
        """The one in force [...], for arrays or tensors."""
        scores = NUMPY["affine"](*self._maps[_OUTPUTS], observations)
        return scores[..., :: 1 + self.actions.size].argmax(-1)

    def at(self, observation: np.ndarray) -> "Law":
        """The one law that is in force there."""
        return self.local(int(self.region(observation)))

    def outputs(self, observations: Any, operations: Operations = NUMPY) -> Any:
        """The actions before clipping, or one score per choice."""
        rows = self._affine(_OUTPUTS, observations, operations)
        return operations["switch"](rows, self.regions) if self.switches else rows

    def first_memory(self, readings: Any, operations: Operations = NUMPY) -> Any:
        return self._affine(_START, readings, operations)

    def step(self, readings: Any, memory: Any, operations: Operations = NUMPY) -> tuple[Any, Any]:
        """The actions, and the next memory."""
        seen = operations["join"](readings, memory)
        actions = self.actions.clip(self.outputs(seen, operations), operations)
        return actions, self.next_memory(seen, actions, operations)

    def next_memory(self, seen: Any, actions: Any, operations: Operations = NUMPY) -> Any:
        """From the readings followed by the memory, and the actions that are applied."""
        return self._affine(_UPDATE, operations["join"](seen, actions), operations)

    def _affine(self, which: int, vector: Any, operations: Operations) -> Any:
        if self.arithmetic and "rounded affine" in operations:
            return operations["rounded affine"](self.arithmetic.maps[which], vector)
        return operations["affine"](*self._maps[which], vector)

    def __call__(self, observations: Array) -> Array:
        """The actions [..., m], or the choices [...], for arrays or tensors."""
        return self.actions.apply(self.outputs(observations))

    def amplified(self, factor: float, about: Array) -> "Law":
        """The one law whose outputs swing `factor` times as far about the outputs `about` [m]."""
        matrix = factor * self.matrix
        matrix[..., -1] -= (factor - 1) * about
        return Law.of(matrix, self.actions)

    def with_locals(self, matrices: Array) -> "Law":
        """With the same gate, and [W | b] from [K, m, n + 1], or from one for every region."""
        blocks = self.blocks + 0.0
        blocks[..., 1:, :] = matrices
        return Law.of_blocks(blocks, self.actions)

    def only(self, regions: list[int]) -> "Law":
        """Without the others, whose states go to their neighbours."""
        return Law.of_blocks(self.blocks[regions], self.actions) if self.switches else self

    def map(self, change: Callable[[Array], Array]) -> "Law":
        """The same kind of law, with `change` applied to its parameters."""
        return replace(self, parameters=change(self.parameters))

    def numpy(self) -> "Law":
        return self.map(lambda p: p if isinstance(p, np.ndarray) else p.cpu().numpy())

    def beside(self, tensor: Array) -> "Law":
        """With its parameters as a tensor on that one's device."""
        return self.map(
            lambda p: tensor.new_tensor(p) if isinstance(p, np.ndarray) else p.to(tensor)
        )

    def rounded(self) -> "Law":
        """With coefficients that float32 holds exactly."""
        with np.errstate(over="ignore"):
            return self.numpy().map(lambda p: p.astype(np.float32).astype(float))

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, index: Any) -> "Law":
        """Index a batch. `law[None]` is a batch of one."""
        return self.map(lambda p: p[index])

    def __iter__(self) -> Iterator["Law"]:
        return (replace(self, parameters=parameters) for parameters in self.parameters)
