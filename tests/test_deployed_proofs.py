"""A claim on exported code is about that code: it is proved with its rounding, or not written."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import distill
from benchmarks.compiled import OnTheHost
from distill import DistillError, DistillWarning
from distill.laws.arithmetic import Arithmetic, RoundedMap
from distill.laws.memory import Memory
from distill.laws.shield import Shield
from distill.verification.verdicts import Proved
from distill.verification.verify import verify_shield
from tests.deploying import exported, proved
from tests.helpers import controller_for, linear_toml, plant_of, write
from tests.proving import loop_of, requiring, try_proof

# A float cannot tell 101325 from anything within 0.004 of it.
PRESSURE = """
dt = 0.01
[states.p]
dynamics = "valve"
initial = [101320, 101330]
safe = [90000, 110000]
[actions.valve]
limits = [-500, 500]
[[requirements]]
holds = "abs(p - 101325) <= 0.002"
during = [1, 2]
"""


def pressure(text=PRESSURE):
    return proved(controller_for(write("p.toml", text), [[-32, 3242400]]))


def settled_error(compiled):
    p, act = np.linspace(101320, 101330, 2001)[:, None], compiled.in_closed_loop()
    for step in range(150):
        p = p + 0.01 * act(step, p, p)
    return np.abs(p - 101325).max()


class TestPressure:
    def test_as_floats_it_really_fails(self):
        with pytest.warns(DistillWarning, match="not in float32"):
            path = exported(replace(pressure(), safety="unchecked"), "float")
        assert "safety: unchecked" in path.read_text() and settled_error(OnTheHost(path)) > 0.002

    @pytest.mark.parametrize("output", [["c.h", "--precision", "float"], ["c.onnx"]])
    def test_so_it_is_refused_with_the_cause_and_what_would_do(self, output, refused):
        pressure().save("c.json")
        naming = "not in float32", "moves valve by up to", "abs(p - 101325) <= 0.002"
        line = refused(
            "export", "c.json", "-o", write(output[0], "old"), *output[1:], naming=naming
        )
        assert "--precision double or --precision fixed" in line
        assert Path(output[0]).read_text() == "old"

    @pytest.mark.parametrize("precision", ["double", "fixed"])
    def test_those_are_proved_and_do_hold(self, precision):
        compiled = OnTheHost(exported(pressure(), precision))
        assert "safety: proved" in compiled.text and settled_error(compiled) <= 0.002

    def test_integers_that_are_too_coarse_are_refused_too(self):
        with pytest.raises(DistillError, match=r'not in int32.*header with `precision="double"`\.'):
            exported(pressure(PRESSURE.replace("0.002", "1e-5")), "fixed")

    @pytest.mark.slow
    def test_a_law_that_is_only_sampled_is_run_in_its_arithmetic(self):
        """The second state goes round for ever, so there is no proof for all time."""
        text = PRESSURE.replace("dt = 0.01", "horizon = 100").replace("[1, 2]", "[60, inf]")
        text = text.replace('"valve"', '"p + 0.01 * valve + 1e-9 * swing"')
        text += '[states.swing]\ndynamics = "-swing"\ninitial = [1, 1]\n[observations]\nseen = "p"'
        law = replace(pressure(text), safety="sampled")
        assert "safety: sampled" in exported(law, "fixed").read_text()
        with pytest.raises(DistillError, match="sampled in real numbers, but not in float32"):
            exported(law, "float")


def test_a_law_with_no_room_for_any_rounding_is_told_so():
    text = requiring(linear_toml([[0]], [[1]], initial=0), "x0 <= 1e-12", "during = [1, 1]")
    text += '[sensors]\ny = "x0 + 1024"'
    for room in (10 ** -np.arange(10, 12, 0.02)).tolist():
        law = proved(
            controller_for(write("p.toml", text.replace("1e-12", repr(room))), [[1, -1024]])
        )
        assert distill.certify(law).verdict == "proved"
        try:
            distill.export(law, "c.py")
        except DistillError as error:
            assert "not in float64" in str(error) and "No precision keeps it" in str(error)
            return
    pytest.fail("double precision never cost it its proof")


def test_double_keeps_a_proof_that_touches_zero_or_lets_a_state_run_free():
    touching = linear_toml([[0]], [[1]]).replace("initial = [-1.0, 1.0]", "initial = [0, 1]")
    touching = requiring(touching, "x0 >= 0", "during = [0, 5]")
    drifting = linear_toml([[0.5, 0], [1, 1]], [[1], [0]]).replace(
        "[states.x1]", "safe = [-3, 3]\n[states.x1]"
    )
    for text, row in ((touching, [0.3, 0]), (drifting, [-0.25, 0, 0.125])):
        law = proved(controller_for(write("p.toml", text), [row]))
        for precision in ("double", "fixed"):
            assert "safety: proved" in exported(law, precision).read_text()


def test_double_keeps_a_proof_in_which_the_action_is_a_copy_that_touches_its_bound():
    text = requiring(linear_toml([[0]], [[0]]), "u0 <= 1", "during = [0, 3]")
    law = proved(controller_for(write("p.toml", text), [[-1, 0]]))
    assert "safety: proved" in exported(law, "double").read_text()


def follower(speed, start):
    """Of a leader that moves on. It is marked as `sampled`."""
    text = f"""horizon = 50
        states.lead = {{ dynamics = "lead + {speed}", initial = [0, {start}] }}
        states.follower = {{ dynamics = "follower + u", initial = [0, {start}] }}
        actions.u.limits = [-900, 900]"""
    plant = write("p.toml", requiring(text, f"abs(lead - follower) <= {start + 4}"))
    return replace(proved(controller_for(plant, [[0.5, -0.5, 0]])), safety="sampled")


@pytest.mark.slow
@pytest.mark.parametrize(("speed", "start"), [(1, 1), (0.0002, 1000)], ids=["fast", "slow"])
def test_a_sampled_law_whose_readings_grow_for_ever_needs_double(speed, start):
    with pytest.raises(DistillError, match=r'grows without bound.*with `precision="double"`\.'):
        exported(follower(speed, start), "fixed")


def test_a_copy_is_not_proved_to_keep_a_number_that_may_be_flushed_to_zero():
    text = linear_toml([[0]], [[0]]).replace("[-1.0, 1.0]", "[1e-310, 1]")
    text = requiring(text, "u0 >= 1e-310", "during = [0, 0]")
    with pytest.raises(DistillError, match="not in float64"):
        exported(proved(controller_for(write("p.toml", text), [[1, 0]])), "double")


def test_numpys_print_options_change_no_coefficient():
    law = replace(pressure(), safety="unchecked", env={}, bias=np.array([3039765.0]))
    with np.printoptions(legacy="1.13"):
        assert "{3039765.0f}" in exported(law, "float").read_text()


def test_a_claim_that_is_lost_in_real_numbers_too_is_dropped_and_not_blamed_on_rounding():
    law = proved(controller_for(write("p.toml", linear_toml([[1.5]], [[1]], safe=2)), [[0.1, 0]]))
    for precision in ("double", "float", "fixed"):
        with pytest.warns(DistillWarning, match="no longer holds"):
            assert "safety: unchecked" in exported(law, precision).read_text()


def test_limits_are_rounded_inward():
    text = linear_toml([[0.5]], [[1]], safe=2).replace("[-100.0, 100.0]", "[0.1, 0.3]")
    law = proved(controller_for(write("p.toml", requiring(text, "u0 <= 0.31")), [[-9, 0]]))
    for precision in ("float", "fixed"):
        with warnings.catch_warnings(action="error"):
            compiled = OnTheHost(exported(law, precision))
        x = compiled.counts(np.array([[1.0], [-1.0]]), compiled.x_scale)
        low, high = (compiled(x).actions * compiled.u_scale).ravel().tolist()
        assert 0.1 <= low < 0.1 + 1e-7 and 0.3 - 1e-7 < high <= 0.3


def with_errors(loop, errors, saturation=np.inf, guard_error=None):
    """An arithmetic with errors so large that their effect can be worked out by hand."""
    maps = tuple(
        RoundedMap(matrix, np.array(error, float), None, np.full(matrix.shape[1] - 1, saturation))
        for matrix, error in zip(loop.law.matrices, errors, strict=True)
    )

    def exact(rounded):
        return replace(
            rounded,
            keeps_signs=False,
            compute=lambda v: v @ rounded.exact[:, :-1].T + rounded.exact[:, -1],
        )

    guard_error = None if guard_error is None else np.array(guard_error, float)
    arithmetic = Arithmetic("int32", tuple(map(exact, maps)), loop.law.actions.limits, guard_error)
    return loop.under(replace(loop.law, arithmetic=arithmetic))


class TestTheProverTakesTheErrorsIn:
    """Each bound is proved just outside the exact worst case, and not just inside it."""

    @staticmethod
    def plant(bound, a=1.0, initial=0.0):
        return linear_toml([[a]], [[1]], initial=initial, safe=bound)

    @pytest.mark.parametrize(("factor", "holds"), [(0.999, False), (1.2, True)])
    def test_an_absolute_and_a_relative_one(self, factor, holds):
        """x' = 0.5 x + e, with |e| ≤ 0.1 |x| + 0.04, reaches 0.1."""
        loop = loop_of(self.plant(0.1 * factor, initial=0.05), [-0.5, 0])
        assert isinstance(try_proof(with_errors(loop, [[[0.1, 0.04]]])), Proved) == holds

    @pytest.mark.parametrize(("saturation", "holds"), [(0.49, False), (0.8, True)])
    def test_saturation(self, saturation, holds):
        """x' = 1.5 x − min(x, s) falls from 1 only where s is above 0.5."""
        loop = loop_of(self.plant(2, a=1.5, initial=1), [-1, 0])
        assert isinstance(try_proof(with_errors(loop, [[[0, 0]]], saturation)), Proved) == holds

    @pytest.mark.parametrize(("factor", "holds"), [(0.999, False), (1.1, True)])
    @pytest.mark.parametrize("which", [1, 2], ids=["update", "start"])
    def test_those_of_the_memory(self, which, factor, holds):
        """x' = m, and m is nothing but its own error."""
        loop = loop_of(
            requiring(self.plant(None, a=0), f"abs(x0) <= {0.1 * factor}", "during = [0, 9]")
        )
        memory = Memory(("m",), np.zeros((1, 4)), np.zeros((1, 2)))
        loop = loop.under(
            loop.law.of(np.array([[0, 1.0, 0]]), loop.law.actions).with_memory(memory)
        )
        errors = [np.zeros(matrix.shape) for matrix in loop.law.matrices]
        errors[which][0, -1] = 0.1
        assert isinstance(try_proof(with_errors(loop, errors)), Proved) == holds

    @pytest.mark.parametrize(("factor", "holds"), [(0.999, False), (1.3, True)])
    @pytest.mark.parametrize("band", [True, False], ids=["band", "polytope"])
    def test_the_guards(self, band, factor, holds):
        """x' = u, and the guard lets |u| ≤ 0.1 through, or 0.02 more."""
        loop = loop_of(self.plant(0.12 * factor, a=0), [0 if band else 0.01, 0])
        loop = replace(loop, shield=Shield(np.array([[0, 1, 0.1], [0, -1, 0.1]])))
        assert (loop.shield.leeway(loop.law) is not None) == band
        assert isinstance(verify_shield(loop, 100_000), Proved)
        rounded = with_errors(loop, [[[0, 0]]], guard_error=[[0, 0, 0.02]] * 2)
        assert isinstance(verify_shield(rounded, 100_000), Proved) == holds


@pytest.mark.parametrize("delay", [0, 1], ids=["polytope", "band"])
@pytest.mark.parametrize("precision", ["float", "fixed"])
def test_a_compiled_guard_is_proved_and_keeps_hostile_proposals_in(precision, delay):
    A, B = np.array([[1, 0.1], [0.2, 1]]), np.array([[0], [0.2]])
    text = linear_toml(A, B, initial=0.1, safe=1, limit=8) + f"delay = {delay}"
    law = distill.shield(controller_for(write("p.toml", text), [[-3, -2, 0]]), margin=0, episodes=2)
    compiled, rng = OnTheHost(exported(law, precision)), np.random.default_rng(0)
    assert re.search(r"safety: proved(.|\n)*shield must keep", compiled.text)
    x, queued, furthest = rng.choice([-0.1, 0.1], (200, 2)), np.zeros((200, 1)), 0
    periods = rng.integers(1, 60, (200, 1))
    for step in range(200):
        proposed = compiled.counts(8 * (-1.0) ** (step // periods), compiled.u_scale)
        u = (
            compiled(compiled.counts(x, compiled.x_scale), None, proposed).actions
            * compiled.u_scale
        )
        x, queued = x @ A.T + (queued if delay else u) @ B.T, u
        furthest = max(furthest, np.abs(x).max())
    assert 0.25 < furthest <= 1


def test_a_shield_that_float32_cannot_resolve_is_refused_though_its_law_is_not():
    text = linear_toml([[1]], [[1]]).replace("[-1.0, 1.0]", "[1000, 1000]\nsafe = [999, 1001]")
    law = proved(controller_for(plant_of(text), [[-0.5, 500]]))
    edge = 1 - 1e-5  # of the next state
    rows = np.array([[1, 1, edge - 1000], [-1, -1, edge + 1000]])
    exported(law, "float")
    assert "safety: proved" in exported(replace(law, shield=Shield(rows)), "double").read_text()
    with pytest.raises(DistillError, match="its law is proved, and its shield is not"):
        exported(replace(law, shield=Shield(rows)), "float")
