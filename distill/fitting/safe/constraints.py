"""What a search for a safe law is held to: the scenarios so far, and perhaps the long run."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.fitting.safe.closed_form import ClosedForm
from distill.laws.law import Law
from distill.loops.scenarios import Scenarios
from distill.sim.kernels.rollouts import Outcome, Rollouts

_FAR = 1e6  # a margin beyond this says no more


class Constraints:
    """Each scenario is run for so many `steps`. A law meets them if no margin is negative.

    The scenarios' margins are multiplied by `weights` [K], so that some need less slack.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        scenarios: Scenarios,
        steps: int,
        long_run: ClosedForm | None,
        weights: np.ndarray,
    ) -> None:
        self.rollouts, self.scenarios = rollouts, scenarios
        self.steps, self.long_run = steps, long_run
        self._weights = torch.tensor(weights, device=rollouts.device)
        self._run: Callable[[Law], Outcome] = rollouts.prepare(scenarios, steps)

    @property
    def work(self) -> int:
        """The operations that one law takes."""
        return len(self.scenarios) * self.steps * self.rollouts.loop.plant.loop_size

    def margins(self, laws: Law, rows: np.ndarray | None = None) -> Tensor:
        """[P, S, K], of those `rows` or of all. The long run's rows and columns come last."""
        count = len(self.scenarios)
        if rows is None:
            margins = self._run(laws).margins
        else:  # one scenario more keeps the kernel's batch from being empty
            chosen = self.scenarios[np.append(rows[rows < count], 0)]
            margins = self.rollouts.once(laws, chosen, self.steps).margins[:, :-1]
        margins = margins * self._weights
        if self.long_run is not None:
            later = self.long_run.margins(laws)
            later = later if rows is None else later[:, rows[rows >= count] - count]
            before, after = margins.shape[2], later.shape[2]
            margins = torch.cat(
                [pad(margins, (0, after), value=_FAR), pad(later, (before, 0), value=_FAR)], 1
            )
        return margins.clamp(-_FAR, _FAR)

    def standing(self, laws: Law) -> tuple[Tensor, Tensor]:
        """How badly [P] each law fails, which is zero if it does not; and its least margins [P, K].

        Failing sooner, in more scenarios or by more is worse, which shows a search the way back.
        """
        outcome = self._run(laws)
        overshoot = (
            (-outcome.margins).clamp(0, _FAR).log1p().sum(-1) + 1 - outcome.lasted / self.steps
        )
        violation, least = overshoot.mean(1), outcome.margins.amin(1) * self._weights
        if self.long_run is not None:
            later = self.long_run.margins(laws).amin(1)
            violation, least = (
                violation + (-later).clamp(min=0).log1p().sum(1),
                torch.cat([least, later], 1),
            )
        return violation, least
