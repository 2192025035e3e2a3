"""The steps of an analysis. They exchange typed archives, and read one matrix on disk."""

from pathlib import Path
from typing import Any

from nipype.interfaces.base import Directory, File, InputMultiObject, TraitedSpec, isdefined, traits

from neurosvm._utils.workspace import get_workspace
from neurosvm.analysis.results import AnalysisResults, collect_results, fit_model
from neurosvm.analysis.univariate import run_univariate_tests
from neurosvm.dataset.matrix_cache import StoredMatrix
from neurosvm.dataset.study import Study
from neurosvm.dataset.study_data import open_study_data, store_maps
from neurosvm.errors import IncompleteError
from neurosvm.interfaces.base import Interface, VersionedInputSpec
from neurosvm.io.archive import load_archive, save_archive
from neurosvm.io.checkpoints import run_step
from neurosvm.learn.models import ModelResult
from neurosvm.matrix import FeatureMatrix
from neurosvm.outputs.results import save_report, save_results
from neurosvm.vbm.space import VoxelSpace


class _StudyInputSpec(VersionedInputSpec):
    study = File(exists=True, mandatory=True, desc="an archive of a Study")


class _DataInputSpec(_StudyInputSpec):
    data = File(exists=True, desc="an archive of the StoredMatrix of the maps; undefined for a table")
    space = File(exists=True, desc="an archive of the VoxelSpace of the columns; undefined for a table")


class _LoadDataOutputSpec(TraitedSpec):
    data = File(exists=True)
    space = File(exists=True)


class _ResultOutputSpec(TraitedSpec):
    result = File(exists=True, desc="an archive of the step's result")


class LoadData(Interface):
    """Read, smooth and mask a study's maps, unless the workspace's cache holds them. A table needs no step."""

    input_spec = _StudyInputSpec
    output_spec = _LoadDataOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the location of the matrix and its voxels into `directory`; without a cache, the matrix too."""
        study = _load_study(self.inputs)
        if study.space is None:
            return {}
        outputs = {"data": directory / "data.npz", "space": directory / "space.npz"}
        for path, content in zip(
            outputs.values(), store_maps(study, get_workspace().cache_directory or directory), strict=True
        ):
            save_archive(path, content)
        return outputs


class UnivariateTest(Interface):
    """Test each contrast in every voxel or feature. The result is a list of `ContrastTest`."""

    input_spec = _DataInputSpec
    output_spec = _ResultOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the result into `directory`."""
        result = run_step("tests", lambda: run_univariate_tests(*_load_inputs(self.inputs)))
        return _save_result(directory, result)


class _FitModelInputSpec(_DataInputSpec):
    model = traits.Str(mandatory=True, desc="the model's name")


class FitModel(Interface):
    """Cross-validate, permute and refit one model. The result is a `ModelResult`."""

    input_spec = _FitModelInputSpec
    output_spec = _ResultOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the result into `directory`."""
        name = self.inputs.model
        result = run_step(f"model {name}", lambda: fit_model(name, *_load_inputs(self.inputs)))
        return _save_result(directory, result)


class _CollectResultsInputSpec(_DataInputSpec):
    test = File(exists=True, mandatory=True, desc="from UnivariateTest")
    models = InputMultiObject(File(exists=True), desc="from FitModel, the primary model first")


class CollectResults(Interface):
    """Join the test and the models. The result is an `AnalysisResults`."""

    input_spec = _CollectResultsInputSpec
    output_spec = _ResultOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the result into `directory`."""
        inputs = self.inputs
        tests = load_archive(Path(inputs.test), list)
        models = [load_archive(Path(path), ModelResult) for path in inputs.models or ()]
        results = collect_results(*_load_inputs(inputs), tests, models)
        return _save_result(directory, results)


class _ResultsInputSpec(_StudyInputSpec):
    results = File(exists=True, mandatory=True, desc="from CollectResults")
    output_dir = Directory(mandatory=True, hash_files=False, desc="the analysis's own directory")


class _SaveResultsInputSpec(_ResultsInputSpec):
    data = File(exists=True, desc="from LoadData")


class _SaveResultsOutputSpec(TraitedSpec):
    output_dir = Directory(exists=True)


class SaveResults(Interface):
    """Write the tables, maps, models and summary."""

    input_spec = _SaveResultsInputSpec
    output_spec = _SaveResultsOutputSpec
    _always_run = True

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write into `output_dir`; `directory` is unused."""
        inputs = self.inputs
        archive_path = Path(inputs.results)
        results = load_archive(archive_path, AnalysisResults)
        study = _load_study(inputs)
        save_results(Path(inputs.output_dir), study, results, _open_data(inputs, study), archive_path)
        return {"output_dir": inputs.output_dir}


class _DrawReportOutputSpec(TraitedSpec):
    report = File(exists=True, desc="report.html")


class DrawReport(Interface):
    """Add the report to saved results."""

    input_spec = _ResultsInputSpec
    output_spec = _DrawReportOutputSpec
    _always_run = True

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write into `output_dir`; `directory` is unused."""
        results = load_archive(Path(self.inputs.results), AnalysisResults)
        return {"report": draw_report(Path(self.inputs.output_dir), _load_study(self.inputs), results)}


def draw_report(directory: Path, study: Study, results: AnalysisResults) -> Path:
    """Draw the report of saved results.

    Parameters
    ----------
    directory : Path
        The output directory of `save_results`.
    study : Study
        The analysed study.
    results : AnalysisResults
        The results of the analysis.

    Returns
    -------
    Path
        Of report.html.

    Raises
    ------
    IncompleteError
        If drawing fails. The results stay saved.
    """
    from neurosvm.report.analysis import render_analysis_report  # deferred, to limit peak memory
    from neurosvm.report.deviations import render_sample_pages

    try:
        page, figures = render_analysis_report(study, results)
        sample_pages = {}
        if results.deviations:
            sample_pages = render_sample_pages(results.deviations, results.space)
    except Exception as error:
        raise IncompleteError(
            f"the results are saved in {directory}, but the report could not be drawn "
            f"({type(error).__name__}: {error}); running again draws only the report"
        ) from error
    return save_report(directory, page, figures, sample_pages)


def _load_study(inputs: Any) -> Study:
    return load_archive(Path(inputs.study), Study)


def _load_inputs(inputs: Any) -> tuple[Study, FeatureMatrix, VoxelSpace | None]:
    study = _load_study(inputs)
    space = load_archive(Path(inputs.space), VoxelSpace) if isdefined(inputs.space) else None
    return study, _open_data(inputs, study), space


def _open_data(inputs: Any, study: Study) -> FeatureMatrix:
    return open_study_data(study, load_archive(Path(inputs.data), StoredMatrix) if isdefined(inputs.data) else None)


def _save_result(directory: Path, result: Any) -> dict[str, Any]:
    save_archive(directory / "result.npz", result)
    return {"result": directory / "result.npz"}
