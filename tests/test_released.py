"""Whatever a release offered is still offered."""

import json

import pytest

import distill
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
