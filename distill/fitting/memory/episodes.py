"""Episodes on which a batch of laws with memory is compared with the teacher."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.operations import NUMPY, Operations
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.plants.plant import Plant
from distill.plants.stepping import RungeKutta
from distill.sim.episodes import Episodes
from distill.task.sources import need_plant
from distill.task.task import Task

_FAR = 1e15  # where an episode that diverges is cut off
# Rounding would hide a small change in a law, so it is taken for noise of its size.
_SMOOTH: Operations = {**NUMPY, "round": lambda values, steps, shares: values + shares * steps / 2}


class Errors(NamedTuple):
    """Of P laws at the same N steps. Each law's squares add up to its distance."""

    values: np.ndarray  # [P, N, m]
    safe: np.ndarray  # [N], whether the first law's episode was still in the safe box


class Recording(NamedTuple):
    """Some of the teacher's episodes. A law's memory runs along them, and is told its actions."""

    readings: np.ndarray  # [T, E, n]
    actions: np.ndarray  # [T, E, m]
    running: np.ndarray  # [T, E]

    @classmethod
    def of(cls, episodes: Episodes, count: int) -> "Recording":
        trace, lengths = episodes.trace, episodes.lengths[:count]
        running = np.arange(lengths.max()) < lengths[:, None]

        def padded(values: Tensor) -> np.ndarray:
            table = np.zeros((*running.shape, values.shape[1]))
            table[running] = values[: lengths.sum()].cpu().numpy()
            return table.swapaxes(0, 1)

        return cls(padded(trace.readings), padded(trace.outputs), running.T)

    @np.errstate(all="ignore")
    def inputs(self, laws: Law) -> np.ndarray:
        """[y; m] of a batch, [P, N, n + k]."""
        assert laws.memory is not None
        update, memory, steps = laws.memory.update, laws.first_memory(self.readings[0]), []
        for readings, actions in zip(self.readings, self.actions, strict=True):
            y, u = (np.tile(each, (len(laws), 1, 1)) for each in (readings, actions))
            steps.append(np.dstack([y, memory]))
            memory = NUMPY["affine"](update[..., :-1], update[..., -1], np.dstack([steps[-1], u]))
        return _bounded(np.stack(steps, 1)[:, self.running])

    def errors(self, laws: Law, alike: bool = False) -> Errors:
        values = laws(self.inputs(laws)) - self.actions[self.running]
        return Errors(values / values.shape[1] ** 0.5, np.ones(values.shape[1], bool))


@dataclass(frozen=True)
class Runs:
    """Each law's own E episodes, which go on outside the safe box.

    A law is compared with the teacher at the same true state. In the last episodes it may instead
    be compared with the actions that are to be `kept`, step by step.
    """

    task: Task
    plant: Plant
    seeds: np.ndarray
    starts: np.ndarray  # [E, N], of the open loop
    weights: np.ndarray  # [E], which add up to one
    kept: np.ndarray | None = None  # [·, T, m]

    @classmethod
    def of(cls, task: Task, seeds: np.ndarray, states: np.ndarray | None = None) -> "Runs":
        plant = need_plant(task.source, "Changing a law with memory")
        starts = OpenLoop(plant).starts(seeds, states)
        return cls(task, plant, seeds, starts, np.full(len(seeds), 1 / len(seeds)))

    def keeping(self, law: Law, elsewhere: "Runs", share: float) -> "Runs":
        """With that `share` of the weight on doing `elsewhere` what the law does."""
        return Runs(
            self.task,
            self.plant,
            np.append(self.seeds, elsewhere.seeds),
            np.vstack([self.starts, elsewhere.starts]),
            np.append((1 - share) * self.weights, share * elsewhere.weights),
            elsewhere._run(law[None], _SMOOTH)[0][0],
        )

    def errors(self, laws: Law, alike: bool = False) -> Errors:
        """Laws that are `alike` all switch where the first does, so that their slopes show."""
        task = self.task
        errors, observed, safe = self._run(
            laws, {**_SMOOTH, "switch": _as_the_first} if alike else _SMOOTH
        )
        taught = len(self.seeds) - (0 if self.kept is None else len(self.kept))
        times = torch.arange(task.horizon, device=task.device).repeat(taught)
        for own, seen in zip(errors[:, :taught], observed[:, :taught], strict=True):
            labels = task.label(torch.tensor(seen, device=task.device).flatten(0, 1), times)
            own -= labels.cpu().numpy().reshape(own.shape)
        errors[:, taught:] -= 0 if self.kept is None else self.kept
        errors *= np.sqrt(self.weights / task.horizon)[:, None, None]
        return Errors(errors.reshape(len(laws), safe.size, -1), safe.ravel())

    @np.errstate(all="ignore")
    def _run(self, laws: Law, table: Operations) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The actions [P, E, T, m], the observations likewise, and `safe` [E, T] as in `Errors`."""
        plant, k = self.plant, len(laws.memory_names)
        loop, stepping = ClosedLoop(plant, laws), plant.stepping
        if isinstance(stepping, RungeKutta):
            stepping = replace(stepping, substeps=stepping.rough_substeps)
        state, actions, observed, safe = (
            np.tile(loop.of_open(self.starts), (len(laws), 1, 1)),
            [],
            [],
            [],
        )
        for step, drawn in enumerate(loop.drawn(self.seeds, np.arange(self.task.horizon))):
            signals = np.tile(drawn, (len(laws), 1, 1))
            state = state if step else loop.begin(state, signals, table)
            x, memory, _ = loop.split(state)
            actions.append(laws.step(loop.read(state, signals, table), memory[..., -k:], table)[0])
            observed.append(loop.observe(state, signals))
            safe.append(plant.safe.holds(x[0]))
            sample = loop.sample(state, signals, table)
            x = stepping(x, loop.held(state, sample.inputs, signals), loop.disturbance(signals))
            state = loop.with_parts(state, x, sample.memory)
        self.task.env.steps_taken += len(laws) * len(self.seeds) * self.task.horizon
        so_far = np.logical_and.accumulate(safe).T
        return _bounded(np.stack(actions, 2)), _bounded(np.stack(observed, 2)), so_far


def _as_the_first(rows: np.ndarray, count: int) -> np.ndarray:
    blocks = rows.reshape(*rows.shape[:2], count, -1)
    return blocks[:, np.arange(rows.shape[1]), blocks[0, ..., 0].argmax(1), 1:]


def _bounded(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(values, copy=False, nan=_FAR).clip(-_FAR, _FAR, out=values))
