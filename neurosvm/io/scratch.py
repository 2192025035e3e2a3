"""Private directories for intermediate files, so that any number of runs can share a work directory."""

import os
import platform
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neurosvm.io.locks import file_lock


@contextmanager
def scratch_directory(work_dir: Path | None) -> Iterator[Path]:
    """Create a private directory, and remove those that this user's killed processes left on this host.

    Parameters
    ----------
    work_dir : Path or None
        Its parent; by default the system's temporary directory.

    Yields
    ------
    Path
        An empty directory, which is removed after the block.
    """
    parent = (work_dir or Path(tempfile.gettempdir())).resolve()
    prefix = f"neurosvm-{os.getuid()}-{uuid.uuid5(uuid.NAMESPACE_DNS, platform.node()).hex[:8]}-"
    for lock_path in parent.glob(f"{prefix}*.lock"):
        with suppress(OSError):
            if not lock_path.is_symlink():
                with file_lock(lock_path, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(lock_path.with_suffix(""))
    directory = parent / f"{prefix}{uuid.uuid4().hex[:12]}"
    with file_lock(directory.with_suffix(".lock")):
        directory.mkdir(mode=0o700)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
