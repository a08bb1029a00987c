"""A plant on its bench, with the loop not yet closed: all that lies between it and a policy.

It is a sampled-data system. Its state z is the plant's states x, the memory m of whatever lies
between the sensors and the plant, and the constants p that are known only within a range. With
signals s that stay within their ranges, one period is

    y     = read(x, p, s)           at the sample
    u, m' = send(m, action)
    x'    = the plant from x, with p and the inputs u held, and disturbed by s
    p'    = p

Kernels, proofs and searches see only this. They do not know what a constant or a signal stands for.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distill.core import seeds as randomness
from distill.core.operations import NUMPY, Operations
from distill.plants.plant import Plant
from distill.plants.ranges import Range, box_of, within


class Sample(NamedTuple):
    inputs: Any  # [m], which the plant gets until the next sample
    memory: Any  # for the next sample


@dataclass(frozen=True, eq=False)
class OpenLoop:
    """Methods that take `operations` work over any table of them.

    Signals are given as shares of their range, from −1 to 1.
    """

    plant: Plant

    # What is uncertain, and where it enters.

    @property
    def memory(self) -> tuple[str, ...]:
        """The names of its entries, which start at zero: the actions on their way."""
        plant = self.plant
        delays = zip(plant.interface.action_names, plant.delays, strict=True)
        return tuple(f"{name} due in {due}" for name, delay in delays for due in range(delay))

    @property
    def constants(self) -> tuple[Range, ...]:
        """The plant's parameters come first."""
        return self.plant.parameters

    @cached_property
    def signals(self) -> tuple[Range, ...]:
        """The states' own disturbances, the named ones, and the noise of each inexact sensor.

        A sensor that only rounds has a range with no width. Its share stands for that rounding.
        """
        plant, sensors = self.plant, self.plant.sensors
        names = [f"disturbance of {plant.state_names[index]}" for index in plant.disturbed]
        bounds = plant.dynamics.noise_bound
        signals = [*map(Range, names, (-bounds).tolist(), bounds.tolist()), *plant.disturbances]
        if sensors:
            names = [f"noise of {plant.interface.state_names[i]}" for i in sensors.inexact]
            bounds = sensors.noise[sensors.inexact]
            signals += map(Range, names, (-bounds).tolist(), bounds.tolist())
        return tuple(signals)

    @property
    def disturbances(self) -> int:
        """How many of the signals act on the plant."""
        return len(self.plant.disturbed) + len(self.plant.disturbances)

    @property
    def signal_groups(self) -> dict[str, np.ndarray]:
        """The indices of the signals that each keyword of `evaluate` sets."""
        wide = np.flatnonzero([low < high for _, low, high in self.signals])
        pushes = wide < self.disturbances
        return {"disturbance": wide[pushes], "sensor_error": wide[~pushes]}

    def observe(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """What a teacher sees."""
        if (observations := self.plant.observations) is None:
            return operations["part"](state, 0, self.plant.states)
        return observations.compute(self._visible(state, signals, operations), operations)

    def read(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """What a law sees."""
        if (sensors := self.plant.sensors) is None:
            return self.observe(state, signals, operations)
        first = self.disturbances
        shares = operations["part"](signals, first, first + len(sensors.inexact))
        return sensors.read(self._visible(state, signals, operations), shares, operations)

    def send(self, state: Any, action: Any, operations: Operations = NUMPY) -> Sample:
        """Put an action [m] on its way to the plant."""
        n, (m, line) = self.plant.states, self._delay_line
        memory = operations["part"](state, n, n + sum(self.plant.delays))
        if not any(self.plant.delays):
            return Sample(action, memory)
        moved = operations["affine"](*line, operations["join"](memory, action))
        return Sample(operations["part"](moved, 0, m), operations["part"](moved, m, len(line[1])))

    def held(self, state: Any, inputs: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """All that the plant's expressions read beside its states."""
        if not self.plant.exogenous:
            return inputs
        return operations["join"](self._exogenous(state, signals, operations), inputs)

    def disturbance(self, signals: Any, operations: Operations = NUMPY) -> Any:
        """That of the states, as the plant's `stepping` takes it; or None where they have none."""
        if not len(self.plant.disturbed):
            return None
        return operations["affine"](*self._to_disturbance, signals)

    def _visible(self, state: Any, signals: Any, operations: Operations) -> Any:
        x = operations["part"](state, 0, self.plant.states)
        if not self.plant.exogenous:
            return x
        return operations["join"](x, self._exogenous(state, signals, operations))

    def _exogenous(self, state: Any, signals: Any, operations: Operations) -> Any:
        plant = self.plant
        values = operations["part"](state, self.moving, self.moving + len(plant.parameters))
        if not plant.disturbances:
            return values
        to_weights, to_values = self._to_named
        weights = operations["affine"](*to_weights, signals)
        return operations["join"](values, operations["affine"](*to_values, weights))

    @cached_property
    def _delay_line(self) -> tuple[int, tuple[np.ndarray, np.ndarray]]:
        """m, and the map from [memory; action] to [inputs; memory']."""
        delays, waiting = self.plant.delays, sum(self.plant.delays)
        ends = np.cumsum(delays)
        queues = [
            [*range(end - delay, end), waiting + index]
            for index, (delay, end) in enumerate(zip(delays, ends, strict=True))
        ]
        order = [queue[0] for queue in queues] + [at for queue in queues for at in queue[1:]]
        return len(delays), (np.eye(len(order))[order], np.zeros(len(order)))

    @cached_property
    def _to_disturbance(self) -> tuple[np.ndarray, np.ndarray]:
        bounds = self.plant.noise_bound
        return bounds[:, None] * np.eye(len(bounds), len(self.signals)), np.zeros(len(bounds))

    @cached_property
    def _to_named(self) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        """From shares to the weights of each range's two ends, and from those to its value.

        One map from the middle would miss the ends by its rounding.
        """
        (low, high), count = box_of(self.plant.disturbances), len(self.plant.disturbances)
        half = np.eye(count, len(self.signals), len(self.plant.disturbed)) / 2
        to_weights = np.vstack([-half, half]), np.full(2 * count, 0.5)
        return to_weights, (np.hstack([np.diag(low), np.diag(high)]), np.zeros(count))

    # What follows from that.

    @cached_property
    def initial(self) -> np.ndarray:
        """The box [2, N] that the state starts in."""
        memory = np.zeros((2, len(self.memory)))
        return np.hstack([self.plant.initial, memory, box_of(self.constants)])

    @property
    def size(self) -> int:
        """N, the length of the state."""
        return int(self.initial.shape[1])

    @cached_property
    def moving(self) -> int:
        """How many entries of the state come before the constants."""
        return self.plant.states + len(self.memory)

    def split(self, state: Any, operations: Operations = NUMPY) -> tuple[Any, Any, Any]:
        """The plant's states, the memory and the constants."""
        part, n = operations["part"], self.plant.states
        return part(state, 0, n), part(state, n, self.moving), part(state, self.moving, self.size)

    def with_parts(self, state: Any, x: Any, memory: Any, operations: Operations = NUMPY) -> Any:
        """The state with those in place of its own, and the same constants."""
        if self.size == self.plant.states:
            return x
        join, constants = operations["join"], operations["part"](state, self.moving, self.size)
        return join(join(x, memory), constants)

    def equations(self, x: Any, held: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """The rate of change of x where the plant is continuous, and else the next x."""
        plant = self.plant
        f = plant.dynamics if plant.continuous else plant.transition
        return f(x, held, self.disturbance(signals, operations), operations)

    def hold(self, state: Any, sample: Sample, signals: Any, operations: Operations = NUMPY) -> Any:
        """The state at the next sample, by the plant's usual substeps."""
        x = operations["part"](state, 0, self.plant.states)
        held = self.held(state, sample.inputs, signals, operations)
        x = self.plant.stepping(x, held, self.disturbance(signals, operations), operations)
        return self.with_parts(state, x, sample.memory, operations)

    def must_be_finite(self, state: Any, signals: Any, operations: Operations = NUMPY) -> list[Any]:
        """Vectors beside the states, whose entries end an episode by having no value."""
        visible, formulas = self._visible(state, signals, operations), self.plant.may_lack_a_value
        return [formula.compute(visible, operations) for formula in formulas.values()]

    @np.errstate(all="ignore")
    def lacking_a_value(self, state: np.ndarray) -> list[str]:
        """The keys of those that have none at a state [N]."""
        vectors = self.must_be_finite(state, self.calm(state))
        named = zip(self.plant.may_lack_a_value, vectors, strict=True)
        return [keys[i] for keys, values in named for i in np.flatnonzero(~np.isfinite(values))]

    def may_rest(self, state: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Whether states [..., N] meet all that must hold for ever, under calm signals."""
        inputs = np.broadcast_to(inputs, (*state.shape[:-1], inputs.shape[-1]))
        held = self.held(state, inputs, self.calm(state))
        return self.plant.may_rest(state[..., : self.plant.states], held)

    def calm(self, state: np.ndarray) -> np.ndarray:
        """Signals [..., d] at the middle of their ranges, for states [..., N]."""
        return np.zeros((*state.shape[:-1], len(self.signals)))

    def within_initial(self, unit: np.ndarray) -> np.ndarray:
        return within(self.initial, unit)

    def named(self, constants: np.ndarray) -> dict[str, float]:
        """Their values [c], by name."""
        return dict(zip((each.name for each in self.constants), constants.tolist(), strict=True))

    # What follows from a reset seed.

    def placed(self, x: np.ndarray, constants: np.ndarray | float = np.nan) -> np.ndarray:
        """States [B, N] that have those parts, for `starts` to complete."""
        states = np.full((len(x), self.size), np.nan)
        states[:, : self.plant.states], states[:, self.moving :] = x, constants
        return states

    def starts(self, seeds: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
        """The state [B, N] of each. Entries that are `given` [B, N], and not NaN, are kept."""
        drawn = [
            randomness.uniform(seeds, randomness.START, 0, self.moving),
            randomness.uniform(seeds, randomness.PARAMETER, 0, self.size - self.moving),
        ]
        states = self.within_initial(np.hstack(drawn))
        return states if given is None else np.where(np.isnan(given), states, given)

    def drawn(self, seeds: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """The signals [*steps.shape, B, d] that each meets."""
        return randomness.uniform(seeds, randomness.SIGNAL, steps, len(self.signals))
