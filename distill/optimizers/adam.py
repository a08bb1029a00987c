"""Adam (Kingma and Ba, arXiv 1412.6980), with short memories for a few hundred generations."""

from typing import NamedTuple

import torch
from torch import Tensor


class Adam(NamedTuple):
    """Running means of the gradient and of its square."""

    first: Tensor
    second: Tensor

    @classmethod
    def start(cls, mean: Tensor) -> "Adam":
        return cls(torch.zeros_like(mean), torch.zeros_like(mean))

    def direction(self, gradient: Tensor, generation: int) -> tuple[Tensor, "Adam"]:
        first = 0.8 * self.first + 0.2 * gradient
        second = 0.95 * self.second + 0.05 * gradient.square()
        size = (second / (1 - 0.95 ** (generation + 1))).sqrt()
        direction = first / (1 - 0.8 ** (generation + 1)) / size
        return direction.where(gradient != 0, 0), Adam(first, second)
