"""Where a proof's flowpipes start, and when each has been followed far enough."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from distill.verification.reach.flowpipe import Flowpipe
from distill.verification.reach.invariants import Invariants
from distill.verification.reach.problem import Problem, Resolution
from distill.verification.reach.zonotopes import Zonotopes


class Origin(ABC):
    """A set of starts, in D coordinates that end with the loop's constants. A proof covers it with
    boxes [2, P, D] of those."""

    @property
    @abstractmethod
    def cells(self) -> np.ndarray:
        """The first boxes [2, Q, D]."""

    @property
    @abstractmethod
    def axes(self) -> np.ndarray:
        """The coordinates that have a lead."""

    @property
    @abstractmethod
    def resolution(self) -> Resolution:
        """To begin with."""

    @abstractmethod
    def sets(self, boxes: np.ndarray) -> Zonotopes: ...

    @abstractmethod
    def finish(self, pipe: Flowpipe, cell: np.ndarray) -> np.ndarray | float:
        """The step [P] up to which each of the pipe's sets must still be followed."""

    def narrowed(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes that hold the same starts. One that holds none may have a low above its high."""
        return boxes


@dataclass(frozen=True)
class InitialBox(Origin):
    """Its coordinates are the loop's state. A flowpipe may end in one of the `invariants`."""

    problem: Problem
    invariants: Invariants | None = None

    @property
    def cells(self) -> np.ndarray:
        loop = self.problem.loop
        if self.invariants is None:
            return loop.initial[:, None]
        boxes = np.tile(loop.initial, (len(self.invariants.basis.cells), 1, 1))
        boxes[..., loop.moving :] = self.invariants.basis.cells
        return boxes.swapaxes(0, 1)

    @property
    def axes(self) -> np.ndarray:
        loop = self.problem.loop
        constant = np.arange(loop.size) >= loop.moving
        return np.flatnonzero((np.ptp(loop.initial, axis=0) > 0) | constant)

    @property
    def resolution(self) -> Resolution:
        return (self.invariants or self.problem).resolution

    def sets(self, boxes: np.ndarray) -> Zonotopes:
        return Zonotopes.boxes(boxes[0], boxes[1], self.axes)

    def finish(self, pipe: Flowpipe, cell: np.ndarray) -> np.ndarray | float:
        if self.invariants is None or pipe.yet_to_begin:
            return np.inf
        return np.asarray(
            np.maximum(self.invariants.finish(self.problem, pipe, cell), pipe.steps + 1)
        )
