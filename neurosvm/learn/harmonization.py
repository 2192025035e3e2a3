"""Harmonisation of sites inside each fold, before every other step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.features import Features, to_feature_matrix
from neurosvm.learn.folds import Folds
from neurosvm.learn.transformers.combat import Combat
from neurosvm.matrix import FeatureMatrix
from neurosvm.vbm.design import Design


@dataclass(frozen=True, eq=False)
class HarmonizedFeatures:
    """A matrix that differs between folds. ComBat never receives the target.

    Attributes
    ----------
    data : FeatureMatrix of shape (n_samples, n_features)
    covariates : ndarray of shape (n_samples, n_columns)
        In their original units.
    sites : ndarray of shape (n_samples,)
    build_features : callable
        Wraps a harmonised matrix in the model's selection and scaling.
    """

    data: FeatureMatrix
    covariates: Array
    sites: Array
    build_features: Callable[[FeatureMatrix], Features]

    @classmethod
    def from_design(
        cls, data: Array | FeatureMatrix, design: Design, build_features: Callable[[FeatureMatrix], Features]
    ) -> "HarmonizedFeatures":
        """Take the covariates and the site of `design`. The other parameters are the attributes."""
        assert design.site is not None
        columns = [np.empty((len(design), 0)), *(variable.encode_columns() for variable in design.covariates)]
        return cls(to_feature_matrix(data), np.hstack(columns), design.site.values, build_features)

    def harmonize(self, test: Array) -> tuple[Combat, Features]:
        """Fit ComBat outside the mask `test`, and return it with all rows harmonised.

        A site that only `test` has is adapted from those rows, which changes no training row.
        """
        arguments = (self.data, self.covariates, self.sites)
        combat = Combat.fit(*arguments, ~test)
        is_unseen = test & ~np.isin(self.sites, self.sites[~test])
        return combat, self.build_features(combat.adapt(*arguments, is_unseen).transform_matrix(*arguments))


def count_held_out_sites(sites: Array, test_sets: Array) -> dict[int, int]:
    """Count the rows of each of `sites` that lies wholly in one of `test_sets`, as in `Evaluation.test_sets`."""
    site_sets = {site: test_sets[sites == site] for site in np.unique(sites).tolist()}
    return {site: len(sets) for site, sets in site_sets.items() if sets.min() == sets.max() >= 0}


def iter_fold_features(features: Features | HarmonizedFeatures, folds: Folds) -> Iterator[tuple[Features, slice]]:
    """Yield each distinct matrix of `features`, with the slice of `folds` that reads it."""
    if isinstance(features, Features):
        yield features, slice(0, None)
        return
    for fold, test in enumerate(folds.test):
        yield features.harmonize(test)[1], slice(fold, fold + 1)
