"""A plant, parsed once. Episodes, kernels and proofs all run this one description."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core import seeds as randomness
from distill.core.errors import DistillError
from distill.core.operations import NUMPY, Operations
from distill.core.spaces import Actions, Interface
from distill.plants.dynamics import Dynamics
from distill.plants.expressions import Node
from distill.plants.formulas import Formula
from distill.plants.intervals import INTERVALS
from distill.plants.ranges import Range, box_of
from distill.plants.requirements import Condition, Requirement, SafeBox, Schedule, is_met
from distill.plants.sensors import Sensors
from distill.plants.stepping import Exact, Jumps, RungeKutta, Stepping

MAX_UNSAFE_COST = 1e15
_MAX_HULL_STEPS = 10_000
_TRIAL_STATES = 64


@dataclass(frozen=True, eq=False)
class Plant:
    """With a `dt`, `dynamics` is the rate of change, and without one it is the next state.

    Its variables are the states, and then what is `held` for a period: the `exogenous` values, and
    the actions that reach it. Observations and sensors read all of those but the actions.
    `interface` is what a law sees, so its states are the sensors, or else the observations.
    """

    interface: Interface
    description: str
    text: str  # of its file
    dynamics: Dynamics  # as written
    initial: np.ndarray  # [2, n], low and high
    safe: SafeBox
    cost: Node
    stated_unsafe_cost: float | None = None
    continuous: bool = False
    stated_substeps: int | None = None
    observations: Formula | None = None  # None where they are the states
    requirements: tuple[Condition, ...] = ()
    path: str | None = None  # of its file, absolute
    parameters: tuple[Range, ...] = ()  # those that have a range
    disturbances: tuple[Range, ...] = ()  # those that have a name
    sensors: Sensors | None = None  # None where a law reads the observations, exactly
    delays: tuple[int, ...] = ()  # of each action, in samples

    @property
    def name(self) -> str:
        return self.interface.name

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.safe.names

    @property
    def states(self) -> int:
        return len(self.state_names)

    @property
    def exogenous(self) -> tuple[Range, ...]:
        return self.parameters + self.disturbances

    @property
    def is_rig(self) -> bool:
        """Whether it has more than the ideal plant that a teacher is usually trained on."""
        return bool(self.exogenous or self.sensors or any(self.delays))

    @property
    def sensed(self) -> Formula | None:
        """What a law reads, but for errors. None where that is the states."""
        return self.sensors.exact if self.sensors else self.observations

    @cached_property
    def may_lack_a_value(self) -> dict[tuple[str, ...], Formula]:
        """The observations and the sensors, under their keys, unless they plainly have one."""
        interface, formulas = self.interface, {}
        if self.observations:
            names = interface.for_teacher.state_names
            formulas[tuple(f"observations.{name}" for name in names)] = self.observations
        if self.sensors and self.sensors.exact.nonlinear:
            formulas[tuple(f"sensors.{name}" for name in interface.state_names)] = (
                self.sensors.exact
            )
        return formulas

    @cached_property
    def linear(self) -> bool:
        """At any one value of its parameters."""
        parameters = range(self.states, self.states + len(self.parameters))
        formulas = self.dynamics, self.observations, self.sensed
        return all(each.is_affine_given(parameters) for each in formulas if each)

    @property
    def timed(self) -> bool:
        """Whether there is more to check than the safe box at each sample."""
        return self.continuous or bool(self.requirements)

    @property
    def constrained(self) -> bool:
        return bool(self.requirements or self.safe.bounded.any())

    @property
    def last_step(self) -> int:
        """The steps that cover every finite time that a requirement names."""
        return last_step(self.requirements)

    @cached_property
    def checks(self) -> tuple[tuple[Requirement, Schedule], ...]:
        """The safe box, which may have no faces, and then each requirement."""
        box = Schedule.of(self.safe.window, self.continuous)._replace(openings=None)
        rest = ((each, Schedule.of(each.window, self.continuous)) for each in self.requirements)
        return (self.safe, box), *rest

    @property
    def steps_to_prove(self) -> int:
        """An episode may end before a window's last action, but a proof must cover that too."""
        ends = (schedule.periods for _, schedule in self.checks if schedule.periods < math.inf)
        return int(max(self.last_step, 1, *ends))

    def check_horizon(self, horizon: int) -> None:
        check_horizon(horizon, self.last_step, "--horizon")

    @property
    def endless(self) -> bool:
        """Whether something must hold for ever."""
        return bool(self.safe.bounded.any() or self.lasting)

    @property
    def lasting(self) -> list[Condition]:
        return [each for each in self.requirements if each.window.last == np.inf]

    def may_rest(self, state: np.ndarray, held: np.ndarray) -> np.ndarray:
        """Whether states [..., n] meet all that must hold for ever."""
        met = [is_met(each.margins(state, held)).all(-1) for each in self.lasting]
        return np.asarray(np.all([self.safe.holds(state), *met], axis=0))

    @property
    def disturbed(self) -> np.ndarray:
        """The indices of the states that have a `disturbance` of their own."""
        return self.dynamics.disturbed

    @cached_property
    def stepping(self) -> Stepping:
        f, dt, stated = self.dynamics, self.interface.dt, self.stated_substeps
        if not (dt and self.continuous):
            return Jumps(f.euler(dt) if dt else f)
        if not f.nonlinear:
            return Exact.of(f, dt, stated)
        if stated:
            return RungeKutta(f, dt, stated, stated)
        trials = trial_points(self.initial, self.exogenous, self.interface.actions)
        return RungeKutta.of(f, dt, *trials, self.state_names)

    @property
    def transition(self) -> Dynamics:
        """From one sample to the next, where a formula says that."""
        assert isinstance(self.stepping, Jumps | Exact)
        return self.stepping.transition

    @cached_property
    def step_size(self) -> int:
        """The operations that a substep and its checks take."""
        f = self.dynamics if isinstance(self.stepping, RungeKutta) else self.transition
        clauses = [node for each in self.requirements for node in each.clauses]
        seen = sum(each.size for each in {self.observations, self.sensed} if each)
        return f.size + seen + f.definitions.size(clauses)

    @property
    def loop_size(self) -> int:
        """The operations that a whole step takes, under a linear law."""
        stages = self.stepping.substeps * (4 if isinstance(self.stepping, RungeKutta) else 1)
        return stages * self.step_size + self.interface.states * self.interface.actions.size

    def values(self, state: Any, held: Any, operations: Operations = NUMPY) -> Any:
        """What the names in its expressions stand for."""
        entries = operations["entries"]
        return self.dynamics.definitions.values([*entries(state), *entries(held)], operations)

    def step_cost(self, state: Any, held: Any, operations: Operations = NUMPY) -> Any:
        """The cost of a step, from the state that it ends in. It may be one constant for all."""
        return self.cost.compute(self.values(state, held, operations), operations)

    @property
    def noise_bound(self) -> np.ndarray:
        """The largest disturbance [len(disturbed)] that its `stepping` is given."""
        return (self.dynamics if self.continuous else self.transition).noise_bound

    def unsafe_cost(self, horizon: int) -> float:
        """The cost of a failure: by default, more than a safe episode can cost."""
        if self.stated_unsafe_cost is not None:
            return self.stated_unsafe_cost
        with np.errstate(all="ignore"):
            low, high = self.step_cost(self._safe_hull(horizon), self._held_box, INTERVALS)
            bound = horizon * (max(high, 0) - min(low, 0)) + 1
        return float(bound) if bound < MAX_UNSAFE_COST else MAX_UNSAFE_COST

    @property
    def _held_box(self) -> np.ndarray:
        """An action that is delayed is zero at first."""
        limits = self.interface.actions.limits
        with_zero = np.stack([limits[0].clip(max=0), limits[1].clip(min=0)])
        return np.hstack([box_of(self.exogenous), with_zero if any(self.delays) else limits])

    def _safe_hull(self, horizon: int) -> np.ndarray:
        """A box [2, n] around every state of an episode that stays safe."""
        actions, safe = self.interface.actions, self.safe.bounds
        stepping = self.stepping
        work = horizon * (4 * stepping.substeps if isinstance(stepping, RungeKutta) else 1)
        if np.isfinite(safe).all() or not actions.bounded or work > _MAX_HULL_STEPS:
            return safe
        box = hull = self.initial
        noise = np.outer([-1, 1], self.noise_bound)
        for _ in range(horizon):
            box = stepping(box, self._held_box, noise, INTERVALS).clip(*safe)
            hull = np.stack([np.minimum(hull[0], box[0]), np.maximum(hull[1], box[1])])
        return hull


def last_step(requirements: Iterable[Condition]) -> int:
    windows = [each.window for each in requirements]
    times = [time for window in windows for time in window[:2] if time < math.inf]
    times += [math.floor(w.last) + 1 for w in windows if w.acting and w.first == w.last]
    return math.ceil(max(times, default=0))


def check_horizon(horizon: int, needed: int, key: str) -> None:
    if horizon < needed:
        raise DistillError(
            f"{key}: {horizon:,} steps is shorter than the {needed:,} that the requirements need. "
            "Raise it, or leave it out."
        )


def trial_points(
    initial: np.ndarray, exogenous: Sequence[Range], actions: Actions
) -> tuple[np.ndarray, np.ndarray]:
    """Starts, and values to hold, from which scales are judged.

    An action lies within its limits, or else within ±1.
    """
    box, seeds = np.hstack([initial, box_of(exogenous)]), np.arange(_TRIAL_STATES)
    unit = randomness.uniform(seeds, randomness.START, 0, box.shape[1] + actions.size)
    given, u = np.split((1.5 * unit).clip(-1, 1), [box.shape[1]], axis=1)  # some on the faces
    x, rest = np.split(box.mean(0) + given * np.ptp(box, axis=0) / 2, [initial.shape[1]], axis=1)
    return x, np.hstack([rest, actions.clip(actions.from_unit(u))])
