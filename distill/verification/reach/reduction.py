"""Order reduction: a set that holds a zonotope plus an ellipsoid, and has fewer generators.

A generator that goes lengthens the one that stays and is most nearly parallel to it. What is left
of it joins the ellipsoid, by the outer sum of Kurzhanski and Vályi, "Ellipsoidal calculus for
estimation and control" (1997). A box in its place would grow each time that a slow loop turned it.
"""

from typing import NamedTuple

import numpy as np

from distill.verification.reach.rounding import TINY, length, of_sum, up

_LEAST_SHARE = 1e-9  # of an ellipsoid, so that nothing is stretched beyond measure
_PARALLEL = 0.9  # the cosine from which on a generator is better added to another
_RIVALS, _MOST_PAIRS = 256, 1 << 19  # the longest, that each is compared with; and pairs at once


class Reduced(NamedTuple):
    """Each of its columns is in b blocks of N rows, which count for up to 1 each."""

    errors: np.ndarray  # [P, b, N, order]
    ball: np.ndarray  # [P, b, N, ·]
    sensitivity: np.ndarray  # [P, order + 1, J]
    box: np.ndarray  # [P, N], for rounding


def reduce_order(
    errors: np.ndarray, ball: np.ndarray, sensitivity: np.ndarray, order: int, metric: np.ndarray
) -> Reduced:
    """Of `errors` [P, b, N, G] and a `ball` [P, b, N, B].

    Each column matters by its later effect, which `metric` [·, N] measures, and by its share in
    each row.
    """
    (count, blocks, size, width), batch = errors.shape, np.arange(len(errors))[:, None]
    columns = np.concatenate([errors, ball], 3)
    measures = metric @ columns, columns / length(columns[:, :1])[..., None]
    flat = (each.reshape(count, -1, columns.shape[3]) for each in measures)
    measured = np.hstack([each / length(each.reshape(count, 1, -1))[..., None] for each in flat])
    measured = np.nan_to_num(measured, copy=False).swapaxes(1, 2)
    weights = length(measured)
    parts = np.array_split(np.arange(count), min(count * width * _RIVALS // _MOST_PAIRS + 1, count))
    found = (_choose(measured[part, :width], weights[part, :width], order) for part in parts)
    small, large, nearest = map(np.concatenate, zip(*found, strict=True))

    # g ξ + k ξ' = (g − λ k) ξ + k (λ ξ + ξ'), for any λ.
    rows, into = errors.reshape(count, blocks * size, width).swapaxes(1, 2), large[batch, nearest]
    of_small, of_into = weights[batch, small], weights[batch, into]
    along = np.einsum("ijk,ijk->ij", measured[batch, small], measured[batch, into]) / of_into
    along *= np.abs(along) > _PARALLEL * of_small
    factors = (along / of_into)[..., None]
    rest = rows[batch, small] - factors * rows[batch, into]
    going = sensitivity[batch, np.hstack([small, np.full((count, 1), -1)])]
    growth, staying = np.ones((count, order, 1)), sensitivity[batch, large]
    np.add.at(growth, (batch, nearest), np.abs(factors))
    np.add.at(staying, (batch, nearest), np.abs(factors) * going[:, :-1])
    kept = rows[batch, large] * up(growth, width)
    rounding = of_sum(0) * (np.abs(rest).sum(1) + 2 * np.abs(kept).sum(1))

    left = np.sqrt((of_small**2 - along**2).clip(min=0)) + 1e-6 * of_small
    shares = np.column_stack([left, length(weights[:, width:])])
    shares = np.maximum(shares / (shares.sum(1, keepdims=True) + TINY), _LEAST_SHARE)
    whole = ball.reshape(count, blocks * size, -1)
    ball, residue = _compressed(_outer_sum(rest.swapaxes(1, 2), whole, shares))
    return Reduced(
        kept.swapaxes(1, 2).reshape(count, blocks, size, order),
        ball.reshape(count, blocks, size, -1),
        np.concatenate([staying / growth, shares[:, None] @ going], 1),
        up((residue + rounding).reshape(count, blocks, size).sum(1), blocks + width),
    )


def _choose(vectors: np.ndarray, lengths: np.ndarray, order: int) -> tuple[np.ndarray, ...]:
    """Of vectors [P, G, ·]: those that go, those that stay, and the place of each one's nearest.

    Those stay of which the most would be left beside any longer one.
    """
    batch, ranked = np.arange(len(vectors))[:, None], np.argsort(-lengths, axis=1)
    units = (vectors / lengths[..., None])[batch, ranked].astype(np.float32)
    cosines = np.abs(units @ units[:, :_RIVALS].swapaxes(1, 2))
    longer = np.tri(cosines.shape[1], cosines.shape[2], k=-1, dtype=np.float32)
    left = lengths[batch, ranked] * np.sqrt((1 - (cosines * longer).max(2) ** 2).clip(min=1e-6))
    small, large = np.split(np.argpartition(left, -order, axis=1), [-order], axis=1)
    large.sort(1)
    nearest = np.abs(units[batch, small] @ units[batch, large[:, :_RIVALS]].swapaxes(1, 2)).argmax(
        2
    )
    return ranked[batch, small], ranked[batch, large], nearest


def _outer_sum(generators: np.ndarray, ball: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """An ellipsoid that holds the sum of some generators [P, N, G] and a ball, with those weights
    [P, G + 1]. For any pᵢ with the sum S, sets Lᵢ ζᵢ add up to no more than the one whose columns
    are all the √(S / pᵢ) Lᵢ."""
    stretch = np.sqrt(up(shares.sum(1, keepdims=True), shares.shape[1]) / shares)[:, None]
    return np.concatenate([generators * stretch[..., :-1], ball * stretch[..., -1:]], 2)


def farthest(generators: np.ndarray, ball: np.ndarray) -> np.ndarray:
    """The most [P] that the length of generators · ξ + ball · ζ can be, but for rounding."""
    lengths, of_ball = length(generators, 1), spectral_norm(ball)
    shares = np.column_stack([lengths, of_ball + TINY])
    shares = np.maximum(shares / shares.sum(1, keepdims=True), _LEAST_SHARE)
    by_rows = length(np.abs(generators).sum(2)) + of_ball
    return np.minimum(by_rows, spectral_norm(_outer_sum(generators, ball, shares)))


def spectral_norm(matrices: np.ndarray) -> np.ndarray:
    """LAPACK's largest singular value is within a few units in the last place."""
    if not matrices.size:
        return np.zeros(matrices.shape[:-2])
    finite = np.isfinite(matrices).all((-2, -1))
    largest = np.linalg.svd(np.nan_to_num(matrices, posinf=0, neginf=0), compute_uv=False)[..., 0]
    return np.where(finite, largest * (1 + 1e-10), np.nan)


def _compressed(ball: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A ball of at most N columns, and a box [P, N] for what rounding left over."""
    q, r = (factor.swapaxes(1, 2) for factor in np.linalg.qr(ball.swapaxes(1, 2)))
    size, count = q.shape[1:]
    stretch = np.sqrt(np.abs(q @ q.swapaxes(1, 2)).sum(2).max(1) + 2 * size * of_sum(count))
    rounding = of_sum(size) * (np.abs(r) @ np.abs(q) + np.abs(ball))
    residue = length(np.abs(ball - r @ q) + rounding) + of_sum(0) * length(r)
    return r * stretch[:, None, None], up(residue)
