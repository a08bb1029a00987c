"""A requirement taken apart at its kinks, into smooth margins that are joined by and and or."""

from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import Operations
from distill.plants.expressions import Node, const
from distill.plants.plant import Plant
from distill.plants.requirements import Requirement, SafeBox

_MOST_CASES = 64  # that one clause is taken apart into


class Junction(NamedTuple):
    """Of margins, by their index: `every` one must be at least zero, or else some one."""

    every: bool
    terms: list["Junction | int"]

    def necessary(self) -> list[int]:
        """The margins that must be at least zero whatever the others are."""
        terms = self.terms if self.every else []
        return [
            i for term in terms for i in ([term] if isinstance(term, int) else term.necessary())
        ]


class Cases:
    """The margins are in the units that the requirement is written in, with no slack."""

    def __init__(self, plant: Plant, requirement: Requirement) -> None:
        self._plant, self._requirement = plant, requirement
        self.nodes: list[Node] = []
        self.clause_of: list[int] = []  # for each of the nodes
        terms = []
        for index, clause in enumerate(requirement.clauses):
            terms.append(self._apart([(1.0, clause)], _MOST_CASES))
            self.clause_of += [index] * (len(self.nodes) - len(self.clause_of))
        self.junction = Junction(True, terms)

    def margins(self, x: Any, held: Any, operations: Operations) -> list[Any]:
        """A scalar for each of the `nodes`. The safe box gives all of them as one vector."""
        if isinstance(self._requirement, SafeBox):
            index, bound, inward = self._requirement.faces
            rows = inward[:, None] * np.eye(self._plant.states)[index]
            distances = operations["affine"](rows, 0 * bound, x)
            return [operations["add"](distances, operations["const"](-inward * bound))]
        values = self._plant.values(x, held, operations)
        return [node.compute(values, operations) for node in self.nodes]

    def _apart(self, terms: list[tuple[float, Node]], most: int) -> Junction | int:
        """Σ k · node ≥ 0, taken apart at its first abs, min or max, and so on."""
        flat = [pair for k, node in terms for pair in _summands(k, node)]
        for index, (k, node) in enumerate(flat):
            options = [(k, arg) for arg in node.args]
            if node.op == "abs":
                options.append((-k, node.args[0]))
            if node.op in ("abs", "min", "max") and len(options) <= most:
                cases = [
                    self._apart([*flat[:index], option, *flat[index + 1 :]], most // len(options))
                    for option in options
                ]
                if (node.op == "min") == (k > 0):
                    return Junction(True, cases)
                # A set may round a corner with no one side to itself. A blend of them covers that.
                return Junction(False, [*cases, self._whole(flat)])
        return self._whole(flat)

    def _whole(self, terms: list[tuple[float, Node]]) -> int:
        signed = [node if k == 1 else Node("mul", (const(k), node)) for k, node in terms]
        self.nodes.append(Node("add", tuple(signed)) if len(signed) > 1 else signed[0])
        return len(self.nodes) - 1


def _summands(k: float, node: Node) -> list[tuple[float, Node]]:
    """Only signs are taken into k, so that nothing is rounded."""
    if node.op == "add":
        return [pair for arg in node.args for pair in _summands(k, arg)]
    if node.op == "mul" and len(node.args) == 2 and node.args[0] in (const(-1), const(1)):
        return _summands(k * node.args[0].value, node.args[1])
    return [(k, node)]
