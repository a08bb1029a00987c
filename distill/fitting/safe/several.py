"""Goal `safe` with several laws, which must do better than one does."""

from collections.abc import Callable

from distill.core.progress import note
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.regions.by_region import ByRegion
from distill.fitting.safe.provable import PROOF_IS_WORTH
from distill.laws.law import Law

# From a distance, the closest law and any that is known to be safe, to the closest safe one.
Search = Callable[[Imitation, Law, Law | None], Found]
_PRICES = {"proved": 1.0, "sampled": PROOF_IS_WORTH}


def closest_safe_of_several(
    search: Search, imitation: Imitation, one: Law, wide: ByRegion
) -> Found:
    """`one` and `wide.law` are imitations, whether safe or not. The gate stays as it is.

    The search keeps to the wider distance, since slopes that cost the usual one nothing can cost
    all safety. Where it does not beat one safe law, it starts again from that law.
    """

    def price(found: Found) -> float:
        return (
            imitation.loss(found.law) * _PRICES[found.safety] if _is_safe(found) else float("inf")
        )

    found = search(wide, wide.law, None)
    if price(found) < imitation.loss(one):  # no one law is closer than that
        return found
    single = search(imitation, one, None)
    if _is_safe(single) and price(single) <= price(found):
        found = search(wide, wide.law, wide.law.with_locals(single.law.matrix))
    if price(single) <= price(found):
        note("No safe controller with more laws was closer than one law, so it has one.")
        return single
    return found


def _is_safe(found: Found) -> bool:
    return found.safety in _PRICES
