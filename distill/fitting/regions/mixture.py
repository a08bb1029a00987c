"""Laws and their gate, fitted together by gradients through a soft gate."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples, whiten
from distill.fitting.regions.fused import MOST_FEATURES, FusedAdam
from distill.laws.law import Law
from distill.optimizers.optimizer import normal
from distill.sim.kernels.self_test import self_tested

_BATCH = 512
_LEAK = 0.05  # of the slope, where an output is past a limit and its target is not
_SMOOTHING = 1e-3  # under the root
_RIDGE = 0.01  # of the whitening
_GATE_RATE = 0.3  # of the laws'. A gate that hardens early keeps its first, poor boundaries.
_FLOOR = -30  # of a score below the highest, which keeps its share clear of slow denormal numbers
_CHUNK = 1 << 21  # outputs at a time

Adam = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float, bool], Tensor]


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

    def costs(self, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The scores and the costs [starts, K, ·], a chunk of rows at a time."""
        for batch in table.split(max(_CHUNK // self.params.shape[:3].numel(), 1)):
            own = _forward(self.params, batch, self._root)
            yield own.values[:, :, 0], own.costs

    def train(self, table: Tensor, odds: Tensor, weights: Tensor, phase: Phase) -> None:
        """By Adam, on rows that are drawn by their `odds` [N], and count by their `weights` [N]."""
        picks = draw(odds, phase.steps * _BATCH, self._generator).view(phase.steps, _BATCH)
        done = torch.arange(phase.steps, dtype=table.dtype, device=table.device) / phase.steps
        rates = phase.rate * (1 - 0.95 * done)
        fuses = table.device.type == "cpu" and len(self._basis) <= MOST_FEATURES
        adam = fused_adam() if fuses else torch_adam
        self.params = adam(self.params, table, weights, picks, rates, phase.sharpness, self._root)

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
            features, residual, low, high, _ = table[rows].double().split(_widths(self.params), 1)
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


def _widths(params: Tensor) -> list[int]:
    """Of the parts of a table."""
    return [params.shape[3], *[params.shape[2] - 1] * 4]


def _forward(params: Tensor, batch: Tensor, root: bool) -> _Pass:
    features, residual, low, high, stakes = batch.T.contiguous().split(_widths(params))
    values = (params.flatten(0, 2) @ features).unflatten(0, params.shape[:3])
    errors = values[:, :, 1:].add_(residual).clamp(low, high)
    costs = errors.square().mul_(stakes).sum(2)
    costs = costs.add_(_SMOOTHING).sqrt_() if root else costs
    return _Pass(features, values, errors, stakes, costs)


def gradient(
    params: Tensor, batch: Tensor, weights: Tensor, sharpness: float, root: bool
) -> Tensor:
    """Of the weighted sum over a batch. The gate's is left divided by the sharpness."""
    features, values, errors, stakes, costs = _forward(params, batch, root)
    shares = soft(values[:, :, 0], sharpness)
    mean = (shares * costs).sum(1, True)
    values[:, :, 0] = (costs - mean).mul_(shares.mul_(weights))
    pull = shares / costs if root else 2 * shares
    past = values[:, :, 1:].sub_(errors).abs_().sign_()  # 1 past a limit, and else 0
    past.mul_(_LEAK - 1).add_(1).mul_(errors).mul_(pull[:, :, None]).mul_(stakes)
    return (values.flatten(0, 2) @ features.T).view_as(params)


def torch_adam(
    params: Tensor,
    table: Tensor,
    weights: Tensor,
    picks: Tensor,
    rates: Tensor,
    sharpness: float,
    root: bool,
) -> Tensor:
    """The `params` after a step on each row of `picks` [steps, B], at its rate."""
    params, first, second = params.clone(), torch.zeros_like(params), torch.zeros_like(params)
    by_row = torch.ones_like(params[0, 0, :, :1])
    by_row[:1].mul_(_GATE_RATE)
    for step, (rows, rate) in enumerate(zip(picks, rates[:, None, None] * by_row, strict=True)):
        slope = gradient(params, table.index_select(0, rows), weights[rows], sharpness, root)
        first.lerp_(slope.nan_to_num_(0, 0, 0), 0.1)
        second.lerp_(slope.square_().clamp_(max=1e37), max(0.01, 1 / (step + 1)))
        params.addcdiv_(first * rate, second.sqrt().add_(1e-9), value=-1)
    return params


@cache
def fused_adam() -> Adam:
    """The same steps, on the CPU."""
    generator = torch.Generator().manual_seed(0)
    params, table = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((2, 3, 3, 4), (3 * _BATCH, 12))
    )
    table[:, 6:8], table[:, 8:] = -table[:, 6:8].abs(), table[:, 8:].abs()
    picks, ones = torch.arange(len(table), device="cpu").view(3, -1), table.new_ones(len(table))

    def build() -> Adam:
        return FusedAdam(
            _BATCH, leak=_LEAK, smoothing=_SMOOTHING, floor=_FLOOR, gate_rate=_GATE_RATE
        )

    def trial(adam: Adam) -> Tensor:
        moved = [adam(params, table, ones, picks, ones[:3] / 9, 2, root) for root in (False, True)]
        return (torch.stack(moved) - params).flatten(1)

    reference: Adam = torch_adam
    return self_tested(build, reference, trial)


def soft(scores: Tensor, sharpness: float) -> Tensor:
    """The softmax over regions [·, K, ·]."""
    shares = (scores - scores.amax(1, True)).mul_(sharpness).clamp_(min=_FLOOR).exp_()
    return shares.div_(shares.sum(1, True))


def draw(odds: Tensor, count: int, generator: Generator) -> Tensor:
    """Indices in random order, each about as often as its odds say."""
    ends, device = odds.double().cumsum(0), odds.device
    evenly = torch.arange(0.5, count, dtype=torch.float64, device=device) * (ends[-1] / count)
    order = torch.randperm(count, generator=generator, device=device)
    return torch.searchsorted(ends, evenly).clamp_(max=len(odds) - 1)[order]
