import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from distill.core.bundled import plant_names
from distill.core.seeds import uniform
from distill.laws.law import Law
from distill.plants.disturbances import Schedule, SquareWave
from distill.plants.file import builtin_plant
from distill.sim.environment import PlantEnvironment, environment_of
from distill.sim.episodes import Driver, run_episodes
from distill.sim.kernels.cache import load_module
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.noise import Noise
from distill.sim.kernels.reference import TorchKernel
from distill.sim.kernels.rollouts import Rollouts, select_kernel
from distill.sim.starts import Starts
from distill.verification.replay import replay
from tests.helpers import ROOT, law_for, linear_toml, plant_of, python

CPU = torch.device("cpu")


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "c", "u", "v", f"{rng.uniform(-2, 2):.3f}"])
    x, y = (random_expression(rng, depth - 1) for _ in range(2))
    forms = [
        f"({x} + {y})",
        f"({x} - {y})",
        f"{x} * {y}",
        f"{x} / (2 + ({y})^2)",
        f"sin(9 * {x})",
        f"cos(7 * {x})",
        f"tan(tanh({x}))",
        f"exp(-abs({x}))",
        f"log(1 + ({x})^4)",
        f"sqrt(1 + abs({x}))",
        f"min({x}, {y})",
        f"max({x}, {y}, 0)",
        f"(1 + abs({x}))^-1.5",
        f"(2 + cos({x}))^-3",
        f"2^sin({x})",
    ]
    return rng.choice(forms)


def random_plant(seed):
    rng = np.random.default_rng(seed)
    text = f'dt = 0.05\ncost = "{random_expression(rng, 2)}"\n'
    for name, safe, noise in zip(
        "abc", ("-1.2, 1.2", "-inf, 1.1", "-1.5, 2"), (0, 0.3, 0.1), strict=True
    ):
        text += f'[states.{name}]\ndynamics = "{random_expression(rng, 3)}"\ninitial = [-1, 1]\n'
        text += f"safe = [{safe}]\ndisturbance = {noise}\n"
    return plant_of(text + "[actions.u]\nlimits = [-0.3, 0.5]\n[actions.v]\nlimits = [-inf, inf]\n")


def watched_plant(seed):
    """With every key of format 2. Odd seeds have linear equations, and seed 2 takes Euler steps."""
    rng = np.random.default_rng(seed)
    a, b, c = (random_expression(rng, 2) if seed % 2 == 0 else "b - 2 * a + u" for _ in range(3))
    return plant_of(f"""
        dt = 0.05
        stepping = "{"euler" if seed == 2 else "continuous"}"
        cost = "d + asin(tanh(a)) * acos(sin(b) / 2) + atan2(a, c) + sign(u) * sinh(b) * cosh(c)"
        definitions = {{d = "{a}", e = "d - clip(b, -0.5, 0.5)"}}
        states.a = {{dynamics = "d", initial = [-1, 1], safe = [-1.3, 1.3]}}
        states.b = {{dynamics = "{b} - v", initial = [-1, 1], disturbance = 0.3}}
        states.c = {{dynamics = "{c} + d", initial = [-1, 1], disturbance = 0.1}}
        actions = {{u.limits = [-0.3, 0.5], v.limits = [-inf, inf]}}
        observations = {{one = 1, bent = "atan(a * c)", mixed = "a - 2 * b", c = "c"}}
        requirements = [
            {{holds = "abs(c) <= 1.5 and not (0.2 <= b <= 0.3 and a > 0)"}},
            {{holds = "e + u <= 1", during = [0.125, 0.25]}},
            {{holds = "b <= 0.5 and c >= -0.7", by = 0.2}},
        ]
    """)


def chosen_pushes(plant, count):
    """Square waves, steady ones among them, and every fifth a schedule."""
    rng, d = np.random.default_rng(1), len(plant.disturbed)
    pushes = [
        SquareWave(rng.choice([-1, 1], d), rng.choice([1, 1.5, 2.3, np.inf], d))
        if index % 5
        else Schedule(np.array([0, 2, 5]), rng.uniform(-1, 1, (3, d)))
        for index in range(count)
    ]
    return np.array(pushes, object)


def agree(plant, make_kernel, dtype=torch.float64, device=CPU, steps=20, chosen=False, regions=1):
    """A count of starts that is no multiple of any vector width, each with its own gain."""
    zero = Law.zero(plant.interface.states, plant.interface.actions, regions)
    seeds, shape = np.arange(37), (3, len(zero.matrix), plant.interface.states + 1)
    pushes = chosen_pushes(plant, 37) if chosen else None
    starts = Starts(plant.starts(seeds), seeds, np.linspace(0.9, 1.1, 37), pushes)
    laws = law_for(plant, np.random.default_rng(0).normal(0, 0.5, shape))
    ours, reference = (
        Rollouts(plant, device, dtype, kernel=make(plant, dtype, True, regions)).once(
            laws, starts, steps
        )
        for make in (make_kernel, TorchKernel)
    )
    tolerance = 1e-9 if dtype == torch.float64 else 2e-3
    assert torch.equal(ours.length, reference.length) and torch.equal(ours.left, reference.left)
    assert torch.equal(ours.lasted, reference.lasted)
    torch.testing.assert_close(ours.cost, reference.cost, rtol=tolerance, atol=tolerance)
    finals = (outcome.final[~outcome.left] for outcome in (ours, reference))
    torch.testing.assert_close(*finals, rtol=tolerance, atol=tolerance)
    margins = (outcome.margins.clamp(-10, 10) for outcome in (ours, reference))
    torch.testing.assert_close(*margins, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", plant_names())
@pytest.mark.slow
def test_numba_agrees_with_torch_on_built_in_plants(name):
    agree(builtin_plant(name), CpuKernel)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_numba_agrees_with_torch_on_random_equations(seed):
    agree(random_plant(seed), CpuKernel, (torch.float64, torch.float32)[seed % 2])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_numba_agrees_with_torch_on_plants_with_requirements(seed):
    agree(watched_plant(seed), CpuKernel)


@pytest.mark.parametrize("plant", [random_plant(0), watched_plant(1)])
@pytest.mark.slow
def test_numba_agrees_with_torch_on_several_laws(plant):
    agree(plant, CpuKernel, regions=3)


@pytest.mark.parametrize("seed", range(4))
def test_rollouts_judge_requirements_as_episodes_do(seed):
    plant, seeds = watched_plant(seed), np.arange(200)
    law = law_for(plant, np.random.default_rng(0).normal(0, 0.5, (2, 5)))
    driver = Driver(lambda now: law.outputs(now.frames[:, 0]))
    episodes = run_episodes(environment_of(plant, CPU), driver, seeds, 8)
    rollouts = Rollouts(plant, CPU, torch.float64, TorchKernel(plant, torch.float64))
    outcome = rollouts.once(law[None], Starts(plant.starts(seeds), seeds, np.ones(200)), 8)
    assert 0.1 < episodes.failed.mean() < 0.9
    # Episodes also look between the substeps, so they may see a few failures more, or sooner.
    times = episodes.tally.broken_at + np.array(
        [0, 0, seed == 2, 0]
    )  # an action's step is the next
    lasted = outcome.lasted[0].numpy().clip(min=1) - np.ceil(times.min(1)).clip(1, 8)
    missed = episodes.failed.astype(int) - outcome.failed[0].numpy()
    assert lasted.min() == missed.min() == 0 and np.count_nonzero(lasted + missed) <= 3
    assert outcome.length[0].tolist() == episodes.lengths.tolist()
    safe = ~episodes.failed
    np.testing.assert_allclose(-outcome.cost[0, safe], episodes.returns[safe], 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", ["sin", "cos", "exp", "tanh", "atan", "sinh"])
@pytest.mark.slow
def test_series_are_as_good_as_the_number_type(function, dtype):
    plant = plant_of(linear_toml([[1]], [[0]], top=f'cost = "{function}(x0)"'))
    x = torch.linspace(-60, 60, 4001, dtype=dtype)
    cost = CpuKernel(plant, dtype)(
        law_for(plant, [[[0, 0]]]).map(x.new_tensor), x[:, None], torch.ones_like(x), None, 1
    )[0, 0]
    near = 16 * torch.finfo(dtype).eps  # π and log 2 are rounded, and are taken off many times
    expected = getattr(torch, function)(x.double()).to(dtype)
    torch.testing.assert_close(
        cost, expected, rtol=near, atol=0 if function in ("exp", "atan", "sinh") else near
    )


@pytest.mark.parametrize("chosen", [False, True])
def test_the_table_of_disturbances_holds_those_of_episodes(chosen):
    plant, seeds, times = random_plant(0), np.arange(2**31 - 20, 2**31), np.arange(50)
    pushes = chosen_pushes(plant, 20) if chosen else None
    noise = Noise(
        plant, Starts(plant.starts(seeds), seeds, 0 * seeds, pushes), 50, CPU, torch.float64
    )
    expected = plant.noise(seeds, times)
    if chosen:
        expected = np.stack([push(times) for push in pushes], 1) * plant.noise_bound
    np.testing.assert_array_equal(noise.table.mT, expected)


def test_reset_seeds_draw_splitmix64_worked_out_in_whole_numbers():
    def mix(z):
        z = (z + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert mix(0) == 0xE220A8397B1DCDAF  # its published first output
    for seed in (0, 7, 2**31 - 1, 2**63 - 1):
        bits = mix(mix(mix(seed) + 1) + mix(5 * 3 + 2)) >> 12
        assert uniform(np.array([seed]), 1, 5, 3)[0, 2] == (bits + 0.5) / 2**51 - 1


def test_kernels_give_the_returns_of_the_environment():
    plant, seeds = builtin_plant("lane_keeping"), np.arange(40)
    matrix = torch.tensor([[-0.002, 0, -0.02, 0, 0], [0, 0, -0.001, 0, 0]], dtype=torch.float64)
    driver = Driver(lambda now: now.frames[:, 0] @ matrix[:, :-1].T)
    episodes = run_episodes(PlantEnvironment(plant, CPU), driver, seeds, 300)
    outcome = Rollouts(plant, CPU, torch.float64).once(
        law_for(plant, matrix[None].numpy()), Starts(plant.starts(seeds), seeds, np.ones(40)), 300
    )
    assert 0 < episodes.terminated.mean() < 1
    assert outcome.length[0].tolist() == episodes.lengths.tolist()
    total = outcome.cost[0].numpy() + outcome.left[0].numpy() * plant.unsafe_cost(300)
    np.testing.assert_allclose(-total, episodes.returns, rtol=1e-10)


@pytest.mark.parametrize("dynamics", ["1e200 * x", "sqrt(x - 5)", "max(log(x - 5), 0)"])
def test_a_state_that_stops_being_finite_has_left(dynamics):
    plant = plant_of(
        f'[states.x]\ndynamics = "{dynamics}"\ninitial = [1, 2]\n[actions.u]\nlimits = [-1, 1]'
    )
    starts = Starts(np.ones((1, 1)), np.arange(1), np.ones(1))
    assert (
        Rollouts(plant, CPU, torch.float64).once(law_for(plant, [[[0, 0]]]), starts, 5).left.all()
    )


def test_names_never_reach_generated_code():
    text = linear_toml([[0.5]], [[1]], top='description = "import evil"').replace(
        "x0", '"evil\\n)"'
    )
    assert "evil" not in Path(CpuKernel(plant_of(text), torch.float32).module.__file__).read_text()


def test_other_devices_and_huge_plants_use_the_torch_step():
    huge = plant_of(linear_toml(np.ones((50, 50)), np.ones((50, 1))))
    assert isinstance(select_kernel(huge, CPU, torch.float32), TorchKernel)
    assert isinstance(
        select_kernel(builtin_plant("tape"), torch.device("meta"), torch.float32), TorchKernel
    )


USE_A_KERNEL = """
from tests.test_kernels import *
agree(builtin_plant("pendulum"), CpuKernel)
kernel = CpuKernel(builtin_plant("pendulum"), torch.float64, finals=True).module
print(sum(kernel.kernel.stats.cache_hits.values()), kernel.__file__)
"""


@pytest.mark.slow
def test_the_cache_survives_concurrent_runs_damage_and_a_read_only_home(tmp_path):
    (tmp_path / "home").touch()  # nothing can be made below a file, not even by root
    env = {k: v for k, v in os.environ.items() if k not in ("DISTILL_CACHE", "XDG_CACHE_HOME")}
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    racing = [subprocess.Popen([sys.executable, "-c", USE_A_KERNEL], env=env) for _ in range(2)]
    assert [process.wait() for process in racing] == [0, 0]
    hits, path = python(USE_A_KERNEL, env=env).split()
    assert hits == "1" and Path(path).is_relative_to(tmp_path)
    for compiled in Path(path).parent.glob("__pycache__/*.nbc"):
        content = compiled.read_bytes()  # still a whole pickle, of other machine code
        code = content.index(b"\x7fELF") + 64
        compiled.write_bytes(content[:code] + b"\xff" * 2000 + content[code + 2000 :])
    assert python(USE_A_KERNEL, env=env).split()[0] == "0"


def test_a_full_cache_disk_means_another_folder(monkeypatch, tmp_path):
    write_bytes = Path.write_bytes

    def unless_full(path, content):
        if "full" in path.parts:
            raise OSError("No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", unless_full)
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path / "full"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "roomy"))
    assert Path(load_module("answer = 42").__file__).is_relative_to(tmp_path / "roomy")


def test_a_long_run_holds_each_chosen_disturbance_as_its_replay_does():
    plant, steps = (
        plant_of(linear_toml([[1]], [[0]], initial=0, safe=40_001, disturbance=1)),
        70_000,
    )
    wave = SquareWave(np.ones(1), np.array([50_000.0]))
    starts, law = (
        Starts(np.zeros((1, 1)), np.zeros(1, int), np.ones(1), np.array([wave])),
        law_for(plant, [[0, 0]]),
    )
    assert Rollouts(plant, CPU, torch.float64).once(law[None], starts, steps).length == 40_002
    assert replay(plant, law, starts, steps, steps).step == 40_002
