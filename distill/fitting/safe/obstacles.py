"""What stands in the way where no safe law is found. Each suspect is taken away in turn."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from distill.core.progress import progress
from distill.core.wording import number
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant
from distill.plants.ranges import Range
from distill.plants.requirements import SafeBox

Relaxation = Callable[[ClosedLoop], ClosedLoop]
_MOST_REQUIREMENTS = 8  # that are tried


def obstacles(loop: ClosedLoop, search: Callable[[ClosedLoop], Law | None]) -> list[str]:
    """Those without any one of which a law is found, in words. Ranges are the first suspects.

    The loop's law should be the imitation. What a failed search ends at is no place to start from.
    """
    uncertain, required = _uncertainties(loop), _requirements(loop.plant)

    def helpful(relaxations: dict[str, Relaxation], within: ClosedLoop) -> list[str]:
        found = []
        for index, (name, relax) in enumerate(relaxations.items()):
            progress("looking for what is in the way", index, len(relaxations))
            found += [name] if len(relaxations) == 1 or search(relax(within)) is not None else []
        return found

    ideal = reduce(lambda loop, relax: relax(loop), uncertain.values(), loop)
    if uncertain and (law := search(ideal)) is not None:
        together = f"several of these together: {'; '.join(uncertain)}"
        return helpful(uncertain, loop.under(law)) or [together]
    even = ", even with nothing uncertain" if uncertain else ""
    return [name + even for name in helpful(required, ideal)]


def _with(loop: ClosedLoop, **changes: object) -> ClosedLoop:
    return replace(loop, plant=replace(loop.plant, **changes))  # type: ignore[arg-type]


def _uncertainties(loop: ClosedLoop) -> dict[str, Relaxation]:
    plant, found = loop.plant, dict[str, Relaxation]()

    def pinning(table: str, chosen: Range) -> Relaxation:
        middle = Range(chosen.name, *[(chosen.low + chosen.high) / 2] * 2)
        return lambda loop: _with(
            loop, **{table: tuple(middle if r == chosen else r for r in getattr(loop.plant, table))}
        )

    for table in ("parameters", "disturbances"):
        for each in getattr(plant, table):
            name = f"the range of {each.name}, from {number(each.low)} to {number(each.high)}"
            found[name] = pinning(table, each)
    if loop.gain_tolerance:
        found[f"--margin {loop.gain_tolerance:g}"] = lambda loop: replace(loop, gain_tolerance=0.0)
    if len(plant.disturbed):
        calm = replace(plant.dynamics, noise_bound=0 * plant.dynamics.noise_bound)
        names = ", ".join(plant.state_names[index] for index in plant.disturbed)
        found[f"the disturbance of {names}"] = lambda loop: _with(loop, dynamics=calm)
    if (sensors := plant.sensors) and len(sensors.inexact):
        exact = replace(sensors, noise=0 * sensors.noise, resolution=0 * sensors.resolution)
        found["the sensors' noise and resolution"] = lambda loop: _with(loop, sensors=exact)
    if any(plant.delays):
        found["the delay"] = lambda loop: _with(loop, delays=(0,) * len(plant.delays))
    return found


def _requirements(plant: Plant) -> dict[str, Relaxation]:
    def without(dropped: object) -> Relaxation:
        kept = tuple(each for each in plant.requirements if each is not dropped)
        return lambda loop: _with(loop, requirements=kept)

    tried = plant.requirements[:_MOST_REQUIREMENTS]
    found = {f"the requirement {each.text}": without(each) for each in tried}
    if plant.safe.bounded.any():
        everywhere = np.outer([-np.inf, np.inf], np.ones(plant.states))
        open_box = SafeBox.around(plant.initial, plant.state_names, everywhere)
        found["the safe box"] = lambda loop: _with(loop, safe=open_box)
    return found
