"""Whatever a release offered is still offered."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.plants.file import load_plant
from distill.plants.requirements import Window
from tests.helpers import FIXTURES
from tests.interface import offered

OPENING = "device env_kwargs activation squash normalize trust config workers"
SEARCH = (
    "goal margin labels bias features names seed episodes eval_episodes horizon budget optimizer "
    "population iterations sigma step_size adam l2 ranks top_pairs action_noise ray resume"
)
TRAINING = (
    "algo random_seed actor_structure max_episode_len test_episodes_len budget critic_structure "
    "actor_lr critic_lr buffer_size gamma tau max_episodes minibatch_size updates_per_episode "
    "exploration exploration_noise population iterations sigma step_size action_noise"
)
LAG = "plant_format2_no_stepping.toml"


def test_names_arguments_flags_and_json_keys_stay():
    now = offered()
    releases = sorted(FIXTURES.glob("interface_*.json"))
    lost = [
        f"{name}: {word}"
        for release in releases
        for name, words in json.loads(release.read_text()).items()
        for word in words
        if word not in now.get(name, [])
    ]
    assert releases and not lost


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("fit", ["pendulum"], SEARCH),
        ("refine", ["pendulum.json", [0, 0]], f"{SEARCH} reset_seed radius weight"),
        ("evaluate", ["pendulum.json"], "episodes horizon seed reset_seed gain delay"),
        ("falsify", ["pendulum"], "horizon seed rollouts budget violations"),
        ("report", ["pendulum.json", "r.html"], "episodes horizon seed"),
        ("train", ["pendulum", "t.safetensors"], TRAINING),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_keywords_stay(name, arguments, keywords, pendulum):
    """A keyword that is known gets an error about its value, and not about its name."""
    for keyword in f"{keywords} {OPENING}".split():
        with pytest.raises(distill.DistillError, match=f"^{name}: {keyword}[.:]"):
            getattr(distill, name)(*arguments, **{keyword: object()})


class TestStoredFiles:
    """Release 0.2 wrote both controllers, and proved them. `dt` alone then meant Euler steps."""

    @pytest.fixture
    def lag(self):
        shutil.copy(FIXTURES / LAG, ".")
        return shutil.copy(FIXTURES / "controller_format2_euler.json", "c.json")

    @pytest.mark.parametrize(
        "name", ["controller_format1_proved.json", "controller_format2_euler.json"]
    )
    def test_a_controller_opens_whole(self, name):
        distill.load(shutil.copy(FIXTURES / name, ".")).save("again.json")
        assert json.loads(Path("again.json").read_text()) == json.loads(Path(name).read_text())

    def test_a_built_in_plant_gives_the_stored_returns_and_keeps_its_proof(self, cli):
        path = FIXTURES / "controller_format1_proved.json"
        stored, run = distill.load(path).metrics, distill.evaluate(path, episodes=4)
        assert run.student.return_mean == pytest.approx(stored["student"]["return_mean"], rel=1e-9)
        assert run.policy_distance == pytest.approx(stored["policy_distance"], rel=1e-5)
        ran = cli("export", path)
        assert "safety: proved" in ran.out and 'actuator gain" from 0.95 to 1.05' in ran.out
        assert "Euler steps of 0.01 s" in ran.out and "Warning" not in ran.err

    @pytest.mark.parametrize("file_is_gone", [False, True])
    def test_the_plant_in_a_controller_keeps_its_euler_steps(self, file_is_gone, lag, cli):
        if file_is_gone:
            Path(LAG).unlink()
        stored = distill.load(lag).metrics["student"]["return_mean"]
        run = distill.evaluate(lag, teacher=lambda x: 0 * x, episodes=4)
        assert run.student.return_mean == pytest.approx(stored, rel=1e-9)
        ran = cli("export", lag)
        assert "safety: proved" in ran.out and "Euler steps of 0.5 s" in ran.out
        assert "The continuous plant" in ran.err

    def test_so_does_a_controller_refined_from_it(self, lag):
        options = {"goal": "match", "episodes": 16, "eval_episodes": 2, "output": "r.json"}
        distill.refine(lag, [0.5], teacher=lambda x: -0.2 * x, **options)
        with pytest.warns(distill.DistillWarning, match="The continuous plant"):
            assert distill.certify("r.json").claim.time_model == "euler"

    def test_the_same_file_named_afresh_is_continuous(self, lag):
        result = distill.certify(lag, env=LAG)
        assert (result.verdict, result.claim.time_model) == ("refuted", "continuous")

    def test_plant_format_3_opens_whole(self):
        plant = load_plant(FIXTURES / "plant_format3.toml")
        after = plant.stepping(np.array([1.0]), np.array([0.5]), np.array([0.01]))
        assert after.item() == pytest.approx(math.exp(-1) + 0.51 / 2 * (1 - math.exp(-1)))
        assert plant.initial.tolist() == [[-1], [1]] and plant.safe.bounds.tolist() == [[-2], [2]]
        assert plant.interface.actions.limits.tolist() == [[-1], [1]]
        assert [(each.holds, each.window) for each in plant.requirements] == [
            ("abs(level) < 0.2", Window(2, 6))
        ]
        assert plant.noise_bound.tolist() == [0.01] and plant.interface.horizon == 6
