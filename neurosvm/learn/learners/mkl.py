"""Multiple kernel learning, with one linear kernel for each region (Kloft et al., 2011).

The kernel is sum_m d_m K_m, where each K_m has a mean training diagonal of 1. The SVM and the update
d_m ~ |w_m|^(2 / (p + 1)) alternate, which minimises the SVM's objective subject to |d|_p = 1.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError, require_option
from neurosvm.learn.engine import PERMUTED_TOLERANCE
from neurosvm.learn.features import Features, FoldSelection, Selection, Selector
from neurosvm.learn.grams import compute_gram
from neurosvm.learn.learners import DEFAULT_CLASSIFIER, DEFAULT_REGRESSOR, get_learner
from neurosvm.learn.learners.base import DualSolution, TrainingSet
from neurosvm.learn.learners.svm import SMO_SOLVER, SupportVectorMachine
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.matrix import FeatureMatrix
from neurosvm.settings.method import Method

_NORM_ORDER = 2  # p; towards 1, one of several correlated regions takes the weight of all
_MAX_KERNEL_BYTES = 2**31
_MAX_ITERATIONS = 30
_TOLERANCE = 0.01  # of the summed change of the weights, which sum to 1


class MultipleKernelSVM(SupportVectorMachine):
    """The default SVM of the task, on a learned sum of the regions' kernels."""

    title = "a multiple-kernel SVM [mkl], with a linear kernel for each region and a 2-norm on their weights"
    solver = SMO_SOLVER
    supports_classification = True
    supports_regression = True
    accepts_kernel = False
    accepts_selection = False
    default_parameters: ClassVar[Mapping[str, float]] = {"C": 1}

    def check_method(self, method: Method, name: str) -> None:
        """Also reject what would change the scaling of the regions' kernels."""
        super().check_method(method, name)
        require_option(not method.no_kernel_scaling, "no_kernel_scaling", f"omitted for {name}")
        require_option(not method.reduce, "reduce", f"omitted for {name}")

    def has_inner_optimisation(self, spec: ModelSpec) -> bool:
        """Return True for any `spec`."""
        return True

    def check_regions(self, sizes: Array, row_count: int, method: Method) -> None:
        """Reject one region, standardised voxels, and kernels beyond the memory limit."""
        if len(sizes) < 2 and sizes[0] > 1:
            raise InputError("`machine` mkl needs two regions or tissues; give an `atlas` for these maps")
        if method.scale == "standard" and sizes.max() > 1:
            raise InputError("`machine` mkl standardises each region as a whole, so `scale` standard is for tables")
        if 4 * len(sizes) * row_count**2 > _MAX_KERNEL_BYTES:
            raise InputError(
                f"`machine` mkl would need over {_MAX_KERNEL_BYTES / 2**30:g} GiB for {len(sizes):,} kernels of "
                f"{row_count:,} rows; use fewer `regions` or `features`"
            )

    def build_features(self, data: FeatureMatrix, regions: Array, spec: ModelSpec) -> Features:
        """Return the columns of `data`, weighted by their `regions` in each fold."""
        return RegionKernels(data, regions, spec)

    def fit_contrast(self, training: TrainingSet, sample_weights: Array | None) -> DualSolution:
        """Fit the SVM to the summed kernel."""
        learner = get_learner(DEFAULT_REGRESSOR if sample_weights is None else DEFAULT_CLASSIFIER)
        training.candidate = {**learner.default_parameters, **training.candidate}
        return learner.fit_contrast(training, sample_weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RegionSelection(Selection):
    """Every column, with `scales` of shape (n_folds, n_kernels), which `kernel_indices` (n_features,) index."""

    kernel_indices: Array
    weights: Array

    def get_fold(self, fold: int) -> FoldSelection:
        return FoldSelection(self.columns, self.scales[fold][self.kernel_indices])

    def count_columns(self, column_count: int) -> Array:
        return np.count_nonzero(self.scales, axis=0)[self.kernel_indices]

    def compute_kernel_weights(self, regions: Array, region_count: int) -> Array:
        kernel_regions = np.zeros(self.weights.shape[1], int)
        kernel_regions[self.kernel_indices] = regions
        return np.array([np.bincount(kernel_regions, weights, region_count) for weights in self.weights])


class RegionKernels(Features):
    """Features whose regions are scaled by the kernel weights that each fold learns, at the lowest `C`.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_samples, n_features)
    regions : ndarray of int, shape (n_features,)
    spec : ModelSpec
    """

    def __init__(self, data: FeatureMatrix, regions: Array, spec: ModelSpec) -> None:
        super().__init__(data)
        self._spec = spec
        _, self._kernel_indices, sizes = np.unique(regions, return_inverse=True, return_counts=True)
        spec.learner.check_regions(sizes, len(data), spec.method)
        self._kernels = np.empty((len(sizes), len(data), len(data)), np.float32)
        members = np.split(np.argsort(self._kernel_indices, kind="stable"), np.cumsum(sizes)[:-1])
        for kernel, columns in zip(self._kernels, members, strict=True):
            compute_gram(self.read_centred, columns, None, kernel)
        self._columns = np.arange(data.shape[1], dtype=np.int32)

    def iter_selectors(self, label_vectors: Array) -> Iterator[Selector]:
        """Yield a `Selector` for each row of `label_vectors` (n_vectors, n_samples)."""
        for labels in label_vectors:
            yield partial(self._weigh_batch, labels)

    def estimate_fold_bytes(self, *, is_observed: bool) -> int:
        """Estimate the memory of one fold's Gram matrix."""
        return 8 * len(self.data) ** 2

    def _weigh_batch(self, labels: Array, train: Array, regressor: ConfoundRegressor) -> Selection:
        folds = [self._weigh_fold(labels, mask, regressor.select_fold(fold)) for fold, mask in enumerate(train)]
        weights, factors = map(np.array, zip(*folds, strict=True))
        return _RegionSelection(
            np.zeros(2, int),
            self._columns,
            np.sqrt(factors).astype(np.float32),
            np.array(list(map(self._sum_kernels, factors))),
            kernel_indices=self._kernel_indices,
            weights=weights,
        )

    def _sum_kernels(self, factors: Array) -> Array:
        return np.tensordot(factors.astype(np.float32), self._kernels, 1).astype(float)

    def _compute_quadratic_forms(self, vectors: Array) -> Array:
        """Return each kernel's sum of v'Kv over the rows v of `vectors`."""
        products = self._kernels.reshape(-1, len(self.data)) @ vectors.T.astype(np.float32)
        return products.reshape(len(self._kernels), -1) @ vectors.T.ravel()

    def _weigh_fold(self, labels: Array, train: Array, regressor: ConfoundRegressor) -> tuple[Array, Array]:
        """Return the weight of each kernel, and its factor, which includes its normalisation."""
        spec = self._spec
        rows = np.flatnonzero(train)
        raw_traces = np.einsum("mii->mi", self._kernels) @ train.astype(float)
        traces = raw_traces - self._compute_quadratic_forms(regressor.whitening[0] @ regressor.confounds.T * train)
        varies = traces > 1e-5 * raw_traces
        normalisers = varies / np.where(varies, traces, 1)
        weights = varies / max(varies.sum(), 1)
        for _ in range(_MAX_ITERATIONS):
            kernel, _ = regressor.transform_gram(self._sum_kernels(weights * normalisers), train)
            # The normalisation of the sum is that of |d|_p = 1, up to a constant.
            kernel *= len(weights) ** (1 / _NORM_ORDER - 1) / (np.linalg.norm(weights, _NORM_ORDER) or 1)
            model = spec.learner.fit(
                TrainingSet(kernel, rows, labels[rows], spec.candidates[0], PERMUTED_TOLERANCE), spec
            )
            coefficients = np.zeros((len(model.coefficients), len(train)))
            coefficients[:, rows] = model.coefficients
            coefficients -= coefficients @ regressor.confounds @ regressor.operators[0]
            squared_norms = weights**2 * normalisers * self._compute_quadratic_forms(coefficients).clip(0)
            if not squared_norms.any():
                break
            previous = weights
            weights = squared_norms ** (1 / (_NORM_ORDER + 1))
            weights /= weights.sum()
            if np.abs(weights - previous).sum() < _TOLERANCE:
                break
        return weights, weights * normalisers
