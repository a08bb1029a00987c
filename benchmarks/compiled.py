"""An exported `pole.h`, compiled and run on batches of samples. The tests use it too."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow"
# One sample. In: whether to reset, whether to guard, the readings, the memory and the proposal.
# Out: what the call returns, the actions and the memory.
SAMPLE = """
#include "pole.h"
#ifndef POLE_MEMORY
#define KEPT 0
#else
#define KEPT POLE_MEMORY
#endif
#define IN (2 + POLE_STATES + KEPT + POLE_ACTIONS)
#define OUT (1 + POLE_ACTIONS + KEPT)
void sample(const pole_real *in, pole_real *out) {
    const pole_real *x = in + 2;
#if defined(DISCRETE)
    out[0] = pole_status(x);
    out[1] = pole_act(x);
#elif defined(POLE_MEMORY)
    static pole_memory m;
    int j;
    for (j = 0; j < KEPT; ++j) m.value[j] = x[POLE_STATES + j];
    if (in[0]) pole_reset(&m, x);
#ifdef POLE_SHIELD_ROWS
    if (in[1]) out[0] = pole_guard(&m, x, x + POLE_INPUTS, out + 1);
    else
#endif
    out[0] = pole_step(&m, x, out + 1);
    for (j = 0; j < KEPT; ++j) out[1 + POLE_ACTIONS + j] = m.value[j];
#else
#ifdef POLE_SHIELD_ROWS
    if (in[1]) out[0] = pole_guard(x, x + POLE_INPUTS, out + 1);
    else
#endif
    out[0] = pole_act(x, out + 1);
#endif
}
"""
_MAIN = """
#include <stdio.h>
int main(void) {
    pole_real in[IN], out[OUT] = {0};
    while (fread(in, sizeof in, 1, stdin)) {
        sample(in, out);
        fwrite(out, sizeof out, 1, stdout);
    }
    return 0;
}
"""


class Results(NamedTuple):
    status: np.ndarray  # [B]
    actions: np.ndarray  # [B, m]; a choice is in the first column
    memory: np.ndarray  # [B, k]


class Header:
    """What a user can read off it."""

    def __init__(self, path):
        self.path, self.text = Path(path).resolve(), Path(path).read_text()
        real = re.search(r"typedef (\w+) pole_real", self.text)[1]
        self.dtype = np.dtype({"double": "f8", "float": "f4", "int32_t": "i4"}[real])
        self.n, self.m, self.k = (
            int(self.numbers(key, 0)[0]) for key in ("STATES", "ACTIONS", "MEMORY")
        )
        self.x_scale, self.u_scale, self.memory_scale = (
            self.numbers(f"{key}_SCALE", 1) for key in ("X", "U", "MEMORY")
        )
        self.flags = [f"-I{self.path.parent}", *(["-DDISCRETE"] * ("return best +" in self.text))]

    def numbers(self, macro, default=None):
        found = re.search(rf"#define POLE_{macro} \{{?([^}}\n]*)", self.text)
        return np.array(found[1].split(",") if found else [default], float)

    def counts(self, values, scale):
        """The numbers that stand for some values."""
        if self.dtype.kind == "f":
            return np.asarray(values)
        return np.rint(np.nan_to_num(values / scale)).clip(-(2**31), 2**31 - 1)

    def records(self, x, memory=None, proposed=None):
        """For `SAMPLE`. With no memory it resets, and with no proposal it runs the law alone."""
        columns = [
            np.tile([memory is None, proposed is not None], (len(x), 1)),
            x,
            np.zeros((len(x), self.k)) if memory is None else memory,
            np.zeros((len(x), self.m)) if proposed is None else proposed,
        ]
        return np.hstack(columns).astype(self.dtype)

    def results(self, printed):
        out = np.frombuffer(printed, self.dtype).reshape(-1, 1 + self.m + self.k)
        return Results(out[:, 0], out[:, 1 : 1 + self.m], out[:, 1 + self.m :])


class OnTheHost(Header):
    def __init__(self, path, *flags, compiler=("gcc", "-std=c99")):
        super().__init__(path)
        self._program = self.path.with_name(f"host-{id(self)}")
        command = *compiler, "-O2", *STRICT, *self.flags, *flags, "-o", self._program
        subprocess.run([*command, "-xc++" if compiler[0] == "g++" else "-xc", "-"],
                       input=(SAMPLE + _MAIN).encode(), check=True)  # fmt: skip

    def __call__(self, x, memory=None, proposed=None):
        """All in the header's own numbers."""
        given = self.records(x, memory, proposed).tobytes()
        ran = subprocess.run([self._program], input=given, capture_output=True)
        assert ran.returncode == 0 and not ran.stderr, ran.stderr.decode()
        return self.results(ran.stdout)

    def in_closed_loop(self, propose=None):
        """(step, readings, observations) -> actions, in the plant's units."""
        memory = None

        def act(step, readings, observations):
            nonlocal memory
            proposed = propose and self.counts(propose(observations), self.u_scale)
            found = self(self.counts(readings, self.x_scale), memory if step else None, proposed)
            memory = found.memory
            return found.actions * self.u_scale

        return act
