"""The starts and disturbances that ask most of a loop."""

import numpy as np

from distill.laws.law import Law
from distill.plants.disturbances import Push, Schedule, SquareWave
from distill.plants.plant import Plant
from distill.sim.linearisation import operating_point, tangent_plant
from distill.sim.starts import Starts, hold_of

_CORNERS, _SPREAD = 1024, 1024
_LONGEST_HALF_PERIOD = 10_000
_DETUNINGS = (0.9, 1.0, 1.1, 1.25)  # of a resonance's period, which nonlinear terms shift
_MOST_NUMBERS = 1 << 24  # in the responses from which worst cases are worked out


def demanding_starts(plant: Plant, gains: list[float], rng: np.random.Generator) -> Starts:
    """The corners, and states of which most lie on faces and edges, at each gain.

    Disturbances sit at the ends of their range: steady for half the starts, and else square waves.
    """
    spread = rng.uniform(1, 2, (_SPREAD, 1)) * rng.uniform(-1, 1, (_SPREAD, plant.interface.states))
    states = np.vstack([plant.corners(_CORNERS, rng), plant.within_initial(spread.clip(-1, 1))])
    count, d = len(states) * len(gains), len(plant.disturbed)
    halves = _LONGEST_HALF_PERIOD ** rng.uniform(0, 1, (count, d))
    halves[::4] = halves[::4, :1]  # all in step
    halves[1::2] = np.inf
    waves: list[Push] = list(map(SquareWave, rng.choice([-1, 1], (count, d)), halves))
    return _starts(np.tile(states, (len(gains), 1)), np.repeat(gains, len(states)), waves)


def worst_starts(plant: Plant, law: Law, gains: list[float], steps: int) -> Starts:
    """For each gain and face of the safe box, the corner and disturbance that go furthest to it;
    and square waves that ring the loop's two least damped oscillations.

    That is exact within `steps` for a linear plant that does not saturate. Others are linearised.
    """
    at, actions = operating_point(plant, law), plant.interface.actions
    tangent = tangent_plant(plant, at, actions.clip(law.outputs(at)))
    with np.errstate(all="ignore"):
        cases = [(gain, *case) for gain in gains for case in _worst(tangent, law, gain, steps)]
    own_gains, corners, pushes = zip(*cases, strict=True)
    return _starts(plant.within_initial(np.array(corners)), np.array(own_gains), list(pushes))


def _worst(plant: Plant, law: Law, gain: float, steps: int) -> list[tuple[np.ndarray, Push]]:
    """For x' = M x + c + D w, the most that h·x can be at step T comes from the corner
    sign(h Mᵀ) under w(t) = sign(h M^(T−1−t) D). T is where that first fails, and where it peaks."""
    f, ((W, b),), n = plant.transition, law.pieces, plant.interface.states
    M, c = f.A + gain * f.B @ W, f.c + gain * f.B @ b
    D, hold = np.diag(f.disturbance)[:, plant.disturbed], hold_of(steps)
    cases = _ringing(M, len(plant.disturbed))
    for _ in range(hold.bit_length() - 1):  # from here on, one step stands for `hold` of them
        c, D, M = c + M @ c, D + M @ D, M @ M
    watched = np.flatnonzero(plant.safe.bounded)
    seen = np.eye(n)[watched][None]  # [T, k, n]: h Mᵗ
    while len(seen) * hold <= steps and 2 * seen.size <= _MOST_NUMBERS and np.abs(M).max() > 1e-12:
        seen, M = np.concatenate([seen, seen @ M]), M @ M
    seen = seen[: steps // hold + 1]
    responses = seen @ D
    drifts, pushes = seen @ c, np.abs(responses).sum(-1)
    middle = seen @ plant.initial.mean(0) + drifts.cumsum(0) - drifts
    radius = np.abs(seen) @ np.ptp(plant.initial, axis=0) / 2 + pushes.cumsum(0) - pushes

    for side, faces in zip((-1, 1), plant.safe.faces()[:, watched], strict=True):
        for row in np.flatnonzero(np.isfinite(faces)):
            reached = np.nan_to_num(side * middle[:, row] + radius[:, row])
            levels = min(side * faces[row], reached.max()), reached.max() - 1e-6 * np.ptp(reached)
            response = side * np.nan_to_num(responses[:, row])
            steady = np.where(response.sum(0) < 0, -1.0, 1.0)
            for end in sorted({int(np.argmax(reached >= level)) for level in levels}):
                signs = np.vstack([np.sign(response[:end][::-1]), steady])
                schedule = Schedule.of(hold * np.arange(end + 1), np.where(signs, signs, steady))
                cases.append((np.where(side * seen[end, row] < 0, -1.0, 1.0), schedule))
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
