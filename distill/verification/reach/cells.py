"""Cutting the constants' ranges into cells, each small enough to have an invariant set."""

from dataclasses import dataclass, replace

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    Linearisation,
    OperatingPoint,
    at_constants,
    stability,
    time_constant,
)
from distill.loops.worst_cases import LinearMargins, extreme_constants
from distill.verification.reach.budget import OutOfBudget
from distill.verification.reach.level_sets import (
    TO_DIE_OUT,
    Basis,
    NoInvariant,
    basis_at,
    essential_radius,
    joined,
    stacked,
)
from distill.verification.reach.periods import enclose_period
from distill.verification.reach.problem import Problem, Resolution
from distill.verification.reach.rounding import length
from distill.verification.reach.zonotopes import SUBSTEP, Zonotopes
from distill.verification.verdicts import at_values

_NARROWEST = 1e-6  # of a range
FEWEST_CELLS, MOST_CELLS = 4, 512  # so few take no longer than one
# The share of a level that the constants' errors may fill. It is less where they are of second
# order, since halving a cell then gains twice as much.
_MOST_ERROR, _MOST_SECOND_ORDER = 0.3, 0.12
_BANDS, _LEAST_ROOM = 0.6, 0.1  # what a band's share counts for; and of a band, the least room
_AS_ENCLOSED = 1.1  # times what the signals do
_CROWDED = 0.4  # of a band: where the signals fill more, their generators need a higher order
# The time constants that each cell is followed for, where it cannot leap: about a third to find its
# invariant set, and the rest to bring its pieces there.
_TO_CLOSE = 12
_OF_THE_VARIATION = 0.1  # times the square of the share that it fills


@dataclass(frozen=True)
class Cells:
    """Q of them. A proof takes its own errors for disturbances, and those fill a share of the
    likeliest level. By the small-gain theorem that share must be below 1."""

    basis: Basis
    errors: np.ndarray  # [Q, c], the share that is due to each constant
    of_substep: np.ndarray  # [Q], and that which is due to the length of a substep
    of_signals: np.ndarray  # [Q], the share that they fill of a lasting bound

    @classmethod
    def of(cls, problem: Problem, boxes: np.ndarray) -> "Cells":
        """Of the constants, [Q, 2, c]."""
        points = resting_points(problem, boxes.mean(1))
        if problem.loop.plant.continuous and problem.structure.disturbed.any():
            points = _with_moving_signals(problem, points)
        basis = stacked([basis_at(problem, *each) for each in zip(points, boxes, strict=True)])
        count, constants = len(boxes), boxes.shape[2]
        sets = basis.level_sets(np.arange(count), basis.levels[:, 0])
        after = _one_period_on(problem, sets)

        def filled(errors: np.ndarray) -> np.ndarray:
            each = zip(points, basis.rows, basis.settling, errors, strict=True)
            effects = np.array([_effects(point.local, *rest) for point, *rest in each])
            return np.asarray(np.nan_to_num(effects / basis.levels[:, :1], posinf=0))

        shares = np.nan_to_num((filled(after.errors)[:, None] @ after.sensitivity[:, :-1])[:, 0])
        errors = shares[:, sets.leads - constants : sets.leads]
        if after.variation:  # it begins at zero, so its own errors are yet to come
            blocks = after.variation.generators[..., : sets.round_leads].swapaxes(0, 1)
            varied = np.column_stack([length(filled(block)) for block in blocks])
            errors += _OF_THE_VARIATION * varied * varied.sum(1, keepdims=True)
        of_substep, of_signals = shares[:, SUBSTEP], np.zeros(count)
        if problem.loop.plant.lasting and (constants or problem.loop.signals):
            settled = basis.level_sets(np.arange(count), basis.levels.min(1))
            used, of_signals = _of_the_bands(
                problem, points, basis, _one_period_on(problem, settled)
            )
            of_constants = _BANDS * used[:, sets.leads - constants : sets.leads]
            errors = np.where((of_constants.sum(1) > errors.sum(1))[:, None], of_constants, errors)
            of_substep = np.maximum(of_substep, _BANDS * used[:, SUBSTEP])
        return cls(basis, errors, of_substep, of_signals)

    def pick(self, rows: np.ndarray) -> "Cells":
        return Cells(
            self.basis.pick(rows), self.errors[rows], self.of_substep[rows], self.of_signals[rows]
        )

    def __add__(self, other: "Cells") -> "Cells":
        return Cells(
            joined([self.basis, other.basis]),
            np.concatenate([self.errors, other.errors]),
            np.concatenate([self.of_substep, other.of_substep]),
            np.concatenate([self.of_signals, other.of_signals]),
        )

    @property
    def count(self) -> int:
        return len(self.errors)

    def widths(self, problem: Problem) -> np.ndarray:
        """[Q, c], as shares of the ranges; or zero where a side is too narrow to halve."""
        boxes, loop = self.basis.cells, problem.loop
        shares = np.ptp(boxes, axis=1) / np.ptp(loop.initial[:, loop.moving :], axis=0)
        inside = (boxes[:, 0] < boxes.mean(1)) & (boxes.mean(1) < boxes[:, 1])
        return np.where(inside & (shares > _NARROWEST), shares, 0)

    def halved(self, problem: Problem) -> "Cells":
        """Each that can be, along the constant that matters most, or else the widest."""
        widths = self.widths(problem)
        if not (wide := np.asarray(widths.any(1))).any():
            return self
        worth = np.where(widths > 0, self.errors + 1e-3 * widths, -1)[wide]
        boxes, cut = self.basis.cells[wide], np.eye(worth.shape[1], dtype=bool)[worth.argmax(1)]
        halves = np.array([boxes, boxes])
        for side in (0, 1):
            halves[side, :, 1 - side] = np.where(cut, boxes.mean(1), boxes[:, 1 - side])
        return self.pick(~wide) + Cells.of(problem, halves.reshape(-1, *boxes.shape[1:]))


def first_cells(problem: Problem) -> tuple[Cells, Resolution]:
    """They cover the ranges. With them goes the resolution at which they are likely to close."""
    loop = problem.loop
    resting_points(problem, extreme_constants(loop)[1:])
    cells = Cells.of(problem, loop.initial[None, :, loop.moving :])
    most = _MOST_SECOND_ORDER if problem.parametric else _MOST_ERROR
    while loop.constants:
        wide = (cells.errors.sum(1) > most) | (cells.count < FEWEST_CELLS)
        wide &= cells.widths(problem).any(1)
        if not wide.any() or cells.count + wide.sum() > MOST_CELLS:
            break
        steps = _TO_CLOSE * cells.basis.settling.mean()
        if not problem.budget.allows(
            (cells.count + wide.sum()) * problem.cost_of_a_set, steps * problem.parametric
        ):
            raise OutOfBudget
        cells = cells.pick(~wide) + cells.pick(wide).halved(problem)
    order, tolerance, substeps, *_ = problem.resolution
    substeps *= 2 if cells.of_substep.max() > most and loop.plant.continuous else 1
    order *= 2 if cells.of_signals.max() > _CROWDED else 1
    return cells, Resolution(order, tolerance, substeps)


def _one_period_on(problem: Problem, sets: Zonotopes) -> Zonotopes:
    return enclose_period(problem, problem.starting(sets), [], 0, problem.resolution).sets


def _disturbed_by(local: Linearisation, generators: np.ndarray) -> Linearisation:
    """With those [N, G] in place of its signals."""
    return replace(local, E=generators, L=np.zeros((len(local.inputs), generators.shape[1])))


def _with_moving_signals(problem: Problem, points: list[OperatingPoint]) -> list[OperatingPoint]:
    """A linearisation holds its signals for a period, and they can do more if they move.

    So what a period adds to each point takes their place.
    """
    states = np.array([point.local.state for point in points])
    sets = Zonotopes.boxes(states, states, np.arange(problem.loop.moving, problem.loop.size))
    added = _one_period_on(problem, sets)
    columns = np.nan_to_num(np.concatenate([added.errors, added.ball], 2), posinf=0, neginf=0)
    pairs = zip(points, columns, strict=True)
    return [replace(point, local=_disturbed_by(point.local, each)) for point, each in pairs]


def _effects(
    local: Linearisation, rows: np.ndarray, settling: float, errors: np.ndarray
) -> np.ndarray:
    """The level [G] that each of some errors [N, G] comes to fill, if it is met in every period."""
    responses = rows @ _disturbed_by(local, errors).signal_responses(TO_DIE_OUT * settling)
    each = length(responses, 0).reshape(-1, errors.shape[1]).sum(0)
    return np.asarray(each * min(length(np.abs(responses).sum(1)) / each.sum(), 1))


def _of_the_bands(
    problem: Problem, points: list[OperatingPoint], basis: Basis, after: Zonotopes
) -> tuple[np.ndarray, np.ndarray]:
    """The most [Q, J] that errors like those of one period take, by their causes, of the room which
    the signals leave in any lasting bound; and the most [Q] of one that the signals fill."""
    usual = problem.point.local
    margins, shares, filled = LinearMargins.at(problem.loop, usual), [], []
    lasting = margins.necessary & (margins.spans[:, 1] == np.inf)
    rows = (margins.by_state + margins.by_input @ usual.K)[lasting]
    each = zip(points, TO_DIE_OUT * basis.settling, after.errors, after.sensitivity, strict=True)
    for point, steps, errors, sensitivity in each:
        values = margins.values[lasting] + rows @ (point.local.state - usual.state)
        signals = np.abs(rows @ point.local.signal_responses(steps)).sum(1)
        responses = np.abs(rows @ _disturbed_by(point.local, errors).signal_responses(steps))
        used = responses.reshape(len(rows), responses.shape[1] // len(errors.T), len(errors.T))
        room = np.maximum(values - _AS_ENCLOSED * signals, _LEAST_ROOM * values)
        shares.append((used.sum(1) @ sensitivity[:-1] / room[:, None]).max(0, initial=0))
        filled.append((signals / values).max(initial=0))
    return np.nan_to_num(shares, posinf=0), np.nan_to_num(filled, posinf=0)


def resting_points(problem: Problem, constants: np.ndarray) -> list[OperatingPoint]:
    """At those values [Q, c]. It is an error if the loop cannot settle safely at one."""
    if not len(constants):
        return []
    points = at_constants(problem.loop, problem.point, constants, problem.essential)
    for point in points:
        if (fault := fault_at(problem, point)) is not None:
            raise fault
    return points


def fault_at(problem: Problem, point: OperatingPoint) -> NoInvariant | None:
    """Why the loop cannot settle safely at that point."""
    loop, local = problem.loop, point.local
    constants = loop.split(local.state)[2]
    where = at_values(loop.named(constants))
    if not point.at_rest:
        return NoInvariant(f"the loop has no equilibrium{where}", constants)
    if not loop.may_rest(local.state, local.inputs):
        return NoInvariant(f"the loop's equilibrium is not safe{where}", constants)
    if (kind := stability(radius := essential_radius(problem, point))) != "stable":
        return NoInvariant(
            f"the loop's equilibrium is {kind}{where} (spectral radius {radius:.9g})", constants
        )
    if loop.signals and _overrun_by_signals(loop, local, radius):
        return NoInvariant(f"its signals can take the linearised loop too far{where}", constants)
    return None


def _overrun_by_signals(loop: ClosedLoop, local: Linearisation, radius: float) -> bool:
    """Whether they break a lasting bound on the states, in a loop of that spectral radius."""
    margins = LinearMargins.at(loop, local)
    responses = local.signal_responses(TO_DIE_OUT * time_constant(radius))
    lasting = margins.necessary & (margins.spans[:, 1] == np.inf) & ~margins.by_input.any(1)
    return bool((np.abs(margins.by_state @ responses).sum(1) > margins.values)[lasting].any())
