"""What every export says about its controller, in a form that is safe in any comment."""

import re
from collections.abc import Callable

from distill.laws.controller import Controller, law_of
from distill.laws.file import convention
from distill.verification.stored import Checked

SHIELD_IN_WORDS = "an action u passes where every row times stack(x u 1) is at least 0"


def quoted(text: str, also: str = "") -> str:
    """A JSON string with every character escaped that a compiler or a spreadsheet acts on, but
    for those that are `also` let through."""

    def escape(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be", "surrogatepass").hex()
        return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))

    return '"' + re.sub(rf"[^A-Za-z0-9_ .()\[\]{also}-]|(?<=\*)/|/(?=\*)", escape, text) + '"'


def in_words(controller: Controller) -> str:
    return convention(controller.action, law_of(controller).switches, bool(controller.memory))


def facts(checked: Checked) -> dict[str, str]:
    """No value holds a comma, a semicolon or a line break."""
    controller, actions = checked.controller, checked.controller.action
    limits = {} if actions.discrete else {"low": actions.low, "high": actions.high}
    return {
        "convention": in_words(controller).replace(";", ":"),
        "states": " ".join(map(quoted, controller.state_names)),
        **({"memory": " ".join(map(quoted, controller.memory.names))} if controller.memory else {}),
        "actions": " ".join(map(quoted, controller.action_names)),
        **{key: " ".join(map(repr, values.tolist())) for key, values in limits.items()},
        **({"shield": SHIELD_IN_WORDS} if controller.shield else {}),
        "dt": "unknown" if controller.dt is None else repr(controller.dt),
        "safety": controller.safety,
        **claim_facts(checked, lambda text: quoted(text, also="<>=+*/^")),
    }


def claim_facts(checked: Checked, quote: Callable[[str], str] = str) -> dict[str, str]:
    """The verdict and all that it covers. It is empty where safety was not checked."""
    if (statement := checked.statement) is None:
        return {}
    found: dict[str, str] = {"verdict": statement.verdict}
    if statement.verdict == "proved" and statement.until is not None:
        found["proved until"] = f"{statement.until:.15g} {'s' if statement.claim.dt else 'steps'}"
    return found | statement.claim.facts(quote)


def comment(checked: Checked, mark: str, more: dict[str, str] | None = None) -> str:
    lines = facts(checked) | (more or {})
    return "".join(f"{mark} {key}: {value}\n" for key, value in lines.items())
