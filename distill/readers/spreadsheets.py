"""The table in an xlsx workbook."""

import csv
import io
import warnings
import zipfile
from pathlib import Path

from distill.core.errors import DistillError, import_extra
from distill.core.progress import note
from distill.readers.containers import check_unpacked, check_zip
from distill.readers.tables import MAX_BYTES, MAX_COLUMNS, Table, parse_table


def read_workbook(path: Path) -> Table:
    """The sheet that it was saved on. Its rows are read as those of a CSV file are."""
    openpyxl = import_extra("openpyxl", "files", "Reading an xlsx file")
    with zipfile.ZipFile(path) as archive:
        check_zip(archive, MAX_BYTES, path)
    text, cells = io.StringIO(), 0
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = book.active
        sheet.reset_dimensions()  # some programs state them wrongly
        writer = csv.writer(text, delimiter=";", lineterminator=";\n")
        for row in sheet.values:
            if len(row) > MAX_COLUMNS:
                raise DistillError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
            check_unpacked(8 * (cells := cells + len(row) + 1), MAX_BYTES, path)
            writer.writerow("" if cell is None else " ".join(str(cell).split()) for cell in row)
    if len(book.sheetnames) > 1:
        note(f"{path.name}: reading the sheet {sheet.title!r}, on which it was saved.")
    return parse_table(text.getvalue(), path)
