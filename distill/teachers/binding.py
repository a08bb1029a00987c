"""Fitting what a loader found to an environment, and checking that the two belong together."""

import re
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core import bundled
from distill.core.errors import DistillError, blame, warn
from distill.core.progress import note
from distill.core.settings import TeacherOptions
from distill.core.spaces import Actions, Interface
from distill.teachers.network import Network, Step, need_activation
from distill.teachers.normalization import normalizer_of
from distill.teachers.teacher import Confidence, Guesses, Stored, Teacher, View, probe_inputs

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
    if env is not None:
        given = stored.normalizer
        stored = _on_those_observations(stored, name, env, options)
        record = record | ({} if stored.normalizer is given else {"normalised_by": env.name})
    width = stored.inputs or (env and stored.view.inputs(env.states))
    if not width:
        raise DistillError(f"{name} does not say how many observations it takes; give its env.")
    sample = _sample(stored, name, width)
    if _gives_deviations_too(stored, sample.shape[1], env, options):
        note(f"{name}: taking the first half of its outputs, as a Gaussian's means.")
        sample = sample[:, : sample.shape[1] // 2]
        stored = replace(stored, network=_first(stored.network, sample.shape[1]), means_first=False)
    if stored.actions and stored.actions.size == 1 and not stored.actions.discrete:
        one_for_all = stored.actions.limits.repeat(sample.shape[1], axis=1)
        stored = replace(stored, actions=Actions.box(*one_for_all))
    if env is not None and env.actions.size:
        actions = env.actions
        _check_outputs(stored, sample, name, env)
    else:  # a log of states alone says nothing of the actions
        actions = stored.actions or Actions.unbounded(sample.shape[1])
    guesses = _left_open(stored.guesses, options, actions)
    stored = replace(stored, squash=options.squash or stored.squash, guesses=guesses)
    limits = stored.actions or actions
    if not actions.discrete and stored.squash != "clip" and not limits.bounded:
        raise DistillError(
            f"{name} needs finite action limits to scale its output to. "
            "Give an environment that has them, or use --squash clip."
        )
    if assumed := _assumptions(stored):
        note(f"{name}: assuming {assumed}.")
    if "python" in record:  # it has no file to hash, and many objects share a name
        record = record | {"answers_sha256": sha256(sample.cpu().numpy().tobytes()).hexdigest()}
    horizon = env.horizon if env else 1000
    return Teacher(
        name, actions, stored, limits, width, horizon, record, _last_map(options, actions)
    )


def refuse_idle_flags(teacher: Teacher | None, given: dict[str, Any]) -> None:
    """Every option that was `given` must take effect, or say what the file says too."""
    if teacher is None:
        if given:
            flag = "no-normalize" if given.get("normalize") is False else next(iter(given))
            raise DistillError(f"--{flag.replace('_', '-')} is about a teacher, and there is none.")
        return
    stored, name = teacher._stored, teacher.name
    used = stored.network.activations if isinstance(stored.network, Network) else set()
    if "activation" in given and need_activation(given["activation"]) not in used:
        raise DistillError(
            f"--activation has no effect on {name}, whose forward pass is given already"
            + (f", with {' and '.join(sorted(used))}." if used else ".")
        )
    if "squash" in given and teacher.actions.discrete:
        raise DistillError("--squash is for continuous actions; these are discrete.")
    if given.get("squash") == "tanh" and stored.ends_in_tanh and "layers" not in given:
        raise DistillError(
            f"{name} ends in tanh, and --squash tanh would add another. To map its ±1 to the "
            "action limits, pass --squash rescale."
        )


def refuse_missing_wrappers(teacher: Teacher, env: Interface | None) -> None:
    """An environment that the user made may have them. One of Gymnasium's own has not."""
    if (names := teacher._stored.other_wrappers) and env and env.from_registry:
        raise DistillError(
            f"{teacher.name} was trained behind {', '.join(names)}, which {env.name} lacks. Give "
            "the environment as a module:factory with them. If they change no observation and no "
            "action, say what it should score here with --expected-return."
        )


def _sample(stored: Stored, name: str, width: int) -> Tensor:
    """Its outputs for a few observations."""
    with blame(f"The teacher {name} failed on {width} observations"), torch.no_grad():
        probe = probe_inputs(width)
        first, second = (
            stored.network(stored.normalised(probe)).double().reshape(len(probe), -1)
            for _ in range(2)
        )
    if not torch.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True):
        raise DistillError(
            f"The teacher {name} samples, or has a memory: two calls on one input differ. "
            "Export or pass its deterministic action, such as the mean."
        )
    return first


def _gives_deviations_too(
    stored: Stored, outputs: int, env: Interface | None, options: TeacherOptions
) -> bool:
    """Where its library does not say so, `--squash` on twice the actions does."""
    if env is None or not env.actions.size:
        return stored.means_first and outputs % 2 == 0
    expected = stored.means_first or bool(options.squash and stored.actions is None)
    return expected and not env.actions.discrete and outputs == 2 * env.actions.size


def _first(network: Callable[[Tensor], Tensor], count: int) -> Callable[[Tensor], Tensor]:
    if isinstance(network, Network):
        return Network([*network.steps, Step("first", (count,))], network.activation)
    return lambda x: network(x)[..., :count]


def _left_open(guesses: Guesses, options: TeacherOptions, actions: Actions) -> Guesses:
    """Less what the user has said, and what does not matter for a choice."""
    left = {key: how for key, how in guesses.items() if getattr(options, key) is None}
    if actions.discrete:
        return {key: left[key] for key in left if key not in ("squash", "action_scale")}
    if options.action_scale and left.get("squash") is Confidence.OPEN:
        left["squash"] = Confidence.LIKELY  # that is another way to give its units
    return left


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


def _assumptions(stored: Stored) -> str:
    activation = getattr(stored.network, "activation", "")
    shown = {"relu": "ReLU", "elu": "ELU"}.get(activation, activation)
    habit = f", as is usual with {stored.library}" if stored.library else ""
    scale = "scale" if stored.other_scale else "max_action"
    words = {
        "activation": f"{shown} between layers{habit} (--activation)",
        "squash": f"{SQUASHES[stored.squash]} (--squash)",
        "action_scale": f"a {scale} of 1 (--action-scale)",
        "normalize": "that its statistics were in use (--no-normalize)",
    }
    return " and ".join([*stored.assumed, *(words[key] for key in stored.guesses)])


def task_of(env_name: str) -> str:
    return re.sub(r"-v\d+$", "", env_name.rpartition(":")[2]).lower()


def _on_those_observations(
    stored: Stored, name: str, env: Interface, options: TeacherOptions
) -> Stored:
    """With the statistics that the environment's own wrapper had, and its number of inputs."""
    wrapper, view = env.normalisation, stored.view
    if wrapper and options.normalize is None and not stored.reads_raw:
        if (wrapper.samples < 1) == (stored.normalizer is None):
            state = "are still empty" if wrapper.samples < 1 else f"are not the only ones of {name}"
            raise DistillError(
                f"{env.name} is wrapped in NormalizeObservation, whose statistics {state}. Name "
                "those of training with --normalize, or go on without any with --no-normalize."
            )
        mean, variance, epsilon, clip, count = wrapper
        folded = stored.normalizer or normalizer_of(mean, variance, epsilon, clip, count=count)
        stored = replace(stored, normalizer=folded, reads_raw=True)
    if stored.inputs in (None, view.inputs(env.states)):
        return stored
    if view == View() and stored.normalizer and stored.normalizer.is_constant_from(env.states):
        note(
            f"{name}: its inputs after the first {env.states} never varied in training, "
            "and keep their values."
        )
        return replace(stored, inputs=env.states)
    states = (stored.inputs or 0) // view.frames - view.time_feature
    message = f"{name} takes {states} observations, and {env.name} gives {env.states}."
    raise SizeMismatch(message, states, stored.trained_on)


def _check_outputs(stored: Stored, sample: Tensor, name: str, env: Interface) -> None:
    theirs, outputs = stored.actions, sample.shape[1]
    if theirs is None:
        choices = outputs == 1 and bool((sample == sample.round()).all())
        fits = outputs == env.actions.size or (env.actions.discrete and choices)
    else:
        fits = (theirs.kind, theirs.size) == (env.actions.kind, env.actions.size)
    if not fits:
        doubled = not (theirs or env.actions.discrete) and outputs == 2 * env.actions.size
        hint = " If they are means and then deviations, say with --squash how the means act."
        raise DistillError(
            f"{name} gives {theirs or f'{outputs} outputs'}, and {env.name} takes {env.actions}."
            f"{_mix_up(env)}{hint if doubled else ''}"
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
