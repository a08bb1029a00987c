"""The validated integrator: one substep of a continuous plant, for a batch of sets.

It linearises with a bounded remainder, after Althoff, Stursberg and Buss, "Reachability analysis of
nonlinear systems with uncertain parameters using conservative linearization" (2008).
docs/safety.md gives the argument.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.verification.reach.forms import FORMS, Form, Region, stack
from distill.verification.reach.rounding import EPS, TINY, hull, interval_sum, of_sum, up
from distill.verification.reach.zonotopes import SUBSTEP

_ATTEMPTS = 6  # at a tube that holds the motion
_INFLATION = 1.25
_ABOUT_THE_MEAN = 0.26  # is above the mean of |sᵏ − 1 / (k + 1)| for s from 0 to 1, at every k
_MOST_TERMS, _NEGLIGIBLE = 18, 1e-11  # of the exponential's series


def states_and_held(z: Form, signals: Form, loop: ClosedLoop) -> tuple[Form, Form]:
    """During a period, the rows of a set are the loop's state and then the inputs."""
    inputs = z[loop.size : loop.size + loop.plant.interface.actions.size]
    return z[: loop.plant.states], loop.held(z[: loop.size], inputs, signals, FORMS)


class StepEnclosure(NamedTuple):
    """From z₀, the states at the share θ of the substep are within θ · error + curve of
    x₀ + θ (shift + slopes · (z₀ − centre)), within `margin` of x₀ + θ · drift, and between
    x₀ + θ · least and x₀ + θ · most."""

    slopes: np.ndarray  # [P, n, width], as a form's over the starts
    shift: np.ndarray  # [P, n], as are all the others but two
    error: np.ndarray  # NaN where no tube was found
    curve: np.ndarray
    sensitivity: np.ndarray  # [P, n, J], of the error
    centre: np.ndarray  # [P, N]
    drift: np.ndarray
    margin: np.ndarray
    least: np.ndarray
    most: np.ndarray

    def end(self, start: Region) -> Form:
        """The states at the end of the substep."""
        (_, n, width), radius = self.slopes.shape, start.reach[..., None]
        slopes, middle = self.slopes + np.eye(n, width), start.centre[:, :n] + self.shift
        size = np.abs(middle) + (np.abs(slopes) @ radius)[..., 0] + self.error
        error = self.error + of_sum(0) * size
        return Form(start, slopes, middle, error, size, self._bounds(start), self.sensitivity)

    def tube(self, start: Region) -> Region:
        """All that the states pass through."""
        first, last = start.hull[..., : self.shift.shape[1]], self._bounds(start)
        bounds = np.array([np.minimum(first[0], last[0]), np.maximum(first[1], last[1])])
        return _tube(start, self.drift, self.margin, bounds)

    def _bounds(self, start: Region) -> np.ndarray:
        return interval_sum(
            start.hull[..., : self.shift.shape[1]], np.array([self.least, self.most])
        )

    def pick(self, rows: np.ndarray) -> "StepEnclosure":
        return StepEnclosure(*(column[rows] for column in self))


@dataclass(frozen=True)
class ValidatedIntegrator:
    """Over h seconds, in which the signals may move as they like within their ranges.

    Those that are `shared` [d] are the last rows of the starts, and stand for their means over the
    substep. The others go into the error of the one state that each acts on.
    """

    loop: ClosedLoop
    h: float
    shared: np.ndarray

    def __call__(self, start: Region, before: StepEnclosure | None) -> StepEnclosure:
        """Guess a tube from the substep `before`, and widen it until it holds its own motion."""
        drift = margin = 0 * start.centre[:, : self.loop.plant.states]
        if before:
            moved = (start.centre - before.centre)[..., None]
            drift = before.shift + (before.slopes[..., : moved.shape[1]] @ moved)[..., 0]
            margin = _INFLATION * (
                _needed(before, start, before.shift) + before.error + before.curve
            )
            margin += 0.02 * np.abs(drift) + 0.1 * np.abs(drift - before.shift)
        rows, found = np.arange(len(drift)), None
        for attempt in range(_ATTEMPTS):
            step = self._within(start, drift, margin + TINY)
            held = np.asarray((_needed(step, start, drift) < step.margin).all(1))
            found = found or step
            for ours, theirs in zip(found, step, strict=True):
                if attempt:
                    ours[rows] = theirs
            if not len(rows := rows[~held]):
                return found
            start, step = start[~held], step.pick(~held)
            drift = step.shift
            margin = _INFLATION ** (attempt + 1) * (
                _needed(step, start, drift) + 0.02 * np.abs(drift)
            )
        assert found is not None
        found.error[rows] = found.least[rows] = found.most[rows] = np.nan
        return found

    def _signals(self, z: Form) -> Form:
        assert z.region is not None
        signals, count = z.region.unknowns(len(self.shared)), int(self.shared.sum())
        if not count:
            return signals
        places = np.where(self.shared, len(self.shared) + self.shared.cumsum() - 1, 0)
        return stack([signals, z[-count:]])[places.tolist()]

    def _within(self, start: Region, drift: np.ndarray, margin: np.ndarray) -> StepEnclosure:
        """Inside the tube, ż = A (z − centre) + v + e with e bounded. Solve that linear system."""
        (count, n), width, loop = drift.shape, start.width, self.loop
        tube = _tube(start, drift, margin, np.array([[[-np.inf]], [[np.inf]]]))
        z, rows = tube.variables(), start.centre.shape[1]
        signals, varying = self._signals(z), np.arange(width + 1) % rows >= rows - self.shared.sum()
        f = loop.equations(*states_and_held(z, signals, loop), signals, FORMS)
        A = np.broadcast_to(self.h * f.slopes, (count, n, width))
        back = (start.centre - tube.centre)[..., None]
        v = self.h * f.middle + (A[..., : back.shape[1]] @ back)[..., 0]
        e = self.h * (f.error + 4 * of_sum(width) * f.size)
        sizes = np.hstack([start.reach, np.ones((count, 1))])
        if start.constants:
            change, error, curve = _with_products(np.dstack([A, v]), sizes, e, varying, tube, back)
        else:
            change, error, curve = _exponential(np.dstack([A, v]), sizes, e, varying)
        sensitivity = self.h * f.sensitivity + np.zeros((count, n, start.lead.shape[2]))
        sensitivity[..., SUBSTEP] += (error - e).clip(min=0)
        least, most = hull(self.h * f.bounds, exact=f.bounds == 0)
        return StepEnclosure(
            change[..., :-1], change[..., -1], error, curve, sensitivity, start.centre.copy(),
            drift.copy(), margin, least, most,
        )  # fmt: skip


def _tube(start: Region, drift: np.ndarray, margin: np.ndarray, within: np.ndarray) -> Region:
    """Every z₀ + θ · drift + δ with θ from 0 to 1 and |δ| ≤ margin, whose states are `within`."""
    n, (centre, lead, box, bounds) = (
        drift.shape[1],
        (part.copy() for part in (start.centre, start.lead, start.box, start.bounds)),
    )
    centre[:, :n] += drift / 2
    lead[:, :n, SUBSTEP], bounds[..., :n] = drift / 2, within
    box[:, :n] = up(box[:, :n] + margin + EPS * np.abs(centre[:, :n]))
    return replace(start, centre=centre, lead=lead, box=box, bounds=bounds)


def _needed(step: StepEnclosure, start: Region, drift: np.ndarray) -> np.ndarray:
    """The furthest that the motion can stray from that drift."""
    return up(start.spread(step.slopes)[0] + np.abs(step.shift - drift) + step.error + step.curve)


def _with_products(
    M: np.ndarray,
    size: np.ndarray,
    e: np.ndarray,
    varying: np.ndarray,
    tube: Region,
    back: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """As `_exponential`, where M has slopes Aⱼ in the products δpⱼ δz, about the tube's centre.

    The starts' centre is `back` from that. About it, the products of the states move too:

        (δpⱼ δx)' = A δpⱼ δz + v δpⱼ + δpⱼ (Σ Aₗ δpₗ δz + e)

    and the last term is of second order.
    """
    assert tube.constants is not None
    (count, n, _), (rows, radius), width = M.shape, tube.constants, back.shape[1]
    blocks = 1 + radius.shape[1]
    products = M[..., :-1].copy()
    products[..., :width] = 0
    shifts = (products[..., width:].reshape(count, -1, width) @ back).reshape(count, n, -1)
    second = tube.spread(products)[0] + (np.abs(shifts) @ radius[..., None])[..., 0] + 2 * e

    whole = np.zeros((count, blocks, n, M.shape[2]))
    whole[:, 0] = M
    whole[:, 0, :, rows] += shifts
    for j in range(1, blocks):
        whole[:, j, :, j * width : (j + 1) * width] = whole[:, 0, :, :width]
        whole[:, j, :, rows.start + j - 1] = M[..., -1]
    errors = np.hstack([e[:, None], up(radius[..., None] * second[:, None], blocks)])
    places = np.arange(M.shape[2])
    order = np.argsort((places % width >= n) | (places == places[-1]), kind="stable")
    change, error, curve = _exponential(
        whole.reshape(count, blocks * n, -1)[..., order],
        size[:, order],
        errors.reshape(count, -1),
        varying[order],
    )
    return change[:, :n, order.argsort()], error[:, :n], curve[:, :n]


def _exponential(
    M: np.ndarray, size: np.ndarray, e: np.ndarray, varying: np.ndarray
) -> tuple[np.ndarray, ...]:
    """For y' = M y + e over unit time, where only the first n of y move and |y(0)| ≤ `size`:
    the rows of exp(M) − I, a bound on what that leaves out, and one on the bend from the chord.

    The entries of y that are `varying` may do so as they like, and count by their means so far.
    """
    n, sizes = M.shape[1], size[..., None]
    A, growth = M[..., :n], np.abs(M[..., :n])
    if varying.any():
        B = M[..., varying]
        turned = np.abs(A @ B) + of_sum(n) * growth @ np.abs(B)
        e = up(e + _ABOUT_THE_MEAN * (turned @ sizes[:, varying])[..., 0], M.shape[2])
    term, change = A @ M / 2, M.copy()
    curve = (np.abs(term) @ sizes)[..., 0] / 4  # θ − θ² is at most a quarter
    totals = np.dstack([np.abs(M) @ sizes, e]) + TINY  # of the series' terms in magnitude
    bounds = growth @ totals / 2
    for order in range(3, _MOST_TERMS):
        change, totals, bounds = change + term, totals + bounds, growth @ bounds / order
        if not (bounds.sum(2) > _NEGLIGIBLE * totals.sum(2)).any():
            break
        term, curve = A @ term / order, curve + bounds[..., 0]
    # Where |A| v ≤ ρ v for some v > 0, the rest of the series is within exp(ρ) of its first term.
    v = totals.sum(2)
    rho = ((growth @ v[..., None])[..., 0] / v).max(1, keepdims=True)
    tail = 2 * np.exp(rho) * (bounds.sum(2) / v).max(1, keepdims=True) * v
    rounding = _MOST_TERMS * of_sum(M.shape[2]) * v
    return change, up(totals[..., 1] + tail + rounding), up(curve + rounding)
