"""Locate the cache of compiled kernels, also without a home directory or a writable installation."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

CACHE_VARIABLE = "NEUROSVM_CACHE"


def find_persistent_cache() -> Path | None:
    """Find a cache directory that outlives this process, and create it if necessary.

    Returns
    -------
    Path or None
        The first writable one of $NEUROSVM_CACHE, $XDG_CACHE_HOME/neurosvm and ~/.cache/neurosvm.
    """
    for directory in _list_cache_candidates():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory.absolute()
    return None


def get_cache_directory() -> Path:
    """Get a writable cache directory.

    Returns
    -------
    Path
        The persistent cache, or else a temporary directory that worker processes inherit and that is removed at exit.
    """
    directory = find_persistent_cache()
    if directory is None:
        directory = Path(tempfile.mkdtemp(prefix="neurosvm-cache-"))
        os.environ[CACHE_VARIABLE] = str(directory)
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _list_cache_candidates() -> list[Path]:
    candidates = []
    if os.environ.get(CACHE_VARIABLE):
        candidates.append(Path(os.environ[CACHE_VARIABLE]))
    if os.environ.get("XDG_CACHE_HOME"):
        candidates.append(Path(os.environ["XDG_CACHE_HOME"], "neurosvm"))
    home = Path(os.path.expanduser("~"))
    if home.is_absolute() and home.is_dir():
        candidates.append(home / ".cache" / "neurosvm")
    return candidates
