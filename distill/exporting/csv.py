"""The coefficient matrix as bare numbers, after comment lines."""

from distill.exporting.describing import comment
from distill.laws.controller import LinearController


def to_csv(controller: LinearController) -> str:
    rows = "".join(",".join(map(repr, row)) + "\n" for row in controller.matrix.tolist())
    layout = "# one row per action: a column of W per state and then the bias b\n"
    return layout + comment(controller, "#") + rows
