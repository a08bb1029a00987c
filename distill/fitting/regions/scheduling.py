"""From one law to several that are closer to the same samples."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.progress import note, progress
from distill.core.seeds import held_out
from distill.core.settings import SearchSettings
from distill.fitting.context import Context
from distill.fitting.match.anchor import Anchor, gains_of
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.fitting.regions.boundaries import polish
from distill.fitting.regions.by_region import ByRegion
from distill.fitting.regions.mixture import Mixture, Phase, draw, soft
from distill.laws.law import Law

_MOST_SAMPLES, _CHUNK = 400_000, 1 << 14
_MOST_STARTS, _REGIONS_AT_ONCE = 16, 64  # over all starts
_SPARE = 3  # regions that each start has at first, since some come to nothing
_WORTH = 0.002  # of the distance, that a region must save
_EXACT = 1e-12  # of the actions' mean square: a distance that is only rounding
_BLOCKS, _CLEARLY = 20, 2.0  # of held-out rows, and standard errors


def schedule(
    imitation: Imitation, one: Law, regions: int, settings: SearchSettings, context: Context
) -> Law:
    """Up to so many laws; or `one`, unless they are clearly closer on rows that they have not seen.

    Gradients find the gate, and then each region's law is searched for as one law is.
    """
    if regions == 1:
        return one
    (samples,) = imitation.parts
    held = torch.tensor(held_out(len(samples.states), context.rng), device=samples.states.device)
    law = one
    if imitation.loss(one) > _EXACT * imitation.unit**2 and imitation.searched.any():
        law = _by_gradients(imitation, one, held, regions, context)
    if not law.switches:
        note("On these samples, more laws are not clearly closer than one. The controller has one.")
        return one
    # With no teacher to ask, what a region's states do not decide stays as the gradients left it.
    anchor = imitation.anchor or Anchor(one.pieces[0].weights, gains_of(law), imitation.unit)
    anchored = imitation.of([samples], anchor)
    solved = ByRegion(anchored, law).solve(law, settings, context)
    return min(solved, law, one, key=lambda own: _distances(own, samples).mean().item())


def _by_gradients(
    imitation: Imitation, one: Law, held: Tensor, regions: int, context: Context
) -> Law:
    """A few rows carry most of the error: at first the transients, and later those at a boundary.
    So rows are drawn by their cost, and count for that much less."""
    (samples,) = imitation.parts
    fresh = Samples(samples.states[held], samples.targets[held])
    generator, weights = context.generator(samples.states), torch.ones_like(samples.states[:, 0])
    if len(weights) > _MOST_SAMPLES:
        odds = _odds(_squared_errors(one, samples))
        rows = draw(odds, _MOST_SAMPLES, generator)
        samples, weights = Samples(samples.states[rows], samples.targets[rows]), 1 / odds[rows]
        held = held[rows]
    starts = int(np.clip(_REGIONS_AT_ONCE // (regions + _SPARE), 2, _MOST_STARTS))
    mixture = Mixture(imitation, one, regions + _SPARE, generator, root=False)
    whole = mixture.table(samples), (weights / weights.mean()).float()
    table, weights = (own[~held] for own in whole)

    def train(phase: Phase) -> None:
        progress("finding the regions")
        chunks = ((soft(s, phase.sharpness) * c).sum(1).mean(0) for s, c in mixture.costs(table))
        odds = _odds(weights * torch.cat(list(chunks)))
        mixture.train(table, odds, weights / odds, phase)

    mixture.add_starts(starts)
    train(Phase(800, 0.06))
    for _ in range(_SPARE):
        mixture.drop_a_region(table, weights)
        train(Phase(300, 0.06))
    mixture.keep_best(table, weights)
    for phase in (Phase(1500, 0.03, 2), Phase(600, 0.01, 6)):
        train(phase)
    if not _clearly_closer(mixture.law(), one, fresh):
        return one
    polish(mixture, *whole)
    return pruned(mixture.law(), samples, whole[1].double(), least=2 * int(imitation.free.sum()))


def _odds(costs: Tensor) -> Tensor:
    return (1 + (costs / costs.mean()).nan_to_num(1, 1)) / 2


def pruned(law: Law, samples: Samples, weights: Tensor, least: int) -> Law:
    """Without the regions that hold fewer than `least` samples, or save next to nothing of the
    weighted distance. The rest are numbered from the most visited down."""
    while law.switches:
        places, errors = map(torch.cat, zip(*_two_best(law, samples), strict=True))
        counts, errors = places.bincount(minlength=law.regions), errors * weights[:, None]
        saved = places.bincount(errors.diff()[:, 0], law.regions) - _WORTH * errors[:, 0].sum()
        merits = list(
            zip(saved.where(counts >= least, -torch.inf).tolist(), counts.tolist(), strict=True)
        )
        order = places.bincount(weights, law.regions).argsort(descending=True, stable=True)
        visited = [region for region in order.tolist() if merits[region][1]]
        worst = min(visited, key=merits.__getitem__)
        if merits[worst][0] > 0 or len(visited) == 1:
            return law.only(visited)
        law = law.only([region for region in visited if region != worst])
    return law


def _two_best(law: Law, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
    """By chunks: the region in force [·], and its squared error and the runner-up's [·, 2]."""
    for states, targets in zip(
        samples.states.split(_CHUNK), samples.targets.split(_CHUNK), strict=True
    ):
        rows = (pad(states, (0, 1), value=1.0) @ law.matrix.T).unflatten(1, (law.regions, -1))
        first = rows[..., 0].argmax(1, True)
        second = rows[..., 0].scatter(1, first, -torch.inf).argmax(1, True)
        outputs = rows[..., 1:].take_along_dim(torch.cat([first, second], 1)[..., None], 1)
        yield first[:, 0], (law.actions.clip(outputs) - targets[:, None]).square().sum(2)


def _squared_errors(law: Law, samples: Samples) -> Tensor:
    parts = zip(samples.states.split(_CHUNK), samples.targets.split(_CHUNK), strict=True)
    return torch.cat([(law.actions.clip(law.outputs(x)) - y).square().sum(1) for x, y in parts])


def _distances(law: Law, samples: Samples) -> Tensor:
    """Each sample's part [N] in the policy distance."""
    if not law.actions.discrete:
        return _squared_errors(law, samples)
    choices = torch.cat([law(states) for states in samples.states.split(_CHUNK)])
    return (choices != law.actions.apply(samples.targets)).double()


def _clearly_closer(law: Law, than: Law, samples: Samples) -> bool:
    gains = _distances(than, samples) - _distances(law, samples)
    blocks = torch.stack([own.mean() for own in gains.tensor_split(min(_BLOCKS, len(gains)))])
    return len(blocks) > 1 and bool(blocks.mean() > _CLEARLY * blocks.std() / len(blocks) ** 0.5)
