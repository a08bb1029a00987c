"""Running a search that takes minutes, so that no interruption loses it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from distill.analysis.task import Task
from distill.controller import LinearController, with_matrix
from distill.core.settings import FitSettings
from distill.fitting.simulator import Compute, Simulator, open_simulator

OnBest = Callable[[Tensor], None]


def run_long_search(
    task: Task,
    controller: LinearController,
    settings: FitSettings,
    compute: Compute,
    output: Path | None,
    climb: Callable[[Simulator, OnBest], None],
    **identity: Any,
) -> LinearController:
    """`climb` reports each new best matrix, which replaces `controller`'s.

    On Ctrl-C the best so far is saved to `output`, and the journal stays for `resume`.
    """
    best = controller

    def on_best(matrix: Tensor) -> None:
        nonlocal best
        best = with_matrix(controller, matrix.cpu().numpy())

    identity |= {
        "env": controller.env,
        "teacher": controller.teacher.get("sha256"),
        **settings.model_dump(),
    }
    try:
        with open_simulator(task, compute, settings.budget, output, identity) as simulator:
            climb(simulator, on_best)
    except KeyboardInterrupt:
        if output is None:
            raise
        best.save(output)
        raise KeyboardInterrupt(
            f"The best controller so far is in {output}. Add --resume to go on."
        ) from None
    if output is not None:
        best.save(output)
    return best
