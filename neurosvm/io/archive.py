"""Save and load trees of dataclasses and arrays without pickle, for files that only this version reads."""

import importlib
import json
from dataclasses import fields, is_dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Content = TypeVar("Content")


def save_archive(path: Path, content: Any) -> None:
    """Write `content` as one uncompressed .npz file.

    Parameters
    ----------
    path : Path
        The file to write.
    content : object
        A tree of neurosvm's dataclasses, tuples, lists, dicts, arrays, paths, scalars and module-level functions.
    """
    arrays: dict[str, Any] = {}
    tree = json.dumps(_encode(content, arrays))
    with path.open("wb") as stream:
        np.savez(stream, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


def load_archive(path: Path, expected_type: type[Content], *, import_functions: bool = True) -> Content:
    """Read a file of `save_archive`.

    Parameters
    ----------
    path : Path
        The file to read.
    expected_type : type
        The type of its root.
    import_functions : bool
        Whether a function that it names, such as a user's kernel, may be imported.

    Returns
    -------
    object
        The content.

    Raises
    ------
    ValueError
        If the file holds another type, or names anything that may not be imported.
    """
    with np.load(path, allow_pickle=False) as arrays:
        content = _decode(json.loads(arrays["tree"].tobytes()), arrays, import_functions)
    if not isinstance(content, expected_type):
        raise ValueError(f"{path} holds {type(content).__name__}; expected {expected_type.__name__}")
    return content


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Return a JSON scalar, or a list that starts with a type tag. Arrays are added to `arrays`."""
    if isinstance(value, np.generic):
        return ["scalar", value.dtype.str, value.item()]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return ["array", name]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, tuple | list):
        return [type(value).__name__, *(_encode(item, arrays) for item in value)]
    if isinstance(value, dict):
        return ["dict", _encode(list(value), arrays), _encode(list(value.values()), arrays)]
    if is_dataclass(value):
        members = {field.name: _encode(getattr(value, field.name), arrays) for field in fields(value)}
        return ["dataclass", type(value).__module__, type(value).__qualname__, members]
    if callable(value) and "<" not in getattr(value, "__qualname__", "<"):
        return ["function", value.__module__, value.__qualname__]
    raise TypeError(f"{value!r} cannot be archived; a function must be defined at the top level of a module")


def _decode(node: Any, arrays: Any, import_functions: bool) -> Any:
    if not isinstance(node, list):
        return node

    def decode(child: Any) -> Any:
        return _decode(child, arrays, import_functions)

    match node:
        case ["scalar", dtype, value]:
            return np.dtype(dtype).type(value)
        case ["array", name]:
            return arrays[name]
        case ["path", text]:
            return Path(text)
        case ["list", *items]:
            return list(map(decode, items))
        case ["tuple", *items]:
            return tuple(map(decode, items))
        case ["dict", keys, values]:
            return dict(zip(decode(keys), decode(values), strict=True))
        case ["dataclass", module, name, members] if module.startswith("neurosvm."):
            dataclass_type = _import_name(module, name)
            if isinstance(dataclass_type, type) and is_dataclass(dataclass_type):
                return dataclass_type(**{key: decode(member) for key, member in members.items()})
        case ["function", module, name] if import_functions:
            return _import_name(module, name)
    raise ValueError(f"the archive holds {node[:3]}, which may not be loaded")


def _import_name(module: str, qualified_name: str) -> Any:
    return attrgetter(qualified_name)(importlib.import_module(module))
