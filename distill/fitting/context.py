"""What the stages of one fit share: their randomness, and the history that they add to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.progress import progress
from distill.evaluation.figures import Figure, Point, to_history
from distill.fitting.plans import Plan
from distill.optimizers.optimizer import Generation, Objective, generations

Describe = Callable[[float], tuple[Figure, float]]  # a loss, as the figure that users see
_KEPT = 200  # points of history per stage


@dataclass
class Context:
    generator: torch.Generator
    rng: np.random.Generator
    points: list[Point] = field(default_factory=list)
    kernel_steps: int = 0  # of the plant, which its environment has not counted

    @classmethod
    def seeded(cls, seed: int) -> "Context":
        return cls(torch.Generator().manual_seed(seed), np.random.default_rng(seed))

    def descend(
        self, stage: str, plan: Plan, objective: Objective, start: Tensor, describe: Describe
    ) -> Iterator[Generation]:
        """Run the plan's optimiser, showing and recording each generation."""
        mark, idle = torch.inf, 0
        steps = generations(plan.optimizer, objective, start, self.generator)
        for number, step in enumerate(islice(steps, plan.iterations), 1):
            figure, value = describe(step.best_loss)
            self.record(stage, figure, value, update_ratio=step.update_ratio.item())
            progress(stage, number, plan.iterations, f"{figure} {value:.5g}")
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
