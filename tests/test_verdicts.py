"""Each kind of false proof, on seeded cases and against an oracle of its own.

The prover runs alone where a proof must not close, so that no simulation can hide a hole in it.
"""

import json
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import distill
from distill.verification.verdicts import Proved, Refuted
from distill.verification.verify import verify
from tests.helpers import controller_for, plant_of
from tests.proving import loop_of, requiring, try_proof, verdict_of

CLAIMS = [
    *("filter_peak", "filter_safe", "atan2_cut", "three_gains", "no_stepping", "small_units"),
    *("strict", "within_period", "duffing", "own_limits", "settling", "one_kilohertz"),
    *("light_damping", "pressure", "one_second"),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::distill.DistillWarning")
@pytest.mark.parametrize("name", CLAIMS)
def test_the_known_cases(name, data):
    known, path = json.loads((data / "claims/index.json").read_text())[name], data / "claims" / name
    found = distill.certify(f"{path}.csv", env=f"{path}.toml", margin=known["margin"])
    assert found.verdict in {"not proved": ("unknown", "refuted")}.get(
        known["must"], [known["must"]]
    )


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ("", "in discrete time"),
        ("dt = 0.1", "in continuous time"),
        ('dt = 0.1\nstepping = "euler"', "under Euler steps of 0.1 s"),
    ],
)
@pytest.mark.parametrize("rate", [-0.5, 2])
def test_every_verdict_names_its_time_model(top, words, rate):
    text = f'{top}\nstates.x = {{dynamics = "{rate} * x + u", initial = [-1, 1], safe = [-2, 2]}}\n'
    plant = plant_of(text + "actions.u.limits = [-1, 1]")
    found = distill.certify(controller_for(plant, [[0, 0]]))
    assert found.verdict == ("proved" if rate < 0 else "refuted") and words in found.reason


def companion(coefficients, input_gain, initial, bound):
    """x0' = Σ aᵢ xᵢ + b u, and each other state is the one before it, a step later."""
    first = " + ".join(f"({a!r}) * x{i}" for i, a in enumerate(coefficients))
    rows = [f"{first} + {input_gain!r} * u", *(f"x{i}" for i in range(len(coefficients) - 1))]
    box = f"initial = [{-initial}, {initial}], safe = [{-bound!r}, {bound!r}]"
    states = (f'states.x{i} = {{dynamics = "{row}", {box}}}\n' for i, row in enumerate(rows))
    return "".join(states) + "actions.u.limits = [-1e9, 1e9]\n"


@pytest.mark.parametrize("seed", range(8))
def test_badly_conditioned_filters_against_exact_arithmetic(seed):
    """Their poles cluster near 1, so that powers of the matrix lose most of their digits."""
    rng, order = np.random.default_rng(seed), 3 + seed % 4
    angles = np.pi * (0.5 + (np.arange(order) + 0.5) / order)
    poles = np.exp(rng.uniform(0.04, 0.12) * np.exp(1j * angles))
    coefficients = (-np.poly(poles).real[1:]).tolist()
    input_gain = 1 - math.fsum(coefficients)
    exact, history, peak = list(map(Fraction, coefficients)), [Fraction(0)] * order, 0
    for _ in range(200):
        newest = sum(a * x for a, x in zip(exact, history, strict=True)) + Fraction(input_gain)
        history, peak = [newest, *history[:-1]], max(peak, newest)
    tight, loose = (
        verdict_of(companion(coefficients, input_gain, 0, bound), [0] * order + [1])
        for bound in (float(peak) * (1 - 1e-9), float(peak) * 1.2)
    )
    assert peak > 1 and not isinstance(tight, Proved) and isinstance(loose, Proved)


def in_units(A, units, bound):
    """A second-order loop, with each state and the action in a unit of its own."""
    (x, v, u), ((a, b), (c, d)) = units, A
    return f"""
        states.x.dynamics = "{a} * x + {b * x / v!r} * v"
        states.x.initial = [0, {x!r}]
        states.x.safe = [{-bound * x!r}, {bound * x!r}]
        states.v.dynamics = "{c * v / x!r} * x + {d} * v + {v / u!r} * u"
        states.v.initial = [0, {v!r}]
        states.v.disturbance = {0.01 * v!r}
        actions.u.limits = [{-9 * u!r}, {9 * u!r}]"""


@pytest.mark.parametrize("seed", range(4))
def test_units_do_not_change_a_verdict(seed):
    """The worst case of a linear loop is a sum over its impulse response."""
    rng = np.random.default_rng(seed)
    A, k = [[1, 0.5], [0, 0.9]], -rng.uniform([0.1, 0.4], [0.3, 0.7])
    M, row, pushed, peak = np.array(A) + np.outer([0, 1], k), np.eye(2)[0], 0, 0
    for _ in range(500):
        peak = max(peak, row.clip(min=0).sum() + pushed)
        pushed, row = pushed + 0.01 * abs(row[1]), row @ M
    for units in ([1.0] * 3, [1e9] * 3, [1e-9] * 3, (10.0 ** rng.permutation([9, -9, 0])).tolist()):
        law = [*(k * units[2] / np.array(units[:2])), 0]
        tight, loose = (
            loop_of(in_units(A, units, peak.item() * share), law) for share in (0.999999, 1.01)
        )
        assert isinstance(verify(tight), Refuted) and not isinstance(try_proof(tight), Proved)
        assert isinstance(verify(loose), Proved)


# Each formula, the same for mpmath, and the value of x at which it jumps, bends or has a pole.
CUTS = [
    ("atan2(x, -1)", lambda x: mpmath.atan2(x, -1), 0),
    ("atan2(-x, -2 - x)", lambda x: mpmath.atan2(-x, -2 - x), 0),
    ("-atan2(x, -1)^3", lambda x: -(mpmath.atan2(x, -1) ** 3), 0),
    ("sign(x)", mpmath.sign, 0),
    ("1 / x", lambda x: 1 / x, 0),
    ("x^-3", lambda x: x**-3, 0),
    ("-tan(x)", lambda x: -mpmath.tan(x), math.pi / 2),
    ("-abs(x)", lambda x: -abs(x), 0),
    ("min(9 * x, -x)", lambda x: min(9 * x, -x), 0),
    ("clip(x * 99, -1, 1) - x", lambda x: max(min(x * 99, 1), -1) - x, 0),
]


@pytest.mark.parametrize(("formula", "exact", "cut"), CUTS, ids=[each[0] for each in CUTS])
def test_a_function_is_followed_across_its_cut(formula, exact, cut):
    """x falls through the cut within one period, from a set that starts on the bound itself."""
    rng = np.random.default_rng(len(formula))
    for bend in ("", " + 1e-30 * sin(x)"):
        start, speed = cut + rng.uniform(0.02, 0.1), rng.uniform(0.3, 0.6)
        least = min(exact(mpmath.mpf(x)) for x in np.linspace(start - speed / 2, start, 2000))
        bound = float(least) + 1e-6 * abs(float(least))
        text = f'dt = 0.5\nstates.x = {{dynamics = "u{bend}", initial = [{start}, {start}]}}\n'
        text += "actions.u.limits = [-1, 1]"
        across, before = (
            verdict_of(
                requiring(text, f"{formula} >= {bound!r}", "during = [0, 0.5]"),
                [0, rate],
                budget=20_000,
            )
            for rate in (-speed, -0.001)
        )
        assert not isinstance(across, Proved) and isinstance(before, Proved)


@pytest.mark.parametrize("seed", range(6))
def test_a_strict_bound_fails_where_it_is_met_exactly(seed):
    """The action saturates at first, and a state starts on a face of its box."""
    rng, top = (
        np.random.default_rng(seed),
        ["", "dt = 0.1", 'dt = 0.1\nstepping = "euler"'][seed % 3],
    )
    limit, edge = (10.0 ** rng.integers(-9, 9) * rng.uniform(1, 9, 2)).tolist()
    text = f"""{top}
        states.x = {{dynamics = "{-2 if top else 0.5} * x", initial = [0, {edge!r}]}}
        actions.u.limits = [{-limit!r}, {limit!r}]"""
    for holds in (f"abs(u) <{{}} {limit!r}", f"{edge!r} >{{}} x", f"not u >{{}} {limit!r}"):
        for equal in ("", "="):
            loop = loop_of(requiring(text, holds.format(equal)), [3 * limit / edge, 0])
            met = bool(equal) != holds.startswith("not")
            assert isinstance(verify(loop), Proved if met else Refuted), (holds, equal)
            assert met or not isinstance(try_proof(loop, 10_000), Proved)


def unstable_between(rng):
    """Two polynomials whose blend is stable at three gains and unstable at one between them."""
    gains = np.linspace(0.8, 1.2, 81)
    while True:
        ends = [
            np.poly(rng.uniform(0.3, 0.97) * np.exp([1j * a, -1j * a])).real
            for a in rng.uniform(0, np.pi, 2)
        ]
        ends = [np.convolve(each, [1, rng.uniform(-0.97, 0.97)])[1:] for each in ends]
        k = (ends[0] - ends[1]) / 0.2
        a = -ends[1] - k
        M = np.tile(np.eye(3, k=-1), (len(gains), 1, 1))
        M[:, 0] = a + gains[:, None] * k
        radii = np.abs(np.linalg.eigvals(M)).max(1)
        if radii[:41].max() > 1.01:
            return a.tolist(), k.tolist(), gains, radii


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_gain_inside_the_interval_counts(seed):
    """The loop is stable at the gains 0.8 and 1, which are made the ends of an interval."""
    a, k, gains, radii = unstable_between(np.random.default_rng(seed))
    loop = loop_of(companion(a, 0.9, 1e-3, 10), [*k, 0], margin=1 / 9)
    assert max(radii[0], radii[40]) < 1 and not isinstance(try_proof(loop, 30_000), Proved)
    found = verify(loop)
    assert np.interp(0.9 * found.replay["gain"], gains, radii) > 1
