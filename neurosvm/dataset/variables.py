"""Convert table columns to the variables of a design: the target, the covariates and TIV."""

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.cell_text import CellError, normalise_label, parse_numbers
from neurosvm.dataset.missing_codes import find_missing_codes
from neurosvm.dataset.tables import Column, Table
from neurosvm.errors import InputError
from neurosvm.settings import Analysis
from neurosvm.vbm.design import MAX_CLASS_CODES, Variable
from neurosvm.vbm.terms import Term

_SQUARE_SUFFIX = "^2"
_CONTROL_LABEL = re.compile(r"0|hc|cn|nc|td|con|ctl|no|false|healthy|normal|(.*[\s_-])?(controls?|ctrl)")
_BASELINE_LABEL = re.compile(
    r"(ses-)?((pre|before|baseline)([\W_].*|op\w*|test|treat\w*)?|bl|sc|screening|placebo|sham)"
)
# In a column of such a name, true marks the controls.
_CONTROL_FLAG = re.compile(r"(is)?(a)?(healthy|normal|unaffected|(healthy|normal)?(control|ctrl|hc|cn))s?(group|flag)?")
_TRUE_LABEL = re.compile(r"1|true|t|yes|y")
_DAYS_PER_UNIT = {"h": 1 / 24, "d": 1, "w": 7, "m": 30.4, "y": 365}
_TIME_UNIT = r"(h(?:ours?|rs?)?|d(?:ays?)?|w(?:eeks?|ks?)?|m(?:onths?|os?)?|y(?:ears?|rs?)?)"
_DURATION_LABEL = re.compile(rf"(?:ses-)?(?:(\d+\.?\d*)[ _-]?{_TIME_UNIT}|{_TIME_UNIT}[ _-]?(\d+\.?\d*))")
_CATEGORICAL_NAMES = ("sex", "gender", "site")


def get_column_name(term: str) -> str:
    """Return the column of the covariate `term`: "age" for "age" and for "age^2"."""
    return term.removesuffix(_SQUARE_SUFFIX)


def read_covariate(table: Table, term: str, categorical: Collection[str] = ()) -> Variable:
    """Read one covariate.

    Parameters
    ----------
    table : Table
        The included rows.
    term : str
        A column's name, followed by "^2" for its square.
    categorical : collection of str
        The columns whose numbers are labels, as the header spells them.

    Returns
    -------
    Variable
        Numeric or categorical.
    """
    column = table[get_column_name(term)]
    if term.endswith(_SQUARE_SUFFIX):
        return Variable(column.name + _SQUARE_SUFFIX, column.to_numbers() ** 2)
    if column.is_numeric() and column.name not in categorical:
        return Variable(column.name, column.to_numbers())
    return column.to_categorical()


def read_factor_variable(column: Column, is_categorical: bool) -> Variable:
    """Read a column of a formula.

    Parameters
    ----------
    column : Column
        Without missing values.
    is_categorical : bool
        Whether numbers are labels.

    Returns
    -------
    Variable
        A level that denotes controls or a baseline comes first; the others are sorted, with numbers by value
        and durations by length.
    """
    if column.is_numeric() and not is_categorical:
        return Variable(column.name, column.to_numbers())
    labels = column.to_categorical()

    def get_sort_key(level: str) -> tuple[bool, float, str]:
        label = normalise_label(level)
        is_reference = _BASELINE_LABEL.fullmatch(label) or _CONTROL_LABEL.fullmatch(label)
        padded = re.sub(r"(?<![.\d])\d+", lambda match: match[0].zfill(20), label)
        return not is_reference, _parse_days(label), padded

    levels = sorted(labels.levels, key=get_sort_key)
    if len(levels) == 2 and _CONTROL_FLAG.fullmatch(re.sub(r"[\W_]+", "", column.name.casefold())):
        levels = _sort_control_first(column, labels.levels)
    return Variable(column.name, np.array(list(map(levels.index, labels.levels)))[labels.values], tuple(levels))


def read_tiv(column: Column) -> Array:
    """Return the (rows,) volumes of `column`. One that is not positive raises `InputError`."""
    values = column.to_numbers()
    if (values <= 0).any():
        raise column.make_error(int(np.argmax(values <= 0)), "is not a positive volume")
    return values


def read_background_variable(column: Column) -> Variable:
    """Read a `column` that is only described, so that an invalid cell counts as missing and raises no error."""
    if column.name.casefold() in _CATEGORICAL_NAMES or not column.is_numeric():
        return column.to_categorical()
    values = np.full(len(column.text), np.nan)
    for row, cell in enumerate(column.text):
        with suppress(CellError):
            (values[row],) = parse_numbers(column.name, [cell], column.origin.decimal_mark)
    return Variable(column.name, np.where(find_missing_codes(values), np.nan, values))


def read_target(column: Column, analysis: Analysis) -> Variable:
    """Read the target as a quantity or as groups.

    Parameters
    ----------
    column : Column
        Without missing values.
    analysis : Analysis
        Its `groups`, `categorical` and `machine` decide the kind and the order of the levels.

    Returns
    -------
    Variable
        Of two groups, level 0 is CONTROL and level 1 is CASE.
    """
    labels = column.to_categorical()
    level_count = len(labels.levels)
    is_categorical = normalise_label(column.name) in map(normalise_label, analysis.categorical)
    is_numeric = column.is_numeric() and not is_categorical
    max_level_count = 1 if (analysis.machine or "").endswith("svr") else MAX_CLASS_CODES
    if is_numeric and not analysis.groups and level_count > max_level_count:
        return Variable(column.name, column.to_numbers())
    if analysis.groups:
        spellings = {column.get_key(level): level for level in labels.levels}
        levels = [spellings.get(column.get_key(group), group) for group in reversed(analysis.groups)]
    elif level_count == 2:
        levels = _sort_control_first(column, labels.levels)
    elif level_count == 1:
        raise InputError(f"{column.source}: every included row has '{labels.levels[0]}' in '{column.name}'")
    elif analysis.machine:
        levels = list(reversed(labels.levels))
    else:
        message = (
            f"{column.source}: '{column.name}' has more than two groups ({labels.describe().partition(': ')[2]}); "
            "list those to compare with `groups`, CASE first"
        )
        if is_numeric:
            message += "; or, if they are quantities and not codes, give `machine` epsilon-svr"
        raise InputError(message)
    codes = np.array([levels.index(level) for level in labels.levels])
    return Variable(column.name, codes[labels.values], tuple(levels))


def encode_term(term: Term, table: Table) -> Array:
    """Encode a trained model's covariate for new rows.

    Parameters
    ----------
    term : Term
        The covariate. A level that it lacks raises `InputError`, unless it is the site.
    table : Table
        The new rows.

    Returns
    -------
    ndarray of shape (rows, columns)
        The numbers, or an indicator for each level.
    """
    column = table[get_column_name(term.name)]
    if not term.levels:
        return column.to_numbers()[:, None] ** (2 if term.name.endswith(_SQUARE_SUFFIX) else 1)
    codes = encode_labels(column, term.levels)
    if not term.is_site and (codes < 0).any():
        raise column.make_error(int((codes < 0).argmax()), f"was not seen in training ({', '.join(term.levels)})")
    return (codes[:, None] == np.arange(len(term.levels))).astype(float)


def encode_labels(column: Column, levels: tuple[str, ...]) -> Array:
    """Return the index in `levels` of each cell of `column`, or -1. A level's own spelling precedes a synonym."""
    exact = {normalise_label(level): code for code, level in enumerate(levels)}
    synonyms = {column.get_key(level): code for code, level in enumerate(levels)}
    codes = [exact.get(normalise_label(cell), synonyms.get(column.get_key(cell), -1)) for cell in column.text]
    return np.array(codes, int)


def _parse_days(label: str) -> float:
    """Return the length in days of a `label` such as "6mo" or "ses-year1"; infinity for any other."""
    match = _DURATION_LABEL.fullmatch(label)
    if not match:
        return np.inf
    return float(match[1] or match[4]) * _DAYS_PER_UNIT[(match[2] or match[3])[0]]


def _sort_control_first(column: Column, levels: tuple[str, ...]) -> list[str]:
    """Sort two levels: first one that denotes controls, or else the lower number, or else as they are."""
    keys = [column.get_key(level) for level in levels]
    are_integers = all(key.isdigit() for key in keys)
    has_flag_name = _CONTROL_FLAG.fullmatch(re.sub(r"[\W_]+", "", column.name.casefold()))
    is_flag = has_flag_name and any(map(_TRUE_LABEL.fullmatch, keys)) and "2" not in keys
    control_label = _TRUE_LABEL if is_flag else _CONTROL_LABEL

    def get_sort_key(level: str) -> tuple[bool, int]:
        label = normalise_label(level)
        return not control_label.fullmatch(label), int(label) if are_integers else 0

    return sorted(levels, key=get_sort_key)
