"""Which memory a law needs on a rig, from the rig linearised where its teacher settles."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, solve_discrete_are

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.core.errors import DistillError, suggest
from distill.core.progress import note
from distill.core.spaces import Interface
from distill.fitting.memory.filters import Estimator, Integrated, Observer, Rates
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import MARGINAL, at_constants, operating_point
from distill.loops.open_loop import OpenLoop
from distill.loops.worst_cases import LinearMargins, extreme_constants
from distill.plants.plant import Plant
from distill.sim.episodes import Episodes

_SHOWN = 1e-6  # of a direction's size, below which what is left of it counts as nothing
_DRIFTS = np.geomspace(1e-10, 1, 11)  # variances of a step's error, for a Kalman filter
_PARALLEL = 0.7  # the cosine between a sensor and a margin, from which on it can stand for that


class _Local(NamedTuple):
    """z' = A z + B u + c and y = C z + d, for the states and then the actions on their way.

    The teacher sees O z. Parameters are at the middle of their ranges.
    """

    A: np.ndarray
    B: np.ndarray
    c: np.ndarray
    C: np.ndarray
    d: np.ndarray
    O: np.ndarray  # noqa: E741
    sizes: np.ndarray  # of the entries of z in the teacher's episodes

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, plant: Plant, episodes: Episodes) -> "_Local":
        loop, trace = OpenLoop(plant), episodes.trace
        visited = (trace.inner if trace.inner.numel() else trace.states).cpu().numpy()
        n, state, action = loop.moving, loop.initial.mean(0), trace.outputs.median(0).values.numpy()
        state[:n], width = np.median(visited[:, :n], axis=0), n + len(action)
        z, u = seeded(state[None], width), seeded(action[None], width, n)
        z.derivative[:, n:] = 0
        calm = seeded(loop.calm(state[None]), width, width)
        after = loop.hold(z, loop.send(z, u, NUMPY_DUALS), calm, NUMPY_DUALS)
        read, observed = (see(z, calm, NUMPY_DUALS) for see in (loop.read, loop.observe))
        steps, C, O = (np.nan_to_num(jacobian(each, width)[0]) for each in (after, read, observed))  # noqa: E741
        A, B, C, O = steps[:n, :n], steps[:n, n:], C[:, :n], O[:, :n]  # noqa: E741
        c, d = after.value[0, :n] - A @ state[:n] - B @ action, read.value[0] - C @ state[:n]
        sizes = visited[:, :n].std(0)
        return cls(A, B, c, C, d, O, np.where(sizes > 0, sizes, 1))

    def hidden(self, derivatives: int, states: int) -> np.ndarray:
        """Directions [states, ·] that neither the readings nor so many of their rates show."""
        scale = self.sizes[:states]
        change = (self.A[:states, :states] - np.eye(states)) * scale / scale[:, None]
        rows, shown = self.C[:, :states] * scale, np.zeros((0, states))
        for _ in range(derivatives + 1):
            lengths = np.linalg.norm(rows, axis=1, keepdims=True)
            shown = np.vstack([shown, rows := rows / lengths.clip(min=1e-300)])
            rows = rows @ change
        return np.asarray(null_space(shown, rcond=_SHOWN))

    def determines(self, derivatives: int, states: int) -> bool:
        """Whether those give all that the teacher sees of the states."""
        seen = self.O[:, :states] * self.sizes[:states]
        left = np.abs(seen @ self.hidden(derivatives, states)).max(1, initial=0)
        return bool((left <= 1e-3 * np.abs(seen).max(1)).all())


def choose_estimator(
    plant: Plant, interface: Interface, episodes: Episodes, kind: str | None
) -> Estimator:
    """Of that `kind`, or else the simplest that gives the states that the teacher sees."""
    local = _Local.of(plant, episodes)
    if kind is None and local.determines(0, plant.states):
        kind = "none"
    elif kind is None and local.determines(1, plant.states):
        kind = "rates"
        note(
            "Adding filtered rates: with those, the sensors give the states that the teacher sees."
        )
    elif kind is None:
        kind = "observer"
        note("Adding an observer: the sensors and their rates do not give what the teacher sees.")
    if kind != "none":
        _check_none_hidden(plant, local)
    if kind == "observer":
        return _observer(plant, local)
    return Rates.of(interface, interface.states if kind == "rates" else 0)


def _check_none_hidden(plant: Plant, local: _Local) -> None:
    """A mode that no reading ever shows must die out by itself, unless nothing bounds it."""
    n, hidden = plant.states, local.hidden(plant.states, plant.states)
    scaled = local.A[:n, :n] * local.sizes[:n] / local.sizes[:n, None]
    values, vectors = np.linalg.eig(hidden.T @ scaled @ hidden)
    for value, mode in zip(values, np.abs(hidden @ vectors).T, strict=True):
        if abs(value) > 1 + _SHOWN and (mode > 1e-3)[plant.safe.bounded].any():
            name = plant.state_names[int((mode * plant.safe.bounded).argmax())]
            raise DistillError(
                f"The sensors of {plant.name} never show {name}, which does not come to rest by "
                "itself. No law can hold it: add a sensor that depends on it."
            )


def _observer(plant: Plant, local: _Local) -> Observer:
    """Its tunings are Kalman filters, from one that trusts the model to one that does not."""
    n, loop, (A, C, sizes) = plant.states, OpenLoop(plant), (local.A, local.C, local.sizes)
    errors = np.zeros(len(C))
    if sensors := plant.sensors:
        errors = sensors.noise + sensors.resolution / 2
    noise = np.diag(np.maximum(errors, 1e-3 * np.abs(C) @ sizes) ** 2 + 1e-300)
    gains = []
    for drift in _DRIFTS:
        with suppress(ValueError):
            P = solve_discrete_are(A[:n, :n].T, C[:, :n].T, drift * np.diag(sizes[:n] ** 2), noise)
            gains.append(
                A[:n, :n] @ P @ C[:, :n].T @ np.linalg.inv(C[:, :n] @ P @ C[:, :n].T + noise)
            )
    gains = gains or [np.zeros((n, len(C)))]
    usual = np.abs(gains[len(gains) // 2]) + 1e-2 * np.outer(
        sizes[:n], 1 / (np.abs(C) @ sizes + 1e-300)
    )

    # The first estimate is the likeliest start, given the first readings.
    middle, prior = loop.initial.mean(0)[: loop.moving], np.ptp(loop.initial, axis=0)[: loop.moving]
    first = (prior**2 * C).T @ np.linalg.inv(prior**2 * C @ C.T + noise)
    start = np.column_stack([first, middle - first @ (C @ middle + local.d)])
    names = tuple(f"{name}_estimate" for name in plant.state_names) + loop.memory
    tunings = (np.array(gains) / usual).reshape(len(gains), -1)
    return Observer(names, *local[:5], start, tunings, usual)


def integrals(loop: ClosedLoop, asked: list[str] | None) -> tuple[Integrated, ...]:
    """Those `asked` for, or else those without which a range breaks a lasting requirement.

    Each has the reading at which the requirement has the most room as its target.
    """
    names = loop.plant.interface.state_names
    for name in set(asked or ()) - {"none"}:
        if name not in names:
            hint = suggest(name, names) or f" The law reads {', '.join(names)}."
            raise DistillError(f"--integrate: there is no sensor {name!r}.{hint}")
    point, n = operating_point(loop), loop.plant.states
    state, margins = point.local.state[None], LinearMargins.at(loop, point.local)
    read = loop.read(seeded(state, n), seeded(loop.calm(state), n, n), NUMPY_DUALS)
    readings, slopes = read.value[0], np.nan_to_num(jacobian(read, n)[0])
    lasting = margins.necessary & (margins.spans[:, 1] == np.inf)
    values, directions = margins.values[lasting], margins.by_state[lasting]
    # A margin changes by `shares` [s, K] times a reading, where the two are parallel.
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True).clip(min=1e-300)
    along = slopes @ directions[:, :n].T / lengths
    parallel = np.abs(along) > _PARALLEL * np.linalg.norm(directions[:, :n], axis=1)
    shares = np.where(parallel, along / lengths, 0)

    def integrated(index: int) -> Integrated:
        ends = readings[index] - values / np.where(shares[index], shares[index], np.nan)
        low, high = ends[shares[index] > 0], ends[shares[index] < 0]
        if not (len(low) and len(high)):
            return Integrated(index, 0.0 if not parallel[index].any() else float(readings[index]))
        middle, width = (low.max() + high.min()) / 2, high.min() - low.max()
        return Integrated(index, float(f"{middle:.9g}") if abs(middle) > MARGINAL * width else 0.0)

    if asked is not None:
        return tuple(
            integrated(names.index(name)) for name in dict.fromkeys(asked) if name in names
        )
    rests = [
        each.local.state
        for each in at_constants(loop, point, extreme_constants(loop))
        if each.at_rest
    ]
    swings = np.ptp(np.reshape(rests or state, (-1, loop.size)) @ directions.T, axis=0)
    chosen = []
    for index, (name, share) in enumerate(zip(names, shares, strict=True)):
        sides = [np.flatnonzero(sign * share > 0) for sign in (1, -1)]
        if all(map(len, sides)) and len(chosen) < loop.law.actions.size:
            room = sum((values[side] / np.abs(share[side])).min() for side in sides)
            if (swing := (swings / np.where(share, np.abs(share), np.inf)).max()) > room:
                chosen.append(integrated(index))
                shares[:, share != 0] = 0
                note(
                    f"Adding the integral of {name}: the ranges would move its equilibrium by "
                    f"{swing:.3g}, and it has {room:.3g} to settle in."
                )
    return tuple(chosen)
