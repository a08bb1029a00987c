"""Goal `safe` with several laws, which must do better than one does."""

from collections.abc import Callable

from distill.core.progress import note
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.regions.widening import Gated
from distill.fitting.safe.own_episodes import OwnEpisodes
from distill.fitting.safe.synthesis import price
from distill.laws.law import Law

# From a distance, the closest law and any that is known to be safe, to the closest safe one.
Search = Callable[[Imitation, Law, Law | None], Found]


def closest_safe_of_several(
    search: Search, imitation: Imitation, one: Law, wide: Gated, own_episodes: OwnEpisodes | None
) -> Found:
    """`one` and `wide.law` are imitations, whether safe or not. The gate stays as it is.

    The search keeps to the wider distance, since slopes that cost the usual one nothing can cost
    all safety. Where it does not beat one safe law, it starts again from that law.
    """

    def priced(found: Found) -> float:
        along = own_episodes.imitation(found.law, imitation) if own_episodes else imitation
        return price(found, along)

    found = search(wide, wide.law, None)
    if priced(found) < priced(Found(one, "proved")):  # no one law does better
        return found
    single = search(imitation, one, None)
    if single.safety != "unsafe" and priced(single) <= priced(found):
        found = search(wide, wide.law, wide.everywhere(single.law, wide.law))
    if priced(single) <= priced(found):
        note("No safe controller with more laws was closer than one law, so it has one.")
        return single
    return found
