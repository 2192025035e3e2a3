"""Time and peak memory of the whole `analyze` command, on maps simulated as blends of real ones.

usage: whole_analysis.py DERIVATIVES SUBJECTS [OPTION ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import get_modulated_path, run_neurosvm

from neurosvm.io.nifti import read_volume, write_volume


def write_maps(derivatives, count, work_directory):
    rng, rows = np.random.default_rng(0), ["participant_id\tgroup\ttiv"]
    labels = [directory.parent.name.removeprefix("sub-") for directory in sorted(derivatives.glob("sub-*/anat"))]
    for index in range(count):
        first, second = (
            read_volume(get_modulated_path(derivatives, label)) for label in rng.choice(labels, 2, replace=False)
        )
        weight = np.float32(rng.uniform(0.2, 0.8))
        blend = first.with_data(weight * first.data + (1 - weight) * second.data)
        write_volume(work_directory / f"sub-{index}.nii.gz", blend)
        rows.append(f"sub-{index}\t{index % 2}\t{blend.millilitres() * rng.normal(2.3, 0.1)}")
    (work_directory / "subjects.tsv").write_text("\n".join(rows))


with tempfile.TemporaryDirectory() as directory:
    work_directory, count = Path(directory), int(sys.argv[2])
    write_maps(Path(sys.argv[1]), count, work_directory)
    options = "--target", "group", "--images", "{participant_id}.nii.gz", *sys.argv[3:]
    usage = run_neurosvm("analyze", work_directory / "subjects.tsv", work_directory / "out", *options)
    print(f"{count} subjects: {usage.wall_seconds:.0f} s, {usage.cpu_seconds:.0f} CPU s, {usage.peak_gib:.2f} GiB")
