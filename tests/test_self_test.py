"""A kernel that cannot be built or is wrong, and a device that runs out of memory."""

import warnings

import numpy as np
import pytest
import torch

import distill
from benchmarks.gpu import table
from distill import DistillError, DistillWarning
from distill.core.devices import Chunks
from distill.fitting.match import kernels
from distill.loops.scenarios import Draws, Scenarios
from distill.plants.file import builtin_plant
from distill.plants.ranges import random_corners
from distill.sim.kernels import rollouts, self_test
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.reference import TorchKernel
from tests.helpers import law_for, linear_toml, plant_of
from tests.test_kernels import CPU, PURPOSES, loop_of, random_plant, watched_plant
from tests.test_objective import problem


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    self_test.warn_once.cache_clear()


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify via CC.")


def spoiled(change):
    class Spoiled(CpuKernel):
        def __call__(self, *inputs):
            return change(super().__call__(*inputs))

    return Spoiled


def outcome(plant, dtype=torch.float64, purpose="cost", kernel=None):
    loop = loop_of(plant)
    states = np.resize(
        random_corners(plant.initial, 50, np.random.default_rng(0)), (50, plant.states)
    )
    steady = Scenarios.steady(states, np.ones((50, len(loop.signals))))
    starts = Draws(states, np.arange(50)) if purpose == "cost" else steady
    laws = law_for(plant, np.random.default_rng(0).normal(0, 0.5, (4, *loop.law.matrix.shape)))
    runner = rollouts.Rollouts(loop, CPU, dtype, purpose, kernel)
    return runner.once(laws, starts, 10), runner.kernel


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (no_compiler, r"cannot be built \(Failed to find C compiler.\)"),
        (spoiled(no_compiler), "cannot be built"),
        (spoiled(lambda results: 1.01 * results), "disagrees"),
        (spoiled(lambda results: results.roll(1, 1)), "disagrees"),  # candidates mixed up
        (spoiled(lambda results: results.roll(1, 2)), "disagrees"),  # starts mixed up
        (spoiled(lambda r: torch.cat([r[:1], r[1:2] * torch.nan, r[2:]])), "disagrees"),
    ],
)
def test_rollouts_warn_once_and_go_on_with_torch(kernel, said, monkeypatch):
    plant = builtin_plant("lane_keeping")
    expected, _ = outcome(plant, kernel=TorchKernel(loop_of(plant), torch.float64, "cost"))
    monkeypatch.setattr(rollouts, "CpuKernel", kernel)
    with pytest.warns(DistillWarning, match=said) as caught:
        results = [outcome(plant)[0] for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "dtype"),
    [
        (builtin_plant("tape"), torch.float32),
        (plant_of(linear_toml([[1e200]], [[1]], safe=1)), torch.float64),
        (plant_of(linear_toml([[1, 0.1], [0, 1]], [[0], [1]], safe=1)), torch.float32),
        (random_plant(1), torch.float32),
        (watched_plant(0), torch.float64),
    ],
)
def test_a_right_kernel_is_kept(plant, dtype):
    """With tiny figures, overflow, starts on the edge and requirements."""
    for purpose in PURPOSES:
        assert isinstance(outcome(plant, dtype, purpose)[1], CpuKernel)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [(no_compiler, "cannot be built"), (lambda rows, _: rows.sum((1, 2)), "disagrees")],
)
def test_the_objective_warns_and_goes_on_with_torch(kernel, said, monkeypatch):
    monkeypatch.setattr(kernels, "numba_errors", kernel)
    objective, params, expected = problem(4, 1, 100, 1500)
    with pytest.warns(DistillWarning, match=said) as caught:
        for _ in range(2):
            objective.fuse(torch.ones(3, 1, 5))
    assert len(caught) == 1
    np.testing.assert_allclose(objective(params), expected, rtol=1e-5)


def test_a_fit_goes_on_without_its_kernel(monkeypatch):
    options = {"goal": "return", "episodes": 8, "eval_episodes": 4, "horizon": 20, "iterations": 3}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Going on with torch")
        fused = distill.fit("pendulum", **options)
    monkeypatch.setattr(rollouts, "CpuKernel", no_compiler)
    with pytest.warns(DistillWarning, match="Going on with torch"):
        np.testing.assert_allclose(distill.fit("pendulum", **options).matrix, fused.matrix, 1e-3)


def test_chunks_shrink_until_they_fit_and_else_the_error_says_what_to_do():
    def work(rows, room=7):
        if len(part := range(100)[rows]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return list(part)

    chunks = Chunks(1000)
    assert np.concatenate(chunks.map(work, 100)).tolist() == list(range(100)) and chunks.size == 6
    with pytest.raises(DistillError, match=r'out of memory.*device="cpu"'):
        chunks.map(lambda rows: work(rows, room=0), 100)


def test_a_gpu_that_fills_up_elsewhere_gets_one_line(refused, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    monkeypatch.setattr(torch.linalg, "eigh", full)
    refused("fit", "pendulum", "--episodes", 4, naming=("out of memory", "--device cpu"))


def test_make_gpu_goes_on_past_a_part_that_fails_or_hangs_or_lacks_its_peer():
    rows, fine = table(
        {
            "fails": (["-c", "print('so far'); 1 / 0"], 20),
            "hangs": (["-c", "import time; time.sleep(60)"], 0.2),
            "measures": (["-c", """print('{"rate": 2.5e11, "ratio": null}')"""], 20),
        }
    )
    assert not fine and rows == {
        "fails": "FAILED: so far",
        "hangs": "FAILED: stopped after 0.2 s",
        "rate": "2.5e+11",
        "ratio": "no peer",
    }
