"""What a teacher's file leaves open, and the other readings that this allows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from distill.teachers.network import Network
from distill.teachers.teacher import Confidence, SavedReturns, Teacher, probe_inputs

USUAL_ACTIVATIONS = ("relu", "tanh", "elu")


class Reading(NamedTuple):
    teacher: Teacher
    flags: dict[str, str]  # by guess: what a user gives to ask for this reading

    def __str__(self) -> str:
        return " ".join(self.flags.values())

    def changes(self, guess: "Reading") -> int:
        """In how many answers it differs from the guess."""
        return sum(flag != guess.flags[key] for key, flag in self.flags.items())

    def answers_otherwise(self, guess: "Reading") -> bool:
        """Whether it differs from the guess in a question that has no usual answer."""
        return any(self.flags[key] != guess.flags[key] for key in open_questions(guess.teacher))


def open_questions(teacher: Teacher) -> list[str]:
    return [key for key, how in teacher._stored.guesses.items() if how is Confidence.OPEN]


def has_guessed_units(teacher: Teacher) -> bool:
    return "squash" in teacher._stored.guesses and teacher._last is None


def readings_of(
    teacher: Teacher, up_to: Confidence, activations: tuple[str, ...] = USUAL_ACTIVATIONS
) -> list[Reading]:
    """The guess, and then each other reading that acts differently from those before it.

    Only the guesses with at most that confidence are varied.
    """
    varied = [key for key, how in teacher._stored.guesses.items() if how <= up_to]
    if not varied:
        return [Reading(teacher, {})]
    answers = [list(_answers(teacher, key, activations)) for key in varied]
    probe = probe_inputs(teacher._width)
    probe = torch.cat([probe, 10 * probe, 300 * probe])
    readings, seen = [], list[torch.Tensor]()
    for choice in product(*answers):
        other = teacher
        for key, (_, value) in zip(varied, choice, strict=True):
            other = _with_answer(other, key, value)
        actions = other._outputs(probe)
        if not any(torch.equal(actions, earlier) for earlier in seen):
            seen.append(actions)
            flags = (flag for flag, _ in choice)
            readings.append(Reading(other, dict(zip(varied, flags, strict=True))))
    return readings


def _answers(
    teacher: Teacher, key: str, activations: tuple[str, ...]
) -> Iterator[tuple[str, object]]:
    """Each with its flag. The one that was guessed comes first."""
    stored, limits = teacher._stored, teacher._limits
    if key == "activation" and isinstance(stored.network, Network):
        for name in dict.fromkeys([stored.network.activation, *activations]):
            yield f"--activation {name}", name
    elif key == "squash":
        others = ["rescale", "clip"] + ([] if stored.ends_in_tanh else ["tanh"])
        for name in dict.fromkeys([stored.squash, *(others if limits.bounded else ["clip"])]):
            yield f"--squash {name}", name
    elif key == "action_scale":
        other = stored.other_scale or (limits.high[0] if limits.bounded else 1.0)
        for scale in dict.fromkeys([1.0, other]):
            yield f"--action-scale {scale:g}", scale
    else:
        yield f'--normalize "{teacher._record.get("path")}"', stored.normalizer
        yield "--no-normalize", None


def _with_answer(teacher: Teacher, key: str, value: object) -> Teacher:
    stored = teacher._stored
    if key == "action_scale":
        offset = teacher._last[1] if teacher._last else np.zeros(1)
        return replace(teacher, _last=(np.array([value], float), offset))
    if key == "activation":
        assert isinstance(stored.network, Network)
        key, value = "network", Network(stored.network.steps, str(value))
    change: dict[str, Any] = {"normalizer" if key == "normalize" else key: value}
    return replace(teacher, _stored=replace(stored, **change))


def doing_nothing(teacher: Teacher) -> Teacher:
    """It gives zero, or the nearest limit, or the first choice."""

    def zeros(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(len(x), teacher.actions.size)

    stored = replace(teacher._stored, network=zeros, squash="clip")
    return replace(teacher, _stored=stored, _limits=teacher.actions, _last=None)


def taken_as_read(teacher: Teacher) -> Teacher:
    """With nothing left to check."""
    return replace(teacher, _stored=replace(teacher._stored, guesses={}, saved_returns=None))


def expecting(teacher: Teacher, score: float) -> Teacher:
    saved = SavedReturns(np.array([score]), "--expected-return")
    return replace(teacher, _stored=replace(teacher._stored, saved_returns=saved))
