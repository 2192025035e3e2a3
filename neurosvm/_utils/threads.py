"""Distribute the work of a compiled kernel over threads.

Kernels release the GIL and take the range of their outer loop as their first two arguments. Unlike numba's own thread
pools, this is fork-safe, compiles quickly, and gives the same numbers for any thread count.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from neurosvm._utils.allocation import get_available_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")

_PENDING_PER_THREAD = 3
_DEFAULT_THREAD_COUNT = get_available_cpus()
_thread_count: ContextVar[int] = ContextVar("thread_count", default=_DEFAULT_THREAD_COUNT)


@contextmanager
def limit_threads(thread_count: int | None = None) -> Iterator[None]:
    """Set the number of threads within a context.

    BLAS gets one thread: more would compete with these threads, and change the order of its sums.

    Parameters
    ----------
    thread_count : int, optional
        The thread count of `map_threads` and `run_in_chunks`. By default it is unchanged.
    """
    from threadpoolctl import threadpool_limits

    token = _thread_count.set(thread_count or _thread_count.get())
    try:
        with threadpool_limits(1):
            yield
    finally:
        _thread_count.reset(token)


@cache
def _get_pool(thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    """Get one pool per process, because threads do not survive a fork. Nested calls in the pool run serially."""
    return ThreadPoolExecutor(thread_count, initializer=_thread_count.set, initargs=(1,))


def map_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Apply a function to each item, on the threads that `limit_threads` allows.

    Parameters
    ----------
    function : callable
    items : iterable

    Returns
    -------
    iterator
        The results, in the order of `items`.
    """
    thread_count = _thread_count.get()
    if thread_count == 1:
        return map(function, items)
    return _map_with_limit(_get_pool(thread_count, os.getpid()), function, items, _PENDING_PER_THREAD * thread_count)


def _map_with_limit(
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Iterable[Item], limit: int
) -> Iterator[Result]:
    """`Executor.map` submits every item at once, so results that are consumed slowly would fill the memory."""
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) >= limit:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def run_in_chunks(kernel: Callable[..., Any], length: int, *arguments: Any) -> None:
    """Run a kernel on one contiguous chunk of ``range(length)`` per thread.

    Parameters
    ----------
    kernel : callable
        Called as ``kernel(start, stop, *arguments)``.
    length : int
        The number of iterations of the kernel's outer loop.
    *arguments
        The other arguments, including the output arrays.
    """
    chunk_count = max(1, min(_thread_count.get(), length))
    if chunk_count == 1:
        kernel(0, length, *arguments)
        return
    edges = [length * index // chunk_count for index in range(chunk_count + 1)]
    list(map_threads(lambda index: kernel(edges[index], edges[index + 1], *arguments), range(chunk_count)))
