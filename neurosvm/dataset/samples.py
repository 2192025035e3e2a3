"""The rows of a table that are still included, with their identifiers, and the reason for each exclusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.identifiers import (
    ID_COLUMN,
    is_code_name,
    is_identifier_name,
    is_serial_sequence,
    match_identifiers,
)
from neurosvm.dataset.measure_names import is_brain_measure
from neurosvm.dataset.tables import Column, Table
from neurosvm.errors import InputError

_SESSION_COLUMN = "session_id"
_MAX_ID_POSITION = 50
_MIN_DISTINCT_IDS = 5
_MAX_LISTED_COLUMNS = 5


@dataclass(frozen=True, eq=False)
class SampleTable:
    """A table with an identifier for each row.

    Attributes
    ----------
    table : Table
        The included rows.
    ids : list of str
        The identifier of each.
    id_column : str or None
        The column that `ids` came from; None if they are row numbers.
    excluded : tuple of (str, str)
        The identifier of each excluded row, and the reason.
    """

    table: Table
    ids: list[str]
    id_column: str | None
    excluded: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_table(cls, table: Table, target: str | None = None) -> "SampleTable":
        """Find the column of identifiers, and exclude the rows that have none.

        Parameters
        ----------
        table : Table
            As it was read.
        target : str, optional
            A column that must not be used as the identifier column.

        Returns
        -------
        SampleTable
            Identified by row numbers from 1 if there is no such column.
        """
        column = table.find(ID_COLUMN) or _detect_id_column(table, table.find(target) if target else None)
        if column is None:
            return cls(table, [str(row + 1) for row in range(len(table))], None)
        ids = [cell or f"line {column.get_line(row)}" for row, cell in enumerate(column.text)]
        reasons = [None if cell else f"it has no {column.name}" for cell in column.text]
        return cls(table, ids, column.name).exclude(reasons)

    @property
    def rows(self) -> list[int]:
        """The position of each row in the table as it was read."""
        return self.table.cells.index.tolist()

    def take(self, positions: Sequence[int] | Array) -> "SampleTable":
        """Return the samples at `positions` among the included ones."""
        return replace(self, table=self.table.take_rows(positions), ids=[self.ids[position] for position in positions])

    def select_rows(self, rows: Sequence[int]) -> "SampleTable":
        """Return the samples whose `rows` are these, in this order."""
        return self if rows == self.rows else self.take(self.table.cells.index.get_indexer(rows))

    def exclude(self, reasons: Sequence[str | None]) -> "SampleTable":
        """Exclude each row for which `reasons` is not None."""
        if not any(reasons):
            return self
        included = self.take([position for position, reason in enumerate(reasons) if not reason])
        sessions = self.table[_SESSION_COLUMN].text if _SESSION_COLUMN in self.table else [""] * len(self.ids)
        remaining_ids = set(included.ids)
        excluded = [
            (identifier, f"{reason} (only {session})" if session and identifier in remaining_ids else reason)
            for identifier, session, reason in zip(self.ids, sessions, reasons, strict=True)
            if reason
        ]
        return replace(included, excluded=(*self.excluded, *excluded))

    def exclude_incomplete(self, names: Sequence[str]) -> "SampleTable":
        """Exclude each row that lacks a value in any of the columns `names`."""
        required = self.table.select(dict.fromkeys(names))
        is_missing = required.cells.isna().to_numpy(bool)
        reasons: list[str | None] = [None] * len(self.ids)
        for row in np.flatnonzero(is_missing.any(axis=1)).tolist():
            positions = np.flatnonzero(is_missing[row])[:_MAX_LISTED_COLUMNS]
            reasons[row] = f"no value for {', '.join(required.names[position] for position in positions)}"
        return self.exclude(reasons)

    def assign(self, columns: Table) -> "SampleTable":
        """Add `columns`, which are indexed by `rows` and replace any of the same names."""
        return replace(self, table=self.table.assign(columns))

    def assign_numbers(self, columns: Mapping[str, Sequence[float]]) -> "SampleTable":
        """Add `columns` of one value for each row, which replace any of the same names."""
        text = {name: [repr(value) for value in values] for name, values in columns.items()}
        return self.assign(Table.from_columns(self.table.source, text, self.rows))

    def join(self, other: Table) -> "SampleTable":
        """Add the columns of another table, by identifier.

        Parameters
        ----------
        other : Table
            As it was read, with at most one row for each of `ids`, or for each of their sessions if both tables
            have session_id. Its other rows are ignored.

        Returns
        -------
        SampleTable
            Without the rows that have no match.
        """
        if self.id_column is None:
            raise InputError(f"{self.table.source} has no identifiers by which to join {other.source}")
        key_position = find_join_key(other, self.ids)
        key = other.get_column(key_position)
        key_positions = [key_position]
        has_sessions = _SESSION_COLUMN in self.table and _SESSION_COLUMN in other
        if has_sessions and len(set(key.text)) < len(other):
            matches = _match_sessions(key, other[_SESSION_COLUMN], self.ids, self.table[_SESSION_COLUMN])
            key_positions.append(other.get_position(_SESSION_COLUMN))
        else:
            matches = match_rows(key, self.ids)
        columns = other.take_columns(
            [position for position in range(len(other.names)) if position not in key_positions]
        )
        joined = replace(self, table=self.table.concat(columns.align(matches, self.rows)))
        return joined.exclude([f"it has no row in {other.source.name}" if row is None else None for row in matches])


def find_join_key(table: Table, ids: Sequence[str]) -> int:
    """Find the column by which `table` is joined to `ids`.

    Parameters
    ----------
    table : Table
        The table to search.
    ids : sequence of str
        The identifiers, of which the column must hold at least one.

    Returns
    -------
    int
        The position of participant_id, or else of the column that holds the most of `ids`. One that is named like
        identifiers takes precedence.
    """

    def count_matches(cells: Sequence[str]) -> int:
        return sum(map(bool, match_identifiers(ids, cells)))

    if ID_COLUMN in table:
        position = table.get_position(ID_COLUMN)
    else:
        named = [position for position, name in enumerate(table.names) if is_identifier_name(name)]
        counts = {position: count_matches(table.get_column(position).text) for position in named}
        if not any(counts.values()):
            counts = {position: count_matches(cells) for position, (_, cells) in enumerate(table.iter_text())}
        position = max(counts, key=counts.__getitem__)
    if not count_matches(table.get_column(position).text):
        raise InputError(f"{table.source} has no {ID_COLUMN} column with identifiers such as '{ids[0]}'")
    return position


def match_rows(key: Column, ids: Sequence[str]) -> list[int | None]:
    """Return the row of `key` that holds each of `ids`, or None. A duplicate of one raises `InputError`."""
    return _select_unique_rows(key, match_identifiers(ids, key.text))


def _match_sessions(key: Column, key_sessions: Column, ids: Sequence[str], sessions: Column) -> list[int | None]:
    """Do as `match_rows` does, for pairs of an identifier and a session."""
    expected, actual = (
        [cell.casefold().removeprefix("ses-").lstrip("0") for cell in column.text]
        for column in (sessions, key_sessions)
    )
    matches = zip(match_identifiers(ids, key.text), expected, strict=True)
    return _select_unique_rows(key, [[row for row in rows if actual[row] == session] for rows, session in matches])


def _select_unique_rows(key: Column, matches: Sequence[Sequence[int]]) -> list[int | None]:
    for rows in matches:
        if len(rows) > 1:
            raise key.make_error(rows[1], f"is a duplicate of line {key.get_line(rows[0])}")
    return [rows[0] if rows else None for rows in matches]


def list_identifier_columns(table: Table) -> list[Column]:
    """List the columns that are named like identifiers, and have too many values to be flags such as "patient"."""
    positions = [position for position, name in enumerate(table.names[:_MAX_ID_POSITION]) if is_identifier_name(name)]
    min_count = min(_MIN_DISTINCT_IDS, len(table) // 2 + 1)
    return [column for column in map(table.get_column, positions) if len(set(column.text)) >= min_count]


def _detect_id_column(table: Table, target: Column | None) -> Column | None:
    """Return a first column that is named like identifiers or holds them, or else another that is so named."""

    def is_mostly_distinct(column: Column) -> bool:
        return 2 * len(set(column.text)) > len(table)

    first = table.get_column(0)
    is_named = is_identifier_name(first.name) or (is_code_name(first.name) and is_mostly_distinct(first))
    if first is not target and (is_named or (not first.is_numeric() and is_mostly_distinct(first))):
        return first
    for column in list_identifier_columns(table):
        if column is not target:
            return column
    # An unnamed index, or a count from 0 or 1, has no meaning outside this table.
    is_serial = is_serial_sequence(first.text) and not {"0", "1"} & set(first.text) and first.name != "column 1"
    return first if first is not target and is_serial and not is_brain_measure(first.name) else None
