"""Normative models of the real maps of `ixi`, scored on subjects outside the reference sample.

usage: normative.py DERIV

Voxels are on a 7.5 mm grid. The loss is of 30% of the left hippocampus, in one subject's modulated map.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from calibration import load_population
from common import get_data_path

from neurosvm._utils.threads import limit_threads
from neurosvm.learn.normative.scoring import score_rows
from neurosvm.vbm.design import Variable
from neurosvm.vbm.formula import Factor, Formula, ModelTerm
from neurosvm.vbm.normative_design import NormativeDesign

STUDY_COUNT = 60
SPLINE_DF = {20: 2, 40: 2, 70: 3}  # the default, by the size of the reference


def main(derivatives):
    population = load_population(derivatives)
    volumes = pd.read_csv(derivatives / "volumes.tsv", sep="\t", index_col=0).sort_index()
    regions = volumes.loc[:, "Precentral_L":]
    sex = pd.read_csv(get_data_path("ixi", "participants.tsv"), sep="\t", index_col=0).sex[volumes.index]
    variables = (Variable("age", population.age), Variable("tiv", population.tiv), Variable.from_labels("sex", sex))
    subjects = np.arange(len(sex))
    hippocampus = regions.columns.get_loc("Hippocampus_L")
    for size, spline_df in SPLINE_DF.items():
        formula = Formula(
            tuple(ModelTerm((factor,)) for factor in (Factor("age", "ns", spline_df), Factor("tiv"), Factor("sex")))
        )
        results = []
        for seed in range(STUDY_COUNT):
            is_reference = np.random.default_rng(seed).permutation(subjects) < size
            design = NormativeDesign(formula, variables, "age", None, is_reference, subjects)
            damaged = regions.to_numpy(np.float32, copy=True)
            damaged[~is_reference, hippocampus] *= 0.7
            for name, data in (
                ("voxels", population.maps),
                ("regions", regions.to_numpy(np.float32)),
                ("regions, with the loss", damaged),
            ):
                scores = score_rows(data, design, allow_logarithm=name != "voxels")
                for row in subjects[~is_reference]:
                    z = scores.z[row]
                    is_first = np.abs(z).argmax() == hippocampus and data is damaged
                    results.append((name, z.mean(), np.mean(z**2), scores.compute_p_fwe(row).min() < 0.05, is_first))
        table = (
            pd.DataFrame(results, columns=["", "mean z", "SD", "any p_fwe < 0.05", "ranked first"]).groupby("").mean()
        )
        table["SD"] = np.sqrt(table["SD"] - table["mean z"] ** 2)
        print(f"reference of {size}", table.round(3), sep="\n", flush=True)


if __name__ == "__main__":
    with limit_threads(1):
        main(Path(sys.argv[1]))
