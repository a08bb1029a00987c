"""A plant's closed loop as the straight-line code that every kernel is built around."""

from dataclasses import dataclass

import numpy as np

from distill.core.spaces import numbered
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.emitter import Dialect, Emitter


@dataclass(frozen=True)
class ClosedLoop:
    """The code reads `states`, the law's `parameters`, `gain`, and each step's `noise`.

    It leaves its results in the variables that `results` names.
    """

    states: list[str]
    parameters: list[str]
    noise: list[str]
    constants: dict[str, float]
    before: list[str]
    step: list[str]

    def results(self, finals: bool) -> list[str]:
        return ["cost", "margin", "length", *(self.states if finals else [])]


def closed_loop(plant: Plant, dialect: Dialect, dtype: str) -> ClosedLoop:
    emit, interface = Emitter(dialect, dtype), plant.interface
    operations, largest = emit.operations(), emit.largest
    law = Law.zero(interface.states, interface.actions)
    law = law.map(lambda zeros: np.array(numbered("w", len(zeros)), object))
    state = list(numbered("x", interface.states))
    outputs = list(numbered("v", interface.actions.size))
    noise = list(numbered("d", len(plant.disturbed)))

    start = {"cost": emit.const(0), "length": emit.const(0), "margin": emit.const(largest)}
    before = emit.block(dict(zip(outputs, law.outputs(state, operations), strict=True)) | start)

    after, action = plant.step(state, outputs, "gain", noise, operations)
    cost, wanted = plant.step_cost(after, action, operations), law.outputs(after, operations)
    margin = plant.safe.margin(after, operations)
    # 0 · inf is NaN, so the first output stops being finite as soon as any state does.
    margin = emit("if_ge", largest, emit("abs", wanted[0]), margin, -largest)
    results = {
        "cost": emit("if_ge", "margin", 0, emit("add", "cost", cost), "cost"),
        "length": emit("if_ge", "margin", 0, emit("add", "length", 1), "length"),
        "margin": emit("lesser", "margin", margin),
    }
    step = emit.block(dict(zip(state + outputs, after + wanted, strict=True)) | results)
    constants = {name: float(np.clip(k, -largest, largest)) for k, name in emit.constants.items()}
    return ClosedLoop(state, law.parameters.tolist(), noise, constants, before, step)


def indent(lines: list[str], levels: int) -> str:
    return "\n".join("    " * levels + line for line in lines)
