"""An environment and a teacher together, with all that differs between a plant and Gymnasium."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, warn
from distill.core.spaces import Interface
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import OperatingPoint, operating_point
from distill.plants.plant import Plant, trial_points
from distill.readers.states import parse_states
from distill.sim.environment import Environment
from distill.sim.episodes import Driver, Episodes, Moment, Perturbations, frames_of, run_episodes
from distill.sim.gym.driving import simulator_state_names
from distill.sim.gym.environment import GymEnvironment
from distill.sim.gym.source import GymSource
from distill.sim.tensors import torch_operations
from distill.task.sources import Source
from distill.teachers import teacher as teachers
from distill.teachers.teacher import Teacher

_MOST_NUMBERS = 30_000_000  # in the recorded episodes of one default run


class Sizes(NamedTuple):
    """How many episodes each job takes by default. A plant's are far cheaper."""

    fitting: int
    evaluating: int
    trying: int  # of each other reading of a teacher
    plotting: int  # beside the worst one
    warm_up: int  # the rest are for training
    validating: int
    per_round: int  # of DDPG
    per_candidate: int  # of NES
    update_factor: int  # times DDPG's `updates_per_episode`


@dataclass(frozen=True)
class Task(ABC):
    """Use it in a `with` block, which stops its workers at the end."""

    source: Source
    env: Environment
    teacher: Teacher | None = None
    horizon: int = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.env.close()

    @property
    def interface(self) -> Interface:
        return self.env.interface

    @property
    def device(self) -> torch.device:
        return self.env.device

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def parse_starts(self, given: Any, state_names: Sequence[str]) -> np.ndarray:
        """States [B, ·] for `Environment.reset`. `state_names` name the observations."""

    # What only a model can tell. These are the answers without one.

    @property
    def plant(self) -> Plant | None:
        """Where there is one, an episode terminates only by leaving its safe box."""
        return None

    @property
    def initial_widths(self) -> np.ndarray:
        """Of the first observations."""
        return np.zeros(self.interface.states)

    @property
    def rests_at_origin(self) -> bool:
        """Whether doing nothing at the origin is safe, stays there, and costs nothing."""
        return False

    def starts(self, seeds: np.ndarray) -> np.ndarray | None:
        return None

    def operating_point(self, law: Law) -> OperatingPoint | None:
        return None

    def need_teacher(self) -> Teacher:
        if self.teacher is None:
            raise DistillError(
                f"There is no teacher for {self.source.name}. Give one with --teacher."
            )
        return self.teacher

    def run_teacher(
        self,
        seeds: np.ndarray,
        states: np.ndarray | None = None,
        perturbations: Perturbations | None = None,
        record: bool = True,
    ) -> Episodes:
        teacher = self.need_teacher()
        driver = Driver(
            lambda now: teachers.outputs(teacher, now.frames, now.step),
            teachers.depth(teacher),
        )
        return run_episodes(
            self.env,
            driver,
            seeds,
            self.horizon,
            states=states,
            perturbations=perturbations,
            record=record,
        )

    def run_student(
        self,
        law: Law,
        seeds: np.ndarray,
        states: np.ndarray | None = None,
        perturbations: Perturbations | None = None,
        record: bool = False,
        watch: Callable[[Moment, Tensor], None] | None = None,
    ) -> Episodes:
        operations = torch_operations(self.device)

        def act(now: Moment) -> Tensor:
            actions = law.actions.clip(law.outputs(now.frames[:, -1], operations), operations)
            if watch:
                watch(now, actions)
            return actions

        driver = Driver(act)
        return run_episodes(
            self.env,
            driver,
            seeds,
            self.horizon,
            states=states,
            perturbations=perturbations,
            record=record,
        )

    def label(self, states: Tensor, step: Tensor) -> Tensor:
        """The teacher's outputs [N, m] along episodes that stand in order of time."""
        teacher = self.need_teacher()
        return teachers.outputs(teacher, frames_of(states, teachers.depth(teacher)), step)


@dataclass(frozen=True)
class GymTask(Task):
    source: GymSource
    env: GymEnvironment
    workers: int | None = None

    @property
    def sizes(self) -> Sizes:
        return Sizes(
            fitting=48, evaluating=20, trying=3, plotting=0,
            warm_up=8, validating=10, per_round=4, per_candidate=1, update_factor=8,
        )  # fmt: skip

    def parse_starts(self, given: Any, state_names: Sequence[str]) -> np.ndarray:
        own = simulator_state_names(self.env.sample, self.interface)
        names = state_names if own == self.interface.state_names else own
        return parse_states(given, names, self.interface.renamed(names).titles)


@dataclass(frozen=True)
class PlantTask(Task):
    source: Plant

    @property
    def sizes(self) -> Sizes:
        """Rare transients carry most of a fit's error, so it gets thousands, where they fit."""
        width = self.interface.states + self.source.states * bool(self.source.observations)
        most = max(_MOST_NUMBERS // (self.horizon * (width + 4)), 1)
        return Sizes(
            fitting=min(2048, most), evaluating=min(1000, most), trying=16, plotting=5,
            warm_up=64, validating=1024, per_round=32, per_candidate=16, update_factor=1,
        )  # fmt: skip

    def parse_starts(self, given: Any, state_names: Sequence[str]) -> np.ndarray:
        plant, safe = self.source, self.source.safe
        states = parse_states(given, plant.state_names if plant.observations else state_names)
        if len(outside := states[~safe.holds(states)]):
            warn(f"The state is outside the safe box: it breaks {safe.broken(outside[0])}.")
        return states

    @property
    def plant(self) -> Plant:
        return self.source

    @property
    def initial_widths(self) -> np.ndarray:
        plant = self.source
        if not plant.observations:
            return np.ptp(plant.initial, axis=0)
        return np.ptp(plant.observe(trial_points(plant.initial, plant.interface)[0]), axis=0)

    @property
    def rests_at_origin(self) -> bool:
        plant = self.source
        state, action = np.zeros(plant.states), np.zeros(self.interface.actions.size)
        with np.errstate(all="ignore"):
            free = plant.step_cost(state, action) == 0
            moves = plant.dynamics(state, action).any() or plant.observe(state).any()
            met = all(each.margins(state, action).min() >= 0 for each in plant.requirements)
            return bool(free and met and plant.safe.holds(state) and not moves)

    def starts(self, seeds: np.ndarray) -> np.ndarray:
        return self.source.starts(seeds)

    def operating_point(self, law: Law) -> OperatingPoint:
        return operating_point(ClosedLoop(self.source, law.numpy()))
