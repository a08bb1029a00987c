"""Where each training library keeps its actor in a checkpoint, and how it runs it.

A recogniser gives a `Layout` if the checkpoint is its library's own.
"""

from collections.abc import Callable

from distill.teachers.layouts import Checkpoint, Layout
from distill.teachers.libraries.general import (
    brax,
    cleanrl,
    d3rlpy,
    omnisafe,
    rllib,
    spinning_up,
    tianshou,
    torchrl,
)
from distill.teachers.libraries.isaac import rl_games, rsl_rl, skrl

RECOGNISERS: tuple[Callable[[Checkpoint], Layout | None], ...] = (
    cleanrl, rl_games, tianshou, skrl, rsl_rl, spinning_up, rllib, d3rlpy, brax, omnisafe, torchrl,
)  # fmt: skip
