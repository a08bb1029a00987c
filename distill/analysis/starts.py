"""Starting states that a user gives, checked against the environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distill.analysis.task import Task
from distill.core.errors import warn
from distill.readers.states import parse_states
from distill.sim.gym_batch import GymEnvironment
from distill.sim.gym_source import simulator_state_names


def parse_starts(state: Any, task: Task, state_names: Sequence[str]) -> np.ndarray:
    """States [B, ·] for `Environment.reset`. `state_names` name the observations."""
    if isinstance(task.env, GymEnvironment):
        own = simulator_state_names(task.env.sample, task.interface)
        return parse_states(state, state_names if own == task.interface.state_names else own)
    states, plant = parse_states(state, state_names), task.env.plant
    if plant is not None and len(outside := states[~plant.contains(states)]):
        warn(f"The state is outside the safe box: it breaks {plant.broken_bound(outside[0])}.")
    return states
