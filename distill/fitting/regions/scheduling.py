"""From one law to several that are closer to the same samples."""

import numpy as np
import torch
from torch import Tensor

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

_MOST_SAMPLES = 400_000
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
        law = pruned(law, samples, least=2 * int(imitation.free.sum()), worth=_WORTH)
    if not law.switches:
        note("More laws come no closer to the teacher than one does, so the controller has one.")
        return one
    # With no teacher to ask, what a region's states do not decide stays as the gradients left it.
    anchor = imitation.anchor or Anchor(one.pieces[0].weights, gains_of(law), imitation.unit)
    anchored = Imitation([samples], law.actions, imitation.free.cpu().numpy(), anchor)
    solved = ByRegion(anchored, law).solve(law, settings, context)
    return min(solved, law, key=lambda own: _distances(own, samples).mean().item())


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
    return mixture.law()


def _odds(costs: Tensor) -> Tensor:
    return (1 + (costs / costs.mean()).nan_to_num(1, 1)) / 2


def pruned(law: Law, samples: Samples, least: int = 1, worth: float | None = None) -> Law:
    """Without the regions that hold fewer than `least` samples, or save less than the share `worth`
    of the distance. The rest are numbered from the most visited down."""
    while law.switches:
        places = law.region(samples.states)
        counts = places.bincount(minlength=law.regions)
        saved = torch.full_like(counts, torch.inf, dtype=torch.float64)
        if worth is not None:
            errors = _squared_errors(law, samples)
            for region in counts.nonzero()[:, 0].tolist():
                own = Samples(samples.states[places == region], samples.targets[places == region])
                others = law.only([k for k in range(law.regions) if k != region])
                change = _squared_errors(others, own).sum() - errors[places == region].sum()
                saved[region] = change - worth * errors.sum()
        saved = saved.where(counts >= least, -torch.inf)
        order = [k for k in counts.argsort(descending=True, stable=True).tolist() if counts[k]]
        worst = min(order, key=lambda k: (saved[k], counts[k]))
        if saved[worst] > 0 or len(order) == 1:
            return law.only(order)
        law = law.only([k for k in order if k != worst])
    return law


def _squared_errors(law: Law, samples: Samples) -> Tensor:
    parts = zip(samples.states.split(1 << 14), samples.targets.split(1 << 14), strict=True)
    return torch.cat([(law.actions.clip(law.outputs(x)) - y).square().sum(1) for x, y in parts])


def _distances(law: Law, samples: Samples) -> Tensor:
    """Each sample's part [N] in the policy distance."""
    if not law.actions.discrete:
        return _squared_errors(law, samples)
    choices = torch.cat([law(states) for states in samples.states.split(1 << 14)])
    return (choices != law.actions.apply(samples.targets)).double()


def _clearly_closer(law: Law, than: Law, samples: Samples) -> bool:
    gains = _distances(than, samples) - _distances(law, samples)
    blocks = torch.stack([own.mean() for own in gains.tensor_split(min(_BLOCKS, len(gains)))])
    return len(blocks) > 1 and bool(blocks.mean() > _CLEARLY * blocks.std() / len(blocks) ** 0.5)
