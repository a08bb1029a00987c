"""What the stages of one fit share: their randomness, their device and their history."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.devices import resolve_device
from distill.core.progress import note, progress
from distill.core.wording import number
from distill.evaluation.figures import Figure, Point, to_history
from distill.fitting.plans import Plan
from distill.optimizers.optimizer import Generation, Objective, generations

Describe = Callable[[float], tuple[Figure, float]]  # a loss, as the figure that users see
_KEPT = 200  # points of history per stage


@dataclass
class Context:
    seed: int
    rng: np.random.Generator
    device: str  # as the user named it
    points: list[Point] = field(default_factory=list)
    kernel_steps: int = 0  # of the plant, which its environment has not counted
    used: str = "cpu"  # the GPU, once a search has been placed there
    _generators: dict[torch.device, torch.Generator] = field(default_factory=dict)

    @classmethod
    def seeded(cls, seed: int, device: str = "cpu") -> "Context":
        return cls(seed, np.random.default_rng(seed), device)

    def place(
        self, work: float, suits: Callable[[torch.device], bool] = lambda _: True
    ) -> torch.device:
        """The device for a search of about so many operations. `auto` takes one that `suits` it."""
        device = resolve_device(self.device, work)
        if self.device == "auto" and device.type != "cpu" and not suits(device):
            note("The fused kernel does not run on this GPU, so the search runs on the CPU.")
            device = torch.device("cpu")
        self.used = self.used if device.type == "cpu" else str(device)
        return device

    def generator(self, like: Tensor) -> torch.Generator:
        """The one for that tensor's device."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self.seed)
        return self._generators[like.device]

    def descend(
        self, stage: str, plan: Plan, objective: Objective, start: Tensor, describe: Describe
    ) -> Iterator[Generation]:
        """Run the plan's optimiser, showing and recording each generation."""
        mark, idle = torch.inf, 0
        steps = generations(plan.optimizer, objective, start, self.generator(start))
        for done, step in enumerate(islice(steps, plan.iterations), 1):
            figure, value = describe(step.best_loss)
            self.record(stage, figure, value, update_ratio=step.update_ratio)
            progress(stage, done, plan.iterations, f"{figure} {number(value, 5)}")
            yield step
            if step.best_loss + plan.tolerance * abs(step.best_loss) + 1e-15 < mark:
                mark, idle = step.best_loss, 0
            elif (idle := idle + 1) == plan.patience:
                return

    def record(
        self,
        stage: str,
        figure: Figure,
        value: float,
        update_ratio: float | None = None,
        steps: int | None = None,
    ) -> None:
        self.points.append(Point(stage, len(self.points) + 1, figure, value, update_ratio, steps))

    def history(self) -> list[dict[str, Any]]:
        """The points, thinned evenly where a stage has many."""
        kept = []
        for stage in dict.fromkeys(point.stage for point in self.points):
            own = [point for point in self.points if point.stage == stage]
            picks = np.unique(np.linspace(0, len(own) - 1, _KEPT).round().astype(int))
            kept += [own[index] for index in picks]
        return to_history(kept)
