"""The GLM of repeated measures: least squares, a sandwich variance over subjects, and sign flips of whole subjects.

Q is an orthonormal basis of the model whose last k columns, A, span the tested effect. E holds a voxel's null-model
residuals, with norm 1, and the index i takes the rows of one subject. Under signs s, the coordinates are
c = sum of s_i Q_i' E_i, and the effect is their last k.

The variance is Bell and McCaffrey's (CR2). With B_i = (I - Q_i Q_i')^(-1/2) A_i, u_i = B_i' E_i and G_i = B_i' Q_i, it
is V = sum of g_i g_i', where g_i = s_i u_i - G_i c. The statistic is W = effect' V^-1 effect / k, referred to
Hotelling's T-squared with the degrees of freedom that match V's variance for independent errors (Tipton and
Pustejovsky). With two sessions it is the paired t, and for a group by time interaction Welch's t of the
differences.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from neurosvm._utils.jit import compile_kernel
from neurosvm._utils.typing import Array
from neurosvm.errors import InputError
from neurosvm.matrix import FeatureMatrix
from neurosvm.matrix.scratch import TiledMatrix
from neurosvm.vbm.partition import DesignPartition, normalise_residuals, partition_design
from neurosvm.vbm.specification import GlmSpecification
from neurosvm.vbm.statistic_map import StatisticMap, join_tiles
from neurosvm.vbm.wald import SCREENING_MARGIN, TILE_WIDTH, select_suprathreshold

_MIN_VARIANCE = 1e-10  # added to V's diagonal; E has norm 1


class SandwichDesign:
    """The terms of W that do not depend on the data.

    Parameters
    ----------
    specification : GlmSpecification
        Its `repeated` must be set.

    Attributes
    ----------
    partition : DesignPartition
    residual_df : int
    df : float
        The denominator degrees of freedom of t or F.
    row_weights : ndarray of shape (n_basis + k, n_rows)
        Q' above B'.
    leverages : ndarray of shape (k, n_basis, n_subjects)
        G.

    Raises
    ------
    InputError
        If too few subjects inform the contrast.
    """

    def __init__(self, specification: GlmSpecification) -> None:
        repeated = specification.repeated
        assert repeated is not None
        self.partition: DesignPartition = partition_design(specification.design_matrix, specification.contrast)
        effect_basis = self.partition.effect_basis
        basis = np.c_[self.partition.nuisance_basis, effect_basis]
        subject_count = repeated.subjects.max() + 1
        k = effect_basis.shape[1]
        self.residual_df = len(basis) - basis.shape[1] - (subject_count if repeated.is_within else 0)

        adjusted_basis = np.empty_like(effect_basis)
        leverages = np.empty((subject_count, k, basis.shape[1]))
        grams = np.empty((subject_count, k, k))
        for subject in range(subject_count):
            rows = np.flatnonzero(repeated.subjects == subject)
            eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(rows)) - basis[rows] @ basis[rows].T)
            inverse_roots = np.where(eigenvalues > 1e-8, eigenvalues, np.inf) ** -0.5
            adjusted_basis[rows] = (eigenvectors * inverse_roots) @ eigenvectors.T @ effect_basis[rows]
            leverages[subject] = adjusted_basis[rows].T @ basis[rows]
            grams[subject] = adjusted_basis[rows].T @ adjusted_basis[rows]
        self.row_weights = np.c_[basis, adjusted_basis].T.astype(np.float32, "C")
        self.leverages = leverages.transpose(1, 2, 0).astype(np.float32, "C")

        # E[V] is the identity only if no subject determines a part of the effect alone.
        residual_grams = grams - leverages @ leverages.transpose(0, 2, 1)
        self.df = 0.0
        if repeated.equal_variance:
            self.df = self.residual_df
        elif np.allclose(residual_grams.sum(axis=0), np.eye(k), atol=0.01):
            self.df = _compute_hotelling_df(leverages, residual_grams) - k + 1
        if self.df < 1:
            raise InputError(f"too few subjects have the repeated measures to test '{specification.contrast.name}'")


class SandwichGlm:
    """A `FittedGlm` of repeated measures. Its units are subjects, and its resamples are signs.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_rows, n_voxels)
        The responses. They are read once, and the model keeps float32 residuals of the same shape.
    specification : GlmSpecification
        Its `repeated` must be set.
    """

    def __init__(self, data: FeatureMatrix, specification: GlmSpecification) -> None:
        repeated = specification.repeated
        assert repeated is not None
        design = SandwichDesign(specification)
        k, basis_count, subject_count = design.leverages.shape
        self._design = design
        self._subjects = repeated.subjects
        self._equal_variance = repeated.equal_variance
        self.contrast_count = k
        self.residual_df = design.residual_df
        self.constant_df: float | None = design.df
        self.variance_factors: tuple[str, ...] = ()
        self.effect_basis = design.partition.effect_basis
        self.effect_norm = design.partition.effect_norm
        self.identity = np.ones(subject_count, np.float32)
        self._statistic_scale = 1 / k if self._equal_variance else design.df / (design.df + k - 1) / k
        self._informative_subjects = np.flatnonzero(np.bincount(self._subjects) > int(repeated.is_within))
        kind = "t" if k == 1 else "F"
        self.test_name = f"Within-subject {kind}" if repeated.is_within else f"Marginal {kind}"

        self.partial_correlations = np.empty((k, data.shape[1]), np.float32)
        averaging_matrix = build_averaging_matrix(repeated.subjects)

        def compute_residuals(columns: slice) -> Array:
            """E; all zero where its norm was under 1e-6 of the voxel's largest absolute value."""
            values = data.read(columns).astype(float, "C")
            magnitudes = np.abs(values).max(axis=0)
            if repeated.is_within:
                values -= (averaging_matrix @ values)[repeated.subjects]
            residuals = normalise_residuals(values, design.partition.nuisance_basis, magnitudes)
            self.partial_correlations[:, columns] = self.effect_basis.T @ residuals
            return residuals

        self._residuals = TiledMatrix(data.shape, TILE_WIDTH, "C")
        self._residuals.fill(compute_residuals)

        # With U = sum of u_i u_i', V >= (1 - d)^2 U, where d^2 = max_eigenvalue(U^-1) sum of |G_i c|^2.
        if self._equal_variance:  # 1 - |c|^2 >= (1 - |c|)^2
            precisions = np.broadcast_to(np.eye(k) * self.residual_df, (data.shape[1], k, k))
            self._coordinate_bounds = np.full(basis_count, 1 / self.residual_df, np.float32)
        else:
            moments = [np.einsum("siv,tiv->vst", sums[-k:], sums[-k:]) for _, sums in self._iter_subject_sums()]
            precisions = np.linalg.inv(np.concatenate(moments).astype(float) + _MIN_VARIANCE * np.eye(k))
            leverage_gram = np.einsum("sai,sbi->ab", design.leverages, design.leverages)
            self._coordinate_bounds = np.abs(leverage_gram).sum(axis=1)  # this diagonal dominates the Gram matrix
        largest_eigenvalues = precisions[:, 0, 0] if k == 1 else np.linalg.eigvalsh(precisions)[:, -1]
        self._precisions = np.vstack([precisions.reshape(-1, k * k).T, largest_eigenvalues]).astype(np.float32)

    def draw_resamples(self, count: int, rng: np.random.Generator, *, may_enumerate: bool) -> tuple[Array, bool]:
        """Implement `FittedGlm`. Flipping every sign changes no statistic, so enumeration keeps the first."""
        free_subjects = self._informative_subjects[1:]
        if not may_enumerate or 2 ** len(free_subjects) > count + 1:
            return rng.choice(np.array([-1, 1], np.float32), (count, len(self.identity))), False
        signs = np.tile(self.identity, (2 ** len(free_subjects), 1))
        signs[:, free_subjects] = list(itertools.product([1, -1], repeat=len(free_subjects)))
        return signs[1:], True

    def prepare_screen(self, resamples: Array, p_threshold: float) -> None:
        """Implement `FittedGlm`. The bound of `_screen` needs no preparation."""

    def compute_maps(self, resamples: Array) -> list[StatisticMap]:
        """Implement `FittedGlm`."""
        return self.compute_thresholded_maps(resamples, 0)

    def compute_thresholded_maps(self, resamples: Array, threshold: float) -> list[StatisticMap]:
        """Implement `FittedGlm`."""
        k = self.contrast_count
        wald_threshold = float(threshold**2 if k == 1 else threshold)
        running_maxima = np.zeros(len(resamples))
        pair_buffer = np.empty((len(resamples) * TILE_WIDTH, 2), np.int32)
        coordinate_buffer = np.empty(self._design.leverages.shape[1] * len(resamples) * TILE_WIDTH, np.float32)
        tile_results = []
        for columns, sums in self._iter_subject_sums():
            shape = (len(sums) - k, len(resamples), sums.shape[2])
            coordinates = np.matmul(resamples, sums[:-k], out=coordinate_buffer[: math.prod(shape)].reshape(shape))
            limits = np.minimum(wald_threshold, running_maxima) * SCREENING_MARGIN / self._statistic_scale
            precisions = np.ascontiguousarray(self._precisions[:, columns])
            pairs = pair_buffer[: _screen(coordinates, k, precisions, self._coordinate_bounds, limits, pair_buffer)]
            if len(pairs):
                statistics = self._compute_wald(pairs, coordinates, sums[-k:], resamples)
                tile_results.append(
                    select_suprathreshold(pairs, columns.start, *statistics, wald_threshold, running_maxima)
                )
        return join_tiles(tile_results, len(resamples))

    def _compute_wald(
        self, pairs: Array, coordinates: Array, scores: Array, signs: Array
    ) -> tuple[Array, Array, Array]:
        """As `wald.compute_wald` returns, for each pair."""
        k = self.contrast_count
        pooled_df = self.residual_df if self._equal_variance else 0
        effects, variances = _compute_variances(pairs, coordinates, scores, signs, self._design.leverages, pooled_df)
        solutions = effects / variances if k == 1 else np.linalg.solve(variances, effects)
        wald = self._statistic_scale * np.maximum((effects * solutions).sum(axis=(1, 2)), 0)
        statistics = np.copysign(np.sqrt(wald), effects[:, 0, 0]) if k == 1 else wald
        return wald, statistics, np.full(len(pairs), 1 / self._design.df)

    def _iter_subject_sums(self) -> Iterator[tuple[slice, Array]]:
        """Each tile's columns, and its Q_i' E_i above its u_i, of shape (n_basis + k, n_subjects, n_voxels)."""
        for tile in self._residuals:
            yield (
                tile.columns,
                _sum_by_subject(self._design.row_weights, tile.values, self._subjects, len(self.identity)),
            )


def build_averaging_matrix(subjects: Array) -> sparse.csr_array:
    """Build the (n_subjects, n_rows) matrix that averages the rows of each subject, given as codes from 0."""
    return sparse.csr_array((1 / np.bincount(subjects)[subjects], (subjects, np.arange(len(subjects)))))


def _compute_hotelling_df(leverages: Array, residual_grams: Array) -> float:
    """The degrees of freedom of the Wishart distribution whose entries have the same total variance as V's.

    For independent errors, the covariance of g_i and g_j is -G_i G_j' if i differs from j, and else `residual_grams`.
    """
    k = leverages.shape[1]

    def sum_variances(blocks: Array) -> float:
        return float((blocks**2).sum() + (np.trace(blocks, axis1=1, axis2=2) ** 2).sum())

    moments = np.einsum("isa,itb->satb", leverages, leverages)
    over_all_pairs = (moments**2).sum() + (moments * moments.transpose(2, 1, 0, 3)).sum()
    total = over_all_pairs - sum_variances(leverages @ leverages.transpose(0, 2, 1)) + sum_variances(residual_grams)
    return float(k * (k + 1) / total)


@compile_kernel(fastmath=True)
def _sum_by_subject(row_weights: Array, residuals: Array, subjects: Array, subject_count: int) -> Array:
    """Compute sums[j, i, v] = the sum over subject i's rows r of row_weights[j, r] residuals[r, v]."""
    sums = np.zeros((len(row_weights), subject_count, residuals.shape[1]), np.float32)
    for index in range(len(row_weights)):
        for row in range(len(subjects)):
            total = sums[index, subjects[row]]
            weight = row_weights[index, row]
            values = residuals[row]
            for voxel in range(len(values)):
                total[voxel] += weight * values[voxel]
    return sums


@compile_kernel(fastmath=True, error_model="numpy")
def _screen(
    coordinates: Array, k: int, precisions: Array, coordinate_bounds: Array, limits: Array, pairs: Array
) -> int:
    """List in `pairs` each (resample, voxel) for which effect' U^-1 effect / (1 - d)^2 reaches the resample's limit.

    `coordinates` is c, of shape (n_basis, n_resamples, n_voxels). `precisions` holds the k * k entries of U^-1 and
    then its largest eigenvalue, for each voxel. Returns the number of pairs.
    """
    basis_count, resample_count, voxel_count = coordinates.shape
    quadratic_forms = np.empty(voxel_count, np.float32)
    margins = np.empty(voxel_count, np.float32)
    largest_eigenvalues = precisions[k * k]
    pair_count = 0
    for resample in range(resample_count):
        quadratic_forms[:] = 0
        margins[:] = 0
        for index in range(basis_count):
            coordinate = coordinates[index, resample]
            bound = coordinate_bounds[index]
            for voxel in range(voxel_count):
                margins[voxel] += bound * coordinate[voxel] * coordinate[voxel]
        for index in range(k * k):
            left = coordinates[basis_count - k + index // k, resample]
            right = coordinates[basis_count - k + index % k, resample]
            precision = precisions[index]
            for voxel in range(voxel_count):
                quadratic_forms[voxel] += precision[voxel] * left[voxel] * right[voxel]
        limit = np.float32(limits[resample])
        for voxel in range(voxel_count):
            shrinkage = max(np.float32(1) - np.sqrt(margins[voxel] * largest_eigenvalues[voxel]), np.float32(0))
            margins[voxel] = abs(quadratic_forms[voxel]) - limit * shrinkage * shrinkage
        for voxel in range(voxel_count):
            if margins[voxel] >= 0:
                pairs[pair_count, 0] = resample
                pairs[pair_count, 1] = voxel
                pair_count += 1
    return pair_count


@compile_kernel(fastmath=True)
def _compute_variances(
    pairs: Array, coordinates: Array, scores: Array, signs: Array, leverages: Array, pooled_df: int
) -> tuple[Array, Array]:
    """Compute the effects (n_pairs, k, 1) and V (n_pairs, k, k), from u as `scores` (k, n_subjects, n_voxels) and G.

    If `pooled_df` is not 0, V is the identity times (1 - |c|^2) / `pooled_df`.
    """
    k, basis_count, subject_count = leverages.shape
    effects = np.empty((len(pairs), k, 1))
    variances = np.zeros((len(pairs), k, k))
    residual_scores = np.empty((k, subject_count), np.float32)
    for pair in range(len(pairs)):
        resample = np.uint32(pairs[pair, 0])
        voxel = np.uint32(pairs[pair, 1])
        for row in range(k):
            effects[pair, row, 0] = coordinates[basis_count - k + row, resample, voxel]
            if pooled_df:
                unexplained = 1.0
                for index in range(basis_count):
                    unexplained -= coordinates[index, resample, voxel] ** 2
                variances[pair, row, row] = max(unexplained, 0) / pooled_df + _MIN_VARIANCE
                continue
            for subject in range(subject_count):
                residual_scores[row, subject] = signs[resample, subject] * scores[row, subject, voxel]
            for index in range(basis_count):
                coordinate = coordinates[index, resample, voxel]
                for subject in range(subject_count):
                    residual_scores[row, subject] -= coordinate * leverages[row, index, subject]
            for column in range(row + 1):
                total = np.float32(0)
                for subject in range(subject_count):
                    total += residual_scores[row, subject] * residual_scores[column, subject]
                variances[pair, row, column] = total
                variances[pair, column, row] = total
            variances[pair, row, row] += _MIN_VARIANCE
    return effects, variances
