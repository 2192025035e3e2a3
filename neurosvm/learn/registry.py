"""A mapping from option values to lazily imported classes. The parser imports it, so it defers slow imports."""

from collections.abc import Mapping
from importlib import import_module
from typing import Generic, TypeVar

from neurosvm.errors import InputError

Item = TypeVar("Item")


class Registry(Generic[Item]):
    """Named classes, each imported and instantiated once, on first use.

    Parameters
    ----------
    option : str
        The parameter whose values are the names, for error messages.
    builtins : mapping of str to str
        ``"module:Class"`` for each name that the package provides.
    """

    def __init__(self, option: str, builtins: Mapping[str, str]) -> None:
        self._option = option
        self._builtin_names = frozenset(builtins)
        self._entries: dict[str, str | type[Item]] = dict(builtins)
        self._instances: dict[str, Item] = {}

    def list_names(self) -> list[str]:
        """Return the names in the order of their registration."""
        return list(self._entries)

    def register(self, name: str, entry: str | type[Item]) -> None:
        """Add `entry`, a class or ``"module:Class"``. Raise `InputError` if `name` is in use."""
        if name in self._entries:
            raise InputError(f"'{name}' is already registered as a value of `{self._option}`")
        if not (isinstance(entry, type) or (isinstance(entry, str) and entry.count(":") == 1)):
            raise InputError(f"'{name}' must be registered as a class or as 'module:Class', not as {entry!r}")
        self._entries[name] = entry

    def unregister(self, name: str) -> None:
        """Remove `name`. Raise `InputError` if it is built in or unknown."""
        if name in self._builtin_names or name not in self._entries:
            raise InputError(f"'{name}' is not an externally registered value of `{self._option}`")
        del self._entries[name]
        self._instances.pop(name, None)

    def get_instance(self, name: str) -> Item:
        """Return the instance for `name`, which all threads share. Raise `InputError` if `name` is unknown."""
        if name not in self._instances:
            self._instances[name] = self._import_class(name)()
        return self._instances[name]

    def _import_class(self, name: str) -> type[Item]:
        if name not in self._entries:
            raise InputError(f"`{self._option}` must be one of {', '.join(self._entries)}")
        entry = self._entries[name]
        if not isinstance(entry, str):
            return entry
        module_name, class_name = entry.split(":")
        return getattr(import_module(module_name), class_name)
