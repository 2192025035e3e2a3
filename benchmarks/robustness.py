"""Preprocess storage variants, acquisition variants and invalid variants of one scan; compare each with the original.

usage: robustness.py [SCAN]
"""

import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from common import add_scan, get_data_path, get_modulated_path, read_sidecar, run_neurosvm
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurosvm.atlas import load_tissue_template
from neurosvm.images import Volume, downsample, resample_cubic

CHILD_SCALE = 0.85


def build_image(values, affine):
    return nib.Nifti1Image(values, affine, dtype=values.dtype)


def build_storage_variants(head, rng):
    values = head.data
    affine = head.affine
    centre = apply_affine(affine, ndimage.center_of_mass(values))
    rotation = Rotation.from_rotvec(np.radians(35) * np.array([0.8, 0.36, 0.48])).as_matrix()
    transform = from_matvec(rotation, centre - rotation @ centre)
    air = ~ndimage.binary_fill_holes(ndimage.gaussian_filter(values, 1) > 0.15 * values[values > values.mean()].mean())
    high_intensity = np.percentile(values[~air], 98)
    position = np.indices(values.shape) / np.reshape(values.shape, (3, 1, 1, 1)) * 2 - 1
    qform_only = build_image(values, affine)
    qform_only.set_qform(affine, 1)
    qform_only.set_sform(None, 0)
    padded = Volume(np.pad(values, 20), affine @ from_matvec(np.eye(3), [-20] * 3))
    return {
        "origin300": build_image(values, from_matvec(np.eye(3), [200, -200, 100]) @ affine),
        "tiltedheader": build_image(values, transform @ affine),
        "tiltedvoxels": resample_cubic(head.apply_transform(transform), padded.grid).to_image(),
        "axisorder": build_image(values, affine).as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])),
        "qformonly": qform_only,
        "onevolume4d": build_image(values[..., None], affine),
        "tinyfloat64": build_image(values.astype("f8") * 1e-6, affine),
        "scaledint16": nib.Nifti1Image(values * 1e4, affine, dtype="i2"),
        "nanbackground": build_image(np.where(air, np.nan, values).astype("f4"), affine),
        "shading": build_image(
            (values * np.exp(0.7 * position[0] - 0.4 * position[1] - 0.8 * position[2] ** 2)).astype("f4"), affine
        ),
        "mp2rage": build_image(
            np.where(air, high_intensity * rng.beta(0.8, 0.8, values.shape), values).astype("f4"), affine
        ),
    }


def build_acquisition_variants(head, brain, rng):
    box = ndimage.find_objects(brain.astype(int))[0]
    centroid = head.grid.get_coordinates(brain).mean(0)
    points = head.grid.get_coordinates(np.ones(brain.shape, bool)).reshape(*brain.shape, 3) - centroid
    face = (points[..., 1] > 30) & (points[..., 2] < -20) & ~ndimage.binary_dilation(brain, iterations=4)
    slice_averaged = head.with_data(ndimage.uniform_filter1d(head.data, 4, axis=1))
    noise = 0.05 * np.median(head.data[brain]) * rng.standard_normal((2, *brain.shape), "f4")
    volumes = {
        "halfmm": resample_cubic(head, head.grid.with_spacing(0.5)),
        "twomm": downsample(head, head.grid.with_spacing(2)),
        "thickslices": resample_cubic(slice_averaged, head.grid.with_spacing(head.grid.spacing * [1, 4, 1])),
        "noisy": head.with_data(np.hypot(head.data + noise[0], noise[1])),
        "defaced": head.with_data(head.data * ~face),
        "stripped": head.with_data(head.data * brain),
        "tightview": head.crop(box),
        "child": head.apply_transform(np.diag([CHILD_SCALE, CHILD_SCALE, CHILD_SCALE, 1])),
    }
    return {name: volume.to_image() for name, volume in volumes.items()}


def build_invalid_variants(head, tissues, rng):
    values = head.data
    affine = head.affine
    brain = tissues.sum(0)
    wm_intensity = np.median(values[tissues[1] > 0.9])

    def simulate_contrast(*intensities):
        brain_values = wm_intensity * (
            np.tensordot(intensities, tissues, 1) + 0.03 * rng.normal(size=values.shape) * brain
        )
        return build_image((brain_values + 0.7 * values * (1 - brain)).astype("f4"), affine)

    vertical_axis = int(np.argmax(np.abs(affine[2, :3])))
    heights = np.indices(values.shape)[vertical_axis] * np.sign(affine[2, vertical_axis])
    removed_mask = heights > heights[brain > 0.5].max() - 30 / head.grid.spacing[vertical_axis]
    conflicting_forms = build_image(values, affine)
    conflicting_forms.set_qform(np.diag([-1, 1, 1, 1]) @ affine, 1)
    return {
        "noise": build_image(rng.rayleigh(50, values.shape).astype("f4"), affine),
        "blank": build_image(values * 0, affine),
        "t2": simulate_contrast(0.9, 0.6, 1.9),
        "flair": simulate_contrast(1.0, 0.8, 0.15),
        "cut": head.crop(ndimage.find_objects((~removed_mask).astype(int))[0]).to_image(),
        "cutandpadded": build_image(values * ~removed_mask, affine),
        "backtofront": build_image(values, np.diag([1, -1, 1, 1]) @ affine),
        "upsidedown": build_image(values, np.diag([1, 1, -1, 1]) @ affine),
        "formsdisagree": conflicting_forms,
    }


def main(scan, work_directory):
    bids = work_directory / "bids"
    output_directory = work_directory / "out"
    rng = np.random.default_rng(0)
    head = Volume.from_image(nib.load(scan))
    add_scan(bids, "clean", head.to_image())
    run_neurosvm(bids, output_directory, "participant")
    tissues = np.array(
        [
            nib.load(output_directory / f"sub-clean/anat/sub-clean_label-{t}_probseg.nii.gz").get_fdata()
            for t in ("GM", "WM", "CSF")
        ]
    )
    labels = []
    for variants in (
        build_storage_variants(head, rng),
        build_acquisition_variants(head, tissues.sum(0) > 0.5, rng),
        build_invalid_variants(head, tissues, rng),
    ):
        for label, variant in variants.items():
            add_scan(bids, label, variant)
            labels.append(label)
    run_neurosvm(bids, output_directory, "participant", allow_failure=True)

    brain_mask = load_tissue_template().data.sum(0) > 0.1
    baseline = nib.load(get_modulated_path(output_directory, "clean")).get_fdata()[brain_mask]
    print("variant        GM change  r within the brain")
    for label in labels:
        result = read_sidecar(output_directory, label)
        if "failure" in result:
            print(f"{label:14} rejected: {result['failure'].rpartition('.gz')[2].lstrip(': ')}")
            continue
        expected_ratio = CHILD_SCALE**3 if label == "child" else 1
        change = (
            result["measures"]["gm_ml"] / read_sidecar(output_directory, "clean")["measures"]["gm_ml"] / expected_ratio
            - 1
        )
        correlation = np.corrcoef(
            baseline, nib.load(get_modulated_path(output_directory, label)).get_fdata()[brain_mask]
        )[0, 1]
        print(f"{label:14} {change:+8.2%}   {correlation:.3f}   {result['rating']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(
            sys.argv[1] if sys.argv[1:] else next(get_data_path("heads").glob("sub-*/anat/*0001_T1w.nii.gz")),
            Path(directory),
        )
