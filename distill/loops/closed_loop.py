"""The closed loop: the one place that wires a plant to a law.

It is a sampled-data system. Its state z is the plant's states x, the memory m of whatever lies
between the sensors and the plant, and the constants p that are known only within a range. With
signals s that stay within their ranges, one period is

    u, m' = sample(x, m, p, s)      at the sample
    x'    = the plant from x, with the inputs u held and disturbed by s
    p'    = p

Kernels, proofs and searches see only this. They do not know what a constant or a signal stands for.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.laws.law import Law
from distill.plants.courses import Course, disturbance_text
from distill.plants.plant import Plant

GAIN = "actuator gain"


class Range(NamedTuple):
    name: str
    low: float
    high: float


class Sample(NamedTuple):
    inputs: Any  # [m], which the plant gets until the next sample
    memory: Any  # for the next sample


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    """`law` may be a batch. The clipped action is multiplied by a gain in 1 ± `gain_tolerance`.

    Every method works over any table of operations. Signals are given as shares of their range,
    from −1 to 1.
    """

    plant: Plant
    law: Law
    gain_tolerance: float = 0.0

    # What is uncertain, and where it enters.

    @property
    def memory(self) -> tuple[str, ...]:
        """The names of its entries, which start at zero."""
        return ()

    @property
    def constants(self) -> tuple[Range, ...]:
        tolerance = self.gain_tolerance
        return (Range(GAIN, 1 - tolerance, 1 + tolerance),) if tolerance else ()

    @property
    def signals(self) -> tuple[Range, ...]:
        """The plant's disturbances come first."""
        names = (self.plant.state_names[index] for index in self.plant.disturbed)
        bounds = self.plant.dynamics.noise_bound.tolist()
        return tuple(
            Range(f"disturbance of {name}", -bound, bound)
            for name, bound in zip(names, bounds, strict=True)
        )

    def sample(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Sample:
        x, memory, constants = self.split(state, operations)
        outputs = self.law.outputs(self.plant.observe(x, operations), operations)
        action = self.plant.interface.actions.clip(outputs, operations)
        if self.gain_tolerance:
            action = operations["scale"](operations["entries"](constants)[0], action)
        return Sample(action, memory)

    def replay_options(self, constants: np.ndarray, signals: Course) -> dict[str, Any]:
        """The keywords with which `evaluate` meets those constants and signals."""
        return {
            "gain": constants[0].item() if self.gain_tolerance else 1.0,
            "disturbance": disturbance_text(signals, self.plant) if self.signals else None,
        }

    # What follows from that.

    def under(self, law: Law) -> "ClosedLoop":
        return replace(self, law=law)

    @cached_property
    def initial(self) -> np.ndarray:
        """The box [2, N] that the state starts in."""
        ranges = np.array([each[1:] for each in self.constants]).reshape(-1, 2).T
        return np.hstack([self.plant.initial, np.zeros((2, len(self.memory))), ranges])

    @property
    def size(self) -> int:
        """N, the length of the state."""
        return int(self.initial.shape[1])

    @property
    def moving(self) -> int:
        """How many entries of the state come before the constants."""
        return self.plant.states + len(self.memory)

    def split(self, state: Any, operations: Operations = NUMPY) -> tuple[Any, Any, Any]:
        """The plant's states, the memory and the constants."""
        part, n = operations["part"], self.plant.states
        return part(state, 0, n), part(state, n, self.moving), part(state, self.moving, self.size)

    def with_parts(self, state: Any, x: Any, memory: Any, operations: Operations = NUMPY) -> Any:
        """The state with those in place of its own, and the same constants."""
        join, constants = operations["join"], operations["part"](state, self.moving, self.size)
        return join(join(x, memory), constants)

    @cached_property
    def _disturbance_map(self) -> tuple[np.ndarray, np.ndarray]:
        bounds = self.plant.noise_bound
        return bounds[:, None] * np.eye(len(bounds), len(self.signals)), np.zeros(len(bounds))

    def disturbance(self, signals: Any, operations: Operations = NUMPY) -> Any:
        """What the plant's `stepping` takes, or None where it has none."""
        if not len(self.plant.disturbed):
            return None
        return operations["affine"](*self._disturbance_map, signals)

    def equations(self, x: Any, inputs: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """The rate of change of x where the plant is continuous, and else the next x."""
        plant = self.plant
        f = plant.dynamics if plant.continuous else plant.transition
        return f(x, inputs, self.disturbance(signals, operations), operations)

    def hold(self, state: Any, sample: Sample, signals: Any, operations: Operations = NUMPY) -> Any:
        """The state at the next sample, by the plant's usual substeps."""
        x = operations["part"](state, 0, self.plant.states)
        x = self.plant.stepping(x, sample.inputs, self.disturbance(signals, operations), operations)
        return self.with_parts(state, x, sample.memory, operations)

    def step(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """One whole period."""
        return self.hold(state, self.sample(state, signals, operations), signals, operations)

    def calm(self, state: np.ndarray) -> np.ndarray:
        """Signals [..., d] at the middle of their ranges, for states [..., N]."""
        return np.zeros((*state.shape[:-1], len(self.signals)))

    def within_initial(self, unit: np.ndarray) -> np.ndarray:
        """Map [-1, 1] onto the initial box, with its faces hit exactly."""
        low, high = self.initial
        return np.clip(low * (1 - unit) / 2 + high * (1 + unit) / 2, low, high)
