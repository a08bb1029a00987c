"""`--labels critic`: improving the teacher's actions by its own critic before they are imitated."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from distill.core.errors import DistillError
from distill.core.progress import progress
from distill.core.spaces import Actions
from distill.search.cem import CEM

# On actions scaled to ±1.
SEARCH = CEM(25, 1e-3**0.5, parents=5, floor=0.1, floor_limit=0.05, clip=0.5, variance_scale=1 / 5)
_BATCH = 512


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
    middle, half = actions.new_tensor(limits.middle), actions.new_tensor(limits.half_range)
    improved = []
    for done, (seen, own) in enumerate(
        zip(inputs.split(_BATCH), actions.split(_BATCH), strict=True)
    ):
        progress("asking the critic", done * _BATCH, len(inputs))
        state = SEARCH.start(((own - middle) / half).nan_to_num())
        repeated = seen[:, None].expand(-1, SEARCH.population, -1)
        for _ in range(iterations):
            candidates = SEARCH.ask(state, generator).clamp(-1, 1)
            state = SEARCH.tell(state, candidates, -critic(repeated, middle + half * candidates))
        best = limits.apply(middle + half * state.memory["best"])
        improved.append(best.where((critic(seen, best) > critic(seen, own))[:, None], own))
    return torch.cat(improved)
