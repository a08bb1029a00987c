"""The controller's JSON file, to and from the fields of a `Controller`."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from distill.core.errors import DistillError
from distill.core.files import dump_json, read_json, write_atomically
from distill.core.schema import (
    MAX_REGIONS,
    Finite,
    Positive,
    Schema,
    check_format,
    check_state_count,
    validate,
)
from distill.core.spaces import Actions, numbered
from distill.laws.memory import MAX_MEMORY, Memory
from distill.laws.shield import MAX_ROWS, Shield

FORMAT = 3  # with a memory or a shield. Without, several laws are format 2, and one is format 1.
Safety = Literal["proved", "sampled", "unsafe", "unchecked"]
_OF_A_REGION = "gate", "gate_bias", "weights", "bias"


def read_controller(path: Path) -> dict[str, Any]:
    data = read_json(path)
    if isinstance(data, dict):
        check_format(data.get("format", FORMAT), FORMAT, path)
    if not isinstance(data, dict) or not {"weights", "regions"} & set(data):
        raise DistillError(f"{path} is not a controller file: it has no weights or regions.")
    file: _File = validate(_Scheduled if "regions" in data else _Linear, data, path)
    laws = file.laws()
    m, n = len(laws[0].weights), len(laws[0].weights[0]) - file.remembered
    check_state_count(n, path)
    fields = {key: value for key, value in file if key not in ("format", "convention", "regions")}
    if len(laws) > 1:
        fields |= {key: np.array([getattr(law, key) for law in laws]) for key in _OF_A_REGION}
    else:
        fields |= {"weights": np.array(laws[0].weights), "bias": np.array(laws[0].bias)}
    fields |= {
        "action": file.action.actions(m),
        "memory": file.memory and file.memory.as_arrays(),
        "shield": file.shield and Shield(np.array(file.shield.rows)),
        "state_names": tuple(file.state_names or numbered("x", n)),
        "action_names": tuple(file.action_names or numbered("u", m)),
    }
    return _move_paths(fields, lambda name: os.path.normpath(path.resolve().parent / name))


def write_controller(path: Path, fields: dict[str, Any]) -> None:
    fields, actions, several = dict(fields), fields["action"], "gate" in fields
    law = {key: fields.pop(key) for key in _OF_A_REGION if key in fields}
    memory, shield = fields.pop("memory"), fields.pop("shield")
    arrays = [*law.values(), *((memory.update, memory.start) if memory else ())]
    arrays += [shield.rows] if shield else []
    if law["weights"].ndim != 2 + several or not all(np.isfinite(a).all() for a in arrays):
        raise DistillError("Only a single controller with finite coefficients can be saved.")
    if several:
        regions = [dict(zip(law, own, strict=True)) for own in zip(*law.values(), strict=True)]
        several = len(regions) > 1
        law = {"regions": regions} if several else {k: regions[0][k] for k in ("weights", "bias")}
    document: dict[str, Any] = {
        "format": 3 if memory or shield else 2 if several else 1,
        "convention": convention(actions, several, bool(memory)),
    }
    document |= law | ({"memory": vars(memory)} if memory else {})
    document |= {"shield": vars(shield)} if shield else {}
    document |= _move_paths(fields, lambda name: _relative(name, path.resolve().parent))
    if actions.discrete:
        document["action"] = {"kind": "discrete", "n": actions.size, "start": actions.start}
    else:
        document["action"] = {"kind": "box", "low": actions.low, "high": actions.high}
    write_atomically(path, dump_json(document))


def convention(actions: Actions, several: bool, memory: bool) -> str:
    """The control law in words, with no comma, so that a CSV comment stays one cell."""
    gate = "take W and b from the first region with the largest gate x + gate_bias; " * several
    if actions.discrete:
        choice = "the action is the index of the largest entry of W x + b"
        return f"{gate}{choice} counting from {actions.start}"
    if memory:
        gate = f"x stacks the readings y and the memory m; {gate}"
        later = "then m = update stack(y m u 1); at the first sample m = start stack(y 1)"
        return f"{gate}u = W x + b clipped to the limits; {later}"
    return gate + "u = W x + b clipped to the limits; for u = -K x take K = -W"


def _relative(name: str, folder: Path) -> str:
    try:
        return Path(os.path.relpath(name, folder)).as_posix()
    except ValueError:  # another drive on Windows
        return name


def _move_paths(fields: dict[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """Paths are absolute in memory, and relative to the controller in its file."""

    def moved(record: dict[str, Any]) -> dict[str, Any]:
        return {
            key: move(value) if key in ("path", "normalize") and isinstance(value, str) else value
            for key, value in record.items()
        }

    settings = fields["settings"]
    if isinstance(inputs := settings.get("inputs"), list):
        settings = settings | {"inputs": [moved(each) for each in inputs if isinstance(each, dict)]}
    paths = {"env": moved(fields["env"]), "teacher": moved(fields["teacher"]), "settings": settings}
    return fields | paths


class _Action(Schema):
    kind: Literal["box", "discrete"]
    low: list[Finite | None] | None = None
    high: list[Finite | None] | None = None
    n: int | None = None
    start: int = 0

    def actions(self, size: int) -> Actions:
        if self.kind == "discrete":
            return Actions.choices(self.n or size, self.start)
        low = [-np.inf if value is None else value for value in self.low or [None] * size]
        high = [np.inf if value is None else value for value in self.high or [None] * size]
        return Actions.box(low, high)


class _Law(Schema):
    weights: list[list[Finite]] = Field(min_length=1)
    bias: list[Finite]


class _Region(_Law):
    gate: list[Finite]
    gate_bias: Finite


class _Memory(Schema):
    names: list[str] = Field(min_length=1, max_length=MAX_MEMORY)
    update: list[list[Finite]]
    start: list[list[Finite]]

    def as_arrays(self) -> Memory:
        return Memory(tuple(self.names), np.array(self.update), np.array(self.start))

    def check_sizes(self, n: int, m: int) -> None:
        k = len(self.names)
        shapes = {
            "update": (self.update, n + k + m + 1, "the readings, the memory, the actions and 1"),
            "start": (self.start, n + 1, "the readings and 1"),
        }
        for key, (rows, width, columns) in shapes.items():
            if [len(row) for row in rows] != [width] * k:
                raise ValueError(
                    f"memory.{key}: expected a row for each of the {k} names, "
                    f"with {width} numbers: for {columns}."
                )


class _Shield(Schema):
    rows: list[list[Finite]] = Field(min_length=1, max_length=MAX_ROWS)


class _File(Schema):
    format: int = FORMAT
    convention: str = ""
    action: _Action
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    dt: Positive | None = None
    safety: Safety = "unchecked"
    env: dict[str, Any] = Field(default_factory=dict)
    teacher: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)
    metrics: dict[str, Any] = Field(default_factory=dict)
    history: list[Any] = Field(default_factory=list)
    memory: _Memory | None = None
    shield: _Shield | None = None

    @property
    def remembered(self) -> int:
        return len(self.memory.names) if self.memory else 0

    @abstractmethod
    def laws(self) -> Sequence[_Law]: ...

    @model_validator(mode="after")
    def _sizes_agree(self) -> "_File":
        laws = self.laws()
        m, n = len(laws[0].weights), len(laws[0].weights[0])
        actions = self.action.actions(m)
        sized: dict[str, tuple[Any, int]] = {}
        for index, law in enumerate(laws):
            where = f"regions.{index}." * isinstance(law, _Region)
            if n == 0 or any(len(row) != n for row in law.weights):
                raise ValueError(f"{where}weights: every row should hold one number per state.")
            sized |= {f"{where}weights": (law.weights, m), f"{where}bias": (law.bias, m)}
            sized[f"{where}gate"] = getattr(law, "gate", None), n
        sized |= {
            "action.low": (actions.low, m),
            "action.high": (actions.high, m),
            "action_names": (self.action_names, m),
        }
        if self.memory:
            if n <= self.remembered or actions.discrete:
                raise ValueError(
                    "memory: it needs continuous actions, and weights on the readings "
                    f"followed by its own {self.remembered}."
                )
            self.memory.check_sizes(n - self.remembered, m)
        if self.shield and (actions.discrete or {len(r) for r in self.shield.rows} != {n + m + 1}):
            raise ValueError(
                f"shield.rows: it needs continuous actions, and {n + m + 1} numbers in each row: "
                f"for the readings, {'the memory, ' if self.memory else ''}the actions and 1."
            )
        sized["state_names"] = self.state_names, n - self.remembered
        for key, (values, size) in sized.items():
            if values is not None and len(values) != size:
                raise ValueError(f"{key}: expected {size} entries, got {len(values)}.")
        if (actions.low > actions.high).any():
            raise ValueError("action: low is above high.")
        return self


class _Linear(_File, _Law):
    def laws(self) -> Sequence[_Law]:
        return [self]


class _Scheduled(_File):
    format: Literal[2, 3] = 2
    regions: list[_Region] = Field(min_length=1, max_length=MAX_REGIONS)

    def laws(self) -> Sequence[_Law]:
        return self.regions
