"""The kernels of the clipped objective."""

import numpy as np
import pytest
import torch

from distill.core.spaces import Actions
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.kernels import TorchErrors, numba_errors
from distill.fitting.match.objectives import ClippedObjective
from distill.fitting.match.whitening import Samples

# States, actions, candidates and samples. None fills a whole tile or block.
SHAPES = [(1, 1, 1, 5), (4, 2, 11, 1100), (17, 3, 70, 600), (40, 1, 3, 300)]


def problem(n, m, candidates, count, device="cpu"):
    """The objective, candidates, and their losses as numpy gives them in float64."""
    rng = np.random.default_rng(n)
    actions = Actions.box([-np.inf, -0.3, -1][:m], [0.5, np.inf, 2][:m])
    arrays = [
        (rng.normal(1, 10 ** rng.uniform(-2, 1, n), (size, n)), rng.normal(size=(size, m)), weight)
        for size, weight in ((count, 0.2), (count // 3 + 1, 0.8))
    ]
    parts = [
        Samples(torch.tensor(x, device=device), torch.tensor(y, device=device), weight)
        for x, y, weight in arrays
    ]
    imitation = Imitation(parts, actions, np.ones(n + 1, bool))
    around = imitation.coordinates(imitation.least_squares(imitation.zero()))
    params = torch.tensor(rng.normal(0, n**-0.5, (candidates, around.size)), device=device)
    laws = around.laws(params).numpy()
    losses = sum(weight * ((laws(x) - y) ** 2).sum(2).mean(1) for x, y, weight in arrays)
    return ClippedObjective(parts, around, 3.0), params, losses / 9


def gives_the_loss(kernel, *shape, device="cpu"):
    objective, params, expected = problem(*shape, device)
    objective.kernel = kernel
    np.testing.assert_allclose(objective(params).cpu(), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [*SHAPES, (3, 2, 5, 70_000)])
def test_numba_and_torch_give_the_loss_of_the_actions_as_applied(shape):
    gives_the_loss(numba_errors, *shape)
    gives_the_loss(TorchErrors(torch.device("cpu"), chunk=3000), *shape)


def test_the_fused_result_does_not_depend_on_the_threads(monkeypatch):
    objective, params, _ = problem(4, 2, 11, 50_000)
    objective.kernel = numba_errors
    alone = objective(params)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(objective(params), alone)


def test_a_candidate_that_is_not_finite_has_no_loss():
    objective, params, _ = problem(4, 2, 3, 100)
    objective.kernel, params[0, 1], params[1, 2] = numba_errors, torch.nan, torch.inf
    assert objective(params).isnan().tolist() == [True, True, False]


def test_the_fused_kernel_is_taken_up_only_after_enough_work():
    objective, params, _ = problem(4, 1, 1000, 15_000)
    first = objective(params)
    assert isinstance(objective.kernel, TorchErrors)
    for _ in range(40):
        last = objective(params)
    assert objective.kernel is numba_errors
    np.testing.assert_allclose(last, first, rtol=1e-5)
