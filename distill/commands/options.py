"""Flags that several commands share, and the headings that `--help` sorts them under.

A flag that is not given is None, so that the config file and the library's defaults can apply.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from distill.core.errors import blame

Decorator = Callable[[Any], Any]
RUN, OPENING, LONG, OPTIMISER = (
    "Running",
    "Opening the teacher and environment",
    "Long searches on Gymnasium tasks",
    "The optimiser",
)
FILE = click.Path(path_type=Path)


class _Option(click.Option):
    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        if extra := super().parse_args(ctx, args):
            flags = [p.opts[0] for p in self.params if p.name in ("teacher", "output")]
            hint = f" Did you leave out {' or '.join(flags)}?" if flags else ""
            ctx.fail(f"Got an unexpected extra argument ({' '.join(extra)}).{hint}")
        return extra

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "heading", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def option(
    names: str, text: str, kind: Any = str, heading: str = "Options", **more: Any
) -> Decorator:
    """`names` is like `-o --output FILE`, where a last word in capitals names the value."""
    flags = names.split()
    if flags[-1].isupper():
        more["metavar"] = flags.pop()
    if kind is bool:
        more["is_flag"] = True
    else:
        more["type"] = click.Choice(kind) if isinstance(kind, tuple) else kind
    return click.option(
        *flags, cls=_Option, heading=heading, help=text, **{"default": None, **more}
    )


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def name_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _json_object(text: str) -> dict[str, Any]:
    with blame("""--env-kwargs takes a JSON object, such as '{"g": 9.81}'"""):
        return dict(**json.loads(text))


teacher = option("--teacher PATH", "The trained controller. A built-in plant has its own.")
stored_env = option(
    "--env ENV", "In place of the environment stored with it. A bare matrix needs one."
)
stored_teacher = option("--teacher PATH", "In place of the teacher stored with it.")
episodes = option("--episodes N", "Episodes to run.  [default: 1000 on plants, else 20]", int)
seed = option("--seed N", "Seed of every random choice.  [default: 0]", int, RUN)
horizon = option("--horizon N", "Steps per episode.  [default: the environment's]", int, RUN)
device = option(
    "--device DEVICE",
    "cpu, cuda, cuda:N, or auto: a GPU for large searches.  [default: auto]",
    heading=RUN,
)
config = option("--config FILE", "A configs.json to lay over the bundled one.", FILE, RUN)
quiet = option("--quiet", "Show no progress and no notes.", bool)
printing = together(option("--json as_json", "Print one JSON object.", bool), quiet)
state = option(
    "--state STATE", 'A start such as "0.1,0" or "angle=0.1,rate=0", or a CSV or NPY file of them.'
)
env_kwargs = option(
    "--env-kwargs JSON", "Options for a Gymnasium environment.", _json_object, OPENING
)
opening = together(
    option("--activation NAME", "Between layers: relu, tanh, elu and so on.", heading=OPENING),
    option(
        "--squash",
        "The output goes through tanh to the limits, is clipped to them, or maps from ±1 to them. "
        "Spell out any other, such as a sigmoid, with --layers.",
        ("tanh", "clip", "rescale"),
        OPENING,
    ),
    option(
        "--layers WORDS",
        'The forward pass of a state dict, as in "fc1 bn1 relu fc2 tanh".',
        heading=OPENING,
    ),
    option("--action-scale X[,X]", "Multiply the teacher's output by this.", heading=OPENING),
    option("--action-offset X[,X]", "Then add this, before the clip.", heading=OPENING),
    option("--normalize FILE", "The teacher's VecNormalize or RunningMeanStd.", heading=OPENING),
    option("--no-normalize", "Go on without such statistics.", bool, OPENING),
    option("--trust", "Allow a teacher or a stored environment that runs code.", bool, OPENING),
    env_kwargs,
)
workers = option(
    "--workers N", "The most processes for Gymnasium episodes.  [default: all cores]", int, RUN
)
long_searches = together(
    option("--ray ADDRESS", "Run episodes on this Ray cluster.", heading=LONG),
    option("--resume", "Go on with the interrupted run that has this output.", bool, LONG),
)
action_noise = option(
    "--action-noise D",
    "For searches on return: set sigma so that actions move by D.",
    float,
    OPTIMISER,
)
search_size = together(
    option("--population N", "Candidates per generation.", int, OPTIMISER),
    option("--iterations N", "Generations.", int, OPTIMISER),
    option("--sigma X", "Size of the perturbations.", float, OPTIMISER),
    option("--step-size X", "Size of the steps.", float, OPTIMISER),
    action_noise,
)
optimiser = together(
    option(
        "--optimizer",
        "No setting needs tuning.  [default: es]",
        ("es", "nes", "cem", "lstsq"),
        OPTIMISER,
    ),
    search_size,
    option("--adam", "es: take Adam steps.", bool, OPTIMISER),
    option("--l2 X", "es: L2 decay of the parameters.", float, OPTIMISER),
    option("--ranks", "es: weight by centred ranks.", bool, OPTIMISER),
    option("--top-pairs N", "es: use only the best pairs.", int, OPTIMISER),
)
sampling = together(
    seed,
    option(
        "--episodes N", "Teacher episodes to fit to.  [default: 2048 on plants, else 48]", int, RUN
    ),
    option(
        "--eval-episodes N",
        "Fresh episodes to report on.  [default: 1000 on plants, else 20]",
        int,
        RUN,
    ),
    horizon,
    option(
        "--budget STEPS",
        "Most environment steps.  [default for goal return on Gymnasium tasks: "
        "1,000,000 to fit, 300,000 to refine]",
        int,
        RUN,
    ),
    device,
    config,
)


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the library's keyword arguments."""
    chosen = {
        key: value for key, value in flags.items() if value is not None and value is not False
    }
    chosen.pop("quiet", None)
    for negation, key in (("no_normalize", "normalize"), ("no_bias", "bias")):
        if chosen.pop(negation, False):
            if key in chosen:
                raise click.UsageError(f"Give --{key} or --no-{key}, not both.")
            chosen[key] = False
    return chosen
