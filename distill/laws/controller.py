"""Controllers: a law with its names, and with how it was made."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from distill.core.errors import DistillError, import_extra, warn
from distill.core.files import PathLike
from distill.core.schema import validate
from distill.core.settings import KeptSettings
from distill.core.spaces import Actions, Interface, titled
from distill.laws import running
from distill.laws.file import Safety, read_controller, write_controller
from distill.laws.law import Law, Piece
from distill.laws.memory import Memory
from distill.laws.shield import Shield


@dataclass(frozen=True, eq=False)
class Controller:
    """What both kinds share. They take raw observations, in the environment's units.

    With a `memory` of k entries, `weights` and any gate have k more columns, after those.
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
    memory: Memory | None = None
    shield: Shield | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        n, m = len(self.state_names), self.action.size
        k = len(column_names(self)) - n
        if np.shape(self.weights)[-1:] != (n + k,):
            raise DistillError(
                f"weights needs {n + k} columns, for {', '.join(column_names(self))}; "
                f"got shape {np.shape(self.weights)}."
            )
        if memory := self.memory:
            shapes = np.shape(memory.update), np.shape(memory.start)
            if shapes != (needed := ((k, n + k + m + 1), (k, n + 1))):
                raise DistillError(f"update and start need the shapes {needed}; got {shapes}.")
        if self.shield and (self.action.discrete or self.shield.rows.shape[1:] != (n + k + m + 1,)):
            raise DistillError(f"A shield needs continuous actions, and rows of {n + k + m + 1}.")

    @property
    def matrix(self) -> np.ndarray:
        """The coefficient matrix [weights | bias], m × (n + 1)."""
        return law_of(self).matrix

    def __call__(self, observation: Any) -> Any:
        """Map observations [..., n] to actions, as a tensor if given one and else as an array.

        An observation that is not finite gets the safe action, as in `step`.
        """
        if self.memory:
            raise DistillError("This law has memory. Call u, memory = law.step(y, memory).")
        return running.act(law_of(self), self._checked(observation, self.state_names))[0]

    def step(self, observation: Any, memory: Any = None, *, return_status: bool = False) -> Any:
        """The actions for readings [..., n], and the memory [..., k] to give to the next call.

        Give None at the first sample. Any law can be run this way. Where a reading or a result is
        not finite, the action is as near zero as the limits allow, and the memory stays as it was.
        With `return_status`, a third result [...] is true there.
        """
        result = running.step(law_of(self), *self._inputs(observation, memory))
        return result.actions, _carried(result), *([result.faults] if return_status else [])

    def guard(
        self, observation: Any, proposed: Any, memory: Any = None, *, return_status: bool = False
    ) -> Any:
        """The actions to apply, for readings [..., n] and the actions [..., m] that are proposed.

        A law with memory takes that as `step` does, and gives the actions and the next memory.
        `return_status` adds a last result, as in `step`. Given a tensor, the actions are one too:
        in float64, and with no gradient.
        """
        result = guarded(self, observation, proposed, memory)
        tensors = [each for each in (observation, proposed) if hasattr(each, "new_tensor")]
        actions = tensors[0].double().new_tensor(result.actions) if tensors else result.actions
        more = [_carried(result)] if self.memory else []
        more += [result.faults] if return_status else []
        return (actions, *more) if more else actions

    def passes(self, observation: Any, proposed: Any, memory: Any = None) -> np.ndarray:
        """Where [...] `guard` would apply the proposal, clipped to the limits."""
        return np.asarray(~guarded(self, observation, proposed, memory).stepped_in)

    def _inputs(self, observation: Any, memory: Any) -> tuple[np.ndarray, np.ndarray]:
        """The readings, and the memory, which is NaN where it has yet to start."""
        y: np.ndarray = self._checked(_as_array(observation), self.state_names)
        shape = *y.shape[:-1], len(self.memory.names) if self.memory else 0
        memory = _as_array(memory) if self.memory and memory is not None else np.full(shape, np.nan)
        if memory.shape != shape:
            raise DistillError(
                f"The memory should be None, or what the last step gave for as many readings: "
                f"{shape[-1]} numbers for each. Got shape {memory.shape}."
            )
        return y, memory

    def state_space(self) -> Any:
        """One law without its limits and its bias, as a python-control `StateSpace`."""
        control = import_extra("control", "control", "A python-control system")
        if isinstance(self, ScheduledController):
            raise DistillError("Several laws are no state-space system. Take one of its laws.")
        n, m = len(self.state_names), self.action.size
        memory = self.memory or Memory((), np.zeros((0, n + m + 1)), np.zeros((0, n + 1)))
        states, inputs, outputs = (
            [name.replace(".", "_") for name in group]
            for group in (memory.names, self.state_names, self.action_names)
        )
        matrices, dt = memory.state_space(self.matrix), self.dt or True
        return control.ss(*matrices, dt, states=states, inputs=inputs, outputs=outputs)

    def _checked(self, observation: Any, names: tuple[str, ...]) -> Any:
        if hasattr(observation, "new_tensor"):
            x = observation if observation.is_floating_point() else observation.double()
        else:
            x = np.asarray(observation, float)
        if tuple(x.shape[-1:]) != (len(names),):
            raise DistillError(
                f"The controller takes {len(names)} states "
                f"({', '.join(names)}); got shape {tuple(x.shape)}."
            )
        return x

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The call that Stable-Baselines3's `evaluate_policy` makes. Its `state` is the memory."""
        if not self.memory:
            return np.asarray(self(np.asarray(observation))), None
        y, memory = self._inputs(observation, state)
        if episode_start is not None:
            memory = np.where(np.reshape(episode_start, (*y.shape[:-1], 1)), np.nan, memory)
        return cast(tuple[np.ndarray, np.ndarray | None], self.step(y, memory))

    def check_fits(self, env: Interface) -> None:
        """Refuse an environment with other states or actions. They are matched by position."""
        ours = len(self.state_names), self.action.kind, self.action.size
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
        if env.observation_names == self.state_names != env.state_names:
            raise DistillError(
                f"The controller reads {', '.join(self.state_names)}, and the sensors of "
                f"{env.name} are {', '.join(env.state_names)}. Fit it again with those sensors."
            )
        if self.dt and env.dt and not np.isclose(self.dt, env.dt, atol=0):
            warn(f"The controller's dt is {self.dt:g}, but it is run at {env.name}'s {env.dt:g}.")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        own = read_controller(Path(path))
        if ("gate" in own) != issubclass(cls, ScheduledController):
            holds = "several laws" if "gate" in own else "one law"
            raise DistillError(f"{path} holds {holds}. distill.load opens either kind.")
        return cls(**own)

    def save(self, path: PathLike) -> None:
        write_controller(Path(path), _fields_of(self, type(self)))


@dataclass(frozen=True, eq=False)
class LinearController(Controller):
    """u = clip(weights · x + bias, low, high), on raw observations in the environment's units.

    With discrete actions, the action is the index of the largest output. `weights` is [m, n] and
    `bias` is [m]. With a leading population axis, [P, m, n] and [P, m], it maps observations
    [B, n] or [P, B, n] to actions [P, B, m].
    """

    @classmethod
    def from_matrix(
        cls, matrix: Any, env: Any, *, env_kwargs: dict[str, Any] | None = None
    ) -> "LinearController":
        """From [W | b], m × (n + 1). `env` is as for `fit`, and gives the names and the limits."""
        from distill.task.controllers import from_matrix

        return cast(LinearController, from_matrix(matrix, env, env_kwargs))


@dataclass(frozen=True, eq=False, kw_only=True)
class ScheduledController(Controller):
    """K linear laws, `weights` [K, m, n] and `bias` [K, m], and a linear gate that picks one.

    The region in force has the largest `gate` [K, n] · x + `gate_bias` [K]; the first, on a tie.
    """

    gate: np.ndarray
    gate_bias: np.ndarray

    @property
    def matrix(self) -> np.ndarray:
        """K × (1 + m) × (n + 1): for each region [gate | gate_bias], and then [weights | bias]."""
        weights = np.concatenate([self.gate[:, None], self.weights], axis=1)
        return np.dstack([weights, np.column_stack([self.gate_bias, self.bias])])

    @property
    def laws(self) -> list[LinearController]:
        """Each region's law on its own. Figures and proofs of the whole are not passed on."""
        own = _fields_of(self, Controller)
        own.update(safety="unchecked", metrics={}, history=[], shield=None)
        own["settings"] = self.settings | {"regions": 1}
        return [
            LinearController(**own | piece._asdict())
            for piece in map(Piece, self.weights, self.bias)
        ]

    def region(self, observation: Any) -> Any:
        """The index of the region in force, for observations [..., n] followed by any memory."""
        return law_of(self).region(self._checked(observation, column_names(self)))


def load(path: PathLike) -> Controller:
    """A controller's file, as a `LinearController` or a `ScheduledController`."""
    own = read_controller(Path(path))
    return (ScheduledController if "gate" in own else LinearController)(**own)


def law_of(controller: Controller) -> Law:
    if isinstance(controller, ScheduledController):
        law = Law.of_blocks(controller.matrix, controller.action)
    else:
        law = Law.of_piece(Piece(controller.weights, controller.bias), controller.action)
    return law.with_memory(controller.memory) if controller.memory else law


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, float)


def _carried(result: running.Step) -> np.ndarray | None:
    """The memory for the next call. It is still None while no reading has been finite."""
    memory = result.next_memory
    return None if memory.size and np.isnan(memory).all() else memory


def guarded(controller: Controller, observation: Any, proposed: Any, memory: Any) -> running.Step:
    """One sample of a controller's guard."""
    if controller.shield is None:
        raise DistillError("This controller has no shield. `distill shield` gives it one.")
    y, memory = controller._inputs(observation, memory)
    shape, given = (*y.shape[:-1], controller.action.size), _as_array(proposed)
    given = given[..., None] if (*given.shape, 1) == shape else given
    if given.shape != shape:
        raise DistillError(
            f"Those readings need a proposal of shape {shape}, for "
            f"{', '.join(controller.action_names)}; got {given.shape}."
        )
    return running.step(law_of(controller), y, memory, controller.shield, given)


def column_names(controller: Controller) -> tuple[str, ...]:
    """Of its weights."""
    return controller.state_names + (controller.memory.names if controller.memory else ())


def controller_of(law: Law, interface: Interface, **details: Any) -> Controller:
    """The controller that runs `law` on an environment."""
    own = {key: getattr(interface, key) for key in ("state_names", "action_names", "dt")}
    if interface.titles:
        details["env"] = details.get("env", {}) | {"titles": dict(interface.titles)}
    if interface.normalisation:
        details["env"] = details.get("env", {}) | {"observations": "raw"}
    return _running(law, own | details)


def with_law(controller: Controller, law: Law, **details: Any) -> Controller:
    return _running(law, _fields_of(controller, Controller) | details)


def _running(law: Law, details: dict[str, Any]) -> Controller:
    law = law.numpy().map(lambda own: own + 0.0)  # adding zero turns -0.0 into 0.0
    details = details | {"action": law.actions, "memory": law.memory}
    if not law.switches:
        return LinearController(**details | _copied(law.pieces[0])._asdict())
    gate, gate_bias = _copied(law.gate)
    laws = _copied(Piece.of(law.blocks[:, 1:]))._asdict()
    return ScheduledController(**details | laws, gate=gate, gate_bias=gate_bias)


def _copied(piece: Piece) -> Piece:
    return Piece(piece.weights.copy(), piece.bias.copy())


def _fields_of(controller: Controller, kind: type[Controller]) -> dict[str, Any]:
    return {f.name: getattr(controller, f.name) for f in fields(kind)}


def kept_settings(controller: Controller) -> KeptSettings:
    return validate(KeptSettings, controller.settings, "The controller's settings")


def titles_in(controller: Controller) -> dict[str, str]:
    """Those of `Interface.titles` that it kept, for the names that it has."""
    kept, names = controller.env.get("titles"), (*controller.state_names, *controller.action_names)
    pairs = kept.items() if isinstance(kept, dict) else ()
    return {name: str(title) for name, title in pairs if name in names and title not in names}


def for_reading(controller: Controller, titles: Mapping[str, str] | None = None) -> Controller:
    """With the names that summaries and reports show."""
    titles = titles_in(controller) or titles or {}
    states, actions = (
        titled(own, titles) for own in (controller.state_names, controller.action_names)
    )
    return replace(controller, state_names=states, action_names=actions)
