"""The baseline: the method published with Synthify (Shi et al., arXiv 2410.04986), as described.

Candidates are scored one by one, on one state at a time.
"""

import time

import numpy as np

PAIRS, SIGMA, STEP = 25, 0.1, 0.05


def plain_loop(task, iterations=50, steps=100):
    """Return the matrix, and the (candidate, state) pairs scored per second of scoring alone."""
    rng, actions = np.random.default_rng(0), task.interface.actions
    matrix = rng.standard_normal((actions.size, task.interface.states + 1))
    scored, seconds = 0, 0.0
    for iteration in range(iterations):
        noise = rng.standard_normal((PAIRS, *matrix.shape))
        noise = np.concatenate([noise, -noise])
        trace = task.run_teacher(np.array([iteration])).trace
        for state, target in zip(
            trace.states[:steps].numpy(), trace.outputs[:steps].numpy(), strict=True
        ):
            began, scores = time.perf_counter(), []
            for direction in noise:
                candidate = matrix + SIGMA * direction
                action = actions.apply(candidate[:, :-1] @ state + candidate[:, -1])
                scores.append(-((action - target) ** 2).sum())
            scored, seconds = scored + len(scores), seconds + time.perf_counter() - began
            if np.std(scores):
                weights = (scores - np.mean(scores)) / np.std(scores)
                matrix = matrix + STEP / (len(noise) * SIGMA) * np.tensordot(weights, noise, 1)
    return matrix, scored / seconds
