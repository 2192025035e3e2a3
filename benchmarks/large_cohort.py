"""Time and peak memory of each step of `analyze`, on thousands of simulated maps.

usage: large_cohort.py DERIVATIVES WORK_DIR VOXEL_MM COUNT [COUNT ...]

Each map is a random blend of two real ones, with smooth noise. The cases lose 2% of the left hippocampus. The analysis
has 1,000 permutations for VBM, 19 for each model, and `--mem-gb 4`. WORK_DIR keeps the maps, and needs 4.5 MB for each
at 1.5 mm.
"""

import json
import logging
import multiprocessing
import resource
import shutil
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import get_modulated_path
from isal import igzip

from neurosvm.atlas import load_atlas
from neurosvm.images import downsample, smooth_array
from neurosvm.io.nifti import read_volume
from neurosvm.settings import Analysis, Prepared, Resources
from neurosvm.workflows.group import run_analyze

QUANTUM = 0.01  # of a stored value
NOISE_FIELD_COUNT = 8


def write_maps(derivatives, directory, voxel_mm, count):
    labels = [path.parent.name.removeprefix("sub-") for path in sorted(derivatives.glob("sub-*/anat"))]
    volumes = [read_volume(get_modulated_path(derivatives, label)) for label in labels]
    grid = volumes[0].grid.with_spacing(voxel_mm)
    if grid.shape != volumes[0].grid.shape:
        volumes = [downsample(volume, grid) for volume in volumes]
    atlas = load_atlas("aal")
    hippocampus = atlas.resample_to(grid) == atlas.names.index("Hippocampus_L")
    factors = [np.asfortranarray((1 - loss * hippocampus) / QUANTUM, "f4") for loss in (0, 0.02)]
    rng = np.random.default_rng(0)
    fields = smooth_array(rng.standard_normal((NOISE_FIELD_COUNT, *grid.shape), "f4"), 4.5 / voxel_mm)
    fields = [np.asfortranarray(1 + 0.1 * field / field.std()) for field in fields]
    sizes = [volume.millilitres() for volume in volumes]
    rows = []
    for index in range(count):
        first, second = rng.choice(len(volumes), 2, replace=False)
        weight = np.float32(rng.uniform(0.2, 0.8))
        field, shifts = fields[rng.integers(len(fields))], rng.integers(grid.shape)
        tiv = (weight * sizes[first] + (1 - weight) * sizes[second]) * rng.normal(2.3, 0.1)
        rows.append({"participant_id": f"sub-{index:05}", "group": ("control", "patient")[index % 2], "tiv": tiv})
        path = directory / f"sub-{index:05}.nii.gz"
        if not path.exists():
            values = weight * volumes[first].data + (1 - weight) * volumes[second].data
            values *= np.roll(field, shifts, (0, 1, 2)) * factors[index % 2]
            image = nib.Nifti1Image(np.minimum(values, 255).astype("u1"), grid.affine)
            image.header.set_slope_inter(QUANTUM, 0)
            path.write_bytes(igzip.compress(image.to_bytes(), 1))
    pd.DataFrame(rows).to_csv(directory / "all.tsv", sep="\t", index=False)


def measure_analysis(directory, count):
    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda record: record.levelno == logging.DEBUG)
    logging.getLogger("neurosvm").addHandler(handler)
    logging.getLogger("neurosvm").setLevel(logging.DEBUG)
    table = directory / "subjects.tsv"
    pd.read_csv(directory / "all.tsv", sep="\t")[:count].to_csv(table, sep="\t", index=False)
    analysis = Analysis(target="group", permutations=1000, model_permutations=19)
    start = time.perf_counter()
    summary = run_analyze(
        table, directory / "out", analysis, Prepared(images="{participant_id}.nii.gz"), Resources(mem_gb=4)
    )
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"{count} maps: {time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, "
        f"{usage.ru_maxrss / 2**20:.2f} GiB; matrix {4 * count * summary['vbm']['GM']['voxels'] / 2**30:.1f} GiB"
    )
    print(pd.read_csv(directory / "out/group/group/clusters.tsv", sep="\t")[["peak_region", "peak_t", "p_fwe"]][:2])
    print(json.dumps({name: model["balanced_accuracy"] for name, model in summary["models"].items()}), flush=True)
    shutil.rmtree(directory / "out/.cache")


def run_in_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)


if __name__ == "__main__":
    work_directory = Path(sys.argv[2]).absolute()
    work_directory.mkdir(exist_ok=True)
    counts = list(map(int, sys.argv[4:]))
    run_in_process(write_maps, Path(sys.argv[1]), work_directory, float(sys.argv[3]), max(counts))
    for map_count in counts:
        run_in_process(measure_analysis, work_directory, map_count)
