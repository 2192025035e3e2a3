"""Find numbers that encode a missing value, such as -999."""

import numpy as np

from neurosvm._utils.typing import Array

_POSITIVE_CODES = [digit * (10**length - 1) // 9 for digit in (7, 8, 9) for length in range(2, 10)] + [999.9, 999.99]
_CODES = np.sort([*_POSITIVE_CODES, *np.negative([*_POSITIVE_CODES, 1000, 9, 8, 7, 4, 1])])
_MIN_VALUE_COUNT = 5
_MIN_POSITIVE_VALUE = 10  # a column that never falls below this has no true -1 or -9


def is_conventional_code(values: Array) -> Array:
    """Return whether each of `values` is a number that is used as a code."""
    return _CODES.take(_CODES.searchsorted(values), mode="clip") == values


def find_missing_codes(values: Array) -> Array:
    """Find conventional missing-value codes that the range of the other values cannot account for.

    Parameters
    ----------
    values : ndarray of shape (rows,)
        One column, with NaN for a missing value.

    Returns
    -------
    ndarray of bool, of shape (rows,)
        True for each code.
    """
    is_code = is_conventional_code(values)
    if not is_code.any():
        return is_code
    others = values[~is_code & ~np.isnan(values)]
    if len(others) < _MIN_VALUE_COUNT:
        return np.zeros_like(is_code)
    low = others.min()
    high = others.max()
    # Few distinct values, as of a rating or a 1 and -1 coding, do not determine the range.
    margin = 1.5 * (high - low) if len(np.unique(others)) >= _MIN_VALUE_COUNT else 10 * max(high - low, 1)
    is_outlier = (values < low - margin) | (values > high + margin)
    is_impossible = (values < 0) & (((values <= -77) & (low >= 0)) | (low >= _MIN_POSITIVE_VALUE))
    return is_code & (is_outlier | is_impossible)
