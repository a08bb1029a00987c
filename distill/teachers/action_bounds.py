"""A `max_action` or the like in a checkpoint, which may multiply the actor's last tanh."""

import re
from contextlib import suppress

import numpy as np

from distill.core.errors import DistillError
from distill.core.spaces import Actions, Interface
from distill.teachers.checkpoints import Leaves

_KEY = re.compile(r"(.*\.)?_?(max_(action|u)|(action|act|u)_(max|limit|bound|scale|high))", re.I)


def action_bounds(content: Leaves) -> dict[str, np.ndarray]:
    bounds = {}
    for key in filter(_KEY.fullmatch, content):
        with suppress(TypeError, ValueError):
            values = np.asarray(content[key], float).ravel()
            if values.size and np.isfinite(values).all():
                bounds[key] = values
    return bounds


def check_action_bounds(bounds: dict[str, np.ndarray], env: Interface | None) -> None:
    """One that is the environment's own limit changes nothing. Any other is a question."""
    for key, values in bounds.items():
        actions = env.actions if env and env.actions.size else Actions.unbounded(len(values))
        if actions.discrete or len(values) not in (1, actions.size):
            continue
        if any(
            np.allclose(values, k, rtol=1e-4, atol=0) for k in (actions.high, actions.half_range)
        ):
            continue
        shown, factors = (
            ",".join(f"{v:g}" for v in row) for row in (values, values / actions.half_range)
        )
        ending = "--squash tanh" if actions.bounded else "--layers that end in tanh, and"
        raise DistillError(
            f"it holds {key} = {shown}, which is not the limit of the actions. If its output is "
            f"that times tanh, pass {ending} --action-scale {factors}. "
            "Otherwise pass --action-scale 1."
        )
