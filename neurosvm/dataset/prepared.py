"""The study of `analyze`: externally preprocessed maps, or a table of features."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from neurosvm.dataset.cohort_builder import build_cohort, resolve_analysis, select_eligible
from neurosvm.dataset.feature_columns import read_feature_values, reject_target_recodings, select_features
from neurosvm.dataset.map_profiles import (
    check_scale,
    check_smoothness,
    find_mismatches,
    find_space_mismatch,
    profile_maps,
)
from neurosvm.dataset.measure_names import find_tiv_names
from neurosvm.dataset.patterns import ImageFinder
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.study import Study
from neurosvm.dataset.table_reader import read_table
from neurosvm.dataset.tables import Table
from neurosvm.dataset.variables import get_column_name
from neurosvm.dataset.voxel_selection import build_voxel_space, read_atlas
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.images import Volume
from neurosvm.settings import Analysis, Prepared
from neurosvm.vbm.masks import identify_tissue

SizeCheck = Callable[[Study], object]

_MIN_EARLY_CHECK_MAPS = 200
_MAP_OPTIONS = ("mask", "regions", "tfce", "cluster_threshold", "fwhm", "atlas", "atlas_names", "tissue")


def load_prepared_study(
    table: Path, prepared: Prepared, analysis: Analysis, check_size: SizeCheck | None = None
) -> Study:
    """Read and check a table of features, or a table and its maps.

    Parameters
    ----------
    table : Path
        One row for each sample.
    prepared : Prepared
        The pattern of the maps, or the feature columns; by default the table's numeric columns.
    analysis : Analysis
        The settings.
    check_size : callable, optional
        Called with a provisional study before many maps are read, so that it can refuse them early.

    Returns
    -------
    Study
        Ready to be analysed.

    Raises
    ------
    InputError
        If the table, the maps or the settings cannot be used.
    """
    main_table = read_table(table)
    samples = SampleTable.from_table(main_table, analysis.target)
    if analysis.participants:
        samples = samples.join(read_table(analysis.participants))
    tiv_column = _find_tiv_column(samples.table, prepared, analysis)
    if tiv_column and "tiv" not in samples.table:
        covariates = [
            tiv_column + term[len("tiv") :] if get_column_name(term).lower() == "tiv" else term
            for term in analysis.covariates
        ]
        analysis = replace(analysis, covariates=tuple(covariates))
    if prepared.images is None:
        return _build_table_study(samples, main_table, prepared, analysis, tiv_column)
    return _build_map_study(
        ImageFinder(prepared.images, samples, len(main_table)), samples, analysis, tiv_column, check_size
    )


def _find_tiv_column(table: Table, prepared: Prepared, analysis: Analysis) -> str | None:
    """Return the column that is adjusted for or divided by. One that is requested as a feature is not."""
    if prepared.tiv:
        name = table.get_name(prepared.tiv)
        return None if analysis.no_tiv else name
    names = find_tiv_names(table.names)
    if analysis.proportional and not names:
        raise InputError(f"`proportional` needs a column 'tiv' in {table.source}, or `tiv` COLUMN")
    is_feature = any(name in table and table.get_name(name) in names for name in prepared.features)
    if not names or analysis.no_tiv or (is_feature and not analysis.proportional):
        return None
    return table.get_name(names[0])


def _build_table_study(
    samples: SampleTable, main_table: Table, prepared: Prepared, analysis: Analysis, tiv_column: str | None
) -> Study:
    is_given = {name: getattr(analysis, name) != getattr(Analysis, name) for name in _MAP_OPTIONS}
    reject_unused_options(is_given | {"scale": analysis.scale == "within-group"}, "maps, which need `images`")
    features = select_features(samples, main_table, prepared, analysis)
    samples = select_eligible(samples, analysis, [tiv_column, *features] if tiv_column else features)
    analysis = resolve_analysis(samples, analysis)
    cohort = build_cohort(samples, analysis, tiv_column=tiv_column, features=features)
    # Columns are selected first, so that the index of names is not rebuilt.
    feature_samples = replace(samples, table=samples.table.select(features)).select_rows(cohort.rows)
    values = read_feature_values(feature_samples.table)
    if analysis.target and analysis.compares_groups:
        reject_target_recodings(feature_samples.table, cohort.design.target, values)
    notes = tuple(note for note in samples.table.list_notes() if note not in cohort.notes)
    return Study(cohort, analysis, features=features, values=values, tiv_column=tiv_column, notes=notes)


def _build_map_study(
    finder: ImageFinder, samples: SampleTable, analysis: Analysis, tiv_column: str | None, check_size: SizeCheck | None
) -> Study:
    if len(analysis.tissue) > 1:
        raise InputError("`images` takes the maps of one tissue")
    samples_with_images = finder.exclude_unmatched(samples)
    samples = select_eligible(samples_with_images, analysis, [tiv_column] if tiv_column else [])
    analysis = resolve_analysis(samples, analysis)
    cohort = build_cohort(samples, analysis, tiv_column=tiv_column, allow_trials=True)
    samples = samples.select_rows(cohort.rows)
    maps = finder.find_maps(samples)
    reference = None
    if analysis.scale == "within-group" and analysis.cv_group:
        if not cohort.design.varies_within_groups:
            raise InputError(f"`scale` within-group would remove the effect: each '{analysis.cv_group}' has one label")
        reference = finder.build_scaling_reference(samples_with_images, analysis.cv_group)
    grid = maps.read_grid()

    def build_study(typical_index: int) -> Study:
        """The map at `typical_index` determines the space and the tissue of the cohort."""
        study = Study(cohort, analysis, maps=(maps,), tiv_column=tiv_column, scaling_reference=reference)
        return _add_space(study, maps.open_reader(grid)(typical_index))

    if check_size and len(maps) >= _MIN_EARLY_CHECK_MAPS and not maps.volumes:
        try:
            provisional = build_study(0)
        except InputError:  # the first map may be the one that does not match the rest
            pass
        else:
            if provisional.tissue_maps:
                check_size(provisional)
    profiles = profile_maps(maps, grid)
    study = build_study(profiles.compute_distances()[0])
    tissue = study.tissue_maps
    check_smoothness(profiles)
    if reference is None:
        check_scale(profiles, tissue_maps=tissue)
    if tissue and profiles.is_smoothed and analysis.fwhm is None:
        raise InputError(
            f"the maps, such as {maps.describe(0)}, are smoothed already (about {profiles.typical_smoothness:.0f} mm "
            "FWHM); give `fwhm` 0 to analyse them as they are, or state the further smoothing"
        )
    mismatches = find_mismatches(profiles) if tissue else []
    notes = [f"{reason}. It was excluded." for reason in mismatches if reason]
    if notes:
        samples = samples.exclude(mismatches)
        cohort = build_cohort(samples, analysis, tiv_column=tiv_column, allow_trials=True)
        maps = finder.find_maps(samples.select_rows(cohort.rows))

    return replace(
        study,
        cohort=cohort,
        maps=(maps,),
        smoothness=profiles.typical_smoothness,
        is_input_smoothed=tissue and profiles.is_smoothed,
        notes=(*notes, *study.notes),
        recipe={"images": finder.absolute_pattern},
    )


def _add_space(study: Study, typical_map: Volume) -> Study:
    analysis = study.analysis
    mni_mismatch = find_space_mismatch(study.maps[0], typical_map)
    tissue = None if mni_mismatch else identify_tissue(typical_map)
    notes = []
    atlas = None if mni_mismatch and analysis.has_bundled_atlas else read_atlas(analysis)
    if atlas is None:
        reject_unused_options({"atlas": analysis.atlas.lower() != "aal"}, f"maps in MNI space, and {mni_mismatch}")
        notes.append(f"The maps are not taken to be in MNI space, so no AAL names are given: {mni_mismatch}.")
    if tissue and tissue != analysis.tissue[0]:
        notes.append(f"The maps look like {tissue}, and were analysed within that tissue.")
        analysis = replace(analysis, tissue=(tissue,))
    return replace(
        study,
        analysis=analysis,
        space=build_voxel_space(analysis, typical_map.grid, atlas, tissue_maps=bool(tissue)),
        atlas=atlas,
        is_mni=not mni_mismatch,
        tissue_maps=bool(tissue),
        notes=tuple(notes),
    )
