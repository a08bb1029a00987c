"""Which entries of a loop's state act on which, found by running its step on dependencies."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from distill.core.operations import UNARY, Extra, Operations
from distill.laws.arithmetic import RoundedMap
from distill.loops.closed_loop import ClosedLoop
from distill.plants.expressions import Node

_OUT_OF_REACH = 1e100  # of a state that runs free, which is linear and not unstable


class Structure:
    """In its table of operations, a scalar is the mask [N + d] of the entries of the state and the
    signals that it depends on. A vector is a stack of those."""

    def __init__(self, loop: ClosedLoop) -> None:
        self._loop, n, size = loop, loop.plant.states, loop.size
        each = np.eye(size + len(loop.signals), dtype=bool)
        self._nonlinear = np.zeros(len(each), bool)
        self._table = table = self._operations()
        self._x, state, signals = each[:n], each[:size], each[size:]
        inputs, memory = loop.sample(state, signals, table)
        loop.must_be_finite(state, signals, table)  # for its nonlinear terms
        self._held = loop.held(state, inputs, signals, table)
        self._held_open = loop.held(state, inputs & False, signals, table)
        moves = loop.equations(self._x, self._held, signals, table)
        self._reads = np.vstack([moves, memory, each[loop.moving : size]])[:, :size]
        self._direct = loop.equations(self._x, self._held_open, signals, table)
        # The states [n] whose rate of change jumps when a signal does.
        self.disturbed = self._direct[:, size:].any(1)
        # The signals [d] that act on several states, which move together under them.
        self.shared_signals = self._direct[:, size:].sum(0) > 1
        # Whether a constant of the plant's own, or of its sensors, enters a nonlinear term.
        named = self._direct.any(0) | loop.read(state, signals, table).any(0)
        self.nonlinear_in_constants = bool((self._nonlinear & named)[loop.moving : size].any())
        # The entries [N] that the inputs depend on, or that enter a nonlinear function.
        self.fed_back = (self._nonlinear | inputs.any(0) | memory.any(0))[:size]

    def read_by(self, nodes: Iterable[Node], held: bool = False) -> np.ndarray:
        """The entries [N] behind some expressions of the plant. If the inputs are `held`, those
        that only the inputs depend on are left out."""
        return self._behind(nodes, self._held_open if held else self._held)[: self._loop.size]

    def jumps(self, node: Node) -> bool:
        """Whether an expression reads a signal, and not only through the states and the inputs."""
        return bool(self._behind([node], self._held_open)[self._loop.size :].any())

    def _behind(self, nodes: Iterable[Node], held: np.ndarray) -> np.ndarray:
        values = self._loop.plant.values(self._x, held, self._table)
        masks = (node.compute(values, self._table) for node in nodes)
        return reduce(np.logical_or, masks, self._nonlinear & False)

    def drives(self, chosen: np.ndarray) -> np.ndarray:
        """The entries [N] in the plant's equations of the `chosen` ones [N]."""
        return np.asarray(self._direct[chosen[: len(self._direct)], : len(chosen)].any(0))

    def with_causes(self, chosen: np.ndarray) -> np.ndarray:
        """The `chosen` entries [N], and all that they depend on, however remotely."""
        while not ((causes := self._reads[chosen].any(0)) <= chosen).all():
            chosen = chosen | causes
        return chosen

    def essential(self, nodes: Iterable[Node]) -> np.ndarray:
        """The entries [N] that those expressions or the law depend on, or any nonlinear term.

        The rest run free: they are linear, and act on none of these.
        """
        return self.with_causes(self.fed_back | self.read_by(nodes))

    def _operations(self) -> Operations:
        def bent(*masks: np.ndarray) -> np.ndarray:
            mask = reduce(np.logical_or, masks)
            self._nonlinear |= mask
            return mask

        def affine(
            weights: np.ndarray, _: np.ndarray, v: np.ndarray, extra: Extra = ()
        ) -> np.ndarray:
            result = (weights != 0).astype(float) @ v > 0
            for rows, masks in extra:
                result[rows] |= masks
            return result

        def rounded_affine(rounded: RoundedMap, v: np.ndarray) -> np.ndarray:
            """An input that overflows leaves no result, even where its weight is zero."""
            if rounded.overflow < _OUT_OF_REACH:
                bent(*v)
            return affine(np.abs(rounded.exact[:, :-1]) + rounded.error[:, :-1], np.zeros(0), v)

        return {
            **dict.fromkeys((*UNARY, "inv", "pow", "min", "max", "atan2"), bent),
            "const": lambda _: np.zeros_like(self._nonlinear),
            "add": np.logical_or,
            "mul": lambda a, b: bent(a, b) if a.any() and b.any() else a | b,
            "entries": list,
            "join": lambda a, b: np.vstack([a, b]),
            "part": lambda v, first, end: v[first:end],
            "scale": np.logical_or,
            "affine": affine,
            "rounded affine": rounded_affine,
            "clip": lambda v, low, high: v,
            "round": lambda v, steps, shares: v | shares,
            "switch": lambda v, count: np.tile(v.any(0), (len(v) // count - 1, 1)),
        }
