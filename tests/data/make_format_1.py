"""Write tests/data/format-1 from simulated data. Run it with neurosvm 0.1.0 (commit aa2588b) installed.

usage: make_format_1.py WORK_DIRECTORY
"""

import os
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

import neurosvm
from neurosvm.cli import main
from neurosvm.demo import write_cohort

FIXTURES = Path(__file__).resolve().parent / "format-1"
MAP = "{0}/anat/{0}_space-MNI152NLin2009cAsym_label-GM_desc-modulated_probseg.nii.gz"
SUBJECTS = ("sub-01", "sub-02")
OPTIONS = "--target", "group", "--permutations", "19", "--compare", "name=rbf kernel=rbf"


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def copy_analysis(name, models, *prediction_input):
    """The analysis's summary, recipe and models, and each model's predictions."""
    source, destination = Path("out/group", name), FIXTURES / "group" / name
    for model in models:
        shutil.copytree(source / "models" / model, destination / "models" / model)
        run_command("predict", source / "models" / model, prediction_input[0], "predicted", *prediction_input[1:])
        shutil.copy("predicted/predictions.tsv", FIXTURES / f"expected-{name}-{model}.tsv")
    for file_name in ("summary.json", "recipe.toml"):
        shutil.copy(source / file_name, destination)


def write_map_fixtures():
    if not Path("bids").exists():
        write_cohort(Path("bids"), per_group=4, spacing=2)
    run_command("bids", "out", "group", *OPTIONS, "--regions", "Amygdala_L", "--fwhm", 6, "--name", "maps")
    for subject in SUBJECTS:
        (FIXTURES / subject / "anat").mkdir(parents=True)
        shutil.copy(f"out/{subject}/{subject}_preprocessing.json", FIXTURES / subject)
        # Only the surroundings of the left amygdala are kept, to make the file small.
        image = nib.load(Path("out", MAP.format(subject)))
        points = apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
        values = image.get_fdata(dtype="f4") * (np.linalg.norm(points - [-24, -2, -18], axis=-1) < 20)
        nib.save(nib.Nifti1Image(values, image.affine, image.header), FIXTURES / MAP.format(subject))
    pd.read_csv("out/volumes.tsv", sep="\t")[["participant_id", "tiv"]][:2].to_csv(FIXTURES / "tiv.csv", index=False)
    images = FIXTURES / MAP.format("{participant_id}")
    copy_analysis("maps", ["whole-brain", "rbf"], FIXTURES / "tiv.csv", "--images", images)


def write_table_fixtures():
    rng = np.random.default_rng(0)
    is_patient = np.arange(32) % 2
    rows = pd.DataFrame({"participant_id": [f"sub-{index:02}" for index in range(32)]})
    rows["group"] = np.where(is_patient, "patient", "control")
    rows["sex"] = np.repeat(["F", "M", "female", "male"], 8)
    rows[["volume_a", "volume_b"]] = (rng.normal(10, 1, (32, 2)) - np.outer(is_patient, [2, 0])).round(3)
    rows.to_csv(FIXTURES / "simulated.csv", index=False)
    run_command("analyze", FIXTURES / "simulated.csv", "out", *OPTIONS, "--covariates", "sex", "--name", "table")
    copy_analysis("table", ["table", "rbf"], FIXTURES / "simulated.csv")


if __name__ == "__main__":
    assert neurosvm.__version__ == "0.1.0"
    os.chdir(sys.argv[1])
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_map_fixtures()
    write_table_fixtures()
