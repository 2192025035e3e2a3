"""A DataFrame of text cells that records the file and line of each, so that an error can name them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from neurosvm._utils.typing import Array
from neurosvm.dataset.cell_text import (
    CellError,
    count_capped_ages,
    get_label_key,
    is_age_name,
    is_numeric_column,
    normalise_label,
    parse_numbers,
    parse_plain_columns,
)
from neurosvm.dataset.suggestions import format_suggestions
from neurosvm.errors import InputError
from neurosvm.vbm.design import Variable


@dataclass(frozen=True, eq=False)
class Origin:
    """Where the cells of some columns were read. Rows are keyed by their index label, which row selection keeps.

    Attributes
    ----------
    source : Path
        The file.
    lines : dict of int to int
        The line of each row that was read from a file.
    decimal_mark : str or None
        The file's decimal mark, if it shows one.
    paths : dict of int to Path
        The file of each row that is not from `source`.
    """

    source: Path
    lines: dict[int, int] = field(default_factory=dict)
    decimal_mark: str | None = None
    paths: dict[int, Path] = field(default_factory=dict)

    def relabel(self, labels: Mapping[int, int]) -> "Origin":
        """Return a copy for other index labels; `labels` maps each new one to the old one."""
        return replace(
            self,
            lines={new: self.lines[old] for new, old in labels.items() if old in self.lines},
            paths={new: self.paths[old] for new, old in labels.items() if old in self.paths},
        )


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a `Table`. A `row` is a position from 0, not an index label.

    Attributes
    ----------
    name : str
        As the header spells it.
    cells : pandas.Series
        Text, or NA for a missing value.
    origin : Origin
        Where the cells were read.
    """

    name: str
    cells: pd.Series
    origin: Origin

    @property
    def source(self) -> Path:
        """The file of the column."""
        return self.origin.source

    @cached_property
    def text(self) -> list[str]:
        """The cells, with "" for a missing value."""
        return self.cells.to_numpy(object, na_value="").tolist()

    def to_list(self) -> list[str | None]:
        """Return the cells, with None for a missing value."""
        return [cell or None for cell in self.text]

    def get_line(self, row: int) -> int | None:
        """Return the line number of `row`, or None if it was not read from a file."""
        return self.origin.lines.get(self.cells.index[row])

    def make_error(self, row: int, problem: str) -> InputError:
        """Return an error that names the file, line, cell and column of `row`, followed by `problem`."""
        path = self.origin.paths.get(self.cells.index[row], self.source)
        line = self.get_line(row)
        location = f"{path}, line {line}" if line else str(path)
        return InputError(f"{location}: '{self.text[row]}' in column '{self.name}' {problem}")

    def is_numeric(self) -> bool:
        """Return whether most values are numeric."""
        return is_numeric_column(self.name, self.text)

    def to_numbers(self) -> Array:
        """Return the (rows,) values, with NaN for a missing one. An invalid cell raises `InputError`."""
        try:
            return parse_numbers(self.name, self.text, self.origin.decimal_mark)
        except CellError as error:
            raise self.make_error(error.row, error.problem) from None

    def get_key(self, label: str) -> str:
        """Return a key that is equal for the spellings of `label` in this column."""
        return get_label_key(self.name, label)

    def to_categorical(self) -> Variable:
        """Encode the cells as levels, each under its most frequent spelling.

        Returns
        -------
        Variable
            With -1 for a missing value. The order of the levels does not depend on letter case.
        """
        codes, uniques = pd.factorize(self.cells.to_numpy())
        spellings = uniques.tolist()
        counts = np.bincount(codes[codes >= 0]).tolist()
        keys = [self.get_key(spelling) for spelling in spellings]
        preferred: dict[str, str] = {}
        for index in sorted(range(len(keys)), key=lambda index: (-counts[index], spellings[index])):
            preferred.setdefault(keys[index], spellings[index])
        levels = sorted(preferred.values(), key=normalise_label)
        level_codes = {level: code for code, level in enumerate(levels)}
        recoded = np.array([*(level_codes[preferred[key]] for key in keys), -1])
        return Variable(self.name, recoded[codes], tuple(levels))

    def to_labels(self) -> list[str | None]:
        """Return each cell's level of `to_categorical`, with None for a missing value."""
        variable = self.to_categorical()
        return [variable.levels[code] if code >= 0 else None for code in variable.values.tolist()]


@dataclass(frozen=True, eq=False)
class Table:
    """Cells that stay text until they are requested as numbers or labels, so that identifiers keep their zeros.

    Names are matched regardless of letter case, unless two columns differ in nothing else. A `Column` costs a pandas
    call, so work on every column of a wide table uses `names`, `select`, `iter_text` and `to_numbers`.

    Attributes
    ----------
    source : Path
        The file, or the first of several.
    cells : pandas.DataFrame
        Of dtype object, which pandas holds as one block: text, or NA for a missing value. Names may repeat. The index
        labels are the rows' positions before any selection.
    origins : list of Origin
        One for each column.
    notes : tuple of str
        On how the files were read.
    """

    source: Path
    cells: pd.DataFrame
    origins: list[Origin]
    notes: tuple[str, ...] = ()

    @classmethod
    def from_columns(
        cls, source: Path, columns: Mapping[str, Sequence[str | None]], index: Sequence[int] | None = None
    ) -> "Table":
        """Build a table of computed `columns`, with the `index` labels. Its errors name `source`."""
        return cls(source, pd.DataFrame(columns, index=index, dtype=object), [Origin(source)] * len(columns))

    def __len__(self) -> int:
        return len(self.cells)

    def __contains__(self, name: str) -> bool:
        return self._find_position(name) is not None

    def __getitem__(self, name: str) -> Column:
        return self.get_column(self.get_position(name))

    @cached_property
    def names(self) -> list[str]:
        """The name of each column."""
        return self.cells.columns.tolist()

    def get_position(self, name: str) -> int:
        """Return the position of the column `name`. An absent or ambiguous name raises `InputError`."""
        position = self._find_position(name)
        if position is None:
            sources = self._format_sources(range(len(self.names)))
            raise InputError(f"{sources}: there is no column '{name}'; {format_suggestions(name, self.names)}")
        return position

    def get_name(self, name: str) -> str:
        """Return the header's spelling of `name`."""
        return self.names[self.get_position(name)]

    def get_column(self, position: int) -> Column:
        """Return the column at `position`, as the same object on every call."""
        if position not in self._column_cache:
            cells = self.cells.iloc[:, position]
            self._column_cache[position] = Column(self.names[position], cells, self.origins[position])
        return self._column_cache[position]

    def find(self, name: str) -> Column | None:
        """Return the column `name`, or None if there is none."""
        position = self._find_position(name)
        return None if position is None else self.get_column(position)

    def select(self, names: Iterable[str]) -> "Table":
        """Return the table of the columns `names`, in that order."""
        return self.take_columns([self.get_position(name) for name in names])

    def take_columns(self, positions: Sequence[int]) -> "Table":
        """Return the table of the columns at `positions`."""
        origins = [self.origins[position] for position in positions]
        return replace(self, cells=self.cells.take(positions, axis=1), origins=origins)

    def take_rows(self, positions: Sequence[int] | Array) -> "Table":
        """Return the table of the rows at `positions`, which keep their index labels."""
        return replace(self, cells=self.cells.take(positions))

    def align(self, labels: Sequence[int | None], index: Sequence[int]) -> "Table":
        """Rearrange the rows to match those of another table.

        Parameters
        ----------
        labels : sequence of int or None
            For each row of the other table, the index label of its match here. None gives a row of missing values.
        index : sequence of int
            The index labels of the other table.

        Returns
        -------
        Table
            With `index` as its index.
        """
        old_labels = [-1 if label is None else label for label in labels]
        mapping = dict(zip(index, old_labels, strict=True))
        relabelled = {origin: origin.relabel(mapping) for origin in set(self.origins)}
        cells = self.cells.reindex(old_labels).set_axis(index)
        return replace(self, cells=cells, origins=[relabelled[origin] for origin in self.origins])

    def concat(self, other: "Table") -> "Table":
        """Append the columns and the notes of `other`, which has the same index."""
        cells = pd.concat([self.cells, other.cells], axis=1)
        return Table(self.source, cells, self.origins + other.origins, self.notes + other.notes)

    def assign(self, other: "Table") -> "Table":
        """Append the columns of `other`, which has the same index, and drop those here that have their names."""
        replaced = {name.casefold() for name in other.names}
        kept = [position for position, name in enumerate(self.names) if name.casefold() not in replaced]
        return self.take_columns(kept).concat(replace(other, notes=()))

    def iter_text(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the name and the cells of each column, with "" for a missing value."""
        for name, cells in zip(self.names, self.cells.to_numpy(object, na_value="").T, strict=True):
            yield name, cells.tolist()

    def to_numbers(self) -> Array:
        """Return the (rows, columns) values, with NaN for a missing one. An invalid cell raises `InputError`."""
        cells = self.cells.to_numpy(object, na_value="")
        values, is_plain = self._parse_plain_columns(cells)
        for position in np.flatnonzero(~is_plain).tolist():
            try:
                decimal_mark = self.origins[position].decimal_mark
                values[:, position] = parse_numbers(self.names[position], cells[:, position].tolist(), decimal_mark)
            except CellError as error:
                raise self.get_column(position).make_error(error.row, error.problem) from None
        return values

    def iter_numeric_text(self) -> Iterator[tuple[str, Array]]:
        """Yield the name and the cells of each column in which most values are numeric."""
        cells = self.cells.to_numpy(object, na_value="")
        for name, column, is_plain in zip(self.names, cells.T, self._parse_plain_columns(cells)[1], strict=True):
            if is_plain or is_numeric_column(name, column.tolist()):
                yield name, column

    def _parse_plain_columns(self, cells: Array) -> tuple[Array, Array]:
        marks = [origin.decimal_mark or "." for origin in self.origins]
        mark = max(".,", key=marks.count)
        values, is_plain = parse_plain_columns(cells, mark)
        return values, is_plain & (np.array(marks, str) == mark)

    def list_notes(self) -> tuple[str, ...]:
        """Return `notes`, and one for each numeric column that has capped ages."""
        notes = list(self.notes)
        ages = self.take_columns([position for position, name in enumerate(self.names) if is_age_name(name)])
        for name, cells in ages.iter_text():
            capped_count = count_capped_ages(cells)
            if capped_count and is_numeric_column(name, cells):
                notes.append(f"{capped_count} value(s) of {name} are capped, and were read as the cap (89+ as 89).")
        return tuple(notes)

    def list_sources(self) -> tuple[str, ...]:
        """Return the path of every file that a cell is from."""
        paths = {path for origin in set(self.origins) for path in (origin.source, *origin.paths.values())}
        return tuple(map(str, {self.source, *paths}))

    def compute_digest(self) -> str:
        """Return the SHA-256 of the names and the cells."""
        return hashlib.sha256(repr(list(self.iter_text())).encode()).hexdigest()

    @cached_property
    def _column_cache(self) -> dict[int, Column]:
        return {}

    @cached_property
    def _positions_by_key(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(normalise_name(name), []).append(position)
        return positions

    def _find_position(self, name: str) -> int | None:
        positions = self._positions_by_key.get(normalise_name(name))
        if not positions:
            return None
        if len(positions) > 1:
            positions = [position for position in positions if self.names[position] == name] or positions
            if len({tuple(self.get_column(position).text) for position in positions}) > 1:
                sources = self._format_sources(positions)
                raise InputError(f"{sources}: more than one column is called '{name}', and they differ")
        return positions[0]

    def _format_sources(self, positions: Iterable[int]) -> str:
        return " and ".join(dict.fromkeys(str(self.origins[position].source) for position in positions))


def normalise_name(name: str) -> str:
    """Return a key that is equal for column names that differ in letter case, or as a space does from "_"."""
    return "_".join(name.casefold().split())
