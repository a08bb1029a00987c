"""What needs a real GPU. `make gpu` runs these."""

import os
import subprocess
import sys
import warnings
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import distill
from distill.core.bundled import plant_names
from distill.fitting.match.kernels import TorchErrors, TritonErrors
from distill.plants.file import builtin_plant
from distill.sim.kernels.cuda import CudaKernel
from tests.helpers import ROOT
from tests.test_devices import SMALL, demo, everything
from tests.test_kernels import RIG, agree, random_plant, watched_plant
from tests.test_objective import SHAPES, gives_the_loss, problem

CUDA = torch.device("cuda")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@needs_triton
@pytest.mark.filterwarnings("error:A fused kernel")
def test_every_path_runs_with_no_fallback():
    everything("cuda")


@pytest.mark.parametrize("name", ["cartpole", "lane_keeping"])
def test_a_fit_repeats_and_agrees_with_the_cpu(name):
    cpu, cuda, again = (
        distill.fit(name, device=d, **SMALL).matrix for d in ("cpu", "cuda", "cuda")
    )
    np.testing.assert_allclose(cuda, cpu, rtol=1e-2, atol=1e-3)
    assert np.array_equal(cuda, again)


@pytest.mark.parametrize(("name", "goal"), [("biology", "safe"), ("lane_keeping", "return")])
def test_a_search_in_closed_loop_does_as_well_as_on_the_cpu(name, goal):
    cpu, cuda = (distill.fit(name, goal=goal, device=d, episodes=64) for d in ("cpu", "cuda"))
    ours, theirs = (fit.metrics["student"]["return_mean"] for fit in (cuda, cpu))
    assert cuda.safety == cpu.safety and ours >= theirs - 0.05 * abs(theirs)


def test_the_demos_fit_waits_for_the_gpu_at_most_300_times():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            law = demo("cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = sum("synchronizing" in str(warning.message) for warning in caught)
    assert law.safety == "proved" and len(law.history) <= waits <= 300


@needs_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "plant",
    [
        *map(builtin_plant, plant_names()),
        *map(random_plant, range(6)),
        *map(watched_plant, range(3)),
        RIG,
    ],
)
def test_the_rollout_kernel_agrees_with_torch(plant, dtype):
    agree(plant, CudaKernel, dtype, CUDA, steps=10)


@needs_triton
@pytest.mark.parametrize("law", [{"regions": 3}, {"memory": 2}], ids=str)
@pytest.mark.parametrize(
    "plant", [random_plant(0), watched_plant(1), builtin_plant("swing_up"), RIG]
)
def test_so_it_does_for_several_laws_and_for_a_memory(plant, law):
    agree(plant, CudaKernel, torch.float64, CUDA, **law)


@needs_triton
@pytest.mark.parametrize("shape", [*SHAPES, (4, 1, 300, 100_000), (17, 3, 200, 50_000)])
def test_the_objective_kernel_gives_the_loss(shape):
    gives_the_loss(TritonErrors(), *shape, device=CUDA)


def test_a_nearly_full_gpu_gets_smaller_chunks():
    objective, params, expected = problem(4, 1, 500, 100_000, CUDA)  # 270 MB of errors
    objective.kernel = TorchErrors(CUDA)
    objective(params[:1])
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (100 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(objective(params).cpu(), expected, rtol=1e-5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_triton
def test_a_machine_without_a_c_compiler_warns_once_and_goes_on(tmp_path):
    env = {k: v for k, v in os.environ.items() if k not in ("CC", "TRITON_CACHE_DIR")}
    env |= {"CC": str(tmp_path / "no-cc"), "DISTILL_CACHE": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    flags = [
        "fit",
        "pendulum",
        "--goal",
        "return",
        "--iterations",
        "2",
        "--episodes",
        "8",
        "--device",
        "cuda",
        "--quiet",
    ]
    done = subprocess.run([sys.executable, "-m", "distill", *flags], env=env, capture_output=True)
    assert done.returncode == 0 and done.stderr.count(b"cannot be built") == 1, done.stderr
