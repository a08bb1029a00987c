"""What a log's own numbers show of it: gaps, late actions, clipping, and other units.

Each would give a wrong law if the rows were fitted as they stand.
"""

import re

import numpy as np

from distill.core.errors import DistillError
from distill.core.progress import note
from distill.core.spaces import Actions, Interface
from distill.plants.plant import Plant
from distill.readers.columns import Log
from distill.readers.units import DEGREE, to_si, unit_of

_MOST_ROWS = 4000  # that a trial fit takes
_TRUSTED = 0.8  # the share of rows that a trial fit goes by, so that a few odd ones do not bend it
_FAR = 10  # times the range of a column's other values, or the error in the other rows
# What loggers write for a missing reading: nines, the ends of integer types, or a huge number.
_MARKER = re.compile(r"9{3,}(\.9+|\.25)?|3276[78]|6553[56]|214748364[78]|429496729[56]|.*e\+[23]\d")
_LAGS, _MUCH_BETTER, _NEGLIGIBLE = (1, 2, 3), 3, 1e-4
_FEWEST_AT_A_LIMIT, _NOTICEABLE = 3, 0.01  # rows, and a share of the action's range
_MOSTLY = 0.5


def _trial_fit(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The matrix [·, k] of an affine map, by trimmed least squares."""
    rows = slice(None, None, max(len(inputs) // _MOST_ROWS, 1))
    inputs, outputs = np.column_stack([inputs[rows], np.ones(len(inputs[rows]))]), outputs[rows]
    sizes, kept = np.abs(inputs).max(0) + 1e-300, np.arange(len(inputs))
    for _ in range(4):
        matrix = np.linalg.lstsq(inputs[kept] / sizes, outputs[kept])[0] / sizes[:, None]
        errors = np.abs((inputs @ matrix - outputs) / (outputs.std(0) + 1e-300)).max(1)
        kept = np.argsort(errors, kind="stable")[: max(int(_TRUSTED * len(errors)), 1)]
    return np.asarray(matrix)


def _predicted(matrix: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return np.asarray(inputs @ matrix[:-1] + matrix[-1])


def _errors(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Of a trial fit in each row [N, k], in units of the outputs' spread."""
    errors = _predicted(_trial_fit(inputs, outputs), inputs) - outputs
    return np.asarray(np.abs(errors / (outputs.std(0) + 1e-300)))


def without_gaps(log: Log, missing: float | str | None) -> Log:
    """`missing` is the value that marks a gap, "none", or None to stop at what looks like one."""
    if isinstance(missing, str):
        return log
    if missing is None:
        for title, column in zip(log.titles, log.columns, strict=True):
            for value in _far_from_the_rest(column, log):
                raise DistillError(
                    f"{log.source}: {title} is {value:.15g} in {(column == value).sum():,} of its "
                    f"rows, far from all its other values. To leave those rows out as gaps, pass "
                    f"--missing {value:.15g}. If they are real, pass --missing none."
                )
        return log
    gaps = np.any([np.isclose(column, missing, rtol=1e-7, atol=0) for column in log.columns], 0)
    note(f"{log.source.name}: leaving out {gaps.sum():,} rows that hold {missing:g}.")
    return log.rows(~gaps)


def _far_from_the_rest(column: np.ndarray, log: Log) -> list[float]:
    """Its least and greatest value, where that is a marker, or the other rows' law misses it."""
    low, high = column.min(), column.max()
    rest = column[(low < column) & (column < high)]
    if not len(rest) or not (span := np.ptp(rest)):
        return []
    gaps = {low: (rest.min() - low) / span, high: (high - rest.max()) / span}
    return [
        value
        for value, gap in gaps.items()
        if (gap > 1 and _MARKER.fullmatch(f"{abs(value):.10g}"))
        or (gap > _FAR and _defies_the_law(log, column == value))
    ]


def _defies_the_law(log: Log, rows: np.ndarray) -> bool:
    if log.actions is None:
        return False
    usual = log.actions[~rows]
    predicted = _predicted(_trial_fit(log.states[~rows], usual), log.states)
    errors = np.abs(predicted - log.actions)
    # An action beyond the others may be as predicted, or be stopped anywhere short of that.
    stopped = np.clip(
        log.actions, *np.sort([predicted, predicted.clip(usual.min(0), usual.max(0))], 0)
    )
    allowed = _FAR * errors[~rows].max(0) + _NOTICEABLE * np.ptp(usual, axis=0)
    return bool((np.abs(stopped - log.actions)[rows] > allowed).any())


def aligned(log: Log, lag: int | None) -> Log:
    """Each action beside the state `lag` rows before. With None, stop if that fits far better."""
    if log.actions is None or lag == 0:
        return log
    states, actions = log.states, log.actions
    if lag is None:
        usual = [_error_with_lag(log.rows(slice(_MOST_ROWS)), each) for each in (0, *_LAGS)]
        best = next(lag for lag, error in enumerate(usual) if error <= 2 * min(usual))
        if usual[0] > max(_MUCH_BETTER * usual[best], _NEGLIGIBLE):
            raise DistillError(
                f"{log.source}: each action follows the state {best} row{'s' if best > 1 else ''} "
                "before it far more closely than the state beside it. To pair them so, pass "
                f"--lag {best}. To fit the rows as they stand, pass --lag 0."
            )
        return log
    if lag + 1 >= len(states):
        raise DistillError(f"--lag {lag} leaves too few of the {len(states)} rows of {log.source}.")
    # Where no column says so, a new episode shows as a state that does not follow from the last.
    errors = _errors(np.hstack([states[:-1], actions[:-1], actions[1:]]), states[1:])
    jumps = (errors > _FAR * np.quantile(errors, _TRUSTED, axis=0) + _NEGLIGIBLE).any(1)
    episode = np.append(0, np.cumsum(jumps)) if log.episodes is None else log.episodes
    same = episode[lag:] == episode[:-lag]
    note(f"{log.source.name}: pairing {same.sum():,} actions with the states {lag} before them.")
    return log._replace(states=states[:-lag][same], actions=actions[lag:][same], episodes=None)


def _error_with_lag(log: Log, lag: int) -> float:
    """The usual one, in rows where no action is at an end of its range."""
    assert log.actions is not None
    states, actions = log.states[: len(log.states) - lag], log.actions[lag:]
    ends = (actions == log.actions.min(0)) | (actions == log.actions.max(0))
    free = ~(ends & (np.ptp(log.actions, axis=0) > 0)).any(1)
    if free.sum() < 4 * (states.shape[1] + 2):
        return np.inf if lag else 0.0
    return float(np.median(_errors(states[free], actions[free]).max(1)))


def limits_shown(log: Log, limits: Actions) -> Actions:
    """Those limits, narrowed to where the log's actions were clipped."""
    assert log.actions is not None
    found = limits.limits
    for index, column in enumerate(limits.apply(log.actions).T):
        for side, sign in enumerate((-1, 1)):
            top = _top_limit(log.states, sign * column)
            if top is not None and not np.isclose(sign * top, found[side, index], 1e-6, 0):
                found[side, index], name = sign * top + 0.0, log.action_names[index]
                note(
                    f"{log.source.name}: {name} is clipped at {sign * top + 0.0:g}, and fitted so."
                )
    return Actions.box(*found)


def _top_limit(states: np.ndarray, action: np.ndarray) -> float | None:
    low, high = action.min(), action.max()
    at_the_top, free = action == high, (low < action) & (action < high)
    if low == high:
        return None
    if at_the_top.sum() >= _FEWEST_AT_A_LIMIT and _would_go_beyond(
        states, action, free, at_the_top
    ):
        return float(high)
    # A measured action has noise at its limit too. It is level where the law asks for far more.
    span = high - low
    middle = np.abs(action - (low + high) / 2) < 0.4 * span
    if middle.sum() <= 4 * (states.shape[1] + 1):
        return None
    predicted = _predicted(_trial_fit(states[middle], action[middle, None]), states)[:, 0]
    beyond = action[predicted > high + _FAR * _NOTICEABLE * span]
    is_level = len(beyond) >= _FEWEST_AT_A_LIMIT and beyond.std() < 2 * _NOTICEABLE * span
    return float(np.median(beyond)) if is_level and beyond.max() > high - 0.1 * span else None


def _would_go_beyond(
    states: np.ndarray, action: np.ndarray, free: np.ndarray, at_the_top: np.ndarray
) -> bool:
    """Whether the law of the `free` rows asks for more in the rows at the top."""
    if free.sum() <= states.shape[1] + 1:  # it only switches
        return bool(at_the_top.sum() > free.sum())
    predicted = _predicted(_trial_fit(states[free], action[free, None]), states)[:, 0]
    excess = predicted[at_the_top].mean() - action.max()
    # Where no linear law follows the rest, a heap of rows at one value says enough.
    error = np.abs(predicted - action)[free].mean()
    next_to_it = (action == action[free].max()).sum()
    heaped = at_the_top.sum() > max(_FAR * next_to_it, _NOTICEABLE * len(action))
    spread_out = predicted[at_the_top].std() > _NOTICEABLE * np.ptp(action)
    return bool(excess > max(error, _NOTICEABLE * np.ptp(action)) or (heaped and spread_out))


def in_units_of(
    log: Log, env: Interface | None, plant: Plant | None, factors: dict[str, float] | None
) -> Log:
    """Columns in units other than SI need `factors`, unless the plant's safe box shows radians."""
    if factors is not None:
        return log.scaled([factors.get(title, 1.0) for title in _checked_titles(log, factors)])
    if env is None:
        return log
    needed = [to_si(unit) for unit in log.units]
    for index, name in enumerate((*env.state_names, *env.action_names)[: len(needed)]):
        needed[index] = 1.0 if to_si(unit_of(name)) == needed[index] else needed[index]
    odd = {title: k for title, k in zip(log.titles, needed, strict=True) if k != 1}
    if not odd:
        return log
    scaled = log.scaled(needed)
    if plant and not plant.sensed and set(odd.values()) == {DEGREE}:
        inside = [plant.safe.holds(each.states).mean() for each in (log, scaled)]
        if inside[0] < _MOSTLY < inside[1]:
            note(f"{log.source.name}: taking {', '.join(odd)} from degrees to radians.")
            return scaled
    flag = ",".join(f"{title}={k:.9g}" for title, k in odd.items())
    raise DistillError(
        f"{log.source} gives {', '.join(odd)} in units other than SI, and {env.name} does not say "
        f'which it has. For SI, pass --column-scale "{flag}". Give 1 to keep a column as it is.'
    )


def _checked_titles(log: Log, factors: dict[str, float]) -> list[str]:
    """As `factors` spells them, with or without their units."""
    titles = [t if t in factors else re.split(r"\s*[(\[]", t)[0] for t in log.titles]
    if unknown := [title for title in factors if title not in titles]:
        raise DistillError(
            f"--column-scale: {unknown[0]!r} is none of the columns {', '.join(log.titles[:20])}."
        )
    return titles


def check_within_limits(log: Log, limits: Actions) -> None:
    assert log.actions is not None
    outside = (~np.isclose(log.actions, limits.apply(log.actions))).mean(0)
    if outside.max() > _MOSTLY:
        name = log.action_names[outside.argmax()]
        raise DistillError(
            f"In {outside.max():.0%} of the rows of {log.source}, {name} lies outside its limits. "
            f'If it is in other units, give the factor as --column-scale "{name}=0.01". '
            "A factor of 1 clips it."
        )
