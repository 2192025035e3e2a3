"""The covariates and the reference sample of a normative model."""

from dataclasses import dataclass

from neurosvm._utils.typing import Array
from neurosvm.vbm.design import Variable
from neurosvm.vbm.formula import Formula
from neurosvm.vbm.terms import Term


@dataclass(frozen=True, eq=False)
class NormativeDesign:
    """What a normative model is fitted to.

    Attributes
    ----------
    formula : Formula
        Of the mean.
    variables : tuple of Variable
        Its columns, for every sample.
    age, site : str or None
        The columns on which the variance depends.
    is_reference : ndarray of bool, shape (n_samples,)
    subjects : ndarray of shape (n_samples,)
        Rows with the same code are held out together.
    """

    formula: Formula
    variables: tuple[Variable, ...]
    age: str | None
    site: str | None
    is_reference: Array
    subjects: Array

    @property
    def terms(self) -> tuple[Term, ...]:
        """The variables, as a saved model records them."""
        return tuple(Term(variable.name, variable.levels, variable.name == self.site) for variable in self.variables)

    def encode_columns(self) -> dict[str, Array]:
        """Return each variable's numbers or indicators, of shape (n_samples, n_columns), by name."""
        return {variable.name: variable.encode_columns() for variable in self.variables}
