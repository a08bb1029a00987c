"""The linear controller and its file."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, read_json, write_atomically
from distill.core.schema import Finite, Positive, Schema, check_format, check_state_count, validate
from distill.core.spaces import Actions, Interface, numbered

FORMAT = 1
Safety = Literal["proved", "sampled", "unsafe", "unchecked"]


@dataclass(frozen=True, eq=False)
class LinearController:
    """u = clip(weights · x + bias, low, high), on raw observations in the environment's units.

    With discrete actions, the action is the index of the largest output. `weights` is [m, n] and
    `bias` is [m]. With a leading population axis, [P, m, n] and [P, m], it maps observations
    [B, n] or [P, B, n] to actions [P, B, m].
    """

    weights: np.ndarray
    bias: np.ndarray
    action: Actions
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    dt: float | None = None
    safety: Safety = "unchecked"
    env: dict[str, Any] = field(default_factory=dict, repr=False)
    teacher: dict[str, Any] = field(default_factory=dict, repr=False)
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    history: list[Any] = field(default_factory=list, repr=False)

    @property
    def matrix(self) -> np.ndarray:
        """The coefficient matrix [weights | bias], m × (n + 1)."""
        return np.concatenate([self.weights, self.bias[..., None]], axis=-1)

    def __call__(self, observation: Any) -> Any:
        """Map observations [..., n] to actions, as a tensor if given one and else as an array."""
        if hasattr(observation, "new_tensor"):
            x = observation if observation.is_floating_point() else observation.double()
            weights, bias = x.new_tensor(self.weights), x.new_tensor(self.bias)
        else:
            x, weights, bias = np.asarray(observation, float), self.weights, self.bias
        if tuple(x.shape[-1:]) != weights.shape[-1:]:
            raise DistillError(
                f"The controller takes {weights.shape[-1]} states "
                f"({', '.join(self.state_names)}); got shape {tuple(x.shape)}."
            )
        if bias.ndim > 1 and x.ndim > 1:
            bias = bias[..., None, :]
        return self.action.apply(x @ weights.swapaxes(-1, -2) + bias)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, None]:
        """The call that Stable-Baselines3's `evaluate_policy` makes."""
        return np.asarray(self(np.asarray(observation))), None

    def check_fits(self, env: Interface) -> None:
        """Refuse an environment with other states or actions. They are matched by position."""
        ours = self.weights.shape[-1], self.action.kind, self.action.size
        if ours != (env.states, env.actions.kind, env.actions.size):
            raise DistillError(
                f"The controller has {ours[0]} states and {self.action}; "
                f"{env.name} has {env.states} states and {env.actions}."
            )
        pairs = (self.state_names, env.state_names), (self.action_names, env.action_names)
        for mine, theirs in pairs:
            if mine != theirs and sorted(mine) == sorted(theirs):
                raise DistillError(
                    f"The controller has {', '.join(mine)} in that order, and {env.name} has "
                    f"{', '.join(theirs)}. Put them in the same order."
                )
        if self.dt and env.dt and not np.isclose(self.dt, env.dt, atol=0):
            warn(f"The controller's dt is {self.dt:g}, but it is run at {env.name}'s {env.dt:g}.")

    @classmethod
    def load(cls, path: PathLike) -> "LinearController":
        path = Path(path)
        data = read_json(path)
        if not isinstance(data, dict) or "weights" not in data:
            raise DistillError(f"{path} is not a controller file: it has no weights.")
        check_format(data.get("format", FORMAT), FORMAT, path)
        file = validate(_File, data, path)
        m, n = len(file.weights), len(file.weights[0])
        check_state_count(n, path)
        env, teacher = (
            _move_paths(record, lambda name: os.path.normpath(_folder(path) / name))
            for record in (file.env, file.teacher)
        )
        return cls(
            np.array(file.weights),
            np.array(file.bias),
            file.action.actions(m),
            tuple(file.state_names or numbered("x", n)),
            tuple(file.action_names or numbered("u", m)),
            file.dt,
            file.safety,
            env,
            teacher,
            file.settings,
            file.metrics,
            file.history,
        )

    def save(self, path: PathLike) -> None:
        path = Path(path)
        env, teacher = (
            _move_paths(record, lambda name: _relative(name, _folder(path)))
            for record in (self.env, self.teacher)
        )
        write_atomically(path, dump_json(to_document(replace(self, env=env, teacher=teacher))))


def from_matrix(matrix: np.ndarray, interface: Interface, **details: Any) -> LinearController:
    """The controller for an environment, from its coefficient matrix [m, n + 1]."""
    names = interface.state_names, interface.action_names
    return LinearController(*_split(matrix), interface.actions, *names, interface.dt, **details)


def with_matrix(controller: LinearController, matrix: np.ndarray) -> LinearController:
    weights, bias = _split(matrix)
    return replace(controller, weights=weights, bias=bias)


def _split(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return matrix[:, :-1] + 0.0, matrix[:, -1] + 0.0  # adding zero turns -0.0 into 0.0


def to_document(controller: LinearController) -> dict[str, Any]:
    """The controller as the JSON object of its file."""
    if controller.weights.ndim != 2 or not np.isfinite(controller.matrix).all():
        raise DistillError("Only a single controller with finite coefficients can be saved.")
    actions = controller.action
    return {
        "format": FORMAT,
        "convention": convention(actions),
        "weights": controller.weights,
        "bias": controller.bias,
        "action": {"kind": "discrete", "n": actions.size, "start": actions.start}
        if actions.discrete
        else {"kind": "box", "low": actions.low, "high": actions.high},
        **{key: getattr(controller, key) for key in _DETAILS},
    }


def convention(actions: Actions) -> str:
    """The control law in words, with no comma, so that a CSV comment stays one cell."""
    if actions.discrete:
        return (
            f"the action is the index of the largest entry of W x + b counting from {actions.start}"
        )
    return "u = W x + b clipped to the limits; for u = -K x take K = -W"


def dump_json(document: dict[str, Any]) -> str:
    """Strict JSON with one line per key. Numbers that are not finite become null."""
    lines = (f"  {json.dumps(key)}: {json.dumps(_plain(item))}" for key, item in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _folder(path: Path) -> Path:
    return path.resolve().parent


def _relative(name: str, folder: Path) -> str:
    try:
        return Path(os.path.relpath(name, folder)).as_posix()
    except ValueError:  # another drive on Windows
        return name


def _move_paths(record: dict[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """Paths are absolute in memory, and relative to the controller in its file."""
    return {
        key: move(value) if key in ("path", "normalize") and isinstance(value, str) else value
        for key, value in record.items()
    }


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


_DETAILS = (
    *("state_names", "action_names", "dt", "safety"),
    *("env", "teacher", "settings", "metrics", "history"),
)
