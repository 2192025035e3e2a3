"""The test of every contrast in every voxel or feature, with its clusters, peaks and the data behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from neurosvm._utils.threads import limit_threads
from neurosvm._utils.typing import Array
from neurosvm.analysis.effects import EffectPanels, compute_effect_panels
from neurosvm.atlas import UNLABELLED
from neurosvm.dataset.study import Study
from neurosvm.learn.models import TABLE
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.cluster_table import build_cluster_rows
from neurosvm.vbm.hypotheses import Hypothesis, list_file_labels
from neurosvm.vbm.inference import InferenceOptions, VbmResult, infer_design
from neurosvm.vbm.peaks import build_peak_rows
from neurosvm.vbm.space import VoxelSpace

_MAX_EFFECT_PANELS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class ContrastTest:
    """One contrast in one tissue, or in a table.

    Attributes
    ----------
    hypothesis : Hypothesis
    label : str or None
        Its distinct name in files; None for the target of an analysis that names no contrast.
    tissue : str
        Such as "GM", or "table".
    result : VbmResult
    clusters, peaks : list of dict
        The rows of clusters.tsv and peaks.tsv; empty for a table.
    cluster_means : dict of int to ndarray of shape (samples,)
        The mean of the analysed values in each significant cluster.
    effects : EffectPanels or None
        Of the strongest features, or the first significant clusters, or else the first cluster.
    """

    hypothesis: Hypothesis
    label: str | None
    tissue: str
    result: VbmResult
    clusters: list[dict[str, Any]] = field(default_factory=list)
    peaks: list[dict[str, Any]] = field(default_factory=list)
    cluster_means: dict[int, Array] = field(default_factory=dict)
    effects: EffectPanels | None = None


@limit_threads()
def run_univariate_tests(study: Study, data: FeatureMatrix, space: VoxelSpace | None) -> list[ContrastTest]:
    """Test each contrast in every column, with one family-wise correction over all of them.

    Parameters
    ----------
    study : Study
        Gives the design and the settings.
    data : FeatureMatrix of shape (samples, features)
        From `open_study_data`.
    space : VoxelSpace or None
        The voxels that the columns are; None for a table.

    Returns
    -------
    list of ContrastTest
        By contrast, and then by tissue. Empty with `no_vbm`.
    """
    analysis = study.analysis
    glm = study.cohort.glm
    if glm is None:
        return []
    options = InferenceOptions(
        permutation_count=analysis.vbm_permutations,
        cluster_forming_p=analysis.cluster_threshold,
        tfce=analysis.tfce,
        seed=analysis.seed,
    )
    results = infer_design(data, glm, space, options, equal_variance=analysis.equal_variance)
    tests = []
    for hypothesis, label, result in zip(glm.hypotheses, list_file_labels(glm.hypotheses), results, strict=True):
        is_named = analysis.names_contrasts or hypothesis.is_follow_up
        test = ContrastTest(hypothesis=hypothesis, label=label if is_named else None, tissue=TABLE, result=result)
        if space is None:
            strongest = np.argsort(-np.abs(result.statistic), kind="stable")[:_MAX_EFFECT_PANELS]
            tests.append(
                _add_effects(
                    test,
                    study,
                    [
                        (study.features[index], values)
                        for index, values in zip(strongest, data.read(strongest).T, strict=True)
                    ],
                )
            )
        else:
            tests += [_describe_tissue(replace(test, tissue=tissue), study, data, space) for tissue in space.tissues]
    return tests


def _describe_tissue(test: ContrastTest, study: Study, data: FeatureMatrix, space: VoxelSpace) -> ContrastTest:
    columns = space.get_columns(test.tissue)
    result = test.result.select_columns(columns)
    tissue_space = space.select_tissue(test.tissue)
    directions = test.hypothesis.directions
    clusters = build_cluster_rows(result, tissue_space, directions, study.atlas)
    significant = [row for row in clusters if row["significant"]]

    means = {}
    responses = []
    for row in significant or clusters[:1]:
        voxels = columns.start + np.flatnonzero(result.cluster == row["cluster"])
        means[row["cluster"]] = data.take_columns(voxels) @ np.full(len(voxels), 1 / len(voxels))
        location = row["peak_region"]
        if location in (None, UNLABELLED):
            location = f"{row['peak_x']:g}, {row['peak_y']:g}, {row['peak_z']:g} mm"
        responses.append((f"{row['cluster']}: {location}", means[row["cluster"]]))
    test = replace(
        test,
        result=result,
        clusters=clusters,
        peaks=build_peak_rows(result, tissue_space, directions, study.atlas),
        cluster_means=means if significant else {},
    )
    return _add_effects(test, study, responses[:_MAX_EFFECT_PANELS])


def _add_effects(test: ContrastTest, study: Study, responses: Sequence[tuple[str, Array]]) -> ContrastTest:
    assert study.cohort.glm is not None
    if not responses or test.hypothesis.is_follow_up:
        return test
    return replace(test, effects=compute_effect_panels(study.cohort.glm, test.hypothesis, responses))
