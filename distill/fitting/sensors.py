"""Choosing among the best subsets of the states, by the laws that they allow."""

from dataclasses import dataclass

import numpy as np

from distill.core.errors import DistillError
from distill.core.progress import note, progress
from distill.core.seeds import search_seeds
from distill.core.spaces import Interface, titled
from distill.evaluation.distance import measure_distance
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.subsets import shortlist
from distill.laws.law import Law
from distill.task.task import Task

_EPISODES, _BUDGET_SHARE = 4, 0.1  # times the task's `trying` episodes; of the whole budget
_AS_GOOD = 0.05  # a return within this share of the best one's


def choose_sensors(
    imitation: Imitation,
    most: int | None,
    interface: Interface,
    trial: "Trial | None" = None,
) -> Imitation:
    """The closest, and with a `trial` the closest among those that do about as well as any.

    The states that explain the actions best may be unable to hold the plant: a pole's rate and its
    cart's velocity predict a balancing policy well, and cannot balance.
    """
    rivals = shortlist(imitation, most)
    if rivals[0] is imitation:
        return imitation
    laws = [rival.least_squares(rival.zero()) for rival in rivals]
    states, targets, _ = imitation.parts[0]
    distances = np.array([measure_distance(law, states, targets).policy_distance for law in laws])
    order = np.argsort(distances, kind="stable")
    place = trial.first_good([laws[index] for index in order]) if trial else 0
    chosen = rivals[order[place]]
    names = np.array(titled(interface.state_names, interface.titles))
    note(f"Reading only {', '.join(names[chosen.free[:-1].cpu().numpy()]) or 'the bias'}.")
    return chosen


@dataclass(frozen=True)
class Trial:
    """A few episodes of each law, from the same starts."""

    task: Task
    budget: int | None
    rng: np.random.Generator

    def first_good(self, laws: list[Law]) -> int:
        task, count = self.task, _EPISODES * self.task.sizes.trying
        if self.budget is not None:
            steps = min(_BUDGET_SHARE * self.budget, self.budget - task.env.steps_taken)
            laws = laws[: max(int(steps // task.horizon), 0)]
            count = min(count, int(steps // (task.horizon * max(len(laws), 1))))
        if len(laws) < 2:
            return 0
        seeds, returns = search_seeds(self.rng, count), np.full(len(laws), -np.inf)
        for index, law in enumerate(laws):
            progress("trying sets of states", index, len(laws))
            try:
                returns[index] = task.run_student(law, seeds).returns.mean()
            except DistillError:  # that law drove the environment to NaN
                task.env.close()
        return int(np.argmax(returns >= returns.max() - _AS_GOOD * abs(returns.max())))
