"""The workflow that computes statistics, models and a report from a study's maps or table."""

import re
from dataclasses import replace
from pathlib import Path

from nipype import IdentityInterface, Merge, Node, Workflow

from neurosvm.dataset.study import Study
from neurosvm.interfaces.analysis import CollectResults, DrawReport, FitModel, LoadData, SaveResults, UnivariateTest
from neurosvm.io.archive import save_archive
from neurosvm.workflows.graph import connect_fields


def init_analysis_wf(*, models: list[str], name: str = "analysis_wf") -> Workflow:
    """Build the graph that loads the data, tests it, fits each model, saves the results, and draws the report.

    The test and the models do not depend on each other, so a Nipype plugin may run them concurrently.

    Parameters
    ----------
    models : list of str
        The models' names, the primary one first, as from `analysis.results.list_model_names`.
    name : str
        The workflow's name.

    Returns
    -------
    Workflow
        With these nodes.

        inputnode
            study: a file from `store(study, path)`
            folder: the directory for the results
        outputnode
            report: the path of report.html
    """
    inputnode = Node(IdentityInterface(fields=["study", "folder"]), name="inputnode")
    load_data = Node(LoadData(), name="load_data")
    # Nipype's default would delete the matrix, which the output `data` only refers to.
    load_data.config = {"execution": {"remove_unnecessary_outputs": False}}
    test = Node(UnivariateTest(), name="univariate_test")
    fits = [
        Node(FitModel(model=model), name=f"fit{number}_" + re.sub(r"\W", "_", model))
        for number, model in enumerate(models, 1)
    ]
    collect = Node(CollectResults(), name="collect_results")
    save = Node(SaveResults(), name="save_results")
    report = Node(DrawReport(), name="draw_report")
    outputnode = Node(IdentityInterface(fields=["report"]), name="outputnode")

    workflow = Workflow(name)
    for node in (load_data, test, *fits, collect, save, report):
        connect_fields(workflow, inputnode, node, "study")
    for node in (test, *fits, collect):
        connect_fields(workflow, load_data, node, "data", "space")
    if fits:
        merge_models = Node(Merge(len(fits)), name="merge_models")
        for number, fit in enumerate(fits, 1):
            workflow.connect(fit, "result", merge_models, f"in{number}")
        workflow.connect(merge_models, "out", collect, "models")
    workflow.connect(test, "result", collect, "test")
    workflow.connect(collect, "result", save, "results")
    workflow.connect(inputnode, "folder", save, "output_dir")
    connect_fields(workflow, load_data, save, "data")
    workflow.connect(collect, "result", report, "results")
    connect_fields(workflow, save, report, "output_dir")
    connect_fields(workflow, report, outputnode, "report")
    return workflow


def store(study: Study, path: Path) -> str:
    """Save a study as the input of `init_analysis_wf`.

    Parameters
    ----------
    study : Study
        As from `dataset.prepared.load_prepared_study`.
    path : Path
        The file to write.

    Returns
    -------
    str
        Its absolute path.
    """
    save_archive(path, replace(study, fingerprint=study.fingerprint or study.compute_fingerprint()))
    return str(path.absolute())
