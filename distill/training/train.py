"""`train`: run a trainer, keep its best actor, and write a teacher file."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distill.core.config import Config
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, refuse_to_replace, write_atomically, writing
from distill.core.options import lists_options
from distill.core.progress import progress
from distill.core.schema import validate
from distill.core.seeds import report_seeds, search_seeds
from distill.core.settings import TrainSettings, given
from distill.core.wording import number
from distill.evaluation.closed_loop import performance
from distill.evaluation.figures import Performance
from distill.sim.episodes import run_episodes
from distill.task.opening import config_for, open_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike, resolve_env
from distill.task.task import Task
from distill.teachers.native import trained_on, write_native
from distill.training.ddpg import train_ddpg
from distill.training.evolve import train_nes

TRAINERS = {"ddpg": train_ddpg, "nes": train_nes}


@dataclass(frozen=True)
class Training:
    """`teacher` is measured on fresh episodes of the file as written."""

    path: Path
    teacher: Performance
    episodes: int
    env_steps: int
    device: str


@lists_options
def train(env: EnvLike, output: PathLike, *, seed: int | None = None, **options: Any) -> Training:
    """Train a neural controller and write it to `output`.

    Each new best actor is written at once, so no interruption loses it. Where `output` exists, that
    is to a file beside it, which replaces it at the end. `options` also takes every other training
    key of configs.json.
    """
    path = Path(output)
    setup, chosen = split_setup(options, "train")
    with writing(path):
        source = resolve_env(env, setup.env_kwargs)
        chosen = config_for(source, setup).train | chosen | given(random_seed=seed)
    if path.suffix.lower() != ".safetensors" and trained_on(path) is None:
        refuse_to_replace(path, "a trained teacher")
    settings = validate(TrainSettings, chosen, "train")
    if settings.action_noise and settings.algo != "nes":
        raise DistillError("--action-noise sets sigma for --algo nes; DDPG has exploration_noise.")
    if settings.algo == "ddpg" and not settings.max_episodes:
        raise DistillError("max_episodes is 0, so there is nothing to train.")
    unfinished = _unused_name(path) if path.exists() and path.stat().st_size else path
    with open_task(source, None, setup, Config(), settings.test_episodes_len) as task:
        _keep_the_best(task, settings, unfinished)
    if unfinished != path:
        write_atomically(path, unfinished.read_bytes())
        unfinished.unlink()
    with open_task(source, path, setup, Config(), task.horizon) as trained:
        seeds = report_seeds(settings.random_seed, trained.sizes.evaluating)
        result = performance(trained, trained.run_teacher(seeds, record=False))
    return Training(path, result, len(seeds), task.env.steps_taken, str(task.device))


def _unused_name(path: Path) -> Path:
    names = (f"{path.stem}.unfinished{number or ''}{path.suffix}" for number in itertools.count())
    return next(other for name in names if not (other := path.with_name(name)).exists())


def _keep_the_best(task: Task, settings: TrainSettings, path: Path) -> None:
    actions = task.interface.actions
    if not actions.discrete and not (actions.bounded and (actions.low < actions.high).all()):
        raise DistillError(
            f"Training needs finite action limits, low below high, on {task.source.name}."
        )

    rng = np.random.default_rng(settings.random_seed)
    generator = torch.Generator(task.device).manual_seed(settings.random_seed)
    validation = search_seeds(rng, task.sizes.validating)
    best = -np.inf
    try:
        snapshots = TRAINERS[settings.algo](task, settings, rng, generator)
        for actor, params, critic, done, total in snapshots:
            if not params.isfinite().all():
                if best == -np.inf:
                    raise DistillError("Training diverged. Lower actor_lr and critic_lr.")
                warn("Training diverged, and stops with the best actor so far.")
                break
            score = run_episodes(
                task.env, actor.driver(params), validation, task.horizon
            ).returns.mean()
            if score >= best:
                best = score
                details = {"settings": settings.model_dump(), "rounds_done": done}
                write_native(
                    path, task.interface.for_teacher, actor.export(params), critic, "relu", details
                )
            progress("training", done, total, f"return {number(score, 5)}, best {number(best, 5)}")
            if task.env.steps_taken >= (settings.budget or np.inf):
                break
    except KeyboardInterrupt:
        if best == -np.inf:
            raise
        raise KeyboardInterrupt(f"The best actor so far is in {path}.") from None
