"""The immutable settings of a run.

Each field is the option of the same name, and its declaration holds its description and its valid values. A constructor
raises `InputError` for an invalid value or combination.
"""

# ruff: noqa: RUF009  (`declare_option` returns a dataclass field)

import math
import re
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

from neurosvm._utils.allocation import get_available_cpus, get_available_memory
from neurosvm.errors import InputError, reject_unused_options, require_option
from neurosvm.settings.coercion import coerce_fields
from neurosvm.settings.declaration import (
    AT_LEAST_ONE,
    OPEN_UNIT_INTERVAL,
    Constraint,
    Section,
    declare_option,
    validate_fields,
)
from neurosvm.settings.method import Method, parse_pipeline

TISSUES = ("GM", "WM")
CV_SCHEMES = ("loo", "plain-loo", "kfold", "repeated-kfold", "holdout", "logo")
MAX_PERMUTATIONS = 100_000
DEFAULT_FWHM = 8.0  # mm

_FWHM_RANGE = Constraint.from_range(0, 30, unit="mm")
_UNIVARIATE_OPTIONS = ("formula", "contrast", "equal_variance", "cluster_threshold", "tfce")
_VALIDATION_OPTIONS = ("compare", "cv", "folds", "test_size", "draws", "harmonize", "model_permutations")


def check_fwhm(fwhm: float | None) -> None:
    """Validate a smoothing width that is not part of an `Analysis`.

    Parameters
    ----------
    fwhm : float or None
        Full width at half maximum, in mm.

    Raises
    ------
    InputError
        If `fwhm` is out of range.
    """
    require_option(fwhm is None or _FWHM_RANGE.predicate(fwhm), "fwhm", _FWHM_RANGE.description)


@dataclass(frozen=True, kw_only=True)
class Scans:
    """The selection of scans from a BIDS directory."""

    participant_label: tuple[str, ...] = declare_option(
        (), Section.SCANS, "only these participants, with or without sub-", metavar="LABEL"
    )
    session_label: tuple[str, ...] = declare_option(
        (), Section.SCANS, "only these sessions, with or without ses-", metavar="LABEL"
    )
    bids_filter_file: Path | None = declare_option(
        None, Section.SCANS, 'JSON such as {"t1w": {"acquisition": "mprage"}}'
    )
    longitudinal: bool = declare_option(
        False, Section.SCANS, "measure each session against its subject's own template; group then analyses them all"
    )

    def __post_init__(self) -> None:
        coerce_fields(self)
        validate_fields(self)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """The source of the features of a table's rows: maps that were computed elsewhere, or columns."""

    images: str | None = declare_option(
        None, Section.MAPS, "each row's map, as 'mri/mwp1{participant_id}*.nii', or one 4D image", metavar="PATTERN"
    )
    features: tuple[str, ...] = declare_option(
        (),
        Section.FEATURES,
        "columns or globs to classify on (default: the numeric columns without another role)",
        metavar="COLUMN",
    )
    tiv: str | None = declare_option(
        None,
        Section.FEATURES,
        "the column of intracranial volume (default: tiv, eTIV, ICV or a similar name)",
        metavar="COLUMN",
    )

    def __post_init__(self) -> None:
        coerce_fields(self)
        validate_fields(self)
        require_option(not (self.images and self.features), "features", "given without `images`")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The execution settings, which never change a result."""

    nprocs: int = declare_option(
        MISSING,
        Section.RUNNING,
        "cores to use (default: all that are available)",
        constraint=AT_LEAST_ONE,
        default_factory=get_available_cpus,
    )
    mem_gb: float | None = declare_option(
        None,
        Section.RUNNING,
        "the limit of memory in GiB, beyond which data stay on disk (default: what the job has)",
        metavar="GB",
        constraint=Constraint.from_range(0, closed="neither"),
    )
    work_dir: Path | None = declare_option(
        None,
        Section.RUNNING,
        "the directory for intermediate files (default: the system's temporary directory)",
        metavar="DIR",
    )
    no_preprocessing: bool = declare_option(
        False, Section.RUNNING, "fail, and list them, if any scans are not preprocessed yet"
    )
    task: str | None = declare_option(
        None,
        Section.RUNNING,
        "compute only share I of N of an analysis's permutations, which a run without this option merges; 0/N only "
        "smooths the maps",
        metavar="I/N",
        constraint=Constraint.from_pattern(r"[0-9]{1,6}/[1-9][0-9]{0,5}", "two numbers such as 3/10"),
    )

    def __post_init__(self) -> None:
        coerce_fields(self)
        validate_fields(self)
        if self.task_share:
            require_option(self.task_share[0] <= self.task_share[1], "task", "I/N with I at most N")

    @property
    def task_share(self) -> tuple[int, int] | None:
        """The numbers I and N of `task`."""
        if self.task is None:
            return None
        number, count = map(int, self.task.split("/"))
        return number, count

    @property
    def memory_bytes(self) -> float:
        """`mem_gb` in bytes, or the memory that the job has if that is less."""
        return min(get_available_memory(), math.inf if self.mem_gb is None else self.mem_gb * 2**30)


@dataclass(frozen=True, kw_only=True)
class Analysis(Method):
    """The options of one group analysis, including those of its primary `Method`.

    Only `target` is required, or `formula` with `name`. None selects a default that depends on the data.
    """

    target: str | None = declare_option(
        None, Section.DESIGN, "the column of the groups, or of a number to predict", metavar="COLUMN"
    )
    groups: tuple[str, ...] = declare_option((), Section.DESIGN, "the labels to compare, CASE first", metavar="LABEL")
    name: str | None = declare_option(
        None,
        Section.DESIGN,
        "the directory under group/ (default: the target)",
        constraint=Constraint.from_pattern(r"\w[^/\\\0]{0,99}", "a directory name"),
    )
    participants: Path | None = declare_option(
        None, Section.TABLES, "a table to use for participants.tsv, or to join to TABLE"
    )
    exclude: tuple[str, ...] = declare_option((), Section.DESIGN, "participants to exclude", metavar="LABEL")
    where: str | None = declare_option(
        None, Section.DESIGN, "keep the rows that match, as \"site != 'B' and age < 60\"", metavar="EXPR"
    )
    formula: str | None = declare_option(
        None, Section.DESIGN, "the model of each voxel or feature, as 'group * age + sex'", metavar="RHS"
    )
    contrast: tuple[str, ...] = declare_option(
        (),
        Section.DESIGN,
        "terms to test, as 'group:age', or combinations, as 'NAME=group[a] - group[b]' (default: the terms that hold "
        "the target, or else all terms)",
        metavar="SPEC",
    )
    subject: str | None = declare_option(
        None,
        Section.DESIGN,
        "rows that share this column's value are repeated measures (default: a repeated participant_id)",
        metavar="COLUMN",
    )
    longitudinal: bool = declare_option(
        False, Section.DESIGN, "rows are sessions: test the target by time, and let the models predict from change"
    )
    no_vbm: bool = declare_option(False, Section.DESIGN, "skip the test of each voxel or feature")
    no_models: bool = declare_option(False, Section.DESIGN, "skip the predictive models")

    covariates: tuple[str, ...] = declare_option(
        (), Section.DESIGN, "columns to adjust for; age^2 adds age and its square", metavar="COLUMN"
    )
    categorical: tuple[str, ...] = declare_option(
        (), Section.DESIGN, "numeric columns that are category codes", metavar="COLUMN"
    )
    site: str | None = declare_option(
        None, Section.DESIGN, "adjust for this column, permute within it, and score each site", metavar="COLUMN"
    )
    harmonize: str | None = declare_option(
        None,
        Section.DESIGN,
        "remove each site's location and scale, inside each training fold",
        choices=("combat",),
        converter=str.lower,
    )
    normative: str | None = declare_option(
        None, Section.DESIGN, "score every row against the rows that have this label of the target", metavar="LABEL"
    )
    no_tiv: bool = declare_option(False, Section.DESIGN, "do not adjust for intracranial volume")
    proportional: bool = declare_option(
        False, Section.DESIGN, "divide by intracranial volume, and do not use it as a covariate"
    )

    tissue: tuple[str, ...] = declare_option(
        ("GM",), Section.VOXELS, "GM, WM, or both", choices=TISSUES, converter=str.upper
    )
    fwhm: float | None = declare_option(
        None,
        Section.VOXELS,
        f"smoothing (default: {DEFAULT_FWHM:g}); required for maps that are smoothed already",
        metavar="MM",
        constraint=_FWHM_RANGE,
    )
    mask: Path | None = declare_option(None, Section.VOXELS, "analyse only the voxels of this image")
    regions: tuple[str, ...] = declare_option(
        (), Section.VOXELS, "analyse only these regions: names or globs", metavar="NAME"
    )
    atlas: str = declare_option("aal", Section.VOXELS, "aal, aal3, or a label image")
    atlas_names: Path | None = declare_option(
        None, Section.VOXELS, "a table with columns index and name (default: the .tsv beside the image)"
    )

    equal_variance: bool = declare_option(
        False, Section.VOXELS, "Student's t and F: one variance for all groups and sites"
    )
    cluster_threshold: float = declare_option(
        0.001,
        Section.VOXELS,
        "the uncorrected two-sided p-value that forms clusters",
        metavar="P",
        constraint=Constraint.from_range(1e-12, 0.05),
    )
    tfce: bool = declare_option(False, Section.VOXELS, "add threshold-free cluster enhancement")

    compare: tuple[str, ...] = declare_option(
        (), Section.MACHINE, "more models on the same folds, each as 'select=cat kernel=rbf C=1,10'", metavar="OPTIONS"
    )
    cv: str | None = declare_option(
        None, Section.VALIDATION, "default: loo (rebalanced), or kfold above 200 samples", choices=CV_SCHEMES
    )
    cv_group: str | None = declare_option(
        None,
        Section.VALIDATION,
        "keep the rows that share this column's value on one side of every split",
        metavar="COLUMN",
    )
    folds: int = declare_option(10, Section.VALIDATION, "k of k-fold", constraint=Constraint.from_range(2))
    test_size: float = declare_option(
        0.25, Section.VALIDATION, "the test fraction of holdout", constraint=OPEN_UNIT_INTERVAL
    )
    draws: int | None = declare_option(
        None,
        Section.VALIDATION,
        "repeats of loo (default: about 400 / n; 1 with a search) or repeated-kfold (default: 10)",
        constraint=Constraint.from_range(1, 1000),
    )

    permutations: int | None = declare_option(
        None,
        Section.VALIDATION,
        "for VBM and the SVMs (default: 5000 and 1000, or 100 with a search; 0 skips them)",
        constraint=Constraint.from_range(0, MAX_PERMUTATIONS),
    )
    model_permutations: int | None = declare_option(
        None,
        Section.VALIDATION,
        "for the predictive models alone, in place of `permutations`",
        constraint=Constraint.from_range(0, MAX_PERMUTATIONS),
    )
    seed: int = declare_option(0, Section.VALIDATION, "the random seed", constraint=Constraint.from_range(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_design()
        require_option(
            len(self.pipelines) == len(self.compare), "compare", "pipelines with different names; add name=..."
        )
        require_option(len(self.groups) != 1, "groups", "two labels or more, CASE first")
        require_option(0 < len(self.tissue) == len(set(self.tissue)), "tissue", "GM, WM or both")
        if self.proportional:
            require_option(not self.no_tiv, "proportional", "given without `no_tiv`")
        if self.atlas_names is not None:
            require_option(not self.has_bundled_atlas, "atlas", "a label image with `atlas_names`")
        if self.scale == "within-group":
            require_option(bool(self.cv_group or self.subject), "cv_group", "given with `scale` within-group")
        if self.cv == "logo":
            require_option(bool(self.cv_group or self.subject or self.longitudinal), "cv_group", "given with `cv` logo")
        if self.draws not in (None, 1):
            require_option(self.cv in (None, "loo", "repeated-kfold"), "cv", "loo or repeated-kfold with `draws`")
        if self.tfce:
            require_option(self.vbm_permutations > 0, "permutations", "above 0 with `tfce`")

    def _check_design(self) -> None:
        for name in ("target", "where", "formula", "subject", "normative"):
            value = getattr(self, name)
            require_option(value is None or bool(value.strip()), name, "left out, or not empty")
        require_option(bool(self.target or self.formula), "target", "given, or else `formula`")
        require_option(bool(self.target or self.name), "name", "given with a `formula` that has no `target`")
        require_option(bool(self.target or not self.normative), "target", "given with `normative`")
        require_option(bool(self.site or not self.harmonize), "site", "given with `harmonize`")
        has_result = self.compares_groups or bool(self.normative)
        require_option(has_result, "no_vbm", "given with `target`, and without `no_models`")
        reject_unused_options({"groups": self.groups and not self.target}, "`target`; select rows with `where`")
        if self.no_vbm:
            names = [name for name in _UNIVARIATE_OPTIONS if name != "formula" or not self.normative]
            self._reject_given(names, "the test that `no_vbm` skips")
            reject_unused_options(
                {"permutations": None not in (self.permutations, self.model_permutations)},
                "the test that `no_vbm` skips, given `model_permutations`",
            )
        if not self.has_models:
            names = [field.name for field in fields(Method) if field.name != "scale" or self.scale != "within-group"]
            self._reject_given(
                [*names, *_VALIDATION_OPTIONS], "the predictive models of a `target`, without `no_models`"
            )

    def _reject_given(self, names: Iterable[str], scope: str) -> None:
        reject_unused_options({name: getattr(self, name) != getattr(Analysis, name) for name in names}, scope)

    @property
    def has_models(self) -> bool:
        """Whether predictive models are fitted."""
        return self.target is not None and not self.no_models

    @property
    def compares_groups(self) -> bool:
        """Whether there is a test or a predictive model, which a normative analysis may lack."""
        return self.has_models or not self.no_vbm

    @property
    def names_contrasts(self) -> bool:
        """Whether `formula` or `contrast` is given, so that the outputs name each contrast."""
        return bool(self.formula or self.contrast)

    @property
    def directory_name(self) -> str:
        """The name of the output directory under group/."""
        return self.name or re.sub(r"^\W|[^\w.+-]", "_", str(self.target))

    @property
    def smoothing_fwhm(self) -> float:
        """`fwhm` or its default, in mm."""
        return DEFAULT_FWHM if self.fwhm is None else self.fwhm

    @property
    def has_bundled_atlas(self) -> bool:
        """Whether `atlas` names a bundled atlas, as opposed to a file."""
        return self.atlas.lower() in ("aal", "aal3")

    @property
    def method(self) -> Method:
        """The options of the primary model."""
        return Method(**{field.name: getattr(self, field.name) for field in fields(Method)})

    @property
    def pipelines(self) -> dict[str, Method]:
        """The methods of `compare`, by name. Each starts from the defaults, not from `method`."""
        methods = {}
        for text in self.compare:
            name, options = parse_pipeline(text)
            try:
                method = Method(**options)
                has_conflict = method.scale and "within-group" in (self.scale, method.scale)
                require_option(not has_conflict, "scale", "the same for every model if it is within-group")
            except InputError as error:
                raise InputError(f"`compare` '{text}': {error}") from None
            methods[name] = method
        return methods

    @property
    def vbm_permutations(self) -> int:
        """The number of permutations of the voxel-wise test."""
        return 5000 if self.permutations is None else self.permutations

    def get_model_permutation_count(self, *, has_search: bool) -> int:
        """Get the number of permutations of a predictive model.

        Parameters
        ----------
        has_search : bool
            Whether each fold costs many times one fit, which lowers the default.

        Returns
        -------
        int
        """
        for count in (self.model_permutations, self.permutations):
            if count is not None:
                return count
        return 100 if has_search else 1000
