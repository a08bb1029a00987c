"""One period of the closed loop for a batch of sets, with a bound on every margin that is due."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.core.operations import Operations
from distill.loops.closed_loop import ClosedLoop
from distill.plants.requirements import Schedule
from distill.verification.reach.checks import Bound
from distill.verification.reach.forms import FORMS, Form, stack
from distill.verification.reach.guards import GuardIntersection
from distill.verification.reach.integrator import (
    StepEnclosure,
    ValidatedIntegrator,
    states_and_held,
)
from distill.verification.reach.problem import Problem, Resolution
from distill.verification.reach.rounding import HUGE
from distill.verification.reach.zonotopes import Zonotopes

_EARLY = 2  # periods, in which a margin's derivatives are worth their cost


class Finding(NamedTuple):
    check: int
    time: float  # in steps
    bound: Bound
    sets: Zonotopes  # at that time


class Period(NamedTuple):
    sets: Zonotopes  # at its end
    hull: np.ndarray  # [2, P, n], of the plant's states throughout
    findings: list[Finding]  # in order of time
    opened: Zonotopes  # just after its sample, with rows for the inputs
    ended: Zonotopes  # at its end, with those rows
    last_substep: StepEnclosure | None


def with_switches(
    sets: Zonotopes, allowed: np.ndarray | None = None, forms: Operations = FORMS
) -> tuple[Operations, list[GuardIntersection]]:
    """Those `forms`, with a switch between laws over the sets; and a list that collects each.

    Only the laws that are `allowed` [P, K] may be in force, where that is given.
    """
    guards: list[GuardIntersection] = []

    def switch(rows: Form, count: int) -> Form:
        among = np.ones((len(sets), count), bool) if allowed is None else allowed
        guards.append(GuardIntersection.of(rows, among))
        return guards[-1].enclosure(sets.causes(guards[-1].across))

    return {**forms, "switch": switch}, guards


def sampled(
    problem: Problem,
    sets: Zonotopes,
    allowed: np.ndarray | None,
    first: bool,
    forms: Operations = FORMS,
) -> tuple[Zonotopes, GuardIntersection | None]:
    """The sets just after a sample, with rows for the inputs and then the signals.

    At the loop's `first` sample, the sets are its starts. Where they come with rows for actions,
    those are applied in place of the law's.
    """
    loop = problem.loop
    size, m = loop.size, loop.plant.interface.actions.size
    overruled = sets.centre.shape[1] > size
    sets = sets.extended(0 if overruled else m, len(loop.signals))
    table, guards = with_switches(sets, allowed, forms)
    z = sets.for_maps(sets.region).variables()
    state, signals = z[:size], z[size + m :]
    state = loop.begin(state, signals, table) if first else state
    if overruled:
        sample = loop.apply(state, loop.seen(state, signals, table), z[size : size + m], table)
    else:
        sample = loop.sample(state, signals, table)
    rows = np.r_[loop.plant.states : loop.moving, size : size + m]
    opened = sets.with_rows(rows, stack([sample.memory, sample.inputs]))
    return opened, guards[0] if guards else None


def enclose_period(
    problem: Problem,
    sets: Zonotopes,
    schedules: list[Schedule | None],
    step: int,
    resolution: Resolution,
    allowed: np.ndarray | None = None,
    before: StepEnclosure | None = None,
    forms: Operations = FORMS,
    first: bool = False,
) -> Period:
    """From that `step` to the next. Each check goes by its entry of `schedules`, if it has one.

    `allowed`, `forms` and `first` are for `sampled`.
    """
    loop, checks, count = problem.loop, problem.checks, resolution.substeps_at(step)
    problem.budget.spend(
        len(sets) * problem.cost_of_a_set * (2 + resolution.order / problem.resolution.order) / 3,
        count,
    )
    n, width = loop.plant.states, loop.size + loop.plant.interface.actions.size
    due = [(index, schedule) for index, schedule in enumerate(schedules) if schedule]
    sets = sets if step else _lost_where_undefined(loop, sets)
    sets, states = sampled(problem, sets, allowed, first, forms)[0], np.arange(n)
    opened = sets
    findings = [Finding(i, step, checks[i].at(sets), sets) for i, each in due if each.opens(step)]
    hull, parts = sets.rough.hull[..., :n], [(i, each.part(step), each.dense) for i, each in due]

    if loop.plant.continuous:
        sets = sets.first(width)
        shared = problem.structure.shared_signals
        integrator = ValidatedIntegrator(loop, (loop.plant.interface.dt or 0) / count, shared)
        for substep in range(count):
            start = sets.reduced(resolution.order, problem.metric)
            driven = start.extended(0, int(shared.sum())) if shared.any() else start
            region = driven.for_maps(driven.rough)
            before = integrator(region, before)
            sets = driven.with_rows(states, before.end(region)).first(width)
            for ends in (start, sets):
                hull = joined_hull(hull, _radius_hull(ends, n, before.curve))
            for index, part, dense in parts:
                if part and dense and (shares := _within_substep(part, substep, count)):
                    bound = checks[index].between(
                        start, sets, before, shares, integrator.h, step < _EARLY
                    )
                    findings.append(
                        Finding(index, step + (substep + shares[1]) / count, bound, sets)
                    )
    else:
        z = sets.for_maps(sets.region).variables()
        next_states = loop.equations(*states_and_held(z, z[width:], loop), z[width:], FORMS)
        sets = sets.with_rows(states, next_states).first(width)
        hull = joined_hull(hull, sets.rough.hull[..., :n])
    for index, part, dense in parts:
        if part == (1, 1) or (part and not dense):
            findings.append(Finding(index, step + 1, checks[index].at(sets), sets))
    following = sets.first(loop.size).reduced(resolution.order, problem.metric)
    return Period(_lost_where_undefined(loop, following), hull, findings, opened, sets, before)


def _lost_where_undefined(loop: ClosedLoop, sets: Zonotopes) -> Zonotopes:
    """NaN where an observation or a sensor may have no value, whether or not the law reads it."""
    if not loop.plant.may_lack_a_value:
        return sets
    z, signals = sets.region.variables(), sets.region.unknowns(len(loop.signals))
    vectors = loop.must_be_finite(z, signals, FORMS)
    finite = np.all([(each.size + each.error < HUGE).all(1) for each in vectors], axis=0)
    return (
        sets
        if finite.all()
        else replace(sets, centre=np.where(finite[:, None], sets.centre, np.nan))
    )


def _within_substep(
    part: tuple[float, float], substep: int, count: int
) -> tuple[float, float] | None:
    """The shares of a substep that lie in a part of its period, but for the next sample."""
    first, last = (count * share - substep for share in part)
    overlaps = 0 <= first < 1 if first == last else first < 1 and last > 0
    return (max(first, 0), min(last, 1)) if overlaps else None


def _radius_hull(sets: Zonotopes, n: int, more: np.ndarray) -> np.ndarray:
    centre, radius = sets.centre[:, :n], sets.rough.radius[:, :n] + more
    return np.array([centre - radius, centre + radius])


def joined_hull(hull: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.array([np.minimum(hull[0], other[0]), np.maximum(hull[1], other[1])])
