"""The closed loop: the one place that wires a plant to a law.

At each sample of the open loop, action = gain · clip(law(y)). A law's memory is more state, which
`begin` sets from the first readings.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.laws.law import Law
from distill.laws.shield import Shield
from distill.loops.open_loop import OpenLoop, Sample
from distill.plants.courses import Course, course_text
from distill.plants.ranges import Range

GAIN = "actuator gain"


@dataclass(frozen=True, eq=False)
class ClosedLoop(OpenLoop):
    """`law` may be a batch. The gain is the last constant, within 1 ± `gain_tolerance`.

    A `shield` changes no step, since nothing is proposed to it here. A verdict covers it too.
    """

    law: Law
    gain_tolerance: float = 0.0
    shield: Shield | None = None

    @property
    def memory(self) -> tuple[str, ...]:
        return super().memory + self.law.memory_names

    @property
    def begins(self) -> bool:
        """Whether `begin` does anything."""
        return bool(self.law.memory_names)

    def begin(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """From a start, the state for the first sample. That must meet the same signals."""
        if not self.begins:
            return state
        join, part = operations["join"], operations["part"]
        memory = self.law.first_memory(self.read(state, signals, operations), operations)
        before = part(state, 0, self.moving - len(self.law.memory_names))
        return join(join(before, memory), part(state, self.moving, self.size))

    def of_open(self, starts: np.ndarray) -> np.ndarray:
        """Its own starts [B, N], from those of its open loop. It has no gain tolerance."""
        k = len(self.law.memory_names)
        return np.insert(starts, [self.moving - k] * k, 0, axis=1)

    @property
    def constants(self) -> tuple[Range, ...]:
        tolerance = self.gain_tolerance
        gain = (Range(GAIN, 1 - tolerance, 1 + tolerance),) if tolerance else ()
        return super().constants + gain

    def seen(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """What the law's weights are on: the readings, and then its memory."""
        readings, count = self.read(state, signals, operations), len(self.law.memory_names)
        if not count:
            return readings
        memory = operations["part"](state, self.moving - count, self.moving)
        return operations["join"](readings, memory)

    def outputs(self, seen: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """The actions, before they are clipped."""
        return self.law.outputs(seen, operations)

    def sample(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Sample:
        seen = self.seen(state, signals, operations)
        return self.apply(state, seen, self.outputs(seen, signals, operations), operations)

    def apply(self, state: Any, seen: Any, outputs: Any, operations: Operations = NUMPY) -> Sample:
        """The sample at which those outputs are chosen, by the law or in its place."""
        law, limits = self.law, self.plant.interface.actions
        if law.memory_names:
            action = law.actions.clip(outputs, operations)
            memory = law.next_memory(seen, action, operations)
            if not np.array_equal(limits.limits, law.actions.limits):
                action = limits.clip(action, operations)
        else:
            action = limits.clip(outputs, operations)
        if self.gain_tolerance:
            gain = operations["entries"](self.split(state, operations)[2])[-1]
            action = operations["scale"](gain, action)
        sent = self.send(state, action, operations)
        if law.memory_names:
            return Sample(sent.inputs, operations["join"](sent.memory, memory))
        return sent

    def step(self, state: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        """One whole period."""
        return self.hold(state, self.sample(state, signals, operations), signals, operations)

    def under(self, law: Law) -> "ClosedLoop":
        return replace(self, law=law)

    def replay_options(self, constants: np.ndarray, signals: Course) -> dict[str, Any]:
        """The keywords with which `evaluate` meets those constants and signals."""
        parameters = self.named(constants)
        courses = {
            keyword: course_text(signals, self.signals, chosen) if len(chosen) else None
            for keyword, chosen in self.signal_groups.items()
        }
        gain = parameters.popitem()[1] if self.gain_tolerance else 1.0
        return {"gain": gain, "parameters": parameters or None, **courses}
