"""Cross-validation schemes, as masks of training and test rows."""

from dataclasses import dataclass, replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.learn.specification import ModelSpec
from neurosvm.settings import Analysis
from neurosvm.vbm.design import Design

_MAX_LOO_GROUPS = 200  # above this the default scheme is k-fold
_DEFAULT_LOO_TESTS = 400  # the default draws of leave-one-out test about this many groups in all
_DEFAULT_REPETITIONS = 10
_SCHEMES_BY_OPTION = {"folds": ("kfold", "repeated-kfold"), "test_size": ("holdout",)}


@dataclass(frozen=True, eq=False)
class Folds:
    """Splits of the rows. A row may be in neither set of a fold.

    Attributes
    ----------
    train, test : ndarray of bool, shape (n_folds, n_samples)
    """

    train: Array
    test: Array

    def __len__(self) -> int:
        return len(self.train)

    def __getitem__(self, index: slice) -> "Folds":
        return Folds(self.train[index], self.test[index])


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """A scheme that splits groups of rows.

    Attributes
    ----------
    name : {"loo", "plain-loo", "kfold", "repeated-kfold", "holdout"}
    groups : ndarray of shape (n_samples,)
        Codes from 0; one for each row without `cv_group`.
    draws : int
        The repetitions of "loo" and "repeated-kfold".
    folds : int
        The k of k-fold.
    test_size : float
        The fraction of groups that "holdout" tests.
    is_stratified : bool
        For `describe`.
    fixed_tests : ndarray of bool, shape (n_folds, n_groups) or None
        Test sets that were drawn without the labels, so that one harmonisation of each serves every permutation.
    """

    name: str
    groups: Array
    draws: int = 1
    folds: int = 10
    test_size: float = 0.25
    is_stratified: bool = True
    fixed_tests: Array | None = None

    @classmethod
    def from_settings(cls, design: Design, analysis: Analysis) -> "CrossValidation":
        """Resolve the scheme of `analysis` for `design`, or raise `InputError` for an option without effect."""
        groups = design.cv_groups
        group_count = int(groups.max()) + 1
        class_count = len(design.target.levels)
        is_loo_fast = group_count <= _MAX_LOO_GROUPS and (design.has_large_groups or not analysis.harmonize)
        name = analysis.cv or ("loo" if is_loo_fast else "kfold")
        # Holding out a group that has every class does not unbalance the training set, and a number has no classes.
        if name == "logo" or (name == "loo" and (design.varies_within_groups or not class_count)):
            name = "plain-loo"
        for option, schemes in _SCHEMES_BY_OPTION.items():
            is_unused = getattr(analysis, option) != getattr(Analysis, option) and name not in schemes
            reject_unused_options({option: is_unused}, f"`cv` {' or '.join(schemes)}")
        # All models share their folds, so one that searches sets the default for all.
        methods = (analysis.method, *analysis.pipelines.values())
        has_search = name == "loo" and any(ModelSpec.from_method(method, design).has_search for method in methods)
        default_draws = {
            "loo": 1 if has_search else max(1, round(_DEFAULT_LOO_TESTS / group_count)),
            "repeated-kfold": _DEFAULT_REPETITIONS,
        }
        if analysis.harmonize:
            del default_draws["loo"]
        reject_unused_options(
            {"draws": analysis.draws not in (None, 1) and name not in default_draws},
            "`cv` repeated-kfold and, without `harmonize`, rebalanced leave-one-out; "
            f"this design is validated by {name}",
        )
        draws = (analysis.draws or default_draws[name]) if name in default_draws else 1
        if name == "loo":  # after as many draws as the smallest class has groups, every pair has been held out
            class_sizes = [len(np.unique(groups[design.target.values == code])) for code in range(class_count)]
            draws = min(draws, *class_sizes)
        is_stratified = not (class_count and design.varies_within_groups)
        scheme = cls(name, groups, draws, min(analysis.folds, group_count), analysis.test_size, is_stratified)
        if not (analysis.harmonize and design.site):
            return scheme
        strata = scheme._list_strata(design.site.values)
        if min(map(len, strata)) == 1:
            strata = [np.concatenate(strata)]
        drawing_scheme = replace(scheme, name="plain-loo") if name == "loo" else scheme
        return replace(
            scheme, fixed_tests=drawing_scheme._draw_tests(strata, np.random.default_rng([analysis.seed, 3]))
        )

    def split(self, labels: Array, rng: np.random.Generator, subset: slice = slice(None)) -> Folds:
        """Draw the folds.

        Parameters
        ----------
        labels : ndarray of shape (n_samples,)
            Integer class codes, or floating-point targets.
        rng : numpy.random.Generator
        subset : slice
            The folds to return.

        Returns
        -------
        Folds
        """
        strata = self._list_strata(labels)
        has_classes = labels.dtype.kind != "f" and len(strata) > 1
        test = self._draw_tests(strata, rng) if self.fixed_tests is None else self.fixed_tests
        if self.fixed_tests is None:
            train = ~test
            if has_classes and "kfold" in self.name:
                _equalise_class_counts(train, strata, rng)
            train = train[subset]
        elif has_classes and self.name != "plain-loo":
            train = _draw_equal_training_sets(test, subset, strata, rng)
        else:
            train = ~test[subset]
        return Folds(np.take(train, self.groups, axis=1), np.take(test[subset], self.groups, axis=1))

    def describe(self) -> str:
        """Return the scheme's name for reports."""
        unit = "one" if self.groups.max() + 1 == len(self.groups) else "one-group"
        kfold = f"stratified {self.folds}-fold" if self.is_stratified else f"{self.folds}-fold"
        if self.fixed_tests is not None:
            kfold = f"site-stratified {self.folds}-fold"
        draws = f"{self.draws} draws" if self.draws > 1 else f"{self.draws} draw"
        return {
            "loo": f"rebalanced leave-{unit}-out, {draws}",
            "plain-loo": f"leave-{unit}-out",
            "kfold": kfold,
            "repeated-kfold": f"{kfold}, repeated {self.draws} times",
            "holdout": "one hold-out",
        }[self.name]

    def _list_strata(self, labels: Array) -> list[Array]:
        """Partition the group codes: by class, or for a numeric target into bins of adjacent values."""
        group_labels = np.bincount(self.groups, labels) / np.bincount(self.groups)
        if labels.dtype.kind == "f":
            bin_size = self.folds if "kfold" in self.name else 2 * round(1 / min(self.test_size, 1 - self.test_size))
            return np.array_split(np.argsort(group_labels, kind="stable"), max(1, len(group_labels) // bin_size))
        if not (group_labels[self.groups] == labels).all():  # groups with mixed labels cannot be stratified
            return [np.arange(len(group_labels))]
        return [np.flatnonzero(group_labels == label) for label in np.unique(group_labels)[::-1]]

    def _draw_tests(self, strata: list[Array], rng: np.random.Generator) -> Array:
        group_count = sum(map(len, strata))
        if self.name == "plain-loo":
            return np.eye(group_count, dtype=bool)
        if self.name == "loo":
            return self._draw_rebalanced_loo(strata, group_count, rng)
        if self.name == "holdout":
            return self._draw_holdout(strata, group_count, rng)
        return self._draw_kfold(strata, group_count, rng)

    def _draw_rebalanced_loo(self, strata: list[Array], group_count: int, rng: np.random.Generator) -> Array:
        """Hold out, and test, one group of every class: one alone would bias the training set against its label."""
        *smaller, largest = map(rng.permutation, sorted(strata, key=len))
        draws, indices = np.indices((min(self.draws, len(smaller[0])), len(largest))).reshape(2, -1)
        held_out = [largest[indices], *(stratum[(indices + draws) % len(stratum)] for stratum in smaller)]
        test = np.zeros((len(draws), group_count), bool)
        test[np.arange(len(draws)), held_out] = True
        return test

    def _draw_holdout(self, strata: list[Array], group_count: int, rng: np.random.Generator) -> Array:
        test = np.zeros((1, group_count), bool)
        for stratum in strata:
            test_count = np.clip(round(self.test_size * len(stratum)), 1, max(len(stratum) - 2, 1))
            test[0, rng.permutation(stratum)[:test_count]] = True
        return test

    def _draw_kfold(self, strata: list[Array], group_count: int, rng: np.random.Generator) -> Array:
        test = np.zeros((self.draws * self.folds, group_count), bool)
        for draw in range(self.draws):
            order = np.concatenate([rng.permutation(stratum) for stratum in strata])
            test[draw * self.folds + np.arange(group_count) % self.folds, order] = True
        return test


def split_inner_folds(train: Array, labels: Array, groups: Array, fold_count: int) -> Folds:
    """Split training rows, assigning their groups round-robin in the order of their labels, which stratifies.

    Parameters
    ----------
    train : ndarray of bool, shape (n_samples,)
    labels, groups : ndarray of shape (n_samples,)
    fold_count : int
        Reduced to the number of groups if there are fewer.

    Returns
    -------
    Folds
        Over all rows; those outside `train` are in neither set.
    """
    codes = np.unique(groups[train], return_inverse=True)[1]
    if codes.max() < 1:
        raise InputError("a search or a calibration needs two values of `cv_group` in every training set")
    order = np.argsort(np.bincount(codes, labels[train]) / np.bincount(codes), kind="stable")
    test = np.zeros((min(fold_count, len(order)), len(train)), bool)
    test[np.argsort(order)[codes] % len(test), np.flatnonzero(train)] = True
    return Folds(train & ~test, test)


def _equalise_class_counts(train: Array, strata: list[Array], rng: np.random.Generator) -> None:
    """Drop training groups in place until all folds have the same class counts, which would otherwise bias them."""
    for stratum in strata:
        counts = train[:, stratum].sum(axis=1)
        for fold in np.flatnonzero(counts > counts.min()):
            train[fold, rng.choice(stratum[train[fold, stratum]])] = False


def _draw_equal_training_sets(test: Array, subset: slice, strata: list[Array], rng: np.random.Generator) -> Array:
    """Return training masks for ``test[subset]`` that have the class counts of the smallest training sets of `test`."""
    train = ~test[subset]
    for stratum in map(rng.permutation, strata):
        kept_count = len(stratum) - test[:, stratum].sum(axis=1).max()
        for mask, fold in zip(train, range(len(test))[subset], strict=True):
            order = np.roll(stratum, fold * len(stratum) // len(test))
            mask[order[mask[order]][kept_count:]] = False
    return train
