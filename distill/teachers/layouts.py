"""A checkpoint with the settings of its run, and how a training library runs its actor."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.spaces import Actions
from distill.teachers.checkpoints import Leaves
from distill.teachers.network import Step, clamp, find_activation
from distill.teachers.surroundings import read_settings
from distill.teachers.teacher import Confidence, Guesses, Normalizer

TANH = Step("tanh")


def usual(*keys: str) -> Guesses:
    return dict.fromkeys(keys, Confidence.USUAL)


def open_to_question(*keys: str) -> Guesses:
    return dict.fromkeys(keys, Confidence.OPEN)


@dataclass(frozen=True)
class Settings:
    """Of a training run. A pattern matches the end of a dotted key."""

    leaves: Leaves = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.leaves)

    def all(self, pattern: str) -> Iterator[Any]:
        found = (v for key, v in self.leaves.items() if re.fullmatch(rf"(.*\.)?({pattern})", key))
        empty = ("None", "none", "", "[]", "{}")
        return (value for value in found if str(value) not in empty)

    def get(self, pattern: str, default: Any = None) -> Any:
        return next(self.all(pattern), default)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    leaves: Leaves
    keys_as_saved: list[str]  # with the prefixes of torch's wrappers
    stored: Settings  # those that the file itself holds

    def before(self, pattern: str) -> str | None:
        """What precedes `pattern` in the first key that ends with it."""
        matches = (re.fullmatch(rf"((?:.*\.)?)(?:{pattern})", key) for key in self.leaves)
        return next((match[1] for match in matches if match), None)

    def has(self, pattern: str) -> bool:
        return self.before(pattern) is not None

    def numbers(self, key: str) -> np.ndarray:
        return np.asarray(self.leaves[key], float)

    def beside(self, name: str, levels: int = 1) -> Settings:
        """The nearest file of that name, in its folder or up to so many above it."""
        folders = self.path.resolve().parents[: levels + 1]
        return Settings(read_settings([folder / name for folder in folders]))


@dataclass(frozen=True)
class Layout:
    """The actor is the chain of linear layers under `root`, less the keys that match `ignored`.

    Its output goes through the steps of the `ending`, and then through `squash` to the `actions`.
    """

    library: str
    activation: str
    squash: str
    guesses: Guesses
    root: str = ""
    ignored: str = "$^"
    ending: tuple[Step, ...] = ()
    normalizer: Normalizer | None = None
    lacks: str | None = None  # why it needs statistics that the file does not hold
    input_bound: float = np.inf  # to which observations are clipped, before they are normalised
    actions: Actions | None = None
    means_first: bool = False  # the last layer may give the deviations too, after the means
    fault: str | None = None  # why this library's way of running it cannot be followed

    def with_activation(self, settings: Settings, pattern: str) -> "Layout":
        """As the settings name it, once or for each layer."""
        given = [v if isinstance(v, list | tuple) else [v] for v in settings.all(pattern)]
        names = list(dict.fromkeys(str(name) for each in given for name in each))
        if not names:
            return self
        if len(names) > 1:
            return replace(self, fault=f"its settings put {', '.join(names)} between layers.")
        if activation := find_activation(names[0].rpartition(".")[2].strip("'>()")):  # or a class
            return replace(self, activation=activation).knowing("activation")
        return replace(self, guesses=self.guesses | open_to_question("activation"))

    def ending_in(self, *steps: Step) -> "Layout":
        return replace(self, ending=self.ending + steps)

    def ending_in_function(self, name: Any) -> "Layout":
        """The activation of that name, if there is a name."""
        if name is None:
            return self
        if operation := find_activation(str(name)):
            return self.ending_in(Step(operation))
        return replace(self, fault=f"its settings put {name} after the last layer.")

    def clipped_to(self, bound: Any) -> "Layout":
        return self if bound is None else self.ending_in(clamp(-float(bound), float(bound)))

    def knowing(self, *keys: str) -> "Layout":
        return replace(self, guesses={k: v for k, v in self.guesses.items() if k not in keys})


def span(middle: np.ndarray, half_range: np.ndarray) -> Actions:
    return Actions.box(middle - half_range, middle + half_range)
