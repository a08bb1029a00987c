"""The accurate simulation, which has the last word on what fails. It needs no torch.

A `Run` steps an open loop. Episodes drive a `SeededRun`, and `simulate` closes the loop around one.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.operations import NUMPY
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop, Sample
from distill.loops.scenarios import Scenarios, relay_signals
from distill.plants.courses import Course
from distill.plants.stepping import Exact, RungeKutta
from distill.sim.flow import Flow
from distill.sim.monitor import Monitor

MAX_COST = 1e100  # of one step, so that statistics of a diverging plant stay finite


class Run:
    """A batch of B episodes from a loop's `states` [B, N], with every requirement watched."""

    def __init__(self, loop: OpenLoop, states: np.ndarray) -> None:
        self.loop, self.plant, self.state, self.steps = loop, loop.plant, states, 0
        self.monitor = Monitor.start(loop.plant, len(states))
        self._hull, self._checked = np.stack([self.x, self.x]), np.ones(len(states), bool)
        with np.errstate(all="ignore"):
            finite = _all_finite(loop.must_be_finite(states, loop.calm(states)))
        if not np.all(finite):
            start = states[np.argmin(finite)]
            raise DistillError(
                f"{loop.plant.name}: {loop.lacking_a_value(start)[0]} has no value at the start "
                f"{loop.split(start)[0].tolist()}."
            )

    @property
    def x(self) -> np.ndarray:
        """The plant's own states [B, n]."""
        return self.state[:, : self.plant.states]

    def keep(self, rows: np.ndarray) -> None:
        self.state, self.monitor = self.state[rows], self.monitor[rows]
        self._hull, self._checked = self._hull[:, rows], self._checked[rows]

    @np.errstate(all="ignore")
    def advance(self, sample: Sample, signals: np.ndarray) -> np.ndarray:
        """Take one step, with the signals [B, d] held. Gives all that the plant `held`."""
        loop, before, stepping, path = self.loop, self.x, self.plant.stepping, None
        held, disturbance = loop.held(self.state, sample.inputs, signals), loop.disturbance(signals)
        if isinstance(stepping, Exact | RungeKutta):
            disturbance = before[:, :0] if disturbance is None else disturbance
            flow = Flow(stepping, held, disturbance, np.ptp(self._hull, axis=0), self._checked)
            path = flow, self._nodes(flow)
        after = path[1][-1] if path else stepping(before, held, disturbance)
        self.state = loop.with_parts(self.state, after, sample.memory)
        self.monitor.watch(self.steps, before, after, held, path)
        self.steps += 1
        vectors = [after, *loop.must_be_finite(self.state, signals)]
        if not abs(sum(each.sum() for each in vectors)) < np.inf or self.monitor.ended.any():
            self.monitor.end(~_all_finite(vectors), self.steps)
        return np.asarray(held)

    def _nodes(self, flow: Flow) -> np.ndarray:
        """The states [substeps + 1, B, n] through one period."""
        stepping, was_checked, count = flow.stepping, self._checked.copy(), flow.count
        estimated = isinstance(stepping, RungeKutta) and stepping.ranges is not None
        if isinstance(stepping, RungeKutta) and estimated and not self._looks_between():
            count = 2 * stepping.rough_substeps  # an episode that needs more takes more
        nodes = flow.path(self.x, 1.0, count)
        if not estimated and (isinstance(stepping, Exact) or count != stepping.substeps):
            nodes[-1] = stepping(self.x, flow.held, flow.noise)
        self._hull = np.stack(
            [np.minimum(self._hull[0], nodes[-1]), np.maximum(self._hull[1], nodes[-1])]
        )
        if (was_checked & ~self._checked & (self.monitor.failed_at == np.inf)).any():
            warn(
                f"Some episodes of {self.plant.name} miss the integrator's tolerance: there its "
                "equations have no value, blow up, are stiff, or keep switching. Keep a root's "
                "argument above zero with max, smooth a switch with tanh, or use a smaller dt."
            )
        return nodes

    def _looks_between(self) -> bool:
        return any(
            each.clauses and schedule.dense and schedule.part(self.steps)
            for each, schedule in self.plant.checks
        )


def _all_finite(vectors: list[np.ndarray]) -> np.ndarray:
    return np.asarray(np.all([np.isfinite(each).all(1) for each in vectors], axis=0))


class SeededRun(Run):
    """Episodes under any actions. Their starts, parameters and signals follow from reset seeds.

    What is not NaN in the `starts` [B, N] or in one of the `courses` takes the place of that.
    A course may have shares [k, B, d], with a column for each episode.
    """

    def __init__(
        self,
        loop: OpenLoop,
        seeds: np.ndarray,
        starts: np.ndarray | None = None,
        courses: Sequence[Course] = (),
    ) -> None:
        super().__init__(loop, loop.starts(seeds, starts))
        self._seeds, self._courses, self._rows = seeds, courses, np.arange(len(seeds))
        self._signals = self._coming_signals()

    def _coming_signals(self) -> np.ndarray:
        if not self.loop.signals:
            return self.state[:, :0]
        signals = self.loop.drawn(self._seeds[self._rows], self.steps)
        for course in self._courses:
            shape = len(self._seeds), signals.shape[1]
            shares = np.broadcast_to(course(np.array(self.steps)), shape)[self._rows]
            signals = np.where(np.isnan(shares), signals, shares)
        return signals

    @property
    @np.errstate(all="ignore")
    def observation(self) -> np.ndarray:
        return np.asarray(self.loop.observe(self.state, self._signals))

    @property
    @np.errstate(all="ignore")
    def reading(self) -> np.ndarray:
        return np.asarray(self.loop.read(self.state, self._signals))

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self._rows, self._signals = self._rows[rows], self._signals[rows]

    @np.errstate(all="ignore")
    def step(self, action: np.ndarray, unsafe_cost: float) -> np.ndarray:
        """Send the actions [B, m], and give the rewards [B]."""
        charged = self.monitor.failures
        held = self.advance(self.loop.send(self.state, action), self._signals)
        self._signals = self._coming_signals()
        cost = np.broadcast_to(self.plant.step_cost(self.x, held), len(held))
        if not np.isfinite(cost).all():
            if (np.isnan(cost) & ~self.monitor.ended).any():
                raise DistillError(
                    f"The cost of {self.plant.name} is NaN at a state in its safe box."
                )
            self.monitor.end(~np.isfinite(cost), self.steps)
            cost = np.nan_to_num(cost, nan=0, posinf=0, neginf=0)
        return -cost.clip(-MAX_COST, MAX_COST) - unsafe_cost * (self.monitor.failures - charged)


def simulate(
    loop: ClosedLoop, scenarios: Scenarios, steps: int, exactly: bool = False
) -> Iterator[tuple[Run, np.ndarray]]:
    """After each step, the plant's run so far, and the signals [S, d] that it met in that step.

    Courses are met as the kernels meet them, or else `exactly`.
    """
    run, entries = Run(loop, scenarios.starts), NUMPY["entries"]
    table, columns, hold = scenarios.course_table(steps, exactly)
    switches, amplitudes = entries(scenarios.switches), entries(scenarios.amplitudes)
    signals, switching = scenarios.amplitudes, scenarios.switches.any() and bool(loop.signals)
    relayed = signals
    for step in range(steps):
        with np.errstate(all="ignore"):
            if switching:
                relayed = np.stack(relay_signals(entries(run.state), switches, amplitudes), -1)
            signals = relayed + table[step // hold][:, columns].T
            if not step:
                run.state = loop.begin(run.state, signals)
            run.advance(loop.sample(run.state, signals), signals)
        yield run, signals
