"""An option is declared once, and its flag, help, docstring and respelling follow from that."""

import inspect
from typing import Annotated, Literal

import pytest

import distill
from distill.commands.main import commands
from distill.commands.options import Command, keywords
from distill.core.flags import RUN, Option, flags_of
from distill.core.options import SCHEMAS, lists_options
from distill.core.schema import Count
from distill.core.settings import FitSettings
from distill.core.wording import for_the_caller


class Extended(FitSettings):
    warm_up: Annotated[Count, Option("Steps to discard.", RUN, "STEPS")] = 12
    window: Annotated[Literal["flat", "hann"], Option("The filter's shape.")] = "flat"
    centre: Annotated[bool, Option("Keep the mean.", spelling="--no-centre")] = True


@pytest.fixture
def extended(monkeypatch):
    """`distill fit`, as it would be with those three fields."""
    monkeypatch.setitem(SCHEMAS, "fit", (Extended,))
    return Command("fit")


def test_a_new_field_is_a_flag(extended):
    def given(*args):
        return keywords(extended.make_context("fit", list(args)).params)

    assert given() == {}
    assert given("--warm-up", "3", "--window", "hann", "--no-centre") == {
        "warm_up": 3,
        "window": "hann",
        "centre": False,
    }


def test_a_new_field_is_in_the_help_under_its_heading(extended):
    shown = " ".join(extended.make_context("fit", []).get_help().split())
    first, running = shown.split("Running:")
    assert "--window [flat|hann] The filter's shape. [default: flat]" in first
    assert "--no-centre Keep the mean." in first
    assert "--warm-up STEPS Steps to discard. [default: 12]" in running


def test_a_new_field_is_in_the_docstring(extended):
    @lists_options
    def fit(seed=0, **options):
        """Fit."""

    assert "- `warm_up`: Steps to discard.  [default: 12]" in fit.__doc__
    assert "- `window` (flat, hann): " in fit.__doc__
    assert "- `centre=False`: " in fit.__doc__
    assert "`seed" not in fit.__doc__


def test_a_new_field_is_respelled(request):
    said = "Try --warm-up 5, --window hann or --no-centre to fit. --window takes a name."
    assert for_the_caller(said) == said
    request.getfixturevalue("extended")
    assert for_the_caller(said) == (
        'Try `warm_up=5`, `window="hann"` or `centre=False` to fit. `window` takes a name.'
    )


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_signature_agrees_with_the_declarations(name):
    function = getattr(distill, name)
    parameters = inspect.signature(function).parameters
    declared = {flag.keyword: flag.default for flag in flags_of(SCHEMAS[name])}
    on_command_line = {parameter.name for parameter in commands.commands[name].params}
    assert set(parameters) - {"options"} <= on_command_line
    for keyword, default in declared.items():
        if keyword in parameters:
            assert parameters[keyword].default in (default, None, inspect.Parameter.empty)
        else:
            assert "options" in parameters and f"- `{keyword}" in function.__doc__
