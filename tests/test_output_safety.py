"""A run replaces only neurosvm's outputs, and a failed run preserves the previous result."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import pytest
from conftest import get_modulated_path, link_scans, read_summary, read_tsv
from matplotlib.figure import Figure
from test_analyze import save_maps, simulate_participants

from neurosvm.interfaces import analysis as interfaces
from neurosvm.io.directories import atomic_directory, recover_directory
from neurosvm.io.files import get_file_signature


@pytest.fixture
def analyze(cli, tmp_path):
    simulate_participants().assign(**{"APOE e4": [0, 1] * 15, "APOE/e4": [0, 0, 1] * 10}).to_csv(
        tmp_path / "t.csv", index=False
    )

    def run(*options, target="group"):
        common_options = "--target", target, "--features", "vol_a", "--permutations", 0
        return cli("analyze", tmp_path / "t.csv", tmp_path / "out", *common_options, *options)

    return run


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_a_rerun_keeps_the_users_files_and_drops_its_own_stale_ones(analyze, cli, tmp_path):
    directory = tmp_path / "out/group/group"
    assert analyze("--compare", "name=extra")[0] == 0
    assert cli("predict", directory / "models/table", tmp_path / "t.csv", directory / "external")[0] == 0
    for name in ("notes.txt", "figures/mine.svg", "models/table/README", ".hidden"):
        (directory / name).write_text(name)
    (directory / "empty").mkdir()
    (directory / "link").symlink_to(tmp_path / "absent")
    owned = {*read_summary(directory)["files"], "summary.json"}
    expected = {name: content for name, content in read_tree(directory).items() if name not in owned}
    for seed in (1, 2):
        assert analyze("--seed", seed)[0] == 0
        assert expected.items() <= read_tree(directory).items()
    assert (len(expected), read_summary(directory)["settings"]["seed"]) == (7, 2)
    assert (directory / "empty").is_dir()
    assert (directory / "link").is_symlink()
    assert not (directory / "models/extra").exists()


def test_a_rerun_keeps_an_edited_result_under_another_name(analyze, tmp_path):
    assert analyze()[0] == 0
    (tmp_path / "out/group/group/features.tsv").write_text("annotated")
    assert (analyze("--seed", 1)[0], analyze("--seed", 2)[0]) == (0, 0)
    assert [path.read_text() for path in tmp_path.glob("out/group/group/edited-*")] == ["annotated"]


def test_a_users_file_with_the_name_of_a_new_output_raises_an_error(analyze, tmp_path):
    assert analyze()[0] == 0
    (tmp_path / "out/group/group/choices.tsv").write_text("mine")
    before = read_tree(tmp_path / "out")
    status, console_output = analyze("--C", 1, 10)
    assert (status, "choices.tsv was not written by neurosvm" in console_output) == (2, True)
    assert read_tree(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["report.html", "summary.json", "predictions.tsv"])
def test_predict_does_not_overwrite_a_users_file(name, analyze, cli, tmp_path):
    analyze()
    command = "predict", tmp_path / "out/group/group/models/table", tmp_path / "t.csv", tmp_path / "new"
    assert (cli(*command)[0], cli(*command)[0]) == (0, 0)
    (tmp_path / "new" / name).write_text("{}")
    status, console_output = cli(*command)
    assert (status, name in console_output, (tmp_path / "new" / name).read_text()) == (2, True, "{}")


@pytest.mark.parametrize(
    "name", ["volumes.tsv", "quality.tsv", "quality.html", "sub-01/anat/sub-01_label-GM_probseg.nii.gz"]
)
def test_participant_does_not_overwrite_a_users_file(name, study, cli, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("participant_id\tmine\n")
    status, console_output = cli(link_scans(study, tmp_path / "bids", 1), tmp_path / "out", "participant")
    assert (status, name in console_output) == (2, True)
    assert read_tree(tmp_path / "out") == {name: b"participant_id\tmine\n"}


def test_a_default_name_never_replaces_another_targets_analysis(analyze, tmp_path):
    assert analyze(target="APOE e4")[0] == 0
    status, console_output = analyze(target="APOE/e4")
    assert (status, "holds the analysis of 'APOE e4'" in console_output) == (2, True)
    assert read_summary(tmp_path / "out/group/APOE_e4")["target"] == "APOE e4"
    assert analyze("--name", "APOE_e4", target="APOE/e4")[0] == 0


@pytest.mark.parametrize("failing_rename", [1, 2, 3, 4])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_failure_at_any_rename_causes_no_data_loss(failing_rename, is_killed, tmp_path, monkeypatch):
    directory = tmp_path / "result"
    directory.mkdir()
    (directory / "output").write_text("old")
    (directory / "user_file").write_text("notes")
    rename, calls = Path.rename, []

    def fail_rename(source, destination):
        calls.append(source)
        if len(calls) == failing_rename or (is_killed and len(calls) > failing_rename):
            raise OSError("failed")
        return rename(source, destination)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="failed"):
        patch.setattr(Path, "rename", fail_rename)
        with atomic_directory(directory, lambda _: ["output"]) as partial:
            (partial / "output").write_text("new")
    if is_killed or failing_rename > 2:
        recover_directory(directory, lambda _: ["output"])
    assert read_tree(directory) == {"output": b"old" if failing_rename <= 2 else b"new", "user_file": b"notes"}


def test_the_fingerprint_is_of_the_inputs_as_they_were_read(analyze, cli, tmp_path, monkeypatch):
    series, affine = save_maps(tmp_path / "maps")
    command = "analyze", tmp_path / "t.csv", tmp_path / "out", "--target", "group", "--permutations", 0
    command += "--images", "maps/mwp1{participant_id}_T1w.nii"
    store_maps = interfaces.store_maps

    def store_maps_and_edit_one(*arguments):
        stored = store_maps(*arguments)
        nib.save(nib.Nifti1Image(series[..., 0] + 0.01, affine), tmp_path / "maps/mwp1sub-1_T1w.nii")
        return stored

    with monkeypatch.context() as patch:
        patch.setattr(interfaces, "store_maps", store_maps_and_edit_one)
        assert cli(*command)[0] == 0
    assert "up to date" not in cli(*command)[1]
    assert "up to date" in cli(*command)[1]


def test_results_persist_after_a_plotting_error_and_a_rerun_draws_only_the_report(analyze, cli, tmp_path, monkeypatch):
    save_maps(tmp_path / "maps")
    command = "analyze", tmp_path / "t.csv", tmp_path / "out", "--target", "group", "--permutations", 9
    command += "--images", "maps/mwp1{participant_id}_T1w.nii"
    directory = tmp_path / "out/group/group"

    def fail(*_, **__):
        raise RuntimeError("cannot draw")

    with monkeypatch.context() as patch:
        patch.setattr(Figure, "savefig", fail)
        status, console_output = cli(*command)
    assert (status, "cannot draw" in console_output, (directory / "report.html").exists()) == (1, True, False)
    results = [directory / name for name in ("clusters.tsv", "label-GM_stat-t_statmap.nii.gz")]
    results += [directory / "predictions.tsv", directory / "models/whole-brain/arrays.npz"]
    signatures = list(map(get_file_signature, results))
    scores = read_summary(directory)["models"]

    status, console_output = cli(*command)
    assert (status, "drawing the report" in console_output) == (0, True)
    assert (list(map(get_file_signature, results)), read_summary(directory)["models"]) == (signatures, scores)
    assert sorted(read_tree(directory)) == sorted([*read_summary(directory)["files"], "summary.json"])
    assert "balanced accuracy" in (directory / "report.html").read_text()
    assert "The analysis is up to date" in cli(*command)[1]


def test_a_second_acquisition_is_kept_beside_the_first(study, cli, tmp_path):
    anat, out = tmp_path / "bids/sub-01/anat", tmp_path / "out"
    anat.mkdir(parents=True)
    for acquisition, subject in (("a", "sub-01"), ("b", "sub-02")):
        shutil.copy(study[0] / f"{subject}/anat/{subject}_T1w.nii.gz", anat / f"sub-01_acq-{acquisition}_T1w.nii.gz")

    def select(acquisition):
        (tmp_path / "filter.json").write_text(json.dumps({"t1w": {"acquisition": acquisition}}))
        status, console_output = cli(
            tmp_path / "bids", out, "participant", "--bids-filter-file", tmp_path / "filter.json"
        )
        assert status == 0
        return "0 to do" in console_output, *read_tsv(out / "volumes.tsv").gm_ml

    first_ml, second_ml = read_tsv(study[1] / "volumes.tsv").gm_ml[:2]
    assert select("a") == (False, first_ml)
    first_files = read_tree(out / "sub-01")
    assert select("b") == (False, second_ml)
    assert first_files.items() <= read_tree(out / "sub-01").items()
    assert (out / "sub-01/anat/sub-01_acq-b_label-GM_probseg.nii.gz").exists()
    assert "sub-01_acq-b_quality.html" in (out / "quality.html").read_text()
    assert (select("a"), select("b")) == ((True, first_ml), (True, second_ml))


def test_the_cohort_tables_list_the_current_data_set(study, cli, tmp_path):
    bids, out = link_scans(study, tmp_path / "bids", 3), tmp_path / "out"
    for subject in ("sub-01", "sub-02", "sub-03"):
        shutil.copytree(study[1] / subject, out / subject)
    shutil.rmtree(bids / "sub-02")
    assert cli(bids, out, "participant", "--participant-label", "01")[0] == 0
    for name in ("volumes.tsv", "quality.tsv"):
        assert list(read_tsv(out / name).participant_id) == ["sub-01", "sub-03"]
    assert get_modulated_path(out, "sub-02").exists()

    read_tsv(out / "volumes.tsv").assign(group="mine").to_csv(out / "volumes.tsv", sep="\t", index=False)
    assert "volumes.tsv would be overwritten" in cli(bids, out, "participant")[1]
