"""Progress on standard error: a bar in a terminal, and a periodic line in a log file."""

import logging
import sys
from typing import Any

from tqdm import tqdm

from neurosvm._utils.loggers import package_logger

tqdm.monitor_interval = 0  # tqdm's monitor thread would make forking unsafe

_BAR_FORMAT = "{desc}: {n_fmt}/{total_fmt} [{elapsed}, {remaining} left]"
_DELAY_SECONDS = 2
_LINE_INTERVAL_SECONDS = 15


def create_progress_bar(label: str, total: int) -> Any:
    """Create a progress bar.

    It is shown only while the "neurosvm" logger is enabled for INFO, and only after two seconds.

    Parameters
    ----------
    label : str
        The name of the task.
    total : int
        The number of steps.

    Returns
    -------
    tqdm.tqdm
        A context manager with ``update(n)``.
    """
    if not package_logger.isEnabledFor(logging.INFO):
        return tqdm(total=total, disable=True)
    if sys.stderr.isatty():
        return tqdm(desc=label, total=total, delay=_DELAY_SECONDS, bar_format=_BAR_FORMAT + " |{bar:25}|")
    return _LineProgress(
        desc=label,
        total=total,
        delay=_DELAY_SECONDS,
        mininterval=_LINE_INTERVAL_SECONDS,
        bar_format=_BAR_FORMAT,
        leave=False,
    )


class _LineProgress(tqdm):
    """Writes each update on a new line, without terminal control characters."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.n:
            self.fp.write(f"{self}\n")
            self.fp.flush()
        return False
