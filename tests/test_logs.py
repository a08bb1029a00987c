"""Logs as datasets, loggers and spreadsheets lay them out. Each follows the same law."""

import logging
import struct
import sys
import zlib
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.io import savemat

import distill
from distill import DistillError
from tests.helpers import write

LAW = np.array([[2.0, -0.5, 0.25]])
X = np.random.default_rng(0).normal(size=(60, 2))
U, T, LAST = X @ LAW[:, :2].T + LAW[:, 2], np.arange(60.0), np.full((1, 2), 9.0)
COLUMNS = {"time": T, "angle": X[:, 0], "x": X[:, 1], "u": U[:, 0]}


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def d4rl(path):
    hdf5(
        path,
        {
            "observations": X,
            "next_observations": -X,
            "actions": U,
            "rewards": T,
            "infos/qpos": X**2,
        },
    )


def minari(path):
    episodes = zip((10, 2), np.split(X, [25]), np.split(U, [25]), strict=True)
    hdf5(
        path,
        {
            f"episode_{i}/{key}": values
            for i, x, u in episodes
            for key, values in (("observations", np.vstack([x, LAST])), ("actions", u))
        },
    )


def robomimic(path):
    arrays = {"obs/angle": X[:, :1], "obs/rate": X[:, 1:], "states": X**2, "actions": U, "dones": T}
    hdf5(path, {f"data/demo_0/{key}": values for key, values in arrays.items()})


def imitation(path):
    with Path(path).open("wb") as file:
        observations = np.vstack([X[:25], LAST, X[25:], LAST])
        np.savez(file, obs=observations, acts=U, indices=[25], infos=np.array([{}] * 60))


def mat(path):
    savemat(path, {"t": T, "x": X.T, "u": U.T, "Ts": 0.1}, appendmat=False, do_compression=True)


def mat_struct(path):
    savemat(path, {"log": COLUMNS}, appendmat=False)


def lerobot(path):
    columns = {
        "observation.state": X.tolist(),
        "action": U.tolist(),
        "timestamp": T,
        "task": ["a"] * 60,
    }
    parquet.write_table(pa.table(columns), path)


def flat_parquet(path):
    parquet.write_table(pa.table(COLUMNS), path)


def xlsx(path):
    book = openpyxl.Workbook()
    for row in [
        ["Bench run; 3"],
        [],
        list(COLUMNS),
        *np.column_stack([*COLUMNS.values()]).tolist(),
    ]:
        book.active.append(row)
    book.save(path)


def csv(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")
    return path


def transitions(path):
    csv(path, "obs_0,obs_1,action,reward,next_obs_0,next_obs_1,done", X, U, T, X**2, T)


def rostopic(path):
    csv(path, "%time,field.header.seq,field.header.stamp,field.u,field.a,field.b", T, T, T, U, X)


BINARY = [d4rl, minari, robomimic, imitation, mat, mat_struct, lerobot, flat_parquet, xlsx]


@pytest.mark.parametrize("save", [*BINARY, transitions, rostopic])
def test_each_gives_the_law(save):
    save("log")
    fitted = distill.fit(data="log")
    np.testing.assert_allclose(fitted.matrix, LAW, atol=1e-9)
    assert fitted.metrics["rows"] == 60


@pytest.mark.parametrize("share", [0.05, 0.5, 0.98])
@pytest.mark.parametrize("save", BINARY)
def test_files_cut_short(save, share, refused):
    save("log")
    content = Path("log").read_bytes()
    Path("log").write_bytes(content[: int(share * len(content))])
    refused("fit", "--data", "log", naming="log is truncated or corrupt")


@pytest.mark.parametrize(
    ("save", "module"), [(d4rl, "h5py"), (lerobot, "pyarrow.parquet"), (xlsx, "openpyxl")]
)
def test_a_missing_reader_gives_the_install_command(save, module, monkeypatch, refused):
    save("log")
    monkeypatch.setitem(sys.modules, module, None)
    refused("fit", "--data", "log", naming='pip install ".[files]"')


def test_the_limit_is_on_the_unpacked_size(refused):
    with h5py.File("log.h5", "w") as file:
        file.create_dataset("observations", (10**9, 2), "f4", compression="gzip")
    refused("fit", "--data", "log.h5", naming="limit of 1 GiB")
    mat("log.mat")
    packed = zlib.compress(struct.pack("<II", 14, 3 << 30))
    Path("log.mat").write_bytes(
        Path("log.mat").read_bytes() + struct.pack("<II", 15, len(packed)) + packed
    )
    refused("fit", "--data", "log.mat", naming="limit of 1 GiB")
    zeros = pa.table({"x": np.zeros(2**22, np.int8)})
    with parquet.ParquetWriter("log.parquet", zeros.schema) as writer:
        for _ in range(33):
            writer.write_table(zeros)
    refused("fit", "--data", "log.parquet", naming="limit of 1 GiB")


def test_features_pick_columns_that_the_guess_left_out(caplog):
    caplog.set_level(logging.INFO, "distill")
    fitted = distill.fit(data=csv("log.csv", "step,b,junk,u", X, T, U), features=["step", "b"])
    np.testing.assert_allclose(fitted.matrix, LAW, atol=1e-9)
    assert "states are columns step, b; actions are u; not used: junk" in caplog.text


def test_the_note_lists_every_column_taken(caplog):
    caplog.set_level(logging.INFO, "distill")
    names = [f"s{i}" for i in range(30)]
    distill.fit(
        data=csv("log.csv", ",".join([*names, "u"]), np.random.default_rng(0).normal(size=(60, 31)))
    )
    assert ", ".join(names) in caplog.text


@pytest.mark.parametrize("cell", ['"1,841.1"', "3.5 m", "12%"])
def test_a_number_that_cannot_be_read_is_not_taken_for_a_remark(cell):
    rows = "".join(f"{a},{cell},2024-01-02,{u}\n" for a, u in X)
    with pytest.raises(DistillError, match="line 2, column 'rpm'"):
        distill.fit(data=write("log.csv", "a,rpm,when,u\n" + rows))
    assert distill.fit(data="log.csv", features=["a"]).state_names == ("a",)


def test_a_matrix_is_matched_by_its_header(refused):
    distill.export(write("m.csv", "bias,Angular Velocity,angle\n3,2,1"), "m.npy", env="pendulum")
    assert np.load("m.npy").tolist() == [[1, 2, 3]]
    refused(
        "export",
        write("m.csv", "angle,angular_velocity,bias\n1,2,n/a"),
        "--env",
        "pendulum",
        naming="n/a",
    )
    for header in ("bias,w1,w2", "rate,angle,bias"):
        refused(
            "export", write("m.csv", f"{header}\n3,2,1"), "--env", "pendulum", naming="any order"
        )


def test_columns_take_the_plants_order_or_are_refused(refused):
    csv("log.csv", "angular_velocity,theta,u", X[:, ::-1], U)
    refused("fit", "pendulum", "--data", "log.csv", naming="--features")
    fitted = distill.fit("pendulum", data="log.csv", features=["theta", "angular_velocity"])
    np.testing.assert_allclose(fitted.matrix, LAW, atol=1e-9)


@pytest.mark.parametrize("header", ["0,1,2", "new_cases,dist_to_next,u", "vel.u,imu.t,elevator"])
def test_titles_that_only_look_like_data_or_bookkeeping(header):
    np.testing.assert_allclose(
        distill.fit(data=csv("log.csv", header, X, U)).matrix, LAW, atol=1e-9
    )


def test_states_of_another_shape_are_not_passed_over(refused):
    hdf5("log.h5", {"observations": X[:, None], "actions": U, "values": T})
    refused("fit", "--data", "log.h5", naming="(60, 1, 2)")


@pytest.mark.parametrize(
    "text",
    [
        "angle,angular_velocity,bias,Remarks\n1,2,3,checked",
        ",angle,angular_velocity,b\n0,1,2,3",
        ",x1,x2,bias\ntorque,1,2,3",
    ],
)
def test_a_matrix_with_remarks_or_the_index_that_pandas_writes(text):
    distill.export(write("m.csv", text), "m.npy", env="pendulum")
    assert np.load("m.npy").tolist() == [[1, 2, 3]]
