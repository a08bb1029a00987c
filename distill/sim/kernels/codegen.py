"""A closed loop's rollout as the straight-line code that every kernel is built around."""

from dataclasses import dataclass

import numpy as np

from distill.core.spaces import numbered
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import relay_signals
from distill.sim.kernels.emitter import Dialect, Emitter
from distill.sim.kernels.rollout import Figures, Purpose, Rollout


@dataclass(frozen=True)
class Code:
    """It reads each start's `inputs`, the law's `parameters`, and each step's `signals`.

    The inputs are the loop's state, and then any relay's switch and amplitudes. It leaves its
    figures in the variables that `results` names.
    """

    inputs: list[str]
    parameters: list[str]
    signals: list[str]
    constants: dict[str, float]
    before: list[str]
    step: list[str]
    results: list[str]
    begins: bool  # whether `before` reads the first step's signals


def generate(loop: ClosedLoop, purpose: Purpose, dialect: Dialect, dtype: str) -> Code:
    """The code serves every law of the same shape as the loop's."""
    emit, d = Emitter(dialect, dtype), len(loop.signals)
    table, parameters = emit.operations(), numbered("w", loop.law.parameters.shape[-1])
    loop = loop.under(loop.law.map(lambda _: np.array(parameters, object)))
    rollout = Rollout(loop, purpose, table, emit.largest)
    state, given = list(numbered("x", loop.size)), list(numbered("d", d))

    switch, amplitudes = list(numbered("s", loop.size + 1)), list(numbered("a", d))
    relayed = bool(d) and purpose == "margins"
    inputs = state + switch + amplitudes if relayed else state

    def signals() -> list[str]:
        if not relayed:
            return given
        return list(map(table["add"], given, relay_signals(state, switch, amplitudes, table)))

    begun, first = rollout.start(state, signals() if loop.begins else [emit.const(0)] * d)
    figures = Figures(*Figures._fields[:-1], list(numbered("r", len(first.clauses))))
    before = emit.block((state, figures), (begun, first))
    step = emit.block((state, figures), rollout.step(state, signals(), figures))
    largest = emit.largest
    constants = {name: float(np.clip(k, -largest, largest)) for k, name in emit.constants.items()}
    results = rollout.results(state, figures)
    return Code(inputs, list(parameters), given, constants, before, step, results, loop.begins)


def indent(lines: list[str], levels: int) -> str:
    return "\n".join("    " * levels + line for line in lines)
