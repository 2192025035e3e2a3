"""The NIfTI maps of an analysis."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.analysis.results import AnalysisResults, get_feature_regions
from neurosvm.analysis.univariate import ContrastTest
from neurosvm.dataset.study import Study
from neurosvm.io.nifti import Intent, write_volume
from neurosvm.learn.models import ModelResult
from neurosvm.vbm.inference import ALPHA
from neurosvm.vbm.space import VoxelSpace

_MAX_LABEL_LENGTH = 30


def write_statmaps(directory: Path, study: Study, results: AnalysisResults) -> None:
    """Write each tissue's statistic maps, and each model's weight maps.

    Parameters
    ----------
    directory : Path
        The analysis's directory.
    study : Study
        Specifies whether the maps are in MNI space.
    results : AnalysisResults
        Of maps, not of a table.
    """
    space = results.space
    assert space is not None
    sform_name = "mni" if study.is_mni else "aligned"
    for test in results.tests:
        _write_test_maps(
            directory, space.select_tissue(test.tissue), sform_name, test, study.analysis.cluster_threshold
        )
    _write_maps(directory, space, sform_name, "desc-analysis_mask", np.ones(space.masks.sum(), bool))
    regions = get_feature_regions(study, space)
    for model in results.models:
        _write_model_maps(directory, space, sform_name, model, regions.indices)


def _write_test_maps(
    directory: Path, space: VoxelSpace, sform_name: str, contrast_test: ContrastTest, cluster_forming_p: float
) -> None:
    test = contrast_test.result
    entity = f"contrast-{contrast_test.label}_" if contrast_test.label else ""
    write = partial(_write_maps, directory, space, sform_name, prefix=entity)
    write(f"stat-{test.kind}_statmap", test.statistic, intent=(f"{test.kind.lower()} test", test.df))
    write("stat-effect_statmap", test.effect_size, intent=("estimate", ()))
    write("desc-clusters_dseg", test.cluster, intent=("label", ()))
    for correction, p_values in test.p.items():
        is_corrected = correction != "uncorrected"
        suffix = f"stat-p_desc-{correction}_statmap" if is_corrected else "stat-p_statmap"
        write(suffix, p_values.astype(np.float32), fill_value=1, intent=("p value", ()))
        write(f"desc-{correction}_mask", p_values < (ALPHA if is_corrected else cluster_forming_p))


def _write_model_maps(directory: Path, space: VoxelSpace, sform_name: str, model: ModelResult, regions: Array) -> None:
    write = partial(_write_maps, directory, space, sform_name, intent=("estimate", ()))
    model_entity = f"model-{model.name.replace('-', '')}"
    if model.selected is not None:
        write(f"{model_entity}_stat-selection_statmap", model.selected)
    for number, (maps, sides) in enumerate(zip(model.maps, model.spec.task.contrasts, strict=False), 1):
        label = "Vs".join(re.sub(r"[^a-zA-Z0-9]", "", side)[:_MAX_LABEL_LENGTH] for side in sides)
        entities = f"{model_entity}_contrast-{number}{label}" if len(model.maps) > 1 else model_entity
        write(f"{entities}_stat-weight_statmap", maps.weight)
        write(f"{entities}_stat-pattern_statmap", maps.pattern)
        write(f"{entities}_stat-regionweight_statmap", maps.average_by_region(regions))
        if maps.test:
            p_maps = {"fwe": maps.test.feature_p, "regionfwe": maps.test.region_p.astype(np.float32)[regions]}
            for correction, p_values in p_maps.items():
                write(f"{entities}_stat-p_desc-{correction}_statmap", p_values, fill_value=1, intent=("p value", ()))


def _write_maps(
    directory: Path,
    space: VoxelSpace,
    sform_name: str,
    suffix: str,
    values: Array,
    *,
    prefix: str = "",
    fill_value: float = 0,
    intent: Intent | None = None,
) -> None:
    for tissue, volume in space.unmask(values, fill_value).items():
        write_volume(directory / f"label-{tissue}_{prefix}{suffix}.nii.gz", volume, space=sform_name, intent=intent)
