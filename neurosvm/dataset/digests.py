"""Identify a row of data by its content."""

import hashlib

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.matrix import FeatureMatrix

_TILE_COLUMNS = 2048


def compute_row_digests(matrix: Array | FeatureMatrix) -> list[str]:
    """Return 16 hexadecimal digits of the SHA-256 of each row of `matrix`; an empty list if it has no columns."""
    digests = [hashlib.sha256() for _ in range(len(matrix) if matrix.shape[1] else 0)]
    for tile in FeatureMatrix(matrix).iter_tiles(_TILE_COLUMNS):
        for digest, row in zip(digests, np.ascontiguousarray(tile.values), strict=True):
            digest.update(row)
    return [digest.hexdigest()[:16] for digest in digests]
