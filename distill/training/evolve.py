"""Evolving a small network's flat weights directly on return, with NES."""

from collections.abc import Iterator

import numpy as np
from torch import Generator

from distill.core.errors import DistillError, warn
from distill.core.seeds import search_seeds
from distill.core.settings import TrainSettings
from distill.search.calibration import calibrate
from distill.search.nes import NES
from distill.search.optimizer import normal
from distill.sim.environment import Environment
from distill.sim.rollout import run_episodes
from distill.training.networks import scale_actor
from distill.training.snapshot import Snapshot


def train_nes(
    env: Environment, settings: TrainSettings, rng: np.random.Generator, generator: Generator
) -> Iterator[Snapshot]:
    horizon = settings.max_episode_len or env.interface.horizon
    hidden = [16] if settings.actor_structure is None else settings.actor_structure
    actor, warm_up = scale_actor(env, hidden, horizon, rng, generator)
    params, sigma = actor.mlp.initial(generator, env.device), settings.sigma
    if settings.action_noise:
        if actor.discrete:
            raise DistillError(
                "--action-noise is a distance between continuous actions; use --sigma."
            )
        noise = normal(generator, params, settings.population, len(params)).to(env.device)
        states = warm_up.trace.states[:: len(warm_up.trace.states) // 512 + 1]
        found = calibrate(
            lambda many: actor.act(many, states), params, noise, settings.action_noise
        )
        if not found.reached:
            warn(f"The limits put that action noise out of reach; using {found.distance:.3g}.")
        sigma = found.sigma
    decay = 0.3 ** (1 / settings.iterations)
    optimizer = NES(settings.population, sigma, settings.step_size, decay, ranks=True)
    state, repeats = optimizer.start(params), 16 if env.plant else 1
    for done in range(1, settings.iterations + 1):
        candidates = optimizer.ask(state, generator)
        seeds = np.tile(search_seeds(rng, repeats), len(candidates))  # the same starts for all
        driver = actor.driver(candidates.repeat_interleave(repeats, dim=0))
        returns = run_episodes(env, driver, seeds, horizon).returns.reshape(-1, repeats).mean(1)
        state = optimizer.tell(state, candidates, candidates.new_tensor(-returns))
        yield Snapshot(actor, state.mean, [], done, settings.iterations)
