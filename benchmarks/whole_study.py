"""IXI's two age groups, from raw scans to the report, compared with the peer stack's preprocessing alone.

usage: whole_study.py PEER_PYTHON

The peer runs on every seventh of those subjects, and its time is scaled to all of them.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

from common import get_data_path, run_neurosvm, run_peer_stack

with tempfile.TemporaryDirectory() as directory:
    usage = run_neurosvm(get_data_path("ixi"), directory, "group", "--target", "age_group", "--groups", "old", "young")
    results = Path(directory, "group/age_group")
    with (results / "participants.tsv").open() as table:
        subjects = [row["participant_id"] for row in csv.DictReader(table, delimiter="\t")]
    scans = [next(get_data_path("ixi", subject, "anat").glob("*_T1w.nii.gz")) for subject in subjects[::7]]
    peer_seconds_per_scan = sum(
        sum(run_peer_stack(sys.argv[1], scan, Path(directory, "peer.nii")).values()) for scan in scans
    ) / len(scans)
    print(f"neurosvm, {len(subjects)} subjects: {usage.wall_seconds:.0f} s, {usage.cpu_seconds:.0f} CPU s")
    print(f"peak memory: {usage.peak_gib:.2f} GiB")
    peer_seconds = peer_seconds_per_scan * len(subjects)
    print(f"peer stack: {peer_seconds:.0f} CPU s, of which we need {usage.cpu_seconds / peer_seconds:.1%}")
    for name, model in json.loads((results / "summary.json").read_text())["models"].items():
        print(f"{name}: balanced accuracy {model['balanced_accuracy']:.3f}, p {model['p_value']:.3f}")
