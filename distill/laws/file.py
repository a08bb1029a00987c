"""The controller's JSON file, to and from the fields of a `LinearController`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from distill.core.errors import DistillError
from distill.core.files import dump_json, read_json, write_atomically
from distill.core.schema import Finite, Positive, Schema, check_format, check_state_count, validate
from distill.core.spaces import Actions, numbered

FORMAT = 1
Safety = Literal["proved", "sampled", "unsafe", "unchecked"]


def read_controller(path: Path) -> dict[str, Any]:
    data = read_json(path)
    if isinstance(data, dict):
        check_format(data.get("format", FORMAT), FORMAT, path)
    if not isinstance(data, dict) or "weights" not in data:
        raise DistillError(f"{path} is not a controller file: it has no weights.")
    file = validate(_File, data, path)
    m, n = len(file.weights), len(file.weights[0])
    check_state_count(n, path)
    fields = {key: value for key, value in file if key not in ("format", "convention")}
    fields |= {
        "weights": np.array(file.weights),
        "bias": np.array(file.bias),
        "action": file.action.actions(m),
        "state_names": tuple(file.state_names or numbered("x", n)),
        "action_names": tuple(file.action_names or numbered("u", m)),
    }
    return _move_paths(fields, lambda name: os.path.normpath(path.resolve().parent / name))


def write_controller(path: Path, fields: dict[str, Any]) -> None:
    weights, bias, actions = fields["weights"], fields["bias"], fields["action"]
    if weights.ndim != 2 or not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        raise DistillError("Only a single controller with finite coefficients can be saved.")
    document = {"format": FORMAT, "convention": convention(actions)}
    document |= _move_paths(fields, lambda name: _relative(name, path.resolve().parent))
    if actions.discrete:
        document["action"] = {"kind": "discrete", "n": actions.size, "start": actions.start}
    else:
        document["action"] = {"kind": "box", "low": actions.low, "high": actions.high}
    write_atomically(path, dump_json(document))


def convention(actions: Actions) -> str:
    """The control law in words, with no comma, so that a CSV comment stays one cell."""
    if actions.discrete:
        return (
            f"the action is the index of the largest entry of W x + b counting from {actions.start}"
        )
    return "u = W x + b clipped to the limits; for u = -K x take K = -W"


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

    return fields | {"env": moved(fields["env"]), "teacher": moved(fields["teacher"])}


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


class _File(Schema):
    format: int = FORMAT
    convention: str = ""
    weights: list[list[Finite]] = Field(min_length=1)
    bias: list[Finite]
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

    @model_validator(mode="after")
    def _sizes_agree(self) -> "_File":
        m, n = len(self.weights), len(self.weights[0])
        if n == 0 or any(len(row) != n for row in self.weights):
            raise ValueError("weights: every row should hold one number per state.")
        actions = self.action.actions(m)
        sized: dict[str, tuple[Any, int]] = {
            "bias": (self.bias, m),
            "action.low": (actions.low, m),
            "action.high": (actions.high, m),
            "action_names": (self.action_names, m),
            "state_names": (self.state_names, n),
        }
        for key, (values, size) in sized.items():
            if values is not None and len(values) != size:
                raise ValueError(f"{key}: expected {size} entries, got {len(values)}.")
        if (actions.low > actions.high).any():
            raise ValueError("action: low is above high.")
        return self
