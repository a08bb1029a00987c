"""The one form that every teacher takes, whatever file it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, blame
from distill.core.operations import like
from distill.core.spaces import Actions

_CHUNK = 4096  # rows per call of the network, which bounds its memory


class Confidence(IntEnum):
    """In a guess at what a file does not say. `task/guesses.py` holds it against the evidence."""

    OPEN = 0  # there is no usual answer, so evidence must choose
    USUAL = 1  # it stands unless evidence contradicts it
    LIKELY = 2  # the file holds a whole forward pass, and only logged actions can contradict it


Guesses = dict[str, Confidence]  # by the option that settles each


class Normalizer(NamedTuple):
    """Frozen observation statistics: clip((x − mean) / spread, ±clip), each [n].

    An input that never varied in training has a finite `reach`. Further than that from its mean, it
    is put back there: a network has learnt nothing about other values.
    """

    mean: np.ndarray
    spread: np.ndarray
    clip: np.ndarray
    reach: np.ndarray
    path: Path | None = None  # where they have a file of their own

    def __call__(self, x: Tensor) -> Tensor:
        if (missing := len(self.mean) - x.shape[-1]) > 0:
            x = torch.cat([x, like(x, self.mean[-missing:]).expand(*x.shape[:-1], -1)], dim=-1)
        repeats = x.shape[-1] // len(self.mean)  # one set of statistics serves every frame
        mean, spread, clip, reach = (like(x, part).repeat(repeats) for part in self[:4])
        offset = x - mean
        return (offset.masked_fill(offset.abs() > reach, 0) / spread).clamp(-clip, clip)

    def is_constant_from(self, index: int) -> bool:
        return index < len(self.mean) and bool(np.isfinite(self.reach[index:]).all())


class SavedReturns(NamedTuple):
    """Of some episodes in training."""

    returns: np.ndarray
    source: str
    far_below: float = 0.5  # the share of them that it must lack here to count as misread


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
    library: str = ""
    guesses: Guesses = field(default_factory=dict)
    other_scale: float | None = None  # that a guess of 1 is held against. By default, the limit.
    assumed: tuple[str, ...] = ()  # in words: what else was guessed, that no option settles
    means_first: bool = False  # twice as many outputs as actions are means and then deviations
    input_bound: float = np.inf  # to which observations are clipped first
    reads_raw: bool = False  # whether no wrapper of an environment normalised for it
    saved_returns: SavedReturns | None = None
    other_wrappers: tuple[str, ...] = ()  # of its training, which are not applied here
    companions: tuple[Path, ...] = ()  # other files that hold a part of it

    @property
    def ends_in_tanh(self) -> bool:
        return bool(getattr(self.network, "ends_in_tanh", False))

    def normalised(self, x: Tensor) -> Tensor:
        x = x if self.input_bound == np.inf else x.clamp(-self.input_bound, self.input_bound)
        return self.normalizer(x) if self.normalizer else x


def guess_of_units(network: Any) -> Guesses:
    """For a file with a whole forward pass. A last tanh may stand for ±1, or for the limits."""
    ends_in_tanh = getattr(network, "ends_in_tanh", False)
    return {"squash": Confidence.OPEN if ends_in_tanh else Confidence.LIKELY}


def probe_inputs(width: int) -> Tensor:
    """A few observations, in a number that no width is likely to be confused with."""
    generator = torch.Generator().manual_seed(0)
    rows = 37 if width != 37 else 41
    return 0.1 * torch.randn(rows, width, generator=generator, dtype=torch.float64, device="cpu")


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
    _width: int = field(repr=False)  # of its input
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
            return critic(self._stored.normalised(x), u).double()

        return _like(observation, value)

    @torch.no_grad()
    def _outputs(self, x: Tensor) -> Tensor:
        """Clipped actions, or scores, in float64."""
        if (wanted := self._stored.inputs) and x.shape[-1:] != (wanted,):
            raise DistillError(
                f"{self.name} takes {wanted} observations; got shape {tuple(x.shape)}."
            )
        rows = x.reshape(-1, x.shape[-1])
        with blame(f"The teacher {self.name} failed on observations of size {x.shape[-1]}"):
            network, normalised = self._stored.network, self._stored.normalised
            parts = [network(normalised(part)) for part in rows.split(_CHUNK)]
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


def saved_returns(teacher: Teacher) -> SavedReturns | None:
    return teacher._stored.saved_returns


def record(teacher: Teacher) -> dict[str, Any]:
    """What a controller file keeps of its teacher."""
    return teacher._record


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
