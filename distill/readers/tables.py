"""Tables of numbers in CSV and NPY files, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import MIB, read_text, require_file
from distill.core.kinds import refuse_kinds
from distill.core.spaces import titled
from distill.readers.units import are_units

MAX_BYTES = 1024 * MIB
MAX_COLUMNS = 4096
_NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)", re.I
)
# Blank lines and comments. A spreadsheet's #N/A or #DIV/0! is a bad cell, and no comment.
_SKIPPED = re.compile(r'[\s,;"]*($|%|```|sep=|#(?!N/A|[A-Z][A-Z/0]+[!?]))')
_NUMBER_LIKE = re.compile(r"\W*\d[\W\deE]*")  # also what is only meant as one, such as (0.5)
# A quantity that is not read, such as 1,841.1 or 5 % or 3.2 m, as against a date or a time of day.
_QUANTITY = re.compile(
    r"(?!\d+\.\d+\.\d\d(\d\d)?$)\W{0,2}\d[\d.,'’\s]*(e[-+]?\d+)?\s*[^\d]{0,6}", re.I
)


class Table(NamedTuple):
    """`values` [rows, columns] is NaN where a cell holds no finite number."""

    source: Path
    header: list[str] | None
    values: np.ndarray
    faults: dict[int, str]  # by column: its first cell that holds something else, in words
    lines: list[int] | None = None  # the line of each row, where cells may be empty
    remarks: frozenset[int] = frozenset()  # the columns of text, with nothing meant as a number
    units: list[str] | None = None  # where a row of the header gives them

    def columns(self, indices: list[int] | range) -> np.ndarray:
        for index in indices:
            if index in self.faults:
                raise DistillError(f"{self.source}: {self.faults[index]}")
        values = self.values[:, indices]
        if self.lines and np.isnan(values).any():
            row, column = np.argwhere(np.isnan(values))[0]
            where = _cell(self.header, self.lines[row], indices[column])
            raise DistillError(f"{self.source}: {where}: expected a number, found nothing.")
        return values

    def without_rows_lacking(self, indices: list[int]) -> "Table":
        """Drop the rows in which all these columns are empty."""
        if not self.lines:
            return self
        keep = ~np.isnan(self.values[:, indices]).all(1)
        return self._replace(values=self.values[keep], lines=np.array(self.lines)[keep].tolist())

    def without_gaps(self, indices: list[int]) -> "Table":
        """Drop the rows in which any of these columns has no number."""
        keep = np.isfinite(self.values[:, indices]).all(1)
        faults = {index: text for index, text in self.faults.items() if "decimal commas" in text}
        return self._replace(values=self.values[keep], lines=None, faults=faults)

    def find(self, name: str) -> int | None:
        """The column with this name; failing that, in any case and spacing, or with a unit."""
        for simplify in (str.strip, _plain_title):
            found = [
                i for i, title in enumerate(self.header or ()) if simplify(title) == simplify(name)
            ]
            if len(found) > 1:
                raise DistillError(f"{self.source} has more than one column called {name!r}.")
            if found:
                return found[0]
        return None

    def spelling(self, names: Sequence[str], titles: Mapping[str, str]) -> tuple[str, ...]:
        """The names or their titles, whichever head more of the columns."""
        both = tuple(names), titled(names, titles)
        return max(both, key=lambda own: sum(self.find(name) is not None for name in own))

    def whole(self) -> np.ndarray:
        return self.columns(range(self.values.shape[1]))


def _plain_title(text: str) -> str:
    return re.sub(r"[\s_]+", "_", re.split(r"[(（\[]", text)[0].strip().lower())


def to_number(text: str) -> float | None:
    text = text.strip().replace("−", "-")
    return float(text) if len(text) < 400 and _NUMBER.fullmatch(text) else None


def real_array(array: np.ndarray, source: object) -> np.ndarray:
    """The array as float64 [rows, columns], if it is a vector or a matrix of finite numbers."""
    if array.dtype.kind not in "biuf" or array.ndim > 2 or not array.size:
        raise DistillError(
            f"{source} should be a vector or a matrix of real numbers; "
            f"it has shape {array.shape} and type {array.dtype}."
        )
    values = np.array(array, float, ndmin=2)
    if not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0][0]
        raise DistillError(f"{source} holds NaN or inf, first in row {row + 1}.")
    return values


def read_table(path: Path, names: Sequence[str] | None = None) -> Table:
    if path.suffix.lower() != ".npy":
        return parse_table(read_text(path, MAX_BYTES), path, names)
    return Table(path, None, real_array(map_npy(path), path), {})


def map_npy(path: Path) -> np.ndarray:
    """Mapping checks the stated shape against the file's size before anything is allocated."""
    require_file(path, MAX_BYTES)
    refuse_kinds(path)
    with blame(f"{path} is not a readable NPY file of numbers"):
        return np.lib.format.open_memmap(path, mode="r")


def parse_table(text: str, source: Path, names: Sequence[str] | None = None) -> Table:
    """Blank lines, `#` comments and titles above the header are passed over.

    Where spaces separate the cells, a comment may have as many words by chance. If `names` are
    given, it is the header only with one of them.
    """
    every = text.replace("−", "-").split("\n")
    del text  # a long log takes much memory
    numbers = [number for number, line in enumerate(every, 1) if not _SKIPPED.match(line)]
    lines = [every[number - 1] for number in numbers]
    if not lines:
        raise DistillError(f"{source} holds no numbers.")
    dialect = _Dialect.of(lines, source)
    first = _first_row(lines, dialect, source)
    rows, numbers = lines[first:], numbers[first:]
    width = len(dialect.cells(rows[0]))
    header, units = _header(lines[:first], dialect, width)
    if not first and numbers[0] > 1:  # numpy writes its header as a comment
        commented = dialect.cells(every[numbers[0] - 2].lstrip("#% "))
        is_header = dialect.delimiter or names is None or not set(commented).isdisjoint(names)
        header = commented if is_header and len(commented) == width else None
    if first and (again := lines[first - 1]) in rows:  # where files were joined
        numbers = [number for number in numbers if every[number - 1] != again]
        rows = [row for row in rows if row != again]
    if header is not None and len(header) < width:
        raise DistillError(
            f"{source}: line {numbers[0]} has {width} cells under {len(header)} titles. "
            "With decimal commas, separate the cells by semicolons."
        )
    width = max(width, len(header or ()))
    if width > MAX_COLUMNS:
        raise DistillError(f"{source} has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
    if header is not None:
        header = [name.removeprefix("'") for name in header] + [""] * (width - len(header))
    values = dialect.quickly(rows)
    if values is not None and values.shape[1] == width:
        return Table(source, header, values, {}, units=units)
    table = _cell_by_cell(source, header, dict(zip(numbers, rows, strict=True)), dialect, width)
    return table._replace(units=units)


class _Dialect(NamedTuple):
    delimiter: str | None  # None is any run of spaces
    decimal_comma: bool

    @classmethod
    def of(cls, lines: list[str], source: Path) -> "_Dialect":
        """Judged by the last lines, where there is no title or header to mislead."""
        sample = [line.strip() for line in lines[-20:]]
        if max(map(len, lines)) > 64 * MAX_COLUMNS:
            raise DistillError(
                f"{source} has a line too long for the limit of {MAX_COLUMNS:,} columns."
            )
        last = re.sub(r'"[^"]*"', "0", sample[-1])
        delimiter = next((mark for mark in ";\t|," if mark in last), None)
        if delimiter == ",":
            return cls(
                ",", any(re.search(r'(^|,)"[-+]?\d+,\d+([eE].\d+)?"(,|$)', x) for x in sample)
            )
        return cls(delimiter, True)

    def cells(self, line: str) -> list[str]:
        reader = csv.reader(
            [line.replace("\r", "")], delimiter=self.delimiter or " ", skipinitialspace=True
        )
        with blame("A line cannot be split into cells"):
            cells = [cell.strip() for cell in next(reader)]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def number(self, cell: str) -> float | None:
        return to_number(cell.replace(",", ".") if self.decimal_comma else cell)

    def quickly(self, rows: list[str]) -> np.ndarray | None:
        """numpy's parser, for the usual table that holds nothing but finite numbers."""
        if self.decimal_comma and self.delimiter == ",":
            return None
        if self.decimal_comma and any("," in row for row in rows):
            if any("." in row for row in rows):
                return None
            rows = [row.replace(",", ".") for row in rows]
        try:
            values = np.loadtxt(
                rows, delimiter=self.delimiter, comments=None, quotechar='"', ndmin=2
            )
        except ValueError:
            return None
        return values if np.isfinite(values).all() else None


def _header(
    above: list[str], dialect: _Dialect, width: int
) -> tuple[list[str] | None, list[str] | None]:
    """The line above the rows, unless that is a title; or the line before, and its units."""
    lines = [dialect.cells(line) for line in above[-2:]]
    if len(lines) == 2 and len(lines[0]) == width:
        repeats = len(set(lines[1])) < width
        if repeats or are_units(lines[1]) or any(re.match(r"[(\[]|\w+/", c) for c in lines[1]):
            return lines[0], lines[1] + [""] * width
    return None if not lines or len(lines[-1]) == 1 < width else lines[-1], None


def _first_row(lines: list[str], dialect: _Dialect, source: Path) -> int:
    """The first line that is mostly as numeric as the last ones are."""

    def count(line: str) -> int:
        return sum(bool(_NUMBER_LIKE.fullmatch(cell)) for cell in dialect.cells(line))

    usual = max(map(count, lines[-5:]))
    for index, line in enumerate(lines[:100]):
        if usual and 2 * count(line) >= usual:
            return index
    raise DistillError(f"{source} holds no rows of numbers; its last line is {lines[-1][:60]!r}.")


def _cell_by_cell(
    source: Path, header: list[str] | None, rows: dict[int, str], dialect: _Dialect, width: int
) -> Table:
    """Columns of text, such as timestamps, are only a fault if someone asks for them."""
    if len(rows) * width > MAX_BYTES // 8:
        raise DistillError(f"{source} has more than the limit of {MAX_BYTES // 8:,} cells.")
    values, faults, meant = np.full((len(rows), width), np.nan), {}, set()
    marks: dict[str, set[int]] = {".": set(), ",": set()}
    for row, (line_number, line) in enumerate(rows.items()):
        cells = dialect.cells(line)
        if len(cells) > width:
            raise DistillError(
                f"{source}: line {line_number} has {len(cells)} cells; expected {width}. "
                "With decimal commas, separate the cells by semicolons."
            )
        for index, cell in enumerate(cells + [""] * (width - len(cells))):
            value = dialect.number(cell)
            if value is not None and abs(value) < np.inf:
                values[row, index] = value
                marks["," if "," in cell else "."].update([index] * ("," in cell or "." in cell))
            elif cell and index not in faults:
                meant.update([index] * bool(_QUANTITY.fullmatch(cell)))
                where = _cell(header, line_number, index)
                faults[index] = f"{where}: expected a number, found {cell[:40]!r}."
    for index in marks["."] if marks[","] else ():
        mixed = (
            "has decimal points, and other cells have decimal commas. Use one of them throughout."
        )
        faults.setdefault(index, f"column {index + 1} {mixed}")
    remarks = frozenset(i for i in faults.keys() - meant if np.isnan(values[:, i]).all())
    return Table(source, header, values, faults, list(rows), remarks)


def _cell(header: list[str] | None, line: int, index: int) -> str:
    return f"line {line}, column {repr(header[index]) if header else index + 1}"
