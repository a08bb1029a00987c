"""A plant's closed loop as the straight-line code that every kernel is built around."""

from dataclasses import dataclass

import numpy as np

from distill.core.spaces import numbered
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.closed_loop import ClosedLoop, Figures
from distill.sim.kernels.emitter import Dialect, Emitter


@dataclass(frozen=True)
class Code:
    """It reads `states`, the law's `parameters`, `gain`, and each step's `noise`.

    It leaves its results in the variables that `results` names.
    """

    states: list[str]
    parameters: list[str]
    noise: list[str]
    constants: dict[str, float]
    before: list[str]
    step: list[str]
    figures: list[str]

    def results(self, finals: bool) -> list[str]:
        return [*self.figures, *(self.states if finals else [])]


def closed_loop(plant: Plant, dialect: Dialect, dtype: str, regions: int = 1) -> Code:
    emit, interface = Emitter(dialect, dtype), plant.interface
    law = Law.zero(interface.states, interface.actions, regions)
    law = law.map(lambda zeros: np.array(numbered("w", len(zeros)), object))
    state, noise = list(numbered("x", plant.states)), list(numbered("d", len(plant.disturbed)))
    loop = ClosedLoop(plant, law, "gain", emit.operations(), emit.largest)

    first_outputs, first = loop.start(state)
    outputs = list(numbered("v", len(first_outputs)))
    figures = Figures(*Figures._fields[:-1], list(numbered("r", len(first.clauses))))
    before = emit.block((outputs, figures), (first_outputs, first))
    step = emit.block((state, outputs, figures), loop.step(state, outputs, noise, figures))
    largest = emit.largest
    constants = {name: float(np.clip(k, -largest, largest)) for k, name in emit.constants.items()}
    return Code(
        state, law.parameters.tolist(), noise, constants, before, step, figures.results(plant)
    )


def indent(lines: list[str], levels: int) -> str:
    return "\n".join("    " * levels + line for line in lines)
