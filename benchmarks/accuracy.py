"""Score the outputs of `participant` against a data set's reference labels.

usage: accuracy.py BIDS_DIR DERIVATIVES

BIDS_DIR/derivatives/reference holds sub-*/anat/*_dseg.nii.gz, and a dseg.tsv that gives each `index` a `tissue`: GM,
WM, or `mixed` for the structures that the tissue Dice leaves out. Region Dice compares the normalised GM regions of
each pair of subjects, within batches of 20.
"""

import sys
from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import get_modulated_path
from scipy import ndimage

from neurosvm.atlas import SPACE

BATCH_SIZE = 20
LPS_TO_RAS = np.array([-1, -1, 1])


def compute_dice(first, second):
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


def sum_millilitres(image):
    return image.get_fdata().sum() * abs(np.linalg.det(image.affine)) / 1000


def score_tissues(reference, labels, maps, indices):
    """The Dice of each voxel's most probable class, on the reference's grid."""
    fractions = [
        ndimage.affine_transform(
            image.get_fdata(dtype="f4"),
            np.linalg.solve(image.affine, reference.affine),
            output_shape=labels.shape,
            order=1,
            mode="grid-constant",
        )
        for image in maps
    ]
    classes = np.argmax([*fractions, 1 - sum(fractions)], axis=0)
    classes[np.isin(labels, indices.get("mixed", []))] = -1
    return {
        f"{tissue}_dice": compute_dice(classes == code, np.isin(labels, indices[tissue]))
        for code, tissue in enumerate(("GM", "WM"))
    }


def normalise_labels(reference, labels, warp):
    """Return the labels on the template's grid, and the number of folded voxels among them."""
    voxels = np.moveaxis(np.indices(warp.shape[:3]), 0, -1)
    points = nib.affines.apply_affine(warp.affine, voxels) + warp.get_fdata().squeeze() * LPS_TO_RAS
    source_voxels = nib.affines.apply_affine(np.linalg.inv(reference.affine), points)
    normalised = ndimage.map_coordinates(labels, np.moveaxis(source_voxels, -1, 0), order=0, mode="grid-constant")
    derivatives = np.stack([np.gradient(points, axis=axis)[normalised > 0] for axis in range(3)], axis=-1)
    return normalised, np.count_nonzero(np.linalg.det(derivatives) * np.linalg.det(warp.affine) <= 0)


def compute_region_dice(first, second, regions):
    """The mean over the `regions` that both label images have."""
    length = max(first.max(), second.max(), *regions) + 1
    first_sizes, second_sizes, overlaps = (
        np.bincount(values, minlength=length)[regions]
        for values in (first.ravel(), second.ravel(), first[first == second])
    )
    is_shared = np.minimum(first_sizes, second_sizes) > 0
    return np.mean(2 * overlaps[is_shared] / (first_sizes + second_sizes)[is_shared])


def main(bids, derivatives):
    root = bids / "derivatives/reference"
    indices = {
        tissue: rows["index"].tolist() for tissue, rows in pd.read_csv(root / "dseg.tsv", sep="\t").groupby("tissue")
    }
    rows, batch, region_scores = {}, [], []
    paths = [
        path
        for path in sorted(root.glob("sub-*/anat/*_dseg.nii.gz"))
        if (derivatives / path.parts[-3] / "anat").exists()
    ]
    for path in paths:
        subject = path.parts[-3]
        prefix = derivatives / subject / "anat" / subject
        reference = nib.squeeze_image(nib.load(path))
        labels = np.rint(reference.get_fdata()).astype(np.int32)
        maps = [nib.load(f"{prefix}_label-{tissue}_probseg.nii.gz") for tissue in ("GM", "WM", "CSF")]
        volumes = list(map(sum_millilitres, maps))
        normalised, folded_count = normalise_labels(
            reference, labels, nib.load(f"{prefix}_from-T1w_to-{SPACE}_mode-image_xfm.nii.gz")
        )
        modulated = nib.load(get_modulated_path(derivatives, subject.removeprefix("sub-")))
        rows[subject] = score_tissues(reference, labels, maps, indices) | {
            "folded_voxels": folded_count,
            "modulation_error": abs(sum_millilitres(modulated) / volumes[0] - 1),
            "tiv": sum(volumes),
            "gm_fraction": volumes[0] / sum(volumes),
            "reference_tiv": np.count_nonzero(labels) * abs(np.linalg.det(reference.affine)) / 1000,
        }
        batch.append(normalised)
        if len(batch) == BATCH_SIZE or path == paths[-1]:
            region_scores += [compute_region_dice(*pair, indices["GM"]) for pair in combinations(batch, 2)]
            batch = []
    table = pd.DataFrame(rows).T.join(pd.read_csv(bids / "participants.tsv", sep="\t", index_col="participant_id"))
    print(table[["GM_dice", "WM_dice", "folded_voxels", "modulation_error"]].agg(["mean", "min", "max"]).round(3))
    print(f"{len(table)} subjects; region Dice {np.mean(region_scores):.3f}")
    if len(table) >= 10:
        print(f"r of TIV with the reference's: {table.tiv.corr(table.reference_tiv):.3f}")
        if "age" in table:
            print(f"r of GM/TIV with age: {table.gm_fraction.corr(table.age):.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
