"""`falsify`: find starts from which the network fails, through linear proxies."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from distill.core.errors import DistillError
from distill.core.options import lists_options
from distill.core.progress import progress
from distill.core.schema import validate
from distill.core.seeds import DISTURBANCE, search_seeds, uniform
from distill.core.settings import FalsifySettings
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import natural_scale
from distill.loops.scenarios import Scenario, Scenarios
from distill.plants.courses import Course
from distill.plants.plant import Plant
from distill.task.guesses import check_on_episodes
from distill.task.opening import config_for, open_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike, need_plant, resolve_env
from distill.task.task import Task
from distill.verification.falsifier import rollouts_for
from distill.verification.minimiser import Minimiser
from distill.verification.verdicts import Violation

_FIRST_ROLLOUTS, _SEEKERS, _POPULATION, _PARENTS = 8, 16, 48, 6
_RADII = (0.4, 0.2)  # of the minimiser's generations, as shares of a trust region
_LOCAL_WEIGHT, _SMALLEST_RADIUS = 0.95, 0.03


@dataclass(frozen=True)
class Falsification:
    """Each violation has its `state`, `bound`, `step`, `time` and `reset_seed`, and replays.

    `teacher_rollouts` counts every episode of the network: for fitting, trying and confirming.
    """

    violations: list[dict[str, Any]]
    state_names: tuple[str, ...]
    teacher_rollouts: int
    proxy_rollouts: int
    horizon: int
    seconds: float
    device: str
    teacher_name: str


@lists_options
def falsify(env: EnvLike, teacher: Any = None, **options: Any) -> Falsification:
    """Search the initial box until `violations` are found, or `rollouts` of the network are spent.

    Finding nothing proves nothing.
    """
    began = time.perf_counter()
    setup, rest = split_setup(options, "falsify")
    chosen = validate(FalsifySettings, rest, "falsify")
    source = resolve_env(env, setup.env_kwargs)
    plant = need_plant(source, "falsify")
    if not plant.constrained:
        raise DistillError(f"{plant.name} has no safe bounds or requirements to break.")
    task = open_task(source, teacher, setup, config_for(source, setup), chosen.horizon)
    check_on_episodes(task, chosen.budget)
    most = (
        min(chosen.rollouts, (chosen.budget - task.env.steps_taken) // task.horizon)
        if chosen.budget
        else chosen.rollouts
    )
    if most < 2:
        raise DistillError("falsify needs at least two rollouts: one to find, and one to confirm.")
    hunt = _Hunt(task, plant, np.random.default_rng(chosen.seed), most, chosen.violations)
    hunt.run()
    counts = hunt.teacher_rollouts, hunt.proxy_rollouts
    found, seconds = list(map(asdict, hunt.found)), time.perf_counter() - began
    return Falsification(
        found,
        plant.state_names,
        *counts,
        task.horizon,
        seconds,
        str(task.device),
        task.need_teacher().name,
    )


@dataclass
class _Seeker:
    """A local search for the least margin to one clause, within a trust region in [-1, 1]ⁿ."""

    clause: int
    proxy: Law
    centre: np.ndarray
    radius: float
    margin: float = np.inf  # the network's own, at the centre


class _Hunt:
    def __init__(
        self, task: Task, plant: Plant, rng: np.random.Generator, most: int, wanted: int
    ) -> None:
        self._task, self._plant, self._rng = task, plant, rng
        self._loop = ClosedLoop(plant, Law.zero(plant.interface.states, plant.interface.actions))
        self._rollouts, self._scale = (
            rollouts_for(self._loop, task.device),
            natural_scale(self._loop),
        )
        self._most, self._wanted = most, wanted
        self._tried: set[bytes] = set()
        self.found: list[Violation] = []
        self.teacher_rollouts = self.proxy_rollouts = 0

    def _left(self) -> int:
        """Rollouts that may still be tried. One is kept back for confirming."""
        return (self._most - self.teacher_rollouts - 1) * (len(self.found) < self._wanted)

    def run(self) -> None:
        rng, n = self._rng, self._plant.states
        count = min(_FIRST_ROLLOUTS, self._left())
        first = self._try(rng.uniform(-1, 1, (count, n)), search_seeds(rng, count))
        runs = [run for _, run in first]
        self._usual = Samples(
            torch.cat([r.states for r in runs]), torch.cat([r.targets for r in runs])
        )
        proxy = self._fit([self._usual])
        nearest = np.min([margins for margins, _ in first], axis=0)
        clauses = np.argsort(nearest).tolist()
        # First the whole box for each clause; then local searches, which start anywhere.
        seekers = [_Seeker(clause, proxy, np.zeros(n), 2.0) for clause in clauses[:_SEEKERS]]
        started = len(seekers)
        while self._left() > 0:
            seekers = self._round(seekers[: self._left()])
            while len(seekers) < _SEEKERS:
                seekers.append(
                    _Seeker(clauses[started % len(clauses)], proxy, rng.uniform(-1, 1, n), 0.3)
                )
                started += 1
            progress("falsifying", self.teacher_rollouts, self._most, f"{len(self.found)} found")

    def _round(self, seekers: list[_Seeker]) -> list[_Seeker]:
        """Try each proxy's worst start on the network. Return the seekers worth keeping."""
        units, seeds = map(np.array, zip(*map(self._worst_for_proxy, seekers), strict=True))
        for index, unit in enumerate(units):  # a start that was tried would teach nothing
            if not len(self._plant.disturbed) and unit.tobytes() in self._tried:
                units[index] = self._near(seekers[index])
            self._tried.add(units[index].tobytes())
        for seeker, unit, (margins, run) in zip(
            seekers, units, self._try(units, seeds), strict=True
        ):
            if margins[seeker.clause] < seeker.margin:
                # The proxy led the right way: move there, and make it faithful there.
                seeker.centre, seeker.margin = unit, margins[seeker.clause]
                seeker.radius = min(seeker.radius * 1.5, 1.0)
                usual = self._usual._replace(weight=1 - _LOCAL_WEIGHT)
                seeker.proxy = self._fit([run._replace(weight=_LOCAL_WEIGHT), usual])
            else:
                seeker.radius /= 2.5
        return [s for s in seekers if s.radius > _SMALLEST_RADIUS and s.margin >= 0]

    def _near(self, seeker: _Seeker) -> np.ndarray:
        jump = seeker.radius * self._rng.uniform(-1, 1, len(seeker.centre))
        return 1 - np.abs((seeker.centre + jump + 1) % 4 - 2)  # reflected back into the box

    def _fit(self, parts: list[Samples]) -> Law:
        interface = self._plant.interface
        imitation = Imitation(parts, interface.actions, np.ones(interface.states + 1, bool))
        return imitation.least_squares(imitation.zero())

    def _worst_for_proxy(self, seeker: _Seeker) -> tuple[np.ndarray, int]:
        """The start in its trust region with the least margin under its proxy, and a reset seed."""
        plant, horizon, rng = self._plant, self._task.horizon, self._rng
        region = (seeker.centre + np.array([[-1], [1]]) * seeker.radius).clip(-1, 1)
        starts = plant.within_initial(
            (seeker.centre + seeker.radius * rng.normal(size=(_POPULATION, plant.states))).clip(
                *region
            )
        )
        seeds = search_seeds(rng, _POPULATION)
        drawn = uniform(seeds, DISTURBANCE, np.arange(horizon), len(self._loop.signals))
        if drawn.size:
            courses = map(Course.of, drawn.swapaxes(0, 1))
            first = Scenarios.of(list(map(Scenario, starts, courses)))
        else:
            first = Scenarios.steady(starts, drawn[0])

        def margins(scenarios: Scenarios) -> np.ndarray:
            self.proxy_rollouts += len(scenarios)
            outcome = self._rollouts.once(seeker.proxy[None], scenarios, horizon)
            return outcome.margins[0, :, 1 + seeker.clause, None].cpu().numpy()

        worst = Minimiser(margins, plant.within_initial(region), self._scale, rng)(
            first, _RADII, _POPULATION, _PARENTS
        )[0]
        low, high = plant.initial
        unit = 2 * (worst.starts[0] - low) / np.where(high > low, high - low, 1) - 1
        return unit, int(seeds[first.courses.tolist().index(worst.courses[0])])

    def _try(self, units: np.ndarray, seeds: np.ndarray) -> list[tuple[np.ndarray, Samples]]:
        """Run the network. Give each episode's least margin to each clause, and its samples."""
        states = self._plant.within_initial(units)
        episodes = self._task.run_teacher(seeds, states)
        self.teacher_rollouts += len(units)
        for index in np.flatnonzero(episodes.failed):
            self._confirm(states[index], int(seeds[index]))
        lengths, trace = episodes.lengths.tolist(), episodes.trace
        runs = map(Samples, trace.states.split(lengths), trace.outputs.split(lengths))
        assert episodes.monitor is not None
        each = zip(episodes.monitor.margins, self._plant.checks, strict=True)
        # In the order of the kernel's, which has one margin for a whole `by`.
        margins = [least.min(1, keepdims=True) if check[1].some else least for least, check in each]
        return list(zip(np.hstack(margins), runs, strict=True))

    def _confirm(self, state: np.ndarray, seed: int) -> None:
        """A network rounds differently alone than in a batch. Only what replays alone counts."""
        known = any(found.state == state.tolist() for found in self.found)
        if known or self.teacher_rollouts >= self._most or len(self.found) >= self._wanted:
            return
        seed = seed if len(self._plant.disturbed) else 0
        alone = self._task.run_teacher(np.array([seed]), state[None], record=False)
        self.teacher_rollouts += 1
        if not alone.failed[0]:
            return
        assert alone.monitor is not None
        last = (alone.final_inner if alone.final_inner.size else alone.final)[0]
        bound, steps = alone.monitor.failure(0, last), alone.monitor.failed_at.item()
        self.found.append(Violation.of(self._plant, state, bound, steps, seed))
