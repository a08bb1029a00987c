"""Recoveries: one period of a given action and then the law, simulated from pairs of a reading and
an action. They suggest a shield's rows, and prove nothing."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    at_constants,
    natural_scale,
    operating_point,
    time_constant,
)
from distill.loops.worst_cases import extreme_constants
from distill.plants.cases import Cases
from distill.plants.stepping import Exact, RungeKutta, Stepping

_TIME_CONSTANTS, _MOST_STEPS = 6, 4000  # of a recovery
_MOST_NUMBERS = 1 << 24  # in the margins' slopes at every look
_LOOKS = 3  # in each period of a continuous plant
_NUDGE = 1e-6  # of a usual size, for finite differences


class Recoveries:
    """For a loop with no memory, at Q extremes of its constants, and under calm signals.

    A pair is [y; u], with D entries. Its K margins are those that hold at the equilibrium, of which
    the requirements are made. Unless the law may be `saturating`, its limits give margins too. They
    are seen at T looks: the start, and some in each period.
    """

    def __init__(self, loop: ClosedLoop, saturating: bool) -> None:
        self.loop, plant, n, point = loop, loop.plant, loop.moving, operating_point(loop)
        self.points = at_constants(loop, point, extreme_constants(loop))
        self.states = states = np.array([each.local.state for each in self.points])
        sensors, calm = plant.sensors, loop.calm(states)
        unrounded = sensors and replace(sensors, resolution=0 * sensors.resolution)
        self._smooth = replace(loop, plant=replace(plant, sensors=unrounded))
        self._stepping = _with_looks(plant.stepping)
        self.looks_per_step = min(self._stepping.substeps, _LOOKS)

        readings = self._smooth.read(seeded(states, n), seeded(calm, n, n), NUMPY_DUALS)
        by_state, scale = np.nan_to_num(jacobian(readings, n)), natural_scale(loop)[:n]
        self.sees_the_state = bool((np.linalg.matrix_rank(by_state * scale) == n).all())
        # The readings [s] that the safe box confines.
        self.confined = ~by_state[0][:, ~np.isfinite(plant.safe.bounds).all(0)].any(1)
        self._to_state = scale[:, None] * np.linalg.pinv(by_state * scale)
        self.rests = np.hstack([readings.value[::n], loop.law(readings.value[::n])])  # [Q, D]
        usual = np.abs(np.vstack([by_state[0], point.local.K[:, :n]])) @ scale
        self.scale = np.where(usual > 0, usual, 1)  # [D], a usual size of each entry

        self._cases = [node for each in plant.requirements for node in Cases(plant, each).nodes]
        self._saturating = saturating
        held = loop.held(states, np.array([each.local.inputs for each in self.points]), calm)
        at_rest = self._every_margin(states, held)
        self._kept = np.flatnonzero(((at_rest > 0) & (at_rest < np.inf)).all(0))
        slowest = time_constant(max(each.spectral_radius() for each in self.points))
        per_step = self.rests.size * max(len(self._kept), 1) * self.looks_per_step
        most = np.clip(_MOST_NUMBERS // per_step, 2 * n, _MOST_STEPS)
        self.steps = math.ceil(min(_TIME_CONSTANTS * slowest + 2 * n, most))
        looks = np.arange(1 + self.steps * self.looks_per_step)
        self.fading = np.exp(-looks / self.looks_per_step / slowest)  # [T], of the slowest mode

    def _every_margin(self, state: np.ndarray, held: np.ndarray) -> np.ndarray:
        loop, plant, x = self._smooth, self.loop.plant, state[:, : self.loop.moving]
        margins = [plant.safe.margins(x)]
        if self._cases:
            values = plant.values(x, held)
            margins += [np.broadcast_to(node.compute(values), len(x)) for node in self._cases]
        if not self._saturating:
            outputs, limits = loop.law.outputs(loop.read(state, loop.calm(state))), loop.law.actions
            margins += [outputs - limits.low, limits.high - outputs]
        return np.column_stack(margins)

    def starts(self, extreme: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """The states [B, N] with those readings, to first order, at those extremes [B]."""
        states, n, s = self.states[extreme], self.loop.moving, self._to_state.shape[2]
        offsets = (pairs - self.rests[extreme])[:, :s, None]
        states[:, :n] += (self._to_state[extreme] @ offsets)[..., 0]
        return states

    def margins(self, extreme: np.ndarray, pairs: np.ndarray) -> Iterator[np.ndarray]:
        """At each look [B, K], from pairs [B, D] at those extremes [B]."""
        loop, stepping = self._smooth, self._stepping
        state = np.asfortranarray(self.starts(extreme, pairs))
        calm, outputs = loop.calm(state), pairs[:, self._to_state.shape[2] :]
        for step in range(self.steps):
            seen = loop.seen(state, calm)
            outputs = loop.outputs(seen, calm) if step else outputs
            held = loop.held(state, loop.apply(state, seen, outputs).inputs, calm)
            if not step:
                yield self._every_margin(state, held)[:, self._kept]
            for substep in range(1, stepping.substeps + 1):
                state[:, : loop.moving] = stepping.substep(state[:, : loop.moving], held, None)
                if substep * self.looks_per_step % stepping.substeps == 0:
                    yield self._every_margin(state, held)[:, self._kept]

    @np.errstate(all="ignore")
    def linearised(self, extreme: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """The margins near pairs [B, D], as rows [B, T, K, D + 1] on [y; u; 1].

        An action that is at a limit is nudged away from it.
        """
        (count, size), limits = pairs.shape, self.loop.law.actions
        nudges = np.tile(_NUDGE * self.scale, (count, 1))
        actions = slice(size - limits.size, size)
        nudges[:, actions] *= np.where(pairs[:, actions] + nudges[:, actions] > limits.high, -1, 1)
        near = pairs[:, None] + np.eye(size + 1, size) * nudges[:, None]
        looks = np.array(list(self.margins(extreme.repeat(size + 1), near.reshape(-1, size))))
        looks = looks.reshape(len(looks), count, size + 1, -1).transpose(1, 0, 3, 2)
        slopes = (looks[..., :-1] - looks[..., -1:]) / nudges[:, None, None]
        offsets = looks[..., -1:] - slopes @ pairs[:, None, :, None]
        return np.nan_to_num(np.concatenate([slopes, offsets], 3), posinf=0, neginf=0)

    @cached_property
    def at_rest(self) -> np.ndarray:
        """The rows [Q, T, K, D + 1] near each extreme's equilibrium."""
        return self.linearised(np.arange(len(self.rests)), self.rests)

    @cached_property
    def taken_by_signals(self) -> np.ndarray:
        """The most [Q, T, K] that signals take off each margin of the linearised loop, with the
        error in the first reading."""
        loop, sensors, n = self.loop, self.loop.plant.sensors, self.loop.moving
        rows, s = self.at_rest[..., :-1], self._to_state.shape[2]
        taken = np.zeros(rows.shape[:3])
        if sensors:
            taken += np.abs(rows[..., :s]) @ (sensors.noise + sensors.resolution / 2)
        for extreme, point in enumerate(self.points if loop.signals else ()):
            # What a signal does to the next state, as a pair under the law's own action.
            to_readings = np.linalg.pinv(self._to_state[extreme])
            weights = loop.law.at(self.rests[extreme, :s]).matrix[:, :-1]
            pushes = np.vstack([np.eye(s), weights]) @ to_readings @ point.local.D[:n]
            responses = np.abs(rows[extreme, :: self.looks_per_step] @ pushes).sum(2).cumsum(0)
            taken[extreme, 1:] += responses[:-1].repeat(self.looks_per_step, 0)
        return taken


def _with_looks(stepping: Stepping) -> Stepping:
    """With no more substeps than it takes to show how the plant behaves."""
    if isinstance(stepping, RungeKutta):
        return replace(stepping, substeps=_LOOKS * math.ceil(stepping.rough_substeps / _LOOKS))
    return replace(stepping, substeps=_LOOKS) if isinstance(stepping, Exact) else stepping
