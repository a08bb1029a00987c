"""What can be known of the Triton kernels without a GPU."""

import os
import struct

import numpy as np
import pytest
import torch

from distill.fitting.match.kernels import TritonErrors
from distill.plants.file import builtin_plant
from distill.sim.kernels.cuda import CudaKernel
from distill.sim.kernels.launching import TRITON_OPTIONS
from distill.sim.kernels.reference import TorchKernel
from distill.sim.kernels.rollouts import select_kernel
from tests.helpers import ROOT, linear_toml, plant_of, python
from tests.test_kernels import loop_of, random_plant, watched_plant

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow
INTERPRETED = """
from tests.test_kernels import *
from tests.test_objective import SHAPES, gives_the_loss
from distill.fitting.match.kernels import TritonErrors
from distill.sim.kernels.cuda import CudaKernel
plants = [*map(builtin_plant, plant_names()), RIG, *map(random_plant, range(6))]
for plant in plants:  # one warp of starts, as the interpreter runs each warp by itself
    agree(plant, CudaKernel, steps=6 if len(plant.disturbed) or plant.is_rig else 2, count=29)
for seed in range(3):
    agree(watched_plant(seed), CudaKernel, steps=6, count=29)
agree(plants[-1], CudaKernel, torch.float32, steps=6)
agree(plants[-1], CudaKernel, steps=6, regions=3)
agree(RIG, CudaKernel, steps=6, count=29, memory=2)
for shape in SHAPES:
    gives_the_loss(TritonErrors(), *shape)
print(len(plants))
"""


def test_every_kernel_agrees_with_torch_in_the_interpreter():
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)}
    assert python(INTERPRETED, env=env) == "25\n"


def ptx(kernel, pointers, constants, capability, **options):
    signature = dict.fromkeys(kernel.arg_names, "i32") | pointers
    source = triton.compiler.ASTSource(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options=TRITON_OPTIONS | options)
    assert compiled.asm["cubin"] and f".target sm_{capability}" in compiled.asm["ptx"]
    return compiled.asm["ptx"]


def rollout_ptx(plant, bits, purpose, capability, regions=1):
    kernel = CudaKernel(loop_of(plant, regions, 0.1), getattr(torch, f"float{bits}"), purpose)
    pointers = dict.fromkeys(["parameters", "starts", "courses", "results"], f"*fp{bits}")
    return ptx(kernel.module.kernel, pointers | {"keys": "*i64"}, {}, capability, num_warps=1)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("plant", "bits", "purpose"),
    [
        (builtin_plant("cartpole"), 32, "cost"),
        (random_plant(0), 32, "cost"),
        (random_plant(1), 64, "margins"),
        (watched_plant(0), 64, "margins"),
    ],
)
def test_rollouts_compile_with_fused_multiply_add(plant, bits, purpose, capability):
    code = rollout_ptx(plant, bits, purpose, capability)
    assert f"fma.rn.f{bits}" in code and "st.shared" not in code


def test_the_compiler_keeps_every_weight_of_a_runge_kutta_step():
    """The weights move through variables, of which some start equal. The interpreter keeps them."""
    plant = builtin_plant("swing_up")
    step = plant.interface.dt / plant.stepping.substeps
    code = rollout_ptx(plant, 64, "cost", 90)
    for weight in step / 6, step / 3, step / 2, step:
        assert f"0d{struct.pack('>d', weight).hex().upper()}" in code


@pytest.mark.parametrize("capability", [80, 90])
def test_so_do_those_of_several_laws(capability):
    assert "fma.rn.f32" in rollout_ptx(builtin_plant("cartpole"), 32, "cost", capability, regions=3)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("features", [5, 18])
def test_the_objective_compiles_and_stores_only_its_sums(features, capability):
    kernel, pointers = TritonErrors(), dict.fromkeys(["rows", "table", "sums"], "*fp32")
    code = ptx(kernel.module.kernel, pointers, kernel.tiling(features), capability)
    assert code.count("st.global") == 1 and ("mma" in code) == (features > 8)


def test_a_plant_that_would_compile_for_long_uses_the_torch_step():
    A, B = np.ones((30, 30)) / 7, np.ones((30, 8)) / 3
    calm, disturbed = (
        plant_of(linear_toml(A * np.arange(1, 31)[:, None], B, disturbance=size)) for size in (0, 1)
    )
    for plant, kind in (calm, CudaKernel), (disturbed, TorchKernel):
        kernel = select_kernel(loop_of(plant), torch.device("cuda"), torch.float64, "margins")
        assert isinstance(kernel, kind)
