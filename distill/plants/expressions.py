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
# The arguments that each takes. None stands for two or more.
FUNCTIONS = dict.fromkeys(UNARY, 1) | {"atan2": 2, "clip": 3, "min": None, "max": None}
_COUNTS = {1: "one argument", 2: "two arguments", 3: "three arguments"}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(_NUMBER + r"|[^\W\d]\w*|\*\*|[<>=!]=|\S")


@dataclass(frozen=True)
class Node:
    """`const` (a number), `var`, or an operation on `args`.

    A `var` is an index into the plant's variables, and then its definitions.
    `add`, `mul`, `min` and `max` take any number of arguments; `inv` is 1 / x.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: float = 0.0

    def variables(self) -> set[int]:
        own = {int(self.value)} if self.op == "var" else set()
        return own.union(*(arg.variables() for arg in self.args))

    def uses(self, op: str) -> bool:
        return self.op == op or any(arg.uses(op) for arg in self.args)

    @property
    def size(self) -> int:
        """How many operations it takes."""
        return sum(arg.size for arg in self.args) + max(len(self.args) - 1, bool(self.args))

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
    if len(args) == 1 and op in ("add", "mul", "min", "max"):
        return args[0]
    node = Node(op, args)
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            value = float(node.compute(()))
        if not math.isfinite(value):
            raise DistillError("a constant part is not finite (a division by zero, or an overflow)")
        return const(value)
    return node


def split_affine(
    node: Node, width: int, defined: Mapping[int, np.ndarray] | None = None
) -> tuple[np.ndarray, list[Node]]:
    """Write a tree as `row · (variables, 1) + Σ rest`, with `row` of size `width + 1`.

    `defined` holds the rows of the definitions that have no rest.
    """
    row, rest = np.zeros(width + 1), []

    def collect(part: Node, factor: float) -> None:
        moving = [arg for arg in part.args if arg.op != "const"]
        if part.op == "const":
            row[-1] += factor * part.value
        elif part.op == "var" and part.value < width:
            row[int(part.value)] += factor
        elif part.op == "var" and defined and part.value in defined:
            row[:] += factor * defined[int(part.value)]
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
    parser = Parser(text, names)
    node = parser.sum(0)
    if parser.peek():
        parser.fail("an operator")
    return node


class UnknownName(DistillError):
    def __init__(self, name: str, known: Mapping[str, Node]) -> None:
        hint = suggest(name, known) or f" Known: {', '.join(list(known)[:20])}"
        super().__init__(f"unknown name {name[:40]!r}.{hint}")
        self.name = name


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise DistillError(f"nested too deeply; the limit is {MAX_DEPTH} levels")


class Parser:
    """`tokens` are those still to be read, with the next one last."""

    def __init__(self, text: str, names: Mapping[str, Node]) -> None:
        if len(text) > MAX_LENGTH:
            raise DistillError(f"{len(text):,} characters long; the limit is {MAX_LENGTH:,}")
        self.tokens = _TOKEN.findall(re.sub("[−–]", "-", text))[::-1]  # a minus sign, an en dash
        self.names = names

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
        check_depth(depth)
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
            raise UnknownName(token, self.names)
        return self.names[token]

    def call(self, name: str, depth: int) -> Node:
        if name not in FUNCTIONS:
            raise DistillError(f"unknown function {name[:40]!r}; known are {', '.join(FUNCTIONS)}")
        args = [self.sum(depth)]
        while self.take(","):
            args.append(self.sum(depth))
        count = FUNCTIONS[name]
        if len(args) != (count or max(len(args), 2)):
            raise DistillError(
                f"{name} takes {_COUNTS[count] if count else 'two or more arguments'}"
            )
        if name == "clip":
            if args[1].op == args[2].op == "const" and args[1].value > args[2].value:
                raise DistillError("clip(x, low, high) has its low above its high")
            name, args = "min", [combine("max", *args[:2]), args[2]]
        return self.close(combine(name, *args))

    def close(self, node: Node) -> Node:
        if not self.take(")"):
            self.fail("')'")
        return node
