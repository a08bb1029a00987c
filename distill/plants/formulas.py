"""Vectors of expressions, and the definitions that they share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, UNARY, Extra, Operations
from distill.plants.expressions import Node, split_affine, var

# Of a polynomial, where 2 stands for all that is not affine.
_DEGREES: Operations = {
    **dict.fromkeys((*UNARY, "inv", "pow", "min", "max", "atan2"), lambda *args: 2 * any(args)),
    "const": lambda _: 0,
    "add": max,
    "mul": lambda a, b: min(a + b, 2),
}


@dataclass(eq=False)
class Definitions:
    """Named expressions. Each is one more variable, after the `first` of the plant's own."""

    first: int = 0
    nodes: dict[int, Node] = field(default_factory=dict)
    _rows: dict[int, np.ndarray] = field(default_factory=dict)  # of those that are affine
    _reads: dict[int, set[int]] = field(default_factory=dict)

    def add(self, node: Node) -> Node:
        """Return what its name stands for."""
        if not node.args:
            return node
        index, (row, rest) = self.first + len(self.nodes), self.split(node)
        self.nodes[index], self._reads[index] = node, self.reads(node)
        if not rest:
            self._rows[index] = row
        return var(index)

    def split(self, node: Node) -> tuple[np.ndarray, list[Node]]:
        return split_affine(node, self.first, self._rows)

    def reads(self, node: Node) -> set[int]:
        """Every variable that it depends on, however remotely."""
        direct = node.variables()
        return direct.union(*(self._reads.get(index, ()) for index in direct))

    def values(self, variables: Sequence[Any], operations: Operations = NUMPY) -> dict[int, Any]:
        """For `Node.compute`. A definition is worked out when first read, and only once."""
        return _Values(self, variables, operations)

    def with_those_read(self, nodes: Iterable[Node]) -> list[Node]:
        """Every tree that is worked out for those nodes."""
        nodes = list(nodes)
        read = set().union(*map(self.reads, nodes)) & self.nodes.keys()
        return [*nodes, *map(self.nodes.__getitem__, read)]

    def size(self, nodes: Iterable[Node]) -> int:
        """The operations that those nodes take together."""
        return sum(node.size for node in self.with_those_read(nodes))


class _Values(dict[int, Any]):
    def __init__(self, owner: Definitions, variables: Sequence[Any], table: Operations) -> None:
        super().__init__(enumerate(variables))
        self._owner, self._table = owner, table

    def __missing__(self, index: int) -> Any:
        # In the file's order, so that a long chain of definitions needs no deep recursion.
        for earlier in (*sorted(self._owner._reads[index] - self.keys()), index):
            self[earlier] = self._owner.nodes[earlier].compute(self, self._table)
        return self[index]


@dataclass(frozen=True, eq=False)
class Formula:
    """y = slopes · v + c + nonlinear(v)."""

    slopes: np.ndarray  # [k, len(v)]
    c: np.ndarray  # [k]
    nonlinear: dict[int, Node]  # by row
    definitions: Definitions

    def compute(self, v: Any, operations: Operations = NUMPY, extra: Extra = ()) -> Any:
        if self.nonlinear:
            values = self.definitions.values(operations["entries"](v), operations)
            rows = self.nonlinear.items()
            extra = [*((i, node.compute(values, operations)) for i, node in rows), *extra]
        return operations["affine"](self.slopes, self.c, v, extra)

    @property
    def size(self) -> int:
        """The operations that it takes."""
        linear = np.count_nonzero(self.slopes) + np.count_nonzero(self.c)
        return int(linear) + self.definitions.size(self.nonlinear.values())

    def is_affine_given(self, constants: range) -> bool:
        """Whether it would be affine if those variables were constants."""
        degrees = [int(index not in constants) for index in range(self.definitions.first)]
        values = self.definitions.values(degrees, _DEGREES)
        return all(node.compute(values, _DEGREES) <= 1 for node in self.nonlinear.values())

    @cached_property
    def switches(self) -> bool:
        trees = self.definitions.with_those_read(self.nonlinear.values())
        return any(tree.uses("sign") for tree in trees)
