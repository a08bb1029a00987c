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
from distill.laws.controller import Controller, guarded
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import OperatingPoint, observations_by_readings, operating_point
from distill.plants.courses import Course
from distill.plants.plant import Plant, trial_points
from distill.readers.states import parse_states
from distill.sim.environment import Environment, PlantEnvironment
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

    def starts(self, seeds: np.ndarray, given: np.ndarray | None = None) -> np.ndarray | None:
        """Those of the reset seeds, as far as they are not `given`."""
        return given

    def operating_point(self, law: Law) -> OperatingPoint | None:
        return None

    @property
    def observations_by_readings(self) -> np.ndarray | None:
        """How the teacher's observations move [o, n] with what a law reads, if that fixes them."""
        return np.eye(self.interface.states)

    def need_teacher(self) -> Teacher:
        if self.teacher is None:
            raise DistillError(
                f"There is no teacher for {self.source.name}. Give one with --teacher."
            )
        return self.teacher

    def _run(
        self,
        driver: Driver,
        seeds: np.ndarray,
        states: np.ndarray | None,
        perturbations: Perturbations | None,
        record: bool,
    ) -> Episodes:
        return run_episodes(
            self.env,
            driver,
            seeds,
            self.horizon,
            states=states,
            perturbations=perturbations,
            record=record,
        )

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
        return self._run(driver, seeds, states, perturbations, record)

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
        shape = 2, len(seeds), len(law.memory_names)
        used, coming = torch.zeros(shape, dtype=torch.float64, device=self.device)

        def act(now: Moment) -> Tensor:
            seen = now.readings
            if law.memory_names:
                memory = coming[now.episode] if now.step[0] else law.first_memory(seen, operations)
                actions, coming[now.episode] = law.step(seen, memory, operations)
                used[now.episode], seen = memory, torch.cat([seen, memory], 1)
            else:
                actions = law.actions.clip(law.outputs(seen, operations), operations)
            if watch:
                watch(now._replace(frames=seen[:, None]), actions)
            return actions

        driver = Driver(act, memory=lambda now: used[now.episode])
        return self._run(driver, seeds, states, perturbations, record)

    def run_guarded(
        self,
        controller: Controller,
        seeds: np.ndarray,
        states: np.ndarray | None = None,
        perturbations: Perturbations | None = None,
        record: bool = False,
        proposals: Course | None = None,
    ) -> tuple[Episodes, list[np.ndarray]]:
        """The teacher's episodes behind a controller's shield, or those of other `proposals`.

        With them go, for each step, the indices of the episodes in which the shield stepped in.
        """
        teacher = None if proposals else self.need_teacher()
        k = len(controller.memory.names) if controller.memory else 0
        used, coming = np.zeros((2, len(seeds), k))
        stepped_in: list[np.ndarray] = []

        def act(now: Moment) -> Tensor:
            episode, step, readings = now.episode.numpy(), int(now.step[0]), now.readings.numpy()
            if teacher:
                proposed = teachers.outputs(teacher, now.frames, now.step).numpy()
            else:
                assert proposals is not None
                proposed = np.tile(proposals(np.array(step)), (len(episode), 1))
            result = guarded(controller, readings, proposed, coming[episode] if step else None)
            used[episode], coming[episode] = result.memory, result.next_memory
            stepped_in.extend([episode[:0]] * (step + 1 - len(stepped_in)))
            stepped_in[step] = np.append(stepped_in[step], episode[result.stepped_in])
            return now.readings.new_tensor(result.actions)

        driver = Driver(
            act,
            teachers.depth(teacher) if teacher else 1,
            memory=lambda now: now.readings.new_tensor(used[now.episode.numpy()]),
        )
        return self._run(driver, seeds, states, perturbations, record), stepped_in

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
    env: PlantEnvironment

    @property
    def sizes(self) -> Sizes:
        """Rare transients carry most of a fit's error, so it gets thousands, where they fit.

        A rig gets fewer, since its law's own episodes count for more."""
        plant, size = self.source, self.env.loop.size
        width = self.interface.for_teacher.states + self.interface.states * bool(plant.sensors)
        width += size * bool(plant.observations or size > plant.states)
        most = max(_MOST_NUMBERS // (self.horizon * (width + 4)), 1)
        return Sizes(
            fitting=min(512 if plant.is_rig else 2048, most), evaluating=min(1000, most),
            trying=16, plotting=5,
            warm_up=64, validating=1024, per_round=32, per_candidate=16, update_factor=1,
        )  # fmt: skip

    def parse_starts(self, given: Any, state_names: Sequence[str]) -> np.ndarray:
        plant, safe = self.source, self.source.safe
        names = plant.state_names if plant.sensed else state_names
        values = parse_states(given, names, optional=[each.name for each in plant.parameters])
        x, parameters = np.split(values, [plant.states], axis=1)
        if len(outside := x[~safe.holds(x)]):
            warn(f"The state is outside the safe box: it breaks {safe.broken(outside[0])}.")
        return self.env.loop.placed(x, parameters)

    @property
    def plant(self) -> Plant:
        return self.source

    @property
    def initial_widths(self) -> np.ndarray:
        plant = self.source
        if not plant.observations:
            return np.ptp(plant.initial, axis=0)
        trials = np.hstack(trial_points(plant.initial, plant.exogenous, plant.interface.actions))
        return np.ptp(plant.observations.compute(trials[:, : -self.interface.actions.size]), axis=0)

    @property
    def rests_at_origin(self) -> bool:
        plant, loop = self.source, self.env.loop
        states = loop.initial * (np.arange(loop.size) >= loop.moving)  # at both ends of the ranges
        x, calm = loop.split(states)[0], loop.calm(states)
        held = loop.held(states, np.zeros((2, self.interface.actions.size)), calm)
        with np.errstate(all="ignore"):
            free = not np.any(plant.step_cost(x, held))
            moves = plant.dynamics(x, held).any() or loop.observe(states, calm).any()
            met = all(each.margins(x, held).min() >= 0 for each in plant.requirements)
            return bool(free and met and plant.safe.holds(x).all() and not moves)

    def starts(self, seeds: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
        return self.env.loop.starts(seeds, given)

    @property
    def observations_by_readings(self) -> np.ndarray | None:
        if not self.source.sensors or self.source.sensors.of_the_observations:
            return super().observations_by_readings
        return observations_by_readings(self.env.loop)

    def operating_point(self, law: Law) -> OperatingPoint:
        return operating_point(ClosedLoop(self.source, law.numpy()))
