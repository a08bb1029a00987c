"""The goals of `fit` and `refine`, and the choice among them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from distill.core.errors import warn
from distill.core.progress import note
from distill.core.settings import FitSettings, SearchSettings
from distill.evaluation.distance import distance_along
from distill.evaluation.figures import Descent
from distill.fitting.context import Context
from distill.fitting.data import Data, Found
from distill.fitting.memory.equipping import memories
from distill.fitting.regions.scheduling import schedule
from distill.fitting.regions.widening import widely_scheduled
from distill.fitting.request import Request
from distill.fitting.returns.plant import maximise_return
from distill.fitting.returns.resuming import LongSearch
from distill.fitting.returns.search import ReturnSearch
from distill.fitting.safe.lqr import lqr_corrections
from distill.fitting.safe.obstacles import obstacles
from distill.fitting.safe.own_episodes import OwnEpisodes
from distill.fitting.safe.several import closest_safe_of_several
from distill.fitting.safe.synthesis import brief_search, closest_safe
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.task.sources import need_plant
from distill.task.task import GymTask, PlantTask, Task
from distill.verification.caveats import warn_of_caveats
from distill.verification.verdicts import Refuted

T = TypeVar("T", bound=Task)
GYM_FIT_BUDGET, GYM_REFINE_BUDGET = 1_000_000, 300_000


@dataclass(frozen=True)
class Goal(ABC, Generic[T]):
    """What makes one law better than another, on one kind of task."""

    settings: FitSettings
    context: Context

    @property
    def teacher_share(self) -> float:
        """Of the budget, for the teacher's episodes."""
        return 1.0

    @property
    def budget(self) -> int | None:
        return self.settings.budget

    def imitate(self, data: Data) -> Law:
        """The law to improve. The optimiser's options are kept for the goal's own search."""
        return data.imitation.solve(data.start, SearchSettings(), self.context)

    @abstractmethod
    def improve(self, task: T, law: Law, data: Data) -> Found: ...

    def find(self, task: T, data: Data) -> Found:
        """Give the law any memory that it needs, imitate, and improve on that."""
        return self._with(task, next(memories(task, data, self.settings, self.context.rng)))

    def _with(self, task: T, data: Data) -> Found:
        found = self.improve(task, self.imitate(data), data)
        return found._replace(memory_reasons=data.reasons or None)


class Match(Goal[Task]):
    """The least distance to the teacher. Imitating is the whole of its search."""

    def imitate(self, data: Data) -> Law:
        return data.imitation.solve(data.start, self.settings, self.context)

    def improve(self, task: Task, law: Law, data: Data) -> Found:
        settings, context = self.settings, self.context
        if law.memory:
            wide = widely_scheduled(task, data, law, settings, context)
            if wide:
                law = min(law, wide.solve(wide.law, settings, context), key=wide.distance)
                if not law.switches:
                    note("Along its own episodes, more laws are no closer. The controller has one.")
            return Found(law)
        if (focus := data.focus) is None:
            return Found(schedule(data.imitation, law, settings.regions, settings, context))
        if not law.actions.discrete:
            return Found(law)
        # Closer scores do not always mean fewer different choices.
        return Found(min(law, focus.given, key=lambda own: distance_along(own, focus.episodes)))


class Safe(Goal[PlantTask]):
    """The least distance among the laws that keep the plant safe."""

    def imitate(self, data: Data) -> Law:
        """One law with memory comes closer only once it is safe, since its episodes then count."""
        alone = data.focus or self.settings.regions == 1
        return data.start if data.start.memory and alone else super().imitate(data)

    def find(self, task: PlantTask, data: Data) -> Found:
        """Where no law is safe, it tries more memory, and then looks for what is in the way."""
        plant, settings = task.source, self.settings
        unrecorded = replace(self.context, points=[], kernel_steps=0)
        options = memories(task, data, settings, self.context.rng)
        found = self._with(task, simplest := next(options))
        loop = ClosedLoop(plant, found.law.numpy(), settings.margin)
        for more in options if found.safety == "unsafe" else ():
            seems_safe = brief_search(
                more.imitation, settings, unrecorded, loop.under(more.start.numpy())
            )
            if seems_safe is not None and (other := self._with(task, more)).safety != "unsafe":
                found = other
                break
        if isinstance(found.verdict, Refuted):
            start = replace(self, context=unrecorded).imitate(simplest)
            search = partial(brief_search, simplest.imitation, settings, unrecorded)
            found = found._replace(obstacles=obstacles(loop.under(start.numpy()), search))
        self.context.kernel_steps += unrecorded.kernel_steps
        warn_of_caveats(loop.under(found.law.numpy()), safe=found.safety != "unsafe")
        return found

    def improve(self, task: PlantTask, law: Law, data: Data) -> Found:
        plant, wide = task.source, widely_scheduled(task, data, law, self.settings, self.context)
        if not plant.constrained:
            law = Goal.imitate(self, data) if law.memory and not wide else law
            return Found(wide.law if wide else law)
        own_episodes = None
        if plant.is_rig and not (law.memory or data.focus) and self.settings.labels == "actor":
            most = len(data.episodes.seeds)
            own_episodes = OwnEpisodes.within(task, self.budget, most, self.context.rng)
        search = partial(
            closest_safe, plant, self.settings, self.context, own_episodes=own_episodes
        )
        if wide is None:
            return search(data.imitation, law, data.focus.given if data.focus else None)
        return closest_safe_of_several(search, data.imitation, law, wide, own_episodes)


class Return(Goal[T]):
    """The highest mean return."""

    def imitate(self, data: Data) -> Law:
        """Pulling a given law back toward its teacher would undo the search that made it."""
        return data.start if data.focus else super().imitate(data)


class PlantReturn(Return[PlantTask]):
    @property
    def teacher_share(self) -> float:
        return 0.1

    def improve(self, task: PlantTask, law: Law, data: Data) -> Found:
        settings, context = self.settings, self.context
        starts = [law]
        if law.memory and data.imitation.free.all() and not data.focus:  # an integral may be idle
            starts += map(data.imitation.consistent, lqr_corrections(task.source, law.numpy()))
        if wide := widely_scheduled(task, data, law, settings, context):
            # Several laws should do no worse than the best single one.
            half = settings.model_copy(update={"budget": self.budget and self.budget // 2})
            single = maximise_return(task, starts, data, half, context)
            starts = [wide.law, wide.everywhere(single, wide.law)]
            data = replace(data, imitation=wide) if law.memory else data
        found = maximise_return(task, starts, data, settings, context)
        return Found(found, descent=None if data.focus else Descent("imitation"))


@dataclass(frozen=True)
class GymReturn(Return[GymTask]):
    long_search: LongSearch

    @property
    def teacher_share(self) -> float:
        return 0.006 if self.settings.regions == 1 else 0.035

    @property
    def budget(self) -> int:
        return self.settings.budget or GYM_FIT_BUDGET

    def improve(self, task: GymTask, law: Law, data: Data) -> Found:
        with self.long_search.running(task, law, data, self.settings, self.budget) as simulator:
            descent = ReturnSearch(simulator, data, self.settings, self.context).run(law)
            return Found(simulator.best, descent=descent)


@contextmanager
def choose_goal(task: Task, settings: FitSettings, request: Request) -> Iterator[Goal[Any]]:
    """A long search stays resumable until the end of the `with` block."""
    refining = request.caller == "refine"
    context = Context.seeded(settings.seed, request.setup.device)
    if settings.goal == "safe":
        need_plant(task.source, "Keeping a controller safe" if refining else "--goal safe")
    if settings.asks_for_memory:
        need_plant(task.source, "A law with memory (--memory, --integrate)")
    task.need_teacher()
    context.used = str(task.device)
    if settings.goal == "return" and isinstance(task, GymTask):
        if refining and not settings.budget:
            settings = settings.model_copy(update={"budget": GYM_REFINE_BUDGET})
        with LongSearch(request) as long_search:
            yield GymReturn(settings, context, long_search)
        return
    if request.compute.ray or request.compute.resume:
        flag = "--ray" if request.compute.ray else "--resume"
        warn(f"{flag} has no effect here. It is for goal return on Gymnasium tasks.")
    goals: dict[str, type[Match | Safe | PlantReturn]]
    goals = {"match": Match, "safe": Safe, "return": PlantReturn}
    yield goals[settings.goal](settings, context)
