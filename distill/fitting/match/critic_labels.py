"""Asking the teacher's critic: for better actions to imitate, and for where an error costs most."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Generator, Tensor

from distill.core.errors import DistillError
from distill.core.progress import progress
from distill.core.spaces import Actions
from distill.fitting.context import Context
from distill.fitting.match.whitening import Samples
from distill.optimizers.cem import CEM
from distill.sim.episodes import Trace, frames_of
from distill.teachers import teacher as teachers
from distill.teachers.teacher import Teacher

# On actions scaled to ±1.
OPTIMIZER = CEM(
    25, 1e-3**0.5, parents=5, floor=0.1, floor_limit=0.05, clip=0.5, variance_scale=1 / 5
)
_BATCH, _MOST_STATES = 512, 30_000
_NUDGE = 0.3  # of half an action's range


def critic_samples(teacher: Teacher, trace: Trace, context: Context) -> Samples:
    picks = np.sort(context.rng.permutation(len(trace.step))[:_MOST_STATES])
    rows = torch.tensor(picks, device=trace.step.device)
    frames = frames_of(trace.states, teachers.depth(teacher), rows)
    inputs = teachers.inputs(teacher, frames, trace.step[rows])
    better = improve_actions(
        teacher.critic, inputs, trace.outputs[rows], teacher.actions, context.generator(inputs)
    )
    return Samples(trace.readings[rows], better)


def improve_actions(
    critic: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    actions: Tensor,
    limits: Actions,
    generator: Generator,
    iterations: int = 2,
) -> Tensor:
    """One CEM search per state, from its action [N, m]. Q never falls, and limits are kept."""
    if not limits.bounded:
        raise DistillError("--labels critic needs continuous actions with finite limits.")
    improved = []
    for done, (seen, own) in enumerate(
        zip(inputs.split(_BATCH), actions.split(_BATCH), strict=True)
    ):
        progress("asking the critic", done * _BATCH, len(inputs))
        state = OPTIMIZER.start(limits.to_unit(own).nan_to_num())
        repeated = seen[:, None].expand(-1, OPTIMIZER.population, -1)
        for _ in range(iterations):
            candidates = OPTIMIZER.ask(state, generator).clamp(-1, 1)
            state = OPTIMIZER.tell(
                state, candidates, -critic(repeated, limits.from_unit(candidates))
            )
        best = limits.apply(limits.from_unit(state.best))
        improved.append(best.where((critic(seen, best) > critic(seen, own))[:, None], own))
    return torch.cat(improved)


def sensitivities(teacher: Teacher, samples: Samples, step: Tensor) -> Tensor:
    """How far Q moves [N, m] when one action is nudged either way, along episodes that stand in
    order of time. All are alike where there is no critic to ask."""
    actions, (states, outputs, _) = teacher.actions, samples
    if not (teacher.has_critic and actions.bounded and len(states)):
        return torch.ones_like(outputs)
    inputs = teachers.inputs(teacher, frames_of(states, teachers.depth(teacher)), step)
    nudges = outputs.new_tensor(np.diag(_NUDGE * actions.half_range))
    nudges, changes = torch.cat([0 * nudges[:1], nudges, -nudges]), []
    for seen, own in zip(inputs.split(_BATCH), outputs.split(_BATCH), strict=True):
        repeated = seen[:, None].expand(-1, len(nudges), -1)
        values = teacher.critic(repeated, actions.clip(own[:, None] + nudges))
        changes.append((values[:, 1:] - values[:, :1]).abs().unflatten(1, (2, -1)).sum(1))
    return torch.cat(changes).nan_to_num(0, 0)
