"""A requirement's least margins over a part of one period, also between the substeps."""

import numpy as np

from distill.plants.requirements import Requirement
from distill.sim.flow import Flow

_LEVELS, _POINTS = 12, 8  # each level looks at two intervals, four times as finely
_DEPTH_PRECISION = 100  # a minimum that is found is followed to within this part of its depth


def least_margins(
    requirement: Requirement, flow: Flow, nodes: np.ndarray, first: float, last: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each clause's least margin [B, K] from `first` to `last`, and when [B] one is first seen
    below zero, or inf. Times are shares of the period, which `nodes` [S + 1, B, n] span."""
    times, states = _within(flow, nodes, first, last)
    margins = margins_of(requirement, states, flow.held)
    least = margins.min(0)
    when = np.where((margins < 0).any(2), times[:, None], np.inf).min(0)
    with np.errstate(invalid="ignore"):
        rows, clauses = np.nonzero((least >= 0) & (least < 2 * (margins.max(0) - least)))
    curves, states = margins[:, rows, clauses], states[:, rows]
    times = np.broadcast_to(times[:, None], curves.shape)
    for level in range(_LEVELS):
        node, pick = _local_minima(curves, only_lowest=level > 0)
        if not len(pick):
            break
        rows, clauses = rows[pick], clauses[pick]
        before, after = np.maximum(node - 1, 0), np.minimum(node + 1, len(curves) - 1)
        begin, end = times[before, pick], times[after, pick]
        states = flow[rows].path(states[before, pick], (end - begin).round(15), _POINTS)
        times = np.linspace(begin, end, _POINTS + 1)
        curves = margins_of(requirement, states, flow.held[rows])[:, np.arange(len(rows)), clauses]
        np.minimum.at(least, (rows, clauses), curves.min(0))
        np.minimum.at(when, rows, np.where(curves < 0, times, np.inf).min(0))
    return least, when


def margins_of(requirement: Requirement, states: np.ndarray, held: np.ndarray) -> np.ndarray:
    """NaN counts as broken."""
    margins = requirement.margins(states, held)
    return np.where(np.isnan(margins), -np.inf, margins)


def _within(flow: Flow, nodes: np.ndarray, first: float, last: float) -> tuple[np.ndarray, ...]:
    """The times and the states of the nodes in that window, and of its two ends."""
    grid = np.linspace(0, 1, len(nodes))
    if (first, last) == (0, 1):
        return grid, nodes
    times = np.unique([first, *grid[(first < grid) & (grid < last)], last])
    behind = np.searchsorted(grid, times, "right") - 1
    states = nodes[behind]
    for index in np.flatnonzero(times > grid[behind]):
        states[index] = flow.path(states[index], times[index] - grid[behind[index]], 2)[-1]
    return times, states


def _local_minima(curves: np.ndarray, only_lowest: bool) -> tuple[np.ndarray, ...]:
    """The low points of curves [J, Z] that are nearer zero than twice the rise to a neighbour."""
    padded = np.pad(curves, ((1, 1), (0, 0)), "edge")
    lower, higher = (pick(padded[:-2], padded[2:]) for pick in (np.minimum, np.maximum))
    low = np.arange(len(curves))[:, None] == curves.argmin(0) if only_lowest else curves <= lower
    with np.errstate(invalid="ignore"):
        rise = (higher - curves) * np.where(curves < 0, _DEPTH_PRECISION, 2)
        return np.nonzero(low & (np.abs(curves) < rise))
