"""A comparison as a table: for the terminal, a spreadsheet, Markdown or LaTeX."""

import csv
import io
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distill.core.files import format_of
from distill.core.wording import number, spreadsheet_text
from distill.evaluation import summaries
from distill.evaluation.figures import Comparison
from distill.evaluation.statistics import CONFIDENCE

_COLUMNS = (
    "name", "return_mean", "return_iqm", "share", "share_low", "share_high", "difference",
    "difference_low", "difference_high", "safe_rate", "success_rate", "policy_distance",
    "coefficients",
)  # fmt: skip
_LATEX = str.maketrans(
    {letter: "\\" + letter for letter in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # After a row's `\\`, these would be read as its options. Two hyphens would make a dash.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "-": "{-}"}
)


def _records(comparison: Comparison) -> list[dict[str, Any]]:
    """The teacher, each controller and the teacher behind its shield, and then each pool."""
    rows = [vars(comparison.teacher) | {"name": "teacher"}] if comparison.teacher else []
    for each in comparison.controllers:
        rows.append(vars(each) | vars(each.student))
        if each.shielded:
            rows.append(vars(each.shielded) | {"name": f"teacher behind {each.name}"})
    for pool in comparison.pooled:
        rows.append(vars(pool) | {"name": f"{len(pool.names)} seeds, {pool.names[0]} ..."})
    for row in rows:
        for key in ("share", "difference"):
            ends = row.get(f"{key}_interval") or [None, None]
            row |= {f"{key}_low": ends[0], f"{key}_high": ends[1]}
    shields = any(each.shielded for each in comparison.controllers)
    columns = (*_COLUMNS, "interventions") if shields else _COLUMNS
    return [{key: row.get(key) for key in columns} for row in rows]


def _cells(comparison: Comparison) -> list[list[str]]:
    """Rounded for reading, under a header, and without the columns that no row has."""

    def percent(value: float) -> str:
        return f"{value:.1%}" if abs(value) < 100 else f"{number(100 * value, 3)}%"

    records = _records(comparison)
    shown: dict[str, tuple[str, Callable[[Any], str]]] = {
        "name": ("controller", summaries.printable),
        "return_mean": ("mean return", lambda value: number(value, 5)),
        "return_iqm": ("IQM", lambda value: number(value, 5)),
        "share": ("share of teacher's", percent),
        "interval": (f"{CONFIDENCE:.0%} interval", lambda ends: " to ".join(map(percent, ends))),
        "safe_rate": ("safe", summaries.share),
        "success_rate": ("success", summaries.share),
        "interventions": ("interventions", summaries.small_share),
        "policy_distance": ("distance", number),
        "coefficients": ("coefficients", str),
    }
    for row in records:
        row["interval"] = (
            None if row["share_low"] is None else (row["share_low"], row["share_high"])
        )
    columns = [
        [title, *("" if row.get(key) is None else write(row[key]) for row in records)]
        for key, (title, write) in shown.items()
    ]
    return [list(row) for row in zip(*(own for own in columns if any(own[1:])), strict=True)]


def _notes(comparison: Comparison) -> list[str]:
    """What a reader needs beside the table."""
    notes = [f"Each ran the same {comparison.episodes:,} episodes."]
    if comparison.teacher and comparison.teacher.return_mean < 0:
        notes.append("The teacher's return is negative, so a share of 90% means 10% more cost.")
    pools = (", ".join(map(summaries.printable, pool.names)) for pool in comparison.pooled)
    return notes + [f"Pooled: {names}." for names in pools]


def to_lines(comparison: Comparison) -> list[str]:
    lines = [summaries.teacher(name), ""] if (name := comparison.teacher_name) else []
    return [*lines, *summaries.table(_cells(comparison)), "", *_notes(comparison)]


def _to_csv(comparison: Comparison) -> str:
    text, records = io.StringIO(), _records(comparison)
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {"name": spreadsheet_text(row["name"])} for row in records)
    return text.getvalue()


def _to_markdown(comparison: Comparison) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!@:]", r"\\\g<0>", cell)

    header, *rows = (list(map(text, row)) for row in _cells(comparison))
    rule = [":--", *["--:"] * (len(header) - 1)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])
    return f"{table}\n{text(' '.join(_notes(comparison)))}\n"


def _to_latex(comparison: Comparison) -> str:
    """It needs no package."""
    cells = _cells(comparison)
    header, *rows = (
        " & ".join([name.translate(_LATEX), *map(_latex_figure, figures)]) + r" \\"
        for name, *figures in cells
    )
    begin = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
    across = rf"\multicolumn{{{len(cells[0])}}}{{l}}"
    wrapped = textwrap.wrap(" ".join(_notes(comparison)), 100, break_on_hyphens=False)
    note = [rf"{across}{{\footnotesize {line.translate(_LATEX)}}} \\" for line in wrapped]
    lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", *note, r"\end{tabular}", ""]
    return "\n".join(lines)


def _latex_figure(cell: str) -> str:
    return re.sub(r"(?<!e)-", "$-$", cell.replace("%", r"\%"))


def writer_for(path: Path) -> Callable[[Comparison], str]:
    writers = {".csv": _to_csv, ".md": _to_markdown, ".tex": _to_latex}
    return writers[format_of(path, writers)]
