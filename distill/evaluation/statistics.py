"""Estimates from returns, and their intervals."""

from collections.abc import Callable

import numpy as np

CONFIDENCE = 0.95
_RESAMPLES, _AT_ONCE = 1000, 20


def standard_error(values: np.ndarray) -> float | None:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None


def interquartile_mean(returns: np.ndarray) -> float:
    """Without the lowest and the highest quarter, each rounded down, as scipy's `trim_mean`."""
    ordered = np.sort(returns, axis=None)
    quarter = len(ordered) // 4
    return float(ordered[quarter : len(ordered) - quarter].mean())


def difference(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return ours - theirs


def share(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """1 + (R − R*) / |R*|. That is R / R* where R* is positive, and below 1 wherever R < R*."""
    return 1 + (ours - theirs) / np.abs(theirs)


class Bootstrap:
    """Mean returns of some runs [runs, episodes] and of their teacher [episodes], resampled.

    Episodes are drawn in pairs, since all ran on the same ones. Runs are drawn apart from them.
    """

    def __init__(self, runs: np.ndarray, teacher: np.ndarray, rng: np.random.Generator) -> None:
        self._means, self._counts = (runs.mean(), teacher.mean()), runs.shape
        by_run = _resampled(runs.mean(1)[None], rng)[0], np.full(_RESAMPLES, teacher.mean())
        by_episode = _resampled(np.stack([runs.mean(0), teacher]), rng)
        self._draws = [(ours, theirs) for ours, theirs in (by_run, by_episode)]
        # Otherwise the teacher's mean may be zero, and a share of it has no bounds.
        self.teacher_has_a_sign = bool((by_episode[1] * teacher.mean() > 0).all())

    def interval(
        self, figure: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> list[float] | None:
        """The figure ± √Σ (t · s)², over runs and episodes; None after a single episode.

        s is the bootstrap's standard error, corrected by √(n / (n − 1)), and t is Student's
        quantile. Plain percentiles would be far too narrow with five runs.
        """
        from scipy.special import stdtrit

        if self._counts[1] < 2:
            return None
        squares = [
            stdtrit(n - 1, (1 + CONFIDENCE) / 2) ** 2 * n / (n - 1) * figure(*draws).var()
            for n, draws in zip(self._counts, self._draws, strict=True)
            if n > 1
        ]
        middle, radius = float(figure(*self._means)), float(np.sqrt(sum(squares)))
        return [middle - radius, middle + radius]


def _resampled(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The means [k, resamples] of rows [k, n], over the same columns drawn with replacement."""
    count = rows.shape[1]
    shape = _AT_ONCE, count
    draws = [
        rows[:, rng.integers(count, size=shape)].mean(2) for _ in range(_RESAMPLES // _AT_ONCE)
    ]
    return np.hstack(draws)
