"""What a goal works from, and what it hands back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distill.core.settings import FitSettings
from distill.core.spaces import Interface
from distill.evaluation.figures import Descent
from distill.fitting.match.imitation import Imitation
from distill.laws.controller import Controller, controller_of
from distill.laws.file import Safety
from distill.laws.law import Law
from distill.sim.episodes import Episodes
from distill.task.sources import env_record
from distill.task.task import Task
from distill.teachers import teacher as teachers
from distill.verification.verdicts import Verdict


@dataclass(frozen=True)
class Focus:
    """The episodes that `refine` cares about, and the law that it was given."""

    seeds: np.ndarray
    states: np.ndarray | None
    weight: float  # their share of the objective
    episodes: Episodes  # the teacher's, from there
    given: Law
    regions: list[int]  # that it visits from there, which alone may change


@dataclass(frozen=True)
class Data:
    interface: Interface  # with the names that the controller will carry
    episodes: Episodes  # the teacher's, from the usual starts
    plain: Imitation  # before a critic has improved on the actions
    imitation: Imitation  # the distance to minimise
    focus: Focus | None = None
    reasons: list[str] = field(default_factory=list)  # for the memory that the law was given

    @property
    def start(self) -> Law:
        return self.focus.given if self.focus else self.imitation.zero()


class Found(NamedTuple):
    law: Law
    safety: Safety = "unchecked"
    verdict: Verdict | None = None
    descent: Descent | None = None
    obstacles: list[str] | None = None  # as in `Figures`
    memory_reasons: list[str] | None = None


def as_controller(found: Found, task: Task, data: Data, settings: FitSettings) -> Controller:
    """With how it was made, and no figures yet."""
    return controller_of(
        found.law,
        data.interface,
        safety=found.safety,
        env=env_record(task.source),
        teacher=teachers.record(task.need_teacher()),
        settings=settings.model_dump(),
    )
