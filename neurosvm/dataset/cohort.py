"""The samples of an analysis and their design, as typed values."""

from dataclasses import dataclass

from scipy import sparse

from neurosvm._utils.typing import Array
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.glm_design import GlmDesign
from neurosvm.vbm.normative_design import NormativeDesign


@dataclass(frozen=True, eq=False, kw_only=True)
class Cohort:
    """The included samples, sorted by identifier so that the table's order changes nothing. Trials keep their order.

    Attributes
    ----------
    ids : list of str
        The identifier of each sample.
    has_identifiers : bool
        False if `ids` are row numbers.
    rows : list of int
        The position of each sample in the table as it was read.
    excluded : tuple of (str, str)
        The identifier of each excluded row, and the reason.
    notes : tuple of str
        On how the tables were read.
    design : Design
        The target, the confounds and the grouping of the samples. In an analysis without a target, a tested variable
        takes that role, only to describe and plot the cohort.
    glm : GlmDesign or None
        What is tested in each voxel or feature; None with `no_vbm`.
    is_target_only : bool
        Whether `glm` was generated from `design`, so that the two describe one model.
    tiv : ndarray of shape (samples,) or None
        Total intracranial volume, in the table's unit.
    baseline_variables : tuple of Variable
        Every variable that the brain data are adjusted or scaled by.
    background : tuple of Variable
        The variables in which the groups are compared, apart from the brain data.
    table_digest : str
        Of the included rows' cells, except those of features.
    normative : NormativeDesign or None
        With `normative`.
    change : ChangeCohort or None
        With `longitudinal`, if the models predict from change.
    """

    ids: list[str]
    has_identifiers: bool
    rows: list[int]
    excluded: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]
    design: Design
    glm: GlmDesign | None
    is_target_only: bool
    tiv: Array | None
    baseline_variables: tuple[Variable, ...]
    background: tuple[Variable, ...]
    table_digest: str
    normative: NormativeDesign | None = None
    change: "ChangeCohort | None" = None

    @property
    def model_cohort(self) -> "Cohort":
        """The samples of the predictive models."""
        return self.change.subjects if self.change else self

    def to_model_data(self, data: Array | FeatureMatrix) -> FeatureMatrix:
        """Convert `data`, of shape (samples, features), to one row for each sample of `model_cohort`."""
        if self.change is None:
            return FeatureMatrix(data)
        weights = sparse.csr_array(self.change.weights)
        return FeatureMatrix(data).transform(lambda values, _: weights @ values, weights.shape[0])

    def describe(self) -> list[str]:
        """Return the lines of a summary of the design, for the log."""
        target = self.design.target
        lines = [f"Design: {len(self.design)} rows, {len(self.excluded)} excluded"]
        if self.normative:
            lines.append(f"  normative model of {self.normative.is_reference.sum()} rows: {self.normative.formula}")
        if self.glm and not self.is_target_only:
            return lines + _describe_glm(self.glm)
        lines.append(f"  target {target.name}: {target.describe()}")
        unit_count = len(self.design.first_rows)
        if unit_count < len(self.design):
            lines.append(f"  grouped rows form {unit_count} independent observations")
        if len(target.levels) == 2:
            lines.append(f"  CASE is '{target.levels[1]}' and CONTROL is '{target.levels[0]}'")
        return lines + [f"  covariate {confound.name}: {confound.describe()}" for confound in self.design.confounds]


@dataclass(frozen=True, eq=False)
class ChangeCohort:
    """The subjects whose rates of change the models use.

    Attributes
    ----------
    subjects : Cohort
        With the values of each subject's first session.
    weights : ndarray of shape (subjects, samples)
        Its product with a feature is each subject's least-squares slope over time.
    time_unit : str
        Such as "unit of years", or "session".
    """

    subjects: Cohort
    weights: Array
    time_unit: str


def _describe_glm(glm: GlmDesign) -> list[str]:
    lines = [f"  formula: {glm.model.formula}"]
    for name, variable in glm.model.variables.items():
        lines.append(f"  {name}: {variable.describe() if variable.levels else 'numeric'}")
    if glm.subject:
        lines.append(f"  repeated measures of {len(glm.subject.levels)} values of {glm.subject.name}")
    for hypothesis in glm.hypotheses:
        meaning = f"t, positive if {hypothesis.directions[0]}" if len(hypothesis.weights) == 1 else "F"
        lines.append(f"  contrast {hypothesis.name} ({meaning})")
    return lines
