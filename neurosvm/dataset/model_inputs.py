"""What a saved model requires of new data, and the checks of new maps against that."""

from dataclasses import dataclass

from neurosvm.dataset.map_profiles import (
    MapProfiles,
    check_scale,
    check_smoothness,
    differs_in_smoothness,
    find_mismatches,
    find_space_mismatch,
    is_smoothed,
    profile_maps,
)
from neurosvm.dataset.maps import Maps
from neurosvm.errors import InputError
from neurosvm.images import Grid, compute_fov_mask
from neurosvm.vbm.space import VoxelSpace
from neurosvm.vbm.terms import Term

_MAX_OUTSIDE_FRACTION = 0.005  # of the model's voxels, which lie at the edge of its mask


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelInputs:
    """The input requirements of a trained model.

    Attributes
    ----------
    target : str
        The target's column.
    levels : tuple of str
        Its levels; empty if it is numeric.
    features : tuple of str
        The feature columns, for a model of a table.
    terms : tuple of Term
        The covariates.
    space : VoxelSpace or None
        The voxels, for a model of maps.
    fwhm : float
        The smoothing in training, in mm.
    tiv_column : str or None
        The column of total intracranial volume.
    proportional : bool
        Whether each row is divided by it.
    standardise_within : str or None
        The column of the groups within which maps are standardised.
    tissue_maps : bool
        Whether the maps are tissue maps.
    smoothness : float or None
        The FWHM in mm of the training maps before smoothing, if it was measured.
    has_domain : bool
        Whether the model detects rows outside the range of its training data.
    """

    target: str
    levels: tuple[str, ...]
    features: tuple[str, ...]
    terms: tuple[Term, ...]
    space: VoxelSpace | None
    fwhm: float
    tiv_column: str | None
    proportional: bool
    standardise_within: str | None
    tissue_maps: bool
    smoothness: float | None
    has_domain: bool

    @property
    def feature_count(self) -> int:
        """The number of voxels or columns."""
        return int(self.space.masks.sum()) if self.space else len(self.features)

    def needs_resampling(self, grid: Grid) -> bool:
        """Return whether maps on `grid` differ from the model's voxels by more than their order of storage."""
        return self.space is not None and grid.find_orientation(self.space.grid) is None


def check_maps(model: ModelInputs, maps: Maps, fwhm: float | None) -> list[str | None]:
    """Check the grid, smoothness and scale of `maps` for `model` and `fwhm`. Return each one's reason for exclusion."""
    assert model.space is not None
    profiles = profile_maps(maps, maps.read_grid())
    is_resampled = model.needs_resampling(profiles.grid)
    if is_resampled:
        _check_resampling(maps, profiles, model.space)
    check_smoothness(profiles)
    # Coarser voxels alone make unsmoothed maps smoother.
    if model.smoothness is None or (
        is_resampled and model.tissue_maps and not is_smoothed(model.smoothness, model.space.grid)
    ):
        is_mismatched = model.tissue_maps and profiles.is_smoothed
    else:
        is_mismatched = differs_in_smoothness(model.smoothness, profiles.typical_smoothness)
    if is_mismatched and fwhm is None:
        training = "were unsmoothed" if model.smoothness is None else f"had {model.smoothness:.1f} mm"
        raise InputError(
            f"the maps, such as {maps.describe(0)}, have a smoothness of about {profiles.typical_smoothness:.1f} mm "
            f"FWHM. The training maps {training}, and were then smoothed by {model.fwhm:g} mm; give the "
            "`fwhm` that makes these as smooth, which is 0 if they have had that smoothing"
        )
    if not model.has_domain and not model.standardise_within:  # the domain check detects a map in other units
        check_scale(profiles, tissue_maps=model.tissue_maps)
    return find_mismatches(profiles) if model.tissue_maps else [None] * len(maps)


def _check_resampling(maps: Maps, profiles: MapProfiles, space: VoxelSpace) -> None:
    """Refuse `maps` on another grid, unless they are in MNI space and cover the model's voxels."""
    mismatch = find_space_mismatch(maps, maps.open_reader(profiles.grid)(profiles.compute_distances()[0]))
    if mismatch:
        raise InputError(
            f"{maps.paths[0]} is not on the grid of the model, and only maps in MNI space are resampled: {mismatch}"
        )
    outside_fraction = 1 - space.apply_mask(compute_fov_mask(profiles.grid, space.grid)).mean()
    if outside_fraction > _MAX_OUTSIDE_FRACTION:
        raise InputError(
            f"{maps.paths[0]} lacks {outside_fraction:.1%} of the model's voxels; it needs a larger bounding box"
        )
