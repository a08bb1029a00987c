"""Giving a fit the memory that its rig needs, or that was asked for."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from distill.core.errors import DistillError
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.core.spaces import Interface
from distill.fitting.data import Data, Focus
from distill.fitting.match.whitening import Samples
from distill.fitting.memory.choice import LinearRig
from distill.fitting.memory.distance import MOST_STEPS, SHARES, FilteredImitation
from distill.fitting.memory.episodes import Recording, Runs
from distill.fitting.memory.filters import Filters, Integrated
from distill.fitting.memory.integrals import Offsets
from distill.laws.memory import MAX_MEMORY
from distill.loops.closed_loop import ClosedLoop
from distill.task.task import Task

_MOST_NUMBERS, _FEWEST_EPISODES, _MOST_EPISODES = 2e7, 4, 64  # in the episodes of one model
_BUDGET_SHARE = 0.25  # of what is left, for each descent
_INTEGRAL_TIME, _LONGEST_TIME = 0.25, 4  # horizons: to begin with, and at most
_TELLING = 0.05  # of a band: an offset beyond this may be why no law is safe


def memories(
    task: Task, data: Data, settings: FitSettings, rng: np.random.Generator
) -> Iterator[Data]:
    """The data with the memory that seems to be needed; and then with more, should that fail."""
    plant, used = task.plant, data.imitation.free[:-1].cpu().numpy()
    if plant is None or data.focus or not (plant.is_rig or settings.asks_for_memory):
        yield data
        return
    if settings.labels == "critic":
        settings = settings.model_copy(update={"memory": "none", "integrate": ["none"]})
    rig = LinearRig.of(plant, data.episodes, used)
    if settings.memory != "none" and plant.sensors:
        rig.check_none_hidden()
    for kind, why in _kinds(rig, settings.memory):
        own = replace(data, reasons=why)
        estimator = rig.estimator(kind, data.interface)
        if len(estimator.names) + plant.interface.actions.size > MAX_MEMORY:
            raise DistillError(
                f"{plant.name} is too large for --memory {kind}: a law's memory has at most "
                f"{MAX_MEMORY} entries. Pass --memory none to fit without."
            )
        if estimator.names:
            own = _with_filters(task, own, Filters.of(data.interface, estimator), (), settings, rng)
        law = own.start if estimator.names else own.imitation.least_squares(own.start)
        margin = settings.margin if settings.goal == "safe" else 0.0
        loop = ClosedLoop(replace(plant, interface=data.interface), law.numpy(), margin)
        for integrated, reasons in _integrals(loop, rig, settings, data):
            if not integrated:
                yield own
                continue
            filters = Filters.of(data.interface, estimator, integrated)
            more = replace(data, reasons=why + reasons)
            yield _with_filters(task, more, filters, integrated, settings, rng)


def _kinds(rig: LinearRig, asked: str | None) -> Iterator[tuple[str, list[str]]]:
    """Of estimator, each with the reason for it."""
    if asked:
        lacking = ", ".join([] if asked == "observer" else rig.unseen(asked == "rates"))
        why = f"With memory {asked} it cannot see {lacking}, which the teacher sees."
        yield asked, [why] * bool(lacking)
        return
    if lacking := ", ".join(rig.unseen(1)):
        why = f"the sensors and their rates do not give {lacking}, which the teacher sees"
        yield "observer", [f"It has an observer, since {why}."]
        return
    if lacking := ", ".join(rig.unseen(0)):
        yield "rates", [f"It has rates, since the teacher sees {lacking}, which those give."]
    else:
        yield "none", []
    if (rig.plant.sensors or any(rig.plant.delays)) and len(rig.A) < MAX_MEMORY / 2:
        yield "observer", ["It has an observer, since no simpler law was found to be safe."]


def _integrals(
    loop: ClosedLoop, rig: LinearRig, settings: FitSettings, data: Data
) -> Iterator[tuple[tuple[Integrated, ...], list[str]]]:
    """A teacher that is not told of the ranges has an offset too, which goal `match` copies."""
    asked, interface = settings.integrate, loop.plant.interface
    used, spread = (
        each.cpu().numpy() for each in (data.plain.free[:-1], data.plain.moments.spread)
    )
    if asked and (asked != ["none"] or "none" in interface.state_names):
        yield Offsets.of(loop, spread).named(asked), []
    elif asked or not loop.constants or (settings.goal == "match" and not rig.teacher_is_told):
        yield (), []
    else:
        offsets = Offsets.of(loop, spread)
        yield (needed := offsets.needed(used, 1))
        if len((helpful := offsets.needed(used, _TELLING))[0]) > len(needed[0]):
            yield helpful


def _with_filters(
    task: Task,
    data: Data,
    filters: Filters,
    integrated: tuple[Integrated, ...],
    settings: FitSettings,
    rng: np.random.Generator,
) -> Data:
    """It starts from least squares along the teacher's episodes, at the best of the tunings."""
    like, n, m = data.imitation.moments.mean, task.interface.states, task.interface.actions.size
    useful = np.append(filters.estimator.useful, np.ones(len(integrated), bool))
    free = np.insert(data.imitation.free.cpu().numpy(), [n] * len(useful), useful)
    size = m * filters.width + filters.estimator.tunings.shape[1]
    count = _affordable(task, size, len(data.episodes.seeds))
    recording = Recording.of(data.episodes, count)
    copied, integrals = free.copy(), np.zeros((m, filters.width))
    floors, duration = np.zeros((len(filters.tracking), m)), task.horizon * (task.interface.dt or 1)
    for column, each in enumerate(integrated, filters.width - 1 - len(integrated)):
        copied[column], integrals[:, column] = False, each.gains / (_INTEGRAL_TIME * duration)
        floors[column - n] = -each.response * _LONGEST_TIME * duration
    tunings = like.new_tensor(filters.estimator.tunings)
    if settings.bias:  # or else a reading far from zero could hardly be told from the bias
        idle = filters.laws(pad(tunings[-1:], (m * filters.width, 0))).numpy()
        filters = replace(filters, centre=recording.inputs(idle)[0].mean(0) * copied[:-1])
    fits = (_least_squares(filters, tuning, recording, copied) for tuning in tunings)
    vector, _ = min(fits, key=lambda fit: fit[1])
    filters.split(vector)[0].add_(like.new_tensor(integrals))
    if settings.goal != "safe":  # which sees to stability itself
        filters = replace(filters, floors=floors)
    law = filters.laws(vector[None])[0]
    inputs, targets = recording.inputs(law.numpy()[None])[0], recording.actions[recording.running]
    samples = Samples(like.new_tensor(inputs), like.new_tensor(targets))
    count = _within_budget(task, size, count, settings.budget)
    own = Runs.of(task, search_seeds(rng, count)) if count else recording
    return replace(data, imitation=FilteredImitation(filters, law, samples, free, recording, own))


def _least_squares(
    filters: Filters, tuning: Tensor, recording: Recording, columns: np.ndarray
) -> tuple[Tensor, float]:
    """The vector with that tuning and with gains in those `columns`, and its squared error."""
    vector = pad(tuning, (filters.interface.actions.size * filters.width, 0))
    inputs, targets = (
        recording.inputs(filters.laws(vector[None]).numpy())[0],
        recording.actions[recording.running],
    )
    features = filters.features(tuning[None])[0].cpu().numpy()[columns]
    known = np.column_stack([inputs, np.ones(len(inputs))]) @ features.T
    sizes = np.sqrt(np.square(known).mean(0)).clip(min=1e-150)
    gains = np.linalg.lstsq(known / sizes, targets, rcond=1e-4)[0].T / sizes
    filters.split(vector)[0][:, columns] = tuning.new_tensor(gains)
    return vector, float(np.square(known @ gains.T - targets).sum())


def around(
    task: Task,
    interface: Interface,
    seeds: np.ndarray,
    focus: Focus,
    free: np.ndarray,
    weight: float,
    budget: int | None,
) -> FilteredImitation:
    """For `refine`: that `weight` on the teacher from the focus, and the rest on the law given."""
    law, k = focus.given.numpy(), len(focus.given.memory_names)
    filters, count = Filters.of_law(interface, law), _affordable(task, law.matrix.size, len(seeds))
    if not (count := _within_budget(task, 2 * law.matrix.size, count, budget)):
        raise DistillError("That --budget is too small to run the episodes of a law with memory.")
    # Every state that was asked for counts, however many there are.
    local, usual = Runs.of(task, focus.seeds, focus.states), seeds[:count]
    trace = task.run_student(law, usual, record=True).trace
    own = local.keeping(law, Runs.of(task, usual), 1 - weight)
    samples, free = Samples(trace.law_inputs, trace.outputs), np.insert(free, [-1] * k, True)
    if free[-1]:
        filters = replace(filters, centre=samples.states.mean(0).cpu().numpy())
    return FilteredImitation(filters, focus.given, samples, free, own, own, regions=focus.regions)


def _affordable(task: Task, size: int, most: int) -> int:
    """How many episodes fit in memory, for a law of that size."""
    width = task.interface.for_teacher.states + task.interface.actions.size
    fitting = max(int(_MOST_NUMBERS / (size * task.horizon * width)), _FEWEST_EPISODES)
    return min(fitting, most, _MOST_EPISODES)


def _within_budget(task: Task, size: int, most: int, budget: int | None) -> int:
    left = _BUDGET_SHARE * ((budget or np.inf) - task.env.steps_taken)
    return int(
        np.clip(left / ((MOST_STEPS + 1) * (size + 1 + len(SHARES)) * task.horizon), 0, most)
    )
