"""One run of an optimiser, with progress, a record of its convergence and a rule for stopping."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.progress import progress
from distill.search.optimizer import Generation, Objective, Optimizer, generations

_KEPT = 200  # entries of history per stage


@dataclass
class Search:
    """What the stages of one fit share: their randomness, and the history they add to."""

    generator: torch.Generator
    rng: np.random.Generator
    entries: list[dict[str, Any]] = field(default_factory=list)
    plant_steps: int = 0  # taken on the fused kernels

    @classmethod
    def seeded(cls, seed: int) -> "Search":
        return cls(torch.Generator().manual_seed(seed), np.random.default_rng(seed))

    def log(self, stage: str, **figures: Any) -> None:
        self.entries.append({"stage": stage, "generation": len(self.entries) + 1, **figures})

    def history(self) -> list[dict[str, Any]]:
        """The entries, thinned evenly where a stage has many."""
        kept = []
        for stage in dict.fromkeys(entry["stage"] for entry in self.entries):
            own = [entry for entry in self.entries if entry["stage"] == stage]
            picks = np.unique(np.linspace(0, len(own) - 1, _KEPT).round().astype(int))
            kept += [own[index] for index in picks]
        return kept

    def run(
        self,
        stage: str,
        plan: tuple[Optimizer, int],
        objective: Objective,
        start: Tensor,
        describe: Callable[[float], dict[str, float]],
        patience: int | None = None,
        gain: float = 1e-4,
    ) -> Iterator[Generation]:
        """Stop early once `patience` generations in a row lower the loss by less than `gain` of it.

        `describe` turns the best loss into the figures that are shown and stored.
        """
        optimizer, iterations = plan
        mark, idle = torch.inf, 0
        steps = generations(optimizer, objective, start, self.generator)
        for number, step in enumerate(islice(steps, iterations), 1):
            figures = describe(step.best_loss)
            self.log(stage, **figures, update_ratio=step.state.update_ratio.item())
            progress(
                stage, number, iterations, ", ".join(f"{k} {v:.5g}" for k, v in figures.items())
            )
            yield step
            if step.best_loss + gain * abs(step.best_loss) + 1e-15 < mark:
                mark, idle = step.best_loss, 0
            elif (idle := idle + 1) == patience:
                return

    def best(self, *args: Any, **kwargs: Any) -> Generation:
        """The last generation of `run`."""
        for last in self.run(*args, **kwargs):  # noqa: B007
            pass
        return last
