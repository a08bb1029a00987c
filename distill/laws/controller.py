"""The linear controller: a law with its names, and with how it was made."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.files import PathLike
from distill.core.schema import validate
from distill.core.settings import KeptSettings
from distill.core.spaces import Actions, Interface
from distill.laws.file import Safety, read_controller, write_controller
from distill.laws.law import Law, Piece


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
        return law_of(self).matrix

    def __call__(self, observation: Any) -> Any:
        """Map observations [..., n] to actions, as a tensor if given one and else as an array."""
        if hasattr(observation, "new_tensor"):
            x = observation if observation.is_floating_point() else observation.double()
        else:
            x = np.asarray(observation, float)
        if tuple(x.shape[-1:]) != self.weights.shape[-1:]:
            raise DistillError(
                f"The controller takes {self.weights.shape[-1]} states "
                f"({', '.join(self.state_names)}); got shape {tuple(x.shape)}."
            )
        return law_of(self)(x)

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
        return cls(**read_controller(Path(path)))

    def save(self, path: PathLike) -> None:
        write_controller(Path(path), {f.name: getattr(self, f.name) for f in fields(self)})


def law_of(controller: LinearController) -> Law:
    return Law.of_piece(Piece(controller.weights, controller.bias), controller.action)


def controller_of(law: Law, interface: Interface, **details: Any) -> LinearController:
    """The controller that runs `law` on an environment."""
    names = interface.state_names, interface.action_names
    return LinearController(*_coefficients(law), law.actions, *names, interface.dt, **details)


def with_law(controller: LinearController, law: Law, **details: Any) -> LinearController:
    weights, bias = _coefficients(law)
    return replace(controller, weights=weights, bias=bias, action=law.actions, **details)


def _coefficients(law: Law) -> Piece:
    (piece,) = law.numpy().pieces
    return Piece(piece.weights + 0.0, piece.bias + 0.0)  # adding zero turns -0.0 into 0.0


def kept_settings(controller: LinearController) -> KeptSettings:
    return validate(KeptSettings, controller.settings, "The controller's settings")
