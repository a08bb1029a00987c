import shlex

import control
import numpy as np
import pytest
import torch

import distill
from distill import LinearController
from distill.fitting.safe import synthesis
from distill.fitting.safe.closed_form import ClosedForm
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.verification.verdicts import Proved, Refuted, Unknown
from distill.verification.verify import verify
from tests.helpers import (
    FIXTURES,
    QUICK,
    controller_for,
    law_for,
    linear_toml,
    lqr,
    plant_of,
    write,
)
from tests.proving import requiring, try_proof

SMALL = {"episodes": 64, "eval_episodes": 16}


def scalar(a, weight, bias=0.0, **options):
    return controller_for(plant_of(linear_toml([[a]], [[1]], **options)), [[weight, bias]])


@pytest.mark.parametrize(
    ("law", "verdict"),
    [
        (scalar(1, -0.5, safe=1), "proved"),  # starts on the edge
        (scalar(1, -0.001, 0.00199, safe=2), "proved"),  # comes to rest just inside
        (scalar(1, -0.001, 0.00201, safe=2), "refuted"),  # stable, and drifts out slowly
        (scalar(1, 0.001, safe=2), "refuted"),
        (scalar(1, -0.5, safe=2, disturbance=0.999), "proved"),
        (scalar(1, -0.5, safe=2, disturbance=1.001), "refuted"),  # only the worst noise fails
        (scalar(1, -0.5, safe=2, disturbance=1.6), "refuted"),
        (scalar(1.1, -1.1, safe=2, limit=0.15), "proved"),  # saturates, and recovers
        (scalar(1.1, -1.1, safe=2, limit=0.09), "refuted"),  # would be safe without its limits
        (scalar(0.5, 100, safe=2, limit=0.9), "proved"),  # saturated for ever
        (scalar(1, 0, safe=2), "unknown"),  # safe, but it does not contract
    ],
)
@pytest.mark.slow
def test_verdicts_that_can_be_worked_out_by_hand(law, verdict):
    assert distill.certify(law).verdict == verdict


def test_a_controllers_own_tighter_limits_count():
    law = scalar(1.1, -1.1, safe=2)
    assert distill.certify(law).verdict == "proved"
    weak = scalar(1.1, -1.1, safe=2, limit=0.09)
    assert distill.certify(weak, env=write("p.toml", law.env["toml"])).verdict == "refuted"


def test_a_free_running_state_that_nothing_reads_does_not_block_a_proof():
    text = linear_toml([[1, 1], [0, 1]], [[0], [1]], safe=2).replace("safe = [-2, 2]\n", "", 1)
    assert distill.certify(controller_for(plant_of(text), [[0, -0.5, 0.1]])).verdict == "proved"


def random_loop(rng, strength=1):
    n, m = rng.integers(1, 5), rng.integers(1, 3)
    A, B = np.eye(n) * rng.uniform(0.5, 1) + rng.normal(0, 0.25, (n, n)), rng.normal(0, 1, (n, m))
    options = {"safe": rng.uniform(1, 3), "limit": strength * 10 ** rng.uniform(-1, 0.7)}
    plant = plant_of(linear_toml(A, B, disturbance=rng.choice([0, 0.1]), **options))
    weights = -lqr(A, B) * rng.uniform(0.4, 1.6, (m, n))
    return plant, np.column_stack([weights, rng.normal(0, 0.1, m)])


@pytest.mark.slow
def test_no_proof_is_contradicted_and_every_counterexample_replays():
    rng, counts = np.random.default_rng(0), {"proved": 0, "saturating": 0, "replayed": 0}
    for _ in range(90):
        plant, matrix = random_loop(rng)
        law, loop = controller_for(plant, matrix), ClosedLoop(plant, law_for(plant, matrix))
        if isinstance(verdict := verify(loop, 10_000, device="cpu"), Proved):
            x = np.vstack(
                [rng.choice([-1, 1], (300, plant.states)), OpenLoop(plant).starts(np.arange(100))]
            )
            counts["proved"] += 1
            counts["saturating"] += (np.abs(law(x)) == plant.interface.actions.high).any()
            push = rng.choice([-1, 1], x.shape)
            for _ in range(300):  # the noise sits at its bounds, and flips now and then
                push *= rng.choice([1, -1], x.shape, p=[0.85, 0.15])
                x = (
                    x @ plant.dynamics.A.T
                    + law(x) @ plant.dynamics.B.T
                    + push * plant.dynamics.D.sum(1)
                )
                assert plant.safe.holds(x).all()
        elif isinstance(verdict, Refuted):
            found = verdict.violation
            options = {"state": found.state, "reset_seed": found.reset_seed, **verdict.replay}
            assert distill.evaluate(law, **options).student.safe_rate == 0
            counts["replayed"] += 1
    assert min(counts.values()) >= 10, counts


def never_leaves(plant, matrix):
    """The exact worst case of the unclipped loop, one step after another."""
    f, W, b = plant.dynamics, matrix[:, :-1], matrix[:, -1]
    M = f.A + f.B @ W
    if np.abs(np.linalg.eigvals(M)).max() >= 1:
        return False
    centre, seen, pushed = np.zeros(len(M)), np.eye(len(M)), 0
    for _ in range(2000):
        if (np.abs(centre) + np.abs(seen).sum(1) + pushed > plant.safe.high).any():
            return False
        centre, seen, pushed = M @ centre + f.B @ b, seen @ M, pushed + np.abs(seen @ f.D).sum(1)
    return True


@pytest.mark.slow
def test_the_searchs_batched_bound_is_the_worst_case_and_what_it_passes_is_proved():
    rng, passed = np.random.default_rng(1), 0
    for _ in range(60):
        plant, matrix = random_loop(rng, strength=1e4)
        loop = ClosedLoop(plant, law_for(plant, matrix))
        margins = ClosedForm(loop, torch.device("cpu")).margins(loop.law[None].map(torch.tensor))
        fine = bool((margins >= 0).all())
        assert fine == never_leaves(plant, matrix)
        assert not (fine and margins.min() > 0.02) or isinstance(try_proof(loop), Proved)
        passed += fine
    assert 10 <= passed <= 50


@pytest.mark.slow
@pytest.mark.parametrize(("safe", "further"), [(3, 1.05), (1, 1.5)])
def test_a_large_unstable_imitation_is_made_safe_near_its_teacher(safe, further):
    """Each of six states grows by itself, and its teacher does next to nothing. The least gain
    that is safe is u = −0.02 x / 0.95. In the box of 1 the starts lie on its faces."""
    write("six.toml", linear_toml(1.02 * np.eye(6), np.eye(6), safe=safe))
    law = distill.fit("six.toml", lambda x: 1e-3 * x, goal="safe", episodes=64, eval_episodes=8)
    assert law.safety == "proved"
    assert np.linalg.norm(law.weights) <= further * np.linalg.norm(0.02 / 0.95 * np.eye(6))


def test_margins_and_equilibrium_by_hand():
    result = distill.certify(scalar(1, -0.5, 0.1, safe=2))
    assert result.spectral_radius == 0.5 and result.equilibrium == pytest.approx([0.2])
    assert result.gain_margin == pytest.approx([0, 4])
    # x' = x − k x(t − d) is stable for k < 2 sin(π / (4d + 2)).
    assert 2 * np.sin(np.pi / (4 * result.delay_margin + 2)) == pytest.approx(0.5)
    assert distill.certify(scalar(1.2, -0.5, safe=2)).gain_margin == pytest.approx([0.4, 4.4])


def test_python_control_gets_the_same_poles(pendulum):
    system, result = distill.closed_loop_system(pendulum), distill.certify(pendulum)
    assert system.dt == 0.01 and system.state_labels == ["angle", "angular_velocity"]
    assert np.abs(control.poles(system)).max() == pytest.approx(result.spectral_radius)


def test_sampling_never_proves():
    law = controller_for(str(FIXTURES / "plant_format1.toml"), [[-30, -15, 0]])
    result = distill.certify(law, budget=1)
    assert result.verdict == "unknown" and "no simulated start failed" in result.reason
    assert result.spectral_radius == pytest.approx(
        distill.certify(law, env="pendulum").spectral_radius
    )


def test_the_printed_command_replays_the_counterexample(cli):
    controller_for("pendulum", [[-10.2, -3, 0]]).save("c.json")
    command = cli("certify", "c.json", "--margin", 0.1, status=1).out.splitlines()[-1]
    run = cli(*shlex.split(command)[1:], "--json", "--trajectories", "t.csv").json
    assert run["student"]["safe_rate"] == 0
    assert np.abs(np.genfromtxt("t.csv", delimiter=",")[-1, 2:4]).max() > 0.5


@pytest.mark.parametrize("optimizer", ["es", "nes", "cem"])
@pytest.mark.slow
def test_the_closest_safe_gain_is_the_analytic_one(optimizer):
    """x' = 1.2 x + g w x stays in its box exactly when w ≤ −0.2 / g, and g may be 0.95."""
    write("p.toml", linear_toml([[1.2]], [[1]], safe=1))
    fitted = distill.fit(
        "p.toml", lambda x: -0.1 * x, goal="safe", optimizer=optimizer, bias=False, **SMALL
    )
    assert fitted.safety == "proved"
    assert fitted.weights.item() == pytest.approx(-0.2 / 0.95, rel=5e-3)


def test_safety_that_needs_saturation_is_found():
    write("p.toml", linear_toml([[1.1]], [[1]], safe=1.5, limit=0.12))
    fitted = distill.fit("p.toml", lambda x: 0.1 - x, goal="safe", **SMALL)
    assert fitted.safety == "proved" and fitted.weights.item() < -0.5


@pytest.mark.slow
def test_a_nonlinear_plant_with_disturbance_is_made_safe():
    text = (
        (FIXTURES / "plant_format1.toml")
        .read_text()
        .replace("disturbance = 0.0", "disturbance = 2")
    )
    fitted = distill.fit(write("p.toml", text), lambda x: x @ [-9.0, -2.0], goal="safe", **SMALL)
    assert fitted.safety != "unsafe" and fitted.metrics["teacher"]["safe_rate"] < 1
    corners = [[a, b] for a in (-0.35, 0.35) for b in (-0.35, 0.35)]
    with pytest.warns(distill.DistillWarning, match="Python object"):
        run = distill.evaluate(fitted, state=corners, episodes=100, horizon=2000, gain=0.95)
    assert run.student.safe_rate == 1


@pytest.mark.parametrize(("covered", "safety"), [(9, "proved"), (1, "sampled")])
@pytest.mark.slow
def test_a_second_search_is_made_where_a_proof_came_near_its_end(covered, safety, monkeypatch):
    """The prover is made to give up on every law of the first search, at that step of ten."""
    text = """
        cost = "x^2"
        unsafe_cost = 100
        horizon = 10
        states.x = {dynamics = "sin(x) + u", initial = [-1, 1]}
        actions.u.limits = [-1, 1]
    """
    search, again = synthesis.Synthesis._from_scratch, []

    def giving_up(prover):
        def prove(*args, **options):
            found = prover(*args, **options)
            withheld = isinstance(found, Proved) and not again
            return Unknown("gave up", covered, sampled=True) if withheld else found

        return prove

    for name in ("attempt", "verify"):
        monkeypatch.setattr(synthesis, name, giving_up(getattr(synthesis, name)))
    monkeypatch.setattr(
        synthesis.Synthesis, "_from_scratch", lambda *args: again.append(args) or search(*args)
    )
    path = write("p.toml", requiring(text, "abs(x) <= 1.5", "during = [0, 10]"))
    fitted = distill.fit(path, lambda x: -0.5 * x + 0.1 * x**3, goal="safe", **SMALL)
    assert fitted.safety == safety and len(again) == (safety == "proved")
    assert distill.certify(fitted, margin=0.05).verdict == "proved"


@pytest.mark.slow
def test_where_nothing_is_safe_it_says_so_and_saves_its_best(cli):
    write("p.toml", linear_toml([[2]], [[1]], safe=1.5, limit=0.1))
    torch.save({"weight": -torch.ones(1, 1)}, "t.pt")
    ran = cli("fit", "p.toml", "--teacher", "t.pt", "--goal", "safe", *QUICK, status=1)
    assert "UNSAFE" in ran.out and LinearController.load("controller.json").safety == "unsafe"


def test_refine_keeps_a_safe_controller_safe():
    def teacher(x):
        return x @ [-12.0, -3.0] + 3 * x[:, 0] ** 2

    fitted = distill.fit("pendulum", teacher, goal="safe", **SMALL)
    refined = distill.refine(fitted, [0.1, 0.1], teacher=teacher, weight=1, **SMALL)
    assert refined.safety == distill.certify(refined, margin=0.05).verdict == "proved"
    assert refined.metrics["after"]["local_distance"] < refined.metrics["before"]["local_distance"]


@pytest.mark.parametrize("name", ["cartpole", "pendulum"])
@pytest.mark.slow
def test_least_squares_is_refuted(name, data):
    fitted = distill.fit(
        name, data / "ddpg" / f"{name}.safetensors", optimizer="lstsq", eval_episodes=2
    )
    assert distill.certify(fitted).verdict == "refuted"
