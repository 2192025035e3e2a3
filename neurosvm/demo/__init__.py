"""The `demo` command: simulate a small cohort with a known effect, and analyse it."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from neurosvm import __version__
from neurosvm._utils.progress import create_progress_bar
from neurosvm._utils.threads import limit_threads
from neurosvm.demo.simulate import simulate_head
from neurosvm.errors import InputError, reject_unused_options
from neurosvm.io.directories import atomic_directory
from neurosvm.io.files import read_json_record, write_file, write_tsv
from neurosvm.io.nifti import write_volume
from neurosvm.outputs.directory import check_output_directory
from neurosvm.settings import Analysis, Resources
from neurosvm.workflows.group import run_group

logger = logging.getLogger(__name__)

AFFECTED_REGIONS = ("Hippocampus_L", "Amygdala_L", "Insula_L")
_DATASET_NAME = "Simulated cohort, from the Colin27 head"
_GROUPS = ("control", "patient")
_GM_LOSS_RANGE = (0.3, 0.45)  # the fraction of the grey matter that a patient loses in the affected regions


def run_demo(output_dir: Path, resources: Resources | None = None) -> dict[str, Any]:
    """Simulate a cohort, unless this version already has, and compare its two groups.

    Parameters
    ----------
    output_dir : Path
        Receives the derivatives, and the simulated BIDS data set in sourcedata/simulated.
    resources : Resources, optional

    Returns
    -------
    dict
        The contents of summary.json.
    """
    resources = resources or Resources()
    reject_unused_options({"task": resources.task}, "`group` and `analyze`")
    bids_dir = output_dir / "sourcedata" / "simulated"
    check_output_directory(output_dir, work_dir=resources.work_dir)
    logger.info(f"Simulated patients lose grey matter in {', '.join(AFFECTED_REGIONS)}")
    description = read_json_record(bids_dir / "dataset_description.json") or {}
    if bids_dir.exists() and description.get("Name") != _DATASET_NAME:
        raise InputError(f"{bids_dir} exists and is not the demo's cohort")
    if description.get("Version") != __version__:
        with limit_threads(resources.nprocs):
            write_cohort(bids_dir)
    return run_group(bids_dir, output_dir, Analysis(target="group"), resources=resources)


def write_cohort(bids_dir: Path, group_size: int = 12, spacing: float = 1.5, seed: int = 0) -> None:
    """Write a BIDS data set of simulated controls and patients, with alternating labels.

    Parameters
    ----------
    bids_dir : Path
    group_size : int
        The number of participants in each group.
    spacing : float
        The voxel size, in mm.
    seed : int
        The random seed.
    """
    rows = [{"participant_id": f"sub-{index + 1:02}", "group": _GROUPS[index % 2]} for index in range(2 * group_size)]
    scan_names = [f"{row['participant_id']}/anat/{row['participant_id']}_T1w.nii.gz" for row in rows]
    owned_files = [*scan_names, "participants.tsv", "dataset_description.json"]
    with (
        atomic_directory(bids_dir, lambda _: owned_files) as directory,
        create_progress_bar("Simulating heads", len(rows)) as progress,
    ):
        for index, (row, scan_name) in enumerate(zip(rows, scan_names, strict=True)):
            rng = np.random.default_rng(seed * len(rows) + index)
            loss = rng.uniform(*_GM_LOSS_RANGE) if row["group"] == "patient" else 0
            head = simulate_head(rng, regions=AFFECTED_REGIONS, gm_loss_fraction=loss, spacing=spacing)
            write_volume(directory / scan_name, head.with_data(head.data.astype(np.int16)))
            progress.update()
        write_tsv(directory / "participants.tsv", list(rows[0]), rows)
        description = {
            "Name": _DATASET_NAME,
            "BIDSVersion": "1.9.0",
            "Version": __version__,
            "PlantedRegions": AFFECTED_REGIONS,
        }
        write_file(directory / "dataset_description.json", json.dumps(description, indent=2))
