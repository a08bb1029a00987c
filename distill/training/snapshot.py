"""What a trainer hands over after each round."""

from typing import NamedTuple

from torch import Tensor

from distill.teachers.network import Layer
from distill.training.networks import Actor


class Snapshot(NamedTuple):
    actor: Actor
    params: Tensor
    critic: list[Layer]  # in real units; empty where the trainer has none
    done: int
    total: int
