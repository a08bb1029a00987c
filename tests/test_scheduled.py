"""A controller with several laws: its actions, its files, and what the commands make of it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import loadmat, savemat

import distill
from distill import DistillError, LinearController, ScheduledController
from distill.core.spaces import Interface
from distill.readers.matrices import read_matrix
from tests.helpers import FIXTURES, by_regions, linear_toml, plant_of, scheduled_for, write
from tests.test_exports import BLOCKS, NAMES, SEVERAL, STATES

FIXTURE = FIXTURES / "controller_format2.json"
both_kinds = pytest.mark.parametrize("law", SEVERAL, ids=["box", "discrete"])


@both_kinds
def test_the_first_region_with_the_highest_gate_acts(law):
    regions, outputs = zip(*(by_regions(BLOCKS, x) for x in STATES), strict=True)
    expected = law.action.apply(np.array(outputs))
    assert set(regions) == {0, 1, 2, 4} and law.region(STATES).tolist() == list(regions)
    assert law.region(torch.tensor(STATES)).tolist() == list(regions)
    ways = law(STATES), law(torch.tensor(STATES)), [law(x) for x in STATES], law.predict(STATES)[0]
    for actions in (*ways, [law.laws[law.region(x)](x) for x in STATES]):
        np.testing.assert_allclose(actions, expected, atol=1e-14)
    assert law.action.discrete or law([np.nan, 0, 0, 0]).tolist() == [0, 0, 0.1]


def test_format_2_opens_whole_and_saves_the_same():
    law = distill.load(FIXTURE)
    assert isinstance(law, ScheduledController) and law.region([[0.2, 0], [0, 0]]).tolist() == [
        0,
        1,
    ]
    np.testing.assert_allclose(law([[0.2, 0], [0, 0], [-1, 0]]), [[-3.94], [-0.5], [15]])
    ScheduledController.load(FIXTURE).save("c.json")
    assert json.loads(Path("c.json").read_text()) == json.loads(FIXTURE.read_text())
    with pytest.raises(DistillError, match=r"several laws\. distill\.load"):
        LinearController.load(FIXTURE)


def test_one_law_is_written_as_format_1_and_carries_no_claim_of_the_whole():
    document = json.loads(FIXTURE.read_text()) | {"safety": "proved"}
    distill.load(write("two.json", json.dumps(document))).laws[1].save("part.json")
    document["regions"].pop()
    distill.load(write("one.json", json.dumps(document))).save("one.json")
    part, one = (json.loads(Path(name).read_text()) for name in ("part.json", "one.json"))
    assert (part["format"], part["bias"], part["safety"]) == (1, [-0.5], "unchecked")
    assert (one["format"], one["bias"]) == (1, [0.02]) and "regions" not in one


@pytest.mark.parametrize(
    ("change", "naming"),
    [
        (lambda d: d["regions"][1]["gate"].pop(), "regions.1.gate: expected 2"),
        (lambda d: d["regions"][1]["weights"][0].pop(), "regions.1.weights"),
        (lambda d: d["regions"][1]["weights"].append([1, 2]), "regions.1.weights: expected 1"),
        (lambda d: d["regions"][0].pop("gate_bias"), "regions.0.gate_bias"),
        (lambda d: d["regions"][0].update(gates=[]), "Did you mean"),
        (lambda d: d.update(regions=d["regions"] * 33), "64"),
        (lambda d: d.update(regions=[]), "regions"),
        (lambda d: d.update(weights=[[1, 2]]), "weights"),
        (lambda d: d.update(format=1), "format"),
    ],
)
def test_a_faulty_file_is_refused_by_its_key(change, naming, refused):
    change(document := json.loads(FIXTURE.read_text()))
    refused("export", write("c.json", json.dumps(document)), naming=naming)


@both_kinds
def test_data_exports_are_the_documented_arrays_and_open_again(law):
    for name in ("c.csv", "c.npy", "c.mat", "c.json"):
        distill.export(law, name)
    table, mat = np.loadtxt("c.csv", delimiter=","), loadmat("c.mat")
    assert table[:, 0].tolist() == np.arange(5).repeat(4).tolist()
    interface = Interface("test", NAMES, NAMES[:3], law.action)
    ours = [read_matrix(Path(f"c.{kind}"), interface).values for kind in ("csv", "npy", "mat")]
    for blocks in (
        table[:, 1:].reshape(5, 4, 5),
        np.load("c.npy"),
        distill.load("c.json").matrix,
        *ours,
    ):
        np.testing.assert_array_equal(blocks, BLOCKS)
    for x in STATES[:20, :, None]:  # as in MATLAB
        k = np.argmax(mat["gate"] @ x + mat["gate_bias"])
        outputs = mat["W"][:, :, k] @ x + mat["b"][:, [k]]
        np.testing.assert_allclose(outputs[:, 0], by_regions(BLOCKS, x[:, 0])[1])


def test_bare_arrays_are_several_laws_only_where_they_say_so(cli, refused):
    blocks = distill.load(FIXTURE).matrix
    rows = [f"{r[1]};{1 + i // 2};{r[0]};{r[2]}" for i, r in enumerate(blocks.reshape(4, 3))]
    write("titled.csv", "\n".join(["angular_velocity;region;angle;bias", *rows]))
    cli("export", "titled.csv", "--env", "pendulum", "-o", "c.json")
    np.testing.assert_array_equal(distill.load("c.json").matrix, blocks)
    np.savetxt("flat.csv", blocks.reshape(4, 3))
    refused("export", "flat.csv", "--env", "pendulum", naming="region's number")
    np.save("c.npy", blocks)
    refused("export", "c.npy", "--env", "cartpole", naming="2 regions of 2 × 3")
    savemat("c.mat", {"W": blocks[:, 1:, :2].transpose(1, 2, 0), "b": [[0, 0]]})
    refused("export", "c.mat", "--env", "pendulum", naming="lacks gate and gate_bias")


# x moves up by 1 until it is past 2.5, and then drops by 3: 0 1 2 3 0 1 2 3.
SAWTOOTH = [[[-1, 2.5], [0, 1]], [[0, 0], [0, -3]]]


@pytest.mark.parametrize("safe", [None, 2.9])
def test_switches_are_counted_as_by_hand(safe, cli):
    text = linear_toml([[0]], [[4]], initial=0, safe=safe, top="dt = 0.25\nhorizon = 9")
    scheduled_for(plant_of(text), SAWTOOTH).save("c.json")
    counted = cli("evaluate", "c.json", "--episodes", 3, "--json").json["switching"]
    expected = [[1, 0], 0, 0, 0] if safe else [[7 / 9, 2 / 9], 4 / 9, 16 / 9, 4]
    assert list(counted.values()) == [pytest.approx(own) for own in expected]
    said = (
        "never switched"
        if safe
        else "Switches: 1.78 per second, at 44.4% of steps. The largest jump"
    )
    assert said in cli("evaluate", "c.json", "--episodes", 3).out


def test_switches_that_sensor_noise_causes_are_counted():
    law = scheduled_for(
        plant_of(linear_toml([[1]], [[0]], initial=0)), [[[1, 0], [0, 1]], [[0, 0], [0, 0]]]
    )
    assert distill.evaluate(law, episodes=40).switching.switches_per_step == 0
    noisy = distill.evaluate(law, episodes=40, noise=0.1).switching
    assert (
        noisy.switches_per_step == pytest.approx(0.5, abs=0.05)
        and noisy.switches_per_second is None
    )


@pytest.mark.slow
def test_the_report_holds_each_law_and_draws_the_regions(cli):
    cli("report", FIXTURE, "--episodes", 20, "--horizon", 40)
    page = Path("report.html").read_text("utf-8")
    assert {"Regions", "Switching"} <= set(re.findall("<h2>(.*)</h2>", page))
    assert "Region 1:\n  gate = -0.9*angle + 0.4*rate + 0.3\n  torque = clip(-34*angle" in page


def test_the_loop_is_linearised_in_the_region_where_it_comes_to_rest():
    """Region 0's own equilibrium, x = 4, lies in region 1."""
    plant = plant_of(linear_toml([[1]], [[1]], safe=9))
    law = scheduled_for(plant, [[[0, 0], [-0.1, 0.4]], [[1, -2], [-0.5, 1.5]]])
    found = distill.certify(law)
    assert found.equilibrium == [pytest.approx(3)] and found.spectral_radius == pytest.approx(0.5)
    pytest.importorskip("control")
    assert distill.closed_loop_system(law).A.tolist() == [[0.5]]


def test_an_equilibrium_on_a_boundary_gets_no_margins():
    plant = plant_of(linear_toml([[1]], [[1]], safe=9))
    law = scheduled_for(plant, [[[1, 0], [-0.5, 0]], [[0, 0], [-0.4, 0]]])
    with pytest.warns(distill.DistillWarning, match="on a boundary"):
        found = distill.certify(law)
    assert found.spectral_radius == pytest.approx(0.6) and found.gain_margin is None
    assert found.verdict == "proved"


def test_a_boundary_is_found_beside_a_gate_of_zeros():
    law = scheduled_for(
        plant_of(linear_toml([[1]], [[1]], safe=2)),
        [[[0, 0], [1, -0.1]], [[3, -0.3], [-0.5, 0.05]]],
    )
    with pytest.warns(distill.DistillWarning, match="on a boundary"):
        assert distill.certify(law, budget=1000).stability == "unstable"
