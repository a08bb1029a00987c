"""Evolving a small network's flat weights directly on return, with NES."""

from collections.abc import Iterator

import numpy as np
from torch import Generator

from distill.core.seeds import search_seeds
from distill.core.settings import TrainSettings
from distill.optimizers.calibration import sigma_for_action_noise
from distill.optimizers.nes import NES
from distill.optimizers.optimizer import normal
from distill.sim.episodes import run_episodes
from distill.task.task import Task
from distill.training.scaling import scale_actor
from distill.training.snapshot import Snapshot


def train_nes(
    task: Task, settings: TrainSettings, rng: np.random.Generator, generator: Generator
) -> Iterator[Snapshot]:
    horizon = settings.max_episode_len or task.interface.horizon
    hidden = [16] if settings.actor_structure is None else settings.actor_structure
    actor, warm_up = scale_actor(task, hidden, horizon, rng, generator)
    params, sigma = actor.mlp.initial(generator), settings.sigma
    if settings.action_noise:
        noise = normal(generator, params, settings.population, len(params))
        states = warm_up.trace.states[:: len(warm_up.trace.states) // 512 + 1]
        sigma = sigma_for_action_noise(
            actor.actions,
            lambda many: actor.act(many, states),
            params,
            noise,
            settings.action_noise,
        )
    decay = 0.3 ** (1 / settings.iterations)
    optimizer = NES(settings.population, sigma, settings.step_size, decay, ranks=True)
    state, repeats = optimizer.start(params), task.sizes.per_candidate
    for done in range(1, settings.iterations + 1):
        candidates = optimizer.ask(state, generator)
        seeds = np.tile(search_seeds(rng, repeats), len(candidates))  # the same starts for all
        driver = actor.driver(candidates.repeat_interleave(repeats, dim=0))
        returns = (
            run_episodes(task.env, driver, seeds, horizon).returns.reshape(-1, repeats).mean(1)
        )
        state = optimizer.tell(state, candidates, candidates.new_tensor(-returns))
        yield Snapshot(actor, state.mean, [], done, settings.iterations)
