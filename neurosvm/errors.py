"""Errors that are shown without a traceback. A message names a parameter in backticks, such as `cv_group`."""

from collections.abc import Mapping
from typing import Any


class InputError(ValueError):
    """An invalid option, table or directory."""


class ScanError(InputError):
    """One scan that cannot produce a valid map; other scans are unaffected."""


class FitError(InputError):
    """An estimator that has no solution on its training samples, or did not converge."""


class IncompleteError(RuntimeError):
    """Work that was lost to a system or scheduler failure. A rerun does the remaining work."""


def require_option(condition: bool, option: str, allowed: str) -> None:
    """Raise `InputError` for an invalid option.

    Parameters
    ----------
    condition : bool
        Whether the option is valid.
    option : str
        The name of the parameter.
    allowed : str
        Completes the message "`option` must be ...".
    """
    if not condition:
        raise InputError(f"`{option.replace('-', '_')}` must be {allowed}")


def reject_unused_options(options: Mapping[str, object], scope: str) -> None:
    """Raise `InputError` for options that were given and would be ignored.

    Parameters
    ----------
    options : mapping
        For each parameter name, a value that is true if the option must be rejected.
    scope : str
        The case in which the options apply; completes the message "it is for ...".
    """
    names = [f"`{name}`" for name, is_given in options.items() if is_given]
    if names:
        subject = "they are" if len(names) > 1 else "it is"
        raise InputError(f"{', '.join(names)} would have no effect: {subject} for {scope}")


def require_finite(values: Any, name: str, *, first_column: int = 0) -> None:
    """Raise `InputError` with the first index at which an array is NaN or infinite.

    Parameters
    ----------
    values : ndarray
        Of any shape.
    name : str
        The name of the array in the message.
    first_column : int
        The index, in that array, at which the last axis of `values` starts.
    """
    import numpy as np  # deferred: the command's help imports this module

    if values.size and not (np.isfinite(values.min()) and np.isfinite(values.max())):
        index = np.argwhere(~np.isfinite(values))[0].tolist()
        value = values[tuple(index)]
        index[-1] += first_column
        raise InputError(f"{name} is {value} at index {index}; every value must be finite")
