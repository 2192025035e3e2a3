"""The quality report of each scan, and the cohort's table and outlier plot."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from neurosvm._utils.typing import Array
from neurosvm.analysis.quality import MIN_RELATIVE_SPREADS, OUTLIER_Z, SessionQuality
from neurosvm.images import Grid, Volume, resample
from neurosvm.report.pages import encode_data_url, render_template

_MEASURE_DESCRIPTIONS = {
    "noise": "Noise, as a fraction of white matter's intensity",
    "contrast": "Difference between grey and white matter, as a fraction of white matter's intensity",
    "bias": "Relative range of the bias field within the brain",
    "coverage": "Fraction of the brain inside the field of view",
    "template_fit": "Correlation of the normalised grey matter with the template",
    "voxel_mm": "Longest side of a voxel, mm",
    "gm_ml": "Grey matter, ml",
    "wm_ml": "White matter, ml",
    "csf_ml": "CSF, ml",
    "tiv": "Intracranial volume, ml",
}
_PIXEL_MM = 0.7
_SLICE_PIXELS = 270
_SLICE_CENTRE_MM = (0, -17, 8)
_CUTS_MM_BY_AXIS = {2: (-36, -12, 14, 46), 1: (-66, -30, -8, 30), 0: (-40, -20, 6, 30)}
_WHITE_MATTER_GREY_LEVEL = 205  # of 255; white matter is 1 in a corrected scan
_OUTLINE_COLOURS = ((240, 228, 66), (213, 94, 0), (86, 180, 233))  # skull, pial surface, white matter
_MAX_PLOTTED_Z = 7
_RATINGS = ("failed", "poor", "fair", "good")


@dataclass(frozen=True, kw_only=True)
class _ScanView:
    label: str
    participant_id: str
    page_path: str
    rating: str
    failure: str | None
    measures: Mapping[str, float]
    z_scores: Mapping[str, float]  # clipped to the plot; empty for a failed scan
    outlier_measures: tuple[str, ...]


def render_scan_report(
    label: str,
    corrected: Volume,
    tissues: Volume,
    pose: Array,
    measures: Mapping[str, float],
    rating: str,
    reasons: Sequence[str],
) -> str:
    """Render the quality report of one scan.

    Parameters
    ----------
    label : str
        Names the session.
    corrected : Volume
        The bias-corrected scan.
    tissues : Volume
        The fractions of GM, WM and CSF, of shape (3, x, y, z).
    pose : ndarray of shape (4, 4)
        From the template's world coordinates to the scan's.
    measures : mapping of str to float
        The quality measures, and the volumes in ml.
    rating : {"good", "fair", "poor"}
    reasons : sequence of str
        The measures that limit `rating`.

    Returns
    -------
    str
        Self-contained HTML.
    """
    buffer = io.BytesIO()
    _render_mosaic(corrected, tissues, pose).save(buffer, "JPEG", quality=88, subsampling=0)
    return render_template(
        "scan_quality.html",
        label=label,
        failure=None,
        mosaic_url=encode_data_url(buffer.getvalue(), "image/jpeg"),
        measures=measures,
        descriptions=_MEASURE_DESCRIPTIONS,
        rating=rating,
        limiting_measures=reasons,
    )


def render_failure_report(label: str, failure: str) -> str:
    """Render the report of a scan that was rejected.

    Parameters
    ----------
    label : str
        Names the session.
    failure : str
        The reason.

    Returns
    -------
    str
        Self-contained HTML.
    """
    return render_template("scan_quality.html", label=label, failure=failure)


def render_cohort_report(qualities: Sequence[SessionQuality], page_paths: Sequence[str]) -> str:
    """Render the quality measures of every scan, worst first: for review, as z-scores, and as a table.

    Parameters
    ----------
    qualities : sequence of SessionQuality
        Every session, the failed ones too.
    page_paths : sequence of str
        The report of each, relative to this page.

    Returns
    -------
    str
        HTML that links to those reports.
    """
    pairs = sorted(zip(qualities, page_paths, strict=True), key=lambda pair: _rank_quality(pair[0]))
    scans = [_build_scan_view(quality, path) for quality, path in pairs]
    measured_scans = [scan for scan in scans if scan.z_scores]
    return render_template(
        "cohort_quality.html",
        scans=scans,
        measured_scans=measured_scans,
        jitter=np.random.default_rng(0).uniform(-1, 1, len(measured_scans)),
        plotted_measures=list(MIN_RELATIVE_SPREADS),
        descriptions=_MEASURE_DESCRIPTIONS,
        outlier_z=OUTLIER_Z,
    )


def _rank_quality(quality: SessionQuality) -> tuple[int, float]:
    """A key that sorts the worst first. An outlier comes before every scan that is rated fair or good."""
    rank = _RATINGS.index(quality.session.rating or "failed")
    distance = max(map(abs, quality.z_scores.values()), default=0)
    return min(rank, _RATINGS.index("poor")) if quality.outlier_measures else rank, -distance


def _build_scan_view(quality: SessionQuality, page_path: str) -> _ScanView:
    session = quality.session
    return _ScanView(
        label="_".join(filter(None, (session.participant_id, session.session_id))),
        participant_id=session.participant_id,
        page_path=page_path,
        rating=session.rating or "failed",
        failure=session.failure,
        measures=session.measures,
        z_scores={name: float(np.clip(z, -_MAX_PLOTTED_Z, _MAX_PLOTTED_Z)) for name, z in quality.z_scores.items()},
        outlier_measures=quality.outlier_measures,
    )


def _render_mosaic(corrected: Volume, tissues: Volume, pose: Array) -> Image.Image:
    corrected = corrected.with_data(np.ascontiguousarray(corrected.data))  # copy once, and not for every slice
    rows = [
        np.hstack([_render_slice(corrected, tissues, pose, axis, cut_mm) for cut_mm in cuts_mm])
        for axis, cuts_mm in _CUTS_MM_BY_AXIS.items()
    ]
    mosaic = Image.fromarray(np.vstack(rows))
    canvas = ImageDraw.Draw(mosaic)
    for row, (axis, cuts_mm) in enumerate(_CUTS_MM_BY_AXIS.items()):
        side_label = "" if axis == 0 else "   L"
        for column, cut_mm in enumerate(cuts_mm):
            position = (column * _SLICE_PIXELS + 4, row * _SLICE_PIXELS + 2)
            canvas.text(position, f"{'xyz'[axis]} = {cut_mm}{side_label}", "white", font_size=13)
    return mosaic


def _render_slice(corrected: Volume, tissues: Volume, pose: Array, axis: int, cut_mm: float) -> Array:
    """Render a slice normal to the template's `axis` with tissue outlines, as uint8 RGB with left on the left."""
    horizontal_axis, vertical_axis = (other for other in range(3) if other != axis)
    affine = np.zeros((4, 4))
    affine[axis, 0] = 1
    affine[vertical_axis, 1] = -_PIXEL_MM
    affine[horizontal_axis, 2] = _PIXEL_MM
    affine[:, 3] = (*_SLICE_CENTRE_MM, 1)
    affine[axis, 3] = cut_mm
    affine[:, 3] -= (affine[:, 1] + affine[:, 2]) * _SLICE_PIXELS / 2
    grid = Grid((1, _SLICE_PIXELS, _SLICE_PIXELS), pose @ affine)
    grey_levels = np.clip(resample(corrected, grid).data[0] * _WHITE_MATTER_GREY_LEVEL, 0, 255).astype(np.uint8)
    pixels = np.repeat(grey_levels[..., None], 3, axis=2)
    gm, wm, csf = resample(tissues, grid).data[:, 0]
    for fraction, colour in zip((gm + wm + csf, gm + wm, wm), _OUTLINE_COLOURS, strict=True):
        is_inside = fraction > 0.5
        pixels[(is_inside != np.roll(is_inside, 1, 0)) | (is_inside != np.roll(is_inside, 1, 1))] = colour
    return pixels
