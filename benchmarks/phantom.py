"""A simulated head with known tissue fractions: Colin27, labelled at 0.5 mm and rendered again from those labels."""

from functools import cache

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from neurosvm.atlas import load_atlas, load_resource
from neurosvm.images import Volume, resample, resample_cubic
from neurosvm.preprocess.segment import segment

COLIN_INTENSITIES = (85, 113, 30)  # GM, WM and CSF
LABEL_SPACING_MM = 0.5
NUCLEI = ("Caudate", "Putamen")  # they are nearly as bright as WM


@cache
def label_colin():
    """Colin27 at 0.5 mm, and its labels: 0 is GM, 1 is WM, 2 is CSF and 3 is outside the skull."""
    colin = load_resource("colin27")
    grid = colin.grid.with_spacing(LABEL_SPACING_MM)
    head = resample_cubic(colin, grid)
    atlas = load_atlas("aal_colin27")
    nuclei = [index for index, name in enumerate(atlas.names) if name.startswith(NUCLEI)]
    tissues = segment(colin).tissues  # only its outlines are used

    def upsample_mask(volume, mask):
        return resample(volume.with_data(mask.astype("f4")), grid).data > 0.5

    gm, wm, csf = COLIN_INTENSITIES
    is_tissue = head.data > (gm + csf) / 2
    is_nucleus = upsample_mask(atlas.labels, np.isin(atlas.labels.data, nuclei))
    labels = np.where(is_tissue, (head.data > (gm + wm) / 2) & ~(is_nucleus & (head.data < wm - 5)), 2).astype("u1")
    # Far from any AAL region, a grey voxel is a mixture of WM and CSF.
    is_mixture = (labels == 0) & ~upsample_mask(atlas.labels, ndimage.binary_dilation(atlas.labels.data, iterations=3))
    labels[is_mixture] = np.where(head.data[is_mixture] > (wm + csf) / 2, 1, 2)
    is_brain = upsample_mask(tissues, ndimage.binary_dilation(tissues.data[:2].sum(axis=0) > 0.5))
    labels[~is_brain] = 2
    labels[~is_brain & (is_tissue | ~upsample_mask(tissues, tissues.data.sum(axis=0) > 0.5))] = 3
    return head, labels


def render_phantom(spacing_mm=1, gm_intensity=0.7, csf_intensity=0.25):
    """Return a noiseless scan in which WM is 1, and its true fractions of GM, WM and CSF."""
    head, labels = label_colin()
    factor = round(spacing_mm / LABEL_SPACING_MM)
    shape = np.array(labels.shape) // factor

    def average_blocks(values):
        blocks = values[tuple(map(slice, shape * factor))].reshape(np.c_[shape, [factor] * 3].ravel())
        return blocks.mean(axis=(1, 3, 5), dtype="f4")

    fractions = np.array([average_blocks(labels == label) for label in range(3)])
    outside = np.interp(head.data, (0, *sorted(COLIN_INTENSITIES), 226), (0, csf_intensity, gm_intensity, 1, 2))
    values = np.tensordot([gm_intensity, 1, csf_intensity], fractions, 1) + average_blocks(outside * (labels == 3))
    affine = head.affine @ from_matvec(np.eye(3) * factor, [(factor - 1) / 2] * 3)
    return Volume(values.astype("f4"), affine), Volume(fractions, affine)
