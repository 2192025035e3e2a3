"""The decorator of every compiled kernel."""

import hashlib
import logging
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from neurosvm._utils.cache import get_cache_directory

logger = logging.getLogger(__name__)

_DISPATCHER_LOCK = threading.Lock()


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a decorator that applies `numba.njit` on first use, with neurosvm's cache and without the GIL.

    The kernels of other libraries keep their own cache directory.

    Parameters
    ----------
    **options
        Passed to `numba.njit`.

    Returns
    -------
    callable
    """
    return partial(_LazyKernel, options=options)


class _LazyKernel:
    """A proxy of a numba dispatcher. Importing numba would add a fifth to a run that is up to date."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options
        self._dispatcher: Any = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._dispatcher or self._create_dispatcher())(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """Forward `_numba_type_` and the other attributes by which numba types a call from another kernel."""
        return getattr(self._dispatcher or self._create_dispatcher(), name)

    def _create_dispatcher(self) -> Any:
        from numba import config, njit

        with _DISPATCHER_LOCK:
            if self._dispatcher is None:
                _report_compilation()
                previous_directory = config.CACHE_DIR
                config.CACHE_DIR = _get_cpu_cache_directory()
                try:
                    self._dispatcher = njit(cache=True, nogil=True, no_cfunc_wrapper=True, **self._options)(
                        self._function
                    )
                finally:
                    config.CACHE_DIR = previous_directory
        return self._dispatcher


@cache
def _report_compilation() -> None:
    """Log the first kernel that is not in the cache."""
    from numba.core import event

    class Listener(event.Listener):
        is_reported = False

        def on_start(self, started: Any) -> None:
            if not self.is_reported and started.data["dispatcher"].py_func.__module__.startswith("neurosvm."):
                self.is_reported = True
                logger.info(
                    f"Compiling the routines that this job needs; later runs load them from {get_cache_directory()}"
                )

        def on_end(self, ended: Any) -> None:
            pass

    event.register("numba:compile", Listener())


@cache
def _get_cpu_cache_directory() -> str:
    """Get one directory per CPU model: nodes that wrote to one index concurrently could load each other's code."""
    from llvmlite import binding
    from numba import config

    cpu_description = f"{config.CPU_NAME} {config.CPU_FEATURES} {binding.get_host_cpu_features().flatten()}"
    digest = hashlib.sha256(cpu_description.encode()).hexdigest()[:8]
    return str(get_cache_directory() / f"{binding.get_host_cpu_name()}-{digest}")
