"""The voxel-wise general linear model, for many permutations of the data at once.

The effect is the least-squares one. Its covariance is V = sum over variance groups g of s_g^2 A_g' A_g, where A is
the orthonormal basis of the tested effect, A_g its rows in group g, and s_g^2 the group's residual variance. With k
contrasts, the Wald statistic is W = effect' V^-1 effect / k. One variance group gives Student's t and the usual F.
With several, L = sum of trace(V^-1 V_g)^2 / df_g gives Welch's t and F, and their degrees of freedom.

The null distribution permutes the null model's residuals. With several variance groups they are first divided by
the residual standard deviation (scale) of their own group, and then multiplied by that of the group that they move
to. Sign flipping would also respect the variances, but assumes symmetry, and tissue maps are skewed.

All of this follows from the residuals' coordinates in a basis of each group's rows of the design, so a batch of
permutations costs one matrix product. `wald` defines the notation.
"""

from functools import cache

import numpy as np

from neurosvm._utils.threads import map_threads
from neurosvm._utils.typing import Array
from neurosvm.errors import InputError
from neurosvm.matrix import FeatureMatrix
from neurosvm.matrix.scratch import TiledMatrix
from neurosvm.stats.linalg import compute_orthonormal_basis
from neurosvm.stats.permutations import generate_permutations
from neurosvm.vbm import wald
from neurosvm.vbm.partition import normalise_residuals, partition_design
from neurosvm.vbm.permuted_residuals import GroupTerms, PermutedResiduals
from neurosvm.vbm.specification import ExchangeabilityBlocks, GlmSpecification
from neurosvm.vbm.variance import assign_variance_groups

_MAX_SCALE_RATIO = 5  # between variance groups; limits the standardised residuals of a nearly constant group
_MIN_GROUP_DF = 0.5


class VoxelGlm(PermutedResiduals):
    """A `FittedGlm` of independent units. Its resamples are permutations.

    Parameters
    ----------
    data : FeatureMatrix of shape (n_rows, n_voxels)
        The responses. The model keeps float32 residuals of shape (n_units, n_voxels).
    specification : GlmSpecification
        The design matrix, contrast, variance groups and units.
    """

    def __init__(self, data: FeatureMatrix, specification: GlmSpecification) -> None:
        partition = partition_design(specification.design_matrix, specification.contrast)
        model_basis = np.c_[partition.nuisance_basis, partition.effect_basis]
        contrast_count = partition.effect_basis.shape[1]
        residual_df = len(model_basis) - model_basis.shape[1]
        self.effect_basis = partition.effect_basis
        self.effect_norm = partition.effect_norm
        self.identity = np.arange(len(model_basis))
        self._blocks = specification.exchangeability.blocks
        if np.abs(partition.nuisance_basis @ partition.nuisance_basis.sum(axis=0) - 1).max() > 1e-3:
            raise InputError(
                f"the null model of contrast '{specification.contrast.name}' has no intercept: `design_matrix` must "
                "span a constant column that the contrast does not test"
            )

        def compute_residuals(columns: slice) -> Array:
            return compute_normalised_residuals(
                data.read(columns), specification.exchangeability, partition.nuisance_basis
            )

        @cache
        def compute_unit_squares() -> Array:
            squares = map_threads(lambda columns: np.square(compute_residuals(columns)).sum(axis=1), data.list_tiles())
            return sum(squares, np.zeros(len(model_basis)))

        unit_dfs = 1 - (model_basis**2).sum(axis=1)
        assignment = assign_variance_groups(specification.variance_groups, compute_unit_squares, unit_dfs)
        self.variance_factors = assignment.factor_names
        membership = assignment.membership
        group_dfs = membership @ unit_dfs
        if group_dfs.min() < _MIN_GROUP_DF:
            raise InputError(
                f"too few residual degrees of freedom to estimate a variance for '{specification.contrast.name}'"
            )
        terms = _compute_group_terms(model_basis, partition.effect_basis, membership, group_dfs)
        # Exchanging two units with the same code changes no statistic.
        self._unit_codes = np.unique(np.c_[model_basis.round(9), membership.T], axis=0, return_inverse=True)[1]

        is_welch = bool(self.variance_factors)
        self.constant_df: float | None = None if is_welch else residual_df
        if contrast_count == 1:
            self.test_name = "Welch's t" if is_welch else "Student's t"
        else:
            self.test_name = "Welch's F" if is_welch else "F"
        self.partial_correlations = np.empty((contrast_count, data.shape[1]), np.float32)
        scales = np.ones((len(group_dfs), data.shape[1]), np.float32)

        def prepare_tile(columns: slice) -> Array:
            residuals = compute_residuals(columns)
            self.partial_correlations[:, columns] = partition.effect_basis.T @ residuals
            if is_welch:
                scales[:, columns] = _standardise_residuals(residuals, model_basis, membership, group_dfs)
            return residuals

        # Column-major, because single voxels are read.
        standardised = TiledMatrix((len(model_basis), data.shape[1]), wald.TILE_WIDTH, "F")
        standardised.fill(prepare_tile)
        super().__init__(standardised, scales, membership, terms, residual_df)

    def draw_resamples(self, count: int, rng: np.random.Generator, *, may_enumerate: bool) -> tuple[Array, bool]:
        """Implement `FittedGlm`. The residual of unit i moves to the row of the design that the resample gives it."""
        permutations = generate_permutations(self._unit_codes, self._blocks, count, rng, may_enumerate=may_enumerate)
        return permutations.orders, permutations.is_exhaustive


def compute_normalised_residuals(
    values: Array, exchangeability: ExchangeabilityBlocks | None, nuisance: Array
) -> Array:
    """Regress the nuisance out of a tile of voxels, and normalise the residuals.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_voxels)
        The responses.
    exchangeability : ExchangeabilityBlocks or None
        The units into which the rows are averaged first. With None, each row is a unit.
    nuisance : ndarray of shape (n_units, nuisance_rank)
        Orthonormal columns.

    Returns
    -------
    ndarray of shape (n_units, n_voxels)
        Float64 columns of norm 1; all zero where the norm was under 1e-6 of the voxel's largest absolute value.
    """
    magnitudes = np.abs(values).max(axis=0)
    values = values.astype(float, "F")
    if exchangeability:
        values = exchangeability.average_units(values)
    return normalise_residuals(values, nuisance, magnitudes)


def _compute_group_terms(model_basis: Array, effect_basis: Array, membership: Array, group_dfs: Array) -> GroupTerms:
    group_bases = [compute_orthonormal_basis(model_basis * in_group[:, None]) for in_group in membership]
    basis = np.hstack(group_bases)
    model_coordinates = basis.T @ model_basis
    # The residuals sum to zero in any order, so centring the basis saves one probe.
    probes = compute_orthonormal_basis(basis - basis.mean(axis=0)).T
    return GroupTerms(
        offsets=np.r_[0, np.cumsum([group_basis.shape[1] for group_basis in group_bases])],
        dfs=group_dfs,
        probes=probes,
        probe_to_basis=basis.T @ probes.T,
        basis_to_effect=np.ascontiguousarray((basis.T @ effect_basis).T),
        basis_to_misfit=np.eye(len(model_coordinates)) - model_coordinates @ model_coordinates.T,
        effect_grams=np.array([effect_basis[in_group].T @ effect_basis[in_group] for in_group in membership]),
    )


def _standardise_residuals(residuals: Array, model_basis: Array, membership: Array, group_dfs: Array) -> Array:
    """In place, divide `residuals` by their group's scale, keeping sum 0 and norm 1 in each voxel.

    Returns the scales (n_groups, n_voxels), relative to the largest in each voxel.
    """
    indicators = membership.astype(float)
    errors = (residuals.T @ model_basis @ model_basis.T).T
    errors -= residuals
    scales = np.sqrt(indicators @ np.square(errors, out=errors) / group_dfs[:, None]) + 1e-6
    scales = np.maximum(scales, scales.max(axis=0) / _MAX_SCALE_RATIO)
    residuals -= (indicators @ residuals / scales).sum(axis=0) / (indicators.sum(axis=1) @ (1 / scales))
    residuals *= np.matmul(1 / scales.T, indicators, out=errors.T).T
    norms = np.sqrt(np.einsum("ij,ij->j", residuals, residuals))
    residuals *= 1 / np.where(norms > 0, norms, 1)
    return scales / scales.max(axis=0)
