"""Run the longitudinal workflow on one subject, and save its derivatives."""

import tempfile
from pathlib import Path

import numpy as np
from nipype import Node, Workflow

from neurosvm._utils.threads import limit_threads
from neurosvm.errors import IncompleteError, ScanError
from neurosvm.interfaces.longitudinal import SaveSubject
from neurosvm.outputs.subject_files import SessionResult, SubjectFiles
from neurosvm.workflows.graph import run_workflow
from neurosvm.workflows.longitudinal import OUTPUT_FIELDS, init_longitudinal_wf
from neurosvm.workflows.session import convert_error


def process_subject(
    files: SubjectFiles, work_dir: Path, thread_count: int
) -> dict[str, SessionResult] | IncompleteError:
    """Compute the longitudinal maps of one subject, unless another job has done so meanwhile.

    Parameters
    ----------
    files : SubjectFiles
        The subject's preprocessed sessions, and the paths of the derivatives.
    work_dir : Path
        For intermediate files.
    thread_count : int
        The threads to use.

    Returns
    -------
    dict of str to SessionResult, or IncompleteError
        By session label. An error that is not known to be the scans' is returned, as by `process_session`.
    """
    with files.lock():
        try:
            if files.read_current_results() is None:
                _run_subject(files, work_dir, thread_count)
        except Exception as error:
            return convert_error(error)
        return files.read_current_results() or IncompleteError("its scans changed while they were being read")


def _run_subject(files: SubjectFiles, work_dir: Path, thread_count: int) -> None:
    labels = [session.label for session in files.sessions]
    longitudinal = init_longitudinal_wf()
    longitudinal.inputs.inputnode.t1w = [str(session.reference_path) for session in files.sessions]
    longitudinal.inputs.inputnode.names = labels
    workflow = Workflow("subject_wf")
    save = Node(SaveSubject(files=files), name="save")
    workflow.connect([(longitudinal, save, [(f"outputnode.{field}", field) for field in OUTPUT_FIELDS])])
    try:
        with limit_threads(thread_count), tempfile.TemporaryDirectory(dir=work_dir) as directory:
            run_workflow(workflow, Path(directory))
    except (ScanError, np.linalg.LinAlgError) as error:
        failure = f"{files.label} has no longitudinal maps: {error}"
        files.save_results(dict.fromkeys(labels, SessionResult(failure=failure)), {})
