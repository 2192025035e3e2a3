"""Every command and Python example of the manual, on simulated data. CI runs the demo itself."""

import re
import shlex
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, link_scans, read_summary, read_tsv
from test_analyze import FEATURES, save_maps, simulate_participants
from test_study_designs import simulate_sessions

from neurosvm.cli.options import list_options


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def manual_directory(study, tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    shutil.copytree(ROOT / "workflows", root / "workflows")
    shutil.copytree(study[1], root / "out")
    shutil.copy(ROOT / "workflows/cluster.toml", root / "study.toml")
    shutil.copytree(study[1] / "sub-01", root / "predictions/sub-01")
    rows = read_tsv(study[0] / "participants.tsv")[:14].assign(age=rng.uniform(20, 70, 14), sex=list("FFMM" * 4)[:14])
    for name, count in (("bids", 14), ("new_bids", 1)):
        rows.to_csv(link_scans(study, root / name, count) / "participants.tsv", sep="\t", index=False)
    simulate_participants().to_csv(root / "subjects.csv", index=False)
    aseg = simulate_participants()[["participant_id", *FEATURES]]
    aseg.set_axis(["Measure:volume", "Left-A", "Left-B", "Right-A"], axis=1).to_csv(
        root / "aseg.tsv", sep="\t", index=False
    )
    sessions = simulate_sessions()[:-3].rename(columns={"time": "session_id"})
    sessions[["participant_id", "session_id", "group", "Left-Hippocampus"]].to_csv(root / "sessions.csv", index=False)
    (root / "scans").mkdir()
    shutil.copy(study[0] / "sub-01/anat/sub-01_T1w.nii.gz", root / "scans/01_T1.nii.gz")
    series, affine = save_maps(root / "mri")
    nib.save(nib.Nifti1Image(series, affine), root / "bold.nii.gz")
    nib.save(nib.Nifti1Image(np.ones(series.shape[:3], "u1"), affine), root / "mask.nii.gz")
    pd.DataFrame({"category": ["face", "house"] * 15, "run": np.arange(30) // 6}).to_csv(root / "trials.tsv", sep="\t")
    return root


def test_documented_commands_and_recipes_run(manual_directory, cli, monkeypatch):
    monkeypatch.chdir(manual_directory)
    pages = [*sorted(page.name for page in (ROOT / "docs").glob("*.md")), "../README.md"]
    lines = [
        line
        for page in pages
        for block in list_code_blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    for _, *arguments in dict.fromkeys(tuple(shlex.split(line)) for line in lines):
        if arguments[0] == "analyze" or arguments[2] == "group":
            arguments += ["--permutations", 3]
        if arguments[0] == "submit":
            arguments.append("--dry-run")
        status, console_output = cli(*arguments)
        assert status == 0, (arguments, console_output)
    for recipe in {path.name for path in manual_directory.glob("workflows/*.toml")} - {"cluster.toml"}:
        assert any(recipe in line for line in lines)
    assert (
        read_summary(manual_directory / "out/group/again")["models"]
        == read_summary(manual_directory / "out/group/group")["models"]
    )
    assert read_summary(manual_directory / "out/group/category")["models"]["whole-brain"]["balanced_accuracy"] > 0.9
    interaction = read_summary(manual_directory / "out/group/group-by-age")
    assert [contrast["name"] for contrast in interaction["contrasts"]] == ["group:age", "patient_slope"]
    assert read_tsv(manual_directory / "out/group/group-by-time/features.tsv").t.item() < -5


def test_documented_python_examples_run(manual_directory, monkeypatch, capsys):
    monkeypatch.chdir(manual_directory)
    for block in list_code_blocks("python.md", "python"):
        exec(block, {})
    map_accuracy, scan_accuracy, iris_accuracy = map(float, capsys.readouterr().out.splitlines()[:3])
    assert (map_accuracy > 0.7, scan_accuracy > 0.7, iris_accuracy > 0.85) == (True, True, True)


@pytest.mark.parametrize("options", re.findall(r"\? \| `(--.*?)` \|", (ROOT / "README.md").read_text()))
def test_the_options_of_each_question_in_the_readme_run(options, manual_directory, cli, monkeypatch):
    monkeypatch.chdir(manual_directory)
    simulate_participants().assign(tiv=np.random.default_rng(0).normal(1500, 50, 30)).to_csv(
        "questions.csv", index=False
    )
    command = ["analyze", "questions.csv", "questions", "--features", "vol_*"]
    if "--longitudinal" in options:
        command = ["analyze", "sessions.csv", "questions"]
    elif "--regions" in options:
        command = ["bids", "out", "group"]
    status, console_output = cli(*command, *shlex.split(options), "--permutations", 3)
    assert status == 0, console_output


def test_every_option_is_documented_and_every_link_resolves():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = " ".join(page.read_text() for page in pages)
    assert [option.flag for option in list_options() if not re.search(rf"{option.flag}\b", text)] == []
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [link for link in links if not link.exists()] == []
