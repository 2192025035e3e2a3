"""The report's section on a normative model, and the page of each sample outside its reference."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.threads import map_threads
from neurosvm.analysis.deviations import Deviations
from neurosvm.learn.normative.scoring import Scores
from neurosvm.outputs.deviations import build_sample_row, iter_feature_rows, serialise_deviations
from neurosvm.outputs.tables import Rows
from neurosvm.report.brain_figures import BrainMap, render_slices
from neurosvm.report.centiles import render_centile_chart
from neurosvm.report.pages import encode_data_url, render_template
from neurosvm.report.tables import MAX_SAMPLE_ROWS
from neurosvm.vbm.space import VoxelSpace

_CHART_COUNT = 6
_MAX_FEATURE_ROWS = 40
_Z_LIMIT = 5  # of the colour scale, which all pages share


@dataclass(frozen=True, kw_only=True)
class NormativeView:
    """A normative model and its scores.

    Attributes
    ----------
    summary : dict
        From `serialise_deviations`.
    variance_factors : list of str
        The variables on which the variance depends.
    has_voxels : bool
    rows : list of dict
        Of deviation_summary.tsv, for the samples outside the reference, with their "page"; the lowest p-value first.
    extreme_reference : dict or None
        The row of the reference subject with the largest deviation.
    chart : bytes
        The centiles of the features in which those samples deviate most, as SVG.
    """

    summary: dict[str, Any]
    variance_factors: list[str]
    has_voxels: bool
    rows: Rows
    extreme_reference: dict[str, Any] | None
    chart: bytes

    @property
    def chart_url(self) -> str:
        """`chart` as a data URL."""
        return encode_data_url(self.chart, "image/svg+xml")


def build_normative_view(deviations: Deviations) -> NormativeView:
    """Build the view of `deviations`."""
    other_rows = _list_page_rows(deviations)
    records = [build_sample_row(deviations, row) for row in range(len(deviations.ids))]
    rows: Rows = [records[row] | {"page": f"{deviations.names[row]}.html"} for row in other_rows]
    rows.sort(key=lambda record: -abs(record["z"]))
    reference_records = [records[row] for row in deviations.scored_rows if deviations.is_reference[row]]
    mean_z = np.nan_to_num(np.asarray(deviations.features.z)[other_rows or deviations.scored_rows]).mean(axis=0)
    modelled = np.flatnonzero(deviations.model.features.distribution.deviations)
    features = modelled[np.argsort(-np.abs(mean_z[modelled]), kind="stable")[:_CHART_COUNT]].tolist()
    covariates = np.hstack([np.zeros((len(records), 1)), *deviations.columns.values()])[deviations.scored_rows]
    distances = np.square((covariates - covariates.mean(axis=0)) / covariates.std(axis=0).clip(1e-12)).sum(axis=1)
    basis = deviations.model.features.distribution.basis
    return NormativeView(
        summary=serialise_deviations(deviations),
        variance_factors=[name for name in (basis.age, basis.site) if name],
        has_voxels=deviations.voxels is not None,
        rows=rows[:MAX_SAMPLE_ROWS],
        extreme_reference=max(reference_records, key=lambda record: abs(record["z"]), default=None),
        chart=render_centile_chart(
            deviations, features, other_rows, deviations.scored_rows[distances.argmin()]
        ).encode(),
    )


def render_deviation_report(deviations: Deviations, excluded: Sequence[tuple[str, str]], warnings: list[str]) -> str:
    """Render the report of `predict` for `deviations`, with the `excluded` samples and the `warnings`."""
    view = build_normative_view(deviations)
    return render_template("predicted_deviations.html", normative=view, excluded=excluded, warnings=warnings)


def render_sample_pages(deviations: Deviations, space: VoxelSpace | None) -> dict[str, bytes]:
    """Render a page for each sample of `deviations` outside the reference, by path. `space` holds their voxels."""

    def render_page(row: int) -> bytes:
        features = deviations.rank_features(row)[:_CHART_COUNT].tolist()
        chart = render_centile_chart(deviations, features, [row], row)
        return render_template(
            "sample_deviations.html",
            name=deviations.names[row] if deviations.ids.count(deviations.ids[row]) > 1 else deviations.ids[row],
            sample=build_sample_row(deviations, row),
            model=deviations.model,
            covariates=deviations.describe_covariates(row),
            feature_count=len(deviations.rank_features(row)),
            is_extrapolated=deviations.is_extrapolated(row),
            rows=list(islice(iter_feature_rows(deviations, row), _MAX_FEATURE_ROWS)),
            chart_url=encode_data_url(chart.encode(), "image/svg+xml"),
            maps=_render_maps(deviations.voxels, row, space, deviations.model.is_mni)
            if deviations.voxels and space
            else [],
            z_limit=_Z_LIMIT,
        ).encode()

    rows = _list_page_rows(deviations)
    pages = {}
    with create_progress_bar("Pages", len(rows)) as bar:
        for row, page in zip(rows, map_threads(render_page, rows), strict=True):
            pages[f"deviations/{deviations.names[row]}.html"] = page
            bar.update(1)
    return pages


def _list_page_rows(deviations: Deviations) -> list[int]:
    return [row for row in deviations.scored_rows if not deviations.is_reference[row]]


def _render_maps(voxels: Scores, row: int, space: VoxelSpace, is_mni: bool) -> list[dict[str, Any]]:
    """Render each tissue's z-map, on slices that include its peak."""
    significant = space.unmask(voxels.find_significant(row))
    maps = []
    for tissue, volume in space.unmask(np.nan_to_num(voxels.z[row])).items():
        peak = np.unravel_index(np.abs(volume.data).argmax(), volume.data.shape)
        x, y, z, _ = (volume.affine @ [*peak, 1]).tolist()
        brain_map = BrainMap(volume, "z", is_mni, significant[tissue], ((x, y, z),))
        pixels, titles = render_slices(brain_map, _Z_LIMIT)
        jpeg = io.BytesIO()
        Image.fromarray(pixels).save(jpeg, "JPEG", quality=80)
        maps.append({"tissue": tissue, "url": encode_data_url(jpeg.getvalue(), "image/jpeg"), "titles": titles})
    return maps
