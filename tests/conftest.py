import gzip
import json
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

from neurosvm.atlas import SPACE
from neurosvm.cli import main
from neurosvm.demo import write_cohort
from neurosvm.images import smooth_array
from neurosvm.io.files import get_file_signature
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.space import VoxelSpace

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("NEUROSVM_TEST_DATA")
    if not directory:
        pytest.skip("NEUROSVM_TEST_DATA does not name the directory of real scans")
    return Path(directory)


def simulate_maps(rng, row_count, shape=(14, 16, 12), sigma=1.0):
    """Simulated smooth maps around 0.5, and their space."""
    maps = smooth_array(rng.normal(size=(row_count, *shape)), sigma)
    space = VoxelSpace(np.ones((1, *shape), bool), np.diag([2.0, 2, 2, 1]), ("GM",))
    return (0.5 + 0.05 * maps / maps.std()).reshape(row_count, -1), space


@pytest.fixture
def simulated_study():
    """Maps of 30 subjects with a group effect in a box of voxels, their space, their labels and their ages."""
    rng = np.random.default_rng(0)
    data, space = simulate_maps(rng, 30)
    labels = rng.permutation(np.arange(30) < 11)
    age = rng.normal(50, 10, 30) + 4 * labels
    effect_map = np.zeros(space.grid.shape, np.float32)
    effect_map[3:8, 4:9, 3:7] = 0.07
    data += np.outer(labels, effect_map.ravel()) + 0.001 * age[:, None]
    return data, space, labels, age


def build_two_group_design(labels, **design_options):
    return Design(Variable("group", np.asarray(labels, int), ("control", "case")), **design_options)


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and return its exit status and its captured output."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


def read_tsv(path):
    return pd.read_csv(path, sep="\t", dtype={"participant_id": str})


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


QUICK_OPTIONS = ["--target", "group", "--permutations", "39"]


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A simulated BIDS data set, and the output of `group` on it."""
    root = tmp_path_factory.mktemp("it's a stüdy")
    bids, out = root / "bids", root / "out"
    write_cohort(bids, group_size=7, spacing=2)
    # Half of each group is stored right to left, so that a flip in reading or writing is detected.
    for scan in sorted(bids.glob("sub-*/anat/*.gz"))[6:]:
        nib.save(nib.load(scan).as_reoriented(np.array([[1, -1], [2, 1], [0, -1]])), scan)
    for label in ("broken", "norow"):
        (bids / f"sub-{label}/anat").mkdir(parents=True)
        (bids / f"sub-{label}/anat/sub-{label}_T1w.nii.gz").write_bytes(scan.read_bytes()[:200_000])
    with (bids / "participants.tsv").open("a") as table:
        table.write("sub-broken\tpatient\nsub-noscan\tcontrol\n")
    before = {path: get_file_signature(path) for path in bids.rglob("*")}
    assert main([str(bids), str(out), "group", *QUICK_OPTIONS]) == 0
    assert before == {path: get_file_signature(path) for path in bids.rglob("*")}
    return bids, out


def get_modulated_path(out, subject):
    return out / subject / "anat" / f"{subject}_space-{SPACE}_label-GM_desc-modulated_probseg.nii.gz"


def read_map_bytes(out, subject):
    """Decompressed, because the output of ISA-L is not deterministic."""
    return gzip.decompress(get_modulated_path(out, subject).read_bytes())


def link_scans(study, directory, count):
    """A BIDS data set of symbolic links to the study's first scans, as DataLad makes them."""
    for scan in sorted(study[0].glob("sub-*/anat/*.gz"))[:count]:
        link = directory / scan.relative_to(study[0])
        link.parent.mkdir(parents=True)
        link.symlink_to(scan)
    shutil.copy(study[0] / "participants.tsv", directory)
    return directory
