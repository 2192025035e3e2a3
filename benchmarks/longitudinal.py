"""Change over time, through the command, on simulated rescans of real heads and on one real pair.

usage: longitudinal.py heads          no change, two kinds of atrophy, noise, symmetry and cost
       longitudinal.py hippocampus    15 subjects who lose 5% of the left hippocampus, against 15 who do not
       longitudinal.py revisit        one real subject, 81 days apart

None of these heads was used to choose the longitudinal parameters.
"""

import json
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import get_data_path, run_neurosvm
from rescans import Change, Head, rescan, shrink_brain, shrink_hippocampus, thin_cortex

from neurosvm.atlas import load_tissue_template
from neurosvm.images import FWHM_PER_SIGMA, Volume, smooth_volume

HEADS = ("heads/sub-omega0002", "heads/sub-omega0003", "ds002748/sub-03", "ixi/sub-IXI057", "ixi/sub-IXI083")
TABLES = {"longitudinal": "volumes_longitudinal.tsv", "separate": "volumes.tsv"}


def load_head(name):
    return Head.load(next(get_data_path(name, "anat").glob("*_T1w.nii*")))


def add_subject(bids, label, scans):
    for number, scan in enumerate(scans, 1):
        path = bids / f"sub-{label}/ses-{number}/anat/sub-{label}_ses-{number}_T1w.nii.gz"
        path.parent.mkdir(parents=True)
        nib.save(scan.with_data(np.rint(scan.data).astype("i2")).to_image(), path)


def read_changes(table_path, columns=("gm_ml", "wm_ml")):
    """Each subject's change in the sum of `columns`, in percent of the mean of the two sessions."""
    volumes = pd.read_csv(table_path, sep="\t", index_col=["participant_id", "session_id"])[list(columns)].sum(axis=1)
    volumes = volumes.unstack()
    return 100 * (volumes["ses-2"] - volumes["ses-1"]) / volumes.mean(axis=1)


def measure_voxel_noise(output_directory, label, description):
    """The SD over grey matter of the difference between the two sessions' maps, smoothed by 8 mm."""
    paths = sorted(output_directory.glob(f"sub-{label}/ses-*/anat/*label-GM_desc-{description}_probseg.nii.gz"))
    first, second = (smooth_volume(Volume.from_image(nib.load(path)), 8 / FWHM_PER_SIGMA).data for path in paths)
    return (second - first)[load_tissue_template().data[0] > 0.3].std()


def measure_heads(work_directory):
    for index, name in enumerate(HEADS):
        bids, output_directory = work_directory / f"bids{index}", work_directory / f"out{index}"
        head = load_head(name)
        rng = np.random.default_rng(index)
        unchanged = Change(head.scan.data)
        baseline = rescan(head, unchanged, rng)
        changes = {"same": unchanged, "shrunk": shrink_brain(head, 0.015), "thinned": thin_cortex(head, 0.015)}
        follow_ups = {label: rescan(head, change, rng) for label, change in changes.items()}
        follow_ups["noisier"] = rescan(head, unchanged, rng, noise=0.06)
        for label, scan in follow_ups.items():
            add_subject(bids, label, [baseline, scan])
        add_subject(bids, "swapped", [follow_ups["shrunk"], baseline])
        cross_sectional = run_neurosvm(bids, output_directory, "participant").cpu_seconds
        added = run_neurosvm(bids, output_directory, "participant", "--longitudinal").cpu_seconds

        noise_ratio = measure_voxel_noise(output_directory, "same", "longitudinal")
        noise_ratio /= measure_voxel_noise(output_directory, "same", "modulated")
        print(
            f"{name}: voxel noise {noise_ratio:.2f} of separate runs; {1 + added / cross_sectional:.2f} times the CPU"
        )
        table = pd.DataFrame({kind: read_changes(output_directory / file) for kind, file in TABLES.items()})
        table["true"] = pd.Series({f"sub-{label}": change.percent for label, change in changes.items()})
        print(table.round(2).T.to_string(), flush=True)


def measure_hippocampus(work_directory):
    bids, output_directory = work_directory / "bids", work_directory / "out"
    names = [path.name for path in sorted(get_data_path("ixi").glob("sub-*"))[10:40]]
    groups = ["control", "patient"] * 15
    for index, (name, group) in enumerate(zip(names, groups, strict=True)):
        head = load_head(f"ixi/{name}")
        rng = np.random.default_rng(index)
        unchanged = Change(head.scan.data)
        change = shrink_hippocampus(head, 0.05) if group == "patient" else unchanged
        add_subject(bids, name[4:], [rescan(head, unchanged, rng), rescan(head, change, rng)])
    pd.DataFrame({"participant_id": names, "group": groups}).to_csv(bids / "participants.tsv", sep="\t", index=False)

    run_neurosvm(bids, output_directory, "group", "--longitudinal", "--target", "group", "--name", "longitudinal")
    options = "--subject", "participant_id", "--formula", "group * session_id", "--contrast", "group:session_id"
    run_neurosvm(bids, output_directory, "group", *options, "--name", "separate")
    for kind, file in TABLES.items():
        changes = read_changes(output_directory / file, ["Hippocampus_L"]).groupby(np.array(groups))
        print(f"{kind}: change of Hippocampus_L in %\n{changes.agg(['mean', 'std']).round(2)}")
        clusters = pd.read_csv(output_directory / "group" / kind / "clusters.tsv", sep="\t").query("significant")
        print(clusters[["direction", "peak_t", "volume_ml", "p_fwe", "peak_region"]].to_string())
    for name, model in json.loads((output_directory / "group/longitudinal/summary.json").read_text())["models"].items():
        print(f"{name}: balanced accuracy {model['balanced_accuracy']:.2f}, p {model['p_value']:.3f}")


def measure_revisit(work_directory):
    run_neurosvm(get_data_path("revisit"), work_directory, "participant", "--longitudinal")
    for kind, file in TABLES.items():
        print(f"{kind}: {read_changes(work_directory / file).item():+.2f}% of brain volume")


if __name__ == "__main__":
    measure = {"heads": measure_heads, "hippocampus": measure_hippocampus, "revisit": measure_revisit}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as directory:
        measure(Path(directory))
