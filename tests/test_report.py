import base64
import html
import io
import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import distill
from distill.evaluation.figures import Figures, Point, to_history
from distill.reporting import pages
from distill.reporting.search import convergence
from tests.helpers import QUICK, controller_for, linear_toml, shared_fit, write
from tests.toy_envs import Ledge, Reaching


def titles():
    return re.findall(r'<img alt="([\w ]+)"', Path("r.html").read_text("utf-8"))


def pictures():
    page = Path("r.html").read_text("utf-8")
    assert not re.search(r"https?:|<script|<link", page)
    found = re.findall(r'alt="([\w ]+)" src="data:image/png;base64,([^"]+)"', page)
    assert all(imread(io.BytesIO(base64.b64decode(data))).std() > 0.02 for _, data in found)
    return [title for title, _ in found]


def first_screen(controller, pixels=False, **options):
    """The text above the first plot. The plots are made, but only rendered where asked."""
    with nullcontext() if pixels else mock.patch.object(pages, "_render", return_value=b""):
        distill.report(controller, "r.html", **options)
    top = Path("r.html").read_text("utf-8").partition("</style>")[2].partition("<h2>")[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", top)).split())


def texts_drawn(controller, **options):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        distill.report(controller, "r.svg", **options)
    return [node.text or "" for node in ElementTree.parse("r.svg").iterfind(".//{*}text")]


def test_a_plant_has_every_plot_and_names_stay_text(cli):
    cli("fit", "pendulum", "--names", r"<script>,$\frac$", "--report", "r.html", *QUICK)
    assert pictures() == [
        *("Returns", "Convergence", "Trajectories", "Actions over time", "Actions"),
        *("Coefficients", "Eigenvalues"),
    ]


@pytest.mark.slow
def test_discrete_actions_a_bare_matrix_and_a_log(cli):
    matrix = write("m.csv", "0,0,-3,-1,0\n0,0,3,1,0")
    shown = first_screen(matrix, env="CartPole-v1", episodes=1)
    assert "push_right if 6*pole_angle + 2*pole_rate > 0, else push_left" in shown
    assert "Not compared with a teacher." in shown
    assert titles() == ["Returns", "Trajectories", "Actions over time", "Coefficients"]
    distill.report(matrix, "r.html", env="CartPole-v1", teacher=lambda x: x[:, 2] > 0, episodes=1)
    assert pictures() == ["Returns", "Trajectories", "Actions over time", "Actions", "Coefficients"]
    np.savetxt("log.csv", np.random.default_rng(0).normal(size=(20, 3)), delimiter=",")
    cli("fit", "--data", "log.csv")
    assert "Never run in closed loop." in first_screen("controller.json", pixels=True)
    assert pictures() == ["Convergence", "Coefficients"]


@pytest.mark.slow
def test_an_image_is_a_landscape_page_whose_star_is_the_delivered_law(pendulum):
    distill.report(pendulum, "r.png", episodes=5)
    height, width, _ = imread("r.png").shape
    assert width > 1.15 * height
    fitted = distill.load(pendulum)
    moved = replace(fitted, weights=1.5 * fitted.weights)  # its stored figures no longer hold
    distance, drawn = (
        distill.evaluate(moved, episodes=5).policy_distance,
        texts_drawn(moved, episodes=5),
    )
    assert f"delivered: {distance:.4g}" in drawn and not any("least squares" in t for t in drawn)


@pytest.mark.slow
def test_the_return_curve_has_the_teachers_line_and_the_chosen_controller():
    def teacher(x):
        return -x

    options = {"teacher": teacher, "env": lambda: Ledge(prize=1), "horizon": 20}
    fitted = distill.fit(goal="return", budget=20_000, workers=1, **options)
    figures, drawn = fitted.metrics, texts_drawn(fitted, **options)
    assert f"teacher: {figures['teacher']['return_mean']:.5g}" in drawn
    assert f"delivered: {figures['student']['return_mean']:.5g}" in drawn
    assert "distance to the teacher" not in drawn
    assert figures["found_at_step"] in [point.get("steps") for point in fitted.history]


def test_a_stage_has_no_line_across_another():
    stages = ["return"] * 2 + ["DAgger"] * 3 + ["return"] * 2
    points = [Point(stage, at, "return", at**2) for at, stage in enumerate(stages, 1)]
    stored = to_history(sorted(points, key=lambda point: point.stage))
    controller, figure = replace(controller_for("pendulum", [[0, 0, 0]]), history=stored), Figure()
    convergence(controller, Figures(), Figures()).draw(figure)
    lines = {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}
    np.testing.assert_array_equal(lines["stage: return"], [1, 4, np.nan, np.nan, np.nan, 36, 49])


@pytest.mark.slow
class TestVerdict:
    def test_a_proof_comes_with_the_law_and_both_returns(self):
        fitted = shared_fit("cartpole", goal="safe")
        run, shown = distill.evaluate(fitted, episodes=1), first_screen(fitted, episodes=1)
        assert "Proved safe." in shown and f"force = clip({fitted.weights[0, 0]:.4g}*" in shown
        assert f"controller's return {run.student.return_mean:.5g}" in shown
        assert f"teacher's return {run.teacher.return_mean:.5g}" in shown

    @pytest.mark.parametrize(
        ("pole", "safe", "gain", "verdict"),
        [
            (1.5, 5, 0.0, "Not safe. Unstable at rest. Clearly worse than its teacher."),
            (1.5, 5, -1.0, "Not proved safe. About as good as its teacher."),
            (0.9, None, 0.11, "Unstable at rest. Clearly worse than its teacher."),
        ],
    )
    def test_on_a_plant(self, pole, safe, gain, verdict):
        plant = write("p.toml", linear_toml([[pole]], [[1]], safe=safe))
        law = controller_for(plant, [[gain, 0]])
        shown = first_screen(law, pixels=not gain, teacher=lambda x: -x, episodes=200)
        assert f"for p {verdict}" in shown

    def test_a_like_return_does_not_hide_fewer_successes(self):
        idle = distill.LinearController.from_matrix([[0, 0]], Reaching)
        shown = first_screen(idle, env=Reaching, teacher=lambda x: -x, episodes=10)
        assert "Succeeds less often. About as good as its teacher." in shown

    def test_a_gap_in_every_episode_is_clear_however_much_the_starts_differ(self):
        plant = write("p.toml", linear_toml([[0.6]], [[1]]))
        options = {"teacher": lambda x: -0.33 * x, "episodes": 8}
        run = distill.evaluate(law := controller_for(plant, [[-0.1, 0]]), **options)
        assert run.teacher.return_mean - run.student.return_mean < 2 * np.hypot(
            run.teacher.return_stderr, run.student.return_stderr
        )
        assert "Clearly worse" in first_screen(law, **options)
