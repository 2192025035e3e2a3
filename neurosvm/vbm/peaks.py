"""The local maxima of a statistic map's clusters."""

from typing import Any

import numpy as np
from scipy import ndimage

from neurosvm.atlas import Atlas
from neurosvm.vbm.inference import ALPHA, VbmResult
from neurosvm.vbm.space import VoxelSpace

MIN_PEAK_DISTANCE_MM = 8
_MAX_PEAKS = 10_000


def build_peak_rows(
    result: VbmResult, space: VoxelSpace, directions: tuple[str, str], atlas: Atlas | None
) -> list[dict[str, Any]]:
    """List the local maxima of |t| or F within clusters that are at least 8 mm from any stronger one.

    Parameters
    ----------
    result : VbmResult
        The result in one tissue.
    space : VoxelSpace
        The voxels of that tissue only.
    directions : tuple of str
        The meaning of a positive statistic, and of a negative one.
    atlas : Atlas or None
        The source of the region names.

    Returns
    -------
    list of dict
        By cluster, and within it by falling statistic. A peak of a significant cluster counts as the stronger.
    """
    (tissue,) = space.tissues
    heights = np.abs(result.statistic) * (result.cluster > 0)
    is_maximum = np.zeros(len(heights), bool)
    for sign in np.unique(np.sign(result.statistic[heights > 0])):
        signed_heights = heights * (np.sign(result.statistic) == sign)
        neighbourhood_maxima = ndimage.maximum_filter(space.unmask(signed_heights)[tissue].data, 3, mode="constant")
        is_maximum |= (signed_heights > 0) & (signed_heights == space.apply_mask(neighbourhood_maxima))
    candidates = np.flatnonzero(is_maximum)
    cluster_p = result.p.get("clusterfwe", np.ones(len(heights)))
    candidates = candidates[np.lexsort((-heights[candidates], cluster_p[candidates] >= ALPHA))][:_MAX_PEAKS]

    coordinates = space.grid.get_coordinates(space.masks[0])
    peaks = []
    while len(candidates):
        peaks.append(candidates[0])
        distances = np.linalg.norm(coordinates[candidates] - coordinates[candidates[0]], axis=1)
        candidates = candidates[distances >= MIN_PEAK_DISTANCE_MM]

    region_labels = space.apply_mask(atlas.resample_to(space.grid)) if atlas and peaks else None
    rows = []
    for peak in sorted(peaks, key=lambda peak: result.cluster[peak]):
        x, y, z = coordinates[peak].round(1).tolist()
        p_values = {name: float(values[peak]) for name, values in result.p.items()}
        rows.append(
            {
                "tissue": tissue,
                "cluster": int(result.cluster[peak]),
                "direction": directions[int(result.statistic[peak] < 0)],
                "x": x,
                "y": y,
                "z": z,
                result.kind: float(result.statistic[peak]),
                "df": float(result.voxel_df[peak]),
                "effect_size": float(result.effect_size[peak]),
                "p_uncorrected": p_values["uncorrected"],
                "p_fdr": p_values["fdr"],
                "p_fwe": p_values.get("fwe"),
                "cluster_p_fwe": p_values.get("clusterfwe"),
                "region": atlas.names[region_labels[peak]] if atlas and region_labels is not None else None,
            }
        )
    return rows
