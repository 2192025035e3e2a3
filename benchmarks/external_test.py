"""Train on two thirds of IXI's two age groups, and classify the rest from their raw scans, in three folds.

usage: external_test.py DERIVATIVES_OF_IXI
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

from common import get_data_path, run_neurosvm

ixi, derivatives = get_data_path("ixi"), Path(sys.argv[1])
with (ixi / "participants.tsv").open() as table:
    rows = sorted(csv.DictReader(table, delimiter="\t"), key=lambda row: row["age_group"])
subjects = [row["participant_id"] for row in rows if row["age_group"] != "middle"]
correct_counts = {"whole-brain": 0, "vbm-mask": 0}
for fold_index in range(3):
    held_out, name = subjects[fold_index::3], f"fold{fold_index}"
    training = "--target", "age_group", "--groups", "old", "young", "--permutations", 0, "--draws", 1
    run_neurosvm(ixi, derivatives, "group", *training, "--name", name, "--exclude", *held_out)
    with tempfile.TemporaryDirectory() as output_directory:
        for model in correct_counts:
            run_neurosvm(
                "predict",
                derivatives / "group" / name / "models" / model,
                ixi,
                output_directory,
                "--participant-label",
                *held_out,
            )
            score = json.loads(Path(output_directory, "summary.json").read_text())["models"][model]
            correct_counts[model] += round(score["accuracy"] * score["n"])
for model, count in correct_counts.items():
    print(f"{model}: {count} of {len(subjects)} correct ({count / len(subjects):.1%})")
