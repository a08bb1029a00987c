import json
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
from distill.core import bundled
from distill.core.settings import TrainSettings
from distill.core.spaces import Actions
from distill.plants.file import builtin_plant
from distill.training.ddpg import perturbed_actors
from distill.training.learning import Learner
from distill.training.networks import MLP, Actor
from tests.helpers import linear_toml, lqr, write

A, B = [[1.1, 0.2], [0, 0.9]], [[0], [1]]
NARROW = {"actor_structure": [32], "critic_structure": [32, 32], "minibatch_size": 128}


@pytest.mark.parametrize("anchored", [False, True])
def test_updates_are_those_of_autograd_and_torchs_adam(anchored):
    rng, one, q = torch.Generator().manual_seed(0), torch.ones(3), MLP([5, 7, 6, 1])
    actor = Actor(MLP([3, 8, 4, 2]), 0 * one, one, Actions.box([-1, -1], [1, 1]), 0.5, anchored)
    settings = TrainSettings(critic_structure=[7, 6], actor_lr=0.01, critic_lr=0.02, tau=0.3)
    learner = Learner(actor, settings, rng)
    trained = learner.policy, learner.critic
    policy, critic = (own.params.double().requires_grad_() for own in trained)
    steps = torch.optim.Adam([policy], 0.01), torch.optim.Adam([critic], 0.02)
    targets = policy.detach().clone(), critic.detach().clone()

    def value(params, x, u):
        return q(params, torch.cat([x, u], 1))

    for batch in torch.randn(8, 40, 10, generator=rng):
        learner.update(*batch.split([3, 2, 1, 3, 1], 1))
        x, u, reward, following, discount = batch.double().split([3, 2, 1, 3, 1], 1)
        later = value(targets[1], following, actor.squash(actor.raw(targets[0], following)))
        error = (value(critic, x, u) - reward - discount * later).square().mean()
        (critic.grad,) = torch.autograd.grad(error, critic)
        steps[1].step()
        raw = actor.raw(policy, x)
        loss = 1e-3 * raw.square().mean() - value(critic, x, actor.squash(raw)).mean()
        (policy.grad,) = torch.autograd.grad(loss, policy)
        steps[0].step()
        for ours, theirs, target in zip(trained, (policy, critic), targets, strict=True):
            target.lerp_(theirs.detach(), 0.3)
            np.testing.assert_allclose(ours.gradient, theirs.grad, rtol=1e-2, atol=1e-6)
    np.testing.assert_allclose(learner.critic.target, targets[1], atol=1e-4)
    ours, theirs = (actor.raw(own.double(), x) for own in (learner.policy.target, targets[0]))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("exploration", ["action", "parameter"])
@pytest.mark.slow
def test_ddpg_gets_within_twice_lqr_and_keeps_a_critic_in_real_units(exploration):
    plant = write("p.toml", linear_toml(A, B, safe=2.5, limit=5, top="horizon = 20"))
    result = distill.train(
        plant,
        "t.safetensors",
        exploration=exploration,
        max_episodes=384,
        gamma=0.9,
        actor_lr=2e-3,
        exploration_noise=0.8,
        updates_per_episode=6,
        critic_lr=5e-3,
        tau=0.05,
        **NARROW,
    )
    best = distill.evaluate(plant, teacher=lambda x: -x @ lqr(A, B).T).teacher.return_mean
    assert result.teacher.safe_rate == 1 and result.teacher.return_mean > 2 * best
    teacher, states = (
        distill.load_teacher("t.safetensors"),
        np.random.default_rng(0).uniform(-1, 1, (200, 2)),
    )
    x, discounted = states, 0
    for step in range(60):
        u = teacher(x)
        x = x @ np.transpose(A) + u @ np.transpose(B)
        discounted -= 0.9**step * ((x**2).sum(1) + u[:, 0] ** 2)
    assert (
        np.abs(teacher.critic(states, teacher(states)) - discounted).mean()
        < 0.5 * -discounted.mean()
    )


@pytest.mark.slow
def test_nes_solves_cartpole_and_so_does_its_linear_student(cli):
    flags = "--algo", "nes", "--population", 32, "--budget", 100_000
    trained = cli("train", "CartPole-v1", *flags, "-o", "t.safetensors", "--json").json
    fitted = cli("fit", "CartPole-v1", "--teacher", "t.safetensors", "--episodes", 8, "--json").json
    assert trained["teacher"]["return_mean"] >= 475 and fitted["student"]["return_mean"] >= 475


@pytest.mark.parametrize(
    "options",
    [{"algo": "nes", "iterations": 25}, {"max_episodes": 20, "gamma": 0.9, **NARROW}],
    ids=str,
)
@pytest.mark.slow
def test_both_trainers_learn_a_gymnasium_task_with_uneven_bounds(options):
    env = "tests.toy_envs:point"
    idle = distill.evaluate(
        env, teacher=lambda x: np.tile([2.5, 1], (len(x), 1))
    ).teacher.return_mean
    assert distill.train(env, "t.safetensors", **options).teacher.return_mean > 0.4 * idle


def test_the_same_seed_trains_the_same_file():
    def trained(seed):
        distill.train("satellite", "t.safetensors", max_episodes=4, seed=seed)
        return distill.load_teacher("t.safetensors")([0.3, 0.1]).item(), Path(
            "t.safetensors"
        ).read_bytes()

    first = trained(1)
    assert first == trained(1) and first[0] != trained(2)[0]


def test_parameter_noise_has_its_size_in_action_space_and_leaves_the_actor():
    rng, mlp, one = torch.Generator().manual_seed(0), MLP([3, 16, 2]), torch.ones(1)
    actor, params = (
        Actor(mlp, 0 * one, one, Actions.box([-1, -1], [1, 1]), 1.0, False),
        mlp.initial(rng),
    )
    original, states = params.clone(), torch.randn(100, 3, generator=rng)
    many = perturbed_actors(actor, params, states, 8, 0.2, rng)
    assert (actor.act(many, states) - actor.act(params, states)).norm(
        dim=-1
    ).mean() == pytest.approx(0.2, rel=0.02)
    assert torch.equal(params, original)


def test_ddpg_refuses_discrete_actions(refused):
    refused("train", "CartPole-v1", naming="--algo nes")


@pytest.mark.parametrize("name", bundled.plant_names())
@pytest.mark.slow
def test_bundled_controllers_are_safe_and_worth_having(name):
    size = builtin_plant(name).interface.actions.size
    ours = distill.evaluate(name, seed=3).teacher
    idle = distill.evaluate(name, teacher=lambda x: np.zeros((len(x), size)), seed=3, episodes=50)
    assert ours.safe_rate >= 0.99 and np.mean(ours.returns[:50]) > idle.teacher.return_mean


def test_bundled_controllers_are_small_and_configured():
    sizes = {path.stem: path.stat().st_size for path in bundled.ENVS.glob("*.safetensors")}
    assert len(sizes) == 18 and max(sizes.values()) < 200_000 and sum(sizes.values()) < 3_000_000
    assert set(sizes) <= set(json.loads(Path(bundled.CONFIGS).read_text()))
