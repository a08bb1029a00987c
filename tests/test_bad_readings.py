"""A reading that is not finite gives the safe action and a status, and leaves the memory alone."""

import runpy
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import distill
from benchmarks.compiled import STRICT, OnTheHost
from distill.core.spaces import Actions
from tests.deploying import KINDS, every_kind, exported, random_controller
from tests.helpers import write

BAD = np.nan, np.inf, -np.inf
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def case(kind):
    """A law whose first action cannot be zero, and which gives its first reading no weight; its
    safe action; and readings, of which all but the last have a fault."""
    law, sizes = random_controller(2, **KINDS[kind])
    law.weights[..., 0], n = 0, len(law.state_names)
    safe = law.action.start
    if not law.action.discrete:
        low = np.append(law.action.high[0] / 4, law.action.low[1:])
        low = low.astype(np.float32).astype(float)
        law, safe = replace(law, action=Actions.box(low, law.action.high)), low.clip(min=0)
    readings = np.tile(0.1 * sizes[:n], (3 * n + 1, 1))
    readings[np.arange(3 * n), np.arange(3 * n) // 3] = BAD * n
    return law, safe, readings


@every_kind
@pytest.mark.parametrize("precision", ["float", "double"])
def test_c(kind, precision):
    law, safe, x = case(kind)
    compiled = OnTheHost(exported(law, precision))
    memory = np.full((len(x), compiled.k), 0.125)
    for proposed in [None] + [np.zeros((len(x), compiled.m))] * bool(law.shield):
        status, actions, following = compiled(x, memory, proposed)
        assert status[:-1].all() and (proposed is not None or not status[-1])
        assert (actions[:-1, : np.size(safe)] == safe).all()
        assert (following[:-1] == 0.125).all() and (following[-1] != 0.125).all()


def python_of(law, exported):
    if not exported:
        return SimpleNamespace(step=law.step, guard=law.guard)
    distill.export(law, "law.py")
    module = runpy.run_path("law.py")

    def step(y, memory, return_status):
        u, status = module["act"](y, return_status=return_status)
        return u, memory, status

    return SimpleNamespace(step=module.get("step", step), guard=module.get("guard"))


@every_kind
@pytest.mark.parametrize("exported", [False, True], ids=["library", "module"])
def test_python(kind, exported):
    law, safe, y = case(kind)
    memory = np.full((len(y), len(law.memory.names) if law.memory else 0), 0.125)
    functions, proposed = python_of(law, exported), np.zeros((len(y), law.action.size))
    results = [functions.step(y, memory, return_status=True)]
    if law.shield:
        results.append(
            functions.guard(y, proposed, *[memory] * bool(law.memory), return_status=True)
        )
    for actions, *following, status in results:
        assert status.tolist() == [True] * (len(y) - 1) + [False] and (actions[:-1] == safe).all()
        for kept in following:
            assert (kept[:-1] == 0.125).all() and (kept[-1] != 0.125).all()
    if not law.memory:
        assert (law(y)[:-1] == safe).all() and (law(torch.tensor(y)).numpy()[:-1] == safe).all()


@pytest.mark.parametrize("exported", [False, True], ids=["library", "module"])
def test_in_python_the_memory_starts_from_the_first_good_reading(exported):
    law, _, y = case("memory")
    step, fresh = python_of(law, exported).step, law.step(y[-1])
    assert step(y[0], None)[1] is None
    actions, memory = step(np.array([y[-1], y[-1]]), step(y[-2:], None)[1])
    np.testing.assert_allclose(np.append(actions[0], memory[0]), np.append(*fresh))
    np.testing.assert_allclose(
        np.append(actions[1], memory[1]), np.append(*law.step(y[-1], fresh[1]))
    )


def run_c(body, top=""):
    source = f'#include <math.h>\n{top}\n#include "double/pole.h"\nint main(void) {{ {body} }}\n'
    subprocess.run(["gcc", "-std=c99", "-O2", *STRICT, write("m.c", source), "-o", "m"], check=True)
    return subprocess.run("./m").returncode


def test_in_c_too_even_if_no_status_is_looked_at():
    exported(case("memory")[0], "double")
    body = """
        pole_real bad[POLE_STATES] = {NAN}, good[POLE_STATES] = {0.01};
        pole_real u[POLE_ACTIONS], fresh[POLE_ACTIONS];
        pole_memory m, other;
        pole_reset(&m, bad); pole_step(&m, bad, u); pole_step(&m, good, u);
        pole_reset(&other, good); pole_step(&other, good, fresh);
        return u[0] != fresh[0] || m.value[0] != other.value[0] || pole_reset(&m, bad) != 1;"""
    assert run_c(body) == 0


def test_the_safe_action_can_be_chosen_within_the_limits():
    law = case("plain")[0]
    exported(replace(law, action=Actions.box(*np.outer([-9, 9], 1 + 0 * law.bias))), "double")
    body = "pole_real x[POLE_STATES] = {NAN}, u[POLE_ACTIONS]; pole_act(x, u); return (int)u[0];"
    assert [run_c(body, top=f"#define POLE_SAFE_ACTION {{{u}}}") for u in (7, 99)] == [7, 9]


def test_a_finite_reading_that_overflows_a_sum_is_a_fault_too():
    law, safe, y = case("plain")
    law.weights[0, :2], y = [4, -4], np.full((1, y.shape[1]), 1e308)
    status, actions, _ = OnTheHost(exported(law, "double"))(y)
    assert status.all() and (actions == safe).all()
    for functions in (python_of(law, False), python_of(law, True)):
        actions, _, status = functions.step(y, None, return_status=True)
        assert status.all() and (actions == safe).all()


@pytest.mark.parametrize("kind", ["regions", "discrete regions"])
def test_so_is_a_gates_score_that_overflows(kind):
    law, safe, y = case(kind)
    law.gate[:, 0], y = 1e300, y[-1:] + 1e10 * np.eye(y.shape[1])[0]
    assert (OnTheHost(exported(law, "double"))(y).actions[:, : np.size(safe)] == safe).all()
    for functions in (python_of(law, False), python_of(law, True)):
        actions, _, status = functions.step(y, None, return_status=True)
        assert status.all() and (actions == safe).all()
