"""Where the steps of a run keep what does not fit in memory, and what a later run can reuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from neurosvm._utils.allocation import get_available_memory

_DEFAULT_MEMORY_FRACTION = 0.4


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """The storage of a run. It never changes a result.

    Attributes
    ----------
    matrix_bytes : float or None
        The size above which a working matrix is kept on disk; by default two fifths of the available memory.
    scratch_directory : Path or None
        For those matrices; by default the system's temporary directory.
    cache_directory : Path or None
        For the matrices that later analyses reuse. With None, nothing is kept.
    checkpoint_directory : Path or None
        For the finished blocks of this analysis. With None, a run cannot be resumed.
    task : tuple of int or None
        The index, from 0, of this process among the tasks that share the blocks, and the number of tasks.
    """

    matrix_bytes: float | None = None
    scratch_directory: Path | None = None
    cache_directory: Path | None = None
    checkpoint_directory: Path | None = None
    task: tuple[int, int] | None = None

    def fits_in_memory(self, byte_count: int) -> bool:
        """Return whether a working matrix of `byte_count` bytes is kept in memory."""
        if self.matrix_bytes is None:
            return byte_count <= _DEFAULT_MEMORY_FRACTION * get_available_memory()
        return byte_count <= self.matrix_bytes


_DEFAULT_WORKSPACE = Workspace()
_workspace: ContextVar[Workspace] = ContextVar("workspace", default=_DEFAULT_WORKSPACE)


def get_workspace() -> Workspace:
    """Get the workspace of `use_workspace`. The threads of `map_threads` have the default one."""
    return _workspace.get()


@contextmanager
def use_workspace(workspace: Workspace) -> Iterator[None]:
    """Make `workspace` the current one within a context."""
    token = _workspace.set(workspace)
    try:
        yield
    finally:
        _workspace.reset(token)
