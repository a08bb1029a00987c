"""A plant, parsed once. Episodes, kernels and proofs all run this one description."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core import seeds as randomness
from distill.core.errors import DistillError
from distill.core.operations import NUMPY, Operations
from distill.core.spaces import Interface
from distill.plants.dynamics import Dynamics
from distill.plants.expressions import Node
from distill.plants.formulas import Formula
from distill.plants.intervals import INTERVALS
from distill.plants.requirements import Condition, Requirement, SafeBox, Schedule, is_met
from distill.plants.stepping import Exact, Jumps, RungeKutta, Stepping

MAX_UNSAFE_COST = 1e15
_MAX_HULL_STEPS = 10_000
_TRIAL_STATES = 64


@dataclass(frozen=True, eq=False)
class Plant:
    """With a `dt`, `dynamics` is the rate of change, and without one it is the next state.

    `interface` is what a controller sees, so its states are the plant's observations.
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
    def linear(self) -> bool:
        return not (self.dynamics.nonlinear or (self.observations and self.observations.nonlinear))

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

    def may_rest(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Whether states [..., n] meet all that must hold for ever."""
        met = [is_met(each.margins(state, action)).all(-1) for each in self.lasting]
        return np.asarray(np.all([self.safe.holds(state), *met], axis=0))

    @property
    def disturbed(self) -> np.ndarray:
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
        return RungeKutta.of(f, dt, *trial_points(self.initial, self.interface), self.state_names)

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
        seen = self.observations.size if self.observations else 0
        return f.size + seen + f.definitions.size(clauses)

    @property
    def loop_size(self) -> int:
        """The operations that a whole step takes, under a linear law."""
        stages = self.stepping.substeps * (4 if isinstance(self.stepping, RungeKutta) else 1)
        return stages * self.step_size + self.interface.states * self.interface.actions.size

    def observe(self, state: Any, operations: Operations = NUMPY) -> Any:
        return self.observations.compute(state, operations) if self.observations else state

    def values(self, state: Any, action: Any, operations: Operations = NUMPY) -> Any:
        """What the names in its expressions stand for."""
        entries = operations["entries"]
        return self.dynamics.definitions.values([*entries(state), *entries(action)], operations)

    def step_cost(self, state: Any, action: Any, operations: Operations = NUMPY) -> Any:
        """The cost of a step, from the state that it ends in. It may be one constant for all."""
        return self.cost.compute(self.values(state, action, operations), operations)

    def starts(self, seeds: np.ndarray) -> np.ndarray:
        """The starting state [B, n] of each reset seed."""
        return self.within_initial(randomness.uniform(seeds, randomness.START, 0, self.states))

    def within_initial(self, unit: np.ndarray) -> np.ndarray:
        """Map [-1, 1] onto the initial box, with its faces hit exactly."""
        low, high = self.initial
        return np.clip(low * (1 - unit) / 2 + high * (1 + unit) / 2, low, high)

    def corners(self, most: int, rng: np.random.Generator) -> np.ndarray:
        """Every corner of the initial box, or `most` random ones where it has more."""
        low, high = self.initial
        if 2 ** int((low < high).sum()) > most:
            return self.within_initial(rng.choice([-1.0, 1.0], (most, len(low))))
        return np.array(list(itertools.product(*map(np.unique, self.initial.T))))

    def noise(self, seeds: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """The disturbance [*steps.shape, B, len(disturbed)] that each reset seed meets."""
        unit = randomness.uniform(seeds, randomness.DISTURBANCE, steps, len(self.disturbed))
        return unit * self.noise_bound

    @property
    def noise_bound(self) -> np.ndarray:
        """The largest `noise` [len(disturbed)] that its `stepping` is given."""
        return (self.dynamics if self.continuous else self.transition).noise_bound

    def unsafe_cost(self, horizon: int) -> float:
        """The cost of a failure: by default, more than a safe episode can cost."""
        if self.stated_unsafe_cost is not None:
            return self.stated_unsafe_cost
        with np.errstate(all="ignore"):
            limits = self.interface.actions.limits
            low, high = self.step_cost(self._safe_hull(horizon), limits, INTERVALS)
            bound = horizon * (max(high, 0) - min(low, 0)) + 1
        return float(bound) if bound < MAX_UNSAFE_COST else MAX_UNSAFE_COST

    def _safe_hull(self, horizon: int) -> np.ndarray:
        """A box [2, n] around every state of an episode that stays safe."""
        actions, safe = self.interface.actions, self.safe.bounds
        work = horizon * (4 * self.stepping.substeps if self.continuous and not self.linear else 1)
        if np.isfinite(safe).all() or not actions.bounded or work > _MAX_HULL_STEPS:
            return safe
        box = hull = self.initial
        noise = np.outer([-1, 1], self.noise_bound)
        for _ in range(horizon):
            box = self.stepping(box, actions.limits, noise, INTERVALS).clip(*safe)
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


def trial_points(initial: np.ndarray, interface: Interface) -> tuple[np.ndarray, np.ndarray]:
    """Starts, and actions within the limits or else within ±1, from which scales are judged."""
    actions, seeds = interface.actions, np.arange(_TRIAL_STATES)
    unit = randomness.uniform(seeds, randomness.START, 0, initial.shape[1] + actions.size)
    x, u = np.split((1.5 * unit).clip(-1, 1), [initial.shape[1]], axis=1)  # some on the faces
    return initial.mean(0) + x * np.ptp(initial, axis=0) / 2, actions.clip(actions.from_unit(u))
