"""Select the feature columns of a table, and reject those that leak the target."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.formula_design import list_formula_columns
from neurosvm.dataset.identifiers import is_code_name, is_identifier_name, is_serial_sequence
from neurosvm.dataset.measure_names import find_tiv_names, is_brain_measure
from neurosvm.dataset.normative import list_default_columns
from neurosvm.dataset.row_filter import list_filter_columns
from neurosvm.dataset.samples import SampleTable, list_identifier_columns
from neurosvm.dataset.tables import Table
from neurosvm.dataset.variables import get_column_name
from neurosvm.errors import InputError
from neurosvm.matrix import to_float32
from neurosvm.settings import Analysis, Prepared
from neurosvm.vbm.design import MAX_CLASS_CODES, Variable

_NON_MEASUREMENT_NAME = re.compile(r"column \d+|Unnamed: \d+|([lr]h)?SurfaceHoles")  # the last is of scan quality
_MAX_FALSE_POSITIVE_RATE = 1e-4  # the probability that any unrelated feature is misidentified as a recoding
_MAX_LISTED_COLUMNS = 20


def select_features(samples: SampleTable, main_table: Table, prepared: Prepared, analysis: Analysis) -> tuple[str, ...]:
    """Resolve `prepared.features`, or else select the measurement columns.

    Parameters
    ----------
    samples : SampleTable
        With any joined columns.
    main_table : Table
        The table without them, from which the default features come.
    prepared : Prepared
        Gives the names and glob patterns.
    analysis : Analysis
        Names the columns with another role, which the default and the patterns skip.

    Returns
    -------
    tuple of str
        Distinct names, as the header spells them.
    """
    table = samples.table
    target = table.get_name(analysis.target) if analysis.target else None
    formula_names = [table.get_name(name) for name in list_formula_columns(analysis) if name in table]
    role_names = [*map(get_column_name, analysis.covariates), analysis.site, analysis.cv_group, prepared.tiv]
    role_names += [column.name for column in list_identifier_columns(table)]
    role_names += list_default_columns(table, analysis)
    role_names += ["session_id"] if analysis.longitudinal else []
    role_names += [analysis.subject, *(name for name in formula_names if name != target)]
    if analysis.where and prepared.features in ((), ("*",)):
        role_names += [name for name in list_filter_columns(analysis.where) if not is_brain_measure(name)]
    reserved = {table.get_name(name) for name in role_names if name and name in table}
    reserved.update(filter(None, [samples.id_column]), find_tiv_names(table.names))
    if prepared.features:
        names = [name for pattern in prepared.features for name in _match_columns(table, pattern, reserved)]
        if target in names:
            raise InputError(f"{table.source}: the target '{target}' is among the features")
        predictors = [name for name in formula_names if name in names]
        if predictors:
            raise InputError(f"{table.source}: '{predictors[0]}' is both in the formula and among the features")
    else:
        reserved.update(filter(None, [target]))
        names = [
            name
            for name, cells in main_table.iter_numeric_text()
            if name not in reserved and _is_measurement(name, cells.tolist())
        ]
        _reject_mixed_columns(main_table, names)
    if not names:
        raise InputError(f"{table.source} has no numeric columns to use as features; give `features` or `images`")
    return tuple(dict.fromkeys(names))


def read_feature_values(features: Table) -> Array:
    """Return every column of `features` as a float32 array of shape (rows, columns)."""
    return to_float32(features.to_numbers(), features.names)


def _match_columns(table: Table, pattern: str, reserved: set[str]) -> list[str]:
    """Return the column called `pattern`, or else those that match it as a glob and are not `reserved`."""
    if pattern in table:
        return [table.get_name(pattern)]
    matches = [name for name in table.names if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
    return [name for name in matches if name not in reserved] or [table.get_name(pattern)]


def _is_measurement(name: str, cells: Sequence[str]) -> bool:
    """Row numbers and identifiers follow the groups in a sorted table, and would be mistaken for an effect."""
    if _NON_MEASUREMENT_NAME.fullmatch(name) or is_identifier_name(name) or is_code_name(name):
        return False
    return not is_serial_sequence(cells) or is_brain_measure(name)


def _reject_mixed_columns(table: Table, names: Sequence[str]) -> None:
    """A clinical score among volumes would leak the diagnosis into the brain features."""
    # CAT12 abbreviates its regions, after an l or an r.
    hemisphere_counts = Counter(name[1:] for name in names if re.match(r"[lr][A-Z\d]", name))
    others = [name for name in names if not (is_brain_measure(name) or hemisphere_counts[name[1:]] == 2)]
    if 0 < len(others) < len(names):
        listed = ", ".join(f"'{name}'" for name in others[:_MAX_LISTED_COLUMNS])
        if len(others) > _MAX_LISTED_COLUMNS:
            listed += " and more"
        raise InputError(
            f"{table.source} has numeric columns that are not recognised brain measures ({listed}) beside "
            f"{len(names) - len(others)} that are; choose with `features`, adjust for them with `covariates`, "
            "or move them to a table of `participants`"
        )


def reject_target_recodings(features: Table, target: Variable, values: Array) -> None:
    """Raise `InputError` for a feature that is the target in other codes, units or precision.

    Parameters
    ----------
    features : Table
        The feature columns.
    target : Variable
        In the same row order.
    values : ndarray of shape (rows, features)
        From `read_feature_values`.
    """
    order = np.argsort(target.values, kind="stable")
    sorted_values = values[order]
    starts = np.flatnonzero(np.r_[True, np.diff(target.values[order]) != 0])
    minima = np.minimum.reduceat(sorted_values, starts)
    maxima = np.maximum.reduceat(sorted_values, starts)
    varies = maxima.max(axis=0) > minima.min(axis=0)
    if target.levels:
        # One value for each group, or a few codes of which none occurs in two groups.
        is_function = (minima == maxima).all(axis=0)
        has_few_values = (np.diff(np.sort(values, axis=0), axis=0) != 0).sum(axis=0) < MAX_CLASS_CODES
        is_candidate = varies & (is_function | has_few_values)
    else:
        is_monotonic = (minima[1:] >= maxima[:-1]).all(axis=0) | (maxima[1:] <= minima[:-1]).all(axis=0)
        is_candidate = varies & is_monotonic
    for index in np.flatnonzero(is_candidate).tolist():
        if _is_recoding(values[:, index], target, values.shape[1]):
            column = features.get_column(index)
            raise InputError(f"{column.source}: the target '{target.name}' is among the features, as '{column.name}'")


def _is_recoding(feature: Array, target: Variable, feature_count: int) -> bool:
    """Test a `feature` that is monotonic in a numeric target, or that has few values."""
    feature_counts = np.unique(feature, return_counts=True)[1]
    target_counts = np.unique(target.values, return_counts=True)[1]
    if target.levels:
        pair_count = len(np.unique(np.c_[feature, target.values], axis=0))
        if pair_count == len(target_counts):
            return True
        if pair_count > len(feature_counts) or 4 * len(feature_counts) > len(feature):
            return False
    elif abs(np.corrcoef(feature, target.values)[0, 1]) > 1 - 1e-9:
        return True
    log_arrangements = min(
        math.lgamma(len(feature) + 1) - sum(math.lgamma(count + 1) for count in counts)
        for counts in (feature_counts, target_counts)
    )
    return log_arrangements > math.log(2 * feature_count / _MAX_FALSE_POSITIVE_RATE)
