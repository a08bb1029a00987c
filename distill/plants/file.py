"""Reading a plant's TOML file."""

import math
import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from distill.core import bundled
from distill.core.errors import DistillError, blame
from distill.core.files import read_text
from distill.core.schema import (
    MAX_STATES,
    Finite,
    Horizon,
    NonNegative,
    Positive,
    Schema,
    check_format,
    check_state_count,
    validate,
)
from distill.core.spaces import Actions, Interface
from distill.plants.dynamics import Dynamics
from distill.plants.expressions import Node, combine, const, parse, split_affine, var
from distill.plants.plant import Plant
from distill.plants.requirements import SafeBox

FORMAT = 1
UNBOUNDED = (-math.inf, math.inf)


def _ordered(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or any(map(math.isnan, bounds)):
        raise ValueError(f"expected two numbers, [low, high]; got {bounds[:5]}.")
    if bounds[0] > bounds[1] or bounds[0] == math.inf or bounds[1] == -math.inf:
        raise ValueError(f"low ({bounds[0]:g}) is above high ({bounds[1]:g}), or out of reach.")
    return bounds


def _as_text(value: Any) -> Any:
    return repr(value) if type(value) in (int, float) else value


Bounds = Annotated[list[float], AfterValidator(_ordered)]
Expression = Annotated[str, BeforeValidator(_as_text)]


class _State(Schema):
    dynamics: Expression | None = None
    initial: Annotated[list[Finite], AfterValidator(_ordered)]
    safe: Bounds | None = None
    disturbance: NonNegative = 0.0


class _Action(Schema):
    limits: Bounds


class _File(Schema):
    format: int = FORMAT
    description: str = ""
    dt: Positive | None = None
    horizon: Horizon = 200
    cost: Expression | None = None
    unsafe_cost: NonNegative | None = None
    A: list[list[Finite]] | None = None
    B: list[list[Finite]] | None = None
    parameters: dict[str, Finite] = Field(default_factory=dict)
    states: dict[str, _State] = Field(min_length=1)
    actions: dict[str, _Action] = Field(min_length=1, max_length=MAX_STATES)


def load_plant(path: Path) -> Plant:
    return replace(parse_plant(read_text(path), path.stem, str(path)), path=str(path.resolve()))


@cache
def builtin_plant(name: str) -> Plant:
    return load_plant(bundled.ENVS / f"{name}.toml")


def parse_plant(text: str, name: str, source: str) -> Plant:
    """Parse a plant file's text. Errors are led by `source`."""
    with blame(f"{source} is not valid TOML"):
        data = tomllib.loads(text)
    check_format(data.get("format", FORMAT), FORMAT, source)
    if isinstance(data.get("states"), dict):
        check_state_count(len(data["states"]), source)
    file = validate(_File, data, source)
    try:
        return _build(file, name, text)
    except DistillError as error:
        raise DistillError(f"{source}: {str(error).rstrip('.')}.".replace("?.", "?")) from None


def _build(file: _File, name: str, text: str) -> Plant:
    states = file.states.values()
    n, m = len(file.states), len(file.actions)
    names = _names(file)
    rows, rest = _from_matrices(file) if file.A or file.B else _from_equations(file, names)
    nonlinear = {index: combine("add", *terms) for index, terms in enumerate(rest) if terms}
    disturbance = np.array([state.disturbance for state in states])
    for key, state in file.states.items():
        low, high = state.safe or UNBOUNDED
        if state.initial[0] < low or state.initial[1] > high:
            raise DistillError(f"states.{key}: initial should lie within safe")
    if file.cost is None:
        cost = combine("add", *(combine("pow", var(i), const(2)) for i in range(n + m)))
    else:
        cost = _parse(file.cost, names, "cost")
    limits = Actions.box(*np.transpose([action.limits for action in file.actions.values()]))
    interface = Interface(
        name, tuple(file.states), tuple(file.actions), limits, file.dt, file.horizon
    )
    dynamics = Dynamics(rows[:, :-1], rows[:, -1], nonlinear, disturbance)
    initial = np.transpose([state.initial for state in states])
    bounds = np.transpose([state.safe or UNBOUNDED for state in states])
    safe = SafeBox.around(initial, interface.state_names, bounds)
    plant = Plant(
        interface, file.description, text, dynamics, initial, safe, cost, file.unsafe_cost
    )
    with np.errstate(over="ignore"):
        if not np.isfinite(np.append(plant.transition.slopes, plant.transition.c)).all():
            raise DistillError("dt times a coefficient overflows")
    return plant


def _names(file: _File) -> dict[str, Node]:
    variables = [(name, var(i)) for i, name in enumerate([*file.states, *file.actions])]
    names: dict[str, Node] = {}
    for name, node in [*variables, *((k, const(v)) for k, v in file.parameters.items())]:
        if name in names:
            raise DistillError(f"{name!r} names more than one state, action or parameter")
        names[name] = node
    return {"pi": const(math.pi)} | names


def _parse(text: str, names: dict[str, Node], key: str) -> Node:
    try:
        return parse(text, names)
    except DistillError as error:
        raise DistillError(f"{key}: {error}") from None


def _from_equations(file: _File, names: dict[str, Node]) -> tuple[np.ndarray, list[list[Node]]]:
    parts = []
    for name, state in file.states.items():
        key = f"states.{name}.dynamics"
        if state.dynamics is None:
            raise DistillError(f"{key} is missing. Give every state one, or give matrices A and B")
        node = _parse(state.dynamics, names, key)
        parts.append(split_affine(node, len(file.states) + len(file.actions)))
    return np.array([row for row, _ in parts]), [rest for _, rest in parts]


def _from_matrices(file: _File) -> tuple[np.ndarray, list[list[Node]]]:
    n, m = len(file.states), len(file.actions)
    for name, state in file.states.items():
        if state.dynamics is not None:
            raise DistillError(f"states.{name}.dynamics: give A and B or dynamics lines, not both")
    for key, matrix, width in (("A", file.A or [], n), ("B", file.B or [], m)):
        if len(matrix) != n:
            raise DistillError(f"{key}: expected {n} rows, one per state; got {len(matrix)}")
        for number, row in enumerate(matrix, 1):
            if len(row) != width:
                raise DistillError(f"{key}: row {number} has {len(row)} entries; expected {width}")
    return np.hstack([np.array(file.A), np.array(file.B), np.zeros((n, 1))]), []
