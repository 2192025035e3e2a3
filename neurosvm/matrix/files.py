"""Arrays in files, accessed by system calls: a memory map would count towards the process's resident memory."""

import os
import weakref
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import IncompleteError


class ArrayFile:
    """An open binary file that threads can share. It stays readable if it is deleted.

    Parameters
    ----------
    descriptor : int
        It is closed with this object.
    name : Path or str
        For error messages.
    """

    def __init__(self, descriptor: int, name: Path | str) -> None:
        self.descriptor = descriptor
        self._name = name
        weakref.finalize(self, os.close, descriptor)

    def read_into(self, out: Array, offset: int) -> Array:
        """Fill and return the C-contiguous array `out`, from the byte `offset`."""
        remaining = out.reshape(-1).view(np.uint8).data
        while remaining:
            count = os.preadv(self.descriptor, [remaining], offset)
            if not count:
                raise IncompleteError(f"{self._name} is truncated; delete it, and run again")
            remaining = remaining[count:]
            offset += count
        return out

    def write(self, values: Array, offset: int) -> None:
        """Write `values` in C order, from the byte `offset`."""
        remaining = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        try:
            while remaining:
                count = os.pwrite(self.descriptor, remaining, offset)
                remaining = remaining[count:]
                offset += count
        except OSError as error:
            raise OSError(error.errno, f"{self._name} could not be written: {error.strerror}") from None


def read_records(file: ArrayFile, offset: int, shape: tuple[int, int], indices: slice | Array) -> Array:
    """Read rows of a float32 matrix in C order, with one call for each run of consecutive rows.

    Parameters
    ----------
    file : ArrayFile
    offset : int
        The byte at which the matrix starts.
    shape : tuple of int
        Of the whole matrix.
    indices : slice or ndarray of int

    Returns
    -------
    ndarray of shape (n_indices, shape[1])
    """
    indices = np.arange(*indices.indices(shape[0])) if isinstance(indices, slice) else indices.astype(np.int64)
    out = np.empty((len(indices), shape[1]), np.float32)
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
    for start, stop, index in zip(starts, [*starts[1:], len(indices)], indices[starts].tolist(), strict=False):
        file.read_into(out[start:stop], offset + 4 * shape[1] * index)
    return out
