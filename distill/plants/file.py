"""Reading a plant's TOML file."""

import math
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from distill.core import bundled
from distill.core.errors import DistillError, blame
from distill.core.files import read_text
from distill.core.schema import MAX_HORIZON, check_format, check_state_count, validate
from distill.core.spaces import Actions, Interface
from distill.plants.conditions import parse_condition
from distill.plants.dynamics import Dynamics
from distill.plants.expressions import Node, UnknownName, combine, const, parse, var
from distill.plants.formulas import Definitions, Formula
from distill.plants.plant import Plant, check_horizon, last_step, trial_points
from distill.plants.requirements import Condition, SafeBox, Window
from distill.plants.schema import FORMAT, Entry, PlantFile, SteppingName
from distill.plants.stepping import RungeKutta

UNBOUNDED = (-math.inf, math.inf)
DEFAULT_HORIZON = 200


def load_plant(path: Path) -> Plant:
    return replace(parse_plant(read_text(path), path.stem, str(path)), path=str(path.resolve()))


@cache
def builtin_plant(name: str) -> Plant:
    return load_plant(bundled.ENVS / f"{name}.toml")


def parse_plant(
    text: str, name: str, source: str, stepping: SteppingName = "continuous", stored: bool = False
) -> Plant:
    """Parse a plant file's text. Errors are led by `source`.

    `stepping` applies where the text gives a dt and names none. Format 1 takes Euler steps.
    The text that a controller has `stored` opens as it did when it was fitted.
    """
    with blame(f"{source} is not valid TOML"):
        data = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    check_format(data.get("format", FORMAT), FORMAT, source)
    if isinstance(data.get("states"), dict):
        check_state_count(len(data["states"]), source)
    if isinstance(data.get("requirements"), dict):
        raise DistillError(f"{source}: write [[requirements]], in double brackets, above each one.")
    if "dt" in data:
        data.setdefault("stepping", "euler" if data.get("format") == 1 else stepping)
    file = validate(PlantFile, data, source)
    for key in file.parameters.keys() & PlantFile.model_fields.keys():
        if not stored and len(re.findall(rf"\b{key}\b", str(data))) == 1:
            raise DistillError(
                f"{source}: the parameter {key} is never used. The key {key} goes at the top, "
                "above the first [table]."
            )
    try:
        return _build(file, name, text)
    except DistillError as error:
        raise DistillError(f"{source}: {str(error).rstrip('.')}.".replace("?.", "?")) from None


def _build(file: PlantFile, name: str, text: str) -> Plant:
    states, scope = file.states.values(), _Scope(file)
    for key, state in file.states.items():
        low, high = state.safe or UNBOUNDED
        if state.initial[0] < low or state.initial[1] > high:
            raise DistillError(f"states.{key}: initial should lie within safe")
    initial = np.transpose([state.initial for state in states])
    bounds = np.transpose([state.safe or UNBOUNDED for state in states])
    limits = Actions.box(*np.transpose([action.limits for action in file.actions.values()]))
    seen = tuple(file.observations or file.states)
    interface = Interface(name, seen, tuple(file.actions), limits, file.dt)
    trials = np.hstack(trial_points(initial, interface)) if file.requirements else np.zeros(0)
    requirements = tuple(
        _requirement(file, scope, entry, f"requirements.{index}", trials)
        for index, entry in enumerate(file.requirements)
    )
    squares = (combine("pow", var(i), const(2)) for i in range(scope.definitions.first))
    plant = Plant(
        replace(interface, horizon=_horizon(file, requirements)),
        file.description,
        text,
        _dynamics(file, scope),
        initial,
        SafeBox.around(initial, tuple(file.states), bounds),
        combine("add", *squares) if file.cost is None else scope.parse(file.cost, "cost"),
        file.unsafe_cost,
        file.continuous,
        file.substeps,
        _observations(file, scope),
        requirements,
    )
    with np.errstate(over="ignore"):
        f = plant.dynamics if isinstance(plant.stepping, RungeKutta) else plant.transition
    if not np.isfinite(np.append(f.slopes, f.c)).all():
        raise DistillError("dt times a coefficient overflows")
    return plant


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except DistillError as error:
        raise DistillError(f"{key}: {error}") from None


class _Scope:
    """The names that a file's expressions may use."""

    def __init__(self, file: PlantFile) -> None:
        variables = [*file.states, *file.actions]
        self.names, self.definitions = {"pi": const(math.pi)}, Definitions(len(variables))
        self._observed = file.observations or {}
        known: set[str] = set()
        for name in (*variables, *file.parameters, *file.definitions):
            if name in known:
                kinds = "state, action, parameter or definition"
                raise DistillError(f"{name!r} names more than one {kinds}")
            known.add(name)
        self.names |= {name: var(index) for index, name in enumerate(variables)}
        self.names |= {name: const(value) for name, value in file.parameters.items()}
        # Until its turn, a definition stands for a variable below zero, which gives its use away.
        order = list(file.definitions)
        self.names |= {name: var(-1 - index) for index, name in enumerate(order)}
        for name, text in file.definitions.items():
            with _under(f"definitions.{name}"):
                node = parse(text, self.names)
                if early := [order[-1 - index] for index in node.variables() if index < 0]:
                    what = "itself" if name in early else f"{early[0]!r}, which is defined below it"
                    raise DistillError(f"refers to {what}; a definition sees only those above it")
                self.names[name] = self.definitions.add(node)

    def parse(self, text: str, key: str) -> Node:
        with self.under(key):
            return parse(text, self.names)

    @contextmanager
    def under(self, key: str) -> Iterator[None]:
        with _under(key):
            try:
                yield
            except UnknownName as error:
                if error.name not in self._observed:
                    raise
                advice = "make it a definition, and observe that"
                raise DistillError(
                    f"{error.name!r} is an observation; to use it here, {advice}"
                ) from None

    def formula(self, nodes: dict[str, Node], width: int) -> Formula:
        """Of the first `width` variables, with one row for each key."""
        rows, nonlinear = [], {}
        for index, (key, node) in enumerate(nodes.items()):
            with _under(key):
                row, rest = self.definitions.split(node)
            rows.append(row)
            if rest:
                nonlinear[index] = combine("add", *rest)
        matrix = np.array(rows)
        return Formula(matrix[:, :width], matrix[:, -1], nonlinear, self.definitions)


def _dynamics(file: PlantFile, scope: _Scope) -> Dynamics:
    if file.A or file.B:
        f = Formula(_from_matrices(file), np.zeros(len(file.states)), {}, scope.definitions)
    else:
        nodes = {}
        for name, state in file.states.items():
            key = f"states.{name}.dynamics"
            if state.dynamics is None:
                raise DistillError(
                    f"{key} is missing. Give every state one, or give matrices A and B"
                )
            nodes[key] = scope.parse(state.dynamics, key)
        f = scope.formula(nodes, scope.definitions.first)
    noise = np.array([state.disturbance for state in file.states.values()])
    return Dynamics(**vars(f), E=np.eye(len(noise))[:, noise > 0], noise_bound=noise[noise > 0])


def _observations(file: PlantFile, scope: _Scope) -> Formula | None:
    if file.observations is None:
        return None
    nodes, n = {}, len(file.states)
    for name, text in file.observations.items():
        key = f"observations.{name}"
        nodes[key] = scope.parse(text, key)
        reads = scope.definitions.reads(nodes[key])
        for index, action in enumerate(file.actions, n):
            if index in reads:
                raise DistillError(
                    f"{key}: uses the action {action!r}, which is chosen after observing. "
                    "To observe the last action, keep it in a state"
                )
        if name in file.actions:
            raise DistillError(f"{key}: {name!r} is also the name of an action")
    return scope.formula(nodes, n)


def _requirement(
    file: PlantFile, scope: _Scope, entry: Entry, key: str, trials: np.ndarray
) -> Condition:
    with scope.under(f"{key}.holds"):
        clauses = parse_condition(entry.holds, scope.names)
    unit = " s" if file.dt else " steps"
    first, last = entry.during or (0, math.inf if entry.by is None else entry.by)
    key += ".during" if entry.by is None else ".by"
    window = Window(_in_steps(first, file.dt, key), _in_steps(last, file.dt, key))
    when = "" if window == Window() else f" during [{first:g}, {last:g}]{unit}"
    if entry.by is not None:
        window, when = Window(0, math.floor(window.last), some=True), f" by {last:g}{unit}"
    elif not file.continuous:
        window = Window(math.ceil(window.first), float(np.floor(window.last)))
        if window.first > window.last:
            raise DistillError(f"{key}: no sample lies in it, and only samples are checked")
    reads = set().union(*(scope.definitions.reads(clause.margin) for clause in clauses))
    actions = range(len(file.states), scope.definitions.first)
    window = window._replace(acting=not (window.some or reads.isdisjoint(actions)))
    holds = " ".join(entry.holds.split())
    return Condition.around(trials, holds, holds + when, clauses, scope.definitions, window)


def _in_steps(time: float, dt: float | None, key: str) -> float:
    """0.3 / 0.1 is 3, whatever rounding says."""
    steps = time / (dt or 1)
    if steps > MAX_HORIZON and time < math.inf:
        raise DistillError(f"{key}: {time:g} is {steps:,.0f} steps; the limit is {MAX_HORIZON:,}")
    return float(np.round(steps)) if np.isclose(steps, np.round(steps), 1e-12, 1e-12) else steps


def _horizon(file: PlantFile, requirements: tuple[Condition, ...]) -> int:
    """By default a window with no end is watched for as long as it takes to open."""
    needed = last_step(requirements)
    lasting = [2 * each.window.first for each in requirements if each.window.last == math.inf]
    check_horizon(file.horizon or needed, needed, "horizon")
    return file.horizon or min(math.ceil(max([needed, *lasting])), MAX_HORIZON) or DEFAULT_HORIZON


def _from_matrices(file: PlantFile) -> np.ndarray:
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
    return np.hstack([np.array(file.A), np.array(file.B)])
