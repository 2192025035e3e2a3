"""How tissue volumes depend on the acquisition, through the command.

usage: volume_bias.py heads [PEER_PYTHON]      degraded scans of real heads against the clean ones
       volume_bias.py phantom [PEER_PYTHON]    a simulated head against its true fractions
       volume_bias.py null DERIV               null studies of `ixi`, in which one group has added noise

With PEER_PYTHON the most accurate peer stack runs too, on the first head. None of the heads was used to choose how
the segmentation handles noise, resolution or stripping.
"""

import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import add_scan, get_data_path, load_real_maps, read_sidecar, run_neurosvm, run_peer_stack, subsample_maps
from degradations import add_noise, apply_filter, build_degradations
from phantom import render_phantom

from neurosvm.images import Volume, resample
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.inference import voxelwise_test

HEADS = ("heads/sub-omega0003", "ds002748/sub-02", "ds002748/sub-04", "ds002748/sub-53", "hard/sub-fine")
PHANTOMS = {  # voxel size in mm, GM and CSF intensities, and noise SD, relative to WM
    "typical": (1, 0.7, 0.25, 0.02),
    "noisy": (1, 0.7, 0.25, 0.06),
    "2mm": (2, 0.7, 0.25, 0.01),
    "highcontrast": (1, 0.6, 0.15, 0.02),
    "lowcontrast": (1, 0.85, 0.35, 0.02),
}
NULL_STUDY_COUNT = 300
NULL_GROUP_SIZE = 20
NULL_VOXEL_STEP = 2  # 3 mm, which is fine enough for maps smoothed by 8 mm


def load_scan(path):
    scan = Volume.from_image(nib.load(path))
    return scan.with_data(scan.data.astype("f4"))


def read_tissues(output_directory, label):
    images = [
        nib.load(next(output_directory.glob(f"sub-{label}/anat/*_label-{name}_probseg.nii.gz")))
        for name in ("GM", "WM")
    ]
    return Volume(np.array([image.get_fdata(dtype="f4") for image in images]), images[0].affine)


def segment_scans(scans, directory, peer_python=None):
    """Return the GM and WM fractions of each of `scans`, by tool and by name."""
    paths = [add_scan(directory / "bids", index, scan.to_image()) for index, scan in enumerate(scans.values())]
    run_neurosvm(directory / "bids", directory / "out", "participant")
    results = {"neurosvm": {name: read_tissues(directory / "out", index) for index, name in enumerate(scans)}}
    for name, path in zip(scans, paths, strict=True) if peer_python else ():
        run_peer_stack(peer_python, path, directory / "peer.nii", "--accurate")
        image = nib.load(directory / "peer.nii", mmap=False)
        results.setdefault("peer", {})[name] = Volume(np.moveaxis(image.get_fdata(dtype="f4"), -1, 0), image.affine)
    return results


def format_errors(tissues, reference):
    return "{:+.1f} / {:+.1f}".format(*100 * (tissues.millilitres() / reference.millilitres()[:2] - 1))


def measure_heads(work_directory, peer_python=None):
    rows = {}
    for index, name in enumerate(HEADS):
        scan = load_scan(next(get_data_path(name, "anat").glob("*_T1w.nii*")))
        tissues = segment_scans({"clean": scan}, work_directory / f"clean{index}")["neurosvm"]["clean"]
        scans = {"clean": scan, **build_degradations(scan, tissues.data, np.random.default_rng(index))}
        results = segment_scans(scans, work_directory / f"degraded{index}", peer_python if index == 0 else None)
        for tool, maps in results.items():
            rows[name, tool] = {variant: format_errors(maps[variant], maps["clean"]) for variant in list(scans)[1:]}
    print("GM / WM volume against the clean scan's, in %", pd.DataFrame(rows).T.to_string(), sep="\n")


def measure_phantom(work_directory, peer_python=None):
    scans, truths = {}, {}
    for name, (spacing_mm, gm_intensity, csf_intensity, noise_sd) in PHANTOMS.items():
        scan, truths[name] = render_phantom(spacing_mm, gm_intensity, csf_intensity)
        scan = scan.with_data(apply_filter(scan.data, 0.35 / spacing_mm))
        scans[name] = add_noise(scan, noise_sd, np.random.default_rng(0))
    for tool, maps in segment_scans(scans, work_directory, peer_python).items():
        for name, truth in truths.items():
            errors = (resample(maps[name], truth.grid).data[0] - truth.data[0])[truth.data.sum(axis=0) > 0.5]
            print(
                f"{tool:9}{name:13} GM / WM volume error {format_errors(maps[name], truth)} %; "
                f"RMS error of the GM fraction {np.sqrt(np.mean(errors**2)):.3f}"
            )


def measure_null(work_directory, derivatives):
    derivatives, noisy_derivatives = Path(derivatives), work_directory / "out"
    clean, space, labels = load_real_maps(derivatives)
    rng = np.random.default_rng(0)
    for label in labels:
        scan = load_scan(next(get_data_path("ixi", f"sub-{label}", "anat").glob("*_T1w.nii*")))
        wm_intensity = np.median(scan.data[read_tissues(derivatives, label).data[1] > 0.9])
        add_scan(work_directory / "bids", label, add_noise(scan, 0.05 * wm_intensity, rng).to_image())
    run_neurosvm(work_directory / "bids", noisy_derivatives, "participant")
    noisy, _ = subsample_maps(load_real_maps(noisy_derivatives)[0], space, NULL_VOXEL_STEP)
    clean, space = subsample_maps(clean, space, NULL_VOXEL_STEP)
    clean_measures, noisy_measures = (
        pd.DataFrame([read_sidecar(directory, label)["measures"] for label in labels])
        for directory in (derivatives, noisy_derivatives)
    )
    changes = 100 * (noisy_measures / clean_measures - 1)[["gm_ml", "wm_ml", "tiv"]]
    print("change with noise, in %", changes.agg(["mean", "std"]).round(2), sep="\n")

    is_case = np.arange(2 * NULL_GROUP_SIZE) < NULL_GROUP_SIZE
    for name, case_maps, case_measures, covariate_names in (
        ("no noise", clean, clean_measures, ["tiv"]),
        ("noise", noisy, noisy_measures, ["tiv"]),
        ("noise, adjusted for it", noisy, noisy_measures, ["tiv", "noise"]),
    ):
        rejections = []
        for seed in range(NULL_STUDY_COUNT):
            rows = np.random.default_rng(seed).choice(len(labels), len(is_case), replace=False)
            maps = np.where(is_case[:, None], case_maps[rows], clean[rows])
            covariates = tuple(
                Variable(column, np.where(is_case, case_measures[column][rows], clean_measures[column][rows]))
                for column in covariate_names
            )
            design = Design(Variable("group", is_case.astype(int), ("control", "case")), covariates)
            result = voxelwise_test(maps, design, space, resamplings=39, seed=seed)
            rejections.append([result.p[kind].min() <= 0.05 for kind in ("fwe", "clusterfwe")])
        print(f"{name}: voxel and cluster FWE reject {100 * np.mean(rejections, axis=0)} %", flush=True)


if __name__ == "__main__":
    measure = {"heads": measure_heads, "phantom": measure_phantom, "null": measure_null}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as directory:
        measure(Path(directory), *sys.argv[2:])
