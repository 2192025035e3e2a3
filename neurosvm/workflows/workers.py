"""Preprocess sessions or subjects in parallel worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar

from neurosvm.errors import IncompleteError, require_option
from neurosvm.io.scratch import scratch_directory
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.outputs.subject_files import SubjectFiles
from neurosvm.settings import Resources

WORKER_BYTES = 2**30


Files = TypeVar("Files", SessionFiles, SubjectFiles)
Result = TypeVar("Result")


def process_in_workers(
    process: Callable[[Files, Path, int], Result], pending: Sequence[Files], resources: Resources
) -> Iterator[tuple[Files, Result]]:
    """Process sessions or subjects on as many workers as the cores and the memory allow.

    Parameters
    ----------
    process : callable
        `process_session` or `process_subject`.
    pending : sequence of SessionFiles or of SubjectFiles
        Started in this order.
    resources : Resources
        The cores and the work directory.

    Yields
    ------
    tuple
        Each of `pending` with the result of `process`, as it finishes.
    """
    require_option(
        not pending or (resources.mem_gb or 1) * 2**30 >= WORKER_BYTES, "mem_gb", "at least 1 to preprocess scans"
    )
    worker_count = max(1, min(resources.nprocs, len(pending), int(resources.memory_bytes // WORKER_BYTES)))
    with scratch_directory(resources.work_dir) as work_dir:
        if worker_count == 1:
            for files in pending:
                yield files, process(files, work_dir, resources.nprocs)
            return
        # The last, incomplete round of sessions shares the cores that would be idle.
        last_round_size = len(pending) % worker_count or worker_count
        thread_counts = [resources.nprocs // worker_count] * (len(pending) - last_round_size)
        thread_counts += [resources.nprocs // last_round_size] * last_round_size
        pool = ProcessPoolExecutor(worker_count, initializer=_initialise_worker)
        try:
            futures = {
                pool.submit(process, files, work_dir, thread_count): files
                for files, thread_count in zip(pending, thread_counts, strict=True)
            }
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BrokenProcessPool:
            labels = " or ".join(files.label for files in pending if files.was_interrupted)
            raise IncompleteError(
                f"a worker was killed on {labels or 'its first scan'}, most likely out of memory; finished scans are "
                "kept, so run again with more memory or a lower `nprocs`"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _initialise_worker() -> None:
    """Make the worker exit immediately on a signal, and when its parent exits."""

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
