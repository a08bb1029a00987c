"""Giving a fit the memory that its rig needs, or that was asked for."""

from dataclasses import replace

from distill.core.settings import FitSettings
from distill.fitting.data import Data
from distill.fitting.memory.choice import choose_estimator, integrals
from distill.fitting.memory.distance import FilteredImitation
from distill.fitting.memory.filters import Filters
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant


def with_memory(
    plant: Plant, data: Data, law: Law, settings: FitSettings
) -> FilteredImitation | None:
    """The distance for laws with memory, or None where `law`, the imitation, needs none."""
    if not (plant.is_rig or settings.asks_for_memory) or settings.rules_out_memory or data.focus:
        return None
    estimator = choose_estimator(plant, data.interface, data.episodes, settings.memory)
    filters, imitation = Filters(data.interface, estimator, ()), None
    if filters.names:
        imitation = FilteredImitation(filters, data.episodes, settings.bias)
    loop = ClosedLoop(
        replace(plant, interface=data.interface), (imitation.law if imitation else law).numpy()
    )
    if integrated := integrals(loop, settings.integrate):
        return FilteredImitation(
            replace(filters, integrated=integrated), data.episodes, settings.bias
        )
    return imitation
