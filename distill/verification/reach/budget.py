"""The work that a proof may take, counted in substeps of pieces so that it is the same anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from distill.loops.closed_loop import ClosedLoop

OVERHEAD = 128  # pieces, that a batch costs beyond its own
_USUAL_WORK = 9e8  # substeps times their cost


def usual_budget(loop: ClosedLoop) -> int:
    """Less for a loop whose substeps cost more. It is rounded to two digits."""
    plant = loop.plant
    width = loop.moving + plant.interface.actions.size + len(loop.signals) + 1
    cost = (plant.step_size + 40) * (width + 10) + width**3 / 2
    if not plant.continuous:  # there is no tube to find and no series to sum
        cost = 1400 + cost / 8
    cost /= 3 if loop.law.memory else 1  # its filters have slow modes, which take many more steps
    return int(float(f"{_USUAL_WORK / cost:.1e}"))


class OutOfBudget(Exception):
    pass


@dataclass
class Budget:
    total: int
    spent: int = 0

    def allows(self, pieces: float, substeps: float) -> bool:
        return self.spent + (pieces + OVERHEAD) * substeps <= self.total

    def spend(self, pieces: float, substeps: int) -> None:
        if not self.allows(pieces, substeps):
            raise OutOfBudget
        self.spent += int((pieces + OVERHEAD) * substeps)

    @contextmanager
    def at_most(self, work: float) -> Iterator[None]:
        """For a part of the work that the rest can do without."""
        total, self.total = self.total, min(self.spent + int(work), self.total)
        try:
            yield
        finally:
            self.total = total

    @property
    def used_up(self) -> str:
        return (
            f"used up the limit of {self.total:,} steps of pieces, which certify's --budget raises"
        )
