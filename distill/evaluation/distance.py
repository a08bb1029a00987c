"""How far a controller's actions are from a teacher's, on given states."""

from torch import Tensor

from distill.evaluation.figures import Distance
from distill.laws.law import Law
from distill.sim.episodes import Episodes
from distill.task.task import Task


def measure_distance(law: Law, states: Tensor, outputs: Tensor) -> Distance:
    """Mean squared distance between applied actions, or the share of choices that differ."""
    ours, theirs = law(states), law.actions.apply(outputs)
    if law.actions.discrete:
        return Distance((ours != theirs).double().mean().item(), None, None)
    errors = (ours - outputs).square().mean(0)
    spread = (outputs - outputs.mean(0)).square().mean(0).sum().item()
    varies = spread > 1e-12 * outputs.square().mean(0).sum().item()
    total = errors.sum().item()
    return Distance(total, 1 - total / spread if varies else None, errors.sqrt().tolist())


def along_its_own(task: Task, law: Law, episodes: Episodes) -> Distance:
    """On the law's own recorded episodes, from the teacher's action at the same true state."""
    trace = episodes.trace
    return measure_distance(law, trace.law_inputs, task.label(trace.states, trace.step))


def distance_along(law: Law, episodes: Episodes) -> float:
    """The policy distance on a teacher's recorded episodes."""
    trace = episodes.trace
    return measure_distance(law, trace.readings, trace.outputs).policy_distance
