"""How far a controller's actions are from a teacher's, on given states."""

from dataclasses import dataclass

from torch import Tensor

from distill.controller import LinearController


@dataclass(frozen=True)
class Distance:
    """The policy distance with its scale. The scale is None where it has no meaning."""

    policy_distance: float
    r_squared: float | None
    rms_error: list[float] | None  # per action


def measure_distance(controller: LinearController, states: Tensor, outputs: Tensor) -> Distance:
    """Mean squared distance between applied actions, or the share of choices that differ."""
    ours, theirs = controller(states), controller.action.apply(outputs)
    if controller.action.discrete:
        return Distance((ours != theirs).double().mean().item(), None, None)
    errors = (ours - outputs).square().mean(0)
    spread = (outputs - outputs.mean(0)).square().mean(0).sum().item()
    varies = spread > 1e-12 * outputs.square().mean(0).sum().item()
    total = errors.sum().item()
    return Distance(total, 1 - total / spread if varies else None, errors.sqrt().tolist())
