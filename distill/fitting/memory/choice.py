"""Which estimator a law needs on a rig, from the rig linearised where its teacher settles."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, solve_discrete_are

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.core.errors import DistillError
from distill.core.spaces import Interface
from distill.fitting.memory.estimators import Estimator, Observer, Rates
from distill.loops.linearisation import MARGINAL
from distill.loops.open_loop import OpenLoop
from distill.plants.plant import Plant
from distill.sim.episodes import Episodes

_SHOWN = 1e-6  # of a direction's size, below which what is left of it counts as nothing
_NOTICED = 1e-3  # of a direction, from which on a state has a part in it
_GROWS = 1 + 1e-5  # a modulus. Rounding splits a double eigenvalue of 1 by about 1e-8.
_DRIFTS = np.geomspace(1e-10, 1, 11)  # variances of a step's error, for a Kalman filter


class LinearRig(NamedTuple):
    """z' = A z + B u + c and y = C z + d, for the states and then the actions on their way.

    The teacher sees `seen` z. Parameters are at the middle of their ranges.
    """

    plant: Plant
    A: np.ndarray
    B: np.ndarray
    c: np.ndarray
    C: np.ndarray  # zero for a sensor that the law may not read
    d: np.ndarray
    seen: np.ndarray
    sizes: np.ndarray  # of the entries of z in the teacher's episodes
    teacher_is_told: bool  # of a parameter that has a range

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, plant: Plant, episodes: Episodes, used: np.ndarray) -> "LinearRig":
        loop, trace = OpenLoop(plant), episodes.trace
        n, size, state = loop.moving, loop.size, loop.initial.mean(0)
        visited = (trace.inner if trace.inner.numel() else trace.states).cpu().numpy()[:, :n]
        visited = visited[:: len(visited) // 50_000 + 1]
        state[:n], action = np.median(visited, axis=0), trace.outputs.median(0).values.cpu().numpy()
        width = size + len(action)
        z, u = seeded(state[None], width), seeded(action[None], width, size)
        calm = seeded(loop.calm(state[None]), width, width)
        after = loop.hold(z, loop.send(z, u, NUMPY_DUALS), calm, NUMPY_DUALS)
        read, observed = (see(z, calm, NUMPY_DUALS) for see in (loop.read, loop.observe))
        steps, C, seen = (np.nan_to_num(jacobian(v, width)[0]) for v in (after, read, observed))
        A, B, C = steps[:n, :n], steps[:n, size:], C[:, :n] * used[:, None]
        c, d = after.value[0, :n] - A @ state[:n] - B @ action, read.value[0] - C @ state[:n]
        c *= np.abs(c) > 1e-12 * (np.abs(A) @ np.abs(state[:n]) + np.abs(B) @ np.abs(action))
        d *= np.abs(d) > 1e-12 * np.abs(C) @ np.abs(state[:n])
        sizes = np.where(visited.std(0) > 0, visited.std(0), 1)
        return cls(plant, A, B, c, C, d, seen[:, :n], sizes, bool(seen[:, n:size].any()))

    def _scaled(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A, C and `seen`, on the plant's own states in their usual sizes."""
        n, scale = self.plant.states, self.sizes[: self.plant.states]
        A = self.A[:n, :n] * scale / scale[:, None]
        return A, self.C[:, :n] * scale, self.seen[:, :n] * scale

    def _hidden(self, derivatives: int) -> np.ndarray:
        """Orthonormal directions [n, ·] that neither the readings nor so many rates show."""
        A, rows, _ = self._scaled()
        hidden, change = np.eye(len(A)), A - np.eye(len(A))
        change /= np.linalg.norm(change, axis=1).max() + 1e-300
        for _ in range(derivatives + 1):
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-300)
            _, values, axes = np.linalg.svd(rows @ hidden)
            shown = (hidden @ axes[: (values > _SHOWN).sum()].T).T
            if not len(shown):
                break
            hidden, rows = hidden @ null_space(shown @ hidden), shown @ change
            if not hidden.size:
                break
        return hidden

    def _hidden_modes(self) -> Iterator[tuple[float, np.ndarray]]:
        """The modulus and the shape [n] of each that no reading ever shows."""
        A, hidden = self._scaled()[0], self._hidden(self.plant.states)
        values, vectors = np.linalg.eig(hidden.T @ A @ hidden)
        return zip(np.abs(values), (hidden @ vectors).T, strict=True)

    def _beyond_memory(self) -> np.ndarray:
        """The states [n] of hidden modes that outlast an episode. An estimate of one would pass
        for a bias, and then drift."""
        lasting = 0.5 ** (1 / self.plant.interface.horizon)
        parts = [np.abs(mode) > _NOTICED for value, mode in self._hidden_modes() if value > lasting]
        return np.asarray(np.any([np.zeros(self.plant.states, bool), *parts], axis=0))

    def unseen(self, derivatives: int) -> list[str]:
        """The states that the teacher sees, and that the readings and so many rates lack."""
        hidden, seen = self._hidden(derivatives), self._scaled()[2] * ~self._beyond_memory()
        sizes = np.abs(seen).max(1, keepdims=True).clip(min=1e-300)
        if np.abs(seen @ hidden / sizes).max(initial=0) <= _NOTICED:
            return []
        lacking = (np.linalg.norm(hidden, axis=1) > _NOTICED) & seen.any(0)
        return [self.plant.state_names[index] for index in np.flatnonzero(lacking)]

    def check_none_hidden(self) -> None:
        """A mode that no reading ever shows must die out by itself, if anything bounds it.

        One that only stands still is let pass where the teacher does without it too.
        """
        plant, seen = self.plant, self._scaled()[2]
        nodes = ((each, node) for each in plant.requirements for node in each.clauses)
        named = {index for each, node in nodes for index in each.definitions.reads(node)}
        bounded = plant.safe.bounded | np.isin(np.arange(plant.states), list(named))
        for value, mode in self._hidden_modes():
            is_seen = np.abs(seen @ mode).max() > _NOTICED * np.abs(seen).max()
            parts = np.abs(mode) * bounded
            if value > (1 - MARGINAL if is_seen else _GROWS) and parts.max() > _NOTICED:
                raise DistillError(
                    f"The sensors of {plant.name} never show {plant.state_names[parts.argmax()]}, "
                    "which does not come to rest by itself, so no law can hold it. Give the law a "
                    "sensor that depends on it, or pass --memory none to fit all the same."
                )

    def estimator(self, kind: str, interface: Interface) -> Estimator:
        if kind == "observer":
            return self._observer()
        moving = np.flatnonzero(self.C.any(1)).tolist()
        return Rates.of(interface, moving if kind == "rates" else [])

    def _observer(self) -> Observer:
        """Its tunings are Kalman filters, from one that trusts the model to one that does not."""
        plant, loop, n = self.plant, OpenLoop(self.plant), self.plant.states
        A, C, sizes = self.A[:n, :n], self.C[:, :n], self.sizes[:n]
        swings, errors = np.abs(C) @ sizes, np.zeros(len(C))
        if sensors := plant.sensors:
            errors = sensors.noise + sensors.resolution / 2
        swings, used = np.where(swings > 0, swings, 1), swings > 0
        noise, gains = np.diag(np.maximum(errors / swings, 1e-3) ** 2), []
        A, C = A * sizes / sizes[:, None], C * sizes / swings[:, None]
        hidden = self._hidden(n)
        A -= 0.5 * A @ hidden @ hidden.T  # no gain can move those modes, so they need none
        for drift in _DRIFTS:
            with suppress(ValueError):
                P = solve_discrete_are(A.T, C.T, drift * np.eye(n), noise)
                gains.append(A @ P @ C.T @ np.linalg.inv(C @ P @ C.T + noise))
        gains = gains or [0 * C.T]
        usual = np.abs(gains[len(gains) // 2]) + 1e-2
        tunings = (np.array(gains) / usual).reshape(len(gains), -1)

        # The first estimate is the likeliest start, given the first readings.
        middle, prior = loop.initial.mean(0)[: loop.moving], np.ptp(plant.initial, axis=0) / sizes
        first = (prior**2 * C).T @ np.linalg.inv(prior**2 * C @ C.T + noise)
        first = np.pad(first * sizes[:, None] / swings, ((0, loop.moving - n), (0, 0)))
        start = np.column_stack([first, middle - first @ (self.C @ middle + self.d)])
        names = [f"{name}_estimate" for name in plant.state_names]
        names += [name.replace(" due in ", "_due_in_") for name in loop.memory]
        scale = usual * sizes[:, None] / swings * used
        useful = np.append(~self._beyond_memory(), np.ones(len(loop.memory), bool))
        model = self.A, self.B, self.c, self.C, self.d
        return Observer(tuple(names), *model, start, tunings, useful, scale)
