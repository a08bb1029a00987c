"""The work that a proof may take, counted in substeps of pieces so that it is the same anywhere."""

from dataclasses import dataclass

from distill.plants.plant import Plant

OVERHEAD = 128  # pieces, that a batch costs beyond its own
_USUAL_WORK = 1e9  # substeps times their cost


def usual_budget(plant: Plant) -> int:
    """Less for a plant whose substeps cost more. It is rounded to two digits."""
    width = plant.states + plant.interface.actions.size + len(plant.disturbed) + 1
    cost = (plant.step_size + 40) * (width + 10) + width**3 / 2
    return int(float(f"{_USUAL_WORK * (1 if plant.continuous else 2) / cost:.1e}"))


class OutOfBudget(Exception):
    pass


@dataclass
class Budget:
    total: int
    spent: int = 0

    @staticmethod
    def cost(pieces: int, substeps: float) -> float:
        return (pieces + OVERHEAD) * substeps

    def allows(self, pieces: int, substeps: float) -> bool:
        return self.spent + self.cost(pieces, substeps) <= self.total

    def spend(self, pieces: int, substeps: int) -> None:
        if not self.allows(pieces, substeps):
            raise OutOfBudget
        self.spent += int(self.cost(pieces, substeps))
