"""`falsify`: find starts from which the network fails, through linear proxies."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from distill.core.errors import DistillError
from distill.core.options import lists_options
from distill.core.progress import progress
from distill.core.schema import validate
from distill.core.seeds import search_seeds
from distill.core.settings import FalsifySettings
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.laws.controller import Controller
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import natural_scale, operating_point
from distill.loops.open_loop import OpenLoop
from distill.loops.scenarios import Scenario, Scenarios
from distill.loops.worst_cases import worst_cases
from distill.plants.courses import Course
from distill.plants.plant import Plant
from distill.sim.episodes import Episodes, Perturbations
from distill.task.controllers import is_controller, open_controller
from distill.task.guesses import check_on_episodes
from distill.task.opening import config_for, open_task, reopen_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike, need_plant, resolve_env, source_for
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
    So that it does, `evaluate` also needs its `parameters` and its `disturbance`, unless None.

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
    shielded: bool = False  # whether the network ran behind a shield


@lists_options
def falsify(env: EnvLike | Controller, teacher: Any = None, **options: Any) -> Falsification:
    """Search the starts, the parameters and the disturbances until `violations` are found, or
    `rollouts` of the network are spent.

    `env` may be a shielded controller or its file. The network then runs behind that shield, on its
    plant. Finding nothing proves nothing.
    """
    began = time.perf_counter()
    setup, rest = split_setup(options, "falsify")
    chosen = validate(FalsifySettings, rest, "falsify")
    guard = open_controller(env) if is_controller(env) else None
    if guard and not guard.shield:
        raise DistillError(
            "falsify runs a network, on a plant or behind a shield, and this controller has no "
            "shield. `distill certify` looks for a start from which a law fails."
        )
    source = (
        source_for(guard, None, None, trust=True) if guard else resolve_env(env, setup.env_kwargs)
    )
    plant = need_plant(source, "falsify")
    if not plant.constrained:
        raise DistillError(f"{plant.name} has no safe bounds or requirements to break.")
    if guard:
        task = reopen_task(guard, None, teacher, setup, chosen.horizon)
    else:
        task = open_task(source, teacher, setup, config_for(source, setup), chosen.horizon)
    check_on_episodes(task, chosen.budget)
    most = (
        min(chosen.rollouts, (chosen.budget - task.env.steps_taken) // task.horizon)
        if chosen.budget
        else chosen.rollouts
    )
    if most < 2:
        raise DistillError("falsify needs at least two rollouts: one to find, and one to confirm.")
    hunt = _Hunt(task, plant, np.random.default_rng(chosen.seed), most, chosen.violations, guard)
    hunt.run()
    counts = hunt.teacher_rollouts, hunt.proxy_rollouts
    seconds = time.perf_counter() - began
    return Falsification(
        hunt.found,
        plant.state_names,
        *counts,
        task.horizon,
        seconds,
        str(task.device),
        task.need_teacher().name,
        guard is not None,
    )


@dataclass
class _Seeker:
    """A local search for the least margin to one clause, within a trust region in [-1, 1]ⁿ."""

    clause: int
    proxy: Law
    centre: np.ndarray
    radius: float
    margin: float = np.inf  # the network's own, at the centre


@dataclass
class _Case:
    """For the network: a start in [-1, 1]ⁿ, and a reset seed or else a course for its signals."""

    unit: np.ndarray
    seed: int
    course: Course | None = None


class _Hunt:
    def __init__(
        self,
        task: Task,
        plant: Plant,
        rng: np.random.Generator,
        most: int,
        wanted: int,
        guard: Controller | None,
    ) -> None:
        self._task, self._plant, self._rng, self._guard = task, plant, rng, guard
        # A proxy, like the network, sees the observations.
        seen = plant.interface.for_teacher
        self._loop = ClosedLoop(
            replace(plant, interface=seen, sensors=None), Law.zero(seen.states, seen.actions)
        )
        self._real = OpenLoop(plant)
        self._rollouts, self._scale = (
            rollouts_for(self._loop, task.device),
            natural_scale(self._loop),
        )
        self._most, self._wanted = most, wanted
        self._tried: set[bytes] = set()
        self.found: list[dict[str, Any]] = []
        self._hostile = False  # whether it chooses the disturbances, or draws them
        self.teacher_rollouts = self.proxy_rollouts = 0

    def _left(self) -> int:
        """Rollouts that may still be tried. One is kept back for confirming."""
        return (self._most - self.teacher_rollouts - 1) * (len(self.found) < self._wanted)

    def run(self) -> None:
        rng, n = self._rng, self._loop.size
        count = min(_FIRST_ROLLOUTS, self._left())
        units = rng.uniform(-1, 1, (count, n))
        first = self._try(list(map(_Case, units, search_seeds(rng, count).tolist())))
        runs = [run for _, run in first]
        self._usual = Samples(
            torch.cat([r.states for r in runs]), torch.cat([r.targets for r in runs])
        )
        proxy = self._fit([self._usual])
        nearest = np.min([margins for margins, _ in first], axis=0)
        clauses = np.argsort(nearest).tolist()

        def whole_box() -> list[_Seeker]:
            return [_Seeker(clause, proxy, np.zeros(n), 2.0) for clause in clauses[:_SEEKERS]]

        # First the whole box for each clause; then local searches, which start anywhere.
        seekers = whole_box()
        started = len(seekers)
        while self._left() > 0:
            # A failure in an ordinary episode says more than one under the worst disturbance.
            late = 2 * self.teacher_rollouts >= self._most
            if self._loop.signals and late and not (self.found or self._hostile):
                self._hostile, seekers = True, whole_box()
            seekers = self._round(seekers[: self._left()])
            while len(seekers) < _SEEKERS:
                seekers.append(
                    _Seeker(clauses[started % len(clauses)], proxy, rng.uniform(-1, 1, n), 0.3)
                )
                started += 1
            progress("falsifying", self.teacher_rollouts, self._most, f"{len(self.found)} found")

    def _round(self, seekers: list[_Seeker]) -> list[_Seeker]:
        """Try each proxy's worst start on the network. Return the seekers worth keeping."""
        cases = list(map(self._worst_for_proxy, seekers))
        for seeker, case in zip(seekers, cases, strict=True):
            if not self._loop.signals and case.unit.tobytes() in self._tried:
                case.unit = self._near(seeker)  # a start that was tried would teach nothing
            self._tried.add(case.unit.tobytes())
        for seeker, case, (margins, run) in zip(seekers, cases, self._try(cases), strict=True):
            if margins[seeker.clause] < seeker.margin:
                # The proxy led the right way: move there, and make it faithful there.
                seeker.centre, seeker.margin = case.unit, margins[seeker.clause]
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
        interface = self._loop.plant.interface
        imitation = Imitation(parts, interface.actions, np.ones(interface.states + 1, bool))
        return imitation.least_squares(imitation.zero())

    def _worst_for_proxy(self, seeker: _Seeker) -> _Case:
        """The one in its trust region with the least margin under its proxy."""
        loop, horizon, rng = self._loop.under(seeker.proxy.numpy()), self._task.horizon, self._rng
        region = (seeker.centre + np.array([[-1], [1]]) * seeker.radius).clip(-1, 1)
        units = seeker.centre + seeker.radius * rng.normal(size=(_POPULATION, loop.size))
        starts, seeds = loop.within_initial(units.clip(*region)), search_seeds(rng, _POPULATION)
        first = Scenarios.steady(starts, loop.calm(starts))
        if loop.signals:
            courses = self._hostile_courses(loop) if self._hostile else self._drawn_courses(seeds)
            first = Scenarios.of(list(map(Scenario, starts, courses)))

        def margins(scenarios: Scenarios) -> np.ndarray:
            self.proxy_rollouts += len(scenarios)
            outcome = self._rollouts.once(seeker.proxy[None], scenarios, horizon)
            return outcome.margins[0, :, 1 + seeker.clause, None].cpu().numpy()

        minimise = Minimiser(margins, loop.within_initial(region), self._scale, rng)
        worst, (low, high) = minimise(first, _RADII, _POPULATION, _PARENTS)[0], loop.initial
        unit = 2 * (worst.starts[0] - low) / np.where(high > low, high - low, 1) - 1
        if self._hostile:
            return _Case(unit, 0, worst.courses[0])
        return _Case(unit, int(seeds[first.courses.tolist().index(worst.courses[0])]))

    def _drawn_courses(self, seeds: np.ndarray) -> list[Course]:
        drawn = self._real.drawn(seeds, np.arange(self._task.horizon))
        return list(map(Course.of, drawn[..., : len(self._loop.signals)].swapaxes(0, 1)))

    def _hostile_courses(self, loop: ClosedLoop) -> list[Course]:
        """Some of the linearised loop's worst, and square waves between the bounds."""
        rng, horizon = self._rng, self._task.horizon
        predicted = worst_cases(loop, operating_point(loop), horizon).scenarios.courses
        courses = rng.permutation(predicted)[: 3 * _POPULATION // 4].tolist()
        for half_period in np.geomspace(horizon, 1, _POPULATION - len(courses)).round():
            wave = (-1) ** (np.arange(horizon) // half_period)
            courses.append(Course.of(np.outer(wave, rng.choice([-1.0, 1.0], len(loop.signals)))))
        return list(courses)

    def _run(self, cases: list[_Case], record: bool = True) -> Episodes:
        starts = self._loop.within_initial(np.array([case.unit for case in cases]))
        steps = np.arange(self._task.horizon if self._hostile else 1)
        shares = np.full((len(steps), len(cases), len(self._real.signals)), np.nan)
        for index, case in enumerate(cases):
            if case.course:
                shares[:, index, : len(self._loop.signals)] = case.course(steps)
        self.teacher_rollouts += len(cases)
        seeds, chosen = np.array([case.seed for case in cases]), (Course(steps, shares),)
        options = seeds, starts, Perturbations(courses=chosen), record
        if self._guard:
            return self._task.run_guarded(self._guard, *options)[0]
        return self._task.run_teacher(*options)

    def _try(self, cases: list[_Case]) -> list[tuple[np.ndarray, Samples]]:
        """Run the network. Give each episode's least margin to each clause, and its samples."""
        episodes = self._run(cases)
        for index in np.flatnonzero(episodes.failed):
            self._confirm(cases[index])
        lengths, trace = episodes.lengths.tolist(), episodes.trace
        runs = map(Samples, trace.states.split(lengths), trace.outputs.split(lengths))
        assert episodes.monitor is not None
        each = zip(episodes.monitor.margins, self._plant.checks, strict=True)
        # In the order of the kernel's, which has one margin for a whole `by`.
        margins = [least.min(1, keepdims=True) if check[1].some else least for least, check in each]
        return list(zip(np.hstack(margins), runs, strict=True))

    def _confirm(self, case: _Case) -> None:
        """A network rounds differently alone than in a batch. Only what replays alone counts."""
        loop = self._loop
        x, _, constants = loop.split(loop.within_initial(case.unit))
        parameters = loop.named(constants) or None
        known = any((v["state"], v["parameters"]) == (x.tolist(), parameters) for v in self.found)
        if known or self.teacher_rollouts >= self._most or len(self.found) >= self._wanted:
            return
        case = replace(case, seed=case.seed if loop.signals else 0)
        if not (alone := self._run([case], record=False)).failed[0]:
            return
        assert alone.monitor is not None
        last = (alone.final_inner if alone.final_inner.size else alone.final)[0]
        bound, steps = alone.monitor.failure(0, self._real, last), alone.monitor.failed_at.item()
        course = case.course and Course.of(case.course(np.arange(alone.lengths[0])))
        self.found.append(
            asdict(Violation.of(self._plant, x, bound, steps, case.seed))
            | {
                "parameters": parameters,
                "disturbance": course and loop.replay_options(constants, course)["disturbance"],
            }
        )
