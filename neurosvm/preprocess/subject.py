"""Subject level: bring the sessions of one subject onto one grid, and average them into the subject's template."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurosvm.errors import ScanError
from neurosvm.images import Volume, compute_fov_mask, prevent_aliasing, resample_cubic
from neurosvm.preprocess.conform import conform_scan
from neurosvm.preprocess.longitudinal.alignment import align_sessions

_CENTRAL_FRACTION = 0.4  # of the grid along each axis: a box inside the brain


@dataclass(frozen=True, eq=False)
class SubjectTemplate:
    """The result of `build_subject_template`.

    Attributes
    ----------
    average : Volume of shape (x, y, z)
        The mean of `sessions`.
    sessions : dict of str to Volume of shape (x, y, z)
        Each accepted session on that grid and intensity scale, by name. Beyond its field of view it equals `average`.
    failures : dict of str to str
        Why each other session was rejected.
    """

    average: Volume
    sessions: dict[str, Volume]
    failures: dict[str, str]


def build_subject_template(scans: Sequence[Volume], names: Sequence[str]) -> SubjectTemplate:
    """Resample every session once, into the space midway between them, and average them.

    Parameters
    ----------
    scans : sequence of Volume of shape (x, y, z)
        The raw scan of each session.
    names : sequence of str
        Their names, for messages.

    Returns
    -------
    SubjectTemplate

    Raises
    ------
    ScanError
        If no head is that of most sessions, or only some sessions are skull-stripped.
    """
    scans = [conform_scan(scan) for scan in scans]
    alignment = align_sessions(scans)
    if not alignment.transforms:
        raise ScanError(
            f"{' and '.join(sorted(names))} do not show the same head (their folding correlates by "
            f"{min(alignment.correlations):.2f} after alignment); check which participant each scan belongs to"
        )
    stripped_names = [names[index] for index in alignment.transforms if alignment.skull_stripped[index]]
    if 0 < len(stripped_names) < len(alignment.transforms):
        raise ScanError(f"only {' and '.join(sorted(stripped_names))} is skull-stripped, which would pass for a change")

    grid = alignment.grid
    centre = tuple(
        slice(int(length * (1 - _CENTRAL_FRACTION) / 2), int(length * (1 + _CENTRAL_FRACTION) / 2))
        for length in grid.shape
    )
    images = {}
    fov_masks = {}
    for index, transform in alignment.transforms.items():
        scan = scans[index].apply_transform(np.linalg.inv(transform))
        image = resample_cubic(prevent_aliasing(scan, grid), grid).data
        images[names[index]] = image / image[centre].mean()
        fov_masks[names[index]] = compute_fov_mask(scan.grid, grid)
    coverage = np.maximum(sum(mask.astype(np.float32) for mask in fov_masks.values()), 1)
    average = Volume(sum(image * fov_masks[name] for name, image in images.items()) / coverage, grid.affine)
    return SubjectTemplate(
        average=average,
        sessions={
            name: average.with_data(np.where(fov_masks[name], image, average.data)) for name, image in images.items()
        },
        failures={
            name: f"{name} does not show the same head as the participant's other sessions (its folding correlates by "
            f"{alignment.correlations[index]:.2f} after alignment)"
            for index, name in enumerate(names)
            if index not in alignment.transforms
        },
    )
