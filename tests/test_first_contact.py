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
from distill.plants.file import builtin_plant
from distill.sim.kernels import first_contact, rollouts
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.reference import TorchKernel
from distill.sim.starts import Starts
from tests.helpers import law_for, linear_toml, plant_of
from tests.test_kernels import CPU, random_plant, watched_plant
from tests.test_objective import problem


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    first_contact.warn_once.cache_clear()


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify via CC.")


def spoiled(change):
    class Spoiled(CpuKernel):
        def __call__(self, *inputs):
            return change(super().__call__(*inputs))

    return Spoiled


def outcome(plant, dtype=torch.float64, kernel=None):
    seeds, shape = np.arange(50), (4, plant.interface.actions.size, plant.interface.states + 1)
    states = np.resize(plant.corners(50, np.random.default_rng(0)), (50, plant.states))
    laws = law_for(plant, np.random.default_rng(0).normal(0, 0.5, shape))
    own = rollouts.Rollouts(plant, CPU, dtype, kernel, finals=True)
    return own.once(laws, Starts(states, seeds, np.ones(50)), 10), own.kernel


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
    expected, _ = outcome(plant, kernel=TorchKernel(plant, torch.float64, finals=True))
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
    assert isinstance(outcome(plant, dtype)[1], CpuKernel)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [(no_compiler, "cannot be built"), (lambda: lambda rows, _: rows.sum((1, 2)), "disagrees")],
)
def test_the_objective_warns_and_goes_on_with_torch(kernel, said, monkeypatch):
    monkeypatch.setattr(kernels, "NumbaErrors", kernel)
    objective, params, expected = problem(4, 1, 1000, 15_000)
    with pytest.warns(DistillWarning, match=said) as caught:
        losses = [objective(params) for _ in range(40)]
    assert len(caught) == 1
    np.testing.assert_allclose(losses[-1], expected, rtol=1e-5)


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
        if len(own := range(100)[rows]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return list(own)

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
