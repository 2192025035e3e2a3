"""Time one workload through the command, the Python API and Nipype, and the estimators against scikit-learn's.

usage: interfaces.py DERIVATIVES_OF_IXI

Only the command's times include start-up.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from common import get_data_path, run_neurosvm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from neurosvm.analysis.results import list_model_names
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.images import Volume
from neurosvm.learn.estimators import Classifier, Regressor
from neurosvm.preprocess.normalise import modulate, normalise
from neurosvm.preprocess.segment import segment
from neurosvm.settings import Analysis, Prepared, Scans
from neurosvm.workflows.analysis import init_analysis_wf, store
from neurosvm.workflows.anatomical import init_anatomical_wf
from neurosvm.workflows.group import run_analyze
from neurosvm.workflows.participant import run_participant


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_workflow(workflow, work_directory, **inputs):
    workflow.base_dir = str(work_directory)
    workflow.get_node("inputnode").inputs.trait_set(**inputs)
    return measure_seconds(workflow.run)


def time_preprocessing(work_directory):
    scan = min(get_data_path("heads").absolute().glob("sub-*/anat/*_T1w.nii*"))
    bids, label = scan.parents[2], scan.parents[1].name

    def call_functions():
        head = segment(Volume.from_image(nib.load(scan)))
        modulate(head.tissues, normalise(head.tissues, head.pose))

    call_functions()
    return {
        "command": run_neurosvm(
            bids, work_directory / "command", "participant", "--participant-label", label
        ).wall_seconds,
        "run_participant": measure_seconds(
            lambda: run_participant(bids, work_directory / "api", Scans(participant_label=(label,)))
        ),
        "init_anatomical_wf": time_workflow(init_anatomical_wf(), work_directory, t1w=[str(scan)]),
        "functions": measure_seconds(call_functions),
    }


def time_analysis(derivatives, work_directory):
    labels = sorted(directory.parent.name for directory in derivatives.glob("sub-*/anat"))[:35]
    table, images = work_directory / "subjects.tsv", f"{derivatives}/{{participant_id}}/anat/*GM_desc-modulated*"
    table.write_text(
        "participant_id\tgroup\n" + "".join(f"{subject}\t{index % 2}\n" for index, subject in enumerate(labels))
    )
    analysis, prepared = Analysis(target="group"), Prepared(images=images)
    study = load_prepared_study(table, prepared, analysis)
    inputs = {"study": store(study, work_directory / "study.npz"), "folder": str(work_directory / "results")}
    return {
        "command": run_neurosvm(
            "analyze", table, work_directory / "command", "--target", "group", "--images", images
        ).wall_seconds,
        "run_analyze": measure_seconds(lambda: run_analyze(table, work_directory / "api", analysis, prepared)),
        "init_analysis_wf": time_workflow(init_analysis_wf(models=list_model_names(study)), work_directory, **inputs),
    }


def time_estimators(rows, columns):
    x = np.random.default_rng(0).normal(size=(rows, columns))
    y = x[:, :3].sum(axis=1)
    fits = {
        "Classifier": partial(Classifier().fit, x, y > 0),
        "SVC": partial(make_pipeline(StandardScaler(), SVC(kernel="linear", C=1 / columns)).fit, x, y > 0),
        "Regressor": partial(Regressor().fit, x, y),
        "SVR": partial(make_pipeline(StandardScaler(), SVR(kernel="linear", C=1 / columns)).fit, x, y / y.std()),
    }
    return {name: min(measure_seconds(fit) for _ in range(2)) for name, fit in fits.items()}


def print_times(title, times):
    print(f"{title}: " + ", ".join(f"{name} {value:.3g} s" for name, value in times.items()), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print_times("One 1 mm head", time_preprocessing(Path(directory)))
        print_times("35 maps", time_analysis(Path(sys.argv[1]).absolute(), Path(directory)))
    for size in ((10, 5), (1000, 5), (1000, 1000), (100, 400_000)):
        print_times(f"One fit of {size[0]} x {size[1]}", time_estimators(*size))
