"""The tables, maps and summary of a normative model's deviations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import ndtr

from neurosvm._utils.threads import map_threads
from neurosvm.analysis.deviations import Deviations
from neurosvm.io.files import write_records, write_tsv
from neurosvm.io.nifti import write_volume
from neurosvm.learn.normative.scoring import Scores
from neurosvm.vbm.space import VoxelSpace


def write_deviations(directory: Path, deviations: Deviations, space: VoxelSpace | None) -> None:
    """Write deviations.tsv, deviation_summary.tsv and each sample's z-maps.

    Parameters
    ----------
    directory : Path
    deviations : Deviations
    space : VoxelSpace or None
        The voxels of its maps.
    """
    rows = (record for row in deviations.scored_rows for record in iter_feature_rows(deviations, row))
    columns = [*_identify_sample(deviations, 0), "feature", "z", "p_fwe", "centile", "value"]
    write_tsv(directory / "deviations.tsv", columns, rows)
    sample_rows = [build_sample_row(deviations, row) for row in range(len(deviations.ids))]
    write_records(directory / "deviation_summary.tsv", sample_rows)

    def write_maps(row: int) -> None:
        assert space is not None
        assert deviations.voxels is not None
        for tissue, volume in space.unmask(np.nan_to_num(deviations.voxels.z[row])).items():
            path = directory / "deviations" / f"{deviations.names[row]}_label-{tissue}_stat-z_statmap.nii.gz"
            write_volume(path, volume, space="mni" if deviations.model.is_mni else "aligned", intent=("z score", ()))

    list(map_threads(write_maps, deviations.scored_rows if space else []))


def iter_feature_rows(deviations: Deviations, row: int) -> Iterator[dict[str, Any]]:
    """Yield the part of deviations.tsv of the sample `row` of `deviations`, the largest |z| first."""
    identity = _identify_sample(deviations, row)
    order = deviations.rank_features(row)
    z = deviations.features.z[row].astype(float)
    numbers = np.c_[z, deviations.features.compute_p_fwe(row), 100 * ndtr(z), deviations.values[row]]
    for feature, (score, p_value, centile, value) in zip(order.tolist(), numbers[order].tolist(), strict=True):
        name = deviations.model.feature_names[feature]
        yield identity | {"feature": name, "z": score, "p_fwe": p_value, "centile": centile, "value": value}


def build_sample_row(deviations: Deviations, row: int) -> dict[str, Any]:
    """Build the line of deviation_summary.tsv for `row` of `deviations`: its largest deviation, or why it has none."""
    record = _identify_sample(deviations, row)
    record |= {"label": deviations.labels[row], "reference": "yes" if deviations.is_reference[row] else "no"}
    reason = deviations.reasons[row]
    if reason:
        return record | dict.fromkeys(("feature", "z", "p_fwe", "significant_features")) | {"reason": reason}
    feature, z, p_value, count = _summarise_row(deviations.features, row)
    record |= {
        "feature": deviations.model.feature_names[feature],
        "z": z,
        "p_fwe": p_value,
        "significant_features": count,
    }
    if deviations.voxels:
        _, z, p_value, count = _summarise_row(deviations.voxels, row)
        record |= {"voxel_z": z, "voxel_p_fwe": p_value, "significant_voxels": count}
    return record


def serialise_deviations(deviations: Deviations) -> dict[str, Any]:
    """Serialise the entry "normative" of summary.json for `deviations`."""
    model = deviations.model
    is_scored = np.array([not reason for reason in deviations.reasons])
    is_flagged = np.array([deviations.features.find_significant(row).any() for row in range(len(is_scored))])
    is_other = is_scored & ~deviations.is_reference
    reference_z = np.asarray(deviations.features.z)[deviations.is_reference].astype(float)
    return {
        "label": model.label,
        "formula": model.formula,
        "reference_subjects": len(model.features.maxima),
        "reference_z_mean": float(np.nanmean(reference_z)) if len(reference_z) else None,
        "reference_z_sd": float(np.nanstd(reference_z)) if len(reference_z) else None,
        "features": len(model.feature_names) - len(model.list_omitted_features()),
        "smallest_p": 1 / (1 + len(model.features.maxima)),
        "scored": int(is_other.sum()),
        "deviating": int((is_other & is_flagged).sum()),
    }


def _summarise_row(scores: Scores, row: int) -> tuple[int, float, float, int]:
    """Return the index, z and p-value of the largest deviation, and the number of significant ones."""
    peak = int(np.nanargmax(np.abs(scores.z[row])))
    return (
        peak,
        float(scores.z[row][peak]),
        float(scores.compute_p_fwe(row, peak)),
        int(scores.find_significant(row).sum()),
    )


def _identify_sample(deviations: Deviations, row: int) -> dict[str, Any]:
    """Where identifiers repeat or cannot name a file, "sample" is the start of the sample's file names."""
    identity = {"participant_id": deviations.ids[row]}
    return identity if deviations.names == deviations.ids else identity | {"sample": deviations.names[row]}
