"""The mapping between the columns of a data matrix and voxels, and the voxels' connected components."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array
from neurosvm.images import Grid, Volume


@dataclass(frozen=True, eq=False)
class VoxelSpace:
    """The voxel of each column of a data matrix.

    Attributes
    ----------
    masks : ndarray of bool, of shape (n_tissues, x, y, z)
        The columns are its true voxels in C order, and so tissue by tissue.
    affine : ndarray of shape (4, 4)
        From voxel indices to world coordinates, in mm.
    tissues : tuple of str
        The name of each mask.
    """

    masks: Array
    affine: Array
    tissues: tuple[str, ...]

    @property
    def grid(self) -> Grid:
        """The 3D grid that the masks share."""
        return Grid(self.masks.shape[1:], self.affine)

    def get_columns(self, tissue: str) -> slice:
        """Find the columns of one tissue.

        Parameters
        ----------
        tissue : str
            One of `tissues`.

        Returns
        -------
        slice
            Its columns in the data matrix.
        """
        offsets = np.r_[0, np.cumsum(self.masks.sum(axis=(1, 2, 3)))]
        index = self.tissues.index(tissue)
        return slice(int(offsets[index]), int(offsets[index + 1]))

    def select_tissue(self, tissue: str) -> "VoxelSpace":
        """Restrict the space to one tissue.

        Parameters
        ----------
        tissue : str
            One of `tissues`.

        Returns
        -------
        VoxelSpace
            A space with that tissue's mask only.
        """
        return VoxelSpace(self.masks[[self.tissues.index(tissue)]], self.affine, (tissue,))

    def unmask(self, values: Array, fill: float = 0) -> dict[str, Volume]:
        """Convert a row of the data matrix to images.

        Parameters
        ----------
        values : ndarray of shape (n_voxels,)
            The row.
        fill : float
            The value outside the masks.

        Returns
        -------
        dict of str to Volume
            One image for each tissue.
        """
        data = np.full(self.masks.shape, fill, values.dtype)
        data[self.masks] = values
        return {tissue: Volume(image, self.affine) for tissue, image in zip(self.tissues, data, strict=True)}

    def apply_mask(self, image: Array) -> Array:
        """Convert an image to a row of the data matrix.

        Parameters
        ----------
        image : ndarray of shape (x, y, z) or (n_tissues, x, y, z)
            Values on `grid`. A 3D image is used for every tissue.

        Returns
        -------
        ndarray of shape (n_voxels,)
            The values inside the masks.
        """
        return np.broadcast_to(image, self.masks.shape)[self.masks]

    @cached_property
    def cropped_mask(self) -> Array:
        """One 3D mask: the tissues' masks, cropped and concatenated along x with an empty plane between them."""
        indices = np.argwhere(self.masks.any(axis=0))
        cropped = self.masks[:, *map(slice, indices.min(axis=0), indices.max(axis=0) + 1)]
        return np.concatenate(np.pad(cropped, [(0, 0), (0, 1), (0, 0), (0, 0)]))[:-1]

    @cached_property
    def _preceding_neighbours(self) -> Array:
        """(n_voxels, 3): the column of the preceding voxel along x, y and z, or -1 if it is outside the mask."""
        columns = np.full(np.add(self.masks.shape, [0, 1, 1, 1]), -1, np.int32)
        columns[:, 1:, 1:, 1:][self.masks] = np.arange(self.masks.sum())
        shifted_views = (columns[:, :-1, 1:, 1:], columns[:, 1:, :-1, 1:], columns[:, 1:, 1:, :-1])
        return np.stack([view[self.masks] for view in shifted_views], axis=1)

    def find_cluster_roots(self, columns: Array, signs: Array) -> Array:
        """Group voxels into clusters: 6-connected components of one tissue and one sign.

        Parameters
        ----------
        columns : ndarray of shape (n,)
            Ascending column indices.
        signs : ndarray of shape (n,)
            A value for each of them, of which only the sign is used.

        Returns
        -------
        ndarray of shape (n,)
            For each voxel, the index in `columns` of the first voxel of its cluster.
        """
        return _find_cluster_roots(columns.astype(np.int32, copy=False), signs > 0, self._preceding_neighbours)


@compile_kernel()
def _find_cluster_roots(columns: Array, is_positive: Array, preceding_neighbours: Array) -> Array:
    """Compute root[i] = the smallest j whose voxel is connected to voxel i, by union-find.

    `columns`, `is_positive` and the result have shape (n,), and `preceding_neighbours` has shape (n_voxels, 3). All
    hold indices or flags, without units. Along each axis the neighbours' columns ascend with `columns`, so one
    cursor for each axis finds them in linear time.
    """
    parent = np.arange(len(columns))
    cursors = np.zeros(3, np.int64)
    for index in range(len(columns)):
        for axis in range(3):
            neighbour = preceding_neighbours[columns[index], axis]
            while columns[cursors[axis]] < neighbour:
                cursors[axis] += 1
            neighbour_root = cursors[axis]
            root = index
            if columns[neighbour_root] != neighbour or is_positive[neighbour_root] != is_positive[root]:
                continue
            while parent[neighbour_root] != neighbour_root:
                parent[neighbour_root] = parent[parent[neighbour_root]]
                neighbour_root = parent[neighbour_root]
            while parent[root] != root:
                root = parent[root]
            parent[max(neighbour_root, root)] = min(neighbour_root, root)
    for index in range(len(columns)):
        parent[index] = parent[parent[index]]
    return parent
