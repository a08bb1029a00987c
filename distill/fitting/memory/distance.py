"""The distance to the teacher near one law with memory, by the Gauss-Newton model.

A filter's output depends on its tuning, and an integral makes up for any steady change in the rest
of the law. So no fixed set of samples gives this distance, and episodes are run again for a small
change in each coefficient.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.operations import NUMPY
from distill.core.progress import progress
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart, Samples
from distill.fitting.memory.filters import Filters
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.optimizers.optimizer import Objective
from distill.plants.stepping import RungeKutta
from distill.sim.episodes import Episodes
from distill.task.task import PlantTask

_EPISODES = 96
_NUDGE = 1e-3  # of a coefficient's usual size
# What a change of one usual size counts for beside the model, as a share of the distance; and in
# the coordinates of a search, as a share of the teacher's mean square action.
_DAMPING, _FLOOR = 0.02, 1e-3
# Laws [P] → their actions less the teacher's [P, N, m], on the same N steps of episodes.
Errors = Callable[[Law], np.ndarray]
# Rounding would hide a small change, so it is taken for noise of its size.
_SMOOTH = {**NUMPY, "round": lambda values, steps, shares: values + shares * steps / 2}


class _Model(NamedTuple):
    """distance = value + 2 slope · δ + δ · curvature δ, for δ = vector − centre."""

    centre: Tensor
    value: float
    slope: Tensor
    curvature: Tensor

    def at(self, vectors: Tensor) -> Tensor:
        moves = vectors - self.centre
        return self.value + ((2 * self.slope + moves @ self.curvature) * moves).sum(-1)


@dataclass(frozen=True)
class _Chart:
    filters: Filters
    origin: Tensor
    basis: Tensor  # [r, D]

    @property
    def size(self) -> int:
        return len(self.basis)

    def zero(self) -> Tensor:
        return self.basis.new_zeros(self.size)

    def vectors(self, params: Tensor) -> Tensor:
        return self.origin + params @ self.basis

    def laws(self, params: Tensor) -> Law:
        laws = self.filters.laws(self.vectors(params.view(-1, self.size)))
        return laws if params.dim() > 1 else laws[0]


class FilteredImitation(Imitation):
    """At first it is on the teacher's episodes, with the filters run along those.

    Its samples are those of the features, and only give the sizes of things.
    """

    def __init__(self, filters: Filters, episodes: Episodes, bias: bool) -> None:
        self.filters, self._damping = filters, _DAMPING
        recording, tunings = _Recording.of(episodes), torch.tensor(filters.estimator.tunings)
        fits = [recording.fitted(filters, tuning, bias) for tuning in tunings]
        samples, vector, _ = min(fits, key=lambda fit: fit[2])
        free = np.append(np.ones(filters.shape[1] - 1, bool), bias)
        super().__init__([samples], filters.interface.actions, free)
        spread = torch.cat([self.moments.spread, vector.new_ones(1)])
        sizes = (self.unit / spread.where(spread > 0, 1)).repeat(filters.shape[0])
        self._sizes = torch.cat([sizes, vector.new_ones(tunings.shape[1])])
        self._moving = torch.cat([self.free.repeat(filters.shape[0]), tunings[0] < torch.inf])
        self._model = self._measured(vector, recording.errors)

    @property
    def law(self) -> Law:
        """The one that it was measured at."""
        return self.filters.laws(self._model.centre[None])[0]

    def along_own_episodes(
        self, task: PlantTask, seeds: np.ndarray, law: Law, surprise: float = 1.0
    ) -> "FilteredImitation":
        """Measured at that law, and damped so many times as much as this one."""
        progress("running the law's own episodes")
        other = copy.copy(self)
        other._damping = surprise * self._damping
        other._model = other._measured(
            self._vector(law), lambda laws: _in_closed_loop(task, seeds[:_EPISODES], laws)
        )
        return other

    def damped(self, times: float) -> "FilteredImitation":
        """So that a step against it is shorter."""
        other, model = copy.copy(self), self._model
        other._damping = times * self._damping
        more = model.curvature.diagonal().diag() * other._damping
        other._model = model._replace(curvature=model.curvature + more)
        return other

    def _measured(self, vector: Tensor, errors: Errors) -> _Model:
        nudges = _NUDGE * self._sizes
        vectors = torch.cat([vector[None], vector + nudges.diag()])
        found = errors(self.filters.laws(vectors).numpy())
        flat = (
            np.nan_to_num(found, posinf=0, neginf=0).reshape(len(found), -1) / found.shape[1] ** 0.5
        )
        here, slopes = flat[0], (flat[1:] - flat[0]) / nudges.cpu().numpy()[:, None]
        value = float(here @ here)
        damping = (self._damping * value / self._sizes.square()).diag()
        curvature = vector.new_tensor(slopes @ slopes.T) + damping
        return _Model(vector, value, vector.new_tensor(slopes @ here), curvature)

    def _vector(self, law: Law) -> Tensor:
        return self.filters.vectors(law.beside(self._sizes)[None])[0]

    def on(self, device: torch.device) -> Imitation:
        other = copy.copy(self)
        vars(other).update(vars(self.of(self.parts).on(device)))
        other._sizes, other._moving = self._sizes.to(device), self._moving.to(device)
        centre, value, slope, curvature = self._model
        other._model = _Model(centre.to(device), value, slope.to(device), curvature.to(device))
        return other

    def loss(self, law: Law) -> float:
        return max(self._model.at(self._vector(law)).item(), 0.0)

    def rounded(self, law: Law) -> Law:
        """A blend of two laws first gets the integrals that go with its own gains."""
        return self.filters.laws(self._vector(law)[None])[0].rounded()

    def regularised(
        self, start: Law, box: Tensor, free: Tensor, context: Context
    ) -> tuple[Chart, Objective]:
        axes = self._sizes.diag()[self._moving]
        values, vectors = torch.linalg.eigh(axes @ self._model.curvature @ axes.T / self.unit**2)
        basis = (vectors / (values.clamp(min=0) + _FLOOR).sqrt()).T @ axes
        chart = _Chart(self.filters, self._vector(start), basis)
        return (
            chart,
            lambda params: self._model.at(chart.vectors(params)).clamp(min=0) / self.unit**2,
        )


class _Recording(NamedTuple):
    """Some of the teacher's episodes, step by step."""

    readings: np.ndarray  # [T, E, n]
    actions: np.ndarray  # [T, E, m]
    running: np.ndarray  # [T, E]

    @classmethod
    def of(cls, episodes: Episodes) -> "_Recording":
        trace, count = episodes.trace, min(len(episodes.seeds), _EPISODES)
        rows = int(episodes.lengths[:count].sum())
        running = np.arange(episodes.lengths[:count].max()) < episodes.lengths[:count, None]

        def padded(values: Tensor) -> np.ndarray:
            table = np.zeros((*running.shape, values.shape[1]))
            table[running] = values[:rows].cpu().numpy()
            return table.swapaxes(0, 1)

        return cls(padded(trace.readings), padded(trace.outputs), running.T)

    def _inputs(self, laws: Law) -> np.ndarray:
        """[y; m] of a batch, [P, N, n + k]. Their memory is told the teacher's actions."""
        assert laws.memory is not None
        update, memory, steps = laws.memory.update, laws.first_memory(self.readings[0]), []
        for readings, actions in zip(self.readings, self.actions, strict=True):
            y, u = (np.tile(each, (len(laws), 1, 1)) for each in (readings, actions))
            steps.append(np.dstack([y, memory]))
            memory = NUMPY["affine"](update[..., :-1], update[..., -1], np.dstack([steps[-1], u]))
        return np.stack(steps, 1)[:, self.running]

    def errors(self, laws: Law) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(laws(self._inputs(laws)) - self.actions[self.running])

    def fitted(self, filters: Filters, tuning: Tensor, bias: bool) -> tuple[Samples, Tensor, float]:
        """At that tuning: the samples, the vector from least squares, and its distance."""
        (m, width), n, k = filters.shape, filters.interface.states, len(filters.estimator.names)
        idle = filters.laws(torch.cat([tuning.new_zeros(m * width), tuning])[None]).numpy()
        features, targets = self._inputs(idle)[0], self.actions[self.running]
        rows = filters.estimator.features(filters.estimator.gain(tuning[None]))[0].numpy()
        features[:, n : n + k] = features[:, : n + k] @ rows.T
        known = np.column_stack([features, np.full(len(features), float(bias))])
        known[:, n + k : -1] = 0  # the teacher has no integral to copy
        sizes = np.sqrt(np.square(known).mean(0)) + 1e-300
        gains = np.linalg.lstsq(known / sizes, targets, rcond=1e-4)[0].T / sizes.clip(min=1e-150)
        distance = float(np.square(known @ gains.T - targets).sum(1).mean())
        samples = Samples(tuning.new_tensor(features), tuning.new_tensor(targets))
        return samples, torch.cat([tuning.new_tensor(gains.ravel()), tuning]), distance


@np.errstate(all="ignore")
def _in_closed_loop(task: PlantTask, seeds: np.ndarray, laws: Law) -> np.ndarray:
    loop, stepping = ClosedLoop(task.source, laws), task.source.stepping
    if isinstance(stepping, RungeKutta):
        stepping = replace(stepping, substeps=stepping.rough_substeps)
    state, observed, actions = np.tile(loop.starts(seeds), (len(laws), 1, 1)), [], []
    for step, drawn in enumerate(loop.drawn(seeds, np.arange(task.horizon))):
        signals = np.tile(drawn, (len(laws), 1, 1))
        state = state if step else loop.begin(state, signals, _SMOOTH)
        memory = state[..., loop.moving - len(laws.memory_names) : loop.moving]
        actions.append(laws(np.dstack([loop.read(state, signals, _SMOOTH), memory])))
        observed.append(loop.observe(state, signals))
        sample = loop.sample(state, signals, _SMOOTH)
        held = loop.held(state, sample.inputs, signals)
        x = stepping(loop.split(state)[0], held, loop.disturbance(signals))
        state = loop.with_parts(state, x, sample.memory)
    task.env.steps_taken += len(laws) * len(seeds) * task.horizon
    seen = np.nan_to_num(np.stack(observed, 2)).clip(-1e6, 1e6)
    times = torch.arange(task.horizon, device=task.device).repeat(len(seeds))
    labels = [
        task.label(torch.tensor(each, device=task.device).flatten(0, 1), times) for each in seen
    ]
    return np.asarray(
        np.stack(actions, 2).reshape(len(laws), len(times), -1) - torch.stack(labels).numpy()
    )
