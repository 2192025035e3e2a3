"""The table of a statistic map's clusters."""

from typing import Any

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.atlas import Atlas
from neurosvm.vbm.inference import ALPHA, VbmResult
from neurosvm.vbm.space import VoxelSpace

_MAX_LISTED_REGIONS = 5
_MIN_REGION_FRACTION = 0.005  # of a cluster's voxels


def build_cluster_rows(
    result: VbmResult, space: VoxelSpace, directions: tuple[str, str], atlas: Atlas | None
) -> list[dict[str, Any]]:
    """Describe each cluster of one tissue.

    Parameters
    ----------
    result : VbmResult
        The result in that tissue.
    space : VoxelSpace
        The voxels of that tissue only.
    directions : tuple of str
        The meaning of a positive statistic, and of a negative one.
    atlas : Atlas or None
        The source of the region names.

    Returns
    -------
    list of dict
        One row for each cluster, in order of decreasing mass. Peaks are in world coordinates, in mm. FWE p-values
        are None without permutations, and region names are None without `atlas`.
    """
    coordinates = space.grid.get_coordinates(space.masks[0])
    region_labels = space.apply_mask(atlas.resample_to(space.grid)) if atlas else None
    clustered_voxels = np.flatnonzero(result.cluster)
    clustered_voxels = clustered_voxels[np.argsort(result.cluster[clustered_voxels], kind="stable")]
    ends = np.cumsum(np.bincount(result.cluster[clustered_voxels]))
    rows = []
    for label, mass in enumerate(result.cluster_mass, 1):
        voxels = clustered_voxels[ends[label - 1] : ends[label]]
        peak = voxels[np.argmax(np.abs(result.statistic[voxels]))]
        peak_x, peak_y, peak_z = coordinates[peak].round(1).tolist()
        peak_p = {name: float(values[peak]) for name, values in result.p.items()}
        cluster_p = peak_p.get("clusterfwe")
        row = {
            "tissue": space.tissues[0],
            "cluster": label,
            "direction": directions[int(result.statistic[peak] < 0)],
            "peak_x": peak_x,
            "peak_y": peak_y,
            "peak_z": peak_z,
            f"peak_{result.kind}": float(result.statistic[peak]),
            "df": float(result.voxel_df[peak]),
            "peak_effect_size": float(result.effect_size[peak]),
            "peak_p_fwe": peak_p.get("fwe"),
            "peak_p_fdr": peak_p["fdr"],
            "voxels": len(voxels),
            "volume_ml": len(voxels) * space.grid.voxel_ml,
            "mass": float(mass),
            "p_fwe": cluster_p,
            "significant": None if cluster_p is None else cluster_p < ALPHA,
            "peak_region": None,
            "regions": None,
        }
        if atlas and region_labels is not None:
            row["peak_region"] = atlas.names[region_labels[peak]]
            row["regions"] = _describe_regions(region_labels[voxels], atlas)
        rows.append(row)
    return rows


def _describe_regions(labels: Array, atlas: Atlas) -> str:
    """The most frequent regions among a cluster's atlas `labels`, with their percentages."""
    fractions = np.bincount(labels) / len(labels)
    most_frequent = np.argsort(-fractions, kind="stable")[:_MAX_LISTED_REGIONS]
    return "; ".join(
        f"{atlas.names[label]} ({fractions[label]:.0%})"
        for label in most_frequent
        if fractions[label] > _MIN_REGION_FRACTION
    )
