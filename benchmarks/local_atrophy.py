"""Measure the spurious increase of modulated grey matter adjacent to a local loss.

usage: local_atrophy.py heads          a 1 mm layer of cortex is removed from real heads
       local_atrophy.py demo SEED ...  the demo's simulated cohort, with other random heads
"""

import csv
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from common import add_scan, get_data_path, get_modulated_path, run_neurosvm
from nibabel.affines import apply_affine
from scipy import ndimage

from neurosvm.atlas import load_tissue_template
from neurosvm.demo import write_cohort
from neurosvm.images import FWHM_PER_SIGMA, Volume, resample_labels, smooth_volume
from neurosvm.preprocess.segment import segment
from neurosvm.vbm.masks import build_tissue_mask

SITES = {"medial temporal": (-26, -16, -20), "lateral frontal": (40, 30, 30), "precuneus": (-4, -60, 42)}  # MNI mm
RADIUS_MM = 20
LATERAL_VENTRICLES = (4, 43)  # FreeSurfer's labels


def read_rows(path):
    with path.open() as table:
        return list(csv.DictReader(table, delimiter="\t"))


def thin_cortex(subject):
    """Return the scan and, for each site, a copy in which the outer layer of the reference GM is set to CSF."""
    reference = get_data_path("heads", "derivatives", "reference")
    scan = Volume.from_image(nib.load(next(get_data_path("heads", subject, "anat").glob("*.nii.gz"))))
    labels = Volume.from_image(nib.load(next((reference / subject / "anat").glob("*.nii.gz"))))
    labels = resample_labels(labels, scan.grid).data
    tissues = {int(row["index"]): row["tissue"] for row in read_rows(reference / "dseg.tsv")}
    gm = np.isin(labels, [label for label, tissue in tissues.items() if tissue == "GM"])
    brain = np.isin(labels, [label for label, tissue in tissues.items() if tissue != "CSF"])
    layer = gm & ndimage.binary_dilation(~brain)
    csf_intensity = np.median(scan.data[np.isin(labels, LATERAL_VENTRICLES)])
    pose = segment(scan).pose
    scans = [scan]
    for centre in SITES.values():
        removed = layer.copy()
        removed[layer] = (
            np.linalg.norm(scan.grid.get_coordinates(layer) - apply_affine(pose, centre), axis=1) < RADIUS_MM
        )
        scans.append(scan.with_data(np.where(removed, np.minimum(csf_intensity, scan.data), scan.data)))
    return scans


def measure_heads(work_directory):
    subjects = sorted(path.name for path in get_data_path("heads").glob("sub-*"))
    for subject in subjects:
        for index, scan in enumerate(thin_cortex(subject)):
            add_scan(work_directory / "bids", f"{subject[4:]}v{index}", scan.to_image())
    run_neurosvm(work_directory / "bids", work_directory / "out", "participant")
    mask = build_tissue_mask("GM", load_tissue_template().grid)
    for subject in subjects:
        paths = (
            get_modulated_path(work_directory / "out", f"{subject[4:]}v{index}") for index in range(1 + len(SITES))
        )
        baseline, *thinned = (
            smooth_volume(Volume.from_image(nib.load(path)), 8 / FWHM_PER_SIGMA).data[mask] for path in paths
        )
        for site, values in zip(SITES, thinned, strict=True):
            loss = (baseline - values).max()
            gain = (values - baseline).max()
            print(f"{subject:14} {site:16} peak loss {loss:.3f}  peak gain {gain:.3f}  ratio {gain / loss:.2f}")


def measure_demo(work_directory, seed):
    write_cohort(work_directory / "bids", seed=seed)
    run_neurosvm(work_directory / "bids", work_directory / "out", "group", "--target", "group")
    clusters = read_rows(work_directory / "out/group/group/clusters.tsv")
    for direction in ("patient < control", "patient > control"):
        direction_rows = [row for row in clusters if row["direction"] == direction]
        min_p_values = (
            min((float(row[name]) for row in direction_rows), default=1) for name in ("p_fwe", "peak_p_fwe")
        )
        print(
            "seed {}  {}: smallest cluster p {:.4f}, voxel p {:.4f}".format(seed, direction, *min_p_values),
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1] == "demo":
        for seed in map(int, sys.argv[2:]):
            with tempfile.TemporaryDirectory() as directory:
                measure_demo(Path(directory), seed)
    else:
        with tempfile.TemporaryDirectory() as directory:
            measure_heads(Path(directory))
