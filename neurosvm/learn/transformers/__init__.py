"""The registry of in-fold transformers, which the option `reduce` names.

The parser imports it, so it defers slow imports.
"""

from typing import TYPE_CHECKING

from neurosvm.learn.registry import Registry

if TYPE_CHECKING:
    from neurosvm.learn.transformers.base import Transformer

_BUILTIN_TRANSFORMERS = {
    "pca": "neurosvm.learn.transformers.decomposition:PCA",
    "mds": "neurosvm.learn.transformers.decomposition:ClassicalMDS",
}

_registry: "Registry[Transformer]" = Registry("reduce", _BUILTIN_TRANSFORMERS)


def list_transformers() -> list[str]:
    """Return the names that `reduce` accepts."""
    return _registry.list_names()


def get_transformer(name: str) -> "Transformer":
    """Return the transformer registered as `name`, or raise `InputError`."""
    return _registry.get_instance(name)


def register_transformer(name: str, transformer: "str | type[Transformer]") -> None:
    """Make a transformer available in this process as ``reduce=name``.

    Parameters
    ----------
    name : str
        A name that is not in use.
    transformer : type or str
        A subclass of `neurosvm.learn.transformers.base.Transformer`, or ``"module:Class"`` to import it on first use.
    """
    _registry.register(name, transformer)


def unregister_transformer(name: str) -> None:
    """Undo `register_transformer` for `name`."""
    _registry.unregister(name)
