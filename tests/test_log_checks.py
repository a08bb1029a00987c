"""Logs whose columns, units or rows would give a wrong law if they were taken as they stand."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import distill
from distill import DistillError
from distill.readers.units import to_si, unit_of
from tests.helpers import write
from tests.test_logs import csv, hdf5

LAW = np.array([[-20.0, -5, 0.1]])
RNG = np.random.default_rng(0)
X, CLOCK = RNG.normal(0, 0.1, (200, 2)), np.arange(200.0)
U = X @ LAW[0, :2] + LAW[0, 2]


def gives_the_law(fitted, atol=1e-6):
    np.testing.assert_allclose(fitted.matrix, LAW, atol=atol)


def episodes(count=30, steps=15):
    """Their numbers, states, actions and next states, on a disturbed plant."""
    rng, rows = np.random.default_rng(1), []
    for number in range(count):
        x = rng.normal(0, 0.3, 2)
        for _ in range(steps):
            u = x @ LAW[0, :2] + LAW[0, 2]
            following = x + 0.05 * np.array([x[1], 10 * x[0] + u + rng.normal(0, 0.2)])
            rows.append([number, *x, u, *following])
            x = following
    return np.split(np.array(rows), [1, 3, 4], axis=1)


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        *(
            (f"{name},a,b,u", (10 * CLOCK, X, U))
            for name in ("time_ms", "t_s", "Elapsed [s]", "T", "k")
        ),
        ("t,a,b,u", (CLOCK**1.5, X, U)),
        ("T,rate,u", (X, U)),
        ("t,n,u", (X, U)),
        ("time,T,v,u", (CLOCK, X, U)),
        ("cmd_vx,u,action_0", (X, U)),
        ("a,b,torque (Nm)", (X, U)),
        ("u,x1,x2", (U, X)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_roles_come_from_names_that_say_so(header, columns):
    gives_the_law(distill.fit(data=csv("log.csv", header, *columns)))


@pytest.mark.parametrize(
    ("header", "columns", "action"),
    [
        ("angle,rate,torque,battery_v", (X, U, 12 - CLOCK / 1000), "torque"),
        ("a,b,out,volts", (X, U, RNG.normal(12, 0.1, 200)), "out"),
        ("meas_1,cmd_pos_1,meas_2", (X[:, 0], U, X[:, 1]), "cmd_pos_1"),
        ("u,w,elevator", (X, U), "elevator"),
        ("a,b,c", (X, U), "c"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_roles_are_a_question(header, columns, action, refused):
    refused("fit", "--data", csv("log.csv", header, *columns), naming=["--actions", action])
    assert not Path("controller.json").exists()
    fitted = distill.fit(data="log.csv", actions=[action])
    np.testing.assert_allclose(fitted.weights[:, :2], LAW[:, :2], atol=1e-4)


def test_a_rising_temperature_is_not_dropped_as_the_time():
    warming = 80 - 60 * np.exp(-CLOCK / 50)
    with pytest.raises(DistillError, match="time or a temperature"):
        distill.fit(data=csv("log.csv", "T,b,u", warming, X[:, 1], U))
    assert distill.fit(data="log.csv", features=["T", "b"]).state_names == ("T", "b")


def test_a_fit_says_which_columns_it_took_even_when_quiet(cli):
    csv("log.csv", "time,a,b,u", CLOCK, X, U)
    assert (
        "states are a, b; actions are u; not used: time"
        in cli("fit", "--data", "log.csv", "--quiet").out
    )
    taken = json.loads(Path("controller.json").read_text())["metrics"]["columns"]
    assert taken == {"states": ["a", "b"], "actions": ["u"], "unused": ["time"]}


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (-0.5, 1), (0, np.inf), (-np.inf, np.inf)])
@pytest.mark.parametrize("env", [None, "pendulum"])
def test_clipped_actions_are_fitted_as_clipped(low, high, env):
    fitted = distill.fit(env, data=(X, U.clip(low, high)))
    gives_the_law(fitted, atol=0.02)
    most = 15 if env else np.inf
    assert fitted.action.limits.tolist() == [[max(low, -most)], [min(high, most)]]


@pytest.mark.parametrize("kind", ["coarse", "settling"])
def test_a_value_that_merely_repeats_is_no_limit(kind):
    states = RNG.uniform(-0.1, 0.1, (2000, 2))
    if kind == "settling":
        states = (-np.abs(states) * 0.98 ** np.arange(2000)[:, None]).round(6)
    actions = (states @ LAW[0, :2]).round(1 if kind == "coarse" else 6)
    assert np.isinf(distill.fit(data=(states, actions)).action.limits).all()


@pytest.mark.parametrize("marker", [-9999, 65535, 1234.5])
@pytest.mark.parametrize("column", [0, 2])
def test_a_marker_for_a_gap_is_a_question(marker, column, cli, refused):
    table = np.column_stack([X, U])
    table[[50, 51], column] = marker
    refused("fit", "--data", csv("log.csv", "a,b,u", table), naming=f"--missing {marker}.")
    gives_the_law(distill.fit(data="log.csv", missing=marker))
    cli("fit", "--data", "log.csv", "--missing", "none")


def test_a_far_state_that_follows_the_law_is_kept():
    states = np.vstack([[47, 0], X])
    gives_the_law(distill.fit(data=(states, states @ LAW[0, :2] + LAW[0, 2])))


def test_actions_beside_the_states_that_they_led_to_are_a_question(refused):
    number, states, actions, following = episodes()
    gives_the_law(distill.fit(data=csv("log.csv", "episode,a,b,u", number, states, actions)))
    refused("fit", "--data", csv("log.csv", "a,b,u", following, actions), naming="--lag 1")
    gives_the_law(distill.fit(data="log.csv", lag=1))
    assert distill.fit(data="log.csv", lag=0).metrics["rows"] == len(states)


@pytest.mark.parametrize("units", ["rad,rps,Nm", "m,m/s,N", "[rad],[1/s],[-]", "rad,,V"])
def test_a_row_of_units_is_not_the_header(units):
    fitted = distill.fit(data=csv("log.csv", f"angle,rate,u\n{units}", X, U))
    assert fitted.state_names == ("angle", "rate")
    gives_the_law(fitted)


@pytest.mark.parametrize(
    "header",
    [
        "angle (deg),angular_velocity [°/s],torque",
        "angle,angular_velocity,torque\ndeg,deg/s,Nm",
        "a_deg,b_dps,u",
        "angle（deg）,angular_velocity (deg/s),u\n(a),(b),(c)",
    ],
)
def test_degrees_become_radians_where_the_plants_safe_box_shows_them(header):
    gives_the_law(distill.fit("pendulum", data=csv("log.csv", header, np.degrees(X), U)))


def test_other_units_are_a_question(cli, refused):
    csv("log.csv", "angle (mrad),rate (rpm),u", X * [1000, 60 / (2 * np.pi)], U)
    line = refused("fit", "pendulum", "--data", "log.csv", naming="--column-scale")
    cli("fit", "pendulum", "--data", "log.csv", "--column-scale", line.split('"')[1])
    gives_the_law(distill.load("controller.json"), atol=1e-5)
    refused("fit", "pendulum", "--data", "log.csv", "--column-scale", "nope=2", naming="'nope'")
    refused(
        "fit", "pendulum", "--data", "log.csv", "--column-scale", "u", naming="names and factors"
    )


def test_the_first_action_of_a_chunk_is_the_rows_own():
    chunks = np.stack([U, np.roll(U, -1), np.roll(U, -2)], axis=1)[..., None]
    columns = {"observation.state": X.tolist(), "action": chunks.tolist(), "timestamp": CLOCK}
    parquet.write_table(pa.table(columns | {"action_is_pad": [[False] * 3] * 200}), "log.parquet")
    gives_the_law(distill.fit(data="log.parquet"))


@pytest.mark.parametrize("cuts", [range(20, 200, 20), [15, 40, 130]], ids=["equal", "unequal"])
def test_d3rlpys_numbered_episodes_are_joined(cuts):
    arrays = {"num_episodes": len(cuts) + 1}
    for index, part in enumerate(np.split(np.column_stack([X, U]), cuts)):
        arrays |= {f"observations_{index}": part[:, :2], f"actions_{index}": part[:, 2:]}
        arrays |= {f"rewards_{index}": part[:, :1] ** 2, f"terminated_{index}": False}
    hdf5("log.h5", arrays)
    gives_the_law(distill.fit(data="log.h5"))


@pytest.mark.parametrize("flag", ["--lag=1", "--missing=none", "--column-scale=a=1"])
def test_a_logs_flags_need_a_log(flag, refused):
    refused("fit", "pendulum", flag, naming=[flag.partition("=")[0], "--data"])


@pytest.mark.parametrize(
    ("content", "naming"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"ULog\x01\x12\x35\x01" + bytes(50), "PX4 ULog"),
        (None, "--teacher"),
    ],
)
@pytest.mark.parametrize(
    "command", ["fit --data f.csv", "certify f.json", "export f.npy --env pendulum", "fit f.toml"]
)
def test_a_file_of_another_kind_is_named(content, naming, command, refused):
    content = (
        content or (Path(distill.__file__).parents[1] / "envs/pendulum.safetensors").read_bytes()
    )
    for suffix in ("csv", "json", "npy", "toml"):
        Path(f"f.{suffix}").write_bytes(content)
    refused(*command.split(), naming=naming)


def test_a_plant_as_typed_or_pasted():
    text = 'dt =\N{NO-BREAK SPACE}0.1\nstepping = "CONTINUOUS"\n[states.x]\ndynamics = "u"\n'
    text += "initial = [-1, 1]\nsafe = [-2, 2]\n[actions.u]\nlimits = [-1, 1]"
    assert (
        distill.certify(write("m.csv", "-1,0"), env=write("p.toml", text)).claim.time_model
        == "continuous"
    )


def test_a_header_that_numpy_wrote_with_spaces_counts():
    np.savetxt("log.csv", np.c_[U, X], header="u a b")
    gives_the_law(distill.fit(data="log.csv"))
    np.savetxt("m.csv", LAW[:, [1, 0, 2]], header="angular_velocity angle bias")
    distill.export("m.csv", "m.json", env="pendulum")
    gives_the_law(distill.load("m.json"))


def test_joined_files_and_gaps_that_are_no_numbers(refused):
    text = Path(csv("log.csv", "trial,a,b,u", CLOCK // 50, X, U)).read_text()
    gives_the_law(distill.fit(data=write("log.csv", 2 * text)))
    refused("fit", "--data", write("log.csv", text + "9,nan,0,1\n9,,n/a,2"), naming="--missing nan")
    gives_the_law(distill.fit(data="log.csv", missing=np.nan))


@pytest.mark.parametrize(
    ("title", "factor"),
    [
        *(
            (title, np.pi / 180)
            for title in ("a/deg", "a/(deg/s)", "a in degrees", "rateDegPerSec")
        ),
        *((title, 1) for title in ("T (degC)", "T [°C]", "degradation", "a (m/s)", "force_N")),
        ("torque [kNm]", 1000),
        ("load [%]", 0.01),
    ],
)
def test_units_in_titles(title, factor):
    assert to_si(unit_of(title)) == factor


def test_names_within_titles_are_not_taken_out_of_order(refused):
    csv("log.csv", "obs.angular_velocity,obs.angle,action", X[:, ::-1], U)
    refused("fit", "pendulum", "--data", "log.csv", naming="--features")


def test_a_limit_shows_through_the_noise_of_a_measured_action():
    measured = U.clip(-2, 2) + np.random.default_rng(2).normal(0, 0.02, len(U))
    fitted = distill.fit(data=(X, measured))
    gives_the_law(fitted, atol=0.15)
    np.testing.assert_allclose(fitted.action.limits, [[-2], [2]], atol=0.02)
