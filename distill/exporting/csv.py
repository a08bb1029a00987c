"""The coefficient matrix as bare numbers, after comment lines."""

from distill.exporting.describing import comment
from distill.laws.controller import law_of
from distill.verification.stored import Checked

_COLUMNS = "a column of W per state and then the bias b"


def to_csv(checked: Checked) -> str:
    law = law_of(checked.controller)
    rows, layout = law.matrix.tolist(), f"# one row per action: {_COLUMNS}\n"
    if law.switches:
        rows = [[k, *row] for k, block in enumerate(law.blocks.tolist()) for row in block]
        layout = "# for each region its gate's row and then one row per action: "
        layout += f"the region's number and then {_COLUMNS}\n"
    numbers = "".join(",".join(map(repr, row)) + "\n" for row in rows)
    return layout + comment(checked, "#") + numbers
