"""Fitting what a loader found to an environment, and checking that the two belong together."""

import re
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from distill.core import bundled
from distill.core.errors import DistillError, blame, warn
from distill.core.progress import note
from distill.core.settings import TeacherOptions
from distill.core.spaces import Actions, Interface
from distill.teachers.teacher import Stored, Teacher

SQUASHES = {
    "tanh": "tanh scaled to the action limits",
    "clip": "an output in the environment's units",
    "rescale": "an output in ±1, mapped to the action limits",
}


class SizeMismatch(DistillError):
    """The teacher was trained on another number of observations."""

    def __init__(self, message: str, states: int, trained_on: str | None) -> None:
        super().__init__(message)
        self.states, self.trained_on = states, trained_on


def bind(
    stored: Stored,
    name: str,
    env: Interface | None,
    options: TeacherOptions,
    record: dict[str, Any],
) -> Teacher:
    ends_in_tanh = stored.unit_output or getattr(stored.network, "ends_in_tanh", False)
    if options.squash == "tanh" and ends_in_tanh:
        warn(f"{name} ends in tanh, and --squash tanh adds another. Did you mean --squash rescale?")
    if options.squash:
        doubts = tuple(doubt for doubt in stored.doubts if doubt != "squash")
        stored = replace(stored, squash=options.squash, doubts=doubts, unit_output=False)
    if env is not None:
        _check_inputs(stored, name, env)
    width = stored.inputs or (env and stored.view.inputs(env.states))
    if not width:
        raise DistillError(f"{name} does not say how many observations it takes; give its env.")
    probe = probe_inputs(width)
    with blame(f"The teacher {name} failed on {width} observations"), torch.no_grad():
        first, second = (stored.network(probe).double().reshape(len(probe), -1) for _ in range(2))
    if not torch.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True):
        raise DistillError(
            f"The teacher {name} samples, or has a memory: two calls on one input differ. "
            "Export or pass its deterministic action, such as the mean."
        )
    if env is not None and env.actions.size:
        actions = env.actions
        _check_outputs(stored, first, name, env)
    else:  # a log of states alone says nothing of the actions
        actions = stored.actions or Actions.unbounded(first.shape[1])
    limits = stored.actions or actions
    if not actions.discrete and stored.squash != "clip" and not limits.bounded:
        raise DistillError(
            f"{name} needs finite action limits to scale its output to. "
            "Give an environment that has them, or use --squash clip."
        )
    if assumed := _assumptions(stored, options, actions):
        note(f"{name}: assuming {assumed}.")
    if "python" in record:  # it has no file to hash, and many objects share a name
        record = record | {"answers_sha256": sha256(first.cpu().numpy().tobytes()).hexdigest()}
    last = _last_map(options, actions)
    if stored.unit_output and last is None and actions.bounded and (abs(actions.limits) != 1).any():
        warn(
            f"{name} ends in tanh, so it stays within ±1, and the action limits are "
            f"{actions.low} to {actions.high}. If ±1 stands for them, pass --squash rescale."
        )
    return Teacher(name, actions, stored, limits, env.horizon if env else 1000, record, last)


def _last_map(options: TeacherOptions, actions: Actions) -> tuple[np.ndarray, np.ndarray] | None:
    given = {"--action-scale": options.action_scale, "--action-offset": options.action_offset}
    if not any(given.values()):
        return None
    for flag, values in given.items():
        if values and actions.discrete:
            raise DistillError(f"{flag} is for continuous actions; these are discrete.")
        if values and len(values) not in (1, actions.size):
            raise DistillError(
                f"{flag} takes one number, or one for each of {actions.size}; got {len(values)}."
            )
    return np.array(options.action_scale or [1.0]), np.array(options.action_offset or [0.0])


def probe_inputs(width: int) -> torch.Tensor:
    """A few observations, in a number that no width is likely to be confused with."""
    generator = torch.Generator().manual_seed(0)
    rows = 37 if width != 37 else 41
    return 0.1 * torch.randn(rows, width, generator=generator, dtype=torch.float64, device="cpu")


def _assumptions(stored: Stored, options: TeacherOptions, actions: Actions) -> str:
    parts = [part for part in stored.assumed if part != "squash"]
    if "squash" in stored.assumed and not options.squash and not actions.discrete:
        parts.append(f"{SQUASHES[stored.squash]} (--squash)")
    return " and ".join(parts)


def task_of(env_name: str) -> str:
    return re.sub(r"-v\d+$", "", env_name.rpartition(":")[2]).lower()


def _check_inputs(stored: Stored, name: str, env: Interface) -> None:
    view = stored.view
    if stored.inputs not in (None, view.inputs(env.states)):
        states = (stored.inputs or 0) // view.frames - view.time_feature
        message = f"{name} takes {states} observations, and {env.name} gives {env.states}."
        raise SizeMismatch(message, states, stored.trained_on)


def _check_outputs(stored: Stored, sample: torch.Tensor, name: str, env: Interface) -> None:
    theirs = stored.actions
    if theirs is None:
        choices = sample.shape[1] == 1 and bool((sample == sample.round()).all())
        fits = sample.shape[1] == env.actions.size or (env.actions.discrete and choices)
        gives = f"{sample.shape[1]} outputs"
    else:
        fits, gives = (
            (theirs.kind, theirs.size) == (env.actions.kind, env.actions.size),
            str(theirs),
        )
    if not fits:
        raise DistillError(
            f"{name} gives {gives}, and {env.name} takes {env.actions}.{_mix_up(env)}"
        )
    if theirs is not None and not theirs.same_limits(env.actions):
        warn(
            f"{name} was trained with action limits {theirs.low} to {theirs.high}, and {env.name} "
            f"has {env.actions.low} to {env.actions.high}. It keeps its own, then is clipped."
        )
    elif stored.trained_on and task_of(stored.trained_on) != task_of(env.name):
        warn(f"{name} was trained on {stored.trained_on}, not on {env.name}.")
    elif stored.trained_on and _version(stored.trained_on) not in (None, _version(env.name)):
        warn(
            f"{name} was trained on {stored.trained_on}. {env.name} is another version of that "
            "task, so it may do worse here."
        )


def _version(env_name: str) -> str | None:
    return match[1] if (match := re.search(r"-v(\d+)$", env_name)) else None


def _mix_up(env: Interface) -> str:
    """Gymnasium and the built-in plants share some names, but not their actions."""
    import gymnasium

    if env.name in bundled.plant_names():
        twins = [key for key in gymnasium.registry if task_of(key) == env.name]
        hint = (
            f"Gymnasium's {twins[-1]}, which is not the built-in plant {env.name}" if twins else ""
        )
    else:
        plant = bundled.builtin_name(task_of(env.name))
        hint = f"the built-in plant {plant}, which is not Gymnasium's {env.name}" if plant else ""
    return f" Was it trained on {hint}?" if hint else ""
