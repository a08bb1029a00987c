"""Verdicts and flowpipes of plants that are written in a test."""

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.verification.reach.budget import Budget
from distill.verification.reach.flowpipe import Flowpipe
from distill.verification.reach.problem import Problem
from distill.verification.reach.zonotopes import Zonotopes
from distill.verification.verify import attempt
from tests.helpers import law_for, plant_of


def requiring(text, holds, window=""):
    return f'{text}\n[[requirements]]\nholds = "{holds}"\n{window}\n'


def loop_of(text, *matrix, margin=0.0):
    plant = plant_of(text)
    law = law_for(plant, matrix or [np.zeros(plant.interface.states + 1)])
    return ClosedLoop(plant, law, margin)


def try_proof(loop, budget=100_000):
    """By the prover alone, so that no simulation can hide a false proof."""
    return attempt(loop, budget)


def verdict_of(text, *matrix, margin=0.0, budget=100_000):
    return try_proof(loop_of(text, *matrix, margin=margin), budget)


@np.errstate(all="ignore")
def flowpipe(loop, **resolution):
    """From the whole initial box."""
    problem, (low, high) = Problem.of(loop, Budget(10**12)), loop.initial
    sets = Zonotopes.boxes(low[None], high[None], np.flatnonzero(high > low))
    return Flowpipe(problem, sets, problem.resolution._replace(**resolution))


def excess(sets, x, directions):
    """How far [P] a state lies beyond each set, along the worst of some directions."""
    n = len(x)
    reach = np.abs(directions @ sets.generators[:, :n]).sum(2)
    reach += np.linalg.norm(directions @ sets.ball[:, :n], axis=2)
    return (np.abs((x - sets.centre[:, :n]) @ directions.T) - reach).max(1)
