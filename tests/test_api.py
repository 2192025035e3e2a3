"""The Python classes give the commands' numbers, and nilearn's. All maps are simulated."""

import pickle
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, get_modulated_path, simulate_maps
from nilearn import plotting
from nilearn.glm.second_level import SecondLevelModel
from nilearn.image import resample_img
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from neurosvm import ImageDecoder, NormativeModel, SecondLevelGLM, load_results
from neurosvm.errors import InputError
from neurosvm.settings import Analysis, Prepared
from neurosvm.workflows.group import run_analyze

SHAPE = (14, 16, 12)


@pytest.fixture(scope="module")
def cohort():
    """Images in memory, and a table whose identifiers are not sorted."""
    rng = np.random.default_rng(0)
    data, space = simulate_maps(rng, 36, SHAPE)
    table = pd.DataFrame({"participant_id": [f"sub-{index:02}" for index in rng.permutation(36)]})
    table = table.assign(group=["control", "control", "patient"] * 12, age=rng.uniform(20, 80, 36), sex=["F", "M"] * 18)
    data[table.group == "patient", 500:800] -= 0.1
    data[:, 2000:2300] -= 0.003 * table.age.to_numpy("f4")[:, None]
    return [nib.Nifti1Image(row.reshape(SHAPE), space.affine) for row in data], table


def run_command(cohort, directory, **options):
    images, table = cohort
    for name, image in zip(table.participant_id, images, strict=True):
        nib.save(nib.Nifti1Image(image.dataobj, image.affine), directory / f"{name}.nii")
    analysis = Analysis(name="result", fwhm=4, **options)
    run_analyze(table, str(directory), analysis, Prepared(images=f"{directory}/{{participant_id}}.nii"))
    return load_results(directory / "group/result")


def assert_same_image(actual, expected, **tolerances):
    np.testing.assert_allclose(actual.affine, expected.affine)
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), **tolerances)


def test_the_classes_give_the_numbers_of_group_on_the_simulated_cohort(study, capsys):
    results = load_results(study[1] / "group/group")
    table = results.participants
    paths = [get_modulated_path(study[1], name) for name in table.participant_id]
    contrast = SecondLevelGLM("group").fit(paths, table).compute_contrast("group", n_permutations=39)
    assert_same_image(contrast.stat_img, results.images["label-GM_stat-t_statmap"], atol=1e-3)
    columns = ["voxels", "p_fwe", "peak_region"]
    pd.testing.assert_frame_equal(contrast.clusters[columns][:3], results.clusters[columns][:3], check_dtype=False)
    decoder = ImageDecoder(n_permutations=39).fit(paths, table.group, confounds=table[["tiv"]])
    for name in ("balanced_accuracy", "auc", "p_value"):
        assert decoder.cv_scores_[name] == results.summary["models"]["whole-brain"][name]
    assert decoder.regions_.region[:10].tolist() == results.regions.region[:10].tolist()
    assert decoder.regions_.weight_percent[0] == pytest.approx(results.regions.weight_percent[0], rel=1e-4)
    assert capsys.readouterr() == ("", "")
    plotting.plot_stat_map(contrast.stat_img, cut_coords=(-25, -20, -15), bg_img=None).close()

    # Maps of the same space on another grid get nearly the same decisions.
    affine = np.array([[-2.0, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
    options = {"force_resample": True, "copy_header": True}
    regridded = [resample_img(path, affine, (91, 109, 91), **options) for path in paths[:2]]
    expected = decoder.decision_function(paths[:2], table[["tiv"]][:2])
    assert np.ptp(expected) > 0.5
    np.testing.assert_allclose(decoder.decision_function(regridded, table[["tiv"]][:2]), expected, atol=0.05)
    with pytest.raises(InputError, match=r"imgs\[0\] (lacks|is not on the grid)"):
        decoder.predict([image.slicer[:, :, 14:] for image in regridded], table[["tiv"]][:2])


def test_a_table_in_another_order_than_its_files_is_refused(cohort, tmp_path):
    paths = [tmp_path / f"mwp1{name}_T1w.nii" for name in cohort[1].participant_id]
    for image, path in zip(cohort[0], paths, strict=True):
        nib.save(nib.Nifti1Image(image.dataobj, image.affine), path)
    with pytest.raises(InputError, match="in different orders"):
        SecondLevelGLM("group").fit(paths, cohort[1].sort_values("age"))


def test_equal_variances_give_nilearns_t_map(cohort):
    images, table = cohort
    glm = SecondLevelGLM("group + age", smoothing_fwhm=6, equal_variance=True).fit(images, table)
    design = pd.DataFrame({"patient": 1.0 * (table.group == "patient"), "age": table.age, "intercept": 1.0})
    peer = SecondLevelModel(mask_img=glm.mask_img_, smoothing_fwhm=6).fit(images, design_matrix=design)
    for contrast, column in (("group", "patient"), ("age", "age")):
        result = glm.compute_contrast(contrast, n_permutations=0)
        assert_same_image(result.stat_img, peer.compute_contrast(column, output_type="stat"), atol=2e-3)
        assert result.p_fwe_img is None


def test_a_contrast_equals_the_commands(cohort, tmp_path):
    expected = run_command(cohort, tmp_path, formula="group * age + sex", contrast="group:age", permutations=49)
    images, table = cohort
    glm = SecondLevelGLM("group * age + sex", smoothing_fwhm=4).fit(nib.concat_images(images), table)
    result = glm.compute_contrast("group:age", n_permutations=49)
    assert_same_image(result.stat_img, expected.images["label-GM_contrast-groupage_stat-t_statmap"])
    assert_same_image(result.p_fwe_img, expected.images["label-GM_contrast-groupage_stat-p_desc-fwe_statmap"])
    np.testing.assert_allclose(glm.design_matrix_.age, table.age - table.age.mean())


def test_categories_spaces_and_missing_values_in_a_dataframe(cohort):
    images, table = cohort
    table = pd.DataFrame({"disease stage": pd.Categorical([1, 2, 3] * 12), "age": table.age.mask(table.index == 4)})
    with pytest.warns(UserWarning, match="1 row.s. were excluded; 5: no value for age"):
        glm = SecondLevelGLM("`disease stage` + age").fit(images, table.set_axis(range(100, 136)))
    result = glm.compute_contrast("`disease stage`", n_permutations=0)
    assert (result.test, len(result.pairwise), len(glm.design_matrix_)) == ("Welch's F", 3, 35)
    with pytest.raises(InputError, match="`imgs` has 35 images, and there are 36 rows"):
        glm.fit(images[1:], table)
    with pytest.raises(InputError, match=r"^imgs\[3\] is blank"):
        SecondLevelGLM("age").fit(
            [*images[:3], nib.Nifti1Image(np.zeros(SHAPE), images[0].affine), *images[4:]], cohort[1]
        )


def test_the_decoder_follows_scikit_learn(cohort):
    images, table = cohort
    decoder = ImageDecoder(cv="kfold", n_permutations=0, smoothing_fwhm=4, select="t")
    with pytest.raises(NotFittedError):
        decoder.predict(images)
    assert clone(decoder).get_params() == decoder.get_params()
    is_patient = (table.group == "patient").to_numpy()
    assert cross_val_score(decoder, images, is_patient, cv=2).min() > 0.9
    decoder.fit(images[:30], is_patient[:30], confounds=table[["age", "sex"]][:30])
    restored = pickle.loads(pickle.dumps(decoder))
    np.testing.assert_array_equal(
        restored.predict(images[30:], table[["age", "sex"]][30:]), is_patient[30:], strict=True
    )
    assert decoder.coef_img_.get_fdata().ravel()[500:800].mean() < 0
    with pytest.raises(InputError, match="no column 'age'"):
        decoder.predict(images[30:])
    assert decoder.fit(images, [0, 1, 2] * 12).coef_img_.shape == (*SHAPE, 3)


def test_a_regression_keeps_the_order_of_its_rows_and_equals_the_commands(cohort, tmp_path):
    images, table = cohort
    expected = run_command(cohort, tmp_path, target="age", covariates="sex", permutations=0, no_vbm=True).predictions
    expected = expected.query("model == 'whole-brain'").set_index("participant_id").loc[table.participant_id]
    decoder = ImageDecoder(n_permutations=0, smoothing_fwhm=4).fit(images, table.age, table[["participant_id", "sex"]])
    np.testing.assert_allclose(
        decoder.cv_predictions_[["true", "predicted"]], expected[["true", "predicted"]], rtol=1e-6
    )


def test_z_maps_equal_the_commands(cohort, tmp_path):
    images, table = cohort
    options = {"target": "group", "normative": "control", "formula": "age + sex", "no_vbm": True, "no_models": True}
    expected = run_command(cohort, tmp_path, **options)
    controls = np.flatnonzero(table.group == "control")
    model = NormativeModel("age + sex", smoothing_fwhm=4).fit([images[row] for row in controls], table.iloc[controls])
    for name, image in zip(table.participant_id[:3], model.transform(images[:3], table[:3]), strict=True):
        assert_same_image(image, expected.images[f"{name}_label-GM_stat-z_statmap"], atol=1e-5)
    assert_same_image(model.transform(images[2], table.iloc[2])[0], image)
    expected_z = expected.deviations.set_index("participant_id").z[table.participant_id[:3]]
    np.testing.assert_allclose(model.score_regions(images[:3], table[:3]).z, expected_z, atol=1e-5)


def test_results_of_the_first_release_load():
    results = load_results(ROOT / "tests/data/format-1/group/table")
    assert results.clusters is None
    assert results.summary["format_version"] == 1
    with pytest.raises(InputError, match=r"its analyses are .*group/maps"):
        load_results(ROOT / "tests/data/format-1")


def test_the_reference_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "docs/generate_reference.py"], text=True)
    assert generated == (ROOT / "docs/reference.md").read_text()
