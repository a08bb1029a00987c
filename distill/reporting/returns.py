"""The plot of each episode's return."""

from typing import Any

import numpy as np

from distill.reporting.drawing import COLOURS, GUIDE, STUDENT, Panel
from distill.sim.episodes import Episodes


def distribution(runs: dict[str, Episodes]) -> Panel | None:
    """A plant's failed episodes are left out, since their penalty would hide all the rest."""
    returns = {who: np.where(run.failed, np.nan, run.returns) for who, run in runs.items()}
    kept = {who: own[np.isfinite(own)] for who, own in returns.items()}
    if not len(every := np.concatenate(list(kept.values()))):
        return None
    room = 0.01 * (np.ptp(every) or np.abs(every).max()) or 1
    ends = every.min() - room, every.max() + room
    edges = np.linspace(*ends, int(np.clip(len(every) // 2, 16, 50)))

    def draw(figure: Any) -> None:
        counts, *paired = figure.subplots(
            1, len(runs), squeeze=False, width_ratios=[2, 1][: len(runs)]
        ).flat
        for who, own in kept.items():
            counts.hist(own, edges, color=COLOURS[who], alpha=0.6, label=who)
        counts.set(xlabel="return", ylabel="episodes")
        counts.locator_params(axis="y", integer=True, nbins=5)
        counts.legend(frameon=False)
        for axes in paired:
            many = len(every) > 200
            axes.plot(*returns.values(), "o", ms=3 if many else 5, color=STUDENT, alpha=0.5, mew=0)
            axes.plot(ends, ends, color=GUIDE, lw=1, ls="--")
            axes.set(xlabel="teacher", ylabel="controller", box_aspect=1)
            axes.locator_params(nbins=4)

    caption = "How they spread over the episodes."
    caption += " Above the diagonal, the controller did better from the same start." * (
        len(runs) > 1
    )
    lost = {who: len(returns[who]) - len(own) for who, own in kept.items()}
    if failed := [f"{count:,} of the {who}'s" for who, count in lost.items() if count]:
        caption += f" Failed episodes are left out: {' and '.join(failed)}."
    return Panel("Returns", caption, 2.8, draw)
