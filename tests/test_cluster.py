"""The `submit` command. The tests that need Slurm run where it is available and NEUROSVM_TEST_SLURM is set."""

import csv
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import pairwise

import pytest
from conftest import ROOT, link_scans, read_summary

from neurosvm.cli import main
from neurosvm.cluster import Submission, run_submit, slurm
from neurosvm.cluster.plan import plan_jobs
from neurosvm.cluster.settings import Cluster
from neurosvm.errors import IncompleteError, InputError
from neurosvm.settings import Analysis

requires_slurm = pytest.mark.skipif(not os.environ.get("NEUROSVM_TEST_SLURM"), reason="NEUROSVM_TEST_SLURM is not set")
SHELL_UNSAFE_NAME = """a "b", it's 100%s $(touch injected) é"""


def write_recipe(directory, options="", cluster=""):
    path = directory / "study.toml"
    path.write_text(f'bids_dir = "bids"\noutput_dir = "out"\n{options}\n[cluster]\n{cluster}')
    return path


def create_empty_scans(bids_directory, labels):
    for label in labels:
        anat_directory = bids_directory / f"sub-{label}/anat"
        anat_directory.mkdir(parents=True)
        (anat_directory / f"sub-{label}_T1w.nii").touch()
    return bids_directory


def create_two_group_study(bids_directory):
    create_empty_scans(bids_directory, range(8))
    rows = "".join(f"sub-{index}\t{('control', 'patient')[index % 2]}\n" for index in range(8))
    (bids_directory / "participants.tsv").write_text(f"participant_id\tgroup\n{rows}")
    return bids_directory


@dataclass
class MockQueue:
    """Keeps the array pending for each of `pending_reasons` in turn, one per poll, and then ends both jobs."""

    pending_reasons: list = field(default_factory=list)
    group_exit_status: int = 0
    scripts: list = field(default_factory=list)
    sbatch_options: list = field(default_factory=list)
    cancelled_job_ids: list = field(default_factory=list)

    def submit_job(self, script, _log_name, *options):
        self.scripts.append(script)
        self.sbatch_options.append(options)
        return str(len(self.scripts))

    def list_tasks(self, _job_names):
        if not self.scripts:
            return []
        directory = self.scripts[0].parent
        if self.pending_reasons:
            reason = self.pending_reasons.pop(0)
            return [slurm.Task("1", "1", directory, reason), slurm.Task("2", "", directory, "Dependency")]
        (directory / "group.log").write_text("the log of the `target` job\n")
        (directory / "group.status").write_text(str(self.group_exit_status))
        return []


@pytest.fixture
def mock_queue(tmp_path, monkeypatch):
    """Replace Slurm with a `MockQueue`, and create a study of one scan in `tmp_path`."""
    queue = MockQueue()
    monkeypatch.setattr(slurm, "submit_job", queue.submit_job)
    monkeypatch.setattr(slurm, "list_tasks", queue.list_tasks)
    monkeypatch.setattr(slurm, "cancel_job", queue.cancelled_job_ids.append)
    monkeypatch.setattr(slurm, "is_installed", lambda: True)
    monkeypatch.setattr(slurm, "get_max_array_size", lambda: 1000)
    monkeypatch.setattr(slurm, "get_time_limit_minutes", lambda _: None)
    monkeypatch.setattr("time.sleep", lambda _: None)
    create_empty_scans(tmp_path / "bids", [1])
    return queue


def test_batches_have_equal_sizes_and_the_array_is_bounded(tmp_path):
    bids_directory = create_empty_scans(tmp_path / "bids", range(1100))
    for cluster, expected_sizes in ((Cluster(), {25}), (Cluster(cpus=4), {100}), (Cluster(batch_size=1), {1, 2})):
        submission = Submission(bids_dir=bids_directory, output_dir=tmp_path / "out", cluster=cluster)
        batches = plan_jobs(submission, dry_run=True).batches
        assert set(map(len, batches)) == expected_sizes
        assert len(batches) <= 1000
        assert len({label for batch in batches for label in batch}) == 1100


@pytest.mark.parametrize("runtime", ["apptainer", "docker"])
def test_container_arguments_are_quoted_and_inputs_are_read_only(runtime, cli, tmp_path):
    directory = tmp_path / SHELL_UNSAFE_NAME
    create_empty_scans(directory / "bids", ["1", "é'$(touch injected)"])
    scan_link = directory / "bids/sub-1/anat/sub-1_T1w.nii"
    intermediate_link = tmp_path / "links/scan.nii"
    link_target = tmp_path / "annex/scan.nii"
    intermediate_link.parent.mkdir()
    link_target.parent.mkdir()
    scan_link.rename(link_target)
    intermediate_link.symlink_to(link_target)
    scan_link.symlink_to(intermediate_link)
    (directory / "app").touch()
    recipe = write_recipe(directory, cluster=f'image = "app"\nruntime = "{runtime}"')
    status, output = cli("submit", recipe, "--dry-run")
    assert status == 0
    assert not (directory / "out").exists()

    mock_runtime = tmp_path / runtime
    mock_runtime.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv))")
    mock_runtime.chmod(0o755)
    script = re.search(r"participant\.sh <==\n(.*?)# ==>", output, re.DOTALL)[1]
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SGE_TASK_ID": "1"}
    arguments = json.loads(subprocess.check_output(["bash", "-c", script], env=environment, cwd=tmp_path))
    mounts = csv.reader(value for flag, value in pairwise(arguments) if flag == "--mount")
    assert {fields[1].removeprefix("source="): "readonly" in fields for fields in mounts} == {
        str(directory / "bids"): True,
        str(link_target.parent): True,
        str(intermediate_link.parent): True,
        str(directory / "out"): False,
    }
    assert arguments[-3:] == ["--participant-label", "sub-1", "sub-é'$(touch injected)"]
    assert not list(tmp_path.rglob("injected"))


@pytest.mark.parametrize(
    ("options", "cluster", "message"),
    [
        ("", 'partition = "a\\nrm x"', "[cluster] `partition` must be"),
        ("", "memory = 4", 'an amount such as "4G"'),
        ("", "cpus = true", "`cpus` must be an integer"),
        ("", 'options = ["--job=x"]', "without --job=x"),
        ("", 'runtime = "docker"', "`image` must be given"),
        ("", "queue = 1", "has no 'queue'"),
        ("", 'image = "absent.sif"', "absent.sif does not exist"),
        ("nprocs = 2", "", "give cpus under [cluster]"),
        ('covariates = ["age"]', "", "needs its target"),
        ('target = "grup"', "", "did you mean 'group'"),
        ('target = "group"', 'group_memory = "100M"', "should have 2G"),
    ],
)
def test_an_invalid_recipe_is_rejected_before_submission(options, cluster, message, cli, tmp_path):
    create_two_group_study(tmp_path / "bids")
    status, output = cli("submit", write_recipe(tmp_path, options, cluster), "--dry-run")
    assert status == 2, output
    assert message in output


def test_the_group_job_lists_participants_without_derivatives(study, cli, tmp_path):
    bids_directory = link_scans(study, tmp_path / "bids", 8)
    for subject in sorted(bids_directory.glob("sub-*"))[:6]:
        shutil.copytree(study[1] / subject.name, tmp_path / "out" / subject.name)
    status, output = cli(bids_directory, tmp_path / "out", "group", "--target", "group", "--no-preprocessing")
    assert status == 1
    assert "submit again for sub-07, sub-08" in output
    assert "labels=(sub-07 sub-08)" in cli("submit", write_recipe(tmp_path, 'target = "group"'), "--dry-run")[1]


def test_run_submit_logs_a_dry_run_and_neither_prints_nor_writes(tmp_path, caplog, capsys):
    submission = Submission(
        bids_dir=create_two_group_study(tmp_path / "bids"),
        output_dir=tmp_path / "out",
        analysis=Analysis(target="group", permutations=99),
        cluster=Cluster(cpus=2, options="--qos=long"),
    )
    with caplog.at_level(logging.INFO, "neurosvm"):
        assert run_submit(submission, dry_run=True) == 0
    recipe, participant_script, group_script = (
        record.getMessage() for record in caplog.records if record.name == "neurosvm.stdout"
    )
    assert 'target = "group"\npermutations = 99\n' in recipe
    assert "#SBATCH --cpus-per-task=2\n" in participant_script
    assert "#SBATCH --qos=long\n" in participant_script
    assert re.search(r" group --config \S+ --nprocs 2 --no-preprocessing\n", group_script)
    assert capsys.readouterr().out == ""
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("wait", "expected_status"), [(False, 0), (True, 3)])
def test_run_submit_submits_dependent_jobs_and_returns_the_status(wait, expected_status, mock_queue, tmp_path, capsys):
    mock_queue.group_exit_status = 3
    submission = Submission(bids_dir=str(tmp_path / "bids"), output_dir=str(tmp_path / "out"))
    assert run_submit(submission, wait=wait) == expected_status
    assert [script.name for script in mock_queue.scripts if script.is_file()] == ["participant.sh", "group.sh"]
    assert mock_queue.sbatch_options == [(), ("--dependency=afterany:1",)]
    assert capsys.readouterr() == ("", "")


def test_run_submit_raises_for_a_blocked_job_and_for_missing_slurm(mock_queue, tmp_path, monkeypatch):
    submission = Submission(bids_dir=tmp_path / "bids", output_dir=tmp_path / "out")
    mock_queue.pending_reasons = ["QOSNotAllowed"] * 200
    with pytest.raises(IncompleteError, match="could never start"):
        run_submit(submission, wait=True)
    monkeypatch.setattr(slurm, "is_installed", lambda: False)
    with pytest.raises(InputError, match="`dry_run`"):
        run_submit(submission)


def test_submit_prints_job_ids_and_the_group_log_verbatim_on_stdout(mock_queue, tmp_path, capsys):
    assert main(["submit", str(write_recipe(tmp_path)), "--wait"]) == 0
    captured = capsys.readouterr()
    job_directory = mock_queue.scripts[0].parent
    assert captured.out == (
        f"Participant array: job 1\nGroup: job 2\nLogs: {job_directory}\nthe log of the `target` job\n"
    )
    assert "1 participants to preprocess in 1 task(s)" in captured.err


@pytest.mark.parametrize(
    "reasons", [["InvalidAccount"] * 30, ["PartitionNodeLimit", "None"] * 200, ["PartitionTimeLimit", "Priority"]]
)
def test_a_transient_pending_reason_cancels_nothing(reasons, mock_queue, cli, tmp_path):
    mock_queue.pending_reasons = list(reasons)
    assert cli("submit", write_recipe(tmp_path), "--wait")[0] == 0
    assert mock_queue.cancelled_job_ids == []


@pytest.mark.parametrize(
    "reason", ["MaxMemPerLimit", "QOSMinCpuNotSatisfied", "QOSNotAllowed", "AccountNotAllowed", "InvalidAccount"]
)
def test_a_persistent_pending_reason_is_reported_and_cancels_the_jobs(reason, mock_queue, cli, tmp_path):
    mock_queue.pending_reasons = [reason] * 200
    status, output = cli("submit", write_recipe(tmp_path), "--wait")
    assert status == 1
    assert f"could never start ({reason})" in output
    assert sorted(mock_queue.cancelled_job_ids) == ["1", "2"]


@requires_slurm
def test_on_slurm_a_cancelled_task_is_resubmitted_and_results_equal_a_local_run(study, cli, tmp_path):
    directory = tmp_path / SHELL_UNSAFE_NAME
    shutil.copytree(study[0], directory / "bids")
    for subject in sorted(study[1].glob("sub-*"))[3:14]:
        shutil.copytree(subject, directory / "out" / subject.name)
    cluster = "batch_size = 2\nmax_jobs = 1\ngroup_cpus = 2"
    recipe = write_recipe(directory, 'target = "group"\npermutations = 39', cluster)
    status, output = cli("submit", recipe)
    assert status == 0, output
    assert "4 participants to preprocess in 2 task(s)" in output
    subprocess.run(["scancel", re.search(r"array: job (\d+)", output)[1] + "_2"], check=True)
    # The first task is still active, so only the participants of the second are submitted.
    status, output = cli("submit", recipe, "--wait")
    assert status == 0, output
    assert "2 participants to preprocess in 1 task(s)" in output
    summary = read_summary(directory / "out/group/group")
    expected = read_summary(study[1] / "group/group")
    assert summary["models"] == expected["models"]
    assert summary["vbm"] == expected["vbm"]
    assert "sub-broken" in {row["participant_id"] for row in summary["excluded"]}
    assert "0 participants to preprocess" in cli("submit", recipe, "--dry-run")[1]


@requires_slurm
def test_on_slurm_an_array_of_permutations_equals_one_process(study, cli, tmp_path):
    (tmp_path / "bids").symlink_to(study[0])
    shutil.copytree(study[1], tmp_path / "out", ignore=shutil.ignore_patterns("group", ".cache"))
    options = (
        'target = "group"\npermutations = 400\nmodel_permutations = 39\nregions = ["Hippocampus_*"]\nno_tiv = true'
    )
    recipe = write_recipe(tmp_path, options, "permutation_tasks = 2")
    status, output = cli("submit", recipe, "--wait")
    assert status == 0, output
    assert "Resuming from the finished blocks" in output
    assert "Task 2 of 2 is complete" in next(tmp_path.glob("out/jobs/*/permutations-2.log")).read_text()
    assert cli(study[0], tmp_path / "out", "group", "--config", recipe, "--name", "local")[0] == 0
    for name in ("clusters.tsv", "peaks.tsv", "models.tsv", "regions.tsv"):
        assert (tmp_path / "out/group/group" / name).read_text() == (tmp_path / "out/group/local" / name).read_text()


@requires_slurm
def test_on_slurm_a_job_that_can_never_start_ends_the_wait(cli, tmp_path):
    create_empty_scans(tmp_path / "bids", [1])
    subprocess.run(["scontrol", "create", "PartitionName=brief", "Nodes=ALL", "MaxTime=5"], check=True)
    try:
        scripts = cli("submit", write_recipe(tmp_path, cluster='partition = "brief"'), "--dry-run")[1]
        assert scripts.count("--time=5\n") == 2
        status, output = cli("submit", write_recipe(tmp_path, cluster='partition = "brief"\ntime = "60"'), "--wait")
    finally:
        subprocess.run(["scontrol", "delete", "PartitionName=brief"], check=False)
    assert status == 1
    assert "could never start (PartitionTimeLimit)" in output


@requires_slurm
def test_on_slurm_the_recipe_overrides_sbatch_variables(cli, tmp_path, monkeypatch):
    create_empty_scans(tmp_path / "bids", [1])
    for name, value in {"ACCOUNT": "other", "JOB_NAME": "other", "TIMELIMIT": "3", "MEM_PER_CPU": "5"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    recipe = write_recipe(tmp_path, cluster='account = "mylab"\ntime = "7"\noptions = ["--hold"]')
    status, output = cli("submit", recipe)
    assert status == 0, output
    job_ids = re.findall(r"job (\d+)", output)
    listing = subprocess.check_output(["squeue", "-h", "-j", ",".join(job_ids), "-o", "%a %l %m %j"], text=True)
    subprocess.run(["scancel", *job_ids], check=True)
    assert [line.partition("-")[0] for line in listing.splitlines()] == ["mylab 7:00 2G neurosvm"] * 2


def test_the_boutiques_descriptor_is_up_to_date():
    descriptor = json.loads(subprocess.check_output([sys.executable, ROOT / "docker/boutiques.py"]))
    assert descriptor == json.loads((ROOT / "docker/boutiques.json").read_text())
    assert descriptor["command-line"].startswith("neurosvm [BIDS_DIR] [OUTPUT_DIR] [ANALYSIS_LEVEL] ")
    assert descriptor["inputs"][2]["id"] == "analysis_level"
    assert f"docker build -t {descriptor['container-image']['image']} " in (ROOT / "docker/Dockerfile").read_text()
