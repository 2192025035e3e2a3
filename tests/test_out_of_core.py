"""Results are the same in memory and on disk, for any tiles, threads and tasks, and after a kill."""

import logging
import shutil
import tracemalloc
from collections import namedtuple
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import build_two_group_design, read_summary, read_tsv, simulate_maps

from neurosvm import matrix
from neurosvm._utils.threads import limit_threads
from neurosvm._utils.workspace import Workspace, use_workspace
from neurosvm.analysis.results import list_model_names
from neurosvm.dataset import maps, matrix_cache, prepared
from neurosvm.errors import InputError
from neurosvm.interfaces import analysis as interfaces
from neurosvm.learn import engine, fold_tests, grams
from neurosvm.learn.models import brain_model
from neurosvm.matrix import FeatureMatrix
from neurosvm.settings import Analysis, Prepared, Resources
from neurosvm.vbm import null_distribution, wald
from neurosvm.vbm.inference import voxelwise_test
from neurosvm.workflows import budget
from neurosvm.workflows.analysis import init_analysis_wf, store
from neurosvm.workflows.group import run_analyze

SHAPE = (14, 16, 12)
PREPARED = Prepared(images="{participant_id}.nii")
BASIC = Analysis(target="group", covariates="age", fwhm=3, permutations=400, model_permutations=35, cv="kfold", folds=3)
ANALYSES = {
    "basic": BASIC,
    "harmonised": replace(BASIC, site="site", harmonize="combat", scale="standard", model_permutations=19),
    "normative": replace(
        BASIC, normative="control", proportional=True, model_permutations=0, cv="loo", folds=10, draws=1
    ),
    "repeated": replace(BASIC, subject="family", target="visit", model_permutations=19),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maps")
    rng = np.random.default_rng(0)
    row_count = 104
    data, space = simulate_maps(rng, row_count, SHAPE)
    is_patient = np.arange(row_count) % 26 >= 23
    data[is_patient, 500:700] -= 0.04
    data[3, :10] = np.nan
    rows = pd.DataFrame(
        {
            "participant_id": [f"sub-{index:03}" for index in range(row_count)],
            "group": np.where(is_patient, "patient", "control"),
            "age": rng.uniform(20, 80, row_count),
            "tiv": rng.normal(1500, 20, row_count),
            "site": rng.choice(["A", "B"], row_count),
            "family": [f"f{index // 2}" for index in range(row_count)],
            "visit": ["first", "second"] * (row_count // 2),
        }
    )
    for name, values in zip(rows.participant_id, data, strict=True):
        nib.save(nib.Nifti1Image(values.reshape(SHAPE), space.affine), directory / f"{name}.nii")
    rows.to_csv(directory / "subjects.csv", index=False)
    return directory / "subjects.csv"


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    monkeypatch.setattr("neurosvm.report.analysis.render_analysis_report", lambda *_: ("", {}))
    monkeypatch.setattr("neurosvm.report.deviations.render_sample_pages", lambda *_: {})


@pytest.fixture(scope="module")
def reference(table, tmp_path_factory):
    """Runs an analysis once, in memory and on one thread, and returns its directory."""
    directories = {}

    def get_directory(name):
        if name not in directories:
            directories[name] = analyze(table, tmp_path_factory.mktemp(name), ANALYSES[name], nprocs=1)
        return directories[name]

    return get_directory


def analyze(table, output_dir, analysis=BASIC, **resources):
    run_analyze(table, output_dir, analysis, PREPARED, Resources(**resources))
    return output_dir / "group" / analysis.directory_name


def read_images(directory, pattern="*.nii.gz"):
    return {path.name: nib.load(path).get_fdata() for path in directory.rglob(pattern)}


def assert_equal_results(directory, expected_directory):
    np.testing.assert_equal(read_images(directory), read_images(expected_directory))
    for path in expected_directory.glob("*.tsv"):
        assert (directory / path.name).read_text() == path.read_text(), path.name
    assert read_summary(directory)["models"] == read_summary(expected_directory)["models"]


def count_calls(monkeypatch, module, name, interrupt_after=None):
    calls = []
    function = getattr(module, name)

    def call(*arguments):
        if len(calls) == interrupt_after:
            raise KeyboardInterrupt
        calls.append(1)
        return function(*arguments)

    monkeypatch.setattr(module, name, call)
    return calls


@pytest.mark.parametrize("name", ANALYSES)
def test_results_on_disk_and_on_two_threads_equal_those_in_memory(
    name, table, reference, tmp_path, monkeypatch, caplog
):
    expected = reference(name)
    monkeypatch.setattr(matrix, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(budget, "estimate_memory", lambda *_: budget.MemoryNeeds(2**29, 2**30))
    caplog.set_level(logging.INFO, "neurosvm")
    assert_equal_results(analyze(table, tmp_path, ANALYSES[name], nprocs=2, mem_gb=1), expected)
    assert "stay on disk" in caplog.text
    assert [path.name for path in (tmp_path / "group").iterdir()] == [expected.name]


def test_the_workflow_on_maps_gives_the_command_s_results_with_nipype_s_default_configuration(
    table, reference, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    study = prepared.load_prepared_study(table, PREPARED, BASIC)
    workflow = init_analysis_wf(models=list_model_names(study))
    workflow.base_dir = str(tmp_path)
    workflow.inputs.inputnode.study = store(study, tmp_path / "study.npz")
    workflow.inputs.inputnode.folder = str(tmp_path / "results")
    with limit_threads(1):
        workflow.run()
    assert_equal_results(tmp_path / "results", reference("basic"))


def test_p_values_do_not_depend_on_the_tile_size(table, reference, tmp_path, monkeypatch):
    expected = reference("basic")
    sizes = [(matrix, "TILE_VALUES", 2**14), (wald, "TILE_WIDTH", 200), (grams, "TILE_COLUMNS", 300)]
    for module, name, size in [*sizes, (fold_tests, "PANEL_VALUES", 2**15), (matrix_cache, "_BLOCK_VALUES", 2**15)]:
        monkeypatch.setattr(module, name, size)
    directory = analyze(table, tmp_path)
    for name in ("clusters.tsv", "regions.tsv"):
        assert read_tsv(directory / name).p_fwe.tolist() == read_tsv(expected / name).p_fwe.tolist()
    assert read_tsv(directory / "models.tsv").p_value.tolist() == read_tsv(expected / "models.tsv").p_value.tolist()
    p_maps = read_images(expected, "*fwe*.nii.gz")
    assert p_maps
    np.testing.assert_equal(read_images(directory, "*fwe*.nii.gz"), p_maps)


@pytest.mark.parametrize(("name", "task_count"), [("basic", 2), ("harmonised", 3)])
def test_tasks_share_every_permutation_and_merge_to_the_same_results(
    name, task_count, table, reference, tmp_path, monkeypatch
):
    expected = reference(name)
    batches = count_calls(monkeypatch, null_distribution, "_compute_batch_maxima")
    for number in range(task_count + 1):
        assert not analyze(table, tmp_path, ANALYSES[name], task=f"{number}/{task_count}").exists()
    assert len(batches) == 3
    fit_folds = engine.fit_folds

    def fit_observed_folds(problem, folds):
        assert problem.is_observed
        return fit_folds(problem, folds)

    monkeypatch.setattr(engine, "fit_folds", fit_observed_folds)
    assert_equal_results(analyze(table, tmp_path, ANALYSES[name]), expected)
    assert len(batches) == 3


def test_an_interrupted_run_resumes_from_its_finished_blocks(table, reference, tmp_path, monkeypatch):
    expected = reference("basic")
    monkeypatch.setattr(matrix_cache, "_BLOCK_VALUES", 20 * np.prod(SHAPE))
    steps = [(maps, "_read_row", 50), (null_distribution, "_compute_batch_maxima", 2), (interfaces, "fit_model", 1)]
    counts = []
    for interrupted_step in [*steps, None]:
        with monkeypatch.context() as patch:
            calls = [count_calls(patch, *step[: 3 if step is interrupted_step else 2]) for step in steps]
            try:
                directory = analyze(table, tmp_path, nprocs=1)
            except KeyboardInterrupt:
                assert not (tmp_path / "group/group").exists()
        counts.append(list(map(len, calls)))
    assert counts == [[50, 0, 0], [64, 2, 0], [0, 1, 1], [0, 0, 2]]
    assert_equal_results(directory, expected)


def test_a_subgroup_reuses_the_matrix_and_a_changed_map_does_not(table, tmp_path, monkeypatch):
    table = shutil.copytree(table.parent, tmp_path / "maps") / table.name
    first = Analysis(target="group", fwhm=3, permutations=0, no_models=True)
    mask = np.zeros(SHAPE, np.uint8)
    mask[2:9, 3:, :5] = 1
    nib.save(nib.Nifti1Image(mask, np.diag([2.0, 2, 2, 1])), tmp_path / "mask.nii")
    subgroup = replace(first, where="age < 60", name="young", proportional=True, mask=tmp_path / "mask.nii")
    expected = analyze(table, tmp_path / "fresh", subgroup)
    analyze(table, tmp_path / "out", first)
    reads = count_calls(monkeypatch, maps, "_read_row")
    assert_equal_results(analyze(table, tmp_path / "out", subgroup), expected)
    assert not reads
    analyze(table, tmp_path / "out", replace(first, fwhm=4))
    assert len(reads) == 104
    shutil.copyfile(table.with_name("sub-001.nii"), table.with_name("sub-002.nii"))
    with pytest.raises(InputError, match="sub-001 and sub-002 have identical maps"):
        analyze(table, tmp_path / "out", first)


def test_too_little_memory_or_disk_space_is_refused_before_smoothing(table, cli, tmp_path, monkeypatch):
    reads = count_calls(monkeypatch, maps, "_read_row")
    command = "analyze", table, tmp_path, "--target", "group", "--images", PREPARED.images
    status, output = cli(*command, "--mem-gb", "0.2")
    assert (status, "GiB of memory, and --mem-gb allows 0.2 GiB" in output) == (2, True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**20))
    status, output = cli(*command)
    assert (status, f"of disk space in {tmp_path}" in output) == (2, True)
    assert not reads


def test_a_matrix_on_disk_is_never_allocated_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_LOADED_BYTES", 0)
    data, space = simulate_maps(np.random.default_rng(0), 300, (50, 50, 60))
    FeatureMatrix(data).save(tmp_path / "data.npy")
    stored = FeatureMatrix.open(tmp_path / "data.npy")
    design = build_two_group_design(np.arange(300) % 2)

    def run_all(values):
        voxelwise_test(values, design, space, resamplings=19)
        for name in ("whole-brain", "vbm-mask"):
            brain_model(
                name,
                values,
                design,
                Analysis(target="group", permutations=2),
                regions=np.zeros(data.shape[1], int),
                space=space,
            )

    with use_workspace(Workspace(matrix_bytes=0, scratch_directory=tmp_path)), limit_threads(1):
        run_all(stored)  # loads the kernels
        tracemalloc.start()
        run_all(stored)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < data.nbytes / 3


def test_an_unchanged_large_table_is_not_parsed_again(tmp_path, monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3000))).add_prefix("f").assign(group=["a", "b"] * 10)
    frame.to_csv(tmp_path / "wide.csv", index=False)
    analysis = Analysis(target="group", permutations=0, no_models=True)
    summary = run_analyze(tmp_path / "wide.csv", tmp_path / "out", analysis)
    reads = count_calls(monkeypatch, prepared, "read_table")
    assert run_analyze(tmp_path / "wide.csv", tmp_path / "out", analysis) == summary
    assert not reads
    frame[1:].to_csv(tmp_path / "wide.csv", index=False)
    assert run_analyze(tmp_path / "wide.csv", tmp_path / "out", analysis)["n"] == 19
