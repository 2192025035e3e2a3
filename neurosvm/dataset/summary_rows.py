"""Find the rows of totals and means that users add to a spreadsheet."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from neurosvm._utils.typing import Array

_LABEL = re.compile(
    r"(?<![\w-])((sub-?)?totals?|sum|means?|average|avg|median|minimum|maximum|std|st ?dev|standard deviation)"
    r"(?![\w-])",
    re.IGNORECASE,
)
# These may also be a participant's name or initials, so they count only beside another summary row.
_AMBIGUOUS_LABEL = re.compile(r"(sd|se|sem|min|max|n|count|range|iqr|var|variance)[.:]?", re.IGNORECASE)
_TRAILING_ROW_COUNT = 8
_MAX_COLUMNS = 50
_MAX_CANDIDATES = 100
_MAX_LOG_PROBABILITY = math.log(1e-6)


def find_summary_rows(rows: Sequence[Sequence[str]]) -> list[int]:
    """Find the rows that are labelled as a summary, or that equal a statistic of rows above them.

    Parameters
    ----------
    rows : sequence of sequence of str
        The cells below the header, with "" for an empty one.

    Returns
    -------
    list of int
        Their indices, in ascending order.
    """
    labels = [next(filter(None, row), "") for row in rows]
    labelled = [index for index, label in enumerate(labels) if _LABEL.search(label)]
    # Such a word may be part of the identifiers, or a level of a categorical first column, such as "average".
    is_identifier_part = 3 * len(labelled) > len(rows)
    is_level = 2 * len(set(labels)) <= len(rows) and len(labelled) > len({labels[index] for index in labelled})
    if is_identifier_part or is_level:
        labelled = []
    is_summary = np.isin(np.arange(len(rows)), labelled)
    width = min(max(map(len, rows)), _MAX_COLUMNS)
    cells = np.array([[*row[:width], *[""] * (width - len(row))] for row in rows], object)
    values = np.array([list(map(_parse_number, row)) for row in cells])
    for index in _list_candidates(labels, values):
        above = np.flatnonzero(~is_summary[:index])
        rows_since_summary = above[above > np.flatnonzero(is_summary[:index]).max(initial=-1)]
        text_columns = np.flatnonzero(np.isnan(values[index]) & (cells[index] != ""))
        same_level = (above[cells[above, column] == cells[index, column]] for column in text_columns)
        is_summary[index] |= any(
            _equals_statistic(cells[index], values[index], values[members], follows_summary=is_summary[index - 1])
            for members in (above, rows_since_summary, *same_level)
            if len(members) >= 3
        )
    ambiguous = [index for index, label in enumerate(labels) if _AMBIGUOUS_LABEL.fullmatch(label)]
    for index in [*ambiguous, *reversed(ambiguous)]:
        is_summary[index] |= is_summary[max(index - 1, 0) : index + 2].any()
    return np.flatnonzero(is_summary).tolist()


def _list_candidates(labels: Sequence[str], values: Array) -> list[int]:
    """List the last rows, those whose label has an unusual form, and those that are large in most columns."""
    forms = [re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", label)) for label in labels]
    form_counts = Counter(forms)
    magnitudes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    typical = np.median(magnitudes, axis=0)
    is_large = 2 * (magnitudes / 2.5 > typical)[:, typical > 0].sum(axis=1) > np.count_nonzero(typical)
    unusual = [index for index, form in enumerate(forms) if is_large[index] or 5 * form_counts[form] <= len(forms)]
    trailing = range(max(len(labels) - _TRAILING_ROW_COUNT, 0), len(labels))
    return sorted({*unusual[:_MAX_CANDIDATES], *trailing})


def _parse_number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _equals_statistic(cells: Array, row: Array, above: Array, *, follows_summary: bool) -> bool:
    """Return whether most of `row` equals one statistic of the columns `above`, too closely for chance."""
    statistics: list[Callable[[Array], Any]] = [np.sum, np.mean]
    if follows_summary:
        statistics += [np.median, np.min, np.max, partial(np.std, ddof=1)]
    log_probabilities: list[list[float]] = [[] for _ in statistics]
    column_count = 0
    for cell, value, column in zip(cells, row, above.T, strict=False):
        column = column[np.abs(column) < 1e100]
        if not abs(value) < 1e100 or len(column) < 3 or not column.std():
            continue
        column_count += 1
        tolerance = max(0.501 * 10.0 ** -len(cell.replace(",", ".").partition(".")[2]), 1e-6 * abs(value))
        # The probability of so small a difference, for a distribution with Cauchy tails.
        z_score = (value - column.mean()) / column.std()
        probability = tolerance / (column.std() * (1 + z_score**2))
        for statistic, matches in zip(statistics, log_probabilities, strict=True):
            if abs(value - statistic(column)) <= tolerance:
                matches.append(math.log(min(probability, 1)))
    return any(2 * len(matches) > column_count and sum(matches) < _MAX_LOG_PROBABILITY for matches in log_probabilities)
