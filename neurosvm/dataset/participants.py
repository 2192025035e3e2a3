"""Join participants.tsv and the sessions.tsv files of a BIDS directory to its sessions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from neurosvm.dataset.bids import Session, add_entity_prefix
from neurosvm.dataset.identifiers import ID_COLUMN, match_identifiers
from neurosvm.dataset.samples import SampleTable, find_join_key, match_rows
from neurosvm.dataset.table_reader import read_table
from neurosvm.dataset.tables import Origin, Table
from neurosvm.errors import InputError


@dataclass(frozen=True)
class _SessionCell:
    """A cell of sessions.tsv. `row` is the index label of the sample that it describes."""

    row: int
    name: str
    text: str
    line: int
    origin: Origin


def read_participants(
    bids_dir: Path,
    table_path: Path,
    sessions: Sequence[Session],
    labels: Sequence[str] = (),
    *,
    is_repeated: bool = False,
) -> SampleTable:
    """Build one row for each session whose participant has a row in the table.

    Parameters
    ----------
    bids_dir : Path
        Holds the sessions.tsv files, whose values take precedence.
    table_path : Path
        The table of participants.
    sessions : sequence of Session
        Those that have a scan.
    labels : sequence of str
        The participants that were requested, if not all. The table's other rows are then not listed as excluded.
    is_repeated : bool
        Whether a participant may have several sessions. `session_id` is then a column.

    Returns
    -------
    SampleTable
        Whose `rows` index `sessions`.
    """
    by_subject: dict[str, Session] = {}
    for session in sessions:
        first = by_subject.setdefault(session.subject, session)
        if first is not session and not is_repeated:
            raise InputError(
                f"{session.subject} has several sessions ({first.session}, {session.session}) and can count only "
                "once; choose with `session_label`, or analyse them all with `longitudinal` or with "
                "`subject` participant_id"
            )
    subjects = [session.subject for session in sessions]
    table = read_table(table_path)
    key = table.get_column(find_join_key(table, subjects))
    matches = match_rows(key, subjects)
    matched = set(matches)
    unscanned = [add_entity_prefix(cell, "sub") for row, cell in enumerate(key.text) if cell and row not in matched]
    excluded = () if labels else tuple((subject, "no T1w scan") for subject in dict.fromkeys(unscanned))
    samples = SampleTable(table.align(matches, range(len(subjects))), subjects, key.name, excluded)
    if is_repeated and any(session.session for session in sessions):
        columns = {"session_id": [session.session for session in sessions]}
        samples = samples.assign(Table.from_columns(bids_dir, columns, samples.rows))
    samples = samples.exclude([f"no row in {table_path.name}" if row is None else None for row in matches])
    return _join_session_tables(samples, bids_dir, sessions)


def read_sessions(bids_dir: Path, table_path: Path | None, sessions: Sequence[Session]) -> SampleTable:
    """Build one row for each session, with the columns of whichever tables exist.

    Parameters
    ----------
    bids_dir : Path
        Holds the sessions.tsv files, whose values take precedence.
    table_path : Path or None
        The table of participants; by default participants.tsv, if `bids_dir` has one.
    sessions : sequence of Session
        Any number for each participant.

    Returns
    -------
    SampleTable
        Whose `rows` index `sessions`. None is excluded.
    """
    ids = [session.subject for session in sessions]
    columns: dict[str, Sequence[str | None]] = {ID_COLUMN: ids}
    if any(session.session for session in sessions):
        columns["session_id"] = [session.session for session in sessions]
    samples = SampleTable(Table.from_columns(bids_dir, columns), ids, ID_COLUMN)
    default_path = bids_dir / "participants.tsv"
    if table_path or default_path.exists():
        table = read_table(table_path or default_path)
        key = table.find(ID_COLUMN) or table.get_column(find_join_key(table, ids))
        samples = samples.assign(table.align(match_rows(key, ids), samples.rows))
    return _join_session_tables(samples, bids_dir, sessions)


def _join_session_tables(samples: SampleTable, bids_dir: Path, sessions: Sequence[Session]) -> SampleTable:
    """Add the columns of sessions.tsv. A session's value replaces its participant's."""
    cells_by_name: dict[str, list[_SessionCell]] = defaultdict(list)
    for row in samples.rows:
        for cell in _read_session_cells(bids_dir, sessions[row], row):
            cells_by_name[cell.name.casefold()].append(cell)
    default_source = bids_dir / "sub-*" / "sub-*_sessions.tsv"
    merged = samples
    for cells in cells_by_name.values():
        merged = merged.assign(_merge_cells(samples.table, cells, default_source))
    return merged


def _read_session_cells(bids_dir: Path, session: Session, row: int) -> list[_SessionCell]:
    path = bids_dir / session.subject / f"{session.subject}_sessions.tsv"
    if session.session is None or not path.is_file():
        return []
    table = read_table(path)
    (matches,) = match_identifiers([session.session], table["session_id"].text, "ses")
    if len(matches) > 1:
        raise InputError(f"{path} has more than one row for {session.session}")
    if not matches:
        return []
    origin = table.origins[0]
    return [
        _SessionCell(row, name, text[matches[0]], origin.lines[matches[0]], origin) for name, text in table.iter_text()
    ]


def _merge_cells(table: Table, cells: list[_SessionCell], default_source: Path) -> Table:
    """Return one column: that of `table` with the name of `cells`, or an empty one, updated with their values."""
    base = table.find(cells[0].name)
    if base:
        name = base.name
        origin = base.origin
        values = base.cells.copy()
    else:
        name = cells[0].name
        origin = Origin(default_source, decimal_mark=cells[0].origin.decimal_mark)
        values = pd.Series(None, index=table.cells.index, dtype=object)
    updates = {cell.row: cell for cell in cells if cell.text}
    values.loc[list(updates)] = [cell.text for cell in updates.values()]
    origin = replace(
        origin,
        lines=origin.lines | {row: cell.line for row, cell in updates.items()},
        paths={row: cell.origin.source for row, cell in updates.items()},
    )
    return Table(table.source, values.to_frame(name), [origin])
