"""The one form that every teacher takes, whatever file it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, blame, warn
from distill.core.operations import like
from distill.core.spaces import Actions
from distill.teachers.network import Network

_CHUNK = 4096  # rows per call of the network, which bounds its memory


class Normalizer(NamedTuple):
    """Frozen observation statistics: clip((x − mean) / √(variance + epsilon), ±clip)."""

    mean: np.ndarray
    variance: np.ndarray
    epsilon: float
    clip: float
    path: Path | None = None  # where they have a file of their own

    def __call__(self, x: Tensor) -> Tensor:
        repeats = x.shape[-1] // len(self.mean)  # one set of statistics serves every frame
        mean = like(x, self.mean).repeat(repeats)
        spread = like(x, np.sqrt(self.variance + self.epsilon)).repeat(repeats)
        return ((x - mean) / spread).clamp(-self.clip, self.clip)


class View(NamedTuple):
    """What the teacher saw in training, beyond the raw observation."""

    frames: int = 1
    time_feature: bool = False
    frozen_time: bool = False  # TimeFeatureWrapper's test mode

    def inputs(self, states: int) -> int:
        return (states + self.time_feature) * self.frames


@dataclass(frozen=True)
class Stored:
    """What a loader found: a normaliser, a network and a map from its output to actions."""

    network: Callable[[Tensor], Tensor]  # [B, inputs] → outputs [B, m], or choices [B]
    inputs: int | None
    squash: str  # tanh, clip or rescale
    actions: Actions | None = None  # where the file gives them
    critic: Callable[[Tensor, Tensor], Tensor] | None = None  # inputs and actions → Q [B]
    normalizer: Normalizer | None = None
    view: View = field(default_factory=View)
    trained_on: str | None = None
    assumed: tuple[str, ...] = ()  # what the file does not say; "squash" is worded later
    doubts: tuple[str, ...] = ()  # "activation", "squash" and "scale": what to try otherwise
    unit_output: bool = False  # the network ends in tanh
    companions: tuple[Path, ...] = ()  # other files that hold a part of it


def concatenating(network: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A critic whose first layer reads the observation and then the action."""
    return lambda x, action: network(torch.cat([x, action], dim=-1))[..., 0]


@dataclass(frozen=True, eq=False)
class Teacher:
    """A trained policy: observations [..., n] to actions [..., m] in the environment's units.

    It takes and returns arrays or tensors. Observations are given before normalisation, with the
    time feature and the stacked frames where it was trained with those.
    """

    name: str
    actions: Actions
    _stored: Stored = field(repr=False)
    _limits: Actions = field(repr=False)  # those that its outputs are scaled to
    _horizon: int = field(default=1000, repr=False)
    _record: dict[str, Any] = field(default_factory=dict, repr=False)
    _last: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False)  # scale, offset

    def __call__(self, observation: Any) -> Any:
        return _like(observation, lambda x: self.actions.apply(self._outputs(x)))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, None]:
        """The call that Stable-Baselines3's `evaluate_policy` makes. It is always deterministic."""
        return np.asarray(self(np.asarray(observation))), None

    def scores(self, observation: Any) -> Any:
        """One score per choice [..., m], for discrete actions. The action is their argmax."""
        if not self.actions.discrete:
            raise DistillError(f"{self.name} has continuous actions, so it has no scores.")
        return _like(observation, self._outputs)

    @property
    def has_critic(self) -> bool:
        return self._stored.critic is not None

    def critic(self, observation: Any, action: Any) -> Any:
        """The critic's Q [...] for actions [..., m] in the environment's units."""
        critic = self._stored.critic
        if critic is None:
            raise DistillError(f"{self.name} has no critic.")

        def value(x: Tensor) -> Tensor:
            u = torch.as_tensor(action, dtype=x.dtype, device=x.device)
            if self._last:
                u = (u - like(u, self._last[1])) / like(u, self._last[0])
            return critic(self._normalised(x), u).double()

        return _like(observation, value)

    def _normalised(self, x: Tensor) -> Tensor:
        return self._stored.normalizer(x) if self._stored.normalizer else x

    @torch.no_grad()
    def _outputs(self, x: Tensor) -> Tensor:
        """Clipped actions, or scores, in float64."""
        if (wanted := self._stored.inputs) and x.shape[-1:] != (wanted,):
            raise DistillError(
                f"{self.name} takes {wanted} observations; got shape {tuple(x.shape)}."
            )
        rows = x.reshape(-1, x.shape[-1])
        with blame(f"The teacher {self.name} failed on observations of size {x.shape[-1]}"):
            parts = [self._stored.network(self._normalised(part)) for part in rows.split(_CHUNK)]
        y = torch.cat(parts).to(x.device, torch.float64).reshape(len(rows), -1)
        if y.isnan().any():
            raise DistillError(f"The teacher {self.name} gave NaN.")
        y = self._as_scores(y) if self.actions.discrete else self._as_actions(y)
        return y.reshape(*x.shape[:-1], -1)

    def _as_scores(self, y: Tensor) -> Tensor:
        size = self.actions.size
        if y.shape[1] == size:
            return y
        scores = y - self.actions.start == torch.arange(size, device=y.device)
        if not scores.any(-1).all():
            raise DistillError(f"The teacher {self.name} gave what is not {self.actions}.")
        return scores.double()

    def _as_actions(self, y: Tensor) -> Tensor:
        limits, squash = self._limits, self._stored.squash
        if squash != "clip":
            y = limits.from_unit(y.tanh() if squash == "tanh" else y.clamp(-1, 1))
        y = y if limits is self.actions else limits.apply(y)
        if self._last:
            y = y * like(y, self._last[0]) + like(y, self._last[1])
        return self.actions.apply(y)


def _like(observation: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(observation, Tensor):
        return function(observation.double())
    return function(torch.tensor(np.asarray(observation, float), device="cpu")).numpy()


def depth(teacher: Teacher) -> int:
    """How many of the latest observations the teacher reads."""
    return teacher._stored.view.frames


def needs_episodes(teacher: Teacher) -> bool:
    """Whether it reads more than the present observation."""
    return teacher._stored.view != View()


def normalises(teacher: Teacher) -> bool:
    return teacher._stored.normalizer is not None


def record(teacher: Teacher) -> dict[str, Any]:
    """What a controller file keeps of its teacher."""
    return teacher._record


def without_doubts(teacher: Teacher) -> Teacher:
    return replace(teacher, _stored=replace(teacher._stored, doubts=()))


def other_readings(teacher: Teacher) -> dict[tuple[str, str], Teacher]:
    """The usual forward passes that its file leaves open, by the flags for activation and output.

    An empty flag stands for what was assumed, so ("", "") is the teacher itself.
    """
    stored, network, limits = teacher._stored, teacher._stored.network, teacher._limits
    networks, endings = {"": network}, {"": teacher}
    if "activation" in stored.doubts and isinstance(network, Network):
        for name in ("relu", "tanh", "elu"):
            if name != network.activation:
                networks[f"--activation {name}"] = Network(network.steps, name)
    if "squash" in stored.doubts and not teacher.actions.discrete and limits.bounded:
        unit = (np.abs(limits.limits) == 1).all()  # then rescaling is clipping
        same = {"clip", "rescale"} if unit and stored.squash != "tanh" else {stored.squash}
        for name in ("tanh", "clip", "rescale")[: 2 if unit else 3]:
            if name not in same:
                endings[f"--squash {name}"] = replace(teacher, _stored=replace(stored, squash=name))
        if "scale" in stored.doubts and not unit and teacher._last is None:
            last = limits.high[:1], np.zeros(1)
            endings[f"--action-scale {limits.high[0]:g}"] = replace(teacher, _last=last)
    return {
        (first, second): replace(ending, _stored=replace(ending._stored, network=own))
        for first, own in networks.items()
        for second, ending in endings.items()
    }


def inputs(teacher: Teacher, frames: Tensor, step: Tensor) -> Tensor:
    """The teacher's view [B, ·] of raw frames [B, depth, n] at `step` [B] of their episodes."""
    view, normalizer = teacher._stored.view, teacher._stored.normalizer
    if view.frames == 1 and not view.time_feature:
        return frames[:, 0]
    age = step[:, None, None] - torch.arange(view.frames - 1, -1, -1, device=step.device)[:, None]
    if view.time_feature:
        left = 1 - age.to(frames.dtype) * (not view.frozen_time) / teacher._horizon
        frames = torch.cat([frames, left], dim=-1)
    # The Zoo stacks after normalising, so an empty frame is one that normalises to zero.
    per_frame = normalizer is not None and len(normalizer.mean) == frames.shape[-1]
    empty = like(frames, normalizer.mean if normalizer and per_frame else np.zeros(1))
    return frames.where(age >= 0, empty).flatten(1)


def outputs(teacher: Teacher, frames: Tensor, step: Tensor) -> Tensor:
    """Clipped actions, or scores, for raw frames."""
    return teacher._outputs(inputs(teacher, frames, step))


def warn_of_frozen_features(teacher: Teacher, states: Tensor) -> None:
    """Normalising by a variance near zero blows a feature up, if it moves after all."""
    normalizer = teacher._stored.normalizer
    if normalizer is None or len(states) < 2:
        return
    seen = states.var(0).cpu().numpy()
    stored = normalizer.variance[: len(seen)]
    if frozen := np.flatnonzero((stored < 1e-6) & (seen > 1e3 * (stored + 1e-8))).tolist():
        warn(
            f"{len(frozen)} features (index {', '.join(map(str, frozen[:5]))}"
            f"{', ...' * (len(frozen) > 5)}) had a variance near zero when {teacher.name} was "
            "trained, but they vary here. It was probably trained on another version of the "
            "environment, and may do far worse on this one."
        )
