"""Which sensors a law should integrate, from where the ranges move its equilibrium."""

from typing import NamedTuple

import numpy as np

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.core.errors import DistillError, suggest
from distill.core.operations import NUMPY
from distill.core.wording import number
from distill.fitting.memory.filters import Integrated
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import MARGINAL, at_constants, operating_point
from distill.loops.worst_cases import LinearMargins, extreme_constants

_PARALLEL = 0.7  # the cosine between a sensor and a margin, from which on it can stand for that


class Offsets(NamedTuple):
    """Of a loop with no integrals at its Q equilibria, for the extreme values of its constants."""

    loop: ClosedLoop
    usual: np.ndarray  # [n], the readings at the middle of the ranges
    readings: np.ndarray  # [Q, n], less their mean
    inputs: np.ndarray  # [Q, m], likewise
    bands: np.ndarray  # [2, n], in which each must stay for what lasts; infinite where none says

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, loop: ClosedLoop) -> "Offsets":
        point, n = operating_point(loop), loop.plant.states
        state, margins = point.local.state[None], LinearMargins.at(loop, point.local)
        read = loop.read(seeded(state, n), seeded(loop.calm(state), n, n), NUMPY_DUALS)
        usual, slopes = read.value[0], np.nan_to_num(jacobian(read, n)[0])
        lasting = margins.necessary & (margins.spans[:, 1] == np.inf)
        values, directions = margins.values[lasting], margins.by_state[lasting, :n]
        # A margin changes by `shares` [n, K] times a reading, where the two are parallel.
        lengths = np.linalg.norm(slopes, axis=1, keepdims=True).clip(min=1e-300)
        along = slopes @ directions.T / lengths
        shares = along / lengths * (np.abs(along) > _PARALLEL * np.linalg.norm(directions, axis=1))
        ends = usual[:, None] - values / shares
        low = ends.max(1, where=shares > 0, initial=-np.inf)
        high = ends.min(1, where=shares < 0, initial=np.inf)

        points = at_constants(loop, point, extreme_constants(loop))
        rests = [each.local for each in points if each.at_rest] or [point.local]
        states = np.array([each.state for each in rests])
        inputs = np.array([each.inputs for each in rests])
        readings = loop.read(states, loop.calm(states), {**NUMPY, "round": lambda v, *_: v})
        readings, inputs = (each - each.mean(0) for each in (readings, inputs))
        return cls(loop, usual, readings, inputs, np.array([low, high]))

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
        return tuple(self._integrated(known.index(name)) for name in chosen)

    def needed(self, used: np.ndarray, share: float = 1.0) -> dict[str, Integrated]:
        """Of those `used` that move by more than that `share` of their band, under the reasons.

        One integral also takes away whatever moves in step with its own sensor.
        """
        names, rooms = self.loop.plant.interface.state_names, self.bands[1] - self.bands[0]
        moves, chosen = self.readings * used, dict[str, Integrated]()
        for _ in range(self.loop.law.actions.size):
            swings = np.ptp(moves, axis=0)
            if (excess := swings / rooms.clip(min=1e-300)).max() <= share:
                break
            index = int(excess.argmax())
            reason = (
                f"It integrates {names[index]}, since the ranges would move its equilibrium by "
                f"{number(swings[index], 3)}, in a band of {number(rooms[index], 3)}."
            )
            chosen[reason], own = self._integrated(index), moves[:, index]
            moves = moves - np.outer(own, own @ moves) / (own @ own)
        return chosen

    def _integrated(self, index: int) -> Integrated:
        """Its target is the middle of its band, or else zero, or the rest where that is outside."""
        (low, high), law, moves = self.bands[:, index], self.loop.law, self.readings[:, index]
        target = 0.0 if low < 0 < high else self.usual[index]
        if high - low < np.inf:
            target = (low + high) / 2 * (abs(low + high) > MARGINAL * (high - low))
        stiffness = law.matrix[:, index]
        if np.abs(moves).max() > MARGINAL * abs(self.usual[index]) and self.inputs.any():
            stiffness = moves @ self.inputs / (moves @ moves)
        elif law.memory:
            A, B, C, D = law.memory.state_space(law.matrix)
            stiffness = (D + C @ np.linalg.pinv(np.eye(len(A)) - A) @ B)[:, index]
        return Integrated(index, float(f"{target:.9g}"), stiffness)
