"""One sample of a law as its user runs it, where a sensor may give a number that is not finite."""

from typing import NamedTuple

import numpy as np

from distill.core.operations import Array, affine
from distill.laws.law import Law
from distill.laws.shield import Shield


class Step(NamedTuple):
    """Where there is a fault, the action is the safe one and the memory stays as it was."""

    actions: np.ndarray  # [..., m], or the choices [...]
    faults: np.ndarray  # [...]: a reading, an output or the next memory is not finite
    stepped_in: np.ndarray  # [...]
    memory: np.ndarray  # [..., k], that the actions came from
    next_memory: np.ndarray  # NaN where it has yet to start


def _finite(values: Array) -> Array:
    return (abs(values) < np.inf).all(-1)


@np.errstate(all="ignore")
def act(law: Law, seen: Array) -> tuple[Array, Array]:
    """The actions and the faults [...], for arrays or tensors.

    The safe action is that for outputs of zero: as near zero as the limits allow, or the first
    choice.
    """
    outputs = law.outputs(seen)
    faults = ~(_finite(seen) & _finite(outputs))
    if law.switches:
        faults |= ~_finite(affine(*law.gate, seen))
    if isinstance(outputs, np.ndarray):
        return law.actions.apply(np.where(faults[..., None], 0.0, outputs)), faults
    return law.actions.apply(outputs.where(~faults[..., None], 0.0)), faults


@np.errstate(all="ignore")
def step(
    law: Law,
    readings: np.ndarray,
    memory: np.ndarray,
    shield: Shield | None = None,
    proposed: np.ndarray | None = None,
) -> Step:
    """For readings [..., n]. The memory [..., k] starts from them where it is NaN."""
    used = memory
    if law.memory:
        used = np.where(_finite(memory)[..., None], memory, law.first_memory(readings))
    seen = np.concatenate([readings, used], -1)
    actions, faults = act(law, seen)
    stepped_in, following = faults, memory
    if shield is not None:
        assert proposed is not None
        actions, stepped_in = shield.guard(law, seen, proposed)
    if law.memory:
        following = law.next_memory(seen, actions)
        faults = faults | ~_finite(following)
        following = np.where(faults[..., None], memory, following)
    if not law.actions.discrete:
        actions = np.where(faults[..., None], law.actions.safe, actions)
    return Step(actions, faults, stepped_in | faults, used, following)
