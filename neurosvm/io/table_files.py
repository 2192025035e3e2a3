"""Read the cells of a delimited text file or a workbook as text, with their line numbers."""

import csv
import io
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from neurosvm.errors import InputError

MAX_BYTES = 2**30
MAX_WORKBOOK_CELLS = 20_000_000
_DELIMITER_SAMPLE_SIZE = 40  # lines


@dataclass(frozen=True, slots=True)
class Row:
    """The text `cells` of one row, and the `line` on which it ends, counted from 1."""

    line: int
    cells: list[str]


def read_rows(path: Path) -> list[Row]:
    """Read the rows of a table file.

    Parameters
    ----------
    path : Path
        An .xlsx workbook with data on one sheet, or text in UTF-8, UTF-16 or Windows-1252 that is delimited by tabs,
        semicolons, commas or vertical bars.

    Returns
    -------
    list of Row
        Those of a text file may differ in length.

    Raises
    ------
    InputError
        If the file is missing, damaged or too large.
    """
    if not path.is_file():
        raise InputError(f"the table {path} does not exist")
    _check_size(path, path.stat().st_size)
    return _read_workbook_rows(path) if path.suffix.lower() == ".xlsx" else _read_text_rows(path)


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB for a table")


def _read_text_rows(path: Path) -> list[Row]:
    text = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise InputError(f"{path} is not a text table; save it as .tsv, .csv or .xlsx")
    lines = io.StringIO(str(text), newline=None).readlines()
    sample = [line for line in lines if line.strip()][:_DELIMITER_SAMPLE_SIZE]
    # Commas also serve as decimal marks and in text, so they separate only where nothing else does.
    delimiter = next(
        (candidate for candidate in "\t;,|" if 2 * sum(candidate in line for line in sample) > len(sample)), "\t"
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        rows = [Row(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    last_cell = rows[-1].cells[-1] if rows and rows[-1].cells else ""
    if last_cell.endswith("\n") and last_cell.count("\n") > 1:
        first_line = rows[-2].line + 1 if len(rows) > 1 else 1
        raise InputError(f"{path}, line {first_line}: a quotation mark is never closed")
    return rows


def _read_workbook_rows(path: Path) -> list[Row]:
    import openpyxl

    content = io.BytesIO(path.read_bytes())
    try:
        _check_size(path, sum(member.file_size for member in zipfile.ZipFile(content).infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            workbook = openpyxl.load_workbook(content, read_only=True, data_only=True)
            sheets = {sheet.title: _read_sheet_rows(path, sheet) for sheet in workbook.worksheets}
    except InputError:
        raise
    # XML parsers raise SyntaxError.
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        LookupError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{path} is damaged, or not an Excel workbook: {error}") from None
    non_empty = {title: rows for title, rows in sheets.items() if rows}
    if len(non_empty) > 1:
        raise InputError(f"{path} has data on several sheets ({', '.join(non_empty)}); save the one to use on its own")
    return next(iter(non_empty.values()), [])


def _read_sheet_rows(path: Path, sheet: Any) -> list[Row]:
    """Read the rows that hold a value, padded to the last column that holds one."""
    sheet.reset_dimensions()  # the declared range includes cells that are only formatted
    rows: list[Row] = []
    width = 0
    for line, values in enumerate(sheet.values, 1):
        if values.count(None) == len(values):
            continue
        length = max(index for index, value in enumerate(values, 1) if value is not None)
        rows.append(Row(line, ["" if value is None else str(value) for value in values[:length]]))
        width = max(width, length)
        if len(rows) * width > MAX_WORKBOOK_CELLS:
            raise InputError(f"{path}: its values span more than the limit of {MAX_WORKBOOK_CELLS:,} cells")
    return [Row(row.line, row.cells + [""] * (width - len(row.cells))) for row in rows]
