"""Read a TOML recipe."""

import os
import tomllib
from pathlib import Path
from typing import Any

from neurosvm.cli.options import Option, list_options
from neurosvm.errors import InputError

_SUBMIT_KEYS = ("bids_dir", "output_dir", "cluster")  # ignored by the other commands


def read_recipe(path: Path) -> dict[str, Any]:
    """Read a recipe.

    Parameters
    ----------
    path : Path
        A TOML file.

    Returns
    -------
    dict
        Its contents, with underscores for hyphens in the top-level keys.

    Raises
    ------
    InputError
        If the file is unreadable or is not TOML.
    """
    try:
        recipe = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a readable TOML recipe: {error}") from None
    return {key.replace("-", "_"): value for key, value in recipe.items()}


def resolve_recipe_path(recipe_path: Path, value: Any) -> Path:
    """Resolve a path in a recipe, which is relative to the recipe's directory.

    Parameters
    ----------
    recipe_path : Path
        The recipe file.
    value : object
        The path as the recipe gives it; ~ is expanded.

    Returns
    -------
    Path
    """
    return recipe_path.parent / os.path.expanduser(str(value))


def read_recipe_arguments(path: Path) -> list[str]:
    """Convert the options of a recipe to command-line arguments, so that one parser validates both.

    Parameters
    ----------
    path : Path
        The recipe file.

    Returns
    -------
    list of str

    Raises
    ------
    InputError
        If a key is not an option, or a single-valued option has a list.
    """
    options = {option.name: option for option in list_options() if option.name != "config"}
    arguments = []
    for key, value in read_recipe(path).items():
        if key in _SUBMIT_KEYS:
            continue
        if key not in options:
            raise InputError(f"{path}: '{key}' is not an option")
        arguments += _format_arguments(options[key], value, path)
    return arguments


def _format_arguments(option: Option, value: Any, recipe_path: Path) -> list[str]:
    is_atlas_file = option.name == "atlas" and resolve_recipe_path(recipe_path, value).is_file()
    if option.value_type is Path or is_atlas_file:
        value = resolve_recipe_path(recipe_path, value)
    if isinstance(value, bool):
        return [option.flag] if value else []
    if isinstance(value, dict) and option.name == "class_weight":
        value = [f"{label}={weight}" for label, weight in value.items()]
    if not isinstance(value, list):
        return [f"{option.flag}={value}"]
    if not option.is_multivalued:
        raise InputError(f"{recipe_path}: '{option.name}' takes one value")
    return [f"{option.flag}={item}" for item in value]
