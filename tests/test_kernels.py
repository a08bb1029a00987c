import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from distill.core.bundled import plant_names
from distill.core.seeds import uniform
from distill.laws.law import Law
from distill.laws.memory import Memory
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.loops.scenarios import Draws, Scenario, Scenarios
from distill.plants.courses import Course
from distill.plants.file import builtin_plant
from distill.sim.environment import PlantEnvironment
from distill.sim.episodes import Driver, run_episodes
from distill.sim.kernels.cache import load_module
from distill.sim.kernels.cpu import CpuKernel, lanes_for
from distill.sim.kernels.reference import TorchKernel
from distill.sim.kernels.rollouts import Rollouts, select_kernel
from distill.sim.kernels.signals import Signals
from distill.sim.runs import simulate
from distill.verification.replay import refute
from tests.helpers import (
    FIXTURES,
    ROOT,
    law_for,
    linear_toml,
    noise_of,
    plant_of,
    python,
    random_expression,
)

CPU = torch.device("cpu")
PURPOSES = ("cost", "margins")
RIG = plant_of((FIXTURES / "plant_format3_rig.toml").read_text())


def random_plant(seed):
    rng = np.random.default_rng(seed)
    text = f'dt = 0.05\nstepping = "euler"\ncost = "{random_expression(rng, 2)}"\n'
    for name, safe, noise in zip(
        "abc", ("-1.2, 1.2", "-inf, 1.1", "-1.5, 2"), (0, 0.3, 0.1), strict=True
    ):
        text += f'[states.{name}]\ndynamics = "{random_expression(rng, 3)}"\ninitial = [-1, 1]\n'
        text += f"safe = [{safe}]\ndisturbance = {noise}\n"
    return plant_of(text + "[actions.u]\nlimits = [-0.3, 0.5]\n[actions.v]\nlimits = [-inf, inf]\n")


def watched_plant(seed):
    """With every key. Odd seeds have linear equations, and seed 2 takes Euler steps."""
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


def loop_of(plant, regions=1, gain_tolerance=0.0):
    zero = Law.zero(plant.interface.states, plant.interface.actions, regions)
    return ClosedLoop(plant, zero, gain_tolerance)


def draws_for(loop, count):
    """The starts of the first reset seeds, each with its own value of every constant."""
    seeds = np.arange(count)
    return Draws(loop.starts(seeds), seeds)


def scenarios_for(loop, count):
    """Relays, steady signals among them, and every fifth a course."""
    rng, d, index = np.random.default_rng(1), len(loop.signals), np.arange(count)
    courses = [
        Course(np.array([0, 2, 5]), rng.uniform(-1, 1, (3, d))) if d and not row % 5 else None
        for row in index
    ]
    switches = rng.normal(size=(count, loop.size + 1)) * (index % 3 > 0)[:, None]
    amplitudes = rng.choice([-1.0, 1.0], (count, d)) * (index % 5 > 0)[:, None]
    return Scenarios(draws_for(loop, count).starts, switches, amplitudes, np.array(courses, object))


def agree(
    plant,
    make_kernel,
    dtype=torch.float64,
    device=CPU,
    steps=20,
    regions=1,
    purposes=PURPOSES,
    count=37,
    memory=0,
):
    """A count of starts that is no multiple of any vector width, each with its own gain."""
    loop, tolerance = loop_of(plant, regions, 0.1), 1e-9 if dtype == torch.float64 else 2e-3
    if memory:
        n, actions = plant.interface.states, plant.interface.actions
        update, start = np.zeros((memory, n + memory + actions.size + 1)), np.zeros((memory, n + 1))
        zero = Law.zero(n + memory, actions, regions)
        loop = loop.under(zero.with_memory(Memory(("m",) * memory, update, start)))
    laws = loop.law.map(lambda zeros: np.random.default_rng(0).normal(0, 0.5, (2, len(zeros))))
    for purpose in purposes:
        starts = (draws_for if purpose == "cost" else scenarios_for)(loop, count)
        kernels = (make(loop, dtype, purpose) for make in (make_kernel, TorchKernel))
        ours, reference = outcomes = [
            Rollouts(loop, device, dtype, purpose, kernel).once(laws, starts, steps)
            for kernel in kernels
        ]
        assert torch.equal(ours.length, reference.length) and torch.equal(ours.left, reference.left)
        assert torch.equal(ours.lasted, reference.lasted)
        figures = (
            (each.cost, each.final[~each.left], each.margins.clamp(-1e6, 1e6)) for each in outcomes
        )
        torch.testing.assert_close(*figures, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", plant_names())
@pytest.mark.slow
def test_numba_agrees_with_torch_on_built_in_plants(name):
    agree(builtin_plant(name), CpuKernel)


def test_numba_agrees_with_torch_on_a_rig():
    agree(RIG, CpuKernel, regions=2)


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
    episodes, loop = run_episodes(PlantEnvironment(plant), driver, seeds, 8), loop_of(plant)
    rollouts = Rollouts(loop, CPU, torch.float64, "cost", TorchKernel(loop, torch.float64, "cost"))
    outcome = rollouts.once(law[None], draws_for(loop, 200), 8)
    assert 0.1 < episodes.failed.mean() < 0.9
    # Episodes also look between the substeps, so they may see a few failures more, or sooner.
    late = np.array([0, 0, seed == 2, 0])  # an action's step is the next
    times = episodes.monitor.broken_at + late
    lasted = outcome.lasted[0].numpy().clip(min=1) - np.ceil(times.min(1)).clip(1, 8)
    missed = episodes.failed.astype(int) - outcome.failed[0].numpy()
    assert lasted.min() == missed.min() == 0 and np.count_nonzero(lasted + missed) <= 3
    assert outcome.length[0].tolist() == episodes.lengths.tolist()
    safe = ~episodes.failed
    np.testing.assert_allclose(-outcome.cost[0, safe], episodes.returns[safe], 1e-4, 1e-4)


@pytest.mark.parametrize("plant", [random_plant(0), watched_plant(1)])
def test_rollouts_meet_gains_relays_and_courses_as_the_accurate_simulation_does(plant):
    matrix = np.random.default_rng(0).normal(0, 0.5, loop_of(plant).law.matrix.shape)
    loop = ClosedLoop(plant, law_for(plant, matrix), 0.1)
    scenarios, kernel = scenarios_for(loop, 40), TorchKernel(loop, torch.float64, "margins")
    rollouts = Rollouts(loop, CPU, torch.float64, "margins", kernel)
    *_, (run, _) = simulate(loop, scenarios, 8)
    final = rollouts.once(loop.law[None], scenarios, 8).final[0]
    np.testing.assert_allclose(final, run.state, rtol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_series_are_as_good_as_the_number_type(dtype):
    functions = ["sin", "cos", "exp", "tanh", "atan", "sinh"]
    states = (f'states.x_{f} = {{dynamics = "{f}(x_{f})", initial = [0, 1]}}' for f in functions)
    loop = loop_of(plant_of("\n".join([*states, "actions.u.limits = [-1, 1]"])))
    x = torch.linspace(-60, 60, 4001, dtype=dtype).double()
    starts = Scenarios.steady(x.numpy()[:, None].repeat(len(functions), 1), np.zeros((len(x), 0)))
    rollouts = Rollouts(loop, CPU, dtype, "margins", CpuKernel(loop, dtype, "margins"))
    near = 16 * torch.finfo(dtype).eps  # π and log 2 are rounded, and are taken off many times
    for f, ours in zip(functions, rollouts.once(loop.law[None], starts, 1).final[0].T, strict=True):
        absolute = 0 if f in ("exp", "atan", "sinh") else near
        expected = getattr(torch, f)(x).to(dtype)
        torch.testing.assert_close(ours, expected, rtol=near, atol=absolute, msg=f)


def test_the_table_of_drawn_signals_holds_the_disturbances_of_episodes():
    plant, seeds = random_plant(0), np.arange(2**31 - 20, 2**31)
    table = Signals(Draws(OpenLoop(plant).starts(seeds), seeds), 2, 50, CPU, torch.float64).table.mT
    expected = noise_of(plant, seeds, np.arange(50))
    np.testing.assert_array_equal(table.numpy() * plant.noise_bound, expected)


def test_the_table_of_chosen_signals_holds_each_course():
    scenarios, times = scenarios_for(loop_of(random_plant(0)), 20), np.arange(50)
    expected = [course(times) if course else np.zeros((50, 2)) for course in scenarios.courses]
    table = Signals(scenarios, 2, 50, CPU, torch.float64).table.mT
    np.testing.assert_array_equal(table, np.stack(expected, 1))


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
    episodes, loop = run_episodes(PlantEnvironment(plant), driver, seeds, 300), loop_of(plant)
    laws = law_for(plant, matrix[None].numpy())
    outcome = Rollouts(loop, CPU, torch.float64, "cost").once(laws, draws_for(loop, 40), 300)
    assert 0 < episodes.terminated.mean() < 1
    assert outcome.length[0].tolist() == episodes.lengths.tolist()
    total = outcome.cost[0].numpy() + outcome.left[0].numpy() * plant.unsafe_cost(300)
    np.testing.assert_allclose(-total, episodes.returns, rtol=1e-10)


@pytest.mark.parametrize("dynamics", ["1e200 * x", "sqrt(x - 5)", "max(log(x - 5), 0)"])
def test_a_state_that_stops_being_finite_has_left(dynamics):
    plant = plant_of(
        f'[states.x]\ndynamics = "{dynamics}"\ninitial = [1, 2]\n[actions.u]\nlimits = [-1, 1]'
    )
    loop = loop_of(plant)
    for purpose, starts in zip(PURPOSES, (draws_for(loop, 1), scenarios_for(loop, 1)), strict=True):
        assert (
            Rollouts(loop, CPU, torch.float64, purpose).once(loop.law[None], starts, 5).left.all()
        )


def test_names_never_reach_generated_code():
    text = linear_toml([[0.5]], [[1]], top='description = "import evil"').replace(
        "x0", '"evil\\n)"'
    )
    for purpose in PURPOSES:
        kernel = CpuKernel(loop_of(plant_of(text)), torch.float32, purpose)
        assert "evil" not in Path(kernel.module.__file__).read_text()


def test_other_devices_and_huge_plants_use_the_torch_step():
    huge = plant_of(linear_toml(np.ones((50, 50)), np.ones((50, 1))))
    for plant, device in (huge, CPU), (builtin_plant("tape"), torch.device("meta")):
        assert isinstance(select_kernel(loop_of(plant), device, torch.float32, "cost"), TorchKernel)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "register"), [("+sse2", 16), ("+sse2,+avx2", 32)])
def test_a_narrower_processor_gets_narrower_kernels_that_agree_too(features, register, monkeypatch):
    monkeypatch.setattr("numba.core.config.CPU_FEATURES", features)
    small, large = map(builtin_plant, ("pendulum", "oscillator"))
    assert lanes_for(loop_of(small), torch.float32) == 2 * register // 4
    assert lanes_for(loop_of(large), torch.float64) == register // 8
    agree(small, CpuKernel, purposes=["margins"])


# The import of torch would take most of a process's time, and only generating the source needs it.
GENERATE = """
from tests.test_kernels import *
agree(builtin_plant("pendulum"), CpuKernel, purposes=["cost"])
module = pendulum_module()
"""
LOAD = """
import numpy as np
from distill.sim.kernels.cache import compile_checked, load_module
module = load_module(open("source.py").read())
compile_checked(module, *np.zeros((4, 1)), 0, 0, 0, 0, 0)
"""
REPORT = "print(sum(module.kernel.stats.cache_hits.values()), module.__file__)"


def pendulum_module():
    return CpuKernel(loop_of(builtin_plant("pendulum"), 1, 0.1), torch.float64, "cost").module


@pytest.mark.slow
def test_the_cache_survives_concurrent_runs_damage_and_a_read_only_home(tmp_path):
    (tmp_path / "home").touch()  # nothing can be made below a file, not even by root
    env = {k: v for k, v in os.environ.items() if k not in ("DISTILL_CACHE", "XDG_CACHE_HOME")}
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    shutil.copy(pendulum_module().__file__, "source.py")
    racing = [subprocess.Popen([sys.executable, "-c", LOAD], env=env) for _ in range(2)]
    assert [process.wait() for process in racing] == [0, 0]
    hits, path = python(GENERATE + REPORT, env=env).split()
    assert hits == "1" and Path(path).is_relative_to(tmp_path)
    for compiled in Path(path).parent.glob("__pycache__/*.nbc"):
        content = compiled.read_bytes()  # still a whole pickle, of other machine code
        code = content.index(b"\x7fELF") + 64
        compiled.write_bytes(content[:code] + b"\xff" * 2000 + content[code + 2000 :])
    assert python(LOAD + REPORT, env=env).split()[0] == "0"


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
    """The course turns at step 1,002, and a run of 70,000 steps holds each value for four."""
    plant = plant_of(linear_toml([[1]], [[0]], initial=0, safe=101, disturbance=1))
    course = Course(np.array([0, 1002]), np.array([[0.0], [1.0]]))
    loop, scenarios = loop_of(plant), Scenarios.of([Scenario(np.zeros(1), course)])
    outcome = Rollouts(loop, CPU, torch.float64, "margins").once(loop.law[None], scenarios, 70_000)
    assert outcome.lasted == refute(loop, scenarios, 70_000).violation.step == 1004 + 102
