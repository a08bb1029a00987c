"""The coefficient matrix as bare numbers, after comment lines, which hold any shield's rows."""

from distill.exporting.describing import comment
from distill.laws.controller import law_of
from distill.verification.stored import Checked

_COLUMNS = "a column of W per state and then the bias b"


def to_csv(checked: Checked) -> str:
    law = law_of(checked.controller)
    rows, layout = law.matrix.tolist(), f"# one row per action: {_COLUMNS}\n"
    if law.memory:
        rows, k = law.whole_matrix.tolist(), len(law.memory_names)
        first = "for each region its gate's row and then " * law.switches
        layout = f"# {first}one row per action and then {k} of the update and {k} of the start: "
        layout += "a column per state and per entry of memory and per action and then the bias\n"
    elif law.switches:
        rows = [[k, *row] for k, block in enumerate(law.blocks.tolist()) for row in block]
        layout = "# for each region its gate's row and then one row per action: "
        layout += f"the region's number and then {_COLUMNS}\n"
    numbers = "".join(",".join(map(repr, row)) + "\n" for row in rows)
    shield = checked.controller.shield.rows.tolist() if checked.controller.shield else []
    guard = "".join(f"# shield row: {' '.join(map(repr, row))}\n" for row in shield)
    return layout + comment(checked, "#") + guard + numbers
