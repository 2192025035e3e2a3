import numpy as np
import pytest

from neurosvm.errors import InputError
from neurosvm.matrix import FeatureMatrix, check_matrix, to_float32


@pytest.fixture
def values():
    return np.arange(40, dtype=np.float32).reshape(4, 10)


@pytest.fixture(params=["in_memory", "on_disk"])
def matrix(request, values, tmp_path, monkeypatch):
    if request.param == "in_memory":
        return FeatureMatrix(values)
    monkeypatch.setattr("neurosvm.matrix.MAX_LOADED_BYTES", 0)
    FeatureMatrix(values).save(tmp_path / "matrix.npy")
    return FeatureMatrix.open(tmp_path / "matrix.npy")


@pytest.mark.parametrize(("width", "expected_stops"), [(4, [4, 8, 10]), (5, [5, 10]), (512, [10])])
def test_tiles_cover_every_column_once(matrix, values, width, expected_stops):
    tiles = list(matrix.iter_tiles(width))
    assert [tile.columns.stop for tile in tiles] == expected_stops
    np.testing.assert_array_equal(np.hstack([tile.values for tile in tiles]), values, strict=True)


def test_selections_and_products_equal_numpys(matrix, values):
    rows, columns = np.array([3, 0]), np.array([1, 2, 3, 9, 0, 0])
    selected = matrix.take_columns(columns).take_rows(rows)
    expected = values[np.ix_(rows, columns)]
    np.testing.assert_array_equal(np.asarray(selected), expected, strict=True)
    np.testing.assert_array_equal(selected @ columns, expected @ columns)
    np.testing.assert_array_equal(rows @ selected, rows @ expected)
    np.testing.assert_array_equal(selected.reduce_columns(lambda tile: tile.max(axis=0)), expected.max(axis=0))


def test_an_array_is_not_copied(values):
    assert np.shares_memory(np.asarray(FeatureMatrix(FeatureMatrix(values))), values)


def test_a_saved_matrix_is_a_numpy_file(matrix, values, tmp_path):
    matrix.save(tmp_path / "copy.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "copy.npy"), values, strict=True)


def test_a_missing_value_is_located_in_any_tile():
    values = np.zeros((2, 2**19), np.float32)
    values[1, 400_000] = np.nan
    with pytest.raises(InputError, match=r"nan at index \[1, 400000\]"):
        check_matrix(values, 2)


def test_invalid_shape_or_tile_width_is_rejected(values):
    with pytest.raises(InputError, match=r"`values` has shape \(10,\)"):
        FeatureMatrix(values[0])
    with pytest.raises(InputError, match="`width` must be at least 1"):
        list(FeatureMatrix(values).iter_tiles(0))
    with pytest.raises(InputError, match=r"shape \(4, 10\); expected \(5, columns\)"):
        check_matrix(FeatureMatrix(values), 5)


def test_to_float32_returns_contiguous_copy(values):
    assert not np.shares_memory(to_float32(values, range(10)), values)
    converted = to_float32(np.asfortranarray(values, float), range(10))
    assert converted.flags.c_contiguous
    np.testing.assert_array_equal(converted, values, strict=True)


@pytest.mark.parametrize("magnitude", [1e-13, 1e16])
def test_to_float32_names_feature_of_extreme_magnitude(magnitude):
    with pytest.raises(InputError, match="feature 'volume' reaches"):
        to_float32(np.array([[0, magnitude]]), ["zero", "volume"])
