"""The grammar of a requirement's condition, parsed into margins: at least zero where it holds.

    either     = both ("or" both)*
    both       = negation ("and" negation)*
    negation   = "not" negation | "(" either ")" | comparison
    comparison = sum (("<" | "<=" | ">" | ">=") sum)+

The margin of `a <= b` is b − a, that of `and` the least of its terms', and of `or` the largest.
That of `a < b` is a trace less, so that it is below zero where the two are equal.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from distill.core.errors import DistillError
from distill.plants.expressions import Node, Parser, check_depth, combine, const

_RISING, _FALLING = ("<", "<=", "≤"), (">", ">=", "≥")
_TRACE = 1e-300
_LOGICAL = {*_RISING, *_FALLING, "and", "or", "not"}
_INSTEAD = {
    "==": "give a tolerance, as in abs(a - b) <= 0.01",
    "=": "write <= or >=, or give a tolerance, as in abs(a - b) <= 0.01",
    "|": "write 'or', or abs(x) for |x|",
    "!=": "give a distance, as in abs(a - b) >= 0.01",
    **dict.fromkeys(("&", "AND", "And"), "write 'and'"),
    **dict.fromkeys(("OR", "Or"), "write 'or'"),
}


class Clause(NamedTuple):
    """One of the terms that must all hold."""

    margin: Node
    size: float  # the scale that its constants suggest, or inf
    bound: float  # the size of the constant that it may touch; 0 if it is strict or has none


def parse_condition(text: str, names: Mapping[str, Node]) -> list[Clause]:
    parser = _Parser(text, names)
    for token in reversed(parser.tokens):
        if token in _INSTEAD and token not in names:
            raise DistillError(f"{token!r} is not in the grammar; {_INSTEAD[token]}")
    clauses = parser.either(0, negated=False)
    if parser.peek():
        parser.fail("'and' or 'or'")
    return clauses


class _Parser(Parser):
    """Negation is pushed down to the comparisons, so that `not (a or b)` gives two clauses."""

    def either(self, depth: int, negated: bool) -> list[Clause]:
        return _joined(self._terms("or", lambda: self.both(depth, negated)), all_hold=negated)

    def both(self, depth: int, negated: bool) -> list[Clause]:
        terms = self._terms("and", lambda: self.negation(depth, negated))
        return _joined(terms, all_hold=not negated)

    def _terms(self, word: str, read: Callable[[], list[Clause]]) -> list[list[Clause]]:
        terms = [read()]
        while self.take(word):
            terms.append(read())
        return terms

    def negation(self, depth: int, negated: bool) -> list[Clause]:
        check_depth(depth)
        if self.take("not"):
            return self.negation(depth + 1, not negated)
        if not (self._opens_a_condition() and self.take("(")):
            return self.comparison(depth, negated)
        clauses = self.either(depth + 1, negated)
        if not self.take(")"):
            self.fail("')'")
        return clauses

    def _opens_a_condition(self) -> bool:
        """Rather than a sum, as in `(a + b) / 2 <= 1`."""
        level = 0
        for token in reversed(self.tokens):
            level += (token == "(") - (token == ")")
            if level <= 0 or token in _LOGICAL:
                break
        return level > 0

    def comparison(self, depth: int, negated: bool) -> list[Clause]:
        sides, signs = [self.sum(depth)], []
        while sign := self.take(*_RISING, *_FALLING):
            signs.append(sign)
            sides.append(self.sum(depth))
        if not signs:
            self.fail("a comparison (<, <=, > or >=)")
        fixed = [side.value for side in sides if side.op == "const"]
        sizes = [abs(a - b) / 2 for a, b in itertools.pairwise(fixed)] or list(map(abs, fixed))
        size = min(filter(None, sizes), default=math.inf)
        terms = []
        for pair, sign in zip(itertools.pairwise(sides), signs, strict=True):
            low, high = pair if (sign in _RISING) != negated else reversed(pair)
            difference = high, combine("mul", const(-1), low)
            if (sign in "<>") != negated:
                terms.append([Clause(combine("add", *difference, const(-_TRACE)), size, 0)])
            else:
                bound = min((abs(side.value) for side in pair if side.op == "const"), default=0)
                terms.append([Clause(combine("add", *difference), size, bound)])
        return _joined(terms, all_hold=not negated)


def _joined(terms: list[list[Clause]], all_hold: bool) -> list[Clause]:
    if all_hold or len(terms) == 1:
        return [clause for term in terms for clause in term]
    margins = (combine("min", *(clause.margin for clause in term)) for term in terms)
    _, sizes, bounds = zip(*(clause for term in terms for clause in term), strict=True)
    return [Clause(combine("max", *margins), min(sizes), min(bounds))]
