"""Measure the overhead of start-up, Nipype, planning, reruns and the first run, each against its baseline.

usage: overheads.py DERIVATIVES_OF_IXI
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from common import get_data_path, run_neurosvm

from neurosvm._utils.threads import limit_threads
from neurosvm.dataset.bids import find_sessions
from neurosvm.interfaces.anatomical import Modulate, Normalise, Realign, Segment
from neurosvm.interfaces.session import SaveSession
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.outputs.sidecar import describe_inputs
from neurosvm.settings import Scans


def time_steps(session, output_directory):
    """Call the interfaces of the workflow's nodes in sequence, without Nipype's engine. Return CPU seconds."""
    start = time.process_time()
    with tempfile.TemporaryDirectory() as directory, limit_threads(1):
        values = {
            "t1w": [str(scan) for scan in session.scans],
            "files": SessionFiles(output_directory, session),
            "scans": describe_inputs(session.scans),
        }
        for interface in (Realign(), Segment(), Normalise(), Modulate(), SaveSession()):
            interface.inputs.trait_set(**{name: values[name] for name in interface.inputs.get() if name in values})
            values |= interface.compute_outputs(Path(directory))
    return time.process_time() - start


def write_mock_study(root, subject_count, session, derivatives_directory):
    """Link every subject to one scan. Sidecars that list no files mark all but the first as preprocessed."""
    record = json.loads(SessionFiles(derivatives_directory, session).sidecar_path.read_text()) | {"outputs": {}}
    for index in range(subject_count):
        label = f"sub-{index}"
        scan = root / f"bids/{label}/anat/{label}_T1w.nii.gz"
        scan.parent.mkdir(parents=True)
        scan.symlink_to(session.scans[0])
        (root / "out" / label).mkdir(parents=True)
        if index > 0:
            overrides = {"participant_id": label, "inputs": [record["inputs"][0] | {"name": scan.name}]}
            (root / f"out/{label}/{label}_preprocessing.json").write_text(json.dumps(record | overrides))
    rows = (f"sub-{index}\t{index % 2}\n" for index in range(subject_count))
    (root / "bids/participants.tsv").write_text("participant_id\tgroup\n" + "".join(rows))
    for name in ("out", "new"):
        (root / f"{name}.toml").write_text(f'bids_dir = "bids"\noutput_dir = "{name}"\ntarget = "group"')


def measure_startup(bids_directory, derivatives_directory):
    """Time the commands that do no work."""
    print(f"--help: {min(run_neurosvm('--help').wall_seconds for _ in range(5)):.2f} s")
    rerun_seconds = run_neurosvm(bids_directory, derivatives_directory, "participant").wall_seconds
    print(f"participant with nothing to do, 91 scans: {rerun_seconds:.2f} s")


def measure_workflow_overhead(bids_directory, sessions, work_directory):
    """Compare the `participant` command with its interfaces alone."""
    time_steps(sessions[0], work_directory / "warm-up")
    baseline_seconds = sum(time_steps(session, work_directory / "steps") for session in sessions)
    options = ["--nprocs", 1, "--participant-label", *(session.subject for session in sessions)]
    command_seconds = run_neurosvm(bids_directory, work_directory / "command", "participant", *options).cpu_seconds
    print(
        f"{len(sessions)} scans: interfaces {baseline_seconds:.1f} CPU s, the command {command_seconds:.1f}, "
        f"which adds {command_seconds / baseline_seconds - 1:.1%}"
    )


def measure_scaling(subject_count, session, derivatives_directory, work_directory):
    """Time `submit` and a one-subject job in a study of `subject_count` subjects."""
    root = work_directory / str(subject_count)
    write_mock_study(root, subject_count, session, derivatives_directory)
    new_seconds = run_neurosvm("submit", root / "new.toml", "--dry-run").wall_seconds
    resumed_seconds = run_neurosvm("submit", root / "out.toml", "--dry-run").wall_seconds
    arguments = [root / "bids", root / "out", "participant", "--participant-label", "0"]
    job_seconds = run_neurosvm(*arguments).wall_seconds
    rerun_seconds = min(run_neurosvm(*arguments).wall_seconds for _ in range(9))
    print(
        f"{subject_count} subjects: planning {new_seconds:.1f} s if none is done, "
        f"{resumed_seconds:.1f} s if nearly all are"
    )
    print(f"  a one-subject job {job_seconds:.1f} s, and {rerun_seconds:.2f} s with nothing to do")
    shutil.rmtree(root)


def measure_compilation(bids_directory, session, work_directory):
    """Time one scan with a cold and with a warm kernel cache."""
    os.environ["NEUROSVM_CACHE"] = str(work_directory / "cache")
    arguments = ["participant", "--participant-label", session.subject]
    cold_seconds = run_neurosvm(bids_directory, work_directory / "cold", *arguments).wall_seconds
    warm_seconds = run_neurosvm(bids_directory, work_directory / "warm", *arguments).wall_seconds
    print(f"one scan: {cold_seconds:.1f} s on the first run after installing, {warm_seconds:.1f} s after that")


def main(derivatives_directory, work_directory):
    """Run every measurement."""
    bids_directory = get_data_path("ixi").absolute()
    sessions = find_sessions(bids_directory, Scans())[:20]
    measure_startup(bids_directory, derivatives_directory)
    measure_workflow_overhead(bids_directory, sessions, work_directory)
    for subject_count in (10, 10_000):
        measure_scaling(subject_count, sessions[0], derivatives_directory, work_directory)
    measure_compilation(bids_directory, sessions[0], work_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]).absolute(), Path(temporary_directory))
