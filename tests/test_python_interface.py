"""The functions and builders of docs/python.md, called as it describes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import link_scans, read_summary, read_tsv
from test_analyze import FEATURES, simulate_participants

from neurosvm.analysis.results import list_model_names
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.errors import InputError
from neurosvm.io.archive import load_archive, save_archive
from neurosvm.settings import Analysis, Prepared, Scans
from neurosvm.workflows.analysis import init_analysis_wf, store
from neurosvm.workflows.group import run_analyze
from neurosvm.workflows.participant import run_participant
from neurosvm.workflows.predict import run_predict

ANALYSIS = Analysis(target="group", covariates="age", permutations=19)
PREPARED = Prepared(features=FEATURES)


@pytest.fixture
def table(tmp_path):
    simulate_participants().to_csv(tmp_path / "subjects.csv", index=False)
    return tmp_path / "subjects.csv"


def compute_quadratic_kernel(a, b):
    return (1 + a @ b.T) ** 2


def build_workflow(table, directory):
    study = load_prepared_study(table, PREPARED, ANALYSIS)
    workflow = init_analysis_wf(models=list_model_names(study))
    workflow.base_dir = str(table.parent / "work")
    workflow.config["execution"] |= {"crashdump_dir": workflow.base_dir, "poll_sleep_duration": 0.1}
    workflow.inputs.inputnode.study = store(study, table.parent / "study.npz")
    workflow.inputs.inputnode.folder = str(directory)
    return workflow


def test_run_participant_returns_each_failure(study, tmp_path, capfd):
    bids_dir = link_scans(study, tmp_path / "bids", 1)
    shutil.copytree(study[0] / "sub-broken", bids_dir / "sub-broken")
    shutil.copytree(study[1] / "sub-01", tmp_path / "out/sub-01")
    failures = run_participant(bids_dir, tmp_path / "out", Scans(participant_label=["01", "broken"]))
    assert (list(failures), "is truncated" in failures["sub-broken"]) == (["sub-broken"], True)
    assert list(read_tsv(tmp_path / "out/volumes.tsv").participant_id) == ["sub-01"]
    assert capfd.readouterr() == ("", "")


def test_run_analyze_and_run_predict_return_their_summaries_and_print_nothing(table, tmp_path, capfd):
    summary = run_analyze(table, tmp_path / "out", ANALYSIS, PREPARED)
    assert summary == read_summary(tmp_path / "out/group/group")
    assert summary["models"]["table"]["balanced_accuracy"] > 0.8
    simulate_participants(20, seed=1).assign(participant_id=list("abcdefghijklmnopqrst")).to_csv(
        tmp_path / "new.csv", index=False
    )
    predicted = run_predict(tmp_path / "out/group/group/models/table", tmp_path / "new.csv", tmp_path / "new")
    rows = read_tsv(tmp_path / "new/predictions.tsv")
    assert predicted["models"]["table"]["accuracy"] == (rows.predicted == rows.true).mean() > 0.7
    assert capfd.readouterr() == ("", "")


def test_an_error_names_the_parameter_and_the_command_names_the_option(table, cli, tmp_path):
    with pytest.raises(InputError, match="`test_size` would have no effect"):
        run_analyze(table, tmp_path, Analysis(target="group", test_size=0.5), PREPARED)
    console_output = cli("analyze", table, tmp_path, "--target", "group", "--test-size", 0.5)[1]
    assert "--test-size would have no effect" in console_output


def test_a_kernel_that_is_a_function_passes_through_the_workflow(table, tmp_path):
    custom = Analysis(target="group", kernel=compute_quadratic_kernel, permutations=0, name="own")
    built_in = Analysis(target="group", kernel="polynomial", degree=2, permutations=0, name="built-in")
    for analysis in (custom, built_in):
        run_analyze(table, tmp_path, analysis, PREPARED)
    actual, expected = (read_tsv(tmp_path / "group" / name / "predictions.tsv") for name in ("own", "built-in"))
    np.testing.assert_allclose(actual.decision, expected.decision, atol=1e-3)
    assert not (tmp_path / "group/own/models/table").exists()


@pytest.mark.parametrize("plugin", ["Linear", "MultiProc"])
def test_the_analysis_builder_gives_the_results_of_run_analyze(plugin, table, tmp_path):
    expected = run_analyze(table, tmp_path / "out", ANALYSIS, PREPARED)
    build_workflow(table, tmp_path / "results").run(plugin=plugin, plugin_args={"n_procs": 2})
    actual = read_summary(tmp_path / "results")
    assert (actual["models"], actual["vbm"]) == (expected["models"], expected["vbm"])
    assert (tmp_path / "results/report.html").exists()


def test_the_analysis_builder_keeps_a_users_report(table, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/report.html").write_text("mine")
    with pytest.raises(RuntimeError, match=r"report\.html would be overwritten"):
        build_workflow(table, tmp_path / "results").run()
    assert (tmp_path / "results/report.html").read_text() == "mine"


def test_an_archive_keeps_types_and_loads_no_function_unless_allowed(tmp_path):
    content = {1: (np.float32(0.1), float("inf"), None), "a": [Path("p"), ANALYSIS]}
    save_archive(tmp_path / "a.npz", content)
    assert repr(load_archive(tmp_path / "a.npz", dict)) == repr(content)
    save_archive(tmp_path / "a.npz", [compute_quadratic_kernel])
    assert load_archive(tmp_path / "a.npz", list) == [compute_quadratic_kernel]
    with pytest.raises(ValueError, match="may not be loaded"):
        load_archive(tmp_path / "a.npz", list, import_functions=False)
