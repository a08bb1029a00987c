"""The starts and disturbances that ask most of a loop."""

from typing import NamedTuple

import numpy as np

from distill.laws.law import Law
from distill.plants.disturbances import Push, Schedule, SquareWave
from distill.plants.plant import Plant
from distill.plants.requirements import Window
from distill.sim.linearisation import feedback, operating_point, tangent_under
from distill.sim.starts import Starts, hold_of

_CORNERS, _SPREAD = 1024, 1024
_LONGEST_HALF_PERIOD = 10_000
_DETUNINGS = (0.9, 1.0, 1.1, 1.25)  # of a resonance's period, which nonlinear terms shift
_MOST_NUMBERS = 1 << 24  # in the responses from which worst cases are worked out


def demanding_starts(plant: Plant, gains: list[float], rng: np.random.Generator) -> Starts:
    """The corners, and states of which most lie on faces and edges, at each gain.

    Disturbances sit at the ends of their range: steady for half the starts, and else square waves.
    """
    spread = rng.uniform(1, 2, (_SPREAD, 1)) * rng.uniform(-1, 1, (_SPREAD, plant.states))
    states = np.vstack([plant.corners(_CORNERS, rng), plant.within_initial(spread.clip(-1, 1))])
    count, d = len(states) * len(gains), len(plant.disturbed)
    halves = _LONGEST_HALF_PERIOD ** rng.uniform(0, 1, (count, d))
    halves[::4] = halves[::4, :1]  # all in step
    halves[1::2] = np.inf
    waves: list[Push] = list(map(SquareWave, rng.choice([-1, 1], (count, d)), halves))
    return _starts(np.tile(states, (len(gains), 1)), np.repeat(gains, len(states)), waves)


def worst_starts(plant: Plant, law: Law, gains: list[float], steps: int) -> Starts:
    """For each gain and each way to fail, the corner and disturbance that go furthest to it;
    and square waves that ring the loop's two least damped oscillations.

    That is exact within `steps` for a linear loop. Others are linearised.
    """
    at = operating_point(plant, law)
    tangent, aims = tangent_under(plant, law, at), _aims(plant, law, at)
    law = law.at(plant.observe(at))
    with np.errstate(all="ignore"):
        cases = [
            (gain, *case) for gain in gains for case in _worst(tangent, law, aims, gain, steps)
        ]
    cases = cases or [
        (gains[0], np.ones(plant.states), SquareWave(*np.ones((2, len(plant.disturbed)))))
    ]
    own_gains, corners, pushes = zip(*cases, strict=True)
    return _starts(plant.within_initial(np.array(corners)), np.array(own_gains), list(pushes))


class _Aim(NamedTuple):
    """A failure may lie where `direction` · x passes `level` within the window."""

    direction: np.ndarray
    level: float
    window: Window


def _aims(plant: Plant, law: Law, at: np.ndarray) -> list[_Aim]:
    """The safe box's faces. Of a requirement, each state that it reads and each clause's slope."""
    axes, aims = np.eye(plant.states), []
    for side, faces in zip((-1, 1), plant.safe.faces(), strict=True):
        aims += [
            _Aim(side * axes[i], side * faces[i], Window())
            for i in np.flatnonzero(np.isfinite(faces))
        ]
    for each in plant.requirements:
        with np.errstate(all="ignore"):
            down, up = (at + side * 1e-6 * np.diag(plant.safe.unit) for side in (-1, 1))
            falls = np.subtract(*(each.margins(x, law(plant.observe(x))) for x in (down, up)))
        read = axes[[index for index in each.reads() if index < plant.states]]
        directions = np.vstack([read, -read, np.nan_to_num(falls.T / plant.safe.unit)])
        aims += [_Aim(h, np.inf, each.window) for h in directions if h.any()]
    return aims


def _worst(
    plant: Plant, law: Law, aims: list[_Aim], gain: float, steps: int
) -> list[tuple[np.ndarray, Push]]:
    """For x' = M x + c + D w, the most that h·x can be at step T comes from the corner
    sign(h Mᵀ) under w(t) = sign(h M^(T−1−t) D). T is where that first fails, and where it peaks."""
    f, (W, b) = plant.transition, feedback(plant, law)
    M, c = f.A + gain * f.B @ W, f.c + gain * f.B @ b
    D, hold = f.D, hold_of(steps)
    cases = _ringing(M, len(plant.disturbed))
    for _ in range(hold.bit_length() - 1):  # from here on, one step stands for `hold` of them
        c, D, M = c + M @ c, D + M @ D, M @ M
    seen = np.reshape([aim.direction for aim in aims], (1, len(aims), len(M)))  # [T, k, n]: h Mᵗ
    while len(seen) * hold <= steps and 2 * seen.size <= _MOST_NUMBERS and np.abs(M).max() > 1e-12:
        seen, M = np.concatenate([seen, seen @ M]), M @ M
    seen = seen[: steps // hold + 1]
    responses = seen @ D
    drifts, pushes = seen @ c, np.abs(responses).sum(-1)
    middle = seen @ plant.initial.mean(0) + drifts.cumsum(0) - drifts
    radius = np.abs(seen) @ np.ptp(plant.initial, axis=0) / 2 + pushes.cumsum(0) - pushes

    for row, aim in enumerate(aims):
        first, last = (int(min(time / hold, len(seen) - 1)) for time in aim.window[:2])
        reached = np.nan_to_num(middle[:, row] + radius[:, row])[first : last + 1]
        levels = min(aim.level, reached.max()), reached.max() - 1e-6 * np.ptp(reached)
        ends = {first + int(np.argmax(reached >= level)) for level in levels}
        response = np.nan_to_num(responses[:, row])
        steady = np.where(response.sum(0) < 0, -1.0, 1.0)
        for end in sorted(ends | ({last} if aim.window.last < np.inf else set())):
            signs = np.vstack([np.sign(response[:end][::-1]), steady])
            schedule = Schedule.of(hold * np.arange(end + 1), np.where(signs, signs, steady))
            cases.append((np.where(seen[end, row] < 0, -1.0, 1.0), schedule))
    return cases


def _ringing(M: np.ndarray, disturbances: int) -> list[tuple[np.ndarray, Push]]:
    poles = np.linalg.eigvals(np.nan_to_num(M)) if disturbances else np.zeros(0)
    rates = np.log(poles[poles.imag > 0].astype(complex))
    halves = np.pi / rates.imag[np.argsort(-rates.real / rates.imag)[:2]]
    ones = np.ones(disturbances)
    waves = (SquareWave(ones, k * half * ones) for half in halves for k in _DETUNINGS)
    return [(np.ones(len(M)), wave) for wave in waves]


def _starts(states: np.ndarray, gains: np.ndarray, pushes: list[Push]) -> Starts:
    return Starts(states, np.zeros(len(states), int), gains, np.array(pushes, object))
