"""Exported C against the law, against the bounds that its proof used, and on a Cortex-M0."""

import json
import re
import runpy
import subprocess
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import distill
from benchmarks.compiled import STRICT, Header, OnTheHost
from benchmarks.cortex_m0 import Firmware, OnCortexM0, missing_tools
from distill.core.spaces import Actions
from distill.exporting.c.syntax import array
from distill.laws.controller import law_of
from distill.verification.deployed import Deployment
from tests.deploying import KINDS, continuous_kinds, every_kind, exported, proved, random_controller
from tests.helpers import FIXTURES, controller_for, linear_toml, shared_fit, write

LEAST, MOST = -(2**31), 2**31 - 1
SANITISED = "-fsanitize=undefined,bounds-strict", "-fno-sanitize-recover=all"
PRECISIONS = "double", "float", "fixed"
needs_arm = pytest.mark.skipif(bool(missing_tools()), reason=missing_tools() or "")


def hostile_counts(header, count, seed=0):
    """Readings, memory and proposals: the ends of int32, those of the ranges, and any size."""
    rng, shape = np.random.default_rng(seed), (count, header.n + header.k + header.m)
    any_size = (rng.choice([-1, 1], shape) * 2 ** rng.uniform(0, 31, shape)).astype(int)
    ends = rng.choice([LEAST, LEAST + 1, MOST, 2**30, -(2**30), 2**30 + 1, 0, -1, 0xFFFF], shape)
    values = np.where(rng.random(shape) < rng.random((count, 1)), ends, any_size)
    return np.split(values, [header.n, header.n + header.k], axis=1)


def exactly(matrix, vectors):
    """Rows times vectors that are followed by a 1, with no rounding."""
    fractions = np.vectorize(Fraction, otypes=[object])
    return fractions(np.column_stack([vectors, np.ones(len(vectors))])) @ fractions(matrix).T


@every_kind
@pytest.mark.parametrize("seed", range(2))
def test_no_input_overflows_anything_and_both_products_agree(kind, seed):
    law, _ = random_controller(seed, **KINDS[kind])
    path = exported(law, "fixed")
    whole = OnTheHost(path, *SANITISED)
    halves = OnTheHost(path, *SANITISED, "-DPOLE_NO_LONG_MULTIPLY", compiler=["g++"])
    x, memory, proposed = hostile_counts(whole, 20_000)
    for given in ((x,), (x, memory), (x, memory, proposed)):
        found = whole(*given)
        np.testing.assert_equal(found, halves(*given))
        if not law.action.discrete:
            actions = found.actions * whole.u_scale
            assert ((law.action.low <= actions) & (actions <= law.action.high)).all()
    saturated = (np.abs(x) > whole.numbers("X_LIMIT")).any(1)
    assert (whole(x).status == saturated).all() and 0.1 < saturated.mean() < 0.99
    assert whole(x, memory, proposed).status[saturated].all()


def test_the_sanitiser_would_notice():
    path = exported(random_controller(0)[0], "fixed")
    path.write_text(path.read_text().replace("(pole_sum)a * b", "a * b"))
    compiled = OnTheHost(path, *SANITISED)
    with pytest.raises(AssertionError, match="signed integer overflow"):
        compiled(hostile_counts(compiled, 100)[0])


def test_the_integer_functions_hold_no_floating_point():
    law, _ = random_controller(0, **KINDS["everything"])
    text = exported(law, "fixed").read_text()
    code = re.sub(r"(?s)/\*.*?\*/|#define[^\n]*", "", text.replace("\\\n", ""))
    assert not re.search(r"float|double|\d\.\d|malloc", code)
    assert re.findall("#include (.*)", text) == ["<stdint.h>"]


@continuous_kinds
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_error_is_within_the_bound_that_a_proof_uses(kind, precision):
    """The oracle is the law in exact fractions, at readings that are not yet rounded."""
    used = 0
    for seed in range(3):
        controller, sizes = random_controller(seed, **KINDS[kind])
        arithmetic = Deployment(controller, None).check(precision)[1].arithmetic
        compiled = OnTheHost(exported(controller, precision), "-march=native", "-ffp-contract=fast")
        rng, n, m = np.random.default_rng(seed), compiled.n, compiled.m
        values = rng.normal(size=(200, len(sizes))) * sizes * 10 ** rng.uniform(-2, 0.5, (200, 1))
        values[:20, 0] *= 1e5  # which saturates an integer
        y, memory, proposed = np.split(values, [n, -m], axis=1)
        x = y
        if precision == "fixed":  # to either count next to it
            x = np.floor(y / compiled.x_scale + rng.random(y.shape)).clip(LEAST, MOST)
        memory = compiled.counts(memory, compiled.memory_scale).astype(compiled.dtype)
        proposed = compiled.counts(proposed, compiled.u_scale)
        seen = np.hstack([y, memory * compiled.memory_scale])

        def bounded(rounded, inputs):
            inputs = inputs.clip(-rounded.saturation, rounded.saturation)
            return exactly(rounded.exact, inputs), rounded.error_within(np.abs(inputs))

        own = compiled(x, memory)
        u, (outputs, errors) = own.actions * compiled.u_scale, bounded(arithmetic.maps[0], seen)
        shape = len(y), law_of(controller).regions, -1
        outputs, errors = outputs.reshape(shape), errors.reshape(shape)
        off = np.abs(
            outputs[..., -m:].clip(*arithmetic.limits) - exactly(np.eye(m, m + 1), u)[:, None]
        )
        share = (off / errors[..., -m:]).astype(float).max(2)
        may_lead = (outputs + errors)[..., 0] >= (outputs - errors)[..., 0].max(1, keepdims=True)
        share = np.where(may_lead, share, np.inf).min(1)
        assert share.max() <= 1
        used = max(used, share.max())

        if controller.memory:
            following, errors = bounded(arithmetic.maps[1], np.hstack([seen, u]))
            stored = arithmetic.maps[0].saturation[n:]
            held = exactly(np.eye(compiled.k, compiled.k + 1), own.memory * compiled.memory_scale)
            assert (np.abs(following.clip(-stored, stored) - held) <= errors).all()
        if controller.shield:
            guarded = compiled(x, memory, proposed)
            pairs = np.hstack([seen, guarded.actions * compiled.u_scale])
            tolerance = (
                np.abs(pairs) @ arithmetic.guard_error[:, :-1].T + arithmetic.guard_error[:, -1]
            )
            nearly_passes = (exactly(controller.shield.rows, pairs) >= -tolerance).all(1)
            by_the_law = (guarded.actions == own.actions).all(1)
            assert (nearly_passes | by_the_law).all()
            assert (guarded.status.astype(bool) & ~by_the_law).any()  # some are blends
    assert used > 0.02  # so the bound is not idle


@every_kind
def test_the_integers_give_the_librarys_actions(kind):
    law, sizes = random_controller(5, **KINDS[kind])
    compiled = OnTheHost(exported(law, "fixed"))
    values = np.random.default_rng(0).normal(size=(500, len(sizes))) * sizes
    y, _, proposed = np.split(values, [compiled.n, -compiled.m], axis=1)
    x = compiled.counts(y, compiled.x_scale)
    if law.action.discrete:
        assert (compiled(x).actions[:, 0] == law(x * compiled.x_scale)).all()
        return
    found, (u, memory) = compiled(x), law.step(x * compiled.x_scale)
    assert np.abs((found.actions * compiled.u_scale - u) / sizes[-compiled.m :]).max() < 1e-4
    if law.memory:
        off = found.memory * compiled.memory_scale - memory
        assert np.abs(off / sizes[compiled.n : -compiled.m]).max() < 1e-4
    if law.shield:
        found = compiled(x, None, compiled.counts(proposed, compiled.u_scale))
        applied = law.guard(y, proposed)[0] if law.memory else law.guard(y, proposed)
        off = (found.actions * compiled.u_scale - applied) / sizes[-compiled.m :]
        assert np.abs(off).max() < 1e-3 and (found.status == ~law.passes(y, proposed)).all()


@pytest.mark.parametrize("precision", ["float", "fixed"])
@pytest.mark.parametrize("kind", ["regions", "everything"])
def test_the_region_is_the_librarys(kind, precision):
    law, sizes = random_controller(0, **KINDS[kind])
    header = Header(exported(law, precision))
    y = np.random.default_rng(0).normal(size=(30, header.n)) * sizes[: header.n]
    x = header.counts(y, header.x_scale).astype(header.dtype)
    call = "pole_memory m; pole_reset(&m, x[i]); k = pole_region(&m, x[i]);"
    source = f"""#include <stdio.h>
        #include "{precision}/pole.h"
        static const pole_real x[30][POLE_STATES] = {array(x)};
        int main(void) {{ for (int i = 0, k; i < 30; ++i) {{
            {call if law.memory else "k = pole_region(x[i]);"} printf("%d ", k); }} }}"""
    subprocess.run(["gcc", *STRICT, *SANITISED, write("m.c", source), "-o", "m"], check=True)
    regions = law.region(np.hstack([y, law_of(law).first_memory(y)]) if law.memory else y)
    assert list(map(int, subprocess.check_output("./m").split())) == regions.tolist()
    assert len(set(regions)) > 1


class TestScales:
    def test_a_sensor_is_counted_in_its_resolution_and_the_safe_box_does_not_saturate(self):
        law = shared_fit("pendulum_rig", goal="safe", device="cpu")
        header = Header(exported(law, "fixed"))
        assert header.x_scale[0] == 0.00306796 and "safety: proved" in header.text
        assert header.numbers("X_LIMIT")[0] * 0.00306796 > 1

    @pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
    def test_units_and_bounds_that_stand_for_none_cost_no_accuracy(self, unit):
        text = linear_toml([[1.1]], [[1]], initial=unit, safe=1e12 * unit, limit=1e12 * unit)
        law = proved(controller_for(write("p.toml", text), [[-0.7, 0.01 * unit]]))
        compiled, y = OnTheHost(exported(law, "fixed")), np.linspace(-unit, unit, 99)[:, None]
        actions = compiled(compiled.counts(y, compiled.x_scale)).actions * compiled.u_scale
        np.testing.assert_allclose(actions, law(y), rtol=0, atol=1e-4 * unit)
        assert "safety: proved" in compiled.text

    def test_a_state_that_never_moves_still_has_the_range_of_its_safe_box(self):
        text = linear_toml([[1.1, 0], [0, 1.1]], np.eye(2), safe=3)
        text = text.replace("[states.x1]\ninitial = [-1.0, 1.0]", "[states.x1]\ninitial = [0, 0]")
        law = proved(controller_for(write("p.toml", text), [[-0.7, 0, 0], [0, -0.7, 0]]))
        compiled = OnTheHost(exported(law, "fixed"))
        found = compiled(compiled.counts(np.array([[0, 3.0]]), compiled.x_scale))
        assert found.actions * compiled.u_scale == pytest.approx(np.array([[0, -2.1]]), abs=1e-6)

    def test_the_header_states_its_ranges_and_its_error(self, cli):
        ran = cli(
            "export", FIXTURES / "controller_format3.json", "-o", "pole.h", "--precision", "fixed"
        )
        compiled, law = OnTheHost("pole.h"), distill.load(FIXTURES / "controller_format3.json")
        for text in (ran.err.lower(), compiled.text):
            reach = float(re.search(r'saturation: "error" at (\S+)', text)[1])
            error = float(re.search(r'rounding: "volts" within ([\d.e-]*\d)', text)[1])
        assert reach == compiled.numbers("X_LIMIT") * compiled.x_scale
        y = np.linspace(-0.5, 0.5, 999)[:, None]
        found = compiled(compiled.counts(y, compiled.x_scale), np.zeros((999, 2)))
        off = np.abs(found.actions * compiled.u_scale - law.step(y, np.zeros((999, 2)))[0])
        assert error / 20 < off.max() <= error

    def test_with_no_plant_the_ranges_are_those_of_its_data(self):
        """The terms nearly cancel, so the law alone would not tell."""
        rng = np.random.default_rng(0)
        pressures = 101_325 + 50 * rng.normal(size=(400, 2))
        log = np.column_stack([pressures, pressures @ [0.5, -0.5]])
        np.savetxt("log.csv", log, delimiter=",", header="inlet,outlet,u", comments="")
        distill.fit(data="log.csv", output="c.json")
        compiled = OnTheHost(exported("c.json", "fixed"))
        found = compiled(compiled.counts(pressures, compiled.x_scale))
        assert not found.status.any()
        np.testing.assert_allclose(found.actions * compiled.u_scale, log[:, 2:], atol=0.01)

    @pytest.mark.parametrize("unit", [1e-8, 1e8])
    def test_with_no_data_either_they_follow_the_readings_units(self, unit):
        law, sizes = random_controller(1, discrete=True)
        law = replace(law, weights=law.weights / unit)
        compiled = OnTheHost(exported(law, "fixed"))
        y = np.random.default_rng(0).normal(size=(300, compiled.n)) * sizes[:-3] * unit
        found = compiled(compiled.counts(y, compiled.x_scale))
        assert not found.status.any() and (found.actions[:, 0] == law(y)).all()

    def test_a_law_of_zeros_and_one_with_no_limits_are_exported(self):
        law, _ = random_controller(1)
        free = replace(law, action=Actions.unbounded(law.action.size))
        for each in (free, replace(law, weights=0 * law.weights, bias=0 * law.bias)):
            compiled = OnTheHost(exported(each, "fixed"), *SANITISED)
            x = hostile_counts(compiled, 500)[0]
            within = x.clip(-compiled.numbers("X_LIMIT"), compiled.numbers("X_LIMIT"))
            off = compiled(x).actions * compiled.u_scale - each(within * compiled.x_scale)
            assert (np.abs(off) <= 8 * compiled.u_scale).all()

    @pytest.mark.parametrize("limits", [[-np.inf, np.inf], [100, np.inf], [-1e300, 1e300]])
    @pytest.mark.filterwarnings("error")
    def test_only_its_own_limits_clip_an_action(self, limits):
        law = controller_for(write("p.toml", linear_toml([[1]], [[1]], limit=np.inf)), [[-0.9, 0]])
        law = replace(law, action=Actions.box(*limits))
        compiled = OnTheHost(exported(law, "fixed", self_test="test.c"))
        x = compiled.numbers("X_LIMIT") * np.array([[-1], [0.99]])
        actions = compiled(x).actions * compiled.u_scale
        np.testing.assert_allclose(actions, law(x * compiled.x_scale), rtol=1e-6)


@needs_arm
@every_kind
def test_a_cortex_m0_gives_the_same_bits_and_links_nothing(kind):
    law, _ = random_controller(3, **KINDS[kind])
    path = exported(law, "fixed")
    host, (x, memory, proposed) = OnTheHost(path), hostile_counts(Header(path), 60)
    x[::2] >>= 8  # so that not all are saturated
    for level in ("-Os", "-O2"):
        board = OnCortexM0(path, libraries=["-lgcc"], level=level)
        assert not [name for name in board.firmware.symbols if "aeabi" in name]
        for given in ((x,), (x, memory, proposed)):
            np.testing.assert_equal(board(*given), host(*given))


@needs_arm
def test_a_float_header_does_link_floating_point_routines():
    board = OnCortexM0(exported(random_controller(3)[0], "float"), libraries=["-lgcc"])
    assert "__aeabi_fmul" in board.firmware.symbols


class TestSelfTest:
    @staticmethod
    def status(folder, *flags, compiler=("gcc", "-std=c99")):
        command = *compiler, "-O2", *STRICT, *flags, "test.c", "-o", "test"
        subprocess.run(command, cwd=folder, check=True)
        return subprocess.run(Path(folder, "test")).returncode

    @every_kind
    @pytest.mark.parametrize("precision", PRECISIONS)
    def test_it_passes_and_notices_a_wrong_coefficient(self, kind, precision):
        law, _ = random_controller(4, **KINDS[kind])
        path = exported(law, precision, self_test=f"{precision}/test.c")
        flags = "-march=native", "-ffp-contract=fast", "-DPOLE_SAFE_ACTION={1}"
        assert self.status(precision, *flags) == 0
        text = path.read_text()
        text = re.sub(
            r"(pole_W\[[^=]*=[\s{]*)(-?)", lambda m: m[1] + "-" * (not m[2]), text, count=1
        )
        if law.action.discrete:  # a choice hides most of its scores, so this takes a larger fault
            text = text.replace("sum += pole_product", "sum -= pole_product")
        path.write_text(text)
        assert self.status(precision, compiler=["g++", "-xc++"]) > 0

    def test_it_notices_a_build_that_lets_a_nan_through(self):
        """As one with -ffinite-math-only may."""
        path = exported(random_controller(4)[0], "float", self_test="float/test.c")
        path.write_text(path.read_text().replace("POLE_LARGEST)) return 0", "POLE_LARGEST)) break"))
        assert self.status("float") == 16

    @needs_arm
    @pytest.mark.parametrize("precision", PRECISIONS)
    def test_it_passes_on_a_cortex_m0(self, precision):
        exported(random_controller(4, **KINDS["everything"])[0], precision, self_test="test.c")
        source, flags = Path("test.c").read_text(), ["-DPOLE_NO_MAIN", f"-I{precision}"]
        board = Firmware(source, ".", ["pole_self_test"], flags, ["-lgcc"])
        assert board.call("pole_self_test")[0] == 0 and board.instructions > 10_000

    def test_misuse_is_named_and_writes_nothing(self, refused):
        law = FIXTURES / "controller_format3.json"
        refused("export", law, "--self-test", "t.c", naming="-o NAME.h")
        refused("export", law, "--precision", "fixed", naming="-o NAME.h")
        refused("export", law, "-o", "c.py", "--precision", "fixed", naming="C header")
        refused("export", law, "-o", "c.py", "--self-test", "t.c", naming="-o NAME.h")
        refused("export", law, "-o", "c.h", "--self-test", "c.h", naming=".c file")
        refused("export", law, "-o", 'a"b.h', "--self-test", "t.c", naming="cannot include")
        refused("export", law, "-o", "c.h", "--self-test", "no/t.c", naming="does not exist")
        assert not list(Path().iterdir())

    def test_it_replaces_only_a_self_test(self, cli, refused):
        export = "export", FIXTURES / "controller_format3.json", "-o", "c.h", "--self-test"
        for _ in range(2):
            cli(*export, "t.c")
        refused(*export, write("main.c", "int main(void);"), naming="not a self-test")
        assert Path("main.c").read_text() == "int main(void);"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["double_integrator", "pendulum_encoder"])
def test_a_rigs_compiled_integers_pass_its_judge_and_are_proved(name, data, monkeypatch):
    """`make bench ONLY=microcontroller` does all eight."""
    monkeypatch.syspath_prepend(data.parent)
    plant, judge = data / f"rigs/{name}.toml", runpy.run_path(str(data.parent / "judge_rigs.py"))
    law = shared_fit(str(plant), plant.with_suffix(".onnx"), goal="safe", margin=0, device="cpu")
    compiled = OnTheHost(exported(law, "fixed"))
    assert "safety: proved" in compiled.text and "arithmetic: int32" in compiled.text
    score = judge["judge"](plant, compiled.in_closed_loop(), 0)
    assert score["met"], json.dumps(score)
