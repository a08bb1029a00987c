"""What a log's column is for, where its name says so."""

import re
from collections.abc import Sequence

import numpy as np

from distill.core.errors import DistillError

_UNIT = r"(\s*[(\[].*)?"
_ACTION = re.compile(r"(u|act|actions?|control|ctrl|command|cmd)[ _.]?\d*" + _UNIT, re.I)
_NAMED_ACTION = re.compile(r"actions?[_./].+", re.I)  # such as action.elbow
# It may be an action, or a set point that the controller reads.
_COMMAND = re.compile(r"(^|[ _.])(cmd|command(ed)?|ctrl)([ _.\d]|$)", re.I)
_ACTUATOR = re.compile(
    r"elevator|aileron|rudder|throttle|thrust|torque|force|volts?|steer(?:ing)?|pwm|duty", re.I
)
_OF_A_VEHICLE = re.compile(r"(v|w|q|r|alpha|d[aetr]|delta.*)" + _UNIT, re.I)
# The row's place, its outcome, or the observation after it.
_BOOKKEEPING = re.compile(
    r"(|%?time|tout|times|time_?(stamp|step)s?|date|datetime|index|step|episode|unnamed: \d+"
    r"|(episode|frame|task|step|traj|trajectory)[ _](index|id|number)|__index_level_\d+__"
    r"|(global|env|total)_steps?|trial|ep|(ep|run|trial)_id|(ep|episode)_(return|reward|len(gth)?)"
    r"|rewards?|dones?|terminals?|terminated|terminations|truncated|truncations|timeouts?"
    r"|.*_is_pad(_\d+)?|(.*\.)?(header\..*|stamp(\.\w+)?)|.*\.time"
    r"|(next|new)[ _.](obs|state|reward|done).*)" + _UNIT,
    re.I,
)
_EPISODE = re.compile(r"(episode|ep|trial|traj|trajectory)([ _](index|id|number))?", re.I)
# These say so only of a column that runs on, as a clock does.
_CLOCK = re.compile(
    r"(t([ _](m|u|µ|n)?s(ecs?)?)?|(.*[ _.])?(time|timestamp|elapsed|clock)([ _.]?[a-zµ]{1,7})?"
    r"|millis|micros|(m|u|n)?s(ecs?|econds)|samples?|ticks?|frame|seq|iter(ation)?|k|n|row)"
    + _UNIT,
    re.I,
)
_MOST_STEPS = 0.75  # a clock may start again with each episode
_MOSTLY = 0.5


def is_bookkeeping(title: str, titles: Sequence[str], values: np.ndarray, ask: bool) -> bool:
    """Where it cannot be told, that is an error if `ask`."""
    earlier = re.sub(r"^(next|new)[ _.]|[ _]next", "", title, flags=re.I)
    if _BOOKKEEPING.fullmatch(title) or (earlier != title and earlier in titles):
        return True
    if not _CLOCK.fullmatch(title):
        return False
    steps = np.diff(values[np.isfinite(values)])
    if not len(steps) or (steps >= 0).mean() < _MOST_STEPS or not steps.any():
        return not len(steps)
    usual = np.median(steps)
    is_even = (np.abs(steps - usual) < 0.1 * usual).mean() >= _MOST_STEPS
    has_time = any("time" in other.lower() for other in titles)
    if re.fullmatch("T" + _UNIT, title) and has_time:
        return False
    if ask and not is_even and re.fullmatch("T" + _UNIT, title):
        raise DistillError(
            f"The column {title} only rises, and may be the time or a temperature. "
            "Name the states with --features."
        )
    return bool(is_even or not re.fullmatch("(T|[kKnN])" + _UNIT, title))


def episodes_shown(titles: Sequence[str], columns: Sequence[np.ndarray]) -> np.ndarray | None:
    """The episode of each row [N], from a column that numbers them or a clock that starts again."""
    for title, values in zip(titles, columns, strict=True):
        if _EPISODE.fullmatch(title):
            return np.append(0, np.cumsum(np.diff(values) != 0))
        if (_CLOCK.fullmatch(title) or title == "step") and (again := np.diff(values) < 0).any():
            return np.append(0, np.cumsum(again))
    return None


def named_as_actions(titles: Sequence[str], values: np.ndarray) -> tuple[list[int], bool]:
    """The columns of `values` that may be actions by their names, and whether that is sure."""
    stems = {i: m[1].lower() for i, title in enumerate(titles) if (m := _ACTION.fullmatch(title))}
    stems |= {i: "action" for i, title in enumerate(titles) if _NAMED_ACTION.fullmatch(title)}
    if plain := sorted(index for index, stem in stems.items() if stem.startswith("act")):
        return plain, True
    commands = [i for i, title in enumerate(titles) if _COMMAND.search(title) and i not in stems]
    actuators = [index for index, title in enumerate(titles) if _ACTUATOR.search(title)]
    if not stems and not commands:
        return actuators, _are_what_acts(actuators, titles, values)
    if commands or len(set(stems.values())) > 1:
        return sorted([*stems, *commands]), False
    # Before a vehicle's other states, or before an actuator, a lone `u` may be a forward speed.
    first = min(stems)
    lone, later = re.fullmatch("u" + _UNIT, titles[first], re.I), titles[first + 1 :]
    doubtful = any(_OF_A_VEHICLE.fullmatch(title) or _ACTUATOR.search(title) for title in later)
    return list(stems), not (lone and doubtful)


def _are_what_acts(columns: list[int], titles: Sequence[str], values: np.ndarray) -> bool:
    """A torque may be measured, and not commanded. So these must be the last columns, have one
    such word for their whole names, and follow from the other columns."""
    count = len(titles) - len(columns)
    words = {re.sub(r"[ _.]?\d*" + _UNIT + "$", "", titles[index]).lower() for index in columns}
    if len(words) != 1 or not _ACTUATOR.fullmatch(words.pop()) or columns[0] != count:
        return False
    rows = values[np.isfinite(values).all(1)]
    if not count or len(rows) <= count + 1:
        return len(rows) < len(values)  # cells that hold no number are the fault to name
    states, actions = np.hsplit(rows - rows.mean(0), [count])
    states = states / (np.abs(states).max(0) + 1e-300)
    left = actions - states @ np.linalg.lstsq(states, actions)[0]
    return bool((left.var(0) < _MOSTLY * actions.var(0)).all())
