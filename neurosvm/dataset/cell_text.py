"""Parse the text of table cells as numbers and labels.

A column is passed as its name and its cells, with "" for a missing value. Each pattern searches the whole column at
once, joined with a cell on each line: the string methods of pandas cost a call for each cell and each column.
"""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.missing_codes import find_missing_codes, is_conventional_code

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 can each be read in two ways
_NUMERIC_LINE = re.compile(
    r"^[+-]?[.,]*\d[\d.,' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]*(?:[eE][+-]?\d+)?$", re.MULTILINE
)
_INVALID_LINE = re.compile(rf"^(?!(?:{_NUMBER.pattern})?$)", re.MULTILINE | re.IGNORECASE)
_AMBIGUOUS_LINE = {
    decimal_mark: re.compile(rf"^{_AMBIGUOUS_NUMBER.pattern.replace('.,', other_mark)}$", re.MULTILINE)
    for decimal_mark, other_mark in (".,", ",.")
}
_PLAIN_BLOCK_COLUMNS = 128
_NOT_A_NUMBER = "is not a number; correct it, or write n/a if it is missing"
# BIDS caps ages at 89+ for privacy, and gives several spellings of sex and handedness.
_AGE_NAME = re.compile(r"(?<![a-zA-Z])(age|AGE)|Age")
_CAPPED_AGE_LINE = re.compile(r"^(?:(89|90) ?\+|[>\N{GREATER-THAN OR EQUAL TO}]=? ?(89|90))$", re.MULTILINE)
_SYNONYMS = {
    "sex|gender": {"female": "f", "male": "m", "other": "o"},
    "hand": {"left": "l", "right": "r", "ambidextrous": "a"},
}


class CellError(ValueError):
    """A cell that cannot be parsed, with its index `row` and the `problem`, which continues a sentence about it."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem


def parse_numbers(name: str, cells: Sequence[str], decimal_mark: str | None = None) -> Array:
    """Convert a column to numbers.

    Parameters
    ----------
    name : str
        The column's name. In a column of ages, 89+ is read as 89.
    cells : sequence of str
        With "" for a missing value.
    decimal_mark : {".", ","}, optional
        The mark of the rest of the file; "." by default. The other is accepted unless it could separate thousands.

    Returns
    -------
    ndarray of shape (cells,)
        With NaN for a missing value.

    Raises
    ------
    CellError
        If a cell is not a finite number, is ambiguous, or is a missing-value code such as -999.
    """
    text = _join_numbers(name, cells)
    invalid = _INVALID_LINE.search(text)
    if invalid:
        raise CellError(text.count("\n", 0, invalid.start()), _NOT_A_NUMBER)
    ambiguous = _AMBIGUOUS_LINE[decimal_mark or "."].search(text)
    if ambiguous:
        raise CellError(
            text.count("\n", 0, ambiguous.start()),
            "could have a decimal mark or a thousands separator; save numbers without the latter",
        )
    values = np.array([cell or "nan" for cell in text.replace(",", ".").split("\n")[: len(cells)]], float)
    if np.isinf(values).any():
        raise CellError(int(np.isinf(values).argmax()), _NOT_A_NUMBER)
    is_code = find_missing_codes(values)
    if is_code.any():
        raise CellError(int(is_code.argmax()), "looks like a code for a missing value; replace it with n/a")
    return values


def parse_plain_columns(cells: Array, decimal_mark: str | None) -> tuple[Array, Array]:
    """Convert, many at a time, the columns in which `parse_numbers` would find only plain numbers.

    Parameters
    ----------
    cells : ndarray of str, of shape (rows, columns)
        With "" for a missing value.
    decimal_mark : {".", ","} or None

    Returns
    -------
    values : ndarray of shape (rows, columns)
    is_plain : ndarray of bool, of shape (columns,)
        False for a column that is left to `parse_numbers`.
    """
    values = np.full(cells.shape, np.nan)
    mark = decimal_mark or "."
    plain_characters = f"0123456789+-eE{mark}\t".encode()
    for start in range(0, cells.shape[1], _PLAIN_BLOCK_COLUMNS):
        block = cells[:, start : start + _PLAIN_BLOCK_COLUMNS]
        text = "\t".join(block.ravel().tolist())
        if not text.encode(errors="replace").translate(None, plain_characters):
            with suppress(ValueError):
                numbers = np.array(text.replace(mark, ".").split("\t"), float)
                values[:, start : start + _PLAIN_BLOCK_COLUMNS] = numbers.reshape(block.shape)
    return values, (np.isfinite(values) & ~is_conventional_code(values)).all(axis=0) & (len(cells) > 0)


def is_numeric_column(name: str, cells: Sequence[str]) -> bool:
    """Return whether most of the non-empty `cells` are numeric. The others are then errors, not categories."""
    return 2 * len(_NUMERIC_LINE.findall(_join_numbers(name, cells))) > len(cells) - cells.count("")


def is_age_name(name: str) -> bool:
    """Return whether the column `name` holds ages, which may be capped."""
    return bool(_AGE_NAME.search(name))


def count_capped_ages(cells: Sequence[str]) -> int:
    """Count the `cells` such as 89+ or >90."""
    return len(_CAPPED_AGE_LINE.findall(_join_lines(cells)))


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the decimal mark of the unambiguous numbers among `cells`, or None if they use neither mark or both."""
    numbers = "".join(cell for cell in cells if _NUMBER.fullmatch(cell) and not _AMBIGUOUS_NUMBER.fullmatch(cell))
    marks = [mark for mark in ".," if mark in numbers]
    return marks[0] if len(marks) == 1 else None


def normalise_label(label: str) -> str:
    """Return a key that is equal for labels that differ in letter case, in white space, or as 1 does from 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFKC", label).casefold().split()))


def get_label_key(name: str, label: str) -> str:
    """Return `normalise_label(label)`, made equal for the synonyms of the column `name`, such as M and male."""
    key = normalise_label(label)
    return _get_synonyms(name).get(key, key)


@lru_cache
def _get_synonyms(name: str) -> dict[str, str]:
    return next((synonyms for pattern, synonyms in _SYNONYMS.items() if re.search(pattern, name, re.IGNORECASE)), {})


def _join_lines(cells: Sequence[str]) -> str:
    text = "\n".join(cells)
    if text.count("\n") >= len(cells):
        return "\n".join([cell.replace("\n", " ") for cell in cells])
    return text


def _join_numbers(name: str, cells: Sequence[str]) -> str:
    """Join `cells` with one on each line, and capped ages as plain numbers."""
    text = _join_lines(cells)
    return _CAPPED_AGE_LINE.sub(r"\1\2", text) if is_age_name(name) else text
