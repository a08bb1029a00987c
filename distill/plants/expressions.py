"""The grammar of a plant's equations, parsed into trees. Nothing here reaches `eval`.

    sum     = product (("+" | "-") product)*
    product = signed (("*" | "/") signed)*
    signed  = ("+" | "-") signed | atom [("**" | "^") signed]
    atom    = number | name | function "(" sum ("," sum)* ")" | "(" sum ")"

Python's own parser would refuse a parameter called `lambda`, and nest a long sum too deeply.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from distill.core.errors import DistillError, suggest
from distill.core.operations import NUMPY, UNARY, Operations

MAX_LENGTH = 10_000
MAX_DEPTH = 100
FUNCTIONS = (*UNARY, "min", "max")
_TOKEN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[^\W\d]\w*|\*\*|\S")


@dataclass(frozen=True)
class Node:
    """`const` (a number), `var` (an index into states then actions), or an operation on `args`.

    `add`, `mul`, `min` and `max` take any number of arguments; `inv` is 1 / x.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: float = 0.0

    def variables(self) -> set[int]:
        own = {int(self.value)} if self.op == "var" else set()
        return own.union(*(arg.variables() for arg in self.args))

    def compute(self, variables: Any, operations: Operations = NUMPY) -> Any:
        if self.op == "var":
            return variables[int(self.value)]
        operation = operations[self.op]
        if self.op == "const":
            return operation(self.value)
        args = [arg.compute(variables, operations) for arg in self.args]
        return operation(args[0]) if len(args) == 1 else reduce(operation, args)


def const(value: float) -> Node:
    return Node("const", value=float(value))


def var(index: int) -> Node:
    return Node("var", value=index)


def combine(op: str, *args: Node) -> Node:
    """Build a node, folding constants."""
    if len(args) == 1 and op in ("add", "mul"):
        return args[0]
    node = Node(op, args)
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            value = float(node.compute(()))
        if not math.isfinite(value):
            raise DistillError("a constant part is not finite (a division by zero, or an overflow)")
        return const(value)
    return node


def split_affine(node: Node, width: int) -> tuple[np.ndarray, list[Node]]:
    """Write a tree as `row · (variables, 1) + Σ rest`, with `row` of size `width + 1`."""
    row, rest = np.zeros(width + 1), []

    def collect(part: Node, factor: float) -> None:
        moving = [arg for arg in part.args if arg.op != "const"]
        if part.op == "const":
            row[-1] += factor * part.value
        elif part.op == "var":
            row[int(part.value)] += factor
        elif part.op == "add":
            for arg in part.args:
                collect(arg, factor)
        elif part.op == "mul" and len(moving) == 1:
            constants = (arg.value for arg in part.args if arg.op == "const")
            collect(moving[0], factor * math.prod(constants))
        elif part.op == "pow" and part.args[1] == const(1):
            collect(part.args[0], factor)
        elif factor and not (part.op == "mul" and const(0) in part.args):
            rest.append(part if factor == 1 else Node("mul", (const(factor), part)))

    with np.errstate(all="ignore"):
        collect(node, 1.0)
    if not np.isfinite(row).all():
        raise DistillError("a coefficient overflows")
    return row, rest


def parse(text: str, names: Mapping[str, Node]) -> Node:
    """Parse an expression in which each of `names` stands for its node."""
    if len(text) > MAX_LENGTH:
        raise DistillError(f"{len(text):,} characters long; the limit is {MAX_LENGTH:,}")
    parser = _Parser(_TOKEN.findall(text.replace("−", "-")), names)
    node = parser.sum(0)
    if parser.peek():
        parser.fail("an operator")
    return node


class _Parser:
    def __init__(self, tokens: list[str], names: Mapping[str, Node]) -> None:
        self.tokens, self.names = tokens[::-1], names

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def take(self, *options: str) -> str:
        return self.tokens.pop() if self.peek() in options else ""

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.peek()[:40]) if self.peek() else "the end"
        raise DistillError(f"expected {expected}, found {found}")

    def sum(self, depth: int) -> Node:
        terms = [self.product(depth)]
        while sign := self.take("+", "-"):
            term = self.product(depth)
            terms.append(term if sign == "+" else combine("mul", const(-1), term))
        return combine("add", *terms)

    def product(self, depth: int) -> Node:
        factors = [self.signed(depth)]
        while sign := self.take("*", "/"):
            factor = self.signed(depth)
            factors.append(factor if sign == "*" else combine("inv", factor))
        return combine("mul", *factors)

    def signed(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise DistillError(f"nested too deeply; the limit is {MAX_DEPTH} levels")
        if sign := self.take("+", "-"):
            operand = self.signed(depth + 1)
            return operand if sign == "+" else combine("mul", const(-1), operand)
        base = self.atom(depth)
        return combine("pow", base, self.signed(depth + 1)) if self.take("**", "^") else base

    def atom(self, depth: int) -> Node:
        token = self.peek()
        if self.take("("):
            return self.close(self.sum(depth + 1))
        if re.match(r"\.?[0-9]", token):
            return combine("abs", const(float(self.tokens.pop())))  # refuses 1e999
        if not re.match(r"[^\W\d]", token):
            self.fail("a number, a name or '('")
        self.tokens.pop()
        if self.take("("):
            return self.call(token, depth + 1)
        if token not in self.names:
            hint = suggest(token, self.names) or f" Known: {', '.join(list(self.names)[:20])}"
            raise DistillError(f"unknown name {token[:40]!r}.{hint}")
        return self.names[token]

    def call(self, name: str, depth: int) -> Node:
        if name not in FUNCTIONS:
            raise DistillError(f"unknown function {name[:40]!r}; known are {', '.join(FUNCTIONS)}")
        args = [self.sum(depth)]
        while self.take(","):
            args.append(self.sum(depth))
        if (name in UNARY) != (len(args) == 1):
            expected = "one argument" if name in UNARY else "two or more arguments"
            raise DistillError(f"{name} takes {expected}")
        return self.close(combine(name, *args))

    def close(self, node: Node) -> Node:
        if not self.take(")"):
            self.fail("')'")
        return node
