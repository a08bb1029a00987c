"""Proofs over ranges, signals, rounding and delay, against worst cases that are known exactly.

A bound 0.1% inside the worst case is never proved, and one 10% outside it is. The oracles use none
of the product's code.
"""

import itertools

import mpmath
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import linprog, minimize_scalar

from distill.plants.expressions import parse
from distill.verification.reach.forms import FORMS, Constants, Region
from distill.verification.reach.proof import Proof
from distill.verification.reach.zonotopes import unbounded
from distill.verification.verdicts import Proved, Refuted
from distill.verification.verify import verify
from tests.helpers import random_expression
from tests.proving import flowpipe, loop_of, try_proof
from tests.test_enclosures import EXACT, NAMES, region_of
from tests.test_stepping import PYTHON

SEEDS = range(4)
ACTION = "actions.u.limits = [-1e3, 1e3]\n"
SAFE = ", safe = [-2, 2]"


def state(name, dynamics, start=(0, 0), more=""):
    initial = [float(end) for end in start]
    return f'states.{name} = {{dynamics = "{dynamics}", initial = {initial}{more}}}\n'


def assert_tight(text, watched, worst, *law, window="", refuted=True):
    def bounded(share):
        holds = f'requirements = [{{holds = "abs({watched}) <= {float(share * worst)!r}"{window}}}]'
        return loop_of(text + holds, *law)

    assert not isinstance(try_proof(bounded(0.999), 30_000), Proved)
    assert isinstance(found := try_proof(bounded(1.1), 400_000), Proved), found
    if refuted:
        assert isinstance(verify(bounded(0.9)), Refuted)


def peak(M, D, start, steps=400):
    """The most that |z₀| reaches under z' = M z + D s, from a box of that radius."""
    row, added, most = np.eye(len(M))[0], 0.0, 0.0
    for _ in range(steps):
        most = max(most, np.abs(row) @ start + added)
        added, row = added + np.abs(row @ D).sum(), row @ M
    return most


def greatest(function, low, high):
    grid = np.linspace(low, high, 41)
    best = grid[np.argmax([function(value) for value in grid])]
    around = max(low, best - grid[1] + low), min(high, best + grid[1] - low)
    return max(function(best), -minimize_scalar(lambda v: -function(v), bounds=around).fun)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_peak_inside_a_range(seed):
    """The loop is slowest at k = c, and no corner shows it."""
    c, a, drive = np.random.default_rng(seed).uniform([0.2, 0.5, 0.5], [0.8, 0.8, 2])
    text = ACTION + "parameters.k = [0, 1]\n"
    text += state("x", f"({a + 0.3} - (k - {c})^2) * x + u + {drive}")
    assert_tight(text, "x", drive / (1 - a), [-0.3, 0])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resonance_inside_a_range(seed):
    """One mode rings at 1 rad/s and dies out. It drives another, whose stiffness has a range."""
    low, high, damping = np.random.default_rng(seed).uniform([0.4, 1.3, 0.3], [0.5, 1.5, 0.5])
    text = f"dt = 0.25\n{ACTION}parameters.k = [{low}, {high}]\n"
    text += state("x", "v") + state("v", f"u + b * sqrt(k) - k * x - {damping / 2} * v")
    text += state("a", "b", (1, 1)) + state("b", "-a - 0.3 * b")

    def highest(k):
        A = [
            [0, 1, 0, 0, 0],
            [-k, -damping / 2, 0, k**0.5, 1],
            [0, 0, 0, 1, 0],
            [0, 0, -1, -0.3, 0],
        ]
        step, z, most = expm(np.vstack([A, np.zeros(5)]) * 0.25 / 16), np.eye(5)[2], 0
        for tick in range(16 * 80):
            z[4] = z[4] if tick % 16 else -damping / 2 * z[1]
            most = max(most, abs((z := step @ z)[0]))
        return most

    worst = greatest(highest, low, high)
    assert worst > max(highest(low), highest(high))
    assert_tight(text, "x", worst, [0, -damping / 2, 0, 0, 0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("table", ["parameters", "disturbances"])
def test_a_constant_against_a_moving_disturbance(table, seed):
    """x' = −a x + d. A constant d gets x to d at once and no further. A moving one alternates."""
    a, low, high = np.random.default_rng(seed).uniform([0.4, -1, 0.2], [0.8, -0.2, 1])
    text = f"{ACTION}{table}.d = [{low}, {high}]\n" + state("x", "u + d")
    moving = max(high - a * low, a * high - low) / (1 - a**2)
    assert_tight(text, "x", max(-low, high) if table == "parameters" else moving, [-a, 0])


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_a_disturbance_that_moves_within_a_period_and_pushes_two_states_alike(seed):
    """Held for a period, it could not excite this mode at all. x − y has the response h below."""
    decay, other = np.random.default_rng(seed).uniform([1, 0.5], [2, 3])
    turn = 2 * np.pi
    text = f"dt = 1\n{ACTION}disturbances.d = [-1, 1]\n"
    text += state("x", f"{-decay} * (x - y) + {turn} * v - {other} * y + d")
    text += state("y", f"{-other} * y + d") + state("v", f"{-turn} * (x - y) - {decay} * v + d + u")
    times = np.linspace(0, 30, 300_001)
    worst = np.trapezoid(np.abs(np.exp(-decay * times) * np.sin(turn * times)), times)
    assert_tight(text, "x - y", worst, refuted=False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("delay", [0, 1, 3])
def test_noise_and_delay_over_a_range(delay, seed):
    rng = np.random.default_rng(seed)
    gain, a, noise, start = rng.uniform([0.5, 0.9, 0.05, 0], [0.9, 1.02, 0.2, 0.1])
    gain /= 1 + delay
    text = f"actions.u = {{limits = [-9, 9], delay = {delay}}}\nparameters.b = [0.8, 1.2]\n"
    text += f'sensors.y = {{reads = "2 * x", noise = {2 * noise}}}\n'
    text += state("x", f"{a} * x + b * u", (-start, start))

    def worst(b):
        """With the state [x, the actions from the oldest to the newest]."""
        M, D = np.eye(1 + delay, k=1), np.zeros((1 + delay, 1))
        M[-1, 0], D[-1] = -gain, -gain * noise
        M[0], D[0] = b * M[0], b * D[0]
        M[0, 0] += a
        return peak(M, D, start * np.eye(1 + delay)[0])

    assert_tight(text, "x", greatest(worst, 0.8, 1.2), [-gain / 2, 0])


@pytest.mark.parametrize("seed", SEEDS)
def test_rounded_readings_leave_a_dead_band(seed):
    """x' = x − g round(x + noise) + d creeps up to the edge of the first count, and past it."""
    step, gain, push, noise = np.random.default_rng(seed).uniform(
        [0.5, 0.9, 0.01, 0], [2, 1, 0.03, 0.1]
    )
    text = f'{ACTION}sensors.y = {{reads = "x", resolution = {step}, noise = {noise}}}\n'
    text += state("x", "x + u", more=f", disturbance = {push}")
    assert_tight(text, "x", step / 2 + noise + push, [-gain, 0])


@pytest.mark.parametrize("seed", SEEDS)
def test_rounding_that_goes_down_is_not_taken_to_go_up(seed):
    """y copies the reading of x, which dies out from a start that is rounded to `count` steps."""
    rng = np.random.default_rng(seed)
    step, count = rng.uniform(0.1, 2), int(rng.integers(1, 3))
    text = f'{ACTION}sensors.r = {{reads = "x", resolution = {step}}}\n'
    text += state("x", "0.5 * x", (0, (count + rng.uniform(-0.45, 0.45)) * step)) + state("y", "u")
    assert_tight(text, "y", count * step, [1, 0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dt", ["", "dt = 0.5\n"])
def test_a_requirement_that_reads_a_parameter_and_a_disturbance(dt, seed):
    """x follows the target slowly enough for leaps, and the gap never passes its start."""
    low, high, size = np.random.default_rng(seed).uniform([1, 2, 0.1], [1.5, 3, 0.5])
    text = f"{dt}{ACTION}parameters.target = [{low}, {high}]\ndisturbances.d = [0, {size}]\n"
    text += 'sensors.error = "x - target"\n' + state("x", "u" if dt else "x + u")
    assert_tight(text, "target - x + d", high + size, [-0.02, 0])


@pytest.mark.parametrize("seed", range(12))
def test_forms_with_products_enclose_exact_values(seed):
    """u and v are the constants."""
    rng, count = np.random.default_rng(seed), 30
    text = f"({random_expression(rng, 2)}) * u * (a - v) / (3 + v^2) + {random_expression(rng, 3)}"
    leads = rng.normal(size=(count, 5, 4)) * 10.0 ** rng.uniform(-3, -0.5, (count, 1, 1))
    leads[:, 3:] = np.abs(leads[:, 3:]) * np.eye(2, 4, 2)
    centre, nothing = rng.normal(size=(count, 5)), leads[..., :0]
    constants = Constants(slice(3, 5), leads[:, 3:].sum(2))
    region = Region(centre, leads, nothing, nothing, 0 * centre, unbounded(centre), constants)
    with np.errstate(all="ignore"):
        form = (node := parse(text, NAMES)).compute(FORMS["entries"](region.variables()), FORMS)
    assert form.slopes[..., 5:].any()
    for row, at in itertools.product(range(count), itertools.product([-1, 0.3, 1], repeat=4)):
        if rng.random() < 0.1:
            moves = [mpmath.fdot(lead.tolist(), at) for lead in leads[row]]
            value = node.compute(
                [c + d for c, d in zip(centre[row].tolist(), moves, strict=True)], EXACT
            )
            terms = [factor * move for factor in (1, *moves[3:]) for move in moves]
            line = form.middle.item(row) + mpmath.fdot(form.slopes[row, 0].tolist(), terms)
            assert abs(value - line) <= form.error.item(row)
            assert form.range[0].item(row) <= value <= form.range[1].item(row)


def test_a_rounded_reading_is_enclosed_whichever_way_a_tie_goes():
    rng = np.random.default_rng(0)
    centre = np.column_stack([rng.integers(-8, 8, 400) / 8, np.zeros(400)])
    radii = np.column_stack([rng.choice([0, 0.01, 0.125, 0.6], 400), np.ones(400)])
    z = region_of(centre, radii[..., None] * np.eye(2)).variables()
    form = FORMS["round"](z[:1], np.array([0.25]), z[1:])
    for side, nudge in itertools.product([-1, 0, 1], [-1e-15, 1e-15]):
        value = np.round((centre[:, 0] + side * radii[:, 0] + nudge) / 0.25) * 0.25
        line = form.middle[:, 0] + form.slopes[:, 0, 0] * side * radii[:, 0]
        assert (np.abs(value - line) <= np.abs(form.slopes[:, 0, 1]) + form.error[:, 0]).all()
        assert ((form.range[0, :, 0] <= value) & (value <= form.range[1, :, 0])).all()
    assert (np.ptp(form.range, axis=0) < 1e-9).any()


def holds(sets, point, constants):
    """Whether a set has that point, at its own constants. The ball is taken as a box."""
    (generators, ball), (rows, radius) = sets.blocks(), sets.variation.constants
    factors = np.append(1, (constants - sets.centre[0, rows]) / radius[0])
    columns = np.tensordot(factors, np.concatenate([generators[0], ball[0]], 2), 1)
    gap = np.append(point, constants) - sets.centre[0]
    limits = np.tile([-1.0, 1.0], (columns.shape[1], 1))
    limits[sets.leads - len(constants) : sets.leads] = factors[1:, None]
    found = linprog(
        np.zeros(columns.shape[1]),
        np.vstack([columns, -columns]),
        np.append(gap, -gap) + 1e-8,
        bounds=limits,
    )
    return found.status == 0


@pytest.mark.parametrize("seed", range(6))
def test_flowpipes_hold_the_trajectories_of_random_rigs(seed):
    """With two ranges and the gain, noise, rounding, delay, and a disturbance that moves."""
    rng, dt = np.random.default_rng(seed), 0.1
    bend = random_expression(rng, 2).replace("c", "p").replace("pos", "cos").replace("v", "q")
    rates = f"p * b + 0.1 * {bend} + d", "u / q - p * q * a - b + 0.5 * d * p"
    text = f'dt = {dt}\nstepping = "{"continuous" if seed % 3 else "euler"}"\n'
    text += "parameters = {p = [0.9, 1.1], q = [0.8, 1]}\ndisturbances.d = [-0.01, 0.02]\n"
    text += "actions.u = {limits = [-0.6, 0.7], delay = 1}\n"
    text += 'sensors = {y = {reads = "q * a", noise = 0.01, resolution = 0.02}, b = "b"}\n'
    text += state("a", rates[0], (0.5, 0.6), ", safe = [-9, 9]") + state("b", rates[1], (-0.1, 0))
    pipe, sets = flowpipe(loop_of(text, [-1, -0.5, 0], margin=0.05), order=8), []
    with np.errstate(all="ignore"):
        for _ in range(15):
            sets.append((pipe.advance(), pipe.sets))
    assert sets[-1][1].rough.radius.max() < 1
    codes = [compile(rate.replace("^", "**"), "", "eval") for rate in rates]
    for _ in range(5):
        shares = rng.uniform(-0.5, 1.5, 5).clip(0, 1)
        *x, p, q, gain = np.array([0.5, -0.1, 0.9, 0.8, 0.95]) + shares * [0.1, 0.1, 0.2, 0.2, 0.1]
        sent, (noise, d) = 0.0, (rng.choice([-0.01, 0.01]), rng.choice([-0.01, 0.02]))

        def f(_, z, u, d, p=p, q=q):
            names = {"a": z[0], "b": z[1], "p": p, "q": q, "u": u, "d": d}
            return np.array([eval(code, PYTHON, names) for code in codes])

        for segment, after in sets:
            y = round((q * x[0] + noise) / 0.02) * 0.02
            u, sent = sent, gain * np.clip(-y - 0.5 * x[1], -0.6, 0.7)
            for _ in range(3 if seed % 3 else 0):
                d = 0.01 - d if rng.random() < 0.1 else d
                x = solve_ivp(f, (0, dt / 3), x, args=(u, d), rtol=1e-11, atol=1e-12).y[:, -1]
                assert (segment.hull[0, 0] <= x).all() and (x <= segment.hull[1, 0]).all()
            x = x if seed % 3 else x + dt * f(0, x, u, d)
            assert holds(after, [*x, sent], np.array([p, q, gain]))
            moves = np.array([*x, sent, p, q, gain]) - after.centre[0]
            directions = rng.normal(size=(1, 40, 6))
            assert (directions[0] @ moves <= after.most(directions)[0]).all()


def test_the_errors_are_of_second_order_in_a_range():
    def error(radius):
        text = f"dt = 0.1\n{ACTION}parameters.m = [{1 - radius}, {1 + radius}]\n"
        pipe = flowpipe(loop_of(text + state("x", "u / m", (1, 2), ", safe = [-9, 9]"), [-1, 0]))
        with np.errstate(all="ignore"):
            pipe.advance()
        return np.abs(pipe.sets.errors[0, 0]).sum()

    assert error(1e-2) / error(1e-3) == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize(
    ("text", "observed"),
    [
        (state("z", "z - 0.001", (1, 1)) + state("x", "0.5 * x", (-1, 1), SAFE), "sqrt(z)"),
        (state("x", "0.1 * x", (-1, 1), SAFE), "sqrt((x - 0.7)^2 - 1e-4)"),
        (
            state("x", "x - 0.001", (1, 1))
            + 'requirements = [{holds = "x < 2", during = [0, 999]}]\n',
            "sqrt((x - 0.5)^2 - 1e-4)",
        ),
        (
            state("x", "0.99 * x", more=f"{SAFE}, disturbance = 0.001")
            + 'requirements = [{holds = "x <= 0.002", during = [0, 1]}]\n',
            "sqrt(0.05 - x)",
        ),
    ],
    ids=["of a free state", "at the start", "within a leap", "in an invariant set"],
)
def test_an_observation_must_have_a_value_though_the_law_reads_sensors(text, observed):
    text += f'{ACTION}sensors.x = "x"\nobservations.h = '
    proof = Proof(loop_of(f'{text}"{observed}"'), 30_000)
    assert list(proof.stages()) and proof.obstacle
    assert isinstance(try_proof(loop_of(f'{text}"x"')), Proved)


@pytest.mark.parametrize("start", [(-1, 1), (1, 1)])
def test_a_gain_whose_range_rounds_to_nothing_changes_no_verdict(start):
    text = f"{ACTION}parameters.k = [0.1, 0.9]\n" + state("x", "k * x + u", start)
    text += 'requirements = [{holds = "abs(x - 0.7) >= 0.05", during = [1, 3]}]'
    assert not isinstance(try_proof(loop_of(text, margin=1e-17), 30_000), Proved)


@pytest.mark.parametrize("k", ["[0.5, 0.5000000000000001]", "[0, 5e-324]"])
def test_a_range_that_cannot_be_halved_is_proved(k):
    text = f"{ACTION}parameters.k = {k}\n" + state("x", "k * x + u", (-1, 1), SAFE)
    assert isinstance(try_proof(loop_of(text)), Proved)


def test_a_disturbance_at_the_end_of_its_range_is_no_further():
    text = f"{ACTION}disturbances.d = [0.001, 1000]\n" + state(
        "x", "d", (1, 1), ", safe = [0.001, 2e3]"
    )
    assert not isinstance(verify(loop_of(text), budget=3000), Refuted)
