"""Voxel-based morphometry and SVM classification of T1 MRI."""

from importlib import import_module
from typing import Any

__all__ = ["ImageDecoder", "NormativeModel", "SecondLevelGLM", "load_results"]
__version__ = "0.2.0"

# Increment this with any change to the preprocessing's numerical output: stored maps are then recomputed.
METHOD_VERSION = 2


def __getattr__(name: str) -> Any:
    """Import the Python interface on first use, so that the command starts without scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module 'neurosvm' has no attribute '{name}'")
    return getattr(import_module("neurosvm.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
