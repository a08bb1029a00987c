"""Loops that fail in ways that a proof, or the words of its claim, could pass over."""

from dataclasses import replace

import numpy as np
import pytest

from distill.laws.floating_point import floating_point
from distill.verification.claim import Claim
from distill.verification.verdicts import Proved
from tests.proving import loop_of, requiring, try_proof


def beside_a_free_state(dynamics, safe="safe = [-2, 2]", more=""):
    return f"""
        [states.x]
        dynamics = "0.5 * x + u"
        initial = [-1, 1]
        {safe}
        [states.c]
        dynamics = "{dynamics}"
        initial = [0, 0]
        [actions.u]
        limits = [-1, 1]
        {more}
    """


def is_proved_in_float32(text, *row):
    loop = loop_of(text, row)
    law = replace(loop.law, arithmetic=floating_point(loop.law, None, "float32"))
    return isinstance(try_proof(loop.under(law)), Proved)


class TestFreeStatesInFloat32:
    @pytest.mark.parametrize(
        "text",
        [
            beside_a_free_state("c + 1e35"),
            beside_a_free_state("0.9999 * c + 1e35"),
            requiring(beside_a_free_state("c + 1e35", ""), "abs(x) <= 2", "during = [0, 9000]"),
        ],
        ids=["drifting", "stable", "in a window"],
    )
    def test_an_input_that_overflows_is_not_proved_though_its_weight_is_zero(self, text):
        """By step 5,000 it is infinite in float32, and zero times that is NaN."""
        loop = loop_of(text, [-0.125, 0, 0])
        state = np.zeros(2)
        for _ in range(5000):
            state = loop.plant.transition(state, np.zeros(1))
        assert state[1] > float(np.finfo(np.float32).max)
        assert isinstance(try_proof(loop), Proved)
        assert not is_proved_in_float32(text, -0.125, 0, 0)

    def test_one_that_settles_is_proved(self):
        assert is_proved_in_float32(beside_a_free_state("0.5 * c + x"), -0.125, 0, 0)

    def test_one_that_is_not_observed_may_drift(self):
        text = beside_a_free_state("c + 1e35", more='[observations]\nseen = "x"')
        assert is_proved_in_float32(text, -0.125, 0)


@pytest.mark.parametrize(
    ("window", "words"),
    [
        ("during = [1.0000004, inf]", "from 1.0000004 s on"),
        ("during = [0.5, 1.9999996]", "from 0.5 to 1.9999996 s"),
    ],
)
def test_a_claim_does_not_round_its_window_outward(window, words):
    loop = loop_of(requiring("dt = 1" + beside_a_free_state("1"), "c >= 1.0000003", window))
    assert Claim.of(loop).holds[-1] == f"(c >= 1.0000003) {words}"
