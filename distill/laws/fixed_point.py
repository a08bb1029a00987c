"""A law in 32-bit integers: its tables, the same steps as its C takes, and their rounding errors.

A value is a count times a scale. Products and sums are exact in 64 bits, so each result is rounded
once. docs/deploying.md has the argument.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.laws.arithmetic import Arithmetic, RoundedMap
from distill.laws.law import Law
from distill.laws.shield import Shield

FULL_SCALE = 1 << 30  # the count at the end of a range
SHARE_BITS = 30  # of the guard's way from the law's action to the proposal
INT32_MAX = (1 << 31) - 1
_LARGEST_SUM = 1 << 60  # so that twice the difference of two, which the guard takes, fits too
_OF_THIS_FILE = 2.0**-48  # its own rounding in float64, as a share of each term


class TooWideForIntegers(Exception):
    """One count of an input is worth more than 2³¹ of a result."""


class Counts(NamedTuple):
    """How C numbers are held. Each field is [C]."""

    scales: np.ndarray
    limits: np.ndarray  # the largest count
    errors: np.ndarray  # how far a value may be from its count times its scale

    def joined(self, other: "Counts") -> "Counts":
        return Counts(*map(np.concatenate, zip(self, other, strict=True)))

    def part(self, entries: slice) -> "Counts":
        return Counts(*(field[entries] for field in self))

    def of(self, values: np.ndarray) -> np.ndarray:
        """The nearest counts to some values [..., C], within the limits."""
        counts = np.rint(np.nan_to_num(values / self.scales))
        return np.asarray(counts.clip(-self.limits, self.limits), np.int64)


class IntegerMap(NamedTuple):
    """Its sums are weights · counts + bias, and its results those shifted right."""

    weights: np.ndarray  # [R, C], each within int32
    bias: np.ndarray  # [R], with the half that makes the shift round to nearest
    shift: int
    scales: np.ndarray  # [R], of its results
    error: np.ndarray  # [R, C + 1], as in a `RoundedMap`

    @classmethod
    def of(cls, matrix: np.ndarray, inputs: Counts, scales: np.ndarray) -> "IntegerMap":
        """The largest shift at which no weight and no sum overflows."""
        units = np.append(inputs.scales, 1) / scales[:, None]
        in_counts = matrix * units
        largest_sum = (np.abs(in_counts) @ np.append(inputs.limits, 1)).max()
        room = min(
            (INT32_MAX - 1) / np.abs(in_counts[:, :-1]).max(), _LARGEST_SUM / 2 / largest_sum
        )
        if not room >= 1:
            raise TooWideForIntegers
        shift = int(np.log2(min(room, _LARGEST_SUM / 2)) - 1e-9 * (room > 2))
        integers = np.rint(np.ldexp(in_counts, shift))
        stored = np.ldexp(integers, -shift) / units
        error = np.abs(stored - matrix) + _OF_THIS_FILE * np.abs(matrix)
        error[:, -1] += (np.abs(stored[:, :-1]) + error[:, :-1]) @ inputs.errors
        weights, bias = integers[:, :-1].astype(np.int64), integers[:, -1].astype(np.int64)
        return cls(weights, bias, shift, scales, error * (1 + 1e-9))

    @classmethod
    def of_scores(cls, matrix: np.ndarray, inputs: Counts, alike: bool = True) -> "IntegerMap":
        """Its sums are only compared: with each other if they are `alike`, and else with zero."""
        sizes = np.abs(matrix) @ np.append(inputs.scales * inputs.limits, 1)
        sizes = np.full(len(sizes), sizes.max()) if alike else sizes
        return cls.of(matrix, inputs, _scales_for(np.where(sizes > 0, sizes, 1)))

    def rounding(self) -> "IntegerMap":
        """For where its results are used, and not its sums."""
        error = self.error.copy()
        error[:, -1] += self.scales / 2
        return self._replace(bias=self.bias + (1 << self.shift >> 1), error=error)

    def sums(self, counts: np.ndarray) -> np.ndarray:
        return np.asarray(counts @ self.weights.T + self.bias)

    def results(self, counts: np.ndarray) -> np.ndarray:
        return self.sums(counts) >> self.shift


@dataclass(frozen=True, eq=False)
class FixedPoint:
    """Its methods take and give counts, one sample at a time, bit for bit as the C does.

    A reading saturates, and is then multiplied by its entry of `gains`, which brings it to about
    full scale. The maps take the readings in that form, followed by the memory: the `known`.
    """

    law: Law
    readings: Counts  # as the caller gives them
    gains: np.ndarray  # [n], powers of two
    known: Counts
    actions: Counts
    limits: np.ndarray  # [2, m] of the actions, in counts
    outputs: IntegerMap  # of one region after another
    gate: IntegerMap | None
    update: IntegerMap | None
    start: IntegerMap | None
    shield: IntegerMap | None

    @classmethod
    @np.errstate(over="ignore", divide="ignore")
    def of(
        cls, law: Law, shield: Shield | None, ranges: np.ndarray, resolutions: np.ndarray
    ) -> "FixedPoint":
        """`ranges` [n + k + m] are the magnitudes that readings, memory and actions must be able
        to reach. A reading is counted in its entry of `resolutions` [n], unless that is zero."""
        n, m = len(resolutions), law.actions.size
        unread = ~(law.reads | (shield.rows[:, :n].any(0) if shield else False))
        readings = _reading_counts(ranges[:n], resolutions, unread)
        gains = np.maximum(FULL_SCALE // readings.limits, 1)
        widened = Counts(readings.scales / gains, readings.limits * gains, readings.errors)
        memory = _exact_counts(ranges[n:-m])
        known = widened.joined(memory)

        rows = law.blocks[:, 1:].reshape(law.regions * m, -1) if law.switches else law.matrix
        # Only its own limits clip the law, whatever it reads.
        largest = (np.abs(rows) @ np.append(known.scales * known.limits, 1)).reshape(-1, m).max(0)
        needed = np.max([ranges[-m:], largest, np.abs(np.clip(0, *law.actions.limits))], 0)
        limits = np.abs(law.actions.limits).max(0)
        actions = _exact_counts(np.where(limits > 0, np.minimum(needed, limits), needed))
        if law.actions.discrete:
            outputs = IntegerMap.of_scores(rows, known)
        else:
            outputs = IntegerMap.of(rows, known, np.tile(actions.scales, law.regions)).rounding()
        gate = IntegerMap.of_scores(law.blocks[:, 0], known) if law.switches else None
        update = start = guard = None
        if law.memory:
            update = IntegerMap.of(law.memory.update, known.joined(actions), memory.scales)
            update = update.rounding()
            start = IntegerMap.of(law.memory.start, widened, memory.scales).rounding()
        if shield:
            blended = actions._replace(errors=actions.scales)  # the guard rounds to a count
            guard = IntegerMap.of_scores(shield.rows, known.joined(blended), alike=False)
        low, high = (law.actions.limits / actions.scales).clip(-FULL_SCALE, FULL_SCALE)
        limits = np.array([np.minimum(np.ceil(low), np.floor(high)), np.floor(high)], np.int64)
        return cls(
            law, readings, gains, known, actions, limits, outputs, gate, update, start, guard
        )

    def join(self, x: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, bool]:
        """The `known`, and whether a reading saturated."""
        within = x.clip(-self.readings.limits, self.readings.limits)
        known = np.append(within * self.gains, memory.clip(-FULL_SCALE, FULL_SCALE))
        return known, bool((within != x).any())

    def region(self, known: np.ndarray) -> int:
        return int(self.gate.sums(known).argmax()) if self.gate else 0

    def act(self, known: np.ndarray) -> np.ndarray:
        """The actions [m], or the choice [1]."""
        actions, region = self.law.actions, self.region(known)
        rows = slice(region * actions.size, (region + 1) * actions.size)
        if actions.discrete:
            return np.asarray(
                actions.start + self.outputs.sums(known)[rows].argmax(0, keepdims=True)
            )
        return np.asarray(self.outputs.results(known)[rows].clip(*self.limits))

    def first_memory(self, x: np.ndarray) -> np.ndarray:
        assert self.start is not None
        return self.start.results(self.join(x, x[:0])[0]).clip(-FULL_SCALE, FULL_SCALE)

    def next_memory(self, known: np.ndarray, u: np.ndarray) -> np.ndarray:
        assert self.update is not None
        return self.update.results(np.append(known, u)).clip(-FULL_SCALE, FULL_SCALE)

    def guard(self, known: np.ndarray, proposed: np.ndarray) -> tuple[np.ndarray, bool]:
        """The actions to apply, and whether it stepped in. No reading may have saturated."""
        assert self.shield is not None
        fallback, wanted = self.act(known), proposed.clip(*self.limits)
        at_fallback, at_wanted = (self.shield.sums(np.append(known, u)) for u in (fallback, wanted))
        if (at_wanted >= 0).all():
            return wanted, False
        if (at_fallback < 0).any():
            return fallback, True
        margins = zip(at_fallback.tolist(), at_wanted.tolist(), strict=True)
        share = min((room << SHARE_BITS) // (room - left) for room, left in margins if left < 0)
        return fallback + (share * (wanted - fallback) + (1 << SHARE_BITS - 1) >> SHARE_BITS), True

    @property
    def arithmetic(self) -> Arithmetic:
        """For a proof."""
        law, n = self.law, len(self.gains)
        maps = [_rounded_map(law.matrix, self.known, [self.gate, self.outputs], law.regions)]
        if law.memory:
            widened = self.known.part(slice(n))
            maps.append(
                _rounded_map(law.memory.update, self.known.joined(self.actions), [self.update])
            )
            maps.append(_rounded_map(law.memory.start, widened, [self.start]))
        guard_error = self.shield.error if self.shield else None
        return Arithmetic("int32", tuple(maps), self.limits * self.actions.scales, guard_error)


def _rounded_map(
    exact: np.ndarray, inputs: Counts, parts: list[IntegerMap | None], regions: int = 1
) -> RoundedMap:
    """Of a matrix in which each region has its rows of one of those `parts` after another."""
    maps = [part for part in parts if part is not None]
    *scores, rounded = maps

    def compute(v: np.ndarray) -> np.ndarray:
        counts = inputs.of(v)
        values = [np.ldexp(each.sums(counts) * each.scales, -each.shift) for each in scores]
        values.append(rounded.results(counts) * rounded.scales)
        blocks = [each.reshape(*v.shape[:-1], regions, -1) for each in values]
        return np.concatenate(blocks, -1).reshape(*v.shape[:-1], -1)

    error = np.concatenate([each.error.reshape(regions, -1, exact.shape[1]) for each in maps], 1)
    saturation = np.where(exact[:, :-1].any(0), inputs.scales * inputs.limits, np.inf)
    return RoundedMap(exact, error.reshape(exact.shape), compute, saturation)


def _scales_for(ranges: np.ndarray) -> np.ndarray:
    """Powers of two, at which full scale reaches those ranges."""
    return np.asarray(np.exp2(np.ceil(np.log2(ranges))) / FULL_SCALE)


def _exact_counts(ranges: np.ndarray) -> Counts:
    return Counts(_scales_for(ranges), np.full(len(ranges), FULL_SCALE), np.zeros(len(ranges)))


def _reading_counts(ranges: np.ndarray, resolutions: np.ndarray, unread: np.ndarray) -> Counts:
    """A reading with no resolution may be rounded to either of the counts next to it."""
    counted = resolutions > 0
    scales = np.where(counted, resolutions, _scales_for(ranges))
    limits = np.exp2(np.ceil(np.log2(ranges / scales))).clip(1, INT32_MAX)
    limits = np.where(unread, INT32_MAX, np.where(counted, limits, FULL_SCALE)).astype(np.int64)
    return Counts(scales, limits, np.where(counted, 0, scales))
