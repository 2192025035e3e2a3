"""The inputs of an analysis, collected and validated before any expensive computation."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from neurosvm import METHOD_VERSION, __version__
from neurosvm._utils.typing import Array
from neurosvm.atlas import Atlas
from neurosvm.dataset.cohort import Cohort
from neurosvm.dataset.loading import ScalingReference
from neurosvm.dataset.maps import Maps
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.settings import Analysis
from neurosvm.vbm.space import VoxelSpace


@dataclass(frozen=True, eq=False)
class Study:
    """A cohort with either `maps` and the `space` in which to read them, or the `features` of a table.

    Attributes
    ----------
    cohort : Cohort
        The samples and their design.
    analysis : Analysis
        The settings.
    maps : tuple of Maps
        One for each tissue.
    space : VoxelSpace or None
        The voxels to analyse.
    atlas : Atlas or None
        The regions that name them.
    features : tuple of str
        The feature columns of a table.
    values : ndarray of shape (samples, features) or None
        Their values, as float32.
    tiv_column : str or None
        The column of total intracranial volume that is adjusted for or divided by.
    is_mni : bool
        Whether the maps are in MNI space.
    tissue_maps : bool
        Whether they are tissue maps, and not another kind such as fMRI.
    scaling_reference : ScalingReference or None
        For `scale` within-group.
    method_version : int or None
        The preprocessing method of maps that neurosvm wrote.
    smoothness : float or None
        The FWHM in mm of the maps before smoothing, if it was measured.
    is_input_smoothed : bool
        Whether they are tissue maps that had been smoothed already.
    notes : tuple of str
        On how the maps or features were read.
    sessions : tuple of PreprocessedSession
        One for each sample, if neurosvm preprocessed the scans.
    measure_columns : dict of str to str
        The output column of each of their measures.
    command : tuple of str
        The arguments that, with `recipe`, repeat the run.
    recipe : dict
        The content of recipe.toml.
    fingerprint : str
        From `compute_fingerprint`, before the matrix is read.
    """

    cohort: Cohort
    analysis: Analysis
    maps: tuple[Maps, ...] = ()
    space: VoxelSpace | None = None
    atlas: Atlas | None = None
    features: tuple[str, ...] = ()
    values: Array | None = None
    tiv_column: str | None = None
    is_mni: bool = True
    tissue_maps: bool = False
    scaling_reference: ScalingReference | None = None
    method_version: int | None = None
    smoothness: float | None = None
    is_input_smoothed: bool = False
    notes: tuple[str, ...] = ()
    sessions: tuple[PreprocessedSession, ...] = ()
    measure_columns: dict[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    recipe: dict[str, object] = field(default_factory=dict)
    fingerprint: str = ""

    @property
    def shape(self) -> tuple[int, int]:
        """The (rows, features) of the matrix that is read, which has every row of `scaling_reference`."""
        row_count = len(self.scaling_reference.rows) if self.scaling_reference else len(self.cohort.design)
        return row_count, int(self.space.masks.sum()) if self.space else len(self.features)

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of every input that could change the analysis."""
        sources = (*self.maps, self.scaling_reference.maps) if self.scaling_reference else self.maps
        parts = [
            (__version__, METHOD_VERSION, str(self.analysis), self.features, self.tiv_column),
            (self.notes, self.cohort.notes),
            (self.cohort.ids, self.cohort.excluded, self.cohort.table_digest),
            [maps.list_keys() for maps in sources],
            (self.atlas and self.atlas.names, self.scaling_reference and self.scaling_reference.groups.tolist()),
        ]
        digest = hashlib.sha256(repr(parts).encode())
        if any(map(callable, self.analysis.kernel)):  # a change of its code cannot be detected
            digest.update(os.urandom(16))
        for array in (self.values, self.space and self.space.masks, self.atlas and self.atlas.labels.data):
            if array is not None:
                digest.update(np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()


def find_atlas_names_file(analysis: Analysis) -> Path | None:
    """Return `analysis.atlas_names`, or else the TSV file beside the label image, or None."""
    sibling = Path(analysis.atlas.removesuffix(".gz")).with_suffix(".tsv")
    return analysis.atlas_names or (sibling if sibling.exists() else None)
