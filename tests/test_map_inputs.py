"""The cohort-level check of external maps, and the input validation of `predict`. All maps are simulated."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import read_summary, read_tsv
from nilearn.image import smooth_img
from test_analyze import FEATURES, simulate_participants

from neurosvm.atlas import load_tissue_template
from neurosvm.dataset.map_profiles import estimate_smoothness
from neurosvm.dataset.maps import load_matrix
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.demo.simulate import simulate_smooth_noise
from neurosvm.errors import InputError
from neurosvm.images import FWHM_PER_SIGMA, Volume, apply_ramp, resample, smooth_array
from neurosvm.settings import Analysis, Prepared

MAP_COUNT = 10
PATTERN = "{participant_id}.nii"


@pytest.fixture(scope="module")
def images():
    template = load_tissue_template()
    rng = np.random.default_rng(0)
    gm = template.with_data(apply_ramp(template.data[0], 0.2, 0.7))
    grid = template.grid.with_spacing(3)
    maps = (resample(gm, grid, simulate_smooth_noise(rng, grid, 3, 8)) for _ in range(MAP_COUNT))
    return [
        volume.with_data(volume.data * (1 + 0.1 * simulate_smooth_noise(rng, grid, 1, 6)[0])).to_image()
        for volume in maps
    ]


def save_cohort(directory, images, prefix="sub-"):
    directory.mkdir(exist_ok=True)
    ids = [f"{prefix}{index + 1:02}" for index in range(len(images))]
    for identifier, image in zip(ids, images, strict=True):
        nib.save(image, directory / f"{identifier}.nii")
    pd.DataFrame({"participant_id": ids, "group": ["a", "b"] * (len(ids) // 2)}).to_csv(
        directory / "t.csv", index=False
    )
    return directory / "t.csv"


def load_study(directory, images, **options):
    return load_prepared_study(
        save_cohort(directory, images), Prepared(images=PATTERN), Analysis(target="group", **options)
    )


def read_data(study):
    return load_matrix(study.maps, study.space, 8, tissue_maps=study.tissue_maps)


def edit_image(image, function):
    return nib.Nifti1Image(function(image.get_fdata(dtype="f4")), image.affine)


@pytest.mark.parametrize("fwhm", [4, 8])
def test_smoothness_is_the_fwhm_of_a_blurred_edge(fwhm):
    cube = np.pad(np.ones((24, 24, 24)), 18) + 1
    volume = Volume(smooth_array(cube, fwhm / FWHM_PER_SIGMA / 1.5, truncate=5), np.diag([1.5, 1.5, 1.5, 1]))
    assert estimate_smoothness(volume) == pytest.approx(fwhm, rel=0.05)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda values: np.roll(values, 9, axis=1), "does not match the cohort"),
        (lambda values: values * (np.arange(values.shape[2]) > 13), "sub-01.nii"),
    ],
)
def test_the_space_is_inferred_from_the_cohort_and_a_mismatched_map_is_named(corrupt, reason, images, tmp_path):
    study = load_study(tmp_path, [edit_image(images[0], corrupt), *images[1:]])
    assert (study.is_mni, study.tissue_maps, len(study.atlas.names)) == (True, True, 117)
    ((excluded, cause),) = study.cohort.excluded
    assert (excluded, reason in cause, len(study.maps[0])) == ("sub-01", True, MAP_COUNT - 1)


def test_mixed_smoothness_is_rejected_and_smoothed_maps_need_a_stated_fwhm(images, tmp_path):
    smoothed = [smooth_img(image, 8) for image in images]
    with pytest.raises(InputError, match=r"differ in smoothness.*sub-06\.nii"):
        load_study(tmp_path, images[:5] + smoothed[5:], fwhm=8)
    with pytest.raises(InputError, match="differ in smoothness"):
        load_study(tmp_path, [smooth_img(image, 6) for image in images[:5]] + smoothed[5:], fwhm=0)
    with pytest.raises(InputError, match=r"smoothed already.*`fwhm` 0"):
        load_study(tmp_path, smoothed)
    assert load_study(tmp_path, smoothed, fwhm=0).is_input_smoothed


def test_a_map_in_other_units_is_rejected_by_name(images, tmp_path):
    with pytest.raises(InputError, match=r"sub-10\.nii: the values are 2\d\d times"):
        load_study(tmp_path, [*images[:-1], edit_image(images[-1], lambda values: 255 * values)])


def test_a_nan_background_is_zero(images, tmp_path):
    def read_with_background(fill_value):
        edited = [edit_image(image, lambda values: np.where(values < 0.1, fill_value, values)) for image in images]
        return read_data(load_study(tmp_path, edited))

    np.testing.assert_array_equal(read_with_background(np.nan), read_with_background(0))


def test_results_are_invariant_to_storage_order(images, tmp_path):
    expected = read_data(load_study(tmp_path, images))
    flipped = images[0].as_reoriented(np.array([[0, -1], [1, 1], [2, 1]]))
    permuted = images[1].as_reoriented(np.array([[2, 1], [0, -1], [1, 1]]))
    np.testing.assert_array_equal(read_data(load_study(tmp_path, [flipped, permuted, *images[2:]])), expected)


def test_identifiers_without_leading_zeros_match_their_maps(images, tmp_path):
    table = save_cohort(tmp_path, images)
    pd.read_csv(table).assign(participant_id=range(1, MAP_COUNT + 1)).to_csv(table, index=False)
    study = load_prepared_study(table, Prepared(images=PATTERN), Analysis(target="group"))
    assert dict(zip(study.cohort.ids, study.maps[0].paths, strict=True))["2"].name == "sub-02.nii"


def test_dropped_voxels_are_counted_and_predict_checks_its_maps(images, cli, tmp_path):
    nan_mask = np.zeros(images[0].shape, bool)
    nan_mask[20, 33:36, 20] = True
    with_nan = edit_image(images[0], lambda values: np.where(nan_mask, np.nan, values))
    table = save_cohort(tmp_path / "maps", [with_nan, *images[1:]])
    options = "--images", PATTERN, "--target", "group", "--permutations", 0
    assert cli("analyze", table, tmp_path / "out", *options)[0] == 0
    directory = tmp_path / "out/group/group"
    assert any(note.startswith("3 of the mask's") for note in read_summary(directory)["warnings"])
    for name, intent in (("stat-t_statmap", "t test"), ("stat-p_statmap", "p value")):
        header = nib.load(directory / f"label-GM_{name}.nii.gz").header
        assert (header["sform_code"], header.get_intent()[0]) == (4, intent)
    assert 4 < nib.load(directory / "label-GM_stat-t_statmap.nii.gz").header.get_intent()[1][0] <= MAP_COUNT - 2

    def predict(images, *options):
        table = save_cohort(tmp_path / "new", images, prefix="new")
        return cli("predict", directory / "models/whole-brain", table, tmp_path / "p", "--images", PATTERN, *options)

    assert predict(images[2:6])[0] == 0
    expected = read_tsv(tmp_path / "p/predictions.tsv").decision
    smoothed = [smooth_img(image, 8) for image in images[2:6]]
    status, output = predict(smoothed)
    assert (status, "give the --fwhm" in output) == (2, True)
    assert predict(smoothed, "--fwhm", 0)[0] == 0
    np.testing.assert_allclose(read_tsv(tmp_path / "p/predictions.tsv").decision, expected, atol=0.01)
    assert predict([edit_image(images[2], lambda values: 255 * values), *images[3:6]])[0] == 0
    assert list(read_tsv(tmp_path / "p/predictions.tsv").predicted.isna()) == [True, False, False, False]
    nib.save(edit_image(images[2], lambda values: np.roll(values, 6, axis=1)), tmp_path / "shifted.nii")
    output = cli("predict", directory / "models/whole-brain", tmp_path / "shifted.nii", tmp_path / "p")[1]
    assert "does not match the training maps" in output or "SD from the training mean" in output


def test_predict_excludes_outliers_and_scores_against_the_training_mean(cli, tmp_path):
    training = simulate_participants(60)
    training.to_csv(tmp_path / "t.csv", index=False)
    options = "--target", "age", "--features", *FEATURES, "--permutations", 0
    assert cli("analyze", tmp_path / "t.csv", tmp_path, *options)[0] == 0
    new = simulate_participants(12, seed=1).assign(participant_id=list("abcdefghijkl"), age=lambda rows: rows.age + 20)
    new.loc[0, "vol_b"] += 27 * training.vol_b.std()

    def predict(rows):
        rows.to_csv(tmp_path / "new.csv", index=False)
        return cli("predict", tmp_path / "group/age/models/table", tmp_path / "new.csv", tmp_path / "p")

    assert predict(new)[0] == 0
    rows = read_tsv(tmp_path / "p/predictions.tsv")
    scores = read_summary(tmp_path / "p")["models"]["table"]
    assert (list(rows.predicted.isna()), rows.reason[0][:8]) == ([True] + [False] * 11, "vol_b is")
    errors = (rows.predicted - rows.true)[1:]
    baseline_errors = (training.age.mean() - rows.true)[1:]
    assert scores["r2"] == pytest.approx(1 - (errors**2).sum() / (baseline_errors**2).sum(), abs=1e-5)
    assert scores["baseline_mae"] == pytest.approx(baseline_errors.abs().mean())

    assert "vol_b is" in predict(new[:1])[1]
    assert "table: MAE" in predict(new[1:2])[1]
    assert "n/a" not in (tmp_path / "p/report.html").read_text().partition("External test")[2].partition("</p>")[0]
