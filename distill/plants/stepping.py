"""From one sample to the next, in equal substeps, with the action and the disturbance held."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.core.errors import DistillError
from distill.core.operations import NUMPY, Operations
from distill.core.wording import number
from distill.plants.dynamics import Dynamics

MAX_SUBSTEPS = 1024
FEWEST_SUBSTEPS = 8  # so that requirements are seen between samples, however smooth the plant
_SLIGHT = 0.05  # of each state's range: a period that moves it less needs only two substeps
TOLERANCE = 2e-8  # of a step's estimated error, as a share of each state's range
_ROUGH_TOLERANCE = 1e-4
_FEW = 0.1  # the share of the trial states that may miss the tolerance
_STIFF = 30  # dt times the fastest rate, beyond which that is why the estimate stays large
_SWITCHING_SUBSTEPS = 32
_TURN = 0.25  # radians that a linear plant's fastest mode may turn in a substep


class Stepping(ABC):
    substeps: int

    @abstractmethod
    def substep(self, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any: ...

    def __call__(self, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any:
        def once(state: Any) -> tuple[Any]:
            return (self.substep(state, u, w, operations),)

        return operations["repeat"](self.substeps, once, (x,))[0]


@dataclass(frozen=True)
class Jumps(Stepping):
    """A discrete-time plant, or Euler steps. There is nothing between samples."""

    transition: Dynamics
    substeps: int = 1

    def substep(self, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any:
        return self.transition(x, u, w, operations)

    __call__ = substep


@dataclass(frozen=True)
class Exact(Stepping):
    """A linear plant, by the matrix exponential. Its substeps are only for looking between."""

    rates: Dynamics
    dt: float
    substeps: int
    _held: dict[float, Dynamics] = field(default_factory=dict)

    @classmethod
    def of(cls, rates: Dynamics, dt: float, stated: int | None) -> "Exact":
        poles = np.nan_to_num(dt * np.linalg.eigvals(rates.A))
        lasting = poles[np.abs(poles.real) < 10 * np.abs(poles.imag) + 1]
        needed = min(np.abs(lasting).max(initial=0), 1e9) / _TURN
        if needed > 4 * MAX_SUBSTEPS and not stated:  # then a substep would pass over whole peaks
            raise _too_stiff(needed * _TURN / dt, "")
        return cls(rates, dt, stated or int(np.clip(needed, FEWEST_SUBSTEPS, MAX_SUBSTEPS)))

    def over(self, span: float) -> Dynamics:
        """The step that lasts so many seconds."""
        if span not in self._held:
            self._held[span] = self.rates.held(span)
        return self._held[span]

    @property
    def transition(self) -> Dynamics:
        return self.over(self.dt)

    def substep(self, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any:
        return self.over(self.dt / self.substeps)(x, u, w, operations)

    def __call__(self, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any:
        return self.transition(x, u, w, operations)


@dataclass(frozen=True)
class RungeKutta(Stepping):
    """The classical method, of fourth order."""

    rates: Dynamics
    dt: float
    substeps: int
    rough_substeps: int  # the fewest that still show how the plant behaves
    ranges: np.ndarray | None = None  # [n], which errors are measured by; None if they are not

    @classmethod
    def of(
        cls, rates: Dynamics, dt: float, x: np.ndarray, u: np.ndarray, names: tuple[str, ...]
    ) -> "RungeKutta":
        """Double the substeps until a period from the trial states and actions stays the same."""
        counts, rough = 2 ** np.arange(MAX_SUBSTEPS.bit_length()), 0
        coarse, ranges = np.nan * x, np.ptp(x, axis=0)
        with np.errstate(all="ignore"):
            for count in counts.tolist():
                fine = cls(rates, dt, count, count)(x, u, None)
                moves = np.median(np.nan_to_num(np.abs(fine - x), posinf=0), 0)
                ranges = np.ptp(x, axis=0) + moves
                scale = ranges + 1e-6 * np.abs(x) + 1e-300
                errors = np.nan_to_num(np.abs(fine - coarse) / scale, nan=np.inf).max(1)
                error, coarse = np.quantile(errors, 1 - _FEW, method="lower"), fine
                rough = rough or (count // 2) * bool(error < _ROUGH_TOLERANCE)
                if (excess := error / 15 / TOLERANCE) <= 1:  # the error falls with count⁴
                    fewest = 2 if (moves <= _SLIGHT * ranges).all() else FEWEST_SUBSTEPS
                    needed = max(2 * math.ceil(count * excess**0.25 / 2), 2 * rough, fewest)
                    if rates.switches:
                        needed, rough = (
                            max(needed, _SWITCHING_SUBSTEPS),
                            max(rough, FEWEST_SUBSTEPS),
                        )
                    return cls(rates, dt, needed, rough, ranges)
        rate, state = _fastest_rate(rates, x, u)
        if rate * dt > _STIFF:
            raise _too_stiff(rate, f" in {names[state]}")
        # Equations that switch converge slowly at any count, and episodes find each switch.
        return cls(rates, dt, _SWITCHING_SUBSTEPS, FEWEST_SUBSTEPS, ranges)

    def substep(self, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any:
        return self.over(self.dt / self.substeps, x, u, w, operations)

    def over(self, h: Any, x: Any, u: Any, w: Any, operations: Operations = NUMPY) -> Any:
        """One step of h seconds. With arrays, each row may have its own h [B, 1].

        The four stages are one loop, so that a kernel holds the equations once.
        """
        shift = operations["shift"]

        def stage(at: Any, total: Any, weight: Any, lead: Any, *later: Any) -> tuple[Any, ...]:
            slope = self.rates(at, u, w, operations)
            return shift(x, lead, slope), shift(total, weight, slope), *later, weight, lead

        shares = h / 6, h / 2, h / 3, h / 2, h / 3, h, h / 6, h
        return operations["repeat"](4, stage, (x, x, *shares))[1]


def _fastest_rate(rates: Dynamics, x: np.ndarray, u: np.ndarray) -> tuple[float, int]:
    """The largest eigenvalue of the equations near some of those states, and its main state."""
    found, n = [(0.0, 0)], x.shape[1]
    with np.errstate(all="ignore"):
        slopes = jacobian(rates(seeded(x[:8], n), seeded(u[:8], n, n), None, NUMPY_DUALS), n)
    for values, vectors in zip(*np.linalg.eig(np.nan_to_num(slopes)), strict=True):
        fastest = np.abs(values).argmax()
        found.append((float(np.abs(values[fastest])), int(np.abs(vectors[:, fastest]).argmax())))
    return max(found)


def _too_stiff(rate: float, where: str) -> DistillError:
    return DistillError(
        f"dt: the plant is too stiff for the limit of {MAX_SUBSTEPS:,} substeps, with a rate of "
        f"{number(rate, 3)} per second{where}. "
        "Use a smaller dt, or replace that mode by its steady value"
    )
