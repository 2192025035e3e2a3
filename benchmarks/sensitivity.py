"""Shrink regions of a real head by known amounts, add independent noise, and measure the loss that each tool recovers.

usage: sensitivity.py PEER_PYTHON PLOT.png
"""

import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from common import add_scan, get_data_path, get_modulated_path, run_neurosvm, run_peer_stack
from matplotlib.figure import Figure
from nibabel.affines import apply_affine
from scipy import fft, ndimage

from neurosvm.atlas import SPACE, load_atlas, load_tissue_template
from neurosvm.images import FWHM_PER_SIGMA, Volume, resample_cubic, smooth_volume
from neurosvm.io.nifti import read_channels
from neurosvm.preprocess.registration.warp import compute_jacobian

LOSSES = (0, 0.05, 0.1, 0.2)
REGIONS = ("Hippocampus_L", "Frontal_Mid_R", "Precuneus_L", "Temporal_Mid_R")  # far apart


def compute_atrophy_displacements(region, grid, loss):
    """Solve a Poisson problem for displacements that scale volumes by 1 - loss in `region` and by 1 outside it."""
    wavenumbers = np.meshgrid(
        *(2 * np.pi * fft.fftfreq(n, d) for n, d in zip(grid.shape, grid.spacing, strict=True)),
        indexing="ij",
        sparse=True,
    )
    squared_norm = sum(wavenumber**2 for wavenumber in wavenumbers)
    squared_norm[0, 0, 0] = np.inf
    potential = -fft.fftn(region * 3 * ((1 - loss) ** (-1 / 3) - 1)) / squared_norm
    gradient = np.array([fft.ifftn(1j * wavenumber * potential).real for wavenumber in wavenumbers])
    return np.tensordot(grid.affine[:3, :3] / grid.spacing, gradient, 1).astype("f4")


def main(peer_python, plot_path, work_directory):
    bids = work_directory / "bids"
    output_directory = work_directory / "out"
    rng = np.random.default_rng(0)
    head = Volume.from_image(nib.load(next(get_data_path("heads").glob("sub-*/anat/*0001_T1w.nii.gz"))))
    add_scan(bids, "clean", head.to_image())
    run_neurosvm(bids, output_directory, "participant")
    warp = read_channels(output_directory / f"sub-clean/anat/sub-clean_from-T1w_to-{SPACE}_mode-image_xfm.nii.gz")
    atlas = load_atlas()
    regions = {name: atlas.labels.data == atlas.names.index(name) for name in REGIONS}
    native_masks = {}
    for name, region in regions.items():
        points = apply_affine(np.linalg.inv(head.affine), warp.grid.get_coordinates(region) + warp.data[:, region].T)
        native_masks[name] = np.zeros(head.grid.shape, bool)
        native_masks[name][tuple(np.rint(points).astype(int).T)] = True
    # A margin, so that the region of either tool's own registration lies within the atrophy mask.
    atrophy_mask = ndimage.gaussian_filter(
        ndimage.binary_dilation(sum(native_masks.values()), iterations=4).astype("f4"), 1
    )
    wm_intensity = np.percentile(head.data[atrophy_mask > 0.5], 90)

    true_losses = []
    peer_maps = []
    for index, loss in enumerate(LOSSES):
        displacements = compute_atrophy_displacements(atrophy_mask, head.grid, loss)
        volume_ratios = 1 / compute_jacobian(head.with_data(displacements))
        true_losses.append([1 - volume_ratios[region].mean() for region in native_masks.values()])
        # Every scan is shifted off the voxel centres, so that all have the same interpolation error.
        signal = resample_cubic(head, head.grid, displacements + np.float32(0.3)).data
        noise = 0.02 * wm_intensity * rng.standard_normal((2, *signal.shape), "f4")
        scan = add_scan(bids, index, head.with_data(np.hypot(signal + noise[0], noise[1]).astype("f4")).to_image())
        peer_maps.append(work_directory / f"peer{index}.nii")
        run_peer_stack(peer_python, scan, peer_maps[-1])
    run_neurosvm(bids, output_directory, "participant")

    distant_gm_mask = (ndimage.distance_transform_edt(sum(regions.values()) == 0) * 1.5 > 20) & (
        load_tissue_template().data[0] > 0.3
    )
    figure = Figure(figsize=(11, 3), layout="constrained")
    true_losses = 100 * np.array(true_losses)
    axes = figure.subplots(1, len(REGIONS), sharey=True)
    for tool, paths, colour in (
        ("neurosvm", [get_modulated_path(output_directory, i) for i in range(len(LOSSES))], "#0072b2"),
        ("peer stack", peer_maps, "#d55e00"),
    ):
        maps = [Volume.from_image(nib.load(path)) for path in paths]
        for axis, (name, region), region_losses in zip(axes, regions.items(), true_losses.T, strict=True):
            recovered = np.array(
                [100 * (1 - gm_map.data[region].sum() / maps[0].data[region].sum()) for gm_map in maps]
            )
            print(f"{tool:10} {name:14} true {region_losses[1:].round(1)} recovered {recovered[1:].round(1)}")
            axis.plot(region_losses, recovered, "o-", color=colour, label=tool)
            axis.set(title=name, xlabel="True loss (%)", ylabel="Recovered loss (%)")
        baseline, *atrophied = (smooth_volume(gm_map, 8 / FWHM_PER_SIGMA).data[distant_gm_mask] for gm_map in maps)
        false_change = np.round([100 * np.abs(gm_map - baseline).mean() / baseline.mean() for gm_map in atrophied], 2)
        print(f"{tool:10} false change elsewhere (%): {false_change}")
    for axis in axes:
        axis.axline((0, 0), slope=1, color="0.7", linestyle=":")
    axes[0].legend(frameon=False)
    figure.savefig(plot_path, dpi=110)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(*sys.argv[1:], Path(directory))
