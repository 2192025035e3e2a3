"""Covariate balance: whether the target's groups differ in age, sex, site, head size or scan quality."""

from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.stats.contingency import compute_chi_squared_p
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.inference import ALPHA, voxelwise_test

_MIN_OVERLAP = 0.4


@dataclass(frozen=True)
class Balance:
    """The comparison of one variable between the target's groups.

    Attributes
    ----------
    name : str
        The name of the variable.
    summaries : dict of str to str
        For each group, the mean and standard deviation, or the count of each level.
    p_value : float
        The p-value of the difference between the groups.
    overlap : float
        From 0, if the groups share no values, to 1, if they share all.
    """

    name: str
    summaries: dict[str, str]
    p_value: float
    overlap: float

    @property
    def is_significant(self) -> bool:
        """Whether the difference is significant."""
        return self.p_value < ALPHA

    @property
    def has_low_overlap(self) -> bool:
        """Whether the difference is significant and `overlap` is under 0.4."""
        return self.is_significant and self.overlap < _MIN_OVERLAP


def compare_groups(design: Design, variable: Variable) -> Balance | None:
    """Compare a variable between the target's groups, by Welch's test or chi-squared, on each unit's first row.

    Parameters
    ----------
    design : Design
        A design with a categorical target.
    variable : Variable
        The variable to compare. NaN, or the code -1, is a missing value.

    Returns
    -------
    Balance or None
        None if the variable is constant, or a group has fewer than two values.
    """
    values = variable.values[design.first_rows]
    is_known = values >= 0 if variable.levels else ~np.isnan(values)
    known = Variable(variable.name, values[is_known], variable.levels)
    groups = Variable(design.target.name, design.target.values[design.first_rows][is_known], design.target.levels)
    samples = {level: known.values[groups.values == code] for code, level in enumerate(groups.levels)}
    if min(map(len, samples.values())) < 2 or np.ptp(known.values) == 0:
        return None
    if variable.levels:
        return _compare_categorical(known, samples)
    return _compare_numeric(known, groups, samples)


def _compare_categorical(variable: Variable, samples: dict[str, Array]) -> Balance:
    """The overlap is the sum over levels of the smallest proportion in any group."""
    counts = np.array([np.bincount(sample, minlength=len(variable.levels)) for sample in samples.values()])
    summaries = {
        group: ", ".join(f"{level}: {count}" for level, count in zip(variable.levels, row, strict=True) if count)
        for group, row in zip(samples, counts, strict=True)
    }
    p_value = compute_chi_squared_p(counts[:, counts.any(axis=0)])
    overlap = (counts / counts.sum(axis=1, keepdims=True)).min(axis=0).sum()
    return Balance(variable.name, summaries, p_value, float(overlap))


def _compare_numeric(variable: Variable, groups: Variable, samples: dict[str, Array]) -> Balance:
    """The overlap is the fraction of values that lie within the range of every group."""
    summaries = {group: f"{sample.mean():.4g} ± {sample.std(ddof=1):.3g}" for group, sample in samples.items()}
    result = voxelwise_test(variable.values[:, None], Design(groups), resamplings=0)
    lower_bound = max(sample.min() for sample in samples.values())
    upper_bound = min(sample.max() for sample in samples.values())
    overlap = np.mean((variable.values >= lower_bound) & (variable.values <= upper_bound))
    return Balance(variable.name, summaries, float(result.p["uncorrected"][0]), float(overlap))
