"""Voxel grids, and arrays with a voxel-to-world affine."""

from dataclasses import dataclass
from typing import Any, Self

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from neurosvm._utils.typing import Array
from neurosvm.errors import ScanError
from neurosvm.images.header import convert_to_millimetres, find_flip_conflict, find_size_conflict

Box = tuple[slice, ...]


def apply_ramp(values: Array, zero_at: float, one_at: float) -> Array:
    """Rescale values linearly and clip them to [0, 1].

    Parameters
    ----------
    values : ndarray
    zero_at, one_at : float
        The inputs that map to 0 and to 1. The ramp decreases if `zero_at` is the larger.

    Returns
    -------
    ndarray
        A new array of the same shape.
    """
    out = values - np.float32(zero_at)
    out *= np.float32(1 / (one_at - zero_at))
    return np.clip(out, 0, 1, out=out)


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid.

    Parameters
    ----------
    shape : tuple of int
        Number of voxels along each of the three axes.
    affine : ndarray of shape (4, 4)
        From voxel indices to world coordinates in mm.
    """

    shape: tuple[int, ...]
    affine: Array

    @property
    def spacing(self) -> Array:
        """Voxel size along each axis in mm, of shape (3,)."""
        return voxel_sizes(self.affine)

    @property
    def voxel_ml(self) -> float:
        """Volume of one voxel in millilitres."""
        return abs(float(np.linalg.det(self.affine))) / 1000

    def get_coordinates(self, mask: Array) -> Array:
        """Return the world coordinates of the voxels in a mask.

        Parameters
        ----------
        mask : ndarray of bool, of shape (x, y, z)

        Returns
        -------
        ndarray of shape (n_voxels, 3)
            In mm, in C order of the voxels.
        """
        return apply_affine(self.affine, np.argwhere(mask))

    def with_spacing(self, spacing_mm: float | Array) -> "Grid":
        """Return a grid with another voxel size that has the same centre and covers the same field of view.

        Parameters
        ----------
        spacing_mm : float or ndarray of shape (3,)

        Returns
        -------
        Grid
        """
        zoom = spacing_mm / self.spacing
        shape = np.ceil(np.array(self.shape) / zoom - 1e-3).astype(int)
        origin = (np.array(self.shape) - 1 - (shape - 1) * zoom) / 2
        return Grid(tuple(shape.tolist()), self.affine @ from_matvec(np.diag(zoom), origin))

    def crop(self, box: Box) -> "Grid":
        """Return the grid of a box of voxels.

        Parameters
        ----------
        box : tuple of three slices
            Voxel ranges, each with an explicit start and stop.

        Returns
        -------
        Grid
        """
        origin = [axis_slice.start for axis_slice in box]
        return Grid(
            tuple(axis_slice.stop - axis_slice.start for axis_slice in box),
            self.affine @ from_matvec(np.eye(3), origin),
        )

    def get_bounding_box(self, points: Array, margin_mm: float) -> Box:
        """Return the box of voxels that contains some points, clipped to the grid.

        Parameters
        ----------
        points : ndarray of shape (n_points, 3)
            World coordinates in mm.
        margin_mm : float
            Added on every side.

        Returns
        -------
        tuple of three slices
        """
        indices = apply_affine(np.linalg.inv(self.affine), points)
        starts = np.clip(np.floor(indices.min(axis=0) - margin_mm / self.spacing), 0, self.shape)
        stops = np.clip(np.ceil(indices.max(axis=0) + margin_mm / self.spacing) + 1, 0, self.shape)
        return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))

    def find_orientation(self, target: "Grid") -> Array | None:
        """Find the flips and the permutation of axes that convert this grid to another.

        Parameters
        ----------
        target : Grid

        Returns
        -------
        ndarray of shape (3, 2) or None
            A NiBabel orientation, or None if the grids do not have the same voxels.
        """
        orientation = io_orientation(np.linalg.solve(target.affine, self.affine))
        shape = tuple(np.take(self.shape, np.argsort(orientation[:, 0])).tolist())
        affine = self.affine @ inv_ornt_aff(orientation, self.shape)
        return orientation if shape == target.shape and np.allclose(affine, target.affine, atol=1e-3) else None

    def contains(self, points: Array) -> Array:
        """Test which points are inside the field of view, which extends half a voxel beyond the outer centres.

        Parameters
        ----------
        points : ndarray of shape (..., 3)
            World coordinates in mm.

        Returns
        -------
        ndarray of bool, of shape (...)
        """
        indices = apply_affine(np.linalg.inv(self.affine), points)
        return np.all((indices >= -0.5) & (indices <= np.array(self.shape) - 0.5), axis=-1)


@dataclass(frozen=True, eq=False)
class Volume:
    """An array with a voxel-to-world affine.

    Parameters
    ----------
    data : ndarray of shape (x, y, z) or (n_channels, x, y, z)
    affine : ndarray of shape (4, 4)
        From voxel indices to RAS+ world coordinates in mm.
    """

    data: Array
    affine: Array

    @classmethod
    def from_image(cls, image: Any) -> Self:
        """Convert a NiBabel image.

        Parameters
        ----------
        image : nibabel image
            In any spatial unit. If it has several volumes, they become the channels.

        Returns
        -------
        Volume
            With float32 data.

        Raises
        ------
        ScanError
            If the qform and the sform disagree about left and right, or about the voxel size.
        """
        conflict = find_flip_conflict(image) or find_size_conflict(image)
        if conflict:
            raise ScanError(f"{image.get_filename() or 'the image'}: {conflict}")
        volumes = np.asarray(image.dataobj, dtype=np.float32).reshape(*image.shape[:3], -1)
        data = volumes[..., 0] if volumes.shape[3] == 1 else np.moveaxis(volumes, 3, 0)
        return cls(np.ascontiguousarray(data), convert_to_millimetres(image, image.affine))

    def to_image(self) -> Any:
        """Convert to a NiBabel image.

        Returns
        -------
        nibabel.Nifti1Image
            With the same data type, and any channels along the fourth axis.
        """
        data = self.data if self.data.ndim == 3 else np.moveaxis(self.data, 0, 3)
        image = nib.Nifti1Image(data, self.affine, dtype=data.dtype)
        image.header.set_xyzt_units("mm")
        return image

    @property
    def grid(self) -> Grid:
        """The grid of the three spatial axes."""
        return Grid(self.data.shape[-3:], self.affine)

    def with_data(self, data: Array) -> "Volume":
        """Return a volume with other data and the same affine.

        Parameters
        ----------
        data : ndarray of shape (x, y, z) or (n_channels, x, y, z)

        Returns
        -------
        Volume
        """
        return Volume(data, self.affine)

    def crop(self, box: Box) -> "Volume":
        """Extract a box of voxels, which keep their world coordinates.

        Parameters
        ----------
        box : tuple of three slices
            Voxel ranges, each with an explicit start and stop.

        Returns
        -------
        Volume
        """
        return Volume(np.ascontiguousarray(self.data[..., box[0], box[1], box[2]]), self.grid.crop(box).affine)

    def reorient(self, grid: Grid) -> "Volume":
        """Flip and permute the axes of a single-channel volume to match a grid.

        Parameters
        ----------
        grid : Grid
            It must have the same voxels, in any axis order; see `Grid.find_orientation`.

        Returns
        -------
        Volume
        """
        return Volume(apply_orientation(self.data, self.grid.find_orientation(grid)), grid.affine)

    def apply_transform(self, transform: Array) -> "Volume":
        """Transform the world coordinates of the voxels, without resampling.

        Parameters
        ----------
        transform : ndarray of shape (4, 4)
            From the current world coordinates to the new ones.

        Returns
        -------
        Volume
            It shares `data` with this volume.
        """
        return Volume(self.data, transform @ self.affine)

    def quantise(self, step: float) -> "Volume":
        """Round the values to 8 bits.

        Parameters
        ----------
        step : float
            The value that the integer 1 represents.

        Returns
        -------
        Volume
            With uint8 data: ``round(data / step)``, clipped to [0, 255].
        """
        return self.with_data(np.clip(self.data * np.float32(1 / step) + np.float32(0.5), 0, 255).astype(np.uint8))

    def millilitres(self) -> Array:
        """Integrate each channel over space.

        Returns
        -------
        float or ndarray of shape (n_channels,)
            The sum of the values times the voxel volume in millilitres.
        """
        return self.data.sum(axis=(-3, -2, -1), dtype=np.float64) * self.grid.voxel_ml
