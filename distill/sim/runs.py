"""A batch of a plant's episodes in numpy, with every requirement watched. Needs no torch."""

from dataclasses import dataclass, replace

import numpy as np

from distill.core.errors import DistillError, warn
from distill.plants.plant import Plant
from distill.plants.requirements import Condition, Requirement
from distill.plants.stepping import Exact, RungeKutta
from distill.sim.dips import least_margins, margins_of
from distill.sim.flow import Flow

MAX_COST = 1e100  # of one step, so that statistics of a diverging plant stay finite


@dataclass(frozen=True)
class Tally:
    """How B episodes have fared with the safe box, and then with each requirement."""

    margins: tuple[np.ndarray, ...]  # each [B, K]: the least so far, or for `by` the best sample's
    broken_at: np.ndarray  # [B, 1 + R], in steps, or inf

    @classmethod
    def start(cls, plant: Plant, count: int) -> "Tally":
        margins = [np.full((count, int(np.isfinite(plant.safe.bounds).sum())), np.inf)]
        for each in plant.requirements:
            margins += [
                np.full((count, len(each.clauses)), -np.inf if each.window.some else np.inf)
            ]
        return cls(tuple(margins), np.full((count, len(margins)), np.inf))

    def __getitem__(self, rows: np.ndarray) -> "Tally":
        return Tally(tuple(margins[rows] for margins in self.margins), self.broken_at[rows])

    def __setitem__(self, rows: np.ndarray, other: "Tally") -> None:
        self.broken_at[rows] = other.broken_at
        for ours, theirs in zip(self.margins, other.margins, strict=True):
            ours[rows] = theirs

    @property
    def failed_at(self) -> np.ndarray:
        """When [B] the first thing broke."""
        return self.broken_at.min(1)

    @property
    def failures(self) -> np.ndarray:
        """How many things [B] have broken."""
        return (self.broken_at < np.inf).sum(1)

    def failure(self, plant: Plant, row: int, state: np.ndarray) -> str:
        """What an episode broke first. `state` is its last."""
        times = self.broken_at[row]
        if not np.isfinite(state).all() and np.ceil(times[0]) == np.ceil(times.min()):
            return plant.safe.broken(state)
        if index := int(times.argmin()):
            return plant.requirements[index - 1].text
        if (self.margins[0][row] < 0).any():
            return plant.safe.clause_name(int(self.margins[0][row].argmin()))
        with np.errstate(all="ignore"):
            lost = np.flatnonzero(~np.isfinite(plant.observe(state)))
        return f"{plant.interface.state_names[lost[0]] if len(lost) else 'the cost'} is finite"


class Run:
    """A `rough` one takes few substeps and looks only at those: enough to guide a search."""

    def __init__(self, plant: Plant, states: np.ndarray, rough: bool = False) -> None:
        self.plant, self.state, self.steps = plant, states, 0
        self.tally = Tally.start(plant, len(states))
        self._stepping, self._rough = plant.stepping, rough
        self._plain = not (plant.timed or plant.observations)
        if rough and isinstance(self._stepping, RungeKutta):
            self._stepping = replace(self._stepping, substeps=self._stepping.rough_substeps)
        self._hull, self._checked = np.stack([states, states]), np.ones(len(states), bool)
        with np.errstate(all="ignore"):
            self.observation = plant.observe(states)
        if plant.observations and len(lost := np.argwhere(~np.isfinite(self.observation))):
            name, start = plant.interface.state_names[lost[0, 1]], states[lost[0, 0]].tolist()
            raise DistillError(
                f"{plant.name}: observations.{name} has no value at the start {start}."
            )

    @property
    def ended(self) -> np.ndarray:
        """Which episodes [B] have left the safe box, or are no longer finite."""
        return self.tally.broken_at[:, 0] < np.inf

    def keep(self, rows: np.ndarray) -> None:
        self.state, self.observation = self.state[rows], self.observation[rows]
        self.tally, self._checked = self.tally[rows], self._checked[rows]
        self._hull = self._hull[:, rows]

    @np.errstate(all="ignore")
    def advance(
        self, outputs: np.ndarray, gain: np.ndarray | float, noise: np.ndarray
    ) -> np.ndarray:
        """Take one step, with `noise` [B, d]. Return the action."""
        plant, before = self.plant, self.state
        action, flow = plant.act(outputs, gain), None
        if self._plain:  # a replay may take a million of these, so most steps end here
            after = self._stepping(before, action, noise)
            margins, (least,) = plant.safe.margins(after), self.tally.margins
            if margins.min(initial=0) >= 0 and abs(after.sum()) < np.inf:
                self.state = self.observation = after
                np.minimum(least, margins, out=least)
                self.steps += 1
                return action
            nodes = np.array([before, after])
        elif isinstance(self._stepping, Exact | RungeKutta) and not self._rough:
            flow = Flow(self._stepping, action, noise, np.ptp(self._hull, axis=0), self._checked)
            nodes = self._path(flow)
        else:
            steps, action = [np.asfortranarray(before)], np.asfortranarray(action)
            for _ in range(self._stepping.substeps):
                steps.append(self._stepping.substep(steps[-1], action, noise))
            nodes = np.array(steps)
        self.state, self.observation = nodes[-1], plant.observe(nodes[-1])
        for index, requirement in enumerate((plant.safe, *plant.requirements)):
            if self.tally.margins[index].shape[1]:
                self._watch(index, requirement, nodes, action, flow)
        self.steps += 1
        self.end(~(np.isfinite(self.state).all(1) & np.isfinite(self.observation).all(1)))
        return action

    def end(self, lost: np.ndarray) -> None:
        """End those episodes [B] too. One that has ended cannot meet a requirement still open."""
        broken_at = self.tally.broken_at
        broken_at[:, 0] = np.where(lost, broken_at[:, 0].clip(max=self.steps), broken_at[:, 0])
        for index, each in enumerate(self.plant.requirements, 1):
            reached = each.window.some and (self.tally.margins[index] >= 0).all(1)
            cut = self.ended & np.logical_not(reached) & (each.window.last > self.steps)
            broken_at[cut, index] = broken_at[cut, index].clip(max=self.steps)

    def _path(self, flow: Flow) -> np.ndarray:
        stepping, was_checked = flow.stepping, self._checked.copy()
        count = flow.count
        estimated = isinstance(stepping, RungeKutta) and stepping.ranges is not None
        if isinstance(stepping, RungeKutta) and estimated and not self._looks_between():
            count = 2 * stepping.rough_substeps  # an episode that needs more takes more
        nodes = flow.path(self.state, 1.0, count)
        if not estimated and (isinstance(stepping, Exact) or count != stepping.substeps):
            nodes[-1] = stepping(self.state, flow.action, flow.noise)
        self._hull = np.stack(
            [np.minimum(self._hull[0], nodes[-1]), np.maximum(self._hull[1], nodes[-1])]
        )
        if (was_checked & ~self._checked & (self.tally.failed_at == np.inf)).any():
            warn(
                f"Some episodes of {self.plant.name} miss the integrator's tolerance: there its "
                "equations have no value, blow up, are stiff, or keep switching. Keep a root's "
                "argument above zero with max, smooth a switch with tanh, or use a smaller dt."
            )
        return nodes

    def _looks_between(self) -> bool:
        windows = (each.window for each in self.plant.requirements if not each.window.some)
        return bool(self.plant.safe.bounded.any()) or any(
            window.within(self.steps) for window in windows
        )

    def _watch(
        self,
        index: int,
        requirement: Requirement,
        nodes: np.ndarray,
        action: np.ndarray,
        flow: Flow | None,
    ) -> None:
        window, known = requirement.window, self.tally.margins[index]
        if (part := window.within(self.steps)) is None:
            return
        if flow and not window.some:
            least, when = least_margins(requirement, flow, nodes, *part)
            np.minimum(known, least, out=known)
        else:
            count = len(nodes) - 1
            first, last = (round(share * count) for share in part)
            at = np.arange(first, last + 1, count if window.some else 1)
            if window.acting and not self.plant.continuous:  # a state goes with its own action
                at = at[at == 0]
            elif not index or (window.some and self.steps):  # the start counts for a requirement
                at = at[at > 0]
            margins = margins_of(requirement, nodes[at], action)
            if window.some:
                assert isinstance(requirement, Condition)
                _keep_the_best(requirement, known, margins)
                missed = (known < 0).any(1) & (window.last <= self.steps + 1)
                when = np.where(missed, window.last - self.steps, np.inf)
            else:
                np.minimum(known, margins.min(0, initial=np.inf), out=known)
                when = np.where((margins < 0).any(2), at[:, None] / count, np.inf)
                when = when.min(0, initial=np.inf)
        broken_at = self.tally.broken_at[:, index]
        np.minimum(broken_at, self.steps + when, out=broken_at)


def _keep_the_best(requirement: Condition, known: np.ndarray, samples: np.ndarray) -> None:
    for margins in samples:
        met, was_met = (margins >= 0).all(1), (known >= 0).all(1)
        wider = requirement.own_margin(margins) > requirement.own_margin(known)
        better = np.where(met == was_met, wider, met)
        known[better] = margins[better]


def rewards(run: Run, action: np.ndarray, charged: np.ndarray, unsafe_cost: float) -> np.ndarray:
    """Of the step just taken. `charged` [B] counts the failures from before it."""
    with np.errstate(all="ignore"):
        cost = np.broadcast_to(run.plant.step_cost(run.state, action), len(action))
    if not np.isfinite(cost).all():
        if (np.isnan(cost) & ~run.ended).any():
            raise DistillError(f"The cost of {run.plant.name} is NaN at a state in its safe box.")
        run.end(~np.isfinite(cost))
    cost = np.nan_to_num(cost, nan=0, posinf=0, neginf=0).clip(-MAX_COST, MAX_COST)
    return -cost - unsafe_cost * (run.tally.failures - charged)
