"""Running batches of episodes, with one call of the policy per step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.seeds import GAUSSIAN_NOISE, keys_of
from distill.core.spaces import Interface
from distill.plants.courses import Course
from distill.sim.environment import Environment
from distill.sim.monitor import Monitor
from distill.sim.tensors import uniform

_MOST_RECORDED = 2 << 30  # bytes; putting them in order takes as much again


class Moment(NamedTuple):
    """What a policy may look at."""

    frames: Tensor  # [B, depth, n]: the latest observations, newest last
    step: Tensor  # [B]: steps since the reset; frames from before the reset hold no meaning
    episode: Tensor  # [B]: the index of each episode among those asked for
    readings: Tensor  # [B, s]: what a law sees now


class Driver(NamedTuple):
    """A policy in the form that `run_episodes` calls. It gives outputs [B, m], not yet clipped."""

    outputs: Callable[[Moment], Tensor]
    depth: int = 1
    memory: Callable[[Moment], Tensor] | None = None  # [B, k], that its last outputs came from


@dataclass(frozen=True)
class Perturbations:
    """How a real actuator and sensor differ from the model."""

    gain: float = 1.0
    delay: int = 0  # steps; until the first command arrives, the outputs are zero
    noise: np.ndarray | None = None  # [n] or [1], the standard deviation of more, Gaussian, noise
    courses: tuple[Course, ...] = ()  # in place of a plant's random signals


class Trace(NamedTuple):
    """Every step taken, episode by episode and in order of time."""

    states: Tensor  # [N, n], as observed before the step
    outputs: Tensor  # [N, m]
    rewards: Tensor  # [N]
    step: Tensor  # [N]
    episode: Tensor  # [N]
    inner: Tensor  # a plant's open loop's state where that is not what is observed; else [N, 0]
    sensed: Tensor  # a plant's sensors' readings where it has those; else [N, 0]
    memory: Tensor  # [N, k], a law's own

    @property
    def law_inputs(self) -> Tensor:
        """What the weights of the law that ran were on."""
        return torch.cat([self.readings, self.memory], 1) if self.memory.numel() else self.readings

    @property
    def readings(self) -> Tensor:
        """What a law sees."""
        return self.sensed if self.sensed.shape[1] else self.states


@dataclass(frozen=True)
class Episodes:
    seeds: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    final: np.ndarray  # [B, n], the last observation
    final_inner: np.ndarray  # as in `Trace`
    final_sensed: np.ndarray
    monitor: Monitor | None  # on a plant
    recorded: Trace | None
    success: np.ndarray  # [B], as in each one's last `Step`

    @property
    def failed(self) -> np.ndarray:
        """Which episodes [B] left the safe box or broke a requirement. Only a plant has those."""
        if self.monitor is None:
            return np.zeros(len(self.seeds), bool)
        return self.monitor.failed_at < np.inf

    def path(self, index: int) -> np.ndarray:
        """One episode's states [T + 1, ·]: the open loop's, or else the observations."""
        trace, inner = self.trace, bool(self.final_inner.size)
        rows = slice(int(self.lengths[:index].sum()), int(self.lengths[: index + 1].sum()))
        before = (trace.inner if inner else trace.states)[rows].cpu().numpy()
        return np.vstack([before, (self.final_inner if inner else self.final)[index]])

    @property
    def trace(self) -> Trace:
        assert self.recorded is not None, "run the episodes with record=True"
        return self.recorded


def run_episodes(
    env: Environment,
    driver: Driver,
    seeds: np.ndarray,
    horizon: int,
    *,
    states: np.ndarray | None = None,
    record: bool = False,
    perturbations: Perturbations | None = None,
) -> Episodes:
    """Run one episode per reset seed, from `states` [B, ·] where given."""
    with torch.no_grad(), _torch_threads(env.threads):
        return _run(env, driver, seeds, horizon, states, record, perturbations or Perturbations())


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run(
    env: Environment,
    driver: Driver,
    seeds: np.ndarray,
    horizon: int,
    states: np.ndarray | None,
    record: bool,
    perturbations: Perturbations,
) -> Episodes:
    device, count = env.device, len(seeds)
    returns = torch.zeros(count, dtype=torch.float64, device=device)
    lengths = torch.zeros(count, dtype=torch.long, device=device)
    terminated = torch.zeros(count, dtype=torch.bool, device=device)
    final = returns.new_zeros(count, env.interface.for_teacher.states)
    steps: list[Trace] = []
    recorded, monitor, final_unseen = 0, None, [np.zeros((count, 0))] * 2
    success = np.full(count, np.nan)
    sense = _sensor(perturbations, seeds, device)
    for first in range(0, count, env.batch):
        part = slice(first, min(first + env.batch, count))
        episode = torch.arange(part.start, part.stop, device=device)
        starts = None if states is None else states[part]
        state = env.reset(seeds[part], horizon, starts, perturbations.courses)
        if env.run and not first:
            final_unseen = [np.zeros((count, each.shape[1])) for each in _unseen(env, state)]
            monitor = Monitor.start(env.run.plant, count)
        frames = state[:, None].expand(-1, driver.depth, -1)
        in_flight = [state.new_zeros(len(state), env.interface.actions.size)] * perturbations.delay
        for time in range(horizon):
            inner, sensed = _unseen(env, state)
            observed = sense(state, episode, time)
            readings = sense(sensed, episode, time) if sensed.numel() else observed
            seen = observed[:, None]
            frames = seen if driver.depth == 1 else torch.cat([frames[:, 1:], seen], dim=1)
            clock = torch.full_like(episode, time)
            in_flight.append(driver.outputs(now := Moment(frames, clock, episode, readings)))
            step = env.step(outputs := in_flight.pop(0), perturbations.gain)
            if record:
                memory = driver.memory(now) if driver.memory else state[:, :0]
                steps.append(
                    Trace(state, outputs, step.reward, clock, episode, inner, sensed, memory)
                )
                recorded += len(episode)
                more = inner.shape[1] + sensed.shape[1] + memory.shape[1]
                check_recording(env.interface, recorded / count, count, more)
            returns.index_add_(0, episode, step.reward)
            state = step.observation
            if (ended := (step.terminated | step.truncated).numpy()).any():
                terminated[episode], final[episode] = step.terminated, state
                lengths[episode] = time + 1
                if step.success is not None:
                    success[episode.numpy()] = step.success
                if env.run and monitor:
                    rows = episode.numpy()[ended]
                    for kept, last in zip(final_unseen, _unseen(env, state), strict=True):
                        kept[rows] = last.numpy()[ended]
                    monitor[rows] = env.run.monitor[ended]
                if ended.all():
                    break
                env.keep(on := episode.new_tensor(np.flatnonzero(~ended)))
                state, frames, episode = state[on], frames[on], episode[on]
                in_flight = [command[on] for command in in_flight]
        if record and part.stop < count:
            check_recording(env.interface, recorded / part.stop, count)
    results = (values.cpu().numpy() for values in (returns, lengths, terminated, final))
    trace = _in_episode_order(steps, lengths) if record else None
    return Episodes(seeds, *results, *final_unseen, monitor, trace, success)  # type: ignore[call-arg,arg-type]


def _unseen(env: Environment, observed: Tensor) -> tuple[Tensor, Tensor]:
    """`inner` and `sensed`, as in `Trace`."""
    inner = sensed = observed[:, :0]
    if (run := env.run) and (run.plant.observations or run.loop.size > run.plant.states):
        inner = observed.new_tensor(run.state)
    if run and run.plant.sensors:
        sensed = observed.new_tensor(run.reading)
    return inner, sensed


def check_recording(env: Interface, mean_length: float, episodes: int, inner: int = 0) -> None:
    """Refuse to keep more steps than the limit."""
    each = 8 * mean_length * (env.states + inner + env.actions.size + 3)
    if each * episodes > _MOST_RECORDED:
        raise DistillError(
            f"Keeping the steps of {episodes:,} episodes of {env.name} would pass the limit of "
            f"{_MOST_RECORDED >> 30} GiB. Ask for fewer episodes, or a shorter --horizon."
        )


def _sensor(
    perturbations: Perturbations, seeds: np.ndarray, device: torch.device
) -> Callable[[Tensor, Tensor, int], Tensor]:
    """What is seen of the states of some episodes, at a step."""
    if perturbations.noise is None:
        return lambda state, episode, time: state
    keys = torch.tensor(keys_of(seeds, GAUSSIAN_NOISE), device=device)
    scale = torch.tensor(2**0.5 * perturbations.noise, device=device)
    return lambda state, episode, time: (
        state + scale * uniform(keys[episode], range(time, time + 1), state.shape[1])[0].erfinv()
    )


def _in_episode_order(steps: list[Trace], lengths: Tensor) -> Trace:
    trace = Trace(*map(torch.cat, zip(*steps, strict=True)))
    place = (lengths.cumsum(0) - lengths)[trace.episode] + trace.step
    return Trace(*(torch.empty_like(column).index_copy_(0, place, column) for column in trace))


def frames_of(states: Tensor, depth: int, rows: Tensor | None = None) -> Tensor:
    """A `Moment`'s frames at those rows, or at all, of episodes that stand in order of time."""
    rows = torch.arange(len(states), device=states.device) if rows is None else rows
    back = torch.arange(depth - 1, -1, -1, device=states.device)
    return states[(rows[:, None] - back).clamp(min=0)]
