"""Simulated rescans of a real head: moved, with new noise and a new bias field, and with a known loss of tissue."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurosvm.atlas import load_atlas
from neurosvm.images import Volume, resample, smooth_array
from neurosvm.preprocess.conform import conform_scan
from neurosvm.preprocess.normalise import normalise
from neurosvm.preprocess.registration.warp import compute_jacobian
from neurosvm.preprocess.segment import segment


@dataclass
class Head:
    scan: Volume
    tissues: np.ndarray  # (3, x, y, z), on the scan's grid
    warp: Volume

    @classmethod
    def load(cls, path):
        scan = conform_scan(Volume.from_image(nib.load(path)))
        segmentation = segment(scan)
        return cls(
            scan, resample(segmentation.tissues, scan.grid).data, normalise(segmentation.tissues, segmentation.pose)
        )

    @property
    def brain(self):
        return self.tissues[0] + self.tissues[1]

    def get_intensity(self, tissue):
        return float(np.median(self.scan.data[self.tissues[tissue] > 0.95]))


@dataclass
class Change:
    """A scan's new values, the displacements in mm at which they are then sampled, and the brain's true change in %."""

    values: np.ndarray
    displacements: np.ndarray | None = None
    percent: float = 0


def contract(head, weight, centre, loss):
    """Shrink the region of `weight` towards `centre`, by a volume fraction `loss` where `weight` is 1."""
    grid = head.scan.grid
    offsets = grid.get_coordinates(np.ones(grid.shape, bool)).T.reshape(3, *grid.shape) - centre[:, None, None, None]
    displacements = (((1 - loss) ** (-1 / 3) - 1) * weight * offsets).astype("f4")
    volumes = 1 / compute_jacobian(Volume(displacements, grid.affine))
    return Change(head.scan.data, displacements, 100 * (np.average(volumes, weights=head.brain) - 1))


def shrink_brain(head, loss):
    """The brain shrinks inside a skull that does not."""
    distances = ndimage.distance_transform_edt(head.brain < 0.5, head.scan.grid.spacing)
    weight = smooth_array(np.clip((5 - distances) / 3, 0, 1), 1 / head.scan.grid.spacing)
    return contract(head, weight, head.scan.grid.get_coordinates(head.brain > 0.5).mean(axis=0), loss)


def find_hippocampus():
    """The left hippocampus, on the template's grid."""
    atlas = load_atlas()
    return atlas.labels.data == atlas.names.index("Hippocampus_L")


def shrink_hippocampus(head, loss):
    grid = head.scan.grid
    region = find_hippocampus()
    points = head.warp.grid.get_coordinates(region) + head.warp.data[:, region].T
    mask = np.zeros(grid.shape, bool)
    mask[*np.rint(apply_affine(np.linalg.inv(grid.affine), points)).astype(int).T] = True
    distances = ndimage.distance_transform_edt(~mask, grid.spacing)
    return contract(head, smooth_array(np.clip((9 - distances) / 6, 0, 1), 1 / grid.spacing), points.mean(axis=0), loss)


def thin_cortex(head, loss):
    """Grey matter beside CSF turns into CSF, and nothing moves."""
    gm, _, csf = head.tissues
    layer = gm * smooth_array(csf, 0.7 / head.scan.grid.spacing)
    removed = layer * (loss * head.brain.sum() / layer.sum())
    csf_intensity = np.percentile(head.scan.data[csf > 0.95], 25)
    return Change(head.scan.data - (head.get_intensity(0) - csf_intensity) * removed, percent=-100 * loss)


def rescan(head, change, rng, noise=0.03, order=3):
    """Move the head by a few mm and degrees, and apply a gain, a bias field of about 20% and Rician noise."""
    grid = head.scan.grid
    centre = grid.get_coordinates(head.brain > 0.5).mean(axis=0)
    rotation = Rotation.from_rotvec(rng.normal(0, 2, 3), degrees=True).as_matrix()
    to_source = np.linalg.inv(grid.affine)
    motion = to_source @ from_matvec(rotation, centre - rotation @ centre + rng.normal(0, 2, 3)) @ grid.affine
    indices = np.tensordot(motion[:3, :3], np.indices(grid.shape, "f4"), 1) + motion[:3, 3, None, None, None]
    if change.displacements is not None:
        moved = [ndimage.map_coordinates(axis, indices, order=1) for axis in change.displacements]
        indices += np.tensordot(to_source[:3, :3], moved, 1)
    values = ndimage.map_coordinates(change.values, indices, order=order)
    field = ndimage.zoom(rng.normal(size=(4, 4, 4)), np.divide(grid.shape, 4), order=3, output="f4")
    values *= np.exp(0.07 * field)
    real, imaginary = noise * head.get_intensity(1) * rng.standard_normal((2, *grid.shape), "f4")
    return head.scan.with_data((rng.uniform(500, 1500) * np.hypot(values + real, imaginary)).astype("f4"))
