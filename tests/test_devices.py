import numpy as np
import pytest
import torch

import distill
from distill.core.bundled import plant_names
from distill.plants.file import builtin_plant
from distill.sim.kernels.cuda import CudaKernel
from tests.helpers import FIXTURES, linear_toml, write
from tests.test_kernels import agree, random_plant, watched_plant
from tests.toy_envs import point

SMALL = {"episodes": 8, "eval_episodes": 4}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def saturating(x):
    return 0.1 - 3 * x[:, :1]


def everything(device):
    """Every path that makes tensors, briefly. Returns the matrices that do not depend on chaos."""
    write(
        "p.toml",
        linear_toml([[1.05, 0.1], [0, 0.5]], [[1], [0]], safe=2, limit=1, disturbance=0.01),
    )
    on, brief = {"device": device}, {"device": device, "iterations": 5, **SMALL}
    fits = [
        distill.fit("p.toml", saturating, optimizer=name, **brief)
        for name in ("es", "nes", "cem", "lstsq")
    ]
    fits.append(distill.fit("pendulum", labels="critic", **brief))
    fits.append(distill.refine(fits[0], [1, 1], teacher=saturating, radius=0.1, **brief))
    distill.evaluate(
        fits[0], teacher=saturating, episodes=4, noise=0.1, delay=1, trajectories="t.csv", **on
    )
    fits.append(distill.fit(data="t.csv", **on))
    distill.fit("p.toml", lambda x: 0 * x[:, 0], goal="safe", **brief)
    distill.fit("p.toml", saturating, goal="return", action_noise=0.1, **brief)
    nonlinear = distill.fit(
        FIXTURES / "plant_format1.toml", lambda x: x @ [-20.0, -5.0], goal="safe", **brief
    )
    distill.certify(nonlinear, **on)
    distill.fit(point, lambda x: -x[:, :2], goal="return", budget=20_000, workers=1, **brief)
    distill.falsify("p.toml", saturating, rollouts=20, **on)
    distill.train("p.toml", "a.safetensors", max_episodes=2, exploration="parameter", **on)
    distill.train("p.toml", "a.safetensors", max_episodes=2, **on)
    distill.train("p.toml", "a.safetensors", algo="nes", iterations=1, action_noise=0.1, **on)
    return [fit.matrix for fit in fits]


@pytest.mark.slow
def test_no_tensor_is_made_on_the_default_device():
    """With `meta` as the default, a tensor made without naming its device has no values."""
    expected = everything("cpu")
    with torch.device("meta"):
        np.testing.assert_equal(everything("cpu"), expected)


@needs_cuda
def test_cuda_agrees_with_the_cpu():
    everything("cuda")
    for name in ("cartpole", "lane_keeping"):
        cpu, cuda, again = (
            distill.fit(name, device=d, **SMALL).matrix for d in ("cpu", "cuda", "cuda")
        )
        np.testing.assert_allclose(cuda, cpu, rtol=1e-2, atol=1e-3)
        assert np.array_equal(cuda, again)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_triton_kernel_agrees_with_torch_on_a_gpu(dtype):
    for plant in [
        *map(builtin_plant, plant_names()),
        *map(random_plant, range(8)),
        *map(watched_plant, range(3)),
    ]:
        agree(plant, CudaKernel, dtype, torch.device("cuda"))


def test_a_missing_device_is_refused(refused):
    refused("fit", "pendulum", "--device", "cuda:99", naming="--device cpu")
    refused("fit", "pendulum", "--device", "gpu", naming="auto, cpu, cuda")
