"""The control law: what a search varies, a kernel runs and a proof reasons about."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Array, Operations
from distill.core.spaces import Actions


class Piece(NamedTuple):
    """outputs = weights · x + bias."""

    weights: Array  # [..., m, n]
    bias: Array  # [..., m]


@dataclass(frozen=True, eq=False)
class Law:
    """u = clip(W x + b), or with discrete actions the index of the largest entry of W x + b.

    `parameters` [..., D] hold the rows of [W | b] one after another. With a leading axis it is a
    batch of P laws, which maps observations [B, n] or [P, B, n] to [P, B, m].
    """

    parameters: Array
    actions: Actions

    @classmethod
    def of(cls, matrix: Array, actions: Actions) -> "Law":
        """From the coefficient matrix [..., m, n + 1]."""
        return cls(matrix.reshape(*matrix.shape[:-2], -1), actions)

    @classmethod
    def of_piece(cls, piece: Piece, actions: Actions) -> "Law":
        return cls.of(np.concatenate([piece.weights, piece.bias[..., None]], axis=-1), actions)

    @classmethod
    def zero(cls, observations: int, actions: Actions) -> "Law":
        return cls.of(np.zeros((actions.size, observations + 1)), actions)

    @property
    def matrix(self) -> Array:
        return self.parameters.reshape(*self.parameters.shape[:-1], self.actions.size, -1)

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The affine maps that it is made of. A linear law has one."""
        return (Piece(self.matrix[..., :-1], self.matrix[..., -1]),)

    def outputs(self, observations: Any, operations: Operations = NUMPY) -> Any:
        """The actions before clipping, or one score per choice."""
        (piece,) = self.pieces
        return operations["affine"](piece.weights, piece.bias, observations)

    def __call__(self, observations: Array) -> Array:
        """The actions [..., m], or the choices [...], for arrays or tensors."""
        return self.actions.apply(self.outputs(observations))

    def amplified(self, factor: float, about: Array) -> "Law":
        """The law whose outputs swing `factor` times as far about the outputs `about` [m]."""
        matrix = factor * self.matrix
        matrix[..., -1] -= (factor - 1) * about
        return Law.of(matrix, self.actions)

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
        """With the coefficients that a float32 export holds."""
        with np.errstate(over="ignore"):
            return self.numpy().map(lambda p: p.astype(np.float32).astype(float))

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, index: Any) -> "Law":
        """Index a batch. `law[None]` is a batch of one."""
        return self.map(lambda p: p[index])

    def __iter__(self) -> Iterator["Law"]:
        return (Law(parameters, self.actions) for parameters in self.parameters)
