"""The TOML recipe that repeats a run. Its keys are the settings' fields, which are released names."""

import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import tomli_w

from neurosvm.settings import Analysis, Prepared, Scans
from neurosvm.settings.method import Method


def build_recipe(analysis: Analysis | None, source: Scans | Prepared) -> dict[str, Any]:
    """Collect the options that differ from their defaults.

    Parameters
    ----------
    analysis : Analysis or None
        None for preprocessing alone.
    source : Scans or Prepared
        Which data are analysed.

    Returns
    -------
    dict
        Plain values, with absolute paths.
    """
    options = {}
    for settings in filter(None, (analysis, source)):
        for field in fields(settings):
            value = getattr(settings, field.name)
            if value != field.default:
                options[field.name] = to_json_value(value)
    if analysis and Path(analysis.atlas).is_file():
        options["atlas"] = to_json_value(Path(analysis.atlas))
    return options


def format_recipe(options: dict[str, Any]) -> str:
    """Format the `options` of `build_recipe` as TOML."""
    return tomli_w.dumps(options)


def serialise_settings(settings: Method) -> dict[str, Any]:
    """Serialise every option of `settings` as a plain value."""
    return {field.name: to_json_value(getattr(settings, field.name)) for field in fields(settings)}


def normalise_path(path: Path) -> Path:
    """Make `path` absolute and free of "..", but keep its own name if it is a symbolic link."""
    return path.parent.resolve() / path.name


def to_json_value(value: Any) -> Any:
    """Convert an option's `value` to a JSON and TOML type. A function becomes its name."""
    if isinstance(value, tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, Path):
        return str(normalise_path(value))
    if callable(value):
        return getattr(value, "__name__", "callable")
    if value == math.inf:
        return "inf"
    return value.item() if hasattr(value, "item") else value
