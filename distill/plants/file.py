"""Reading a plant's TOML file."""

import math
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from distill.core import bundled
from distill.core.errors import DistillError, blame, warn
from distill.core.files import read_text
from distill.core.schema import MAX_HORIZON, check_format, check_state_count, validate
from distill.core.spaces import Actions, Interface
from distill.plants.conditions import parse_condition
from distill.plants.domains import Domain
from distill.plants.dynamics import Dynamics
from distill.plants.expressions import Node, UnknownName, combine, const, parse, var
from distill.plants.formulas import Definitions, Formula
from distill.plants.plant import Plant, check_horizon, last_step, trial_points
from distill.plants.ranges import Range
from distill.plants.requirements import Condition, SafeBox, Window
from distill.plants.schema import FORMAT, Entry, PlantFile, SteppingName
from distill.plants.sensors import Sensors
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
    data = _tables(text, source)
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
        plant = _build(file, name, text)
        _warn_of_unused_ranges(plant, source)
        return plant
    except DistillError as error:
        raise DistillError(f"{source}: {str(error).rstrip('.')}.".replace("?.", "?")) from None


def _tables(text: str, source: str) -> dict[str, Any]:
    with blame(f"{source} is not valid TOML"):
        try:
            return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from the web
        except tomllib.TOMLDecodeError as error:  # it names no key, even one that is given twice
            place = re.search(r"at line (\d+)", str(error))
            line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
            raise ValueError(f"{error}, in {line[:80]!r}" if line else error) from None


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
    if file.sensors:
        interface = replace(interface, state_names=tuple(file.sensors), observation_names=seen)
    trials = np.hstack(trial_points(initial, scope.exogenous, limits))
    requirements = tuple(
        _requirement(file, scope, entry, f"requirements.{index}", trials)
        for index, entry in enumerate(file.requirements)
    )
    squares = (combine("pow", scope.names[key], const(2)) for key in (*file.states, *file.actions))
    observed = {key: scope.names[key] for key in file.states}
    if file.observations:
        observed = _seen(
            file, scope, {f"observations.{k}": v for k, v in file.observations.items()}
        )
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
        scope.formula(observed, scope.first_action) if file.observations else None,
        requirements,
        parameters=scope.parameters,
        disturbances=scope.disturbances,
        sensors=_sensors(file, scope, list(observed.values())),
        delays=tuple(action.delay for action in file.actions.values()),
    )
    with np.errstate(over="ignore"):
        f = plant.dynamics if isinstance(plant.stepping, RungeKutta) else plant.transition
    if not np.isfinite(np.append(f.slopes, f.c)).all():
        raise DistillError("dt times a coefficient overflows")
    return plant


def _warn_of_unused_ranges(plant: Plant, source: str) -> None:
    """A claim names each range, as if the law had stood up to it."""
    formulas = plant.dynamics, plant.observations, plant.sensed
    nodes = [plant.cost, *(node for each in plant.requirements for node in each.clauses)]
    read: set[int] = set()
    for formula in filter(None, formulas):
        read |= set(np.flatnonzero(formula.slopes.any(0)).tolist())
        nodes += formula.nonlinear.values()
    read = read.union(*map(plant.dynamics.definitions.reads, nodes))
    for index, each in enumerate(plant.exogenous, plant.states):
        if index not in read:
            warn(f"{source}: {each.name} has a range, and nothing depends on it.")


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except DistillError as error:
        raise DistillError(f"{key}: {error}") from None


class _Scope:
    """The names that a file's expressions may use."""

    def __init__(self, file: PlantFile) -> None:
        _check_names(file)
        self.parameters, self.disturbances = map(_ranges, (file.parameters, file.disturbances))
        self.exogenous = self.parameters + self.disturbances
        self.first_action = len(file.states) + len(self.exogenous)
        variables = [*file.states, *(each.name for each in self.exogenous), *file.actions]
        self.names, self.definitions = {"pi": const(math.pi)}, Definitions(len(variables))
        self._seen = dict.fromkeys(file.sensors or (), "a sensor")
        self._seen |= dict.fromkeys(file.observations or (), "an observation")
        self._domain = Domain(self.exogenous, len(file.states), self.definitions)
        self.names |= {k: const(v[0]) for k, v in (file.parameters | file.disturbances).items()}
        self.names |= {name: var(index) for index, name in enumerate(variables)}
        # Until its turn, a definition stands for a variable below zero, which gives its use away.
        order = list(file.definitions)
        self.names |= {name: var(-1 - index) for index, name in enumerate(order)}
        for name, text in file.definitions.items():
            with _under(f"definitions.{name}"):
                node = parse(text, self.names)
                if early := [order[-1 - index] for index in node.variables() if index < 0]:
                    what = "itself" if name in early else f"{early[0]!r}, which is defined below it"
                    raise DistillError(f"refers to {what}; a definition sees only those above it")
                self.names[name] = self.definitions.add(self.checked(node))

    def parse(self, text: str, key: str) -> Node:
        with self.under(key):
            return self.checked(parse(text, self.names))

    def checked(self, node: Node) -> Node:
        self._domain.check(node)
        return node

    @contextmanager
    def under(self, key: str) -> Iterator[None]:
        with _under(key):
            try:
                yield
            except UnknownName as error:
                if error.name not in self._seen:
                    raise
                advice = "make it a definition, and observe that"
                raise DistillError(
                    f"{error.name!r} is {self._seen[error.name]}; to use it here, {advice}"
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


def _check_names(file: PlantFile) -> None:
    """An observation or a sensor is never read by name, so it may share any but an action's."""
    owners: dict[str, str] = {}
    for table in ("states", "actions", "parameters", "disturbances", "definitions"):
        for name in getattr(file, table):
            if name in owners:
                raise DistillError(
                    f"{table}.{name}: {name!r} names more than one thing; see {owners[name]}.{name}"
                )
            owners[name] = table
    for table in ("observations", "sensors"):
        for name in file.actions.keys() & (getattr(file, table) or {}).keys():
            raise DistillError(f"{table}.{name}: {name!r} is also the name of an action")


def _ranges(table: dict[str, list[float]]) -> tuple[Range, ...]:
    return tuple(Range(name, low, high) for name, (low, high) in table.items() if low < high)


def _dynamics(file: PlantFile, scope: _Scope) -> Dynamics:
    if file.A or file.B:
        slopes = _from_matrices(file, len(scope.exogenous))
        f = Formula(slopes, np.zeros(len(file.states)), {}, scope.definitions)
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


def _seen(file: PlantFile, scope: _Scope, texts: dict[str, str]) -> dict[str, Node]:
    """Observations or sensors, under their keys."""
    nodes = {key: scope.parse(text, key) for key, text in texts.items()}
    for key, node in nodes.items():
        reads = scope.definitions.reads(node)
        for index, action in enumerate(file.actions, scope.first_action):
            if index in reads:
                raise DistillError(
                    f"{key}: uses the action {action!r}, which is chosen after observing. "
                    "To observe the last action, keep it in a state"
                )
    return nodes


def _sensors(file: PlantFile, scope: _Scope, observed: list[Node]) -> Sensors | None:
    if file.sensors is None:
        return None
    nodes = _seen(file, scope, {f"sensors.{k}": each.reads for k, each in file.sensors.items()})
    return Sensors(
        scope.formula(nodes, scope.first_action),
        np.array([each.noise for each in file.sensors.values()]),
        np.array([each.resolution for each in file.sensors.values()]),
        of_the_observations=list(nodes.values()) == observed,
    )


def _requirement(
    file: PlantFile, scope: _Scope, entry: Entry, key: str, trials: np.ndarray
) -> Condition:
    with scope.under(f"{key}.holds"):
        clauses = parse_condition(entry.holds, scope.names)
        for clause in clauses:
            scope.checked(clause.margin)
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
    jumping = range(len(file.states) + len(scope.parameters), scope.definitions.first)
    window = window._replace(acting=not (window.some or reads.isdisjoint(jumping)))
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


def _from_matrices(file: PlantFile, exogenous: int) -> np.ndarray:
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
    return np.hstack([np.array(file.A), np.zeros((n, exogenous)), np.array(file.B)])
