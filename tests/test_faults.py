"""Fault tolerance in containers and on clusters. Most runs are subprocesses."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import pytest
from conftest import QUICK_OPTIONS, ROOT, link_scans, read_map_bytes, read_summary, read_tsv

from neurosvm._utils import allocation

# Runs the command, and exits with status 99 on any network access.
OFFLINE_MAIN = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo", "socket.sendto") and os._exit(99))
from neurosvm.cli import main
sys.exit(main())
"""


def start_command(*arguments, **popen_options):
    command = [sys.executable, "-c", OFFLINE_MAIN, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **popen_options)


def wait_for_exit(process):
    """Return the exit status and the output."""
    output = process.communicate(timeout=300)[0]
    assert "Traceback" not in output, output
    return process.returncode, output


def run_command(*arguments, **popen_options):
    return wait_for_exit(start_command(*arguments, **popen_options))


def wait_until(condition, process):
    """Return the first true value of `condition()`, and fail if `process` exits before it."""
    while True:
        result = condition()
        if result:
            return result
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def run_find(*arguments):
    """Return the output of find(1), which unlike glob tolerates directories that disappear."""
    return subprocess.run(["find", *arguments], capture_output=True, text=True).stdout


def limit_file_size():
    """Make a write beyond 1 MB fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))


def measure_disk_usage_kib(directory):
    if not directory.exists():
        return 0
    return int(subprocess.run(["du", "-sk", directory], capture_output=True).stdout.split()[0])


def find_temporary_files(*directories):
    patterns = ("*.partial", "*.lock", "neurosvm-*")
    return [path for directory in directories for pattern in patterns for path in directory.rglob(pattern)]


def assert_maps_equal(output_directory, study, subject_count):
    for index in range(subject_count):
        subject = f"sub-{index + 1:02}"
        assert read_map_bytes(output_directory, subject) == read_map_bytes(study[1], subject)


def test_without_a_home_directory_kernels_compile_once_outside_the_installation(study, tmp_path):
    bids_directory = link_scans(study, tmp_path / "bids", 2)
    output_directory = tmp_path / "out"
    initial_cache_files = set(ROOT.glob("neurosvm/**/*.nb?"))
    base_environment = {
        name: value for name, value in os.environ.items() if not name.endswith(("_CACHE", "_CACHE_HOME", "CONFIGDIR"))
    }

    def preprocess_participant(label, home):
        environment = base_environment | {"HOME": str(home), "NUMBA_DEBUG_CACHE": "1"}
        arguments = [bids_directory, output_directory, "participant", "--participant-label", label]
        status, output = run_command(*arguments, env=environment)
        assert status == 0
        return output

    (tmp_path / "unwritable").mkdir()
    (tmp_path / "unwritable/.cache").touch()  # a regular file also blocks root
    assert "data saved" in preprocess_participant("01", tmp_path / "missing")
    assert "data saved" not in preprocess_participant("02", tmp_path / "unwritable")
    assert not (tmp_path / "missing").exists()
    assert set(ROOT.glob("neurosvm/**/*.nb?")) == initial_cache_files
    assert_maps_equal(output_directory, study, 2)


def test_each_cpu_model_has_its_own_cache_even_with_home_unset(tmp_path):
    script = "from neurosvm.images import smooth_array; import numpy; smooth_array(numpy.ones((4, 4, 4)), 1)"
    for cpu_variables in ({}, {"NUMBA_CPU_NAME": "generic"}, {}):
        subprocess.run([sys.executable, "-c", script], env={"NEUROSVM_CACHE": tmp_path, **cpu_variables}, check=True)
    assert len(list(tmp_path.iterdir())) == len(list(tmp_path.rglob("*_convolve_separable*.nbi"))) == 2


def test_concurrent_jobs_share_the_output_and_work_directories(study, tmp_path):
    bids_directory = link_scans(study, tmp_path / "bids", 3)
    output_directory = tmp_path / "out"
    work_directory = tmp_path / "work"
    arguments = [bids_directory, output_directory, "participant", "-w", work_directory, "--nprocs", 1]
    batches = [["01", "02"], ["01", "03"], ["02"]]
    processes = [start_command(*arguments, "--participant-label", *batch) for batch in batches]
    peak_usage_kib = 0
    while any(process.poll() is None for process in processes):
        peak_usage_kib = max(peak_usage_kib, measure_disk_usage_kib(work_directory))
        time.sleep(0.3)
    assert [wait_for_exit(process)[0] for process in processes] == [0, 0, 0]
    assert_maps_equal(output_directory, study, 3)
    assert len(read_tsv(output_directory / "volumes.tsv")) == 3
    assert find_temporary_files(output_directory, work_directory) == []
    assert peak_usage_kib < 3 * 60_000


def test_a_rerun_after_sigkill_gives_the_same_outputs(study, tmp_path):
    bids_directory = link_scans(study, tmp_path / "bids", 2)
    output_directory = tmp_path / "out"
    work_directory = tmp_path / "work"
    arguments = [bids_directory, output_directory, "participant", "-w", work_directory, "--nprocs", 2]
    for trigger_pattern in ("work/**/tissues.nii", "out/sub-*/anat/*"):
        process = start_command(*arguments)
        wait_until(partial(run_find, tmp_path, "-path", f"*/{trigger_pattern}"), process)
        process.kill()
        wait_for_exit(process)  # returns only after the workers, which hold the pipe open, have exited
    assert find_temporary_files(work_directory)
    assert run_command(*arguments)[0] == 0
    assert_maps_equal(output_directory, study, 2)
    assert find_temporary_files(output_directory, work_directory) == []


def test_sigkill_or_a_full_disk_preserves_the_previous_analysis(study, tmp_path):
    output_directory = shutil.copytree(study[1], tmp_path / "out")
    analysis_directory = output_directory / "group/group"
    arguments = [
        study[0],
        output_directory,
        "group",
        *QUICK_OPTIONS,
        "--regions",
        "Hippocampus_*",
        "-w",
        tmp_path / "work",
    ]
    previous_summary = read_summary(analysis_directory)
    process = start_command(*arguments)
    wait_until(lambda: list(output_directory.glob("group/.*.partial/*.tsv")), process)
    process.kill()
    wait_for_exit(process)
    status, output = run_command(*arguments, preexec_fn=limit_file_size)
    assert status == 1
    assert "File too large" in output
    assert read_summary(analysis_directory) == previous_summary
    assert run_command(*arguments)[0] == 0
    assert read_summary(analysis_directory)["vbm"]["GM"]["voxels"] < previous_summary["vbm"]["GM"]["voxels"]
    assert find_temporary_files(output_directory, tmp_path / "work") == []


def test_a_full_disk_is_not_recorded_as_a_scan_error(study, tmp_path):
    arguments = [link_scans(study, tmp_path / "bids", 1), tmp_path / "out", "participant"]
    status, output = run_command(*arguments, preexec_fn=limit_file_size)
    assert status == 1
    assert "could not be written" in output
    assert list(tmp_path.glob("out/sub-*/*.json")) == []
    assert run_command(*arguments)[0] == 0
    assert_maps_equal(tmp_path / "out", study, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_a_killed_worker_ends_the_run_with_a_message(study, tmp_path):
    bids_directory = link_scans(study, tmp_path / "bids", 2)
    process = start_command(bids_directory, tmp_path / "out", "participant", "--nprocs", 2, "-w", tmp_path)

    def find_worker_pids():
        cwd_links = (directory / "cwd" for directory in Path("/proc").glob("[0-9]*"))
        matches = run_find(*cwd_links, "-maxdepth", "0", "-lname", f"{tmp_path}/*")
        return [int(Path(link).parent.name) for link in matches.split()]

    os.kill(wait_until(find_worker_pids, process)[0], signal.SIGKILL)
    status, output = wait_for_exit(process)
    assert status == 1
    assert "a worker was killed" in output
    assert list(tmp_path.glob("neurosvm-*")) == []


def test_cpu_and_memory_limits_follow_the_allocation(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(allocation, "_iterate_cgroup_directories", lambda _: [tmp_path])
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert allocation.get_available_cpus() == 64
    (tmp_path / "cpu.max").write_text("550000 100000\n")
    (tmp_path / "memory.max").write_text(f"{2**31}\n")
    assert allocation.get_available_cpus() == 6
    assert allocation.get_available_memory() == 2**31
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "500")
    assert allocation.get_available_cpus() == 3
    assert allocation.get_available_memory() == 1500 * 2**20


def test_a_transient_read_error_affects_no_other_scan_and_is_retried(study, cli, tmp_path, monkeypatch):
    arguments = [link_scans(study, tmp_path / "bids", 2), tmp_path / "out", "participant", "--nprocs", 1]
    original_load = nib.load

    def load_with_io_error(path, **options):
        if "sub-01" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return original_load(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(nib, "load", load_with_io_error)
        status, output = cli(*arguments)
    assert status == 1
    assert "could not finish sub-01 (OSError" in output
    assert "1 to do" in cli(*arguments)[1]
    assert_maps_equal(tmp_path / "out", study, 2)


def test_sigterm_is_reported_and_leaves_no_temporary_files(study, tmp_path):
    bids_directory = link_scans(study, tmp_path / "bids", 1)
    work_directory = tmp_path / "work"
    process = start_command(bids_directory, tmp_path / "out", "participant", "-w", work_directory)
    wait_until(partial(run_find, work_directory, "-name", "segment"), process)
    time.sleep(0.2)
    process.terminate()
    status, output = wait_for_exit(process)
    assert status == 130
    assert "interrupted" in output
    assert find_temporary_files(tmp_path) == []
