"""Looking for a scenario in which a loop fails, on the fused kernels."""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from distill.core.progress import progress
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import OperatingPoint, natural_scale, operating_point
from distill.loops.scenarios import Scenarios
from distill.loops.worst_cases import worst_cases
from distill.plants.requirements import is_met
from distill.plants.stepping import FEWEST_SUBSTEPS
from distill.sim.kernels.rollouts import Rollouts
from distill.sim.runs import simulate
from distill.verification.minimiser import Minimiser, lowest
from distill.verification.timescales import Spread, most_steps, steps_needed, usual_steps

_CORNERS, _SEEDS = 1024, 8192  # the most scenarios to begin with
_FEWEST, _PARENTS = 64, 192
_WORK = 2e9  # operations in a run of the seeds. The minimiser takes about twice that again.
_RADII = (0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
_GROWTH = 8  # of the runs' length


@dataclass(frozen=True)
class Trial:
    """The worst scenarios of the last and longest run, which is the first in which one fails."""

    scenarios: Scenarios
    steps: int
    margins: np.ndarray  # [S, K], as the kernel saw them
    fails_at: np.ndarray  # [S], the step, or inf
    long_enough: bool  # for the loop's own time scales
    reach: tuple[np.ndarray, ...] = ()  # as in an `Unknown`, and so is the next
    drifts: bool = False

    @property
    def failed(self) -> np.ndarray:
        return self.fails_at < np.inf

    @property
    def passed(self) -> bool:
        return self.long_enough and not self.failed.any()


def rollouts_for(loop: ClosedLoop, device: torch.device) -> Rollouts:
    return Rollouts(loop, device, torch.float64, "margins")


def falsify(
    loop: ClosedLoop,
    rollouts: Rollouts,
    rng: np.random.Generator,
    suspects: Scenarios | None = None,
    only: int | None = None,
    closely: bool = True,
) -> Trial:
    """Minimise the margins over one horizon. Where something must last, the runs then grow longer
    until one fails, or the loop has had its time and no longer spreads.

    With `only`, there is one run of so many steps. `closely`, it looks between substeps too.
    """
    plant, point, scale = loop.plant, operating_point(loop), natural_scale(loop)
    usual, most, steps = usual_steps(plant), most_steps(plant), plant.interface.horizon
    steps = only or max(steps, plant.steps_to_prove)
    needed = steps_needed(loop, point) if plant.endless and not only else steps
    seeds = _scattered(loop, point, scale, rng, _affordable(loop, steps))
    seeds, spread = suspects + seeds if suspects else seeds, Spread(loop, seeds.starts)
    first = True
    while True:
        progress("looking for a start that fails", steps, max(steps, int(min(needed, most))))

        def margins(scenarios: Scenarios, steps: int = steps) -> np.ndarray:
            return rollouts.once(loop.law[None], scenarios, steps).margins[0].cpu().numpy()

        count, longer = (
            _affordable(loop, steps),
            min(_GROWTH * steps, usual if steps < usual else most),
        )
        predicted = worst_cases(loop, point, steps).scenarios
        if first or steps <= usual:
            minimise = Minimiser(margins, loop.initial, scale, rng)
            radii = _RADII if first else _RADII[1::3]
            worst, _ = minimise(predicted + seeds, radii, count // 4, min(_PARENTS, count))
            # Beside the worst go some of the rest, which may drift out later.
            seeds = worst + seeds[: _affordable(loop, longer) // 2]
        else:  # so long a run is made once
            worst = predicted + seeds[: len(seeds) // 2]
            seeds = predicted + seeds
        outcome = rollouts.once(loop.law[None], seeds, steps)
        found, lasted, final = (
            part[0].cpu().numpy() for part in (outcome.margins, outcome.lasted, outcome.final)
        )
        trial = Trial(seeds, steps, found, np.where(is_met(found).all(1), np.inf, lasted), False)
        if first and closely and not trial.failed.any():
            trial = _with_a_closer_look(loop, trial)
        if only or trial.failed.any():
            return trial
        spreading = spread.goes_on(final, steps, last=steps >= most) and plant.endless
        if (settled := steps >= needed and not spreading) or steps >= most:
            drifts = spread.drifts and plant.endless
            return replace(trial, long_enough=settled, reach=(spread.reach,), drifts=drifts)
        extremes = np.append(final.argmin(0), final.argmax(0))
        kept = np.append(
            lowest(found, _affordable(loop, longer) // 2), np.arange(len(worst), len(seeds))
        )
        seeds, steps, first = seeds[np.union1d(kept, extremes)], longer, False


def _affordable(loop: ClosedLoop, steps: int) -> int:
    """How many scenarios a run of so many steps takes."""
    return int(np.clip(_WORK / (steps * (loop.plant.loop_size + 10 * loop.size)), _FEWEST, _SEEDS))


def _scattered(
    loop: ClosedLoop, point: OperatingPoint, scale: np.ndarray, rng: np.random.Generator, count: int
) -> Scenarios:
    """Corners, and starts of which most lie on faces and edges, in any order.

    Signals sit at the ends of their range. Half are steady, and the others switch with the sign of
    one entry of the state or of a blend, about the equilibrium.
    """
    size, d, wide = loop.size, len(loop.signals), np.flatnonzero(np.ptp(loop.initial, axis=0))
    unit = (rng.uniform(1, 2, (count, 1)) * rng.uniform(-1, 1, (count, size))).clip(-1, 1)
    corners = min(_CORNERS, count // 2, 2 ** min(len(wide) + 3 * bool(d), 30))
    numbers = rng.choice(2 ** min(len(wide), 62), corners, replace=corners > 2 ** len(wide))
    unit[:corners] = np.sign(unit[:corners])
    unit[:corners, wide[:62]] = 2 * (numbers[:, None] >> np.arange(len(wide[:62])) & 1) - 1
    blends = rng.normal(size=(count, size)) * (np.arange(size) < loop.moving)
    blends[::2] = np.eye(size)[rng.integers(loop.moving, size=len(blends[::2]))]
    blends *= rng.integers(2, size=(count, 1)) / scale
    switches = np.column_stack([blends, -blends @ point.local.state])
    amplitudes = rng.choice([-1.0, 1.0], (count, d))
    return Scenarios(loop.within_initial(unit), switches, amplitudes, np.full(count, None))[
        rng.permutation(count)
    ]


def _with_a_closer_look(loop: ClosedLoop, trial: Trial) -> Trial:
    """A kernel looks only at its substeps. Run the worst again, and look between those too."""
    if loop.plant.stepping.substeps < FEWEST_SUBSTEPS and not loop.plant.stated_substeps:
        return trial  # there is nothing between samples, or the plant hardly moves there
    rows, fails_at = lowest(trial.margins, _PARENTS), trial.fails_at.copy()
    runs = simulate(loop, trial.scenarios[rows], trial.steps)
    *_, (run, _) = islice(runs, loop.plant.interface.horizon)
    fails_at[rows] = np.ceil(run.monitor.failed_at).clip(min=1)
    return replace(trial, fails_at=fails_at)
