"""Running a search that takes minutes, so that no interruption loses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from distill.analysis.task import Task
from distill.controller import LinearController, with_matrix
from distill.core.errors import DistillError, blame
from distill.core.files import write_atomically
from distill.core.settings import FitSettings
from distill.fitting.simulator import Compute, Simulator, journal_path, open_simulator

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
        kept = _keep_earlier(output)
        replace(best, metrics={"interrupted": True}).save(output)
        raise KeyboardInterrupt(
            f"The best controller so far is in {output}. Add --resume to go on.{kept}"
        ) from None
    if output is not None:
        best.save(output)
    return best


def _keep_earlier(output: Path) -> str:
    """Finished work is never lost to unfinished work. Returns a sentence on where it went."""
    with suppress(DistillError):
        if not output.exists() or LinearController.load(output).metrics.get("interrupted"):
            return ""
    earlier = output.with_stem(f"{output.stem}.earlier")
    with blame(f"Cannot read {output}"):
        write_atomically(earlier, output.read_bytes())
    return f" The file that was there is now {earlier}."


@contextmanager
def measuring(output: Path | None, long_run: bool) -> Iterator[None]:
    """Around the final evaluation. A long search's journal stays until that is over too."""
    if output is None or not long_run:
        yield
        return
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"The search is over, and its controller is in {output}. Add --resume to evaluate it."
        ) from None
    journal_path(output).unlink(missing_ok=True)
