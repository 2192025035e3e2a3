"""Time `participant` against the fastest peer stack, and check that ANTs can apply the saved warp.

usage: preprocessing.py PEER_PYTHON
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from common import add_scan, get_data_path, run_neurosvm, run_peer_stack

from neurosvm.atlas import SPACE, get_resource_path
from neurosvm.images import Volume, resample, resample_cubic
from neurosvm.io.nifti import read_channels, read_volume

ANTS_APPLY_SCRIPT = (
    "import ants, sys; template, scan, field, out = sys.argv[1:]; "
    "ants.apply_transforms(ants.image_read(template), ants.image_read(scan), [field]).to_file(out)"
)


def main(peer_python, work_directory):
    heads_directory = get_data_path("heads")
    scans = sorted(heads_directory.glob("sub-*/anat/*_T1w.nii.gz"))

    def run_without_cache(bids, *options):
        shutil.rmtree(work_directory / "out", ignore_errors=True)
        return run_neurosvm(bids, work_directory / "out", "participant", *options)

    run_without_cache(heads_directory)  # compiles the kernels, which happens once after installing
    neurosvm_usage = run_without_cache(heads_directory, "--nprocs", 1)
    peer_cpu_seconds = sum(
        sum(run_peer_stack(peer_python, scan, work_directory / "peer.nii").values()) for scan in scans
    )
    print(
        f"CPU s per scan: neurosvm {neurosvm_usage.cpu_seconds / len(scans):.2f}, "
        f"peer stack {peer_cpu_seconds / len(scans):.1f}, ratio {peer_cpu_seconds / neurosvm_usage.cpu_seconds:.1f}"
    )
    print(f"peak memory {neurosvm_usage.peak_gib:.2f} GiB")

    for scan in scans:
        subject = scan.parts[-3]
        warp_path = work_directory / "out" / subject / "anat" / f"{subject}_from-T1w_to-{SPACE}_mode-image_xfm.nii.gz"
        subprocess.run(
            [
                peer_python,
                "-c",
                ANTS_APPLY_SCRIPT,
                get_resource_path("t1_template.nii.gz"),
                scan,
                warp_path,
                work_directory / "ants.nii",
            ],
            check=True,
        )
        warp = read_channels(warp_path)
        ants_warped = read_volume(work_directory / "ants.nii").data
        absolute_error = np.abs(resample(read_volume(scan), warp.grid, warp.data).data - ants_warped)
        relative_error = np.percentile(absolute_error, 99.99) / ants_warped.max()
        print(f"{subject}: 99.99% of ANTs' warped voxels are within {relative_error:.1e}")

    for index in range(12):
        add_scan(work_directory / "twelve", index, nib.load(scans[index % len(scans)]))
    for name, options in (("12 scans", []), ("1 scan", ["--participant-label", 0])):
        one_core_seconds, two_core_seconds = (
            run_without_cache(work_directory / "twelve", *options, "--nprocs", count).wall_seconds for count in (1, 2)
        )
        speedup = one_core_seconds / two_core_seconds
        print(f"{name}: {one_core_seconds:.1f} s on one core, {two_core_seconds:.1f} s on two, ratio {speedup:.2f}")
    rerun = run_neurosvm(work_directory / "twelve", work_directory / "out", "participant", *options)
    print(f"nothing to do: {rerun.wall_seconds:.2f} s")

    head = Volume.from_image(nib.load(scans[0]))
    for spacing in (2, 1, 0.7, 0.5):
        add_scan(work_directory / "sizes", 0, resample_cubic(head, head.grid.with_spacing(spacing)).to_image())
        usage = run_without_cache(work_directory / "sizes", "--nprocs", 1)
        print(
            f"{spacing} mm, {spacing**-3:.2f} times the voxels: {usage.cpu_seconds:.1f} CPU s, {usage.peak_gib:.2f} GiB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], Path(directory))
