"""Fail unless the wheel is small, its demo detected the simulated effect, and its classes give the demo's numbers.

usage: check_demo.py OUTPUT_DIR WHEEL
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np

from neurosvm import ImageDecoder, SecondLevelGLM, load_results
from neurosvm.demo import AFFECTED_REGIONS

MAX_WHEEL_BYTES = 25e6


def _read_rows(path):
    with path.open() as table:
        return list(csv.DictReader(table, delimiter="\t"))


output_directory, wheel = map(Path, sys.argv[1:])
analysis_directory = output_directory / "group/group"

wheel_bytes = wheel.stat().st_size
assert wheel_bytes < MAX_WHEEL_BYTES, wheel_bytes

model = json.loads((analysis_directory / "summary.json").read_text())["models"]["vbm-mask"]
assert model["balanced_accuracy"] >= 0.85, model

ranked_regions = [row["region"] for row in _read_rows(analysis_directory / "regions.tsv") if row["model"] == "vbm-mask"]
top_regions = ranked_regions[: len(AFFECTED_REGIONS)]
assert set(top_regions) == set(AFFECTED_REGIONS), ranked_regions[:6]

for cluster in _read_rows(analysis_directory / "clusters.tsv"):
    if cluster["direction"] == "patient > control":
        assert min(float(cluster["p_fwe"]), float(cluster["peak_p_fwe"])) >= 0.05, cluster

results = load_results(analysis_directory)
table = results.participants
maps = [next(output_directory.glob(f"{name}/anat/*label-GM_desc-modulated*.nii.gz")) for name in table.participant_id]
contrast = SecondLevelGLM("group").fit(maps, table).compute_contrast("group", n_permutations=0)
expected_t = results.images["label-GM_stat-t_statmap"].get_fdata()
np.testing.assert_allclose(contrast.stat_img.get_fdata(), expected_t, atol=1e-3)
decoder = ImageDecoder(n_permutations=0).fit(maps, table.group, confounds=table[["tiv"]])
for name in ("balanced_accuracy", "auc"):
    assert decoder.cv_scores_[name] == results.summary["models"]["whole-brain"][name], decoder.cv_scores_

print(f"The demo found {', '.join(top_regions)}; the wheel is {wheel_bytes / 1e6:.1f} MB")
