"""Convert the fields of a frozen settings object to their declared types."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any


def coerce_fields(settings: Any) -> None:
    """Convert each field in place to its declared type.

    A scalar or an iterable becomes a tuple, numeric labels become strings, and paths become absolute.

    Parameters
    ----------
    settings : dataclass instance
        May be frozen.
    """
    for field in fields(settings):
        value = getattr(settings, field.name)
        if isinstance(field.default, tuple):
            value = field.default if value is None else _convert_to_tuple(value)
            if field.type == tuple[str, ...]:
                value = tuple(map(str, value))
        elif value is not None and field.type in (Path, Path | None):
            value = Path(value).absolute()  # a Nipype node has its own working directory
        elif isinstance(value, Path):
            value = str(value)
        object.__setattr__(settings, field.name, value)


def _convert_to_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}={item}" for key, item in value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return (value,)
