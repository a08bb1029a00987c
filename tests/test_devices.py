import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import distill
from distill.core import devices
from distill.core.devices import resolve_device
from distill.fitting.regions import scheduling
from distill.fitting.regions.mixture import Phase
from distill.sim.environment import PlantEnvironment
from distill.sim.episodes import Driver, run_episodes
from distill.sim.kernels import rollouts
from tests.helpers import FIXTURES, linear_toml, plant_of, write
from tests.pretend_gpu import pretend_gpu
from tests.toy_envs import point

SMALL = {"episodes": 8, "eval_episodes": 4}
WITH_NOISE = linear_toml([[1.05, 0.1], [0, 0.5]], [[1], [0]], safe=2, limit=1, disturbance=0.01)
BRIEF = linear_toml([[0.9]], [[1]], top="horizon = 10")
BRIEF += '[[requirements]]\nholds = "abs(x0) <= 0.3"\nduring = [5, 5]'


def saturating(x):
    return 0.1 - 3 * x[:, :1]


def everything(device):
    """Every path that makes tensors, briefly. Returns the matrices that do not depend on chaos."""
    write("p.toml", WITH_NOISE)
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
    write("q.toml", BRIEF)
    with mock.patch.object(scheduling, "Phase", lambda steps, *rest: Phase(steps // 20, *rest)):
        several = distill.fit(
            "q.toml",
            lambda x: -0.3 * x.clip(min=0),
            goal="safe",
            regions=2,
            **brief | {"episodes": 64},
        )
    again = distill.refine(several, [1], teacher=saturating, goal="return", **brief)
    assert len(again.laws) == 2
    write("r.toml", WITH_NOISE + '\n[sensors]\ny = "x0"')
    with mock.patch.object(scheduling, "Phase", lambda steps, *rest: Phase(steps // 20, *rest)):
        for goal, more in {
            "match": {"memory": "observer", "regions": 2},
            "return": {"integrate": ["y"], "action_noise": 0.1},
            "safe": {"memory": "rates", "margin": 0},
        }.items():
            filtered = distill.fit("r.toml", saturating, goal=goal, horizon=20, **more, **brief)
    distill.refine(filtered, [0.1, 0], teacher=saturating, **brief)
    distill.falsify("p.toml", saturating, rollouts=20, **on)
    distill.train("p.toml", "a.safetensors", max_episodes=2, exploration="parameter", **on)
    distill.train("p.toml", "a.safetensors", max_episodes=2, **on)
    distill.train("p.toml", "a.safetensors", algo="nes", iterations=1, action_noise=0.1, **on)
    return [fit.matrix for fit in fits]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:A fused kernel")
def test_no_tensor_is_made_on_the_default_device():
    """With `meta` as the default, a tensor made without naming its device has no values."""
    expected = everything("cpu")
    with torch.device("meta"):
        np.testing.assert_equal(everything("cpu"), expected)


@pytest.mark.slow
def test_no_path_mixes_tensors_of_two_devices():
    with pretend_gpu():
        everything("cuda")


def demo(device, **options):
    return distill.fit("cartpole", goal="safe", device=device, **options)


@pytest.mark.slow
def test_the_demos_fit_crosses_to_the_gpu_at_most_300_times():
    with pretend_gpu() as crossings:
        law = demo("cuda")
    assert (law.safety, law.metrics["device"]) == ("proved", "cuda:0")
    assert len(law.history) <= crossings.total() <= 300, crossings


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in ("es", "nes", "cem")),
        {"ranks": True, "top_pairs": 2, "adam": True},
        {"goal": "return"},
        {"goal": "return", "optimizer": "cem"},
    ],
)
def test_a_generation_crosses_once(options):
    write("p.toml", WITH_NOISE)
    counts = []
    for iterations in (3, 3, 9):  # the first run also uploads constants
        with pretend_gpu() as crossings:
            law = distill.fit(
                "p.toml", saturating, device="cuda", iterations=iterations, **SMALL, **options
            )
        counts.append((crossings.total(), len(law.history)))
    crossed, generations = np.subtract(*counts[:0:-1])
    assert generations >= 6 and crossed == generations


def test_a_gymnasium_task_crosses_no_more_often_for_longer_episodes():
    counts = []
    for horizon in (5, 5, 40):
        with pretend_gpu() as crossings:
            options = {"horizon": horizon, "iterations": 3, "workers": 1, **SMALL}
            law = distill.fit(point, lambda x: -0.01 * x[:, :2], device="cuda", **options)
        counts.append(crossings.total())
    assert law.metrics["device"] == "cuda:0" and counts[1] == counts[2]


def test_auto_takes_a_gpu_only_for_work_that_repays_it_and_where_there_is_room():
    with pretend_gpu() as crossings:
        assert demo("auto", **SMALL).metrics["device"] == "cpu" and not crossings
        assert resolve_device("auto", work=1e15).type == "cuda"
        assert resolve_device("cpu", work=1e15).type == "cpu"
    with pretend_gpu(free=1 << 20):
        assert resolve_device("auto", work=1e15).type == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["match", "safe", "return"])
def test_auto_moves_a_large_search_to_the_gpu_and_its_result_back(goal, monkeypatch):
    monkeypatch.setattr(devices, "REPAYS_A_GPU", 1)
    write("p.toml", WITH_NOISE)
    teacher, options = lambda x: 0.01 - 0.02 * x[:, :1], {"iterations": 20, **SMALL}
    with pretend_gpu():
        law = distill.fit("p.toml", teacher, goal=goal, **options)
        refined = distill.refine(law, [1, 1], teacher=teacher, **options)
    assert law.metrics["device"] == "cuda:0" and refined.safety == law.safety != "unsafe"


def test_ended_episodes_are_stepped_no_further():
    """x doubles, so these leave at steps 41, 2 and 34, and the last overflows at once."""
    plant, seen = plant_of(linear_toml([[2]], [[0]], safe=1)), []
    starts = np.array([[2.0**-40], [0.5], [0], [2.0**-33], [1e308]])

    def outputs(now):
        seen.append(now.frames)
        return now.frames[:, 0]

    env = PlantEnvironment(plant)
    run = run_episodes(env, Driver(outputs), np.arange(5), 70, states=starts, record=True)
    assert run.lengths.tolist() == [41, 2, 70, 34, 1] and env.steps_taken == 148
    assert run.terminated.tolist() == [True, True, False, True, True]
    assert run.final[:, 0].tolist() == [2, 2, 0, 2, np.inf] and torch.cat(seen).isfinite().all()
    assert run.path(1)[:, 0].tolist() == [0.5, 1, 2] and len(run.trace.step) == 148
    assert run.returns[1] == -(1 + 0.25) - (4 + 1) - plant.unsafe_cost(70)


def test_a_missing_device_is_refused(refused):
    refused("fit", "pendulum", "--device", "cuda:99", naming="--device cpu")
    refused("fit", "pendulum", "--device", "gpu", naming="auto, cpu, cuda")


@pytest.mark.parametrize("goal", ["safe", "return"])
def test_auto_keeps_to_the_cpu_kernel_where_triton_cannot_run(goal, monkeypatch):
    class NoCompiler(rollouts.CudaKernel):
        def __call__(self, *_):
            raise RuntimeError("Failed to find C compiler.")

        def __init__(self, *_):
            pass

        compiles_in_time = True

    monkeypatch.setattr(devices, "REPAYS_A_GPU", 1)
    write("p.toml", WITH_NOISE)
    options = {"optimizer": "cem", "iterations": 2, **SMALL}
    on_the_cpu = mock.Mock(wraps=rollouts.CpuKernel)
    with pretend_gpu(), mock.patch.multiple(rollouts, CudaKernel=NoCompiler, CpuKernel=on_the_cpu):
        distill.fit("p.toml", lambda x: -0.02 * x[:, :1], goal=goal, **options)
    assert on_the_cpu.called


def test_the_gpu_benchmark_compares_the_two_devices_and_judges_auto(monkeypatch):
    from benchmarks import commands

    monkeypatch.setattr(commands, "GPU_FITS", [("a", "safe"), ("b", "safe")])
    monkeypatch.setattr(commands, "fit", lambda *_, device="cpu": (1 + (device == "cpu"), 0))
    monkeypatch.setattr(commands, "chosen_by_auto", lambda name, _: {"a": "cpu", "b": "cuda"}[name])
    assert list(commands.run_on_gpu().values()) == [0.5, 0, 0.5, 1]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_fit_runs_in_a_forked_child_after_one_in_its_parent():
    script = """
import multiprocessing, distill
def fit():
    distill.fit("pendulum", goal="return", episodes=256, eval_episodes=2, horizon=20, iterations=2)
fit()
child = multiprocessing.get_context("fork").Process(target=fit, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"}
    )
