"""`falsify`: find starts from which the network fails, through linear proxies."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.options import lists_options
from distill.core.progress import progress
from distill.core.schema import validate
from distill.core.seeds import search_seeds
from distill.core.settings import FalsifySettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.laws.law import Law
from distill.optimizers.cem import CEM
from distill.plants.plant import Plant
from distill.sim.episodes import Episodes
from distill.sim.runs import Run
from distill.task.guesses import check_guesses
from distill.task.opening import config_for, open_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike, need_plant, resolve_env
from distill.task.task import Task
from distill.verification.verdicts import Violation

_FIRST_ROLLOUTS, _SEEKERS, _POPULATION, _GENERATIONS = 8, 16, 48, 3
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
    check_guesses(task, chosen.budget)
    most = (
        min(chosen.rollouts, (chosen.budget - task.env.steps_taken) // task.horizon)
        if chosen.budget
        else chosen.rollouts
    )
    if most < 2:
        raise DistillError("falsify needs at least two rollouts: one to find, and one to confirm.")
    hunt = _Hunt(task, plant, Context.seeded(chosen.seed), most, chosen.violations)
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
    def __init__(self, task: Task, plant: Plant, context: Context, most: int, wanted: int) -> None:
        self._task, self._plant, self._context = task, plant, context
        self._most, self._wanted = most, wanted
        self._tried: set[bytes] = set()
        self.found: list[Violation] = []
        self.teacher_rollouts = self.proxy_rollouts = 0

    def _left(self) -> int:
        """Rollouts that may still be tried. One is kept back for confirming."""
        return (self._most - self.teacher_rollouts - 1) * (len(self.found) < self._wanted)

    def run(self) -> None:
        rng, n = self._context.rng, self._plant.states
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
        units, seeds = self._worst_for_proxies(seekers)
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
        jump = seeker.radius * self._context.rng.uniform(-1, 1, len(seeker.centre))
        return 1 - np.abs((seeker.centre + jump + 1) % 4 - 2)  # reflected back into the box

    def _fit(self, parts: list[Samples]) -> Law:
        interface = self._plant.interface
        imitation = Imitation(parts, interface.actions, np.ones(interface.states + 1, bool))
        return imitation.least_squares(imitation.zero())

    def _worst_for_proxies(self, seekers: list[_Seeker]) -> tuple[np.ndarray, np.ndarray]:
        """One CEM search per seeker, all in one batch. Each slot has its own noise."""
        like, seeds = seekers[0].proxy.parameters, search_seeds(self._context.rng, _POPULATION)
        centres = like.new_tensor(np.array([s.centre for s in seekers]))[:, None]
        radii = like.new_tensor([s.radius for s in seekers])[:, None, None]
        optimizer = CEM(_POPULATION, 1.0, parents=6, floor=0.05)
        state, tried, margins = optimizer.start(0 * centres[:, 0]), [], []
        for _ in range(_GENERATIONS):
            candidates = optimizer.ask(state, self._context.generator(like))
            tried.append((centres + radii * candidates.clamp(-1, 1)).clamp(-1, 1))
            margins.append(self._proxy_margins(seekers, tried[-1], seeds))
            state = optimizer.tell(state, candidates, margins[-1])
        worst = torch.cat(margins, 1).argmin(1)
        units = torch.cat(tried, 1).take_along_dim(worst[:, None, None], 1)[:, 0]
        return units.cpu().numpy(), seeds[worst.cpu().numpy() % _POPULATION]

    def _proxy_margins(self, seekers: list[_Seeker], units: Tensor, seeds: np.ndarray) -> Tensor:
        """The least margin [K, P] to each seeker's clause, under its proxy."""
        plant, (count, size, n) = self._plant, units.shape
        self.proxy_rollouts += count * size
        proxies = Law(torch.stack([s.proxy.parameters for s in seekers]), plant.interface.actions)
        run = Run(plant, plant.within_initial(units.cpu().numpy()).reshape(-1, n), rough=True)
        proxies, seeds = proxies.numpy(), np.tile(seeds, count)
        for step in range(self._task.horizon):
            with np.errstate(all="ignore"):
                outputs = proxies.outputs(run.observation.reshape(count, size, -1))
            run.advance(outputs.reshape(count * size, -1), 1.0, plant.noise(seeds, step))
        margins = np.hstack(run.tally.margins).reshape(count, size, -1)
        return units.new_tensor(margins[np.arange(count), :, [s.clause for s in seekers]])

    def _try(self, units: np.ndarray, seeds: np.ndarray) -> list[tuple[np.ndarray, Samples]]:
        """Run the network. Give each episode's least margin to each clause, and its samples."""
        states = self._plant.within_initial(units)
        episodes = self._task.run_teacher(seeds, states)
        self.teacher_rollouts += len(units)
        for index in np.flatnonzero(episodes.failed):
            self._confirm(states[index], int(seeds[index]))
        lengths, trace = episodes.lengths.tolist(), episodes.trace
        runs = map(Samples, trace.states.split(lengths), trace.outputs.split(lengths))
        return list(zip(self._margins(episodes), runs, strict=True))

    def _margins(self, episodes: Episodes) -> np.ndarray:
        if episodes.tally:
            return np.hstack(episodes.tally.margins)
        paths = (episodes.path(index)[1:] for index in range(len(episodes.seeds)))
        with np.errstate(all="ignore"):
            least = [self._plant.safe.margins(path).min(0) for path in paths]
        return np.nan_to_num(least, nan=-np.inf)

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
        plant, last = self._plant, (alone.final_inner if alone.final_inner.size else alone.final)[0]
        if alone.tally:
            failure = alone.tally.failure(plant, 0, last), alone.tally.failed_at.item()
        else:
            failure = plant.safe.broken(last), alone.lengths.item()
        self.found.append(Violation.of(plant, state, *failure, seed))
