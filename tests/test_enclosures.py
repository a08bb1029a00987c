"""Each operation's enclosure against mpmath, and whole flowpipes against solve_ivp."""

from dataclasses import replace
from functools import reduce
from itertools import product

import mpmath
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from distill.core.duals import Dual, dual_operations
from distill.core.operations import UNARY
from distill.loops.closed_loop import ClosedLoop
from distill.plants.expressions import parse, var
from distill.verification.reach.forms import FORMS, Region
from distill.verification.reach.reduction import farthest, reduce_order
from distill.verification.reach.zonotopes import Zonotopes, unbounded
from tests.helpers import law_for, plant_of, random_expression
from tests.proving import excess, flowpipe, loop_of
from tests.test_stepping import PYTHON, continuous

mpmath.mp.dps = 60
EXACT = {name: getattr(mpmath, name, None) for name in (*UNARY, "atan2")} | {
    "const": mpmath.mpf,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "inv": lambda a: 1 / a,
    "pow": mpmath.power,
    "abs": abs,
    "min": min,
    "max": max,
}
NAMES = {name: var(index) for index, name in enumerate("abcuv")}
OPERATIONS = [
    *(f"{name}(a)" for name in UNARY),
    *(f"a^{k}" for k in (0, 1, 2, 3, 8, -1, -2, 0.5, 1.5, -0.3)),
    *("a + b", "a - a", "a * b", "a * a", "a / b", "0.1 * a", "a^b", "2^a", "atan2(a, b)"),
    *("min(a, b)", "max(a, b, 0.1)", "clip(a, -0.3, b)", "sqrt(a^2 + 2 * b^2)"),
]


def region_of(centre, leads):
    nothing = leads[..., :0]
    return Region(centre, leads, nothing, nothing, 0 * centre, unbounded(centre))


def regions(rng, count):
    """From points to wide sets, near zero and far from it. Each is a parallelotope of two leads."""
    centre = rng.normal(size=(count, 5)) * 10.0 ** rng.choice(
        [-150, -8, -1, -0.3, 0, 0, 1, 2.5], (count, 1)
    )
    sizes = np.abs(centre[..., None]) * 10.0 ** rng.choice(
        [-99, -15, -8, -2, -1, -0.5, 0.3], (count, 1, 1)
    )
    return region_of(centre, sizes * rng.normal(size=(count, 5, 2)))


def assert_encloses(form, region, exact, rng):
    """`exact` takes a point. Gives the share of the regions on which there is an enclosure."""
    count = len(region.centre)
    middle, error, low, high = (
        np.broadcast_to(a, (count, 1))[:, 0] for a in (form.middle, form.error, *form.range)
    )
    slopes = np.broadcast_to(form.slopes, (count, 1, 5))[:, 0]
    for row in np.flatnonzero(np.isfinite(middle + error)):
        for at in ([1, 1], [-1, -1], [1, -1], [-1, 1], *rng.uniform(-1, 1, (3, 2))):
            offsets = [mpmath.fdot(lead.tolist(), map(float, at)) for lead in region.lead[row]]
            value = exact(
                [c + d for c, d in zip(region.centre[row].tolist(), offsets, strict=True)]
            )
            line = middle.item(row) + mpmath.fdot(slopes[row].tolist(), offsets)
            assert abs(value - line) <= error.item(row) and low.item(row) <= value <= high.item(row)
    return np.isfinite(middle + error).mean()


def enclosed(text, seed, count):
    rng, node = np.random.default_rng(seed), parse(text, NAMES)
    region = regions(rng, count)
    with np.errstate(all="ignore"):
        form = node.compute(FORMS["entries"](region.variables()), FORMS)
        return assert_encloses(form, region, lambda point: node.compute(point, EXACT), rng)


@pytest.mark.parametrize("text", OPERATIONS)
def test_each_operation_encloses_its_exact_values(text):
    assert enclosed(text, 0, 150) > 0.2


@pytest.mark.parametrize("seed", range(10))
def test_so_do_random_expressions(seed):
    assert enclosed(random_expression(np.random.default_rng(seed), 3) + " + a", seed, 40) > 0.2


def test_an_enclosure_shrinks_with_the_square_of_its_region():
    def error(radius):
        region = region_of(np.full((1, 5), 0.4), radius * np.eye(5)[None])
        node = parse("sin(a) * exp(b) / sqrt(c) + atan2(u, v)^3", NAMES)
        with np.errstate(all="ignore"):
            return node.compute(FORMS["entries"](region.variables()), FORMS).error.item()

    assert error(1e-2) / error(1e-3) == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize("text", OPERATIONS)
def test_rates_of_change_enclose_the_derivative(text):
    """Along (c, u), which the region gives as the rates of a and b."""
    rng, node = np.random.default_rng(1), parse(text, NAMES)
    region = region_of(rng.normal(0.2, 0.5, (12, 5)), rng.normal(0, 0.05, (12, 5, 2)))

    def exact(z):
        along = (node.compute([z[0] + t * z[2], z[1] + t * z[3]], EXACT) for t in (1e-20, -1e-20))
        return reduce(lambda a, b: (a - b) / 2e-20, along)

    with np.errstate(all="ignore"):
        a, b, c, u, _ = FORMS["entries"](region.variables())
        value, rate = node.compute([Dual(a, c), Dual(b, u)], dual_operations(FORMS))[:2]
        rate = replace(rate, error=rate.error + 0 * value.error)  # only where there is a value
        assert assert_encloses(rate, region, exact, rng) > 0.2


def test_order_reduction_loses_no_point():
    rng = np.random.default_rng(0)
    generators = (
        rng.normal(size=(6, 3, 120))
        * rng.uniform(0, 1, 120) ** 4
        * np.array([1e-6, 1, 1e4])[:, None]
    )
    sets = Zonotopes.spanned(np.zeros((6, 3)), generators[..., :0]).plus(generators)
    metric = np.diag([1e6, 1, 1e-4])
    reduced, directions = sets.reduced(20, metric), rng.normal(size=(500, 3)) @ metric
    before = np.abs(directions @ generators).sum(2)
    after = np.abs(directions @ reduced.generators).sum(2)
    after += np.linalg.norm(directions @ reduced.ball, axis=2)
    assert reduced.generators.shape[2] + reduced.ball.shape[2] < 30
    assert (before <= after).all() and (after < 1.2 * before).all()


@pytest.mark.parametrize("seed", range(4))
def test_generators_along_a_curve_are_merged_closely_at_every_value_of_the_constants(seed):
    rng, times = np.random.default_rng(seed), np.linspace(0, 6, 200)
    phases, turns = rng.uniform(0, 3, (2, 5, 3, 3, 1))
    errors = np.exp(-times / 2) * np.cos(phases + turns * times / 4) * rng.choice([-1, 1], 200)
    errors[:, 1:] /= 10
    ball, directions = 0.1 * errors[..., :2], rng.normal(size=(300, 3))
    reduced = reduce_order(errors, ball, np.zeros((5, 201, 1)), 24, np.eye(3))

    def support(generators, ball, blocks):
        along, of_ball = (
            directions @ np.einsum("b,pbnk->pnk", blocks, x) for x in (generators, ball)
        )
        return np.abs(along).sum(2) + np.linalg.norm(of_ball, axis=2)

    for blocks in np.column_stack([np.ones(9), rng.uniform(-2, 2, (9, 2)).clip(-1, 1)]):
        before = support(errors, ball, blocks)
        after = support(reduced.errors, reduced.ball, blocks) + reduced.box @ np.abs(directions).T
        assert (before <= after).all() and after.mean() < 1.15 * before.mean()


def test_no_corner_of_a_set_is_further_than_its_farthest():
    rng = np.random.default_rng(0)
    generators, ball = rng.normal(size=(50, 4, 10)), rng.normal(size=(50, 4, 1))
    corners = np.array(list(product([-1, 1], repeat=11))).T
    exact = np.linalg.norm(np.dstack([generators, ball]) @ corners, axis=1).max(1)
    assert (exact <= (found := farthest(generators, ball))).all() and (found < 1.5 * exact).all()


def test_round_leads_reach_as_far_as_their_ellipsoid():
    leads = np.random.default_rng(0).normal(size=(7, 3, 4))
    region = replace(Zonotopes.spanned(np.zeros((7, 3)), leads), round_leads=3).region
    exact = np.linalg.norm(leads[..., :3], axis=2) + np.abs(leads[..., 3])
    for found in (region.radius, region.spread(np.eye(3)[None])[0], region[np.arange(7)].radius):
        assert (exact <= found).all() and (found < (1 + 1e-9) * exact).all()


def random_loop(seed):
    """Its equations as Python too. It has saturation, a disturbance and nonlinear observations."""
    rng = np.random.default_rng(seed)
    texts = [
        f"0.5 * {random_expression(rng, 2)} - {x} + {push}"
        for x, push in zip("abc", ("b", "u", "v - a"), strict=True)
    ]
    top = [
        'dt = 0.2\nstepping = "continuous"',
        'dt = 0.2\nstepping = "continuous"',
        'dt = 0.2\nstepping = "euler"',
        "",
    ][seed % 4]
    texts = texts if top else [f"0.4 * ({text})" for text in texts]
    text = f'{top}\nobservations = {{p = "sin(a) + b", q = "c", one = 1}}\n'
    text += "actions = {u.limits = [-0.2, 0.3], v.limits = [-inf, inf]}\n"
    for name, dynamics, low, noise in zip(
        "abc", texts, rng.uniform(-1, 1, 3), (0, 0.02, 0), strict=True
    ):
        initial = [low.item(), low.item() + (0.04, 0)[seed % 8 == 1]]
        text += f'states.{name}.dynamics = "{dynamics}"\n'
        text += f"states.{name}.initial = {initial}\nstates.{name}.disturbance = {noise}\n"
    codes = [compile(text.replace("^", "**"), "", "eval") for text in texts]

    def rates(x, action, push):
        names = dict(zip("abcuv", [*x, *action], strict=True))
        return np.array([eval(code, PYTHON, names) for code in codes]) + push * np.eye(3)[1]

    return text, rng.normal(0, 0.4, (2, 4)), rates


def simulated(plant, law, rates, start, gain, pushes):
    """The states [steps, 21, n] from each sample to the next."""
    x, dt, periods = start, plant.interface.dt, []
    for push in pushes:
        action = gain * law(np.array([np.sin(x[0]) + x[1], x[2], 1]))
        if plant.continuous:
            times = np.linspace(0, dt, 21)
            path = solve_ivp(
                lambda _, y, a=action, w=push: rates(y, a, w),
                (0, dt),
                x,
                "DOP853",
                times,
                rtol=1e-11,
                atol=1e-13,
            ).y.T
        else:
            path = np.tile(
                x + dt * rates(x, action, push) if dt else rates(x, action, push), (21, 1)
            )
        periods.append(path)
        x = path[-1]
    return np.array(periods)


@pytest.mark.parametrize("seed", range(16))
@np.errstate(all="ignore")
def test_every_trajectory_lies_inside_the_flowpipe(seed):
    text, matrix, rates = random_loop(seed)
    plant, rng, steps = plant_of(text), np.random.default_rng(seed), 12
    law, margin = law_for(plant, matrix), 0.05 * (seed % 8 != 1)
    pipe = flowpipe(ClosedLoop(plant, law, margin), substeps=4 if plant.continuous else 1)
    hulls, samples = zip(
        *((pipe.advance().hull[:, 0], pipe.sets) for _ in range(steps)), strict=True
    )
    hulls, directions = np.array(hulls), rng.normal(size=(60, 3))
    assert np.ptp(hulls[:4], axis=1).max() < 3  # or else it would say nothing
    for start in np.choose(rng.integers(0, 2, (5, 3)), plant.initial):
        pushes = 0.02 * np.sign(rng.normal(rng.choice([-3, 0, 3]), 1, steps))
        path = simulated(plant, law, rates, start, 1 + rng.choice([-margin, margin]), pushes)
        assert not ((path < hulls[:, :1] - 1e-9) | (path > hulls[:, 1:] + 1e-9)).any()
        for x, own in zip(path[:, -1], samples, strict=True):
            assert not excess(own, x, directions) > 1e-9


@np.errstate(all="ignore")
def test_the_integrators_own_error_is_enclosed_and_falls_with_the_square_of_the_substep():
    """From one point, so that there is no other error: x(1) is tan(1)."""
    loop, widths = loop_of(continuous(1, x=("1 + x^2", 0, 0))), []
    for substeps in (32, 128):
        pipe = flowpipe(loop, substeps=substeps)
        pipe.advance()
        widths.append(pipe.sets.region.radius[0, 0])
        assert abs(pipe.sets.centre[0, 0] - np.tan(1)) <= widths[-1]
    assert 12 < widths[0] / widths[1] < 24
