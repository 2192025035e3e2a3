"""The stored formats of neurosvm 0.1.0 still load. `data/make_format_1.py` wrote the fixtures, from simulated data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK_OPTIONS, get_modulated_path, link_scans, read_summary, read_tsv

from neurosvm.cli.parser import parse_arguments

FIXTURES = Path(__file__).parent / "data/format-1"


def assert_same_predictions(output_dir, expected_name):
    actual, expected = read_tsv(output_dir / "predictions.tsv"), read_tsv(FIXTURES / f"expected-{expected_name}.tsv")
    np.testing.assert_allclose(actual.decision, expected.decision, atol=1e-5)
    assert actual.drop(columns="decision").equals(expected.drop(columns="decision"))


@pytest.mark.parametrize("model", ["table", "rbf"])
def test_a_table_model_gives_its_recorded_predictions(model, cli, tmp_path):
    assert cli("predict", FIXTURES / "group/table/models" / model, FIXTURES / "simulated.csv", tmp_path)[0] == 0
    assert_same_predictions(tmp_path, f"table-{model}")


@pytest.mark.parametrize("model", ["whole-brain", "rbf"])
def test_a_map_model_gives_its_recorded_predictions_for_maps_and_derivatives(model, cli, tmp_path):
    maps = FIXTURES / "tiv.csv", "--images", get_modulated_path(FIXTURES, "{participant_id}")
    for source, *options in (maps, [FIXTURES]):
        assert cli("predict", FIXTURES / "group/maps/models" / model, source, tmp_path, *options)[0] == 0
        assert_same_predictions(tmp_path, f"maps-{model}")


def test_predict_rejects_maps_of_another_preprocessing_method(study, cli, tmp_path):
    old_model, new_model = FIXTURES / "group/maps/models/whole-brain", study[1] / "group/group/models/whole-brain"
    status, console_output = cli("predict", old_model, study[0], tmp_path)
    assert (status, "neurosvm BIDS_DIR OUTPUT_DIR group --config" in console_output) == (2, True)
    new_maps = study[1] / "volumes.tsv", tmp_path, "--images", get_modulated_path(study[1], "{participant_id}")
    for command in ((old_model, study[1], tmp_path), (old_model, *new_maps), (new_model, FIXTURES, tmp_path)):
        status, console_output = cli("predict", *command)
        assert (status, "trained on maps of preprocessing method" in console_output) == (2, True)
    assert cli("predict", new_model, study[1], tmp_path, "--participant-label", "02")[0] == 0
    assert list(read_tsv(tmp_path / "predictions.tsv").predicted) == ["patient"]


def test_a_stored_recipe_repeats_its_analysis_and_every_summary_key_remains(cli, tmp_path):
    assert parse_arguments(["b", "o", "group", "--config", str(FIXTURES / "group/maps/recipe.toml")]).fwhm == 6
    directory = shutil.copytree(FIXTURES / "group/table", tmp_path / "group/table")
    assert cli("analyze", FIXTURES / "simulated.csv", tmp_path, "--config", directory / "recipe.toml")[0] == 0

    def list_keys(content, path=()):
        items = content.items() if isinstance(content, dict) else ()
        return {path}.union(*(list_keys(value, (*path, key)) for key, value in items))

    old, new = read_summary(FIXTURES / "group/table"), read_summary(directory)
    assert list_keys(old) <= list_keys(new)
    assert new["settings"].items() >= old["settings"].items()


def mark_as_method_1(out, subjects):
    for subject in subjects:
        sidecar = out / subject / f"{subject}_preprocessing.json"
        sidecar_content = json.loads(sidecar.read_text())
        stored_keys = json.loads((FIXTURES / "sub-01/sub-01_preprocessing.json").read_text())
        sidecar.write_text(json.dumps({key: sidecar_content[key] for key in stored_keys} | {"method_version": 1}))


def test_an_analysis_never_mixes_methods(study, cli, tmp_path):
    bids, out = link_scans(study, tmp_path / "bids", 8), tmp_path / "out"
    subjects = sorted(path.name for path in bids.glob("sub-*"))
    for subject in subjects:
        shutil.copytree(study[1] / subject, out / subject)
    options = *QUICK_OPTIONS, "--regions", "Amygdala_L"
    mark_as_method_1(out, subjects[:1])
    status, console_output = cli(bids, out, "group", *options, "--no-preprocessing")
    assert (status, "submit again for sub-01" in console_output) == (1, True)
    maps = "--images", get_modulated_path(out, "{participant_id}")
    assert "of preprocessing methods 1" in cli("analyze", bids / "participants.tsv", out, *maps, *options)[1]
    status, console_output = cli(bids, out, "participant")
    assert (status, "1 scan(s) have derivatives of preprocessing method 1; they are recomputed" in console_output) == (
        0,
        True,
    )

    mark_as_method_1(out, subjects)
    assert cli(bids, out, "group", *options, "--no-preprocessing")[0] == 0
    model = json.loads((out / "group/group/models/whole-brain/model.json").read_text())
    assert (read_summary(out / "group/group")["versions"]["method"], model["training"]["method_version"]) == (1, 1)
    assert len(read_tsv(out / "volumes.tsv")) == 8


@pytest.mark.parametrize(
    ("name", "column"), [("model-v1", "expected_decision"), ("model-v1-rbf", "expected_rbf_decision")]
)
def test_a_format_1_model_gives_its_recorded_decision_values(name, column, cli, tmp_path):
    model = shutil.copytree(FIXTURES.parent / name, tmp_path / "model")
    assert cli("predict", model, FIXTURES.parent / "model-v1-simulated-input.tsv", tmp_path / "out")[0] == 0
    expected = read_tsv(FIXTURES.parent / "model-v1-simulated-input.tsv")[column]
    np.testing.assert_allclose(read_tsv(tmp_path / "out/predictions.tsv").decision, expected, atol=1e-3)

    np.savez(model / "arrays.npz", weights=np.array([print], object))
    assert "is damaged" in cli("predict", model, "any.tsv", tmp_path / "out")[1]
    (model / "model.json").write_text(json.dumps({"format_version": 99}))
    assert "upgrade neurosvm" in cli("predict", model, "any.tsv", tmp_path / "out")[1]
