"""Laws and their gate, fitted together by gradients through a soft gate."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples, whiten
from distill.laws.law import Law
from distill.optimizers.optimizer import normal

_BATCH = 512
_LEAK = 0.05  # of the slope, where an output is past a limit and its target is not
_SMOOTHING = 1e-3  # under the root
_RIDGE = 0.01  # of the whitening
_GATE_RATE = 0.3  # of the laws'. A gate that hardens early keeps its first, poor boundaries.
_CHUNK = 1 << 21  # outputs at a time


class Phase(NamedTuple):
    """Over its `steps`, Adam's rate falls from `rate` to a twentieth of that."""

    steps: int
    rate: float
    sharpness: float = 1.0  # multiplies the gate's scores


class _Pass(NamedTuple):
    """Over a batch of B rows."""

    features: Tensor  # [r, B]
    values: Tensor  # [starts, K, 1 + m, B]: the score, and the errors before the clip
    errors: Tensor  # [starts, K, m, B]
    stakes: Tensor  # [m, B]
    costs: Tensor  # [starts, K, B]


class Mixture:
    """It minimises Σₖ softmax(scores)ₖ · costₖ, for several random starts side by side.

    A cost is the squared distance of a region's action from the target, or with `root` the distance
    itself, which gives up on the states that no law serves. Every law starts as `origin`.
    `params` [starts, K, 1 + m, r] are whitened, and in units of the origin's own error.
    """

    def __init__(
        self, imitation: Imitation, origin: Law, regions: int, generator: Generator, root: bool
    ) -> None:
        moments, m = imitation.moments, imitation.actions.size
        self._origin, self._generator, self._root = origin, generator, root
        self._basis = whiten(
            moments.state_mean, moments.state_covariance, imitation.searched, _RIDGE
        )
        self._unit, r = math.sqrt(imitation.loss(origin) / m) or 1.0, len(self._basis)
        self.params = self._basis.new_zeros(0, regions, 1 + m, r).float()
        self._widths = [r, m, m, m, m]

    def add_starts(self, count: int) -> None:
        _, regions, rows, r = self.params.shape
        gates = normal(self._generator, self.params, count, regions, 1, r) * 0.5 / r**0.5
        self.params = torch.cat([self.params, pad(gates, (0, 0, 0, rows - 1))])

    def table(self, samples: Samples, stakes: Tensor | None = None) -> Tensor:
        """A row for each sample: its features; and for each action the origin's error, the least
        error, the most, and the `stakes` that multiply its square."""
        states, targets, _ = samples
        limits = states.new_tensor(self._origin.actions.limits)
        errors = [(own - targets) / self._unit for own in (self._origin.outputs(states), *limits)]
        features = pad(states, (0, 1), value=1.0) @ self._basis.T
        stakes = torch.ones_like(targets) if stakes is None else stakes
        return torch.cat([features, *errors, stakes], 1).float()

    def features(self, table: Tensor) -> Tensor:
        return table[:, : len(self._basis)]

    def remoteness(self, table: Tensor) -> Tensor:
        """The squared Mahalanobis distance [N] from the imitation's samples."""
        return self.features(table).square().sum(1)

    def _forward(self, batch: Tensor) -> _Pass:
        features, residual, low, high, stakes = batch.T.contiguous().split(self._widths)
        values = (self.params.flatten(0, 2) @ features).unflatten(0, self.params.shape[:3])
        errors = values[:, :, 1:].add_(residual).clamp(low, high)
        costs = errors.square().mul_(stakes).sum(2)
        costs = costs.add_(_SMOOTHING).sqrt_() if self._root else costs
        return _Pass(features, values, errors, stakes, costs)

    def costs(self, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The scores and the costs [starts, K, ·], a chunk of rows at a time."""
        for batch in table.split(max(_CHUNK // self.params.shape[:3].numel(), 1)):
            own = self._forward(batch)
            yield own.values[:, :, 0], own.costs

    def gradient(self, batch: Tensor, weights: Tensor, sharpness: float) -> Tensor:
        """Of the weighted sum over a batch. The gate's is left divided by the sharpness."""
        features, values, errors, stakes, costs = self._forward(batch)
        shares = soft(values[:, :, 0], sharpness)
        mean = (shares * costs).sum(1, True)
        values[:, :, 0] = (costs - mean).mul_(shares.mul_(weights))
        pull = shares / costs if self._root else 2 * shares
        past = values[:, :, 1:].sub_(errors).abs_().sign_()  # 1 past a limit, and else 0
        past.mul_(_LEAK - 1).add_(1).mul_(errors).mul_(pull[:, :, None]).mul_(stakes)
        return (values.flatten(0, 2) @ features.T).view_as(self.params)

    def train(self, table: Tensor, odds: Tensor, weights: Tensor, phase: Phase) -> None:
        """By Adam, on rows that are drawn by their `odds` [N], and count by their `weights` [N]."""
        picks = draw(odds, phase.steps * _BATCH, self._generator).view(phase.steps, _BATCH)
        first, second = torch.zeros_like(self.params), torch.zeros_like(self.params)
        rates = torch.ones_like(self.params[0, 0, :, :1])
        rates[:1].mul_(_GATE_RATE)
        for step, rows in enumerate(picks):
            gradient = self.gradient(table.index_select(0, rows), weights[rows], phase.sharpness)
            first.lerp_(gradient.nan_to_num_(0, 0, 0), 0.1)
            second.lerp_(gradient.square_().clamp_(max=1e37), max(0.01, 1 / (step + 1)))
            rate = phase.rate * (1 - 0.95 * step / phase.steps)
            self.params.addcdiv_(first * rates, second.sqrt().add_(1e-9), value=-rate)

    def keep_best(self, table: Tensor, weights: Tensor) -> None:
        """The start with the least weighted cost, under its hard gate."""
        hard = [own.gather(1, scores.argmax(1, True))[:, 0] for scores, own in self.costs(table)]
        totals = (torch.cat(hard, 1) * weights).nansum(1, dtype=torch.float64)
        self.params = self.params[totals.argmin()[None]]

    def drop_a_region(self, table: Tensor, weights: Tensor) -> None:
        """From each start, the one whose rows lose least by going to their runners-up."""
        loss, first = self.params.new_zeros(self.params.shape[:2]), 0
        for scores, costs in self.costs(table):
            best = scores.topk(2, 1).indices
            more = costs.gather(1, best).diff(dim=1)[:, 0] * weights[first:][: best.shape[2]]
            loss, first = loss.scatter_add(1, best[:, 0], more), first + best.shape[2]
        kept = loss.argsort(dim=1, stable=True)[:, 1:].sort(1).values
        self.params = self.params.take_along_dim(kept[..., None, None], 1)

    def refit(self, table: Tensor, weights: Tensor, labels: Tensor) -> None:
        """A Gauss-Newton step for each of the first start's laws, on the rows with its label."""
        for region, own in enumerate(self.params[0, :, 1:]):
            rows = labels == region
            features, residual, low, high, _ = table[rows].double().split(self._widths, 1)
            errors = (features @ own.double().T + residual).clamp(low, high)
            weighted = features.T * weights[rows]
            square = weighted @ features
            square.diagonal().add_(1e-9 * square.trace() + 1e-30)
            own -= torch.linalg.solve(square, weighted @ errors).T

    def law(self) -> Law:
        """The first start's. The gate's scale changes nothing, and is made about 1."""
        blocks = self.params[0].double() @ self._basis
        blocks[:, 0] /= blocks[:, 0].abs().max().clamp(min=1e-300).log2().round().exp2()
        blocks[:, 1:] = self._origin.matrix + self._unit * blocks[:, 1:]
        return Law.of_blocks(blocks, self._origin.actions)


def soft(scores: Tensor, sharpness: float) -> Tensor:
    """The softmax over regions [·, K, ·], kept clear of denormal numbers, which are slow."""
    shares = (scores - scores.amax(1, True)).mul_(sharpness).clamp_(min=-30).exp_()
    return shares.div_(shares.sum(1, True))


def draw(odds: Tensor, count: int, generator: Generator) -> Tensor:
    """Indices in random order, each about as often as its odds say."""
    ends, device = odds.double().cumsum(0), odds.device
    evenly = torch.arange(0.5, count, dtype=torch.float64, device=device) * (ends[-1] / count)
    order = torch.randperm(count, generator=generator, device=device)
    return torch.searchsorted(ends, evenly).clamp_(max=len(odds) - 1)[order]
