"""The coefficient matrix as bare numbers, after comment lines."""

from distill.exporting.describing import comment
from distill.laws.controller import Controller, law_of

_COLUMNS = "a column of W per state and then the bias b"


def to_csv(controller: Controller) -> str:
    law = law_of(controller)
    rows, layout = law.matrix.tolist(), f"# one row per action: {_COLUMNS}\n"
    if law.switches:
        rows = [[k, *row] for k, block in enumerate(law.blocks.tolist()) for row in block]
        layout = "# for each region its gate's row and then one row per action: "
        layout += f"the region's number and then {_COLUMNS}\n"
    numbers = "".join(",".join(map(repr, row)) + "\n" for row in rows)
    return layout + comment(controller, "#") + numbers
