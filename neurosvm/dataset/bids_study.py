"""The study of `group`: planned from a BIDS directory, and completed once its scans are preprocessed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from neurosvm.atlas import load_tissue_template
from neurosvm.dataset.bids import Session, find_sessions
from neurosvm.dataset.cohort_builder import build_cohort, resolve_analysis, select_eligible
from neurosvm.dataset.formula_design import list_formula_columns
from neurosvm.dataset.maps import Maps
from neurosvm.dataset.participants import read_participants
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.study import Study
from neurosvm.dataset.tables import Table
from neurosvm.dataset.variables import get_column_name
from neurosvm.dataset.voxel_selection import build_voxel_space, read_atlas
from neurosvm.errors import InputError
from neurosvm.settings import Analysis, Scans

_QUALITY_COLUMNS = {"noise": "scan_noise", "contrast": "scan_contrast"}  # by measure; the groups are compared in them
_REPORTED_MEASURES = ("gm_ml", "wm_ml", "csf_ml", "tiv", "rating")


@dataclass(frozen=True, eq=False)
class BidsPlan:
    """The state of a study before its scans are preprocessed.

    Attributes
    ----------
    study : Study
        Without maps and measures.
    sessions : dict of int to Session
        The session of each of `samples.rows`.
    required_sessions : list of Session
        Those and, with `longitudinal`, the included participants' other sessions, which shape their templates too.
    table_path : Path
        The table of participants.
    samples : SampleTable
        Its included rows, in the cohort's order.
    """

    study: Study
    sessions: dict[int, Session]
    required_sessions: list[Session]
    table_path: Path
    samples: SampleTable


def plan_bids_study(bids_dir: Path, analysis: Analysis, scans: Scans) -> BidsPlan:
    """Run every check that needs no scan to be read.

    Parameters
    ----------
    bids_dir : Path
        The raw scans, with participants.tsv unless `analysis.participants` replaces it.
    analysis : Analysis
        The settings.
    scans : Scans
        Which scans to use.

    Returns
    -------
    BidsPlan
        For `complete_bids_study`.
    """
    sessions = find_sessions(bids_dir, scans)
    if analysis.scale == "within-group":
        raise InputError("`scale` within-group is for `analyze`, with several maps in each group")
    table_path = analysis.participants or bids_dir / "participants.tsv"
    samples = read_participants(
        bids_dir,
        table_path,
        sessions,
        scans.participant_label,
        is_repeated=bool(analysis.subject) or analysis.longitudinal,
    )
    planned_analysis = analysis
    if "tiv" not in samples.table:  # preprocessing measures it, so it is not a column yet
        covariates = tuple(term for term in analysis.covariates if get_column_name(term).lower() != "tiv")
        planned_analysis = replace(analysis, covariates=covariates)
    samples = select_eligible(samples, planned_analysis)
    analysis = resolve_analysis(samples, analysis)
    atlas = read_atlas(analysis)
    cohort = build_cohort(_add_placeholder_tiv(samples, analysis), resolve_analysis(samples, planned_analysis))
    space = build_voxel_space(analysis, load_tissue_template().grid, atlas)
    rows = set(samples.rows)
    subjects = set(samples.ids)
    return BidsPlan(
        study=Study(cohort, analysis, space=space, atlas=atlas, tissue_maps=True),
        sessions={row: sessions[row] for row in samples.rows},
        required_sessions=[
            session
            for row, session in enumerate(sessions)
            if row in rows or (analysis.longitudinal and session.subject in subjects)
        ],
        table_path=table_path,
        samples=samples.select_rows(cohort.rows),
    )


def complete_bids_study(plan: BidsPlan, preprocessed: Mapping[Session, PreprocessedSession]) -> Study:
    """Exclude the rejected scans, and add the maps, TIV and quality measures of the others.

    Parameters
    ----------
    plan : BidsPlan
        From `plan_bids_study`.
    preprocessed : mapping of Session to PreprocessedSession
        The result for each of `plan.required_sessions`.

    Returns
    -------
    Study
        Ready to be analysed.
    """
    analysis = plan.study.analysis
    table = plan.samples.table
    results = {row: preprocessed[session] for row, session in plan.sessions.items()}
    samples = plan.samples.exclude([results[row].failure for row in plan.samples.rows])
    measure_columns = {measure: _choose_column_name(table, measure) for measure in _REPORTED_MEASURES}
    tiv_column = measure_columns["tiv"]
    quality_columns = {measure: _choose_column_name(table, name) for measure, name in _QUALITY_COLUMNS.items()}
    samples = samples.assign_numbers(
        {
            name: [results[row].measures[measure] for row in samples.rows]
            for measure, name in ({"tiv": tiv_column} | quality_columns).items()
        }
    )
    # The table's own tiv column, once it is in the design, replaces the measured one as a covariate.
    names = (analysis.target or "", *map(get_column_name, analysis.covariates), *list_formula_columns(analysis))
    design_names = [name.casefold() for name in names]
    uses_table_tiv = tiv_column != "tiv" and "tiv" in design_names and not analysis.proportional
    cohort = build_cohort(
        samples,
        replace(analysis, no_tiv=True) if uses_table_tiv else analysis,
        tiv_column=tiv_column,
        background_columns=list(quality_columns.values()),
    )
    included = tuple(results[row] for row in cohort.rows)
    return replace(
        plan.study,
        cohort=cohort,
        maps=tuple(Maps(tuple(session.modulated_maps[tissue] for session in included)) for tissue in analysis.tissue),
        tiv_column=tiv_column,
        method_version=included[0].method_version,
        sessions=included,
        measure_columns=measure_columns,
    )


def _add_placeholder_tiv(samples: SampleTable, analysis: Analysis) -> SampleTable:
    """Let a formula that names TIV be checked before TIV is measured. Nothing is computed from these numbers."""
    if "tiv" in samples.table or "tiv" not in map(str.lower, list_formula_columns(analysis)):
        return samples
    subjects = np.unique(samples.ids, return_inverse=True)[1]
    return samples.assign_numbers(
        {"tiv": np.random.default_rng(0).uniform(1200, 1700, len(subjects))[subjects].tolist()}
    )


def _choose_column_name(table: Table, name: str) -> str:
    """Return `name` for a measured column, with a prefix if `table` has that name already."""
    return f"neurosvm_{name}" if name in table else name
