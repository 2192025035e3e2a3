"""Locks between processes that share a directory. The kernel releases one when its holder exits or is killed.

The lock file exists only while it is held, or after its holder was killed, so it also marks interrupted work. The
filelock package never removes its file, and does not check that the path still names the file that it has locked.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock for the duration of the block.

    Parameters
    ----------
    path : Path
        The lock file, which is created, and removed on release.
    wait : bool
        Whether to block while another process holds the lock.

    Yields
    ------
    bool
        Whether the lock is held. False on a file system without locks, or if it is busy and `wait` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError:
                break
            if _is_same_file(file.fileno(), path):  # the previous holder removes the file before it releases the lock
                try:
                    yield True
                finally:
                    path.unlink(missing_ok=True)
                return
    yield False


def _is_same_file(descriptor: int, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
