"""C built for a Cortex-M0, and run in the Unicorn emulator. The tests use it too."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.compiled import SAMPLE, STRICT, Header

_RAM, _BYTES, _RETURN = 0x2000_0000, 1 << 20, 0x100  # flash starts at 0, with the code at 0x8000
_BUFFER, _PAINT = 1 << 16, b"\xa5"


def missing_tools():
    """How to get them, or None where they are all here."""
    if not shutil.which("arm-none-eabi-gcc"):
        return "this needs a compiler for Arm: apt-get install gcc-arm-none-eabi"
    if not importlib.util.find_spec("unicorn"):
        return "this needs an emulator: pip install unicorn"
    return None


def _printed(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class Firmware:
    """With no start-up code. It has the `functions` that are named, and all that they call."""

    def __init__(self, source, folder, functions, flags=(), libraries=(), level="-Os"):
        import unicorn

        c, elf, image = (Path(folder, f"firmware.{kind}") for kind in ("c", "elf", "bin"))
        c.write_text(source)
        subprocess.run(
            [
                *("arm-none-eabi-gcc", "-mcpu=cortex-m0", "-mthumb", "-std=c99", level, *STRICT),
                *("-ffreestanding", "-nostdlib", "-ffunction-sections", "-fdata-sections", *flags),
                *(f"-Wl,--gc-sections,-e,{functions[0]}", *(f"-Wl,-u,{f}" for f in functions)),
                *(c, "-o", elf, *libraries),
            ],
            check=True,
        )
        rows = [line.split() for line in _printed("arm-none-eabi-nm", elf).splitlines()]
        self.symbols = {row[-1]: int(row[0], 16) for row in rows}
        code, data, zeroed = map(int, _printed("arm-none-eabi-size", elf).split()[6:9])
        self.flash, self.static_ram = code + data, data + zeroed
        _printed("arm-none-eabi-objcopy", "-O", "binary", elf, image)

        self._registers = unicorn.arm_const
        self._core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
        self._core.ctl_set_cpu_model(unicorn.arm_const.UC_CPU_ARM_CORTEX_M0)
        self._core.mem_map(0, _BYTES)
        self._core.mem_map(_RAM, _BYTES)
        self._core.mem_write(0x8000, image.read_bytes())
        self._core.hook_add(unicorn.UC_HOOK_CODE, self._count)
        self.instructions = self.stack = 0  # of the last call

    def _count(self, *_):
        self.instructions += 1

    def call(self, function, *buffers):
        """Its arguments point to those bytes. Gives what it returns, and the bytes afterwards."""
        core, registers, top = self._core, self._registers, _RAM + _BYTES
        places = [_RAM + index * _BUFFER for index in range(len(buffers))]
        for index, (place, content) in enumerate(zip(places, buffers, strict=True)):
            core.mem_write(place, content)
            core.reg_write(registers.UC_ARM_REG_R0 + index, place)
        core.mem_write(top - _BUFFER, _PAINT * _BUFFER)
        core.reg_write(registers.UC_ARM_REG_SP, top)
        core.reg_write(registers.UC_ARM_REG_LR, _RETURN | 1)
        self.instructions = 0
        core.emu_start(self.symbols[function] | 1, _RETURN)
        self.stack = len(core.mem_read(top - _BUFFER, _BUFFER).lstrip(_PAINT))
        after = [bytes(core.mem_read(at, len(b))) for at, b in zip(places, buffers, strict=True)]
        return core.reg_read(registers.UC_ARM_REG_R0), after


class OnCortexM0(Header):
    """As `OnTheHost`. It is linked with no library, unless some are given."""

    def __init__(self, path, libraries=(), level="-Os"):
        super().__init__(path)
        self.firmware = Firmware(SAMPLE, self.path.parent, ["sample"], self.flags, libraries, level)

    def __call__(self, x, memory=None, proposed=None):
        blank = np.zeros(1 + self.m + self.k, self.dtype).tobytes()
        records = self.records(x, memory, proposed)
        found = (self.firmware.call("sample", record.tobytes(), blank)[1][1] for record in records)
        return self.results(b"".join(found))
