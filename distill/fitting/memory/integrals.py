"""Which sensors a law should integrate, from where the ranges move its equilibrium."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.core.errors import DistillError, suggest
from distill.core.operations import NUMPY
from distill.core.wording import number
from distill.fitting.memory.filters import Integrated
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import OperatingPoint, at_constants, operating_point
from distill.loops.worst_cases import LinearMargins, extreme_constants

_PARALLEL = 0.7  # the cosine between a sensor and a margin, from which on it can stand for that
_NEAR = 0.02  # of a reading's spread or a margin's move, within which two count as the same
_NUDGE = 1e-4  # of the actions' range


class Offsets(NamedTuple):
    """Of a loop with no integrals at its Q equilibria, for the extreme values of its constants."""

    loop: ClosedLoop
    stable: bool
    moves: np.ndarray  # [Q, n], of the readings from their mean
    inputs: np.ndarray  # [Q, m], likewise
    rooms: np.ndarray  # [n], the width of the band in which each must stay for good
    targets: np.ndarray  # [n]
    responses: np.ndarray  # [n, m], of the settled readings to the law's bias

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, loop: ClosedLoop, spread: np.ndarray) -> "Offsets":
        """`spread` [n] is that of the readings in the teacher's episodes."""
        point, n = operating_point(loop), loop.plant.states
        state = point.local.state[None]
        read = loop.read(seeded(state, n), seeded(loop.calm(state), n, n), NUMPY_DUALS)
        usual, slopes = read.value[0], np.nan_to_num(jacobian(read, n)[0])
        points = at_constants(loop, point, extreme_constants(loop))
        resting = [each.local for each in points if each.at_rest] or [point.local]
        rests, inputs = (
            np.array([each.state for each in resting]),
            np.array([each.inputs for each in resting]),
        )
        by_bias = _settled_by_bias(loop, point)[:n]
        shifts = (rests - state)[:, :n].T, by_bias * loop.law.actions.half_range
        (low, high), required = _bands(loop, point, usual, slopes, shifts)

        # The middle of what is required; or else where the imitation rests, if that is allowed.
        rest = _rounded(usual, _NEAR * spread)
        inside = np.minimum((high - low) / 2, 10 * _NEAR * spread)
        rest = np.where((low < rest) & (rest < high), rest, rest.clip(low + inside, high - inside))
        middle, width = required.mean(0), required[1] - required[0]
        targets = np.where(width < np.inf, _rounded(middle, 1e-2 * width), rest)

        readings = loop.read(rests, loop.calm(rests), {**NUMPY, "round": lambda v, *_: v})
        stable = point.at_rest and point.spectral_radius() < 1
        responses = slopes @ by_bias
        moves, inputs = (each - each.mean(0) for each in (readings, inputs))
        return cls(loop, stable, moves, inputs, high - low, targets, responses)

    def named(self, names: list[str]) -> tuple[Integrated, ...]:
        known = self.loop.plant.interface.state_names
        for name in names:
            if name not in known:
                hint = suggest(name, known) or f" The law reads {', '.join(known)}."
                raise DistillError(f"--integrate: there is no sensor {name!r}.{hint}")
        if len(chosen := dict.fromkeys(names)) > (most := self.loop.law.actions.size):
            raise DistillError(
                f"--integrate: a law can hold at most one sensor at its target for each action, "
                f"and {self.loop.plant.name} has {most}."
            )
        return self._integrated([known.index(name) for name in chosen])

    def needed(self, used: np.ndarray, share: float) -> tuple[tuple[Integrated, ...], list[str]]:
        """Of those `used` that move by more than that `share` of their band, with the reasons.

        One integral also takes away whatever moves in step with its own sensor.
        """
        names, moves, reasons = self.loop.plant.interface.state_names, self.moves * used, {}
        for _ in range(self.loop.law.actions.size):
            swings = np.ptp(moves, axis=0)
            if (excess := swings / self.rooms.clip(min=1e-100)).max() <= share:
                break
            index = int(excess.argmax())
            reasons[index] = (
                f"It integrates {names[index]}, since the ranges would move its equilibrium by "
                f"{number(swings[index], 3)}, in a band of {number(self.rooms[index], 3)}."
            )
            own = moves[:, index]
            moves = moves - np.outer(own, own @ moves) / (own @ own)
        return self._integrated(list(reasons)), list(reasons.values())

    def _integrated(self, readings: Sequence[int]) -> tuple[Integrated, ...]:
        """They push the actions mainly as the ranges need them pushed."""
        responses, pushes = self.responses[list(readings)], self.inputs.T @ self.inputs
        mix = pushes / (np.trace(pushes) + 1e-300) + _NUDGE**2 * np.eye(len(pushes))
        gains = -mix @ responses.T @ np.linalg.pinv(responses @ mix @ responses.T)
        return tuple(
            Integrated(index, float(f"{self.targets[index]:.12g}"), own, response * self.stable)
            for index, own, response in zip(readings, gains.T, responses, strict=True)
        )


def _rounded(values: np.ndarray, within: np.ndarray) -> np.ndarray:
    """To zero, or else to few digits, by no more than that."""
    step = 10 ** np.floor(np.log10(within.clip(min=1e-100)))
    return np.asarray((values / step).round() * step * (np.abs(values) > within))


def _bands(
    loop: ClosedLoop,
    point: OperatingPoint,
    usual: np.ndarray,
    slopes: np.ndarray,
    shifts: tuple[np.ndarray, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """Bounds [2, n] that must last on the readings: all of them, and the requirements' alone.

    A margin that no sensor reads may still go in step with one, as the equilibrium `shifts`.
    """
    margins = LinearMargins.at(loop, point.local)
    lasting = margins.necessary & (margins.spans[:, 1] == np.inf)
    directions = margins.by_state[:, : loop.plant.states]
    # A margin changes by `shares` [n, K] times a reading, where the two are parallel.
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True).clip(min=1e-300)
    along = slopes @ directions.T / lengths
    shares = along / lengths * (np.abs(along) > _PARALLEL * np.linalg.norm(directions, axis=1))
    moves = [(slopes @ each, directions @ each) for each in shifts]
    read, met = map(np.hstack, zip(*moves, strict=True))
    ratios = read @ met.T / np.square(read).sum(1, keepdims=True)
    in_step = (np.abs(met).max(1) > _NUDGE) & ~shares.any(0)
    for read, met in moves:
        off = np.abs(met - ratios[..., None] * read[:, None]).max(2)
        in_step = in_step & (off <= _NEAR * np.abs(met).max(1) + _NUDGE**2)
    in_step &= np.abs(ratios) * lengths < np.linalg.norm(directions, axis=1) / _NUDGE**2
    shares = np.where(in_step, ratios, shares)
    ends = usual[:, None] - margins.values / shares

    def band(counted: np.ndarray) -> np.ndarray:
        low = ends.max(1, where=counted & (shares > 0), initial=-np.inf)
        return np.array([low, ends.min(1, where=counted & (shares < 0), initial=np.inf)])

    return band(lasting), band(lasting & (np.arange(len(lasting)) >= len(loop.plant.safe.clauses)))


def _settled_by_bias(loop: ClosedLoop, point: OperatingPoint) -> np.ndarray:
    """How the equilibrium moves [·, m] with each of the law's biases."""
    law, state, n = loop.law, point.local.state, loop.moving
    calm, pushes = loop.calm(state), []
    for row, nudge in enumerate(_NUDGE * law.actions.half_range):
        matrix = law.matrix.copy()
        matrix[row, -1] += nudge
        nudged = loop.under(Law.of(matrix, law.actions).with_memory(law.memory))
        pushes.append((nudged.step(state, calm) - loop.step(state, calm))[:n] / nudge)
    slope = np.eye(n) - point.local.M[:n, :n]
    return np.asarray(np.linalg.pinv(slope) @ np.nan_to_num(pushes, posinf=0, neginf=0).T)
