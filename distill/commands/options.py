"""A command's click options, made from the schemas that `core/options.py` lists for it.

A flag that is not given is None, so that the config file and the library's defaults can apply.
"""

import json
from pathlib import Path
from typing import Any, get_origin

import click

from distill.core.errors import blame
from distill.core.flags import MAIN, Flag, flags_of
from distill.core.options import SCHEMAS

FILE = click.Path(path_type=Path)


class _Option(click.Option):
    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class Command(click.Command):
    """Its declared options come first, and then those that only the command line has."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, **kwargs)
        self.params[:0] = map(_click_option, flags_of(SCHEMAS.get(name, ())))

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
                sections.setdefault(getattr(parameter, "heading", MAIN), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def _click_option(flag: Flag) -> click.Option:
    name = f"no_{flag.keyword}" if flag.sets is False else flag.keyword
    takes_value = flag.sets is None
    return _Option(
        [*flag.names, name],
        type=_click_type(flag) if takes_value else None,
        is_flag=not takes_value,
        default=flag.default if isinstance(flag.default, Path) else None,
        metavar=flag.metavar,
        help=flag.help,
        heading=flag.option.heading,
    )


def _click_type(flag: Flag) -> Any:
    """The range is left to the schema, and so is text of any other type."""
    if flag.choices:
        return click.Choice(flag.choices)
    if get_origin(flag.kind) is dict:
        return lambda text: _json_object(flag.names[-1], text)
    return {int: int, float: float, Path: FILE, list[str]: _name_list}.get(flag.kind, str)


def _name_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _json_object(flag: str, text: str) -> dict[str, Any]:
    with blame(f"""{flag} takes a JSON object, such as '{{"g": 9.81}}'"""):
        return dict(**json.loads(text))


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
quiet = click.option("--quiet", is_flag=True, help="Show no progress and no notes.")


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the library's keyword arguments."""
    chosen = {
        key: value for key, value in flags.items() if value is not None and value is not False
    }
    chosen.pop("quiet", None)
    for negation in [name for name in chosen if name.startswith("no_")]:
        key = negation.removeprefix("no_")
        if key in chosen:
            raise click.UsageError(f"Give --{key} or --no-{key}, not both.")
        del chosen[negation]
        chosen[key] = False
    return chosen
