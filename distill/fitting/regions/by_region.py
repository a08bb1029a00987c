"""Imitation under a fixed gate, where each region is a problem of one law."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from distill.core.settings import SearchSettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart, Samples
from distill.fitting.regions.charts import Move, Moves, rows_of
from distill.laws.law import Law
from distill.optimizers.optimizer import Objective


class ByRegion(Imitation):
    """The same distance as `whole`, for laws with the gate of `law`. Only `regions` may change."""

    def __init__(self, whole: Imitation, law: Law, regions: Sequence[int] | None = None) -> None:
        super().__init__(whole.parts, whole.actions, whole.free.cpu().numpy(), whole.anchor)
        self.law, self._changing = law, regions
        self._shares: dict[int, float] = {}  # of the loss's weight, for each that has any samples
        self._own: dict[int, Imitation] = {}
        places = [law.region(part.states) for part in self.parts]
        for region in range(law.regions) if regions is None else regions:
            parts = [
                Samples(states[inside], targets[inside], weight * inside.double().mean().item())
                for (states, targets, weight), place in zip(self.parts, places, strict=True)
                for inside in [place == region]
            ]
            if share := sum(part.weight for part in parts):
                parts = [part._replace(weight=part.weight / share) for part in parts]
                anchor = self.anchor and self.anchor.within(law, region)
                self._own[region] = self.of(parts, anchor)
                self._shares[region] = share

    def on(self, device: torch.device) -> Imitation:
        if (whole := super().on(device)) is self:
            return self
        return ByRegion(whole, self.law.beside(whole.moments.mean), self._changing)

    def with_samples(self, parts: Sequence[Samples]) -> Imitation:
        return ByRegion(self.of(parts), self.law, self._changing)

    def solve(self, start: Law, settings: SearchSettings, context: Context) -> Law:
        """One region after another. The history gets the whole distance after each."""
        law, loss = start, self.loss(start)
        for region, own in self._own.items():
            before, unrecorded = law.local(region), replace(context, points=[])
            after = own.solve(before, settings, unrecorded)
            law, context.used = _with(law, {region: after}), unrecorded.used
            loss += self._shares[region] * (own.loss(after) - own.loss(before))
            context.record("regions", "distance", max(loss, 0))
        return law

    def around(
        self, start: Law, variance: Tensor, free: Tensor, context: Context
    ) -> tuple[Chart, Objective]:
        """Each region is whitened on its own states, and scaled so that the whole bowl is round."""
        rows, moves, terms = rows_of(start), [], []
        for region, own in self._own.items():
            local, share = start.local(region), self._shares[region]
            around = own.coordinates(local, variance, free)
            around = replace(around, basis=around.basis * self.unit / own.unit / share**0.5)
            moves.append(Move(rows[:, region, 1:], around.basis))
            objective = own.objective(around, own.clipping_matters(local), context)
            terms.append((share * (own.unit / self.unit) ** 2, objective))
        chart = Moves(start, moves)
        changing = sum(self._shares[k] * own.loss(start.local(k)) for k, own in self._own.items())
        fixed = max(self.loss(start) - changing, 0) / self.unit**2

        def total(params: Tensor) -> Tensor:
            parts = zip(terms, params.split(chart.sizes, -1), strict=True)
            return sum((k * term(own) for (k, term), own in parts), fixed + 0 * params.sum(-1))

        return chart, total

    def rounded(self, law: Law) -> Law:
        if self._changing is None:
            return law.rounded()
        law = law.numpy()
        matrices = law.blocks[:, 1:].copy()
        matrices[self._changing] = law.rounded().blocks[self._changing, 1:]
        return law.with_locals(matrices)

    def steadier(self, law: Law) -> Iterator[Law]:
        for versions in zip_longest(*(own.steadier(law.local(k)) for k, own in self._own.items())):
            pairs = zip(self._own, versions, strict=True)
            yield _with(law, {region: own for region, own in pairs if own is not None})


def _with(law: Law, changed: dict[int, Law]) -> Law:
    laws = (changed.get(region, law.local(region)) for region in range(law.regions))
    return law.with_locals(torch.stack([own.matrix for own in laws]))
