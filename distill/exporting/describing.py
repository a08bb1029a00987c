"""What every export says about its controller, in a form that is safe in any comment."""

import re

from distill.laws.controller import Controller, law_of
from distill.laws.file import convention


def quoted(name: str) -> str:
    """A JSON string with every character escaped that a compiler or a spreadsheet acts on."""

    def escape(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be", "surrogatepass").hex()
        return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))

    return '"' + re.sub(r"[^A-Za-z0-9_ .()\[\]-]", escape, name) + '"'


def in_words(controller: Controller) -> str:
    return convention(controller.action, law_of(controller).switches)


def facts(controller: Controller) -> dict[str, str]:
    """No value holds a comma, a semicolon or a line break."""
    actions = controller.action
    until = controller.metrics.get("until") if controller.safety == "proved" else None
    limits = {"low": actions.low, "high": actions.high}
    return {
        "convention": in_words(controller).replace(";", ":"),
        "states": " ".join(map(quoted, controller.state_names)),
        "actions": " ".join(map(quoted, controller.action_names)),
        **{
            key: " ".join(map(repr, v.tolist()))
            for key, v in limits.items()
            if not actions.discrete
        },
        "dt": "unknown" if controller.dt is None else repr(controller.dt),
        "safety": controller.safety,
        **({"proved until": f"{until:g} {'s' if controller.dt else 'steps'}"} if until else {}),
    }


def comment(controller: Controller, mark: str) -> str:
    return "".join(f"{mark} {key}: {value}\n" for key, value in facts(controller).items())
