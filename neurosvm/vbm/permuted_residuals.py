"""The statistic maps of a fitted `glm` under permutations: complete, or only the voxels above a threshold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import special

from neurosvm._utils.typing import Array
from neurosvm.matrix import ColumnTile
from neurosvm.matrix.scratch import TiledMatrix
from neurosvm.vbm import wald
from neurosvm.vbm.screening import ReducedScreen, build_reduced_screen, compute_pair_terms
from neurosvm.vbm.statistic_map import StatisticMap, join_tiles

_MIN_SCREENED_PERMUTATIONS = 192
_MIN_SCREENED_VOXELS = 50_000
_PILOT_PERMUTATIONS = 48
_MAX_UNSCREENED_VOXELS = 500  # their complete maps take less time than compiling a screen
_PAIRS_PER_CALL = 4096  # their intermediate arrays stay in the CPU cache
_MIN_REFINED_FRACTION = 0.004  # of all pairs; if fewer pass a screen, a second one excludes too few to save time
_GROUP_SCREEN_COST = 200  # of `wald.screen_by_group_variances` for a pair, in the multiplications of a matrix product


@dataclass(frozen=True, eq=False)
class GroupTerms:
    """The terms of W that depend on neither the data nor the permutation. See `wald` for their shapes."""

    offsets: Array
    dfs: Array
    probes: Array
    probe_to_basis: Array
    basis_to_effect: Array
    basis_to_misfit: Array
    effect_grams: Array


class PermutedResiduals:
    """The methods of `FittedGlm` that compute maps.

    Parameters
    ----------
    residuals : TiledMatrix of shape (n_units, n_voxels)
        Standardised, as `wald` defines them.
    scales : ndarray of shape (n_groups, n_voxels)
    membership : ndarray of bool, shape (n_groups, n_units)
        The variance group of each row of the design.
    terms : GroupTerms
    residual_df : int
    """

    def __init__(
        self, residuals: TiledMatrix, scales: Array, membership: Array, terms: GroupTerms, residual_df: int
    ) -> None:
        self.contrast_count = len(terms.basis_to_effect)
        self.residual_df = residual_df
        self._residuals = residuals
        self._scales = scales
        self._membership = membership
        self._terms = terms
        matrices = terms.dfs, terms.probe_to_basis, terms.basis_to_effect, terms.effect_grams
        self._screen_terms = terms.offsets, *(matrix.astype(np.float32) for matrix in matrices)
        self._effect_weights = _compute_effect_weights(terms, scales)
        self._min_variance = _compute_min_variance(terms, scales)
        self._reduced_screen: ReducedScreen | None = None

    def prepare_screen(self, orders: Array, p_threshold: float) -> None:
        """Implement `FittedGlm`, for many permutations of many voxels. `screening` gives the method."""
        probe_count = len(self._terms.probes)
        group_count = len(self._terms.dfs)
        is_large = len(orders) >= _MIN_SCREENED_PERMUTATIONS and self._residuals.shape[1] >= _MIN_SCREENED_VOXELS
        if not is_large or probe_count == self.contrast_count:
            return
        k = self.contrast_count
        critical_f = special.fdtri(k, self.residual_df, 1 - p_threshold)
        threshold = float(np.sqrt(critical_f) if k == 1 else critical_f)
        pilot_orders = orders[:_PILOT_PERMUTATIONS]
        pilot = []
        for item in self.compute_thresholded_maps(pilot_orders, threshold):
            p_values = special.fdtrc(k, 1 / item.inverse_df, item.values**2 if k == 1 else item.values)
            pilot.append(item.voxels[p_values < p_threshold])
        exact_cost = probe_count + (group_count + _GROUP_SCREEN_COST / orders.shape[1] if group_count > 2 else 0)
        self._reduced_screen = build_reduced_screen(
            partial(self._compute_pair_coordinates, pilot_orders),
            self._terms.probes,
            self._effect_weights,
            pilot,
            threshold,
            exact_cost,
        )

    def _compute_pair_coordinates(self, orders: Array, pairs: Array) -> Array:
        """The coordinates (n_probes, n_pairs) of `pairs` of an index in `orders` and a voxel, sorted by voxel."""
        probes, membership = self._permute_rows(orders)
        parts = []
        for columns in self._residuals.tiles:
            tile_pairs = pairs[slice(*np.searchsorted(pairs[:, 1], [columns.start, columns.stop]))]
            tile_pairs = (tile_pairs - [0, columns.start]).astype(np.int32)
            parts.append(compute_pair_terms(tile_pairs, probes, membership, self._residuals.read(columns).T)[0])
        return np.hstack(parts)

    def compute_maps(self, orders: Array) -> list[StatisticMap]:
        """Implement `FittedGlm`."""
        membership = self._permute_membership(orders)
        voxel_count = self._residuals.shape[1]
        values = np.empty((len(orders), voxel_count), np.float32)
        inverse_dfs = np.empty_like(values)
        for tile, coordinates in self._iter_coordinates(orders, self._terms.probes):
            shape = (len(orders), tile.values.shape[1])
            _, tile_values, tile_inverse_dfs = self._compute_wald(
                _flatten_pairs(coordinates[..., : shape[1]], shape),
                _flatten_pairs(self._scales[:, None, tile.columns], shape),
                _flatten_pairs(_sum_group_squares(membership, tile.values), shape),
            )
            values[:, tile.columns] = tile_values.reshape(shape)
            inverse_dfs[:, tile.columns] = tile_inverse_dfs.reshape(shape)
        voxels = np.arange(voxel_count, dtype=np.int32)
        return [StatisticMap(voxels, *fields) for fields in zip(values, inverse_dfs, strict=True)]

    def compute_thresholded_maps(self, orders: Array, threshold: float) -> list[StatisticMap]:
        """Implement `FittedGlm`."""
        if self._residuals.shape[1] <= _MAX_UNSCREENED_VOXELS:
            return self.compute_maps(orders)
        screen = self._reduced_screen
        if screen is None or threshold < screen.threshold * (1 - 1e-6):
            return self._compute_bounded_maps(orders, threshold)
        maps = self._compute_screened_maps(orders, threshold, screen)
        # A maximum below the screen's threshold may have been missed.
        missed = [index for index, item in enumerate(maps) if np.abs(item.values).max(initial=0) < screen.threshold]
        if missed:
            for index, item in zip(missed, self._compute_bounded_maps(orders[missed], threshold), strict=True):
                maps[index] = item
        return maps

    def _compute_screened_maps(self, orders: Array, threshold: float, screen: ReducedScreen) -> list[StatisticMap]:
        pair_buffer = np.empty((len(orders) * wald.TILE_WIDTH, 2), np.int32)
        cut_offs = np.full(len(orders), screen.cut_off)
        unit_variances = np.ones(wald.TILE_WIDTH, np.float32)
        slots = ((0,) * self.contrast_count, (0,) * len(screen.probes))
        probes, membership = self._permute_rows(orders)

        def find_candidates(tile: ColumnTile, coordinates: Array, *_: object) -> tuple[Array, ...]:
            weights = np.ascontiguousarray(screen.effect_weights[:, tile.columns])
            variances = unit_variances[: weights.shape[1]]
            count = wald.screen_by_min_variance(
                coordinates, weights, variances, *slots, screen.cut_off, cut_offs, pair_buffer
            )
            return pair_buffer[:count], *compute_pair_terms(pair_buffer[:count], probes, membership, tile.values.T)

        return self._evaluate_candidates(orders, screen.probes, find_candidates, threshold, screen.threshold)

    def _compute_bounded_maps(self, orders: Array, threshold: float) -> list[StatisticMap]:
        membership = self._permute_membership(orders)
        pair_buffer = np.empty((len(orders) * wald.TILE_WIDTH, 2), np.int32)
        slots = ((0,) * self.contrast_count, (0,) * len(self._terms.probes))

        def find_candidates(tile: ColumnTile, coordinates: Array, *limits: object) -> tuple[Array, ...]:
            if len(membership) > 2:  # the cheaper bound would exclude too few pairs
                sums_of_squares = _sum_group_squares(membership, tile.values)
                scales = np.ascontiguousarray(self._scales[:, tile.columns])
                count = wald.screen_by_group_variances(
                    coordinates, scales, sums_of_squares, *self._screen_terms, *limits, pair_buffer
                )
            else:
                weights = np.ascontiguousarray(self._effect_weights[:, tile.columns])
                variances = self._min_variance[tile.columns]
                count = wald.screen_by_min_variance(coordinates, weights, variances, *slots, *limits, pair_buffer)
            pairs = pair_buffer[:count]
            return pairs, *wald.gather_candidates(pairs, coordinates, tile.values.T, membership)

        return self._evaluate_candidates(orders, self._terms.probes, find_candidates, threshold, 0)

    def _evaluate_candidates(
        self,
        orders: Array,
        probes: Array,
        find_candidates: Callable[..., tuple[Array, ...]],
        threshold: float,
        min_maximum: float,
    ) -> list[StatisticMap]:
        """Compute W for the candidates of many tiles at a time. A maximum below `min_maximum` may be missed.

        `find_candidates` takes a tile, its coordinates on `probes`, the threshold on W and the running maxima. It
        returns pairs (n_pairs, 2) within the tile, and their coordinates and sums of squares.
        """
        power = 2 if self.contrast_count == 1 else 1
        wald_threshold = threshold**power
        running_maxima = np.zeros(len(orders))
        results = []
        pending = []
        pair_count = 0
        for tile, tile_coordinates in self._iter_coordinates(orders, probes):
            pairs, *terms = find_candidates(tile, tile_coordinates, wald_threshold, running_maxima)
            pending.append((pairs[:, 0].copy(), pairs[:, 1] + np.int32(tile.columns.start), *terms))
            pair_count += len(pairs)
            if pair_count < _PAIRS_PER_CALL and tile.columns.stop < self._residuals.shape[1]:
                continue
            candidates = [np.concatenate(parts, axis=-1) for parts in zip(*pending, strict=True)]
            candidates.append(self._scales.take(candidates[1], axis=1))
            if (
                len(self._membership) > 1
                and pair_count > _MIN_REFINED_FRACTION * len(pending) * tile_coordinates[0].size
            ):
                limit = max(min(wald_threshold, running_maxima.min()), min_maximum**power)
                candidates = self._refine_candidates(candidates, limit)
            permutations, voxels, coordinates, sums_of_squares, scales = candidates
            statistics = self._compute_wald(coordinates.astype(float), scales, sums_of_squares.astype(float))
            pairs = np.column_stack([permutations, voxels])
            results.append(wald.select_suprathreshold(pairs, 0, *statistics, wald_threshold, running_maxima))
            pending = []
            pair_count = 0
        return join_tiles(results, len(orders))

    def _refine_candidates(self, candidates: list[Array], limit: float) -> list[Array]:
        """Keep the pairs whose tightest bound on W reaches `limit`. They are screened as one permutation's voxels."""
        _, voxels, coordinates, sums_of_squares, scales = candidates
        pairs = np.empty((len(voxels), 2), np.int32)
        count = wald.screen_by_group_variances(
            coordinates[:, None], scales, sums_of_squares[:, None], *self._screen_terms, limit, np.array([limit]), pairs
        )
        return [values.take(pairs[:count, 1], axis=-1) for values in candidates]

    def _compute_wald(self, coordinates: Array, scales: Array, sums_of_squares: Array) -> tuple[Array, Array, Array]:
        terms = self._terms
        return wald.compute_wald(
            coordinates,
            scales,
            sums_of_squares,
            terms.offsets,
            terms.dfs,
            terms.probe_to_basis,
            terms.basis_to_effect,
            terms.basis_to_misfit,
            terms.effect_grams,
        )

    def _permute_membership(self, orders: Array) -> Array:
        """(n_groups, n_permutations, n_units): 1 where a unit's residual moves into a group."""
        return np.ascontiguousarray(self._membership[:, orders], np.float32)

    def _permute_rows(self, orders: Array) -> list[Array]:
        """The probes and the membership, each of shape (n_permutations, n_rows, n_units)."""
        return [
            np.ascontiguousarray(rows.astype(np.float32)[:, orders].transpose(1, 0, 2))
            for rows in (self._terms.probes, self._membership)
        ]

    def _iter_coordinates(self, orders: Array, probes: Array) -> Iterator[tuple[ColumnTile, Array]]:
        """Each tile of residuals, and its coordinates (n_probes, n_permutations, TILE_WIDTH) in a reused buffer."""
        probes = np.ascontiguousarray(probes.astype(np.float32)[:, orders]).reshape(-1, orders.shape[1])
        products = np.empty((len(probes), wald.TILE_WIDTH), np.float32)
        for tile in self._residuals:
            np.matmul(probes, tile.values, out=products[:, : tile.values.shape[1]])
            yield tile, products.reshape(-1, len(orders), wald.TILE_WIDTH)


def _compute_effect_weights(terms: GroupTerms, scales: Array) -> Array:
    """(n_contrasts * n_probes, n_voxels): each voxel's linear map from coordinates to effects."""
    group_weights = np.array(
        [
            terms.basis_to_effect[:, start:stop] @ terms.probe_to_basis[start:stop]
            for start, stop in pairwise(terms.offsets)
        ],
        np.float32,
    )
    return np.tensordot(group_weights.reshape(len(group_weights), -1), scales, (0, 0))


def _compute_min_variance(terms: GroupTerms, scales: Array) -> Array:
    """(n_voxels,): in any permutation, V is at least this times 1 - |coordinates|^2.

    The bound holds because fitting each group separately can only lower its residual variance.
    """
    group_factors = np.linalg.eigvalsh(terms.effect_grams)[:, 0].clip(0) / terms.dfs
    return (scales**2 * group_factors[:, None].astype(np.float32)).min(axis=0)


def _sum_group_squares(membership: Array, residuals: Array) -> Array:
    """(n_groups, n_permutations, n_voxels): the sum of the squared residuals that move into each group."""
    return (membership.reshape(-1, len(residuals)) @ residuals**2).reshape(*membership.shape[:2], -1)


def _flatten_pairs(values: Array, shape: tuple[int, int]) -> Array:
    """Broadcast to (n, n_permutations, n_voxels), and return float64 with one column for each pair."""
    return np.broadcast_to(values, (len(values), *shape)).astype(float, "C").reshape(len(values), -1)
