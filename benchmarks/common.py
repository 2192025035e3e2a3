"""Helpers for the benchmarks. NEUROSVM_TEST_DATA is the directory of real scans."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from neurosvm.atlas import SPACE, get_resource_path, load_tissue_template
from neurosvm.dataset.maps import Maps, load_matrix
from neurosvm.vbm.masks import build_tissue_mask
from neurosvm.vbm.space import VoxelSpace


@dataclass
class ResourceUsage:
    """Resource usage of one command: CPU seconds, wall-clock seconds and peak resident memory."""

    cpu_seconds: float
    wall_seconds: float
    peak_gib: float


def get_data_path(*parts):
    """Return a path within the directory of real scans."""
    if "NEUROSVM_TEST_DATA" not in os.environ:
        sys.exit("set NEUROSVM_TEST_DATA to the directory of real scans")
    return Path(os.environ["NEUROSVM_TEST_DATA"], *parts)


def run_neurosvm(*arguments, allow_failure=False):
    """Run the command in a new process and return its `ResourceUsage`, including start-up."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "neurosvm", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status and not allow_failure:
        sys.exit(f"failed: {' '.join(command)}")
    return ResourceUsage(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 2**20)


def run_peer_stack(python, scan, output_path, *options):
    """Run peer_stack.py with the interpreter `python`, and return the CPU seconds of each step."""
    script = Path(__file__).with_name("peer_stack.py")
    command = [python, script, scan, get_resource_path("t1_template.nii.gz"), output_path, *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])


def add_scan(bids, label, image):
    """Save `image` as the T1w scan of subject `label` in the directory `bids`, and return its path."""
    path = bids / f"sub-{label}" / "anat" / f"sub-{label}_T1w.nii.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def read_sidecar(output_directory, label):
    """Read a subject's preprocessing sidecar."""
    return json.loads((output_directory / f"sub-{label}" / f"sub-{label}_preprocessing.json").read_text())


def get_modulated_path(output_directory, label, tissue="GM"):
    """Return the path of a subject's modulated map of `tissue`."""
    return output_directory / f"sub-{label}/anat/sub-{label}_space-{SPACE}_label-{tissue}_desc-modulated_probseg.nii.gz"


def subsample_maps(maps, space, step):
    """Keep every `step`th voxel along each axis; return the matrix and its voxel space."""
    is_kept = np.zeros(space.grid.shape, bool)
    is_kept[::step, ::step, ::step] = True
    coarse = VoxelSpace(space.masks[:, ::step, ::step, ::step], space.affine * [step, step, step, 1], space.tissues)
    return np.compress(space.apply_mask(is_kept), maps, axis=1), coarse


def load_real_maps(derivatives, tissues=("GM",)):
    """Load the smoothed maps of all subjects in `derivatives`; return the matrix, its voxel space and the labels."""
    labels = sorted(directory.parent.name.removeprefix("sub-") for directory in derivatives.glob("sub-*/anat"))
    grid = load_tissue_template().grid
    space = VoxelSpace(np.array([build_tissue_mask(tissue, grid) for tissue in tissues]), grid.affine, tissues)
    maps = [Maps(tuple(get_modulated_path(derivatives, label, tissue) for label in labels)) for tissue in tissues]
    return load_matrix(maps, space, 8), space, labels
