"""Running a search that takes minutes, so that no interruption loses it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from distill.core.errors import DistillError, blame, warn
from distill.core.files import write_atomically
from distill.core.settings import FitSettings
from distill.core.wording import for_the_caller
from distill.evaluation.figures import Figures
from distill.fitting.data import Data, Found, as_controller
from distill.fitting.request import Request
from distill.fitting.returns.simulator import Simulator, open_pool
from distill.laws.controller import Controller, load, with_law
from distill.laws.law import Law
from distill.sim.gym.workers.journal import Journal
from distill.task.task import GymTask


class LongSearch:
    """Its journal stays until the end of the `with` block, which should cover the measuring too."""

    def __init__(self, request: Request) -> None:
        self._output, self._compute, self._over = request.output, request.compute, False

    def __enter__(self) -> Self:
        """Never write over an unfinished run, and never resume one unasked."""
        resume = self._compute.resume
        if self._output is None:
            if resume:
                raise DistillError("resume needs the output file of the run to go on with.")
        elif (journal := journal_path(self._output)).exists() and not resume:
            raise DistillError(
                f"{journal} holds an unfinished run. "
                "Go on with it by adding --resume, or delete it to start again."
            )
        elif resume and not journal.exists():
            warn(f"There is no {journal} to resume, so the run starts from the beginning.")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._output is None or not self._over:
            return
        if kind is KeyboardInterrupt:
            over = f"The search is over, and its controller is in {self._output}. "
            raise KeyboardInterrupt(over + for_the_caller("Add --resume to evaluate it.")) from None
        if kind is None:
            journal_path(self._output).unlink(missing_ok=True)

    @contextmanager
    def running(
        self, task: GymTask, start: Law, data: Data, settings: FitSettings, budget: int
    ) -> Iterator[Simulator]:
        """Around the search itself. Its best law is saved at the end, and on Ctrl-C."""
        output, simulator = self._output, None
        first = as_controller(Found(start), task, data, settings)
        try:
            with ExitStack() as stack:
                pool = stack.enter_context(open_pool(task, self._compute.ray))
                if output is not None:
                    journal = Journal(pool, journal_path(output), _identity(first, data))
                    pool = stack.enter_context(closing(journal))
                simulator = Simulator(task, pool, budget, start)
                yield simulator
        except KeyboardInterrupt:
            if output is None:
                raise
            kept, best = _keep_earlier(output), simulator.best if simulator else start
            with_law(first, best, metrics=Figures(interrupted=True).to_metrics()).save(output)
            advice = for_the_caller("Add --resume to go on.")
            raise KeyboardInterrupt(
                f"The best controller so far is in {output}. {advice}{kept}"
            ) from None
        if output is not None:
            with_law(first, simulator.best).save(output)
        self._over = True


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


def _identity(controller: Controller, data: Data) -> dict[str, Any]:
    """What must be the same for one run to go on from another's journal."""
    run: dict[str, Any] = {"env": controller.env, "teacher": controller.teacher.get("sha256")}
    run |= {"weight": data.focus.weight} if data.focus else {}
    on_plants = "memory", "integrate"
    return run | {key: value for key, value in controller.settings.items() if key not in on_plants}


def _keep_earlier(output: Path) -> str:
    """Finished work is never lost to unfinished work. Returns a sentence on where it went."""
    with suppress(DistillError):
        if not output.exists() or Figures.from_metrics(load(output).metrics).interrupted:
            return ""
    earlier = output.with_stem(f"{output.stem}.earlier")
    with blame(f"Cannot read {output}"):
        write_atomically(earlier, output.read_bytes())
    return f" The file that was there is now {earlier}."
