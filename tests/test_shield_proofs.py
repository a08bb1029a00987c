"""The proof of a shield's rows, against linear programs and against a hostile proposer."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linprog

import distill
from distill.laws.shield import Shield
from distill.loops.shielded import BandedLoop
from distill.verification.reach.budget import Budget
from distill.verification.reach.cover import Cover
from distill.verification.reach.cuts import Cuts
from distill.verification.reach.passing import NoPolytope, PassingPairs
from distill.verification.reach.problem import Problem
from distill.verification.stored import stored_loop
from distill.verification.verdicts import Proved, Refuted
from distill.verification.verify import verify
from tests.helpers import controller_for, linear_toml, lqr, write
from tests.proving import loop_of, requiring, try_proof


def closes(loop, rows, budget=60_000):
    """By the prover alone, so that no simulation can hide a false proof."""
    shield = Shield(np.array(rows, float))
    if (leeway := shield.leeway(loop.law)) is not None:
        return isinstance(try_proof(BandedLoop.of(loop, leeway), budget), Proved)
    with np.errstate(all="ignore"):
        problem = replace(Problem.of(loop, Budget(budget)), parametric=bool(loop.constants))
        try:
            cover = Cover(problem, PassingPairs.of(problem, shield), 300, must_settle=True)
        except NoPolytope:
            return False
        list(cover.rounds())
    return cover.stop is None


def widened(rows, factor):
    """About the origin, where these loops rest."""
    return np.column_stack([rows[:, :-1], factor * rows[:, -1]])


@pytest.mark.parametrize("seed", range(6))
def test_the_batched_programs_bound_highs_from_above_and_closely(seed):
    rng = np.random.default_rng(seed)
    size, count = 2 + 3 * seed, 5 + 20 * seed
    rows = rng.normal(size=(4, count, size))
    rows[1] = np.cumsum(rows[1], 0) * 10.0 ** rng.integers(-6, 6, (count, 1))  # nearly parallel
    rows[2, count // 2 :] = rows[2, 0]  # degenerate
    offsets = rng.uniform(0, 0.5, (4, count)) * np.abs(rows).sum(2)
    rows[3, 1], offsets[3, 1] = -rows[3, 0], -offsets[3, 0] - 0.1  # empty
    sets, objectives = rng.integers(4, size=40), rng.normal(size=(40, size))
    objectives[::5] = -rows[sets[::5], 2]
    found = Cuts.of(rows, offsets).solve(sets, objectives).most
    for index, objective, most in zip(sets, objectives, found, strict=True):
        unit, scales = np.abs(objective).sum(), np.abs(rows[index]).sum(1)
        cuts = -rows[index] / scales[:, None], offsets[index] / scales
        exact = linprog(-objective / unit, *cuts, bounds=(-1, 1))
        if index == 3:
            assert exact.status == 2 and most < -unit
        else:
            assert -1e-9 <= most / unit + exact.fun <= 1e-4


class Bench:
    """A random plant and its oracle: x' = A x + p B u + bend · x₀² e₁ + w, with y = x + v."""

    def __init__(self, seed, kind):
        rng = self.rng = np.random.default_rng(seed)
        n, m = 2 + seed % 2, 1 + (seed % 3 == 0)
        self.A, self.B = np.eye(n) + 0.25 * rng.normal(size=(n, n)), 0.5 * rng.normal(size=(n, m))
        self.K, self.limit = lqr(self.A, self.B), 0.6 if kind == "saturating" else 5.0
        self.bend, self.late = 0.15 * (kind == "nonlinear"), kind == "late"
        self.spread, self.noise = 0.1 * (kind == "uncertain"), 0.01 * (kind in ("noisy", "late"))
        self.K = self.K / (1 + self.late)
        lines = ["horizon = 60", "[parameters]"]
        lines += ["p = [0.9, 1.1]" if self.spread else "p = 1"]
        for i in range(n):
            terms = [f"{a!r} * x{j}" for j, a in enumerate(self.A[i].tolist())]
            terms += [f"p * {b!r} * u{j}" for j, b in enumerate(self.B[i].tolist())]
            terms += [f"{self.bend} * x0^2"] if i == 1 and self.bend else []
            lines += [f"[states.x{i}]", f'dynamics = "{" + ".join(terms)}"', "safe = [-1, 1]"]
            lines += ["initial = [-0.03, 0.03]", f"disturbance = {self.noise / 2}"]
        for j in range(m):
            lines += [f"[actions.u{j}]", f"limits = [{-self.limit}, {self.limit}]"]
            lines += ["delay = 1"] if self.late else []
        lines += ["[sensors]"]
        lines += [f'y{i} = {{ reads = "x{i}", noise = {self.noise} }}' for i in range(n)]
        self.law = controller_for(
            write("bench.toml", "\n".join(lines)), np.c_[-self.K, np.zeros(m)]
        )

    def step(self, x, u, p):
        bend = self.bend * x[..., :1] ** 2 * np.eye(x.shape[-1])[1]
        return x @ self.A.T + p * u @ self.B.T + bend

    def fallback(self, y):
        return (-y @ self.K.T).clip(-self.limit, self.limit)

    def guard(self, rows, y, proposed):
        own, proposed = np.broadcast_arrays(self.fallback(y), proposed)
        y = np.broadcast_to(y, (*own.shape[:-1], y.shape[-1]))
        a, b = (np.concatenate([y, u], -1) @ rows[:, :-1].T + rows[:, -1] for u in (own, proposed))
        share = np.where(b < 0, a / (a - b), 1).min(-1)
        share = np.where((b >= 0).all(-1), 1, np.where((a >= 0).all(-1), share, 0))
        return own + share[..., None] * (proposed - own)

    @np.errstate(all="ignore")
    def peak_under_the_worst_proposer(self, rows, episodes=48):
        """Each step tries many proposals, and takes the one whose recovery goes furthest along the
        episode's aim. Noise and disturbances are at their bounds."""
        rng, (n, m) = self.rng, self.B.shape
        x, queued = rng.choice([-0.03, 0.03], (episodes, n)), np.zeros((episodes, m))
        p, peak = 1 + self.spread * rng.choice([-1, 1], (episodes, 1)), 0
        for step in range(120):
            if step % 20 == 0:
                aim = np.eye(n)[rng.integers(n, size=episodes)] * rng.choice([-1, 1], (episodes, 1))
            y = x + self.noise * np.where(aim, -aim, rng.choice([-1, 1], x.shape))
            tried = self.guard(rows, y, self.limit * rng.uniform(-2, 2, (16, 1, m)).clip(-1, 1))
            ahead, waiting, u, furthest = x, queued, tried, -np.inf
            for _ in range(6):
                ahead, waiting = self.step(ahead, waiting if self.late else u, p), u
                u, furthest = self.fallback(ahead), np.maximum(furthest, (ahead * aim).sum(-1))
            furthest = furthest + 0.3 * (ahead * aim).sum(-1)
            u = tried[furthest.argmax(0), np.arange(episodes)]
            x, queued = self.step(x, queued if self.late else u, p) + self.noise / 2 * aim, u
            peak = max(peak, np.nan_to_num(np.abs(x).max(), nan=np.inf))
        return peak


KINDS = "plain", "saturating", "nonlinear", "uncertain", "noisy", "late"


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_no_proposer_gets_out_and_rows_that_let_one_out_are_never_proved(kind, seed):
    bench = Bench(seed, kind)
    shielded = distill.shield(bench.law, margin=0, episodes=2)
    rows, loop = shielded.shield.rows, replace(stored_loop(shielded, None), shield=None)
    assert closes(loop, rows, 600_000)
    assert 0.2 < bench.peak_under_the_worst_proposer(rows) <= 1
    factors = (1.05**power for power in range(1, 100))
    factor = next(k for k in factors if bench.peak_under_the_worst_proposer(widened(rows, k)) > 1)
    assert not closes(loop, widened(rows, factor))


@pytest.mark.parametrize("seed", range(6))
def test_rows_are_proved_up_to_the_exact_edge_and_not_beyond(seed):
    """Without saturation, the worst of each bound at each step is a linear program."""
    bench = Bench(seed, "plain")
    (n, m), M = bench.B.shape, bench.A - bench.B @ bench.K
    loop = loop_of(linear_toml(bench.A, bench.B, 0.03, 1, 1e3), *np.c_[-bench.K, np.zeros(m)])
    looks = [np.eye(n, n + m)] + [
        np.linalg.matrix_power(M, t) @ np.c_[bench.A, bench.B] for t in range(60)
    ]
    normals = np.vstack(looks[:3])  # too few, so that the worst case is some steps later
    rows = np.column_stack([np.vstack([normals, -normals]), np.ones(2 * len(normals))])
    programs = (
        linprog(-h, -rows[:, :-1], rows[:, -1], bounds=(None, None)) for h in np.vstack(looks)
    )
    edge = 1 / max(-program.fun for program in programs)
    assert closes(loop, widened(rows, 0.999 * edge))
    assert not closes(loop, widened(rows, 1.001 * edge))


@pytest.mark.parametrize(("share", "holds"), [(0.9, True), (1.001, False)])
def test_a_band_is_proved_up_to_its_exact_worst_case(share, holds):
    """x' = x + u under u = −x / 2 + d settles at 2 d."""
    loop = loop_of(linear_toml([[1]], [[1]], initial=0.1, safe=1), [-0.5, 0])
    rows = Shield.around(loop.law, np.array([0.5 * share])).rows
    assert closes(loop, rows) == closes(loop, rows * [[4], [0.125]]) == holds


def test_only_rows_that_follow_the_law_exactly_are_a_band():
    law = loop_of(linear_toml([[1]], [[1]], initial=0.1, safe=1), [-0.5, 0.25]).law
    rows = Shield.around(law, np.array([0.125])).rows
    np.testing.assert_allclose(Shield(rows).leeway(law), [[-0.125], [0.125]])
    assert Shield(rows[:1]).leeway(law) is None
    assert Shield(rows + np.array([1e-15, 0, 0])).leeway(law) is None


BOX = [[1, 0, 0.5], [-1, 0, 0.5], [0, 1, 0.2], [0, -1, 0.2]]


@pytest.mark.parametrize(
    ("change", "holds"),
    [
        (lambda text: text, True),
        (lambda text: requiring(text, "abs(x0) <= 0.71"), True),
        (lambda text: requiring(text, "abs(x0) <= 0.69"), False),
        (lambda text: requiring(text, "abs(x0) <= 0.69", "during = [0, 30]"), False),
        (lambda text: requiring(text, "abs(x0) <= 0.69", "during = [5, inf]"), True),
        (lambda text: requiring(text, "abs(u0) <= 0.34"), False),  # the law's answer to x = 0.7
        (lambda text: text + '[sensors]\ny = { reads = "x0", noise = 0.15 }', True),
        (lambda text: text + '[sensors]\ny = { reads = "x0", noise = 0.301 }', False),
        (lambda text: text + '[sensors]\ny = { reads = "x0", resolution = 0.3 }', True),
        (lambda text: text + '[sensors]\ny = "sin(3 * x0)"', False),  # it comes back at x = 1
        (lambda text: text.replace("disturbance = 0.0", "disturbance = 0.301"), False),
        (lambda text: text + "delay = 1", False),
    ],
)
def test_all_of_the_bench_is_inside_the_proof(change, holds):
    """From |y| ≤ 0.5 and |u| ≤ 0.2, x' = x + u gets to 0.7."""
    loop = loop_of(change(linear_toml([[1]], [[1]], initial=0.1, safe=1)), [-0.5, 0])
    assert isinstance(verify(replace(loop, shield=Shield(np.array(BOX, float)))), Proved) == holds


def test_a_failure_between_samples_is_refuted():
    """A throw that is back within the bound at the next sample."""
    text = 'dt = 1\n[states.x]\ndynamics = "v"\ninitial = [0, 0]\nsafe = [-1, 1]\n'
    text += '[states.v]\ndynamics = "u"\ninitial = [0, 0]\n[actions.u]\nlimits = [-20, 20]\n'
    loop = loop_of(text, [-1, -1.5, 0])
    normals = np.array([[10, 0, 0], [10, 10, 5], [0, 0.2, 0], [0, 0, 0.1]])
    rows = np.column_stack([np.vstack([normals, -normals]), np.ones(8)])
    found = verify(replace(loop, shield=Shield(rows)))
    assert isinstance(found, Refuted) and found.violation.time < 1


def test_rows_that_leave_a_state_unbounded_are_not_proved():
    text = linear_toml([[0.5, 1e-9], [0, 0.5]], [[1], [0]], initial=0.1, safe=1)
    text = "".join(text.rsplit("safe = [-1, 1]", 1))
    rows = np.insert(BOX, 1, 0, axis=1)
    verdict = verify(replace(loop_of(text, [-0.1, 0, 0]), shield=Shield(rows)))
    assert "do not bound x1" in verdict.reason
