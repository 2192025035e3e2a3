"""One session, from its scans to its derivatives."""

import errno
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from nipype import Node, Workflow

from neurosvm import METHOD_VERSION
from neurosvm._utils.threads import limit_threads
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.errors import IncompleteError, ScanError
from neurosvm.interfaces.session import SaveSession
from neurosvm.io.files import write_file
from neurosvm.io.nifti import open_image
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.outputs.sidecar import Sidecar, describe_inputs
from neurosvm.report.quality import render_failure_report
from neurosvm.workflows.anatomical import OUTPUT_FIELDS, init_anatomical_wf
from neurosvm.workflows.graph import run_workflow

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def init_session_wf(*, files: SessionFiles, name: str = "session_wf") -> Workflow:
    """Build the graph, called `name`, that runs `init_anatomical_wf` on a session and saves it to `files`."""
    scans = files.session.scans
    anatomical = init_anatomical_wf()
    anatomical.inputs.inputnode.t1w = [str(scan) for scan in scans]
    save = Node(SaveSession(files=files, scans=describe_inputs(scans)), name="save")
    workflow = Workflow(name)
    workflow.connect([(anatomical, save, [(f"outputnode.{field}", field) for field in OUTPUT_FIELDS])])
    return workflow


def process_session(files: SessionFiles, work_dir: Path, thread_count: int) -> PreprocessedSession | IncompleteError:
    """Preprocess one session, unless another job has done so meanwhile.

    Parameters
    ----------
    files : SessionFiles
        The session and the paths of its derivatives.
    work_dir : Path
        For intermediate files.
    thread_count : int
        The threads to use.

    Returns
    -------
    PreprocessedSession or IncompleteError
        A rejected scan has a `failure` and no maps. An error that is not known to be the scan's is returned, so that
        the other sessions continue; it is not recorded, and the next run retries.
    """
    error_message = files.session.averaging_error or files.session.read_error
    if error_message and files.anat_directory.exists():  # they may be the only copy
        return _make_failure(files, f"{error_message}. The maps in {files.anat_directory} were kept, but are not used")
    with files.lock():
        files = replace(files)  # another job may have taken the prefix while this one waited
        try:
            sidecar = files.read_current_sidecar() or _run_session(files, work_dir, thread_count)
        except Exception as error:
            return convert_error(error)
    if sidecar is None:
        return _make_failure(files, f"{files.session.scans[0].name} changed while it was being read")
    return sidecar.to_session(files.sidecar_path)


def convert_error(error: Exception) -> IncompleteError:
    """Describe an unexpected `error` of one job. A full disk is raised again, because the other jobs would fail too."""
    if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
        raise error
    return IncompleteError(f"{type(error).__name__}: {error}")


def _make_failure(files: SessionFiles, reason: str) -> PreprocessedSession:
    return PreprocessedSession(files.session.subject, files.session.session, METHOD_VERSION, reason)


def _run_session(files: SessionFiles, work_dir: Path, thread_count: int) -> Sidecar | None:
    session = files.session
    files.remove_outputs()
    try:
        error_message = session.averaging_error or session.read_error
        if error_message:
            raise ScanError(error_message)
        for scan in session.scans:
            open_image(scan)
        with limit_threads(thread_count), tempfile.TemporaryDirectory(dir=work_dir) as directory:
            run_workflow(init_session_wf(files=files), Path(directory))
    except (ScanError, np.linalg.LinAlgError) as error:
        failure = str(error) if isinstance(error, ScanError) else f"no model of a head could be fitted ({error})"
        names = [scan.name for scan in session.scans]
        if not any(name in failure for name in names):
            failure = f"{', '.join(names)}: {failure}"
        write_file(files.page_path, render_failure_report(session.label, failure))
        return files.save_sidecar(describe_inputs(session.scans), [files.page_path], failure=failure)
    return files.read_current_sidecar()
