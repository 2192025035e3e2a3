"""Read a table as a spreadsheet saves it: with titles, repeated headers, blank lines and summary rows.

`pandas.read_csv` gives no line numbers, pads short rows silently, and is nine times slower than the csv module on a
table of 20,000 columns. So the rows are parsed first, and the DataFrame is built from them.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from neurosvm.dataset.cell_text import detect_decimal_mark
from neurosvm.dataset.identifiers import ID_COLUMN
from neurosvm.dataset.summary_rows import find_summary_rows
from neurosvm.dataset.tables import Origin, Table, normalise_name
from neurosvm.errors import InputError
from neurosvm.io.table_files import Row, read_rows

_MISSING_MARKERS = {  # in every combination of letter cases
    "".join(letters)
    for marker in ("", "n/a", "na", "nan", "#n/a")
    for letters in product(*zip(marker, marker.upper(), strict=True))
}
_MAX_HEADER_OFFSET = 10  # rows from the first full one in which a header with participant_id is searched for
_MAX_ID_POSITION = 50
_DECIMAL_SAMPLE_SIZE = 1000  # rows, and columns, from which the decimal mark is detected


def read_table(path: Path, *, has_summaries: bool = True) -> Table:
    """Read a delimited text file or a workbook.

    Parameters
    ----------
    path : Path
        The file.
    has_summaries : bool
        Whether to search for rows of totals and means, and drop them with a note.

    Returns
    -------
    Table
        Indexed from 0. A column without a name is called "column N", or is dropped if it is empty.

    Raises
    ------
    InputError
        If the file has no data, or a row does not fit the header.
    """
    rows = _read_stripped_rows(path)
    if len(rows) < 2:
        raise InputError(f"{path} has no rows of data")
    header_index = _find_header(rows)
    header = rows[header_index].cells
    body = [row for row in rows[header_index + 1 :] if row.cells != header]
    summary_indices = find_summary_rows([row.cells for row in body]) if body and has_summaries else []
    notes = tuple(_describe_summary(path, body[index]) for index in summary_indices)
    for index in reversed(summary_indices):
        del body[index]
    if not body:
        raise InputError(f"{path} has no rows of data")
    _check_row_lengths(path, header, body)

    sample = [cell for row in body[:_DECIMAL_SAMPLE_SIZE] for cell in row.cells[:_DECIMAL_SAMPLE_SIZE]]
    origin = Origin(path, {label: row.line for label, row in enumerate(body)}, detect_decimal_mark(sample))
    cells = _build_frame(header, body)
    return Table(path, cells, [origin] * cells.shape[1], notes)


def _read_stripped_rows(path: Path) -> list[Row]:
    """Read the rows that hold a value, without the white space around each cell."""
    return [row for row in map(_strip_row, read_rows(path)) if any(row.cells)]


def _strip_row(row: Row) -> Row:
    text = "".join(row.cells)
    if text.isascii() and text.split() == [text]:  # nothing to strip, as in most rows of a wide table
        return row
    return Row(row.line, [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in row.cells])


def _find_header(rows: list[Row]) -> int:
    """Return the header's index. A title has fewer cells than the header, which may lack its first column's name."""
    counts = [len(row.cells) - row.cells.count("") for row in rows]
    min_count = max(min(2, max(counts)), max(counts) - 1, 1)
    start = next(index for index, row in enumerate(rows) if counts[index] >= min_count or _has_id_name(row))
    candidates = range(start, min(start + _MAX_HEADER_OFFSET, len(rows)))
    return next((index for index in candidates if _has_id_name(rows[index])), start)


def _has_id_name(row: Row) -> bool:
    return ID_COLUMN in map(normalise_name, row.cells[:_MAX_ID_POSITION])


def _describe_summary(path: Path, row: Row) -> str:
    label = next(filter(None, row.cells))
    return f"Line {row.line} of {path.name} ('{label}') summarises the other rows, and was not read."


def _check_row_lengths(path: Path, header: list[str], body: list[Row]) -> None:
    named_length = max(position for position, name in enumerate(header, 1) if name)
    for row in body:
        is_long = any(row.cells[len(header) :])
        is_short = 1 < len(row.cells) < named_length  # any of its cells could be the absent one
        if is_long or is_short:
            problem = f"{path}, line {row.line}: {len(row.cells)} cells under a header of {len(header)}"
            raise InputError(f"{problem}; write n/a in empty ones" if is_short else problem)


def _build_frame(header: list[str], body: list[Row]) -> pd.DataFrame:
    cells = np.full((len(body), len(header)), "", object)
    for index, row in enumerate(body):
        cells[index, : len(row.cells)] = row.cells[: len(header)]
    kept = [position for position, name in enumerate(header) if name or any(cells[:, position])]
    if len(kept) < len(header):
        cells = cells[:, kept]
    # `DataFrame.mask` and `replace` may split the block into one for each column.
    is_missing = pd.Index(cells.ravel(), dtype=object, copy=False).isin(_MISSING_MARKERS)
    cells[is_missing.reshape(cells.shape)] = None
    names = pd.Index([header[position] or f"column {position + 1}" for position in kept], dtype=object)
    return pd.DataFrame(cells, columns=names, dtype=object, copy=False)
