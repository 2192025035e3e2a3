"""Recognise columns of identifiers, and match identifiers that are spelt differently."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

ID_COLUMN = "participant_id"
_SUBJECT_WORD = r"(sub|subj|subject|participant|patient|person)"
_ID_NAME = re.compile(
    rf"{_SUBJECT_WORD}([ _.-]?(id|no|nr|num|number|code|key))?|[erp]?id|(file|scan)_id"
    r"|measure:\w+|[lr]h\.[\w.]+\.(thickness|thicknessstd|area|volume|meancurv|gauscurv|foldind|curvind)",  # FreeSurfer
    re.IGNORECASE,
)
_CODE_NAME = re.compile(
    r".*([ _.-](?i:id)|[a-z]I[dD])|(?i:ptid|uid|mrn|(case|record|study|scan)(id|[ _.]?(no|number)))"
)
_MIN_SERIAL_LENGTH = 10
_MAX_INT64_DIGITS = 18


def normalise_identifier(identifier: str, entity: str = "sub") -> str:
    """Return `identifier` in lower case, without the prefix of the BIDS `entity`."""
    return identifier.casefold().removeprefix(f"{entity}-")


def strip_padding(key: str) -> str:
    """Return a numeric `key` as a spreadsheet saves it: 0050770 and 50770.0 both become 50770."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", key)


def match_identifiers(queries: Sequence[str], cells: Sequence[str | None], entity: str = "sub") -> list[list[int]]:
    """Match identifiers regardless of letter case and of their BIDS prefix.

    Leading zeros are ignored only where no two spellings, among either the queries or the cells, then coincide.

    Parameters
    ----------
    queries : sequence of str
        The identifiers to find.
    cells : sequence of str or None
        The identifiers to search. An empty one matches nothing.
    entity : str
        The BIDS entity whose prefix is optional.

    Returns
    -------
    list of list of int
        For each query, the indices of the `cells` that match it.
    """
    indices: dict[str, list[int]] = defaultdict(list)
    for index, cell in enumerate(cells):
        if cell:
            indices[normalise_identifier(cell, entity)].append(index)
    keys = [normalise_identifier(query, entity) for query in queries]
    query_spellings = _group_spellings(keys)
    cell_spellings = _group_spellings(list(indices))
    matches = []
    for key in keys:
        candidates = cell_spellings[strip_padding(key)]
        is_unambiguous = len(candidates) == len(query_spellings[strip_padding(key)]) == 1
        matches.append(indices.get(min(candidates) if is_unambiguous else key, []))
    return matches


def _group_spellings(keys: Sequence[str]) -> dict[str, set[str]]:
    spellings = defaultdict(set)
    for key in keys:
        spellings[strip_padding(key)].add(key)
    return spellings


def is_identifier_name(name: str) -> bool:
    """Return whether `name` is a usual name for a column of subject identifiers."""
    return bool(_ID_NAME.fullmatch(name))


def is_code_name(name: str) -> bool:
    """Return whether `name` is like record_id or site_id: no measurement, whether or not it identifies a row."""
    return bool(_CODE_NAME.fullmatch(name))


def is_serial_sequence(cells: Sequence[str]) -> bool:
    """Return whether `cells` are distinct integers that are mostly consecutive or sorted, as no measurement is."""
    if not all(cell.isdecimal() and len(cell) <= _MAX_INT64_DIGITS for cell in cells):
        return False
    numbers = np.array(cells, np.int64)
    increments = np.diff(np.sort(numbers))
    if len(numbers) < _MIN_SERIAL_LENGTH or not increments.all():
        return len(increments) > 1 and bool((increments == 1).all())
    return bool(np.mean(increments == 1) > 0.8 or (np.diff(numbers) > 0).all())
