"""Refusing an expression that has no value for some parameters within their ranges."""

from collections.abc import Iterator, Sequence

import numpy as np

from distill.core.errors import DistillError
from distill.plants.expressions import Node
from distill.plants.formulas import Definitions
from distill.plants.ranges import Range, box_of, spread_over


class Domain:
    """Of the variables from index `first` on, which have those `ranges`.

    It tries some hundreds of values, and looks at the parts of an expression that read nothing
    else. A proof never passes over what this misses.
    """

    def __init__(self, ranges: Sequence[Range], first: int, definitions: Definitions) -> None:
        self._ranges, self._definitions = dict(enumerate(ranges, first)), definitions
        self._points = dict(zip(self._ranges, spread_over(box_of(ranges)).T, strict=True))
        self._values = definitions.values([self._points.get(i) for i in range(definitions.first)])

    @np.errstate(all="ignore")
    def check(self, node: Node) -> None:
        if not (self._ranges and node.args):
            return
        for arg in node.args:
            self.check(arg)
        if node.op == "inv" or (node.op == "pow" and _sign_of_constant(node.args[1]) < 0):
            for factor in self._factors(node.args[0]):
                self._check_divisor(factor)
        if (read := self._ranges_read(node)) and (lost := ~np.isfinite(self._at(node))).any():
            values = (f"{self._ranges[i].name} = {self._points[i][lost.argmax()]:g}" for i in read)
            raise DistillError(f"has no finite value at {', '.join(values)}")

    def _check_divisor(self, node: Node) -> None:
        if (read := self._ranges_read(node)) and self._at(node).min() <= 0 <= self._at(node).max():
            ranges = map(self._ranges.__getitem__, read)
            listed = ", ".join(f"{name} = [{low:g}, {high:g}]" for name, low, high in ranges)
            raise DistillError(f"can divide by zero, with {listed}. Narrow the range")

    def _at(self, node: Node) -> np.ndarray:
        return np.asarray(node.compute(self._values))

    def _ranges_read(self, node: Node) -> list[int]:
        """None at all, if it reads a state or an action too."""
        read = self._definitions.reads(node) - self._definitions.nodes.keys()
        return sorted(read) if read <= self._ranges.keys() else []

    def _factors(self, node: Node) -> Iterator[Node]:
        """Parts of which any one makes it zero, by being zero. A square would hide its root's."""
        waiting, seen = [node], set()
        while waiting:
            part = waiting.pop()
            if part.op == "var" and part.value in self._definitions.nodes:
                waiting += [self._definitions.nodes[int(part.value)]] * (part not in seen)
                seen.add(part)
            elif part.op in ("mul", "abs", "sqrt"):
                waiting += part.args
            elif part.op == "pow" and _sign_of_constant(part.args[1]) > 0:
                waiting.append(part.args[0])
            else:
                yield part


def _sign_of_constant(node: Node) -> float:
    return float(np.sign(node.value)) if node.op == "const" else 0.0
