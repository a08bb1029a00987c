"""The accurate simulation, which has the last word on what fails. It needs no torch.

A `Run` steps a plant under any inputs, as episodes need. `simulate` closes the loop around one.
"""

from collections.abc import Iterator

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.operations import NUMPY
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import Scenarios, relay_signals
from distill.plants.plant import Plant
from distill.plants.stepping import Exact, RungeKutta
from distill.sim.flow import Flow
from distill.sim.monitor import Monitor

MAX_COST = 1e100  # of one step, so that statistics of a diverging plant stay finite


class Run:
    """A batch of B episodes from `states` [B, n], with every requirement watched."""

    def __init__(self, plant: Plant, states: np.ndarray) -> None:
        self.plant, self.state, self.steps = plant, states, 0
        self.monitor = Monitor.start(plant, len(states))
        self._hull, self._checked = np.stack([states, states]), np.ones(len(states), bool)
        with np.errstate(all="ignore"):
            self.observation = plant.observe(states)
        if plant.observations and len(lost := np.argwhere(~np.isfinite(self.observation))):
            name, start = plant.interface.state_names[lost[0, 1]], states[lost[0, 0]].tolist()
            raise DistillError(
                f"{plant.name}: observations.{name} has no value at the start {start}."
            )

    def keep(self, rows: np.ndarray) -> None:
        self.state, self.observation = self.state[rows], self.observation[rows]
        self.monitor, self._checked = self.monitor[rows], self._checked[rows]
        self._hull = self._hull[:, rows]

    @np.errstate(all="ignore")
    def advance(self, inputs: np.ndarray, disturbance: np.ndarray | None) -> None:
        """Take one step, with `inputs` [B, m] and `disturbance` [B, d] held."""
        plant, before, stepping, path = self.plant, self.state, self.plant.stepping, None
        if isinstance(stepping, Exact | RungeKutta):
            disturbance = before[:, :0] if disturbance is None else disturbance
            flow = Flow(stepping, inputs, disturbance, np.ptp(self._hull, axis=0), self._checked)
            path = flow, self._nodes(flow)
        self.state = path[1][-1] if path else stepping(before, inputs, disturbance)
        self.observation = plant.observe(self.state)
        self.monitor.watch(self.steps, before, self.state, inputs, path)
        self.steps += 1
        total = self.state.sum() + (self.observation.sum() if plant.observations else 0)
        if not abs(total) < np.inf or self.monitor.ended.any():
            finite = np.isfinite(self.state).all(1) & np.isfinite(self.observation).all(1)
            self.monitor.end(~finite, self.steps)

    def _nodes(self, flow: Flow) -> np.ndarray:
        """The states [substeps + 1, B, n] through one period."""
        stepping, was_checked, count = flow.stepping, self._checked.copy(), flow.count
        estimated = isinstance(stepping, RungeKutta) and stepping.ranges is not None
        if isinstance(stepping, RungeKutta) and estimated and not self._looks_between():
            count = 2 * stepping.rough_substeps  # an episode that needs more takes more
        nodes = flow.path(self.state, 1.0, count)
        if not estimated and (isinstance(stepping, Exact) or count != stepping.substeps):
            nodes[-1] = stepping(self.state, flow.action, flow.noise)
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

    def rewards(self, inputs: np.ndarray, charged: np.ndarray, unsafe_cost: float) -> np.ndarray:
        """Of the step just taken. `charged` [B] counts the failures from before it."""
        with np.errstate(all="ignore"):
            cost = np.broadcast_to(self.plant.step_cost(self.state, inputs), len(inputs))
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
    state, entries = scenarios.starts, NUMPY["entries"]
    run = Run(loop.plant, loop.split(state)[0])
    table, columns, hold = scenarios.course_table(steps, exactly)
    switches, amplitudes = entries(scenarios.switches), entries(scenarios.amplitudes)
    signals, switching = scenarios.amplitudes, scenarios.switches.any() and bool(loop.signals)
    relayed = signals
    for step in range(steps):
        with np.errstate(all="ignore"):
            if switching:
                relayed = np.stack(relay_signals(entries(state), switches, amplitudes), -1)
            signals = relayed + table[step // hold][:, columns].T
            inputs, memory = loop.sample(state, signals)
            run.advance(inputs, loop.disturbance(signals))
        state = loop.with_parts(state, run.state, memory)
        yield run, signals
