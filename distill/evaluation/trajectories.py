"""Episodes as a CSV file, which `fit --data` and `--state` read back."""

import csv
import io
from pathlib import Path

import numpy as np

from distill.core.files import write_atomically
from distill.core.spaces import Interface
from distill.core.wording import spreadsheet_text
from distill.loops.open_loop import OpenLoop
from distill.plants.plant import Plant
from distill.readers.states import STATE_PREFIX
from distill.sim.episodes import Episodes


def _hidden_columns(plant: Plant) -> dict[str, int]:
    """Their places in the state of its open loop."""
    states = {name: index for index, name in enumerate(plant.state_names) if plant.sensed}
    first = OpenLoop(plant).moving
    return states | {each.name: index for index, each in enumerate(plant.parameters, first)}


def write_trajectories(path: Path, env: Interface, run: Episodes, plant: Plant | None) -> None:
    """One row per step. Each episode ends with a row for its last state, which has no action.

    A plant's own states and its parameters come first, where they are not what a law reads.
    """
    seen, outputs, rewards, step, episode, unseen, sensed, _ = (c.cpu().numpy() for c in run.trace)
    states, final = (sensed, run.final_sensed) if sensed.size else (seen, run.final)
    hidden = _hidden_columns(plant) if plant else {}
    places = list(hidden.values())
    states = np.hstack([(unseen if unseen.size else seen)[:, places], states])
    final = np.hstack([(run.final_inner if unseen.size else run.final)[:, places], final])
    inner = [STATE_PREFIX * (name in env.state_names) + name for name in hidden]
    action_names = ("action",) if env.actions.discrete else env.action_names
    actions = env.actions.apply(outputs).reshape(len(outputs), -1)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = map(spreadsheet_text, (*inner, *env.state_names, *action_names))
    writer.writerow(["episode", "step", *names, "reward"])
    ends = np.append(episode[1:] != episode[:-1], True)
    columns = (column.tolist() for column in (episode, step, states, actions, rewards, ends))
    for number, time, state, action, reward, end in zip(*columns, strict=True):
        writer.writerow([number, time, *state, *action, reward])
        if end:
            last = [value if np.isfinite(value) else "" for value in final[number].tolist()]
            writer.writerow([number, time + 1, *last, *[""] * (len(action) + 1)])
    write_atomically(path, text.getvalue())
