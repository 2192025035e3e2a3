"""Covariates as a saved model records them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    """A covariate: one numeric column, or an indicator column for each level.

    Attributes
    ----------
    name : str
        The column name.
    levels : tuple of str
        The category labels; empty for a numeric covariate.
    is_site : bool
        Whether the levels are sites. Their coefficients sum to zero, so an unseen site gets no adjustment.
    """

    name: str
    levels: tuple[str, ...] = ()
    is_site: bool = False
