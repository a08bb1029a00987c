"""The goals of `fit` and `refine`, and the choice among them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from distill.core.errors import warn
from distill.core.settings import FitSettings, SearchSettings
from distill.evaluation.distance import distance_along
from distill.evaluation.figures import Descent
from distill.fitting.context import Context
from distill.fitting.data import Data, Found
from distill.fitting.memory.equipping import with_memory
from distill.fitting.regions.scheduling import schedule
from distill.fitting.regions.widening import widely_scheduled
from distill.fitting.request import Request
from distill.fitting.returns.gym_fit import ReturnSearch
from distill.fitting.returns.gym_refine import refine_return
from distill.fitting.returns.plant import maximise_return
from distill.fitting.returns.resuming import LongSearch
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


class Match(Goal[Task]):
    """The least distance to the teacher. Imitating is the whole of its search."""

    def imitate(self, data: Data) -> Law:
        return data.imitation.solve(data.start, self.settings, self.context)

    def improve(self, task: Task, law: Law, data: Data) -> Found:
        if (focus := data.focus) is None:
            regions = self.settings.regions
            return Found(schedule(data.imitation, law, regions, self.settings, self.context))
        if not law.actions.discrete:
            return Found(law)
        # Closer scores do not always mean fewer different choices.
        return Found(min(law, focus.given, key=lambda own: distance_along(own, focus.episodes)))


class Safe(Goal[PlantTask]):
    """The least distance among the laws that keep the plant safe."""

    def improve(self, task: PlantTask, law: Law, data: Data) -> Found:
        plant, wide = task.source, widely_scheduled(task, data, law, self.settings, self.context)
        imitation, own_episodes = data.imitation, None
        if plant.constrained and (filtered := with_memory(plant, data, law, self.settings)):
            imitation, law = filtered, filtered.law
        if (plant.is_rig or law.memory) and not data.focus and self.settings.labels == "actor":
            most = len(data.episodes.seeds)
            own_episodes = OwnEpisodes.within(task, self.budget, most, self.context.rng)
        search = partial(
            closest_safe, plant, self.settings, self.context, own_episodes=own_episodes
        )
        if not plant.constrained:
            found = Found(wide.law if wide else law)
        elif wide is None:
            found = search(imitation, law, data.focus.given if data.focus else None)
        else:
            found = closest_safe_of_several(search, data.imitation, law, wide, own_episodes)
        loop = ClosedLoop(plant, found.law.numpy(), self.settings.margin)
        warn_of_caveats(loop, safe=found.safety != "unsafe")
        if isinstance(found.verdict, Refuted):
            several = wide and found.law.switches
            imitation, start = (wide, wide.law) if several else (imitation, law)
            unrecorded = replace(self.context, points=[])
            in_the_way = obstacles(
                loop.under(start.numpy()),
                partial(brief_search, imitation, self.settings, unrecorded),
            )
            self.context.kernel_steps = unrecorded.kernel_steps
            return found._replace(obstacles=in_the_way)
        return found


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
        if wide := widely_scheduled(task, data, law, settings, context):
            # Several laws should do no worse than the best single one.
            half = settings.model_copy(update={"budget": self.budget and self.budget // 2})
            single = maximise_return(task, starts, data, half, context)
            starts = [wide.law, wide.law.with_locals(single.matrix)]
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
            if data.focus:
                refine_return(simulator, data.imitation, data.focus, self.settings, self.context)
                return Found(simulator.best)
            descent = ReturnSearch(simulator, self.settings, self.context).run(law, data)
            return Found(simulator.best, descent=descent)


@contextmanager
def choose_goal(task: Task, settings: FitSettings, request: Request) -> Iterator[Goal[Any]]:
    """A long search stays resumable until the end of the `with` block."""
    refining = request.caller == "refine"
    context = Context.seeded(settings.seed, request.setup.device)
    if settings.goal == "safe":
        need_plant(task.source, "Keeping a controller safe" if refining else "--goal safe")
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
