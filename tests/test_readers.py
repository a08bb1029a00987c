"""States, tables and logs as people and spreadsheets save them."""

import resource
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill import DistillError, DistillWarning, LinearController
from distill.readers.states import parse_states
from distill.readers.tables import parse_table
from tests.helpers import controller_for, write

NAMES = ("angle", "rate")


@pytest.mark.parametrize(
    "text",
    ["-0.1,0", "-0.1 0", "[-0.1, 0]", "[-0.1; 0]", "(-1e-1,0,)", "−0.1, +0", " -.1\t0. ",
     "angle=-0.1,rate=0", "rate = 0; angle = −0.1", [-0.1, 0], {"rate": 0, "angle": -0.1},
     torch.tensor([[-0.1], [0]], dtype=torch.float64)],
)  # fmt: skip
def test_every_way_to_type_a_state(text):
    assert parse_states(text, NAMES).tolist() == [[-0.1, 0]]


@pytest.mark.parametrize(
    ("text", "naming"),
    [
        ("1,2,3", "angle, rate"),
        ("1,,2", "found ''"),
        ("1,nan", "NaN"),
        ("0,1; 0,2", "point"),
        ("", "number"),
        ("angel=1,rate=0", "'angle'"),
        ("angle=1", "each of"),
        ("angle=1,angle=2", "each of"),
        ("s.csv", "exist"),
    ],
)
def test_states_that_cannot_be_read(text, naming):
    with pytest.raises(DistillError, match=naming):
        parse_states(text, NAMES)


def test_a_state_outside_the_box_gets_a_warning(pendulum):
    with pytest.warns(DistillWarning, match="angle <= 0.5"):
        distill.evaluate(pendulum, state="0.6,0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1\n2,0.25",
        "angle,rate\r\n0.5,-1\r\n2,0.25\r\n",
        "Rate (rad/s);Angle [rad]\n-1;0,5\n0,25;2\n;\n",
        "sep=;\nMy states;\n\nangle;rate\n5,0E-01;−1\n2;0,25",
        '"angle","rate",\n"0,5","-1",\n"2","0,25",\n,,\n',
        "# comment\ntime\tangle\trate\n12:00\t0.5\t-1\n12:01\t2\t0.25",
        "rate,angle\nrad/s,rad\n-1,0.5\n0.25,2",
        "# rate,angle\n-1,0.5\n0.25,2",
        "   5.0e-01  -1.0e+00\n   2.0e+00   2.5e-01\n",
    ],
)
def test_files_of_states(text, encoding):
    Path("s.csv").write_bytes(text.encode(encoding))
    assert parse_states("s.csv", NAMES).tolist() == [[0.5, -1], [2, 0.25]]


@pytest.mark.parametrize(
    ("text", "naming"),
    [
        ("1,2\n3,x\n5,6", "line 2, column 2.*'x'"),
        ("1,x\n3,4\n5,6", "line 1, column 2"),
        ("angle,rate\n1,2\n3\n5,6", "line 3, column 'rate'.*nothing"),
        ("angle,rate\n0,5,1,5\n0,5,1,5", "semicolons"),
        ("1.234;2,5\n3;4", "decimal"),
        ("angle,rate\n", "no rows"),
        ("#DIV/0!,2\n3,4", "line 1, column 1"),
        ("(1.5),(2)\n3,4", "line 1, column 1"),
        ("angle\n1\n2", "expected the columns"),
    ],
)
def test_ambiguous_or_broken_tables_name_the_place(text, naming):
    with pytest.raises(DistillError, match=naming):
        parse_states(write("s.csv", text), NAMES)


NOISE = st.lists(
    st.sampled_from([*'01.,;-−e ="\t\n\r[]#\0', "angle", "rate", "nan", "1e999", "٣"]), max_size=30
).map("".join)


@given(NOISE)
def test_any_text_gives_finite_states_or_a_message(text):
    with suppress(DistillError):
        states = parse_states(text, NAMES)
        assert states.shape[1] == 2 and np.isfinite(states).all()


@given(NOISE)
def test_any_text_gives_a_finite_table_or_a_message(text):
    with suppress(DistillError):
        values = parse_table(text, Path("t")).whole()
        assert values.size and np.isfinite(values).all()


@given(
    st.lists(
        st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=3, max_size=3),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), (" ", ".")]),
)
def test_any_table_reads_back_exactly(rows, marks):
    text = "\n".join(
        marks[0].join(repr(value).replace(".", marks[1]) for value in row) for row in rows
    )
    assert parse_table(text, Path("t")).whole().tolist() == rows


GAIN = np.array([[-19.8, -6.1, 0.02]])


def log(rows=500):
    states = np.random.default_rng(0).uniform(-0.35, 0.35, (rows, 2))
    return np.column_stack([states, states @ GAIN[0, :2] + GAIN[0, 2]])


def save_csv(table, header=""):
    np.savetxt("log.csv", table, delimiter=",", header=header, comments="", fmt="%.12g")
    return "log.csv"


class TestLogs:
    def test_a_known_gain_comes_back_with_held_out_figures(self, cli):
        result = cli("fit", "--data", save_csv(log(), "theta,omega,volts"), "--json").json
        law = LinearController.load("controller.json")
        np.testing.assert_allclose(law.matrix, GAIN, atol=1e-9)
        assert (law.state_names, law.action_names) == (("theta", "omega"), ("volts",))
        assert result["held_out_rows"] == 100 and result["policy_distance"] < 1e-15

    def test_the_distance_is_not_that_of_the_rows_fitted(self):
        fitted = distill.fit(data=save_csv(np.random.default_rng(0).normal(size=(25, 20))))
        assert fitted.history[-1]["distance"] < 1e-9 and fitted.metrics["policy_distance"] > 0.1

    def test_columns_in_any_order_among_others(self):
        table = np.column_stack([log()[:, 2], np.arange(500), log()[:, :2]])
        for header, actions in (("u,time,a,b", None), ("force,t (s),a,b", ["force"])):
            fitted = distill.fit(data=save_csv(table, header), actions=actions)
            np.testing.assert_allclose(fitted.matrix, GAIN, atol=1e-9)

    def test_a_column_of_remarks_is_left_out(self):
        rows = "".join(f"{a},{b},{u},checked\n" for a, b, u in log())
        fitted = distill.fit(data=write("log.csv", "a,b,volts,remarks\n" + rows))
        np.testing.assert_allclose(fitted.matrix, GAIN, atol=1e-9)

    def test_npz_and_a_teacher_to_label_states(self):
        np.savez("log.npz", observations=log()[:, :2], actions=log()[:, 2])
        np.testing.assert_allclose(distill.fit(data="log.npz").matrix, GAIN, atol=1e-9)
        labelled = distill.fit(data=save_csv(log()[:, :2]), teacher=lambda x: 2 * x @ GAIN[0, :2])
        np.testing.assert_allclose(labelled.weights, 2 * GAIN[:, :2], atol=1e-9)

    def test_trajectories_are_a_log_and_the_environment_gives_the_limits(self):
        law = controller_for("pendulum", 3 * GAIN)
        distill.evaluate(law, episodes=30, horizon=20, trajectories="log.csv")
        fitted = distill.fit("pendulum", data="log.csv")
        np.testing.assert_allclose(fitted.matrix, law.matrix, atol=1e-2)
        assert fitted.metrics["policy_distance"] < 1e-3 * fitted.metrics["least_squares_distance"]

    @pytest.mark.slow
    def test_a_million_rows(self):
        Path("log.csv").write_text(
            "a;b;u\n" + Path(save_csv(log(1000))).read_text().translate({44: 59, 46: 44}) * 1000
        )
        fitted = distill.fit(data="log.csv")
        np.testing.assert_allclose(fitted.matrix, GAIN, atol=1e-9)
        assert fitted.metrics["rows"] == 1_000_000

    def test_faults(self, refused):
        refused("fit", "--data", save_csv(log(), "a,b,c"), "--actions", "d", naming="no column 'd'")
        refused(
            "fit", "cartpole", "--data", "log.csv", "--actions", "c", naming="position, velocity"
        )
        refused("fit", "--data", "log.csv", "--goal", "safe", naming="always match")
        refused("fit", "--data", save_csv(log(3)), naming="at least 5")
        refused("fit", "--data", save_csv(np.ones((6, 1100))), naming="limit is 1,024")
        np.savez("log.npz", states=np.array([{}], object))
        refused("fit", "--data", "log.npz", naming="log.npz")


@pytest.mark.slow
def test_input_past_the_limits_is_refused_under_a_memory_cap():
    with Path("huge.csv").open("wb") as file:
        file.truncate(5 << 30)
    with Path("lying.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        )
    write("wide.csv", "1," * 3_000_000)
    write("deep.json", "[" * 100_000)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    for name in ("huge.csv", "lying.npy", "wide.csv", "deep.json"):
        command = [sys.executable, "-m", "distill", "export", name, "--env", "pendulum"]
        done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=60)
        assert done.returncode == 2 and done.stderr.startswith(f"Error: {name}"), done.stderr


def test_an_npz_bomb_is_refused_unread(refused):
    with zipfile.ZipFile("log.npz", "w") as archive:
        archive.writestr("states.npy", "")
        archive.getinfo("states.npy").file_size = 3 << 30
    refused("fit", "--data", "log.npz", naming="limit")
