"""Plants, teachers and oracles that several test files use."""

import hashlib
import itertools
import json
import os
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from scipy.linalg import solve_discrete_are

import distill
from distill.laws.controller import controller_of
from distill.laws.law import Law
from distill.loops.open_loop import OpenLoop
from distill.plants.file import parse_plant
from distill.task.sources import env_record, resolve_env

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
FIXTURES = ROOT / "tests" / "fixtures"
QUICK = ("--episodes", 32, "--eval-episodes", 16)
THIRD_PARTY = [
    *("biology", "cartpole", "cooling", "dcmotor", "lane_keeping", "magnetic_pointer"),
    *("oscillator", "pendulum", "quadcopter", "satellite", "self_driving", "suspension", "tape"),
]
VRL = [*THIRD_PARTY, "car_platoon_4", "car_platoon_8"]
ARCH = [
    *("acc", "airplane", "balancing", "docking", "double_pendulum_more", "nav", "quadrotor"),
    *("single_pendulum", "tora", "unicycle"),
]


def linear_toml(A, B, initial=1.0, safe=None, limit=100.0, disturbance=0.0, top="horizon = 50"):
    """A discrete-time plant with the default quadratic cost."""
    A, B = np.array(A, float), np.array(B, float)
    lines = [top, f"A = {A.tolist()}", f"B = {B.tolist()}"]
    for i in range(len(A)):
        lines += [
            f"[states.x{i}]",
            f"initial = [{-initial}, {initial}]",
            f"disturbance = {disturbance}",
        ]
        lines += [f"safe = [{-safe}, {safe}]"] if safe else []
    lines += [f"[actions.u{j}]\nlimits = [{-limit}, {limit}]" for j in range(B.shape[1])]
    return "\n".join(lines) + "\n"


def plant_of(text):
    return parse_plant(text, "test", "test.toml")


def write(name, text):
    Path(name).write_text(text, "utf-8")
    return name


def law_for(plant, matrix):
    return Law.of(np.array(matrix, float), plant.interface.actions)


def controller_for(env, matrix):
    plant = resolve_env(env) if isinstance(env, str) else env
    return controller_of(law_for(plant, matrix), plant.interface, env=env_record(plant))


def shared_fit(env, teacher=None, **options):
    """A fit that several tests read. Whichever test process comes first makes it for all."""
    asked = env, teacher and Path(teacher).read_bytes(), sorted(options.items())
    path = Path(os.environ["SHARED_FITS"], hashlib.sha256(repr(asked).encode()).hexdigest())
    if not path.exists():
        distill.fit(env, teacher, **options).save(path)
    return distill.load(path)


def lqr(A, B):
    """The gain K of u = -K x, for unit weights."""
    A, B = np.array(A, float), np.array(B, float)
    P = solve_discrete_are(A, B, np.eye(len(A)), np.eye(B.shape[1]))
    return np.linalg.solve(np.eye(B.shape[1]) + B.T @ P @ B, B.T @ P @ A)


def mlp(*sizes, activation=torch.nn.ReLU, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        pairs = [(torch.nn.Linear(i, o), activation()) for i, o in itertools.pairwise(sizes)]
    return torch.nn.Sequential(*[layer for pair in pairs for layer in pair][:-1]).requires_grad_(
        False
    )


def observations(width, count=50):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1))


def python(code, **options):
    """Run code in a new interpreter, and return what it printed."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def arch_judge(data, name):
    """The names in ../shared/judge_requirements.py, and that network's output offset."""
    offset = json.loads((data / "arch/index.json").read_text())[name]["offset"]
    return runpy.run_path(str(data.parent / "judge_requirements.py")), offset


def workers_of(process):
    found = []
    for child in process.children():
        with suppress(psutil.Error):
            found += [child] * ("workers.worker" in " ".join(child.cmdline()))
    return found


def scheduled_for(env, blocks):
    """`blocks` hold, for each region, its gate's row and then its law's rows."""
    plant = resolve_env(env) if isinstance(env, str) else env
    law = Law.of_blocks(np.array(blocks, float), plant.interface.actions)
    return controller_of(law, plant.interface, env=env_record(plant))


def by_regions(blocks, x):
    """The region and its outputs for one observation, in plain Python."""
    rows = [
        [sum(k * v for k, v in zip(row, [*x, 1], strict=True)) for row in own] for own in blocks
    ]
    region = max(range(len(rows)), key=lambda k: rows[k][0])
    return region, rows[region][1:]


def without_returns(evaluated):
    """`evaluate`'s JSON as `fit` gives it, which leaves out each episode's return."""
    for who in ("teacher", "student"):
        del evaluated[who]["returns"]
    return evaluated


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


def noise_of(plant, seeds, steps):
    """The disturbance of the states that each reset seed meets, as a stepping takes it."""
    return OpenLoop(plant).drawn(seeds, steps)[..., : len(plant.disturbed)] * plant.noise_bound
